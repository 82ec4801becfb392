"""The least and the greatest value that other last bits can give each element, from that element's own terms.

A hidden key, another head or a larger value in the same row gives an element no room.
"""

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import FP32, format_of
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import SECOND_RUN, head_of
from fmha_ref.tiles.elementwise import LOG2E_64
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.legal.addends import MOST_ENUMERATED, Addends
from fmha_ref.verify.products import GemmTerms, d_sizes, products
from fmha_ref.verify.replay import Replayer, Span, group_sum

_TERMS_PER_ROUNDING = 128  # a long sum drifts: this many terms count as one more rounding
_D_ROUNDINGS = 2  # D is one chain of float32 adds, where the matrix instructions round once for several terms


def _around(centre: np.ndarray, slack: np.ndarray) -> Span:
    return Span((centre - slack).astype(np.float32), (centre + slack).astype(np.float32))


def _cast(cast: Cast, span: Span) -> Span:
    return Span(cast.encode(span.low), cast.encode(span.high))


class Bounds:
    """The bounds for one comparison. `unit` is the relative error that a score, a dP or a float32 sum may have."""

    def __init__(self, comparison: Comparison, unit: float) -> None:
        self.comparison = comparison
        self.problem = comparison.case.problem
        self.kernel = comparison.resolved
        self.unit = unit
        self._replayer = Replayer.of(comparison)
        self._spans: dict[Block, dict[str, Span]] = {}
        self.one_sided: dict[tuple[str, Block], np.ndarray | bool] = {}  # the rows that last bits can move one way

    def of(self, name: str, block: Block) -> Span:
        """The bounds of a block's rows, for any output except dsink."""
        if name == "d":
            sizes = d_sizes(self._replayer, block.sequence, block.head)[block.start : block.stop]
            return _around(self._expected("d", block), _D_ROUNDINGS * self.unit * sizes)
        if name == "dbias":
            return self._dbias(block)
        if block not in self._spans:
            make = {"forward": self._forward, "keys": self._dk_dv, "queries": self._dq}
            self._spans[block] = make[block.side](block)
        return self._spans[block][SECOND_RUN.get(name, name)]

    def dsink(self) -> Span:
        """The bounds of dsink, which for each head is the sum over its rows of -exp(sink - lse) * D."""
        tensors = self.comparison.case.tensors | self._replayer.earlier
        slack = np.zeros(self.problem.heads)
        for sequence, head in self.comparison.case.selection.slices(self.problem):
            lse = head_of(self.problem, "lse", tensors["lse"], sequence, head) * self.kernel.backward.lse_unit
            exponent = tensors["sink"][head] - lse
            d = head_of(self.problem, "d", self.comparison.model.outputs["d"], sequence, head)
            errors = abs(d) * (1 + abs(exponent)) + _D_ROUNDINGS * d_sizes(self._replayer, sequence, head)
            slack[head] += self.unit * np.nansum(np.exp(exponent.astype(np.float64)) * errors)
        return _around(self.comparison.expected["dsink"], slack)

    def sharing_bias(self, sequence: Sequence, head: int) -> list[tuple[Sequence, int]]:
        """The sequences and heads that read the same bias as this one, and whose dbias the host adds up."""
        batches, heads = self.problem.bias or (1, 1)
        group = self.problem.heads // heads
        first = head - head % group
        sequences = [sequence] if self.problem.varlen else self.problem.sequences[sequence.batch % batches :: batches]
        return [(each, other) for each in sequences for other in range(first, first + group)]

    def _expected(self, name: str, block: Block) -> np.ndarray:
        return block.of(self.problem, name, self.comparison.expected[name])

    def _products(self, block: Block) -> dict[str, list[GemmTerms]]:
        return products(self._replayer, self.kernel.passes[block.direction].pipeline, block, self.unit)

    def _ends(self, product: GemmTerms, spans: list[slice] | None = None) -> Span:
        """The bounds of the float32 sum of these terms, which are all by default."""
        centre, slack, rounding = self._sums(product, spans or product.spans())
        return _around(centre, slack + rounding)

    def _sums(self, product: GemmTerms, spans: list[slice]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The sum of some terms, how far their casts can move it, and how far the float32 arithmetic after them."""
        height = product.block.stop - product.block.start
        centre, slack, size = np.zeros((3, height, product.columns))
        visible = np.zeros((height, 1))
        for terms in spans:
            weights, weight_slack = product.weights(terms)
            operand = product.operand(terms)
            centre += weights @ operand
            slack += weight_slack @ abs(operand)
            size += abs(weights) @ abs(operand)
            visible += np.count_nonzero(weights, axis=1, keepdims=True)
        return centre, slack, size * (self.unit * (1 + visible / _TERMS_PER_ROUNDING) + product.drift)

    def _forward(self, block: Block) -> dict[str, Span]:
        (product,) = self._products(block)["o"]
        self.one_sided["o", block] = product.one_sided
        centre, cast_slack, rounding = self._sums(product, product.spans())
        ends = _around(centre, cast_slack + rounding)
        if self.kernel.forward.o_cast.format is FP32:
            # With an 8-bit matrix instruction the model itself can be far from the exact product, so allow for both.
            own = _around(self._expected("o", block), rounding)
            ends = Span(np.minimum(ends.low, own.low), np.maximum(ends.high, own.high))
        spans = {"o": _cast(self.kernel.forward.o_cast, ends)}
        if "lse" in self.comparison.expected:  # its error is the relative error of the row's sum
            slack = np.ravel(product.drift) / LOG2E_64 / self.kernel.forward.lse_unit
            spans["lse"] = _around(self._expected("lse", block), slack)
        return spans

    def _dk_dv(self, block: Block) -> dict[str, Span]:
        backward = self.kernel.backward
        spans = {}
        for name, each_head in self._products(block).items():
            ends = [self._ends(product) for product in each_head]
            if backward.group_sum != "host":  # the heads are added before the cast
                ends = [Span(np.sum([span.low for span in ends], axis=0), np.sum([span.high for span in ends], axis=0))]
            ends = [_cast(backward.dkv_cast, span) for span in ends]
            low = group_sum(backward, [span.low for span in ends])
            high = group_sum(backward, [span.high for span in ends])
            spans[name] = Span(low, high)
        return spans

    def _dq(self, block: Block) -> dict[str, Span]:
        backward = self.kernel.backward
        (product,) = self._products(block)["dq"]
        add = backward.unordered_add
        total = self._narrow_sum(block, product, add) if add and add.format is not FP32 else self._ends(product)
        unscaled = np.float32(1) / (backward.dq.final_scale or np.float32(1))
        return {"dq_acc": Span(total.low * unscaled, total.high * unscaled), "dq": _cast(backward.dq.cast, total)}

    def _narrow_sum(self, block: Block, product: GemmTerms, add: AtomicAdd) -> Span:
        """With 16-bit atomics: the ends of each addend, summed in any order.

        That bound is wide, and `legal` has already judged the orders more sharply. So an element gets no room if last
        bits cannot change its addends, or if it lies within the bound of the model's addends: there, `legal` decides.
        """
        backward = self.kernel.backward
        shape = block.stop - block.start, product.columns
        lows = Addends(shape, add)
        highs = Addends(shape, add)
        no_room = np.ones(shape, bool)
        for terms in product.spans(tiles=1):
            weights, slack = product.weights(terms)
            rows = np.flatnonzero((abs(weights) + slack).any(axis=1))
            if len(rows):
                addend = _cast(backward.dq.cast, self._ends(product, [terms]))
                lows.record(rows[0], addend.low[rows[0] : rows[-1] + 1])
                highs.record(rows[0], addend.high[rows[0] : rows[-1] + 1])
                no_room &= addend.low == addend.high
        name = next(name for name in ("dq_acc", "dq", *SECOND_RUN) if name in self.comparison.got)
        if (by_bound := lows.counts > MOST_ENUMERATED).any():
            legal = self._replayer.run(backward, block)[SECOND_RUN.get(name, name)]
            no_room |= by_bound[:, None] & ~legal.excludes(block.of(self.problem, name, self.comparison.got[name]))
        every = tuple(np.indices(shape))
        expected = widen(self._expected(name, block))
        low = np.where(no_room, expected, widen(lows.interval(every)[0]))
        high = np.where(no_room, expected, widen(highs.interval(every)[1]))
        return Span(low, high)

    def _dbias(self, block: Block) -> Span:
        """dbias is dS after its cast, summed over the heads that share the bias."""
        centre = np.zeros((block.stop - block.start, block.sequence.seqlen_k))
        slack = np.zeros_like(centre)
        for sequence, head in self.sharing_bias(block.sequence, block.head):
            (product,) = self._products(block._replace(sequence=sequence, head=head))["dbias"]
            weights, weight_slack = product.weights(slice(0, product.count))
            centre += weights
            slack += weight_slack
        return _cast(Cast(format_of(self.comparison.got["dbias"].dtype)), _around(centre, slack))
