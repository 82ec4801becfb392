"""A Memory's allocations on a device, between guard regions."""

from collections.abc import Iterator
from dataclasses import dataclass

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


@dataclass(frozen=True)
class _GuardRegion:
    address: int
    pattern: np.ndarray  # words
    neighbour: str  # the allocation that it precedes or follows


class Arena:
    """Allocations that the user placed close together keep their distance, so that a stray access lands alike."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self.device = device
        self.memory = memory
        self.bases: dict[str, int] = {}
        self._guards: list[_GuardRegion] = []
        self._blocks: list[int] = []
        for cluster in _clusters(memory):
            self._place(cluster)

    def release(self) -> None:
        """Free the device's memory."""
        while self._blocks:
            self.device.free(self._blocks.pop())

    def arm(self) -> None:
        """Write the pattern into every guard region."""
        for guard in self._guards:
            self.device.write(guard.address, guard.pattern)

    def breaches(self, stage: str) -> Iterator[Finding]:
        """What has changed in the guards since they were armed. A disturbed guard is armed again."""
        for guard in self._guards:
            words = self.device.read(guard.address, guard.pattern.nbytes).view(np.uint32)
            changed = np.flatnonzero(words != guard.pattern)
            if len(changed):
                self.device.write(guard.address, guard.pattern)
                offsets = guard.address - self.bases[guard.neighbour] + WORD * changed
                yield Finding(
                    kind="out_of_bounds_write",
                    tensor=guard.neighbour,
                    stage=stage,
                    count=len(changed),
                    ranges=byte_ranges(offsets, WORD, bridge=WORD),
                    lands_in=f"the guard region {'before' if offsets[0] < 0 else 'after'} {guard.neighbour}",
                    value=f"0x{words[changed[0]]:08x}, over the guard's 0x{guard.pattern[changed[0]]:08x}",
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
            self._guards.append(_GuardRegion(address, np.resize(words, size // WORD), neighbour))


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
