"""One instruction's text, as steps."""

import re
from contextlib import nullcontext
from functools import cache, lru_cache
from typing import NamedTuple

from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.emulator.instruction_sets import gfx9_name
from fmha_ref.gpu.emulator.lower import (  # noqa: F401
    blocks,
    control,
    conversions,
    lanes,
    lds,
    matrix,
    memory,
    scalar,
    scaled,
    vector,
)
from fmha_ref.gpu.emulator.lower.builder import DST, LOWERINGS, Lowering, Step, StepBuilder, table
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.state import ALL, EXEC, NOT_DECODED, SCALARS
from fmha_ref.gpu.emulator.steps import control as control_steps
from fmha_ref.gpu.emulator.steps import waits
from fmha_ref.gpu.emulator.steps.lanewise import TYPES
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported, split

# These modifiers concern caches, which the emulator does not have.
_NO_EFFECT = {"sc0", "sc1", "nt", "nv", "glc", "slc", "dlc", "scope", "th", "matrix_a_reuse", "matrix_b_reuse"}
_ACROSS_LANES = re.compile(r"mfma|wmma|lane|permute|swizzle|dpp|^v_s_")  # These may use lanes that EXEC has off.


class Context(NamedTuple):
    """What decides the steps of an instruction, besides its text. `StepBuilder` explains the fields."""

    gpu: Gpu
    settings: EmulatorSettings
    banks: int
    before_swap: bool


class Lowered(NamedTuple):
    """An instruction's steps, the rows that they need, and what the emulator lacks if it cannot run it."""

    steps: tuple[Step, ...]
    rows: int = 0
    refusal: str | None = None
    assumed: bool = False


@lru_cache(maxsize=1 << 16)
def lower(context: Context, text: str, watched: bool = False) -> Lowered:
    """Lower one line of assembly. An unknown instruction becomes a step that traps."""
    b = StepBuilder(*context, text)
    try:
        if watched:
            _sample(b, text, before=True)
        if " :: " in text:
            _lower_dual(b, text)
        else:
            _lower(b, text)
        if watched:
            _sample(b, text, before=False)
    except Unsupported as reason:
        return Lowered((Step(control_steps.trap, x=NOT_DECODED),), refusal=str(reason))
    except (ValueError, IndexError, KeyError, TypeError):  # other operands than the lowering expects
        return Lowered((Step(control_steps.trap, x=NOT_DECODED),), refusal="this form of the opcode")
    steps = (*_check_of(b), *b.steps)
    return Lowered(steps or (Step(control_steps.nothing),), b.rows, assumed=b.assumed)


def _check_of(b: StepBuilder) -> list[Step]:
    """The step that looks for outstanding loads among the registers that the instruction uses."""
    lanes = ALL if _ACROSS_LANES.search(b.text) else EXEC
    bits: dict[tuple[int, int, int, int], int] = {}
    for first, length, halves, is_result in b.uses:
        for register in range(first, first + length):
            key = register >> 6, lanes if register >= SCALARS else ALL, halves, b.queue if is_result else -1
            bits[key] = bits.get(key, 0) | 1 << (register & 63)
    records = [(word, mask - (mask >> 63 << 64), *rest) for (word, *rest), mask in bits.items()]
    return [Step(waits.check, x=table(records, "i8"), y=len(records))] if records else []


@cache
def _rule(name: str) -> tuple[Lowering, tuple[str, ...]]:
    for pattern, lowering in LOWERINGS.items():
        if found := re.fullmatch(pattern, name):
            return lowering, found.groups()
    if name.startswith("v_"):
        return vector.lanewise, (name.removeprefix("v_"),)
    raise Unsupported("the opcode")


def _lower(b: StepBuilder, text: str, result: AsmOperand | None = None) -> None:
    mnemonic, _, rest = text.partition(" ")
    name = gfx9_name(b.gpu, mnemonic)
    if control.NO_EFFECT.fullmatch(name):
        return
    if name.startswith("s_wait"):
        return control.wait(b, name, rest)
    if name.startswith("s_sendmsg"):
        return control.message(b, rest)
    if name == "s_set_gpr_idx_on":
        return lanes.start_indexing(b, rest)
    if name.startswith(("s_getreg", "s_setreg")):
        return control.hardware_register(b, name, rest)
    lowering, groups = _rule(name)
    b.operands, b.modifiers = split(rest)
    if result:
        if "fmac" in name or "acc_" in name:
            b.operands.append(vector.accumulator(b, b.operands[0]))
        b.operands[0] = result
    with lanes.indexed_operands(b) if b.banks >> 8 and name.startswith("v_") else nullcontext():
        lowering(b, *groups)
    if ignored := b.modifiers.keys() - _NO_EFFECT:
        raise Unsupported(f"the modifier {', '.join(sorted(ignored))}")


def _lower_dual(b: StepBuilder, text: str) -> None:
    """The first result waits in a temporary, since the second operation may read the register that it replaces."""
    first, second = text.replace("v_dual_", "v_").split(" :: ")
    held = AsmOperand("row", b.temporary(2), 2)
    _lower(b, first, held)
    _lower(b, second)
    destination = split(first.partition(" ")[2])[0][0]
    b.write(destination, "mov_b64" if destination.count == 2 else "mov_b32", held.index)


def _sample(b: StepBuilder, text: str, before: bool) -> None:
    """The first operand after the instruction, and the others before it, with abs and neg applied."""
    try:
        operands = split(text.partition(" :: ")[0].partition(" ")[2])[0]
    except Unsupported:  # wait counts and the like
        return
    uses = list(b.uses)
    for position, operand in enumerate(operands):
        if before == (position > 0) and operand.kind != "none":
            for word in range(operand.count):
                row = b.words(operand.part(word), min(position - 1, 2) if position else DST)
                if operand.count == 1:
                    row = b.with_signs(row, operand, TYPES["f"])
                b.emit(control_steps.sample, a=row, x=position, y=word)
    b.uses = uses
