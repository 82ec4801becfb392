"""How kernels cast the probabilities P to a narrow type before P.V, and what that loses.

A tile is transposed, as the pipelines hold it: float32 [keys, rows]. Each cast returns the bare elements as a new
float32 array. `rows` limits the counts to the leading rows, which leaves out a tile's padding.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy import float32, int32

from fmha_ref.arith.casts import Cast, encode_scalar, round_narrow, rule_of
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import E4M3, Format
from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import bits, from_bits
from fmha_ref.arith.scaled_casts import SCALED_CASTS
from fmha_ref.arith.vector import one_lane
from fmha_ref.mx import p_lanes
from fmha_ref.mx.blocks import element_format
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import MX_BLOCK

_AITER_CAST = Cast(E4M3)
_AITER_KEYS = 128
# (x, y): the codes of positions y and y + 1 are packed into the low half of the register that still holds x.
_AITER_OVERWRITES = ((2, 16), (3, 20), (6, 48), (7, 52), (10, 24), (11, 28), (14, 56), (15, 60))
_scale_byte = one_lane(p_lanes.scale_byte, int32)
_over_scale = one_lane(p_lanes.over_scale, float32)
_losses = one_lane(p_lanes.losses, bool, bool, bool)


@dataclass(frozen=True)
class CastCounts:
    """The values that a cast did more than round. Add them with + or `sum(counts, CastCounts())`."""

    flushed: int = 0  # nonzero, and became zero
    saturated: int = 0  # rounded to more than the largest element, and became it
    nan: int = 0  # finite, and became NaN (or infinite, in a type that has infinities)

    def __str__(self) -> str:
        return f"{self.flushed} flushed to zero, {self.saturated} saturated, {self.nan} made NaN"

    def __add__(self, other: "CastCounts") -> "CastCounts":
        return CastCounts(self.flushed + other.flushed, self.saturated + other.saturated, self.nan + other.nan)


NarrowCast = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray | None, CastCounts]]
"""From a tile and the number of its rows that are no padding, to the values, any block scales, and the losses."""


@dataclass(frozen=True)
class UnscaledCast:
    """`cast_unscaled` of P, or of P times a factor, as a `NarrowCast`."""

    cast: Cast
    factor: np.float32 | None = None

    def __call__(self, p: np.ndarray, rows: int) -> tuple[np.ndarray, None, CastCounts]:
        """See `NarrowCast`."""
        values, lost = cast_unscaled(p if self.factor is None else p * self.factor, self.cast, rows)
        return values, None, lost


@dataclass(frozen=True)
class BlockCast:
    """`cast_blocks` as a `NarrowCast`."""

    element: Format
    least: int = 0

    @property
    def cast(self) -> Cast:
        """That of each element, after the division by its scale."""
        return SCALED_CASTS[self.element]

    @property
    def reciprocal(self) -> np.float32:
        """What takes a block's largest magnitude to its scale."""
        return float32(1 / self.element.largest)

    def __call__(self, p: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray, CastCounts]:
        """See `NarrowCast`."""
        return cast_blocks(p, self.element, rows, self.least)


def cast_blocks(
    p: np.ndarray, element: str | Format = "e4m3", rows: int | None = None, least: int = 0
) -> tuple[np.ndarray, np.ndarray, CastCounts]:
    """CK Tile's `cast_tile_mx` on gfx950: the elements, and a scale byte [keys / 32, rows] for each 32 keys of a row.

    The scale is amax / largest, rounded up to a power of two. The kernel flushes that quotient where it is subnormal;
    the byte is then 0, which stands for 2^-127 and can be too small, so that an e4m3 element overflows to NaN.
    The form for gfx1250 keeps the byte at `least` 1, which prevents that.
    """
    rule = BlockCast(element_format(element), least)
    p = _tile(p)
    if len(p) % MX_BLOCK:
        raise BadInput(f"P has {len(p)} keys; a tile holds whole blocks of {MX_BLOCK}. Pad it with zeros")
    values = np.empty_like(p)
    scales = np.empty((len(p) // MX_BLOCK, p.shape[1]), np.uint8)
    with ieee_mode():
        _scale_blocks(p, rule.reciprocal, least, values, scales)
        return values, scales, _round(p, values, rule.cast, rows)


def cast_unscaled(p: np.ndarray, cast: Cast, rows: int | None = None) -> tuple[np.ndarray, CastCounts]:
    """P as it stands, by a cast to fp16 or to at most 8 bits."""
    if cast.format.min_exponent == -126:
        raise ValueError(f"{cast.format.name} has float32's range, so there is nothing to count: use Cast.round")
    p = _tile(p)
    values = p.copy()
    return values, _round(p, values, cast, rows)


def cast_packed_in_place(p: np.ndarray, rows: int | None = None) -> tuple[np.ndarray, CastCounts]:
    """AITER's gfx1250 MXFP8 forward: e4m3 with scale 1, of a tile of 128 positions.

    The kernel packs into registers that it has yet to read, which replaces the low 16 bits of eight values and so
    moves some across a tie. Position j holds key j XOR 32 in odd waves: the caller orders the tile.
    """
    p = _tile(p)
    if len(p) != _AITER_KEYS:
        raise BadInput(f"P has {len(p)} keys; this kernel's tile has {_AITER_KEYS}")
    values = p.copy()
    _overwrite_low_halves(values, _AITER_CAST.words)
    return values, _round(p, values, _AITER_CAST, rows)


def _tile(p: np.ndarray) -> np.ndarray:
    p = np.asarray(p)
    if p.ndim != 2 or p.dtype != float32:
        raise BadInput(f"P is {p.dtype} {list(p.shape)}; a tile is float32 [keys, rows]")
    return np.ascontiguousarray(p)


def _round(p: np.ndarray, values: np.ndarray, cast: Cast, rows: int | None) -> CastCounts:
    return CastCounts(*_round_and_count(p, values, cast.words, p.shape[1] if rows is None else rows))


@jit
def _scale_blocks(p: np.ndarray, reciprocal: float32, least: int, scaled: np.ndarray, scales: np.ndarray) -> None:
    rows = p.shape[1]
    amax = np.empty(rows, float32)
    exponents = np.empty(rows, int32)
    for block in range(len(scales)):
        amax[:] = 0
        for j in range(block * MX_BLOCK, (block + 1) * MX_BLOCK):
            for i in range(rows):
                amax[i] = abs(p[j, i]) if abs(p[j, i]) > amax[i] else amax[i]  # a NaN is passed over
        for i in range(rows):
            exponents[i] = _scale_byte(amax[i], reciprocal, int32(least))
            scales[block, i] = exponents[i]
        for j in range(block * MX_BLOCK, (block + 1) * MX_BLOCK):
            for i in range(rows):
                scaled[j, i] = _over_scale(p[j, i], exponents[i])


@jit
def _overwrite_low_halves(p: np.ndarray, words: np.ndarray) -> None:
    rule = rule_of(words)
    for x, y in _AITER_OVERWRITES:
        for i in range(p.shape[1]):
            pair = encode_scalar(p[y, i], rule) | encode_scalar(p[y + 1, i], rule) << 8
            p[x, i] = from_bits(bits(p[x, i]) & 0xFFFF0000 | pair)


@jit
def _round_and_count(p: np.ndarray, values: np.ndarray, words: np.ndarray, rows: int) -> tuple[int, int, int]:
    """Round `values` in place, and count against `p`, from which they came."""
    rule = rule_of(words)
    counts = np.zeros((3, p.shape[1]), int32)
    for j in range(len(p)):
        for i in range(p.shape[1]):
            before, scaled = p[j, i], values[j, i]
            after = values[j, i] = round_narrow(scaled, rule)
            is_flushed, is_saturated, is_nan = _losses(before, scaled, after, rule)
            counts[0, i] += is_flushed
            counts[1, i] += is_saturated
            counts[2, i] += is_nan
    flushed = saturated = nan = 0
    for i in range(min(rows, p.shape[1])):
        flushed, saturated, nan = flushed + counts[0, i], saturated + counts[1, i], nan + counts[2, i]
    return flushed, saturated, nan
