"""How a kernel's tensor lies in its allocation."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

import numpy as np


class Role(Enum):
    INPUT = "input"
    OUTPUT = "output"  # allocated uninitialised: the kernel must store every element
    ZEROED = "zeroed"  # cleared by the host before the launch


@dataclass(frozen=True, eq=False)
class Swizzle:
    """Rows are stored in blocks. `index[r, c]` is where element (r, c) of a block lies within it."""

    index: np.ndarray

    @property
    def rows(self) -> int:
        return len(self.index)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Whole blocks from logical to memory order."""
        return values.reshape(-1, self.index.size).take(np.argsort(self.index, None), 1).reshape(values.shape)

    def undo(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(-1, self.index.size).take(self.index.ravel(), 1).reshape(values.shape)


@dataclass(frozen=True)
class Layout:
    """A tensor as one kernel wants it. The user's placement can replace `strides`."""

    name: str
    dtype: np.dtype
    role: Role
    axes: tuple[str, ...]  # of: split, batch, row, head, column. A bystander has others
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    size: int | None = None  # in elements, if more than the strides span
    column_major: bool = False  # the row axis is the contiguous one, so a kernel's rows are the logical columns
    swizzle: Swizzle | None = None
    scratch: bool = False  # a workspace: its padding is the kernel's to use
    per_query_head: bool = False  # dK or dV under GQA, for which a caller may allocate only the KV heads
    packed: bool = False  # two elements to a byte along the contiguous axis; shape and strides count bytes
    # Sequences back to back, each as [heads, splits, rows, columns] with this many splits. Strides cannot say that.
    splits_by_sequence: tuple[int, ...] | None = None

    def extent(self, axis: str) -> int:
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def stride(self, axis: str) -> int:
        return self.strides[self.axes.index(axis)] if axis in self.axes else 0

    @property
    def overlaps(self) -> bool:
        """Some axis steps by less than the faster ones span, so two elements may have one address."""
        span = 1
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            if extent > 1 and stride < span:
                return 0 not in self.shape
            span += (extent - 1) * stride
        return False


def dense_strides(axes: Sequence[str], shape: Sequence[int], order: Sequence[str] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the axes from slowest to fastest, and may name absent ones."""
    strides, step = {}, 1
    for axis in reversed([a for a in order or axes if a in axes]):
        strides[axis] = step
        step *= shape[axes.index(axis)]
    return tuple(strides[axis] for axis in axes)


class Term(NamedTuple):
    """One product of a slice's offset: position x stride, in elements."""

    position: int
    stride: int


class Slice(NamedTuple):
    """One head of one sequence: the matrix that a workgroup means to address."""

    batch: int
    head: int
    split: int
    terms: dict[str, Term]  # by axis; in group mode "batch" is the sequence's first row
    rows: int
    columns: int
    stride: int  # elements from row to row

    @property
    def offset(self) -> int:
        return sum(position * stride for position, stride in self.terms.values())
