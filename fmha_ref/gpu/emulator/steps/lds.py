"""The workgroup's LDS. Each step works on the lanes of its `mask`, at the address in row a plus x."""

from numba.cpython.unsafe.numbers import trailing_zeros

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, Pointer, pair, row, wide, words_at
from fmha_ref.gpu.emulator.state import LANES, LDS_ACCESSES, M32, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.atomics import SWAP, combine, lane_value, set_lane_value, set_value, value_at
from fmha_ref.gpu.emulator.steps.hazards import report
from fmha_ref.gpu.emulator.steps.lds_order import (
    check_written,
    note_read,
    note_write,
    stamp_of,
    synchronise,
    with_bytes,
)

TURNED_OFF = 2**31 - 2**20  # kernels turn a lane's access off with an address from here up
_NEGATIVE = 2**32 - 2**20  # from here up it is an index below 0


@inline
def _is_allocated(group: GroupState, wave: WaveState, step: StepArgs, address: int, size: int, stray: int) -> bool:
    """Report bytes beyond those that the launch asked for. The hardware may have allocated them all the same."""
    if group.lds_asked < address + size and not TURNED_OFF <= address < _NEGATIVE:
        party = step.instruction, wave.number
        report(group, stray, state.SHARED_BASE + address, party, party, 0)
    return address < group.lds_bytes


@jit
def read_unit(group: GroupState, wave: WaveState, step: StepArgs, stamp: int, address: int, size: int) -> int:
    """Read 1, 2 or 4 bytes within one LDS word. Outside the allocation they read as zero."""
    if not _is_allocated(group, wave, step, address, size, state.LDS_STRAY_READ):
        return 0
    if group.shadow:
        note_read(group, wave, group.shadow, address, 1, with_bytes(stamp, address, size))
    return wide(words_at(group.lds)[address >> 2]) >> 8 * (address & 3) & (1 << 8 * size) - 1


@jit
def write_unit(
    group: GroupState, wave: WaveState, step: StepArgs, stamp: int, address: int, size: int, value: int
) -> None:
    """Write 1, 2 or 4 bytes within one LDS word. Outside the allocation nothing happens."""
    if _is_allocated(group, wave, step, address, size, state.LDS_STRAY_WRITE):
        old = wide(words_at(group.lds)[address >> 2])
        place = 8 * (address & 3)
        new = old ^ (old ^ value << place) & (1 << 8 * size) - 1 << place
        if group.shadow:
            note_write(group, wave, group.shadow, address, with_bytes(stamp, address, size), new != old)
        words_at(group.lds)[address >> 2] = new


@inline
def _unit(address: int, size: int) -> int:
    """4, 2 or 1: the most that divides both."""
    either = address | size | 4
    return either & -either


@inline
def _put_bytes(lanes: Pointer, lane: int, byte: int, value: int) -> None:
    """In ascending order: the first bytes of a register clear it."""
    index = (byte >> 2) * LANES + lane
    lanes[index] = (wide(lanes[index]) if byte & 3 else 0) | value << 8 * (byte & 3)


@inline
def _note_first_lane(wave: WaveState, step: StepArgs, on: int) -> None:
    if on:
        wave.first_address = state.SHARED_BASE + (wide(row(wave, step.a)[trailing_zeros(on)]) + step.x & M32)


@inline
def _load_words(group: GroupState, wave: WaveState, step: StepArgs, stamp: int, words: int) -> int:
    """`read_unit` for the lanes whose 1, 2 or 4 words are aligned and in range. Returns the other lanes."""
    addresses, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, step.mask)
    offset = step.x
    lds, shadow, last = words_at(group.lds), group.shadow, group.lds_asked - 4 * words
    others = 0
    while on:
        lane = trailing_zeros(on)
        on &= on - 1
        address = wide(addresses[lane]) + offset & M32
        if address & 4 * words - 1 or address > last:
            others |= 1 << lane
            continue
        if shadow:
            note_read(group, wave, shadow, address, words, stamp)
        for k in range(words):
            data[k * LANES + lane] = lds[(address >> 2) + k]
    return others


@Handler
def load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes a lane into the rows from d on. The access is in queue z, and has the order c."""
    on = pair(wave, step.mask)
    size = step.y
    stamp = stamp_of(wave, step, step.z, step.c)
    _note_first_lane(wave, step, on)
    if size == 16:
        on = _load_words(group, wave, step, with_bytes(stamp, 0, 4), 4)
    elif size == 8:
        on = _load_words(group, wave, step, with_bytes(stamp, 0, 4), 2)
    elif size == 4:
        on = _load_words(group, wave, step, with_bytes(stamp, 0, 4), 1)
    for lane in range(LANES if on else 0):
        if on >> lane & 1:
            address = wide(row(wave, step.a)[lane]) + step.x & M32
            unit = _unit(address, size)
            for byte in range(0, size, unit):
                _put_bytes(row(wave, step.d), lane, byte, read_unit(group, wave, step, stamp, address + byte, unit))
    return state.CONTINUE


@Handler
def store(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Store y bytes a lane from the rows from d on. The access is in queue z."""
    addresses, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, step.mask)
    offset, size = step.x, step.y
    lds, shadow, last = words_at(group.lds), group.shadow, group.lds_asked - size
    stamp = stamp_of(wave, step, step.z, 0)
    whole = with_bytes(stamp, 0, 4)
    for lane in range(LANES):
        if on >> lane & 1:
            address = wide(addresses[lane]) + offset & M32
            if (address | size) & 3 == 0 and address <= last and shadow:  # `write_unit`, for whole words in range
                for k in range(size >> 2):
                    word = data[k * LANES + lane]
                    note_write(group, wave, shadow, address + 4 * k, whole, word != lds[(address >> 2) + k])
                    lds[(address >> 2) + k] = word
            else:
                unit = _unit(address, size)
                for byte in range(0, size, unit):
                    value = wide(data[(byte >> 2) * LANES + lane]) >> 8 * (byte & 3)
                    write_unit(group, wave, step, stamp, address + byte, unit, value)
    return state.CONTINUE


@Handler
def atomic(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Apply atomic z of y bytes, with the order c. The old value goes to row d.

    The operand is in the rows from b on. For a compare-and-swap, what it expects follows.
    """
    addresses, operands, returned = row(wave, step.a), row(wave, step.b), row(wave, step.d)
    on = pair(wave, step.mask)
    size = step.y
    expectations = row(wave, step.b + size // 4)
    stamp = with_bytes(stamp_of(wave, step, LDS_ACCESSES, step.c), 0, 4)
    _note_first_lane(wave, step, on)
    if on:
        synchronise(group, wave, step.c)
    for lane in range(LANES):
        if on >> lane & 1:
            address = wide(addresses[lane]) + step.x & M32
            if address & size - 1:
                group.trap = state.MISALIGNED_ATOMIC
                return state.TRAPPED
            old = 0
            if _is_allocated(group, wave, step, address, size, state.LDS_STRAY_WRITE):
                old = value_at(group.lds + address, size)
                value, expected = lane_value(operands, lane, size), lane_value(expectations, lane, size)
                set_value(group.lds + address, size, combine(step.z, size, old, value, expected, wave.ftz))
                for byte in range(0, size if group.shadow else 0, 4):
                    if step.z != SWAP:
                        check_written(group, wave, group.shadow, address + byte, stamp)
                    note_write(group, wave, group.shadow, address + byte, stamp, True)
            set_lane_value(returned, lane, size, old)
    return state.CONTINUE
