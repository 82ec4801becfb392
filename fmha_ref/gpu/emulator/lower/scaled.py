"""gfx950's scaled conversions from float32."""

from fmha_ref.gpu.emulator.lower.builder import StepBuilder, lowers
from fmha_ref.gpu.emulator.lower.vector import sources
from fmha_ref.gpu.emulator.steps.lanewise import TYPES
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported


@lowers(r"v_cvt_scalef32_pk_(fp8|bf8|fp4)_f32")
def _pair(b: StepBuilder, kind: str) -> None:
    """The two codes replace one byte of the destination in fp4, and otherwise one half. op_sel says which."""
    destination, *operands = b.operands
    _, _, odd_byte, high_half = b.modifiers.pop("op_sel", [0] * 4)
    row = b.compute(f"cvt_scalef32_pk_{kind}_f32", *sources(b, operands, [TYPES["f"]] * 3))
    if kind == "fp4":
        b.insert(destination, row, 16 * high_half + 8 * odd_byte, 8)
    else:
        b.insert(destination, row, 16 * high_half, 16)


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
