"""What the narrow casts of P do to one element. `p_cast.py` and a GPU both take it from here."""

import numpy as np

from fmha_ref.arith.cast_lanes import TracedRule, divide_by_scale, overflows
from fmha_ref.arith.vector import Vec, flush_below, maximum

_SMALLEST_NORMAL = 2.0**-126


def scale_byte(amax: Vec, reciprocal: Vec, least: Vec) -> Vec:
    """A block's scale, from its largest magnitude and 1 / the largest element. See `cast_blocks`."""
    quotient = flush_below(amax * reciprocal, _SMALLEST_NORMAL)
    return maximum(quotient.view(np.int32) + 0x7FFFFF >> 23, least)


def over_scale(p: Vec, byte: Vec) -> Vec:
    """P as the cast takes it."""
    return divide_by_scale(flush_below(p, _SMALLEST_NORMAL), byte)


def losses(before: Vec, scaled: Vec, after: Vec, rule: TracedRule) -> tuple[Vec, Vec, Vec]:
    """Whether a value belongs to each of `CastCounts`. It went from `before` to `scaled`, and rounded to `after`."""
    is_finite = abs(after) < np.inf
    return (before != 0) & (after == 0), is_finite & overflows(scaled, rule), (abs(before) < np.inf) & ~is_finite
