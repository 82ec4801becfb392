"""Steps in float32 and int32, equal to the definitions on finite values of moderate size.

A product of two operands is exact in float32. Multiplying it by a power of two, its *scale*, and converting to int32
aligns and truncates it. Scales are carried as the bits of a float32, on which min, max and inverse are integer
operations.

The driver keeps exponents of products at most PRODUCT_MAX, and those of nonzero accumulators within [LOWEST,
ACCUMULATOR_MAX]. A step's exponent is raised to LOWEST. So every scale is normal, no result is subnormal or infinite,
and no scaled accumulator underflows to zero.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.block import Block
from fmha_ref.arith.matrix.packing import DEPTH_ORIGIN, ROWS
from fmha_ref.arith.vector import Vec, minimum, total

LOWEST, PRODUCT_MAX, ACCUMULATOR_MAX = -96, 48, 100
SAFE_SCALE = (127 + 88) << 23
"""On a grid this coarse, products below 2^LOWEST vanish whether or not their step's exponent was raised."""


class Sum(NamedTuple):
    c: Vec
    scale: Vec  # of the grid on which it was added
    overflow: Vec | None = None  # lanes that must go to the definition


def _scales(depth: Vec, fraction_bits: int) -> list[Vec]:
    """For each row, 2^(fraction_bits - e), from the depths of products whose exponent is e."""
    fields = minimum(depth, 2 * DEPTH_ORIGIN - LOWEST) + (127 + fraction_bits - 2 * DEPTH_ORIGIN)
    words = fields.view(np.uint32)
    return [(words << 23 - 8 * row if row < 3 else words >> 1) & 0x7F800000 for row in range(ROWS)]


def _accumulator_scale(c: Vec, fraction_bits: int) -> Vec:
    """2^(fraction_bits - exponent(c)). For zero it is no float, but above every scale."""
    return ((254 + fraction_bits) << 23) - (c.view(np.uint32) & 0x7F800000)


def _times(x: Vec, scale: Vec) -> Vec:
    return x * scale.view(np.float32)


def _over(x: Vec, scale: Vec) -> Vec:
    return _times(x, (254 << 23) - scale)


def _gap(fine: Vec, coarse: Vec) -> Vec:
    return ((fine - coarse) >> 23).view(np.int32)


def _truncated_sum(block: Block, row: int, ks: Iterable[int], scale: Vec) -> Vec:
    return total([_times(block.b(k) * block.a(row, k), scale).to(np.int32) for k in ks])


def _cdna_join(c: Vec, dot: Vec, dot_scale: Vec) -> Sum:
    """Add on the finest grid that keeps the total in an int32: the dot's own, or 6 bits below the last of c.

    What the dot loses to that grid can only break a tie, and does so if it lies within the 32 bits that the core keeps.
    """
    scale = minimum(dot_scale, _accumulator_scale(c, 29))
    gap = _gap(dot_scale, scale)
    t = isa.floor_to_int(_times(c, scale)) + isa.shift_down(dot, gap)
    return Sum(_over(isa.jam(t, isa.shifted_out(dot, gap)).to(np.float32), scale), scale)


def cdna3(block: Block, cs: Sequence[Vec]) -> list[Sum]:
    scales = _scales(block.depth(range(8)), 24)
    return [_cdna_join(c, _truncated_sum(block, row, range(8), scales[row]), scales[row]) for row, c in enumerate(cs)]


def nvidia(block: Block, cs: Sequence[Vec], products: int, aligned_bits: int) -> list[Sum]:
    sums = []
    for row, dot_scale in enumerate(_scales(block.depth(range(products)), aligned_bits)):
        scale = minimum(dot_scale, _accumulator_scale(cs[row], aligned_bits))
        t = _truncated_sum(block, row, range(products), scale) + _times(cs[row], scale).to(np.int32)
        # Sixteen products stay below 2^31 and c below 2^26, so a total that wrapped is within 2^26 of the ends.
        wrapped = abs(t).view(np.uint32) >= 2**31 - 2**26 if products << aligned_bits + 2 >= 2**31 else None
        sums.append(Sum(_over(isa.to_float_toward_zero(t), scale), scale, wrapped))
    return sums
