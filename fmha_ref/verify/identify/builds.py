"""Searching for the build that gives a sample. Under each shared choice, the two directions are searched apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.formats import format_of
from fmha_ref.kernels.kernel import Direction, Half, Kernel
from fmha_ref.kernels.spec import Spec
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.identify.fusing import Positions, solve
from fmha_ref.verify.identify.mistakes import Mistake
from fmha_ref.verify.identify.options import FAMILIES, OPTIONS, PORTABLE, Change, Options, Step
from fmha_ref.verify.identify.sample import Sample

FOLLOWED = (4, 2)  # shared choices that take the second step, and the later ones
_FUSING_SPOILS = 0.03  # this share of a sample, as a rule
_FUSING_AT_WORST = 0.2


class Trial(NamedTuple):
    change: Change  # from the shared choice
    bits: Any  # equal for two trials that are the same kernel
    missed: float  # the mean share of a block's elements. Once it is hopeless, the other blocks are not run
    shares: tuple[float, ...]


_NO_KERNEL = Trial({}, None, math.inf, ())


class Candidate(NamedTuple):
    spec: Spec
    missed: float
    shares: dict[Direction, tuple[float, ...]]


@dataclass(eq=False)
class _Line:
    """One shared choice, and each direction's trials under it, best first."""

    base: Spec
    trials: dict[Direction, list[Trial]]

    @property
    def options(self) -> Options:
        return OPTIONS.get(self.base.family, Options())

    @property
    def missed(self) -> float:
        return sum(trials[0].missed for trials in self.trials.values())

    def add(self, way: Direction, trial: Trial) -> None:
        if all(trial.bits != other.bits for other in self.trials[way]):
            self.trials[way] = sorted([*self.trials[way], trial], key=lambda each: each.missed)

    def choices(self) -> Iterator[dict[Direction, Trial]]:
        """The best, and any other that fits as well."""
        best = {way: trials[0] for way, trials in self.trials.items()}
        yield best
        yield from (best | {way: t} for way, trials in self.trials.items() for t in trials[1:] if not t.missed)


def differences(given: Spec, other: Spec) -> dict[str, str]:
    """What `other` has that `given` has not."""
    family = {"family": other.family} if other.family != given.family else {}
    return family | {name: value for name, value in other.options.items() if given.options.get(name) != value}


def _shared(half: Half) -> tuple[str, ...]:
    return tuple(str(value) for name, value in sorted(half.options.items()) if "bf16" in name or name == "version")


def _plausible(best: float) -> float:
    return 2 * best + _FUSING_SPOILS


def _followed(lines: list[_Line], most: int) -> list[_Line]:
    """The plausible ones, best first; beyond `most`, only those that fit."""
    lines = sorted((line for line in lines if line.missed < math.inf), key=lambda line: line.missed)
    count = max(most, sum(not line.missed for line in lines))
    return [line for line in lines if line.missed <= _plausible(lines[0].missed)][:count]


class Search:
    def __init__(self, sample: Sample, mistake: Mistake) -> None:
        self.sample, self.mistake = sample, mistake
        self.tried: dict[Any, Trial] = {}
        self._solved: set[Any] = set()  # in vain
        self._least = dict.fromkeys(sample.directions, math.inf)

    def best(self, given: Spec, coarse: bool = False, from_given: bool = False) -> list[Candidate]:
        """Those that miss least come first, and among equals those that differ least from the given spec.

        A `coarse` search takes only the first step. One `from_given` keeps that spec's family, version and cast.
        """
        families = dict.fromkeys((given.family, *FAMILIES))
        lines = self._started([given] if from_given else [x for name in families for x in self._bases(given, name)])
        closest = self._candidates(given, lines)
        if coarse or not closest or self._beyond_rounding(closest[0]):
            return closest
        for index in range(1, max(len(steps) for options in OPTIONS.values() for steps in options.steps.values())):
            lines = self._advanced(lines, index)
            if not lines[0].missed:
                return self._candidates(given, lines)
        return closest  # an unusual tile or fusing that only comes closer is a fit to noise

    def _started(self, bases: list[Spec]) -> list[_Line]:
        """After the first step. A line that its forward rules out is spared its backward."""

        def start(line: _Line, way: Direction) -> None:
            line.trials[way] = [self.trial(line.base, way, {})]
            for step in line.options.steps.get(way, ())[:1]:
                self._take(step, line, way, always=True)

        lines, (first, *others), least = [_Line(base, {}) for base in bases], self.sample.directions, math.inf
        for line in lines:
            start(line, first)
        for line in sorted(lines, key=lambda line: line.missed):
            if line.missed <= _plausible(least):
                for way in others:
                    start(line, way)
                least = min(least, line.missed)
        return _followed(lines, FOLLOWED[0])

    def _advanced(self, lines: list[_Line], index: int) -> list[_Line]:
        """Those that are worth following after this step, best first."""
        steps = [
            (each[index], line, way)
            for line in lines
            for way, each in line.options.steps.items()
            if index < len(each) and way in line.trials
        ]
        for step, line, way in steps:
            self._take(step, line, way, always=False)
        lines = sorted((line for line in lines if line.missed < math.inf), key=lambda line: line.missed)
        for step, line, way in steps:
            if step.solves and line in lines[: FOLLOWED[1]] and all(other.missed for other in lines):
                self._solve(step.solves, line, way)
        return _followed(lines, FOLLOWED[1])

    def _candidates(self, given: Spec, lines: list[_Line]) -> list[Candidate]:
        found: dict[Any, Candidate] = {}
        for line in lines:
            for choice in line.choices():
                change = {name: value for trial in choice.values() for name, value in trial.change.items()}
                missed = sum(trial.missed for trial in choice.values())
                if missed < math.inf and (kernel := self._kernel(line.base.with_options(**change))):
                    # Two families can name one kernel, and fusing patterns that a sample cannot tell are not rivals.
                    same = (*kernel.instances.values(), *(_shared(half) for half in kernel.halves.values()))
                    shares = {way: trial.shares for way, trial in choice.items()}
                    found.setdefault(same, Candidate(kernel.spec, missed, shares))
        return sorted(
            found.values(),
            key=lambda each: (each.missed, each.spec.family != given.family, len(differences(given, each.spec))),
        )

    def _beyond_rounding(self, best: Candidate) -> bool:
        """Whether it is so far off that no tile or fusing, which only move roundings, can mend it."""
        case = self.sample.found.case
        limit, halves = (
            2.0 ** (1 - format_of(case.tensors["q"].dtype).fraction_bits),
            self.mistake.kernel(case, best.spec).halves,
        )
        ways = [way for way, shares in best.shares.items() if any(shares)]
        return any(size > limit for way in ways for size in self.sample.distances(halves[way].pipeline).values())

    def _bases(self, given: Spec, family: str) -> list[Spec]:
        start = given
        if family != given.family:
            start = Spec(family, given.arch, {name: x for name, x in given.options.items() if name in PORTABLE})
            # Resolved, so that no direction's option is the default of the other's.
            start = kernel.spec if (kernel := self._kernel(start)) else start
        bases = [start.with_options(**change) for change in OPTIONS.get(family, Options()).shared]
        if self.sample.found.case.problem.dtype not in ("bf16", "fp8"):
            bases = [base.with_options(**{name: None for name in base.options if "bf16" in name}) for base in bases]
        return sorted(dict.fromkeys(bases), key=lambda base: len(differences(given, base)))

    def _take(self, step: Step, line: _Line, way: Direction, always: bool) -> None:
        """Only the first step is `always` taken to its end, which shows whether several kernels fit."""
        trials = line.trials[way]
        for start in trials[: step.starts] if always or trials[0].missed else ():
            for change in step.changes if start.missed <= _plausible(trials[0].missed) else ():
                line.add(way, trial := self.trial(line.base, way, {**start.change, **change}))
                if not trial.missed and not always:
                    break

    def _solve(self, option: str, line: _Line, way: Direction) -> None:
        if not 0 < line.trials[way][0].missed < _FUSING_AT_WORST:
            return
        for start in _structures(line.trials[way], option):
            spec = line.base.with_options(**start.change)
            if start.bits not in self._solved and (pattern := self._pattern(spec, way, option)):
                line.add(way, self.trial(line.base, way, {**start.change, option: pattern}))
                return
            self._solved.add(start.bits)

    def _pattern(self, spec: Spec, way: Direction, option: str) -> tuple[int, ...] | None:
        def pipeline(positions: Positions) -> Any:
            unfused = spec.with_options(**{option: tuple(positions)})
            return self.mistake.kernel(self.sample.found.case, unfused, way).halves[way].pipeline

        def misses(positions: Positions) -> np.ndarray:
            return np.concatenate(list(self.sample.misses(pipeline(positions))))

        return next((tuple(sorted(found)) for found in solve(misses, pipeline(frozenset()).tile.keys)), None)

    def _kernel(self, spec: Spec, only: Direction | None = None) -> Kernel | None:
        try:
            return self.mistake.kernel(self.sample.found.case, spec, only)
        except FmhaError:
            return None

    def trial(self, base: Spec, way: Direction, change: Change) -> Trial:
        if not (kernel := self._kernel(base.with_options(**change), way)):
            return _NO_KERNEL
        half = kernel.halves[way]
        # The family `aiter` runs the kernels of two others, under its own names for the cast.
        options = {"bf16_cast" if "bf16" in name else name: value for name, value in half.options.items()}
        bits = way, repr(half.instance), tuple(sorted(options.items())), half.notes, bool(half.pipeline.restated)
        if bits not in self.tried:
            shares, count = list[float](), sum(block.direction == way for block in self.sample.blocks)
            try:
                for missed in self.sample.misses(half.pipeline):
                    shares.append(np.count_nonzero(missed) / max(missed.size, 1))
                    if sum(shares) / count > _plausible(self._least[way]):
                        break
            except FmhaError:  # such as strides that this kernel cannot take
                return _NO_KERNEL
            self.tried[bits] = Trial(change, bits, sum(shares) / count, tuple(shares))
            self._least[way] = min(self._least[way], sum(shares) / count)
        return self.tried[bits]._replace(change=change)


def _structures(trials: list[Trial], option: str) -> list[Trial]:
    """The best two that differ in more than this option."""
    distinct: dict[str, Trial] = {}
    for trial in trials:
        if trial.missed <= _plausible(trials[0].missed):
            distinct.setdefault(repr((trial.bits[1], [pair for pair in trial.bits[2] if pair[0] != option])), trial)
    return list(distinct.values())[:2]
