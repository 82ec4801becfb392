"""Scalar loads, and buffer, global and flat instructions."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, StepBuilder, lowers
from fmha_ref.gpu.emulator.lower.lanes import LANE
from fmha_ref.gpu.emulator.state import EXEC, IN_GLOBAL, IN_LDS, IN_SCRATCH, LDS_ACCESSES, M0, VECTOR_LOADS, ZERO
from fmha_ref.gpu.emulator.steps import atomics, lanes, lds, memory, regions, scalar, scratch, tensor
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported

_DESCRIPTORS = {"gfx9": memory.GFX9, "gfx11": memory.GFX11, "gfx1250": memory.GFX1250}
ATOMICS = {
    "add": atomics.ADD, "sub": atomics.SUB, "and": atomics.AND, "or": atomics.OR, "xor": atomics.XOR,
    "swap": atomics.SWAP, "cmpswap": atomics.COMPARE_AND_SWAP, "inc": atomics.INCREMENT, "dec": atomics.DECREMENT,
    "umin": atomics.UNSIGNED_MIN, "umax": atomics.UNSIGNED_MAX, "smin": atomics.SIGNED_MIN, "smax": atomics.SIGNED_MAX,
    "add_f32": atomics.FLOAT_ADD, "min_f32": atomics.FLOAT_MIN, "max_f32": atomics.FLOAT_MAX,
    "add_f64": atomics.FLOAT_ADD, "min_f64": atomics.FLOAT_MIN, "max_f64": atomics.FLOAT_MAX,
    "pk_add_bf16": atomics.BF16_ADD, "pk_add_f16": atomics.FP16_ADD,
}  # fmt: skip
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
        b.assumed = not b.isa.d16_keeps_other_half  # LLVM says that it is cleared, and the manuals that it is kept
        b.insert(destination, row, 16 * data.half, 16, keep=b.isa.d16_keeps_other_half)


def stored(b: StepBuilder, source: AsmOperand, slot: int, data: LaneData) -> int:
    """The rows from which a store takes its bytes."""
    row = b.register(source, slot, data.rows)
    return b.extract(row, 16, 16) if data.half or source.half else row


class Access(NamedTuple):
    """An instruction whose addresses have been formed."""

    data: AsmOperand
    slot: int  # the data's field of s_set_vgpr_msb
    in_global: int = EXEC  # the lanes that go to global memory
    offsets: int | None = None  # the row of their addresses, if the lanes IN_SCRATCH or IN_LDS may go elsewhere


def _order(b: StepBuilder, size: int, role: int) -> int:
    """A load or store of a word or two may be an atomic one, which `role` then describes."""
    if size > 8:
        return 0
    if re.search(b.isa.bypasses_caches, b.text):
        return state.CONCURRENT | role
    return state.CONCURRENT if b.before_swap and role == state.ACQUIRES and size >= 4 else 0


def _buffer_address(b: StepBuilder, operands: list[AsmOperand], size: int, whole: bool = False) -> Access:
    data, indices, descriptor, soffset = [_OFF, *operands][-4:]
    indexed, offset_given = b.modifiers.pop("idxen", False), b.modifiers.pop("offen", False)
    flags = _DESCRIPTORS[b.isa.descriptor] | memory.INDEXED * indexed | memory.OFFSET_GIVEN * offset_given
    flags |= memory.WHOLE * whole | memory.SOFFSET_UNCHECKED * (not b.settings.soffset_checked)
    row = b.register(indices, SRC0, indexed + offset_given) if indexed or offset_given else 0
    fields = {"b": b.scalar(descriptor), "c": b.scalar(soffset), "x": b.modifiers.pop("offset", 0)}
    access = Access(data, DST)
    if b.isa.scratch_by_buffer and not (indexed or whole or data is _OFF):
        offsets = b.into_temporary(scratch.split_buffer, a=row if offset_given else b.constant(0), **fields)
        access = Access(data, DST, IN_GLOBAL, offsets)
    b.emit(memory.buffer_address, a=row, **fields, y=size, z=flags, mask=access.in_global)
    return access


def _global_address(b: StepBuilder, offsets: AsmOperand, base: AsmOperand, size: int) -> None:
    if base.kind == "none":
        row = b.register(offsets, SRC0, 2)
    else:
        scale = b.constant(size if b.modifiers.pop("scale_offset", False) else 1)
        name = "mad_i64_i32" if b.isa.signed_lane_offset else "mad_u64_u32"
        zero = b.words(_OFF, None, 64)
        row = b.compute(name, b.register(offsets, SRC0), scale, zero)
    b.emit(memory.flat_address, a=row, b=b.scalar(base), x=b.modifiers.pop("offset", 0), y=size)


def _address(b: StepBuilder, space: str, size: int, is_load: bool, whole: bool = False) -> Access:
    if space == "buffer":
        return _buffer_address(b, b.operands, size, whole)
    first, second, base = [*b.operands, _OFF][:3]
    _global_address(b, second if is_load else first, base, size)
    access = Access(first, DST) if is_load else Access(second, SRC1)
    if space == "flat":
        return access._replace(in_global=IN_GLOBAL, offsets=b.into_temporary(scratch.split_flat))
    return access


def _load_to_lds(
    b: StepBuilder, data: LaneData, lds_addresses: int, offset: int, queue: int = VECTOR_LOADS, mask: int = EXEC
) -> None:
    """Lanes whose global address is out of range write zeros."""
    rows = b.temporary(data.rows)
    b.emit(memory.load, d=rows, y=data.size, mask=mask)
    b.emit(lds.store, d=rows, a=lds_addresses, x=offset, y=data.size, z=queue, mask=mask)
    b.issue(queue)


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
    access = _address(b, "global", data.size, is_load=True)
    addresses = b.register(access.data, access.slot)
    moved = b.compute("add_u32", addresses, b.constant(offset))
    is_on = b.compute("cmp_lt_u32", moved, b.constant(lds.TURNED_OFF))  # A lane that is not does not load either.
    b.emit(lanes.ballot, d=IN_GLOBAL, a=is_on, y=2, mask=EXEC)
    _load_to_lds(b, data, addresses, offset, state.ASYNC_LOADS, IN_GLOBAL)


@lowers(r"global_store_async_from_lds_(\w+)")
def _async_from_lds(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.get("offset", 0)
    access = _address(b, "global", data.size, is_load=False)
    rows = b.temporary(data.rows)
    b.emit(lds.load, d=rows, a=b.register(access.data, SRC1), x=offset, y=data.size, z=state.ASYNC_STORES, mask=EXEC)
    b.emit(memory.store, d=rows, y=data.size, z=regions.PLAIN, mask=EXEC)
    b.issue(state.ASYNC_STORES)


@lowers(r"(buffer|global|flat)_load_(\w+)")
def _load(b: StepBuilder, space: str, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.get("offset", 0)
    if space == "buffer" and b.modifiers.pop("lds", False):
        _buffer_address(b, b.operands[-3:], data.size)
        _load_to_lds(b, data, _lanes_from_m0(b, data), offset)
        return
    access = _address(b, space, data.size, is_load=True)
    order = _order(b, data.size, state.ACQUIRES)
    with loading(b, access.data, data) as row:
        b.emit(memory.load, d=row, c=order, y=data.size, mask=access.in_global)
        if access.offsets is not None:
            b.emit(scratch.access, d=row, a=access.offsets, y=data.size, mask=IN_SCRATCH)
        if access.offsets is not None and space == "flat":
            is_update = state.CONCURRENT * b.before_swap & order
            b.emit(lds.load, d=row, a=access.offsets, c=is_update, y=data.size, z=LDS_ACCESSES, mask=IN_LDS)
    b.issue(VECTOR_LOADS, access.data, data.half, flat=space == "flat")


@lowers(r"(buffer|global|flat)_store_(\w+)")
def _store(b: StepBuilder, space: str, suffix: str) -> None:
    data = data_of(suffix)
    access = _address(b, space, data.size, is_load=False)
    rows = stored(b, access.data, access.slot, data)
    order = _order(b, data.size, state.RELEASES)
    b.emit(memory.store, d=rows, c=order, y=data.size, z=regions.PLAIN, mask=access.in_global)
    if access.offsets is not None:
        b.emit(scratch.access, d=rows, a=access.offsets, y=data.size, z=1, mask=IN_SCRATCH)
    if access.offsets is not None and space == "flat":
        b.emit(lds.store, d=rows, a=access.offsets, y=data.size, z=LDS_ACCESSES, mask=IN_LDS)
    b.issue(b.isa.store_queue, flat=space == "flat")


@lowers(rf"(buffer|global|flat)_atomic_({'|'.join(ATOMICS)})(_x2)?")
def _atomic(b: StepBuilder, space: str, name: str, wide: str | None) -> None:
    returns = "sc0" in b.modifiers or "glc" in b.modifiers or "RETURN" in b.modifiers.get("th", "")
    size = 8 if wide or name.endswith("64") else 4
    words = size // 4
    result = (b.operands.pop(0) if space != "buffer" else b.operands[0]).part(0, words) if returns else None
    access = _address(b, space, size, is_load=False, whole=True)
    operands = b.register(access.data, access.slot, 2 * words if name == "cmpswap" else words)
    old = b.register(result, DST, words) if result else b.temporary(2)
    order = state.CONCURRENT | state.RELEASES | state.ACQUIRES * returns
    fields = {"c": order, "y": size, "z": ATOMICS[name]}
    if returns or name in ("cmpswap", "swap"):
        b.emit(memory.exchange, d=old, b=operands, **fields, mask=access.in_global)
    else:
        b.emit(memory.store, d=operands, **fields, mask=access.in_global)
    if access.offsets is not None:
        b.emit(lds.atomic, d=old, a=access.offsets, b=operands, **fields, mask=IN_LDS)
        b.emit(scratch.refuse_atomic)
    b.issue(VECTOR_LOADS if returns else b.isa.store_queue, result, flat=space == "flat")
    if space == "buffer":  # Its result is also its operand.
        b.queue = -1


@lowers(r"s_(buffer_)?load_([us]byte|[us]short|dword(?:x\d+)?)")
def _scalar_load(b: StepBuilder, is_bounded: str | None, suffix: str) -> None:
    destination, base, extra = b.operands
    size = 4 * destination.count if "dword" in suffix else data_of(suffix).size
    register, offset = (ZERO, extra.value()) if extra.kind == "constant" else (b.scalar(extra), 0)
    if register != ZERO and b.modifiers.pop("scale_offset", False):
        scaled = b.scalar_temporary()
        b.emit(scalar.handler("mul_i32"), d=scaled, a=register, b=b.scalar_constant(size), x=-1, y=1)
        register = scaled
    offset += b.modifiers.pop("offset", 0)
    result = b.scalar_result(destination)
    order = _order(b, size, state.ACQUIRES)
    form = _DESCRIPTORS[b.isa.descriptor] if is_bounded else -1
    b.emit(memory.scalar_load, d=result, a=b.scalar(base), b=register, c=order, x=offset, y=size, z=form)
    if suffix in ("sbyte", "sshort"):
        b.emit(scalar.handler(f"sext_i32_i{8 * size}"), d=result, a=result, x=-1, y=1)
    b.issue(state.SCALAR_LOADS, destination)


@lowers(r"tensor_(load_to|store_from)_lds")
def _tensor(b: StepBuilder, direction: str) -> None:
    first, second, *further = b.operands
    third, fourth = (-1 if group.kind == "none" else b.scalar(group) for group in [*further, _OFF, _OFF][:2])
    b.emit(tensor.transfer, a=b.scalar(first), b=b.scalar(second), c=third, d=fourth, z=direction == "store_from")
    b.issue(state.TENSORS)
