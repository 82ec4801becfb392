"""The books that show a missing wait.

Memory operations take effect as they are issued. But each joins a queue, and a load marks its destination. A wait
completes all but the newest entries of its queues. An instruction that uses a register which is still marked, in a lane
that is marked, lacks a wait. It goes on with the loaded value.

An operation does not count as complete because more have followed it than its counter can count. LLVM agrees.
"""

from numba.cpython.unsafe.numbers import trailing_zeros

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Entry, Handler, pair, records_of, wide
from fmha_ref.gpu.emulator.state import LDS_ACCESSES, QUEUES, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.hazards import report

# Registers that an instruction uses: some `bits` of one `word` of `WaveState.marked`, in the lanes of the pair `lanes`.
# A load's destination has a `queue`, whose earlier loads write the register first. Any other use has -1.
USE = state.record("word bits lanes halves queue")
_use, _mark = records_of(USE), records_of(state.MARK)


@inline
def _is_pending(wave: WaveState, mark: Entry) -> bool:
    return mark.ticket > wave.done[mark.queue] or mark.lds_ticket > wave.done[LDS_ACCESSES]


@jit
def _check_marks(group: GroupState, wave: WaveState, step: StepArgs, use: Entry) -> None:
    left = wave.marked[use.word] & use.bits
    reported = -1
    while left:
        bit = left & -left
        left ^= bit
        mark = _mark(wave.marks, 64 * use.word + trailing_zeros(bit))
        if not _is_pending(wave, mark):
            wave.marked[use.word] ^= bit
        elif mark.lanes & pair(wave, use.lanes) and mark.halves & use.halves and mark.queue != use.queue:
            load = wide(mark.instruction)
            if load != reported:
                parties = (step.instruction, wave.number), (load, wave.number)
                report(group, state.REGISTER_NOT_READY, mark.address, parties[0], parties[1], 0)
            reported = load


@Handler
def check(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Report the loads that have yet to write a register of the y USE records at x."""
    for index in range(step.y):
        use = _use(step.x, index)
        if wave.marked[use.word] & use.bits:
            _check_marks(group, wave, step, use)
    return state.CONTINUE


@Handler
def issue(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Join queue x, and with z LDS_ACCESSES too. Mark the halves c of y registers, from number d on, in `mask`."""
    wave.issued[step.x] += 1
    wave.issued[LDS_ACCESSES] += step.z
    lanes = pair(wave, step.mask)
    for register in range(step.d, step.d + step.y if lanes else 0):
        mark = _mark(wave.marks, register)
        mark.queue = step.x
        mark.ticket = wave.issued[step.x]
        mark.lds_ticket = wave.issued[LDS_ACCESSES] * step.z
        mark.lanes = lanes
        mark.halves = step.c
        mark.instruction = step.instruction
        mark.address = wave.first_address
        wave.marked[register >> 6] |= 1 << (register & 63)
    wave.first_address = 0
    return state.CONTINUE


@Handler
def complete(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Wait until at most y operations of queue x are outstanding."""
    wave.done[step.x] = max(wave.done[step.x], wave.issued[step.x] - step.y)
    own = wave.number * QUEUES + step.x
    wave.seen[own] = max(wave.seen[own], wave.done[step.x])
    return state.CONTINUE
