"""How much of a sample each build fails to give."""

import math
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.resolve.candidates import Build, Kernels, identity_of
from fmha_ref.verify.resolve.sample import Sample, borrows

_FUSING_SPOILS = 0.03  # this share of a block, as a rule. Another tile or cast spoils far more
_UNSEEN = 1e-9  # a share below that of any one element


@dataclass(frozen=True)
class Misses:
    """The elements of some blocks that a build does not give."""

    shares: tuple[float, ...] = ()  # of each block
    count: int = 0
    coarse: float = 0.0  # the least share of a block that is missed by more than a float32's last bits

    def __add__(self, other: "Misses") -> "Misses":
        return Misses(self.shares + other.shares, self.count + other.count, max(self.coarse, other.coarse))

    @property
    def none(self) -> bool:
        return not any(self.shares)

    @property
    def share(self) -> float:
        """The mean over the blocks. It is infinite for a build that has no kernel."""
        return sum(self.shares) / max(len(self.shares), 1)

    def beats(self, other: "Misses") -> bool:
        """It gives more blocks exactly, or misses clearly less. To miss a little less is a fit to noise."""
        more_exact = self.shares.count(0) - other.shares.count(0)
        return more_exact > 0 or (more_exact == 0 and self.share < 0.8 * other.share)


_NO_KERNEL = Misses((math.inf,), 0, math.inf)


def plausible(least: float) -> float:
    """The largest share that the right build can miss, with other fusing, where the closest one misses `least`."""
    return 2 * least + _FUSING_SPOILS


class Replays:
    """Runs builds on one sample. Builds that are the same kernel share a run.

    `refuted` are the identities of builds that have failed on the whole dump.
    `rejected` are kernels whose backward may not be adopted at all.
    """

    def __init__(
        self, sample: Sample, kernels: Kernels, refuted: Collection[Hashable] = (), rejected: Iterable[Kernel] = ()
    ) -> None:
        self.sample = sample
        self.borrows = borrows(sample.case)
        self._kernels = kernels
        self._refuted = refuted
        self._rejected = {repr(kernel.passes["backward"].instance) for kernel in rejected}
        self._by_build: dict[tuple[Build, Direction], Misses] = {}
        self._by_kernel: dict[Hashable, Misses] = {}
        self._least: dict[Block, float] = {}  # the smallest share that any build has missed

    @property
    def kernels_tried(self) -> int:
        return len(self._by_kernel)

    def kernel(self, build: Build, direction: Direction) -> Kernel:
        """What a replay of this pass needs: that pass alone, or with the forward if the dump lacks its outputs."""
        return self._kernels.of(build, None if direction == "backward" and self.borrows else direction)

    def in_all(self, build: Build) -> Misses:
        return sum((self.in_pass(build, direction) for direction in self.sample.directions), Misses())

    def in_pass(self, build: Build, direction: Direction) -> Misses:
        if direction not in self.sample.directions:
            return Misses()
        if (build, direction) not in self._by_build:
            try:
                misses = self._unless_refuted(build, direction, self._replay(build, direction))
            except FmhaError:  # the family has no such build, or none that takes these strides
                misses = _NO_KERNEL
            self._by_build[build, direction] = misses
        return self._by_build[build, direction]

    def missed_elements(self, build: Build, direction: Direction) -> np.ndarray:
        """A mask over all the elements of a pass's blocks."""
        blocks = self.sample.replay(self.kernel(build, direction), direction)
        return np.concatenate([output.missed.ravel() for block in blocks for output in block])

    def _unless_refuted(self, build: Build, direction: Direction, misses: Misses) -> Misses:
        """A build that failed where the sample cannot see it stays the closest, but no longer ends the search."""
        if direction != self.sample.directions[-1] or not misses.none or not self._refuted:
            return misses
        if direction == "backward" and not self.in_pass(build, "forward").none:
            return misses  # the sample does see why it failed
        if identity_of(self._kernels.of(build), build) not in self._refuted:
            return misses
        return replace(misses, shares=(*misses.shares[:-1], _UNSEEN))

    def _replay(self, build: Build, direction: Direction) -> Misses:
        kernel = self.kernel(build, direction)
        if direction == "backward" and repr(kernel.passes[direction].instance) in self._rejected:
            return _NO_KERNEL
        identity = identity_of(kernel, build)
        if identity not in self._by_kernel:
            self._by_kernel[identity] = self._count(kernel, direction)
        return self._by_kernel[identity]

    def _count(self, kernel: Kernel, direction: Direction) -> Misses:
        blocks = self.sample.blocks_of(direction)
        shares: list[float] = []
        count = 0
        coarse = 1.0
        for block, outputs in zip(blocks, self.sample.replay(kernel, direction), strict=True):
            size = max(sum(output.missed.size for output in outputs), 1)
            missed = sum(int(output.missed.sum()) for output in outputs)
            shares.append(missed / size)
            count += missed
            coarse = min(coarse, sum(int(output.coarse.sum()) for output in outputs) / size)
            self._least[block] = min(self._least.get(block, 1), shares[-1])
            if shares[-1] > plausible(self._least[block]):  # hopeless, so the other blocks count as missed
                break
        shares += [1.0] * (len(blocks) - len(shares))
        return Misses(tuple(shares), count, coarse)
