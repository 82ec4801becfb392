"""Scalar loads, and buffer, global and flat instructions. A flat address is always taken as global memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, StepBuilder, lowers
from fmha_ref.gpu.emulator.lower.lanes import LANE
from fmha_ref.gpu.emulator.state import M0, ZERO
from fmha_ref.gpu.emulator.steps import lds, memory, regions, scalar, tensor
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported

_DESCRIPTORS = {"gfx9": memory.GFX9, "gfx11": memory.GFX11, "gfx1250": memory.GFX1250}
_ATOMICS = {name: index for index, name in enumerate(regions.ATOMICS)} | {"cmpswap": regions.COMPARE_AND_SWAP}
_OFF = AsmOperand("none")
_SIZES = {
    **dict.fromkeys(("byte", "ubyte", "sbyte", "b8", "u8", "i8"), 1),
    **dict.fromkeys(("short", "ushort", "sshort", "b16", "u16", "i16"), 2),
    "dword": 4, "dwordx2": 8, "dwordx3": 12, "dwordx4": 16, "b32": 4, "b64": 8, "b96": 12, "b128": 16,
}  # fmt: skip


class LaneData(NamedTuple):
    """How many bytes a lane moves in a load or store, and where they lie in its registers."""

    size: int
    signed: bool
    half: int | None  # a `_d16` form touches only this half of the register

    @property
    def rows(self) -> int:
        """How many registers they take."""
        return -(-self.size // 4)


def data_of(suffix: str) -> LaneData:
    """What a mnemonic's suffix, such as `dwordx2` or `short_d16_hi`, means."""
    kind, _, half = suffix.partition("_")
    if kind not in _SIZES or half not in ("", "d16", "d16_hi"):
        raise Unsupported("the opcode")
    return LaneData(_SIZES[kind], kind in ("sbyte", "sshort", "i8", "i16"), int(half == "d16_hi") if half else None)


@contextmanager
def loading(b: StepBuilder, destination: AsmOperand, data: LaneData) -> Iterator[int]:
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


def stored(b: StepBuilder, source: AsmOperand, slot: int, data: LaneData) -> int:
    """The rows from which a store takes its bytes."""
    row = b.register(source, slot, data.rows)
    return b.extract(row, 16, 16) if data.half or source.half else row


def _buffer_address(b: StepBuilder, operands: list[AsmOperand], size: int, whole: bool = False) -> None:
    lanes, descriptor, soffset = operands
    indexed, offset_given = b.modifiers.pop("idxen", False), b.modifiers.pop("offen", False)
    flags = _DESCRIPTORS[b.isa.descriptor] | memory.INDEXED * indexed | memory.OFFSET_GIVEN * offset_given
    flags |= memory.WHOLE * whole | memory.SOFFSET_UNCHECKED * (not b.settings.soffset_checked)
    row = b.register(lanes, SRC0, indexed + offset_given) if indexed or offset_given else 0
    offset = b.modifiers.pop("offset", 0)
    b.emit(memory.buffer_address, a=row, b=b.scalar(descriptor), c=b.scalar(soffset), x=offset, y=size, z=flags)


def _global_address(b: StepBuilder, lanes: AsmOperand, base: AsmOperand, size: int) -> None:
    if base.kind == "none":
        row = b.register(lanes, SRC0, 2)
    else:
        scale = b.constant(size if b.modifiers.pop("scale_offset", False) else 1)
        name = "mad_i64_i32" if b.isa.signed_lane_offset else "mad_u64_u32"
        zero = b.words(_OFF, None, 64)
        row = b.compute(name, b.register(lanes, SRC0), scale, zero)
    b.emit(memory.flat_address, a=row, b=b.scalar(base), x=b.modifiers.pop("offset", 0), y=size)


def _address(b: StepBuilder, space: str, size: int, is_load: bool, whole: bool = False) -> tuple[AsmOperand, int]:
    """Form the addresses. Returns the data operand, and its field of s_set_vgpr_msb."""
    if space == "buffer":
        _buffer_address(b, b.operands[1:], size, whole)
        return b.operands[0], DST
    first, second, base = [*b.operands, _OFF][:3]
    _global_address(b, second if is_load else first, base, size)
    return (first, DST) if is_load else (second, SRC1)


def _load_to_lds(b: StepBuilder, data: LaneData, lds_addresses: int, offset: int) -> None:
    """Lanes that are out of range write zeros."""
    rows = b.temporary(data.rows)
    b.emit(memory.load, d=rows, y=data.size)
    b.emit(lds.store, d=rows, a=lds_addresses, x=offset, y=data.size)


def _lanes_from_m0(b: StepBuilder, data: LaneData) -> int:
    if data.size < 4:
        raise Unsupported("a load to LDS of less than a dword")
    start = b.extract(b.words(AsmOperand("s", M0), None), 0, b.isa.lds_pointer_bits)
    return b.compute("add_u32", start, b.by_lane(LANE * (4 if data.size == 4 else 16)))


@lowers(r"global_load_lds_(\w+)")
def _global_to_lds(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.get("offset", 0)
    _global_address(b, b.operands[0], b.operands[1], data.size)
    _load_to_lds(b, data, _lanes_from_m0(b, data), offset)


@lowers(r"global_load_async_to_lds_(\w+)")
def _async_to_lds(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.get("offset", 0)  # the offset moves both addresses
    _load_to_lds(b, data, b.register(*_address(b, "global", data.size, is_load=True)), offset)


@lowers(r"(buffer|global|flat)_load_(\w+)")
def _load(b: StepBuilder, space: str, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.get("offset", 0)
    if space == "buffer" and b.modifiers.pop("lds", False):
        _buffer_address(b, b.operands[-3:], data.size)
        _load_to_lds(b, data, _lanes_from_m0(b, data), offset)
        return
    with loading(b, _address(b, space, data.size, is_load=True)[0], data) as row:
        b.emit(memory.load, d=row, y=data.size)


@lowers(r"(buffer|global|flat)_store_(\w+)")
def _store(b: StepBuilder, space: str, suffix: str) -> None:
    data = data_of(suffix)
    b.emit(memory.store, d=stored(b, *_address(b, space, data.size, is_load=False), data), y=data.size, z=regions.PLAIN)


@lowers(rf"(buffer|global|flat)_atomic_({'|'.join(_ATOMICS)})")
def _atomic(b: StepBuilder, space: str, name: str) -> None:
    returns = "sc0" in b.modifiers or "glc" in b.modifiers or "RETURN" in b.modifiers.get("th", "")
    destination = b.operands.pop(0) if returns and space != "buffer" else b.operands[0]
    source, slot = _address(b, space, 4, is_load=False, whole=True)
    row = b.register(source, slot, 2 if name == "cmpswap" else 1)
    if returns or name == "cmpswap":
        old = b.register(destination, DST) if returns else b.temporary()
        b.emit(memory.exchange, d=old, a=row, y=4, z=_ATOMICS[name])
    else:
        b.emit(memory.store, d=row, y=4, z=_ATOMICS[name])


@lowers(r"s_load_(ubyte|ushort|dword(?:x\d+)?)")
def _scalar_load(b: StepBuilder, suffix: str) -> None:
    destination, base, extra = b.operands
    size = 4 * destination.count if "dword" in suffix else data_of(suffix).size
    register, offset = (ZERO, extra.value()) if extra.kind == "constant" else (b.scalar(extra), 0)
    if register != ZERO and b.modifiers.pop("scale_offset", False):
        scaled = b.scalar_temporary()
        b.emit(scalar.handler("mul_i32"), d=scaled, a=register, b=b.scalar_constant(size), x=-1, y=1)
        register = scaled
    offset += b.modifiers.pop("offset", 0)
    b.emit(memory.scalar_load, d=b.scalar_result(destination), a=b.scalar(base), b=register, x=offset, y=size)


@lowers(r"tensor_(load_to|store_from)_lds")
def _tensor(b: StepBuilder, direction: str) -> None:
    first, second, *further = b.operands
    if any(group.kind != "none" for group in further):
        raise Unsupported("a tensor of more than two dimensions")
    b.emit(tensor.transfer, a=b.scalar(first), b=b.scalar(second), z=direction == "store_from")
