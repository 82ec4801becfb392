"""LDS and scratch instructions."""

import numpy as np

from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, StepBuilder, lowers, table
from fmha_ref.gpu.emulator.lower.memory import data_of, loading, stored
from fmha_ref.gpu.emulator.state import EXEC, LANES
from fmha_ref.gpu.emulator.steps import lanes, lds

# Transposing reads: (bytes a lane, bytes an element, (lane, element) -> the lane and element that it receives).
_TRANSPOSES = {
    "b64_tr_b16": (8, 2, lambda lane, e: (lane // 16 * 16 + 4 * e + lane % 16 // 4, lane % 4)),
    "b64_tr_b8": (8, 1, lambda lane, e: (lane // 16 * 16 + 2 * e + lane % 16 // 8, lane % 8)),
    "tr16_b128": (16, 2, lambda lane, e: (lane // 8 * 8 + e, lane % 8)),
    "tr8_b64": (8, 1, lambda lane, e: (lane // 16 * 16 + lane % 16 // 8 * 4 + e % 4 + 8 * (e // 4), lane % 8)),
}


@lowers(f"ds_read_({'|'.join(_TRANSPOSES)})")
def _read_transposed(b: StepBuilder, form: str) -> None:
    size, unit, origin = _TRANSPOSES[form]
    destination, address = b.operands
    rows = size // 4
    per_word = 4 // unit
    read = b.temporary(rows)
    b.emit(lds.load, d=read, a=b.register(address, SRC0), x=b.modifiers.pop("offset", 0), y=size)
    register, lane, place = np.indices((rows, LANES, per_word))
    lane, element = origin(lane, register * per_word + place)
    index = table((element // per_word * LANES + lane) * per_word + element % per_word, np.uint16)
    b.emit(lanes.rearrange, d=b.register(destination, DST, rows), a=read, x=index, y=rows, z=unit, mask=EXEC)


@lowers(r"ds_(read|write)2(st64)?_(b32|b64)")
def _two_addresses(b: StepBuilder, action: str, strided: str | None, suffix: str) -> None:
    data = data_of(suffix)
    offsets = [b.modifiers.pop(f"offset{n}", 0) * data.size * (64 if strided else 1) for n in range(2)]
    if action == "read":
        first = b.register(b.operands[0], DST, 2 * data.rows)
        address = b.register(b.operands[1], SRC0)
        address = b.compute("mov_b32", address)  # the first read may overwrite it
        for n, offset in enumerate(offsets):
            b.emit(lds.load, d=first + n * data.rows, a=address, x=offset, y=data.size)
    else:
        for n, offset in enumerate(offsets):
            source = stored(b, b.operands[1 + n], SRC1 + n, data)
            b.emit(lds.store, d=source, a=b.register(b.operands[0], SRC0), x=offset, y=data.size)


@lowers(r"ds_read_(\w+)")
def _read(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    with loading(b, b.operands[0], data) as row:
        b.emit(lds.load, d=row, a=b.register(b.operands[1], SRC0), x=b.modifiers.pop("offset", 0), y=data.size)


@lowers(r"ds_write_(\w+)")
def _write(b: StepBuilder, suffix: str) -> None:
    data = data_of(suffix)
    source = stored(b, b.operands[1], SRC1, data)
    b.emit(lds.store, d=source, a=b.register(b.operands[0], SRC0), x=b.modifiers.pop("offset", 0), y=data.size)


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
        b.emit(lds.scratch, d=stored(b, register, SRC1, data), a=address, x=offset, y=data.size, z=1)
    else:
        with loading(b, register, data) as row:
            b.emit(lds.scratch, d=row, a=address, x=offset, y=data.size)
