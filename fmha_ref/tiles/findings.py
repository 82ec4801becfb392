"""The model's memory report: from the rectangles that each stage accesses to findings in the terms of attention."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.atomics.coverage import WHOLE_LAUNCH, checked_outputs, missing_rows, row_ranges
from fmha_ref.atomics.fates import Fate
from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.report import HARMLESS, Finding, MemoryReport, Wording, describe_value, merge_runs
from fmha_ref.atomics.walk import Miss, Walk
from fmha_ref.problem.problem import MAX_SEQLEN, Sequence
from fmha_ref.tiles.advice import fix_for, fix_for_overlap
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.operand import OperandView
from fmha_ref.tiles.tensors import AttentionTensor, Slice

BY_TILE = -1  # in place of a workgroup: each tile of rows has its own, numbered as the tiles are
WORDING = Wording(
    workgroup="workgroup {} of head {}, batch {}",
    own="the same head",
    neighbour="another head, batch or sequence",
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
    shifts: np.ndarray | None = None  # it stands for the same accesses of several heads, so many bytes further each

    def without_empty(self) -> "Access":
        """The same, with only the boxes that hold an element."""
        used = (self.boxes[:, 1] > self.boxes[:, 0]) & (self.boxes[:, 3] > self.boxes[:, 2])
        return self if used.all() else replace(self, workgroups=self.workgroups[used], boxes=self.boxes[used])


def memory_report(
    memory: AttentionMemory, accesses: Iterable[Access], heads: list[tuple[Sequence, int]]
) -> MemoryReport:
    """The report of one pass. `heads` are those that ran, whose outputs should be written."""
    ranked: list[tuple[tuple[int, ...], Finding]] = []
    highest: dict[str, int] = {}
    stores = _Stores(memory)
    for access in map(Access.without_empty, accesses):
        if not len(access.boxes):
            continue
        stores.add(access)
        view = access.view
        walk = Walk(view, access.boxes, access.writing)
        for miss in walk.misses():
            rank = view.matrix.batch, view.head, view.matrix.split, miss.row, miss.column
            ranked += [((*rank, *(finding.workgroup or ())), finding) for finding in _findings(access, miss)]
        if walk.highest is not None:
            last = walk.highest + (0 if access.shifts is None else int(access.shifts.max()))
            highest[view.tensor.name] = max(last, highest.get(view.tensor.name, last))
    findings = [finding for _, finding in sorted(ranked, key=lambda pair: pair[0])]
    findings += [*stores.overlaps(), *stores.unwritten(heads), *stores.unwritten_reads()]
    highest = {name: highest[name] for name in memory.tensors if name in highest}
    return MemoryReport.of(findings, highest, memory.sizes)


def _findings(access: Access, miss: Miss) -> Iterator[Finding]:
    """Give a miss its workgroup, tile and fix. One that an overflow caused is counted as an `offset_wrap` too."""
    view = access.view
    spilled = miss.fate is Fate.MISPLACED and view.guard.spills and miss.column >= view.matrix.columns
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
    if access.shifts is not None:
        miss = _in_all_heads(miss, access.shifts)
    for kind in kinds:
        yield Finding(
            kind,
            view.tensor.name,
            access.stage,
            miss.accesses,
            miss.ranges,
            workgroup=(x, view.head, view.matrix.batch),
            tile=miss.row - (miss.row - int(tops[first])) % access.tile_rows,
            row=miss.row,
            column=miss.column,
            lands_in=miss.lands_in,
            value=miss.value,
            fix="" if kind in HARMLESS else fix_for(view, miss, access.tile_rows),
            real=miss.real,
            wording=WORDING,
        )


def _in_all_heads(miss: Miss, shifts: np.ndarray) -> Miss:
    lows, highs = np.array(miss.ranges).T
    lows, highs = merge_runs((shifts[:, None] + lows).ravel(), np.tile(highs - lows, len(shifts)))
    ranges = tuple(zip(lows.tolist(), highs.tolist(), strict=True))
    return miss._replace(accesses=miss.accesses * len(shifts), ranges=ranges)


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
            self.stored.setdefault(_key(view.tensor, view.matrix), []).append(_clean_rows(access))
        else:
            self.reads.append(access)

    def overlaps(self) -> Iterator[Finding]:
        """Each write goes where its strides say, so no single access shows that two elements share an address."""
        for name, access in self.last_write.items():
            layout = access.view.tensor.layout
            if layout.overlaps:
                whole = ((0, self.memory.sizes[name]),)
                fix = fix_for_overlap(layout)
                yield Finding("overlap", name, access.stage, math.prod(layout.shape), whole, fix=fix)

    def unwritten(self, heads: list[tuple[Sequence, int]]) -> Iterator[Finding]:
        for output in checked_outputs(self.memory):
            tensor = self.memory[output.name]
            for slice_ in tensor.required(heads):
                for rows in self._missing_rows(tensor, slice_):
                    yield _unwritten(tensor, slice_, rows, self.last_write.get(tensor.name))

    def unwritten_reads(self) -> Iterator[Finding]:
        for access in sorted(self.reads, key=lambda read: _key(read.view.tensor, read.view.matrix)):
            tensor = access.view.tensor
            slice_ = access.view.matrix
            for rows in self._missing_rows(tensor, slice_):
                count = int(np.diff(np.clip(_clean_rows(access), rows.start, rows.stop)).sum()) * slice_.columns
                if count:
                    fix = f"No stage stores rows {rows[0]} to {rows[-1]}. Store them, or clear {tensor.name}."
                    yield replace(_unwritten(tensor, slice_, rows, access), kind="unwritten_read", count=count, fix=fix)

    def _missing_rows(self, tensor: AttentionTensor, slice_: Slice) -> list[range]:
        return missing_rows(self.stored.get(_key(tensor, slice_), ()), slice_)


def _key(tensor: AttentionTensor, slice_: Slice) -> tuple[str, int, int, int]:
    return tensor.name, slice_.batch, slice_.head, slice_.split


def _clean_rows(access: Access) -> np.ndarray:
    return np.minimum(np.maximum(access.boxes[:, :2], 0), access.view.clean_rows)


def _unwritten(tensor: AttentionTensor, slice_: Slice, rows: range, access: Access | None) -> Finding:
    """The workgroup named is the one whose tile holds the first of the rows, whether or not that was launched."""
    tile_rows = access.tile_rows if access else MAX_SEQLEN
    x = rows[0] // tile_rows
    old = np.full(tensor.itemsize, tensor.allocation.fill, np.uint8).view(tensor.dtype)[0]
    return Finding(
        "unwritten",
        tensor.name,
        access.stage if access else WHOLE_LAUNCH,
        len(rows) * slice_.columns,
        row_ranges(tensor, slice_, rows),
        workgroup=(x, slice_.head, slice_.batch),
        tile=x * tile_rows,
        row=rows[0],
        column=0,
        value=f"{describe_value(old)}, the old bytes",
        fix=f"Nothing stores rows {rows[0]} to {rows[-1]} at their own address. "
        "Check the grid against the kernel's tile, and any early return.",
        wording=WORDING,
    )
