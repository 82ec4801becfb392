"""Branches, barriers, the float mode, and the step that records a register for whoever watches."""

from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, longs_at, pair, records_of, row
from fmha_ref.gpu.emulator.state import LANES, GroupState, StepArgs, WaveState

_sample = records_of(state.SAMPLE)
_ROUNDING, _FP16_OVERFLOW = 0xF, 1 << 23


@Handler
def nothing(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """An instruction that changes no value, such as a wait."""
    return state.CONTINUE


@Handler
def end(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """End the wave."""
    return state.ENDED


@Handler
def refuse(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Stop at an instruction that the emulator does not know."""
    group.trap = state.NOT_DECODED
    return state.TRAPPED


@Handler
def branch(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Test the bits y of pair a. Go to step x if any is set (z = 1), or if none is (z = 0)."""
    if (pair(wave, step.a) & step.y != 0) == (step.z != 0):
        wave.pc = step.x
    return state.CONTINUE


@Handler
def jump(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Go to the address in pair a. The table at x has the step, or -1, for each of z dwords from address y on."""
    offset = pair(wave, step.a) - step.y
    if offset & 3 or not 0 <= offset < 4 * step.z or longs_at(step.x)[offset >> 2] < 0:
        group.trap = state.WILD_JUMP
        return state.TRAPPED
    wave.pc = longs_at(step.x)[offset >> 2]
    return state.CONTINUE


@Handler
def signal(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Arrive at a barrier."""
    wave.signals += 1
    return state.SIGNALLED


@Handler
def wait(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Wait until every wave has arrived at the barrier."""
    if group.arrived <= wave.waits:
        return state.BLOCKED
    wave.waits += 1
    return state.CONTINUE


@Handler
def set_mode(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set the bits y of MODE from register a, shifted up by x."""
    mode = (wave.mode & ~step.y) | (pair(wave, step.a) << step.x & step.y)
    single = mode >> 4 & 3  # the denormal mode of float32: 0 flushes, and 3 keeps
    other = mode >> 6 & 3  # that of float16 and float64
    if mode & (_ROUNDING | _FP16_OVERFLOW) or single == 1 or single == 2 or other != 3:
        group.trap = state.FLOAT_MODE
        return state.TRAPPED
    wave.mode = mode
    wave.ftz = SMALLEST_NORMAL * (single == 0)
    return state.CONTINUE


@Handler
def get_mode(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Read the bits y of MODE into register d, shifted down by x."""
    wave.s[step.d] = (wave.mode & step.y) >> step.x
    return state.CONTINUE


@Handler
def sample(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Log row a, as register y of operand x of a watched instruction."""
    if group.sample_count == state.MAX_SAMPLES:
        return state.NEEDS_TURN
    kept = _sample(group.samples, group.sample_count)
    values = row(wave, step.a)
    kept.instruction = step.instruction
    kept.wave = wave.number
    kept.exec = pair(wave, state.EXEC)
    kept.operand, kept.register = step.x, step.y
    for lane in range(LANES):
        kept.values[lane] = values[lane]
    group.sample_count += 1
    return state.CONTINUE
