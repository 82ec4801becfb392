"""Makes a workgroup's logged accesses take effect, in order. It also finds races, and reads of unwritten bytes."""

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator import global_order, state
from fmha_ref.gpu.emulator.native import Entry, address_of, bytes_at, copy, stack, wide
from fmha_ref.gpu.emulator.state import GroupState
from fmha_ref.gpu.emulator.steps.atomics import combine, set_value, value_at
from fmha_ref.gpu.emulator.steps.regions import PLAIN, access_at, find, move, region_at

_ACCESS_BYTES = state.ACCESS.itemsize


@inline
def _note_unwritten(group: GroupState, access: Entry, address: int, flags: int, size: int) -> None:
    """Log each run of these bytes whose flags are not set."""
    written = bytes_at(flags)
    start = 0
    while start < size and group.early_count < state.MAX_ACCESSES:
        end = start
        while end < size and not written[end]:
            end += 1
        if end > start:
            early = access_at(group.early_reads, group.early_count)
            copy(address_of(early), address_of(access), _ACCESS_BYTES)
            early.address = address + start
            early.size = end - start
            early.kind = state.LOAD + state.UNWRITTEN
            group.early_count += 1
        start = end + 1


@inline
def _land(group: GroupState, access: Entry) -> None:
    """Check an access region by region. A plain store takes effect too."""
    is_store = access.kind == state.STORE and access.operation == PLAIN
    done = 0
    while done < access.size:
        address = access.address + done
        region = region_at(group.regions, find(group, address))
        size = min(access.size - done, region.high - address)
        offset = address - region.low
        data = group.data + access.data + done if is_store else 0
        if region.written and access.kind != state.STORE:
            _note_unwritten(group, access, address, region.written + offset, size)
        if region.written and access.kind != state.LOAD:
            flags = bytes_at(region.written + offset)
            for byte in range(size):
                flags[byte] = 1
        if region.shadow:
            global_order.note_bytes(group, access, region, address, size, data)
        if is_store:
            copy(region.host + offset, data, size)
        done += size


@jit
def _apply_atomics(group: GroupState, access: Entry, data: int) -> None:
    size = wide(access.unit)
    cell = address_of(stack(2))
    region = region_at(group.regions, find(group, access.address))
    inside = access.address + access.size <= region.high
    for done in range(0, access.size, size):
        address = access.address + done
        host = region.host + address - region.low if inside else cell
        if not inside:
            move(group, address, size, cell, False)
        value = value_at(data + access.data + done, size)
        set_value(host, size, combine(wide(access.operation), size, value_at(host, size), value, 0, group.atomic_ftz))
        if not inside:
            move(group, address, size, cell, True)


@jit
def commit(group: GroupState) -> None:
    """Land the accesses that have been logged since the last call. The atomics of second passes are held back."""
    for index in range(group.committed, group.access_count):
        access = access_at(group.accesses, index)
        if access.kind & state.STOPPED:
            continue
        _land(group, access)
        if access.operation >= 0 and access.passes == 0:
            _apply_atomics(group, access, group.data)
        if access.order > state.CONCURRENT:
            global_order.synchronise(group, access)
        group.changes += access.kind != state.LOAD and access.operation >= PLAIN
    group.committed = group.access_count
    for storage in range(state.MAX_REGIONS):
        touched = group.touched[storage]
        group.touched[storage] = touched & ~state.PENDING | state.WRITTEN if touched & state.PENDING else touched


@jit
def apply_held(groups: np.ndarray, accesses: np.ndarray, data: np.ndarray) -> None:
    """Apply atomics that `commit` has held back. Any workgroup of the launch will do."""
    for access in accesses:
        _apply_atomics(groups[0], access, wide(data.ctypes.data))
