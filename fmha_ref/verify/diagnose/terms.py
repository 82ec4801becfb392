"""Which terms of a wrong sum are at fault: the difference is fitted to each key's, and each tile's, share of it."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import format_of
from fmha_ref.problem.tensors import round_up
from fmha_ref.verify.blocks import Block, as_matrix
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.products import Product, products
from fmha_ref.verify.replay import Replayer

EXPLAINS = 0.9  # the share of a difference's energy, above rounding, that a cause must account for
FOLLOWS = 0.3  # and that from which some tiles are named as a lead


class Cause(NamedTuple):
    text: str
    terms: range | None = None  # keys for o and dq, query rows for dk and dv


@dataclass(frozen=True)
class _Difference:
    values: np.ndarray  # [rows, columns]
    noise: float  # the energy that rounding the two sides gives it

    def share(self, left_over: float) -> float:
        """How much a fit explains that leaves this energy. Nothing does where rounding is all that there is."""
        energy = float(np.square(self.values).sum())
        return 1 - (left_over - self.noise) / (energy - self.noise) if energy > 2 * self.noise else 0

    def fit(self, shape: np.ndarray, by_row: bool) -> tuple[float, np.ndarray]:
        """The share that a multiple of `shape` explains, and the factor: one for all, or one for each row."""
        axis = 1 if by_row else None
        factor = (self.values * shape).sum(axis, keepdims=True) / np.square(shape).sum(axis, keepdims=True)
        factor = np.nan_to_num(factor, posinf=0, neginf=0)
        return self.share(float(np.square(self.values - factor * shape).sum())), factor.ravel()


def find_cause(found: Comparison, name: str, block: Block, wrong: np.ndarray) -> Cause | None:
    """From the wrong rows of one block."""
    problem = found.case.problem
    got, expected = (
        as_matrix(widen(block.of(problem, name, x[name]))).astype(float) for x in (found.got, found.expected)
    )
    rows = np.flatnonzero(
        as_matrix(block.of(problem, name, wrong)).any(axis=1) & np.isfinite(got + expected).all(axis=1)
    )
    if not len(rows):
        return None
    got, expected, step = got[rows], expected[rows], 2.0 ** -format_of(found.got[name].dtype).fraction_bits
    noise = float((np.square(got * step) + np.square(expected * step)).sum() / 20)
    with np.errstate(all="ignore"):
        gain = _sum_ratio(found, block, rows)
        plain = _Difference(got - expected, noise)
        if cause := _extra_keys(found, block, rows) or _whole(plain, expected, problem.softmax_scale):
            return cause
        if name in ("lse", "d"):
            return None
        pipeline = found.resolved.passes[block.direction].pipeline
        made = products(Replayer.of(found), pipeline, block)["dq" if block.side == "queries" else name]
        scale = float(found.resolved.backward.final_scale or 1) if name.startswith("dq_acc") else 1.0
        difference = _Difference((got * gain - expected) * scale, noise * scale**2)
        terms = _Terms(
            found, block, rows, made, difference, expected if name == "o" and "lse" not in found.got else None
        )
        return terms.single() or terms.tiles()


def _sum_ratio(found: Comparison, block: Block, rows: np.ndarray) -> np.ndarray | float:
    """The dump's softmax denominator over the model's. Times this, O's difference is that of its numerator."""
    if block.side != "forward" or "lse" not in found.got:
        return 1.0
    got, expected = (
        block.of(found.case.problem, "lse", x["lse"])[rows].astype(float) for x in (found.got, found.expected)
    )
    return np.nan_to_num(np.exp(got - expected), nan=1, posinf=1)[:, None]


def _extra_keys(found: Comparison, block: Block, rows: np.ndarray) -> Cause | None:
    if block.side != "forward" or "lse" not in found.got:
        return None
    expected = block.of(found.case.problem, "lse", found.expected["lse"])[rows].astype(float)
    counts = np.exp(expected) * (np.ravel(_sum_ratio(found, block, rows)) - 1)
    count = np.round(np.median(counts))
    if not (count >= 1 and (abs(counts - count) < 0.02 + 2e-6 * np.exp(expected)).mean() > 0.9):
        return None
    keys, width = block.sequence.seqlen_k, found.resolved.forward.tile.keys
    text = f"each row's sum has {count:.0f} extra keys that score 0"
    if count != round_up(keys, width) - keys:
        return Cause(text)
    return Cause(
        f"{text}: keys {keys}-{keys + count - 1:.0f}, the padding of the last key tile", range(keys, keys + int(count))
    )


def _whole(difference: _Difference, expected: np.ndarray, scale: float) -> Cause | None:
    share, (factor,) = difference.fit(expected, by_row=False)
    if share > 0.99 and expected.size > 1:
        known = {"the softmax scale": scale, "1 / the softmax scale": 1 / (scale or 1), "log2(e)": np.log2(np.e)}
        names = [f", which is {name}" for name, value in known.items() if abs((1 + factor) / value - 1) < 0.005]
        return Cause(f"it is the model's times {1 + factor:.4g}{''.join(names)}")
    share, (offset,) = difference.fit(np.ones_like(expected), by_row=False)
    if share > 0.99 and expected.size > 1:
        return Cause(f"it is the model's plus {offset:.4g}")
    share, factors = difference.fit(expected, by_row=True)
    if share > 0.99 and expected.shape[1] > 1:
        return Cause(f"each row is the model's times a factor, from {1 + factors.min():.4g} to {1 + factors.max():.4g}")
    return None


def _fate(factor: float) -> str:
    """Of terms whose share in the difference is this."""
    return (
        "is missing"
        if abs(factor + 1) < 0.15
        else "is counted twice"
        if abs(factor - 1) < 0.15
        else "is weighted wrongly"
    )


class _Terms:
    def __init__(
        self,
        found: Comparison,
        block: Block,
        rows: np.ndarray,
        made: list[Product],
        difference: _Difference,
        free: np.ndarray | None,
    ) -> None:
        """A multiple of `free` in a row is no evidence: without LSE, O's denominator is unknown."""
        self.problem, self.block, self.rows, self.made = found.case.problem, block, rows, made
        self.free = None if free is None else np.nan_to_num(free / np.linalg.norm(free, axis=1, keepdims=True))
        self.difference = _Difference(self._evident(difference.values), difference.noise)
        self.sums_agree = block.side == "forward" and "lse" in found.got and found.tensors["lse"].verdict != "different"
        self.noun = "query row" if block.side == "keys" else "key"

    def _evident(self, x: np.ndarray) -> np.ndarray:
        return x if self.free is None else x - self.free * (x * self.free).sum(axis=1, keepdims=True)

    def _head(self, product: Product) -> str:
        return f" of query head {product.head}" if len(self.made) > 1 else ""

    def single(self) -> Cause | None:
        """One term in each row: the same for all, or one at a fixed distance from the diagonal."""
        values, operands = self.difference.values, np.stack([product.operand for product in self.made])
        if not operands.size:
            return None
        columns = operands.transpose(0, 2, 1)
        sizes = np.square(columns).sum(axis=1, keepdims=True) - (
            0 if self.free is None else np.square(self.free @ columns)
        )
        factors = np.nan_to_num(values @ columns / sizes, posinf=0, neginf=0)  # by query head, row and term
        energies = (np.square(factors) * sizes).sum(axis=0)  # the operands of a group's heads are nearly orthogonal
        at = np.arange(len(values)), (term := energies.argmax(axis=1))
        if self.difference.share(float(np.square(values).sum() - energies[at].sum())) < EXPLAINS:
            return None
        head = abs(factors[:, *at]).argmax(axis=0)
        weights = np.stack([product.weights[self.rows] for product in self.made])[head, *at]
        strong = energies[at] >= np.median(energies[at])
        hidden = (weights[strong] == 0).mean() > 0.5
        fate = "is counted, though hidden" if hidden else _fate(np.median((factors[head, *at] / weights)[strong]))
        sequence, own = self.block.sequence, self.block.start + self.rows
        shift = 0 if self.problem.mask == "top_left" else sequence.seqlen_k - sequence.seqlen_q
        beyond = (own - term if self.block.side == "keys" else term - own) - shift
        for candidates in (term, beyond):
            ((common, count),) = Counter(candidates[strong].tolist()).most_common(1)
            if count >= 0.8 * strong.sum() and candidates is term:
                last = " (the last)" if common == len(self.made[0].operand) - 1 else ""
                return Cause(f"{self.noun} {common}{last} {fate}", range(common, common + 1))
            if count >= 0.8 * strong.sum():
                place = f"{abs(common)} {'past' if common > 0 else 'before'}" if common else "on"
                return Cause(f"the key {place} the diagonal {fate}")
        return None

    def tiles(self) -> Cause | None:
        """The share of the sum that some adjacent tiles have; or, in O, that of all tiles before one."""
        parts = {product.head: self._parts(product) for product in self.made if len(product.operand)}
        if not parts:
            return None
        share, factor, tiles, product = max(
            ((*self._best_run(parts[product.head]), product) for product in self.made), key=lambda fit: fit[0]
        )
        terms = range(tiles.start * product.tile, min(tiles.stop * product.tile, len(product.operand)))
        kind = "query tile" if self.block.side == "keys" else "key tile"
        name = f"{kind} {tiles[0]}" if len(tiles) == 1 else f"the run of {kind}s {tiles[0]}-{tiles[-1]}"
        name += f" ({self.noun}s {terms[0]}-{terms[-1]}){self._head(product)}"
        if share >= EXPLAINS and len(terms) < sum(len(each.operand) for each in self.made):
            return Cause(f"{name} {_fate(factor)}", terms)
        if self.sums_agree:
            earlier = np.cumsum(parts[product.head][:-1], axis=0)
            shares = [self.difference.fit(total, by_row=True)[0] for total in earlier]
            if max(shares, default=0) >= EXPLAINS:
                tile = np.argmax(shares) + 1
                return Cause(
                    f"the sum of the tiles before key tile {tile} has a wrong factor: O's rescale at that tile"
                )
        if share >= FOLLOWS and 2 * len(terms) <= len(product.operand):
            return Cause(f"the difference follows {name} more than any other", terms)
        return None

    def _parts(self, product: Product) -> np.ndarray:
        spans = [slice(start, start + product.tile) for start in range(0, len(product.operand), product.tile)]
        return np.stack([self._evident(product.weights[self.rows, at] @ product.operand[at]) for at in spans])

    def _best_run(self, parts: np.ndarray) -> tuple[float, float, range]:
        """The shortest run of tiles that explains as much as any, from the sums of all runs at once."""
        totals = np.cumsum([np.zeros_like(parts[0]), *parts], axis=0).reshape(len(parts) + 1, -1)
        dots, gram = totals @ self.difference.values.ravel(), totals @ totals.T
        first, stop = np.triu_indices(len(totals), 1)
        sizes = gram[stop, stop] - 2 * gram[first, stop] + gram[first, first]
        energies = np.where(sizes > 1e-12 * gram.max(), np.square(dots[stop] - dots[first]) / sizes, 0)
        best = np.argmin(np.where(energies >= 0.99 * energies.max(), stop - first, len(totals)))
        tiles = range(first[best], stop[best])
        share, (factor,) = self.difference.fit(parts[tiles.start : tiles.stop].sum(axis=0), by_row=False)
        return share, factor, tiles
