"""One instruction's text, as steps."""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from fmha_ref.arith.gpus import Gpu
from fmha_ref.gpu.emulator.instruction_sets import gfx9_name
from fmha_ref.gpu.emulator.lower import control, lanes, lds, matrix, memory, scalar, scaled, vector  # noqa: F401
from fmha_ref.gpu.emulator.lower.builder import DST, LOWERINGS, Lowering, Step, StepBuilder
from fmha_ref.gpu.emulator.settings import EmulatorSettings
from fmha_ref.gpu.emulator.steps import control as control_steps
from fmha_ref.gpu.emulator.steps.lanewise import TYPES
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported, split

# These modifiers concern caches, which the emulator does not have.
_NO_EFFECT = {"sc0", "sc1", "nt", "nv", "glc", "slc", "dlc", "scope", "th", "matrix_a_reuse", "matrix_b_reuse"}


class Lowered(NamedTuple):
    """An instruction's steps, the rows that they need, and what the emulator lacks if it cannot run it."""

    steps: tuple[Step, ...]
    rows: int
    refusal: str | None = None


@lru_cache(maxsize=1 << 16)
def lower(gpu: Gpu, settings: EmulatorSettings, banks: int, text: str, watched: bool) -> Lowered:
    """Lower one line of assembly. An unknown instruction becomes a step that traps if a wave reaches it."""
    b = StepBuilder(gpu, settings, banks)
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
        return Lowered((Step(control_steps.refuse),), b.rows, str(reason))
    except (ValueError, IndexError, KeyError, TypeError):  # other operands than the lowering expects
        return Lowered((Step(control_steps.refuse),), b.rows, "this form of the opcode")
    return Lowered(tuple(b.steps) or (Step(control_steps.nothing),), b.rows)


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
    if control.NO_EFFECT.fullmatch(name) or text == "s_sendmsg sendmsg(MSG_DEALLOC_VGPRS)":
        return
    if name.startswith(("s_getreg", "s_setreg")):
        return control.hardware_register(b, name, rest)
    lowering, groups = _rule(name)
    b.operands, b.modifiers = split(rest)
    if result:
        if "fmac" in name:
            b.operands.append(vector.accumulator(b, b.operands[0]))
        b.operands[0] = result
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
    for position, operand in enumerate(operands):
        if before == (position > 0) and operand.kind != "none":
            for word in range(operand.count):
                row = b.words(operand.part(word), min(position - 1, 2) if position else DST)
                if operand.count == 1:
                    row = b.with_signs(row, operand, TYPES["f"])
                b.emit(control_steps.sample, a=row, x=position, y=word)
