"""The loop of every operation that works lane by lane, and the types in which it reads and writes registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast, Overflow, Rule, encode_scalar, widen_bf16, widen_fp16
from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scalar import bits, flush_below, from_bits
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, Pointer, pair, placeholder, row, specialise, stack, write_lanes
from fmha_ref.gpu.emulator.state import LANES, GroupState, StepArgs, WaveState

TO_FP16, TO_BF16 = ((Cast(form).rule, Cast(form, overflow=Overflow.SATURATE_FINITE).rule) for form in (FP16, BF16))
"""Each has the rule of the usual cast, and that under MODE.FP16_OVFL."""


class Mode(NamedTuple):
    """What MODE says of floats."""

    ftz: np.float32  # for `flush_below`
    saturates: bool  # FP16_OVFL


@inline
def narrowed(x: np.float32, rules: tuple[Rule, Rule], saturates: bool) -> np.int64:
    """The code of a float32 by one of two rules, the second of which saturates."""
    return np.int64(encode_scalar(x, rules[1]) if saturates else encode_scalar(x, rules[0]))


Value = Any  # a lane's number in compiled code. Its type differs from one operation to the next


class LaneType(NamedTuple):
    """How an operation reads a number from its registers, and writes one back."""

    bits: int
    is_float: bool
    read: Callable[[Pointer, int, Mode], Value]  # from the row and the lane
    write: Callable[[Value, Mode], int | np.int64]  # the bits of a value


@inline
def _long(lanes: Pointer, lane: int) -> np.int64:
    return np.int64(lanes[lane]) | np.int64(lanes[lane + LANES]) << 32


def _type(
    width: int, is_float: bool, read: Callable[..., Value], write: Callable[..., Value] | None = None
) -> LaneType:
    return LaneType(width, is_float, inline(read), inline(write) if write else _as_integer)


@inline
def _as_integer(value: Value, mode: Mode) -> np.int64:
    return np.int64(value)


# u and i are unsigned and signed 32 bits, w and s 16 bits, and Q and q 64 bits. An operation gets them as int64.
# f is a float32 under the denormal mode, and r one that is never flushed. h and b are fp16 and bf16, as a
# float32, and d is float64.
TYPES = {
    "u": _type(32, False, lambda lanes, lane, mode: np.int64(lanes[lane])),
    "i": _type(32, False, lambda lanes, lane, mode: np.int64(np.int32(lanes[lane]))),
    "w": _type(16, False, lambda lanes, lane, mode: np.int64(np.uint16(lanes[lane])), lambda x, mode: x & 0xFFFF),
    "s": _type(16, False, lambda lanes, lane, mode: np.int64(np.int16(lanes[lane])), lambda x, mode: x & 0xFFFF),
    "q": _type(64, False, lambda lanes, lane, mode: _long(lanes, lane)),
    "Q": _type(64, False, lambda lanes, lane, mode: np.uint64(_long(lanes, lane))),
    "f": _type(
        32, True, lambda lanes, lane, mode: flush_below(from_bits(lanes[lane]), mode.ftz),
        lambda x, mode: np.int64(bits(flush_below(np.float32(x), mode.ftz))),
    ),
    "r": _type(32, True, lambda lanes, lane, mode: from_bits(lanes[lane]), lambda x, mode: np.int64(bits(x))),
    "h": _type(
        16, True, lambda lanes, lane, mode: widen_fp16(lanes[lane]),
        lambda x, mode: narrowed(np.float32(x), TO_FP16, mode.saturates),
    ),
    "b": _type(
        16, True, lambda lanes, lane, mode: widen_bf16(lanes[lane]),
        lambda x, mode: narrowed(np.float32(x), TO_BF16, mode.saturates),
    ),
    "d": _type(
        64, True, lambda lanes, lane, mode: np.int64(_long(lanes, lane)).view(np.float64),
        lambda x, mode: np.float64(x).view(np.int64),
    ),
}  # fmt: skip
_LETTERS = {  # by the suffix of a mnemonic
    "b16": "w", "u16": "w", "i16": "s", "f16": "h", "bf16": "b",
    "b32": "u", "u32": "u", "i32": "i", "f32": "f",
    "b64": "q", "u64": "Q", "i64": "q", "f64": "d",
}  # fmt: skip

# `specialise` replaces these in each copy of `_lanewise`.
operation: Callable[..., Value] = placeholder
read_a = read_b = read_c = write = operation
SOURCES = 3
TAKES_MODE = 0  # 1 if the operation is also told whether it saturates
WIDE = False  # the result has 64 bits


def _lanewise(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    a, b, c = row(wave, step.a), row(wave, step.b), row(wave, step.c)
    mode = Mode(wave.ftz, wave.mode & state.FP16_OVFL != 0)
    out = stack(128)
    for lane in range(LANES):
        sources = read_a(a, lane, mode), read_b(b, lane, mode), read_c(c, lane, mode)
        result = write(operation(*sources[:SOURCES], *(mode.saturates,)[:TAKES_MODE]), mode)
        out[lane] = result
        if WIDE:
            out[lane + LANES] = result >> 32
    write_lanes(row(wave, step.d), out, 0, pair(wave, step.mask))
    if WIDE:
        write_lanes(row(wave, step.d + 1), out, LANES, pair(wave, step.mask))
    return state.CONTINUE


class Operation:
    """A lanewise operation and its step. `types` has a letter of TYPES for the result, then one for each source.

    After a last `+`, the function also gets whether FP16_OVFL is set.
    """

    def __init__(self, name: str, types: str, function: Callable[..., Value]) -> None:
        self.result, *self.sources = (TYPES[letter] for letter in types.removesuffix("+"))
        reads = [kind.read for kind in (*self.sources, TYPES["u"], TYPES["u"])]
        self.handler: Handler = specialise(
            _lanewise, f"v_{name}", function, read_a=reads[0], read_b=reads[1], read_c=reads[2],
            write=self.result.write, SOURCES=len(self.sources), TAKES_MODE=types.count("+"),
            WIDE=self.result.bits == 64,
        )  # fmt: skip


Table = dict[str, tuple[str, Callable[..., Value]]]
"""Operations by name: the letters of their types, and what they compute."""


def for_types(name: str, suffixes: str, function: Callable[..., Value]) -> Table:
    """One formula as an operation for each of some types. A comparison gives a flag, and any other that type."""
    table = {}
    for suffix in suffixes.split():
        letter = _LETTERS[suffix]
        result = "u" if name.startswith("cmp") else letter
        table[f"{name}_{suffix}"] = result + letter * function.__code__.co_argcount, function
    return table
