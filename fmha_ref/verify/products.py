"""One block of an output as the matrix product that it is: O = P V, dV = P^T dO, dK = dS^T Q or dQ = dS K.

`near/` takes bounds from these terms, and `diagnose/` fits a difference to them. The weights, P or dS, are the
model's own after their cast. Each has a slack: how far it can move if what it is made from is off by `unit` of its
size. Nearly all have none, since the cast hides such an error unless the value lies beside a rounding boundary.
A size is always that of the weight's own terms, so a key that a row does not see changes nothing for that row.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.matrix.gemm import ScaledGemm
from fmha_ref.backends.exact_heads import scaled_rows
from fmha_ref.problem.blocks import spans
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import HeadBatch
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import MX_BLOCK, Tensors, ceil_div, head_of
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.batch import Batch, Heads
from fmha_ref.tiles.elementwise import LOG2E_64, Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.score import keep_gain
from fmha_ref.tiles.work import Rect
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.replay import Replay, Replayer

_TILES_AT_ONCE = 16
_UNIT_SCALE = 127  # the e8m0 code of a block scale of 1
# Huge scores are so inexact that any weight could follow. So last bits may move a P by at most this share of itself.
_LARGEST_ERROR = np.float32(2.0**-7)


class HeadInput:
    """One head of an input, in float32 and with its block scales. Its rows are made when they are asked for."""

    def __init__(self, case: Case, name: str, sequence: Sequence, head: int) -> None:
        self._case = case
        self._name = name
        self._head = HeadBatch(case.problem, [(sequence, head)])
        self.length = self._head.length(name)
        self.columns: int = case.tensors[name].shape[-1]
        self.change: Callable[[np.ndarray], np.ndarray] = np.asarray  # what the kernel does to it before the product

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Those of these rows that the head has."""
        rows = slice(min(start, self.length), min(stop, self.length))
        return self.change(scaled_rows(self._case, self._name, self._head, rows)[0].astype(np.float32))


class _TileOfWeights(NamedTuple):
    rows: slice  # of the block
    terms: slice
    low: np.ndarray
    high: np.ndarray
    half: np.ndarray  # of the factor on both


class GemmTerms:
    """What one query head adds to a block of an output: `weights @ operand`, scales included.

    A long sum would not fit in float64, so both are given for a span of terms at a time.
    """

    def __init__(self, block: Block, head: int, operand: HeadInput, tile: int) -> None:
        self.block = block
        self.head = head
        self.count = operand.length  # of terms
        self.columns = operand.columns
        self.tile = tile  # terms that the kernel takes at a time
        self.drift: np.ndarray | float = 0.0  # for each row, the relative error of factors that no cast hides
        # The rows whose largest P can round both ways. Unfused, it is exactly 1; fused, it may be just below, and a
        # truncating cast then lowers it. So in these rows, last bits can move a whole tensor one way.
        self.one_sided: np.ndarray | bool = False
        self._operand = operand
        self._tiles: dict[int, list[_TileOfWeights]] = defaultdict(list)  # by the number of a tile of terms

    def add(self, row: int, term: int, low: np.ndarray, high: np.ndarray, factor: np.ndarray | float) -> None:
        """Add a tile of weights, as their least and greatest values, that begins at this row and this term."""
        rows, tile_rows = _overlap(self.block.start, self.block.stop, row, row + len(low))
        half = np.broadcast_to(np.multiply(factor, 0.5), low.shape)
        for number in range(max(term, 0) // self.tile, ceil_div(min(term + low.shape[1], self.count), self.tile)):
            start = max(number * self.tile, term)
            stop = min((number + 1) * self.tile, term + low.shape[1], self.count)
            part = tile_rows, slice(start - term, stop - term)
            self._tiles[number].append(
                _TileOfWeights(rows, slice(start, stop), low[part].copy(), high[part].copy(), half[part])
            )

    def spans(self, tiles: int | None = None) -> list[slice]:
        """All terms, in spans of so many tiles, or else of a few."""
        return spans(0, self.count, (tiles or _TILES_AT_ONCE) * self.tile)

    def operand(self, terms: slice) -> np.ndarray:
        """[terms, columns], in float64."""
        return self._operand.rows(terms.start, terms.stop).astype(np.float64)

    def weights(self, terms: slice) -> tuple[np.ndarray, np.ndarray]:
        """For one of the `spans`: the weights as [rows, terms], and the slack of each."""
        weights = np.zeros((self.block.stop - self.block.start, terms.stop - terms.start))
        slack = np.zeros_like(weights)
        for number in range(terms.start // self.tile, ceil_div(terms.stop, self.tile)):
            for tile in self._tiles[number]:
                part = tile.rows, slice(tile.terms.start - terms.start, tile.terms.stop - terms.start)
                weights[part] += np.add(tile.low, tile.high, dtype=np.float64) * tile.half
                slack[part] += abs((tile.high - tile.low) * tile.half)
        return weights, slack


def _overlap(start: int, stop: int, other_start: int, other_stop: int) -> tuple[slice, slice]:
    """What two ranges have in common, as a slice of the first and a slice of the other."""
    first = max(start, other_start)
    end = max(min(stop, other_stop), first)
    return slice(first - start, end - start), slice(first - other_start, end - other_start)


class _DotSizes:
    """For a tile, the sum of the magnitudes of each dot product's terms. Rounding errors grow with it."""

    def __init__(self, by_row: HeadInput, by_key: HeadInput, scale: float = 1) -> None:
        self._by_row = by_row
        self._by_key = by_key
        self._scale = np.float32(scale)

    def of(self, tile: Rect) -> np.ndarray:
        """The sizes of a tile, as [rows, keys]. Its padding has none."""
        rows = abs(self._by_row.rows(tile.q_start, tile.q_end) * self._scale)
        keys = abs(self._by_key.rows(tile.k_start, tile.k_end))
        sizes = np.zeros((tile.q_end - tile.q_start, tile.k_end - tile.k_start), np.float32)
        sizes[: len(rows), : len(keys)] = rows @ keys.T
        return sizes


def _score_sizes(case: Case, sequence: Sequence, head: int) -> _DotSizes:
    """The sizes of the scores times `scale_log2`, which is how they go into exp2."""
    descales = [float(case.tensors[name][0]) for name in ("q_descale", "k_descale") if name in case.tensors]
    scale = LOG2E_64 * case.problem.softmax_scale * math.prod(descales)
    return _DotSizes(HeadInput(case, "q", sequence, head), HeadInput(case, "k", sequence, head), scale)


def _exponent_error(unit: float, score_size: np.ndarray, lse_log2: np.ndarray) -> np.ndarray:
    """The relative error of a P whose score has terms of this size."""
    size = score_size + np.where(np.isfinite(lse_log2), abs(lse_log2), 0).astype(np.float32) + 1
    return np.fmin(unit * size, _LARGEST_ERROR)


def d_sizes(replayer: Replayer, sequence: Sequence, head: int) -> np.ndarray:
    """For each row, the sum of the magnitudes of D's terms."""
    case = replayer.case
    o = widen(head_of(case.problem, "o", (case.tensors | replayer.earlier)["o"], sequence, head))
    return abs(o * HeadInput(case, "do", sequence, head).rows(0, sequence.seqlen_q)).sum(axis=1)


def products(
    replayer: Replayer, pipeline: Forward | Backward, block: Block, unit: float = 0
) -> dict[str, list[GemmTerms]]:
    """For each output, the terms of each query head. dQ's serve for dq_acc too, and of dbias only the weights count."""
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


def _consumed(replay: Replay) -> Iterator[tuple[Rect, Tensors]]:
    """The replay's tiles, each of which is then freed, so that the weights can take their room."""
    for tile in list(replay.tiles):
        yield tile, replay.tiles.pop(tile)


def _rows_of(values: np.ndarray, start: int, tile: Rect) -> np.ndarray:
    """From values for the rows from `start` on, a column for a tile's rows. Rows beyond repeat the nearest."""
    return values.take(np.arange(tile.q_start, tile.q_end) - start, mode="clip")[:, None]


def _forward(
    replayer: Replayer, kernel: Forward, block: Block, head: int, replay: Replay, unit: float
) -> dict[str, GemmTerms]:
    """A tile's P is relative to the running maximum of its own time. Its weight in O is relative to the final LSE."""
    case = replayer.case
    tiles = replayer.tiles(kernel)
    heads = Heads([(block.sequence, head)])
    height = block.stop - block.start
    scalars = kernel.scalars_of(tiles.memory, next(iter(replay.tiles)).work) if replay.tiles else kernel.scalars
    to_base_2 = LOG2E_64 if kernel.softmax.exp else 1.0
    scale_log2 = float(kernel.score.remaining_scale(np.array(scalars.scale_log2))) * to_base_2
    max_scale = to_base_2 if kernel.softmax.rescale is Rescale.SCALED else scale_log2

    # First the LSE, in base 2. A row's offset is what a tile subtracted from the scaled scores, so P = 2^(S - offset).
    lse_log2 = np.full(height, max_scale * scalars.initial_max if scalars.initial_sum else -np.inf)
    if scalars.sink_logit is not None:
        lse_log2[:] = LOG2E_64 * float(scalars.sink_logit)
    offsets = {}
    for tile, seen in replay.tiles.items():
        in_block, in_tile = _overlap(block.start, block.stop, tile.q_start, tile.q_end)
        p = seen["p"]
        top_key = np.arange(len(p)), p.argmax(axis=1)
        offset = scale_log2 * seen["s"][top_key].astype(np.float64) - np.log2(p[top_key].astype(np.float64))
        offsets[tile] = np.where(p[top_key] > 0, offset, -np.inf)
        tile_lse = offsets[tile] + np.log2(p.sum(axis=1, dtype=np.float64))
        lse_log2[in_block] = np.logaddexp2(lse_log2[in_block], tile_lse[in_tile])

    terms = GemmTerms(block, head, HeadInput(case, "v", block.sequence, head), kernel.tile.block_n)
    score_sizes = _score_sizes(case, block.sequence, head)
    mean_size = np.zeros(height)  # of each row's scores, by their weights
    one_sided = np.zeros(height, bool)
    m = np.full(height, -np.inf)
    m_size = np.zeros(height, np.float32)  # of the score that is the running maximum, on which each P depends
    for tile, seen in _consumed(replay):
        in_block, in_tile = _overlap(block.start, block.stop, tile.q_start, tile.q_end)
        p = seen["p"]
        sizes = np.where(p > 0, score_sizes.of(tile), 0)
        row_lse = _rows_of(lse_log2, block.start, tile)
        factor = np.nan_to_num(np.exp2(offsets[tile][:, None] - row_lse))
        mean_size[in_block] += (factor[:, 0] * (p * sizes).sum(axis=1))[in_tile]

        top_key = np.arange(len(p)), p.argmax(axis=1)
        top_score = scale_log2 * seen["s"][top_key][in_tile]
        rises = top_score > m[in_block]
        m[in_block][rises] = top_score[rises]
        m_size[in_block][rises] = sizes[top_key][in_tile][rises]

        margin = p * _exponent_error(unit, np.maximum(sizes, _rows_of(m_size, block.start, tile)), row_lse)
        low = _cast_p(kernel, tiles, Batch(heads, (tile,)), p - margin)
        high = _cast_p(kernel, tiles, Batch(heads, (tile,)), p + margin)
        one_sided[in_block] |= rises & (low[top_key] != high[top_key])[in_tile]
        terms.add(tile.q_start, tile.k_start, low, high, factor * scalars.o_scale)
    terms.drift = _exponent_error(unit, mean_size, lse_log2)[:, None]
    terms.one_sided = one_sided[:, None]
    return {"o": terms}


def _cast_p(kernel: Forward, tiles: Tiles, at: Batch, p: np.ndarray) -> np.ndarray:
    """The values that P V would take for these [rows, keys] probabilities."""
    p = np.ascontiguousarray(p.T)[None]
    if kernel.waves:
        kernel = kernel.waves.kernel_of(kernel, (at.first.q_start - at.first.work.q_start) // kernel.waves.rows)
    if kernel.dropout:
        p = kernel.dropout(tiles, p, at)
    p, scales = kernel.cast_p(tiles, p, at)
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
    lse = head_of(problem, "lse", (case.tensors | replayer.earlier)["lse"], sequence, head)
    lse_log2 = LOG2E_64 * kernel.lse_unit * lse
    score_sizes = _score_sizes(case, sequence, head)
    dp_sizes = _DotSizes(HeadInput(case, "do", sequence, head), HeadInput(case, "v", sequence, head))
    d_size = d_sizes(replayer, sequence, head)
    operands = {"dv": "do", "dk": "q"} if by_keys else {"dq": "k"}
    if problem.bias and not by_keys:
        operands["dbias"] = "k"
    step = kernel.tile.block_m if by_keys else kernel.tile.block_n
    inputs = {name: HeadInput(case, x, sequence, head) for name, x in operands.items()}
    if "dq" in inputs and isinstance(kernel.gemm_dq, ScaledGemm):
        inputs["dq"].change = kernel.gemm_dq.scaled
    terms = {name: GemmTerms(block, head, operand, step) for name, operand in inputs.items()}
    cast = kernel.p_ds_cast.round
    ds_scale = kernel.ds_scale or np.float32(1)
    gain = keep_gain(problem)
    for tile, seen in _consumed(replay) if sequence.seqlen_q else ():
        p = seen["p"].T  # [keys, rows], which is how the pipeline holds it
        ds = seen["ds"].T
        relative = _exponent_error(unit, score_sizes.of(tile), _rows_of(lse_log2, 0, tile)).T
        dp_error = unit * (dp_sizes.of(tile) + _rows_of(d_size, 0, tile)).T
        margin = abs(ds) * relative + np.where(p > 0, p * dp_error, 0)
        low = ds - margin
        high = ds + margin
        ds_ends = cast(low * ds_scale), cast(high * ds_scale)
        if by_keys:
            terms["dk"].add(tile.k_start, tile.q_start, *ds_ends, float(kernel.dk_scale))
            if kernel.dropout:
                p = p * (seen["p_cast"].T != 0)
            terms["dv"].add(tile.k_start, tile.q_start, cast(p - p * relative), cast(p + p * relative), float(gain))
        else:
            terms["dq"].add(tile.q_start, tile.k_start, ds_ends[0].T, ds_ends[1].T, kernel.dq.scale)
        if "dbias" in terms:
            terms["dbias"].add(tile.q_start, tile.k_start, cast(low * gain).T, cast(high * gain).T, 1.0)
    return terms
