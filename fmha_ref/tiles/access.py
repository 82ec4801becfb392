"""How a program reaches memory: whole tiles in logical order, by the tensor's name, whatever lies in memory.

Where every access of a batch reaches its own element or is stopped, all its entries move at once, as `Rectangles`.
Otherwise each goes through its own head's view, to whatever address the kernel forms.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import CancelledError
from itertools import accumulate, groupby, pairwise
from threading import Event
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.view import Box
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.tensors import is_pool
from fmha_ref.tiles.batch import Batch, Heads
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.operand import Operand, OperandView
from fmha_ref.tiles.ops import Loaded, Ops, Statistics, Tile, widened
from fmha_ref.tiles.pages import PagedKeys
from fmha_ref.tiles.sums import flushed
from fmha_ref.tiles.views import AlikeViews, KeptViews
from fmha_ref.tiles.work import Rect, WorkRow

_MOST_AHEAD = 2**21  # elements that are loaded before they are needed; a GPU may be idle meanwhile
_KEPT_STEPS = 16  # walked tiles are kept up to this many times `Ops.step_size` elements


class WalkedTiles(dict[Hashable, Loaded]):
    """The tiles that all workgroups of some heads walk, so that each is read and packed once."""

    elements = 0


PackedInputs = dict[Head, WalkedTiles]
"""The walked tiles of single heads. Runs that read the same values can share them."""


class LaunchMemory:
    """What all jobs of one launch share: its views, and its walked tiles for as long as their heads have jobs."""

    def __init__(
        self,
        launch: str,
        operands: Mapping[str, Operand],
        memory: AttentionMemory,
        kept: KeptViews,
        packed: PackedInputs | None = None,
    ) -> None:
        self.launch = launch
        self.operands = operands
        self.memory = memory
        self.abandoned = Event()  # its jobs then end at their next load
        self._kept = kept
        self._packed = packed
        self._views: WeakKeyDictionary[Heads, AlikeViews] = WeakKeyDictionary()
        self._walked: WeakKeyDictionary[Heads, WalkedTiles] = WeakKeyDictionary()

    def views(self, heads: Heads) -> AlikeViews:
        """The views of these heads, and of those that they were cut from."""
        whole = heads.cut_from or heads
        return self._views.get(whole) or self._views.setdefault(
            whole, AlikeViews(self.launch, self.operands, self.memory, whole.members, self._kept)
        )

    def walked(self, heads: Heads, is_input: bool) -> WalkedTiles:
        """The tiles that these heads have walked. Only those of an input outlast the run."""
        if is_input and self._packed is not None and len(heads) == 1:
            return self._packed.setdefault(heads.members[0], WalkedTiles())
        return self._walked.setdefault(heads, WalkedTiles())


class Write(NamedTuple):
    """A store, or with `add` an atomic add, that the same workgroup of each of some heads has issued."""

    name: str
    heads: Heads
    work: WorkRow  # the first head's
    view: OperandView  # likewise
    box: Box
    values: Tile  # [heads, rows, columns]
    add: AtomicAdd | None


Show = Callable[[str, Rect, np.ndarray], None]
"""Sees an intermediate by name, with its rows first. The array is used again, so copy what you keep."""


class Tiles:
    """All that one run of a program may touch. Its writes wait here, so that threads cannot change their order."""

    def __init__(self, shared: LaunchMemory, ops: Ops, show: Show | None = None) -> None:
        self._shared = shared
        self._show = show
        self._paged: dict[tuple[Operand, Heads, int], PagedKeys] = {}
        self.tracing = show is not None
        self.ops = ops
        self.memory = shared.memory
        self.writes: list[Write] = []
        self.p_cast_losses: list[Tile] = []  # each as the fields of `CastCounts`

    def load(self, name: str, at: Batch) -> Loaded:
        """A tile of an input with its block scales, for `Ops`."""

        def load(distinct: Batch) -> Loaded:
            values, index = self._distinct(name, distinct, None, self.ops)
            if f"{name}_scale" not in self._shared.operands:
                return Loaded(values, None, index)
            return Loaded(values, self.ops.array(self.read(f"{name}_scale", distinct)), index)

        return self._shared_by_rects(name, at, load, None)

    def along(self, name: str, steps: list[Batch]) -> Iterator[Loaded]:
        """`load` for each step of a walk over the keys. Several steps' tiles are loaded and packed at once."""
        columns = self._shared.operands[name].extent.width
        elements = min(self.ops.step_size(1), _MOST_AHEAD)
        keys_at_once = max(elements // (len(steps[0].heads) * columns), 1) if steps else 1
        for _, group in groupby(steps, lambda step: step.first.k_start // keys_at_once):
            batches = list(group)
            loaded = self.load(name, Batch(batches[0].heads, tuple(rect for each in batches for rect in each.rects)))
            for start, end in pairwise(accumulate(map(len, batches), initial=0)):
                yield loaded[start:end]

    def statistics(self, name: str, at: Batch, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Statistics:
        """LSE or D, flushed, and then converted."""

        def load(distinct: Batch) -> Loaded:
            values = convert(flushed(self.read(name, distinct)[..., 0], self.ops.ftz))
            return Loaded(self.ops.array(values), None, np.arange(len(values)))

        loaded = self._shared_by_rects(name, at, load, convert)
        return loaded.values[self.ops.array(loaded.index)]

    def _shared_by_rects(self, name: str, at: Batch, load: Callable[[Batch], Loaded], convert: Hashable) -> Loaded:
        """Rectangles that walk the same tile load it once, and it is kept for other jobs while there is room."""
        if self._shared.abandoned.is_set():
            raise CancelledError
        operand = self._shared.operands[name]
        if not operand.extent.walked or operand.displacement:
            return load(at)
        on_keys = operand.extent.side == "keys"
        spans = [(rect.k_start, rect.k_end) if on_keys else (rect.q_start, rect.q_end) for rect in at.rects]
        distinct = dict(zip(spans, at.rects, strict=True))
        walked = self._shared.walked(at.heads, is_input=convert is None)
        key = name, convert, *distinct
        loaded = walked.get(key)
        if loaded is None:
            loaded = load(Batch(at.heads, tuple(distinct.values())))
            if walked.elements < _KEPT_STEPS * self.ops.step_size(1):
                walked[key] = loaded
                walked.elements += math.prod(loaded.values.shape)
        if len(distinct) == len(spans):
            return loaded
        position = {span: n for n, span in enumerate(distinct)}
        by_rect = loaded.index.reshape(len(distinct), -1)[[position[span] for span in spans]]
        return Loaded(loaded.values, loaded.scales, by_rect.reshape(-1), loaded.forms)

    def read(self, name: str, at: Batch, split: int | None = None) -> np.ndarray:
        """A tile as a numpy array of [batch, rows, columns], for the steps that stay on the CPU."""
        values, index = self._distinct(name, at, split, None)
        return values if len(values) == len(index) else values[index]

    def _distinct(self, name: str, at: Batch, split: int | None, ops: Ops | None) -> tuple[Tile, np.ndarray]:
        """The rectangles that a batch reads, where `ops` has its tiles, and which of them each entry has.

        Neighbouring heads that read the same one, as a group's do of K and V, share it, unless it has block scales.
        """
        operand = self._shared.operands[name]
        if is_pool(self.memory.problem, operand.name):
            values, index = self._from_pool(operand, at)
            return ops.array(values) if ops else values, index
        views = self._shared.views(at.heads)
        located = [views.first.locate(name, rect, split) for rect in at.rects]
        rectangles = views.rectangles(at.heads, located, writing=False)
        index = np.arange(len(at))
        if rectangles is None:
            heads = at.heads.members * len(at.rects)
            values = np.stack([views.of(head).read(name, rect, split) for head, rect in zip(heads, at, strict=True)])
            values = ops.array(values) if ops else values
        else:
            if len(index) > len(at.rects) and f"{name}_scale" not in self._shared.operands:
                rectangles, index = _without_repeats(rectangles)
            values = ops.gather(rectangles) if ops else widened(rectangles.load())
        return values.mT if self.memory[name].layout.column_major else values, index

    def _from_pool(self, operand: Operand, at: Batch) -> tuple[np.ndarray, np.ndarray]:
        """`_distinct`, for paged K or V."""
        parts = []
        for origin, alike in groupby(at.rects, lambda rect: operand.origin(at.heads.sequence, rect.work)):
            rects = list(alike)
            keys = self._paged_keys(operand, at.heads, origin, rects)
            parts.append(keys.load([rect.k_start for rect in rects], at.first.width, operand.extent.width))
        return widened(parts[0] if len(parts) == 1 else np.concatenate(parts)), keys.index(len(at.rects))

    def _paged_keys(self, operand: Operand, heads: Heads, origin: int, rects: list[Rect]) -> PagedKeys:
        """The addresses of the whole walks to which these rectangles belong."""
        start = min(min(rect.k_start, rect.work.k_start) for rect in rects)
        stop = max(max(rect.k_end, rect.work.k_end) for rect in rects)
        known = self._paged.get((operand, heads, origin))
        if known is None or start < known.span.start or stop > known.span.stop:
            group = self.memory.problem.group
            kv_heads = [(sequence, head // group) for sequence, head in heads.members]
            paged = [self.memory.paged_head(operand.name, *each, origin) for each in kv_heads]
            known = self._paged[operand, heads, origin] = PagedKeys(operand.guard.pages, paged, range(start, stop))
        return known

    def store(self, at: Batch, **tensors: np.ndarray) -> None:
        """Store tiles of [batch, rows, ...], padding included: only a tensor's guard stops the tail.

        A tensor that this kernel does not have is passed over.
        """
        for one in at.apart():
            for part, rows in _workgroups(one.first):
                for name, values in tensors.items():
                    if name in self._shared.operands:
                        self._write(name, at.heads, part, values[one.entries, rows], None)

    def add(self, at: Batch, name: str, values: Tile, add: AtomicAdd | None) -> None:
        """Add each entry's own part of the batch's `rows` atomically, padding included. Without `add` it is stored."""
        top = at.rows.start
        for one in at.apart():
            rect = one.first
            self._write(name, at.heads, rect, values[one.entries, rect.q_start - top : rect.q_end - top], add)

    def _write(self, name: str, heads: Heads, rect: Rect, values: Tile, add: AtomicAdd | None) -> None:
        view, box = self._shared.views(heads).first.locate(name, rect)
        self.writes.append(Write(name, heads, rect.work, view, box, values.reshape(len(heads), *box.shape), add))

    def land(self, write: Write) -> None:
        """Let one of the writes reach memory. Of heads that are alike, the first shows the report what is stopped."""
        heads = write.heads
        views = self._shared.views(heads)
        rectangles = views.rectangles(heads, [(write.view, write.box)], writing=True)
        if rectangles:
            self.ops.write(rectangles, write.values, write.add)
            if not heads.start and not write.view.is_clean(write.box):
                write.view.sample_stopped(write.box, self.ops.numpy(write.values[0]))
            return
        self.ops.release(write.view.tensor.allocation)
        for head, values in zip(heads.members, self.ops.numpy(write.values), strict=True):
            view, _ = views.of(head).locate(write.name, write.work.rect)
            view.write(write.box, values, write.add)

    def show(self, at: Batch, **intermediates: np.ndarray | None) -> None:
        """Offer intermediates to a trace, each with its rows first. In a plain run this does nothing."""
        if self._show is None:
            return
        for name, values in intermediates.items():
            if values is not None:
                for n, rect in enumerate(at):
                    self._show(name, rect, values[n])


def _without_repeats(rectangles: Rectangles) -> tuple[Rectangles, np.ndarray]:
    """The rectangles that differ from the one before them, and for each of all, which of those it is."""
    places = rectangles.places
    is_new = np.ones(len(places), bool)
    is_new[1:] = (places[1:] != places[:-1]).any(axis=1)
    return rectangles._replace(places=places[is_new]), is_new.cumsum() - 1


def _workgroups(rect: Rect) -> list[tuple[Rect, slice]]:
    """Each workgroup's part of a rectangle, and its rows in that. Their order decides which stray store lands last."""
    height = rect.work.q_end - rect.work.q_start
    if rect.height <= height:
        return [(rect, slice(None))]
    cuts = [*range(0, rect.height, height), rect.height]
    return [(rect.with_rows(rect.q_start + top, rect.q_start + end), slice(top, end)) for top, end in pairwise(cuts)]
