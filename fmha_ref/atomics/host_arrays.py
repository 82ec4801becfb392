"""A caller's own arrays as the memory of a launch. Kernels work on their bytes in place.

Each array lies in a *storage*, all of which a kernel can reach through its pointer. Arrays that share an element become
one tensor. Every other gets addresses of its own, far from the rest, even if it is a view of the same storage. So an
address tells through which argument it went, and a stray from one view into the next is seen.
"""

import ctypes
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fmha_ref.atomics.layout import Layout, Matrix, Role, overlap
from fmha_ref.atomics.memory import Index, Memory, Tensor
from fmha_ref.atomics.owners import Owners
from fmha_ref.atomics.space import FIRST_BASE, PAGE, SPACING, AddressSpace, Allocation, align

POISON = np.array([0x7FFB, 0x7FFB], np.uint16)
"""What a new array is filled with to mark it as unwritten. It is a NaN in fp16, bf16, float32 and float64."""
_HARDEST_OVERLAP = 10_000  # numpy's steps to decide whether two views share an element


def bytes_of(addresses: range) -> np.ndarray:
    """Bytes of this process as an array."""
    return np.ctypeslib.as_array((ctypes.c_uint8 * len(addresses)).from_address(addresses.start))


@dataclass(frozen=True, eq=False)
class HostArray:
    """An array that a kernel gets a pointer to. Addresses and strides are in bytes of this process."""

    name: str
    owner: object = field(repr=False)  # keeps the storage alive
    storage: range
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    is_writable: bool = True
    is_output: bool = False  # It must be written whole, and starts unwritten.
    poison_unit: int = 0  # If not 0, each aligned run of so many bytes of the storage that holds POISON is unwritten.
    keeps_address: bool = False  # The kernel finds its address in memory.

    @cached_property
    def axes(self) -> list[tuple[int, int]]:
        """The extent and stride of each axis of its bytes, slowest first. The last is a contiguous run."""
        if 0 in self.shape:
            return [(0, 1)]
        axes = [(self.itemsize, 1)]
        for stride, extent in sorted(zip(self.strides, self.shape, strict=True)):
            inner_extent, inner_stride = axes[-1]
            if stride == 0 or extent == 1:
                continue
            if stride <= inner_extent * inner_stride and stride % inner_stride == 0:
                axes[-1] = inner_extent + (extent - 1) * stride // inner_stride, inner_stride
            else:
                axes.append((extent, stride))
        extents, strides = zip(*axes, strict=True)
        if overlap(extents, strides):  # Its elements cannot be told apart, so all between them count.
            return [(1 + sum((extent - 1) * stride for extent, stride in axes), 1)]
        return axes[::-1]

    @property
    def hull(self) -> range:
        """From its first byte to its last."""
        return range(self.address, self.address + 1 + sum((extent - 1) * stride for extent, stride in self.axes))

    def within(self, data: np.ndarray, start: int) -> np.ndarray:
        """Its part of an array that has an entry for each byte from the address `start` on."""
        extents, strides = zip(*self.axes, strict=True)
        return np.ndarray(extents, data.dtype, data, self.address - start if self.hull else 0, strides)

    def shares_with(self, other: "HostArray") -> bool:
        """Whether the two have a byte in common."""
        if max(self.hull.start, other.hull.start) >= min(self.hull.stop, other.hull.stop):
            return False
        first, second = (each.within(bytes_of(each.hull), each.address) for each in (self, other))
        try:
            return np.shares_memory(first, second, _HARDEST_OVERLAP)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def runs_at(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which offsets from its address are its own, and how far each lies into a contiguous run."""
        held = offsets >= 0
        for extent, stride in self.axes[:-1]:
            index, offsets = np.divmod(offsets, stride)
            held &= index < extent
        return held & (offsets < self.axes[-1][0]), offsets

    def index_at(self, offset: int) -> str:
        """The element that an offset stands for. Outside the array, some index is out of its range."""
        index = [0] * len(self.shape)
        axes = [axis for axis, stride in enumerate(self.strides) if stride and self.shape[axis] > 1]
        axes = axes or [axis for axis, stride in enumerate(self.strides) if stride][-1:]
        for axis in sorted(axes, key=self.strides.__getitem__, reverse=True):
            index[axis], offset = divmod(offset, self.strides[axis])
        rest = f" + {offset // self.itemsize}" * bool(offset // self.itemsize)
        return (
            f"{self.name}[{', '.join(map(str, index))}]{rest}" if index else f"{self.name}[{offset // self.itemsize}]"
        )


@dataclass(frozen=True, eq=False)
class _Backed(Allocation):
    """An allocation whose bytes exist already."""

    backing: np.ndarray = field(repr=False)

    @cached_property
    def data(self) -> np.ndarray:
        return self.backing


class ArrayTensor(Tensor):
    """One array, or several that share elements. Its allocation is their hull, and its elements their largest unit."""

    def __init__(self, arrays: Sequence[HostArray], shift: int, storage: range, data: np.ndarray) -> None:
        self.arrays = arrays
        self.shift = shift  # from an address of this process to the kernel's
        low, high = min(each.hull.start for each in arrays), max(each.hull.stop for each in arrays)
        steps = (step for each in arrays for step in (each.itemsize, each.address - low, *each.strides))
        unit = math.gcd(8, *steps)
        name = " and ".join(dict.fromkeys(each.name for each in arrays))
        layout = Layout(name, np.dtype(f"u{unit}"), Role.IN_PLACE, ("column",), ((high - low) // unit,), (1,))
        own = data[low - storage.start : high - storage.start]
        super().__init__(layout, _Backed(name, low + shift, high - low, 0, own))

    @property
    def is_dense(self) -> bool:
        """Whether every byte of its hull is an element."""
        return all(len(array.axes) == 1 for array in self.arrays)

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, Index]:
        """Which addresses hold an element. The `row` of one is the start of its contiguous run."""
        held = np.zeros(addresses.shape, bool)
        columns = np.zeros_like(addresses)
        for array in self.arrays:
            own, into_run = array.runs_at(addresses - self.shift - array.address)
            columns = np.where(own, into_run, columns)
            held |= own
        rows = (addresses - columns - self.allocation.base) // self.itemsize
        return held, {"row": rows, "column": columns // self.itemsize}

    def has_values(self, addresses: np.ndarray) -> np.ndarray:
        """Which addresses of an output belong to an input too."""
        held = np.zeros(addresses.shape, bool)
        for array in self.arrays:
            if not array.is_output:
                held |= array.runs_at(addresses - self.shift - array.address)[0]
        return held & any(array.is_output for array in self.arrays)

    def element_at(self, address: int) -> str:
        """As an index of the array that reaches nearest to the address."""
        host = address - self.shift
        array = min(reversed(self.arrays), key=lambda each: max(each.hull.start - host, host - each.hull.stop, 0))
        element = array.index_at(host - array.address)
        return (
            element if self.locate(np.array([address]))[0][0] else f"{element}, where the shape is {list(array.shape)}"
        )

    def describe_place(self, address: int, space: AddressSpace) -> str | None:
        """What an access that is no element of the tensor hits."""
        if self.locate(np.array([address]))[0][0]:
            return None
        own = self.allocation
        for around in space.touching(address, address + 1):
            if around.base <= own.base <= around.end:
                return f"the storage of which {self.name} is a view"
        return super().describe_place(address, space)


class ArrayMemory(Memory):
    """The arrays of one launch. With `copied`, the kernel works on copies of them, as it does on a read-only one.

    Without `apart`, the views of one storage keep their distances.
    """

    tensors: dict[str, ArrayTensor]

    def __init__(self, arrays: Sequence[HostArray], copied: bool = False, apart: bool = True) -> None:
        self.tensors = {}
        self._storages: list[tuple[range, np.ndarray, list[HostArray], list[Allocation]]] = []
        free = FIRST_BASE
        for storage, members in _by_storage(arrays):
            is_copy = copied or not all(each.is_writable for each in members)
            data = bytes_of(storage).copy() if is_copy else bytes_of(storage)
            windows: dict[int, Allocation] = {}
            for group in _sharing(members):
                if any(each.keeps_address for each in group):
                    base = storage.start
                elif apart or not windows:
                    base = free + storage.start % PAGE  # its alignment stays
                    free = align(base + len(storage) + SPACING // 2, SPACING)
                tensor = ArrayTensor(group, base - storage.start, storage, data)
                windows.setdefault(base, _Backed(tensor.name, base, len(storage), 0, data))
                self.tensors[tensor.name] = tensor
            self._storages.append((storage, data, members, list(windows.values())))
        self.sizes = {name: tensor.allocation.size for name, tensor in self.tensors.items()}
        self.space = AddressSpace([window for *_, windows in self._storages for window in windows], fill=0)

    def written_flags(self) -> dict[int, np.ndarray]:
        """The windows on one storage share their flags."""
        found: dict[int, np.ndarray] = {}
        for storage, data, members, windows in self._storages:
            unit = max(each.poison_unit for each in members)
            if unit or any(each.is_output for each in members):
                flags = np.ones(len(storage), np.uint8)
                if unit:
                    whole = flags[: len(storage) - len(storage) % unit]
                    whole.view(f"u{unit}")[is_poison(data, unit)] = 0
                for array in members:
                    if array.is_output:
                        array.within(flags, storage.start)[...] = 0
                found |= {window.base: flags for window in windows}
        return found

    def changed_read_only(self) -> list[str]:
        """The arrays whose copies a kernel has changed, though they are read-only."""
        copies = ((storage, data, members) for storage, data, members, _ in self._storages)
        return [
            each.name
            for storage, data, members in copies
            for each in members
            if not each.is_writable and not np.array_equal(data, bytes_of(storage))
        ]


def is_poison(data: np.ndarray, unit: int) -> np.ndarray:
    """For each whole run of 2 or 4 bytes, whether it holds POISON."""
    return data[: data.size - data.size % unit].view(f"u{unit}") == POISON.view(f"u{unit}")[0]


class ArrayOwners(Owners):
    """Every workgroup owns every element. Outputs must be written, and so must arrays that hold poison."""

    def required(self, tensor: Tensor) -> list[Matrix]:
        """The contiguous runs of those arrays."""
        assert isinstance(tensor, ArrayTensor)
        arrays = [each for each in tensor.arrays if each.is_output or each.poison_unit]
        distinct = {(each.address, *each.axes): each for each in arrays}.values()
        return [part for each in distinct for part in _matrices(each, tensor)]


def _matrices(array: HostArray, tensor: ArrayTensor) -> Iterator[Matrix]:
    *outer, (rows, stride), (columns, _) = [(1, 0), (1, 0), *array.axes]
    first = array.address + tensor.shift - tensor.allocation.base
    unit = tensor.itemsize
    for index in np.ndindex(*(extent for extent, _ in outer)):
        offset = first + sum(at * step for at, (_, step) in zip(index, outer, strict=True))
        yield Matrix(offset // unit, rows, columns // unit, stride // unit)


def _by_storage(arrays: Sequence[HostArray]) -> list[tuple[range, list[HostArray]]]:
    """Storages that overlap are one: an array and a tensor may have the same bytes."""
    storages: list[tuple[range, list[HostArray]]] = []
    for array in sorted(arrays, key=lambda each: each.storage.start):
        if storages and array.storage.start < storages[-1][0].stop:
            known, members = storages.pop()
            storages.append((range(known.start, max(known.stop, array.storage.stop)), [*members, array]))
        else:
            storages.append((array.storage, [array]))
    in_order = [(storage, sorted(members, key=arrays.index)) for storage, members in storages]
    return sorted(in_order, key=lambda each: arrays.index(each[1][0]))


def _sharing(arrays: Sequence[HostArray]) -> list[list[HostArray]]:
    """The arrays in groups that share no element with one another."""
    groups: list[list[HostArray]] = []
    for array in arrays:
        joined = [group for group in groups if any(array.shares_with(each) for each in group)]
        groups = [group for group in groups if group not in joined]
        groups.append([*(each for group in joined for each in group), array])
    return groups
