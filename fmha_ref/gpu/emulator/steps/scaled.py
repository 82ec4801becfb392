"""The scaled conversions, with which an MX kernel casts P. They are the casts that the models use."""

from dataclasses import replace

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy import float32

from fmha_ref.arith.casts import Overflow, Rule, code_values, divide_by_scale
from fmha_ref.arith.formats import E2M1, E2M3, E4M3, E5M2
from fmha_ref.arith.jit import inline
from fmha_ref.arith.scaled_casts import SCALED_CASTS
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, pair, row
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.conversions import pack
from fmha_ref.gpu.emulator.steps.lanewise import Table

_FP8, _BF8, _FP6, _FP4 = (
    (SCALED_CASTS[form].rule, replace(SCALED_CASTS[form], overflow=Overflow.SATURATE).rule)
    for form in (E4M3, E5M2, E2M3, E2M1)
)
_E4M3, _E5M2, _E2M1 = map(code_values, (E4M3, E5M2, E2M1))


@inline
def _pack(a: float32, b: float32, scale: int, rules: tuple[Rule, Rule], saturates: bool) -> np.integer:
    """Only the exponent field of the scale counts. Its sign and its fraction are ignored."""
    byte = scale >> 23 & 255
    return pack(divide_by_scale(a, byte), divide_by_scale(b, byte), rules, saturates)


@inline
def _scaled(x: float32, scale: int) -> float32:
    byte = scale >> 23 & 255
    return float32(np.nan if byte == 255 else np.float64(x) * np.int64(byte + 1023 - 127 << 52).view(np.float64))


OPERATIONS: Table = {
    "cvt_scalef32_pk_fp8_f32": ("wffu+", lambda a, b, scale, saturates: _pack(a, b, scale, _FP8, saturates)),
    "cvt_scalef32_pk_bf8_f32": ("wffu+", lambda a, b, scale, saturates: _pack(a, b, scale, _BF8, saturates)),
    "cvt_scalef32_pk_fp6_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _FP6, False)),  # a sixteenth of 2xpk16
    "cvt_scalef32_pk_fp4_f32": ("wffu", lambda a, b, scale: _pack(a, b, scale, _FP4, False)),
    "cvt_scalef32_f32_fp8": ("ruu", lambda a, scale: _scaled(_E4M3[a & 255], scale)),
    "cvt_scalef32_f32_bf8": ("ruu", lambda a, scale: _scaled(_E5M2[a & 255], scale)),
    "cvt_scalef32_f32_fp4": ("ruu", lambda a, scale: _scaled(_E2M1[a & 15], scale)),
}


@Handler
def require_one_scale(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Trap unless the first y lanes of row a, where they are on, have the same scale in their low byte."""
    scales = row(wave, step.a)
    on = pair(wave, state.EXEC)
    for lane in range(step.y):
        if on >> lane & 1 and (scales[lane] ^ scales[trailing_zeros(on)]) & 255:
            group.trap = state.SCALES_DIFFER
            return state.TRAPPED
    return state.CONTINUE
