"""LLVM's assembly syntax, as operands and modifiers."""

import re
import struct
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fmha_ref.gpu.emulator.state import EXEC, M0, PRIVATE_BASE, SCC, SHARED_BASE, TTMP, VCC

_NAMED = {
    "vcc": (VCC, 2), "vcc_lo": (VCC, 1), "vcc_hi": (VCC + 1, 1), "m0": (M0, 1), "src_scc": (SCC, 1),
    "exec": (EXEC, 2), "exec_lo": (EXEC, 1), "exec_hi": (EXEC + 1, 1),
    "flat_scratch_lo": (102, 1), "flat_scratch_hi": (103, 1),  # gfx90a's kernels set them as they start
}  # fmt: skip
_APERTURES = {
    "src_shared_base": SHARED_BASE,
    "src_private_base": PRIVATE_BASE,
    "src_flat_scratch_base_lo": PRIVATE_BASE,
    "src_flat_scratch_base_hi": PRIVATE_BASE >> 32,
}
_FILES = {"v": ("v", 0), "a": ("v", 256), "s": ("s", 0), "ttmp": ("s", TTMP)}
_REGISTER = re.compile(r"(?P<file>v|a|s|ttmp)\[?(?P<first>\d+)(?::(?P<last>\d+)\])?(?:\.(?P<half>[lh]))?")
_WRAPPERS = {r"neg\((.*)\)|-([^\d].*)": "neg", r"\|(.*)\||abs\((.*)\)": "abs", r"sext\((.*)\)": "sext"}
_TOKEN = re.compile(r"(?:[^\s,(\[]|\([^)]*\)|\[[^\]]*\])+")
_FLAGS = re.compile(r"offen|idxen|lds|gds|sc[01]|nt|nv|glc|slc|dlc|clamp|scale_offset|row_\w*mirror|matrix_._reuse")

Modifiers = dict[str, Any]  # by name: True for a flag, or else a number, a list of numbers or a word


class Unsupported(Exception):
    """Why an instruction cannot be emulated."""


@dataclass(frozen=True)
class AsmOperand:
    """An operand of an instruction: `count` registers from `index` on, or a constant."""

    kind: str  # v (accumulators follow the 256 VGPRs), s, constant, none (`null` or `off`), or row: a temporary
    index: int = 0
    count: int = 1
    text: str = "0"  # of a constant
    half: int | None = None  # 1 for `.h`
    neg: bool = False
    abs: bool = False
    sext: bool = False

    def value(self, bits: int = 32, is_float: bool = False) -> int:
        """A constant's bits. Those of `1.0` depend on the width, and a float64 literal gives the upper word."""
        if "." in self.text:
            return int.from_bytes(struct.pack({16: "<e", 32: "<f", 64: "<d"}[bits], float(self.text)), "little")
        value = int(self.text, 0)
        return value << 32 if is_float and bits == 64 and "x" in self.text and value < 2**32 else value

    def part(self, word: int, count: int = 1) -> "AsmOperand":
        """Some registers of a wider operand."""
        return replace(self, index=self.index + word, count=count)


@lru_cache(maxsize=8192)
def operand(text: str) -> AsmOperand:
    """Parse one operand, such as `-|v3|`, `s[4:7]` or `0x10`."""
    for pattern, flag in _WRAPPERS.items():
        if found := re.fullmatch(pattern, text):
            changes: Modifiers = {flag: True}
            return replace(operand(found[found.lastindex or 1]), **changes)
    if text in _NAMED:
        return AsmOperand("s", *_NAMED[text])
    if text in _APERTURES:
        return AsmOperand("constant", text=str(_APERTURES[text]))
    if text in ("null", "off"):
        return AsmOperand("none")
    if found := _REGISTER.fullmatch(text):
        kind, origin = _FILES[found["file"]]
        first = int(found["first"])
        count = int(found["last"] or first) - first + 1
        half = "lh".index(found["half"]) if found["half"] else None
        return AsmOperand(kind, origin + first, count, half=half)
    if found := re.fullmatch(r"(?:lit(?:64)?\()?(-?(?:0x[0-9a-f]+|\d+(?:\.\d+)?))\)?", text):
        return AsmOperand("constant", text=found[1])
    raise Unsupported(f"the operand {text}")


def split(text: str) -> tuple[list[AsmOperand], Modifiers]:
    """The operands and the modifiers in the text that follows a mnemonic."""
    operands = []
    modifiers: Modifiers = {}
    for token in _TOKEN.findall(text):
        if found := re.fullmatch(r"([a-z_0-9]+):(.+)", token):
            modifiers[found[1]] = _modifier(found[2])
        elif _FLAGS.fullmatch(token):
            modifiers[token] = True
        else:
            operands.append(operand(token))
    return operands, modifiers


def _modifier(text: str) -> int | list[int] | str:
    if text.startswith("["):
        return [int(item) for item in text[1:-1].split(",")]
    return int(text, 0) if re.fullmatch(r"-?(0x[0-9a-f]+|\d+)", text) else text
