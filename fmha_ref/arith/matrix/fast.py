"""Steps in float32 and int32, equal to the definitions on finite values of moderate size.

A product of two operands is exact in float32. Multiplying it by a power of two, its *scale*, and converting to int32
aligns and truncates it. Scales are carried as the bits of a float32, on which min, max and inverse are integer
operations.

The driver keeps exponents of products at most PRODUCT_MAX, and those of nonzero accumulators within [LOWEST,
ACCUMULATOR_MAX]. A step's exponent is raised to LOWEST. So every scale is normal, no result is subnormal or infinite,
and no scaled accumulator underflows to zero.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.block import Block
from fmha_ref.arith.matrix.packing import DEPTH_ORIGIN, ROWS
from fmha_ref.arith.vector import Vec, minimum, total, where

LOWEST, PRODUCT_MAX, ACCUMULATOR_MAX = -96, 48, 100
SAFE_SCALE = (127 + 88) << 23
"""On a grid this coarse, products below 2^LOWEST vanish whether or not their step's exponent was raised."""
_NO_PRODUCT = (127 + 24 - LOWEST) << 23  # the scale, for 24 fraction bits, of a step that was raised


class Sum(NamedTuple):
    c: Vec
    scale: Vec  # of the grid on which it was added
    fault: Vec | None = None  # lanes that must go to the definition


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


def _truncate(x: Vec) -> Vec:
    return x.to(np.int32)


def _aligned_sum(
    block: Block, row: int, ks: Iterable[int], scale: Vec, to_int: Callable[[Vec], Vec] = _truncate
) -> Vec:
    return total([to_int(_times(block.b(k) * block.a(row, k), scale)) for k in ks])


def _floor_unless_far(x: Vec, far: float) -> Vec:
    return where(abs(x) < far, 0, isa.floor_to_int(x))


def cdna2(block: Block, cs: Sequence[Vec]) -> list[Sum]:
    """Packing has flushed the operands, and nothing else is small enough to be flushed."""
    return [
        Sum(c + total([block.b(k) * block.a(row, k) for k in range(4)]), c.constant(0, np.uint32))
        for row, c in enumerate(cs)
    ]


def _cdna_join(c: Vec, dot: Vec, dot_scale: Vec, drop_far_accumulator: bool = False) -> Sum:
    """Add on the finest grid that keeps the total in an int32: the dot's own, or 6 bits below the last of c.

    With |dot| < 2^29, a dot that is shifted cannot cancel c. What it loses can then only break a tie, and does so if it
    lies within the 32 bits that the core keeps.
    """
    scale = minimum(dot_scale, _accumulator_scale(c, 29))
    gap, aligned = _gap(dot_scale, scale), _times(c, scale)
    t = (_floor_unless_far(aligned, 0.5) if drop_far_accumulator else isa.floor_to_int(aligned)) + isa.shift_down(
        dot, gap
    )
    return Sum(_over(isa.jam(t, isa.shifted_out(dot, gap)).to(np.float32), scale), scale)


def cdna3(block: Block, cs: Sequence[Vec]) -> list[Sum]:
    scales = _scales(block.depth(range(8)), 24)
    return [_cdna_join(c, _aligned_sum(block, row, range(8), scales[row]), scales[row]) for row, c in enumerate(cs)]


def cdna_narrow(block: Block, cs: Sequence[Vec], chunks: Sequence[range], chunk_bits: int, scaled: bool) -> list[Sum]:
    """Each chunk is aligned alone, then added to those before it with 24 fraction bits."""
    scales, extra = [_scales(block.depth(chunk), chunk_bits) for chunk in chunks], 24 - chunk_bits
    sums = []
    for row, c in enumerate(cs):
        dot, scale = _aligned_sum(block, row, chunks[0], scales[0][row]) << extra, scales[0][row]
        for chunk, by_row in zip(chunks[1:], scales[1:], strict=True):
            part, common = _aligned_sum(block, row, chunk, by_row[row]) << extra, minimum(scale, by_row[row])
            dot = isa.shift_down(dot, _gap(scale, common)) + isa.shift_down(part, _gap(by_row[row], common))
            scale = common
        scale, fault = scale + (extra << 23), abs(dot) >= 2**29
        if scaled:
            a, b = (code.to(np.uint32) << 23 for code in block.scales(row))
            scale = where(scale == _NO_PRODUCT, scale, scale - a - (b - (254 << 23)))
            in_range = scale - ((127 + 24 - PRODUCT_MAX) << 23) <= (PRODUCT_MAX - LOWEST) << 23
            fault |= ~in_range | (a == 255 << 23) | (b == 255 << 23)
        sums.append(_cdna_join(c, dot, scale, drop_far_accumulator=True)._replace(fault=fault))
    return sums


def rdna3(block: Block, cs: Sequence[Vec]) -> list[Sum]:
    sums = []
    for row, dot_scale in enumerate(_scales(block.depth(range(2)), 24)):
        scale = minimum(dot_scale, _accumulator_scale(cs[row], 26))
        signed = scale | (cs[row].view(np.uint32) & 1 << 31)
        dot = _aligned_sum(block, row, range(2), signed, lambda x: _truncate(x) + (x.view(np.int32) >> 31))
        # Two vanishing products take at most two units off c, which the rounding restores.
        n = _truncate(_times(cs[row], signed)) + where(dot_scale == _NO_PRODUCT, 0, dot)
        sums.append(Sum(_over(n.to(np.float32), signed) + 0.0, scale))
    return sums


def rdna4(block: Block, cs: Sequence[Vec]) -> list[Sum]:
    halves = range(block.step // 2), range(block.step // 2, block.step)
    sums = []
    for row, scales in enumerate(zip(*(_scales(block.depth(half), 24) for half in halves), strict=True)):
        scale = minimum(*scales, _accumulator_scale(cs[row], 26))
        t = _floor_unless_far(_times(cs[row], scale), 1.0)
        for half, own in zip(halves, scales, strict=True):
            t += isa.shift_down(_aligned_sum(block, row, half, own, isa.floor_to_int), _gap(own, scale))
        sums.append(Sum(_over(t.to(np.float32), scale), scale))
    return sums


def nvidia(block: Block, cs: Sequence[Vec], aligned_bits: int, result_bits: int = 23) -> list[Sum]:
    sums = []
    for row, dot_scale in enumerate(_scales(block.depth(range(block.step)), aligned_bits)):
        scale = minimum(dot_scale, _accumulator_scale(cs[row], aligned_bits))
        t = _aligned_sum(block, row, range(block.step), scale) + _truncate(_times(cs[row], scale))
        # Sixteen products stay below 2^31 and c below 2^26, so a total that wrapped is within 2^26 of the ends.
        wrapped = abs(t).view(np.uint32) >= 2**31 - 2**26 if block.step << aligned_bits + 2 >= 2**31 else None
        rounded = (isa.to_float_toward_zero(t).view(np.int32) & -1 << 23 - result_bits).view(np.float32)
        sums.append(Sum(_over(rounded, scale), scale, wrapped))
    return sums
