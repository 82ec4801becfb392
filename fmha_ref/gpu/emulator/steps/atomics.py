"""What each atomic leaves in memory, whether global, LDS or scratch."""

import numpy as np

from fmha_ref.arith.casts import Cast, encode_scalar, widen_bf16, widen_fp16
from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import bits, from_bits
from fmha_ref.atomics.adds import add_float32
from fmha_ref.gpu.emulator.native import Pointer, longs_at, wide, words_at
from fmha_ref.gpu.emulator.state import LANES

ADD, SUB, AND, OR, XOR, SWAP, COMPARE_AND_SWAP, INCREMENT, DECREMENT = range(9)
UNSIGNED_MIN, UNSIGNED_MAX, SIGNED_MIN, SIGNED_MAX, FLOAT_ADD, FLOAT_MIN, FLOAT_MAX, BF16_ADD, FP16_ADD = range(9, 18)
_BF16, _FP16 = Cast(BF16).rule, Cast(FP16).rule


@inline
def value_at(address: int, size: int) -> int:
    """The 4 or 8 bytes at an address of the host."""
    return longs_at(address)[0] if size == 8 else wide(words_at(address)[0])


@inline
def set_value(address: int, size: int, value: int) -> None:
    """Write 4 or 8 bytes."""
    if size == 8:
        longs_at(address)[0] = value
    else:
        words_at(address)[0] = value


@inline
def lane_value(rows: Pointer, lane: int, size: int) -> int:
    """A lane's 4 or 8 bytes, from one row or two."""
    return wide(rows[lane]) | (wide(rows[lane + LANES]) << 32 if size == 8 else 0)


@inline
def set_lane_value(rows: Pointer, lane: int, size: int, value: int) -> None:
    """The opposite of `lane_value`."""
    rows[lane] = value
    if size == 8:
        rows[lane + LANES] = value >> 32


@inline
def _as_float(value: int, size: int) -> np.float64:
    return np.int64(value).view(np.float64) if size == 8 else np.float64(from_bits(value))


@inline
def _add_halves(operation: int, old: int, value: int) -> int:
    word = 0
    for place in range(0, 32, 16):
        a, b = old >> place, value >> place
        if operation == BF16_ADD:
            word |= wide(encode_scalar(widen_bf16(a) + widen_bf16(b), _BF16)) << place
        else:
            word |= wide(encode_scalar(widen_fp16(a) + widen_fp16(b), _FP16)) << place
    return word


@inline
def _of_floats(operation: int, size: int, old: int, value: int, ftz: np.float32) -> int:
    a, b = _as_float(old, size), _as_float(value, size)
    if operation == FLOAT_ADD and size == 4:
        return wide(bits(add_float32(from_bits(old), from_bits(value), ftz, np.float32(0))))
    if operation == FLOAT_ADD:
        return wide(np.float64(a + b).view(np.int64))
    if a == b:  # +0 beats -0
        return old & value if operation == FLOAT_MAX else old | value
    return value if a != a or (b > a if operation == FLOAT_MAX else b < a) else old


@jit
def combine(operation: int, size: int, old: int, value: int, expected: int, ftz: np.float32) -> int:
    """The new value of 4 or 8 bytes. `expected` is for COMPARE_AND_SWAP."""
    if operation >= BF16_ADD:
        return _add_halves(operation, old, value)
    if operation >= FLOAT_ADD:
        return _of_floats(operation, size, old, value, ftz)
    below = bool(np.uint64(old) < np.uint64(value))
    if operation >= SIGNED_MIN:
        below = old << 64 - 8 * size < value << 64 - 8 * size
    if operation >= UNSIGNED_MIN:
        return old if below == (operation in (UNSIGNED_MIN, SIGNED_MIN)) else value
    swapped = value if old == expected else old
    incremented = old + 1 if below else 0
    decremented = old - 1 if old != 0 and (below or old == value) else value
    plain = old + value, old - value, old & value, old | value, old ^ value
    return (*plain, value, swapped, incremented, decremented)[operation] & (-1 if size == 8 else 0xFFFFFFFF)
