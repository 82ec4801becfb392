"""The one runner. It cuts each launch into jobs, computes them on threads, and lands their writes in order."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from threading import Event

import numpy as np

from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.access import LaunchMemory, PackedInputs, Show, Tiles, Write
from fmha_ref.tiles.audit import strays
from fmha_ref.tiles.batch import STRIP_ROWS, Heads
from fmha_ref.tiles.launch import Grain, Job, Launch, Select, arranged
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.ops import Ops
from fmha_ref.tiles.threads import in_order
from fmha_ref.tiles.views import KeptViews

_FEW_THREADS = 4
_COST_OF_A_ROUND = 0.05  # the share that is added to a launch's time by each further job that every thread has


class Sink:
    """Takes what a run produces; it has nothing to do with attention sinks."""

    lands = True  # whether writes reach memory; those of a replay do not

    def __init__(self, show: Show | None = None) -> None:
        self.show = show
        self.views: KeptViews = {}
        self.packed: PackedInputs | None = None
        self.p_cast_losses: list[CastCounts] = []

    def write(self, write: Write) -> None:
        """Called for every store and atomic add. Those of one head come in the order in which they land."""

    def finished(self, scores: int) -> None:
        """Called after a job's last write, with its share of the scores."""


@dataclass
class _Task:
    """A job in some heads."""

    job: Job
    heads: int
    only_samples: bool = False  # it repeats some work with its padding, so that the report has the dropped values
    landed: Event = field(default_factory=Event)  # set once its writes have landed
    earlier_landed: Event | None = None  # that of the task before it in these heads, if its own thread may land them


def run(
    launches: Iterable[Launch], memory: AttentionMemory, ops: Ops, select: Select, sink: Sink, threads: int = 1
) -> None:
    """Run launches one after another. A head's writes land in a fixed order, so no result depends on the threads."""
    _keep_freed_tiles()
    for launch in launches:
        shared = LaunchMemory(launch.name, launch.operands, memory, sink.views, sink.packed)
        alike = launch.alike(select.heads)
        alone = bool(sink.show) or (sink.lands and _order_matters(launch, shared, alike))
        own_ops = ops
        if not launch.walks_scores:
            own_ops = ops.on_cpu()
        elif alone:
            own_ops = ops.on_cpu("its workgroups may write to the same addresses, so their order matters")
        # A stray write that reaches an input would race with the threads that read that.
        is_serial = launch.one_thread or memory.tensors_may_touch or not own_ops.takes_threads
        own_threads = 1 if is_serial else threads
        if alone or select.order != "ascending":
            alike = [Heads([head]) for head in arranged(select.heads, select.order)]
        tasks: Iterator[_Task]
        if alone:  # batches would change the order in which workgroups write
            tasks = (_Task(job, 1) for heads in alike for job in launch.jobs(heads, select, Grain()))
        else:
            tasks = _batched(launch, alike, shared, select, sink, own_ops.step_size(own_threads), own_threads)
        _run_tasks(tasks, shared, own_ops, sink, own_threads)


def _run_tasks(tasks: Iterable[_Task], shared: LaunchMemory, ops: Ops, sink: Sink, threads: int) -> None:
    def land(task: _Task, tiles: Tiles) -> None:
        for write in tiles.writes:
            tiles.land(write)
        task.landed.set()

    def compute(task: _Task) -> tuple[_Task, Tiles]:
        tiles = Tiles(shared, ops, sink.show)
        task.job.program(tiles)
        if sink.lands and task.earlier_landed and task.earlier_landed.is_set():
            land(task, tiles)
        return task, tiles

    with ops.running():
        for task, tiles in in_order((partial(compute, task) for task in tasks), threads, shared.abandoned.set):
            if sink.lands and not task.landed.is_set():
                land(task, tiles)
            if not task.only_samples:
                for write in tiles.writes:
                    sink.write(write)
                sink.p_cast_losses += [CastCounts(*ops.numpy(lost).tolist()) for lost in tiles.p_cast_losses]
                sink.finished(task.job.scores * task.heads)


def _batched(
    launch: Launch, alike: list[Heads], shared: LaunchMemory, select: Select, sink: Sink, size: int, threads: int
) -> Iterator[_Task]:
    """Jobs of as many workgroups and heads as make a step of about `size` scores."""
    for heads in alike:
        trims = launch.can_trim and (not sink.lands or _trims(launch, shared, heads))
        grain, count = _grain(launch, heads, select, Grain(trims, size), threads)
        count = _whole_groups(count, shared.memory.problem.group)
        if trims and sink.lands and launch.knows_addresses and select.rows is None:
            last_row = select._replace(rows=(heads.sequence.seqlen_q - 1,))
            yield from (_Task(job, 1, only_samples=True) for job in launch.jobs(heads.cut(0, 1), last_row, Grain()))
        for start in range(0, len(heads), count):
            part = heads.cut(start, count)
            yield from _one_after_another(launch.jobs(part, select, grain), len(part))


def _grain(launch: Launch, heads: Heads, select: Select, largest: Grain, threads: int) -> tuple[Grain, int]:
    """How to cut these heads' work so that every thread has some, and how many heads a job takes."""
    if len(heads) == threads == 1:
        return largest, 1
    head_size = max(sum(job.size for job in launch.jobs(heads, select, largest._replace(size=0))), 1)
    count = len(select.heads)
    if threads <= _FEW_THREADS:  # enough jobs that none waits long for the last
        jobs = 4 * threads
        grain = largest._replace(parts=ceil_div(jobs, count))
    else:  # only one thread at a time runs Python, so as few jobs and steps as will do
        jobs = threads
        grain = largest._replace(parts=_parts_that_fill(threads, count), strip_rows=4 * STRIP_ROWS)
    return grain, max(min(largest.size // head_size, count // jobs), 1)


def _parts_that_fill(threads: int, heads: int) -> int:
    """Into how many jobs to cut each head, so that the last round of jobs leaves few threads idle."""

    def duration(parts: int) -> float:
        rounds = ceil_div(parts * heads, threads)
        return rounds / parts * (1 + _COST_OF_A_ROUND * rounds)

    return min(range(1, ceil_div(4 * threads, heads) + 1), key=duration)


def _one_after_another(jobs: Iterable[Job], heads: int) -> Iterator[_Task]:
    """The jobs of some heads that no other heads' writes meet. A job's own thread may land its writes in turn."""
    landed = Event()
    landed.set()
    for job in jobs:
        task = _Task(job, heads, earlier_landed=landed)
        landed = task.landed
        yield task


def _order_matters(launch: Launch, shared: LaunchMemory, alike: list[Heads]) -> bool:
    """Whether two workgroups could meet at an address, other than by adding to the same element of their head."""
    memory = shared.memory
    written = [memory[name] for name, operand in launch.operands.items() if operand.extent.writing]
    if launch.one_thread or memory.tensors_may_touch or any(tensor.layout.overlaps for tensor in written):
        return True
    return any(strays(launch, shared.views(heads), lambda each: each.extent.writing) for heads in alike)


def _trims(launch: Launch, shared: LaunchMemory, heads: Heads) -> bool:
    """Whether to leave out the rows of padding. One head still computes them, so enough others must gain."""
    if not launch.knows_addresses:
        return True
    padding = -heads.sequence.seqlen_q % launch.tile.block_m
    if len(heads) * padding < 2 * launch.tile.block_m:
        return False
    return not strays(launch, shared.views(heads), lambda operand: operand.extent.side != "keys")


def _whole_groups(count: int, group: int) -> int:
    """Grouped heads share their tiles of K and V, so a batch should not divide them."""
    return count - count % group or count


@cache
def _keep_freed_tiles() -> None:
    """glibc gives freed memory back to the system unless it has seen a block of at least half the size come and go.

    Every step would then fault its tiles' pages in again, and threads queue for that.
    """
    np.empty(2**24, np.uint8)
