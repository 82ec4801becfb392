"""Which rows of each output were stored: "never written" is not "written as zero"."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.advice import describe_value
from fmha_ref.atomics.layout import Role, Slice
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import MAX_RANGES, Finding, merge_ranges
from fmha_ref.atomics.view import View
from fmha_ref.problem.problem import MAX_SEQLEN, Sequence

Key = tuple[str, int, int, int]  # tensor, batch, head, split


class Visit(NamedTuple):
    stage: str
    tile_rows: int


class Coverage:
    """Outputs are stored in whole rows, so coverage is a list of row ranges for each head."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.stored: dict[Key, list[np.ndarray]] = {}
        self.writers: dict[str, Visit] = {}
        self.reads: list[tuple[Visit, View, np.ndarray]] = []

    def add(self, stage: str, writing: bool, view: View, tile_rows: int, boxes: np.ndarray) -> None:
        if writing:
            self.writers[view.tensor.name] = Visit(stage, tile_rows)
        if view.tensor.layout.role is Role.OUTPUT:
            rows = np.minimum(np.maximum(boxes[:, :2], 0), view.clean_rows)
            if writing:
                self.stored.setdefault(_key(view.tensor, view.slice), []).append(rows)
            else:
                self.reads.append((Visit(stage, tile_rows), view, rows))

    def findings(self, slices: list[tuple[Sequence, int]]) -> Iterator[Finding]:
        skipped = self.memory.problem.min_seqlen_q
        for tensor in self.memory.tensors.values():
            if tensor.name in self.writers and tensor.layout.overlaps:
                yield _overlap(tensor, self.writers[tensor.name].stage)
            if tensor.layout.role is Role.OUTPUT and not tensor.layout.scratch:
                for sequence, head in slices:
                    if not (skipped and sequence.seqlen_q <= skipped and tensor.name in ("o", "lse")):
                        yield from self._unwritten(tensor, tensor.slice(sequence, head))
        for visit, view, rows in sorted(self.reads, key=lambda read: _key(read[1].tensor, read[1].slice)):
            for top, bottom in self._holes(view.tensor, view.slice):
                if count := int(np.diff(np.clip(rows, top, bottom)).sum()) * view.slice.columns:
                    fix = f"No stage stores rows {top} to {bottom - 1}. Store them, or clear {view.tensor.name}."
                    yield _finding("unwritten_read", visit, view.tensor, view.slice, range(top, bottom), count, fix)

    def _unwritten(self, tensor: Tensor, slice_: Slice) -> Iterator[Finding]:
        for top, bottom in self._holes(tensor, slice_):
            fix = (
                f"Nothing stores rows {top} to {bottom - 1} at their own address. "
                "Check the grid against the kernel's tile, and any early return."
            )
            visit, count = (
                self.writers.get(tensor.name, Visit("the launch", MAX_SEQLEN)),
                (bottom - top) * slice_.columns,
            )
            yield _finding("unwritten", visit, tensor, slice_, range(top, bottom), count, fix)

    def _holes(self, tensor: Tensor, slice_: Slice) -> list[tuple[int, int]]:
        rows = np.concatenate([[[0, 0], [slice_.rows, slice_.rows]], *self.stored.get(_key(tensor, slice_), ())])
        rows = rows[rows[:, 0].argsort(kind="stable")]
        reached, starts = np.maximum.accumulate(rows[:-1, 1]), rows[1:, 0]
        return list(zip(reached[starts > reached].tolist(), starts[starts > reached].tolist(), strict=True))


def _key(tensor: Tensor, slice_: Slice) -> Key:
    return tensor.name, slice_.batch, slice_.head, slice_.split


def _overlap(tensor: Tensor, stage: str) -> Finding:
    """Each write goes where its strides say, so no single access shows this."""
    layout = tensor.layout
    axes = zip(layout.axes, layout.shape, layout.strides, strict=True)
    steps = ", ".join(f"{axis} {extent} x {stride}" for axis, extent, stride in axes if extent > 1)
    fix = f"Its extents and strides are {steps}. Make each stride at least the span of the faster axes."
    return Finding("overlap", tensor.name, stage, math.prod(layout.shape), ((0, tensor.allocation.size),), fix=fix)


def _finding(kind: str, visit: Visit, tensor: Tensor, slice_: Slice, rows: range, count: int, fix: str) -> Finding:
    """Its workgroup is the one whose tile holds the first row, whether or not that was launched."""
    width, x = slice_.columns * tensor.itemsize, rows[0] // visit.tile_rows
    few = len(rows) <= MAX_RANGES
    starts = [(slice_.offset + row * slice_.stride) * tensor.itemsize for row in (rows if few else (rows[0], rows[-1]))]
    ranges = merge_ranges([(start, start + width) for start in starts] if few else [(starts[0], starts[1] + width)])
    place = (x, slice_.head, slice_.batch), x * visit.tile_rows, rows[0], 0
    old = describe_value(np.full(tensor.itemsize, tensor.allocation.fill, np.uint8).view(tensor.dtype)[0])
    return Finding(kind, tensor.name, visit.stage, count, ranges, *place, value=f"{old}, the old bytes", fix=fix)
