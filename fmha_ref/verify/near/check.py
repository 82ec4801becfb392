"""`near`: could another compiler's fusing, or an instruction that differs in its last bits, give these values?

Such a kernel gets each score, dP and float32 sum within a few float32 roundings of the model's. That moves a cast P
or dS only where it lies beside a rounding boundary. So a block is run again, each weight that could round the other
way is allowed both, and every differing element must lie between the ends that follow. A dropped key or a lost tile
changes P by far more than a rounding, so it is never near.

Last bits move elements both ways, and seldom far. So the differences must also not lean to one side, as they do
under a gain or an offset: not in a block, not in a head, and not in the whole tensor.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.files.digits import printed_alike
from fmha_ref.verify.blocks import Block, as_matrix, block_at, differing_blocks, height_of, score_total
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.near.bounds import Bounds
from fmha_ref.verify.replay import Span

# How many float32 roundings, each 2^-24 of a result's size, a kernel may be off: at least twice what other last bits
# have been seen to need. `python -m benchmarks.near` measures that, and what would let a fault through.
# By the bits of an element: the 8-bit matrix instructions cut their sums shorter.
ROUNDINGS = {16: 8.0, 8: 64.0}
LEAST_BUDGET = 2**21  # scores that are run again for each tensor, or a 24th of the problem's if that is more
# The mean difference that is allowed, as a share of the distance between an element's ends: this much, and for n rows
# _CHANCE_LEAN / sqrt(n) more. A tensor that lies at its upper ends has 0.5.
_LEAN = 0.125
_CHANCE_LEAN = 2.0


@dataclass
class Nearness:
    beyond: dict[str, np.ndarray | None] = field(default_factory=dict)  # None: the tensor is near
    skipped: dict[str, tuple[int, int]] = field(default_factory=dict)  # blocks that were run again, and that differ


def judge(found: Comparison, thorough: bool = False, roundings: float | None = None) -> Nearness:
    """For each tensor that differs, the elements that last bits do not account for.

    Blocks are taken worst first. Unless `thorough`, those beyond a budget share the fate of the last one taken.
    """
    roundings = roundings or ROUNDINGS[8 * found.case.tensors["q"].itemsize]
    bounds = Bounds(found, 2.0**-24 * roundings)
    budget = np.inf if thorough else max(LEAST_BUDGET, score_total(found.case) // 24)
    nearness = Nearness()
    for name, check in found.tensors.items():
        if check.wrong is None:
            continue
        tensor = _Tensor(found, bounds, name, check.wrong)
        with np.errstate(all="ignore"):
            beyond = tensor.dsink() if name == "dsink" else _by_blocks(tensor, budget, nearness)
        nearness.beyond[name] = beyond if beyond.any() else None
    return nearness


def _by_blocks(tensor: "_Tensor", budget: float, nearness: Nearness) -> np.ndarray:
    problem, name, wrong = tensor.problem, tensor.name, tensor.wrong
    blocks = tensor.differing_blocks()
    if not blocks or all(tensor.beyond(block).any() for block in (blocks[0], blocks[-1])):
        return wrong  # even the mildest difference is real, so there is no noise to take out
    beyond = np.zeros_like(wrong)
    untested = wrong.copy()
    real = False
    for done, block in enumerate(blocks):
        block.of(problem, name, untested)[...] = False
        if budget > 0:
            budget -= block.scores(problem)
            block.of(problem, name, beyond)[...] = outside = tensor.beyond(block)
            real = bool(outside.any())
        else:
            nearness.skipped.setdefault(name, (done, len(blocks)))
            block.of(problem, name, beyond)[...] = block.of(problem, name, wrong) & real
    beyond |= untested  # an element that is in no block has no terms to round
    if not beyond.any():
        for block in tensor.leaning_together():
            block.of(problem, name, beyond)[...] = block.of(problem, name, wrong)
    return beyond


def _leans(rows: np.ndarray) -> bool:
    """`rows` has each row's mean difference, as it is and along the sign of the value. A row's elements go together."""
    return len(rows) > 0 and bool(abs(rows.mean(axis=0)).max() > _LEAN + _CHANCE_LEAN / np.sqrt(len(rows)))


class _Tensor:
    """One output that differs."""

    def __init__(self, found: Comparison, bounds: Bounds, name: str, wrong: np.ndarray) -> None:
        self.found = found
        self.problem = found.case.problem
        self.bounds = bounds
        self.name = name
        self.wrong = wrong
        self._chosen = np.broadcast_to(found.case.selection.covered(self.problem, name, wrong.shape), wrong.shape)
        self._beyond: dict[Block, np.ndarray] = {}
        self._leans: dict[Block, np.ndarray] = {}

    def differing_blocks(self) -> list[Block]:
        if self.name != "dbias":
            return list(differing_blocks(self.found, self.name))
        kernel = self.found.resolved
        blocks = [
            block_at(kernel, "queries", sequence, head, row)
            for sequence, head in self.found.case.selection.slices(self.problem)
            if self.bounds.sharers(sequence, head)[0] == (sequence, head)
            for row in range(0, sequence.seqlen_q, height_of(kernel, "queries"))
        ]
        counts = {block: int(self._rows(block, self.wrong).sum()) for block in blocks}
        return sorted((block for block in blocks if counts[block]), key=lambda block: -counts[block])

    def dsink(self) -> np.ndarray:
        return self.wrong & self._outside(self.bounds.dsink(), None)

    def beyond(self, block: Block) -> np.ndarray:
        """The block's differing elements that last bits do not account for."""
        wrong = self._rows(block, self.wrong)
        if self.name.startswith("dq") and self.name.replace("dq", "dq_acc") in self.found.got:
            return wrong  # dQ is a cast of the dump's own dq_acc, which leaves no freedom
        if block not in self._beyond:
            span = self.bounds.of(self.name, block)
            outside = wrong & self._outside(span, block)
            self._leans[block] = self._mean_differences(span, block)
            self._beyond[block] = wrong if not outside.any() and _leans(self._leans[block]) else outside
        return self._beyond[block]

    def leaning_together(self) -> list[Block]:
        """Of the blocks that were tested: those of each head that leans to one side, or all if the tensor does."""
        heads = defaultdict(list)
        for block in self._leans:
            heads[block.sequence, block.head].append(block)
        leaning = []
        for blocks in (*heads.values(), list(self._leans)):
            if _leans(np.concatenate([self._leans[block] for block in blocks])):
                leaning += blocks
        return leaning

    def _rows(self, block: Block | None, tensor: np.ndarray) -> np.ndarray:
        return tensor if block is None else block.of(self.problem, self.name, tensor)

    def _outside(self, span: Span, block: Block | None) -> np.ndarray:
        got = widen(self._rows(block, self.found.got[self.name]))
        expected = widen(self._rows(block, self.found.expected[self.name]))
        low = np.minimum(widen(span.low), widen(span.high))
        high = np.maximum(widen(span.low), widen(span.high))
        outside = ((got < low) | (got > high)) & (got != expected)
        if outside.any() and self.name in self.found.case.digits:  # a value within the ends may print as this one
            read = self.found.got[self.name]
            nearest = read.copy()
            self._rows(block, nearest)[...] = np.clip(got, low, high)
            outside &= ~self._rows(block, printed_alike(read, nearest, self.found.case.digits[self.name]))
        return outside | ~np.isfinite(got + expected + low + high)

    def _mean_differences(self, span: Span, block: Block) -> np.ndarray:
        """[rows, 2], for `_leans`. Only the chosen rows that have an element with some room count."""
        got = as_matrix(widen(self._rows(block, self.found.got[self.name])))
        expected = as_matrix(widen(self._rows(block, self.found.expected[self.name])))
        room = as_matrix(abs(widen(span.high) - widen(span.low)))
        free = (room > 0) & np.isfinite(got + expected + room) & as_matrix(self._rows(block, self._chosen))
        free &= np.logical_not(self.bounds.one_sided.get((self.name, block), False))
        differences = np.where(free, np.clip((got - expected) / room, -1, 1), 0)
        along_sign = np.where(expected < 0, -differences, differences)
        counts = free.sum(axis=1)
        sums = np.stack([differences.sum(axis=1), along_sign.sum(axis=1)], axis=1)
        return sums[counts > 0] / counts[counts > 0, None]
