"""A sparse 64-bit address space of named allocations."""

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.tensors import round_up

WORD = 4  # allocations start on a word, so no element straddles two of them
FIRST_BASE = 0x1000_0000_0000
SPACING = 2**36  # more than a wrapped 32-bit offset can cross
PAGE = 2**16
MAX_FILLED = 2**33  # a nonzero fill has to touch every byte


@dataclass(frozen=True, eq=False)
class Allocation:
    name: str
    base: int
    size: int
    fill: int

    @property
    def end(self) -> int:
        return self.base + self.size

    @cached_property
    def data(self) -> np.ndarray:
        """Its bytes, to a whole word. Pages cost nothing until touched, so a batch stride of 2 GiB is cheap."""
        size = max(round_up(self.size, WORD), WORD)
        if self.fill and size > MAX_FILLED:
            raise BadInput(f"{self.name} spans {size} bytes; a nonzero fill is limited to {MAX_FILLED}")
        try:
            data = _untouched(size)
        except (OSError, MemoryError, OverflowError) as error:
            raise BadInput(f"{self.name} spans {size} bytes, too many for this machine; sanitize needs none") from error
        if self.fill:
            data[:] = self.fill
        return data


def _untouched(size: int) -> np.ndarray:
    if size < 2**30 or not hasattr(mmap, "MAP_PRIVATE"):
        return np.zeros(size, np.uint8)
    no_reserve = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)  # Linux's value
    return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | no_reserve), np.uint8)


def place(sizes: Mapping[str, int], placement: Placement) -> dict[str, int]:
    """A base address for each allocation."""
    bases = {name: base for name in sizes if (base := placement[name].base) is not None}
    following = {name: leader for name in sizes if (leader := placement[name].after)}

    def settle_followers(name: str) -> int:
        end = round_up(bases[name] + sizes[name], WORD)
        for follower in [f for f, leader in following.items() if leader == name]:
            bases[follower] = end
            end = settle_followers(follower)
        return end

    top = max([FIRST_BASE, *(settle_followers(name) + SPACING for name in list(bases))])
    for name in sizes:
        if name not in bases and name not in following:
            bases[name] = top if placement.tight else round_up(top, 2**32)
            top = settle_followers(name) + (0 if placement.tight else SPACING)
    for name in sizes.keys() - bases.keys():
        raise BadInput(f"{name} is placed after {following[name]}, which has no place. This run has {', '.join(sizes)}")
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
        self.allocations = sorted((a for a in allocations if a.size), key=lambda a: a.base)
        self._bases = np.array([a.base for a in self.allocations], np.int64)
        self._ends = np.array([*(round_up(a.end, WORD) for a in self.allocations), np.iinfo(np.int64).min], np.int64)
        self._pages: dict[int, Allocation] = {}

    def owners(self, addresses: np.ndarray) -> np.ndarray:
        """For each address, its index in `allocations`, or -1."""
        index = np.searchsorted(self._bases, addresses, "right") - 1
        return np.where(addresses < self._ends[index], index, -1)

    def touching(self, low: int, high: int) -> list[Allocation]:
        """The allocations with a byte in [low, high)."""
        return [a for a in self.allocations if a.base < high and low < a.end]

    def route(self, addresses: np.ndarray) -> Iterator[tuple[Allocation, np.ndarray]]:
        """Split flat addresses by what backs them: each allocation or stray page, and the mask of its addresses."""
        owners = self.owners(addresses)
        for index in np.unique(owners[owners >= 0]).tolist():
            yield self.allocations[index], owners == index
        pages = addresses // PAGE
        for page in np.unique(pages[owners < 0]).tolist():
            yield (
                self._pages.setdefault(page, Allocation("", page * PAGE, PAGE, self.fill)),
                (owners < 0) & (pages == page),
            )

    def gather(self, addresses: np.ndarray, dtype: np.dtype) -> np.ndarray:
        values = np.empty(addresses.shape, dtype)
        for backing, part in self.route(addresses):
            values[part] = backing.data.view(dtype)[(addresses[part] - backing.base) // dtype.itemsize]
        return values

    def scatter(self, addresses: np.ndarray, values: np.ndarray) -> None:
        for backing, part in self.route(addresses):
            backing.data.view(values.dtype)[(addresses[part] - backing.base) // values.itemsize] = values[part]
