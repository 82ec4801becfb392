"""v_exp_f32, v_log_f32 and v_rcp_f32, by any of `arith.special.FUNCTIONS`."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from fmha_ref.arith import special_amd, special_sm90
from fmha_ref.arith.exp2_lanes import amd_exp2
from fmha_ref.arith.scalar import bits, from_bits
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import (
    Handler,
    address_of,
    copy,
    floats_at,
    placeholder,
    row,
    specialise,
    stack,
    write_lanes,
)
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState

_VENDORS = {"amd": special_amd, "sm90": special_sm90}
_EXACT = {"exp2": np.exp2, "log2": np.log2, "rcp": np.reciprocal}
operation: Callable[[np.float32], float] = placeholder


def _apply(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Apply the function to the first y lanes of row a, into row d."""
    source = row(wave, step.a)
    out = stack(64)
    for lane in range(step.y):
        out[lane] = bits(np.float32(operation(from_bits(source[lane]))))
    write_lanes(row(wave, step.d), out, 0, -1 if step.y == 64 else (1 << step.y) - 1)
    return state.CONTINUE


@Handler
def _amd_exp2(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """The same for AMD's exp2, on whole vectors."""
    target = address_of(row(wave, step.d))
    copy(target, address_of(row(wave, step.a)), state.ROW_BYTES)
    amd_exp2(numba.carray(floats_at(target), step.y))
    return state.CONTINUE


@cache
def handler(functions: str, name: str) -> Handler:
    """The step for exp2, log2 or rcp, by one set of `arith.special.FUNCTIONS`."""
    if (functions, name) == ("amd", "exp2"):
        return _amd_exp2
    if functions in _VENDORS:
        scalar = getattr(_VENDORS[functions], f"{name}_scalar")
        return specialise(_apply, f"{functions}_{name}", lambda x: scalar(x))
    exact = _EXACT[name]
    return specialise(_apply, f"exact_{name}", lambda x: exact(np.float64(x)))
