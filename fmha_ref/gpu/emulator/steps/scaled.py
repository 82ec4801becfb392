"""gfx950's scaled conversions, with which an MX kernel casts P. They are the casts that the models use."""

import numpy as np
from numpy import float32

from fmha_ref.arith.casts import Rule, divide_by_scale, encode_scalar
from fmha_ref.arith.formats import E2M1, E2M3, E4M3, E5M2
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scaled_casts import SCALED_CASTS
from fmha_ref.gpu.emulator.steps.lanewise import Table

_FP8, _BF8, _FP6, _FP4 = (SCALED_CASTS[form].rule for form in (E4M3, E5M2, E2M3, E2M1))


@inline
def _pack(a: float32, b: float32, scale: int, rule: Rule) -> np.integer:
    """Only the exponent field of the scale counts. Its sign and its fraction are ignored."""
    byte = scale >> 23 & 255
    low = np.int64(encode_scalar(divide_by_scale(a, byte), rule))
    high = np.int64(encode_scalar(divide_by_scale(b, byte), rule))
    return low | high << rule.width


OPERATIONS: Table = {
    "cvt_scalef32_pk_fp8_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _FP8)),
    "cvt_scalef32_pk_bf8_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _BF8)),
    "cvt_scalef32_pk_fp6_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _FP6)),  # a sixteenth of 2xpk16
    "cvt_scalef32_pk_fp4_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _FP4)),
}
