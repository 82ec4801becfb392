"""How a program reaches memory: whole tiles in logical order, by the tensor's name, whatever lies in memory."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import E8M0
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.view import Box
from fmha_ref.mx.blocks import unpack_e2m1
from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ROW_STATISTICS
from fmha_ref.tiles.operand import NOT_DISPLACED, Displacement, Operand, OperandView
from fmha_ref.tiles.ops import Input, Loaded, Ops
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.tiles.work import Batch, Rect, WorkRow

ViewKey = tuple[str, int, int, int | None]  # the tensor, the split, and a displacement's origin and bound
KeptViews = dict[tuple[str, int, int], dict[ViewKey, OperandView]]
"""By launch, batch and head, the views of a run. They hold samples of the values that strayed, for the report."""
Forms = dict[tuple[str, int, int], dict[Hashable, object]]  # by tensor, first row and end
PackedInputs = dict[tuple[int, int], Forms]
"""By batch and head, the walked tiles of Q, K, V and dO. Runs that read the same values can share them."""


class HeadViews:
    """One launch's views of one query head. All its workgroups share them, and the tiles that they all walk."""

    def __init__(
        self,
        launch: str,
        operands: Mapping[str, Operand],
        memory: AttentionMemory,
        at: tuple[Sequence, int],
        kept: KeptViews,
        packed: PackedInputs | None = None,
    ) -> None:
        self.operands = operands
        self.memory = memory
        self.sequence, self.head = at
        self._forms: Forms = {}  # of each walked tile
        self._input_forms = self._forms if packed is None else packed.setdefault((self.sequence.batch, self.head), {})
        self.launch = launch
        self._views = kept.setdefault((launch, self.sequence.batch, self.head), {})

    def has_splits(self, name: str) -> bool:
        """Whether a tensor has a part for each split of the work, as only a workspace can."""
        return "split" in self.memory[name].layout.axes

    def view(self, name: str, split: int = 0, displacement: Displacement = NOT_DISPLACED) -> OperandView:
        """The view of one split of a tensor."""
        key = name, split, displacement.origin, displacement.bound
        if key not in self._views:
            view = self.operands[name].view(self.memory, self.sequence, self.head, split, displacement)
            self._views.setdefault(key, view)
        return self._views[key]

    def locate(self, name: str, rect: Rect, split: int | None = None) -> tuple[OperandView, Box]:
        """Where a rectangle of scores has its part of a tensor: in the work's own split, unless another is given."""
        operand = self.operands[name]
        moved = NOT_DISPLACED
        if operand.displacement:
            moved = operand.displacement(self.sequence, rect.work)
            rows = rect.q_start + moved.rows, rect.q_end + moved.rows
            rect = Rect(rect.work, *rows, rect.k_start + moved.keys, rect.k_end + moved.keys)
        if split is None:
            split = rect.work.split if self.has_splits(name) else 0
        view = self.view(name, split, moved)
        return view, Box._make(operand.extent.corners(view.tensor.layout, rect))

    def read(self, name: str, rect: Rect, split: int | None = None) -> np.ndarray:
        """A tile's values as float32, or as bytes if they are block scales."""
        view, box = self.locate(name, rect, split)
        layout = view.tensor.layout
        raw = view.load(box)
        if layout.packed:
            raw = unpack_e2m1(raw, axis=1)
        values = np.ascontiguousarray(raw).view(np.uint8) if raw.dtype == E8M0.dtype else widen(raw)
        return values.T if layout.column_major else values

    def input(self, name: str, rect: Rect) -> Input:
        """A tile with its block scales. If all workgroups read it, only its packed forms are kept for them."""
        operand = self.operands[name]
        extent = operand.extent
        if not extent.walked or operand.displacement:
            tile = self._with_scales(name, rect)
            return Input(lambda: tile, {})
        key = (name, rect.k_start, rect.k_end) if extent.side == "keys" else (name, rect.q_start, rect.q_end)
        forms = self._forms if name in ROW_STATISTICS else self._input_forms
        return Input(partial(self._with_scales, name, rect), forms.setdefault(key, {}))

    def _with_scales(self, name: str, rect: Rect) -> tuple[np.ndarray, np.ndarray | None]:
        scales = f"{name}_scale"
        return self.read(name, rect), self.read(scales, rect) if scales in self.operands else None


class Write(NamedTuple):
    """A store, or with `add` an atomic add, that a workgroup has issued."""

    name: str
    sequence: Sequence
    work: WorkRow
    view: OperandView
    box: Box
    values: np.ndarray
    add: AtomicAdd | None


Show = Callable[[str, Rect, np.ndarray], None]
"""Sees an intermediate by name, with its rows first. The array is used again, so copy what you keep."""


class Tiles:
    """All that one run of a program may touch. Its writes wait here, so that threads cannot change their order."""

    def __init__(self, heads: Iterable[HeadViews], ops: Ops, show: Show | None = None) -> None:
        self._heads = {(views.sequence.batch, views.head): views for views in heads}
        self._show = show
        self.tracing = show is not None
        self.ops = ops
        self.memory = next(iter(self._heads.values())).memory
        self.writes: list[Write] = []
        self.p_cast_losses: list[CastCounts] = []

    def _views(self, rect: Rect) -> HeadViews:
        return self._heads[rect.work.batch, rect.work.head]

    def sequence(self, rect: Rect) -> Sequence:
        """The sequence that a rectangle lies in."""
        return self._views(rect).sequence

    def load(self, name: str, at: Batch) -> Loaded:
        """A tile of an input, for `Ops`."""
        return Loaded([self._views(rect).input(name, rect) for rect in at])

    def read(self, name: str, at: Batch, split: int | None = None) -> np.ndarray:
        """The same as a numpy array of [batch, rows, columns], for the steps that stay on the CPU."""
        return stacked([self._views(rect).read(name, rect, split) for rect in at])

    def store(self, at: Batch, **tensors: np.ndarray) -> None:
        """Store tiles of [batch, rows, ...], padding included: only a tensor's guard stops the tail.

        A tensor that this kernel does not have is passed over.
        """
        for n, rect in enumerate(at):
            for part, rows in _workgroups(rect):
                for name, values in tensors.items():
                    if name in self._views(rect).operands:
                        self._write(name, part, values[n, rows], None)

    def add(self, at: Batch, name: str, values: np.ndarray, add: AtomicAdd | None) -> None:
        """Add a tile atomically, padding included. Without `add` it is stored."""
        for n, rect in enumerate(at):
            self._write(name, rect, values[n], add)

    def _write(self, name: str, rect: Rect, values: np.ndarray, add: AtomicAdd | None) -> None:
        views = self._views(rect)
        view, box = views.locate(name, rect)
        self.writes.append(Write(name, views.sequence, rect.work, view, box, values.reshape(box.shape), add))

    def show(self, at: Batch, **intermediates: np.ndarray | None) -> None:
        """Offer intermediates to a trace, each with its rows first. In a plain run this does nothing."""
        if self._show is None:
            return
        for name, values in intermediates.items():
            if values is not None:
                for n, rect in enumerate(at):
                    self._show(name, rect, values[n])


def stacked(entries: list[np.ndarray]) -> np.ndarray:
    """Arrays along a new batch axis. A single one is not copied."""
    return entries[0][None] if len(entries) == 1 else np.stack(entries)


def _workgroups(rect: Rect) -> list[tuple[Rect, slice]]:
    """Each workgroup's part of a rectangle, and its rows in that. Their order decides which stray store lands last."""
    height = rect.work.q_end - rect.work.q_start
    if rect.height <= height:
        return [(rect, slice(None))]
    cuts = [*range(0, rect.height, height), rect.height]
    return [(rect.with_rows(rect.q_start + top, rect.q_start + end), slice(top, end)) for top, end in pairwise(cuts)]
