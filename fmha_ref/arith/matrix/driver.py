"""The loop that every core shares: each block of outputs by the fast path where that is safe, else as defined.

The fast path skips leading and trailing steps that are all zero. A block goes to the definition when it has:

- an infinity or a NaN;
- operands whose largest exponents add up to more than 48, or a nonzero accumulator outside about 2^-96 to 2^100;
- products that may be below 2^-96 (cdna3, rdna3, sm80 and sm90 stay fast if every step has a term above about 2^-60);
- or a sum that could overflow an int32: nearly every product of a step at its largest, with one sign.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

import numpy as np

from fmha_ref.arith.matrix import definitions, fast
from fmha_ref.arith.matrix.adders import ADDERS, Adder
from fmha_ref.arith.matrix.block import BlockOperands, Scales
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.isa import LANES, align_stack
from fmha_ref.arith.matrix.packing import BOTTOM, END, FIRST, ROWS, TOP, Panels
from fmha_ref.arith.vector import Array, Vec, fold, interleave, maximum, minimum, when, where

FROM_ZERO, DEFINITION_ONLY, SATURATE = 1, 2, 4  # the bits of `mode`


@dataclass(frozen=True)
class PackedOperand:
    """One side of a product: its panels, its block scales, and its format's smallest exponent."""

    panels: Panels
    scales: Scales
    min_exponent: Vec


@dataclass(frozen=True)
class _Outputs:
    """One block of c."""

    values: Array
    columns: Vec
    mode: Vec

    def load(self, row: Vec | int) -> Vec:
        zero = self.mode.constant(0, np.float32, LANES)
        return where((self.mode & FROM_ZERO) != 0, zero, self.values.load(self.columns * row, LANES))

    def store(self, row: Vec | int, x: Vec) -> None:
        self.values.store(self.columns * row, x)

    def store_all(self, rows: Sequence[Vec]) -> None:
        for row, x in enumerate(rows):
            self.store(row, x)


def _as_defined(core: str, block: BlockOperands, left: PackedOperand, right: PackedOperand, out: _Outputs) -> None:
    def one_step(row: Vec, k: Vec, c: Vec) -> list[Vec]:
        here = block.at(k)
        ks = range(block.step)
        step = definitions.StepInputs(
            a=[here.a(row, i) for i in ks],
            b=[here.b(i) for i in ks],
            c=c,
            a_min_exponent=left.min_exponent,
            b_min_exponent=right.min_exponent,
            scales=[code.to(np.int64) for code in here.scales(row)] if CORES[core].scaled else [],
            saturate=(out.mode & SATURATE) != 0,
        )
        return [ADDERS[core].definition(step)]

    def one_row(row: Vec) -> None:
        out.store(row, *fold(0, left.panels.depth, block.step, partial(one_step, row), [out.load(row)]))

    fold(0, out.mode.constant(ROWS), 1, one_row)


def _fast_chain(
    adder: Adder, block: BlockOperands, first: Vec, end: Vec, cs: Sequence[Vec], watch_scales: bool
) -> tuple[Vec, list[Vec]]:
    """The steps from `first`, which is inside the operands, to `end`. Returns any failure, and the new cs."""
    fast_step = adder.fast_step
    groups = adder.groups(block.step)
    assert fast_step is not None

    def depths_at(k: Vec) -> list[Vec]:
        return [block.at(k).depth(group) for group in groups]

    def one_step(k: Vec, failed: Vec, *state: Vec) -> list[Vec]:
        """Depths are found one step early, to hide their latency."""
        here = block.at(k)
        following = where(k + block.step < end, k + block.step, k)
        rows = [partial(fast_step, fast.StepRow(here, row, groups, state[ROWS:]), state[row]) for row in range(ROWS)]
        depths, *sums = interleave(k.builder, [partial(depths_at, following), *rows])
        faults = [x.fault for x in sums if x.fault is not None]
        if watch_scales:
            faults.append(maximum(*(x.scale for x in sums)) > fast.SAFE_SCALE)
        return [reduce(or_, faults, failed), *(x.c for x in sums), *depths]

    failed, *state = fold(first, end, block.step, one_step, [end.constant(0, bool, LANES), *cs, *depths_at(first)])
    return failed.any(), state[:ROWS]


def _try_fast(adder: Adder, block: BlockOperands, depth: Vec, a: Array, b: Array, out: _Outputs) -> Vec:
    """Store the block and return true, or leave it as it is. `a` and `b` are the panels' summaries."""
    no = depth.constant(0, bool)
    if adder.fast_step is None:
        return no
    cs = [out.load(row) for row in range(ROWS)]
    safe = ((out.mode & DEFINITION_ONLY) == 0) & (depth > 0) & ~fast.outside_range(cs).any()
    safe &= fast.takes_operands(a[TOP], b[TOP])
    first, end = depth.constant(0), depth
    if adder.zero_steps_vanish:
        first, end = maximum(a[FIRST], b[FIRST]) & -block.step, minimum(a[END], b[END])
        cs = [c + where(first > 0, 0.0, c.constant(-0.0)) for c in cs]
        first = minimum(first, depth - block.step)

    def attempt(watch_scales: bool) -> Vec:
        failed, results = _fast_chain(adder, block, first, end, cs, watch_scales)
        when(~failed, lambda: out.store_all(results))
        return ~failed

    tiny = a[BOTTOM] + b[BOTTOM] <= fast.LOWEST
    done: Vec = when(safe & ~tiny, partial(attempt, watch_scales=False), no)
    return when(safe & tiny, partial(attempt, watch_scales=True), done) if adder.tiny_products_vanish else done


def multiply(core: str, step: int, c: Array, left: PackedOperand, right: PackedOperand, mode: Vec) -> None:
    """c[rows, columns] += left @ right, for whole blocks of ROWS by LANES. A right panel stays in the first cache."""
    align_stack(c.builder)
    columns = right.panels.lines

    def one_block(column: Vec, row: Vec) -> None:
        a, a_summary = left.panels.panel(row)
        b, b_summary = right.panels.panel(column)
        lane = row & (LANES - 1)
        block = BlockOperands(
            step,
            left=a + lane,
            left_depths=a + LANES + (lane >> 2),
            right=b,
            left_scales=Scales(left.scales.codes + row, left.scales.lines),
            right_scales=Scales(right.scales.codes + column, right.scales.lines),
        )
        out = _Outputs(c + (row * columns + column), columns, mode)
        done = _try_fast(ADDERS[core], block, left.panels.depth, a_summary, b_summary, out)
        when(~done, lambda: _as_defined(core, block, left, right, out))

    fold(0, columns, LANES, lambda column: fold(0, left.panels.lines, ROWS, partial(one_block, column)))
