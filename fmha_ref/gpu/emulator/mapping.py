"""The table through which compiled code reaches an address space. A region is added when a wave first needs it."""

import threading

import numpy as np

from fmha_ref.atomics.space import AddressSpace
from fmha_ref.gpu.emulator.errors import KernelFault
from fmha_ref.gpu.emulator.state import MAX_REGIONS, REGION


class Mapping:
    def __init__(self, space: AddressSpace) -> None:
        self.space, self.regions = space, np.zeros(MAX_REGIONS, REGION)
        self._backings: list[np.ndarray] = []
        self._lock = threading.Lock()

    def add(self, low: int, data: np.ndarray) -> None:
        region = self.regions[len(self._backings)]
        self._backings.append(data)
        region["low"], region["host"] = low, data.ctypes.data
        region["high"] = low + data.size  # last, since other threads take the first empty region for the end

    def map(self, address: int, where: str) -> None:
        """Back an address by its allocation, or else by the part of a stray page that lies between allocations."""
        with self._lock:
            known = self.regions[: len(self._backings)]
            if np.any((known["low"] <= address) & (address < known["high"])):
                return
            if not 0 <= address < 2**62:
                raise KernelFault(f"{where} accesses {address % 2**64:#x}, which no GPU can map")
            if len(known) == MAX_REGIONS:
                raise KernelFault(f"{where} accesses {address:#x}, after thousands of pages outside every allocation")
            ((backing, _),) = self.space.route(np.array([address]))
            low, high = backing.base, backing.base + backing.data.size
            for other in self.space.touching(low, high):
                if other.base > address:
                    high = min(high, other.base)
                elif other is not backing:
                    low = max(low, other.base + other.data.size)
            self.add(low, backing.data[low - backing.base : high - backing.base])
