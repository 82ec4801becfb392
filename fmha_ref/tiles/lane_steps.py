"""What the steps between the matrix products do to one element. One line holds one rounding.

The loops of `elementwise.py` and `sums.py` run these on the CPU, and `device_ops.py` runs them on a GPU.

`ftz` is the kernel's float32 denormal mode: magnitudes below it are flushed to zero, and 0 flushes none. An exponent is
never flushed, since exp2 of a subnormal and of zero are both 1.
"""

import math
from enum import IntEnum

import numpy as np

from fmha_ref.arith.vector import Vec, flush_below, fma, where

LOG2E_64 = math.log2(math.e)
_SMALLEST_NORMAL = 2.0**-126


class Rescale(IntEnum):
    """How the exponent of alpha is formed from the old and the new maximum, with c for `scale_log2`."""

    FUSED = 0  # fma(c, m_old, -(c * m))
    UNFUSED = 1  # c * m_old - c * m
    DIFFERENCE = 2  # (m_old - m) * c
    FUSED_NEW = 3  # fma(-m, c, c * m_old)
    SCALED = 4  # m_old - m, where m is the maximum of c * s and not of s


def scaled(x: Vec, factor: Vec, ftz: Vec) -> Vec:
    """x * factor."""
    return flush_below(flush_below(x, ftz) * factor, ftz)


def tanh_exponent(s: Vec, factor: Vec) -> Vec:
    """The exponent of e^2x in base 2, for x = factor * s."""
    return scaled(s, factor, s.constant(_SMALLEST_NORMAL)) * float(np.float32(2 * LOG2E_64))


def scaled_tanh(r: Vec, factor: Vec) -> Vec:
    """factor * tanh x, from r = 1 / (e^2x + 1)."""
    return flush_below(factor * fma(r.constant(-2), r, r.constant(1)), _SMALLEST_NORMAL)


def fused_exponent(s: Vec, scale_log2: Vec, offset: Vec, ftz: Vec) -> Vec:
    """scale_log2 * s - offset, rounded once."""
    return fma(scale_log2, flush_below(s, ftz), -offset)


def unfused_exponent(s: Vec, scale_log2: Vec, offset: Vec, ftz: Vec) -> Vec:
    """scale_log2 * s - offset, rounded twice."""
    return scale_log2 * flush_below(s, ftz) - offset


def larger(s: Vec, largest: Vec) -> Vec:
    """The maximum, where a NaN in `s` is ignored."""
    return where(s > largest, s, largest)


def _alpha_exponent(form: Vec, scale_log2: Vec, old: Vec, new: Vec, ftz: Vec) -> Vec:
    old_offset = flush_below(scale_log2 * old, ftz)
    new_offset = flush_below(scale_log2 * new, ftz)
    exponent = flush_below(old - new, ftz) * scale_log2
    exponent = where(form == Rescale.FUSED, fma(scale_log2, old, -new_offset), exponent)
    exponent = where(form == Rescale.UNFUSED, old_offset - new_offset, exponent)
    return where(form == Rescale.FUSED_NEW, fma(-new, scale_log2, old_offset), exponent)


def next_maximum(
    largest: Vec, m: Vec, scale_log2: Vec, form: Vec, threshold: Vec, guarded_max: Vec, ftz: Vec
) -> tuple[Vec, Vec, Vec, Vec]:
    """Take a tile's largest score into a row's running maximum `m`. `OnlineSoftmax` explains the rule.

    Returns the new m, the exponent of alpha, whether the row keeps its old m, and the offset of the tile's exponents.
    A `threshold` of NaN keeps none.
    """

    def guarded(x: Vec) -> Vec:
        return where(guarded_max & (x == -np.inf), 0.0, x)

    # The factors that take the largest score to m, and m to an exponent.
    to_max = where(form == Rescale.SCALED, scale_log2, 1.0)
    from_max = where(form == Rescale.SCALED, 1.0, scale_log2)
    new = flush_below(larger(to_max * largest, m), ftz)
    exponent = _alpha_exponent(form, from_max, m, guarded(new), ftz)
    skip = (threshold == threshold) & ~(exponent < -threshold)
    m = where(skip, m, new)
    return m, where(skip, 0.0, exponent), skip, flush_below(from_max * guarded(m), ftz)


def fused_carry(total: Vec, alpha: Vec, running: Vec, ftz: Vec) -> Vec:
    """alpha * running + total, rounded once."""
    return flush_below(fma(alpha, running, total), ftz)


def unfused_carry(total: Vec, alpha: Vec, running: Vec, ftz: Vec) -> Vec:
    """The same, rounded twice. P is never negative, so only the product can be subnormal."""
    return total + flush_below(alpha * running, ftz)


def score_gradient(p: Vec, dp: Vec, d: Vec, ftz: Vec) -> Vec:
    """dS = P * (dP - D)."""
    difference = flush_below(flush_below(dp, ftz) - d, ftz)
    return flush_below(p * difference, ftz)
