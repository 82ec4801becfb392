"""Conversions to and from 8-bit floats."""

from collections.abc import Sequence

from fmha_ref.gpu.emulator.lower.builder import StepBuilder, lowers
from fmha_ref.gpu.emulator.lower.vector import sources
from fmha_ref.gpu.emulator.steps.lanewise import TYPES
from fmha_ref.gpu.emulator.syntax import AsmOperand


def widened(b: StepBuilder, row: int, kind: str) -> list[int]:
    """Rows with the two fp16 or bf16 halves of a row, as float32."""
    sixteen = b.constant(16)
    high = b.compute("lshrrev_b32", sixteen, row, into=sixteen)
    return [b.compute(f"cvt_f32_{kind}", row), b.compute(f"cvt_f32_{kind}", high, into=high)]


def write_values(b: StepBuilder, destination: AsmOperand, values: Sequence[int], kind: str, high: bool = False) -> None:
    """Rows of float32 fill the destination, in f32, f16 or bf16. A single narrow one takes the half that it is told."""
    if kind == "f32":
        for n, row in enumerate(values):
            b.write(destination.part(n), "mov_b32", row)
    elif len(values) == 1:
        b.insert(destination, b.compute(f"cvt_{kind}_f32", values[0]), 16 * (destination.half or high), 16)
    else:
        for n in range(len(values) // 2):
            b.write(destination.part(n), f"cvt_pk_{kind}_f32", *values[2 * n : 2 * n + 2])


@lowers(r"v_cvt_pk_(fp8|bf8)_(f32|f16)")
def _to_float8(b: StepBuilder, kind: str, wide: str) -> None:
    destination, *operands = b.operands
    high = b.modifiers.pop("op_sel", [0] * 3)[len(operands) :]
    rows = sources(b, operands, [TYPES["r"]] * len(operands))
    row = b.compute(f"cvt_pk_{kind}_f32 {b.isa.fp8_casts}", *(rows if wide == "f32" else widened(b, rows[0], wide)))
    b.insert(destination, row, 16 * (destination.half or any(high)), 16)


@lowers(r"v_cvt_(pk_)?(f32|f16)_(fp8|bf8)")
def _from_float8(b: StepBuilder, packed: str | None, wide: str, kind: str) -> None:
    destination, source = b.operands
    halves = b.modifiers.get("op_sel", [0, 0])
    (row,) = sources(b, [source], [TYPES["w" if packed else "u"]])
    b.modifiers.pop("op_sel", None)
    first = 8 * b.modifiers.pop("byte_sel", 0)
    codes = [b.extract(row, first + 8 * n, 8) for n in range(2 if packed else 1)]
    values = [b.compute(f"cvt_f32_{kind} {b.isa.fp8_casts}", code) for code in codes]
    write_values(b, destination, values, wide, high=bool(halves[-1]))
