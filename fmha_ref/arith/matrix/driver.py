"""The loop that every core shares: each block of outputs by the fast path where that is safe, else as defined."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce
from operator import or_
from typing import Any

import numpy as np
from numba.core import cgutils

from fmha_ref.arith.jit import jit
from fmha_ref.arith.matrix import definitions, fast
from fmha_ref.arith.matrix.block import Block
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.matrix.packing import BOTTOM, DEPTH_ORIGIN, END, FIRST, ROWS, TOP
from fmha_ref.arith.vector import Array, Vec, fold, maximum, minimum, traced, when, where

FROM_ZERO, DEFINITION_ONLY, SATURATE = 1, 2, 4  # the bits of `mode`


@dataclass(frozen=True)
class Adder:
    definition: Callable[[definitions.Step], Vec]
    fast_step: Callable[[Block, Sequence[Vec]], list[fast.Sum]] | None = None


ADDERS = {
    "cdna2": Adder(definitions.cdna2),
    "cdna3": Adder(definitions.cdna3, fast.cdna3),
    "cdna3_fp8": Adder(definitions.cdna3_fp8),
    "cdna4_narrow": Adder(definitions.cdna4_narrow),
    "rdna3": Adder(definitions.rdna3),
    "rdna4": Adder(definitions.rdna4),
    "rdna4_fp8": Adder(partial(definitions.rdna4, invalid=definitions.AMD_OPERAND_NAN)),
    "sm80": Adder(
        partial(definitions.nvidia, aligned_bits=24, zero_exponent=-132),
        partial(fast.nvidia, products=8, aligned_bits=24),
    ),
    "sm90": Adder(partial(definitions.nvidia, aligned_bits=25), partial(fast.nvidia, products=16, aligned_bits=25)),
    "sm90_fp8": Adder(partial(definitions.nvidia, aligned_bits=13, result_bits=13)),
    "exact": Adder(definitions.exact),
}


def _out_of_range(c: Vec) -> Vec:
    size = abs(c).view(np.int32)
    return (size != 0) & ((size < (127 + fast.LOWEST) << 23) | (size >= (127 + fast.ACCUMULATOR_MAX) << 23))


@traced
def _gemm(
    variant: str,
    left: Array,
    left_summaries: Array,
    left_scales: Array,
    right: Array,
    right_summaries: Array,
    right_scales: Array,
    c: Array,
    min_exponents: Array,
    mode: Vec,
) -> None:
    name, products = variant.split()
    adder, step = ADDERS[name], int(products)
    width, depth, columns = left.shape[2], right.shape[1], c.shape[1]
    blocks = left_scales.shape[1]

    def one_block(panel: Vec, group: Vec) -> None:
        block = Block(
            left + group * width * (ROWS + 1),
            width,
            right + panel * depth * (2 * LANES),
            left_scales + group * blocks * ROWS,
            right_scales + panel * LANES,
            blocks,
            columns,
        )
        out = c + (group * columns * ROWS + panel * LANES)
        a, b = left_summaries + group * 4, right_summaries + panel * 4

        def start(row: Any) -> Vec:
            return where((mode & FROM_ZERO) != 0, 0.0, out.load(columns * row, LANES))

        def defined_row(row: Vec) -> None:
            def one_step(k: Vec, acc: Vec) -> list[Vec]:
                here = block.at(k)
                operands = [here.a(row, i) for i in range(step)], [here.b(i) for i in range(step)]
                scales = [x.to(np.int64) for x in here.scales(row)] if CORES[name].scaled else []
                saturate = (mode & SATURATE) != 0
                inputs = definitions.Step(*operands, acc, min_exponents[0], min_exponents[1], scales, saturate)
                return [adder.definition(inputs)]

            out.store(columns * row, fold(0, depth, step, one_step, [start(row)])[0])

        def as_defined() -> None:
            fold(0, mode.constant(ROWS), 1, defined_row)

        if adder.fast_step is None:
            return as_defined()
        fast_step = adder.fast_step
        cs = [start(row) for row in range(ROWS)]
        safe = ((mode & DEFINITION_ONLY) == 0) & ~reduce(or_, map(_out_of_range, cs)).any()
        safe &= (maximum(a[TOP], b[TOP]) <= DEPTH_ORIGIN) & (a[TOP] + b[TOP] <= fast.PRODUCT_MAX)
        tiny = a[BOTTOM] + b[BOTTOM] < fast.LOWEST
        first, end = maximum(a[FIRST], b[FIRST]) & -step, minimum(a[END], b[END])
        done = Array(c.builder, cgutils.alloca_once(c.builder, cgutils.bool_t), bool)
        done.store(0, safe.constant(0))

        def attempt(watch_scales: bool) -> None:
            def one_step(k: Vec, failed: Vec, *accs: Vec) -> list[Vec]:
                sums = fast_step(block.at(k), accs)
                faults = [x.overflow for x in sums if x.overflow is not None]
                if watch_scales:
                    faults.append(maximum(*(x.scale for x in sums)) > fast.SAFE_SCALE)
                return [reduce(or_, faults, failed), *(x.c for x in sums)]

            failed, *accs = fold(first, end, step, one_step, [safe.constant(0, lanes=LANES), *cs])
            with when(~failed.any()):
                for row, acc in enumerate(accs):
                    out.store(columns * row, where(depth > 0, acc + 0.0, acc))
                done.store(0, safe)

        with when(safe & ~tiny):
            attempt(watch_scales=False)
        with when(safe & tiny):
            attempt(watch_scales=True)
        with when(~done[0]):
            as_defined()

    fold(0, right.shape[0], 1, lambda panel: fold(0, left.shape[0], 1, partial(one_block, panel)))


@cache
def kernel(name: str, step: int) -> Callable[..., None]:
    """The jitted GEMM of one core. It compiles alone, on its first call."""
    variant = f"{name} {step}"

    def gemm(
        left: np.ndarray,
        left_summaries: np.ndarray,
        left_scales: np.ndarray,
        right: np.ndarray,
        right_summaries: np.ndarray,
        right_scales: np.ndarray,
        c: np.ndarray,
        min_exponents: np.ndarray,
        mode: int,
    ) -> None:
        _gemm(variant, left, left_summaries, left_scales, right, right_summaries, right_scales, c, min_exponents, mode)

    gemm.__name__ = gemm.__qualname__ = f"gemm_{name}_{step}"  # names its own files in the disk cache
    return jit(gemm)
