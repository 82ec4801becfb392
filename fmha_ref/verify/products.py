"""One block of an output as the matrix product that it is: O = P V, dV = P^T dO, dK = dS^T Q or dQ = dS K.

`near/` takes bounds from these terms, and `diagnose/` fits a difference to them. The weights, P or dS, are the
model's own after their cast. Each has a slack: how far it can move if what it is made from is off by `unit` of its
size. Nearly all have none, since the cast hides such an error unless the value lies beside a rounding boundary.
A size is always that of the weight's own terms, so a key that a row does not see changes nothing for that row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.mx.blocks import dequantise
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import MX_BLOCK, head_of
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.elementwise import LOG2E_64
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.score import keep_gain
from fmha_ref.tiles.work import Rect
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.replay import Replay, Replayer

_UNIT_SCALE = 127
# Huge scores are so inexact that any weight could follow. So last bits may move a P by at most this share of itself.
_LARGEST_ERROR = np.float32(2.0**-7)


@dataclass
class GemmTerms:
    """One query head's share of a block of an output: `weights @ operand`, scales included."""

    head: int
    weights: np.ndarray  # [the block's rows, terms]
    slack: np.ndarray
    operand: np.ndarray  # [terms, columns]
    tile: int  # terms that the kernel takes at a time
    drift: np.ndarray | float = 0.0  # for each row, the relative error of factors that no cast hides
    # The rows whose largest P can round both ways. Unfused, it is exactly 1; fused, it may be just below, and a
    # truncating cast then lowers it. So in these rows, last bits can move a whole tensor one way.
    one_sided: np.ndarray | bool = False

    @classmethod
    def empty(cls, head: int, block: Block, operand: np.ndarray, tile: int) -> "GemmTerms":
        shape = block.stop - block.start, len(operand)
        return cls(head, np.zeros(shape), np.zeros(shape), operand.astype(np.float64), tile)

    def add(self, block: Block, row: int, term: int, ends: list[np.ndarray], factor: np.ndarray | float) -> None:
        """A tile of weights that starts at this row of the sequence and this term, as its least and greatest values."""
        top, bottom = max(row, block.start), min(row + len(ends[0]), block.stop)
        left, right = max(term, 0), min(term + ends[0].shape[1], len(self.operand))
        if top < bottom and left < right:
            inside = slice(top - row, bottom - row), slice(left - term, right - term)
            low, high, half = *(end[inside] for end in ends), np.broadcast_to(factor, ends[0].shape)[inside] * 0.5
            here = slice(top - block.start, bottom - block.start), slice(left, right)
            self.weights[here] += np.add(low, high, dtype=np.float64) * half
            self.slack[here] += abs((high - low) * half)


def operand_of(case: Case, name: str, sequence: Sequence, head: int) -> np.ndarray:
    """One head of an input in float32, with its block scales."""
    part = head_of(case.problem, name, case.tensors[name], sequence, head)
    if (scales := case.tensors.get(f"{name}_scale")) is None:
        return widen(part)
    return dequantise(part, head_of(case.problem, f"{name}_scale", scales, sequence, head), axis=int(name != "v"))


class _DotSizes:
    """For a tile, the sum of the magnitudes of each dot product's terms. Rounding errors grow with it."""

    def __init__(self, by_row: np.ndarray, by_key: np.ndarray, scale: float = 1) -> None:
        zero_row = ((0, 1), (0, 0))  # stands for a tile's padding
        self._by_row = np.pad(abs(by_row * np.float32(scale)), zero_row)
        self._by_key = np.pad(abs(by_key), zero_row)

    def of(self, tile: Rect) -> np.ndarray:
        """[rows, keys]"""
        rows = self._by_row.take(np.arange(tile.q_start, tile.q_end), axis=0, mode="clip")
        keys = self._by_key.take(np.arange(tile.k_start, tile.k_end), axis=0, mode="clip")
        return rows @ keys.T


def _score_sizes(case: Case, sequence: Sequence, head: int) -> _DotSizes:
    """In base 2, as the scores go into the exponents."""
    descales = [float(case.tensors[name][0]) for name in ("q_descale", "k_descale") if name in case.tensors]
    scale = LOG2E_64 * case.problem.softmax_scale * math.prod(descales)
    return _DotSizes(operand_of(case, "q", sequence, head), operand_of(case, "k", sequence, head), scale)


def _exponent_error(unit: float, score_size: np.ndarray, lse_log2: np.ndarray) -> np.ndarray:
    """The relative error of a P whose score has terms of this size."""
    size = score_size + np.where(np.isfinite(lse_log2), abs(lse_log2), 0).astype(np.float32) + 1
    return np.fmin(unit * size, _LARGEST_ERROR)


def d_sizes(replayer: Replayer, sequence: Sequence, head: int) -> np.ndarray:
    """For each row, the sum of the magnitudes of D's terms."""
    case = replayer.case
    o = widen(head_of(case.problem, "o", (case.tensors | replayer.earlier)["o"], sequence, head))
    return abs(o * operand_of(case, "do", sequence, head)).sum(axis=1)


def products(
    replayer: Replayer, pipeline: Forward | Backward, block: Block, unit: float = 0
) -> dict[str, list[GemmTerms]]:
    """By output, with one product for each query head. dQ's serves dq_acc too, and dbias is its product's weights."""
    found: dict[str, list[GemmTerms]] = {}
    with ieee_mode(), np.errstate(all="ignore"):
        for head in block.heads(replayer.problem):
            if isinstance(pipeline, Forward):
                replay = replayer.replay(pipeline, block, head, ("s", "p"))
                terms = _forward(replayer, pipeline, block, head, replay, unit)
            else:
                replay = replayer.replay(pipeline, block, head, ("p", "ds", "p_cast"))
                terms = _backward(replayer, pipeline, block, head, replay, unit)
            for name, product in terms.items():
                found.setdefault(name, []).append(product)
    return found


def _rows_of(values: np.ndarray, start: int, tile: Rect) -> np.ndarray:
    """From values for the rows from `start` on, a column for a tile's rows. Rows beyond repeat the nearest."""
    return values.take(np.arange(tile.q_start, tile.q_end) - start, mode="clip")[:, None]


def _common_rows(block: Block, tile: Rect) -> tuple[slice, slice]:
    """The rows that both have, as a slice of the block and one of the tile."""
    top = max(tile.q_start, block.start)
    bottom = max(min(tile.q_end, block.stop), top)
    return slice(top - block.start, bottom - block.start), slice(top - tile.q_start, bottom - tile.q_start)


def _forward(
    replayer: Replayer, kernel: Forward, block: Block, head: int, replay: Replay, unit: float
) -> dict[str, GemmTerms]:
    case = replayer.case
    tiles = replayer.tiles(kernel, block.sequence, head)
    product = GemmTerms.empty(head, block, operand_of(case, "v", block.sequence, head), kernel.tile.block_n)
    scalars = kernel.scalars_of(tiles.memory, next(iter(replay.tiles)).work) if replay.tiles else kernel.scalars
    c = float(kernel.score.remaining_scale(np.array(scalars.scale_log2)))
    lse2 = np.full(block.stop - block.start, c * scalars.initial_max if scalars.initial_sum else -np.inf)
    shares = {}  # each tile's log2 of what a P of 1 stands for
    for tile, seen in replay.tiles.items():
        p, at = seen["p"], seen["p"].argmax(axis=1)[:, None]
        largest = np.take_along_axis(p, at, 1).astype(np.float64)
        share = c * np.take_along_axis(seen["s"], at, 1).astype(np.float64) - np.log2(largest)
        shares[tile] = np.where(largest > 0, share, -np.inf)
        total = (shares[tile] + np.log2(p.sum(axis=1, keepdims=True, dtype=np.float64)))[:, 0]
        in_block, in_tile = _common_rows(block, tile)
        lse2[in_block] = np.logaddexp2(lse2[in_block], total[in_tile])

    score_sizes = _score_sizes(case, block.sequence, head)
    mean_size = np.zeros(len(lse2))  # of each row's scores, by their weights
    one_sided = np.zeros(len(lse2), bool)
    maximum = np.full(len(lse2), -np.inf)
    maximum_size = np.zeros(len(lse2), np.float32)  # of the score that is the running maximum, which each P depends on
    for tile, seen in replay.tiles.items():
        in_block, in_tile = _common_rows(block, tile)
        p = seen["p"]
        sizes = np.where(p > 0, score_sizes.of(tile), 0)
        row_lse2 = _rows_of(lse2, block.start, tile)
        factor = np.nan_to_num(np.exp2(shares[tile] - row_lse2))
        mean_size[in_block] += (factor[:, 0] * (p * sizes).sum(axis=1))[in_tile]

        top_key = np.arange(len(p)), p.argmax(axis=1)
        top_score = c * seen["s"][top_key][in_tile]
        rises = top_score > maximum[in_block]
        maximum[in_block][rises] = top_score[rises]
        maximum_size[in_block][rises] = sizes[top_key][in_tile][rises]

        margin = p * _exponent_error(unit, np.maximum(sizes, _rows_of(maximum_size, block.start, tile)), row_lse2)
        ends = [_cast_p(kernel, tiles, tile, p + sign * margin) for sign in (-1, 1)]
        one_sided[in_block] |= rises & (ends[0][top_key] != ends[1][top_key])[in_tile]
        product.add(block, tile.q_start, tile.k_start, ends, factor * scalars.o_scale)
    product.drift = _exponent_error(unit, mean_size, lse2)[:, None]
    product.one_sided = one_sided[:, None]
    return {"o": product}


def _cast_p(kernel: Forward, tiles: Tiles, tile: Rect, p: np.ndarray) -> np.ndarray:
    """The values that P V would take for these [rows, keys] probabilities."""
    p = np.ascontiguousarray(p.T)[None]
    if kernel.waves:
        kernel = kernel.waves.kernel_of(kernel, (tile.q_start - tile.work.q_start) // kernel.waves.rows)
    if kernel.dropout:
        p = kernel.dropout(tiles, p, (tile,))
    p, scales = kernel.cast_p(tiles, p, (tile,))
    if scales is not None:
        p = np.ldexp(p, scales.astype(int).repeat(MX_BLOCK, axis=1) - _UNIT_SCALE)
    return p[0].T


def _backward(
    replayer: Replayer, kernel: Backward, block: Block, head: int, replay: Replay, unit: float
) -> dict[str, GemmTerms]:
    case = replayer.case
    problem = replayer.problem
    sequence = block.sequence
    by_keys = block.side == "keys"
    lse_log2 = LOG2E_64 * head_of(problem, "lse", (case.tensors | replayer.earlier)["lse"], sequence, head)
    score_sizes = _score_sizes(case, sequence, head)
    dp_sizes = _DotSizes(operand_of(case, "do", sequence, head), operand_of(case, "v", sequence, head))
    d_size = d_sizes(replayer, sequence, head)

    def empty(name: str) -> GemmTerms:
        tile = kernel.tile.block_m if by_keys else kernel.tile.block_n
        return GemmTerms.empty(head, block, operand_of(case, name, sequence, head), tile)

    found = {"dv": empty("do"), "dk": empty("q")} if by_keys else {"dq": empty("k")}
    if problem.bias and not by_keys:
        found["dbias"] = empty("k")
    dq_scale = kernel.dq.scale
    cast: Callable[[np.ndarray], np.ndarray] = kernel.p_ds_cast.round
    for tile, seen in replay.tiles.items() if sequence.seqlen_q else ():
        p, ds = seen["p"].T, seen["ds"].T  # [keys, rows], which is how they lie
        relative = _exponent_error(unit, score_sizes.of(tile), _rows_of(lse_log2, 0, tile)).T
        dp_error = unit * (dp_sizes.of(tile) + _rows_of(d_size, 0, tile)).T
        margin = abs(ds) * relative + np.where(p > 0, p * dp_error, 0)
        ends = [cast(ds - margin), cast(ds + margin)]
        if by_keys:
            found["dk"].add(block, tile.k_start, tile.q_start, ends, float(kernel.dk_scale))
            p = p * (seen["p_cast"].T != 0) if kernel.dropout else p
            ends = [cast(p - p * relative), cast(p + p * relative)]
            found["dv"].add(block, tile.k_start, tile.q_start, ends, float(keep_gain(problem)))
        else:
            found["dq"].add(block, tile.q_start, tile.k_start, [end.T for end in ends], dq_scale)
        if "dbias" in found:
            ends = [cast((ds + sign * margin) * keep_gain(problem)).T for sign in (-1, 1)]
            found["dbias"].add(block, tile.q_start, tile.k_start, ends, 1.0)
    return found
