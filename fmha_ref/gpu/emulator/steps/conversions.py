"""Vector conversions between number formats, under their gfx9 names."""

import numpy as np
from numpy import float32, float64

from fmha_ref.arith.casts import Cast, NanRule, Overflow, Rounding, Rule, code_values, widen_bf16, widen_fp16
from fmha_ref.arith.formats import E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16, Format
from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator.state import M32
from fmha_ref.gpu.emulator.steps.lanewise import TO_BF16, TO_FP16, Table, narrowed


def _rules(form: Format, nan: NanRule | None = None, overflow: Overflow = Overflow.SATURATE) -> tuple[Rule, Rule]:
    return Cast(form, nan=nan).rule, Cast(form, nan=nan, overflow=overflow).rule


_FP16_TOWARD_ZERO = (Cast(FP16, Rounding.TRUNCATE).rule,) * 2
_FP8, _BF8, _FP8_FNUZ, _BF8_FNUZ = map(_rules, (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ))
_FP8_RDNA, _BF8_RDNA = (_rules(form, NanRule.NEGATIVE, Overflow.SATURATE_FINITE) for form in (E4M3, E5M2))
_E4M3, _E5M2, _E4M3_FNUZ, _E5M2_FNUZ = map(code_values, (E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ))


@inline
def _to_integer(x: np.floating, low: int, high: int) -> int:
    return int(min(max(float64(x), low), high)) if x == x else 0


@inline
def pack(a: float32, b: float32, rules: tuple[Rule, Rule], saturates: bool) -> np.integer:
    """Two codes, that of `a` in the low bits."""
    return narrowed(a, rules, saturates) | narrowed(b, rules, saturates) << rules[0].width


OPERATIONS: Table = {
    "cvt_f16_u16": ("hw", lambda a: float32(a)),
    "cvt_f16_i16": ("hs", lambda a: float32(a)),
    "cvt_f32_u32": ("fu", lambda a: float32(a)),
    "cvt_f32_i32": ("fi", lambda a: float32(a)),
    "cvt_f64_u32": ("du", lambda a: float64(a)),
    "cvt_f64_i32": ("di", lambda a: float64(a)),
    "cvt_u16_f16": ("wh", lambda a: _to_integer(a, 0, 0xFFFF)),
    "cvt_i16_f16": ("sh", lambda a: _to_integer(a, -(2**15), 2**15 - 1)),
    "cvt_u32_f32": ("uf", lambda a: _to_integer(a, 0, M32)),
    "cvt_i32_f32": ("if", lambda a: _to_integer(a, -(2**31), 2**31 - 1)),
    "cvt_u32_f64": ("ud", lambda a: _to_integer(a, 0, M32)),
    "cvt_i32_f64": ("id", lambda a: _to_integer(a, -(2**31), 2**31 - 1)),
    "cvt_flr_i32_f32": ("if", lambda a: _to_integer(np.floor(a), -(2**31), 2**31 - 1)),
    "cvt_f32_ubyte0": ("fu", lambda a: float32(a & 255)),
    "cvt_f32_ubyte1": ("fu", lambda a: float32(a >> 8 & 255)),
    "cvt_f32_ubyte2": ("fu", lambda a: float32(a >> 16 & 255)),
    "cvt_f32_ubyte3": ("fu", lambda a: float32(a >> 24)),
    "cvt_f64_f32": ("df", lambda a: float64(a)),
    "cvt_f32_f64": ("fd", lambda a: float32(a)),
    "cvt_f32_f16": ("rh", lambda a: a),
    "cvt_hi_f32_f16": ("ru", lambda a: widen_fp16(a >> 16)),
    "cvt_f16_f32": ("hf", lambda a: a),
    "cvt_f32_bf16": ("rw", lambda a: widen_bf16(a)),
    "cvt_bf16_f32": ("br", lambda a: a),
    "cvt_pkrtz_f16_f32": ("uff", lambda a, b: pack(a, b, _FP16_TOWARD_ZERO, False)),
    "cvt_pk_f16_f32": ("uff+", lambda a, b, saturates: pack(a, b, TO_FP16, saturates)),
    "cvt_pk_bf16_f32": ("urr+", lambda a, b, saturates: pack(a, b, TO_BF16, saturates)),
    # After a space: the instruction set's kind of 8-bit floats.
    "cvt_pk_fp8_f32 ocp": ("wrr+", lambda a, b, saturates: pack(a, b, _FP8, saturates)),
    "cvt_pk_bf8_f32 ocp": ("wrr+", lambda a, b, saturates: pack(a, b, _BF8, saturates)),
    "cvt_pk_fp8_f32 rdna": ("wrr+", lambda a, b, saturates: pack(a, b, _FP8_RDNA, saturates)),
    "cvt_pk_bf8_f32 rdna": ("wrr+", lambda a, b, saturates: pack(a, b, _BF8_RDNA, saturates)),
    "cvt_pk_fp8_f32 fnuz": ("wrr+", lambda a, b, saturates: pack(a, b, _FP8_FNUZ, saturates)),
    "cvt_pk_bf8_f32 fnuz": ("wrr+", lambda a, b, saturates: pack(a, b, _BF8_FNUZ, saturates)),
    "cvt_f32_fp8 ocp": ("ru", lambda a: _E4M3[a & 255]),
    "cvt_f32_bf8 ocp": ("ru", lambda a: _E5M2[a & 255]),
    "cvt_f32_fp8 fnuz": ("ru", lambda a: _E4M3_FNUZ[a & 255]),
    "cvt_f32_bf8 fnuz": ("ru", lambda a: _E5M2_FNUZ[a & 255]),
}
OPERATIONS |= {f"cvt_f32_{kind} rdna": OPERATIONS[f"cvt_f32_{kind} ocp"] for kind in ("fp8", "bf8")}
