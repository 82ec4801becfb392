"""Steps that move values between lanes, and between the scalar and the vector registers."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import (
    Handler,
    address_of,
    bytes_at,
    copy,
    halves_at,
    pair,
    row,
    set_scalar,
    stack,
    wide,
    write_lanes,
)
from fmha_ref.gpu.emulator.state import LANES, ROW_BYTES, GroupState, StepArgs, WaveState


@Handler
def broadcast(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Every lane of row d becomes register a, ORed with x."""
    target, value = row(wave, step.d), np.uint32(pair(wave, step.a) | step.x)
    for lane in range(LANES):
        target[lane] = value
    return state.CONTINUE


@Handler
def fill(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Row d becomes the table at x."""
    copy(wave.vectors + ROW_BYTES * step.d, step.x, ROW_BYTES)
    return state.CONTINUE


@Handler
def spread(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Each lane of row d becomes its bit of pair a."""
    target, mask = row(wave, step.d), pair(wave, step.a)
    for lane in range(LANES):
        target[lane] = mask >> lane & 1
    return state.CONTINUE


@Handler
def ballot(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Set y scalar words at d to a bit for each lane of `mask` that is not zero in row a; with x = -1, that is zero."""
    flags = row(wave, step.a)
    mask = 0
    for lane in range(LANES):
        mask |= wide(flags[lane] != 0) << lane
    set_scalar(wave, step.d, (mask ^ step.x) & pair(wave, step.mask), step.y)
    return state.CONTINUE


@Handler
def read_lane(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Copy a lane of row a into register d: the one that register b names (up to x), or with y the first active one."""
    lane = trailing_zeros(pair(wave, state.EXEC)) if step.y else pair(wave, step.b)
    wave.s[step.d] = row(wave, step.a)[lane & step.x]
    return state.CONTINUE


@Handler
def write_lane(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Copy register a into the lane of row d that register b names. x is the last lane."""
    row(wave, step.d)[pair(wave, step.b) & step.x] = wave.s[step.a]
    return state.CONTINUE


@Handler
def gather(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Each lane of row d takes the lane of row a that row b names, or 0 if that is no lane, or is off in `mask`.

    VALID becomes the lanes that DPP writes: those of EXEC and x that found their source, or are in y.
    """
    source, index, target = row(wave, step.a), row(wave, step.b), row(wave, step.d)
    on = pair(wave, step.mask)
    valid = 0
    out = stack(64)
    for lane in range(LANES):
        other = wide(index[lane])
        found = on >> (other & 63) & (other < LANES)
        out[lane] = source[other & 63] & -found
        valid |= found << lane
    write_lanes(target, out, 0, -1)
    set_scalar(wave, state.VALID, (valid | step.y) & step.x & pair(wave, state.EXEC), 2)
    return state.CONTINUE


@Handler
def scatter(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Each lane that is on sends row a to the lane that row b names. The highest sender wins; with none, it is 0."""
    source = row(wave, step.a)
    index = row(wave, step.b)
    on = pair(wave, state.EXEC)
    out = stack(64)
    for lane in range(LANES):
        out[lane] = 0
    for lane in range(LANES):
        if on >> lane & 1:
            out[index[lane] & 63] = source[lane]
    write_lanes(row(wave, step.d), out, 0, on)
    return state.CONTINUE


@Handler
def rearrange(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Permute the elements, of z bits each, of y rows. Element i from row d on takes element x[i] from row a on."""
    source = wave.vectors + ROW_BYTES * step.a
    table = halves_at(step.x)
    out = stack(256)
    if step.z == 16:
        for i in range(step.y * ROW_BYTES // 2):
            halves_at(address_of(out))[i] = halves_at(source)[table[i]]
    elif step.z == 8:
        for i in range(step.y * ROW_BYTES):
            bytes_at(address_of(out))[i] = bytes_at(source)[table[i]]
    else:
        for i in range(step.y * ROW_BYTES):
            low, high = wide(table[2 * i]), wide(table[2 * i + 1])
            first, second = bytes_at(source)[low >> 1] >> 4 * (low & 1), bytes_at(source)[high >> 1] >> 4 * (high & 1)
            bytes_at(address_of(out))[i] = first & 15 | second << 4
    for k in range(step.y):
        write_lanes(row(wave, step.d + k), out, k * LANES, pair(wave, step.mask))
    return state.CONTINUE


@Handler
def move_relative(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Copy row a + (M0 & x) to row d + (M0 & y). Past the z rows that exist, it reads v0 and writes nothing."""
    index = wide(wave.s[state.M0])
    source, target = step.a + (index & step.x), step.d + (index & step.y)
    if target < step.z:
        values = row(wave, source if source < step.z else state.TEMPORARIES)
        write_lanes(row(wave, target), values, 0, pair(wave, state.EXEC))
    return state.CONTINUE
