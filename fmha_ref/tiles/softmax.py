"""The softmax of both passes: online in the forward, and recomputed from LSE in the backward."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import Cast
from fmha_ref.mx.p_cast import NarrowCast
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LOG2E, Rescale
from fmha_ref.tiles.ops import Ops, RunningMax, Tile
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.sums import RowSum, add_tree, flushed


class Scalars(NamedTuple):
    """The numbers that a forward workgroup holds before its first tile. Descales and a sink logit change them."""

    scale_log2: np.float32  # softmax_scale * log2(e), rounded as the kernel rounds it
    scale: np.float32  # softmax_scale, for a kernel whose LSE uses that
    empty_lse: float  # the LSE of a workgroup that visits no tile
    initial_max: float = -np.inf
    initial_sum: float = 0.0
    sink_logit: np.float32 | None = None  # for an epilogue that adds it after the last tile
    # Factors of O, such as V's descale. Kernels apply them at one of three places.
    early_o_scale: np.float32 | None = None  # to O before 1 / l
    reciprocal_scale: np.float32 | None = None  # to 1 / l
    late_o_scale: np.float32 | None = None  # to O after 1 / l

    @property
    def bits(self) -> list[str | None]:
        """Equal for equal scalars. Unlike the numbers, it tells -0 from 0."""
        return [each if each is None else float(each).hex() for each in self]

    @property
    def o_scale(self) -> float:
        """The whole factor of P V / l in O."""
        factors = self.early_o_scale, self.reciprocal_scale, self.late_o_scale
        return math.prod(float(each) for each in factors if each is not None)


@dataclass(frozen=True, kw_only=True)
class OnlineSoftmax:
    """How a kernel updates each row's maximum m and sum l with a tile of scores."""

    rescale: Rescale  # the form of alpha, the factor that takes O and l from the old maximum to the new
    row_sum: RowSum
    # In a kernel that adds a tile's P in a narrower type: that sum, as [batch, 1, rows]. `row_sum` takes it as one key.
    narrow_sum: Callable[[np.ndarray], np.ndarray] | None = None
    guarded_max: bool  # a maximum of -inf counts as 0, so that a row without keys gets P = 0 and not NaN
    unfused_keys: tuple[int, ...] = ()  # the positions in a key tile whose exponent is a multiply and a subtract
    rescale_threshold: float | None = None  # a row keeps its old maximum unless alpha would be below 2^-threshold
    rescales_first_tile: bool = True  # otherwise the first tile's alpha is 1
    exp: Callable[[Tile], Tile] | None = None  # e^x, in a kernel whose maximum and exponents are in base e


class SoftmaxState:
    """m and l of every row, during one walk over the keys."""

    def __init__(
        self, softmax: OnlineSoftmax, tiles: Tiles, work: Batch, scalars: list[Scalars], scale_log2: np.ndarray
    ) -> None:
        ops = tiles.ops
        self._softmax = softmax
        self._tiles = tiles
        self._scale_log2 = scale_log2
        rows = work.first.height
        m = np.array([own.initial_max for own in scalars], np.float32)[:, None].repeat(rows, 1)
        sums = np.empty((len(work), len(softmax.row_sum.lanes), rows), np.float32)
        sums.T[:] = [own.initial_sum for own in scalars]
        self.sums = ops.array(sums)  # l, by lane
        threshold = np.float32(np.nan if softmax.rescale_threshold is None else softmax.rescale_threshold)
        rule = int(softmax.rescale), threshold, softmax.guarded_max
        self.max = RunningMax(ops.array(m), ops.array(np.ones_like(m)), ops.array(np.zeros(m.shape, bool)), rule)
        self.tiles_seen = 0

    def update(self, s: Tile, at: Batch) -> Tile:
        """P = exp2(scale_log2 * (s - m)), under the maximum m that includes these scores."""
        softmax = self._softmax
        ops = self._tiles.ops
        state = self.max[at.entries]
        block_n = s.shape[1]
        is_unfused_tile = at.first.k_start >= at.first.work.unfused_from
        unfused = _unfused_mask(range(block_n) if is_unfused_tile else softmax.unfused_keys, block_n)
        exponents = ops.online_exponents(s, self._scale_log2[at.entries], unfused, state)
        if self._tiles.tracing:
            self._tiles.show(at, exponent=exponents.mT, alpha_exponent=state.alpha)
        p = _power(ops, softmax.exp, exponents)
        is_rescaled = self.tiles_seen or softmax.rescales_first_tile
        state.alpha[:] = _power(ops, softmax.exp, state.alpha) if is_rescaled else 1
        terms = ops.array(softmax.narrow_sum(ops.numpy(p))) if softmax.narrow_sum else p
        ops.row_sum(softmax.row_sum, self.sums[at.entries], terms, state.alpha)
        self.tiles_seen += 1
        return p

    def rescale(self, o: Tile, at: Batch) -> None:
        """Multiply O by the last update's alpha."""
        state = self.max[at.entries]
        self._tiles.ops.scale_rows(o, state.alpha, state.skip_rescale)

    def totals(self) -> tuple[np.ndarray, np.ndarray]:
        """m, and l from the lanes' shares, as arrays of the host's."""
        ops = self._tiles.ops
        return ops.numpy(self.max.m), add_tree(
            self._softmax.row_sum.total, ops.numpy(self.sums).swapaxes(0, 1), ops.ftz
        )


def _power(ops: Ops, exp: Callable[[Tile], Tile] | None, exponents: Tile) -> Tile:
    return ops.apply(exp, exponents, "e^x") if exp else ops.exp2(exponents)


@cache
def _unfused_mask(unfused_keys: tuple[int, ...] | range, block_n: int) -> np.ndarray:
    return np.isin(np.arange(block_n), unfused_keys)


@dataclass(frozen=True)
class CastP:
    """The cast of P to the type that P V takes, where that is a plain rounding."""

    cast: Cast

    def __call__(self, tiles: Tiles, p: Tile, at: Batch) -> tuple[Tile, Tile | None]:
        """The rounded P, and no block scales."""
        return tiles.ops.cast(self.cast, p), None


@dataclass(frozen=True)
class CastNarrowP:
    """The cast of P to 8 or 4 bits. It counts the values that it loses, and may give block scales."""

    cast: NarrowCast

    def __call__(self, tiles: Tiles, p: Tile, at: Batch) -> tuple[Tile, Tile | None]:
        """The elements of P, and their scale bytes as [batch, blocks, rows]."""
        starts = np.array([rect.q_start for rect in at.rects]).repeat(len(at.heads))
        real_rows = (at.heads.sequence.seqlen_q - starts).clip(0, at.first.height)
        elements, scales, lost = tiles.ops.cast_narrow(self.cast, p, real_rows)
        tiles.p_cast_losses.append(lost)
        return elements, scales


@dataclass(frozen=True, kw_only=True)
class Epilogue:
    """The forward's steps after the last tile: O / l, and LSE."""

    reciprocal: Callable[[np.ndarray], np.ndarray]  # 1 / l
    lse: Callable[[np.ndarray, np.ndarray, Scalars], np.ndarray]  # from m and l
    empty_o: float = 0.0  # the O of a workgroup that visits no tile

    def __call__(self, ops: Ops, o: Tile, softmax: SoftmaxState, scalars: list[Scalars]) -> tuple[Tile, np.ndarray]:
        """O as [batch, rows, columns] and LSE, both in float32."""
        m, total = softmax.totals()
        lse = np.empty_like(m)
        for _, run in groupby(range(len(scalars)), lambda n: scalars[n].bits):
            first, *others = run
            entries = slice(first, first + len(others) + 1)
            own = scalars[first]
            if softmax.tiles_seen:
                ops.scale(o[entries], own.early_o_scale)
                lse[entries] = self.normalise(ops, o[entries], m[entries], total[entries], own)
                ops.scale(o[entries], own.late_o_scale)
            else:
                o[entries] = self.empty_o
                lse[entries] = own.empty_lse
        return o.mT, lse

    def normalise(self, ops: Ops, o: Tile, m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        """Divide O by l in place, and return the LSE, for entries that have the same scalars."""
        factors = self.reciprocal(total)
        if scalars.reciprocal_scale is not None:
            factors = flushed(factors * scalars.reciprocal_scale, ops.ftz)
        ops.scale_rows(o, ops.array(np.ascontiguousarray(factors)))
        return self.lse(m, total, scalars)


@dataclass(frozen=True, kw_only=True)
class RecomputedSoftmax:
    """The backward's P = exp2(scale_log2 * s - LSE in base 2). It needs no maximum and no sum."""

    scale_log2: np.float32
    lse_log2: Callable[[np.ndarray], np.ndarray]  # from the stored LSE
    unfused_keys: tuple[int, ...] = ()  # as in `OnlineSoftmax`
    block_n: int = 0  # the period of `unfused_keys`, where a step need not be one tile of keys
    masks_exponents: bool = False  # it masks after LSE is subtracted, so a hidden P is 0 even where LSE is -inf
    fuses_lse: bool = False  # the scaled score is rounded, and one fma converts LSE and subtracts it
    lse_to_fuse: Callable[[np.ndarray], np.ndarray] = np.asarray  # from the stored LSE to what that fma reads
    exp: Callable[[Tile], Tile] | None = None  # as in `OnlineSoftmax`; `lse_log2` then gives base e

    def __call__(self, tiles: Tiles, score: Score, s: Tile, at: Batch) -> Tile:
        """P, from Q K^T."""
        ops = tiles.ops
        scale_log2 = np.full(len(at), self.scale_log2)
        s = score(tiles, s, at, scale_log2)
        tiles.show(at, s=s.mT)
        scales = score.remaining_scale(scale_log2)
        offsets = tiles.statistics("lse", at, self.lse_to_fuse if self.fuses_lse else self.lse_log2)
        if self.fuses_lse:
            exponents = ops.each(_subtract_lse, s, zip(scales, ops.numpy(offsets), strict=True), "the exponents")
        else:
            unfused = _unfused_mask(self.unfused_keys, self.block_n or s.shape[1])
            if self.block_n:
                unfused = unfused.take(np.arange(at.first.k_start, at.first.k_end), mode="wrap")
            exponents = ops.exponents(s, scales, offsets, unfused)
        if self.masks_exponents:
            exponents = score.mask(tiles, exponents, at)
        tiles.show(at, exponent=exponents.mT)
        return _power(ops, self.exp, exponents)


def _subtract_lse(s: np.ndarray, scale: np.float32, lse: np.ndarray) -> None:
    s[:] = fma_array(-LOG2E, lse, scale * s)
