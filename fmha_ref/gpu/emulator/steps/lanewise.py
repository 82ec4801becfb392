"""The loop of every operation that works lane by lane, and the types in which it reads and writes registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast, encode_scalar, widen_fp16
from fmha_ref.arith.formats import FP16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scalar import bits, flush_below, from_bits
from fmha_ref.gpu.emulator.native import Handler, Pointer, Record, pair, row, specialise, stack, write_lanes
from fmha_ref.gpu.emulator.state import CONTINUE, LANES

_TO_FP16 = Cast(FP16).rule


class Type(NamedTuple):
    bits: int
    is_float: bool
    read: Any  # (lanes, lane, flush limit) -> value
    write: Any  # (value, flush limit) -> bits


@inline
def _long(lanes: Pointer, lane: int) -> np.int64:
    return np.int64(lanes[lane]) | np.int64(lanes[lane + LANES]) << 32


def _type(width: int, is_float: bool, read: Callable[..., Any], write: Callable[..., Any] | None = None) -> Type:
    return Type(width, is_float, inline(read), inline(write) if write else _as_integer)


@inline
def _as_integer(value: Any, limit: np.float32) -> np.int64:
    return np.int64(value)


# Integers of any width are handed over as int64, and fp16 as float32.
TYPES = {
    "u": _type(32, False, lambda lanes, lane, limit: np.int64(lanes[lane])),
    "i": _type(32, False, lambda lanes, lane, limit: np.int64(np.int32(lanes[lane]))),
    "w": _type(16, False, lambda lanes, lane, limit: np.int64(np.uint16(lanes[lane])), lambda x, limit: x & 0xFFFF),
    "s": _type(16, False, lambda lanes, lane, limit: np.int64(np.int16(lanes[lane]))),
    "q": _type(64, False, lambda lanes, lane, limit: _long(lanes, lane)),
    "Q": _type(64, False, lambda lanes, lane, limit: np.uint64(_long(lanes, lane))),
    "f": _type(  # under the denormal mode
        32, True, lambda lanes, lane, limit: flush_below(from_bits(lanes[lane]), limit),
        lambda x, limit: np.int64(bits(flush_below(np.float32(x), limit))),
    ),
    "r": _type(32, True, lambda lanes, lane, limit: from_bits(lanes[lane]), lambda x, limit: np.int64(bits(x))),
    "h": _type(
        16, True, lambda lanes, lane, limit: widen_fp16(lanes[lane]),
        lambda x, limit: np.int64(encode_scalar(np.float32(x), _TO_FP16)),
    ),
    "d": _type(
        64, True, lambda lanes, lane, limit: np.int64(_long(lanes, lane)).view(np.float64),
        lambda x, limit: np.float64(x).view(np.int64),
    ),
}  # fmt: skip

operation: Any = None
read_a = read_b = read_c = write = operation
SOURCES, WIDE = 3, False


def _lanewise(group: Record, wave: Record, step: Record) -> int:
    a, b, c, limit, out = row(wave, step.a), row(wave, step.b), row(wave, step.c), wave.flush_limit, stack(128)
    for lane in range(LANES):
        sources = read_a(a, lane, limit), read_b(b, lane, limit), read_c(c, lane, limit)
        result = write(operation(*sources[:SOURCES]), limit)
        out[lane] = result
        if WIDE:
            out[lane + LANES] = result >> 32
    write_lanes(row(wave, step.d), out, 0, pair(wave, step.mask))
    if WIDE:
        write_lanes(row(wave, step.d + 1), out, LANES, pair(wave, step.mask))
    return CONTINUE


class Operation:
    """`types` has a letter of TYPES for the result, then one for each source."""

    def __init__(self, name: str, types: str, function: Callable[..., Any]) -> None:
        self.result, *self.sources = (TYPES[letter] for letter in types)
        reads = [kind.read for kind in (*self.sources, TYPES["u"], TYPES["u"])]
        self.handler: Handler = specialise(
            _lanewise, f"v_{name}", function, read_a=reads[0], read_b=reads[1], read_c=reads[2],
            write=self.result.write, SOURCES=len(self.sources), WIDE=self.result.bits == 64,
        )  # fmt: skip


Table = dict[str, tuple[str, Callable[..., Any]]]
