"""Finding a described kernel, whose options have too many combinations to list.

The search changes one group of options at a time, and goes on from whichever candidate misses least of the sample.
A wrong option adds rounding noise of its own, so as a rule each right one brings the outputs closer. Where that ends
short of the dump, the search goes back to the next best candidates, until it has spent its budget.
"""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from fmha_ref.families.builds import OptionGroup
from fmha_ref.families.kernel import Direction, directions
from fmha_ref.problem.errors import FmhaError
from fmha_ref.verify.blocks import SIDE_OF, Block
from fmha_ref.verify.resolve.candidates import Candidate, Candidates
from fmha_ref.verify.resolve.miss import Miss
from fmha_ref.verify.resolve.sample import DumpSample
from fmha_ref.verify.resolve.search import Scoreboard, Search

_BLOCK_SCORES = 2**16  # a block of the sample is cut down to about so many
_LEAST_ROWS = 32
_BUDGET = 2**26  # scores that one search may replay, after which it no longer goes back
_LIMIT = 2 * _BUDGET  # after which it stops
_LIMIT_ON_A_FAULT = _BUDGET // 16
_OVERHEAD = 2**15  # what a replay costs besides its scores
_PER_SPLIT = 2**12  # and in a paged problem, whose kernels have up to 128 key splits, for each of those
# A candidate's rank is the square root of its cost, on which chance has about the same effect at any cost. Among many
# rare values one will seem better by chance, so each adds this much.
_RARE = 1.0
_PER_TRY = 0.002  # for each candidate tried before it, so that one lucky candidate's neighbours cannot take the budget


@dataclass(order=True)
class _Step:
    """A group that has yet to be tried on a candidate. The search takes the step of least rank."""

    rank: float
    number: int
    candidate: Candidate = field(compare=False)
    groups: list[OptionGroup] = field(compare=False)  # this step's, and then those that follow it
    age: float = field(compare=False)  # its part of `rank`
    is_new: bool = field(default=True, compare=False)  # `rank` is a lower bound, and `groups` is not yet sorted


@dataclass
class _Stage:
    """The search in the forward's options, or in the backward's."""

    groups: list[OptionGroup]
    blocks: list[Block]
    goal: float  # the cost at which it ends
    tried: set[Candidate]
    least: float = math.inf  # the best candidate's rank
    queue: list[_Step] = field(default_factory=list)
    patterns: set[tuple[int, ...]] = field(default_factory=set)

    def push(self, step: _Step) -> None:
        heapq.heappush(self.queue, step)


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
        self._replayed_splits = 0
        self._given: Counter[Block] = Counter()
        self._rare = _values_in(self._groups, rare=True) - _values_in(self._groups, rare=False)

    @property
    def kernels_tried(self) -> int:
        """How many distinct kernels have been replayed."""
        return len({key for key, _ in self._misses})

    @property
    def _spent(self) -> int:
        return self._sample.replayed_scores + _OVERHEAD * len(self._misses) + _PER_SPLIT * self._replayed_splits

    def add(self, blocks: Iterable[Block]) -> None:
        """Take the part of each new block that the best candidate misses most into the sample.

        `blocks` are all so far. One that comes once more has failed again, perhaps in another part.
        """
        problem = self.candidates.case.problem
        new = Counter(blocks) - self._given
        self._given += new
        for block in new:
            row_scores = max(block.scores(problem) // (block.stop - block.start), 1)
            height = max(_BLOCK_SCORES // row_scores // _LEAST_ROWS, 1) * _LEAST_ROWS
            starts = reversed(range(block.start, block.stop, height))
            parts = [block._replace(start=start, stop=min(start + height, block.stop)) for start in starts]
            worst = max(parts, key=lambda part: self.miss(self.best, part).cost)
            if worst not in self.blocks:
                self.blocks.insert(0, worst)

    def search(self) -> bool:
        """Improve `best`, first in the forward. Returns whether it gives the whole sample."""
        known_kernels = self.candidates.known_kernels(self._start)
        for known in [*known_kernels, self._start]:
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
        if self.best not in known_kernels:  # A small sample would take choices from a kernel that exists.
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
        stage = _Stage(groups, blocks, goal, tried={self.best})
        stage.least = self._rank(stage, self.best, self.cost(self.best, blocks))
        stage.push(_Step(stage.least, 0, self.best, groups, age=0))
        while stage.queue and self.cost(self.best, blocks) > goal and self._spent <= self._limit(blocks):
            step = heapq.heappop(stage.queue)
            if step.candidate == self.best or self._may_go_back(blocks):
                self._take(stage, step)

    def _take(self, stage: _Stage, step: _Step) -> None:
        """Try a step's first group, and queue the others. A candidate that misses what another did is dropped."""
        cost = self.cost(step.candidate, stage.blocks)
        misses = [self.miss(step.candidate, block) for block in stage.blocks]
        coarse = any(miss.coarse for miss in misses)
        if step.is_new:
            pattern = tuple(miss.pattern for miss in misses)
            rest = [] if pattern in stage.patterns else sorted(step.groups, key=lambda group: _delay(group, coarse))
            stage.patterns.add(pattern)
        else:
            group, *rest = step.groups
            self._try_group(stage, step, group, cost)
        if rest:
            rank = self._rank(stage, step.candidate, cost) + step.age + _delay(rest[0], coarse)
            stage.push(replace(step, rank=rank, groups=rest, is_new=False))

    def _try_group(self, stage: _Stage, step: _Step, group: OptionGroup, cost: float) -> None:
        """Queue each change of the step's candidate, which has this cost. One that reaches the goal ends the group."""
        place = stage.groups.index(group)
        later = stage.groups[place + 1 :] + stage.groups[:place]
        for other in self._changed(step.candidate, group, stage.blocks):
            other_cost = math.inf if other in stage.tried else self.cost(other, stage.blocks, enough=cost)
            stage.tried.add(other)
            if other_cost <= stage.goal:
                self.best = other
                return
            rank = self._rank(stage, other, other_cost)
            age = _PER_TRY * len(stage.tried)
            if other_cost < cost and rank < stage.least:
                stage.least = rank
                self.best = other
                age = step.age
            if other_cost < math.inf:
                stage.push(_Step(rank + age, len(stage.tried), other, later, age))

    def _rank(self, stage: _Stage, candidate: Candidate, cost: float) -> float:
        rare_values = self._rare.intersection(candidate.spec.options.items())
        return math.sqrt(max(cost - stage.goal, 0)) + _RARE * math.sqrt(len(rare_values))

    def _limit(self, blocks: list[Block]) -> int:
        """If all that is still missed is a fault, no choice will give it. fp8's own roundings are too large to tell."""
        misses = [self.miss(self.best, block) for block in blocks]
        only_faults = all(miss.is_fault for miss in misses if miss.cost)
        return _LIMIT_ON_A_FAULT if only_faults and self.candidates.case.problem.dtype != "fp8" else _LIMIT

    def _may_go_back(self, blocks: list[Block]) -> bool:
        """That is futile if the best candidate is far off somewhere, since the dump then has a fault."""
        is_far_off = any(self.miss(self.best, block).far_off for block in blocks)
        return self._goes_back and self._spent < _BUDGET and not is_far_off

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
            if self.candidates.case.problem.paging and kernel.forward.combine:
                self._replayed_splits += kernel.forward.combine.splits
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
