"""Finding a described kernel, whose options have too many combinations to list.

The search changes one group of options at a time, and goes on from whichever candidate misses least of the sample.
A wrong option adds rounding noise of its own, so as a rule each right one brings the outputs closer. Where that ends
short of the dump, the search goes back to the next best candidates, until it has spent its budget.
"""

import heapq
import math
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.families.builds import OptionGroup
from fmha_ref.families.kernel import Direction, directions
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import SIDE_OF, Block, as_matrix
from fmha_ref.verify.resolve.candidates import Candidate, Candidates
from fmha_ref.verify.resolve.sample import DumpSample, Replayed
from fmha_ref.verify.resolve.search import Scoreboard, Search

_BLOCK_SCORES = 2**16  # a block of the sample is cut down to about so many
_LEAST_ROWS = 32
_BUDGET = 2**26  # scores that one search may replay, after which it no longer goes back
_OVERDRAFT = 1  # budgets more, after which it no longer goes on either
_OVERHEAD = 2**15  # what a replay costs besides its scores
_COARSE = 0.03  # Another tile changes a larger share of a 16-bit output than this, and other fusing a smaller one.
# A candidate's rank is the square root of its cost, on which chance has about the same effect at any cost. Among many
# rare values one will seem better by chance, so each adds this much.
_RARE = 1.0
_AGE = 0.002  # for each candidate tried before it, so that one lucky candidate's neighbours do not take all the budget
_GROSS = 2.0**-4  # of a row's largest element. No choice of a right kernel changes an output by as much.


class Miss(NamedTuple):
    """What a candidate misses of one block."""

    cost: float  # One flipped P changes many elements of a row, so each row counts by the logarithm of its misses.
    coarse: bool = False
    gross: bool = False
    pattern: int = 0  # equal for candidates that miss the same elements

    @classmethod
    def of(cls, outputs: list[Replayed]) -> "Miss":
        """From the outputs of a replay."""
        missing = [output for output in outputs if output.missed.any()]
        cost = sum(float(np.log2(1 + as_matrix(output.missed).sum(axis=1)).sum()) for output in missing)
        coarse = any(output.count_coarse() > _COARSE * output.missed.size for output in missing)
        pattern = hash(tuple((output.name, output.missed.tobytes()) for output in missing))
        return cls(cost, coarse, any(map(_is_gross, missing)), pattern)


def _is_gross(output: Replayed) -> bool:
    got = as_matrix(widen(np.ascontiguousarray(output.got)))
    expected = as_matrix(widen(np.ascontiguousarray(output.expected)))
    limit = _GROSS * np.fmax(abs(expected).max(axis=1, keepdims=True), np.nanmedian(abs(expected)))
    return bool((as_matrix(output.missed) & ~(abs(got - expected) <= limit)).any())


@dataclass(order=True)
class _Step:
    """A group that has yet to be tried on a candidate. The search takes the step of least rank."""

    rank: float
    number: int
    candidate: Candidate = field(compare=False)
    groups: list[OptionGroup] = field(compare=False)  # this step's, and then those that follow it
    age: float = field(compare=False)  # its part of `rank`
    is_new: bool = field(default=True, compare=False)  # `rank` is a lower bound, and `groups` is not yet sorted


def _delay(group: OptionGroup, coarse: bool) -> float:
    """What a group adds to the rank of a candidate whose misses are `coarse`, or are in the last bits."""
    rare = group.rare and not group.is_start
    if coarse:  # only the order changes
        return 0.01 * (rare + 2 * (not group.coarse))
    return _RARE * (rare + group.coarse * (1 + rare))


def _values_in(groups: list[OptionGroup], rare: bool) -> set[tuple[str, object]]:
    return {item for group in groups if group.rare == rare for change in group.changes for item in change.items()}


class Descent:
    """One dump's search. It keeps its sample and its best candidate between the runs on the whole dump."""

    def __init__(self, candidates: Candidates, start: Candidate, goes_back: bool = True) -> None:
        self.candidates = candidates
        self.best = start
        self._start = start
        self.blocks: list[Block] = []  # the newest first, since a wrong candidate most likely fails there
        self._goes_back = goes_back
        self._groups = candidates.groups_of(start)
        self._sample = DumpSample(candidates.case, ())
        self._misses: dict[tuple[Hashable, Block], Miss] = {}
        self._keys: dict[tuple[Candidate, Direction], Hashable] = {}
        self._given: set[Block] = set()
        self._rare = _values_in(self._groups, rare=True) - _values_in(self._groups, rare=False)

    @property
    def kernels_tried(self) -> int:
        """How many distinct kernels have been replayed."""
        return len({key for key, _ in self._misses})

    @property
    def _spent(self) -> int:
        return self._sample.replayed_scores + _OVERHEAD * len(self._misses)

    def add(self, blocks: Iterable[Block]) -> None:
        """Take the part of each new block that the best candidate misses most into the sample."""
        problem = self.candidates.case.problem
        for block in [each for each in dict.fromkeys(blocks) if each not in self._given]:
            self._given.add(block)
            row_scores = max(block.scores(problem) // (block.stop - block.start), 1)
            height = max(_BLOCK_SCORES // row_scores // _LEAST_ROWS, 1) * _LEAST_ROWS
            starts = reversed(range(block.start, block.stop, height))
            parts = [block._replace(start=start, stop=min(start + height, block.stop)) for start in starts]
            worst = max(parts, key=lambda part: self.miss(self.best, part).cost)
            if worst not in self.blocks:
                self.blocks.insert(0, worst)

    def search(self) -> bool:
        """Improve `best`, first in the forward. Returns whether it gives the whole sample."""
        for known in self.candidates.known_kernels(self._start):
            if self._has_kernel(known) and self.cost(known, self.blocks, enough=1) == 0:
                self.best = known
                return True
        forward = [block for block in self.blocks if block.direction == "forward"]
        backward = [block for block in self.blocks if block.direction == "backward"]
        if forward:
            self._descend([group for group in self._groups if group.direction == "forward"], forward, 0)
        if backward:
            groups = [group for group in self._groups if group.direction == "backward"]
            goal = self.cost(self.best, forward)
            if self._sample.lacks_forward and not goal:  # then only the gradients show how the forward formed its LSE
                groups += [
                    each for each in self._groups if each.direction == "forward" and not (each.coarse and forward)
                ]
            self._descend(groups, forward + backward, goal)
            self._tighten(backward)
        self._simplify()
        return self.cost(self.best, self.blocks) == 0

    def _tighten(self, blocks: list[Block]) -> None:
        """Atomic adds allow many results. They stay only if no fixed order does as well."""
        looser = self.candidates.builds_of(self.best).looser.items()
        if not looser <= self.best.spec.options.items():
            return
        cost = self.cost(self.best, blocks)
        for group in [each for each in self._groups if each.only == "dq"]:
            for other in self._changed(self.best, group, blocks):
                if not looser <= other.spec.options.items() and self.cost(other, blocks, enough=cost + 1) <= cost:
                    self.best = other
                    return

    def _simplify(self) -> None:
        """Give each option its default again, unless the sample speaks against that."""
        cost = self.cost(self.best, self.blocks)
        for name in [name for name in self.best.spec.options if name not in self._start.spec.options]:
            (other,) = self.candidates.changed(self.best, [{name: None}])
            if self._has_kernel(other) and self.cost(other, self.blocks, enough=cost + 1) <= cost:
                self.best = other

    def _has_kernel(self, candidate: Candidate) -> bool:
        return all(self._key(candidate, direction) for direction in directions(self.candidates.case.pass_))

    def solve_fusing(self) -> bool:
        """Whether some keys whose exponent is no fma explain what `best` still misses. If so, `best` gains them."""
        if not self._goes_back or any(self.miss(self.best, block).coarse for block in self.blocks):
            return False
        search = Search(Scoreboard(DumpSample(self.candidates.case, self.blocks), self.candidates))
        bases = [self.best]
        for direction, fusing in self.candidates.builds_of(self.best).fusing.items():
            if self.cost(self.best, (block for block in self.blocks if block.direction == direction)):
                bases = [base for each in bases for base in self.candidates.changed(each, fusing.seen)]
        solved = next(filter(None, map(search.solve_fusing, bases)), None)
        self.best = solved or self.best
        return solved is not None

    def _descend(self, groups: list[OptionGroup], blocks: list[Block], goal: float) -> None:
        """Look for a candidate whose cost is no more than `goal`."""

        def rank(candidate: Candidate, cost: float) -> float:
            rare_values = self._rare.intersection(candidate.spec.options.items())
            return math.sqrt(max(cost - goal, 0)) + _RARE * math.sqrt(len(rare_values))

        least = rank(self.best, self.cost(self.best, blocks))
        queue = [_Step(least, 0, self.best, groups, age=0)]
        tried = {self.best}
        patterns = set()
        while queue and self.cost(self.best, blocks) > goal:
            step = heapq.heappop(queue)
            if self._spent > _BUDGET * (1 + _OVERDRAFT):
                return
            if step.candidate != self.best and not self._may_go_back(blocks):
                continue
            cost = self.cost(step.candidate, blocks)
            misses = [self.miss(step.candidate, block) for block in blocks]
            coarse = any(miss.coarse for miss in misses)
            if step.is_new:
                pattern = tuple(miss.pattern for miss in misses)
                rest = sorted(step.groups, key=lambda group: _delay(group, coarse)) if pattern not in patterns else []
                patterns.add(pattern)
            else:
                group, *rest = step.groups
                place = groups.index(group)
                for other in self._changed(step.candidate, group, blocks):
                    other_cost = math.inf if other in tried else self.cost(other, blocks, enough=cost)
                    tried.add(other)
                    if other_cost <= goal:
                        self.best = other
                        return
                    age = _AGE * len(tried)
                    if other_cost < cost and rank(other, other_cost) < least:
                        least = rank(other, other_cost)
                        self.best = other
                        age = step.age
                    if other_cost < math.inf:
                        later = groups[place + 1 :] + groups[:place]
                        heapq.heappush(queue, _Step(rank(other, other_cost) + age, len(tried), other, later, age))
            if rest:
                next_rank = rank(step.candidate, cost) + step.age + _delay(rest[0], coarse)
                heapq.heappush(queue, replace(step, rank=next_rank, groups=rest, is_new=False))

    def _may_go_back(self, blocks: list[Block]) -> bool:
        """That is futile if the best candidate is far off somewhere, since the dump then has a fault."""
        is_gross = any(self.miss(self.best, block).gross for block in blocks)
        return self._goes_back and self._spent < _BUDGET and not is_gross

    def _changed(self, candidate: Candidate, group: OptionGroup, blocks: list[Block]) -> Iterator[Candidate]:
        """The candidate with each change of a group. Blocks that the group cannot reach need no new replay."""
        unreached = [each for each in blocks if group.only and each.side not in ("forward", SIDE_OF[group.only])]
        for other in self.candidates.changed(candidate, group.changes):
            if self._key(other, group.direction) is not None:
                for block in unreached:
                    self._misses.setdefault((self._key(other, "backward"), block), self.miss(candidate, block))
                yield other

    def fits(self, candidate: Candidate, blocks: Iterable[Block]) -> bool:
        """Whether the candidate has a kernel, and gives these blocks, which `best` gives."""
        if not self._has_kernel(candidate):
            return False
        changed = [
            each for each in blocks if self._key(candidate, each.direction) != self._key(self.best, each.direction)
        ]
        return not any(self.miss(candidate, block).cost for block in changed)

    def cost(self, candidate: Candidate, blocks: Iterable[Block], enough: float = math.inf) -> float:
        """The sum of the blocks' costs. It stops at a sum that is `enough`."""
        total = 0.0
        for block in blocks:
            total += self.miss(candidate, block).cost
            if total >= enough:
                break
        return total

    def miss(self, candidate: Candidate, block: Block) -> Miss:
        """What the candidate misses of a block. The cost is infinite if its options exclude each other."""
        key = self._key(candidate, block.direction)
        if key is None:
            return Miss(math.inf)
        if (key, block) not in self._misses:
            kernel = self.candidates.kernel(candidate, self._sample.pass_needed(block.direction))
            self._misses[key, block] = Miss.of(self._sample.replay_block(kernel, block))
        return self._misses[key, block]

    def _key(self, candidate: Candidate, direction: Direction) -> Hashable:
        """Equal for candidates that give the same bits in this pass. None if there is no such kernel."""
        if (candidate, direction) not in self._keys:
            try:
                kernel = self.candidates.kernel(candidate, self._sample.pass_needed(direction))
                self._keys[candidate, direction] = self.candidates.identity(candidate, kernel)
            except FmhaError:
                self._keys[candidate, direction] = None
        return self._keys[candidate, direction]
