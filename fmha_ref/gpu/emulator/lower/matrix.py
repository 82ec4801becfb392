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
from fmha_ref.gpu.emulator.lower.conversions import write_values
from fmha_ref.gpu.emulator.state import LANES
from fmha_ref.gpu.emulator.steps import matrix
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported

_OCP = {"bf16": BF16, "f16": FP16, "fp8": E4M3, "bf8": E5M2}
_FORMATS = {E4M3: _OCP, E4M3_FNUZ: _OCP | {"fp8": E4M3_FNUZ, "bf8": E5M2_FNUZ}}
_BY_NUMBER = (E4M3, E5M2, E2M3, E3M2, E2M1)  # cbsz and blgp
_BY_NAME = {"MATRIX_FMT_FP8": E4M3, "MATRIX_FMT_BF8": E5M2}
_WMMA_RUNS = {(16, 16): 4, (32, 16): 8, (16, 8): 8, (64, 8): 8, (128, 8): 16}  # by K and bits
_UNIT_SCALES = 0x7F7F7F7F
_UINT8, _INT8 = (replace(BF16, dtype=np.dtype(dtype), bits=8) for dtype in (np.uint8, np.int8))


class Factor(NamedTuple):
    """How one operand of a matrix instruction lies in its registers."""

    format: Format
    run: int  # consecutive k in one lane
    scales: tuple[int, int, int] = (0, 0, 0)  # the byte of block 0 and line 0; bytes to the next block; and line


def result_rows(gpu: Gpu, n: int) -> np.ndarray:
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
    register, group = np.divmod(np.argsort(result_rows(gpu, n)), groups)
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


def _multiply(b: StepBuilder, n: int, depth: int, left: Factor, right: Factor, *, core: str | None = None) -> None:
    d, a_operand, b_operand, c, *scales = b.operands
    size = b.gpu.wave_size
    chosen = core or b.settings.core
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
    run = _run_of(b, unit, n, k, formats[0].bits)
    _multiply(b, n, k, *(Factor(form, run) for form in formats))


def _run_of(b: StepBuilder, unit: str, n: int, depth: int, bits: int) -> int:
    """`Factor.run`. Where it is the whole depth, the two half waves must agree."""
    if unit == "mfma":
        return depth * n // LANES
    if not b.isa.wmma_repeats_operands:
        return _WMMA_RUNS[depth, bits]
    registers = depth * bits // 32
    for slot, operand in zip((SRC0, SRC1), b.operands[1:3], strict=True):
        b.emit(matrix.require_equal_halves, a=b.register(operand, slot, registers), y=registers)
    return depth


@lowers(r"v_wmma_(f16|bf16)_16x16x(\d+)_\1")
def _narrow_result(b: StepBuilder, kind: str, depth: str) -> None:
    """It is taken to round once, after the sum in float32. On gfx11 each element has a register, as in float32."""
    d, left, right, c = b.operands
    b.assumed = True
    high = b.modifiers.pop("op_sel", [0] * 3)[2]
    sums = AsmOperand("row", b.temporary(8), 8)
    for n in range(8):
        word, half = (n, high) if b.isa.wmma_repeats_operands else divmod(n, 2)
        row = b.words(c.part(word), SRC2) if c.kind == "v" else b.words(c, SRC2, 16)
        if c.kind == "v" and half:
            row = b.compute("lshrrev_b32", b.constant(16), row, into=sums.index + n)
        b.compute(f"cvt_f32_{kind}", row, into=sums.index + n)
    b.operands = [sums, left, right, sums]
    _plain(b, "wmma", "16", depth, kind, None)
    rows = [sums.index + n for n in range(8)]
    if not b.isa.wmma_repeats_operands:
        write_values(b, d, rows, kind)
        return
    mask, shift = b.constant(0xFFFF << 16 * high), b.constant(16 * high)
    for n, row in enumerate(rows):
        b.compute("lshlrev_b32", shift, b.compute(f"cvt_{kind}_f32", row, into=row), into=row)
        b.write(d.part(n), "bfi_b32", mask, row, b.register(d.part(n), DST))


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


@lowers(r"v_(mfma|wmma)_i32_(16|32)x\2x(\d+)_iu?8")
def _integers(b: StepBuilder, unit: str, lines: str, depth: str) -> None:
    """Bytes are exact as bf16, and the sum of their products in float32. The accumulator is added afterwards."""
    n = int(lines)
    k = int(depth)
    d, left, right, c = b.operands
    registers = n * n // b.gpu.wave_size
    sums = AsmOperand("row", b.temporary(registers), registers)
    b.operands = [sums, left, right, AsmOperand("constant")]
    are_signed = b.modifiers.pop("neg_lo", [0, 0])[:2] if unit == "wmma" else [1, 1]
    run = _run_of(b, unit, n, k, 8)
    first, second = (Factor(_INT8 if is_signed else _UINT8, run) for is_signed in are_signed)
    _multiply(b, n, k, first, second, core="cdna3")
    constant = None if c.kind == "v" else b.words(c, SRC2)
    for register in range(sums.count):
        row = b.compute("cvt_i32_f32", sums.index + register, into=sums.index + register)
        b.compute("add_u32", row, constant or b.register(c.part(register), SRC2), into=row)
    for register in range(sums.count):
        b.compute("mov_b32", sums.index + register, into=b.register(d, DST, sums.count) + register)
