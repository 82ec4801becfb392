"""A run's tensors, placed in an address space. Nothing is backed by bytes until it is read or written."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np

from fmha_ref.atomics.layout import Layout, Matrix, Role
from fmha_ref.atomics.space import WORD, AddressSpace, Allocation, align, place
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.untouched import untouched

Index = dict[str, np.ndarray]  # for some addresses, the position along each axis


class Tensor:
    """A layout over the bytes of an allocation."""

    wraps = range(0)  # the bytes by which an overflow may move an access, if that can be told from its address alone

    def __init__(self, layout: Layout, allocation: Allocation) -> None:
        self.layout = layout
        self.allocation = allocation
        self.name = layout.name
        self.dtype = layout.dtype
        self.itemsize = layout.dtype.itemsize

    @property
    def fits(self) -> bool:
        """Whether the allocation holds every element."""
        return self.layout.span <= self.allocation.size

    @cached_property
    def gapless(self) -> bool:
        """Whether every byte of the allocation belongs to one element."""
        dense = math.prod(self.layout.shape) * self.itemsize
        return self.layout.stride("row") >= 1 and dense == self.layout.span == self.allocation.size

    @cached_property
    def array(self) -> np.ndarray:
        """The elements by logical index, sharing the allocation's bytes. A swizzle is not undone."""
        if not self.fits:
            raise BadInput(f"{self.name} needs {self.layout.span} bytes, but its size is {self.allocation.size}")
        strides = [stride * self.itemsize for stride in self.layout.strides]
        return np.ndarray(self.layout.shape, self.dtype, self.allocation.data, 0, strides)

    def address(self, offset: int) -> int:
        """The address of the element that lies `offset` elements from the base."""
        return self.allocation.base + offset * self.itemsize

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, Index]:
        """Which addresses hold an element, and that element's index."""
        layout = self.layout
        offsets = (np.asarray(addresses, np.int64) - self.allocation.base) // self.itemsize
        held, index = self._unravel(offsets)
        held &= (offsets >= 0) & (offsets < self.allocation.size // self.itemsize)
        if layout.swizzle:
            height, width = layout.swizzle.index.shape
            row_in_block = index["row"] % height
            logical = np.argsort(layout.swizzle.index, None).take(row_in_block * width + index["column"], mode="clip")
            index["row"] = index["row"] - row_in_block + logical // width
            index["column"] = logical % width
        for axis, extent in zip(layout.axes, layout.shape, strict=True):
            held &= index[axis] < extent
        return held, index

    def in_matrix(self, matrix: Matrix, addresses: np.ndarray) -> np.ndarray:
        """Which addresses hold an element of one matrix. Unlike `locate`, this is right where axes overlap."""
        offsets = (addresses - self.address(matrix.offset)) // self.itemsize
        row = np.minimum(offsets // max(matrix.stride, 1), matrix.rows - 1)
        return (row >= 0) & (offsets - row * matrix.stride < matrix.columns)

    def is_one_run(self, ends: Index, steps: np.ndarray) -> np.ndarray:
        """For pairs of elements, as indices of [2, n]: whether the second is the `steps`-th after the first."""
        outer, inner = ("column", "row") if self.layout.column_major else ("row", "column")
        number = ends.get(outer, np.zeros((2, 1), np.int64)) * self.layout.extent(inner) + ends.get(inner, 0)
        return number[1] - number[0] == steps

    def release(self) -> None:
        """Free its bytes. The addresses stay, for the report."""
        vars(self).pop("array", None)
        vars(self.allocation).pop("data", None)

    def _unravel(self, offsets: np.ndarray) -> tuple[np.ndarray, Index]:
        """Divide offsets by the strides, slowest first. Also tell which of them leave no remainder."""
        layout = self.layout
        index = {}
        for stride, extent, axis in sorted(zip(layout.strides, layout.shape, layout.axes, strict=True), reverse=True):
            if stride and extent > 1:
                index[axis], offsets = np.divmod(offsets, stride)
            else:
                index[axis] = np.zeros_like(offsets)
        return offsets == 0, index

    def has_values(self, addresses: np.ndarray) -> np.ndarray:
        """Which addresses hold an input that a kernel is to overwrite, so that it may read them first."""
        return np.zeros(addresses.shape, bool)

    def element_at(self, address: int) -> str | None:
        """The element for which an address would stand, if the tensor names those that lie outside it too."""
        return None

    def describe_place(self, address: int, space: AddressSpace) -> str | None:
        """In words, what an access through this tensor hits at an address."""
        own = self.allocation
        if own.base <= address < own.end:
            held, index = self.locate(np.array([address]))
            axes = [axis for axis in self.layout.axes if axis != "split" or self.layout.extent(axis) > 1]
            element = ", ".join(f"{axis} {index[axis][0]}" for axis in axes)
            return f"{self.name}[{element}]" if held[0] else f"the padding of {self.name}"
        for other in space.touching(address, address + 1):
            return f"{other.name}, at its byte {address - other.base}"
        if address >= own.end:
            return f"no allocation, {address - own.end} bytes past the end of {self.name}"
        return f"no allocation, {own.base - address} bytes before the start of {self.name}"


class Memory:
    """Tensors by name, each in an allocation of its own, placed as the user asks."""

    tensors: Mapping[str, Tensor]

    def __init__(
        self, layouts: Iterable[Layout], placement: Placement, make: Callable[[Layout, Allocation], Tensor] = Tensor
    ) -> None:
        placed = {}
        for layout in layouts:
            strides = placement[layout.name].strides
            placed[layout.name] = layout if strides is None else layout.with_strides(strides)
        self.sizes = {name: _allocation_size(layout, placement[name]) for name, layout in placed.items()}  # in bytes
        bases = place(self.sizes, placement)
        tensors = {}
        for name, layout in placed.items():
            fill = 0 if layout.role is Role.ZEROED else placement.fill
            tensors[name] = make(layout, Allocation(name, bases[name], self.sizes[name], fill))
        self.tensors = tensors
        self.space = AddressSpace([tensor.allocation for tensor in tensors.values()], placement.fill)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def by_address(self) -> list[Tensor]:
        """The tensors, from the lowest address to the highest."""
        return sorted(self.tensors.values(), key=lambda tensor: (tensor.allocation.base, tensor.allocation.size))

    def written_flags(self) -> dict[int, np.ndarray]:
        """By its base, for each allocation that starts with unwritten bytes: a new flag for each byte."""
        outputs = (tensor.allocation for tensor in self.tensors.values() if tensor.layout.role is Role.OUTPUT)
        return {each.base: untouched(align(each.size, WORD)) for each in outputs if each.size}

    def release(self, names: Iterable[str] | None = None) -> None:
        """Free the bytes of these tensors, by default of all."""
        for name in names or self.tensors:
            self[name].release()


def _allocation_size(layout: Layout, place: Place) -> int:
    size = layout.span if place.size is None else place.size
    if size < layout.span and not (layout.scratch or layout.may_be_short):
        raise BadInput(f"{layout.name} spans {layout.span} bytes with its strides, but its size is given as {size}")
    if size >= 2**60:
        raise BadInput(f"{layout.name} spans {size} bytes; the limit is 2^60")
    return size
