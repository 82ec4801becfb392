"""Functions of AMD's device library, as the compiler expands them around the hardware's exp2, log2 and rcp."""

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array, polynomial, words
from fmha_ref.arith.special import SpecialFunctions

_ONE = np.float32(1)
_LN2_HIGH, _LN2_LOW = words(0x3F317217, 0x3377D1CF)
_LOG2E, _LOG2E_LOW = words(0x3FB8AA3B, 0x32A5705F)
_EXP_UNDERFLOW, _EXP_OVERFLOW = words(0xC2CE8ED0, 0x42B17218)
_TANH_SERIES = words(0xBBBAC73D, 0x3CA908C9, 0xBD5C1C4E, 0x3E088382, 0xBEAAAA99)


def logf(functions: SpecialFunctions, x: np.ndarray, fused: bool = False) -> np.ndarray:
    """`logf`: the hardware's log2, times ln 2 in two parts. Some compilers fuse the last add."""
    y = functions.log2(x)
    high = y * _LN2_HIGH
    low = fma_array(y, _LN2_LOW, fma_array(y, _LN2_HIGH, -high))
    return np.where(np.isfinite(y), fma_array(y, _LN2_HIGH, low) if fused else high + low, y)


def expf(functions: SpecialFunctions, x: np.ndarray) -> np.ndarray:
    """`expf`: the hardware's exp2 of the fraction of x log2 e. Subnormals are flushed."""
    high = x * _LOG2E
    low = fma_array(x, _LOG2E_LOW, fma_array(x, _LOG2E, -high))
    whole = np.rint(high)
    exponent = np.nan_to_num(whole).clip(-200, 200).astype(np.int32)
    result = flush_array(np.ldexp(functions.exp2((high - whole) + low), exponent))
    result = np.where(x > _EXP_OVERFLOW, np.float32(np.inf), result)
    return np.where(x < _EXP_UNDERFLOW, np.float32(0), result)


def exp2f(functions: SpecialFunctions, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """`exp2f` in a build that keeps subnormals, which the instruction does not give."""
    is_small = x < -126
    powers = functions.exp2(np.where(is_small, x + np.float32(64), x), out)
    powers[is_small] *= np.float32(2.0**-64)
    return powers


def tanhf(functions: SpecialFunctions, x: np.ndarray) -> np.ndarray:
    """`tanhf`: a series below 0.625, and 1 - 2 / (e^2x + 1) from there on."""
    size = abs(x)
    square = size * size
    small = fma_array(square, size * polynomial(_TANH_SERIES, square), size)
    large = fma_array(np.float32(-2), functions.rcp(expf(functions, size + size) + _ONE), _ONE)
    return np.copysign(np.where(size < np.float32(0.625), small, large), x)
