"""Global memory as one workgroup sees it.

Loads read the host's bytes. Stores and atomics go to a log that is committed in the workgroup's turn, so that
workgroups can run side by side. A workgroup that needs its own writes waits for that turn.
"""

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Entry, copy, records_of
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState

PLAIN, APPLIED = -1, -2  # the `operation` of a store, and of an atomic that has taken effect
_LONGEST_LAP = 256  # reads
region_at, access_at = records_of(state.REGION), records_of(state.ACCESS)


@inline
def has_room(group: GroupState, entries: int, data: int) -> bool:
    """Whether the log can take so many more entries and bytes."""
    return group.access_count + entries <= state.MAX_ACCESSES and group.data_count + data <= state.MAX_DATA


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


@jit
def reach(group: GroupState, address: int, size: int, target: int) -> int:
    """Copy bytes of global memory to `target` on the host. With 0 for it, get ready to write them. Returns a status."""
    done = 0
    while done < size:
        index = find(group, address + done)
        if index < 0:
            return state.UNMAPPED
        region = region_at(group.regions, index)
        part = min(size - done, region.high - address - done)
        if not target:
            group.touched[region.storage] |= state.PENDING
        elif group.touched[region.storage] & state.PENDING:
            return state.NEEDS_TURN
        else:
            group.touched[region.storage] |= state.READ
            copy(target + done, region.host + address + done - region.low, part)
        done += part
    return state.CONTINUE


@jit
def move(group: GroupState, address: int, size: int, cell: int, to_memory: bool) -> None:
    """Copy an atomic's bytes, which are mapped, to or from `cell` on the host. They may straddle two regions."""
    while size > 0:
        region = region_at(group.regions, find(group, address))
        part = min(size, region.high - address)
        host = region.host + address - region.low
        copy(host if to_memory else cell, cell if to_memory else host, part)
        address, size, cell = address + part, size - part, cell + part


@inline
def note(group: GroupState, wave: WaveState, step: StepArgs, address: int, size: int, kind: int) -> Entry:
    """Log an access, as a plain one. What it writes is to follow in the log's data."""
    entry = access_at(group.accesses, group.access_count)
    entry.address = address
    entry.size = size
    entry.origin = wave.origin
    entry.kind = kind
    entry.instruction = step.instruction
    entry.data = group.data_count
    entry.operation = PLAIN
    entry.order = entry.passes = 0
    entry.wave = wave.number
    entry.signals = wave.signals
    entry.waits = wave.waits
    group.access_count += 1
    return entry


@inline
def count_passes(group: GroupState, wave: WaveState, step: StepArgs) -> None:
    """After a load, see if it starts a pass. Its instruction is remembered, as a later address may be out of range."""
    if wave.pass_load == step.instruction + 1 or group.pass_low <= wave.origin < group.pass_high:
        wave.passes = wave.passes + wave.adding
        wave.adding = 0
        wave.pass_load = wave.pass_load or step.instruction + 1


@inline
def polls(group: GroupState, wave: WaveState, address: int) -> int:
    """After a read: POLLING if the wave keeps reading the same addresses without a write, and else CONTINUE.

    A *lap* runs from one read of the anchor to the next, and its *trail* is the sum of its addresses.
    """
    wave.trail += address
    wave.reads += 1
    if address == wave.anchor and wave.trail == wave.last_trail:
        wave.laps += 1
        wave.reads = 0
    elif address == wave.anchor:
        wave.laps = 0
    if wave.reads >= _LONGEST_LAP:
        wave.anchor = address
        wave.reads = wave.laps = 0
    if address == wave.anchor:
        wave.last_trail = wave.trail
        wave.trail = 0
    if wave.laps < group.patience:
        return state.CONTINUE
    wave.laps = 0
    return state.POLLING
