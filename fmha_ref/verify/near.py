"""`near`: could another compiler's fusing, or an instruction that differs in its last bits, give these values?

Such a kernel gets each score, dP and float32 sum within a few float32 roundings of the model's. That moves a cast P
or dS only where it lies beside a rounding boundary. So a block is run again, each weight that could round the other
way is allowed both, and every differing element must lie between the ends that follow. No tolerance is put on the
outputs themselves: a key that is dropped, or a tile that is lost, moves weights that are in no doubt.
"""

from dataclasses import dataclass, field

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import format_of
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, head_of
from fmha_ref.tiles.scores import LOG2E_64
from fmha_ref.verify.blocks import SIDES, Block, differing_blocks, heads_of, score_total
from fmha_ref.verify.comparison import Comparison
from fmha_ref.verify.products import Product, exponent_sizes, norms, operand_of, products
from fmha_ref.verify.replay import Replayer, Span, group_sum

# How many float32 roundings, each 2^-24 of a result's size, a kernel may be off: twice the most that other last bits
# have been seen to need. `python -m benchmarks.near` measures that, and what would let a fault through.
# By the bits of an element: the 8-bit matrix instructions cut their sums shorter.
ROUNDINGS = {16: 8.0, 8: 64.0}
LEAST_BUDGET = 2**21  # scores that are run again for each tensor, or a 24th of the problem's if that is more
_TERMS_PER_ROUNDING = 128  # a long sum drifts: this many terms count as one more rounding
_DBIAS_SHARE = 0.02


@dataclass
class Nearness:
    beyond: dict[str, np.ndarray | None] = field(default_factory=dict)  # None: the tensor is near
    skipped: dict[str, tuple[int, int]] = field(default_factory=dict)  # blocks that were run again, and that differ


def judge(found: Comparison, thorough: bool = False, roundings: float | None = None) -> Nearness:
    """For each tensor that differs, the elements that last bits do not account for.

    Blocks are taken worst first. Unless `thorough`, those beyond a budget share the fate of the last one taken.
    """
    test, nearness = _Test(found, roundings or ROUNDINGS[8 * found.case.tensors["q"].itemsize]), Nearness()
    budget = np.inf if thorough else max(LEAST_BUDGET, score_total(found.case) // 24)
    for name, check in found.tensors.items():
        if check.wrong is None:
            continue
        with np.errstate(all="ignore"):
            if name in ("lse", "d"):
                beyond = test.statistic(name, check.wrong)
            elif name in SIDES:
                beyond = _by_blocks(test, name, check.wrong, budget, nearness)
            else:
                beyond = test.reduction(name, check.wrong)
        nearness.beyond[name] = beyond if beyond.any() else None
    return nearness


def _by_blocks(test: "_Test", name: str, wrong: np.ndarray, budget: float, nearness: Nearness) -> np.ndarray:
    problem, blocks = test.problem, list(differing_blocks(test.found, name))
    if all(test.block(name, block, wrong).any() for block in (blocks[0], blocks[-1])):
        return wrong  # even the mildest difference is real, so there is no noise to take out
    beyond, real = np.zeros_like(wrong), False
    for done, block in enumerate(blocks):
        if budget > 0:
            budget -= block.scores(problem)
            block.of(problem, name, beyond)[...] = outside = test.block(name, block, wrong)
            real = bool(outside.any())
        else:
            nearness.skipped.setdefault(name, (done, len(blocks)))
            block.of(problem, name, beyond)[...] = block.of(problem, name, wrong) & real
    return beyond


class _Test:
    def __init__(self, found: Comparison, roundings: float) -> None:
        self.found, self.case, self.problem = found, found.case, found.case.problem
        self.unit = 2.0**-24 * roundings
        self._replayer, self._spans = Replayer.of(found), dict[Block, dict[str, Span]]()

    def block(self, name: str, block: Block, wrong: np.ndarray) -> np.ndarray:
        if block not in self._spans:
            self._spans[block] = self._allowed(block)
        got, expected = (block.of(self.problem, name, x[name]) for x in (self.found.got, self.found.expected))
        span = self._spans[block][SECOND_RUN.get(name, name)]
        finite = np.isfinite(widen(got) + widen(expected) + widen(span.low) + widen(span.high))
        outside = span.excludes(got) & (widen(got) != widen(expected)) | ~finite
        if name.startswith("dq") and name.replace("dq", "dq_acc") in self.found.got:
            outside[:] = True  # dQ is a cast of the dump's own dq_acc, which leaves no freedom
        return outside & block.of(self.problem, name, wrong)

    def _allowed(self, block: Block) -> dict[str, Span]:
        kernel = self.found.resolved
        made = products(self._replayer, kernel.halves[block.direction].pipeline, block, self.unit)
        if block.side == "forward":
            return {"o": Span(*map(kernel.forward.o_cast.encode, self._ends(made["o"][0])))}
        backward = kernel.backward
        if block.side == "keys":
            ends = {name: zip(*map(self._ends, each), strict=True) for name, each in made.items()}
            return {
                name: Span(*(group_sum(backward, [backward.key_cast.encode(x) for x in end]) for end in both))
                for name, both in ends.items()
            }
        add = backward.unordered_add
        low, high = self._ends(made["dq"][0], 2.0 ** -(add.format.fraction_bits + 1) if add else 0)
        unscaled = np.float32(1) / (backward.final_scale or np.float32(1))
        return {
            "dq_acc": Span(low * unscaled, high * unscaled),
            "dq": Span(*map(backward.query_cast.encode, (low, high))),
        }

    def _ends(self, product: Product, add_error: float = 0) -> tuple[np.ndarray, np.ndarray]:
        """`add_error` is the relative error of each add that joins two tiles."""
        weights, sizes, terms = product.weights, abs(product.operand), len(product.operand)
        centre, relative = weights @ product.operand, self.unit * (1 + terms / _TERMS_PER_ROUNDING) + product.drift
        slack = (product.doubt + abs(weights) * relative) @ sizes
        if add_error > self.unit:
            tiles = [slice(start, start + product.tile) for start in range(0, terms, product.tile)]
            slack += add_error * (1 + len(tiles)) * sum(abs(weights[:, at] @ product.operand[at]) for at in tiles)
        return (centre - slack).astype(np.float32), (centre + slack).astype(np.float32)

    def statistic(self, name: str, wrong: np.ndarray) -> np.ndarray:
        """LSE and D are float32 throughout, so no cast stands between an error and the output."""
        beyond, inputs = np.zeros_like(wrong), self.case.tensors | self._replayer.earlier
        for piece in heads_of(self.case, name):
            tensors = (wrong, beyond, self.found.got[name], self.found.expected[name])
            mask, outside, got, expected = (head_of(self.problem, name, x, *piece) for x in tensors)
            if not mask.any():
                continue
            if name == "lse":
                sizes = exponent_sizes(self.case, *piece, expected, slice(None)) / LOG2E_64
            else:
                o = widen(head_of(self.problem, "o", inputs["o"], *piece))
                sizes = 2 * norms(o) * norms(operand_of(self.case, "do", *piece))
            outside[:] = mask & ~(abs(got.astype(np.float64) - expected) <= self.unit * sizes)
        return beyond

    def reduction(self, name: str, wrong: np.ndarray) -> np.ndarray:
        """dbias is dS after its cast, and dsink a float32 sum of the size of D's."""
        tensors: Tensors = {"got": widen(self.found.got[name]), "expected": widen(self.found.expected[name])}
        distance = abs(tensors["got"] - tensors["expected"])
        if name == "dsink":
            return wrong & ~(distance <= self.unit * abs(self.found.model.outputs["d"]).sum())
        ulp = 2.0 ** -format_of(self.found.got[name].dtype).fraction_bits
        within = distance <= ulp * abs(tensors["expected"]).max(axis=-1, keepdims=True)
        return wrong & ~(within & (wrong.mean() <= _DBIAS_SHARE))
