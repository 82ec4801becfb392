"""Global memory instructions: one step forms each lane's address and bounds it, and the next moves the data.

Both work on the lanes of their `mask`.
"""

from numba.cpython.unsafe.numbers import trailing_zeros

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, address_of, pair, row, stack, wide, words_at
from fmha_ref.gpu.emulator.state import LANES, M32, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps import atomics, regions
from fmha_ref.gpu.emulator.steps.hazards import report

# The flags of `buffer_address`. The two lowest bits are the descriptor's format.
GFX9, GFX11, GFX1250, INDEXED, OFFSET_GIVEN, SOFFSET_UNCHECKED, WHOLE = 0, 1, 2, 4, 8, 16, 32
_NEVER = 1 << 62
_ENTRIES, _DATA = 2 * LANES, 16 * LANES  # the most that one instruction logs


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


@Handler
def buffer_address(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Form each lane's address of y bytes through the buffer descriptor at b, and check it against the bound.

    Row a has the lane's index and then its offset. Register c and x are added to the offset. z has the flags.
    """
    if not pair(wave, step.mask):
        return state.CONTINUE
    form = step.z & 3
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
    for lane in range(LANES):
        wave.address[lane] = base + (wide(lanes[lane]) | wide(lanes[lane + LANES]) << 32) + step.x
        wave.kept[lane] = step.y
    return state.CONTINUE


@jit
def _note_lanes(group: GroupState, wave: WaveState, step: StepArgs, on: int, kind: int, operation: int) -> None:
    """Log the lanes' accesses, with the order c. Neighbouring lanes whose bytes follow one another make one entry."""
    size = step.y
    logs_data = kind != state.LOAD and operation != regions.APPLIED
    while on:
        lane = trailing_zeros(on)
        on &= on - 1
        address, kept = wave.address[lane], wave.kept[lane]
        run = size
        while on and kept in (0, size):
            following = trailing_zeros(on)
            if wave.address[following] != address + run or wave.kept[following] != kept:
                break
            on &= on - 1
            run += size
        landing = run if kept == size else kept
        if landing:
            entry = regions.note(group, wave, step, address, landing, kind)
            is_data = kind == state.STORE and operation == regions.PLAIN and landing > state.LARGEST_FLAG
            entry.order = 0 if is_data else step.c
            entry.operation = operation
            entry.unit = size
            entry.passes = wave.passes if operation >= 0 else 0
            group.data_count += landing if logs_data else 0
        if landing < run:
            regions.note(group, wave, step, address + landing, run - landing, kind + state.STOPPED)


@Handler
def load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes a lane into the rows from d on, with the order c. Bytes that are out of range read as zero."""
    on = pair(wave, step.mask)
    if not on:
        return state.CONTINUE
    if not regions.has_room(group, _ENTRIES, 0):
        return state.NEEDS_TURN
    data = row(wave, step.d)
    size = step.y
    words = stack(4)
    low = high = to_host = 0  # of the region that the last lane read
    for lane in range(LANES):
        if on >> lane & 1:
            address, kept = wave.address[lane], wave.kept[lane]
            source = words_at(address + to_host)
            spare = -1
            if kept != size or not low <= address <= high - max(size, 4):
                source = words
                words[0] = words[1] = words[2] = words[3] = 0
                status = regions.reach(group, address, kept, address_of(words))
                if status != state.CONTINUE:
                    return status
                if kept:
                    region = regions.region_at(group.regions, group.recent)
                    low, high, to_host = region.low, region.high, region.host - region.low
            elif size < 4:
                spare = (1 << 8 * size) - 1
            for k in range(size + 3 >> 2):
                data[k * LANES + lane] = source[k] & spare
    _note_lanes(group, wave, step, on, state.LOAD, regions.PLAIN)
    regions.count_passes(group, wave, step)
    wave.first_address = wave.address[trailing_zeros(on)]
    return regions.polls(group, wave, wave.first_address)


@inline
def _prepare_writes(group: GroupState, wave: WaveState, on: int, alignment: int) -> int:
    """Map what the lanes are to write, and check its alignment. Returns a status."""
    if not regions.has_room(group, _ENTRIES, _DATA):
        return state.NEEDS_TURN
    low = high = 0
    for lane in range(LANES):
        address, kept = wave.address[lane], wave.kept[lane]
        if on >> lane & 1 and kept:
            if address & alignment - 1:
                group.trap = state.MISALIGNED_ATOMIC
                return state.TRAPPED
            if not low <= address <= high - kept:
                if regions.reach(group, address, kept, 0) != state.CONTINUE:
                    return state.UNMAPPED
                region = regions.region_at(group.regions, group.recent)
                low, high = region.low, region.high
    return state.CONTINUE


@inline
def _check_lanes(group: GroupState, wave: WaveState, step: StepArgs, on: int) -> None:
    """Report lanes that store different values to one address. Each is compared with the last of the same hash."""
    data = row(wave, step.d)
    last = stack(256)
    for slot in range(256):
        last[slot] = LANES
    for lane in range(LANES):
        if on >> lane & 1 and wave.kept[lane]:
            address = wave.address[lane]
            slot = address % 251
            other = wide(last[slot])
            last[slot] = lane
            if other < LANES and wave.address[other] == address:
                bits = (1 << 8 * min(step.y, 4)) - 1
                for k in range(step.y + 3 >> 2):
                    if (data[k * LANES + lane] ^ data[k * LANES + other]) & bits:
                        party = step.instruction, wave.number
                        report(group, state.LANES_COLLIDE, address, party, party, 0)
                        break


@Handler
def store(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Store y bytes a lane from the rows from d on, with the order c. z is PLAIN, or an atomic that returns nothing."""
    on = pair(wave, step.mask)
    if not on:
        return state.CONTINUE
    is_atomic = step.z != regions.PLAIN
    status = _prepare_writes(group, wave, on, step.y if is_atomic else 1)
    if status != state.CONTINUE:
        return status
    if not is_atomic and regions.region_at(group.regions, group.recent).shadow:
        _check_lanes(group, wave, step, on)
    data = row(wave, step.d)
    target = group.data + group.data_count
    for lane in range(LANES):
        if on >> lane & 1:
            for k in range(wave.kept[lane] + 3 >> 2):
                words_at(target)[k] = data[k * LANES + lane]
            target += wave.kept[lane]
    _note_lanes(group, wave, step, on, state.ATOMIC if is_atomic else state.STORE, step.z)
    wave.adding |= is_atomic
    wave.laps = 0
    return state.CONTINUE


@Handler
def exchange(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Apply atomic z of y bytes at once, with the order c. The old value goes to row d.

    The operand is in the rows from b on. For a compare-and-swap, what it expects follows. One that finds another value
    writes nothing, and is logged as a load.
    """
    on = pair(wave, step.mask)
    if not on:
        return state.CONTINUE
    if not group.exclusive or group.committed != group.access_count:
        return state.NEEDS_TURN
    size = step.y
    status = _prepare_writes(group, wave, on, size)
    if status != state.CONTINUE:
        return status
    operands, expectations, returned = row(wave, step.b), row(wave, step.b + size // 4), row(wave, step.d)
    changes = group.changes
    failed = 0
    cell = address_of(stack(2))
    for lane in range(LANES):
        if on >> lane & 1:
            old = 0
            if wave.kept[lane]:
                regions.move(group, wave.address[lane], size, cell, False)
                old = atomics.value_at(cell, size)
                value, expected = atomics.lane_value(operands, lane, size), atomics.lane_value(expectations, lane, size)
                new = atomics.combine(step.z, size, old, value, expected, group.atomic_ftz)
                atomics.set_value(cell, size, new)
                regions.move(group, wave.address[lane], size, cell, True)
                group.changes += new != old
                failed |= wide(step.z == atomics.COMPARE_AND_SWAP and old != expected) << lane
            atomics.set_lane_value(returned, lane, size, old)
    _note_lanes(
        group, wave, step, on & ~failed, state.STORE if step.z == atomics.SWAP else state.ATOMIC, regions.APPLIED
    )
    _note_lanes(group, wave, step, failed, state.LOAD, regions.PLAIN)
    wave.first_address = wave.address[trailing_zeros(on)]
    if group.changes != changes:
        wave.laps = 0
    return regions.polls(group, wave, wave.first_address)


@Handler
def scalar_load(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes, at pair a plus register b plus x, into the scalar registers from d on, with the order c.

    If z is not -1, a is a buffer descriptor of that format, beyond whose bound words read as zero.
    """
    if not regions.has_room(group, 1, 0):
        return state.NEEDS_TURN
    base = pair(wave, step.a)
    offset = (pair(wave, step.b) & M32) + step.x
    kept = step.y
    if step.z >= 0:
        base, stride, records, _ = _descriptor(wave, step.a, step.z)
        kept = min(kept, max(records * max(stride, 1) - offset, 0) & -min(kept, 4))
    address = base + offset & -min(step.y, 4)
    words = stack(16)
    for k in range(16):
        words[k] = 0
    wave.origin = base
    status = regions.reach(group, address, kept, address_of(words))
    if status != state.CONTINUE:
        return status
    for k in range(step.y + 3 >> 2):
        wave.s[step.d + k] = words[k]
    if kept:
        regions.note(group, wave, step, address, kept, state.LOAD).order = step.c
    wave.first_address = address
    return regions.polls(group, wave, address)
