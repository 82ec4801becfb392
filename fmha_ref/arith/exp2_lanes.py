"""exp2 in 32-bit vector lanes, with the tables in registers. Each equals its vendor's `exp2_scalar` in every bit.

A forward pass takes exp2 of every score, which makes it the one special function whose speed matters.
"""

from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numpy import float32, int32

from fmha_ref.arith.arrays import read_table
from fmha_ref.arith.matrix.isa import AVX2, AVX512, LANES
from fmha_ref.arith.vector import Array, Vec, fold, llvm_type, minimum, traced, where

# One vector's chain of dependent operations is too long to keep the units busy, so four go together.
STEP = 4 * LANES if AVX2 else LANES
AMD_TABLE = read_table("amd_exp_f32_coefficients")[1:]
SM90_TABLE = read_table("sm90_ex2_coefficients")[1:]
SM90_BIAS = 0x17E2  # what the unit adds to every segment before it truncates


@traced
def amd_exp2(x: Array) -> None:
    """In place; the length is a multiple of STEP."""
    _rewrite(x, amd)


@traced
def sm90_exp2(x: Array) -> None:
    """In place; the length is a multiple of STEP."""
    _rewrite(x, sm90)


def _rewrite(x: Array, function: Callable[[Vec], Vec]) -> None:
    fold(0, x.shape[0], STEP, lambda i: x.store(i, function(x.load(i, STEP))))


def _look_up(table: np.ndarray, row: Vec) -> Vec:
    """table[row % len(table)] by permutes, since a gather is several times slower. The length is a power of two."""

    def constant(part: np.ndarray) -> Vec:
        return row.holding(llvm_type(int32, len(part))(part.tolist()))

    if not row.on_host:
        return (row & len(table) - 1).look_up(table.astype(int32))
    if not AVX2:
        builder = row.builder
        found = row.value
        row = row & len(table) - 1
        for lane in map(ir.IntType(32), range(row.lanes)):
            entry = builder.extract_element(constant(table).value, builder.extract_element(row.value, lane))
            found = builder.insert_element(found, entry, lane)
        return row.holding(found)
    if row.lanes > LANES:
        halves = np.arange(row.lanes).reshape(2, -1).tolist()
        first, second = (_look_up(table, row.shuffle(row, lanes)) for lanes in halves)
        return first.shuffle(second, range(row.lanes))
    half = len(table) // 2
    if AVX512 and half == LANES:
        return constant(table[:half]).call("llvm.x86.avx512.vpermi2var.d.512", row, constant(table[half:]))
    if len(table) == LANES:
        return constant(table).call("llvm.x86.avx2.permd", row)
    upper = row << 32 - half.bit_length() < 0
    return where(upper, _look_up(table[half:], row), _look_up(table[:half], row))


def _at_most(x: Vec, limit: float) -> Vec:
    """The magnitude, held below a limit so that it converts to an integer. NaN gives the limit."""
    return minimum(x.view(int32) & 0x7FFFFFFF, int(float32(limit).view(int32))).view(float32)


def _product(a: Vec, b: Vec) -> Vec:
    """a * b to a whole number of at most 24 significant bits, ties to even. From 2^23 up, that is float32's product."""
    rounded = a * b
    return where(rounded < 2.0**23, a.generic("fma", b, 2.0**23) - 2.0**23, rounded).to(int32)


def _look_up_float(table: np.ndarray, row: Vec) -> Vec:
    return _look_up(table.astype(float32).view(int32), row).view(float32)


def amd(x: Vec) -> Vec:
    """`special_amd.exp2_scalar` of each lane."""
    c0, c1, c2, c3 = AMD_TABLE
    # The two ends need no test: 128 gives infinity, and a tiny x, taken as positive, gives 1.
    size = _at_most(x, 128)
    negative = x <= -(2.0**-24)
    power = size.to(int32)
    fraction = ((size - size.generic("trunc")) * 2.0**29).to(int32)
    power, fraction = where(negative, ~power, power), where(negative, ~fraction, fraction)
    row, offset = fraction >> 24, fraction & 0xFFFFFF

    linear = _product(_look_up_float(c1 / 2**23, row), offset.to(float32))
    coarse = offset >> 6
    # In units of 2^23. With 1/16 added, every row's slope lies in [1, 2), where the fma rounds to a whole number.
    slope = _look_up_float(c3 / 2**30, row).generic("fma", coarse.to(float32), _look_up_float(c2 / 2**23 + 1 / 16, row))
    high, low = offset >> 12, coarse & 63  # the square of `coarse` has 36 bits, so it is taken in two parts
    square = high * high + (low * (coarse + coarse - low) >> 12)
    curve = _product(slope - 1 / 16, square.to(float32))

    # The sum has 29 bits, so the conversion to float32 is the last rounding; bit 0 stands for all that lie below it.
    total = _look_up(c0, row) + (linear >> 1) + (curve >> 8)
    total = where(curve & 255 != 0, total | 1, total)
    word = where(x < -126, 0, total.to(float32).view(int32) + (power - 28 << 23))
    return where(x != x, x.view(int32) | 1 << 22, word).view(float32)


def sm90(x: Vec) -> Vec:
    """`special_sm90.exp2_scalar` of each lane."""
    c0, c1, c2 = SM90_TABLE
    halved = x < -126
    # Beyond 128 the exponent field below leaves its range, and 128 itself gives the same answers.
    fixed = (_at_most(where(halved, x * 0.5, x), 128) * 2.0**23).to(int32)
    fixed = where(x < 0, where(fixed & 0x7FFFFF == 0, -fixed, ~fixed), fixed)
    row, offset = fixed >> 17, fixed & 0x1FFFF

    # Of the squarer's partial products, those among the top 8 bits are all there, and those among the rest none.
    high, low = offset >> 9 & 255, offset & 511
    square = high * high >> 1
    for bit in range(10, 17):
        square = where(offset & 1 << bit != 0, square + (low >> 18 - bit), square)
    packed = _look_up(c1 << 10 | c2, row)  # c1 has 16 bits and c2 has 10
    slope = packed >> 10
    # slope * offset has 33 bits, so its two lowest places join the small terms.
    small = slope * (offset & 3) + (packed & 1023) * square + SM90_BIAS
    significand = _look_up(c0, row) + (slope * (offset >> 2) + (small >> 2) >> 11) >> 2
    word = ((fixed >> 23) + 126 << 23) + significand

    root = where(word > 0x7FFFFF, word, 0).view(float32)
    y = root * where(halved, root, 1)
    return where(x != x, word.constant(0x7FFFFFFF), y.view(int32)).view(float32)
