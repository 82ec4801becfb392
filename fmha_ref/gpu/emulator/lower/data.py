"""What every load and store shares: how many bytes a lane moves, and where they lie in its registers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fmha_ref.gpu.emulator.lower.builder import DST, StepBuilder
from fmha_ref.gpu.emulator.syntax import Operand, Unsupported

_SIZES = {
    **dict.fromkeys(("byte", "ubyte", "sbyte", "b8", "u8", "i8"), 1),
    **dict.fromkeys(("short", "ushort", "sshort", "b16", "u16", "i16"), 2),
    "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16, "b32": 4, "b64": 8, "b96": 12, "b128": 16,
}  # fmt: skip


class Data(NamedTuple):
    size: int
    signed: bool
    half: int | None  # a `_d16` form touches only this half of the register

    @property
    def rows(self) -> int:
        return -(-self.size // 4)


def data_of(suffix: str) -> Data:
    kind, _, half = suffix.partition("_")
    if kind not in _SIZES or half not in ("", "d16", "d16_hi"):
        raise Unsupported("the opcode")
    return Data(_SIZES[kind], kind in ("sbyte", "sshort", "i8", "i16"), int(half == "d16_hi") if half else None)


@contextmanager
def loading(b: StepBuilder, destination: Operand, data: Data) -> Iterator[int]:
    """The rows that a load fills, zero-extended. Afterwards a narrow value is extended or placed."""
    if not data.signed and data.half is None:
        yield b.register(destination, DST, data.rows)
        return
    row = b.temporary()
    yield row
    row = b.extract(row, 0, 8 * data.size, data.signed)
    if data.half is None:
        b.write(destination, "mov_b32", row)
    else:
        b.insert(destination, row, 16 * data.half, 16)


def stored(b: StepBuilder, source: Operand, slot: int, data: Data) -> int:
    row = b.register(source, slot, data.rows)
    return b.extract(row, 16, 16) if data.half or source.half else row
