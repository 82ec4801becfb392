"""Whether two accesses to LDS are ordered.

An access is ordered before another wave's if its own wave waited for it, and a barrier followed. A wave's DS
instructions are ordered among themselves, but its copies between LDS and global memory need a wait. `WaveState.seen`
holds the result as a vector clock. A DS read needs no wait before a barrier: by LLVM's memory model LDS serves the DS
instructions of all waves in one order, and compiled kernels rely on that.

Each word keeps three *stamps*: of its last write, its last read, and the last read by another wave. That can miss a
hazard, and never invents one.
"""

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.vector import Array, Vec, traced, where
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import longs_at, wide
from fmha_ref.gpu.emulator.state import CLOCKS, LDS_ACCESSES, QUEUES, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.hazards import report

STAMPS = 3
_BLOCK = 4  # words. The shadow has their stamps of one kind together, then those of the next kind
# A stamp's fields, from its low bits up. The upper word is the ticket.
_CLOCK = CLOCKS - 1
_WAVE = CLOCKS - QUEUES
_BYTES_AT, _BYTES = 8, 15 << 8
_REPEATED = 1 << 12  # several waves wrote this value, so whichever of them reads it finds its own
_CONCURRENT = 1 << 13
_INSTRUCTION_AT = 14


@inline
def stamp_of(wave: WaveState, step: StepArgs, queue: int, order: int) -> int:
    """The stamp of the access under way, without its bytes. It is about to join that queue."""
    ticket = wide(wave.issued[queue]) + 1
    flags = _CONCURRENT * (order & state.CONCURRENT)
    return ticket << 32 | step.instruction << _INSTRUCTION_AT | flags | wave.number * QUEUES + queue


@inline
def with_bytes(stamp: int, address: int, size: int) -> int:
    """The stamp for 1, 2 or 4 bytes within one word."""
    return stamp | (1 << size) - 1 << _BYTES_AT + (address & 3)


@inline
def _clashes(wave: WaveState, stamp: int, earlier: int) -> bool:
    common = stamp & earlier
    is_unordered = earlier >> 32 > wave.seen[earlier & _CLOCK]
    return is_unordered and common & _BYTES != 0 and not common & _CONCURRENT


@inline
def _is_before_a_barrier(group: GroupState, wave: WaveState, earlier: int) -> bool:
    return earlier >> 32 <= group.issued_at[(wave.waits & 3) * CLOCKS + (earlier & _CLOCK)]


@inline
def _overtakes(group: GroupState, wave: WaveState, stamp: int, read: int) -> bool:
    """Whether a write may land before an earlier read is served."""
    if not _clashes(wave, stamp, read):
        return False
    return not (read % QUEUES == LDS_ACCESSES and _is_before_a_barrier(group, wave, read))


@jit
def _report(group: GroupState, wave: WaveState, address: int, stamp: int, earlier: int) -> None:
    clock = earlier & _CLOCK
    if clock // QUEUES != wave.number and not _is_before_a_barrier(group, wave, earlier):
        kind = state.LDS_RACE
    else:
        kind = state.LDS_NOT_RETIRED if clock % QUEUES == LDS_ACCESSES else state.LDS_NOT_READY
    later = (stamp & state.M32) >> _INSTRUCTION_AT, wave.number
    other = (earlier & state.M32) >> _INSTRUCTION_AT, clock // QUEUES
    report(group, kind, state.SHARED_BASE + address, later, other, 0)


@inline
def _cell(shadow: int, address: int) -> int:
    """Where the stamp of a word's last write lies."""
    return shadow + 8 * (STAMPS * (address >> 2 & -_BLOCK) + (address >> 2 & _BLOCK - 1))


@jit
def check_written(group: GroupState, wave: WaveState, shadow: int, address: int, stamp: int) -> None:
    """Report the use of a word that nothing has written."""
    if longs_at(_cell(shadow, address))[0] == 0 and address < group.lds_asked:
        party = (stamp & state.M32) >> _INSTRUCTION_AT, wave.number
        report(group, state.LDS_UNWRITTEN, state.SHARED_BASE + address, party, party, 0)


@traced
def _stamp_reads(words: str, cell: Vec, stamp: Vec) -> None:
    stamps = Array.at(cell, np.int64)
    last, other = (stamps.load(_BLOCK * kind, int(words)) for kind in (1, 2))
    stamps.store(2 * _BLOCK, where((last ^ stamp) & _WAVE != 0, last, other))
    stamps.store(_BLOCK, stamp.broadcast(int(words)))


@inline
def note_read(group: GroupState, wave: WaveState, shadow: int, address: int, words: int, stamp: int) -> None:
    """Check a read within one word, or of 2 or 4 words that are aligned to their size, and stamp it."""
    cell = _cell(shadow, address)
    checked = 0
    for word in range(words):
        written = longs_at(cell)[word]
        if written != checked and _clashes(wave, stamp, written) and not written & _REPEATED:
            _report(group, wave, address + 4 * word, stamp, written)
        checked = written
        if written == 0 and group.unwritten_lds:
            check_written(group, wave, shadow, address + 4 * word, stamp)
    if words == 4:
        _stamp_reads("4", cell, stamp)
    elif words == 2:
        _stamp_reads("2", cell, stamp)
    else:
        _stamp_reads("1", cell, stamp)


@inline
def note_write(group: GroupState, wave: WaveState, shadow: int, address: int, stamp: int, changes: bool) -> None:
    """Check a write within one word, and stamp it. One that changes nothing is no hazard."""
    stamps = longs_at(_cell(shadow, address))
    written, read, other_read = stamps[0], stamps[_BLOCK], stamps[2 * _BLOCK]
    overwrites = _clashes(wave, stamp, written) and (stamp ^ written) & _CLOCK != 0
    if not changes:
        stamp |= _REPEATED if overwrites else written & _REPEATED
    elif overwrites:
        _report(group, wave, address, stamp, written)
    elif _overtakes(group, wave, stamp, read):
        _report(group, wave, address, stamp, read)
    elif _overtakes(group, wave, stamp, other_read):
        _report(group, wave, address, stamp, other_read)
    stamps[0] = stamp


@inline
def synchronise(group: GroupState, wave: WaveState, order: int) -> None:
    """After an atomic, which hands on all that its wave has seen. A wave that reads its result has seen that too."""
    own = wave.number * QUEUES + LDS_ACCESSES
    for clock in range(group.wave_count * QUEUES):
        known = wave.issued[LDS_ACCESSES] + 1 if clock == own else wave.seen[clock]
        group.released[clock] = max(group.released[clock], known)
        if order & state.ACQUIRES:
            wave.seen[clock] = max(wave.seen[clock], group.released[clock])
