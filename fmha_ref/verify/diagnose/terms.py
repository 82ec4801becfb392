"""Which terms of a wrong sum are at fault.

In one block, the dump's difference from the model is fitted by least squares: to the output itself, to each key's
term, and to each run of tiles. A fit is a lead, and no proof. An energy is a sum of squares.
"""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import format_of
from fmha_ref.problem.tensors import Tensors, round_up
from fmha_ref.verify.blocks import Block, as_matrix
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.products import GemmTerms, products
from fmha_ref.verify.replay import Replayer

_EXPLAINS = 0.9  # the share of a difference's energy, above rounding, that a cause must account for
_FOLLOWS = 0.3  # the share from which some tiles are named as a lead
_MOST_TERMS = 2**21  # in all the rows that are fitted
_LEAST_ROWS = 8


class Cause(NamedTuple):
    """A pattern that fits the difference, in words."""

    text: str
    terms: range | None = None  # keys for o and dq, query rows for dk and dv


@dataclass(frozen=True)
class _Difference:
    values: np.ndarray  # [rows, columns]
    noise: float  # the energy that rounding the two sides gives it

    def share(self, left_over: float) -> float:
        """The share that a fit explains if it leaves this energy. It is 0 if rounding is all that there is."""
        energy = float(np.square(self.values).sum())
        return 1 - (left_over - self.noise) / (energy - self.noise) if energy > 2 * self.noise else 0

    def fit(self, shape: np.ndarray, by_row: bool) -> tuple[float, np.ndarray]:
        """The share that a multiple of `shape` explains, and the factor: one for all, or one for each row."""
        axis = 1 if by_row else None
        factor = (self.values * shape).sum(axis, keepdims=True) / np.square(shape).sum(axis, keepdims=True)
        factor = np.nan_to_num(factor, posinf=0, neginf=0)
        return self.share(float(np.square(self.values - factor * shape).sum())), factor.ravel()


def find_cause(comparison: Comparison, name: str, block: Block, wrong: np.ndarray) -> Cause | None:
    """Fit the rows of one block that hold `wrong` elements. Returns None if no pattern fits."""
    problem = comparison.case.problem

    def in_block(tensors: Tensors, name: str) -> np.ndarray:
        return as_matrix(widen(block.of(problem, name, tensors[name]))).astype(float)

    got = in_block(comparison.got, name)
    expected = in_block(comparison.expected, name)
    is_wrong = as_matrix(block.of(problem, name, wrong)).any(axis=1)
    rows = np.flatnonzero(is_wrong & np.isfinite(got + expected).all(axis=1))
    if not len(rows):
        return None
    terms_a_row = block.scores(problem) // (block.stop - block.start)
    rows = rows[: max(_MOST_TERMS // max(terms_a_row, 1), _LEAST_ROWS)]
    got = got[rows]
    expected = expected[rows]
    ulp = 2.0 ** -format_of(comparison.got[name].dtype).fraction_bits
    noise = float((np.square(got * ulp) + np.square(expected * ulp)).sum() / 20)
    with np.errstate(all="ignore"):
        cause = None
        l_ratio = 1.0  # the dump's softmax denominator over the model's. Times this, O differs as its numerator does
        if block.side == "forward" and "lse" in comparison.got:
            unit = comparison.resolved.forward.lse_unit
            lse = in_block(comparison.expected, "lse")[rows] * unit
            l_ratio = np.nan_to_num(np.exp(in_block(comparison.got, "lse")[rows] * unit - lse), nan=1, posinf=1)
            cause = _extra_keys(np.exp(lse), l_ratio, block, comparison.resolved.forward.tile.block_n)
        cause = cause or _whole(_Difference(got - expected, noise), expected, problem.softmax_scale)
        if cause or name in ("lse", "d"):
            return cause
        scale = float(comparison.resolved.backward.dq.final_scale or 1) if name.startswith("dq_acc") else 1.0
        difference = _Difference((got * l_ratio - expected) * scale, noise * scale**2)
        fit = _TermFit(comparison, name, block, rows, difference, expected)
        return fit.single_term() or fit.tiles()


def _extra_keys(l_model: np.ndarray, l_ratio: np.ndarray | float, block: Block, block_n: int) -> Cause | None:
    """A key that scores 0, as padding does, adds 1 to every row's denominator exp(LSE)."""
    counts = l_model * (l_ratio - 1)
    count = np.round(np.median(counts))
    if not (count >= 1 and (abs(counts - count) < 0.02 + 2e-6 * l_model).mean() > 0.9):
        return None
    seqlen_k = block.sequence.seqlen_k
    padding = range(seqlen_k, round_up(seqlen_k, block_n))
    text = f"each row's sum has {count:.0f} extra keys that score 0"
    if count != len(padding):
        return Cause(text)
    return Cause(f"{text}: keys {padding[0]}-{padding[-1]}, the padding of the last key tile", padding)


def _whole(difference: _Difference, expected: np.ndarray, scale: float) -> Cause | None:
    """A factor or an offset on the output as a whole, or a factor on each row."""
    share, (factor,) = difference.fit(expected, by_row=False)
    if share > 0.99 and expected.size > 1:
        known = {"the softmax scale": scale, "1 / the softmax scale": 1 / (scale or 1), "log2(e)": np.log2(np.e)}
        names = [f", which is {name}" for name, value in known.items() if abs((1 + factor) / value - 1) < 0.005]
        return Cause(f"it is the expected value times {1 + factor:.4g}{''.join(names)}")
    share, (offset,) = difference.fit(np.ones_like(expected), by_row=False)
    if share > 0.99 and expected.size > 1:
        return Cause(f"it is the expected value plus {offset:.4g}")
    share, factors = difference.fit(expected, by_row=True)
    if share > 0.99 and expected.shape[1] > 1:
        return Cause(f"each row is scaled by its own factor, from {1 + factors.min():.4g} to {1 + factors.max():.4g}")
    return None


def _what_happened(factor: float) -> str:
    """What happened to some terms, if the difference is this multiple of them."""
    if abs(factor + 1) < 0.15:
        return "is missing"
    return "is counted twice" if abs(factor - 1) < 0.15 else "is weighted wrongly"


class _TermFit:
    """Fits the difference in some rows of a block to the terms of the matrix product that gives them."""

    def __init__(
        self,
        comparison: Comparison,
        name: str,
        block: Block,
        rows: np.ndarray,
        difference: _Difference,
        expected: np.ndarray,
    ) -> None:
        self.problem = comparison.case.problem
        self.block = block
        self.rows = rows
        self.noun = "query row" if block.side == "keys" else "key"
        pipeline = comparison.resolved.passes[block.direction].pipeline
        self.products = products(Replayer.of(comparison), pipeline, block)["dq" if block.side == "queries" else name]
        has_lse = block.side == "forward" and "lse" in comparison.got
        self.lse_agrees = has_lse and comparison.tensors["lse"].verdict != "different"
        # Without LSE, O's denominator is unknown. A multiple of O in a row then says nothing, and is projected out.
        self.o_direction = None
        if name == "o" and not has_lse:
            self.o_direction = np.nan_to_num(expected / np.linalg.norm(expected, axis=1, keepdims=True))
        self.difference = _Difference(self._projected(difference.values), difference.noise)

    def _projected(self, x: np.ndarray) -> np.ndarray:
        if self.o_direction is None:
            return x
        return x - self.o_direction * (x * self.o_direction).sum(axis=1, keepdims=True)

    def single_term(self) -> Cause | None:
        """One term in each row: the same for all rows, or one at a fixed distance from the diagonal."""
        values = self.difference.values
        count = self.products[0].count
        if not count:
            return None
        factors, all_weights = np.zeros((2, len(self.products), len(values), count))  # by query head, row and term
        energies = np.zeros((len(values), count))  # the operands of a group's heads are nearly orthogonal
        for n, product in enumerate(self.products):
            for terms in product.spans():
                operand = product.operand(terms).T
                sizes = np.square(operand).sum(axis=0)
                if self.o_direction is not None:
                    sizes = sizes - np.square(self.o_direction @ operand)
                factors[n, :, terms] = np.nan_to_num(values @ operand / sizes, posinf=0, neginf=0)
                energies[:, terms] += np.square(factors[n, :, terms]) * sizes
                all_weights[n, :, terms] = product.weights(terms)[0][self.rows]
        term = energies.argmax(axis=1)  # for each row, the one that fits best
        at = np.arange(len(values)), term
        if self.difference.share(float(np.square(values).sum() - energies[at].sum())) < _EXPLAINS:
            return None

        head = abs(factors[:, *at]).argmax(axis=0)
        weights = all_weights[head, *at]
        strong = energies[at] >= np.median(energies[at])  # the half of the rows whose fit is surest
        if (weights[strong] == 0).mean() > 0.5:
            happened = "is counted, though the mask hides it"
        else:
            happened = _what_happened(np.median((factors[head, *at] / weights)[strong]))
        if (common := _nearly_all(term[strong])) is not None:
            last = " (the last)" if common == count - 1 else ""
            return Cause(f"{self.noun} {common}{last} {happened}", range(common, common + 1))
        sequence = self.block.sequence
        own = self.block.start + self.rows
        diagonal = 0 if self.problem.mask == "top_left" else sequence.seqlen_k - sequence.seqlen_q
        past_diagonal = (own - term if self.block.side == "keys" else term - own) - diagonal
        if (common := _nearly_all(past_diagonal[strong])) is not None:
            place = f"{abs(common)} {'past' if common > 0 else 'before'}" if common else "on"
            return Cause(f"the key {place} the diagonal {happened}")
        return None

    def tiles(self) -> Cause | None:
        """Some adjacent tiles' part of the sum; or, in O, a factor on all the tiles before one."""
        if not self.products[0].count:
            return None
        parts = {product.head: self._tile_sums(product) for product in self.products}
        fits = [(*self._best_run(parts[product.head]), product) for product in self.products]
        share, factor, tiles, product = max(fits, key=lambda fit: fit[0])
        terms = range(tiles.start * product.tile, min(tiles.stop * product.tile, product.count))
        kind = "query tile" if self.block.side == "keys" else "key tile"
        name = f"{kind} {tiles[0]}" if len(tiles) == 1 else f"the run of {kind}s {tiles[0]}-{tiles[-1]}"
        name += f" ({self.noun}s {terms[0]}-{terms[-1]})"
        if len(self.products) > 1:
            name += f" of query head {product.head}"
        if share >= _EXPLAINS and len(terms) < sum(each.count for each in self.products):
            return Cause(f"{name} {_what_happened(factor)}", terms)
        if self.lse_agrees:
            earlier = np.cumsum(parts[product.head][:-1], axis=0)
            shares = [self.difference.fit(total, by_row=True)[0] for total in earlier]
            if max(shares, default=0) >= _EXPLAINS:
                tile = f"key tile {np.argmax(shares) + 1}"
                return Cause(f"the sum of the tiles before {tile} has a wrong factor: O's rescale at that tile")
        if share >= _FOLLOWS and 2 * len(terms) <= product.count:
            return Cause(f"the difference follows {name} more than any other", terms)
        return None

    def _tile_sums(self, product: GemmTerms) -> np.ndarray:
        tiles = product.spans(tiles=1)
        return np.stack(
            [self._projected(product.weights(tile)[0][self.rows] @ product.operand(tile)) for tile in tiles]
        )

    def _best_run(self, parts: np.ndarray) -> tuple[float, float, range]:
        """The shortest run of tiles that explains as much as any: its share, its factor, and the run.

        A run's sum is a difference of two prefix sums, so all runs are fitted at once from the prefixes' dot products.
        """
        prefixes = np.cumsum([np.zeros_like(parts[0]), *parts], axis=0).reshape(len(parts) + 1, -1)
        dots = prefixes @ self.difference.values.ravel()
        gram = prefixes @ prefixes.T
        first, stop = np.triu_indices(len(prefixes), 1)
        sizes = gram[stop, stop] - 2 * gram[first, stop] + gram[first, first]
        energies = np.where(sizes > 1e-12 * gram.max(), np.square(dots[stop] - dots[first]) / sizes, 0)
        best = np.argmin(np.where(energies >= 0.99 * energies.max(), stop - first, len(prefixes)))
        tiles = range(first[best], stop[best])
        share, (factor,) = self.difference.fit(parts[tiles.start : tiles.stop].sum(axis=0), by_row=False)
        return share, factor, tiles


def _nearly_all(values: np.ndarray) -> int | None:
    """The value that four in five have, if there is one."""
    common, count = Counter(values.tolist()).most_common(1)[0]
    return common if count >= 0.8 * len(values) else None
