"""The one runner. `run` computes launches on threads, and `audit` walks their addresses without any values."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.access import HeadViews, KeptViews, PackedInputs, Show, Tiles, Write
from fmha_ref.tiles.findings import BY_TILE, Access, memory_report
from fmha_ref.tiles.operand import Displacement, Operand, OperandView
from fmha_ref.tiles.ops import Ops
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.tiles.threads import in_order
from fmha_ref.tiles.work import Schedule, TileShape, Work

T = TypeVar("T")
Order = Literal["ascending", "descending"] | int
"""The order in which workgroups commit their writes, and so that of the atomic adds. A number is a shuffle's seed."""
Head = tuple[Sequence, int]
Indices = tuple[int, ...] | range


class Select(NamedTuple):
    """Which part of a launch runs. `rows` and `keys` are sorted, and None is all of them."""

    heads: list[Head]
    rows: Indices | None = None  # the query rows whose O, LSE or dQ are wanted
    keys: Indices | None = None  # the keys whose dK and dV are wanted
    order: Order = "ascending"


class Job(NamedTuple):
    """A program, bound to a batch of work."""

    program: Callable[[Tiles], None]
    scores: int  # how many it computes, which measures its cost
    later_heads: int = 0  # it also reads this many query heads after its own


@dataclass(frozen=True)
class Launch:
    """One kernel launch: its work, the tensors that it uses, and its program."""

    name: str
    tile: TileShape
    schedule: Schedule
    operands: Mapping[str, Operand]
    jobs: Callable[[Sequence, int, Select], Iterable[Job]]  # a head's chosen work, in the order in which it commits
    one_thread: bool = False


class Sink:
    """Takes what a run produces; it has nothing to do with attention sinks.

    This one lets each write reach memory; a replay overrides that.
    """

    def __init__(self, show: Show | None = None) -> None:
        self.show = show
        self.views: KeptViews = {}
        self.packed: PackedInputs | None = None
        self.p_cast_losses: list[CastCounts] = []

    def write(self, write: Write) -> None:
        """Called for every store and atomic add, in the order in which they land."""
        write.view.write(write.box, write.values, write.add)

    def finished(self, job: Job) -> None:
        """Called after a job's last write."""


def run(
    launches: Iterable[Launch], memory: AttentionMemory, ops: Ops, select: Select, sink: Sink, threads: int = 1
) -> None:
    """Run launches one after another. Jobs commit in a fixed order, so no result depends on the threads."""
    for launch in launches:
        tasks = _tasks(launch, memory, ops, select, sink)
        for job, tiles in in_order(tasks, 1 if launch.one_thread else threads):
            for write in tiles.writes:
                sink.write(write)
            sink.p_cast_losses += tiles.p_cast_losses
            sink.finished(job)


def _tasks(
    launch: Launch, memory: AttentionMemory, ops: Ops, select: Select, sink: Sink
) -> Iterator[Callable[[], tuple[Job, Tiles]]]:
    def compute(job: Job, views: list[HeadViews]) -> tuple[Job, Tiles]:
        tiles = Tiles(views, ops, sink.show)
        job.program(tiles)
        return job, tiles

    for sequence, head in arranged(select.heads, select.order):
        views: list[HeadViews] = []
        for job in launch.jobs(sequence, head, select):
            for other in range(head + len(views), head + job.later_heads + 1):
                views.append(
                    HeadViews(launch.name, launch.operands, memory, (sequence, other), sink.views, sink.packed)
                )
            yield partial(compute, job, views[: job.later_heads + 1])


def arranged(items: list[T], order: Order, salt: object = None) -> list[T]:
    """The items in an order. A seed shuffles by hash, so that it means the same order on every machine."""
    if isinstance(order, int):
        ranks = sorted(range(len(items)), key=lambda n: hashlib.sha256(f"{order} {salt} {n}".encode()).digest())
        return [items[n] for n in ranks]
    return items[::-1] if order == "descending" else items


def overlaps(chosen: Indices | None, start: int, end: int) -> bool:
    """Whether some of the chosen rows or keys lie in [start, end)."""
    return chosen is None or bisect_left(chosen, start) < bisect_left(chosen, end)


def all_rows(sequence: Sequence, head: int, block_m: int) -> Work:
    """One row of work that stands for a workgroup on each tile of a head's query rows."""
    return Work.of(sequence, head, np.array([BY_TILE]), q_end=round_up(sequence.seqlen_q, block_m))


def chained_rows(sequence: Sequence, head: int, block_m: int) -> Work:
    """The rows of a workgroup that keeps all of a head's dQ. It has a tile of them even where there are none."""
    return all_rows(sequence._replace(seqlen_q=max(sequence.seqlen_q, 1)), head, block_m)


def audit(
    launches: list[Launch], memory: AttentionMemory, heads: list[Head], views: KeptViews | None = None
) -> MemoryReport:
    """The memory report of these heads. With the `views` of a run, its findings quote the values that strayed."""
    return memory_report(memory, accesses(launches, memory, heads, views), heads)


def accesses(
    launches: list[Launch], memory: AttentionMemory, heads: list[Head], views: KeptViews | None = None
) -> Iterator[Access]:
    """What the launches load and write: a rectangle for each workgroup and tensor, which covers its whole walk."""
    for head in heads:
        for launch in launches:
            of_head = HeadViews(launch.name, launch.operands, memory, head, {} if views is None else views)
            work = launch.schedule(*head)
            walks = [(operand, work) for operand in launch.operands.values()]
            if work.sink_end.any():
                sinks = work.with_columns(k_start=0, k_end=work.sink_end)
                walks += [(operand, sinks) for operand in launch.operands.values() if operand.extent.side != "rows"]
            for operand, walk in walks:
                for view, part in _by_view(launch, of_head, operand, walk):
                    yield from _by_piece(_access(launch, operand, view, part))


def _by_piece(access: Access) -> Iterator[Access]:
    if not access.view.pieces:
        yield access
    for top, bottom, view in access.view.pieces:
        boxes = access.boxes.copy()
        boxes[:, :2] = boxes[:, :2].clip(top, bottom)
        yield replace(access, view=view, boxes=boxes)


def _by_view(launch: Launch, views: HeadViews, operand: Operand, work: Work) -> Iterator[tuple[OperandView, Work]]:
    """The work, grouped by the view through which it reaches an operand."""
    name = operand.name
    extent = operand.extent
    if extent.repeats > 1:
        work = work.take(np.arange(len(work)).repeat(extent.repeats))
    if extent.once_a_head:
        yield views.view(name), chained_rows(views.sequence, views.head, launch.tile.block_m)
    elif extent.splits:
        count = extent.splits(views.sequence, views.head)
        for split in range(max(count + extent.padding_splits, extent.least_splits)):
            yield views.view(name, split), work
    elif operand.displacement:
        moves = [operand.displacement(views.sequence, row) for row in work.rows()]
        rows = np.array([move.rows for move in moves], np.int64)
        keys = np.array([move.keys for move in moves], np.int64)
        work = work.with_columns(
            q_start=work.q_start + rows, q_end=work.q_end + rows, k_start=work.k_start + keys, k_end=work.k_end + keys
        )
        splits = work.split.tolist() if views.has_splits(name) else [0] * len(work)
        indices: dict[tuple[int, int, int | None], list[int]] = {}
        for n, move in enumerate(moves):
            indices.setdefault((splits[n], move.origin, move.bound), []).append(n)
        for (split, origin, bound), index in indices.items():
            yield views.view(name, split, Displacement(origin=origin, bound=bound)), work.take(np.array(index))
    elif views.has_splits(name) and work.split.any():
        for split in np.unique(work.split).tolist():
            yield views.view(name, split), work.take(work.split == split)
    else:
        yield views.view(name), work


def _access(launch: Launch, operand: Operand, view: OperandView, work: Work) -> Access:
    layout = view.tensor.layout
    boxes = np.empty((len(work), 4), np.int64)
    for column, corner in enumerate(operand.extent.corners(layout, work)):
        boxes[:, column] = corner
    top = boxes[:, 0]
    bottom = boxes[:, 1]
    if operand.guard.needs_work:
        has_keys = (work.k_end > work.k_start) | (work.sink_end > 0)
        np.copyto(bottom, top, where=~(has_keys & (work.q_end > work.q_start)))
    if operand.guard.lookahead:
        bottom[bottom > top] += operand.guard.lookahead
    if operand.guard.least_rows:
        np.maximum(bottom, top + operand.guard.least_rows, out=bottom, where=bottom > top)
    boxes[:, 3] += operand.guard.spare_columns
    tile_rows = operand.extent.tile_rows(layout, launch.tile)
    return Access(launch.name, operand.extent.writing, view, tile_rows, work.block, boxes)
