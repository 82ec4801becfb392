"""`v_exp_f32`, `v_log_f32` and `v_rcp_f32`: piecewise cubics in fixed point, which flush subnormals in every mode.

The recipes and tables are rocjitsu's fit to complete gfx1100 and gfx1201 captures (see tables/README.md), not AMD's
circuit. Each `*_scalar` is the definition, for jitted code; the plain name takes arrays.
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numpy import float32, int64

from fmha_ref.arith.arrays import elementwise, read_table
from fmha_ref.arith.exp2_lanes import AMD_TABLE, STEP, amd_exp2
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import EXPONENT, SIGN, SMALLEST_NORMAL, bits, from_bits

_EXP = AMD_TABLE
_LOG, _RCP = (read_table(f"amd_{name}_f32_coefficients")[1:] for name in ("log", "rcp"))
_RCP_FRACTIONS, _RCP_CORRECTIONS = read_table("amd_rcp_f32_corrections")

_ONE = 0x3F800000
_FRACTION = 0x007FFFFF
_QUIET = 0x00400000
_INVALID = 0xFFC00000
_SEGMENT = 1 << 18  # the fractions that share a row of the log and rcp tables


@inline
def _shift_to_even(value: int, places: int) -> int:
    """value / 2^places, rounded to nearest even."""
    return value + (1 << places - 1) - 1 + (value >> places & 1) >> places


@inline
def _product(value: int) -> int:
    """A 48-bit product in units of 2^23, of which the multiplier keeps 24 bits."""
    return _shift_to_even(value, 23) if value < 1 << 47 else 2 * _shift_to_even(value, 24)


@inline
def _bit_length(value: int) -> int:
    return 64 - leading_zeros(int64(value))


@inline
def _clear_low(value: int, count: int) -> int:
    return value & -1 << max(count, 0)


@inline
def _floor_to_float(value: int, exponent: int) -> int:
    """The bits of value * 2^exponent, rounded toward minus infinity. The result is never subnormal."""
    if value == 0:
        return 0
    length = _bit_length(abs(value))
    significand = abs(value >> length - 24 if length > 24 else value << 24 - length)
    return (SIGN if value < 0 else 0) | (length + exponent + 125 << 23) + significand


@inline
def exp2_scalar(x: float32) -> float32:
    """`v_exp_f32`: 2^x."""
    if x != x:
        return from_bits(bits(x) | _QUIET)
    if abs(x) < 2.0**-24:
        return float32(1)
    if x < -126 or x >= 128:
        return from_bits(0 if x < 0 else EXPONENT)
    fixed = int(abs(np.float64(x)) * 2.0**29)
    fixed = ~fixed if x < 0 else fixed
    row, offset = fixed >> 24 & 31, fixed & 0xFFFFFF
    coarse = offset >> 6
    linear = _product(_EXP[1, row] * offset) >> 1
    curve = _product(_shift_to_even(128 * _EXP[2, row] + _EXP[3, row] * coarse, 7) * (coarse * coarse >> 12))
    return from_bits(((fixed >> 29) + 126 << 23) + _shift_to_even(256 * (_EXP[0, row] + linear) + curve, 13))


@inline
def _log_curve(row: int, offset: int, square: int) -> int:
    return _product(_shift_to_even((_LOG[2, row] << 22) - _LOG[3, row] * (2 * offset + 1), 22) * square)


@inline
def _log2_above_one(ulps: int) -> int:
    row = 33 if ulps < 1 << 16 else 34 if ulps < 1 << 17 else 35
    zoom = (18 - _bit_length(ulps)) // 4 * 4
    linear = 4 * (_LOG[1, row] * ulps << zoom >> 13)
    fixed = _LOG[0, row] + linear - _log_curve(row, ulps, ulps * ulps << zoom >> 12)
    return _floor_to_float(fixed, -35 - zoom) + 1  # one ulp up, even where nothing was cut off


@inline
def _log2_below_one(ulps: int) -> int:
    row = 36 if ulps < 1 << 17 else 37
    zoom = max(18 - _bit_length(ulps), 0) // 4 * 4
    curve = _shift_to_even((_LOG[2, row] << 22) + _LOG[3, row] * (ulps - 1), 22) * _clear_low(ulps * ulps, 12 - zoom)
    curve = -(-curve >> 38 - zoom) << 16 - zoom
    linear = 4 * _clear_low(2 * _LOG[1, row] * ulps, 14 - zoom)
    return _floor_to_float((_LOG[0, row] << 16) - linear - curve, -50)


@inline
def log2_scalar(x: float32) -> float32:
    """`v_log_f32`: the logarithm to base 2."""
    word = int64(bits(x)).item()
    if x != x:
        return from_bits(word | _QUIET)
    if abs(x) < SMALLEST_NORMAL:
        return from_bits(SIGN | EXPONENT)
    if x < 0:
        return from_bits(_INVALID)
    if word in (_ONE, EXPONENT):
        return float32(0) if word == _ONE else x
    if -_SEGMENT <= word - _ONE < _SEGMENT:
        return from_bits(_log2_above_one(word - _ONE) if word > _ONE else _log2_below_one(_ONE - word))
    row, offset = word >> 18 & 31, word & _SEGMENT - 1
    row = 32 if row == 1 and offset >= _SEGMENT // 2 else row
    linear = 32 * (_LOG[0, row] + (_LOG[1, row] * offset >> 16))
    fixed = ((word >> 23) - 127 << 35) + linear - _log_curve(row, offset, offset * offset >> 12)
    return from_bits(_floor_to_float(fixed, -35))


@inline
def _rcp_of_significand(fraction: int) -> int:
    """The bits of 1 / 1.fraction."""
    row, offset = fraction >> 18, fraction & _SEGMENT - 1
    linear = _product(_RCP[1, row] * offset << 9)
    slope = (_RCP[2, row] << 18) - _RCP[3, row] * offset
    square = (offset >> 1) * (offset >> 1)
    curve = (slope >> 17) * square + ((slope & 0x1FFFF) * square >> 17) >> 32  # in two parts: the product has 68 bits
    at = min(np.searchsorted(_RCP_FRACTIONS, fraction).item(), len(_RCP_FRACTIONS) - 1)
    correction = _RCP_CORRECTIONS[at] if _RCP_FRACTIONS[at] == fraction else 0
    return _ONE - (2 << 23) + (16 * _RCP[0, row] - linear + 2 * curve + 32 >> 6) + correction


@inline
def rcp_scalar(x: float32) -> float32:
    """`v_rcp_f32`: 1 / x."""
    word = int64(bits(x)).item()
    sign, exponent = word & SIGN, word & EXPONENT
    if x != x:
        return from_bits(word | _QUIET)
    if exponent in (0, EXPONENT):
        return from_bits(sign | EXPONENT - exponent)
    size = _rcp_of_significand(word & _FRACTION) - (exponent - _ONE)
    return from_bits(sign | (size if size > _FRACTION else 0))


@elementwise
@jit
def exp2(x: np.ndarray) -> None:
    """`exp2_scalar` of each element."""
    whole = len(x) - len(x) % STEP
    amd_exp2(x[:whole])
    for i in range(whole, len(x)):
        x[i] = exp2_scalar(x[i])


@elementwise
@jit
def log2(x: np.ndarray) -> None:
    """`log2_scalar` of each element."""
    for i in range(len(x)):
        x[i] = log2_scalar(x[i])


@elementwise
@jit
def rcp(x: np.ndarray) -> None:
    """`rcp_scalar` of each element."""
    for i in range(len(x)):
        x[i] = rcp_scalar(x[i])
