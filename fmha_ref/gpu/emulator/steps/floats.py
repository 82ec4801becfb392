"""Vector operations on floats, under their gfx9 names."""

import math

import numpy as np
from numpy import float32, float64

from fmha_ref.arith.casts import widen_bf16, widen_fp16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scalar import bits, flush, fma, from_bits
from fmha_ref.gpu.emulator.native import wide
from fmha_ref.gpu.emulator.steps.lanewise import Table, for_types


def _two_over_pi(count: int) -> np.ndarray:
    """So many bits after the point, by Machin's formula."""
    one = 1 << count + 64

    def arctangent(inverse: int) -> int:
        return sum((-1) ** n * (one // inverse ** (2 * n + 1) // (2 * n + 1)) for n in range(count // 4))

    fraction = (2 * one << count) // (16 * arctangent(5) - 4 * arctangent(239))
    return np.array([fraction >> place & 1 for place in reversed(range(count))], np.uint8)


_TWO_OVER_PI = _two_over_pi(1201)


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
def _max64(a: float64, b: float64) -> float64:
    """`_max` for float64."""
    larger = a if (a > b) | (b != b) else b
    return a + b if a == 0 and b == 0 else larger


@inline
def _class_bit(word: int, fraction_bits: int, width: int) -> int:
    """The bit of v_cmp_class's mask for this float: two kinds of NaN, then from -Inf up to +Inf."""
    size = word & (1 << width - 1) - 1
    infinity = (1 << width - 1) - (1 << fraction_bits)
    rank = (size > 0) + (size >= 1 << fraction_bits) + (size >= infinity)
    bit = 5 - rank if word >> width - 1 & 1 else 6 + rank
    return size >> fraction_bits - 1 & 1 if size > infinity else bit


@inline
def _rounded_to_odd(x: float64) -> float32:
    """A float32 that rounds to a narrower format as `x` itself would."""
    near = float32(x)
    if float64(near) == x or not np.isfinite(near):
        return near
    return from_bits(bits(near) - (abs(float64(near)) > abs(x)) | 1)


@inline
def _narrow_fma(a: float32, b: float32, c: float32) -> float32:
    """For 16-bit floats, whose product is exact in float64. What the sum loses there only breaks a tie."""
    product = float64(a) * float64(b)
    total = product + float64(c)
    lost = (product - (total - (total - product))) + (float64(c) - (total - product))
    return _rounded_to_odd(np.nextafter(total, total + lost * 2.0**60) if lost != 0 and np.isfinite(total) else total)


@inline
def _fraction(x: np.floating, largest: float) -> float:
    return min(x - np.floor(x), largest) if np.isfinite(x) else np.nan


@inline
def _sine_of_turns(turns: float64) -> float:
    """Exactly 0 at each half turn."""
    rest = turns - np.rint(turns)
    return math.sin(2 * math.pi * (rest if abs(rest) <= 0.25 else math.copysign(0.5, rest) - rest))


@inline
def _dot(a: float32, b: float32, c: float32, d: float32, total: float32) -> float32:
    return float32(float64(a) * b + float64(c) * d + total)


@inline
def _bits_of_two_over_pi(x: float64, segment: int) -> float:
    """v_trig_preop_f64: the 53 bits of 2 / pi that matter in this segment of the reduction of x."""
    exponent = wide(float64(x).view(np.int64)) >> 52 & 2047
    skipped = 53 * (segment & 31) + max(exponent - 1077, 0)
    significand = 0
    for place in range(skipped, skipped + 53):
        significand = 2 * significand + (wide(_TWO_OVER_PI[place]) if place < len(_TWO_OVER_PI) else 0)
    return math.ldexp(float64(significand), 128 * (exponent >= 1968) - 53 - skipped)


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


# The manuals promise these to within a last bit or more, and no capture pins them. They are computed nearly exactly.
ASSUMED: Table = {
    "sqrt_f32": ("rr", lambda a: np.sqrt(flush(a))),
    "rsq_f32": ("rr", lambda a: float32(1 / np.sqrt(float64(flush(a))))),
    **for_types("sqrt", "f16 bf16 f64", lambda a: np.sqrt(a)),
    **for_types("rsq", "f16 bf16 f64", lambda a: 1 / np.sqrt(float64(a))),
    **for_types("rcp", "f16 bf16 f64", lambda a: 1 / float64(a)),
    **for_types("exp", "f16 bf16", lambda a: np.exp2(float64(a))),
    **for_types("log", "f16 bf16", lambda a: np.log2(float64(a))),
    **for_types("sin", "f16 bf16 f32", lambda a: _sine_of_turns(float64(a))),
    **for_types("cos", "f16 bf16 f32", lambda a: _sine_of_turns(float64(a) - np.rint(a) + 0.25)),
    **for_types("tanh", "f16 bf16 f32", lambda a: np.tanh(float64(a))),
    "dot2_f32_f16": (
        "fuuf", lambda a, b, c: _dot(widen_fp16(a), widen_fp16(b), widen_fp16(a >> 16), widen_fp16(b >> 16), c)
    ),
    "dot2_f32_bf16": (
        "fuuf", lambda a, b, c: _dot(widen_bf16(a), widen_bf16(b), widen_bf16(a >> 16), widen_bf16(b >> 16), c)
    ),
    "dot2_f16_f16": (
        "huuh", lambda a, b, c: _dot(widen_fp16(a), widen_fp16(b), widen_fp16(a >> 16), widen_fp16(b >> 16), c)
    ),
    "dot2_bf16_bf16": (
        "buub", lambda a, b, c: _dot(widen_bf16(a), widen_bf16(b), widen_bf16(a >> 16), widen_bf16(b >> 16), c)
    ),
}  # fmt: skip
OPERATIONS: Table = {
    **ASSUMED,
    # fp16 is computed in float32. Rounding twice is harmless, as 24 >= 2 * 11 + 2.
    **for_types("add", "f16 bf16 f32 f64", lambda a, b: a + b),
    **for_types("sub", "f16 f32", lambda a, b: a - b),
    **for_types("subrev", "f16 f32", lambda a, b: b - a),
    **for_types("mul", "f16 bf16 f32 f64", lambda a, b: a * b),
    "mov_f32": ("rr", lambda a: a),
    "mul_legacy_f32": ("fff", lambda a, b: a * b if a != 0 and b != 0 else float32(0)),
    **for_types("fma", "f32 f64", lambda a, b, c: fma(a, b, c)),
    **for_types("fma", "f16 bf16", lambda a, b, c: _narrow_fma(a, b, c)),
    "mad_f32": ("rrrr", lambda a, b, c: flush(flush(flush(a) * flush(b)) + flush(c))),  # whatever MODE says
    **for_types("max", "f16 bf16 f32", lambda a, b: _max(a, b)),
    **for_types("min", "f16 bf16 f32", lambda a, b: _min(a, b)),
    "max_f64": ("ddd", lambda a, b: _max64(a, b)),
    "min_f64": ("ddd", lambda a, b: -_max64(-a, -b)),
    "maximum_f64": ("ddd", lambda a, b: a + b if a != a or b != b else _max64(a, b)),
    "minimum_f64": ("ddd", lambda a, b: a + b if a != a or b != b else -_max64(-a, -b)),
    **for_types("max3", "f16 f32", lambda a, b, c: _max(_max(a, b), c)),
    **for_types("min3", "f16 f32", lambda a, b, c: _min(_min(a, b), c)),
    **for_types("med3", "f16 f32", lambda a, b, c: _median(a, b, c)),
    **for_types("minmax", "f16 f32", lambda a, b, c: _max(_min(a, b), c)),
    **for_types("maxmin", "f16 f32", lambda a, b, c: _min(_max(a, b), c)),
    **for_types("maximum", "f16 f32", lambda a, b: _maximum(a, b)),
    **for_types("minimum", "f16 f32", lambda a, b: -_maximum(-a, -b)),
    **for_types("maximum3", "f16 f32", lambda a, b, c: _maximum(_maximum(a, b), c)),
    **for_types("minimum3", "f16 f32", lambda a, b, c: -_maximum(_maximum(-a, -b), -c)),
    **for_types("minimummaximum", "f16 f32", lambda a, b, c: _maximum(-_maximum(-a, -b), c)),
    **for_types("maximumminimum", "f16 f32", lambda a, b, c: -_maximum(-_maximum(a, b), -c)),
    **for_types("clamp", "f16 bf16 f32 f64", lambda a: min(a, 1) if a > 0 else 0),
    **for_types("trunc", "f16 f32 f64", lambda a: np.trunc(a)),
    **for_types("floor", "f16 f32 f64", lambda a: np.floor(a)),
    **for_types("ceil", "f16 f32 f64", lambda a: np.ceil(a)),
    **for_types("rndne", "f16 f32 f64", lambda a: np.rint(a)),
    "fract_f16": ("hh", lambda a: _fraction(a, 1 - 2.0**-11)),
    "fract_f32": ("ff", lambda a: _fraction(a, 1 - 2.0**-24)),
    "fract_f64": ("dd", lambda a: _fraction(a, 1 - 2.0**-53)),
    "ldexp_f16": ("hhs", lambda a, b: math.ldexp(float64(a), max(min(b, 60), -60))),
    "ldexp_f32": ("ffi", lambda a, b: math.ldexp(float64(a), max(min(b, 400), -400))),
    "ldexp_f64": ("ddi", lambda a, b: math.ldexp(a, max(min(b, 4000), -4000))),
    **for_types("frexp_mant", "f16 f32 f64", lambda a: math.frexp(a)[0]),
    "frexp_exp_i16_f16": ("sh", lambda a: math.frexp(a)[1] if np.isfinite(a) else 0),
    "frexp_exp_i32_f32": ("if", lambda a: math.frexp(a)[1] if np.isfinite(a) else 0),
    "frexp_exp_i32_f64": ("id", lambda a: math.frexp(a)[1] if np.isfinite(a) else 0),
    "trig_preop_f64": ("ddu", lambda a, b: _bits_of_two_over_pi(a, b)),
    "div_scale_f32": ("ffff", lambda a, b, c: _scale32(a, b, c)[0]),
    "div_scale_f32 flag": ("ufff", lambda a, b, c: _scale32(a, b, c)[1]),
    "div_fmas_f32": ("frrr", lambda a, b, c: fma(a, b, c)),
    "div_fmas_f32 scaled": ("frrr", lambda a, b, c: fma(float64(a), b, c) * (2.0**64 if abs(c) >= 2 else 2.0**-64)),
    **for_types("div_fixup", "f16 f32 f64", lambda a, b, c: _fix_quotient(a, b, c)),
    **for_types("cmp_eq", "f16 f32 f64", lambda a, b: a == b),
    **for_types("cmp_lt", "f16 f32 f64", lambda a, b: a < b),
    **for_types("cmp_le", "f16 f32 f64", lambda a, b: a <= b),
    **for_types("cmp_lg", "f16 f32 f64", lambda a, b: (a < b) | (a > b)),
    **for_types("cmp_o", "f16 f32 f64", lambda a, b: (a == a) & (b == b)),
    "cmp_class_f16": ("uwu", lambda a, b: b >> _class_bit(a, 10, 16) & 1),
    "cmp_class_f32": ("uuu", lambda a, b: b >> _class_bit(a, 23, 32) & 1),
    "cmp_class_f64": ("uqu", lambda a, b: b >> _class_bit(a, 52, 64) & 1),
    "div_scale_f64": ("dddd", lambda a, b, c: _scale64(a, b, c)[0]),
    "div_scale_f64 flag": ("uddd", lambda a, b, c: _scale64(a, b, c)[1]),
    "div_fmas_f64": ("dddd", lambda a, b, c: fma(a, b, c)),
    "div_fmas_f64 scaled": ("dddd", lambda a, b, c: fma(a, b, c) * (2.0**128 if abs(c) >= 2 else 2.0**-128)),
}
