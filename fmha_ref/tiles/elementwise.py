"""The compiled steps between the matrix products, in place. One line holds one rounding.

Those that every problem has take a whole batch, as [batch, keys, rows]. The others take one [keys, rows] tile.

What the former do to one element is in `lane_steps.py`, which also explains `ftz`.
"""

import math

import numpy as np
from numpy import float32

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import flush, fma
from fmha_ref.arith.vector import one_lane
from fmha_ref.tiles import lane_steps

LOG2E_64 = lane_steps.LOG2E_64
LOG2E = np.float32(LOG2E_64)
LN2 = np.float32(math.log(2))
ONE = np.float32(1)
Rescale = lane_steps.Rescale

_scaled = one_lane(lane_steps.scaled, float32)
_tanh_exponent = one_lane(lane_steps.tanh_exponent, float32)
_scaled_tanh = one_lane(lane_steps.scaled_tanh, float32)
_fused_exponent = one_lane(lane_steps.fused_exponent, float32)
_unfused_exponent = one_lane(lane_steps.unfused_exponent, float32)
_larger = one_lane(lane_steps.larger, float32)
_next_maximum = one_lane(lane_steps.next_maximum, float32, float32, bool, float32)
_score_gradient = one_lane(lane_steps.score_gradient, float32)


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
        s[i] = _tanh_exponent(s[i], factor)


@jit
def scaled_tanh(s: np.ndarray, factor: np.float32) -> None:
    """On flat values of 1 / (e^2x + 1): factor * tanh x."""
    for i in range(len(s)):
        s[i] = _scaled_tanh(s[i], factor)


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
                    line[i] = _unfused_exponent(line[i], scale, offset[i], ftz)
            else:
                for i in range(len(line)):
                    line[i] = _fused_exponent(line[i], scale, offset[i], ftz)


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
        largest = offsets[n]
        for j in range(s.shape[1]):
            line = s[n, j]
            for i in range(len(line)):
                largest[i] = _larger(line[i], largest[i])
        for i in range(len(largest)):
            m[n, i], alpha[n, i], skip_rescale[n, i], offsets[n, i] = _next_maximum(
                largest[i], m[n, i], scale_log2[n], form, threshold, guarded_max, ftz
            )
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
                scaled = _scaled(line[i], factor[i], ftz)
                line[i] = line[i] if skip[i] else scaled


@jit
def scale(x: np.ndarray, factor: np.float32, ftz: np.float32) -> None:
    """A flat array times a constant."""
    for i in range(len(x)):
        x[i] = _scaled(x[i], factor, ftz)


@jit
def score_gradient(dp: np.ndarray, p: np.ndarray, d: np.ndarray, ftz: np.float32) -> None:
    """dP becomes dS = P * (dP - D)."""
    for n in range(len(p)):
        row_d = d[n]
        for j in range(p.shape[1]):
            line = dp[n, j]
            weights = p[n, j]
            for i in range(len(line)):
                line[i] = _score_gradient(weights[i], line[i], row_d[i], ftz)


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
