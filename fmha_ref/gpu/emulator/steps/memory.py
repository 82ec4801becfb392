"""Global memory instructions: one step forms each lane's address and bounds it, and the next moves the data."""

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, address_of, copy, pair, row, stack, wide, words_at
from fmha_ref.gpu.emulator.state import LANES, M32, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps import regions

# The flags of `buffer_address`. The two lowest bits are the descriptor's format.
GFX9, GFX11, GFX1250, INDEXED, OFFSET_GIVEN, SOFFSET_UNCHECKED, WHOLE = 0, 1, 2, 4, 8, 16, 32
_NEVER = 1 << 62
_ENTRIES = 5 * LANES


@inline
def _descriptor(wave: WaveState, first: int, form: int) -> tuple[int, int, int, bool]:
    """Base, stride, record count, and whether it is of a kind that is modelled."""
    low, high = pair(wave, first), pair(wave, first + 2)
    if form == GFX1250:
        records = low >> 57 & 127 | (high & (1 << 38) - 1) << 7  # 45 bits, across both pairs
        return low & (1 << 57) - 1, high >> 44 & 0x3FFF, records, high >> 58 == 0
    plain = low >> 62 == 0 and high >> 55 & 1 == 0  # no swizzle, no ADD_TID
    if form == GFX11:
        plain &= high >> 60 == 3  # OOB_SELECT: raw
    bound = high >> 44 & 127 != 0  # format 0 is an unbound resource
    return low & (1 << 48) - 1, low >> 48 & 0x3FFF, high & M32 if bound else 0, plain or not bound


@inline
def _is_scratch(wave: WaveState, first: int) -> bool:
    """Whether this is the descriptor of scratch memory that a gfx90a wave is given: swizzled, with ADD_TID."""
    low, high = pair(wave, first), pair(wave, first + 2)
    return low & (1 << 48) - 1 == state.SCRATCH_BASE and low < 0 and high >> 55 & 1 == 1


@inline
def _scratch_address(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """`buffer_address` for scratch memory. The scalar offset counts the bytes of all lanes together."""
    scalar = pair(wave, step.c) & M32
    if step.z & (INDEXED | WHOLE) or scalar % (4 * LANES):
        group.trap = state.BUFFER_KIND
        return state.TRAPPED
    lanes = row(wave, step.a)
    on = pair(wave, state.EXEC)
    for lane in range(LANES):
        offset = (wide(lanes[lane]) if step.z & OFFSET_GIVEN else 0) + step.x + scalar // LANES & M32
        if on >> lane & 1 and offset + step.y > group.scratch_bytes:
            group.trap = state.OUTSIDE_SCRATCH
            return state.TRAPPED
        wave.address[lane] = wave.scratch + lane * group.scratch_bytes + offset
    return state.CONTINUE


@Handler
def buffer_address(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Form each lane's address of y bytes through the buffer descriptor at b, and check it against the bound.

    Row a has the lane's index and then its offset. Register c and x are added to the offset. z has the flags.
    """
    form = step.z & 3
    wave.private = form == GFX9 and _is_scratch(wave, step.b)
    if wave.private:
        return _scratch_address(group, wave, step)
    size = step.y
    indexed = step.z & INDEXED != 0
    base, stride, records, modelled = _descriptor(wave, step.b, form)
    if not modelled or (indexed and form != GFX9):
        group.trap = state.BUFFER_KIND
        return state.TRAPPED
    lanes = row(wave, step.a)
    scalar = pair(wave, step.c) & M32
    unit = size if step.z & WHOLE else min(size, 4)
    limit = records if step.z & SOFFSET_UNCHECKED else records - scalar
    wave.origin = base
    for lane in range(LANES):
        index = wide(lanes[lane]) if indexed else 0
        offset = (wide(lanes[lane + LANES * indexed]) if step.z & OFFSET_GIVEN else 0) + step.x
        offset &= -1 if form == GFX1250 else M32
        room = limit - offset
        if indexed and stride:
            room = _NEVER if index < records else 0
            offset = index * stride + offset & M32
        elif form == GFX1250 and room < size:
            room -= 4  # a vector that crosses the end loses one more dword
        wave.address[lane] = base + scalar + offset
        wave.kept[lane] = size if room >= size else max(room, 0) & -unit
    return state.CONTINUE


@Handler
def flat_address(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Form each lane's address of y bytes: pair b, plus the 64 bits from row a on, plus x."""
    lanes, base = row(wave, step.a), pair(wave, step.b)
    wave.origin = base
    wave.private = 0
    for lane in range(LANES):
        wave.address[lane] = base + (wide(lanes[lane]) | wide(lanes[lane + LANES]) << 32) + step.x
        wave.kept[lane] = step.y
    return state.CONTINUE


@inline
def _note_lanes(group: GroupState, wave: WaveState, step: StepArgs, on: int, kind: int) -> None:
    first = group.access_count
    for lane in range(LANES):
        if on >> lane & 1:
            address, kept = wave.address[lane], wave.kept[lane]
            regions.note(group, wave, step, first, address, kept, kind)
            regions.note(group, wave, step, first, address + kept, step.y - kept, kind + state.STOPPED)


@Handler
def load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes a lane into the rows from d on. Bytes that are out of range read as zero."""
    if not regions.has_room(group, _ENTRIES):
        return state.NEEDS_TURN
    on = pair(wave, state.EXEC)
    data = row(wave, step.d)
    words = stack(4)
    for lane in range(LANES):
        if on >> lane & 1:
            words[0] = words[1] = words[2] = words[3] = 0
            if wave.private:
                copy(address_of(words), wave.address[lane], step.y)
            else:
                status = regions.read(group, wave.address[lane], wave.kept[lane], address_of(words))
                if status != state.CONTINUE:
                    return status
            for k in range(step.y + 3 >> 2):
                data[k * LANES + lane] = words[k]
    if not wave.private:
        _note_lanes(group, wave, step, on, state.LOAD)
        regions.count_passes(group, wave, step)
    return state.CONTINUE


@inline
def _misaligned(group: GroupState, wave: WaveState) -> bool:
    on = pair(wave, state.EXEC)
    for lane in range(LANES):
        if on >> lane & 1 and wave.kept[lane] and wave.address[lane] & 3:
            group.trap = state.MISALIGNED_ATOMIC
            return True
    return False


@Handler
def store(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Store y bytes a lane from the rows from d on. z is PLAIN, or the index of an atomic that returns nothing."""
    if not regions.has_room(group, _ENTRIES):
        return state.NEEDS_TURN
    if step.z != regions.PLAIN and _misaligned(group, wave):
        return state.TRAPPED
    on = pair(wave, state.EXEC)
    data = row(wave, step.d)
    words = stack(4)
    before = group.write_count
    for lane in range(LANES):
        if on >> lane & 1:
            for k in range(step.y + 3 >> 2):
                words[k] = data[k * LANES + lane]
            if wave.private:
                copy(wave.address[lane], address_of(words), step.y)
                continue
            status = regions.write(group, wave, wave.address[lane], wave.kept[lane], address_of(words), step.z)
            if status != state.CONTINUE:
                group.write_count = before
                return status
    if not wave.private:
        wave.adding |= step.z != regions.PLAIN
        _note_lanes(group, wave, step, on, state.STORE if step.z == regions.PLAIN else state.ATOMIC)
    return state.CONTINUE


@Handler
def exchange(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Apply atomic z with row a, and return the old words in row d. It needs all earlier writes to have landed.

    A compare-and-swap that finds another word than it expects writes nothing, and is logged as a load.
    """
    if not group.exclusive or group.write_count or not regions.has_room(group, _ENTRIES):
        return state.NEEDS_TURN
    if _misaligned(group, wave):
        return state.TRAPPED
    on = pair(wave, state.EXEC)
    values = row(wave, step.a)
    returned = row(wave, step.d)
    for lane in range(LANES):
        if on >> lane & 1 and wave.kept[lane] and regions.find(group, wave.address[lane]) < 0:
            return state.UNMAPPED
    failed = 0
    for lane in range(LANES):
        if on >> lane & 1:
            old, value = 0, wide(values[lane])
            if wave.kept[lane]:
                index = regions.find(group, wave.address[lane])
                region = regions.region_at(group.regions, index)
                word = words_at(region.host + wave.address[lane] - region.low)
                group.touched[index] |= state.READ | state.WRITTEN
                old = wide(word[0])
                if step.z != regions.COMPARE_AND_SWAP:
                    word[0] = regions.combine(step.z, old, value, group.atomic_ftz)
                elif old == values[lane + LANES]:
                    word[0] = value
                else:
                    failed |= 1 << lane
            returned[lane] = old
    _note_lanes(group, wave, step, on & ~failed, state.ATOMIC)
    _note_lanes(group, wave, step, failed, state.LOAD)
    return state.CONTINUE


@Handler
def scalar_load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes, at pair a plus register b plus x, into the scalar registers from d on."""
    if not regions.has_room(group, 1):
        return state.NEEDS_TURN
    words = stack(16)
    address = pair(wave, step.a) + (pair(wave, step.b) & M32) + step.x & -min(step.y, 4)
    words[0] = 0
    wave.origin = pair(wave, step.a)
    status = regions.read(group, address, step.y, address_of(words))
    if status == state.CONTINUE:
        for k in range(step.y + 3 >> 2):
            wave.s[step.d + k] = words[k]
        regions.note(group, wave, step, group.access_count, address, step.y, state.LOAD)
    return status
