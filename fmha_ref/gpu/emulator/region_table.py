"""The table through which compiled code reaches an address space."""

import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.space import WORD, AddressSpace
from fmha_ref.gpu.emulator import global_order, state
from fmha_ref.gpu.emulator.errors import KernelFault
from fmha_ref.problem.untouched import untouched

_MOST_SHADOWED = 2**38  # bytes of one allocation


class Tracking(NamedTuple):
    """What is checked in an allocation."""

    written: np.ndarray | None = None  # a flag for each byte, which stores set. A read of one that is not is logged
    races: bool = True


class RegionTable:
    """A region is added when a wave first needs it. `tracking` is by an allocation's base."""

    def __init__(self, space: AddressSpace, tracking: Mapping[int, Tracking], races: bool) -> None:
        self.space = space
        self.tracking = tracking
        self.races = races
        self.entries = np.zeros(state.MAX_REGIONS, state.REGION)
        self._bounds: list[range] = []
        self._storages: dict[int, tuple[int, int]] = {}  # by the host's address: the first region, and its shadow
        self._kept_alive: list[np.ndarray] = []
        self._lock = threading.Lock()

    def add(self, low: int, data: np.ndarray, tracking: Tracking | None = None) -> None:
        """Back the addresses from `low` on with these bytes."""
        written, races = tracking or Tracking(races=False)
        host = data.ctypes.data
        if host not in self._storages:
            shadowed = races and self.races and data.size <= _MOST_SHADOWED
            shadow = untouched(8 * global_order.STAMPS * (data.size // WORD + 1) * shadowed)
            self._kept_alive += [data, shadow]
            self._storages[host] = len(self._bounds), shadow.ctypes.data * shadowed
        storage, shadow_address = self._storages[host]
        index = len(self._bounds)
        self.entries[index] = low, 0, host, storage, 0 if written is None else written.ctypes.data, shadow_address
        self.entries["high"][index] = low + data.size  # last: other threads take the first empty region for the end
        self._bounds.append(range(low, low + data.size))

    def map(self, address: int, where: Callable[[], str], in_turn: bool) -> bool:
        """Back an address by its allocation, or else by the part of a stray page that lies between allocations.

        A workgroup that runs ahead of its turn may have read a stale address. It gets no stray page, and False.
        """
        with self._lock:
            if any(address in bounds for bounds in self._bounds):
                return True
            if not 0 <= address < 2**62:
                raise KernelFault(f"{where()} accesses {address % 2**64:#x}, which no GPU can map")
            if len(self._bounds) == state.MAX_REGIONS:
                raise KernelFault(f"{where()} accesses {address:#x}, after thousands of pages outside every allocation")
            for allocation in self.space.touching(address - WORD, address + 1):
                if address < allocation.base + allocation.data.size:
                    self.add(allocation.base, allocation.data, self.tracking.get(allocation.base, Tracking()))
                    return True
            if not in_turn:
                return False
            page = self.space.page_at(address)
            low, high = page.base, page.end
            for other in self.space.touching(low, high):
                if other.base > address:
                    high = min(high, other.base)
                else:
                    low = max(low, other.base + other.data.size)
            self.add(low, page.data[low - page.base : high - page.base])
            return True
