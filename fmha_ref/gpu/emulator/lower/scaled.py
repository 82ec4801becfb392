"""The scaled conversions of gfx950 and gfx1250. Only gfx950's from float32 have been measured."""

from fmha_ref.gpu.emulator.lower.builder import SRC0, StepBuilder, lowers
from fmha_ref.gpu.emulator.lower.conversions import widened, write_values
from fmha_ref.gpu.emulator.lower.vector import sources
from fmha_ref.gpu.emulator.steps import scaled
from fmha_ref.gpu.emulator.steps.lanewise import TYPES
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported


def _width(kind: str) -> int:
    return 4 if kind == "fp4" else 8


@lowers(r"v_cvt_scalef32_pk_(fp8|bf8|fp4)_(f32|f16|bf16)")
def _pair(b: StepBuilder, kind: str, wide: str) -> None:
    """The two codes replace one byte of the destination in fp4, and otherwise one half. op_sel says which."""
    destination, *operands = b.operands
    *_, odd_byte, high_half = b.modifiers.pop("op_sel", [0] * 4)
    rows = sources(b, operands, [TYPES["f"]] * len(operands))
    if wide != "f32":
        b.assumed = True
        rows = [*widened(b, rows[0], wide), rows[1]]
    row = b.compute(f"cvt_scalef32_pk_{kind}_f32", *rows)
    b.insert(destination, row, 16 * high_half + 8 * odd_byte * (kind == "fp4"), 2 * _width(kind))


@lowers(r"v_cvt_scalef32_pk8_(fp8|bf8|fp4)_(f32|f16|bf16)")
def _eight(b: StepBuilder, kind: str, wide: str) -> None:
    destination, source, scale = b.operands
    b.assumed = True
    (scale_row,) = sources(b, [scale], [TYPES["f"]])
    first = b.register(source, SRC0, 8 if wide == "f32" else 4)
    words = [b.constant(0) for _ in range(destination.count)]
    for n in range(4):
        pair = [first + 2 * n, first + 2 * n + 1] if wide == "f32" else widened(b, first + n, wide)
        word, low = divmod(2 * _width(kind) * n, 32)
        codes = b.compute(f"cvt_scalef32_pk_{kind}_f32", *pair, scale_row)
        b.compute("lshl_or_b32", codes, b.constant(low), words[word], into=words[word])
    for word, row in enumerate(words):
        b.write(destination.part(word), "mov_b32", row)


@lowers(r"v_cvt_scalef32_(pk_)?(f32|f16|bf16)_(fp8|bf8|fp4)")
def _widen(b: StepBuilder, packed: str | None, wide: str, kind: str) -> None:
    """op_sel picks the byte of the source, or for two 8-bit codes the half."""
    destination, *operands = b.operands
    b.assumed = True
    picks = b.modifiers.pop("op_sel", [0] * 3)
    source, scale = sources(b, operands, [TYPES["u"], TYPES["f"]])
    first = 16 * picks[0] if packed and kind != "fp4" else 8 * picks[0] + 16 * picks[1]
    codes = [b.extract(source, first + _width(kind) * n, _width(kind)) for n in range(2 if packed else 1)]
    values = [b.compute(f"cvt_scalef32_f32_{kind}", code, scale) for code in codes]
    write_values(b, destination, values, wide, high=bool(picks[-1]))


@lowers(r"v_cvt_scale_pk8_(f32|f16|bf16)_(fp8|bf8|fp4)")
def _widen_eight(b: StepBuilder, wide: str, kind: str) -> None:
    """The scale is the low byte of some lane. Which is not known, so all must hold the same."""
    destination, source, scale = b.operands
    b.assumed = True
    scales = b.words(scale, None)
    b.emit(scaled.require_one_scale, a=scales, y=b.gpu.wave_size)
    exponent = b.compute("lshlrev_b32", b.constant(23), scales)
    first = b.register(source, SRC0, _width(kind) // 4)
    values = []
    for n in range(8):
        word, low = divmod(_width(kind) * n, 32)
        shift = b.constant(low)
        code = b.compute("lshrrev_b32", shift, first + word, into=shift)
        values.append(b.compute(f"cvt_scalef32_f32_{kind}", code, exponent, into=code))
    write_values(b, destination, values, wide)


@lowers("v_cvt_scalef32_2xpk16_fp6_f32")
def _fp6_block(b: StepBuilder) -> None:
    """The codes of two runs of 16 registers, taken in turns, fill six registers."""
    destination, even, odd, scale = b.operands
    # A GPU gives wrong results where the compiler has done this (AMD's LCOMPILER-561).
    if any(_overlap(destination, source) for source in (even, odd, scale)):
        raise Unsupported("this opcode with a destination that overlaps a source")
    (scale_row,) = sources(b, [scale], [TYPES["f"]])
    even_row, odd_row = (b.register(run, None, 16) for run in (even, odd))
    words = [b.constant(0) for _ in range(6)]
    pair = b.temporary()
    for n in range(16):
        word, low = divmod(12 * n, 32)
        b.compute("cvt_scalef32_pk_fp6_f32", even_row + n, odd_row + n, scale_row, into=pair)
        b.compute("lshl_or_b32", pair, b.constant(low), words[word], into=words[word])
        if low + 12 > 32:
            b.compute("lshrrev_b32", b.constant(32 - low), pair, into=words[word + 1])
    for word, row in enumerate(words):
        b.write(destination.part(word), "mov_b32", row)


def _overlap(a: AsmOperand, b: AsmOperand) -> bool:
    return a.kind == b.kind and a.index < b.index + b.count and b.index < a.index + a.count
