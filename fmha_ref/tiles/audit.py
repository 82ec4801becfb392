"""A launch's addresses, walked without any values."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np

from fmha_ref.atomics.fates import Fate
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.atomics.walk import Walk
from fmha_ref.problem.head_batch import Head
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.findings import Access, memory_report
from fmha_ref.tiles.launch import Launch, chained_rows
from fmha_ref.tiles.operand import Displacement, Operand, OperandView
from fmha_ref.tiles.tensors import AttentionMemory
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
    return memory_report(memory, chain(repeated, accesses(launches, memory, apart, kept)), sorted(firsts + apart))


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
    work = launch.schedule(views.sequence, views.head)
    walks = [(operand, work) for operand in launch.operands.values()]
    if work.sink_end.any():
        sinks = work.with_columns(k_start=0, k_end=work.sink_end)
        walks += [(operand, sinks) for operand in launch.operands.values() if operand.extent.side != "rows"]
    for operand, walk in walks:
        for view, part in _by_view(launch, views, operand, walk):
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
