"""Vector operations on integers and bits, under their gfx9 names."""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator.state import M32
from fmha_ref.gpu.emulator.steps.lanewise import Table, for_types
from fmha_ref.gpu.emulator.steps.scalar import count_ones, field, reverse, shift_right, signed_field


@inline
def _pick_byte(source: int, select: int) -> int:
    """v_perm's selectors: 0 to 7 pick a byte, 8 to 11 repeat a sign bit, 12 gives 0, and any other 255."""
    sign = -(source >> 16 * (select & 3) + 15 & 1) & 255
    constant = 0 if select == 12 else 255
    special = sign if select < 12 else constant
    return source >> 8 * (select & 7) & 255 if select < 8 else special


@inline
def _permute_bytes(high: int, low: int, selects: int) -> int:
    source = high << 32 | low
    word = 0
    for place in range(0, 32, 8):
        word |= _pick_byte(source, selects >> place & 255) << place
    return word


@inline
def _i24(x: int) -> int:
    return signed_field(x, 0, 24)


@inline
def _dot(a: int, b: int, width: int, a_is_signed: bool, b_is_signed: bool) -> int:
    total = 0
    for low in range(0, 32, width):
        left = signed_field(a, low, width) if a_is_signed else field(a, low, width)
        total += left * (signed_field(b, low, width) if b_is_signed else field(b, low, width))
    return total


OPERATIONS: Table = {
    **for_types("mov", "b16 b32 b64", lambda a: a),
    **for_types("not", "b16 b32", lambda a: ~a),
    **for_types("and", "b16 b32", lambda a, b: a & b),
    **for_types("or", "b16 b32", lambda a, b: a | b),
    **for_types("xor", "b16 b32", lambda a, b: a ^ b),
    "xnor_b32": ("uuu", lambda a, b: ~(a ^ b)),
    "or3_b32": ("uuuu", lambda a, b, c: a | b | c),
    "xor3_b32": ("uuuu", lambda a, b, c: a ^ b ^ c),
    "and_or_b32": ("uuuu", lambda a, b, c: a & b | c),
    "bfi_b32": ("uuuu", lambda a, b, c: a & b | ~a & c),
    "select": ("uuuu", lambda a, b, c: b if c else a),
    **for_types("add", "u16 i16 u32 i32 u64", lambda a, b: a + b),
    **for_types("sub", "u16 i16 u32 i32 u64", lambda a, b: a - b),
    **for_types("subrev", "u16 u32", lambda a, b: b - a),
    "add_u32 clamp": ("uuu", lambda a, b: min(a + b, M32)),
    "sub_u32 clamp": ("uuu", lambda a, b: max(a - b, 0)),
    "add_i32 clamp": ("iii", lambda a, b: max(min(a + b, 2**31 - 1), -(2**31))),
    "sub_i32 clamp": ("iii", lambda a, b: max(min(a - b, 2**31 - 1), -(2**31))),
    "subrev_u32 clamp": ("uuu", lambda a, b: max(b - a, 0)),
    "add_u16 clamp": ("www", lambda a, b: min(a + b, 0xFFFF)),
    "sub_u16 clamp": ("www", lambda a, b: max(a - b, 0)),
    "add_i16 clamp": ("sss", lambda a, b: max(min(a + b, 2**15 - 1), -(2**15))),
    "sub_i16 clamp": ("sss", lambda a, b: max(min(a - b, 2**15 - 1), -(2**15))),
    "add_carry": ("quuu", lambda a, b, c: a + b + c),  # the upper word is not zero if there is a carry, or a borrow
    "sub_carry": ("quuu", lambda a, b, c: a - b - c),
    "mul_u64": ("qqq", lambda a, b: a * b),
    "add3_u32": ("uuuu", lambda a, b, c: a + b + c),
    "xad_u32": ("uuuu", lambda a, b, c: (a ^ b) + c),
    "lshl_add_u32": ("uuuu", lambda a, b, c: (a << (b & 31)) + c),
    "add_lshl_u32": ("uuuu", lambda a, b, c: a + b << (c & 31)),
    "lshl_or_b32": ("uuuu", lambda a, b, c: a << (b & 31) | c),
    "lshl_add_u64": ("qquq", lambda a, b, c: (a << (b & 7)) + c),
    "lshlrev_b32": ("uuu", lambda a, b: b << (a & 31)),
    "lshrrev_b32": ("uuu", lambda a, b: b >> (a & 31)),
    "ashrrev_i32": ("iui", lambda a, b: b >> (a & 31)),
    "lshlrev_b64": ("quq", lambda a, b: b << (a & 63)),
    "lshrrev_b64": ("quq", lambda a, b: shift_right(b, a)),
    "ashrrev_i64": ("quq", lambda a, b: b >> (a & 63)),
    "bfe_u32": ("uuuu", lambda a, b, c: field(a, b & 31, c & 31)),
    "bfe_i32": ("iiuu", lambda a, b, c: signed_field(a, b & 31, c & 31)),
    "bfm_b32": ("uuu", lambda a, b: (1 << (a & 31)) - 1 << (b & 31)),
    "bfrev_b32": ("uu", lambda a: reverse(a)),
    "bcnt_u32_b32": ("uuu", lambda a, b: count_ones(a) + b),
    "ffbh_u32": ("uu", lambda a: leading_zeros(a) - 32 if a else -1),
    "ffbh_i32": ("ui", lambda a: leading_zeros(a ^ a >> 31) - 32 if a ^ a >> 31 else -1),
    "ffbl_b32": ("uu", lambda a: trailing_zeros(a) if a else -1),
    "alignbit_b32": ("uuuu", lambda a, b, c: (a << 32 | b) >> (c & 31)),
    "alignbyte_b32": ("uuuu", lambda a, b, c: (a << 32 | b) >> 8 * (c & 3)),
    "perm_b32": ("uuuu", lambda a, b, c: _permute_bytes(a, b, c)),
    **for_types("mul_lo", "u16 u32", lambda a, b: a * b),
    **for_types("mul_hi", "u32 i32", lambda a, b: a * b >> 32),
    "mul_u32_u24": ("uuu", lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF)),
    "mul_i32_i24": ("iii", lambda a, b: _i24(a) * _i24(b)),
    "mul_hi_u32_u24": ("uuu", lambda a, b: (a & 0xFFFFFF) * (b & 0xFFFFFF) >> 32),
    "mul_hi_i32_i24": ("iii", lambda a, b: _i24(a) * _i24(b) >> 32),
    **for_types("mad", "u16 i16 u32", lambda a, b, c: a * b + c),
    "mad_u32_u24": ("uuuu", lambda a, b, c: (a & 0xFFFFFF) * (b & 0xFFFFFF) + c),
    "mad_i32_i24": ("iiii", lambda a, b, c: _i24(a) * _i24(b) + c),
    "mad_u32_u16": ("uwwu", lambda a, b, c: a * b + c),
    "mad_i32_i16": ("issi", lambda a, b, c: a * b + c),
    "mad_u64_u32": ("quuq", lambda a, b, c: a * b + c),
    "mad_i64_i32": ("qiiq", lambda a, b, c: a * b + c),
    "mad_u64_u32 flag": ("uuuq", lambda a, b, c: np.uint64(a * b + c) < np.uint64(c)),
    "mad_i64_i32 flag": ("uiiq", lambda a, b, c: (a * b >> 1) + (c >> 1) + (a * b & c & 1) < 0),  # bit 64 of the sum
    **for_types("min", "u16 i16 u32 i32 u64 i64", lambda a, b: min(a, b)),
    **for_types("max", "u16 i16 u32 i32 u64 i64", lambda a, b: max(a, b)),
    **for_types("min3", "u16 i16 u32 i32", lambda a, b, c: min(a, b, c)),
    **for_types("max3", "u16 i16 u32 i32", lambda a, b, c: max(a, b, c)),
    **for_types("med3", "u16 i16 u32 i32", lambda a, b, c: max(min(a, b), min(max(a, b), c))),
    **for_types("minmax", "u32 i32", lambda a, b, c: max(min(a, b), c)),
    **for_types("maxmin", "u32 i32", lambda a, b, c: min(max(a, b), c)),
    "add_max_u32": ("uuuu", lambda a, b, c: max(min(a + b, M32), c)),
    "add_min_u32": ("uuuu", lambda a, b, c: min(a + b, c)),
    "add_max_i32": ("iiii", lambda a, b, c: max(min(a + b, 2**31 - 1), c)),
    "add_min_i32": ("iiii", lambda a, b, c: min(max(a + b, -(2**31)), c)),
    "dot2_i32_i16": ("iuui", lambda a, b, c: _dot(a, b, 16, True, True) + c),
    "dot2_u32_u16": ("uuuu", lambda a, b, c: _dot(a, b, 16, False, False) + c),
    "dot4_i32_i8": ("iuui", lambda a, b, c: _dot(a, b, 8, True, True) + c),
    "dot4_u32_u8": ("uuuu", lambda a, b, c: _dot(a, b, 8, False, False) + c),
    "dot4_i32_iu8": ("iuui", lambda a, b, c: _dot(a, b, 8, True, False) + c),  # with A signed, and B not
    "dot8_i32_i4": ("iuui", lambda a, b, c: _dot(a, b, 4, True, True) + c),
    "dot8_u32_u4": ("uuuu", lambda a, b, c: _dot(a, b, 4, False, False) + c),
    "cvt_pk_u16_u32": ("uuu", lambda a, b: min(a, 0xFFFF) | min(b, 0xFFFF) << 16),
    "cvt_pk_i16_i32": ("uii", lambda a, b: max(min(a, 32767), -32768) & 0xFFFF | max(min(b, 32767), -32768) << 16),
    "sad_u16": ("uuuu", lambda a, b, c: abs((a & 0xFFFF) - (b & 0xFFFF)) + abs((a >> 16) - (b >> 16)) + c),
    "sad_u32": ("uuuu", lambda a, b, c: abs(a - b) + c),
    "lshlrev_b16": ("www", lambda a, b: b << (a & 15)),
    "lshrrev_b16": ("www", lambda a, b: b >> (a & 15)),
    "ashrrev_i16": ("wws", lambda a, b: b >> (a & 15)),
    "cvt_u32_u16": ("uw", lambda a: a),
    "cvt_i32_i16": ("is", lambda a: a),
    "pack_b32_f16": ("uww", lambda a, b: a | b << 16),
    **for_types("cmp_eq", "u16 i16 u32 i32 u64 i64", lambda a, b: a == b),
    **for_types("cmp_ne", "u16 i16 u32 i32 u64 i64", lambda a, b: a != b),
    **for_types("cmp_lt", "u16 i16 u32 i32 u64 i64", lambda a, b: a < b),
    **for_types("cmp_le", "u16 i16 u32 i32 u64 i64", lambda a, b: a <= b),
}
