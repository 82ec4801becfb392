"""Filtering the open builds on a sample: the first that gives all of it wins, or else the closest."""

import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.families.builds import Changes
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.resolve import fusing
from fmha_ref.verify.resolve.candidates import Candidate, Candidates, Open
from fmha_ref.verify.resolve.sample import DumpSample

# Shares of a block's elements. Another tile or another cast changes far more of them than other fusing does.
_FUSING_AS_A_RULE = 0.03
_FUSING_AT_WORST = 0.2
_FEW = 0.001  # a build that misses so little is the dump's own, with a fault or with other fusing
_LESS_THAN_AN_ELEMENT = 1e-9

_MOST_BACKWARDS = 4  # of the candidates whose forward differs, only the closest few have their backward tried
_MOST_VARIED = 3  # in a quick search, how many candidates have their variants tried

ChangesByPass = Mapping[Direction, Changes]


@dataclass(frozen=True)
class Misses:
    """How many elements of some blocks a build does not give."""

    shares: tuple[float, ...] = ()  # of each block
    count: int = 0
    coarse: float = 0.0  # the least share of a block that is missed by more than a float32's last bits
    coarsest: float = 0.0  # the largest such share

    def __add__(self, other: "Misses") -> "Misses":
        coarse = max(self.coarse, other.coarse)
        return Misses(self.shares + other.shares, self.count + other.count, coarse, max(self.coarsest, other.coarsest))

    @property
    def none(self) -> bool:
        """Whether the build gives every element."""
        return not any(self.shares)

    @property
    def share(self) -> float:
        """The mean over the blocks. It is infinite for a build that has no kernel."""
        return sum(self.shares) / max(len(self.shares), 1)

    def beats(self, other: "Misses") -> bool:
        """Whether this build gives more blocks exactly, or misses clearly less. A small gain is only noise."""
        more_exact = self.shares.count(0) - other.shares.count(0)
        return more_exact > 0 or (more_exact == 0 and self.share < 0.8 * other.share)


_NO_KERNEL = Misses((math.inf,), 0, math.inf)


def _plausible(least: float) -> float:
    """The largest share that the right build can miss with the wrong fusing, if the closest build misses `least`."""
    return 2 * least + _FUSING_AS_A_RULE


class Scoreboard:
    """What each candidate misses of one sample. Candidates that give the same bits are replayed once.

    `refuted` has the identities of builds that have failed on the whole dump.
    `rejected` has the kernels whose backward may not be adopted at all.
    """

    def __init__(
        self,
        sample: DumpSample,
        candidates: Candidates,
        refuted: Collection[Hashable] = (),
        rejected: Iterable[Kernel] = (),
    ) -> None:
        self.sample = sample
        self.candidates = candidates
        self._refuted = refuted
        self._rejected = {repr(kernel.passes["backward"].instance) for kernel in rejected}
        self._by_candidate: dict[tuple[Candidate, Direction], Misses] = {}
        self._by_identity: dict[Hashable, Misses] = {}
        self._least: dict[Block, float] = {}  # the smallest share that any build has missed

    @property
    def kernels_tried(self) -> int:
        """How many distinct kernels have been replayed."""
        return len(self._by_identity)

    def kernel(self, candidate: Candidate, direction: Direction) -> Kernel:
        """The kernel that a replay of this pass needs."""
        return self.candidates.kernel(candidate, self.sample.pass_needed(direction))

    def in_all(self, candidate: Candidate) -> Misses:
        """What the candidate misses of the whole sample."""
        return sum((self.in_pass(candidate, direction) for direction in self.sample.directions), Misses())

    def so_far(self, candidate: Candidate) -> Misses:
        """As `in_all`, but the backward is skipped if the forward already differs."""
        forward = self.in_pass(candidate, "forward")
        return self.in_all(candidate) if forward.none else forward

    def in_pass(self, candidate: Candidate, direction: Direction) -> Misses:
        """What the candidate misses of one pass's blocks."""
        if direction not in self.sample.directions:
            return Misses()
        if (candidate, direction) not in self._by_candidate:
            try:
                misses = self._replay(candidate, direction)
                if misses.none and self._failed_elsewhere(candidate, direction):
                    # It stays the closest build, but must no longer end the search.
                    misses = replace(misses, shares=(*misses.shares[:-1], _LESS_THAN_AN_ELEMENT))
            except FmhaError:  # the family has no such build, or none that takes these strides
                misses = _NO_KERNEL
            self._by_candidate[candidate, direction] = misses
        return self._by_candidate[candidate, direction]

    def _failed_elsewhere(self, candidate: Candidate, direction: Direction) -> bool:
        """Whether a candidate that gives the sample's last pass gives all of it, and yet failed on the whole dump."""
        if direction != self.sample.directions[-1] or not self._refuted:
            return False
        if direction == "backward" and not self.in_pass(candidate, "forward").none:
            return False
        return self.candidates.identity(candidate) in self._refuted

    def _replay(self, candidate: Candidate, direction: Direction) -> Misses:
        kernel = self.kernel(candidate, direction)
        if direction == "backward" and repr(kernel.passes[direction].instance) in self._rejected:
            return _NO_KERNEL
        identity = self.candidates.identity(candidate, kernel)
        if identity not in self._by_identity:
            self._by_identity[identity] = self._count(kernel, direction)
        return self._by_identity[identity]

    def _count(self, kernel: Kernel, direction: Direction) -> Misses:
        blocks = self.sample.blocks_of(direction)
        shares = [1.0] * len(blocks)
        count = 0
        coarse = []
        for index, outputs in enumerate(self.sample.replay(kernel, direction)):
            size = max(sum(output.missed.size for output in outputs), 1)
            missed = sum(int(output.missed.sum()) for output in outputs)
            shares[index] = missed / size
            count += missed
            coarse.append(sum(output.count_coarse() for output in outputs) / size)
            least = min(self._least.get(blocks[index], 1), shares[index])
            self._least[blocks[index]] = least
            if shares[index] > _plausible(least):
                break  # this cannot be the build, so its other blocks count as missed without a replay
        return Misses(tuple(shares), count, min(coarse, default=1.0), max(coarse, default=1.0))


class Search:
    """Picks a candidate. From each start, the forward's variant and fusing are chosen, and then the backward's."""

    def __init__(self, scores: Scoreboard) -> None:
        self.scores = scores
        self.candidates = scores.candidates
        self._directions = scores.sample.directions

    def best(self, quick: bool = False) -> Candidate | None:
        """The first candidate that gives the whole sample, or else the closest.

        The dispatchers' own choices come first, then their variants, and last the builds that no vendor ships.
        A `quick` search, on which no verdict depends, tries fewer variants.
        """
        tuned = []
        for start in self.candidates.starts():
            tuned.append(self._tune(start, {}))
            if self.scores.so_far(tuned[-1]).none:
                return tuned[-1]
        tuned = self._worth_varying(tuned, quick)
        for custom in (False, True) if self.candidates.open_ is Open.EVERYTHING else (False,):
            for index in sorted(range(len(tuned)), key=lambda index: self._share(tuned[index])):
                builds = self.candidates.builds_of(tuned[index])
                tuned[index] = self._tune(tuned[index], builds.custom if custom else builds.variants)
                if self.scores.so_far(tuned[index]).none:
                    return tuned[index]
        return self._closest(tuned)

    def fitting(self) -> Iterator[Candidate]:
        """The starts that give the whole sample, each with the fusing that it needs."""
        for start in self.candidates.starts():
            candidate = self._tune(start, {})
            if self.scores.so_far(candidate).none:
                yield candidate

    def solve_fusing(self, candidate: Candidate) -> Candidate | None:
        """The candidate with a pattern of fusing that its family does not list, if one gives the whole sample."""
        for direction in self._directions:
            if not self.scores.in_pass(candidate, direction).none:
                solved = self._solve_pass(candidate, direction)
                if solved is None:
                    return None
                candidate = solved
        return candidate

    def _share(self, candidate: Candidate) -> float:
        return self.scores.so_far(candidate).share

    def _met_every_block(self, candidate: Candidate) -> bool:
        return len(self.scores.so_far(candidate).shares) == len(self.scores.sample.blocks)

    def _worth_varying(self, tuned: list[Candidate], quick: bool) -> list[Candidate]:
        """If one candidate misses only a few elements, no variant of a candidate that misses many will do better."""
        least = min(map(self._share, filter(self._met_every_block, tuned)), default=math.inf)
        if least < _FEW:
            tuned = [each for each in tuned if self._share(each) <= _plausible(least)]
        if quick:
            ranked = sorted(tuned, key=lambda each: (self.scores.in_pass(each, "forward").share, self._share(each)))
            tuned = [each for each in tuned if each in ranked[:_MOST_VARIED]]
        return tuned

    def _closest(self, tuned: list[Candidate]) -> Candidate | None:
        """Where none gives the sample: the likeliest candidate, unless a later one is clearly closer."""
        first_pass = {each: self.scores.in_pass(each, self._directions[0]).share for each in tuned}
        close = [each for each in tuned if first_pass[each] <= _plausible(min(first_pass.values()))]
        unfinished = sorted((each for each in close[1:] if not self._met_every_block(each)), key=first_pass.__getitem__)
        finished = sorted(filter(self._met_every_block, close[1:]), key=self._share)
        best = None
        for candidate in close:
            if candidate in unfinished[_MOST_BACKWARDS:] or candidate in finished[_MOST_VARIED:]:
                continue
            candidate = self._tune(candidate, self.candidates.builds_of(candidate).variants, finish=True)
            misses = self.scores.in_all(candidate)
            if misses.share == math.inf or self._only_widens_bound(candidate, self._directions[-1]):
                continue
            if best is None or misses.beats(self.scores.in_all(best)):
                best = candidate
        return best

    def _tune(self, candidate: Candidate, variants: ChangesByPass, finish: bool = False) -> Candidate:
        """Choose each pass's variant and fusing. Without `finish`, stop after a forward that differs."""
        listed_fusing = {name: each.seen for name, each in self.candidates.builds_of(candidate).fusing.items()}
        worth_fusing = _FUSING_AT_WORST if finish else _FUSING_AT_WORST / 2

        def with_best_fusing(variant: Candidate, direction: Direction) -> Candidate:
            """Two variants may differ by no more than fusing does, so each is judged with its own best fusing."""
            misses = self.scores.in_pass(variant, direction)
            can_become_exact = misses.coarsest <= 2 * _FUSING_AT_WORST
            if misses.coarse > worth_fusing or not (finish or can_become_exact):
                return variant
            # An option that this kernel lacks changes no bit, so a pattern that sets one is not worth resolving.
            lacks = self.scores.kernel(variant, direction).passes[direction].lacks
            listed = listed_fusing.get(direction, ())
            possible = tuple(change for change in listed if not any(change.get(option) for option in lacks))
            return self._best_change(variant, direction, {**listed_fusing, direction: possible})

        for direction in self._directions:
            candidate = self._best_change(candidate, direction, variants, with_best_fusing)
            if not finish and not self.scores.in_pass(candidate, direction).none:
                break
        return candidate

    def _best_change(
        self,
        candidate: Candidate,
        direction: Direction,
        changes: ChangesByPass,
        refine: Callable[[Candidate, Direction], Candidate] = lambda candidate, direction: candidate,
    ) -> Candidate:
        """The candidate, or the change of it that misses least of this pass. Each is first given to `refine`."""
        misses = self.scores.in_pass
        forwards = [candidate]
        # Two forwards can give one O and yet differ in LSE. If the dump lacks LSE, only the gradients tell them apart.
        if direction == "backward" and self.scores.sample.lacks_forward:
            forwards += self.candidates.changed(candidate, changes.get("forward", ()))
        best = refine(candidate, direction)
        for forward in forwards:
            if misses(best, direction).none:
                break
            if misses(candidate, "forward").beats(misses(forward, "forward")):
                continue
            for other in self.candidates.changed(forward, [{}, *changes.get(direction, ())]):
                other = refine(other, direction)
                closer = misses(other, direction).beats(misses(best, direction))
                if closer and not self._only_widens_bound(other, direction):
                    best = other
                if misses(best, direction).none:
                    break
        return best

    def _only_widens_bound(self, candidate: Candidate, direction: Direction) -> bool:
        """A build with a wider bound always misses less, which counts only if it misses nothing."""
        if not 0 < self.scores.in_pass(candidate, direction).share < math.inf:
            return False
        return self.candidates.widens_bound(candidate, self.scores.kernel(candidate, direction))

    def _solve_pass(self, candidate: Candidate, direction: Direction) -> Candidate | None:
        listed = self.candidates.builds_of(candidate).fusing.get(direction)
        misses = self.scores.in_pass(candidate, direction)
        if not listed or not self.candidates.is_open(candidate, listed.positions) or misses.coarse > _FUSING_AT_WORST:
            return None
        # Among so many key positions, one often explains a single flipped last bit by chance. So a pattern must
        # correct two elements at least, and one for each of its runs of positions. --identify lifts these limits.
        unlimited = self.candidates.open_ is Open.EVERYTHING
        if misses.count < (1 if unlimited else 2):
            return None

        def unfused(positions: fusing.Positions) -> Candidate:
            return candidate.with_options({listed.positions: tuple(sorted(positions))})

        def missed_elements(positions: fusing.Positions) -> np.ndarray:
            blocks = self.scores.sample.replay(self.scores.kernel(unfused(positions), direction), direction)
            return np.concatenate([output.missed.ravel() for outputs in blocks for output in outputs])

        block_n = self.scores.kernel(candidate, direction).passes[direction].pipeline.tile.block_n
        positions = fusing.solve(missed_elements, block_n, most_runs=math.inf if unlimited else misses.count)
        return None if positions is None else unfused(positions)
