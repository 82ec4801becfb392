"""Branches, barriers, the float mode, and the step that records a register for whoever watches."""

from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.gpu.emulator.native import Handler, Record, longs_at, pair, records_of, row
from fmha_ref.gpu.emulator.state import (
    BLOCKED,
    CONTINUE,
    ENDED,
    EXEC,
    FLOAT_MODE,
    LANES,
    MAX_SAMPLES,
    NEEDS_TURN,
    NOT_DECODED,
    SAMPLE,
    SIGNALLED,
    TRAPPED,
    WILD_JUMP,
)  # fmt: skip

_sample = records_of(SAMPLE)
_ROUNDING, _FP16_OVERFLOW = 0xF, 1 << 23


@Handler
def nothing(group: Record, wave: Record, step: Record) -> int:
    return CONTINUE


@Handler
def end(group: Record, wave: Record, step: Record) -> int:
    return ENDED


@Handler
def refuse(group: Record, wave: Record, step: Record) -> int:
    group.trap = NOT_DECODED
    return TRAPPED


@Handler
def branch(group: Record, wave: Record, step: Record) -> int:
    """To step x, if whether the bits y of pair a hold a one is z."""
    if (pair(wave, step.a) & step.y != 0) == (step.z != 0):
        wave.pc = step.x
    return CONTINUE


@Handler
def jump(group: Record, wave: Record, step: Record) -> int:
    """To the address in pair a. The table at x has the step, or -1, for each of z dwords from address y."""
    offset = pair(wave, step.a) - step.y
    if offset & 3 or not 0 <= offset < 4 * step.z or longs_at(step.x)[offset >> 2] < 0:
        group.trap = WILD_JUMP
        return TRAPPED
    wave.pc = longs_at(step.x)[offset >> 2]
    return CONTINUE


@Handler
def signal(group: Record, wave: Record, step: Record) -> int:
    wave.signals += 1
    return SIGNALLED


@Handler
def wait(group: Record, wave: Record, step: Record) -> int:
    if group.arrived <= wave.waits:
        return BLOCKED
    wave.waits += 1
    return CONTINUE


@Handler
def set_mode(group: Record, wave: Record, step: Record) -> int:
    """The bits y of MODE, from register a shifted up by x."""
    mode = wave.mode & ~step.y | pair(wave, step.a) << step.x & step.y
    single, other = mode >> 4 & 3, mode >> 6 & 3
    if mode & (_ROUNDING | _FP16_OVERFLOW) or single == 1 or single == 2 or other != 3:
        group.trap = FLOAT_MODE
        return TRAPPED
    wave.mode, wave.flush_limit = mode, SMALLEST_NORMAL * (single == 0)
    return CONTINUE


@Handler
def get_mode(group: Record, wave: Record, step: Record) -> int:
    wave.s[step.d] = (wave.mode & step.y) >> step.x
    return CONTINUE


@Handler
def sample(group: Record, wave: Record, step: Record) -> int:
    """Keep row a, as register y of operand x."""
    if group.sample_count == MAX_SAMPLES:
        return NEEDS_TURN
    kept, values = _sample(group.samples, group.sample_count), row(wave, step.a)
    kept.instruction, kept.wave, kept.exec = step.instruction, wave.number, pair(wave, EXEC)
    kept.operand, kept.register = step.x, step.y
    for lane in range(LANES):
        kept.values[lane] = values[lane]
    group.sample_count += 1
    return CONTINUE
