"""Running the workgroups of one block again, alone, on inputs that are laid out once."""

from collections.abc import Callable, Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.layout import Role
from fmha_ref.backends.model_memory import memory_with_inputs
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import Tensors, head_of, logical_shapes
from fmha_ref.tiles import host
from fmha_ref.tiles.access import LaunchMemory, PackedInputs, Tiles, Write
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.dq import ChainedDq, SplitDq
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Select
from fmha_ref.tiles.launches import dot_do_o_launch, main_launch
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.runner import Sink, run
from fmha_ref.tiles.tensors import AttentionTensor
from fmha_ref.tiles.work import Rect
from fmha_ref.verify.bits import differs, ordinal
from fmha_ref.verify.blocks import Block, as_matrix
from fmha_ref.verify.compare import Comparison, read_by_backward
from fmha_ref.verify.legal.addends import UNEXPLAINED, Addends

_KEPT_LAYOUTS = 4
_MOST_PACKED_ROWS = 2**13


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
        """Which elements lie outside their two ends."""
        outside = differs(got, self.low)
        if self.high is not self.low and outside.any():
            low, high, at = (ordinal(x[outside]) for x in (self.low, self.high, got))
            outside[outside] = (at < np.minimum(low, high)) | (at > np.maximum(low, high))
        return outside


class Replay(Sink):
    """What some workgroups did when they ran again. Their writes are kept here, and never reach memory."""

    lands = False

    def __init__(self, names: Collection[str] = ()) -> None:
        """`names` are the intermediates to keep."""
        super().__init__(self._keep if names else None)
        self._names = names
        self.tiles: dict[Rect, Tensors] = {}  # for each step, in order, its intermediates by name
        self.writes: list[Write] = []

    def _keep(self, name: str, rect: Rect, values: np.ndarray) -> None:
        if name in self._names:
            self.tiles.setdefault(rect, {})[name] = np.array(values, order="K")

    def write(self, write: Write) -> None:
        """Keep the write."""
        self.writes.append(write)

    def pieces(self, name: str, block: Block, split: int | None = None) -> Iterator[tuple[slice, np.ndarray]]:
        """What was written to a block of a tensor, or of one of its splits: rows of the block, and their values."""
        for write in self.writes:
            top = max(write.box.top, block.start)
            bottom = min(write.box.bottom, block.stop)
            if write.name == name and top < bottom and split in (None, write.work.split):
                values = write.values[0, top - write.box.top : bottom - write.box.top, : write.view.matrix.columns]
                yield slice(top - block.start, bottom - block.start), values

    def stored(self, tensor: AttentionTensor, block: Block) -> np.ndarray:
        """A block of a tensor as the stores would leave it. What none reaches holds the allocation's fill."""
        shape = block.stop - block.start, tensor.layout.extent("column") * tensor.itemsize
        values = np.full(shape, tensor.allocation.fill, np.uint8).view(tensor.dtype)
        for rows, piece in self.pieces(tensor.name, block):
            values[rows] = piece
        return values if "column" in tensor.layout.axes else values[:, 0]


class Replayer:
    """Runs blocks of one case under any pipeline. No replay changes the memory that the next one reads."""

    def __init__(self, case: Case, earlier: Tensors) -> None:
        """`earlier` is what the backward reads besides the case's inputs: `o`, `lse`, and any `d`."""
        self.case = case
        self.problem = case.problem
        self.earlier = earlier
        self._memories: dict[Hashable, AttentionMemory] = {}
        self._packed: dict[int | None, PackedInputs] = {}  # of the forward's last tile, and of the backward

    @classmethod
    def of(cls, comparison: Comparison) -> "Replayer":
        """A replayer in which each stage reads the dump's own earlier tensors, or else the model's."""
        forward = {name: x for name, x in comparison.model.outputs.items() if name in ("o", "lse")}
        return cls(comparison.case, forward | read_by_backward(comparison.got))

    def memory(self, pipeline: Forward | Backward) -> AttentionMemory:
        """The inputs as this pipeline lays them out. The last few layouts are kept."""
        key = pipeline.layouts, pipeline.host_change
        memory = self._memories.pop(key, None)
        if memory is None:
            memory = memory_with_inputs(pipeline, self.case, self.earlier)
        self._memories[key] = memory  # the newest comes last
        if len(self._memories) > _KEPT_LAYOUTS:
            del self._memories[next(iter(self._memories))]
        return memory

    def replace_earlier(self, name: str, block: Block, values: np.ndarray) -> None:
        """From now on the backward reads these values in a block's rows of `o` or `lse`."""
        block.of(self.problem, name, self.earlier[name])[...] = values
        for memory in self._memories.values():
            if name in memory and memory[name].layout.role is Role.INPUT:
                rows = as_matrix(block.of(self.problem, name, memory[name].array))
                rows[:, : as_matrix(values).shape[1]] = as_matrix(values)  # a host may have padded the columns

    def tiles(self, pipeline: Forward | Backward) -> Tiles:
        """What a part of the pipeline needs when it is called alone."""
        launch = main_launch(pipeline)
        return Tiles(LaunchMemory(launch.name, launch.operands, self.memory(pipeline), {}), pipeline.ops)

    def replay(self, pipeline: Forward | Backward, block: Block, head: int, names: Collection[str] = ()) -> Replay:
        """Run the main launch's workgroups of one query head that add to a block, and keep these intermediates."""
        memory = self.memory(pipeline)
        if isinstance(pipeline, Backward):
            if names:  # intermediates belong to one head, even where a workgroup takes several
                pipeline = replace(pipeline, group_sum="host")
            for each in [head] if pipeline.group_sum == "host" else block.heads(self.problem):
                d = head_of(self.problem, "d", memory["d"].array, block.sequence, each)
                if "d" in self.earlier:
                    d[:] = head_of(self.problem, "d", self.earlier["d"], block.sequence, each)
                else:
                    d[:] = self._d(pipeline, block.sequence, each)
        span = range(block.start, block.stop)
        rows, keys = ((), span) if block.side == "keys" else (span, ())
        replay = Replay(names)
        replay.packed = self._packed_inputs(pipeline)
        run([main_launch(pipeline)], memory, pipeline.ops, Select([(block.sequence, head)], rows, keys), replay)
        return replay

    def _packed_inputs(self, pipeline: Forward | Backward) -> PackedInputs | None:
        """Those of the last replay with this tile. Packing takes as long as the products of a few rows."""
        longest = max(self.problem.max_seqlen_q, self.problem.max_seqlen_k)
        if pipeline.knows_addresses or longest > _MOST_PACKED_ROWS:  # another kernel may read other values
            return None
        kind = pipeline.tile.block_n if isinstance(pipeline, Forward) else None
        if kind is not None and kind not in self._packed:
            self._packed = {None: self._packed.get(None, {})}
        return self._packed.setdefault(kind, {})

    def _d(self, pipeline: Backward, sequence: Sequence, head: int) -> np.ndarray:
        memory = self.memory(pipeline)
        replay = Replay()
        run([dot_do_o_launch(pipeline)], memory, pipeline.ops, Select([(sequence, head)]), replay)
        return replay.stored(memory["d"], Block("queries", sequence, head, 0, sequence.seqlen_q))

    def run(self, pipeline: Forward | Backward, block: Block) -> dict[str, Span]:
        """The block's rows of each output."""
        memory = self.memory(pipeline)
        heads = block.heads(self.problem)
        if isinstance(pipeline, Backward) and pipeline.group_sum != "host":  # the first head's workgroups take them all
            heads = heads[:1]
        replays = [self.replay(pipeline, block, head) for head in heads]
        with ieee_mode(), np.errstate(all="ignore"):
            if isinstance(pipeline, Forward):
                spans = _exactly(_o_and_lse(pipeline, memory, block, replays[0]))
            elif block.side == "keys":
                by_head = {name: [each.stored(memory[name], block) for each in replays] for name in ("dv", "dk")}
                spans = _exactly({name: group_sum(pipeline, parts) for name, parts in by_head.items()})
            else:
                d = self._d(pipeline, block.sequence, block.head)[block.start : block.stop]
                spans = _dq(pipeline, memory, block, replays[0]) | _exactly({"d": d})
        if pipeline.host_change:  # the host cuts off the columns that it padded
            shapes = logical_shapes(self.problem)
            for name, span in spans.items():
                if span.low.ndim == 2:
                    columns = shapes[name][-1]
                    spans[name] = span._replace(low=span.low[:, :columns], high=span.high[:, :columns])
        return spans


def group_sum(pipeline: Backward, parts: list[np.ndarray]) -> np.ndarray:
    """dK or dV from those of a group's query heads."""
    if len(parts) == 1:
        return parts[0]
    with np.errstate(all="ignore"):
        return host.host_sum(np.stack(parts), (1, *parts[0].shape), pipeline.group_lanes, pipeline.dkv_cast)[0]


def _exactly(tensors: Tensors) -> dict[str, Span]:
    return {name: Span(x, x) for name, x in tensors.items()}


def _o_and_lse(kernel: Forward, memory: AttentionMemory, block: Block, replay: Replay) -> Tensors:
    if kernel.combine is None:
        return {name: replay.stored(memory[name], block) for name in ("o", "lse") if name in memory}
    splits = [Replay() for _ in range(kernel.combine.splits)]
    for write in replay.writes:
        splits[write.work.split].write(write)
    names = "o_acc", *kernel.combine.statistics
    o, lse = kernel.combine.merge(*(np.stack([each.stored(memory[name], block) for each in splits]) for name in names))
    return {"o": kernel.o_cast.encode(o), "lse": kernel.float_cast.encode(lse)}


def _dq(kernel: Backward, memory: AttentionMemory, block: Block, replay: Replay) -> dict[str, Span]:
    dq = kernel.dq
    shape = block.stop - block.start, memory.problem.hdim_q
    if isinstance(dq, ChainedDq):
        return _exactly({"dq": replay.stored(memory["dq"], block)})
    if isinstance(dq, SplitDq):
        splits = {split: np.zeros(shape, np.float32) for split in sorted({each.work.split for each in replay.writes})}
        for split, total in splits.items():
            for rows, share in replay.pieces(dq.target, block, split):
                total[rows] += share
        return _exactly({"dq": kernel.finish_dq(dq.sum_splits(splits.values(), shape, kernel.ftz))})

    addends = Addends(shape, dq.add)
    for rows, share in replay.pieces(dq.target, block):
        addends.record(rows.start, share)
    low, high, bounded = addends.interval(tuple(np.indices(shape)))
    order_matters = bounded & (addends.counts > 2)[:, None] & ~addends.only_zeros  # two addends commute
    low = np.where(order_matters, low, addends.total)
    high = np.where(order_matters, high, addends.total)
    finishes = {"dq_acc": widen, "dq": lambda total: kernel.finish_dq(widen(total))}
    return {
        name: Span(finish(low), finish(high), partial(addends.explain, finish=finish))
        for name, finish in finishes.items()
    }
