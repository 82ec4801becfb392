"""AITER's gfx1250 forwards at head dim 128, bf16 and MXFP8, as pipeline records."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16, E8M0
from fmha_ref.atomics.guards import GFX1250_RULE
from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.families.aiter.v3.defects import gfx1250_forward_defects
from fmha_ref.families.aiter.v3.gfx1250_dispatch import HDIM
from fmha_ref.families.aiter.v3.objects import Gfx1250Object
from fmha_ref.families.common import ELEMENTS, Arithmetic, forward_layouts, plain_layouts, refuse_others, runs
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.mx import layouts as scale_layouts
from fmha_ref.mx.p_cast import cast_packed_in_place
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import SCALES, round_up
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import RAW, Guard
from fmha_ref.tiles.records import Forward, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, Work, query_blocks
from fmha_ref.tiles.scores import LN2, LOG2E
from fmha_ref.tiles.softmax import Rescale
from fmha_ref.tiles.sums import Carry, RowSum, Tree

LOWEST = np.finfo(np.float32).min


class Variant(NamedTuple):
    tile: Tile
    wave_rows: int
    core: str
    key_order: tuple[int, ...]  # in the PV instruction
    bases: tuple[int, ...]  # each running sum adds `tree` at its base and at base + 1
    tree: Tree
    total: Tree


_VARIANTS = {
    "bf16": Variant(
        Tile(128, 256, HDIM, HDIM),
        wave_rows=32,
        core="cdna3",
        key_order=(),
        bases=(0, 32, 8, 40),
        tree=(
            ((4, 6, 22, 68, 82, 86, 150, 210), (0, 2, 20, 66, 80, 208)),
            ((16, 18, 64, 70, 84, 128, 192, 212), (130, 132, 194, 214)),
            ((134, 144, 196), (146, 148, 198)),
        ),
        total=((0, 1), (2, 3)),
    ),
    "mxfp8": Variant(
        Tile(256, 128, HDIM, HDIM),
        wave_rows=64,
        core="cdna4_narrow",
        key_order=runs(8, 0, 16, 8, 24),
        bases=(0, 8),
        tree=(
            (0, 2, *(key + n for key in range(16, 128, 16) for n in (0, 4))),
            (4, 6, *(key + n for key in range(16, 128, 16) for n in (2, 6))),
        ),
        total=(0, 1),
    ),
}


def model(request: Request, instance: Gfx1250Object) -> PassKernel:
    spec, problem = request.spec, request.problem
    refuse_others(spec, problem, ())
    variant, elements, scaled = _VARIANTS[problem.dtype], ELEMENTS[problem.dtype], problem.dtype == "mxfp8"
    arithmetic, tile = Arithmetic.of(spec, variant.core, "amd"), variant.tile
    window, functions = partial(Window.of, problem, row_tail=False), arithmetic.functions
    scale = np.float32(problem.softmax_scale)

    def schedule(sequence: Sequence, head: int) -> Work:
        """A workgroup does tile x, then the x-th from the end. In bf16 it walks that one's keys downward."""
        work = query_blocks(window(sequence), sequence, tile)
        x = np.minimum(work.x, work.x[::-1]) if instance.causal or not scaled else work.x
        return work._replace(x=x, descending=(x != work.x) & (not scaled))

    def cast_p(p: np.ndarray, rows: int) -> tuple[np.ndarray, None, object]:
        values, lost = cast_packed_in_place(p, rows)
        return values, None, lost

    guards = dict.fromkeys(("q", "k", "v", "o", "lse"), Guard(rows=True, rule=GFX1250_RULE)) | dict.fromkeys(
        SCALES, RAW
    )
    if instance.shipped:
        guards["k_scale"] = replace(RAW, lookahead=2 * tile.keys)
    with np.errstate(all="ignore"):
        initial_max = float(np.fmax(LOWEST, LOWEST * functions.rcp(LOG2E * scale)))
    pipeline = Forward(
        tile=tile,
        layouts=_mx_layouts(problem) if scaled else forward_layouts(problem, BF16.dtype),
        main=Stage("forward", guards),
        schedule=schedule,
        window=window,
        functions=functions,
        flush=True,
        c=LOG2E * scale,
        qk=arithmetic.gemm(elements),
        pv=arithmetic.gemm(elements, variant.key_order),
        initial_max=initial_max,
        guarded_max=False,
        rescale=Rescale.FUSED_NEW,
        rescales_first_tile=False,
        row_sum=RowSum(
            tuple(
                Carry((_shifted(variant.tree, b), _shifted(variant.tree, b + 1)), fused=False) for b in variant.bases
            ),
            variant.total,
        ),
        wave_rows=variant.wave_rows,
        wave_keys=(tuple(range(tile.keys)), tuple(key ^ 32 for key in range(tile.keys))),
        p_cast=cast_p if scaled else rounding_only(Cast(BF16)),
        reciprocal=lambda total: np.where(total == 0, np.float32(0), functions.rcp(total)),
        lse=lambda maximum, total: flush_array(fma_array(functions.log2(total), LN2, flush_array(maximum * scale))),
        empty_lse=-np.inf,
        o_cast=Cast(BF16),
    )
    defects = tuple(gfx1250_forward_defects(problem, pipeline))
    return PassKernel(
        pipeline, instance, arithmetic.assumed, {**instance.options, **arithmetic.options}, defects=defects
    )


def _shifted(tree: Tree, by: int) -> Tree:
    return tuple(_shifted(branch, by) for branch in tree) if isinstance(tree, tuple) else tree + by  # type: ignore[operator]


def _mx_layouts(problem: Problem) -> tuple[Layout, ...]:
    elements = (layout_of(problem, name, ELEMENTS["mxfp8"].dtype, Role.INPUT, HEADS_FIRST) for name in "qkv")
    o = layout_of(problem, "o", BF16.dtype, Role.OUTPUT, HEADS_FIRST)
    outputs = (o, *plain_layouts(problem, Role.OUTPUT, lse=np.dtype(np.float32)))
    return (*elements, *(_scale_layout(problem, name) for name in SCALES), *outputs)


def _scale_layout(problem: Problem, name: str) -> Layout:
    """Padded to whole tiles, and permuted within each."""
    layout, rows = layout_of(problem, name, E8M0.dtype, Role.INPUT, scratch=True), scale_layouts.AITER_TILE_ROWS[name]
    batch, length, heads, columns = layout.shape
    index = scale_layouts.scale_offset("aiter_v3", name, (1, rows, 1, columns), *np.indices((1, rows, 1, columns)))
    return replace(
        layout,
        strides=dense_strides(layout.axes, (batch, round_up(length, rows), heads, columns), HEADS_FIRST),
        size=scale_layouts.device_size("aiter_v3", name, layout.shape),
        swizzle=Swizzle(index[0, :, 0]),
    )
