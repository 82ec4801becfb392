"""`near`: could another compiler's fusing, or an instruction that differs in its last bits, give these values?

Such a kernel gets each score, dP and float32 sum within a few float32 roundings of the model's. That moves a cast P
or dS only where it lies beside a rounding boundary. So a block is run again, each weight that could round the other
way is allowed both values, and every differing element must lie between the ends that follow (`bounds.py`). A dropped
key or a lost tile changes P by far more than a rounding, so it is never near.

Last bits move elements both ways, and seldom far. So the differences must also not be biased to one side, as they are
under a gain or an offset: not in a block, not in a head, and not in the whole tensor. Rows of O whose largest P can
round both ways are left out of that test, because fusing moves them all one way.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.files.digits import printed_alike
from fmha_ref.verify.bits import rows_of
from fmha_ref.verify.blocks import Block, as_matrix, block_at, differing_blocks, height_of, score_total
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.near.bounds import Bounds
from fmha_ref.verify.replay import Span

# How many float32 roundings, each 2^-24 of a result's size, a kernel may be off: at least twice what other last bits
# have been seen to need. `python -m benchmarks.near` measures that, and how many would let a fault through.
# The key is the bits of an input element: the 8-bit matrix instructions keep fewer bits of their sums.
ROUNDINGS = {16: 8.0, 8: 64.0}
LEAST_BUDGET = 2**21  # scores that are run again for each tensor, or a 24th of the problem's if that is more
# The mean difference that is allowed, as a share of the distance between an element's ends: _BIAS, and for n rows
# _CHANCE_BIAS / sqrt(n) more. A tensor that lies at its upper ends has 0.5.
_BIAS = 0.125
_CHANCE_BIAS = 2.0


@dataclass
class Nearness:
    """Which of the outputs that differ are near."""

    # For each output, a mask of the elements that last bits do not explain, or None if the output is near.
    beyond: dict[str, np.ndarray | None] = field(default_factory=dict)
    # For each output that was over the budget, how many blocks were tested, and how many differ.
    skipped: dict[str, tuple[int, int]] = field(default_factory=dict)


def judge(comparison: Comparison, thorough: bool = False, roundings: float | None = None) -> Nearness:
    """Test each output that differs, worst block first.

    Unless `thorough`, the blocks beyond a budget are not tested, and get the result of the last one that was.
    """
    roundings = roundings or ROUNDINGS[8 * comparison.case.tensors["q"].itemsize]
    bounds = Bounds(comparison, 2.0**-24 * roundings)
    budget = np.inf if thorough else max(LEAST_BUDGET, score_total(comparison.case) // 24)
    nearness = Nearness()
    for name, check in comparison.tensors.items():
        if check.wrong is None:
            continue
        output = _Output(bounds, name, check.wrong)
        with np.errstate(all="ignore"):
            beyond = output.beyond(budget)
        nearness.beyond[name] = beyond if output.has_any(beyond) else None
        if output.skipped:
            nearness.skipped[name] = output.skipped
    return nearness


def _is_biased(rows: np.ndarray) -> bool:
    """`rows` has each row's mean difference, as it is and along the sign of the value.

    The errors in one row are correlated, so each row counts as one draw.
    """
    return len(rows) > 0 and bool(abs(rows.mean(axis=0)).max() > _BIAS + _CHANCE_BIAS / np.sqrt(len(rows)))


class _Output:
    """The test of one output that differs."""

    def __init__(self, bounds: Bounds, name: str, wrong: np.ndarray) -> None:
        self.bounds = bounds
        self.comparison = bounds.comparison
        self.case = self.comparison.case
        self.name = name
        self.wrong = wrong
        self.skipped: tuple[int, int] | None = None
        self._chosen = np.broadcast_to(self.case.covered(name, wrong), wrong.shape)
        self._beyond: dict[Block, np.ndarray] = {}
        self._means: dict[Block, np.ndarray] = {}  # for `_is_biased`

    def has_any(self, mask: np.ndarray) -> bool:
        """Whether a mask of this output holds an element. Only the chosen rows are read."""
        return bool(mask[rows_of(self.case.covered(self.name, mask), mask.shape)].any())

    def beyond(self, budget: float) -> np.ndarray:
        """A mask of the differing elements that last bits do not explain."""
        if self.name == "dsink":
            return self.wrong & self._outside(self.bounds.dsink(), None)
        blocks = self._dbias_blocks() if self.name == "dbias" else differing_blocks(self.comparison, self.name)
        if not blocks or all(self._beyond_in(block).any() for block in (blocks[0], blocks[-1])):
            return self.wrong  # even the mildest difference is real, so there is no noise to take out
        beyond = self.case.copy_of(self.name, self.wrong)  # an element in no block has no terms, so it stays wrong
        last_failed = False
        for done, block in enumerate(blocks):
            if budget > 0:
                budget -= block.scores(self.case.problem)
                self._rows(block, beyond)[...] = self._beyond_in(block)
                last_failed = bool(self._beyond_in(block).any())
            else:
                self.skipped = self.skipped or (done, len(blocks))
                self._rows(block, beyond)[...] &= last_failed
        if not self.has_any(beyond):
            for block in self._biased_together():
                self._rows(block, beyond)[...] = self._rows(block, self.wrong)
        return beyond

    def _dbias_blocks(self) -> list[Block]:
        """The blocks of dbias that differ, worst first. Of the heads that share a bias, the first stands for all."""
        kernel = self.comparison.resolved
        counts = {}
        for sequence, head in self.case.selection.slices(self.case.problem):
            if self.bounds.sharing_bias(sequence, head)[0] == (sequence, head):
                for row in range(0, sequence.seqlen_q, height_of(kernel, "queries")):
                    block = block_at(kernel, "queries", sequence, head, row)
                    counts[block] = int(self._rows(block, self.wrong).sum())
        return sorted((block for block in counts if counts[block]), key=lambda block: -counts[block])

    def _beyond_in(self, block: Block) -> np.ndarray:
        wrong = self._rows(block, self.wrong)
        if self.name.startswith("dq") and self.name.replace("dq", "dq_acc") in self.comparison.got:
            return wrong  # dQ is a cast of the dump's own dq_acc, which leaves no freedom
        if block not in self._beyond:
            span = self.bounds.of(self.name, block)
            outside = wrong & self._outside(span, block)
            self._means[block] = self._mean_differences(span, block)
            self._beyond[block] = wrong if not outside.any() and _is_biased(self._means[block]) else outside
        return self._beyond[block]

    def _biased_together(self) -> list[Block]:
        """The tested blocks of each head that is biased as a whole, or all of them if the tensor is."""
        heads = defaultdict(list)
        for block in self._means:
            heads[block.sequence, block.head].append(block)
        biased = []
        for blocks in (*heads.values(), list(self._means)):
            if _is_biased(np.concatenate([self._means[block] for block in blocks])):
                biased += blocks
        return biased

    def _rows(self, block: Block | None, tensor: np.ndarray) -> np.ndarray:
        return tensor if block is None else block.of(self.case.problem, self.name, tensor)

    def _outside(self, span: Span, block: Block | None) -> np.ndarray:
        got = widen(self._rows(block, self.comparison.got[self.name]))
        expected = widen(self._rows(block, self.comparison.expected[self.name]))
        low = np.minimum(widen(span.low), widen(span.high))
        high = np.maximum(widen(span.low), widen(span.high))
        outside = ((got < low) | (got > high)) & (got != expected)
        if outside.any() and self.name in self.case.digits:  # a value between the ends may print as this one does
            read = self.comparison.got[self.name]
            nearest = read.copy()
            self._rows(block, nearest)[...] = np.clip(got, low, high)
            outside &= ~self._rows(block, printed_alike(read, nearest, self.case.digits[self.name]))
        return outside | ~np.isfinite(got + expected + low + high)

    def _mean_differences(self, span: Span, block: Block) -> np.ndarray:
        """[rows, 2], for `_is_biased`. Only selected rows count, and only elements whose two ends differ."""
        got = as_matrix(widen(self._rows(block, self.comparison.got[self.name])))
        expected = as_matrix(widen(self._rows(block, self.comparison.expected[self.name])))
        room = as_matrix(abs(widen(span.high) - widen(span.low)))
        free = (room > 0) & np.isfinite(got + expected + room) & as_matrix(self._rows(block, self._chosen))
        free &= np.logical_not(self.bounds.one_sided.get((self.name, block), False))
        differences = np.where(free, np.clip((got - expected) / room, -1, 1), 0)
        along_sign = np.where(expected < 0, -differences, differences)
        counts = free.sum(axis=1)
        sums = np.stack([differences.sum(axis=1), along_sign.sum(axis=1)], axis=1)
        return sums[counts > 0] / counts[counts > 0, None]
