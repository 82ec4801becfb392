"""Vector operations on floats, under their gfx9 names."""

import math

import numpy as np
from numpy import float32, float64

from fmha_ref.arith.casts import Cast, NanRule, Rounding, Rule, code_values, encode_scalar, widen_bf16
from fmha_ref.arith.formats import BF16, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scalar import EXPONENT, SIGN, bits, flush, fma, from_bits
from fmha_ref.gpu.emulator.native import wide
from fmha_ref.gpu.emulator.state import M32
from fmha_ref.gpu.emulator.steps.lanewise import Table, for_types

_BF16, _FP16, _FP16_TOWARD_ZERO = Cast(BF16).rule, Cast(FP16).rule, Cast(FP16, Rounding.TRUNCATE).rule
_FP8, _BF8, _FP8_FNUZ, _BF8_FNUZ = (Cast(form).rule for form in (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ))
_FP8_RDNA, _BF8_RDNA = (Cast(form, nan=NanRule.NEGATIVE).rule for form in (E4M3, E5M2))
_E4M3, _E5M2, _E4M3_FNUZ, _E5M2_FNUZ = map(code_values, (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ))


@inline
def _max(a: float32, b: float32) -> float32:
    """A NaN loses, and +0 beats -0."""
    larger = a if (a > b) | (b != b) else b
    return from_bits(bits(a) & bits(b)) if a == b else larger


@inline
def _min(a: float32, b: float32) -> float32:
    return -_max(-a, -b)


@inline
def _maximum(a: float32, b: float32) -> float32:
    return a + b if (a != a) | (b != b) else _max(a, b)


@inline
def _median(a: float32, b: float32, c: float32) -> float32:
    return _min(_min(a, b), c) if (a != a) | (b != b) | (c != c) else _max(_min(a, b), _min(_max(a, b), c))


@inline
def _to_integer(x: float32, low: int, high: int) -> int:
    return int(min(max(float64(x), low), high)) if x == x else 0


@inline
def _pack(a: float32, b: float32, rule: Rule) -> np.integer:
    return np.int64(encode_scalar(a, rule)) | np.int64(encode_scalar(b, rule)) << rule.width


@inline
def _class_bit(word: int) -> int:
    """The bit of v_cmp_class's mask for this float: two kinds of NaN, then from -Inf up to +Inf."""
    size = word & ~SIGN
    rank = (size > 0) + (size >= 1 << 23) + (size >= EXPONENT)
    bit = 5 - rank if word & SIGN else 6 + rank
    return size >> 22 & 1 if size > EXPONENT else bit


@inline
def _division_scale(is_den: bool, den: int, num: int, gap: int, huge: int, tiny: int) -> tuple[int, bool]:
    """v_div_scale, from exponent fields: whether its operand goes up (1) or down (-1), and the quotient with it.

    The manuals' pseudocode is wrong here. These are the rules that rocjitsu measured on gfx1100 and gfx1201.
    """
    if num - den >= gap:
        return int(is_den), True
    if den == 0:
        return 1, False
    if den - num >= gap:
        return -int(is_den) if den >= huge else int(not is_den), True
    return -1 if den >= huge else int(num <= tiny), False


@inline
def _scale32(x: float32, den: float32, num: float32) -> tuple[float32, bool]:
    direction, flag = _division_scale(x == den, wide(bits(den)) >> 23 & 255, wide(bits(num)) >> 23 & 255, 96, 253, 24)
    return float32(np.nan if den == 0 or num == 0 else math.ldexp(x, 64 * direction)), flag


@inline
def _scale64(x: float64, den: float64, num: float64) -> tuple[float, bool]:
    fields = wide(float64(den).view(np.int64)) >> 52 & 2047, wide(float64(num).view(np.int64)) >> 52 & 2047
    direction, flag = _division_scale(x == den, fields[0], fields[1], 768, 2045, 53)
    return np.nan if den == 0 or num == 0 else math.ldexp(x, 128 * direction), flag


@inline
def _fix_quotient(quotient: np.floating, den: np.floating, num: np.floating) -> np.floating:
    """v_div_fixup. Where the refinement has no finite result, the true quotient is a zero, an infinity or a NaN."""
    true = num / den
    return np.copysign(quotient, true) if np.isfinite(quotient) and np.isfinite(true) and true != 0 else true


ASSUMED = {"rcp_f64"}
OPERATIONS: Table = {
    # fp16 is computed in float32. Rounding twice is harmless, as 24 >= 2 * 11 + 2.
    **for_types("add", "f16 f32 f64", lambda a, b: a + b),
    **for_types("sub", "f16 f32", lambda a, b: a - b),
    "subrev_f32": ("fff", lambda a, b: b - a),
    **for_types("mul", "f16 f32 f64", lambda a, b: a * b),
    **for_types("fma", "f32 f64", lambda a, b, c: fma(a, b, c)),
    "mad_f32": ("rrrr", lambda a, b, c: flush(flush(flush(a) * flush(b)) + flush(c))),  # whatever MODE says
    **for_types("max", "f16 f32", lambda a, b: _max(a, b)),
    **for_types("min", "f16 f32", lambda a, b: _min(a, b)),
    "max3_f32": ("ffff", lambda a, b, c: _max(_max(a, b), c)),
    "min3_f32": ("ffff", lambda a, b, c: _min(_min(a, b), c)),
    "med3_f32": ("ffff", lambda a, b, c: _median(a, b, c)),
    "minmax_f32": ("ffff", lambda a, b, c: _max(_min(a, b), c)),
    "maxmin_f32": ("ffff", lambda a, b, c: _min(_max(a, b), c)),
    "maximum_f32": ("fff", lambda a, b: _maximum(a, b)),
    "minimum_f32": ("fff", lambda a, b: -_maximum(-a, -b)),
    "maximum3_f32": ("ffff", lambda a, b, c: _maximum(_maximum(a, b), c)),
    "minimum3_f32": ("ffff", lambda a, b, c: -_maximum(_maximum(-a, -b), -c)),
    "clamp": ("ff", lambda a: _min(_max(a, float32(0)), float32(1))),
    "trunc_f32": ("ff", lambda a: np.trunc(a)),
    "floor_f32": ("ff", lambda a: np.floor(a)),
    "ceil_f32": ("ff", lambda a: np.ceil(a)),
    "rndne_f32": ("ff", lambda a: np.rint(a)),
    "ldexp_f32": ("ffi", lambda a, b: math.ldexp(float64(a), max(min(b, 400), -400))),
    "frexp_mant_f32": ("ff", lambda a: math.frexp(a)[0]),
    "frexp_exp_i32_f32": ("if", lambda a: math.frexp(a)[1] if np.isfinite(a) else 0),
    "div_scale_f32": ("ffff", lambda a, b, c: _scale32(a, b, c)[0]),
    "div_scale_f32 flag": ("ufff", lambda a, b, c: _scale32(a, b, c)[1]),
    "div_fmas_f32": ("frrr", lambda a, b, c: fma(a, b, c)),
    "div_fmas_f32 scaled": ("frrr", lambda a, b, c: fma(float64(a), b, c) * (2.0**64 if abs(c) >= 2 else 2.0**-64)),
    **for_types("div_fixup", "f32 f64", lambda a, b, c: _fix_quotient(a, b, c)),
    **for_types("cmp_eq", "f16 f32 f64", lambda a, b: a == b),
    **for_types("cmp_lt", "f16 f32 f64", lambda a, b: a < b),
    **for_types("cmp_le", "f16 f32 f64", lambda a, b: a <= b),
    **for_types("cmp_lg", "f16 f32 f64", lambda a, b: (a < b) | (a > b)),
    **for_types("cmp_o", "f16 f32 f64", lambda a, b: (a == a) & (b == b)),
    "cmp_class_f32": ("uuu", lambda a, b: b >> _class_bit(a) & 1),
    "rcp_f64": ("dd", lambda a: 1 / a),  # the hardware's is coarser; compilers only use it to seed a division
    "div_scale_f64": ("dddd", lambda a, b, c: _scale64(a, b, c)[0]),
    "div_scale_f64 flag": ("uddd", lambda a, b, c: _scale64(a, b, c)[1]),
    "div_fmas_f64": ("dddd", lambda a, b, c: fma(a, b, c)),
    "div_fmas_f64 scaled": ("dddd", lambda a, b, c: fma(a, b, c) * (2.0**128 if abs(c) >= 2 else 2.0**-128)),
    "cvt_f32_u32": ("fu", lambda a: float32(a)),
    "cvt_f32_i32": ("fi", lambda a: float32(a)),
    "cvt_u32_f32": ("uf", lambda a: _to_integer(a, 0, M32)),
    "cvt_i32_f32": ("if", lambda a: _to_integer(a, -(2**31), 2**31 - 1)),
    "cvt_f32_ubyte0": ("fu", lambda a: float32(a & 255)),
    "cvt_f32_ubyte1": ("fu", lambda a: float32(a >> 8 & 255)),
    "cvt_f32_ubyte2": ("fu", lambda a: float32(a >> 16 & 255)),
    "cvt_f32_ubyte3": ("fu", lambda a: float32(a >> 24)),
    "cvt_f64_f32": ("df", lambda a: float64(a)),
    "cvt_f32_f64": ("fd", lambda a: float32(a)),
    "cvt_f64_i32": ("di", lambda a: float64(a)),
    "cvt_f64_u32": ("du", lambda a: float64(a)),
    "cvt_f32_f16": ("rh", lambda a: a),
    "cvt_f16_f32": ("hf", lambda a: a),
    "cvt_f32_bf16": ("rw", lambda a: widen_bf16(a)),
    "cvt_pkrtz_f16_f32": ("uff", lambda a, b: _pack(a, b, _FP16_TOWARD_ZERO)),
    "cvt_pk_f16_f32": ("uff", lambda a, b: _pack(a, b, _FP16)),
    "cvt_pk_bf16_f32": ("urr", lambda a, b: _pack(a, b, _BF16)),
    # After a space: the instruction set's kind of 8-bit floats.
    "cvt_pk_fp8_f32 ocp": ("wrr", lambda a, b: _pack(a, b, _FP8)),
    "cvt_pk_bf8_f32 ocp": ("wrr", lambda a, b: _pack(a, b, _BF8)),
    "cvt_pk_fp8_f32 rdna": ("wrr", lambda a, b: _pack(a, b, _FP8_RDNA)),
    "cvt_pk_bf8_f32 rdna": ("wrr", lambda a, b: _pack(a, b, _BF8_RDNA)),
    "cvt_pk_fp8_f32 fnuz": ("wrr", lambda a, b: _pack(a, b, _FP8_FNUZ)),
    "cvt_pk_bf8_f32 fnuz": ("wrr", lambda a, b: _pack(a, b, _BF8_FNUZ)),
    "cvt_f32_fp8 ocp": ("ru", lambda a: _E4M3[a & 255]),
    "cvt_f32_bf8 ocp": ("ru", lambda a: _E5M2[a & 255]),
    "cvt_f32_fp8 fnuz": ("ru", lambda a: _E4M3_FNUZ[a & 255]),
    "cvt_f32_bf8 fnuz": ("ru", lambda a: _E5M2_FNUZ[a & 255]),
}
OPERATIONS |= {f"cvt_f32_{kind} rdna": OPERATIONS[f"cvt_f32_{kind} ocp"] for kind in ("fp8", "bf8")}
