"""Matrix instructions of float32, xf32 or float64, and those that compute several blocks.

In A and B, groups of n lanes go through the blocks, and then through runs of k. In C and D, a lane holds four rows of a
column in four registers. Its groups of n lanes go through the rows and then through the blocks.
"""

import numpy as np

from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, SRC2, StepBuilder, lowers, table
from fmha_ref.gpu.emulator.state import LANES
from fmha_ref.gpu.emulator.steps import blocks
from fmha_ref.gpu.emulator.syntax import Unsupported

_KINDS = {  # the number that the step knows it by, and its bits
    "f32": (blocks.FLOAT32, 32), "xf32": (blocks.XF32, 32), "f64": (blocks.FLOAT64, 64),
    "f16": (blocks.FP16, 16), "bf16": (blocks.BF16, 16), "i8": (blocks.INT8, 8),
}  # fmt: skip
_LANE = np.arange(LANES)
_BLGP = (_LANE, _LANE % 32, _LANE % 32 + 32, (_LANE + 16) % 64, *(_LANE % 16 + 16 * group for group in range(4)))
_XF32_STEP = 4  # products between two roundings, by MMA-Sim


def _result_places(b: StepBuilder, kind: str, n: int, count: int) -> np.ndarray:
    block, row, column = np.indices((count, n, n))
    if b.gpu.wave_size == 32:
        return row % 8 * LANES + row // 8 * n + column
    if kind == "f64" and n == 4:
        return 16 * row + 4 * block + column
    if kind == "f64":
        return 2 * (row // 4) * LANES + row % 4 * n + column
    quad, group = np.divmod((block * n + row) // 4, LANES // n)
    return (4 * quad + row % 4) * LANES + group * n + column


def _multiply(b: StepBuilder, kind: str, n: int, depth: int, count: int) -> None:
    number, bits = _KINDS[kind]
    if b.settings.core not in (None, b.gpu.matrix_core, b.gpu.narrow_matrix_core):
        raise Unsupported(f"this opcode on the {b.settings.core} matrix core")
    d, left, right, c = b.operands
    run = depth * n * count // b.gpu.wave_size
    block, k, line = np.indices((count, depth, n))
    left_lanes = right_lanes = (k // run * count + block) * n + line
    if kind != "f64" and b.gpu.wave_size == LANES:  # A block of A may go to its neighbours, and B's lanes may move.
        shared = block & -1 << b.modifiers.pop("cbsz", 0) | b.modifiers.pop("abid", 0)
        left_lanes = (k // run * count + shared % count) * n + line
        right_lanes = _BLGP[b.modifiers.pop("blgp", 0)][right_lanes]
    per_word = max(32 // bits, 1)
    register, within = np.divmod(k % run, per_word)
    places = [table((register * LANES + lanes) * per_word + within, np.uint16) for lanes in (left_lanes, right_lanes)]
    on_the_core = number >= blocks.FP16
    core = Gemm(CORES[b.gpu.matrix_core], FP16 if kind == "f16" else BF16).instruction if on_the_core else 0
    step = _XF32_STEP if kind == "xf32" else depth
    results = table(_result_places(b, kind, n, count), np.uint16)
    words = max(bits // 32, 1)
    registers = count * n * n * words // b.gpu.wave_size
    operand_words = -(-run * bits // 32)
    b.assumed = b.gpu.wave_size == 32
    b.emit(
        blocks.multiply,
        d=b.register(d, DST, registers),
        a=b.register(left, SRC0, operand_words) if operand_words > 1 else b.words(left, SRC0),
        b=b.register(right, SRC1, operand_words) if operand_words > 1 else b.words(right, SRC1),
        c=b.register(c, SRC2, registers) if c.kind == "v" else b.words(c, SRC2, 32 * words, is_float=True),
        x=table([number, core, count, n, depth, step, *places, results, c.kind == "v"], np.int64),
        y=registers,
    )


@lowers(r"v_(?:mfma|wmma)_f(?:32|64)_(16|32)x\1x(\d+)_(x?f32|f64)")
def _one_block(b: StepBuilder, lines: str, depth: str, kind: str) -> None:
    _multiply(b, kind, int(lines), int(depth), 1)


@lowers(r"v_mfma_[fi]\d\d_(\d+)x\1x(\d+)_\w+b_(\w+)")
def _several_blocks(b: StepBuilder, lines: str, depth: str, kind: str) -> None:
    _multiply(b, kind, int(lines), int(depth), 4 if kind == "f64" else LANES // int(lines))
