"""Each lane's scratch memory, and the steps that send the lanes of one access to different kinds of memory."""

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, bytes_at, halves_at, pair, row, set_scalar, wide, words_at
from fmha_ref.gpu.emulator.state import LANES, M32, GroupState, StepArgs, WaveState

_LANE_IN_ADDRESS = 31 << 52  # gfx1250 puts the lane here in the flat address of scratch memory


@Handler
def access(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Load y bytes for each lane of `mask`, at row a plus x, into the rows from d on. With z, store them."""
    offsets, data = row(wave, step.a), row(wave, step.d)
    on = pair(wave, step.mask)
    size = step.y
    for lane in range(LANES if on else 0):
        if on >> lane & 1:
            offset = wide(offsets[lane]) + step.x & M32
            if offset + size > group.scratch_bytes:
                group.trap = state.OUTSIDE_SCRATCH
                return state.TRAPPED
            wave.first_address = state.PRIVATE_BASE + offset
            host = wave.scratch + lane * group.scratch_bytes + offset
            for byte in range(0, size, 4):
                if not step.z:
                    data[(byte >> 2) * LANES + lane] = words_at(host + byte)[0] & (1 << 8 * min(size, 4)) - 1
                elif size == 1:
                    bytes_at(host)[0] = data[lane]
                elif size == 2:
                    halves_at(host)[0] = data[lane]
                else:
                    words_at(host + byte)[0] = data[(byte >> 2) * LANES + lane]
    return state.CONTINUE


@Handler
def split_flat(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Sort the active lanes by the aperture of their address. Row d gets the offset within it."""
    offsets = row(wave, step.d)
    on = pair(wave, state.EXEC)
    in_lds = in_scratch = 0
    for lane in range(LANES):
        aperture = wave.address[lane] & ~M32
        in_lds |= wide(aperture == state.SHARED_BASE) << lane
        in_scratch |= wide(aperture & ~_LANE_IN_ADDRESS == state.PRIVATE_BASE) << lane
        offsets[lane] = wave.address[lane]
    set_scalar(wave, state.IN_GLOBAL, on & ~in_lds & ~in_scratch, 2)
    set_scalar(wave, state.IN_LDS, on & in_lds, 2)
    set_scalar(wave, state.IN_SCRATCH, on & in_scratch, 2)
    return state.CONTINUE


@Handler
def split_buffer(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """The same for a gfx90a buffer access, which goes to scratch memory if the descriptor at b is the wave's own.

    The offset is row a, plus x, plus register c. That register counts the bytes of all lanes together.
    """
    on = pair(wave, state.EXEC)
    is_scratch = pair(wave, step.b) & (1 << 48) - 1 == state.SCRATCH_BASE
    set_scalar(wave, state.IN_GLOBAL, 0 if is_scratch else on, 2)
    set_scalar(wave, state.IN_SCRATCH, on if is_scratch else 0, 2)
    if is_scratch:
        scalar = pair(wave, step.c) & M32
        if scalar % (4 * LANES):
            group.trap = state.BUFFER_KIND
            return state.TRAPPED
        lanes, offsets = row(wave, step.a), row(wave, step.d)
        for lane in range(LANES):
            offsets[lane] = lanes[lane] + step.x + scalar // LANES
    return state.CONTINUE


@Handler
def refuse_atomic(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Trap if a flat atomic has a lane IN_SCRATCH, where a GPU has no atomics."""
    group.trap = state.OUTSIDE_SCRATCH
    return state.TRAPPED if pair(wave, state.IN_SCRATCH) else state.CONTINUE
