"""Conversions from float32 to narrower formats, and back.

A `Cast` is the record. It compiles to a `Rule` of integers, which the scalar forms (`round_narrow`, `encode_scalar`)
take at run time, so that one compilation serves every cast.

`NanRule` says which NaN each instruction gives. Those of `v_cvt_pk_bf16_f32`, of fp6, and of the unscaled 8-bit casts
on gfx950 and gfx1250, are assumed.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numba.np.unsafe.ndarray import to_fixed_tuple
from numpy import float32, int32

from fmha_ref.arith import cast_lanes
from fmha_ref.arith.arrays import apply_in_place, require_float32
from fmha_ref.arith.cast_lanes import MAGNITUDE, QUIET_NAN
from fmha_ref.arith.formats import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0, FP16, FP32, Format, format_of
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import EXPONENT, SIGN, bits
from fmha_ref.arith.vector import one_lane

_NAN_CODES = {FP16: 0x7C00, E4M3: 0x7F, E5M2: 0x7E, E4M3_FNUZ: 0x80, E5M2_FNUZ: 0x80}  # without sign and payload
_WITH_INFINITY = (BF16, FP16, E5M2)
_UNSIGNED_ZERO = (E4M3_FNUZ, E5M2_FNUZ)


class Rounding(StrEnum):
    """Which way a value goes that lies between two numbers of the format."""

    NEAREST_EVEN = "nearest_even"
    NEAREST_AWAY = "nearest_away"  # bf16 only
    TRUNCATE = "truncate"  # toward zero


class NanRule(StrEnum):
    """What a NaN becomes. FNUZ formats have one NaN; formats with none give their largest value."""

    QUIET = "quiet"  # the sign and the upper payload, quieted: the hardware's and the compiler's casts
    CANONICAL = "canonical"  # 0x7FFF: NVIDIA, and CK's bf16 modes 3 and 4
    NEGATIVE = "negative"  # 0xFF in e4m3, 0xFE in e5m2: gfx1201, and gfx950's scaled conversions
    STICKY = "sticky"  # bf16: the upper half, with bit 0 set if the lower half is not zero: CK's modes 0 and 1
    UPPER_HALF = "upper_half"  # bf16: the upper half, which may read as infinity: CK's mode 2


class Overflow(StrEnum):
    """What a value becomes that rounds to more than the largest. Formats with no NaN always saturate."""

    HARDWARE = "hardware"  # infinity, or NaN where the format has none; truncation keeps finite values finite
    SATURATE = "saturate"  # the largest value, from infinity too
    SATURATE_FINITE = "saturate_finite"  # the same, but infinity goes as under HARDWARE


class Rule(NamedTuple):
    """A cast as integers. Values are float32 bits. Wider fields would halve the lanes of each loop."""

    width: int32
    dropped: int32  # float32 fraction bits that the format lacks
    increment: int32  # added before they are cut off
    to_even: int32  # 1 if the last kept bit is added too
    smallest_normal: int32
    largest: int32
    overflow: int32  # what a finite value beyond `largest` becomes, before its sign
    infinity: int32  # what an infinity becomes, before its sign
    zero_sign: int32  # the sign bit, or 0 where the format has no -0
    nan_kept: int32  # the bits of a NaN that survive
    nan_set: int32  # and those that are then set
    nan_sticky: int32  # and that which is set if a dropped bit was
    nan_code: int32


@dataclass(frozen=True)
class Cast:
    """float32 to `format`. Subnormals are kept, on both sides."""

    format: Format
    rounding: Rounding = Rounding.NEAREST_EVEN
    nan: NanRule | None = None  # by default QUIET; but CK's modes 2 and 4 for bf16's truncation and ties away
    overflow: Overflow = Overflow.HARDWARE

    def __post_init__(self) -> None:
        object.__setattr__(self, "rounding", Rounding(self.rounding))
        object.__setattr__(self, "overflow", Overflow(self.overflow))
        object.__setattr__(self, "nan", self.nan and NanRule(self.nan))
        bf16_only = self.rounding is Rounding.NEAREST_AWAY or self.nan in (NanRule.STICKY, NanRule.UPPER_HALF)
        if self.format == E8M0 or (bf16_only and self.format != BF16):
            raise ValueError(f"no kernel casts to {self.format.name} by {self.rounding} with NaN rule {self.nan}")

    def round(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """The cast values, as float32. `out` may be `x`."""
        loop = _round_bf16_loop if self.format.min_exponent == -126 else _round_narrow_loop
        return apply_in_place(loop, x, out, self.words)

    def encode(self, x: np.ndarray) -> np.ndarray:
        """The cast values, as a new C-contiguous array of the format's type."""
        form = self.format
        if form.bits == 32:
            return self.round(x)
        x = require_float32(x)
        codes = np.empty(x.shape, np.uint16 if form.bits == 16 else np.uint8)
        (_encode_bf16_loop if form.name == "bf16" else _encode_narrow_loop)(x.ravel(), codes.ravel(), self.words)
        return codes.view(form.dtype)

    @cached_property
    def rule(self) -> Rule:
        """This cast as the integers that the scalar forms take."""
        return Rule(*self.words)

    @cached_property
    def words(self) -> np.ndarray:
        """The rule as an array, for `rule_of`. It enters jitted code 2 microseconds sooner than the tuple."""
        form = self.format
        dropped = 23 - self.format.fraction_bits
        cut = (1 << dropped) - 1
        increments = {Rounding.NEAREST_EVEN: cut >> 1, Rounding.NEAREST_AWAY: cut + 1 >> 1, Rounding.TRUNCATE: 0}
        largest = _word(form.largest)
        if form in (FP32, *_WITH_INFINITY):
            beyond = EXPONENT
        elif form.bits < 8:  # it has no NaN either
            beyond = largest
        else:
            beyond = QUIET_NAN
        beyond |= SIGN if form in _UNSIGNED_ZERO else 0
        saturates = self.overflow is not Overflow.HARDWARE or self.rounding is Rounding.TRUNCATE
        words = (
            form.bits,
            dropped,
            increments[self.rounding],
            int(self.rounding is Rounding.NEAREST_EVEN and dropped > 0),
            _word(2.0**form.min_exponent),
            largest,
            largest if saturates else beyond,
            largest if self.overflow is Overflow.SATURATE else beyond,
            0 if form in _UNSIGNED_ZERO else SIGN,
            *self._nan_bits(),
            0x7F if form == E5M2 and self.nan is NanRule.CANONICAL else _NAN_CODES.get(form, 0),
        )
        return np.array(words, np.uint32).view(int32)

    def _nan_bits(self) -> tuple[int, int, int]:
        """Rule's nan_kept, nan_set and nan_sticky."""
        form = self.format
        if form.bits < 8:
            return SIGN, _word(form.largest), 0
        if form in _UNSIGNED_ZERO:
            return 0, SIGN | QUIET_NAN, 0
        by_rounding = {Rounding.TRUNCATE: NanRule.UPPER_HALF, Rounding.NEAREST_AWAY: NanRule.CANONICAL}
        nan = self.nan or (by_rounding.get(self.rounding, NanRule.QUIET) if form == BF16 else NanRule.QUIET)
        last = 1 << 23 - form.fraction_bits
        kept = 2**32 - last if form.bits > 8 else SIGN | QUIET_NAN
        return {
            NanRule.QUIET: (kept, 0 if form == FP32 else QUIET_NAN, 0),  # to float32 is no instruction at all
            NanRule.CANONICAL: (0, kept & MAGNITUDE, 0),
            NanRule.NEGATIVE: (0, SIGN | QUIET_NAN, 0),
            NanRule.STICKY: (kept, 0, last),
            NanRule.UPPER_HALF: (kept, 0, 0),
        }[nan]


_RULE_FIELDS = len(Rule._fields)


@inline
def rule_of(words: np.ndarray) -> Rule:
    """The rule that `Cast.words` holds, inside jitted code."""
    return Rule(*to_fixed_tuple(words, _RULE_FIELDS))


def _word(value: float) -> int:
    return int(float32(value).view(np.uint32))


# The arithmetic is in `cast_lanes.py`. It selects rather than branches, so that the loops vectorise in 32-bit lanes.
_round_bf16 = one_lane(cast_lanes.round_bf16, float32)
round_narrow = one_lane(cast_lanes.round_narrow, float32)
_code_narrow = one_lane(cast_lanes.code_narrow, int32)
_divide_by_scale = one_lane(cast_lanes.divide_by_scale, float32)
_widen_bf16 = one_lane(cast_lanes.widen_bf16, float32)
_widen_fp16 = one_lane(cast_lanes.widen_fp16, float32)
overflows = one_lane(cast_lanes.overflows, bool)


@inline
def encode_scalar(x: float32, rule: Rule) -> np.uint32:
    """The code of one value, by `cast.rule`."""
    if rule.dropped in (0, 16):
        return np.uint32(bits(_round_bf16(float32(x), rule)) >> rule.dropped)
    return np.uint32(_code_narrow(round_narrow(float32(x), rule), rule))


@inline
def divide_by_scale(x: float32, byte: int | np.integer) -> float32:
    """`cast_lanes.divide_by_scale` of one value."""
    return _divide_by_scale(float32(x), int32(byte))


@inline
def widen_bf16(code: int | np.integer) -> float32:
    """The value of the low 16 bits."""
    return _widen_bf16(int32(code))


@inline
def widen_fp16(code: int | np.integer) -> float32:
    """The value of the low 16 bits. A NaN keeps its payload, and is not quieted."""
    return _widen_fp16(int32(code))


@jit
def _round_bf16_loop(x: np.ndarray, words: np.ndarray) -> None:
    rule = rule_of(words)
    for i in range(len(x)):
        x[i] = _round_bf16(x[i], rule)


@jit
def _round_narrow_loop(x: np.ndarray, words: np.ndarray) -> None:
    rule = rule_of(words)
    for i in range(len(x)):
        x[i] = round_narrow(x[i], rule)


@jit
def _encode_bf16_loop(x: np.ndarray, codes: np.ndarray, words: np.ndarray) -> None:
    rule = rule_of(words)
    for i in range(len(x)):
        codes[i] = bits(_round_bf16(x[i], rule)) >> 16


@jit
def _encode_narrow_loop(x: np.ndarray, codes: np.ndarray, words: np.ndarray) -> None:
    rule = rule_of(words)
    for i in range(len(x)):
        codes[i] = _code_narrow(round_narrow(x[i], rule), rule)


def widen(x: np.ndarray) -> np.ndarray:
    """The values of an array of any format and strides, as a new C-contiguous float32 array."""
    if x.itemsize == 4:
        return require_float32(x).copy()
    form = format_of(x.dtype)
    out = np.empty(x.shape, np.float32)
    if x.itemsize == 1:
        _look_up(x.view(np.uint8).ravel(), code_values(form), out.ravel())
    else:
        # Gathering strided rows is a memcpy each; the loop then has one type, and so one compilation.
        (_widen_bf16_loop if form.name == "bf16" else _widen_fp16_loop)(x.view(np.uint16).ravel(), out.ravel())
    return out


@cache
def code_values(form: Format) -> np.ndarray:
    """The float32 value of each byte, for a format of at most 8 bits."""
    codes = np.arange(256, dtype=np.uint8) & np.uint8(2**form.bits - 1)
    return codes.view(form.dtype).astype(np.float32)


@jit
def _look_up(codes: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = values[codes[i]]


@jit
def _widen_bf16_loop(codes: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = widen_bf16(codes[i])


@jit
def _widen_fp16_loop(codes: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = widen_fp16(codes[i])
