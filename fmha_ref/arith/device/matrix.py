"""The matrix cores on a GPU: `matrix/fast.py` where that is safe, and `matrix/definitions.py` elsewhere.

A program computes a tile of PANEL by PANEL outputs, and each of its threads a few rows by a few columns. The tile goes
to the definition for the reasons that `matrix/driver.py` lists.

A packed operand is cut into panels of PANEL lines, with a word for each k and line. The word has the value's 19 upper
bits at its low end, which is all that a format of 16 bits needs, and from bit 23 up its depth (`matrix/packing.py`).
The least sum of two words then has the depth of the largest product. Lines i and i + 16 are neighbours, for one load.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from math import lcm
from operator import or_
from typing import NamedTuple

import numpy as np
import torch
from numpy import float32, int32, int64, uint32

from fmha_ref.arith.device.launch import Grid, Place, constant, empty, launch
from fmha_ref.arith.device.source import Pointer, Strided, divide, loop, when
from fmha_ref.arith.matrix import definitions, fast
from fmha_ref.arith.matrix.adders import ADDERS, Adder
from fmha_ref.arith.matrix.block import SCALE_BLOCK
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.matrix.packing import DEPTH_ORIGIN
from fmha_ref.arith.vector import Vec, maximum, minimum, where
from fmha_ref.problem.errors import BadInput, NotModelled

PANEL = 32
_PAIRS = PANEL // 2
_DROPPED = 13  # low bits of a float32 that a word leaves out
_UNIT_SCALE = 127
_PACKED_AT_ONCE = 8  # values of k: one sector of memory, where k is the fastest axis
_PACKERS = 4  # lanes that share a line


class Packed(NamedTuple):
    """One side of a batch of products. Traced code sees each tensor as a `Strided`, and each number as a `Vec`."""

    words: torch.Tensor  # uint32 [entries, panels, K padded to whole steps, PANEL]
    extremes: torch.Tensor  # int32 [entries, panels, 2]: the largest and the smallest exponent of a nonzero value
    scales: torch.Tensor | None  # uint8 [entries, blocks of k, lines]
    min_exponent: int


@dataclass(frozen=True)
class _Core:
    """What decides the code of a product."""

    name: str
    step: int

    @property
    def adder(self) -> Adder:
        return ADDERS[self.name]

    @property
    def row_pairs(self) -> int:
        """A thread has so many pairs of rows, and a pair of columns. Their words of one step must fit its registers."""
        return 2 if self.step <= 8 else 1

    @property
    def threads(self) -> int:
        return _PAIRS // self.row_pairs * _PAIRS

    @property
    def registers(self) -> int | None:
        """A limit that the fast path's loop stays within. It lets a fifth program share a multiprocessor."""
        return 96 if self.step <= 8 else None


def pack(gemm: Gemm, side: int, x: torch.Tensor, scales: torch.Tensor | None, needs_cpu: torch.Tensor) -> Packed:
    """Pack x[entries, K, lines] for the left side, 0, or the right, 1. Scales are e8m0 bytes [entries, K / 32, lines].

    `needs_cpu[0]` is set if a value has more bits than any operand's format.
    """
    entries, depth, lines = x.shape
    min_exponent = ((gemm.right_format if side else None) or gemm.format).min_exponent
    sources, padded = _sources(gemm.order, gemm.step, depth)
    panels = -(-lines // PANEL)
    words = empty(entries, panels, padded, PANEL, dtype=torch.uint32)
    extremes = empty(entries, panels, 2, dtype=torch.int32)
    subnormals = ADDERS[gemm.core.name].subnormals(min_exponent)
    grid = Grid(entries * panels, _PACKERS * PANEL, _PACKERS * PANEL)
    launch(_pack, grid, x, constant(sources), subnormals, words, extremes, needs_cpu)
    codes = None
    if gemm.core.scaled:
        codes = empty(entries, -(-padded // SCALE_BLOCK), panels * PANEL, dtype=torch.uint8).fill_(_UNIT_SCALE)
        if scales is not None:
            codes[:, : -(-depth // SCALE_BLOCK), :lines] = scales
    elif scales is not None:
        raise NotModelled(f"the {gemm.core.name} matrix core takes no block scales")
    return Packed(words, extremes, codes, min_exponent)


@lru_cache(maxsize=256)
def _sources(order: tuple[int, ...], step: int, depth: int) -> tuple[np.ndarray, int]:
    """Which k is summed at each place, with some spare places; and K padded to whole periods and steps."""
    period = order or (0,)
    padded = depth + -depth % lcm(len(period), step)
    sources = np.arange(0, padded, len(period))[:, None] + np.array(period)
    return np.append(sources, [depth] * _PACKERS * _PACKED_AT_ONCE).astype(int64), padded


def _place_of(line: Vec) -> Vec:
    """Where a line has its word among those of its panel."""
    half, pair = divide(line & PANEL - 1, _PAIRS)
    return pair * 2 + half


def _value(word: Vec) -> Vec:
    return (word << _DROPPED).view(float32)


def _pack(
    place: Place,
    x: Strided,
    sources: Strided,
    subnormals: Sequence[Vec],
    words: Strided,
    extremes: Strided,
    needs_cpu: Strided,
) -> None:
    """A program packs one panel."""
    entry, panel = divide(place.program, words.shape[1])
    packer, line = divide(place.lane, PANEL)
    line += panel * PANEL
    min_exponent, flush_up_to, flush_mask = (field.to(uint32) for field in subnormals)
    min_field = min_exponent + 127
    target = words.at(entry, panel) + _place_of(line)
    padded = words.shape[2]

    def some(first: Vec, top: Vec, bottom: Vec, dropped: Vec) -> list[Vec]:
        first += packer * _PACKED_AT_ONCE
        ks = [sources.base[first + i] for i in range(_PACKED_AT_ONCE)]
        values = [x.at(entry, k, line).load((k < x.shape[1]) & (line < x.shape[2])) for k in ks]
        for i, value in enumerate(values):
            word = value.view(uint32)
            word = where((word & 0x7FFFFFFF) - 1 < flush_up_to, word & flush_mask, word)
            size = word & 0x7FFFFFFF
            depth = where(size == 0, 255, 127 + DEPTH_ORIGIN - maximum(size >> 23, min_field))
            (target + (first + i) * PANEL).store(depth << 23 | word >> _DROPPED, first + i < padded)
            top = maximum(top, size)
            bottom = minimum(bottom, size - 1)
            dropped |= word & (1 << _DROPPED) - 1
        return [top, bottom, dropped]

    zero = line.constant(0, uint32)
    top, bottom, dropped = loop(padded, _PACKERS * _PACKED_AT_ONCE, some, [zero, ~zero, zero])
    for field, size in enumerate((top.largest(), ~(~bottom).largest())):
        extremes.at(entry, panel, field).store(maximum(size >> 23, min_field).view(int32) - 127, place.lane == 0)
    needs_cpu.base.store(zero + 1, dropped != 0)


def multiply(
    gemm: Gemm,
    c: torch.Tensor,
    operands: tuple[Packed, Packed],
    indices: tuple[torch.Tensor, torch.Tensor],
    *,
    from_zero: bool,
    fast: bool = True,
) -> None:
    """c[n] += left[i] @ right[j], where i and j are entry n of the two `indices`. See `Gemm.accumulate`."""
    entries, rows, columns = c.shape
    left, right = (operand.words.shape for operand in operands)
    panels = -(-rows // PANEL), -(-columns // PANEL)
    if (left[1], right[1]) != panels or left[2] != right[2] or any(len(index) != entries for index in indices):
        raise BadInput(f"the packed operands do not give a product of shape {tuple(c.shape)}")
    core = _Core(gemm.core.name, gemm.step)
    grid = Grid(entries * panels[0] * panels[1], core.threads, core.threads, core.registers)
    launch(_multiply, grid, core, c, operands, indices, int(from_zero), int(gemm.saturate), int(fast))


@dataclass(frozen=True)
class _Panel:
    """A program's lines of one operand. `line` counts from the first of them."""

    operand: Packed
    entry: Vec
    number: Vec

    @property
    def words(self) -> Pointer:
        return self.operand.words.at(self.entry, self.number)

    @property
    def extremes(self) -> list[Vec]:
        return [self.operand.extremes[self.entry, self.number, field] for field in range(2)]

    def scale(self, k: Vec, line: Vec) -> Vec:
        assert self.operand.scales is not None
        return self.operand.scales[self.entry, divide(k, SCALE_BLOCK)[0], self.number * PANEL + line]


@dataclass(frozen=True)
class _Outputs:
    """A program's tile of c."""

    c: Strided
    entry: Vec
    top: Vec
    left: Vec
    from_zero: Vec

    def _locate(self, row: Vec, column: Vec) -> tuple[Pointer, Vec]:
        row = self.top + row
        column = self.left + column
        return self.c.at(self.entry, row, column), (row < self.c.shape[1]) & (column < self.c.shape[2])

    def load(self, row: Vec, column: Vec) -> Vec:
        address, is_real = self._locate(row, column)
        return address.load(is_real & ~self.from_zero)

    def store(self, row: Vec, column: Vec, x: Vec) -> None:
        address, is_real = self._locate(row, column)
        address.store(x, is_real)


def _multiply(
    place: Place,
    core: _Core,
    c: Strided,
    operands: tuple[Packed, Packed],
    indices: tuple[Strided, Strided],
    from_zero: Vec,
    saturate: Vec,
    tries_fast: Vec,
) -> None:
    rest, column_panel = divide(place.program, operands[1].words.shape[1])
    entry, row_panel = divide(rest, operands[0].words.shape[1])
    left = _Panel(operands[0], indices[0][entry], row_panel)
    right = _Panel(operands[1], indices[1][entry], column_panel)
    out = _Outputs(c, entry, row_panel * PANEL, column_panel * PANEL, from_zero != 0)
    as_defined = partial(_as_defined, core, place.lane, left, right, out, saturate != 0)
    if core.adder.fast_step is None:
        as_defined()
    else:
        when(_try_fast(core, place.lane, left, right, out, tries_fast != 0), as_defined)


def _as_defined(core: _Core, lane: Vec, left: _Panel, right: _Panel, out: _Outputs, saturate: Vec) -> None:
    """A thread takes one output at a time, which keeps this from needing more registers than the fast path."""

    def one_output(first: Vec) -> None:
        row, column = divide(first + lane, PANEL)
        a = left.words + _place_of(row)
        b = right.words + _place_of(column)

        def one_step(k: Vec, c: Vec) -> list[Vec]:
            a_here = a + k * PANEL
            b_here = b + k * PANEL
            scales = [left.scale(k, row), right.scale(k, column)] if CORES[core.name].scaled else []
            step = definitions.StepInputs(
                a=[_value(a_here[i * PANEL]) for i in range(core.step)],
                b=[_value(b_here[i * PANEL]) for i in range(core.step)],
                c=c,
                a_min_exponent=left.operand.min_exponent,  # type: ignore[arg-type]
                b_min_exponent=right.operand.min_exponent,  # type: ignore[arg-type]
                scales=[code.to(int64) for code in scales],
                saturate=saturate,
            )
            return [core.adder.definition(step)]

        out.store(row, column, *loop(left.operand.words.shape[2], core.step, one_step, [out.load(row, column)]))

    loop(lane.constant(PANEL * PANEL), core.threads, one_output)


class _Line(NamedTuple):
    """One step's part of a row of a, or of a column of b."""

    words: Sequence[Vec]
    values: Sequence[Vec]
    scale: Vec | None


@dataclass(frozen=True)
class _Products(fast.Products):
    """Those of one step and one output."""

    groups: Sequence[range]
    row: _Line
    column: _Line

    def product(self, k: int) -> Vec:
        return self.row.values[k] * self.column.values[k]

    def scale(self, group: int, fraction_bits: int) -> Vec:
        sums = [self.row.words[k] + self.column.words[k] for k in self.groups[group]]
        depth = minimum(sums[0].constant(2 * DEPTH_ORIGIN - fast.LOWEST << 23), *sums) & -1 << 23
        return depth + (127 + fraction_bits - 2 * DEPTH_ORIGIN << 23)

    def block_scales(self) -> tuple[Vec, Vec]:
        assert self.row.scale is not None and self.column.scale is not None
        return self.row.scale, self.column.scale


def _lines_of(thread: Vec, pairs: int) -> list[Vec]:
    """A thread's lines, pair by pair. Neighbouring threads have neighbouring lines."""
    return [thread + (first + half) for first in range(0, _PAIRS, _PAIRS // pairs) for half in (0, _PAIRS)]


def _load_step(core: _Core, panel: _Panel, lines: Sequence[Vec], k: Vec) -> list[_Line]:
    words = []
    for line in lines[::2]:
        here = panel.words.view(int64) + line + k * _PAIRS
        pairs = [here[i * _PAIRS] for i in range(core.step)]
        words.append([pair.to(uint32) for pair in pairs])
        words.append([(pair >> 32).to(uint32) for pair in pairs])
    scales = [panel.scale(k, line) if CORES[core.name].scaled else None for line in lines]
    return [_Line(own, [_value(word) for word in own], scale) for own, scale in zip(words, scales, strict=True)]


def _spread_over_step(core: _Core, lane: Vec, left: _Panel, right: _Panel) -> Pointer:
    """A word of the first step for each lane, such that together they touch all of both sides' cache lines."""
    offset = (lane >> 1) * (2 * core.step * PANEL // core.threads)
    return (left.words + offset).where((lane & 1) == 0, right.words + offset)


def _try_fast(core: _Core, lane: Vec, left: _Panel, right: _Panel, out: _Outputs, allowed: Vec) -> Vec:
    """Store the tile, or leave it as it is and return true."""
    adder = core.adder
    row_thread, column_thread = divide(lane, _PAIRS)
    rows = _lines_of(row_thread, core.row_pairs)
    columns = _lines_of(column_thread, 1)
    outputs = [(row, column) for row in rows for column in columns]
    cs = [out.load(*output) for output in outputs]

    a_top, a_bottom = left.extremes
    b_top, b_bottom = right.extremes
    tiny = a_bottom + b_bottom <= fast.LOWEST
    unsafe = ~allowed | fast.outside_range(cs) | ~fast.takes_operands(a_top, b_top)
    if not adder.tiny_products_vanish:
        unsafe |= tiny
    skipped = unsafe.any()
    depth = where(skipped, 0, left.operand.words.shape[2])
    spread = _spread_over_step(core, lane, left, right)

    def one_step(k: Vec, failed: Vec, finest: Vec, fetched: Vec, *cs: Vec) -> list[Vec]:
        assert adder.fast_step is not None
        failed |= fetched == 0xFFFFFFFF  # No word is that, but the compiler would drop a load that has no use.
        fetched = spread[minimum(k + core.step, depth - core.step) * PANEL]  # brings the next step into the cache
        a = _load_step(core, left, rows, k)
        b = _load_step(core, right, columns, k)
        products = [_Products(adder.groups(core.step), row, column) for row in a for column in b]
        sums = [adder.fast_step(own, c) for own, c in zip(products, cs, strict=True)]
        failed = reduce(or_, [x.fault for x in sums if x.fault is not None], failed)
        if adder.tiny_products_vanish:
            finest = maximum(finest, *(x.scale for x in sums))
        return [failed, finest, fetched, *(x.c for x in sums)]

    zero = lane.constant(0, uint32)
    failed, finest, _, *cs = loop(depth, core.step, one_step, [skipped, zero, zero, *cs])
    failed = (failed | tiny & (finest > fast.SAFE_SCALE)).any()

    def store_all() -> None:
        for output, c in zip(outputs, cs, strict=True):
            out.store(*output, c)

    when(~failed, store_all)
    return failed
