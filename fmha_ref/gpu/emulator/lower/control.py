"""Barriers, waits, the MODE register, and instructions without an effect on values. Branches are in `program.py`."""

import re

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.lower.builder import StepBuilder, lowers
from fmha_ref.gpu.emulator.steps import control, scalar, waits
from fmha_ref.gpu.emulator.syntax import Unsupported, operand

# There are no caches and no timing. The waits here are for exports, images, the ALU and address translation.
NO_EFFECT = re.compile(
    r"[sv]_nop|s_(setprio\w*|sleep\w*|wakeup|clause|delay_alu|version|prefetch_\w+|[id]cache_\w+|set_vgpr_msb)"
    r"|s_set_inst_prefetch_distance|s_set_gpr_idx_off|(buffer|global|flat)_prefetch_b8|s_ttracedata\w*"
    r"|s_(wait_|waitcnt_)(expcnt|samplecnt|bvhcnt|xcnt|alu|depctr|event)|buffer_gl[01]_inv"
)
_IGNORED_MESSAGES = ("sendmsg(MSG_DEALLOC_VGPRS)", "sendmsg(MSG_INTERRUPT)")
_REGISTER_FIELD = re.compile(r"hwreg\(HW_REG_(?:WAVE_)?(\w+)(?:, (\d+), (\d+))?\)")


@lowers("s_endpgm")
def _end(b: StepBuilder) -> None:
    b.emit(control.end)


@lowers("s_trap|s_sethalt")
def _trap(b: StepBuilder) -> None:
    b.emit(control.trap, x=state.TRAP_INSTRUCTION)


@lowers(r"(?:buffer|global)_(wbl2|wb|wbinv|inv|invl2|wbinvl1|wbinvl1_vol)")
def _cache_control(b: StepBuilder, name: str) -> None:
    b.issue(b.isa.store_queue if name.startswith("wb") else state.VECTOR_LOADS)


@lowers("s_mem(?:real)?time")
def _clock(b: StepBuilder) -> None:
    b.emit(control.clock, d=b.scalar_result(b.operands[0]), y=b.operands[0].count)
    b.issue(state.SCALAR_LOADS, b.operands[0])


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


def wait(b: StepBuilder, name: str, text: str) -> None:
    """s_waitcnt and its successors, each of which has a syntax of its own."""
    counters = re.findall(r"[a-z]+cnt", name.removeprefix("s_waitcnt"))
    if name == "s_wait_idle" or (name == "s_waitcnt" and "vmcnt" not in b.isa.counters):  # gfx12 ignores its operand
        limits = dict.fromkeys(b.isa.counters, 0)
    elif not counters:  # A field that the text leaves out holds its largest number, and the compiler counts on that.
        stated = {counter: int(limit) for counter, limit in re.findall(r"(vmcnt|lgkmcnt)\((\d+)\)", text)}
        limits = {"vmcnt": 63, "lgkmcnt": b.isa.largest_lgkmcnt} | stated
    elif len(counters) == 2:
        limits = dict(zip(counters, divmod(int(text, 0) & 0x3F3F, 256), strict=True))
    else:
        limits = {counters[0]: int(text.removeprefix("null, "), 0)}
    for counter, limit in limits.items():
        for queue in b.isa.counters[counter]:
            if queue != state.SCALAR_LOADS or limit == 0:  # Scalar loads return in any order.
                b.emit(waits.complete, x=queue, y=limit)


def message(b: StepBuilder, text: str) -> None:
    """s_sendmsg, and its form that returns a value."""
    destination, _, kind = text.rpartition(", ")
    if kind == "sendmsg(MSG_RTN_GET_REALTIME)":
        b.operands = [operand(destination)]
        _clock(b)
    elif kind == "sendmsg(MSG_RTN_GET_DOORBELL)":  # only gfx11's way to trap asks for it
        _trap(b)
    elif kind not in _IGNORED_MESSAGES:
        raise Unsupported("this message")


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
