"""gfx1250's tensor instructions: a tile of one or two dimensions moves between global memory and LDS."""

from fmha_ref.arith.jit import inline
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import Handler, address_of, pair, stack, wide, words_at
from fmha_ref.gpu.emulator.state import GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.lds import read_unit, write_unit
from fmha_ref.gpu.emulator.steps.lds_order import stamp_of
from fmha_ref.gpu.emulator.steps.regions import count_passes, has_room, note, reach

_IMAGE = 2  # a descriptor's type. A kernel can clear it to cancel a prefetch
_MOST_UNITS = 1 << 17


@inline
def _field(wave: WaveState, first: int, low: int, width: int) -> int:
    return pair(wave, first + (low >> 5)) >> (low & 31) & (1 << width) - 1


@Handler
def transfer(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Move a tile to LDS, or with z from it, by the descriptor groups at a and b. A load out of range gives zeros."""
    if _field(wave, step.a, 126, 2) != _IMAGE:
        return state.CONTINUE
    start = _field(wave, step.a, 32, 32)  # in LDS
    base = _field(wave, step.a, 64, 57)  # in global memory
    element = 1 << _field(wave, step.b, 16, 2)  # in bytes, as are width, inside and stride
    width = _field(wave, step.b, 112, 16) * element
    height = _field(wave, step.b, 128, 16)
    inside = min(_field(wave, step.b, 48, 32) * element, width)  # the part of a row that lies in the tensor
    stride = _field(wave, step.b, 160, 48) * element
    rows_inside = _field(wave, step.b, 80, 32) if height else 1
    height = max(height, 1)
    unit = 4 if (start | width | inside) & 3 == 0 else 1
    gather_or_iterate = _field(wave, step.a, 0, 32) != 1 or _field(wave, step.b, 18, 2) != 0
    if gather_or_iterate or _field(wave, step.b, 144, 16) or width * height > _MOST_UNITS * unit // 2:
        group.trap = state.TENSOR_KIND
        return state.TRAPPED
    if not has_room(group, 2 * height, width * height + 4):
        return state.NEEDS_TURN
    interval = 3 + _field(wave, step.b, 22, 3)
    padding = 4 * (_field(wave, step.b, 25, 7) + 1) if _field(wave, step.b, 20, 1) and not step.z else 0
    word = stack(1)
    stamp = stamp_of(wave, step, state.TENSORS, 0)
    target = group.data + group.data_count
    for r in range(height):
        for byte in range(0, width, unit):
            place = r * width + byte
            held = r < rows_inside and byte < inside
            place += start + (place >> interval) * padding
            word[0] = 0
            status = reach(group, base + r * stride + byte, unit * held, 0 if step.z else address_of(word))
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
        kept = inside if r < rows_inside else 0
        if kept:
            note(group, wave, step, base + r * stride, kept, kind)
            group.data_count += kept * step.z
        if kept < width:
            note(group, wave, step, base + r * stride + kept, width - kept, kind + state.STOPPED)
    if not step.z:
        count_passes(group, wave, step)
    return state.CONTINUE
