"""Steps in float32 and int32, equal to the definitions on finite values of moderate size.

A product of two operands is exact in float32. Multiplying it by a power of two, its *scale*, and converting to int32
aligns and truncates it. Scales are carried as the bits of a float32, on which min, max and inverse are integer
operations.

The driver keeps exponents of products at most PRODUCT_MAX, and those of nonzero accumulators within [LOWEST,
ACCUMULATOR_MAX]. A step's exponent is raised to LOWEST. So every scale is normal, no result is subnormal or infinite,
and no scaled accumulator underflows to zero.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.block import BlockOperands
from fmha_ref.arith.matrix.packing import DEPTH_ORIGIN
from fmha_ref.arith.vector import Vec, maximum, minimum, total, where

LOWEST, PRODUCT_MAX, ACCUMULATOR_MAX = -96, 48, 100
SAFE_SCALE = (127 + 88) << 23
"""On a grid this coarse, products below 2^LOWEST vanish whether or not their step's exponent was raised."""
_NO_PRODUCT = (127 + 24 - LOWEST) << 23  # the scale, for 24 fraction bits, of a step that was raised
_DOT_LIMIT = 57 << 24  # above 8 products of any operands and 16 of 8-bit ones, with 24 fraction bits


class Sum(NamedTuple):
    """What a fast step gives: the next accumulator, and what the driver needs to trust it."""

    c: Vec
    scale: Vec  # of the grid on which it was added
    fault: Vec | None = None  # lanes that must go to the definition


def takes_operands(a_top: Vec, b_top: Vec) -> Vec:
    """Whether operands with these largest exponents are small enough."""
    return (maximum(a_top, b_top) <= DEPTH_ORIGIN) & (a_top + b_top <= PRODUCT_MAX)


def outside_range(cs: Sequence[Vec]) -> Vec:
    """The lanes in which some accumulator is too large, or too small and not zero."""
    sizes = [abs(c).view(np.uint32) for c in cs]
    small = minimum(*(size - 1 for size in sizes)) < (127 + LOWEST) << 23
    return small | (maximum(*sizes) >= (127 + ACCUMULATOR_MAX) << 23)


class Products(ABC):
    """Those of one step, for an output in each lane. They come in groups, each aligned to its own largest exponent."""

    groups: Sequence[range]

    @abstractmethod
    def product(self, k: int) -> Vec:
        """a[row, k] * b[k, column], which is exact."""

    @abstractmethod
    def scale(self, group: int, fraction_bits: int) -> Vec:
        """2^(fraction_bits - e), where e is the group's largest exponent."""

    @abstractmethod
    def block_scales(self) -> tuple[Vec, Vec]:
        """The e8m0 bytes of a and of b."""

    def aligned_sum(self, group: int, scale: Vec, to_int: Callable[[Vec], Vec]) -> Vec:
        """Two products at a time: enough to hide latency, and few enough for AVX2's registers."""
        ks = self.groups[group]
        partial_sum: list[Vec] = []
        for start in range(0, len(ks), 2):
            products = [self.product(k) for k in ks[start : start + 2]]
            aligned = [_times(p, scale) for p in products]
            partial_sum = [total(partial_sum + [to_int(x) for x in aligned])]
        return partial_sum[0]


@dataclass(frozen=True)
class StepRow(Products):
    """One row of one step on the host, with a column in each lane."""

    block: BlockOperands
    index: int
    groups: Sequence[range]
    depths: Sequence[Vec]  # of each group, from `BlockOperands.depth`

    def product(self, k: int) -> Vec:
        """See `Products`."""
        return self.block.b(k) * self.block.a(self.index, k)

    def scale(self, group: int, fraction_bits: int) -> Vec:
        """See `Products`."""
        fields = minimum(self.depths[group], 2 * DEPTH_ORIGIN - LOWEST) + (127 + fraction_bits - 2 * DEPTH_ORIGIN)
        words = fields.view(np.uint32)
        return (words << 23 - 8 * self.index if self.index < 3 else words >> 1) & 0x7F800000

    def block_scales(self) -> tuple[Vec, Vec]:
        """See `Products`."""
        return self.block.scales(self.index)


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


def _floor_unless_far(x: Vec, far: float) -> Vec:
    return where(abs(x) < far, 0, isa.floor_to_int(x))


def cdna2(row: Products, c: Vec) -> Sum:
    """`definitions.cdna2`. Packing has flushed the operands, and nothing else is small enough to be flushed."""
    return Sum(c + total([row.product(k) for k in range(4)]), c.constant(0, np.uint32))


def cdna2_fp32(row: Products, c: Vec) -> Sum:
    """`definitions.cdna2_fp32`, in 32-bit lanes."""
    return Sum(c + row.product(0), c.constant(0, np.uint32))


def _cdna_join(c: Vec, dot: Vec, dot_scale: Vec, drop_far_accumulator: bool = False) -> Sum:
    """Add on the finest grid that keeps the total in an int32: the dot's own, or 6 bits below the last of c.

    With |dot| below _DOT_LIMIT, a dot that is shifted leaves a total above 2^25. What it loses can then only break a
    tie, and does so if it lies within the 32 bits that the core keeps.
    """
    scale = minimum(dot_scale, _accumulator_scale(c, 29))
    gap = _gap(dot_scale, scale)
    aligned = _times(c, scale)
    floored = _floor_unless_far(aligned, 0.5) if drop_far_accumulator else isa.floor_to_int(aligned)
    t = floored + isa.shift_down(dot, gap)
    return Sum(_over(isa.jam(t, isa.shifted_out(dot, gap)).to(np.float32), scale), scale)


def cdna3(row: Products, c: Vec) -> Sum:
    """`definitions.cdna3`, in 32-bit lanes."""
    scale = row.scale(0, 24)
    return _cdna_join(c, row.aligned_sum(0, scale, _truncate), scale)


def _chunked_sum(row: Products, fraction_bits: int) -> tuple[Vec, Vec]:
    """Align each group alone, then add it to those before it with 24 fraction bits. Returns the sum and its scale."""
    extra = 24 - fraction_bits
    scale = row.scale(0, fraction_bits)
    dot = row.aligned_sum(0, scale, _truncate) << extra
    for group in range(1, len(row.groups)):
        own = row.scale(group, fraction_bits)
        part = row.aligned_sum(group, own, _truncate) << extra
        common = minimum(scale, own)
        dot, scale = isa.shift_down(dot, _gap(scale, common)) + isa.shift_down(part, _gap(own, common)), common
    return dot, scale + (extra << 23)


def cdna3_fp8(row: Products, c: Vec) -> Sum:
    """`definitions.cdna3_fp8`, in 32-bit lanes."""
    dot, scale = _chunked_sum(row, 24)
    return _cdna_join(c, dot, scale, drop_far_accumulator=True)


def cdna4_narrow(row: Products, c: Vec) -> Sum:
    """`definitions.cdna4_narrow`, in 32-bit lanes."""
    dot, scale = _chunked_sum(row, 13)
    a, b = (code.to(np.uint32) << 23 for code in row.block_scales())
    scale = where(scale == _NO_PRODUCT, scale, scale - a - (b - (254 << 23)))
    in_range = scale - ((127 + 24 - PRODUCT_MAX) << 23) <= (PRODUCT_MAX - LOWEST) << 23
    fault = ~in_range | (abs(dot) >= _DOT_LIMIT) | (a == 255 << 23) | (b == 255 << 23)
    return _cdna_join(c, dot, scale, drop_far_accumulator=True)._replace(fault=fault)


def rdna3(row: Products, c: Vec) -> Sum:
    """`definitions.rdna3`, in 32-bit lanes."""
    dot_scale = row.scale(0, 24)
    scale = minimum(dot_scale, _accumulator_scale(c, 26))
    signed = scale | (c.view(np.uint32) & 1 << 31)
    dot = row.aligned_sum(0, signed, lambda x: _truncate(x) + (x.view(np.int32) >> 31))
    # Two vanishing products take at most two units off c, which the rounding restores.
    n = _truncate(_times(c, signed)) + where(dot_scale == _NO_PRODUCT, 0, dot)
    return Sum(_over(n.to(np.float32), signed) + 0.0, scale)


def rdna4(row: Products, c: Vec) -> Sum:
    """`definitions.rdna4`, in 32-bit lanes."""
    scales = row.scale(0, 24), row.scale(1, 24)
    sums = [row.aligned_sum(group, own, isa.floor_to_int) for group, own in enumerate(scales)]
    scale = minimum(*scales, _accumulator_scale(c, 26))
    dot = total([isa.shift_down(part, _gap(own, scale)) for part, own in zip(sums, scales, strict=True)])
    return Sum(_over((_floor_unless_far(_times(c, scale), 1.0) + dot).to(np.float32), scale), scale)


def nvidia(row: Products, c: Vec, aligned_bits: int, result_bits: int) -> Sum:
    """`definitions.nvidia`, in 32-bit lanes."""
    scale = minimum(row.scale(0, aligned_bits), _accumulator_scale(c, aligned_bits))
    t = _truncate(_times(c, scale)) + row.aligned_sum(0, scale, _truncate)
    rounded = (isa.to_float_toward_zero(t).view(np.int32) & -1 << 23 - result_bits).view(np.float32)
    # On sm90 the products stay below 2^31 and c below 2^26, so a total that wrapped is within 2^26 of the ends.
    can_wrap = len(row.groups[0]) << aligned_bits + 2 >= 2**31
    return Sum(_over(rounded, scale), scale, abs(t).view(np.uint32) >= 2**31 - 2**26 if can_wrap else None)
