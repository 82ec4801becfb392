"""A Memory's allocations on a device, between guard regions."""

from collections.abc import Iterator

import numpy as np

from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import Finding, byte_ranges
from fmha_ref.atomics.space import WORD, align
from fmha_ref.gpu.device.device import Device

# Adding +0.0 turns -0.0 into +0.0, and a flush clears the subnormal. To a stray load, both are as good as zero.
GUARD_WORDS = np.array([0x8000_0000, 0x8000_0001, 0x8000_0000, 0x8000_0000], np.uint32)
_LEAST_GUARD = 2**20  # bytes
_MOST_GUARD = 2**26
_TALLEST_TILE = 256  # a guard holds this many rows of any tensor that it protects
_ALIGNMENT = 256  # of the runtimes' allocations; a base keeps its remainder


class Arena:
    """The device's copy of a memory. Close allocations keep their distance, so that a stray access lands alike."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self.device = device
        self.memory = memory
        self.bases: dict[str, int] = {}
        self._guards: list[tuple[int, np.ndarray, str]] = []  # address, pattern, and the allocation beside it
        self._blocks: list[int] = []
        for cluster in _clusters(memory):
            self._place(cluster)

    def release(self) -> None:
        """Free the device's memory."""
        while self._blocks:
            self.device.free(self._blocks.pop())

    def breaches(self, stage: str) -> Iterator[Finding]:
        """What has changed in the guards since the last call. A disturbed guard gets its pattern back."""
        for address, pattern, neighbour in self._guards:
            words = self.device.read(address, pattern.nbytes).view(np.uint32)
            changed = np.flatnonzero(words != pattern)
            if len(changed):
                self.device.write(address, pattern)
                offsets = address - self.bases[neighbour] + WORD * changed
                tensor = self.memory[neighbour]
                yield Finding(
                    kind="out_of_bounds_write",
                    tensor=neighbour,
                    stage=stage,
                    count=len(changed),
                    ranges=byte_ranges(offsets, WORD, bridge=WORD),
                    element=tensor.element_at(tensor.allocation.base + int(offsets[0])),
                    lands_in=f"the guard region {'before' if offsets[0] < 0 else 'after'} {neighbour}",
                    value=f"0x{words[changed[0]]:08x}, over the guard's 0x{pattern[changed[0]]:08x}",
                    fix="The count is of changed words. The emulator backend names the instruction and every access.",
                )

    def nearest(self, address: int) -> tuple[str, int]:
        """The allocation that an address is closest to, and its offset from that base."""

        def distance(name: str) -> int:
            return max(self.bases[name] - address, address - self.bases[name] - self.memory[name].allocation.size)

        name = min(self.bases, key=distance)
        return name, address - self.bases[name]

    def _place(self, cluster: list[Tensor]) -> None:
        """Give neighbouring tensors one block of device memory, with guards around and between them."""
        guard = max(map(_guard_bytes, cluster))
        first = cluster[0].allocation.base
        low = first - first % _ALIGNMENT - guard
        high = align(max(tensor.allocation.end for tensor in cluster), WORD) + guard
        self._blocks.append(self.device.allocate(high - low))
        shift = self._blocks[-1] - low
        reached = low
        neighbour = cluster[0].name
        for tensor in cluster:
            self.bases[tensor.name] = tensor.allocation.base + shift
            self._add_guard(reached + shift, tensor.allocation.base - reached, neighbour)
            reached = max(reached, align(tensor.allocation.end, WORD))
            neighbour = tensor.name
        self._add_guard(reached + shift, high - reached, neighbour)

    def _add_guard(self, address: int, size: int, neighbour: str) -> None:
        """A fill that the user asked for replaces the pattern, so that stray loads see it."""
        fill = self.memory.space.fill
        words = np.full(WORD, fill, np.uint8).view(np.uint32) if fill else GUARD_WORDS
        if size > 0:
            pattern = np.resize(words, size // WORD)
            self.device.write(address, pattern)
            self._guards.append((address, pattern, neighbour))


def _guard_bytes(tensor: Tensor) -> int:
    tile = _TALLEST_TILE * tensor.layout.stride("row") * tensor.itemsize
    return align(min(max(tile, _LEAST_GUARD), _MOST_GUARD), _ALIGNMENT)


def _clusters(memory: Memory) -> list[list[Tensor]]:
    """The tensors in groups, between which there is room for a guard."""
    clusters: list[list[Tensor]] = []
    reached = 0
    for tensor in memory.by_address():
        if not clusters or tensor.allocation.base - reached > _LEAST_GUARD:
            clusters.append([])
        clusters[-1].append(tensor)
        reached = max(reached, tensor.allocation.end)
    return clusters
