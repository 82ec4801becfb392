"""float32 primitives for jitted code. Without fast-math `a * b + c` rounds twice; `fma` rounds once."""

import numpy as np
from numba import types
from numba.extending import intrinsic

from fmha_ref.arith.jit import Intrinsic, inline

SIGN = 0x80000000
EXPONENT = 0x7F800000
SMALLEST_NORMAL = np.float32(2.0**-126)


@intrinsic
def fma(_: object, a: types.Float, b: types.Float, c: types.Float) -> Intrinsic:
    """a * b + c with one rounding. All three have the type of `a`."""
    return a(a, a, a), lambda context, builder, signature, args: builder.fma(*args)


@inline
def bits(x: np.float32) -> np.uint32:
    """The bits of a float32."""
    return np.float32(x).view(np.uint32)


@inline
def from_bits(word: int | np.integer) -> np.float32:
    """The float32 that has the low 32 bits of `word`."""
    return np.uint32(word).view(np.float32)


@inline
def flush(x: np.float32) -> np.float32:
    """A subnormal becomes a zero of its sign."""
    return flush_below(x, SMALLEST_NORMAL)


@inline
def flush_below(x: np.float32, ftz: np.float32) -> np.float32:
    """`flush` as a run-time mode (flush to zero): `ftz` is SMALLEST_NORMAL to flush, and 0 to keep subnormals."""
    return from_bits(bits(x) & SIGN) if abs(x) < ftz else x
