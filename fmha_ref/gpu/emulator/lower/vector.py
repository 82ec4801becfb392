"""Vector ALU instructions. Modifiers become steps of their own, before and after the operation."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fmha_ref.gpu.emulator.lower.builder import DST, StepBuilder, lowers, operation
from fmha_ref.gpu.emulator.lower.lanes import through_dpp
from fmha_ref.gpu.emulator.state import EXEC, VCC
from fmha_ref.gpu.emulator.steps import lanes, special
from fmha_ref.gpu.emulator.steps.lanewise import TYPES, LaneType
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported

_FIELDS = {"WORD_0": (0, 16), "WORD_1": (16, 16), **{f"BYTE_{n}": (8 * n, 8) for n in range(4)}}  # low bit and width
_ALIASES = {
    **dict.fromkeys(("accvgpr_read_b32", "accvgpr_write_b32", "accvgpr_mov_b32"), "mov_b32"),
    **{f"fma{form}_{kind}": f"fma_{kind}" for form in ("mk", "ak", "c") for kind in ("f16", "f32", "f64")},
    **dict.fromkeys(("madmk_f32", "madak_f32", "mac_f32"), "mad_f32"),
    "mad_legacy_u16": "mad_u16", "mad_legacy_i16": "mad_i16", "fma_legacy_f16": "fma_f16",
    "div_fixup_legacy_f16": "div_fixup_f16",
}  # fmt: skip
# On gfx9 too, the 16-bit instructions that have op_sel leave the rest of their register.
_KEEP_HIGH_HALF = re.compile(r"(mad|fma|div_fixup|m\w\w3)_[fiu]16|(add|sub)_i16")
_FLOAT_SUFFIXES = {TYPES["h"]: "f16", TYPES["b"]: "bf16", TYPES["f"]: "f32", TYPES["r"]: "f32", TYPES["d"]: "f64"}
MIRRORED = {"gt": "lt", "ge": "le"}  # the same test, with its sources swapped
_OPPOSITES = {"u": "o", **{f"n{test}": test for test in ("eq", "lg", "lt", "le", "gt", "ge")}}


def sources(b: StepBuilder, operands: Sequence[AsmOperand], kinds: Sequence[LaneType]) -> list[int]:
    """Rows that hold the operands, after DPP, SDWA, op_sel, abs and neg."""
    halves = b.modifiers.get("op_sel", [0] * 4)
    rows = []
    for slot, (operand, kind) in enumerate(zip(operands, kinds, strict=True)):
        row = _value(b, operand, slot, kind)
        row = through_dpp(b, row) if slot == 0 and kind.bits < 64 else row
        select = b.modifiers.pop(f"src{slot}_sel", "DWORD")
        if select != "DWORD":
            row = b.extract(row, *_FIELDS[select], operand.sext)
        if operand.half or halves[slot]:
            if kind.bits != 16:
                raise Unsupported("op_sel of this opcode")
            row = b.extract(row, 16, 16)
        rows.append(b.with_signs(row, operand, kind))
    return rows


def _value(b: StepBuilder, operand: AsmOperand, slot: int, kind: LaneType) -> int:
    """An inline constant of a bf16 instruction is its float32, of which the upper half is meant."""
    if kind is TYPES["b"] and "." in operand.text:
        return b.constant(operand.value() >> 16 * (not b.modifiers.get("op_sel", [0] * 4)[slot]))
    return b.words(operand, slot, kind.bits, kind.is_float)


def _with_output_modifiers(b: StepBuilder, name: str, rows: Sequence[int], clamp: bool) -> tuple[str, Sequence[int]]:
    """The last operation and its sources, once the result has been scaled and clamped."""
    result = operation(name).result
    factor = b.modifiers.pop("mul", 1) / b.modifiers.pop("div", 1)
    if factor != 1:
        scale = b.words(AsmOperand("constant", text=str(factor)), None, result.bits)
        name, rows = f"mul_{_FLOAT_SUFFIXES[result]}", [b.compute(name, *rows), scale]
    if clamp and result.is_float:
        return f"clamp_{_FLOAT_SUFFIXES[result]}", [b.compute(name, *rows)]
    return name + " clamp" * clamp, rows


def finish(b: StepBuilder, destination: AsmOperand, name: str, rows: Sequence[int], keep: bool = False) -> None:
    """Emit the operation, then any clamp, and place the result in its part of the destination."""
    result = operation(name).result
    source_count = len(rows)
    name, rows = _with_output_modifiers(b, name, rows, b.modifiers.pop("clamp", False))
    select, unused = b.modifiers.pop("dst_sel", "DWORD"), b.modifiers.pop("dst_unused", None)
    halves = b.modifiers.pop("op_sel", [0])
    high = destination.half or (halves[-1] and len(halves) > source_count)
    if (select != "DWORD" and unused == "UNUSED_SEXT") or (high and result.bits != 16):
        raise Unsupported("this placing of the result")
    if select != "DWORD":
        b.insert(destination, b.compute(name, *rows), *_FIELDS[select], unused == "UNUSED_PRESERVE")
    elif result.bits == 16 and (keep or high or b.isa.keeps_high_half):
        b.insert(destination, b.compute(name, *rows), 16 * bool(high), 16)
    else:
        b.write(destination, name, *rows)


def comparison(b: StepBuilder, test: str, kind: str, rows: list[int]) -> tuple[int, bool]:
    """A row of flags, and whether they are the opposite of the test."""
    inverted = test in _OPPOSITES
    test = _OPPOSITES.get(test, test)
    if test in MIRRORED:
        test, rows = MIRRORED[test], rows[::-1]
    return b.compute(f"cmp_{test}_{kind}", *rows), inverted


def _set_mask(b: StepBuilder, register: int, flags: int, inverted: bool = False) -> None:
    b.emit(lanes.ballot, d=register, a=flags, x=-inverted, y=b.gpu.wave_size // 32, mask=b.mask)


@lowers(r"v_cmp(x?)_(\w+)_([iuf]\d\d)")
def _compare(b: StepBuilder, to_exec: str, test: str, kind: str) -> None:
    kinds = operation(f"cmp_eq_{kind}").sources
    if test == "class":
        kinds = [kinds[0], TYPES["u"]]
    flags, inverted = comparison(b, test, kind, sources(b, b.operands[-2:], kinds))
    b.modifiers.pop("op_sel", None)
    for register in [*map(b.scalar_result, b.operands[:-2]), *([EXEC] if to_exec else [])]:
        _set_mask(b, register, flags, inverted)


@lowers(r"v_cndmask_b(16|32)")
def _select(b: StepBuilder, bits: str) -> None:
    destination, *operands = b.operands
    rows = sources(b, operands[:2], [TYPES["u" if bits == "32" else "w"]] * 2)
    rows.append(b.flags(b.scalar(operands[2], 64) if operands[2:] else VCC))
    if bits == "32":
        finish(b, destination, "select", rows)
    else:
        _finish_half(b, destination, b.compute("select", *rows))


def _finish_half(b: StepBuilder, destination: AsmOperand, row: int) -> None:
    halves = b.modifiers.pop("op_sel", [0])
    b.insert(destination, row, 16 * (destination.half or halves[-1]), 16)


@lowers(r"v_(add|sub)[cb]?(rev)?_co_u32")
def _with_carry(b: StepBuilder, name: str, reverse: str | None) -> None:
    destination, carry_out, *operands = b.operands
    rows = sources(b, operands[:2], [TYPES["u"]] * 2)[:: -1 if reverse else 1]
    total = b.compute(f"{name}_carry", *rows, b.flags(b.scalar(operands[2], 64)) if operands[2:] else b.constant(0))
    b.write(destination, "mov_b32", total)
    _set_mask(b, b.scalar_result(carry_out), total + 1)


@lowers(r"v_(mad_u64_u32|mad_i64_i32|div_scale_f32|div_scale_f64)")
def _with_flag(b: StepBuilder, name: str) -> None:
    destination, *flag = b.operands[:-3]
    rows = sources(b, b.operands[-3:], operation(name).sources)
    flags = [(b.scalar_result(each), b.compute(f"{name} flag", *rows)) for each in flag if each.kind != "none"]
    b.write(destination, name, *rows)
    for register, row in flags:
        _set_mask(b, register, row)


@lowers(r"v_(div_fmas_f32|div_fmas_f64)")
def _last_division_step(b: StepBuilder, name: str) -> None:
    destination, *operands = b.operands
    rows = sources(b, operands, operation(name).sources)
    flags = b.flags(VCC)
    plain, scaled = b.compute(name, *rows), b.compute(f"{name} scaled", *rows)
    for word in range(operation(name).result.bits // 32):
        b.write(destination.part(word), "select", plain + word, scaled + word, flags)


@lowers(r"v_(?:s_)?(exp|log|rcp)(?:_iflag)?_f32")
def _special(b: StepBuilder, name: str) -> None:
    destination, source = b.operands
    (row,) = sources(b, [source], [TYPES["r"]])
    handler = special.handler(b.settings.functions, name if name == "rcp" else f"{name}2")
    result = b.into_temporary(handler, a=row, y=b.gpu.wave_size)
    if destination.kind == "s":
        b.emit(lanes.read_lane, d=b.scalar_result(destination), a=result)
    else:
        finish(b, destination, "mov_f32", [result])


@lowers(r"v_s_((?:sqrt|rsq)_f32|\w+_f16)")
def _to_scalar(b: StepBuilder, name: str) -> None:
    destination, source = b.operands
    result = b.compute(name, *sources(b, [source], operation(name).sources))
    b.emit(lanes.read_lane, d=b.scalar_result(destination), a=result)


@lowers(r"v_(dot\d)(c|acc)?(_\w+)")
def _dot(b: StepBuilder, head: str, accumulates: str | None, kinds: str) -> None:
    destination, *operands = b.operands
    if accumulates and len(operands) == 2:
        operands.append(accumulator(b, destination))
    if "_iu" in kinds:  # neg_lo says which of the two is signed
        signs = b.modifiers.pop("neg_lo", [0, 0])[:2]
        kinds = {0: f"_u32_u{kinds[-1]}", 1: kinds, 2: f"_i32_i{kinds[-1]}"}[sum(signs)]
        operands[:2] = operands[1::-1] if signs == [0, 1] else operands[:2]
    narrow = TYPES["b" if kinds.endswith("bf16") else "h"]
    pairs = [
        AsmOperand("row", _value(b, each, slot, narrow)) if "." in each.text else each
        for slot, each in enumerate(operands[:2])
    ]
    name = head + kinds
    finish(b, destination, name, sources(b, [*pairs, operands[2]], operation(name).sources))


@lowers(r"v_bitop[23]_b(16|32)")
def _truth_table(b: StepBuilder, bits: str) -> None:
    destination, *operands = [*b.operands, AsmOperand("constant")][:4]  # in dual issue, the third source is 0
    table = b.modifiers.pop("bitop3", 0)
    x, y, z = sources(b, operands, [TYPES["u" if bits == "32" else "w"]] * 3)
    of_z = [b.constant(0), b.compute("not_b32", z), z, b.constant(-1)]  # what each pair of the table's bits gives
    without_x, with_x = (b.compute("bfi_b32", y, of_z[table >> n + 2 & 3], of_z[table >> n & 3]) for n in (0, 4))
    if bits == "32":
        b.write(destination, "bfi_b32", x, with_x, without_x)
    else:
        _finish_half(b, destination, b.compute("bfi_b32", x, with_x, without_x))


@lowers(r"v_fma_mix(_f32|lo_f16|hi_f16|_f32_bf16|lo_bf16|hi_bf16)")
def _mixed(b: StepBuilder, form: str) -> None:
    """op_sel_hi marks the 16-bit sources. A 16-bit result is taken to be rounded to float32 first."""
    destination, *operands = b.operands
    suffix, letter = ("bf16", "b") if form.endswith("bf16") else ("f16", "h")
    narrow = b.modifiers.pop("op_sel_hi", [0] * 3)
    rows = sources(b, operands, [TYPES[letter if is_half else "f"] for is_half in narrow])
    rows = [b.compute(f"cvt_f32_{suffix}", row) if half else row for row, half in zip(rows, narrow, strict=True)]
    b.modifiers.pop("op_sel", None)
    if form.startswith("_f32"):
        finish(b, destination, "fma_f32", rows)
        return
    b.assumed = True
    name, last = _with_output_modifiers(
        b, f"cvt_{suffix}_f32", [b.compute("fma_f32", *rows)], b.modifiers.pop("clamp", False)
    )
    b.insert(destination, b.compute(name, *last), 16 * form.startswith("hi"), 16)


@lowers(r"v_pk_(\w+)")
def _packed(b: StepBuilder, name: str) -> None:
    """Two operations: on the two registers of a pair, or on the two halves of a register."""
    destination, *operands = b.operands
    if name == "fmac_f16":
        name, operands = "fma_f16", [*operands, accumulator(b, destination)]
    count = len(operands)
    kind = operation(name).result
    picks = [b.modifiers.pop("op_sel", [0] * count), b.modifiers.pop("op_sel_hi", [1] * count)]
    clamp = b.modifiers.pop("clamp", False)
    halves = []
    for half, modifier in enumerate(("neg_lo", "neg_hi")):
        if name == "mov_b32":
            rows = [_half_of(b, operands[half], half, picks[0][half], kind)]
        else:
            rows = [_half_of(b, operands[slot], slot, picks[half][slot], kind) for slot in range(count)]
        signs = [AsmOperand("row", neg=bool(neg)) for neg in b.modifiers.pop(modifier, [0] * count)]
        signed = [b.with_signs(row, sign, kind) for row, sign in zip(rows, signs, strict=False)]
        halves.append(_with_output_modifiers(b, name, signed, clamp))
    (name, low_rows), (_, high_rows) = halves
    low = b.compute(name, *low_rows)
    if kind.bits == 16:
        b.write(destination, "pack_b32_f16", low, b.compute(name, *high_rows))
    else:
        b.write(destination.part(1), name, *high_rows)
        b.write(destination.part(0), "mov_b32", low)


def _half_of(b: StepBuilder, operand: AsmOperand, slot: int, pick: int, kind: LaneType) -> int:
    if kind.bits == 16:
        row = b.words(operand, slot, 16 if kind is TYPES["h"] else 32)  # a constant for bf16 is its float32
        return b.extract(row, 16, 16) if pick else row
    if operand.kind != "v" and b.isa.packed_scalar_is_one_word:
        pick = 0
    return b.constant(operand.value() >> 32 * pick) if operand.kind == "constant" else b.words(operand.part(pick), slot)


def lanewise(b: StepBuilder, name: str) -> None:
    """Any vector instruction that no pattern matches: an entry of the tables in `steps/`, by its name after `v_`."""
    chosen = _ALIASES.get(name, name)
    kinds = operation(chosen).sources
    destination, *operands = b.operands
    if name.startswith(("fmac", "mac")) and len(operands) == 2:
        operands.append(accumulator(b, destination))
    finish(b, destination, chosen, sources(b, operands, kinds), keep=bool(_KEEP_HIGH_HALF.fullmatch(name)))


def accumulator(b: StepBuilder, destination: AsmOperand) -> AsmOperand:
    """The destination as a source, which keeps the destination's bank."""
    return replace(destination, kind="row", index=b.register(destination, DST, destination.count))
