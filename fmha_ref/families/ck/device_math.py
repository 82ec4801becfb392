"""`logf` and `expf` as the compiler expands them for AMD GPUs, on short arrays, with subnormals flushed."""

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.common import word
from fmha_ref.tiles.elementwise import LOG2E

_LN2_HIGH, _LN2_LOW, _LOG2E_LOW = word(0x3F317217), word(0x3377D1CF), word(0x32A5705F)
_UNDERFLOW, _OVERFLOW = word(0xC2CE8ED0), word(0x42B17218)


def logf(functions: SpecialFunctions, x: np.ndarray) -> np.ndarray:
    y = functions.log2(x)
    high = y * _LN2_HIGH
    return np.where(np.isfinite(y), high + fma_array(y, _LN2_LOW, fma_array(y, _LN2_HIGH, -high)), y)


def expf(functions: SpecialFunctions, x: np.ndarray) -> np.ndarray:
    high = x * LOG2E
    low, whole = fma_array(x, _LOG2E_LOW, fma_array(x, LOG2E, -high)), np.rint(high)
    exponent = np.nan_to_num(whole).clip(-200, 200).astype(np.int32)
    result = flush_array(np.ldexp(functions.exp2((high - whole) + low), exponent))
    return np.where(x < _UNDERFLOW, np.float32(0), np.where(x > _OVERFLOW, np.float32(np.inf), result))
