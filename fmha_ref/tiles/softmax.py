"""The elementwise steps of both pipelines, on [keys, rows] tiles. One line holds one rounding.

`limit` is the kernel's float32 denormal mode, as `flush_below` takes it. An exponent is never flushed, since exp2 of
a subnormal and of zero are both 1.
"""

from enum import IntEnum

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import flush_below, fma


class Rescale(IntEnum):
    """How the exponent of the rescale factor is formed, with t = c * m."""

    FUSED = 0  # fma(c, m_old, -t)
    UNFUSED = 1  # c * m_old - t
    DIFFERENCE = 2  # (m_old - m) * c
    FUSED_NEW = 3  # fma(-m, c, c * m_old)


@inline
def _rescale_exponent(form: int, c: np.float32, old: np.float32, new: np.float32, limit: np.float32) -> np.float32:
    if form == Rescale.FUSED.value:
        return fma(c, old, -flush_below(c * new, limit))
    if form == Rescale.UNFUSED.value:
        return flush_below(c * old, limit) - flush_below(c * new, limit)
    if form == Rescale.DIFFERENCE.value:
        return flush_below(old - new, limit) * c
    return fma(-new, c, flush_below(c * old, limit))


@inline
def _exponents(s: np.ndarray, c: np.float32, offsets: np.ndarray, unfused: np.ndarray, limit: np.float32) -> None:
    for j in range(len(s)):
        line = s[j]
        if unfused[j]:
            for i in range(len(line)):
                line[i] = c * flush_below(line[i], limit) - offsets[i]
        else:
            for i in range(len(line)):
                line[i] = fma(c, flush_below(line[i], limit), -offsets[i])


@jit
def exponents(s: np.ndarray, c: np.float32, offsets: np.ndarray, unfused: np.ndarray, limit: np.float32) -> None:
    """s = c * s - offsets[row], as one fma except at the `unfused` keys."""
    _exponents(s, c, offsets, unfused, limit)


@jit
def online_exponents(
    tile: np.ndarray,
    maximum: np.ndarray,
    held: np.ndarray,
    c: np.float32,
    unfused: np.ndarray,
    form: int,
    threshold: np.float32,
    guarded: bool,
    limit: np.float32,
) -> None:
    """Update the running maximum, and turn scores into exponents.

    The tile has one line more than it has keys; that line gets the exponent of the rescale factor, so that one call
    of exp2 serves both. With a `threshold` (else NaN), a row whose factor would be 2^-threshold or more is `held`: it
    keeps its old maximum. `guarded` takes 0 in place of a maximum of -inf.
    """
    s, rescale = tile[:-1], tile[-1]
    offsets = maximum.copy()
    for j in range(len(s)):
        line = s[j]
        for i in range(len(line)):
            offsets[i] = line[i] if line[i] > offsets[i] else offsets[i]  # a NaN is ignored
    for i in range(len(maximum)):
        old, new = maximum[i], flush_below(offsets[i], limit)
        exponent = _rescale_exponent(form, c, old, np.float32(0) if guarded and new == -np.inf else new, limit)
        held[i] = threshold == threshold and not exponent < -threshold
        rescale[i], maximum[i] = (np.float32(0), old) if held[i] else (exponent, new)
        offsets[i] = flush_below(c * (np.float32(0) if guarded and maximum[i] == -np.inf else maximum[i]), limit)
    _exponents(s, c, offsets, unfused, limit)


@jit
def scale_rows(o: np.ndarray, factors: np.ndarray, held: np.ndarray, limit: np.float32) -> None:
    """o[column, row] *= factors[row], except in the `held` rows."""
    for column in range(len(o)):
        line = o[column]
        for i in range(len(line)):
            scaled = flush_below(flush_below(line[i], limit) * factors[i], limit)
            line[i] = line[i] if held[i] else scaled


@jit
def scale(x: np.ndarray, factor: np.float32, limit: np.float32) -> None:
    """A contiguous matrix times a constant."""
    flat = x.reshape(-1)
    for i in range(len(flat)):
        flat[i] = flush_below(flush_below(flat[i], limit) * factor, limit)


@jit
def score_gradient(dp: np.ndarray, p: np.ndarray, d: np.ndarray, limit: np.float32) -> None:
    """dP becomes dS = P * (dP - D)."""
    for j in range(len(p)):
        line, weights = dp[j], p[j]
        for i in range(len(line)):
            difference = flush_below(flush_below(line[i], limit) - d[i], limit)
            line[i] = flush_below(weights[i] * difference, limit)
