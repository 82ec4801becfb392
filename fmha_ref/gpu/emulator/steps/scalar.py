"""The scalar ALU: one table entry for each operation."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, pair, placeholder, set_scalar, specialise, wide
from fmha_ref.gpu.emulator.state import M32, GroupState, StepArgs, WaveState

NONZERO = 2  # SCC says whether the result is not zero
operation: Callable[[int, int, int], tuple[int, int]] = placeholder


@inline
def signed(x: int) -> int:
    """The low 32 bits, as a signed number."""
    return (x & M32 ^ 0x80000000) - 0x80000000


@inline
def shift_right(x: int, places: int) -> int:
    """A shift of 64 bits, with zeros coming in."""
    return wide(np.uint64(x) >> np.uint64(places & 63))


@inline
def field(x: int, low: int, width: int) -> int:
    """`width` bits of x, from bit `low` up."""
    return x >> low & (1 << width) - 1


@inline
def signed_field(x: int, low: int, width: int) -> int:
    """The same field, with its sign extended."""
    return (field(x, low, width) ^ 1 << width >> 1) - (1 << width >> 1)


@inline
def count_ones(x: int) -> int:
    """How many bits are set."""
    total = 0
    while x:
        total = total + 1
        x = x & x - 1
    return total


@inline
def reverse(x: int) -> int:
    """The low 32 bits in the opposite order."""
    mirrored = 0
    for bit in range(32):
        mirrored |= (x >> bit & 1) << 31 - bit
    return mirrored


@inline
def _with_overflow(x: int) -> tuple[int, bool]:
    return x, x != signed(x)


# (a, b, scc) -> (result, scc). 32-bit sources are zero-extended. A name without a type serves b32 and b64.
OPERATIONS: dict[str, Callable[[int, int, int], tuple[int, int]]] = {
    "mov": lambda a, b, c: (a, c),
    "cselect": lambda a, b, c: (a if c else b, c),
    "not": lambda a, b, c: (~a, NONZERO),
    "and": lambda a, b, c: (a & b, NONZERO),
    "or": lambda a, b, c: (a | b, NONZERO),
    "xor": lambda a, b, c: (a ^ b, NONZERO),
    "andn1": lambda a, b, c: (~a & b, NONZERO),
    "andn2": lambda a, b, c: (a & ~b, NONZERO),
    "orn1": lambda a, b, c: (~a | b, NONZERO),
    "orn2": lambda a, b, c: (a | ~b, NONZERO),
    "nand": lambda a, b, c: (~(a & b), NONZERO),
    "nor": lambda a, b, c: (~(a | b), NONZERO),
    "xnor": lambda a, b, c: (~(a ^ b), NONZERO),
    "add_u32": lambda a, b, c: (a + b, a + b > M32),
    "addc_u32": lambda a, b, c: (a + b + c, a + b + c > M32),
    "sub_u32": lambda a, b, c: (a - b, b > a),
    "subb_u32": lambda a, b, c: (a - b - c, b + c > a),
    "add_i32": lambda a, b, c: _with_overflow(signed(a) + signed(b)),
    "sub_i32": lambda a, b, c: _with_overflow(signed(a) - signed(b)),
    "add_u64": lambda a, b, c: (a + b, c),
    "sub_u64": lambda a, b, c: (a - b, c),
    "mul_u64": lambda a, b, c: (a * b, c),
    "mul_i32": lambda a, b, c: (a * b, c),
    "mul_hi_u32": lambda a, b, c: (a * b >> 32, c),
    "mul_hi_i32": lambda a, b, c: (signed(a) * signed(b) >> 32, c),
    "lshl1_add_u32": lambda a, b, c: (2 * a + b, 2 * a + b > M32),
    "lshl2_add_u32": lambda a, b, c: (4 * a + b, 4 * a + b > M32),
    "lshl3_add_u32": lambda a, b, c: (8 * a + b, 8 * a + b > M32),
    "lshl4_add_u32": lambda a, b, c: (16 * a + b, 16 * a + b > M32),
    "min_u32": lambda a, b, c: (min(a, b), a < b),
    "max_u32": lambda a, b, c: (max(a, b), a > b),
    "min_i32": lambda a, b, c: (min(signed(a), signed(b)), signed(a) < signed(b)),
    "max_i32": lambda a, b, c: (max(signed(a), signed(b)), signed(a) > signed(b)),
    "max_or_equal_u32": lambda a, b, c: (max(a, b), a >= b),
    "max_or_equal_i32": lambda a, b, c: (max(signed(a), signed(b)), signed(a) >= signed(b)),
    "abs_i32": lambda a, b, c: (abs(signed(a)), NONZERO),
    "absdiff_i32": lambda a, b, c: (abs(signed(a - b)), NONZERO),
    "lshl_b32": lambda a, b, c: (a << (b & 31), NONZERO),
    "lshl_b64": lambda a, b, c: (a << (b & 63), NONZERO),
    "lshr_b32": lambda a, b, c: (a >> (b & 31), NONZERO),
    "lshr_b64": lambda a, b, c: (shift_right(a, b), NONZERO),
    "ashr_i32": lambda a, b, c: (signed(a) >> (b & 31), NONZERO),
    "ashr_i64": lambda a, b, c: (a >> (b & 63), NONZERO),
    "bfe_u32": lambda a, b, c: (field(a, b & 31, min(b >> 16 & 127, 32)), NONZERO),
    "bfe_i32": lambda a, b, c: (signed_field(signed(a), b & 31, min(b >> 16 & 127, 32)), NONZERO),
    "bfe_u64": lambda a, b, c: (
        field(shift_right(a, b), 0, b >> 16 & 63) if ~b >> 22 & 1 else shift_right(a, b),
        NONZERO,
    ),
    "bfe_i64": lambda a, b, c: (signed_field(a, b & 63, b >> 16 & 63) if ~b >> 22 & 1 else a >> (b & 63), NONZERO),
    "bfm_b32": lambda a, b, c: ((1 << (a & 31)) - 1 << (b & 31), c),
    "sext_i32_i8": lambda a, b, c: (signed_field(a, 0, 8), c),
    "sext_i32_i16": lambda a, b, c: (signed_field(a, 0, 16), c),
    "brev_b32": lambda a, b, c: (reverse(a), c),
    "brev_b64": lambda a, b, c: (reverse(a) << 32 | reverse(a >> 32), c),
    "bfm_b64": lambda a, b, c: ((1 << (a & 63)) - 1 << (b & 63), c),
    "flbit_i32": lambda a, b, c: (leading_zeros(signed(a) ^ signed(a) >> 31) - 32 if 0 < a < M32 else -1, c),
    "flbit_i32_i64": lambda a, b, c: (leading_zeros(a ^ a >> 63) if a ^ a >> 63 else -1, c),
    "bcnt1_i32": lambda a, b, c: (count_ones(a), NONZERO),
    "ff1_i32": lambda a, b, c: (trailing_zeros(a) if a else -1, c),
    "flbit_i32_b32": lambda a, b, c: (leading_zeros(a) - 32 if a else -1, c),
    "flbit_i32_b64": lambda a, b, c: (leading_zeros(a) if a else -1, c),
    "bitset0_b32": lambda a, b, c: (a & ~(1 << (b & 31)), c),
    "bitset1_b32": lambda a, b, c: (a | 1 << (b & 31), c),
    "pack_ll_b32_b16": lambda a, b, c: (a & 0xFFFF | b << 16, c),
    "pack_lh_b32_b16": lambda a, b, c: (a & 0xFFFF | b & 0xFFFF0000, c),
    "pack_hl_b32_b16": lambda a, b, c: (a >> 16 | b << 16, c),
    "pack_hh_b32_b16": lambda a, b, c: (a >> 16 | b & 0xFFFF0000, c),
    "bitcmp0_b32": lambda a, b, c: (0, ~a >> (b & 31) & 1),
    "bitcmp1_b32": lambda a, b, c: (0, a >> (b & 31) & 1),
    "bitcmp0_b64": lambda a, b, c: (0, ~a >> (b & 63) & 1),
    "bitcmp1_b64": lambda a, b, c: (0, a >> (b & 63) & 1),
    "cmp_eq": lambda a, b, c: (0, a == b),
    "cmp_lg": lambda a, b, c: (0, a != b),
    "cmp_lt_u32": lambda a, b, c: (0, a < b),
    "cmp_le_u32": lambda a, b, c: (0, a <= b),
    "cmp_lt_i32": lambda a, b, c: (0, signed(a) < signed(b)),
    "cmp_le_i32": lambda a, b, c: (0, signed(a) <= signed(b)),
}


def _apply(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set y words at d, and SCC, to the operation on pairs a and b. x masks those to 32 or 64 bits."""
    result, flag = operation(pair(wave, step.a) & step.x, pair(wave, step.b) & step.x, wide(wave.s[state.SCC]))
    set_scalar(wave, step.d, wide(result), step.y)
    wave.s[state.SCC] = result & step.x != 0 if flag == NONZERO else flag
    return state.CONTINUE


@cache
def handler(name: str) -> Handler:
    """The step of an entry of OPERATIONS."""
    return specialise(_apply, f"s_{name}", OPERATIONS[name])


@Handler
def constant(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set y scalar words at d to x."""
    set_scalar(wave, step.d, step.x, step.y)
    return state.CONTINUE
