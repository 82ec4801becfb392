"""Global memory instructions: one step forms each lane's address and bounds it, and the next moves the data."""

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator.native import Handler, Record, address_of, pair, row, stack, wide, words_at
from fmha_ref.gpu.emulator.state import (
    ATOMIC,
    BUFFER_KIND,
    CONTINUE,
    EXEC,
    LANES,
    LOAD,
    M32,
    MISALIGNED_ATOMIC,
    NEEDS_TURN,
    READ,
    STOPPED,
    STORE,
    TRAPPED,
    UNMAPPED,
    WRITTEN,
)  # fmt: skip
from fmha_ref.gpu.emulator.steps.regions import (
    COMPARE_AND_SWAP,
    PLAIN,
    combine,
    count_passes,
    find,
    has_room,
    note,
    read,
    region_at,
    write,
)  # fmt: skip

# The flags of `buffer_address`. The two lowest bits are the descriptor's format.
GFX9, GFX12, GFX1250, INDEXED, OFFSET_GIVEN, SOFFSET_UNCHECKED, WHOLE = 0, 1, 2, 4, 8, 16, 32
_NEVER = 1 << 62
_ENTRIES = 5 * LANES


@inline
def _descriptor(wave: Record, first: int, form: int) -> tuple[int, int, int, bool]:
    """Base, stride, record count, and whether it is of a kind that is modelled."""
    low, high = pair(wave, first), pair(wave, first + 2)
    if form == GFX1250:
        return low & (1 << 57) - 1, high >> 44 & 0x3FFF, low >> 57 & 127 | (high & (1 << 38) - 1) << 7, high >> 58 == 0
    plain = low >> 62 == 0 and high >> 55 & 1 == 0  # no swizzle, no ADD_TID
    if form == GFX12:
        plain &= high >> 60 == 3  # OOB_SELECT: raw
    bound = high >> 44 & 127 != 0  # format 0 is an unbound resource
    return low & (1 << 48) - 1, low >> 48 & 0x3FFF, high & M32 if bound else 0, plain or not bound


@Handler
def buffer_address(group: Record, wave: Record, step: Record) -> int:
    """y bytes through the descriptor at b, at row a (index, then offset), register c and x. z has the flags."""
    form, size, indexed = step.z & 3, step.y, step.z & INDEXED != 0
    base, stride, records, modelled = _descriptor(wave, step.b, form)
    if not modelled or (indexed and form != GFX9):
        group.trap = BUFFER_KIND
        return TRAPPED
    lanes, scalar = row(wave, step.a), pair(wave, step.c) & M32
    unit = size if step.z & WHOLE else min(size, 4)
    limit = records if step.z & SOFFSET_UNCHECKED else records - scalar
    wave.origin = base
    for lane in range(LANES):
        index = wide(lanes[lane]) if indexed else 0
        offset = (wide(lanes[lane + LANES * indexed]) if step.z & OFFSET_GIVEN else 0) + step.x
        offset &= -1 if form == GFX1250 else M32
        room = limit - offset
        if indexed and stride:
            room, offset = _NEVER if index < records else 0, index * stride + offset & M32
        elif form == GFX1250 and room < size:
            room -= 4  # a vector that crosses the end loses one more dword
        wave.address[lane] = base + scalar + offset
        wave.kept[lane] = size if room >= size else max(room, 0) & -unit
    return CONTINUE


@Handler
def flat_address(group: Record, wave: Record, step: Record) -> int:
    """y bytes at pair b, plus the 64 bits from row a, plus x."""
    lanes, base = row(wave, step.a), pair(wave, step.b)
    wave.origin = base
    for lane in range(LANES):
        wave.address[lane] = base + (wide(lanes[lane]) | wide(lanes[lane + LANES]) << 32) + step.x
        wave.kept[lane] = step.y
    return CONTINUE


@inline
def _note_lanes(group: Record, wave: Record, step: Record, kind: int) -> None:
    on, first = pair(wave, EXEC), group.access_count
    for lane in range(LANES):
        if on >> lane & 1:
            address, kept = wave.address[lane], wave.kept[lane]
            note(group, wave, step, first, address, kept, kind)
            note(group, wave, step, first, address + kept, step.y - kept, kind + STOPPED)


@Handler
def load(group: Record, wave: Record, step: Record) -> int:
    """y bytes a lane, to the rows from d."""
    if not has_room(group, _ENTRIES):
        return NEEDS_TURN
    on, data, words = pair(wave, EXEC), row(wave, step.d), stack(4)
    for lane in range(LANES):
        if on >> lane & 1:
            words[0] = words[1] = words[2] = words[3] = 0
            status = read(group, wave.address[lane], wave.kept[lane], address_of(words))
            if status != CONTINUE:
                return status
            for k in range(step.y + 3 >> 2):
                data[k * LANES + lane] = words[k]
    _note_lanes(group, wave, step, LOAD)
    count_passes(group, wave, step)
    return CONTINUE


@inline
def _misaligned(group: Record, wave: Record) -> bool:
    on = pair(wave, EXEC)
    for lane in range(LANES):
        if on >> lane & 1 and wave.kept[lane] and wave.address[lane] & 3:
            group.trap = MISALIGNED_ATOMIC
            return True
    return False


@Handler
def store(group: Record, wave: Record, step: Record) -> int:
    """y bytes a lane, from the rows from d. z is PLAIN, or the atomic."""
    if not has_room(group, _ENTRIES):
        return NEEDS_TURN
    if step.z != PLAIN and _misaligned(group, wave):
        return TRAPPED
    on, data, words, before = pair(wave, EXEC), row(wave, step.d), stack(4), group.write_count
    for lane in range(LANES):
        if on >> lane & 1:
            for k in range(step.y + 3 >> 2):
                words[k] = data[k * LANES + lane]
            status = write(group, wave, wave.address[lane], wave.kept[lane], address_of(words), step.z)
            if status != CONTINUE:
                group.write_count = before
                return status
    wave.adding |= step.z != PLAIN
    _note_lanes(group, wave, step, STORE if step.z == PLAIN else ATOMIC)
    return CONTINUE


@Handler
def exchange(group: Record, wave: Record, step: Record) -> int:
    """The atomic z of row a, returning the old words in row d. It acts at once, and so only in the workgroup's turn."""
    if not group.exclusive or group.write_count or not has_room(group, _ENTRIES):
        return NEEDS_TURN
    if _misaligned(group, wave):
        return TRAPPED
    on, values, returned = pair(wave, EXEC), row(wave, step.a), row(wave, step.d)
    for lane in range(LANES):
        if on >> lane & 1 and wave.kept[lane] and find(group, wave.address[lane]) < 0:
            return UNMAPPED
    for lane in range(LANES):
        if on >> lane & 1:
            old, value = 0, wide(values[lane])
            if wave.kept[lane]:
                index = find(group, wave.address[lane])
                region = region_at(group.regions, index)
                word = words_at(region.host + wave.address[lane] - region.low)
                group.touched[index] |= READ | WRITTEN
                old = wide(word[0])
                if step.z != COMPARE_AND_SWAP:
                    word[0] = combine(step.z, old, value, group.atomic_limit)
                elif old == values[lane + LANES]:
                    word[0] = value
            returned[lane] = old
    _note_lanes(group, wave, step, ATOMIC)
    return CONTINUE


@Handler
def scalar_load(group: Record, wave: Record, step: Record) -> int:
    """y bytes at pair a, plus register b, plus x, to the registers from d."""
    if not has_room(group, 1):
        return NEEDS_TURN
    words, address = stack(16), pair(wave, step.a) + (pair(wave, step.b) & M32) + step.x & -min(step.y, 4)
    words[0], wave.origin = 0, pair(wave, step.a)
    status = read(group, address, step.y, address_of(words))
    if status == CONTINUE:
        for k in range(step.y + 3 >> 2):
            wave.s[step.d + k] = words[k]
        note(group, wave, step, group.access_count, address, step.y, LOAD)
    return status
