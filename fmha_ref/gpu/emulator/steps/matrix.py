"""Matrix instructions: unpack both operands from their registers, and call a matrix core."""

from functools import partial

import numpy as np

from fmha_ref.arith.casts import widen_fp16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.matrix.entries import multiply_add
from fmha_ref.arith.scalar import bits
from fmha_ref.arith.vector import Array, Vec, fold, traced
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import (
    Entry,
    Handler,
    Pointer,
    address_of,
    bytes_at,
    copy,
    halves_at,
    records_of,
    row,
    stack,
    words_at,
)
from fmha_ref.gpu.emulator.state import LANES, GroupState, StepArgs, WaveState

# The lines of one k lie in consecutive lanes. For each k, `places` has the place in bits of line 0, from the first
# register. `scales` has the byte of each [block, line]. `values` is the table of a format of at most 8 bits, or one of
# the two numbers below.
FACTOR = state.record("places values scales")
# `rows` has the place in words of each row of C and D, from the first register.
SHAPE = state.record("core saturating_core lines depth rows c_is_constant")
_FACTORS_AT = SHAPE.itemsize
AS_BF16, AS_FP16 = 0, 1
_RUN = 16  # lanes that are moved together. A matrix has one or two runs of lines
_shape, _factor = records_of(SHAPE), records_of(FACTOR)


@traced
def _move_codes(places: Vec, registers: Vec, lines: Vec, depth: Vec, out: Vec) -> None:
    """Each element's bits go to the upper half of a word of out[k, line], where a bf16 is then its own float32."""
    source, target = Array.at(registers, np.uint32), Array.at(out, np.uint32)

    def one_run(line: Vec, k: Vec) -> None:
        place = Array.at(places, np.uint16)[k].to(np.uint32)
        first = (place >> 5).to(np.int64) + line
        both = source.load(first + LANES, _RUN), source.load(first, _RUN)  # six bits can straddle two registers
        target.store(k * lines + line, both[0].generic("fshr", both[1], place.broadcast(_RUN)) << 16)

    fold(0, lines, _RUN, lambda line: fold(0, depth, 1, partial(one_run, line)))


@inline
def _unpack(factor: Entry, registers: int, shape: Entry, out: Pointer) -> None:
    """Write an operand as float32 [k, line]."""
    _move_codes(factor.places, registers, shape.lines, shape.depth, address_of(out))
    table = factor.values
    if table == AS_FP16:
        for i in range(shape.lines * shape.depth):
            out[i] = bits(widen_fp16(np.int64(out[i] >> 16)))
    elif table != AS_BF16:
        for i in range(shape.lines * shape.depth):
            out[i] = words_at(table)[out[i] >> 16 & 255]


@inline
def _unpack_scales(factor: Entry, register: Pointer, count: int, out: Pointer) -> None:
    for i in range(count if factor.scales else 0):
        bytes_at(address_of(out))[i] = bytes_at(address_of(register))[halves_at(factor.scales)[i]]


@Handler
def multiply(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """d = c + a b, with the scales in rows y and z. At x are a SHAPE and two FACTORs. EXEC is ignored."""
    shape = _shape(step.x, 0)
    left, right = _factor(step.x + _FACTORS_AT, 0), _factor(step.x + _FACTORS_AT, 1)
    a, b = stack(2048), stack(2048)
    c = address_of(stack(1024))
    a_scales, b_scales = stack(16), stack(16)
    lines = shape.lines
    _unpack(left, address_of(row(wave, step.a)), shape, a)
    _unpack(right, address_of(row(wave, step.b)), shape, b)
    _unpack_scales(left, row(wave, step.y), lines * (shape.depth + 31 >> 5), a_scales)
    _unpack_scales(right, row(wave, step.z), lines * (shape.depth + 31 >> 5), b_scales)
    rows = halves_at(shape.rows)
    source = address_of(row(wave, step.c))
    stride = 0 if shape.c_is_constant else 4
    for column in range(0, lines, _RUN):
        for line in range(lines):
            copy(c + 4 * (line * lines + column), source + stride * (rows[line] + column), 4 * _RUN)
    core = shape.saturating_core if wave.mode & state.FP16_OVFL else shape.core
    multiply_add(
        core, address_of(a), address_of(b), c, lines, lines, shape.depth, address_of(a_scales), address_of(b_scales)
    )
    target = address_of(row(wave, step.d))
    for column in range(0, lines, _RUN):
        for line in range(lines):
            copy(target + 4 * (rows[line] + column), c + 4 * (line * lines + column), 4 * _RUN)
    return state.CONTINUE


@Handler
def require_equal_halves(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """Trap unless lanes 16 to 31 repeat lanes 0 to 15, in y rows from row a on."""
    for register in range(step.y):
        lanes = row(wave, step.a + register)
        for lane in range(16):
            if lanes[lane] != lanes[lane + 16]:
                group.trap = state.HALVES_DIFFER
                return state.TRAPPED
    return state.CONTINUE
