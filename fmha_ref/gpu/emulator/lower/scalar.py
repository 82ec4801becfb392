"""Scalar instructions."""

from fmha_ref.gpu.emulator.lower.builder import StepBuilder, lowers, operation
from fmha_ref.gpu.emulator.lower.vector import MIRRORED, comparison
from fmha_ref.gpu.emulator.state import ALL, EXEC, M32, SINK, ZERO
from fmha_ref.gpu.emulator.steps import lanes, scalar
from fmha_ref.gpu.emulator.syntax import Unsupported


def _apply(b: StepBuilder, name: str, d: int, words: int, *sources: int, wide: bool = False) -> None:
    """Emit a scalar operation on registers. `words` of the result go to d; with `wide`, sources have 64 bits."""
    name = name if name in scalar.OPERATIONS else name.rpartition("_")[0]
    if name not in scalar.OPERATIONS:
        raise Unsupported("the opcode")
    first, second = (*sources, ZERO)[:2]
    b.emit(scalar.handler(name), d=d, a=first, b=second, x=-1 if wide else M32, y=words)


def _short(b: StepBuilder, signed: bool = True) -> int:
    value = b.operands[1].value() & 0xFFFF
    return b.scalar_constant((value ^ 0x8000) - 0x8000 if signed else value)


@lowers(r"s_cmp(k?)_(eq|lg|lt|le|gt|ge)_([iu](?:32|64))")
def _compare(b: StepBuilder, short: str, test: str, kind: str) -> None:
    bits = int(kind[1:])
    sources = [b.scalar(b.operands[0], bits), _short(b, kind[0] == "i") if short else b.scalar(b.operands[1], bits)]
    ordered = sources[::-1] if test in MIRRORED else sources
    _apply(b, f"cmp_{MIRRORED.get(test, test)}_{kind}", SINK, 1, *ordered, wide=bits == 64)


@lowers(r"s_(bitcmp[01]_b(?:32|64))")
def _test_bit(b: StepBuilder, name: str) -> None:
    _apply(b, name, SINK, 1, *map(b.scalar, b.operands), wide=name.endswith("64"))


@lowers(r"s_(mov|add|mul)k_i32")
def _with_short(b: StepBuilder, name: str) -> None:
    register = b.scalar_result(b.operands[0])
    _apply(b, f"{name}_i32", register, 1, _short(b), register)


@lowers(r"s_cmovk_i32")
def _conditional_short(b: StepBuilder) -> None:
    register = b.scalar_result(b.operands[0])
    _apply(b, "cselect", register, 1, _short(b), register)


@lowers(r"s_(bitset[01]_b32)")
def _set_bit(b: StepBuilder, name: str) -> None:
    _apply(b, name, b.scalar_result(b.operands[0]), 1, *map(b.scalar, b.operands))


@lowers(r"s_cmov_b(32|64)")
def _conditional_move(b: StepBuilder, bits: str) -> None:
    register = b.scalar_result(b.operands[0])
    source = b.scalar(b.operands[1], int(bits))
    _apply(b, "cselect", register, int(bits) // 32, source, register, wide=True)


@lowers(r"s_(\w+)_saveexec_b(32|64)")
def _save_exec(b: StepBuilder, name: str, bits: str) -> None:
    old = b.scalar_temporary()
    words = int(bits) // 32
    _apply(b, "mov", old, 2, EXEC, wide=True)
    _apply(b, name, EXEC, words, b.scalar(b.operands[1], int(bits)), old, wide=words == 2)
    _apply(b, "mov", b.scalar_result(b.operands[0]), words, old, wide=True)


@lowers(r"s_(andn[12])_wrexec_b(32|64)")
def _write_exec(b: StepBuilder, name: str, bits: str) -> None:
    words = int(bits) // 32
    _apply(b, name, EXEC, words, b.scalar(b.operands[1], int(bits)), EXEC, wide=words == 2)
    _apply(b, "mov", b.scalar_result(b.operands[0]), words, EXEC, wide=True)


@lowers(r"s_cmp_(\w+)_(f32|f16)")
def _compare_floats(b: StepBuilder, test: str, kind: str) -> None:
    rows = [b.words(source, None, int(kind[1:])) for source in b.operands]
    flags, inverted = comparison(b, test, kind, rows)
    result = b.scalar_temporary()
    b.emit(lanes.ballot, d=result, a=flags, x=-inverted, y=1, mask=ALL)
    _apply(b, "cmp_lg", SINK, 1, result, ZERO)


@lowers(r"s_(cvt_\w+|\w+_f32|\w+_f16)")
def _float(b: StepBuilder, name: str) -> None:
    """The vector operation, of which one lane is kept."""
    destination, *sources = b.operands
    if name.startswith(("fmac", "fmamk", "fmaak")):
        name, sources = f"fma_{name[-3:]}", [*sources, destination][:3]
    rows = [b.words(source, None, kind.bits) for source, kind in zip(sources, operation(name).sources, strict=True)]
    b.emit(lanes.read_lane, d=b.scalar_result(destination), a=b.compute(name, *rows), b=ZERO)


@lowers(r"s_(\w+_[biu](\d+))")
def _arithmetic(b: StepBuilder, name: str, bits: str) -> None:
    if name.startswith("max_") and b.isa.max_sets_scc_if_equal:
        name = name.replace("max_", "max_or_equal_")
    destination, *sources = b.operands
    registers = [b.scalar(source, max(int(bits), 32)) for source in sources]
    words = 2 if destination.count == 2 else 1
    _apply(b, name, b.scalar_result(destination), words, *registers, wide=bits == "64")
