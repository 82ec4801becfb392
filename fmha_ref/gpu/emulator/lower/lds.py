"""LDS and scratch instructions."""

import numpy as np

from fmha_ref.gpu.emulator import state
from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, SRC2, StepBuilder, lowers, table
from fmha_ref.gpu.emulator.lower.memory import ATOMICS, LaneData, data_of, loading, stored
from fmha_ref.gpu.emulator.state import EXEC, LANES, LDS_ACCESSES, VECTOR_LOADS
from fmha_ref.gpu.emulator.steps import lanes, lds, scratch
from fmha_ref.gpu.emulator.syntax import AsmOperand

_RENAMED_ATOMICS = {"wrxchg": "swap", "cmpst": "cmpswap", "cmpstore": "cmpswap"}
# Transposing reads: (bytes a lane, bits an element, (lane, element) -> the lane and element that it receives).
_TRANSPOSES = {
    "b64_tr_b16": (8, 16, lambda lane, e: (lane // 16 * 16 + 4 * e + lane % 16 // 4, lane % 4)),
    "b64_tr_b8": (8, 8, lambda lane, e: (lane // 16 * 16 + 2 * e + lane % 16 // 8, lane % 8)),
    "b64_tr_b4": (8, 4, lambda lane, e: (lane // 16 * 16 + e, lane % 16)),
    "tr16_b128": (16, 16, lambda lane, e: (lane // 8 * 8 + e, lane % 8)),
    "tr8_b64": (8, 8, lambda lane, e: (lane // 16 * 16 + lane % 16 // 8 * 4 + e % 4 + 8 * (e // 4), lane % 8)),
}


def _load(b: StepBuilder, into: int, address: int, offset: int, size: int) -> None:
    order = state.CONCURRENT if b.before_swap and size in (4, 8) else 0
    b.emit(lds.load, d=into, a=address, c=order, x=offset, y=size, z=LDS_ACCESSES, mask=EXEC)


def _store(b: StepBuilder, source: AsmOperand, slot: int, offset: int, data: LaneData) -> None:
    rows, address = stored(b, source, slot, data), b.register(b.operands[0], SRC0)
    b.emit(lds.store, d=rows, a=address, x=offset, y=data.size, z=LDS_ACCESSES, mask=EXEC)


@lowers(f"ds_read_({'|'.join(_TRANSPOSES)})")
def _read_transposed(b: StepBuilder, form: str) -> None:
    size, unit, origin = _TRANSPOSES[form]
    destination, address = b.operands
    rows = size // 4
    per_word = 32 // unit
    read = b.temporary(rows)
    _load(b, read, b.register(address, SRC0), b.modifiers.pop("offset", 0), size)
    register, lane, place = np.indices((rows, LANES, per_word))
    lane, element = origin(lane, register * per_word + place)
    index = table((element // per_word * LANES + lane) * per_word + element % per_word, np.uint16)
    b.emit(lanes.rearrange, d=b.register(destination, DST, rows), a=read, x=index, y=rows, z=unit, mask=EXEC)
    b.issue(LDS_ACCESSES, destination)


@lowers(r"ds_(read|write)2(st64)?_(b32|b64)")
def _two_addresses(b: StepBuilder, action: str, strided: str | None, suffix: str) -> None:
    data = data_of(suffix)
    offsets = [b.modifiers.pop(f"offset{n}", 0) * data.size * (64 if strided else 1) for n in range(2)]
    if action == "read":
        first = b.register(b.operands[0], DST, 2 * data.rows)
        address = b.register(b.operands[1], SRC0)
        address = b.compute("mov_b32", address)  # the first read may overwrite it
        for n, offset in enumerate(offsets):
            _load(b, first + n * data.rows, address, offset, data.size)
    else:
        for n, offset in enumerate(offsets):
            _store(b, b.operands[1 + n], SRC1 + n, offset, data)
    b.issue(LDS_ACCESSES, b.operands[0] if action == "read" else None)


@lowers(r"ds_read_(\w+)")
def _read(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    with loading(b, b.operands[0], data) as row:
        _load(b, row, b.register(b.operands[1], SRC0), b.modifiers.pop("offset", 0), data.size)
    b.issue(LDS_ACCESSES, b.operands[0], data.half)


@lowers(r"ds_write_(\w+)")
def _write(b: StepBuilder, suffix: str) -> None:
    _store(b, b.operands[1], SRC1, b.modifiers.pop("offset", 0), data_of(suffix))
    b.issue(LDS_ACCESSES)


@lowers(r"ds_(add|sub|inc|dec|min|max|and|or|xor|wrxchg|cmpst|cmpstore|pk_add)(_rtn)?_([iub]32|[iub]64|f32|f64|b?f16)")
def _atomic(b: StepBuilder, name: str, returns: str | None, kind: str) -> None:
    result = b.operands.pop(0) if returns else None
    address, *values = b.operands
    size = 8 if kind.endswith("64") else 4
    rows = [b.register(value, slot, size // 4) for value, slot in zip(values, (SRC1, SRC2), strict=False)]
    if name == "cmpst":  # gfx9 takes what it expects first
        rows.reverse()
    operands = b.temporary(size // 4 * len(rows))
    for n, row in enumerate(rows):
        b.compute(f"mov_b{8 * size}", row, into=operands + n * size // 4)
    if "f" in kind:
        name = f"{name}_{kind}"
    elif name in ("min", "max"):
        name = ("s" if kind[0] == "i" else "u") + name
    b.emit(
        lds.atomic,
        d=b.register(result, DST, size // 4) if result else b.temporary(2),
        a=b.register(address, SRC0),
        b=operands,
        c=state.CONCURRENT | state.ACQUIRES * bool(returns),
        x=b.modifiers.pop("offset", 0),
        y=size,
        z=ATOMICS[_RENAMED_ATOMICS.get(name, name)],
        mask=EXEC,
    )
    b.issue(LDS_ACCESSES, result)


@lowers(r"scratch_(load|store)_(\w+)")
def _scratch(b: StepBuilder, action: str, suffix: str) -> None:
    data = data_of(suffix)
    offset = b.modifiers.pop("offset", 0)
    register, lane_part = b.operands[:2] if action == "load" else b.operands[1::-1]
    lanes_ = b.words(lane_part, SRC0)
    if b.modifiers.pop("scale_offset", False):
        lanes_ = b.compute("mul_lo_u32", lanes_, b.constant(data.size))
    address = b.compute("add_u32", lanes_, b.words(b.operands[2], None))
    if action == "store":
        b.emit(scratch.access, d=stored(b, register, SRC1, data), a=address, x=offset, y=data.size, z=1, mask=EXEC)
        b.issue(b.isa.store_queue)
    else:
        with loading(b, register, data) as row:
            b.emit(scratch.access, d=row, a=address, x=offset, y=data.size, mask=EXEC)
        b.issue(VECTOR_LOADS, register, data.half)
