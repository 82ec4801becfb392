"""The model's memory report: from the rectangles that each stage accesses to findings in the terms of attention."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.atomics.coverage import WHOLE_LAUNCH, Hole, checked_outputs, row_holes
from fmha_ref.atomics.fates import Fate
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.report import HARMLESS, Finding, MemoryReport, Wording, describe_value
from fmha_ref.atomics.walk import Miss, Walk
from fmha_ref.problem.problem import MAX_SEQLEN, Sequence
from fmha_ref.tiles.advice import fix_for, fix_for_overlap
from fmha_ref.tiles.operand import OperandView
from fmha_ref.tiles.tensors import AttentionMemory, AttentionTensor, Slice

BY_TILE = -1  # in place of a workgroup: each tile of rows has its own, numbered as the tiles are
WORDING = Wording(
    workgroup="workgroup {} of head {}, batch {}",
    own="the same head",
    neighbour="another head, batch or sequence",
    rest_written="the rows of every sequence that runs are written",
)


@dataclass(frozen=True)
class Access:
    """The rectangles that one stage loads or writes through one view. Empty ones are ignored."""

    stage: str
    writing: bool
    view: OperandView
    tile_rows: int
    workgroups: np.ndarray  # [n]: grid x, or BY_TILE
    boxes: np.ndarray  # [n, 4]: top, bottom, left, right


def memory_report(
    memory: AttentionMemory, accesses: Iterable[Access], heads: list[tuple[Sequence, int]]
) -> MemoryReport:
    """The report of one pass. `heads` are those that ran, whose outputs should be written."""
    ranked: list[tuple[tuple[int, ...], Finding]] = []
    highest: dict[str, int] = {}
    stores = _Stores(memory)
    for access in accesses:
        boxes = access.boxes
        used = (boxes[:, 1] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 2])
        if not used.all():
            access = replace(access, workgroups=access.workgroups[used], boxes=boxes[used])
        if not len(access.boxes):
            continue
        stores.add(access)
        view = access.view
        walk = Walk(view, access.boxes, access.writing, view.owns)
        for miss in walk.misses():
            for finding in _findings(access, miss):
                rank = view.slice.batch, view.head, view.slice.split, miss.row, miss.column, *(finding.workgroup or ())
                ranked.append((rank, finding))
        if walk.highest is not None:
            highest[view.tensor.name] = max(walk.highest, highest.get(view.tensor.name, walk.highest))
    findings = [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]
    findings += [*stores.overlaps(), *stores.unwritten(heads), *stores.unwritten_reads()]
    highest = {name: highest[name] for name in memory.tensors if name in highest}
    return MemoryReport.of(findings, highest, memory.sizes, WORDING)


def _findings(access: Access, miss: Miss) -> Iterator[Finding]:
    """Give a miss its workgroup, tile and fix. One that an overflow caused is counted as an `offset_wrap` too."""
    view = access.view
    spilled = miss.fate is Fate.MISPLACED and view.guard.spills and miss.column >= view.slice.columns
    kinds = [(Fate.PADDING if spilled else miss.fate).kind(access.writing)]
    if miss.wrapped and miss.real:
        kinds.append("offset_wrap")

    tops, bottoms, lefts, rights = access.boxes.T
    covering = np.flatnonzero(
        (tops <= miss.row) & (miss.row < bottoms) & (lefts <= miss.column) & (miss.column < rights)
    )
    first = covering[access.workgroups[covering].argmin()]
    x = int(access.workgroups[first])
    if x == BY_TILE:
        x = miss.row // access.tile_rows
    for kind in kinds:
        yield Finding(
            kind,
            view.tensor.name,
            access.stage,
            miss.accesses,
            miss.ranges,
            workgroup=(x, view.head, view.slice.batch),
            tile=miss.row - (miss.row - int(tops[first])) % access.tile_rows,
            row=miss.row,
            column=miss.column,
            lands_in=miss.lands_in,
            value=miss.value,
            fix="" if kind in HARMLESS else fix_for(view, miss, access.tile_rows),
            real=miss.real,
        )


class _Stores:
    """Which rows of each head of each output are stored at their own address, and which are read."""

    def __init__(self, memory: AttentionMemory) -> None:
        self.memory = memory
        self.last_write: dict[str, Access] = {}  # by tensor
        self.stored: dict[tuple[str, int, int, int], list[np.ndarray]] = {}
        self.reads: list[Access] = []

    def add(self, access: Access) -> None:
        view = access.view
        if access.writing:
            self.last_write[view.tensor.name] = access
        if view.tensor.layout.role is not Role.OUTPUT:
            return
        if access.writing:
            self.stored.setdefault(_key(view.tensor, view.slice), []).append(_clean_rows(access))
        else:
            self.reads.append(access)

    def overlaps(self) -> Iterator[Finding]:
        """Each write goes where its strides say, so no single access shows that two elements share an address."""
        for name, access in self.last_write.items():
            layout = access.view.tensor.layout
            if layout.overlaps:
                ranges = ((0, access.view.tensor.allocation.size),)
                yield Finding(
                    "overlap", name, access.stage, math.prod(layout.shape), ranges, fix=fix_for_overlap(layout)
                )

    def unwritten(self, heads: list[tuple[Sequence, int]]) -> Iterator[Finding]:
        for output in checked_outputs(self.memory):
            tensor = self.memory[output.name]
            for slice_ in tensor.required(heads):
                for rows, hole in self._holes(tensor, slice_):
                    fix = (
                        f"Nothing stores rows {rows[0]} to {rows[-1]} at their own address. "
                        "Check the grid against the kernel's tile, and any early return."
                    )
                    yield _unwritten(tensor, slice_, hole, self.last_write.get(tensor.name), fix)

    def unwritten_reads(self) -> Iterator[Finding]:
        for access in sorted(self.reads, key=lambda read: _key(read.view.tensor, read.view.slice)):
            tensor = access.view.tensor
            slice_ = access.view.slice
            for rows, hole in self._holes(tensor, slice_):
                count = int(np.diff(np.clip(_clean_rows(access), rows.start, rows.stop)).sum()) * slice_.columns
                if count:
                    fix = f"No stage stores rows {rows[0]} to {rows[-1]}. Store them, or clear {tensor.name}."
                    yield replace(_unwritten(tensor, slice_, hole, access, fix), kind="unwritten_read", count=count)

    def _holes(self, tensor: AttentionTensor, slice_: Slice) -> Iterator[tuple[range, Hole]]:
        return row_holes(tensor, self.stored.get(_key(tensor, slice_), ()), slice_)


def _key(tensor: AttentionTensor, slice_: Slice) -> tuple[str, int, int, int]:
    return tensor.name, slice_.batch, slice_.head, slice_.split


def _clean_rows(access: Access) -> np.ndarray:
    return np.minimum(np.maximum(access.boxes[:, :2], 0), access.view.clean_rows)


def _unwritten(tensor: AttentionTensor, slice_: Slice, hole: Hole, access: Access | None, fix: str) -> Finding:
    """The workgroup named is the one whose tile holds the hole's first row, whether or not that was launched."""
    tile_rows = access.tile_rows if access else MAX_SEQLEN
    x = (hole.row or 0) // tile_rows
    old = np.full(tensor.itemsize, tensor.allocation.fill, np.uint8).view(tensor.dtype)[0]
    return replace(
        hole.unwritten(tensor, access.stage if access else WHOLE_LAUNCH),
        workgroup=(x, slice_.head, slice_.batch),
        tile=x * tile_rows,
        value=f"{describe_value(old)}, the old bytes",
        fix=fix,
    )
