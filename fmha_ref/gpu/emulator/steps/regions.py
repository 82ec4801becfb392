"""Global memory as one workgroup sees it.

Loads read the host's bytes. Stores and atomics go to a log that is committed in the workgroup's turn, so that
workgroups can run side by side. A workgroup that needs its own writes waits for that turn.
"""

import numpy as np

from fmha_ref.arith.casts import Cast, encode_scalar, widen_bf16, widen_fp16
from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import bits, from_bits
from fmha_ref.atomics.adds import add_float32
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import address_of, copy, records_of, wide, words_at
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState

_FLOAT_ATOMICS = ("add_f32", "pk_add_bf16", "pk_add_f16")
ATOMICS = (*_FLOAT_ATOMICS, "add", "sub", "and", "or", "xor", "umin", "umax", "smin", "smax", "swap")
PLAIN, COMPARE_AND_SWAP = -1, len(ATOMICS)
_DATA = state.WRITE.fields["data"][1]  # type: ignore[index]
_BF16, _FP16 = Cast(BF16).rule, Cast(FP16).rule
region_at, _access, _write = records_of(state.REGION), records_of(state.ACCESS), records_of(state.WRITE)


@inline
def has_room(group: GroupState, entries: int) -> bool:
    """Whether both logs can take so many more entries."""
    return group.access_count + entries <= state.MAX_ACCESSES and group.write_count + entries <= state.MAX_WRITES


@inline
def find(group: GroupState, address: int) -> int:
    """The region that holds an address, or -1. The table ends at an empty one."""
    recent = region_at(group.regions, group.recent)
    if recent.low <= address < recent.high:
        return group.recent
    for index in range(state.MAX_REGIONS):
        region = region_at(group.regions, index)
        if region.high == 0:
            break
        if region.low <= address < region.high:
            group.recent = index
            return index
    group.wanted = address
    return -1


@inline
def note(group: GroupState, wave: WaveState, step: StepArgs, first: int, address: int, size: int, kind: int) -> None:
    """Log an access. It extends the last entry if that is this instruction's (from `first` on) and ends here."""
    if size == 0:
        return
    if group.access_count > first:
        last = _access(group.accesses, group.access_count - 1)
        if last.kind == kind and last.address + last.size == address:
            last.size += size
            return
    entry = _access(group.accesses, group.access_count)
    entry.address = address
    entry.size = size
    entry.origin = wave.origin
    entry.kind, entry.instruction = kind, step.instruction
    group.access_count += 1


@inline
def count_passes(group: GroupState, wave: WaveState, step: StepArgs) -> None:
    """After a load, see if it starts a pass. Its instruction is remembered, as a later address may be out of range."""
    if wave.pass_load == step.instruction + 1 or group.pass_low <= wave.origin < group.pass_high:
        wave.passes = wave.passes + wave.adding
        wave.adding = 0
        wave.pass_load = wave.pass_load or step.instruction + 1


@inline
def read(group: GroupState, address: int, size: int, target: int) -> int:
    """Copy bytes of global memory to a host address. Returns a status."""
    while size > 0:
        index = find(group, address)
        if index < 0:
            return state.UNMAPPED
        if group.touched[index] & state.PENDING:
            return state.NEEDS_TURN
        group.touched[index] |= state.READ
        region = region_at(group.regions, index)
        part = min(size, region.high - address)
        copy(target, region.host + address - region.low, part)
        address, size, target = address + part, size - part, target + part
    return state.CONTINUE


@inline
def write(group: GroupState, wave: WaveState, address: int, size: int, source: int, operation: int) -> int:
    """Log a store or an atomic of at most 16 bytes. That takes up to five entries, as a region has a word or more."""
    while size > 0:
        index = find(group, address)
        if index < 0:
            return state.UNMAPPED
        group.touched[index] |= state.PENDING
        region = region_at(group.regions, index)
        entry = _write(group.writes, group.write_count)
        part = min(size, region.high - address)
        entry.host = region.host + address - region.low
        entry.size = part
        entry.operation = operation
        entry.passes = 0 if operation == PLAIN else wave.passes
        copy(address_of(entry) + _DATA, source, part)
        group.write_count += 1
        address, size, source = address + part, size - part, source + part
    return state.CONTINUE


@inline
def combine(operation: int, old: int, value: int, ftz: np.float32) -> int:
    """What the atomic of that index in ATOMICS leaves in memory."""
    if operation == 0:
        return int(bits(add_float32(from_bits(old), from_bits(value), ftz, np.float32(0))))
    if operation <= 2:
        word = 0
        for place in range(0, 32, 16):
            a, b = old >> place, value >> place
            total = widen_bf16(a) + widen_bf16(b) if operation == 1 else widen_fp16(a) + widen_fp16(b)
            word |= wide(encode_scalar(total, _BF16 if operation == 1 else _FP16)) << place
        return word
    low, high = (old, value) if np.int32(old) < np.int32(value) else (value, old)
    results = old + value, old - value, old & value, old | value, old ^ value, min(old, value), max(old, value)
    return (*results, low, high, value)[operation - 3]


@jit
def commit(writes: np.ndarray, ftz: np.float32) -> None:
    """Carry out logged stores and atomics, in order."""
    for entry in writes:
        if entry.operation == PLAIN:
            copy(entry.host, address_of(entry) + _DATA, entry.size)
        else:
            word = words_at(entry.host)
            value = wide(words_at(address_of(entry) + _DATA)[0])
            word[0] = combine(entry.operation, wide(word[0]), value, ftz)
