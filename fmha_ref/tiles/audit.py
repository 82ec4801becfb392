"""A launch's addresses, walked without any values."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from fmha_ref.atomics.fates import Fate
from fmha_ref.atomics.layout import Layout
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.atomics.walk import Walk
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import is_pool
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.findings import Access, memory_report
from fmha_ref.tiles.launch import Launch, chained_rows
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.operand import Displacement, Operand, OperandView
from fmha_ref.tiles.page_advice import with_page_advice
from fmha_ref.tiles.page_findings import PagedLoads
from fmha_ref.tiles.views import AlikeViews, HeadViews, KeptViews
from fmha_ref.tiles.work import Work


def audit(
    launches: list[Launch], memory: AttentionMemory, heads: list[Head], views: KeptViews | None = None
) -> MemoryReport:
    """The memory report of these heads. With the `views` of a run, its findings quote the values that strayed.

    Where the first of some heads that are alike has no fault, the others have its findings at their own addresses.
    """
    kept = {} if views is None else views
    repeated: list[Access] = []
    firsts = []
    apart = []
    for alike in launches[0].alike(heads):
        if len(alike) > 1 and (found := _for_all(launches, memory, alike, kept)) is not None:
            repeated += found
            firsts.append(alike.members[0])
        else:
            apart += alike.members
    apart.sort()
    report = memory_report(memory, chain(repeated, accesses(launches, memory, apart, kept)), sorted(firsts + apart))
    if not memory.problem.paging:
        return report
    reports = [report, *(loads.report() for loads in paged_loads(launches, memory, heads))]
    return with_page_advice(MemoryReport.joined(reports), memory)


def _for_all(launches: list[Launch], memory: AttentionMemory, heads: Heads, kept: KeptViews) -> list[Access] | None:
    """The first head's accesses with the shifts of all, if those have nothing to report but what a check stops."""
    found = []
    for launch in launches:
        views = AlikeViews(launch.name, launch.operands, memory, heads.members, kept)
        for access in _of_head(launch, views.first):
            if (shifts := views.shifts(access.view)) is None:
                return None
            found.append(replace(access, shifts=shifts))
    first = memory_report(memory, (replace(access, shifts=None) for access in found), heads.members[:1])
    return None if first.faults or first.padding else found


def strays(launch: Launch, views: AlikeViews, among: Callable[[Operand], bool]) -> bool:
    """Whether an access of these heads to some operands lands on anything but its own element or a workspace's gap."""
    if not launch.knows_addresses:
        return False
    launch = replace(launch, operands={name: each for name, each in launch.operands.items() if among(each)})
    first = list(_of_head(launch, views.first))
    fates = _fates(first)
    if fates - {Fate.PADDING}:
        return True
    if not fates and all(views.shifts(access.view) is not None for access in first):
        return False  # every head does as the first
    return any(_fates(_of_head(launch, views.of(head))) - {Fate.PADDING} for head in views.heads.members[1:])


def _fates(accesses: Iterable[Access]) -> set[Fate]:
    """Those of the accesses that miss their element, and reach memory."""
    used = (access for access in map(Access.without_empty, accesses) if len(access.boxes))
    misses = (miss for each in used for miss in Walk(each.view, each.boxes, each.writing).misses())
    return {miss.fate for miss in misses if miss.fate.lands}


def accesses(
    launches: list[Launch], memory: AttentionMemory, heads: list[Head], views: KeptViews | None = None
) -> Iterator[Access]:
    """What the launches load and write: a rectangle for each workgroup and tensor, which covers its whole walk."""
    for head in heads:
        for launch in launches:
            yield from _of_head(
                launch, HeadViews(launch.name, launch.operands, memory, head, {} if views is None else views)
            )


def _of_head(launch: Launch, views: HeadViews) -> Iterator[Access]:
    for operand, walk in _walks(launch, views.sequence, views.head):
        if not is_pool(views.memory.problem, operand.name):
            for view, part in _by_view(launch, views, operand, walk):
                yield from _by_piece(_access(launch, operand, view, part))


def paged_loads(launches: list[Launch], memory: AttentionMemory, heads: list[Head]) -> Iterator[PagedLoads]:
    """What `accesses` leaves out: the loads from pools. The first query head of a KV head stands for its group."""
    problem = memory.problem
    for launch in launches:
        if not any(is_pool(problem, name) for name in launch.operands):
            continue
        groups = defaultdict(list)
        for sequence, head in heads:
            groups[sequence, head // problem.group, launch.kind_of_head(sequence, head)].append(head)
        for (sequence, kv_head, _), group in groups.items():
            for operand, walk in _walks(launch, sequence, group[0]):
                if not is_pool(problem, operand.name):
                    continue
                spans = _boxes(operand, memory[operand.name].layout, walk)[:, :2]
                has_keys = spans[:, 1] > spans[:, 0]
                origins = np.array([operand.origin(sequence, row) for row in walk.rows()])
                for origin in np.unique(origins[has_keys]).tolist():
                    used = has_keys & (origins == origin)
                    paged = memory.paged_head(operand.name, sequence, kv_head, origin)
                    block_n = launch.tile.block_n
                    yield PagedLoads(launch.name, paged, group, operand.guard, block_n, walk.block[used], spans[used])


def _walks(launch: Launch, sequence: Sequence, head: int) -> list[tuple[Operand, Work]]:
    """Each operand with one head's work, and again with the walk over any sink tokens."""
    work = launch.schedule(sequence, head)
    walks = [(operand, work) for operand in launch.operands.values()]
    if work.sink_end.any():
        sinks = work.with_columns(k_start=0, k_end=work.sink_end)
        walks += [(operand, sinks) for operand in launch.operands.values() if operand.extent.side != "rows"]
    return walks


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
    tile_rows = operand.extent.tile_rows(layout, launch.tile)
    return Access(launch.name, operand.extent.writing, view, tile_rows, work.block, _boxes(operand, layout, work))


def _boxes(operand: Operand, layout: Layout, work: Work) -> np.ndarray:
    """For each workgroup, the rectangle that covers its walk and its prefetches."""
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
    return boxes
