"""Matrix instructions: unpack both operands from their registers, and call a matrix core."""

import numpy as np

from fmha_ref.arith.casts import widen_bf16, widen_fp16
from fmha_ref.arith.jit import inline
from fmha_ref.arith.matrix.entries import multiply_add
from fmha_ref.arith.scalar import bits, fma, from_bits
from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.native import (
    Entry,
    Handler,
    Pointer,
    address_of,
    bytes_at,
    halves_at,
    pointer_to,
    records_of,
    row,
    stack,
)
from fmha_ref.gpu.emulator.state import LANES, GroupState, StepArgs, WaveState

# `places` has the place in bits of each element [k, line], from the first register; `scales`, the byte of each
# [block, line]. `values` is the table of a format of at most 8 bits, or one of the two numbers below.
FACTOR = state.record("places values scales")
SHAPE = state.record("core lines depth lanes registers c_stride")
_FACTORS_AT = SHAPE.itemsize
AS_BF16, AS_FP16 = 0, 1
_shape, _factor, _floats_at = records_of(SHAPE), records_of(FACTOR), pointer_to(np.float32)


@inline
def _unpack(factor: Entry, registers: Pointer, count: int, out: Pointer) -> None:
    places = halves_at(factor.places)
    halves = halves_at(address_of(registers))
    values = _floats_at(address_of(out))
    if factor.values == AS_BF16:
        for i in range(count):
            values[i] = widen_bf16(halves[places[i] >> 4])
    elif factor.values == AS_FP16:
        for i in range(count):
            out[i] = halves[places[i] >> 4]
        for i in range(count):
            values[i] = widen_fp16(np.int64(out[i]))
    else:
        for i in range(count):
            word = places[i] >> 5
            both = np.int64(registers[word]) | np.int64(registers[word + LANES]) << 32  # six bits can straddle two
            values[i] = _floats_at(factor.values)[both >> (places[i] & 31) & 255]


@inline
def _unpack_scales(factor: Entry, register: Pointer, count: int, out: Pointer) -> None:
    for i in range(count if factor.scales else 0):
        bytes_at(address_of(out))[i] = bytes_at(address_of(register))[halves_at(factor.scales)[i]]


@Handler
def multiply(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """d = c + a b, with the scales in rows y and z. At x are a SHAPE and two FACTORs. EXEC is ignored."""
    shape = _shape(step.x, 0)
    left, right = _factor(step.x + _FACTORS_AT, 0), _factor(step.x + _FACTORS_AT, 1)
    a, b, c = stack(2048), stack(2048), stack(1024)
    a_scales, b_scales = stack(16), stack(16)
    _unpack(left, row(wave, step.a), shape.lines * shape.depth, a)
    _unpack(right, row(wave, step.b), shape.lines * shape.depth, b)
    _unpack_scales(left, row(wave, step.y), shape.lines * (shape.depth + 31 >> 5), a_scales)
    _unpack_scales(right, row(wave, step.z), shape.lines * (shape.depth + 31 >> 5), b_scales)
    for register in range(shape.registers):
        lanes = row(wave, step.c + register * shape.c_stride)
        for lane in range(LANES):  # in wave32 the next register overwrites the upper half
            c[register * shape.lanes + lane] = lanes[lane]
    multiply_add(
        shape.core, address_of(a), address_of(b), address_of(c), shape.lines, shape.lines, shape.depth,
        address_of(a_scales), address_of(b_scales),
    )  # fmt: skip
    for register in range(shape.registers):
        lanes = row(wave, step.d + register)
        for lane in range(LANES):
            lanes[lane] = c[register * shape.lanes + lane]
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


@Handler
def multiply_float32(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """d = c + a b for an MFMA of x lines of float32: a chain of fmas. y is 0 if row c is a constant, and else 1."""
    lines = step.x
    registers = lines * lines // LANES
    a, b = row(wave, step.a), row(wave, step.b)
    out = stack(1024)
    for register in range(registers):
        c = row(wave, step.c + register * step.y)
        for lane in range(LANES):
            line = 4 * (lane // lines) + register % 4 + 8 * (register // 4)
            total = from_bits(c[lane])
            for first in range(0, LANES, lines):  # each group of lanes holds one k
                total = fma(from_bits(a[first + line]), from_bits(b[first + lane % lines]), total)
            out[register * LANES + lane] = bits(total)
    d = row(wave, step.d)
    for i in range(registers * LANES):
        d[i] = out[i]
    return state.CONTINUE
