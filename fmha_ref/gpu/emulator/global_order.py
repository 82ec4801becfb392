"""Whether two accesses to global memory are ordered.

Within a workgroup a barrier orders them. Between workgroups, the first must then *release*, by an atomic or a store
that bypasses the caches. The second must then *acquire*, by an atomic that returns a value or a load that bypasses
them. It is not checked that both use the same address. Ordinary data may bypass the caches too, so what
several lanes store in a row is no flag.

Each word keeps two *stamps*: of its last write, and of one read. That can miss a race, and never invents one.
"""

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Entry, bytes_at, longs_at, records_of, wide
from fmha_ref.gpu.emulator.state import GroupState
from fmha_ref.gpu.emulator.steps.hazards import report

STAMPS = 2
# A stamp's fields, from its low bits up. The upper word is its SEGMENT.
_BYTES = 15
_REPEATED = 1 << 4  # several waves of the workgroup wrote this value, or read it with one instruction
_CONCURRENT = 1 << 5
_IN_A_ROW = 1 << 6
_INSTRUCTION_AT = 7
_history, _segments = records_of(state.HISTORY), records_of(state.SEGMENT)


@inline
def _segment(group: GroupState, number: int) -> Entry:
    return _segments(_history(group.history, 0).segments, number)


@inline
def _stamp_of(group: GroupState, access: Entry) -> int:
    """Without its bytes. A wave that has reached a barrier since its last access starts a segment."""
    number = wide(group.segments[access.wave])
    if number == 0 or _segment(group, number).signals != access.signals:
        history = _history(group.history, 0)
        number = history.count
        history.count += 1
        segment = _segment(group, number)
        segment.owner = group.identity
        segment.wave = access.wave
        segment.signals = access.signals
        group.segments[access.wave] = number
    is_in_a_row = access.kind == state.STORE and not access.order and access.size > state.LARGEST_FLAG
    flags = _CONCURRENT * (access.order & state.CONCURRENT) | _IN_A_ROW * is_in_a_row
    return number << 32 | wide(access.instruction) << _INSTRUCTION_AT | flags


@inline
def _is_own(group: GroupState, stamp: int) -> bool:
    return _segment(group, stamp >> 32).owner == group.identity


@inline
def _is_unordered(group: GroupState, access: Entry, earlier: int) -> bool:
    number = earlier >> 32
    if number == 0:
        return False
    segment = _segment(group, number)
    if segment.owner == group.identity:
        return segment.wave != access.wave and segment.signals >= access.waits
    return number >= min(_segment(group, segment.owner).released, group.acquired)


@inline
def _clashes(group: GroupState, access: Entry, stamp: int, earlier: int) -> bool:
    common = stamp & earlier
    return common & _BYTES != 0 and not common & _CONCURRENT and _is_unordered(group, access, earlier)


@jit
def _report(group: GroupState, access: Entry, address: int, earlier: int) -> None:
    segment = _segment(group, earlier >> 32)
    later = wide(access.instruction), wide(access.wave)
    other = (earlier & state.M32) >> _INSTRUCTION_AT, wide(segment.wave)
    report(group, state.GLOBAL_RACE, address, later, other, wide(segment.owner))


@inline
def _acquire(group: GroupState, written: int) -> None:
    """The write that is read has been released, though on some GPUs it looks like any other."""
    if written:
        writer = _segment(group, _segment(group, written >> 32).owner)
        writer.released = max(writer.released, (written >> 32) + 1)


@inline
def _note_read(group: GroupState, access: Entry, cell: int, address: int, stamp: int) -> None:
    stamps = longs_at(cell)
    written, read = stamps[0], stamps[1]
    is_own = read != 0 and _is_own(group, read)
    is_spare = False
    if group.spare_reads and is_own and ((stamp ^ read) & state.M32) >> _INSTRUCTION_AT == 0:
        is_spare = read & _REPEATED != 0 or _segment(group, read >> 32).wave != access.wave
    if _clashes(group, access, stamp, written) and not ((written & _REPEATED or is_spare) and _is_own(group, written)):
        _report(group, access, address, written)
    if is_own or not _is_unordered(group, access, read):
        stamps[1] = stamp | _REPEATED * is_spare


@inline
def _note_write(group: GroupState, access: Entry, cell: int, address: int, stamp: int, changes: bool) -> None:
    """A write that changes nothing is no race."""
    stamps = longs_at(cell)
    written, read = stamps[0], stamps[1]
    is_own = written != 0 and _is_own(group, written)
    if is_own:
        stamp |= written & _CONCURRENT  # a store may give back a lock that an atomic took
    overwrites = _clashes(group, access, stamp, written)
    if not changes:
        if is_own:
            stamp |= _REPEATED if overwrites else written & _REPEATED
    elif overwrites:
        _report(group, access, address, written)
    elif _clashes(group, access, stamp, read) and not (read & _REPEATED and _is_own(group, read)):
        _report(group, access, address, read)
    if not (is_own and stamp & ~written & _CONCURRENT):  # Others' atomics still race with a store before this atomic.
        stamps[0] = stamp


@inline
def note_bytes(group: GroupState, access: Entry, region: Entry, address: int, size: int, data: int) -> None:
    """Check the part of an access that lies in one region, and stamp it. `data` has a store's new bytes."""
    stamp = _stamp_of(group, access)
    end = address + size
    may_poll = access.kind == state.LOAD and access.order & state.ACQUIRES != 0
    while address < end:
        offset = address - region.low
        count = min(4 - (offset & 3), end - address)
        cell = region.shadow + 8 * STAMPS * (offset >> 2)
        with_bytes = stamp | (1 << count) - 1 << (offset & 3)
        is_poll = may_poll and not longs_at(cell)[0] & _IN_A_ROW
        if is_poll or (access.order & state.ACQUIRES and longs_at(cell)[0] & _CONCURRENT):
            _acquire(group, longs_at(cell)[0])
        if access.kind != state.LOAD:
            changes = data == 0
            for byte in range(count if data else 0):
                changes |= bytes_at(data)[byte] != bytes_at(region.host + offset)[byte]
            _note_write(group, access, cell, address, with_bytes, changes)
        elif not is_poll:
            _note_read(group, access, cell, address, with_bytes)
        address += count
        data += count if data else 0


@inline
def synchronise(group: GroupState, access: Entry) -> None:
    """After an access that acquires or releases."""
    now = _history(group.history, 0).count
    if access.order & state.ACQUIRES:
        group.acquired = now
    if access.order & state.RELEASES and access.kind != state.LOAD:
        _segment(group, group.identity).released = now
        group.segments[:] = 0
