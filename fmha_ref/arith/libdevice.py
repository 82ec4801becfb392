"""Two polynomials of NVIDIA's device library, as Triton and CUDA 13 link it. `special_sm90` has `expf` and `logf`."""

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array, polynomial, words
from fmha_ref.arith.special_sm90 import exp2, log2, rcp

_ONE = np.float32(1)
_LOG2E, _TWO_LOG2E, _TANH_IS_ONE = words(0x3FB8AA3B, 0x4038AA3B, 0x41102CB4)
_SQRT_HALF = 0x3F3504F3
_LOG2_SERIES = words(
    *(0x3DC6B27F, 0xBE2C7F30, 0x3E2FCF2A, 0xBE374E43, 0x3E520BF4),
    *(0xBE763C8B, 0x3E93BF99, 0xBEB8AA49, 0x3EF6384A, 0xBF38AA3B),
)
_TANH_SERIES = words(0x3C80F082, 0xBD563CAE, 0x3E085941, 0xBEAAA9ED, 0)


def log2f(x: np.ndarray) -> np.ndarray:
    """`log2f` in a build that flushes subnormals."""
    x = flush_array(x)
    power = (x.view(np.int32) - _SQRT_HALF) >> 23
    rest = (x.view(np.int32) - (power << 23)).view(np.float32) - _ONE  # from -0.29 to 0.41
    series = rest * (rest * polynomial(_LOG2_SERIES, rest))
    return np.where((x > 0) & (x < np.inf), power.astype(np.float32) + fma_array(rest, _LOG2E, series), log2(x))


def tanhf(x: np.ndarray) -> np.ndarray:
    """`tanhf`: a series below 0.6, and 1 - 2 / (e^2x + 1) from there on."""
    size = abs(x)
    large = fma_array(rcp(exp2(size * _TWO_LOG2E) + _ONE), np.float32(-2), _ONE)
    large = np.copysign(np.where(size >= _TANH_IS_ONE, _ONE, large), x)
    return np.where(size >= np.float32(0.6), large, fma_array(polynomial(_TANH_SERIES, x * x), x, x))
