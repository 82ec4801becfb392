"""MFMA and WMMA. Their register layouts are tables, made here.

Lane l of A or B holds line l % n, and the lane groups l // n take turns at runs of k. In C and D, each group of n lanes
of each register holds one row.

On gfx11 a run is the whole of k, so A and B lie in the first half wave. The second must hold a copy of it.
"""

from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import code_values
from fmha_ref.arith.formats import BF16, E2M1, E2M3, E3M2, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, FP16, Format
from fmha_ref.arith.gpus import Gpu
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.gpu.emulator.instruction_sets import isa_of
from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, SRC2, StepBuilder, lowers, table
from fmha_ref.gpu.emulator.state import LANES
from fmha_ref.gpu.emulator.steps import matrix
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported

_OCP = {"bf16": BF16, "f16": FP16, "fp8": E4M3, "bf8": E5M2}
_FORMATS = {E4M3: _OCP, E4M3_FNUZ: _OCP | {"fp8": E4M3_FNUZ, "bf8": E5M2_FNUZ}}
_BY_NUMBER = (E4M3, E5M2, E2M3, E3M2, E2M1)  # cbsz and blgp
_BY_NAME = {"MATRIX_FMT_FP8": E4M3, "MATRIX_FMT_BF8": E5M2}
_WMMA_RUNS = {(16, 16): 4, (32, 16): 8, (16, 8): 8, (64, 8): 8, (128, 8): 16}  # by K and bits
_UNIT_SCALES = 0x7F7F7F7F
_INT8 = replace(BF16, dtype=np.dtype(np.int8), bits=8)


class Factor(NamedTuple):
    """How one operand of a matrix instruction lies in its registers."""

    format: Format
    run: int  # consecutive k in one lane
    scales: tuple[int, int, int] = (0, 0, 0)  # the byte of block 0 and line 0; bytes to the next block; and line


def _result_rows(gpu: Gpu, n: int) -> np.ndarray:
    """The row of D that each group of n lanes holds, register by register."""
    register, group = np.divmod(np.arange(n), gpu.wave_size // n)
    if isa_of(gpu).wmma_repeats_operands:
        return 2 * register + group
    if gpu.wave_size == 32:
        return 8 * group + register
    return 4 * group + register % 4 + 8 * (register // 4)


@cache
def _shape(core: str, gpu: Gpu, n: int, depth: int, left: Factor, right: Factor, constant_c: bool) -> int:
    groups = gpu.wave_size // n
    register, group = np.divmod(np.argsort(_result_rows(gpu, n)), groups)
    gemm = Gemm(CORES[core], left.format, right_format=right.format)
    saturating = replace(gemm, saturate=gemm.core.can_saturate)
    rows = table(register * LANES + group * n, np.uint16)
    fields = [gemm.instruction, saturating.instruction, n, depth, rows, constant_c]
    k = np.arange(depth)
    blocks = np.arange(-(-depth // 32))[:, None]
    for form, run, (first, per_block, per_line) in (left, right):
        lane = k // run % groups * n
        bit = (k // (run * groups) * run + k % run) * form.bits
        fields += [
            table((bit // 32 * LANES + lane) * 32 + bit % 32, np.uint16),
            {BF16: matrix.AS_BF16, FP16: matrix.AS_FP16}[form] if form.bits == 16 else table(code_values(form), "f4"),
            table(first + per_block * blocks + per_line * np.arange(n), np.uint16) if CORES[core].scaled else 0,
        ]
    return table(fields, np.int64)


def _multiply(b: StepBuilder, n: int, depth: int, left: Factor, right: Factor) -> None:
    d, a_operand, b_operand, c, *scales = b.operands
    size = b.gpu.wave_size
    chosen = b.settings.core
    if not chosen or not {left.format.name, right.format.name} <= set(CORES[chosen].formats):
        chosen = b.gpu.matrix_core if left.format.name in ("bf16", "fp16") else b.gpu.narrow_matrix_core
    if chosen is None:
        raise Unsupported("the opcode")
    if n * depth > 2048 or c.neg or c.abs or (scales and not CORES[chosen].scaled):
        raise Unsupported(f"this form of the opcode on the {chosen} matrix core")
    if scales:
        rows = [b.words(scale, None) for scale in scales]
    else:
        rows = [b.constant(_UNIT_SCALES) if CORES[chosen].scaled else 0] * 2
    b.emit(
        matrix.multiply,
        d=b.register(d, DST, n * n // size),
        a=b.register(a_operand, SRC0, n * depth * left.format.bits // (32 * size)),
        b=b.register(b_operand, SRC1, n * depth * right.format.bits // (32 * size)),
        c=b.register(c, SRC2, n * n // size) if c.kind == "v" else b.words(c, SRC2),
        x=_shape(chosen, b.gpu, n, depth, left, right, c.kind != "v"),
        y=rows[0],
        z=rows[1],
    )


@lowers(r"v_(mfma|wmma)_f32_(16|32)x\2x(\d+)_(bf16|f16|fp8|bf8)(?:_(fp8|bf8))?")
def _plain(b: StepBuilder, unit: str, lines: str, depth: str, left: str, right: str | None) -> None:
    n = int(lines)
    k = int(depth)
    formats = [_FORMATS[b.gpu.fp8][name] for name in (left, right or left)]
    if unit == "mfma":
        run = k * n // LANES
    elif b.isa.wmma_repeats_operands:
        run = k
        registers = k * formats[0].bits // 32
        for slot, operand in zip((SRC0, SRC1), b.operands[1:3], strict=True):
            b.emit(matrix.require_equal_halves, a=b.register(operand, slot, registers), y=registers)
    else:
        run = _WMMA_RUNS[k, formats[0].bits]
    _multiply(b, n, k, *(Factor(form, run) for form in formats))


@lowers(r"v_mfma_f32_(32x32x2|16x16x4)_f32")
def _float32(b: StepBuilder, shape: str) -> None:
    """gfx90a multiplies fp8 with this instruction, after widening it."""
    if b.settings.core not in (None, b.gpu.matrix_core, b.gpu.narrow_matrix_core):
        raise Unsupported(f"this opcode on the {b.settings.core} matrix core")
    n = int(shape[:2])
    registers = n * n // LANES
    d, left, right, c = b.operands
    b.emit(
        matrix.multiply_float32,
        d=b.register(d, DST, registers),
        a=b.words(left, SRC0),
        b=b.words(right, SRC1),
        c=b.register(c, SRC2, registers) if c.kind == "v" else b.words(c, SRC2),
        x=n,
        y=c.kind == "v",
    )


@lowers(r"v_mfma(?:_scale)?_f32_(16|32)x\1x(\d+)_f8f6f4")
def _mfma_any_format(b: StepBuilder, lines: str, depth: str) -> None:
    n = int(lines)
    low = b.modifiers.pop("op_sel", [0, 0])
    high = b.modifiers.pop("op_sel_hi", [0, 0])
    factors = []
    for side, key in enumerate(("cbsz", "blgp")):
        form = _BY_NUMBER[b.modifiers.pop(key, 0)]
        factors.append(Factor(form, 16 if form.bits == 8 else 32, (low[side] + 2 * high[side], 4 * n, 4)))
    _multiply(b, n, int(depth), *factors)


@lowers(r"v_wmma(?:_scale)?_f32_16x16x128_f8f6f4")
def _wmma_any_format(b: StepBuilder) -> None:
    factors = []
    for side in "ab":
        upper_lanes = b.modifiers.pop(f"matrix_{side}_scale", "").endswith("ROW1")
        form = _BY_NAME[b.modifiers.pop(f"matrix_{side}_fmt", "MATRIX_FMT_FP8")]
        factors.append(Factor(form, 16, (64 * upper_lanes, 1, 4)))
    _multiply(b, 16, 128, *factors)


@lowers(r"v_mfma_i32_(16|32)x\1x(\d+)_i8")
def _integers(b: StepBuilder, lines: str, depth: str) -> None:
    """Bytes are exact as bf16, and the sum of their products in float32. The accumulator is added afterwards."""
    n = int(lines)
    k = int(depth)
    d, left, right, c = b.operands
    sums = AsmOperand("row", b.temporary(n * n // LANES), n * n // LANES)
    b.operands = [sums, left, right, AsmOperand("constant")]
    factor = Factor(_INT8, k * n // LANES)
    _multiply(b, n, k, factor, factor)
    constant = None if c.kind == "v" else b.words(c, SRC2)
    for register in range(sums.count):
        row = b.compute("cvt_i32_f32", sums.index + register, into=sums.index + register)
        b.compute("add_u32", row, constant or b.register(c.part(register), SRC2), into=row)
    for register in range(sums.count):
        b.compute("mov_b32", sums.index + register, into=b.register(d, DST, sums.count) + register)
