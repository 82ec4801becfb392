"""A sparse 64-bit address space of named allocations."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.untouched import MAX_FILLED, untouched

WORD = 4  # allocations start on a word, so no element straddles two of them
FIRST_BASE = 0x1000_0000_0000
SPACING = 2**36  # more than a wrapped 32-bit offset can cross
PAGE = 2**16


def align(address: int, alignment: int) -> int:
    """The first multiple of `alignment` at or above an address."""
    return address + -address % alignment


@dataclass(frozen=True, eq=False)
class Allocation:
    """A named buffer of `size` bytes at the address `base`. Each byte starts as `fill`."""

    name: str
    base: int
    size: int
    fill: int

    @property
    def end(self) -> int:
        """The address that follows its last byte."""
        return self.base + self.size

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        """Which addresses lie inside it."""
        return (self.base <= addresses) & (addresses < self.end)

    @cached_property
    def data(self) -> np.ndarray:
        """Its bytes, to a whole word. Pages cost nothing until touched, so a stride of 2 GiB is cheap."""
        size = max(align(self.size, WORD), WORD)
        if self.fill and size > MAX_FILLED:
            raise BadInput(f"{self.name} spans {size} bytes; a nonzero fill is limited to {MAX_FILLED}")
        try:
            return vars(self).setdefault("data", untouched(size, self.fill))  # two threads may ask at once
        except (OSError, MemoryError, OverflowError) as error:
            raise BadInput(f"{self.name} spans {size} bytes, too many for this machine; sanitize needs none") from error

    def use(self, data: np.ndarray) -> None:
        """Take these bytes as its `data`, before anything has been read or written."""
        vars(self)["data"] = data


def place(sizes: Mapping[str, int], placement: Placement) -> dict[str, int]:
    """A base address for each allocation."""
    bases = {name: base for name in sizes if (base := placement[name].base) is not None}
    leaders = {name: placement[name].after for name in sizes if placement[name].after}

    def place_followers(leader: str) -> int:
        """Place whatever lies after an allocation, and give the address at which the last of them ends."""
        end = align(bases[leader] + sizes[leader], WORD)
        for name in leaders:
            if leaders[name] == leader:
                bases[name] = end
                end = place_followers(name)
        return end

    free = FIRST_BASE
    for name in list(bases):
        free = max(free, place_followers(name) + SPACING)
    for name in sizes:
        if name not in bases and name not in leaders:
            bases[name] = free if placement.tight else align(free, 2**32)
            free = place_followers(name) + (0 if placement.tight else SPACING)
    for name in sizes:
        if name not in bases:
            run = ", ".join(sizes)
            raise BadInput(f"{name} is placed after {leaders[name]}, which has no place. This run has {run}")
    for name, base in bases.items():
        if base % WORD:
            raise BadInput(f"the base address of {name}, {base:#x}, is not a multiple of {WORD}")
    for low, high in pairwise(sorted((name for name in bases if sizes[name]), key=bases.__getitem__)):
        if bases[low] + sizes[low] > bases[high]:
            raise BadInput(f"{low} ({sizes[low]} bytes at {bases[low]:#x}) overlaps {high} (at {bases[high]:#x})")
    return bases


class AddressSpace:
    """Every address can be read and written. Outside the allocations it holds `fill` until something is stored."""

    def __init__(self, allocations: list[Allocation], fill: int) -> None:
        self.fill = fill
        self.allocations = sorted((each for each in allocations if each.size), key=lambda each: each.base)
        self._bases = np.array([each.base for each in self.allocations], np.int64)
        ends = [align(each.end, WORD) for each in self.allocations]
        self._ends = np.array([*ends, np.iinfo(np.int64).min], np.int64)  # index -1 is below the first allocation
        self._pages: dict[int, Allocation] = {}  # outside the allocations, made when first touched

    def touching(self, low: int, high: int) -> list[Allocation]:
        """The allocations with a byte in [low, high)."""
        return [each for each in self.allocations if each.base < high and low < each.end]

    def route(self, addresses: np.ndarray) -> Iterator[tuple[Allocation, np.ndarray]]:
        """Split flat addresses by what backs them: each allocation or stray page, and the mask of its addresses."""
        below = np.searchsorted(self._bases, addresses, "right") - 1
        inside = addresses < self._ends[below]
        for index in np.unique(below[inside]).tolist():
            yield self.allocations[index], inside & (below == index)
        pages = addresses // PAGE
        for page in np.unique(pages[~inside]).tolist():
            yield self.page_at(page * PAGE), ~inside & (pages == page)

    def page_at(self, address: int) -> Allocation:
        """What backs an address outside the allocations."""
        page = address // PAGE
        return self._pages.setdefault(page, Allocation("", page * PAGE, PAGE, self.fill))

    def gather(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Read one element at each address."""
        values = np.empty(addresses.shape, dtype)
        for backing, part in self.route(addresses):
            values[part] = backing.data.view(dtype)[(addresses[part] - backing.base) // dtype.itemsize]
        return values

    def scatter(self, addresses: np.ndarray, values: np.ndarray) -> None:
        """Store one value at each address."""
        for backing, part in self.route(addresses):
            backing.data.view(values.dtype)[(addresses[part] - backing.base) // values.itemsize] = values[part]
