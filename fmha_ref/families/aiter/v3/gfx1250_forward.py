"""The model of AITER's gfx1250 forwards at head dim 128, for bf16 and MXFP8. Vector instructions flush subnormals.

    m' = max(m, S), from the lowest finite value    a = exp2(fma(-m', c, m * c)), or 1 in the first tile
    P  = exp2(fma(S, c, -(m' * c)))                 l = l * a + tree(P);  O = O * a + cast(P) V

c is scale * log2(e). Loads and stores of Q, K, V and O count rows, and cannot stray. The MX scales are read through raw
pointers, and those of K are prefetched two tiles past their end.
"""

from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16, E4M3, E8M0
from fmha_ref.arith.matrix.gemm import Gemm, Left
from fmha_ref.atomics.guards import GFX1250_RULE
from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.families.aiter.v3.forward import lowest_maximum, reciprocal_or_zero
from fmha_ref.families.aiter.v3.gfx1250_dispatch import HDIM
from fmha_ref.families.aiter.v3.layouts import reaches_far
from fmha_ref.families.aiter.v3.objects import Gfx1250Object
from fmha_ref.families.aiter.v3.offsets import wide_sum
from fmha_ref.families.aiter.v3.row_addresses import TileInBase, lost_carry_of_waves
from fmha_ref.families.common import Arithmetic, forward_layouts, runs, without_block_scales
from fmha_ref.families.interface import Request
from fmha_ref.mx import layouts as scale_layouts
from fmha_ref.mx.p_cast import CastCounts, cast_packed_in_place
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import SCALES, round_up
from fmha_ref.tiles.elementwise import LN2, LOG2E, Rescale
from fmha_ref.tiles.forward import Forward, Waves
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import RAW, Guard, RowAddresses, summed_in_32_bits
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastNarrowP, CastP, Epilogue, OnlineSoftmax, Scalars
from fmha_ref.tiles.sums import Carry, RowSum, Tree, renumbered
from fmha_ref.tiles.work import TileShape, Work, query_blocks


class _Design(NamedTuple):
    """One object's tile, and the order of its sums."""

    tile: TileShape
    wave_rows: int
    key_order: tuple[int, ...]  # in the PV instruction
    bases: tuple[int, ...]  # each running sum adds `tree` at its base and at base + 1
    tree: Tree  # over the keys of a tile
    total: Tree  # over the running sums, after the last tile


_DESIGNS = {
    "bf16": _Design(
        TileShape(128, 256, HDIM, HDIM),
        wave_rows=32,
        key_order=(),
        bases=(0, 32, 8, 40),
        tree=(
            ((4, 6, 22, 68, 82, 86, 150, 210), (0, 2, 20, 66, 80, 208)),
            ((16, 18, 64, 70, 84, 128, 192, 212), (130, 132, 194, 214)),
            ((134, 144, 196), (146, 148, 198)),
        ),
        total=((0, 1), (2, 3)),
    ),
    "mxfp8": _Design(
        TileShape(256, 128, HDIM, HDIM),
        wave_rows=64,
        key_order=runs(8, 0, 16, 8, 24),
        bases=(0, 8),
        tree=(
            (0, 2, *(key + n for key in range(16, 128, 16) for n in (0, 4))),
            (4, 6, *(key + n for key in range(16, 128, 16) for n in (2, 6))),
        ),
        total=(0, 1),
    ),
}


def record(request: Request, kernel: Gfx1250Object, arithmetic: Arithmetic, shipped: bool) -> Forward:
    """The order of operations and the addressing of the object for one problem."""
    problem = request.problem
    design = _DESIGNS[problem.dtype]
    tile = design.tile
    is_mx = problem.dtype == "mxfp8"
    functions = arithmetic.functions
    is_unmasked_bf16 = not is_mx and problem.mask == "none"
    # Before ROCm/aiter#4852, that object took the zeros that pad its last key tile for keys.
    sees_key_tail = shipped and is_unmasked_bf16 and not kernel.release.gfx1250_masks_key_tail
    window = partial(Window.of, problem, row_tail=False, key_tail=not sees_key_tail)
    scale = np.float32(problem.softmax_scale)

    def schedule(sequence: Sequence, head: int) -> Work:
        """A workgroup does tile x, then the x-th from the end. In bf16 it walks that one's keys downward."""
        work = query_blocks(window(sequence), sequence, head, tile)
        if shipped and not sequence.seqlen_k and not is_unmasked_bf16:  # the first tile is done before any test
            work = work.with_columns(k_start=0, k_end=tile.block_n)
        block = np.minimum(work.block, work.block[::-1]) if problem.causal or not is_mx else work.block
        return work.with_columns(block=block, descending=(block != work.block) & (not is_mx))

    guards = dict.fromkeys(("q", "k", "v", "o", "lse"), Guard(rows=True, rule=GFX1250_RULE))
    guards |= dict.fromkeys(SCALES, RAW)
    if shipped:
        guards["k_scale"] = replace(RAW, lookahead=2 * tile.block_n)
        guards |= {name: _as_shipped(request, name, guards[name]) for name in ("q", "k", "v", "o")}
    initial_max = lowest_maximum(functions, LOG2E * scale)

    empty_is_nan = shipped and is_unmasked_bf16  # the defect no-keys
    empty_o = np.nan if empty_is_nan else 0.0

    def lse(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        return flush_array(fma_array(functions.log2(total), LN2, flush_array(m * scalars.scale)))

    def lane_sum(base: int) -> Tree:
        even = renumbered(design.tree, lambda key: key + base)
        odd = renumbered(design.tree, lambda key: key + base + 1)
        return Carry((even, odd), fused=False)

    row_sum = RowSum(tuple(map(lane_sum, design.bases)), design.total)
    return Forward(
        tile=tile,
        schedule=schedule,
        layouts=_mx_layouts(problem) if is_mx else forward_layouts(problem, BF16),
        guards={"forward": guards},
        functions=functions,
        ftz=FLUSH_SUBNORMALS,
        scalars=Scalars(LOG2E * scale, scale, empty_lse=np.nan if empty_is_nan else -np.inf, initial_max=initial_max),
        gemm_qk=arithmetic.gemm(),
        score=Score(window),
        softmax=OnlineSoftmax(rescale=Rescale.FUSED_NEW, row_sum=row_sum, guarded_max=False, rescales_first_tile=False),
        cast_p=without_block_scales(cast_packed_in_place) if is_mx else CastP(Cast(BF16)),
        gemm_pv=arithmetic.gemm(design.key_order),
        epilogue=Epilogue(reciprocal=partial(reciprocal_or_zero, functions), lse=lse, empty_o=empty_o),
        o_cast=Cast(BF16),
        waves=Waves(design.wave_rows, 2, _kernel_of_wave),
    )


def buffers_only(request: Request, kernel: Gfx1250Object, arithmetic: Arithmetic) -> Forward:
    """For an object without a model: the record of the one for head dim 128, with this problem's tensors."""
    problem = request.problem
    is_mx = problem.dtype == "mxfp8"
    like = problem if is_mx else replace(problem, dtype="bf16")
    pipeline = record(request._replace(problem=like), kernel, arithmetic, shipped=False)
    pipeline = replace(pipeline, tile=pipeline.tile._replace(hdim_q=problem.hdim_q, hdim_v=problem.hdim_v))
    if is_mx:
        return pipeline
    layouts = forward_layouts(problem, arithmetic.elements)
    if problem.varlen:  # These objects store LSE with the heads of a row together.
        lse = layout_of(problem, "lse", np.float32, Role.OUTPUT, ("row", "head"))
        layouts = tuple(lse if each.name == "lse" else each for each in layouts)
    return replace(pipeline, layouts=layouts)


def _as_shipped(request: Request, name: str, guard: Guard) -> Guard:
    """Strides are passed in 32 bits. The MXFP8 objects sum all their offsets in 32 bits too."""
    is_far = reaches_far(request, name)
    if request.problem.dtype == "mxfp8":
        rows: RowAddresses | None = TileInBase(_DESIGNS["mxfp8"].wave_rows) if is_far else None
        return replace(guard, offset=summed_in_32_bits, row_addresses=rows)
    rows = lost_carry_of_waves if is_far and name in ("k", "v") else None
    return replace(guard, offset=wide_sum, row_addresses=rows)


def _kernel_of_wave(kernel: Forward, wave: int) -> Forward:
    """An odd wave holds key j XOR 32 where an even one holds key j. So its row sum, cast and P V go in that order."""
    if wave % 2 == 0:
        return kernel
    row_sum, gemm_pv = _swapped_sums(kernel.softmax.row_sum, kernel.gemm_pv)
    cast_p = kernel.cast_p
    return replace(
        kernel,
        softmax=replace(kernel.softmax, row_sum=row_sum),
        cast_p=CastNarrowP(partial(_cast_swapped, cast_p)) if isinstance(cast_p, CastNarrowP) else cast_p,
        gemm_pv=gemm_pv,
    )


@cache  # a replay asks for it at every tile
def _swapped_sums(row_sum: RowSum, gemm_pv: Gemm) -> tuple[RowSum, Gemm]:
    lanes = tuple(renumbered(lane, lambda key: key ^ 32) for lane in row_sum.lanes)
    period = gemm_pv.order or (0,)
    order = tuple((first + key) ^ 32 for first in range(0, 64, len(period)) for key in period)
    kind = _SwappedBlocks if gemm_pv.core.scaled else Gemm
    return replace(row_sum, lanes=lanes), kind(gemm_pv.core, gemm_pv.format, order)


def _cast_swapped(usual: CastNarrowP, p: np.ndarray, rows: int) -> tuple[np.ndarray, None, CastCounts]:
    swapped = np.arange(len(p)) ^ 32
    values, _, lost = usual.cast(p[swapped], rows)
    return values[swapped], None, lost


class _SwappedBlocks(Gemm):
    """P V of an odd wave. A `Gemm` takes block scales in the order of its sum, so V's change places too."""

    def left(self, a: np.ndarray, scales: np.ndarray | None = None) -> Left:
        """Pack V^T."""
        return super().left(a, None if scales is None else scales[..., np.arange(scales.shape[-1]) ^ 1])


def _mx_layouts(problem: Problem) -> tuple[Layout, ...]:
    elements = (layout_of(problem, name, E4M3.dtype, Role.INPUT, HEADS_FIRST) for name in "qkv")
    o = layout_of(problem, "o", BF16.dtype, Role.OUTPUT, HEADS_FIRST)
    lse = layout_of(problem, "lse", np.float32, Role.OUTPUT)
    return (*elements, *(_scale_layout(problem, name) for name in SCALES), o, lse)


def _scale_layout(problem: Problem, name: str) -> Layout:
    """The scales are padded to whole tiles, and permuted within each."""
    layout = layout_of(problem, name, E8M0.dtype, Role.INPUT, scratch=True)
    rows = scale_layouts.AITER_TILE_ROWS[name]
    batch, length, heads, columns = layout.shape
    index = scale_layouts.scale_offset("aiter_v3", name, (1, rows, 1, columns), *np.indices((1, rows, 1, columns)))
    return replace(
        layout,
        strides=dense_strides(layout.axes, (batch, round_up(length, rows), heads, columns), HEADS_FIRST),
        size=scale_layouts.device_size("aiter_v3", name, layout.shape),
        swizzle=Swizzle(index[0, :, 0]),
    )
