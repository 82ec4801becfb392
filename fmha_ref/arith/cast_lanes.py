"""The arithmetic of the casts, on lanes of float32 and int32. `casts.py` and a GPU both take it from here."""

from typing import Protocol

from numpy import float32, int32

from fmha_ref.arith.scalar import EXPONENT, SIGN
from fmha_ref.arith.vector import Vec, maximum, minimum, where

MAGNITUDE = 0x7FFFFFFF
QUIET_NAN = 0x7FC00000


class TracedRule(Protocol):
    """A `casts.Rule` whose fields are int32 scalars of the code that is being traced."""

    def __getattr__(self, field: str) -> Vec: ...


def _round_fraction(size: Vec, rule: TracedRule) -> Vec:
    dropped = rule.dropped & 31
    odd = size & (rule.to_even << dropped) != 0
    return (size + rule.increment + odd.to(int32)) & (dropped.constant(-1) << dropped)


def _finish(word: Vec, rounded: Vec, rule: TracedRule) -> Vec:
    """Overflow, the sign and NaN."""
    size = word & MAGNITUDE
    beyond = where(size == EXPONENT, rule.infinity, rule.overflow)
    sign = where(rounded == 0, rule.zero_sign, -SIGN)
    value = where(rounded > rule.largest, beyond, rounded) | (word & sign)
    sticky = where(word & 0xFFFF != 0, rule.nan_sticky, 0)
    nan = word & rule.nan_kept | rule.nan_set | sticky
    return where(size > EXPONENT, nan, value).view(float32)


def _shifter(rule: TracedRule) -> Vec:
    """Beside this float32, the last place is the format's smallest subnormal, so a sum rounds to a multiple of it."""
    return (rule.smallest_normal + (rule.dropped << 23)).view(float32)


def round_bf16(x: Vec, rule: TracedRule) -> Vec:
    """`Cast.round` for a format with float32's exponents, which has its subnormals in the same place."""
    word = x.view(int32)
    return _finish(word, _round_fraction(word & MAGNITUDE, rule), rule)


def round_narrow(x: Vec, rule: TracedRule) -> Vec:
    """`Cast.round` for a format with fewer exponents than float32."""
    word = x.view(int32)
    size = word & MAGNITUDE
    shifter = _shifter(rule)
    nearest = (abs(x) + shifter) - shifter
    step_down = where(rule.increment == 0, shifter * 2.0**-23, 0.0)
    subnormal = where(nearest > abs(x), nearest - step_down, nearest).view(int32)
    return _finish(word, where(size < rule.smallest_normal, subnormal, _round_fraction(size, rule)), rule)


def code_narrow(value: Vec, rule: TracedRule) -> Vec:
    """The code of a value that the format holds."""
    word = value.view(int32)
    dropped = rule.dropped & 31
    size = word & MAGNITUDE
    one = dropped.constant(1)
    shifter = _shifter(rule)
    subnormal = (abs(value) + shifter).view(int32) - shifter.view(int32)
    finite = minimum(size, rule.largest + (one << dropped))  # infinity has the code after the largest
    normal = (finite - (rule.smallest_normal - (1 << 23))) >> dropped
    nan = where(rule.width == 16, (size >> 13) & 0x3FF, 0) | rule.nan_code
    code = where(size < rule.smallest_normal, subnormal, normal)
    sign = where(word < 0, one << rule.width - 1, 0)
    return where(size > EXPONENT, nan, code) | sign


def overflows(x: Vec, rule: TracedRule) -> Vec:
    """Whether x rounds to more than the format's largest value."""
    return (x == x) & (_round_fraction(x.view(int32) & MAGNITUDE, rule) > rule.largest)


def divide_by_scale(x: Vec, byte: Vec) -> Vec:
    """x / 2^(byte - 127), as `v_cvt_scalef32_*` does before it converts. Byte 255 gives a NaN with the sign of x."""
    scaled = x * maximum(254 - byte << 23, 1 << 22).view(float32)  # 2^-127 is subnormal
    return where(byte == 255, (x.view(int32) | QUIET_NAN).view(float32), scaled)


def widen_bf16(code: Vec) -> Vec:
    """The value of the low 16 bits."""
    return (code << 16).view(float32)


def widen_fp16(code: Vec) -> Vec:
    """The value of the low 16 bits. A NaN keeps its payload, and is not quieted."""
    size = code << 13 & 0x0FFFE000
    normal = size + (112 << 23)  # the difference of the two biases
    subnormal = ((size + (113 << 23)).view(float32) - 2.0**-14).view(int32)
    word = where(size < 1 << 23, subnormal, where(size < 31 << 23, normal, size | EXPONENT))
    return (word | (code << 16 & -SIGN)).view(float32)
