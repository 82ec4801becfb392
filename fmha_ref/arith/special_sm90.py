"""The special-function unit of sm90 (`ex2`, `lg2`, `rcp`, all `.approx.f32`), and CUDA 13.0's `expf` and `logf`.

The unit evaluates a quadratic for each segment, with a truncated squarer. The forms without `.ftz` are the
compiler's scaling around it. Each `*_scalar` is the definition, for jitted code; the plain name takes arrays.
"""

import numpy as np
from numpy import float32, float64, int64

from fmha_ref.arith.arrays import elementwise, read_table
from fmha_ref.arith.exp2_lanes import SM90_BIAS, SM90_TABLE, STEP, sm90_exp2
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import EXPONENT, SIGN, SMALLEST_NORMAL, bits, fma, from_bits

_EX2 = SM90_TABLE
_LG2, _RCP = (read_table(f"sm90_{name}_coefficients")[1:] for name in ("lg2", "rcp"))
_EX2_BIAS, _LG2_BIAS, _RCP_BIAS = SM90_BIAS, 0x345, 0x7E7  # what the unit adds to every segment before it truncates

_FRACTION = 0x007FFFFF
_NAN = 0x7FFFFFFF

# The constants of CUDA's library, as bits.
_LOG2E, _LOG2E_REST, _LOG2E_OVER_252, _LN2, _TWO_THIRDS = 0x3FB8AA3B, 0x32A57060, 0x3BBB989D, 0x3F317218, 0x3F2AAAAB
_LOG_SERIES = (0xBE055027, 0x3E1039F6, 0xBDF8CDCC, 0x3E0F2955, 0xBE2AD8B9, 0x3E4CED0B, 0xBE7FFF22, 0x3EAAAA78)


@inline
def _square(offset: int) -> int:
    """About offset^2 / 2^19, for 17 bits: the squarer has no partial products below 2^18."""
    total = 0
    for bit in range(17):
        total += (offset >> bit & 1) * (offset >> 18 - bit)
    return total >> 1


@inline
def exp2_ftz_scalar(x: float32) -> float32:
    """`ex2.approx.ftz.f32`."""
    if x != x:
        return from_bits(_NAN)
    if abs(x) >= 128:
        return from_bits(0 if x < 0 else EXPONENT)
    fixed = int(abs(float64(x)) * 2.0**23)
    if x < 0:
        fixed = ~fixed if fixed & _FRACTION else -fixed
    row, offset = fixed >> 17 & 63, fixed & 0x1FFFF
    significand = (_EX2[0, row] << 13) + _EX2_BIAS + _EX2[1, row] * offset + _EX2[2, row] * _square(offset) >> 15
    word = ((fixed >> 23) + 126 << 23) + significand
    return from_bits(word if word > _FRACTION else 0)


@inline
def log2_ftz_scalar(x: float32) -> float32:
    """`lg2.approx.ftz.f32`."""
    word = int64(bits(x)).item()
    if abs(x) < SMALLEST_NORMAL:
        return from_bits(SIGN | EXPONENT)
    if word >= EXPONENT:
        return x if word == EXPONENT else from_bits(_NAN)
    if x == 1:
        return float32(0)
    row, offset = word >> 17 & 63, word & 0x1FFFF
    fraction = (_LG2[0, row] << 12) + _LG2_BIAS + _LG2[1, row] * offset + 2 * _LG2[2, row] * _square(offset) >> 2
    fixed = ((word >> 23) - 127 << 36) + fraction
    exact = float64(~fixed if fixed < 0 else fixed) * 2.0**-36
    size = from_bits(bits(float32(exact)) - (float32(exact) > exact))  # toward zero
    return -size if fixed < 0 else size


@inline
def rcp_ftz_scalar(x: float32) -> float32:
    """`rcp.approx.ftz.f32`."""
    word = int64(bits(x)).item()
    if x != x:
        return from_bits(_NAN)
    if abs(x) < SMALLEST_NORMAL:
        return from_bits(word & SIGN | EXPONENT)
    row, offset = word >> 16 & 127, word & 0xFFFF
    significand = (_RCP[0, row] << 13) + _RCP_BIAS + _RCP[1, row] * offset + _RCP[2, row] * _square(2 * offset) >> 15
    size = (252 << 23) - (word & EXPONENT) + significand
    return from_bits(word & SIGN | (size if size > _FRACTION else 0))


@inline
def exp2_scalar(x: float32) -> float32:
    """`ex2.approx.f32`, which is also CUDA's `exp2f`."""
    root = exp2_ftz_scalar(x * float32(0.5) if x < -126 else x)
    return root * root if x < -126 else root


@inline
def log2_scalar(x: float32) -> float32:
    """`lg2.approx.f32`."""
    subnormal = abs(x) < SMALLEST_NORMAL
    y = log2_ftz_scalar(x * float32(2.0**24) if subnormal else x)
    return y - float32(24) if subnormal and y == y else y


@inline
def rcp_scalar(x: float32) -> float32:
    """`rcp.approx.f32`."""
    scale = float32(2.0**24 if abs(x) < SMALLEST_NORMAL else 0.25 if abs(x) > 2.0**126 else 1.0)
    return rcp_ftz_scalar(x * scale) * scale if x == x else from_bits(_NAN)


@inline
def expf_scalar(x: float32) -> float32:
    """CUDA's `expf`."""
    if x != x:
        return from_bits(_NAN)
    place = min(max(fma(x, from_bits(_LOG2E_OVER_252), float32(0.5)), float32(0)), float32(1))
    power = int(float64(place) * 252) - 126
    rest = fma(x, from_bits(_LOG2E_REST), fma(x, from_bits(_LOG2E), float32(-power)))
    return exp2_ftz_scalar(rest) * from_bits(power + 127 << 23)


@inline
def logf_scalar(x: float32) -> float32:
    """CUDA's `logf`."""
    if x == 0:
        return from_bits(SIGN | EXPONENT)
    if bits(x) >= EXPONENT:
        return x if bits(x) == EXPONENT else from_bits(_NAN)
    subnormal = x < SMALLEST_NORMAL
    word = int64(bits(x * float32(2.0**23) if subnormal else x)).item()
    power = word - _TWO_THIRDS >> 23
    rest = from_bits(word - (power << 23)) - float32(1)  # from -1/3 to 1/3
    series = float32(0)
    for coefficient in _LOG_SERIES:
        series = fma(series, rest, from_bits(coefficient))
    series = fma(series, rest, float32(-0.5))
    return fma(float32(power - 23 if subnormal else power), from_bits(_LN2), fma(rest, rest * series, rest))


@elementwise
@jit
def exp2(x: np.ndarray) -> None:
    """`exp2_scalar` of each element."""
    whole = len(x) - len(x) % STEP
    sm90_exp2(x[:whole])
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


@elementwise
@jit
def expf(x: np.ndarray) -> None:
    """`expf_scalar` of each element."""
    for i in range(len(x)):
        x[i] = expf_scalar(x[i])


@elementwise
@jit
def logf(x: np.ndarray) -> None:
    """`logf_scalar` of each element."""
    for i in range(len(x)):
        x[i] = logf_scalar(x[i])
