"""How a tensor lies in its allocation: its axes, strides and any permutation of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Self

import numpy as np

from fmha_ref.problem.errors import BadInput


class Role(Enum):
    """What an allocation holds when a launch starts."""

    INPUT = "input"
    OUTPUT = "output"  # allocated uninitialised: the kernel must store every element
    ZEROED = "zeroed"  # cleared by the host before the launch
    IN_PLACE = "in place"  # the caller's own values, which the kernel may read and write


@dataclass(frozen=True, eq=False)
class Swizzle:
    """Rows are stored in permuted blocks. `index[r, c]` is where element (r, c) of a block lies within it."""

    index: np.ndarray

    @property
    def rows(self) -> int:
        """The height of a block."""
        return len(self.index)

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Put whole blocks from logical order into memory order."""
        return values.reshape(-1, self.index.size).take(np.argsort(self.index, None), 1).reshape(values.shape)

    def undo(self, values: np.ndarray) -> np.ndarray:
        """Put whole blocks from memory order into logical order."""
        return values.reshape(-1, self.index.size).take(self.index.ravel(), 1).reshape(values.shape)


@dataclass(frozen=True)
class Layout:
    """A tensor as one kernel wants it. The user's placement can replace `strides`."""

    name: str
    dtype: np.dtype
    role: Role
    axes: tuple[str, ...]  # "row" and "column" span a matrix, and "split" counts a workspace's copies; others are free
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    size: int | None = None  # in elements, if not what the strides span
    column_major: bool = False  # the row axis is the contiguous one, so a kernel's rows are the logical columns
    swizzle: Swizzle | None = None
    scratch: bool = False  # a workspace: its padding is the kernel's to use
    may_be_short: bool = False  # callers are known to allocate too little, and that fault is worth reproducing
    packed: bool = False  # two elements to a byte along the contiguous axis; shape and strides count bytes

    def extent(self, axis: str) -> int:
        """The length of an axis, or 1 if the tensor lacks it."""
        return self.shape[self.axes.index(axis)] if axis in self.axes else 1

    def stride(self, axis: str) -> int:
        """The stride of an axis in elements, or 0 if the tensor lacks it."""
        return self.strides[self.axes.index(axis)] if axis in self.axes else 0

    @property
    def span(self) -> int:
        """The bytes that an allocation needs to hold every element."""
        if self.size is not None or 0 in self.shape:
            return (self.size or 0) * self.dtype.itemsize
        last = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    @property
    def overlaps(self) -> bool:
        """Whether two elements may have one address."""
        return overlap(self.shape, self.strides)

    def with_strides(self, strides: tuple[int, ...]) -> Self:
        """The same tensor with the user's strides. Those that the kernel cannot follow are refused."""
        name = self.name
        if "split" in self.axes and self.extent("split") == 1 and len(strides) == len(self.axes) - 1:
            strides = (0, *strides)  # that of a single split may be left out
        if len(strides) != len(self.axes):
            raise BadInput(f"{name} has the axes {', '.join(self.axes)}, but {len(strides)} strides are given")
        inner = "row" if self.column_major or "column" not in self.axes else "column"
        if self.packed:
            if any(stride % 2 for axis, stride in zip(self.axes, strides, strict=True) if axis != inner):
                raise BadInput(f"{name} holds two elements in a byte, so its strides must be even, not {list(strides)}")
            strides = tuple((stride + 1) // 2 for stride in strides)
        new = replace(self, strides=strides, size=None)
        if new.stride(inner) != 1 and new.extent(inner) > 1:
            raise BadInput(
                f"this kernel needs the {inner} axis of {name} contiguous, but its strides are {list(strides)}"
            )
        if self.swizzle and new.stride("row") != self.stride("row"):
            raise BadInput(
                f"this kernel permutes blocks of rows of {name}, so its row stride must be {self.stride('row')}"
            )
        return new


def overlap(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether some axis steps by less than the faster ones span, so that two elements may have one address."""
    span = 1
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if extent > 1 and stride < span:
            return 0 not in shape
        span += (extent - 1) * stride
    return False


def dense_strides(axes: Sequence[str], shape: Sequence[int], order: Sequence[str] | None = None) -> tuple[int, ...]:
    """Strides without gaps. `order` lists the axes from slowest to fastest, and may name absent ones."""
    strides = {}
    step = 1
    for axis in reversed(order or axes):
        if axis in axes:
            strides[axis] = step
            step *= shape[axes.index(axis)]
    return tuple(strides[axis] for axis in axes)


@dataclass(slots=True)
class Matrix:
    """Equally spaced rows of contiguous elements within a tensor. Everything is counted in elements."""

    offset: int  # from the tensor's base
    rows: int
    columns: int
    stride: int  # from row to row

    def of(self, elements: np.ndarray) -> np.ndarray:
        """This matrix as a view of a flat array that has an entry for each element from the tensor's base on."""
        size = elements.itemsize
        strides = self.stride * size, size
        return np.ndarray((self.rows, self.columns), elements.dtype, elements, self.offset * size, strides)
