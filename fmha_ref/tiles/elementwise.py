"""The compiled steps between the matrix products, in place. One line holds one rounding.

Those that every problem has take a whole batch, as [batch, keys, rows]. The others take one [keys, rows] tile.

`ftz` is the kernel's float32 denormal mode: magnitudes below it are flushed to zero, and 0 flushes none. An exponent is
never flushed, since exp2 of a subnormal and of zero are both 1.
"""

import math
from enum import IntEnum

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import flush, flush_below, fma

LOG2E_64 = math.log2(math.e)
LOG2E = np.float32(LOG2E_64)
LN2 = np.float32(math.log(2))
ONE = np.float32(1)


class Rescale(IntEnum):
    """How the exponent of alpha is formed from the old and the new maximum, with c for `scale_log2`."""

    FUSED = 0  # fma(c, m_old, -(c * m))
    UNFUSED = 1  # c * m_old - c * m
    DIFFERENCE = 2  # (m_old - m) * c
    FUSED_NEW = 3  # fma(-m, c, c * m_old)
    SCALED = 4  # m_old - m, where m is the maximum of c * s and not of s


@jit
def hide(s: np.ndarray, first_row: int, end_row: int, rows: int, keys: int) -> None:
    """Key j keeps the rows [first_row + j, end_row + j) that are below `rows`, if j < `keys`. The rest become -inf."""
    for n in range(len(s)):
        for j in range(s.shape[1]):
            line = s[n, j]
            low = first_row + j
            high = min(end_row + j, rows) if j < keys else 0
            for i in range(len(line)):
                line[i] = line[i] if low <= i < high else np.float32(-np.inf)


@inline
def _scaled_plus(
    scale_log2: np.float32, s: np.float32, weight: np.float32, term: np.float32, fuse_score: bool
) -> np.float32:
    """scale_log2 * s + weight * term. The compiler fuses one of the two products with the add."""
    s = flush(s)
    if fuse_score:
        return flush(fma(scale_log2, s, flush(weight * term)))
    return flush(fma(weight, term, flush(scale_log2 * s)))


@jit
def add_bias(s: np.ndarray, scale_log2: np.float32, weight: np.float32, bias: np.ndarray, fused_from: int) -> None:
    """s = scale_log2 * s + weight * bias[row, key]. Rows from `fused_from` on fuse the score's product."""
    for j in range(len(s)):
        line = s[j]
        for i in range(len(line)):
            line[i] = _scaled_plus(scale_log2, line[i], weight, flush(bias[i, j]), i >= fused_from)


@jit
def add_alibi(
    s: np.ndarray, scale_log2: np.float32, slope: np.float32, row: int, row_step: int, key: int, fuse_score: bool
) -> None:
    """s = scale_log2 * s + slope * |row - key|, with the positions of the tile's first row and key."""
    for j in range(len(s)):
        line = s[j]
        key_position = np.int32((key + j) & 0xFFFF)  # v_sad_u16: positions have 16 bits
        for i in range(len(line)):
            row_position = np.int32((row + row_step * i) & 0xFFFF)
            distance = abs(np.int32(row_position - key_position))
            line[i] = _scaled_plus(scale_log2, line[i], slope, np.float32(np.int32(distance)), fuse_score)


@jit
def tanh_exponents(s: np.ndarray, factor: np.float32) -> None:
    """On flat scores: the exponent of e^2x in base 2, for x = factor * s."""
    for i in range(len(s)):
        s[i] = flush(flush(s[i]) * factor) * np.float32(2 * LOG2E)


@jit
def scaled_tanh(s: np.ndarray, factor: np.float32) -> None:
    """On flat values of 1 / (e^2x + 1): factor * tanh x."""
    for i in range(len(s)):
        s[i] = flush(factor * fma(np.float32(-2), s[i], np.float32(1)))


@jit
def exponents(s: np.ndarray, scale_log2: np.ndarray, offsets: np.ndarray, unfused: np.ndarray, ftz: np.float32) -> None:
    """s = scale_log2 * s - offsets[row], as one fma except at the `unfused` keys."""
    for n in range(len(s)):
        scale = scale_log2[n]
        offset = offsets[n]
        for j in range(s.shape[1]):
            line = s[n, j]
            if unfused[j]:
                for i in range(len(line)):
                    line[i] = scale * flush_below(line[i], ftz) - offset[i]
            else:
                for i in range(len(line)):
                    line[i] = fma(scale, flush_below(line[i], ftz), -offset[i])


@inline
def _alpha_exponent(form: int, scale_log2: np.float32, old: np.float32, new: np.float32, ftz: np.float32) -> np.float32:
    if form == Rescale.FUSED.value:
        return fma(scale_log2, old, -flush_below(scale_log2 * new, ftz))
    if form == Rescale.UNFUSED.value:
        return flush_below(scale_log2 * old, ftz) - flush_below(scale_log2 * new, ftz)
    if form == Rescale.FUSED_NEW.value:
        return fma(-new, scale_log2, flush_below(scale_log2 * old, ftz))
    return flush_below(old - new, ftz) * scale_log2


@inline
def _guarded(m: np.float32, guarded_max: bool) -> np.float32:
    return np.float32(0) if guarded_max and m == -np.inf else m


@jit
def online_exponents(
    s: np.ndarray,
    m: np.ndarray,
    alpha: np.ndarray,
    skip_rescale: np.ndarray,
    scale_log2: np.ndarray,
    unfused: np.ndarray,
    form: int,
    threshold: np.float32,
    guarded_max: bool,
    ftz: np.float32,
) -> None:
    """Take the scores into the running maximum `m`, and turn them into exponents. `OnlineSoftmax` explains the rule.

    `alpha` gets the exponent of the rescale factor, and `skip_rescale` the rows that keep their old maximum.
    A `threshold` of NaN skips none.
    """
    offsets = np.full_like(m, -np.inf)
    for n in range(len(s)):
        # The factors that take the largest score to m, and m to an exponent.
        to_max = scale_log2[n] if form == Rescale.SCALED.value else ONE
        from_max = ONE if form == Rescale.SCALED.value else scale_log2[n]
        largest = offsets[n]
        for j in range(s.shape[1]):
            line = s[n, j]
            for i in range(len(line)):
                largest[i] = line[i] if line[i] > largest[i] else largest[i]  # a NaN is ignored
        for i in range(len(largest)):
            tile_max = to_max * largest[i]
            new = flush_below(tile_max if tile_max > m[n, i] else m[n, i], ftz)
            exponent = _alpha_exponent(form, from_max, m[n, i], _guarded(new, guarded_max), ftz)
            skip = threshold == threshold and not exponent < -threshold
            skip_rescale[n, i] = skip
            alpha[n, i] = np.float32(0) if skip else exponent
            m[n, i] = m[n, i] if skip else new
            offsets[n, i] = flush_below(from_max * _guarded(m[n, i], guarded_max), ftz)
    exponents(s, scale_log2, offsets, unfused, ftz)


@jit
def scale_rows(o: np.ndarray, factors: np.ndarray, skipped: np.ndarray, ftz: np.float32) -> None:
    """o[batch, column, row] *= factors[batch, row], except in the `skipped` rows."""
    for n in range(len(o)):
        factor = factors[n]
        skip = skipped[n]
        for column in range(o.shape[1]):
            line = o[n, column]
            for i in range(len(line)):
                scaled = flush_below(flush_below(line[i], ftz) * factor[i], ftz)
                line[i] = line[i] if skip[i] else scaled


@jit
def scale(x: np.ndarray, factor: np.float32, ftz: np.float32) -> None:
    """A flat array times a constant."""
    for i in range(len(x)):
        x[i] = flush_below(flush_below(x[i], ftz) * factor, ftz)


@jit
def score_gradient(dp: np.ndarray, p: np.ndarray, d: np.ndarray, ftz: np.float32) -> None:
    """dP becomes dS = P * (dP - D)."""
    for n in range(len(p)):
        row_d = d[n]
        for j in range(p.shape[1]):
            line = dp[n, j]
            weights = p[n, j]
            for i in range(len(line)):
                difference = flush_below(flush_below(line[i], ftz) - row_d[i], ftz)
                line[i] = flush_below(weights[i] * difference, ftz)


@jit
def drop(p: np.ndarray, random: np.ndarray, threshold: np.uint8, gain: np.float32) -> None:
    """On flat values: P is scaled by `gain` where its random byte is at most `threshold`, and is 0 elsewhere."""
    for i in range(len(p)):
        p[i] = p[i] * gain if random[i] <= threshold else np.float32(0)


@jit
def dropped_score_gradient(
    dp: np.ndarray, p: np.ndarray, d: np.ndarray, random: np.ndarray, threshold: np.uint8
) -> None:
    """dP becomes dS, and P loses its dropped elements. Neither is scaled here: D carries the keep rate."""
    for j in range(len(p)):
        line = dp[j]
        weights = p[j]
        draws = random[j]
        for i in range(len(line)):
            signed = weights[i] if draws[i] <= threshold else -weights[i]  # the kernel marks a drop by the sign
            difference = flush(flush(line[i]) - d[i])
            line[i] = flush(signed * (difference if signed >= 0 else d[i]))
            weights[i] = signed if signed > 0 else np.float32(0)
