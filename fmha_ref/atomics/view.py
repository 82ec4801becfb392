"""A kernel's window on one head of a tensor. Every global load, store and atomic of a pipeline goes through one.

The unit of access is a rectangle. Where it lies inside the region that is known to be in bounds, it is a strided
slice of the allocation; the rest goes element by element, to whatever address the kernel's arithmetic gives.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.guards import REJECTED, U32, Guard
from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.space import Allocation
from fmha_ref.problem.problem import Sequence

MAX_SAMPLES = 16


class Box(NamedTuple):
    """Rows [top, bottom) and columns [left, right) of the matrix in memory."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def empty(self) -> bool:
        return min(self.shape) <= 0

    def within(self, outer: "Box") -> tuple[slice, slice]:
        return np.s_[self.top - outer.top : self.bottom - outer.top, self.left - outer.left : self.right - outer.left]

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        return np.arange(self.top, self.bottom)[:, None], np.arange(self.left, self.right)[None, :]


class View:
    def __init__(
        self,
        memory: Memory,
        name: str,
        sequence: Sequence,
        head: int,
        guard: Guard,
        *,
        split: int = 0,
        splits: int = 1,
        origin: int = 0,
        bound: int | None = None,
    ) -> None:
        """`origin` is the row from which the kernel counts a swizzle's blocks; `bound` replaces the guard's."""
        self.space, self.tensor, self.guard, self.head, self.origin = memory.space, memory[name], guard, head, origin
        self.slice = self.tensor.slice(sequence, head, split)  # what the kernel means to address
        self.exists = split < self.tensor.layout.extent("split")
        self.swizzle, size = self.tensor.layout.swizzle, self.tensor.itemsize
        used = memory[guard.strides_of or name].slice(sequence, head, 0 if guard.spans_splits else split)
        for axis, stride in guard.assumed:
            used.terms[axis] = used.terms[axis]._replace(stride=stride)
        split_bytes = used.terms["split"].stride * size * guard.spans_splits
        self.base = self.tensor.allocation.base + guard.offset(used, size)
        self.base_wrapped = guard.offset(used, size) != used.offset * size
        self.skip, self.stride = split * split_bytes, used.stride * size
        self.wraps = guard.bound is not None and guard.rule.wraps
        self.bound = self.true_bound = None
        if guard.bound:
            self.true_bound = (guard.bound(used) if bound is None else bound) * size + (splits - 1) * split_bytes
            self.bound = self.true_bound % U32 if self.wraps else self.true_bound
        self.samples: dict[Box, np.ndarray] = {}  # values that moved outside the clean region, for the report

    @property
    def faithful(self) -> bool:
        """The kernel's arithmetic gives each element its own address."""
        aligned = not self.swizzle or self.origin % self.swizzle.rows == 0
        same_stride = self.stride == self.slice.stride * self.tensor.itemsize or self.slice.rows <= 1
        return self.base + self.skip == self.tensor.address(self.slice) and same_stride and aligned

    @cached_property
    def _backing(self) -> tuple[Allocation | None, int]:
        """The allocation that holds the first rows whole, in range and unwrapped, and how many it holds."""
        start, width = self.base + self.skip, self.slice.columns * self.tensor.itemsize
        if not (holders := self.space.touching(start, start + 1)):
            return None, 0
        room = holders[0].end - start if self.bound is None else min(holders[0].end - start, self.bound - self.skip)
        if room < width or (self.swizzle and self.origin % self.swizzle.rows):
            return None, 0
        rows = min(self.slice.rows, (room - width) // self.stride + 1) if self.stride else self.slice.rows
        return holders[0], rows - rows % self.swizzle.rows if self.swizzle else rows

    @cached_property
    def clean_rows(self) -> int:
        """Rows below this one reach their own elements, and need no further look."""
        backing, rows = self._backing
        return rows if self.exists and self.faithful and backing is self.tensor.allocation else 0

    def offsets(self, rows: np.ndarray, columns: np.ndarray, origin: int | None = None) -> np.ndarray:
        """Bytes from `base`, before any wrap."""
        if self.swizzle:
            inner = (rows - (self.origin if origin is None else origin)) % self.swizzle.rows
            rows, columns = rows - inner, self.swizzle.index[inner, columns]
        return self.skip + rows * self.stride + columns * self.tensor.itemsize

    def resolve(self, box: Box, writing: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each element's address, whether it passes the coordinate tests, and whether it reaches memory."""
        guard, size, (rows, columns) = self.guard, self.tensor.itemsize, box.indices()
        passes = ((rows < self.slice.rows) | (not guard.rows)) & ((columns < self.slice.columns) | (not guard.columns))
        offsets, lands = self.offsets(rows, columns), passes
        if self.wraps and writing and not guard.lanes_off:
            offsets, lands = offsets + REJECTED * ~passes, np.ones(box.shape, bool)
        if self.wraps:
            offsets %= U32
        if self.bound is not None:
            within = columns * size % max(guard.lane_bytes, size)
            lands = lands & guard.rule.keeps(offsets, size, within, guard.lane_bytes, self.bound)
        return self.base + offsets, passes, lands

    def tested_off(self, box: Box) -> bool:
        """The whole box fails a coordinate test."""
        rows, columns = box.top >= self.slice.rows, box.left >= self.slice.columns
        return (self.guard.rows and rows) or (self.guard.columns and columns)

    def load(self, box: Box) -> np.ndarray:
        """The elements, in the tensor's type. The result may share memory with the allocation."""
        direct, fringe = self._cut(box)
        if direct == box:
            return self._noted(box, self._read(box))
        values = np.zeros(box.shape, self.tensor.dtype)
        if not direct.empty:
            values[direct.within(box)] = self._noted(direct, self._read(direct))
        for part in fringe:
            if self.guard.filler or not self.tested_off(part):
                addresses, passes, lands = self.resolve(part, writing=False)
                target = values[part.within(box)]
                target[lands] = self.space.gather(addresses[lands], self.tensor.dtype)
                target.view(f"u{target.itemsize}")[~passes] = self.guard.filler
                self._noted(part, target)
        return values

    def write(self, box: Box, values: np.ndarray, add: AtomicAdd | None = None) -> None:
        """Store `values`, or add them atomically."""
        (direct, fringe), size = self._cut(box), self.tensor.itemsize
        if not direct.empty:
            part = self._noted(direct, values[direct.within(box)])
            self._write(direct, self.swizzle.apply(part) if self.swizzle else part, add)
        for piece in fringe:
            addresses, _, lands = self.resolve(piece, writing=True)
            addresses, landing = addresses[lands], self._noted(piece, values[piece.within(box)])[lands]
            if add is None:
                self.space.scatter(addresses, landing)
                continue
            for backing, chosen in self.space.route(addresses):
                starts = (addresses[chosen] - backing.base) // size
                add.add_rows(backing.data.view(self.tensor.dtype), starts, landing[chosen][:, None])

    def _cut(self, box: Box) -> tuple[Box, list[Box]]:
        """The part of a box that is a plain strided slice, and the rest."""
        top, bottom, left, right = box
        row, column = max(top, min(bottom, self._backing[1])), max(left, min(right, self.slice.columns))
        if top < 0 or (self.swizzle and (top % self.swizzle.rows or row % self.swizzle.rows)):
            row = top
        rest = Box(top, row, column, right), Box(row, bottom, left, right)
        return Box(top, row, left, column), [part for part in rest if not part.empty]

    def _start(self, box: Box) -> tuple[np.ndarray, int]:
        backing = self._backing[0] or self.tensor.allocation
        return (
            backing.data,
            self.base + self.skip - backing.base + box.top * self.stride + box.left * self.tensor.itemsize,
        )

    def _strided(self, box: Box) -> np.ndarray:
        if box.empty:
            return np.zeros(box.shape, self.tensor.dtype)
        return np.ndarray(box.shape, self.tensor.dtype, *self._start(box), (self.stride, self.tensor.itemsize))

    def _read(self, box: Box) -> np.ndarray:
        return self.swizzle.undo(self._strided(box)) if self.swizzle else self._strided(box)

    def _write(self, box: Box, values: np.ndarray, add: AtomicAdd | None) -> None:
        if add is None:
            self._strided(box)[...] = values
        else:
            data, start = self._start(box)
            starts = (start + np.arange(len(values)) * self.stride) // self.tensor.itemsize
            add.add_rows(data.view(self.tensor.dtype), starts, values)

    def _noted(self, box: Box, values: np.ndarray) -> np.ndarray:
        """Keep values that moved outside the clean region: of a box that repeats, the most telling."""
        if box.bottom > self.clean_rows or box.right > self.slice.columns or box.top < 0:
            kept = self.samples.get(box)
            if len(self.samples) < MAX_SAMPLES if kept is None else interest(values).max() > interest(kept).max():
                self.samples[box] = values.copy()
        return values


def interest(values: np.ndarray) -> np.ndarray:
    """2 for a NaN, 1 for any other bits but zero."""
    with np.errstate(invalid="ignore"):
        return (values != values).astype(np.int8) + (values.view(f"u{values.itemsize}") != 0)
