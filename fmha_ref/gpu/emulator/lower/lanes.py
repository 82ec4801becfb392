"""Instructions that move values between lanes."""

from collections.abc import Callable

import numpy as np

from fmha_ref.gpu.emulator.lower.builder import DST, SRC0, SRC1, StepBuilder, lowers
from fmha_ref.gpu.emulator.state import ALL, EXEC, LANES, VALID, ZERO
from fmha_ref.gpu.emulator.steps import lanes
from fmha_ref.gpu.emulator.syntax import Unsupported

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


@lowers(r"ds_swizzle_b32")
def _swizzle(b: StepBuilder) -> None:
    destination, source = b.operands
    mode, *numbers = str(b.modifiers.pop("offset", "")).removeprefix("swizzle(").rstrip(")").split(",")
    patterns: dict[str, Callable[..., np.ndarray]] = {
        "SWAP": lambda n: LANE ^ n,
        "REVERSE": lambda n: LANE ^ n - 1,
        "BROADCAST": lambda n, lane: LANE // n * n + lane,
        "QUAD_PERM": lambda *picks: _DPP["quad_perm"](picks),
    }
    if mode not in patterns:
        raise Unsupported("this swizzle")
    b.write(destination, "mov_b32", _gather(b, b.register(source, SRC0), b.by_lane(patterns[mode](*map(int, numbers)))))
