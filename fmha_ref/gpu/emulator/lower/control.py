"""Barriers, the MODE register, and instructions without an effect on values. Branches are in `program.py`."""

import re

from fmha_ref.gpu.emulator.lower.builder import StepBuilder, lowers
from fmha_ref.gpu.emulator.steps import control, scalar
from fmha_ref.gpu.emulator.syntax import Unsupported, operand

# Memory operations complete at issue, so waits, cache control and prefetches do nothing.
NO_EFFECT = re.compile(
    r"[sv]_nop|s_(waitcnt\w*|wait_\w+|setprio\w*|sleep|clause|delay_alu|version|prefetch_\w+|[id]cache_\w+|set_vgpr_msb)"
    r"|s_set_inst_prefetch_distance|(buffer|global)_(wbl2|wb|wbinv|inv|prefetch_b8)"
    r"|buffer_(wbinvl1(_vol)?|invl2|gl[01]_inv)"
)
_REGISTER_FIELD = re.compile(r"hwreg\(HW_REG_(?:WAVE_)?(\w+)(?:, (\d+), (\d+))?\)")


@lowers("s_endpgm")
def _end(b: StepBuilder) -> None:
    b.emit(control.end)


@lowers("s_barrier")
def _barrier(b: StepBuilder) -> None:
    b.emit(control.signal)
    b.emit(control.wait)


@lowers("s_barrier_(signal|wait)")
def _half_barrier(b: StepBuilder, half: str) -> None:
    if b.operands[0].kind != "constant" or b.operands[0].value() & 0xFFFF != 0xFFFF:
        raise Unsupported("a barrier other than the workgroup's")
    b.emit(control.signal if half == "signal" else control.wait)


@lowers("s_(round|denorm)_mode")
def _float_mode(b: StepBuilder, part: str) -> None:
    low = 0 if part == "round" else 4
    b.emit(control.set_mode, a=b.scalar(b.operands[0]), x=low, y=15 << low)


def hardware_register(b: StepBuilder, name: str, text: str) -> None:
    """s_getreg and s_setreg, whose operand has a syntax of its own."""
    found = _REGISTER_FIELD.search(text)
    if not found:
        raise Unsupported("this hardware register")
    low, width = int(found[2] or 0), int(found[3] or 32)
    other = operand(text.replace(found[0], "").strip(", "))
    mask = (1 << width) - 1 << low
    if found[1] == "MODE" and name.startswith("s_getreg"):
        b.emit(control.get_mode, d=b.scalar_result(other), x=low, y=mask)
    elif found[1] == "MODE":
        b.emit(control.set_mode, a=b.scalar(other), x=low, y=mask)
    elif found[1] == "IB_STS2" and name.startswith("s_getreg"):  # gfx1250 asks whether the launch has clusters
        b.emit(scalar.constant, d=b.scalar_result(other), x=0, y=1)
    elif found[1] != "SCHED_MODE" or name.startswith("s_getreg"):
        raise Unsupported("this hardware register")
