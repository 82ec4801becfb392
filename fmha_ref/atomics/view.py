"""A kernel's window on one matrix of a tensor. Every global load, store and atomic of the model goes through one.

The unit of access is a rectangle. Where it lies inside the region that is known to be in bounds, it is a strided
slice of the allocation. The rest goes element by element, to whatever address the kernel's arithmetic gives.
"""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.guards import REJECTED, U32, Checks
from fmha_ref.atomics.layout import Matrix
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.space import AddressSpace, Allocation, align

MAX_SAMPLES = 16
_SAMPLING = threading.Lock()


class Box(NamedTuple):
    """Rows [top, bottom) and columns [left, right) of the matrix in memory."""

    top: int
    bottom: int
    left: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        """The counts of rows and columns."""
        return self.bottom - self.top, self.right - self.left

    @property
    def empty(self) -> bool:
        """Whether it holds no element."""
        return self.bottom <= self.top or self.right <= self.left

    def within(self, outer: "Box") -> tuple[slice, slice]:
        """The index of this box in an array that holds `outer`."""
        return np.s_[self.top - outer.top : self.bottom - outer.top, self.left - outer.left : self.right - outer.left]

    def overlap(self, other: "Box") -> "Box":
        """The elements that are in both boxes."""
        rows = max(self.top, other.top), min(self.bottom, other.bottom)
        return Box(*rows, max(self.left, other.left), min(self.right, other.right))

    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each element, as arrays that broadcast against each other."""
        return np.arange(self.top, self.bottom)[:, None], np.arange(self.left, self.right)[None, :]


@dataclass(eq=False, kw_only=True)
class View:
    """Loads and writes rectangles of a matrix, at the addresses that a kernel forms for them, right or wrong."""

    space: AddressSpace
    tensor: Tensor
    matrix: Matrix  # what the kernel means to address
    guard: Checks
    base: int  # the address in the kernel's descriptor
    stride: int  # bytes from row to row
    skip: int = 0  # bytes that are added to every lane's offset
    num_records: int | None = None  # the buffer bound in bytes, before it is cut to 32 bits; None is a raw pointer
    origin: int = 0  # the row from which the kernel counts a swizzle's blocks
    base_wrapped: bool = False  # the kernel's arithmetic for `base` overflowed
    exists: bool = True  # the tensor has this matrix at all
    spare: bool = False  # the kernel loads it in passing, and means none of its elements
    samples: dict[Box, np.ndarray] = field(default_factory=dict)  # values that moved outside the clean rows

    def __post_init__(self) -> None:
        self.swizzle = self.tensor.layout.swizzle
        self.wraps = self.num_records is not None and self.guard.rule.wraps  # offsets from the base have 32 bits
        self.bound = self.num_records % U32 if self.num_records and self.wraps else self.num_records
        lane_columns = max(self.guard.lane_bytes // self.tensor.itemsize, 1)
        self._stopped: dict[tuple[Box, bool], bool] = {}
        self.passing_columns = align(self.matrix.columns, lane_columns)  # those that a test of the column lets through

    @property
    def negative_bound(self) -> bool:
        """Whether the kernel's bound is below 0. The GPU takes that for nearly 4 GiB."""
        return self.num_records is not None and self.num_records < 0

    def owns(self, index: Index) -> np.ndarray | bool:
        """Which of some elements belong to whoever has this view. By default all do."""
        return True

    @property
    def faithful(self) -> bool:
        """Whether the kernel's arithmetic gives each element its own address."""
        aligned = not self.swizzle or self.origin % self.swizzle.rows == 0
        same_stride = self.stride == self.matrix.stride * self.tensor.itemsize or self.matrix.rows <= 1
        return self.base + self.skip == self.tensor.address(self.matrix.offset) and same_stride and aligned

    @cached_property
    def _backing(self) -> tuple[Allocation, int]:
        """The allocation that holds the first rows whole, in range and unwrapped, and how many rows it holds."""
        start = self.base + self.skip
        holders = self.space.touching(start, start + 1)
        if not holders:
            return self.tensor.allocation, 0
        room = holders[0].end - start
        width = self.matrix.columns * self.tensor.itemsize
        if self.bound is not None:
            rest_of_dword = -width % 4 if self.guard.lane_bytes else 0  # the bound stops a vector's dwords whole
            room = min(room, self.bound - self.skip - rest_of_dword)
        if room < width or (self.swizzle and self.origin % self.swizzle.rows):
            return self.tensor.allocation, 0
        rows = self.matrix.rows
        if self.stride:
            rows = min(rows, (room - width) // self.stride + 1)
        if self.swizzle:
            rows -= rows % self.swizzle.rows
        return holders[0], rows

    @property
    def direct_rows(self) -> int:
        """This many rows, from the first, are a plain strided slice of some allocation."""
        return self._backing[1]

    @cached_property
    def clean_rows(self) -> int:
        """This many rows, from the first, reach their own elements and can cause no finding."""
        backing, rows = self._backing
        return rows if self.exists and self.faithful and backing is self.tensor.allocation else 0

    def is_clean(self, box: Box) -> bool:
        """Whether a box lies within the clean rows and the matrix's columns."""
        return box.top >= 0 and box.bottom <= self.clean_rows and box.right <= self.matrix.columns

    def is_real(self, box: Box) -> bool:
        """Whether a box holds only elements of the matrix, and none of a tile's padding."""
        inside = box.top >= 0 and box.bottom <= self.matrix.rows and box.right <= self.matrix.columns
        return inside and not self.spare

    def tested_off(self, box: Box) -> bool:
        """Whether the whole box fails a coordinate test."""
        if self.guard.rows and box.top >= self.matrix.rows:
            return True
        return self.guard.columns and box.left >= self.passing_columns

    def meant(self, box: Box) -> np.ndarray:
        """The address at which each element really lies."""
        stride = self.matrix.stride * self.tensor.itemsize
        return self.tensor.address(self.matrix.offset) + self._offsets(box, stride, origin=0)

    def resolve(self, box: Box, writing: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each element: the kernel's address, whether it passes the coordinate tests, and whether it lands."""
        guard = self.guard
        size = self.tensor.itemsize
        rows, columns = box.indices()
        row_passes = (rows < self.matrix.rows) | (not guard.rows)
        column_passes = (columns < self.passing_columns) | (not guard.columns)
        lands = passes = row_passes & column_passes
        offsets = self.skip + self._offsets(box, self.stride, self.origin)
        if self.wraps and writing and not guard.lanes_off:
            offsets += REJECTED * ~passes
            lands = np.ones(box.shape, bool)
        elif self.negative_bound and not guard.lanes_off:  # a load that fails a test is issued, and may go anywhere
            lands = np.ones(box.shape, bool)
        if self.wraps:
            offsets %= U32
        if self.bound is not None:
            within_lane = columns * size % max(guard.lane_bytes, size)
            lands = lands & guard.rule.keeps(offsets, size, within_lane, guard.lane_bytes, self.bound)
        return self.base + offsets, passes, lands

    def place(self, box: Box, writing: bool) -> tuple[int, int, int] | None:
        """A row of `Rectangles.places`, unless some access strays or gives a filler. Direct rows must be clean."""
        start = self.base + self.skip + box.top * self.stride + box.left * self.tensor.itemsize
        if self.is_clean(box):
            return start - self.tensor.allocation.base, *box.shape
        direct = self._direct(box)
        if box.top < 0 or not all(self._stops(part, writing) for part in _fringe(box, direct)):
            return None
        return (0, 0, 0) if direct.empty else (start - self.tensor.allocation.base, *direct.shape)

    def _stops(self, box: Box, writing: bool) -> bool:
        if not writing and (self.guard.filler or self.tested_off(box)):
            return not self.guard.filler
        if (box, writing) not in self._stopped:
            self._stopped[box, writing] = not self.resolve(box, writing)[2].any()
        return self._stopped[box, writing]

    def sample_stopped(self, box: Box, values: np.ndarray) -> None:
        """Keep for the report the values that a check stops, of a write that goes through `Rectangles`."""
        for part in _fringe(box, self._direct(box)):
            self._sampled(part, values[part.within(box)])

    def load(self, box: Box) -> np.ndarray:
        """The elements, in the tensor's type. The result may share memory with the allocation."""
        direct = self._direct(box)
        if direct == box:
            return self._read(box)
        values = np.zeros(box.shape, self.tensor.dtype)
        if not direct.empty:
            values[direct.within(box)] = self._read(direct)
        for part in _fringe(box, direct):
            if self.guard.filler or not self.tested_off(part):
                addresses, passes, lands = self.resolve(part, writing=False)
                target = values[part.within(box)]
                target[lands] = self.space.gather(addresses[lands], self.tensor.dtype)
                target.view(f"u{target.itemsize}")[~passes] = self.guard.filler
                self._sampled(part, target)
        return values

    def write(self, box: Box, values: np.ndarray, add: AtomicAdd | None = None) -> None:
        """Store `values`, or add them atomically."""
        direct = self._direct(box)
        if not direct.empty:
            self._write(direct, values[direct.within(box)], add)
        for part in _fringe(box, direct):
            addresses, _, lands = self.resolve(part, writing=True)
            addresses = addresses[lands]
            landing = self._sampled(part, values[part.within(box)])[lands]
            if add is None:
                self.space.scatter(addresses, landing)
                continue
            for backing, chosen in self.space.route(addresses):
                starts = (addresses[chosen] - backing.base) // self.tensor.itemsize
                add.add_rows(backing.data.view(self.tensor.dtype), starts, landing[chosen][:, None])

    def sample_value(self, box: Box, chosen: np.ndarray) -> np.generic | None:
        """Of the sampled values that moved at the chosen elements of a box: a NaN, or else one that is not zero."""
        moved = []
        for sampled, values in sorted(self.samples.items()):
            both = box.overlap(sampled)
            if not both.empty:
                mask = np.broadcast_to(chosen, box.shape)[both.within(box)]
                moved.append(values[both.within(sampled)][mask])
        every = np.concatenate(moved) if moved else np.empty(0)
        return every[_interest(every).argmax()] if every.size else None

    def _offsets(self, box: Box, stride: int, origin: int) -> np.ndarray:
        rows, columns = box.indices()
        if self.swizzle:
            row_in_block = (rows - origin) % self.swizzle.rows
            rows = rows - row_in_block
            columns = self.swizzle.index[row_in_block, columns]
        return rows * stride + columns * self.tensor.itemsize

    def _direct(self, box: Box) -> Box:
        """The top left part of a box that is a plain strided slice of an allocation."""
        top, bottom, left, right = box
        bottom = max(top, min(bottom, self.direct_rows))
        right = max(left, min(right, self.matrix.columns))
        if top < 0 or (self.swizzle and (top % self.swizzle.rows or bottom % self.swizzle.rows)):
            bottom = top
        return Box(top, bottom, left, right)

    def _start(self, box: Box) -> tuple[np.ndarray, int]:
        """The bytes that back a direct box, and where in them it starts."""
        backing = self._backing[0]
        address = self.base + self.skip + box.top * self.stride + box.left * self.tensor.itemsize
        return backing.data, address - backing.base

    def _strided(self, box: Box) -> np.ndarray:
        if box.empty:
            return np.zeros(box.shape, self.tensor.dtype)
        return np.ndarray(box.shape, self.tensor.dtype, *self._start(box), (self.stride, self.tensor.itemsize))

    def _read(self, box: Box) -> np.ndarray:
        values = self._strided(box)
        return self._sampled(box, self.swizzle.undo(values) if self.swizzle else values)

    def _write(self, box: Box, values: np.ndarray, add: AtomicAdd | None) -> None:
        self._sampled(box, values)
        if self.swizzle:
            values = self.swizzle.apply(values)
        if add is None:
            self._strided(box)[...] = values
        else:
            data, start = self._start(box)
            starts = (start + np.arange(len(values)) * self.stride) // self.tensor.itemsize
            add.add_rows(data.view(self.tensor.dtype), starts, values)

    def _sampled(self, box: Box, values: np.ndarray) -> np.ndarray:
        """Pass values on, and keep them for the report if the box is not clean.

        Threads load in no fixed order, so the boxes kept are the topmost and not the earliest. Of a box that repeats,
        values with a NaN are preferred, and then those that are not all zero.
        """
        if self.is_clean(box):
            return values
        samples = self.samples
        with _SAMPLING:
            if box in samples:
                keep = _interest(values).max() > _interest(samples[box]).max()
            else:
                keep = len(samples) < MAX_SAMPLES or box < max(samples)
            if keep:
                samples[box] = values.copy()
            if len(samples) > MAX_SAMPLES:
                del samples[max(samples)]
        return values


def _fringe(box: Box, direct: Box) -> list[Box]:
    """What is left of a box beside and below its direct part."""
    beside = Box(box.top, direct.bottom, direct.right, box.right)
    below = Box(direct.bottom, box.bottom, box.left, box.right)
    return [part for part in (beside, below) if not part.empty]


def _interest(values: np.ndarray) -> np.ndarray:
    """2 for a NaN, 1 for any other bits but zero."""
    with np.errstate(invalid="ignore"):
        return (values != values).astype(np.int8) + (values.view(f"u{values.itemsize}") != 0)
