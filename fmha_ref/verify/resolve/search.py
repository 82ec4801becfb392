"""Filtering the open builds on a sample: the first that gives all of it, or else the closest."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

from fmha_ref.families.builds import Changes
from fmha_ref.families.kernel import Direction
from fmha_ref.verify.resolve import fusing
from fmha_ref.verify.resolve.candidates import Build, Candidates, Open, Start
from fmha_ref.verify.resolve.misses import Misses, Replays, plausible

_FUSING_AT_WORST = 0.2  # the share of a block that other fusing can spoil
_FEW = 0.001  # a share this small is a fault of the kernel that misses it, or its fusing
_MOST_FINISHED = 4  # of the starts whose forward misses, the closest so many have their backward tried
_MOST_VARIED = 3  # in a hasty search, how many starts have their variants tried
ByPass = Mapping[Direction, Changes]
Refine = Callable[[Build], Build]


def _as_it_is(build: Build) -> Build:
    return build


class Trial(NamedTuple):
    candidates: Candidates
    build: Build
    misses: Misses  # of the forward alone, if that already misses


class Search:
    """From each start, the forward's variant and fusing are chosen, and then the backward's."""

    def __init__(self, replays: Replays) -> None:
        self.replays = replays
        self._directions = replays.sample.directions

    def best(self, starts: Iterable[Start], hasty: bool = False) -> Trial | None:
        """Dispatchers' own choices are tried first, then their variants, and what no vendor ships last.

        A `hasty` search, on which no verdict depends, tries fewer variants.
        """
        trials = []
        for start in starts:
            trials.append(self._improve(start.candidates, start.build, {}))
            if self._fits(trials[-1]):
                return trials[-1]
        trials = self._worth_varying(trials, hasty)
        for custom in (False, True):
            for at in sorted(range(len(trials)), key=lambda at: trials[at].misses.share):
                candidates, build, _ = trials[at]
                if custom and candidates.open_ is not Open.EVERYTHING:
                    continue
                changes = candidates.builds.custom if custom else candidates.builds.variants
                trials[at] = self._improve(candidates, build, changes)
                if self._fits(trials[at]):
                    return trials[at]
        return self._closest(trials)

    def fitting(self, starts: Iterable[Start]) -> Iterator[Trial]:
        """The starts that give the whole sample, each with the fusing that it needs."""
        for start in starts:
            trial = self._improve(start.candidates, start.build, {})
            if self._fits(trial):
                yield trial

    def solve_fusing(self, trial: Trial) -> Trial | None:
        """The trial's build with a pattern that no list has, if one gives the whole sample."""
        build: Build | None = trial.build
        for direction in self._directions:
            if build and not self.replays.in_pass(build, direction).none:
                build = self._solve(trial.candidates, build, direction)
        return Trial(trial.candidates, build, self.replays.in_all(build)) if build else None

    def _fits(self, trial: Trial) -> bool:
        return trial.misses.none and self._is_whole(trial)

    def _is_whole(self, trial: Trial) -> bool:
        """Whether the trial has met every block, and did not end after its forward."""
        return len(trial.misses.shares) == len(self.replays.sample.blocks)

    def _forward_share(self, trial: Trial) -> float:
        return self.replays.in_pass(trial.build, "forward").share

    def _worth_varying(self, trials: list[Trial], hasty: bool) -> list[Trial]:
        """Where one start misses only a few elements, no variant of a start that misses many will mend them."""
        least = min((trial.misses.share for trial in trials if self._is_whole(trial)), default=math.inf)
        if least < _FEW:
            trials = [trial for trial in trials if trial.misses.share <= plausible(least)]
        if hasty:
            closest = sorted(trials, key=lambda trial: (self._forward_share(trial), trial.misses.share))[:_MOST_VARIED]
            trials = [trial for trial in trials if trial in closest]
        return trials

    def _improve(self, candidates: Candidates, build: Build, variants: ByPass, finish: bool = False) -> Trial:
        """The backward is skipped where the forward already differs, unless the trial is to `finish`."""
        known_fusing = {direction: patterns.seen for direction, patterns in candidates.builds.fusing.items()}
        worth_fusing = _FUSING_AT_WORST if finish else _FUSING_AT_WORST / 2

        def with_best_fusing(direction: Direction, variant: Build) -> Build:
            """Two variants may differ by no more than fusing does, so each is judged with its own best."""
            if self.replays.in_pass(variant, direction).coarse > worth_fusing:
                return variant
            return self._choose_in_pass(candidates, variant, direction, known_fusing)

        for direction in self._directions:
            build = self._choose_in_pass(candidates, build, direction, variants, partial(with_best_fusing, direction))
            misses = self.replays.in_pass(build, direction)
            if direction == "forward" and not misses.none and not finish:
                return Trial(candidates, build, misses)
        return Trial(candidates, build, self.replays.in_all(build))

    def _closest(self, trials: list[Trial]) -> Trial | None:
        """Where no build fits: the likeliest, unless a later one beats it."""

        def share(trial: Trial) -> float:
            return self.replays.in_pass(trial.build, self._directions[0]).share

        close = [trial for trial in trials if share(trial) <= plausible(min(map(share, trials)))]
        unfinished = sorted((trial for trial in close[1:] if not self._is_whole(trial)), key=share)
        best = None
        for trial in close:
            if trial in unfinished[_MOST_FINISHED:]:
                continue
            candidates = trial.candidates
            trial = self._improve(candidates, trial.build, candidates.builds.variants, finish=True)
            if trial.misses.share == math.inf or self._is_only_looser(candidates, trial.build, self._directions[-1]):
                continue
            if best is None or trial.misses.beats(best.misses):
                best = trial
        return best

    def _choose_in_pass(
        self, candidates: Candidates, build: Build, direction: Direction, changes: ByPass, refine: Refine = _as_it_is
    ) -> Build:
        """The build, or the change of it that gives this pass best. Each is first given to `refine`."""
        misses = self.replays.in_pass
        forwards = [build]
        # Two forwards can give one `o` and yet differ in LSE. If the dump lacks that, only the gradients tell them.
        if direction == "backward" and self.replays.borrows:
            forwards += candidates.changed(build, changes.get("forward", ()))
        best = refine(build)
        for forward in forwards:
            if misses(best, direction).none:
                break
            if misses(build, "forward").beats(misses(forward, "forward")):
                continue
            for other in map(refine, candidates.changed(forward, [{}, *changes.get(direction, ())])):
                closer = misses(other, direction).beats(misses(best, direction))
                if closer and not self._is_only_looser(candidates, other, direction):
                    best = other
                if misses(best, direction).none:
                    break
        return best

    def _is_only_looser(self, candidates: Candidates, build: Build, direction: Direction) -> bool:
        """A wider bound always misses less. That means nothing unless it misses nothing."""
        share = self.replays.in_pass(build, direction).share
        return 0 < share < math.inf and candidates.is_looser(build, self.replays.kernel(build, direction))

    def _solve(self, candidates: Candidates, build: Build, direction: Direction) -> Build | None:
        patterns = candidates.builds.fusing.get(direction)
        misses = self.replays.in_pass(build, direction)
        if not patterns or not candidates.is_open(patterns.positions) or misses.coarse > _FUSING_AT_WORST:
            return None
        # Among so many positions, one often explains a single flipped last bit by chance. So, but for --identify,
        # a pattern must mend two elements at least, and one for each of its runs.
        lenient = candidates.open_ is Open.EVERYTHING
        if misses.count < (1 if lenient else 2):
            return None

        def unfused(positions: fusing.Positions) -> Build:
            return build._replace(spec=build.spec.with_options(**{patterns.positions: tuple(sorted(positions))}))

        solutions = fusing.solve(
            lambda positions: self.replays.missed_elements(unfused(positions), direction),
            width=self.replays.kernel(build, direction).passes[direction].pipeline.tile.keys,
            most_runs=math.inf if lenient else misses.count,
        )
        return next(map(unfused, solutions), None)
