"""Filtering the open builds on a sample: the first that gives all of it, or else the closest."""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fmha_ref.kernels.builds import Change, Changes
from fmha_ref.kernels.kernel import Direction, Kernel
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.resolve import fusing
from fmha_ref.verify.resolve.candidates import Build, Candidates, Kernels, Open, Start, identity_of
from fmha_ref.verify.resolve.sample import Sample, borrows

# The share of a block that other fusing spoils: as a rule, and at worst. Another tile or cast spoils more.
_FUSING_SPOILS = 0.03
_FUSING_AT_WORST = 0.2
_UNSEEN = 1e-9  # a share below that of any one element
_FEW = 0.001
_MOST_FINISHED = 4  # of the starts whose forward misses, how many have their backward tried


@dataclass(frozen=True)
class Misses:
    """What a build does not give of some blocks."""

    shares: tuple[float, ...] = ()  # of each block's elements
    count: int = 0
    coarse: float = 0.0  # the least share of a block that is missed by more than a float32's last bits

    def __add__(self, other: "Misses") -> "Misses":
        return Misses(self.shares + other.shares, self.count + other.count, max(self.coarse, other.coarse))

    @property
    def none(self) -> bool:
        return not any(self.shares)

    @property
    def share(self) -> float:
        return sum(self.shares) / max(len(self.shares), 1)

    def beats(self, other: "Misses") -> bool:
        """It gives more blocks exactly, or misses clearly less. To miss a little less is a fit to noise."""
        exact, others_exact = self.shares.count(0), other.shares.count(0)
        return exact > others_exact or (exact == others_exact and self.share < 0.8 * other.share)


_NO_KERNEL = Misses((math.inf,), 0, math.inf)


class Trial(NamedTuple):
    candidates: Candidates
    build: Build
    misses: Misses


class Search:
    """Each distinct kernel is replayed once.

    `failed` are the identities of builds that a whole run has refuted, though they may give the whole sample.
    `rejected` are kernels that may not be adopted at all.
    """

    def __init__(
        self, sample: Sample, kernels: Kernels, failed: Collection[Hashable] = (), rejected: Iterable[Kernel] = ()
    ) -> None:
        self._failed = failed
        self.sample = sample
        self.kernels = kernels
        self.tried: dict[Hashable, Misses] = {}
        self._by_build: dict[tuple[Build, Direction], Misses] = {}
        self._rejected = {repr(kernel.halves["backward"].instance) for kernel in rejected}
        self._borrows = borrows(sample.case)
        self._least: dict[Block, float] = {}  # the smallest share that any build has missed

    def best(self, starts: Iterable[Start], hasty: bool = False) -> Trial | None:
        """Dispatchers' own choices are tried first, then their variants, and what no vendor ships last.

        A `hasty` search, on which no verdict depends, tries variants only of the starts whose forward is closest.
        """
        trials = []
        for start in starts:
            trials.append(self._improve(start.candidates, start.build, {}))
            if self._fits(trials[-1]):
                return trials[-1]
        # A few wrong elements are a fault of that kernel. No variant of one that misses many will mend them.
        least = min((trial.misses.share for trial in trials if self._is_whole(trial)), default=math.inf)
        if least < _FEW:
            trials = [trial for trial in trials if trial.misses.share <= _plausible(least)]
        if hasty and any(self._forward_misses(trial.build).none for trial in trials):
            trials = [trial for trial in trials if self._forward_misses(trial.build).share <= _plausible(0)]
        for custom in (False, True):
            for at in sorted(range(len(trials)), key=lambda at: trials[at].misses.share):
                candidates, build, _ = trials[at]
                if custom and candidates.open_ is not Open.EVERYTHING:
                    continue
                changes = candidates.builds.custom if custom else candidates.builds.variants
                trials[at] = self._improve(candidates, build, changes)
                if self._fits(trials[at]):
                    return trials[at]
        closest = [self._finish(trial) for trial in self._closest_forwards(trials)]
        last = self.sample.directions[-1] if closest else "backward"
        return _best_of(
            trial
            for trial in closest
            if trial.misses.share < math.inf and not self._is_only_looser(trial.candidates, trial.build, last)
        )

    def fitting(self, starts: Iterable[Start]) -> Iterator[Trial]:
        """For each start that can give the whole sample, the build that does."""
        for start in starts:
            trial = self._improve(start.candidates, start.build, start.candidates.builds.variants)
            if self._fits(trial):
                yield trial

    def misses(self, build: Build) -> Misses:
        """Of the whole sample."""
        return sum((self._misses_in(build, direction) for direction in self.sample.directions), Misses())

    def _fits(self, trial: Trial) -> bool:
        return trial.misses.none and self._is_whole(trial)

    def _is_whole(self, trial: Trial) -> bool:
        """Whether the trial has met every block, and did not end after its forward."""
        return len(trial.misses.shares) == len(self.sample.blocks)

    def _improve(self, candidates: Candidates, build: Build, changes: Mapping[Direction, Changes]) -> Trial:
        """Choose each pass's variant and fusing. The backward is skipped where the forward already differs."""
        total = Misses()
        for direction in self.sample.directions:
            build = self._choose_in_pass(candidates, build, direction, changes)
            if self._misses_in(build, direction).coarse <= _FUSING_AT_WORST / 2:
                build = self._choose_fusing(candidates, build, direction)
            total += self._misses_in(build, direction)
            if not total.none:
                break
        return Trial(candidates, build, total)

    def _closest_forwards(self, trials: list[Trial]) -> list[Trial]:
        """Where no build fits: those whose forward is about as close as any, the likeliest first."""
        if "forward" not in self.sample.directions:
            shares = [trial.misses.share for trial in trials]
        else:
            shares = [self._misses_in(trial.build, "forward").share for trial in trials]
        close = [trial for trial, share in zip(trials, shares, strict=True) if share <= _plausible(min(shares))]
        replayed = [trial for trial in close if self._is_whole(trial)]
        kept = replayed + [trial for trial in close if trial not in replayed][:_MOST_FINISHED]
        return [trial for trial in close if trial in kept]

    def _finish(self, trial: Trial) -> Trial:
        candidates, build, _ = trial
        for direction in self.sample.directions:
            build = self._choose_in_pass(candidates, build, direction, candidates.builds.variants)
            if self._misses_in(build, direction).coarse <= _FUSING_AT_WORST:
                build = self._choose_fusing(candidates, build, direction)
        return Trial(candidates, build, self.misses(build))

    def _choose(self, candidates: Candidates, build: Build, direction: Direction, changes: Iterable[Change]) -> Build:
        """The build itself, unless one of the changes beats it."""
        best = build
        for other in candidates.changed(build, changes):
            if self._misses_in(best, direction).none:
                break
            closer = self._misses_in(other, direction).beats(self._misses_in(best, direction))
            if closer and not self._is_only_looser(candidates, other, direction):
                best = other
        return best

    def _is_only_looser(self, candidates: Candidates, build: Build, direction: Direction) -> bool:
        """A wider bound always misses less. That means nothing unless it misses nothing."""
        misses = self._misses_in(build, direction)
        return 0 < misses.share < math.inf and candidates.is_looser(build, self._kernel(build, direction))

    def _choose_fusing(self, candidates: Candidates, build: Build, direction: Direction) -> Build:
        seen = {each: patterns.seen for each, patterns in candidates.builds.fusing.items()}
        return self._choose_in_pass(candidates, build, direction, seen)

    def _choose_in_pass(
        self, candidates: Candidates, build: Build, direction: Direction, changes: Mapping[Direction, Changes]
    ) -> Build:
        """Two forwards can give one `o` and yet differ in LSE. If the dump lacks that, only the gradients tell them."""
        best = self._choose(candidates, build, direction, changes.get(direction, ()))
        if direction == "forward" or not self._borrows:
            return best
        for other in candidates.changed(build, changes.get("forward", ())):
            if self._misses_in(best, direction).none:
                break
            if self._forward_misses(build).beats(self._forward_misses(other)):
                continue
            other = self._choose(candidates, other, direction, changes.get(direction, ()))
            if self._misses_in(other, direction).beats(self._misses_in(best, direction)):
                best = other
        return best

    def _forward_misses(self, build: Build) -> Misses:
        return self._misses_in(build, "forward") if "forward" in self.sample.directions else Misses()

    def solve_fusing(self, trial: Trial) -> Trial | None:
        """The trial's build with a pattern that no list has, if one gives the whole sample."""
        candidates, build, _ = trial
        for direction in self.sample.directions:
            misses = self._misses_in(build, direction)
            if misses.none:
                continue
            pattern = candidates.builds.fusing.get(direction)
            if (
                not pattern
                or not misses.count
                or not candidates.is_open(pattern.positions)
                or misses.coarse > _FUSING_AT_WORST
            ):
                return None
            # Among so many positions, one often explains a single flipped last bit by chance. So, but for --identify,
            # a pattern must mend two elements at least, and one for each of its runs.
            most_runs = math.inf if candidates.open_ is Open.EVERYTHING else misses.count
            solved = self._solve(build, direction, pattern.positions, most_runs) if most_runs > 1 else None
            if solved is None:
                return None
            build = solved
        return Trial(candidates, build, self.misses(build))

    def _solve(self, build: Build, direction: Direction, option: str, most_runs: float) -> Build | None:
        def unfused(positions: fusing.Positions) -> Build:
            return build._replace(spec=build.spec.with_options(**{option: tuple(sorted(positions))}))

        def missed(positions: fusing.Positions) -> np.ndarray:
            blocks = self.sample.replay(self._kernel(unfused(positions), direction), direction)
            return np.concatenate([output.missed.ravel() for block in blocks for output in block])

        width = self._kernel(build, direction).halves[direction].pipeline.tile.keys
        return next((unfused(found) for found in fusing.solve(missed, width, most_runs)), None)

    def _kernel(self, build: Build, direction: Direction) -> Kernel:
        only = None if direction == "backward" and self._borrows else direction
        return self.kernels.of(build, only)

    def _misses_in(self, build: Build, direction: Direction) -> Misses:
        if (build, direction) not in self._by_build:
            try:
                self._by_build[build, direction] = self._unless_refuted(
                    build, direction, self._replay(build, direction)
                )
            except FmhaError:  # the family has no such build, or none that takes these strides
                self._by_build[build, direction] = _NO_KERNEL
        return self._by_build[build, direction]

    def _unless_refuted(self, build: Build, direction: Direction, misses: Misses) -> Misses:
        """A build that failed where the sample cannot see it stays the closest, but no longer ends the search."""
        last = direction == self.sample.directions[-1]
        if last and misses.none and self._failed and identity_of(self.kernels.of(build), build) in self._failed:
            return replace(misses, shares=(*misses.shares[:-1], _UNSEEN))
        return misses

    def _replay(self, build: Build, direction: Direction) -> Misses:
        kernel = self._kernel(build, direction)
        if direction == "backward" and repr(kernel.halves[direction].instance) in self._rejected:
            return _NO_KERNEL
        identity = identity_of(kernel, build)
        if identity in self.tried:
            return self.tried[identity]
        blocks = self.sample.blocks_of(direction)
        shares, count, coarse = list[float](), 0, 1.0
        for block, outputs in zip(blocks, self.sample.replay(kernel, direction), strict=True):
            size = max(sum(output.missed.size for output in outputs), 1)
            missed = sum(int(output.missed.sum()) for output in outputs)
            shares.append(missed / size)
            count += missed
            coarse = min(coarse, sum(np.count_nonzero(output.coarse) for output in outputs) / size)
            self._least[block] = min(self._least.get(block, 1), shares[-1])
            if shares[-1] > _plausible(self._least[block]):  # hopeless, so the other blocks count as missed
                break
        shares += [1.0] * (len(blocks) - len(shares))
        self.tried[identity] = Misses(tuple(shares), count, coarse)
        return self.tried[identity]


def _plausible(least: float) -> float:
    """The largest share that the right build can miss, with other fusing, where the closest one misses `least`."""
    return 2 * least + _FUSING_SPOILS


def _best_of(trials: Iterable[Trial]) -> Trial | None:
    """The first, unless a later one beats it."""
    best = None
    for trial in trials:
        if best is None or trial.misses.beats(best.misses):
            best = trial
    return best
