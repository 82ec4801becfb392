"""Steps that move values between lanes, and between the scalar and the vector registers."""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fmha_ref.gpu.emulator.native import (
    Handler,
    Record,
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
)  # fmt: skip
from fmha_ref.gpu.emulator.state import CONTINUE, EXEC, LANES, ROW_BYTES, VALID


@Handler
def broadcast(group: Record, wave: Record, step: Record) -> int:
    """Every lane of row d becomes register a, ORed with x."""
    target, value = row(wave, step.d), np.uint32(pair(wave, step.a) | step.x)
    for lane in range(LANES):
        target[lane] = value
    return CONTINUE


@Handler
def fill(group: Record, wave: Record, step: Record) -> int:
    """Row d becomes the table at x."""
    copy(wave.vectors + ROW_BYTES * step.d, step.x, ROW_BYTES)
    return CONTINUE


@Handler
def spread(group: Record, wave: Record, step: Record) -> int:
    """Each lane of row d becomes its bit of pair a."""
    target, mask = row(wave, step.d), pair(wave, step.a)
    for lane in range(LANES):
        target[lane] = mask >> lane & 1
    return CONTINUE


@Handler
def ballot(group: Record, wave: Record, step: Record) -> int:
    """y words at d get a bit for each lane that is on and not zero in row a; with x = -1, that is zero."""
    flags, mask = row(wave, step.a), 0
    for lane in range(LANES):
        mask |= wide(flags[lane] != 0) << lane
    set_scalar(wave, step.d, (mask ^ step.x) & pair(wave, step.mask), step.y)
    return CONTINUE


@Handler
def read_lane(group: Record, wave: Record, step: Record) -> int:
    """Register d becomes one lane of row a: that of register b, or with y the first that is on. x is the last lane."""
    lane = trailing_zeros(pair(wave, EXEC)) if step.y else pair(wave, step.b)
    wave.s[step.d] = row(wave, step.a)[lane & step.x]
    return CONTINUE


@Handler
def write_lane(group: Record, wave: Record, step: Record) -> int:
    row(wave, step.d)[pair(wave, step.b) & step.x] = wave.s[step.a]
    return CONTINUE


@Handler
def gather(group: Record, wave: Record, step: Record) -> int:
    """Each lane of row d takes the lane of row a that row b names, or 0 if that is no lane, or is off in `mask`.

    VALID becomes the lanes that DPP writes: those of EXEC and x that found their source, or are in y.
    """
    source, index, target = row(wave, step.a), row(wave, step.b), row(wave, step.d)
    on, valid, out = pair(wave, step.mask), 0, stack(64)
    for lane in range(LANES):
        other = wide(index[lane])
        found = on >> (other & 63) & (other < LANES)
        out[lane] = source[other & 63] & -found
        valid |= found << lane
    write_lanes(target, out, 0, -1)
    set_scalar(wave, VALID, (valid | step.y) & step.x & pair(wave, EXEC), 2)
    return CONTINUE


@Handler
def scatter(group: Record, wave: Record, step: Record) -> int:
    """Each lane that is on sends row a to the lane that row b names. The highest sender wins; with none, it is 0."""
    source, index, on, out = row(wave, step.a), row(wave, step.b), pair(wave, EXEC), stack(64)
    for lane in range(LANES):
        out[lane] = 0
    for lane in range(LANES):
        if on >> lane & 1:
            out[index[lane] & 63] = source[lane]
    write_lanes(row(wave, step.d), out, 0, on)
    return CONTINUE


@Handler
def rearrange(group: Record, wave: Record, step: Record) -> int:
    """Element i of the y rows from d becomes element table[i] of those from a. The table is at x; z is the bytes."""
    source, table, out = wave.vectors + ROW_BYTES * step.a, halves_at(step.x), stack(256)
    if step.z == 2:
        for i in range(step.y * ROW_BYTES // 2):
            halves_at(address_of(out))[i] = halves_at(source)[table[i]]
    else:
        for i in range(step.y * ROW_BYTES):
            bytes_at(address_of(out))[i] = bytes_at(source)[table[i]]
    for k in range(step.y):
        write_lanes(row(wave, step.d + k), out, k * LANES, pair(wave, step.mask))
    return CONTINUE
