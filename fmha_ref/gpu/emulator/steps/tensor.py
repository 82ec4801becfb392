"""gfx1250's tensor instructions: a tile of up to five dimensions moves between global memory and LDS."""

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, address_of, pair, stack, wide, words_at
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.lds import read_unit, write_unit
from fmha_ref.gpu.emulator.steps.lds_order import stamp_of
from fmha_ref.gpu.emulator.steps.regions import count_passes, has_room, note, reach

_IMAGE = 2  # a descriptor's type. A kernel can clear it to cancel a prefetch
_MOST_ROWS, _MOST_BYTES = 1 << 16, 1 << 20
Axis = tuple[int, int, int]  # the tile's size, the tensor's, and the stride in elements


@inline
def _field(wave: WaveState, first: int, low: int, width: int) -> int:
    return pair(wave, first + (low >> 5)) >> (low & 31) & (1 << width) - 1


@inline
def _outer_axes(wave: WaveState, step: StepArgs) -> tuple[Axis, Axis, Axis, Axis]:
    """Dimensions 1 to 4. One that the tile lacks has the size 0."""
    first = _field(wave, step.b, 128, 16), _field(wave, step.b, 80, 32), _field(wave, step.b, 160, 48)
    if step.c < 0:
        return first, (0, 0, 0), (0, 0, 0), (0, 0, 0)
    second = _field(wave, step.b, 144, 16), _field(wave, step.c, 0, 32), _field(wave, step.b, 208, 48)
    third = _field(wave, step.c, 112, 16), _field(wave, step.c, 32, 32), _field(wave, step.c, 64, 48)
    if step.d < 0:
        return first, second, third, (0, 0, 0)
    return (
        first,
        second,
        third,
        (_field(wave, step.d, 80, 16), _field(wave, step.d, 48, 32), _field(wave, step.d, 0, 48)),
    )


@inline
def _row_of(axes: tuple[Axis, Axis, Axis, Axis], number: int) -> tuple[int, bool]:
    """The offset in elements of a tile's row, and whether it lies in the tensor."""
    offset = 0
    is_inside = True
    for size, extent, stride in axes:
        if size:
            offset += number % size * stride
            is_inside &= number % size < extent
            number //= size
    return offset, is_inside


@Handler
def transfer(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Move a tile to LDS, or with z from it. A load out of range gives zeros.

    The groups of its descriptor are at a, b, c and d. The last two may be -1.
    """
    if _field(wave, step.a, 126, 2) != _IMAGE or _field(wave, step.a, 0, 2) == 0:
        return state.CONTINUE
    start = _field(wave, step.a, 32, 32)  # in LDS
    base = _field(wave, step.a, 64, 57)  # in global memory
    element = 1 << _field(wave, step.b, 16, 2)  # in bytes, as are width and inside
    width = _field(wave, step.b, 112, 16) * element
    inside = min(_field(wave, step.b, 48, 32) * element, width)  # the part of a row that lies in the tensor
    axes = _outer_axes(wave, step)
    height = 1
    for size, _, _ in axes:
        height = min(height * max(size, 1), _MOST_ROWS + 1)
    unit = 4 if (start | width | inside) & 3 == 0 else 1
    gather_or_iterate = _field(wave, step.a, 0, 32) != 1 or _field(wave, step.b, 18, 2) != 0
    lacks_a_group = step.c < 0 and _field(wave, step.b, 144, 16) != 0
    if gather_or_iterate or lacks_a_group or height > _MOST_ROWS or width * height > _MOST_BYTES:
        group.trap = state.TENSOR_KIND
        return state.TRAPPED
    if not has_room(group, 2 * height, width * height):
        return state.NEEDS_TURN
    interval = 3 + _field(wave, step.b, 22, 3)
    padding = 4 * (_field(wave, step.b, 25, 7) + 1) if _field(wave, step.b, 20, 1) and not step.z else 0
    word = stack(1)
    stamp = stamp_of(wave, step, state.TENSORS, 0)
    target = group.data + group.data_count
    for r in range(height):
        offset, is_inside = _row_of(axes, r)
        for byte in range(0, width, unit):
            place = r * width + byte
            held = is_inside and byte < inside
            place += start + (place >> interval) * padding
            word[0] = 0
            status = reach(group, base + offset * element + byte, unit * held, 0 if step.z else address_of(word))
            if status != state.CONTINUE:
                return status
            if not step.z:
                write_unit(group, wave, step, stamp, place, unit, wide(word[0]))
            elif held:
                words_at(target)[0] = read_unit(group, wave, step, stamp, place, unit)
                target += unit
    wave.origin = base
    kind = state.STORE if step.z else state.LOAD
    for r in range(height):
        offset, is_inside = _row_of(axes, r)
        address = base + offset * element
        kept = inside if is_inside else 0
        if kept:
            note(group, wave, step, address, kept, kind)
            group.data_count += kept * step.z
        if kept < width:
            note(group, wave, step, address + kept, width - kept, kind + state.STOPPED)
    if not step.z:
        count_passes(group, wave, step)
    return state.CONTINUE
