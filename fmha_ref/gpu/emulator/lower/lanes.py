"""Instructions that move values between lanes."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, SRC2, StepBuilder, lowers
from fmha_ref.gpu.emulator.state import ALL, EXEC, LANES, LDS_ACCESSES, M0, TEMPORARIES, VALID, ZERO
from fmha_ref.gpu.emulator.steps import lanes
from fmha_ref.gpu.emulator.syntax import AsmOperand, Unsupported, operand

LANE = np.arange(LANES)
_ROW, _PLACE, _NONE = LANE & ~15, LANE & 15, -1
# The lane that each lane reads, by DPP control.
_DPP: dict[str, Callable[..., np.ndarray]] = {
    "quad_perm": lambda picks: (LANE & ~3) + np.take(picks, LANE & 3),
    "dpp8": lambda picks: (LANE & ~7) + np.take(picks, LANE & 7),
    "row_shl": lambda n: np.where(_PLACE + n < 16, LANE + n, _NONE),
    "row_shr": lambda n: np.where(n <= _PLACE, LANE - n, _NONE),
    "row_ror": lambda n: _ROW + (_PLACE - n) % 16,
    "row_mirror": lambda _: LANE ^ 15,
    "row_half_mirror": lambda _: LANE ^ 7,
    "row_xmask": lambda n: LANE ^ n,
    "row_share": lambda n: _ROW + n,
    "row_newbcast": lambda n: _ROW + n,
    "row_bcast": lambda n: (LANE & ~n) - 1,
    "wave_shl": lambda n: LANE + n,
    "wave_shr": lambda n: LANE - n,
    "wave_rol": lambda n: (LANE + n) % LANES,
    "wave_ror": lambda n: (LANE - n) % LANES,
}


def _bits(flags: np.ndarray) -> int:
    return sum(1 << lane for lane in np.flatnonzero(flags).tolist())


def _gather(b: StepBuilder, row: int, index: int, readable: int = EXEC, written: int = -1, zero: bool = True) -> int:
    return b.into_temporary(lanes.gather, a=row, b=index, mask=readable, x=written, y=-zero)


def through_dpp(b: StepBuilder, row: int) -> int:
    """The first source as DPP delivers it. The instruction then writes only the lanes that DPP leaves on."""
    for control in _DPP.keys() & b.modifiers.keys():
        rows, banks = b.modifiers.pop("row_mask", 15), b.modifiers.pop("bank_mask", 15)
        written = _bits(rows >> (LANE >> 4) & banks >> (_PLACE >> 2) & 1)
        zero = bool(b.modifiers.pop("bound_ctrl", control == "dpp8"))
        readable = b.modifiers.pop("fi", 0)
        index = b.by_lane(_DPP[control](b.modifiers.pop(control)))
        b.mask = VALID
        return _gather(b, row, index, ALL if readable else EXEC, written, zero)
    return row


@lowers(r"v_read(first)?lane_b32")
def _read_lane(b: StepBuilder, first: str | None) -> None:
    destination, source, *lane = b.operands
    register = b.scalar_result(destination)
    select = ZERO if first else b.scalar(lane[0])
    b.emit(lanes.read_lane, d=register, a=b.words(source, SRC0), b=select, x=b.gpu.wave_size - 1, y=bool(first))


@lowers(r"v_writelane_b32")
def _write_lane(b: StepBuilder) -> None:
    destination, source, lane = b.operands
    row = b.register(destination, DST)
    b.emit(lanes.write_lane, d=row, a=b.scalar(source), b=b.scalar(lane), x=b.gpu.wave_size - 1)


@lowers(r"v_mbcnt_(lo|hi)_u32_b32")
def _count_below(b: StepBuilder, half: str) -> None:
    destination, mask, start = b.operands
    below = b.by_lane([(1 << lane) - 1 >> 32 * (half == "hi") & 0xFFFFFFFF for lane in range(LANES)])
    b.write(destination, "bcnt_u32_b32", b.compute("and_b32", b.words(mask, SRC0), below), b.words(start, SRC1))


@lowers(r"v_swap_b32")
def _swap(b: StepBuilder) -> None:
    first, second = b.register(b.operands[0], DST), b.register(b.operands[1], SRC0)
    old = b.compute("mov_b32", first)
    b.compute("mov_b32", second, into=first, mask=EXEC)
    b.compute("mov_b32", old, into=second, mask=EXEC)


@lowers(r"v_permlane(16|32)_swap_b32")
def _swap_halves(b: StepBuilder, size: str) -> None:
    """The upper half of each block of the first register changes place with the lower half of the second's."""
    first, second = b.register(b.operands[0], DST), b.register(b.operands[1], SRC0)
    index = b.by_lane(LANE ^ int(size))
    upper = _bits(LANE & int(size))
    old = b.compute("mov_b32", first)
    for source, target, written in ((second, first, upper), (old, second, ~upper)):
        b.compute("mov_b32", _gather(b, source, index, ALL, written), into=target, mask=VALID)


@lowers(r"v_permlane(x?)16_b32")
def _select_in_row(b: StepBuilder, across: str) -> None:
    destination, source, low, high = b.operands
    readable, zero = b.modifiers.pop("op_sel", [0, 0])[:2]
    selects = b.compute("select", b.words(low, None), b.words(high, None), b.by_lane(LANE & 8))
    place = b.compute("bfe_u32", selects, b.by_lane(4 * (LANE & 7)), b.constant(4))
    index = b.compute("or_b32", place, b.by_lane(_ROW ^ 16 * bool(across)))
    moved = _gather(b, b.register(source, SRC0), index, ALL if readable else EXEC, zero=bool(zero))
    b.mask = VALID
    b.write(destination, "mov_b32", moved)


@lowers(r"ds_(b?)permute_b32")
def _permute(b: StepBuilder, backward: str) -> None:
    destination, address, data = b.operands
    byte = b.compute("add_u32", b.register(address, SRC0), b.constant(b.modifiers.pop("offset", 0)))
    index = b.extract(byte, 2, b.gpu.wave_size.bit_length() - 1)
    if backward:
        b.write(destination, "mov_b32", _gather(b, b.register(data, SRC1), index))
    else:
        b.emit(lanes.scatter, d=b.register(destination, DST), a=b.register(data, SRC1), b=index)
    b.issue(LDS_ACCESSES, destination)


@lowers(r"ds_swizzle_b32")
def _swizzle(b: StepBuilder) -> None:
    destination, source = b.operands
    mode, *fields = str(b.modifiers.pop("offset", "")).removeprefix("swizzle(").rstrip(")").split(",")
    patterns: dict[str, Callable[..., np.ndarray]] = {
        "SWAP": lambda n: LANE ^ n,
        "REVERSE": lambda n: LANE ^ n - 1,
        "BROADCAST": lambda n, lane: LANE // n * n + lane,
        "QUAD_PERM": lambda *picks: _DPP["quad_perm"](picks),
    }
    if mode == "BITMASK_PERM":
        index = _by_bits(fields[0].strip('"'))
    elif mode in patterns:
        index = patterns[mode](*map(int, fields))
    else:
        raise Unsupported("this swizzle")
    b.write(destination, "mov_b32", _gather(b, b.register(source, SRC0), b.by_lane(index)))
    b.issue(LDS_ACCESSES, destination)


def _by_bits(letters: str) -> np.ndarray:
    """Each of the five low bits of the lane is made 0 or 1, preserved or inverted. The highest comes first."""
    index = LANE & 32
    for bit, letter in enumerate(reversed(letters)):
        index = index | (LANE & 0, LANE | -1, LANE, ~LANE)["01pi".index(letter)] & 1 << bit
    return index


def move_relative(b: StepBuilder, target: int, source: int, target_bits: int, source_bits: int) -> None:
    """Copy one row to another. The given bits of M0 are added to the number of each."""
    b.rows = max(b.rows, TEMPORARIES + 512, target + 32, source + 32)
    b.emit(lanes.move_relative, d=target, a=source, x=source_bits, y=target_bits, z=b.rows)


@lowers(r"v_movrel(s|d|sd)_b32")
def _move_relative(b: StepBuilder, sides: str) -> None:
    destination, source = b.operands
    move_relative(b, b.register(destination, DST), b.words(source, SRC0), 1023 * ("d" in sides), 1023 * ("s" in sides))


def indexing_state(text: str) -> int:
    """What s_set_gpr_idx_on adds to `StepBuilder.banks`: a bit for each operand that is indexed."""
    return sum(256 << slot for slot, name in enumerate(("SRC0", "SRC1", "SRC2", "DST")) if name in text)


def start_indexing(b: StepBuilder, text: str) -> None:
    """s_set_gpr_idx_on puts the index in M0, and above it the operands that it applies to."""
    index = b.compute("and_b32", b.words(operand(text.partition(",")[0]), None), b.constant(255))
    rest = b.compute("and_b32", b.words(AsmOperand("s", M0), None), b.constant(~0xF0FF))
    b.emit(lanes.read_lane, d=M0, a=b.compute("or3_b32", index, rest, b.constant(indexing_state(text) << 4)), b=ZERO)


@contextmanager
def indexed_operands(b: StepBuilder) -> Iterator[None]:
    """After s_set_gpr_idx_on, the operands that it names pass through temporaries."""
    slots = dict(zip((DST, SRC0, SRC1, SRC2), range(len(b.operands)), strict=False))
    moved = {}
    is_simple = b.operands and b.operands[0].kind == "v" and not re.search("_co_|mfma|lane|swap|dpp", b.text)
    for slot, position in slots.items():
        each = b.operands[position]
        if b.banks >> 8 + slot & 1 and each.kind == "v":
            if each.count != 1 or not is_simple:
                raise Unsupported("this opcode with indexed registers")
            moved[slot] = b.temporary(), b.register(each, slot)
            move_relative(b, *moved[slot], 0, 255)
            b.operands[position] = replace(each, kind="row", index=moved[slot][0])
    yield
    if DST in moved:
        move_relative(b, *moved[DST][::-1], 255, 0)
