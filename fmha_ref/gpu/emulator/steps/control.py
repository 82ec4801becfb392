"""Branches, barriers, the float mode, and the step that records a register for whoever watches."""

from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, longs_at, pair, records_of, row, set_scalar
from fmha_ref.gpu.emulator.state import CLOCKS, LANES, QUEUES, GroupState, StepArgs, WaveState

_sample = records_of(state.SAMPLE)
_ROUNDING = 0xF


@Handler
def nothing(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """An instruction that changes no value, such as s_nop."""
    return state.CONTINUE


@Handler
def end(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """End the wave. All that it did is complete by the next barrier of the others."""
    first = (wave.signals + 1 & 3) * CLOCKS + wave.number * QUEUES
    for queue in range(QUEUES):
        group.done_at[first + queue] = state.NEVER_PENDING
    return state.ENDED


@Handler
def trap(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Stop the launch, for the reason x."""
    group.trap = step.x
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
    """Arrive at a barrier. It retires only the accesses that the wave has waited for."""
    wave.signals += 1
    first = (wave.signals & 3) * CLOCKS + wave.number * QUEUES
    for queue in range(QUEUES):
        group.issued_at[first + queue] = wave.issued[queue]
        group.done_at[first + queue] = wave.done[queue]
    return state.SIGNALLED


@Handler
def wait(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Wait until every wave has arrived at the barrier."""
    if group.arrived <= wave.waits:
        return state.BLOCKED
    wave.waits += 1
    first = (wave.waits & 3) * CLOCKS
    for clock in range(group.wave_count * QUEUES):
        wave.seen[clock] = max(wave.seen[clock], group.done_at[first + clock])
    return state.CONTINUE


@Handler
def set_mode(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set the bits y of MODE from register a, shifted up by x."""
    mode = (wave.mode & ~step.y) | (pair(wave, step.a) << step.x & step.y)
    single = mode >> 4 & 3  # the denormal mode of float32: 0 flushes, and 3 keeps
    other = mode >> 6 & 3  # that of float16 and float64
    if mode & _ROUNDING or single == 1 or single == 2 or other != 3:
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


@Handler
def clock(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set y scalar words at d to the workgroup's count of instructions, which stands in for the time."""
    set_scalar(wave, step.d, group.executed, step.y)
    return state.CONTINUE
