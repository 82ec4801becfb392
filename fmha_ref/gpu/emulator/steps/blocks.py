"""Matrix instructions of float32 or float64, and those that compute several blocks. Tables give their layouts."""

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
    floats_at,
    halves_at,
    records_of,
    row,
    stack,
    wide,
)
from fmha_ref.gpu.emulator.state import LANES, GroupState, StepArgs, WaveState
from fmha_ref.gpu.emulator.steps.atomics import lane_value, set_lane_value

FLOAT32, FLOAT64, INT8, FP16, BF16, XF32 = range(6)  # the type of A and B. A matrix core sums the last three
# `left` and `right` have the place of each element [block, k, line] of A and B, in elements from the first register.
# `result` has the word of each [block, row, column] of C and D. `step` is how many k the core sums at once.
BLOCKS = state.record("kind core blocks lines depth step left right result c_stride")
_blocks = records_of(BLOCKS)
_XF32 = 0xFFFFE000


@inline
def _element(kind: int, registers: Pointer, place: int) -> np.float32:
    if kind == INT8:
        return np.float32(np.int8(bytes_at(address_of(registers))[place]))
    if kind == FP16:
        return widen_fp16(halves_at(address_of(registers))[place])
    if kind == BF16:
        return widen_bf16(halves_at(address_of(registers))[place])
    value = from_bits(registers[place])
    return from_bits(bits(value) & _XF32) if kind == XF32 and value == value else value


@inline
def _as_double(registers: Pointer, place: int) -> np.float64:
    return np.int64(lane_value(registers, place, 8)).view(np.float64)


@inline
def _chain(shape: Entry, a: Pointer, b: Pointer, left: int, right: int, c: int) -> int:
    """One element: from the bits of C, one k after another. `left` and `right` are its first entries in the tables."""
    lefts, rights = halves_at(shape.left + 2 * left), halves_at(shape.right + 2 * right)
    for k in range(0, shape.depth * shape.lines, shape.lines):
        if shape.kind == FLOAT64:
            total = fma(_as_double(a, lefts[k]), _as_double(b, rights[k]), np.int64(c).view(np.float64))
            c = wide(np.float64(total).view(np.int64))
        elif shape.kind == INT8:
            c += wide(_element(INT8, a, lefts[k]) * _element(INT8, b, rights[k]))
        else:
            c = wide(bits(fma(from_bits(a[lefts[k]]), from_bits(b[rights[k]]), from_bits(c))))
    return c


@inline
def _on_the_core(shape: Entry, a: Pointer, b: Pointer, block: int, out: Pointer) -> None:
    """Add one block's products to its elements of `out`. The core takes 16 lines or 32, so a block of 4 is padded."""
    lines, width = shape.lines, max(shape.lines, 16)
    left, right, sums = stack(256), stack(256), stack(1024)
    places = halves_at(shape.result + 2 * block * lines * lines)
    for i in range(width * width):
        sums[i] = out[places[i // width * lines + i % width]] if max(i // width, i % width) < lines else 0
    for first in range(0, shape.depth, shape.step):
        for i in range(shape.step * width):
            entry = (block * shape.depth + first + i // width) * lines + i % width
            is_real = i % width < lines
            floats_at(address_of(left))[i] = _element(shape.kind, a, halves_at(shape.left)[entry]) if is_real else 0
            floats_at(address_of(right))[i] = _element(shape.kind, b, halves_at(shape.right)[entry]) if is_real else 0
        multiply_add(shape.core, address_of(left), address_of(right), address_of(sums), width, width, shape.step, 0, 0)
    for i in range(lines * lines):
        out[places[i]] = sums[i // lines * width + i % lines]


@Handler
def multiply(group: GroupState, wave: WaveState, step: StepArgs) -> int:
    """d = c + a b in y registers, by the BLOCKS record at x. EXEC is ignored."""
    shape = _blocks(step.x, 0)
    a, b = row(wave, step.a), row(wave, step.b)
    size = 8 if shape.kind == FLOAT64 else 4
    lines = shape.lines
    out = stack(2048)
    for register in range(step.y):
        c = row(wave, step.c + (register if shape.c_stride else register % (size // 4)))
        for lane in range(LANES):
            out[register * LANES + lane] = c[lane]
    for block in range(shape.blocks):
        if shape.kind >= FP16:
            _on_the_core(shape, a, b, block, out)
            continue
        first = block * shape.depth * lines
        for i in range(lines):
            for j in range(lines):
                place = wide(halves_at(shape.result)[(block * lines + i) * lines + j])
                set_lane_value(
                    out, place, size, _chain(shape, a, b, first + i, first + j, lane_value(out, place, size))
                )
    d = row(wave, step.d)
    for i in range(step.y * LANES):
        d[i] = out[i]
    return state.CONTINUE
