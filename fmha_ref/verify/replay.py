"""Running the workgroups of one block again, alone, on inputs that are laid out once."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import Tensors, head_of, logical_shapes, round_up
from fmha_ref.tiles import host
from fmha_ref.tiles.backward import BackwardHead, dot_do_o, dq_target
from fmha_ref.tiles.forward import ForwardHead
from fmha_ref.tiles.head import Watch, unwatched
from fmha_ref.tiles.journal import Workgroup
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.sums import flushed
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.verify.bits import differs, ordinal
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.legal.addends import UNEXPLAINED, Addends

_KEPT_LAYOUTS = 4


class Span(NamedTuple):
    """The values that each element may have: one, or all between two ends."""

    low: np.ndarray
    high: np.ndarray
    orders: Callable[[tuple[np.ndarray, ...], np.ndarray], np.ndarray] | None = None  # for dQ: `Addends.explain`

    def rules_out(self, got: np.ndarray) -> np.ndarray:
        """As `excludes`, and also the values between the ends that no order of a few atomic adds gives."""
        outside = self.excludes(got)
        if self.orders and not outside.any():  # trying every order is slow, and a block that misses already fails
            at = np.nonzero(~outside & differs(self.low, self.high))
            outside[at] = self.orders(at, got[at]) == UNEXPLAINED
        return outside

    def excludes(self, got: np.ndarray) -> np.ndarray:
        outside = differs(got, self.low)
        if self.high is not self.low and outside.any():
            low, high, at = (ordinal(x[outside]) for x in (self.low, self.high, got))
            outside[outside] = (at < np.minimum(low, high)) | (at > np.maximum(low, high))
        return outside


class Tape:
    """A `Watch` that keeps what it sees: for each tile, in order, its intermediates by name."""

    def __init__(self, *names: str) -> None:
        self.names, self.tiles = names, dict[Work, Tensors]()

    def __call__(self, name: str, tile: Work, values: np.ndarray) -> None:
        if not self.names or name in self.names:
            self.tiles.setdefault(tile, {})[name] = np.array(values, order="K")


class Replayer:
    """Nothing that a replay stores reaches memory, so one never changes the next."""

    def __init__(self, case: Case, earlier: Tensors) -> None:
        """`earlier` is what the backward reads besides the case's inputs: `o`, `lse`, and any `d`."""
        self.case, self.problem, self.earlier = case, case.problem, earlier
        self._memories: dict[Any, AttentionMemory] = {}

    @classmethod
    def of(cls, found: Comparison, case: Case | None = None) -> "Replayer":
        """Each stage reads the dump's own earlier tensors, or else the model's."""
        earlier = {name: x for name, x in found.model.outputs.items() if name in ("o", "lse")}
        return cls(case or found.case, earlier | {n: x for n, x in found.got.items() if n in ("o", "lse", "d")})

    def _memory(self, pipeline: Forward | Backward) -> AttentionMemory:
        key = pipeline.layouts, pipeline.restated
        if (memory := self._memories.pop(key, None)) is None:
            memory = host.lay_out(pipeline, self.problem, self.case.placement, self.case.tensors)
            host.upload(memory, self.case.tensors | self.earlier)
        self._memories = dict([*self._memories.items(), (key, memory)][-_KEPT_LAYOUTS:])
        return memory

    def head(self, pipeline: Forward | Backward, sequence: Sequence, head: int, watch: Watch = unwatched) -> Any:
        """A ForwardHead, or a BackwardHead whose D is in place."""
        memory = self._memory(pipeline)
        if isinstance(pipeline, Forward):
            return ForwardHead(pipeline, memory, sequence, head, watch)
        own = head_of(self.problem, "d", memory["d"].array, sequence, head)
        if "d" in self.earlier:
            own[:] = head_of(self.problem, "d", self.earlier["d"], sequence, head)
        else:
            own[:] = self._dot(pipeline, sequence, head)
        return BackwardHead(pipeline, memory, sequence, head, watch)

    def _dot(self, pipeline: Backward, sequence: Sequence, head: int) -> np.ndarray:
        with ieee_mode(), np.errstate(all="ignore"):
            group = dot_do_o(pipeline, self._memory(pipeline), sequence, head)
        return group.writes[0][2][: sequence.seqlen_q, 0]

    def run(self, pipeline: Forward | Backward, block: Block) -> dict[str, Span]:
        """The block's rows of each output."""
        heads = [self.head(pipeline, block.sequence, head) for head in block.heads(self.problem)]
        parts = [outputs_of(head, block) for head in heads]
        spans = parts[0]
        if isinstance(pipeline, Backward) and block.side == "queries":
            d = self._dot(pipeline, block.sequence, block.head)[block.start : block.stop]
            spans["d"] = Span(d, d)
        elif isinstance(pipeline, Backward):
            sums = {name: group_sum(pipeline, [part[name].low for part in parts]) for name in spans}
            spans = {name: Span(x, x) for name, x in sums.items()}
        if pipeline.restated:  # the host cuts off the columns that it padded
            shapes = logical_shapes(self.problem)
            spans |= {
                name: span._replace(low=span.low[:, : shapes[name][-1]], high=span.high[:, : shapes[name][-1]])
                for name, span in spans.items()
                if span.low.ndim == 2
            }
        return spans


def group_sum(pipeline: Backward, parts: list[np.ndarray]) -> np.ndarray:
    """dK or dV from those of a group's query heads."""
    if len(parts) == 1:
        return parts[0]
    with np.errstate(all="ignore"):
        return host.host_sum(np.stack(parts), (1, *parts[0].shape), pipeline.group_lanes, pipeline.key_cast)[0]


def workgroups(head: Any, block: Block, whole: bool = False) -> Iterator[tuple[Work, Workgroup]]:
    """Run those of one query head that add to a block. Unless `whole`, one for dQ computes only the block's rows."""
    kernel = head.kernel
    works = list(kernel.schedule(block.sequence, head.head).each())
    rows = [work for work in works if work.top < block.stop and block.start < work.bottom]
    keys = [work for work in works if work.left < block.stop and block.start < work.right]
    if block.side == "forward":
        yield from ((work, head.run(work)) for work in rows)
    elif kernel.accumulator is None:
        chain = Work(0, 0, round_up(block.sequence.seqlen_q, kernel.tile.rows), 0, len(works) * kernel.tile.keys)
        yield chain, head.run_chained(keys if block.side == "keys" else works, chain)
    elif block.side == "keys" or whole:
        yield from ((work, head.run(work)) for work in (keys if block.side == "keys" else rows))
    else:
        for work in rows:
            top = max(work.top, block.start - (block.start - work.top) % kernel.tile.rows)
            yield work, head.run(work, [(top, min(work.bottom, top + round_up(block.stop - top, kernel.tile.rows)))])


class Write(NamedTuple):
    """What a workgroup stores in a block, or adds to it."""

    split: int
    rows: slice  # of the block
    values: np.ndarray


def outputs_of(head: Any, block: Block) -> dict[str, Span]:
    """What one query head gives a block."""
    writes: dict[str, list[Write]] = {}
    with ieee_mode(), np.errstate(all="ignore"):
        for work, group in workgroups(head, block):
            for view, box, values, _ in group.writes:
                top, bottom = max(box.top, block.start), min(box.bottom, block.stop)
                if top < bottom:
                    part = values[top - box.top : bottom - box.top, : view.slice.columns]
                    rows = slice(top - block.start, bottom - block.start)
                    writes.setdefault(view.tensor.name, []).append(Write(work.split, rows, part))
        if block.side == "queries":
            return _query_gradient(head, block, writes.get(dq_target(head.kernel), []))
        names = ("dv", "dk") if block.side == "keys" else ("o", "lse")
        stored = {name: _stored(head, block, name, writes.get(name, [])) for name in names if name in head.ports.memory}
        if block.side == "forward" and (combine := head.kernel.combine):
            o, lse = (
                np.stack([_stored(head, block, name, writes.get(name, []), split) for split in range(combine.splits)])
                for name in ("o_acc", "lse_acc")
            )
            o, lse = combine.merge(o, lse)
            stored = {"o": head.kernel.o_cast.encode(o), "lse": head.kernel.float_cast.encode(lse)}
    return {name: Span(x, x) for name, x in stored.items()}


def _stored(head: Any, block: Block, name: str, writes: list[Write], split: int | None = None) -> np.ndarray:
    tensor = head.ports.memory[name]
    shape = block.stop - block.start, tensor.layout.extent("column") * tensor.itemsize
    out = np.full(shape, tensor.allocation.fill, np.uint8).view(tensor.dtype)
    for write in writes:
        if split in (None, write.split):
            out[write.rows] = write.values
    return out if "column" in tensor.layout.axes else out[:, 0]


def _query_gradient(head: BackwardHead, block: Block, writes: list[Write]) -> dict[str, Span]:
    kernel, shape = head.kernel, (block.stop - block.start, head.problem.hdim_q)
    if kernel.accumulator is None:
        dq = _stored(head, block, "dq", writes)
        return {"dq": Span(dq, dq)}
    if (add := kernel.unordered_add) is None:
        total = np.zeros(shape, np.float32)
        for split in sorted({write.split for write in writes}):
            part = np.zeros(shape, np.float32)
            for write in (write for write in writes if write.split == split):
                part[write.rows] += write.values
            total = flushed(total + flushed(part, kernel.limit), kernel.limit)
        dq = kernel.finish_dq(total)
        return {"dq": Span(dq, dq)}
    addends = Addends(shape, add)
    for write in writes:
        addends.record(write.rows.start, write.values)
    low, high, bounded = addends.interval(tuple(np.indices(shape)))
    free = bounded & (addends.counts > 2)[:, None]  # two addends commute
    ends = [np.where(free, end, addends.total) for end in (low, high)]
    finishes = {"dq_acc": widen, "dq": lambda total: kernel.finish_dq(widen(total))}
    return {
        name: Span(finish(ends[0]), finish(ends[1]), partial(addends.explain, finish=finish))
        for name, finish in finishes.items()
    }
