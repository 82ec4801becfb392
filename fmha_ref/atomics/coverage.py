"""Which rows of each output were stored: "never written" is not "written as zero"."""

from collections.abc import Iterator

import numpy as np

from fmha_ref.atomics.layout import Role, Slice
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import MAX_RANGES, Finding, merge_ranges
from fmha_ref.atomics.view import View
from fmha_ref.problem.problem import Sequence

Key = tuple[str, int, int, int]  # tensor, batch, head, split


class Coverage:
    """Outputs are stored in whole rows, so coverage is a list of row ranges for each head."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.stored: dict[Key, list[np.ndarray]] = {}
        self.stages: dict[str, str] = {}
        self.reads: list[tuple[str, View, np.ndarray]] = []

    def add(self, stage: str, writing: bool, view: View, boxes: np.ndarray) -> None:
        if view.tensor.layout.role is Role.OUTPUT:
            rows = np.minimum(np.maximum(boxes[:, :2], 0), view.clean_rows)
            if writing:
                self.stored.setdefault(_key(view.tensor, view.slice), []).append(rows)
                self.stages[view.tensor.name] = stage
            else:
                self.reads.append((stage, view, rows))

    def findings(self, slices: list[tuple[Sequence, int]]) -> Iterator[Finding]:
        skipped = self.memory.problem.min_seqlen_q
        for tensor in self.memory.tensors.values():
            if tensor.layout.role is Role.OUTPUT and not tensor.layout.scratch:
                for sequence, head in slices:
                    if not (skipped and sequence.seqlen_q <= skipped and tensor.name in ("o", "lse")):
                        yield from self._unwritten(tensor, tensor.slice(sequence, head))
        for stage, view, rows in sorted(self.reads, key=lambda read: _key(read[1].tensor, read[1].slice)):
            for top, bottom in self._holes(view.tensor, view.slice):
                if count := int(np.diff(np.clip(rows, top, bottom)).sum()) * view.slice.columns:
                    fix = (
                        f"No earlier stage stores rows {top} to {bottom - 1}. Store them, or clear {view.tensor.name}."
                    )
                    yield _finding("unwritten_read", stage, view.tensor, view.slice, (top, bottom), count, fix)

    def _unwritten(self, tensor: Tensor, slice_: Slice) -> Iterator[Finding]:
        for top, bottom in self._holes(tensor, slice_):
            fix = (
                f"No workgroup stores rows {top} to {bottom - 1} of batch {slice_.batch}, head {slice_.head} at their "
                "own address, so they keep the buffer's old bytes. Check the grid against the kernel's tile, and any "
                "early return."
            )
            stage, count = self.stages.get(tensor.name, "the launch"), (bottom - top) * slice_.columns
            yield _finding("unwritten", stage, tensor, slice_, (top, bottom), count, fix)

    def _holes(self, tensor: Tensor, slice_: Slice) -> list[tuple[int, int]]:
        rows = np.concatenate([[[0, 0], [slice_.rows, slice_.rows]], *self.stored.get(_key(tensor, slice_), ())])
        rows = rows[rows[:, 0].argsort(kind="stable")]
        reached, starts = np.maximum.accumulate(rows[:-1, 1]), rows[1:, 0]
        return list(zip(reached[starts > reached].tolist(), starts[starts > reached].tolist(), strict=True))


def _key(tensor: Tensor, slice_: Slice) -> Key:
    return tensor.name, slice_.batch, slice_.head, slice_.split


def _finding(
    kind: str, stage: str, tensor: Tensor, slice_: Slice, rows: tuple[int, int], count: int, fix: str
) -> Finding:
    starts = [(slice_.offset + row * slice_.stride) * tensor.itemsize for row in (rows[0], rows[1] - 1)]
    width, stride = slice_.columns * tensor.itemsize, slice_.stride * tensor.itemsize
    ranges = [(starts[0], starts[1] + width)]
    if stride and rows[1] - rows[0] <= MAX_RANGES:
        ranges = [(start, start + width) for start in range(starts[0], starts[1] + 1, stride)]
    return Finding(kind, tensor.name, stage, count, merge_ranges(ranges), row=rows[0], column=0, fix=fix)
