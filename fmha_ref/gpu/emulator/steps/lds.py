"""The workgroup's LDS, with the check for races, and each lane's scratch memory."""

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import (
    Entry,
    Handler,
    Pointer,
    bytes_at,
    halves_at,
    pair,
    records_of,
    row,
    wide,
    words_at,
)
from fmha_ref.gpu.emulator.state import LANES, M32, GroupState, StepArgs, WaveState

_touch, _race = records_of(state.TOUCH), records_of(state.RACE)
_EACH_BYTE = 0x0001_0001_0001_0001
_READS, _WRITES = 0, 1


@jit
def _report(group: GroupState, mark: int, touch: Entry, address: int) -> None:
    """Log a race, or count one more between the same two instructions. A mark is instruction << 5 | wave."""
    other = touch.last if touch.last & 31 != mark & 31 else touch.other
    for index in range(min(group.race_count + 1, state.MAX_RACES)):
        race = _race(group.races, index)
        if index == group.race_count:
            race.instruction, race.wave = mark >> 5, mark & 31
            race.other, race.other_wave = other >> 5, other & 31
            race.address, race.count = address, 0
            group.race_count += 1
        if race.instruction == mark >> 5 and race.other == other >> 5:
            race.count += 1
            return


@inline
def _unordered(touch: Entry, wave: WaveState) -> int:
    """The waves that touched the word, unless a barrier that this wave has passed orders them before it."""
    return touch.waves if touch.signals >= wave.waits else 0


@inline
def _note(touch: Entry, wave: WaveState, mine: int, mark: int) -> None:
    # Only the latest interval is kept. That can miss a race across a split barrier, and never invents one.
    if touch.signals <= wave.signals:
        touch.waves = mine | (touch.waves if touch.signals == wave.signals else 0)
        touch.other = touch.last if touch.last & 31 != mark & 31 else touch.other
        touch.signals, touch.last = wave.signals, mark


@inline
def _check(
    group: GroupState, wave: WaveState, step: StepArgs, address: int, size: int, side: int, changes: bool
) -> None:
    """An access within one word. A store that changes nothing, as when two waves store one value, is no race."""
    word = address >> 2
    mark = step.instruction << 5 | wave.number
    bytes_ = (_EACH_BYTE >> 64 - 16 * size) << 16 * (address & 3)
    mine = bytes_ << (wave.number & 15)
    others = bytes_ * 0xFFFF & ~mine
    writes = _touch(group.shadow, 2 * word + _WRITES)
    writers = _unordered(writes, wave)
    if writers & others and (changes if side == _WRITES else writers & mine != mine):
        _report(group, mark, writes, address)
    elif changes and _unordered(_touch(group.shadow, 2 * word + _READS), wave) & others:
        _report(group, mark, _touch(group.shadow, 2 * word + _READS), address)
    _note(_touch(group.shadow, 2 * word + side), wave, mine, mark)


@inline
def read_unit(group: GroupState, wave: WaveState, step: StepArgs, address: int, size: int) -> int:
    """Read 1, 2 or 4 bytes within one LDS word. Outside the allocation they read as zero."""
    if address >= group.lds_bytes:
        return 0
    if group.shadow:
        _check(group, wave, step, address, size, _READS, False)
    return wide(words_at(group.lds)[address >> 2]) >> 8 * (address & 3) & (1 << 8 * size) - 1


@inline
def write_unit(group: GroupState, wave: WaveState, step: StepArgs, address: int, size: int, value: int) -> None:
    """Write 1, 2 or 4 bytes within one LDS word. Outside the allocation nothing happens."""
    if address < group.lds_bytes:
        old = wide(words_at(group.lds)[address >> 2])
        place = 8 * (address & 3)
        new = old ^ (old ^ value << place) & (1 << 8 * size) - 1 << place
        if group.shadow:
            _check(group, wave, step, address, size, _WRITES, new != old)
        words_at(group.lds)[address >> 2] = new


@inline
def _byte_of(lanes: Pointer, lane: int, byte: int) -> int:
    return wide(lanes[(byte >> 2) * LANES + lane]) >> 8 * (byte & 3)


@inline
def _put_bytes(lanes: Pointer, lane: int, byte: int, value: int) -> None:
    """In ascending order: the first bytes of a register clear it."""
    index = (byte >> 2) * LANES + lane
    lanes[index] = (wide(lanes[index]) if byte & 3 else 0) | value << 8 * (byte & 3)


@Handler
def load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes a lane, from the LDS address in row a plus x, into the rows from d on."""
    addresses, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, state.EXEC)
    size = step.y
    for lane in range(LANES):
        if on >> lane & 1:
            address = wide(addresses[lane]) + step.x & M32
            if (address | size) & 3 == 0:
                for k in range(size >> 2):
                    data[k * LANES + lane] = read_unit(group, wave, step, address + 4 * k, 4)
            else:
                for byte in range(size):
                    _put_bytes(data, lane, byte, read_unit(group, wave, step, address + byte, 1))
    return state.CONTINUE


@Handler
def store(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Store y bytes a lane, from the rows from d on, at the LDS address in row a plus x."""
    addresses, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, state.EXEC)
    size = step.y
    for lane in range(LANES):
        if on >> lane & 1:
            address = wide(addresses[lane]) + step.x & M32
            either = address | size | 4
            unit = either & -either  # 4, 2 or 1: the most that divides both
            for byte in range(0, size, unit):
                write_unit(group, wave, step, address + byte, unit, _byte_of(data, lane, byte))
    return state.CONTINUE


@Handler
def scratch(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes of each lane's own memory, at row a plus x, into the rows from d on. With z, store them."""
    offsets, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, state.EXEC)
    size = step.y
    for lane in range(LANES):
        if on >> lane & 1:
            offset = wide(offsets[lane]) + step.x & M32
            if offset + size > group.scratch_bytes:
                group.trap = state.OUTSIDE_SCRATCH
                return state.TRAPPED
            host = wave.scratch + lane * group.scratch_bytes + offset
            for byte in range(0, size, 4):
                if not step.z:
                    data[(byte >> 2) * LANES + lane] = words_at(host + byte)[0] & (1 << 8 * min(size, 4)) - 1
                elif size == 1:
                    bytes_at(host)[0] = data[lane]
                elif size == 2:
                    halves_at(host)[0] = data[lane]
                else:
                    words_at(host + byte)[0] = data[(byte >> 2) * LANES + lane]
    return state.CONTINUE
