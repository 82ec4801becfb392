"""CK Tile's forward instances as pipeline records."""

from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import E8M0, FP16, FP32
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.guards import Guard
from fmha_ref.atomics.layout import Layout, Role
from fmha_ref.kernels.ck.build import K_ORDERS, Build
from fmha_ref.kernels.ck.instances import ForwardInstance
from fmha_ref.kernels.common import forward_layouts, plain_layouts, runs, word
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.records import ONE, Forward, PCast, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, query_blocks
from fmha_ref.tiles.scores import LOG2E, LOG2E_64
from fmha_ref.tiles.softmax import Rescale
from fmha_ref.tiles.sums import Carry, RowSum, butterfly

PIPELINES = ("qr", "qr_hpad", "qr_async", "qr_async_trload")
UNIT_SCALE = 127
_LN2_HIGH, _LN2_LOW = word(0x3F317217), word(0x3377D1CF)


def forward_record(
    build: Build, problem: Problem, instance: ForwardInstance, unfused: tuple[int, ...], fused_rescale: bool
) -> Forward:
    pipeline, scaled, functions = instance.pipeline, problem.dtype.startswith("mx"), build.arithmetic.functions
    tile = Tile(instance.bm0, instance.bn0, instance.bk0max, instance.bn1)
    key_tail = instance.skpad or instance.mask or pipeline == "qr_async_trload"
    window = partial(Window.of, problem, row_tail=instance.mask, key_tail=key_tail)
    conditional = build.version >= 2026 and pipeline != "qr_async_trload"
    plain = instance.bias == "none" and not instance.softcap
    return Forward(
        tile=tile,
        layouts=_mx_layouts(build, problem) if scaled else forward_layouts(problem, build.elements.dtype),
        main=Stage("forward", _guards(build, instance)),
        schedule=lambda sequence, head: query_blocks(window(sequence), sequence, tile),
        window=window,
        functions=functions,
        flush=True,
        c=build.c,
        unfused_keys=unfused,
        qk=build.arithmetic.gemm(build.elements, _k_order(instance, instance.warp_qk, transposed=False)),
        pv=build.arithmetic.gemm(build.elements, _k_order(instance, instance.warp_pv, pipeline == "qr_async_trload")),
        guarded_max=instance.mask or instance.bias == "bias",
        rescale=Rescale.FUSED if fused_rescale else Rescale.UNFUSED,
        rescale_threshold=np.nan if not conditional else 0 if scaled else 8,
        row_sum=_row_sum(instance),
        p_cast=_p_cast(build, instance),
        reciprocal=lambda total: np.where((total == 0) & instance.mask, np.float32(0), flush_array(ONE / total)),
        lse=partial(_lse, functions, build.c if plain else ONE, pipeline == "qr_async"),
        empty_lse=-np.inf,
        o_cast=Cast(FP32) if scaled else build.cast,
    )


def _k_order(instance: ForwardInstance, warp: tuple[int, int, int], transposed: bool) -> tuple[int, ...]:
    """gfx90a and gfx942 issue a warp step as two instructions, each with half of every lane's elements."""
    if instance.table == "gfx9":
        return K_ORDERS[{(32, 32, 16): "M16D", (16, 16, 32): "M16x2", (16, 16, 16): "M16"}[warp]]
    return K_ORDERS[f"M{warp[2]}D" if transposed else "W12" if instance.table == "gfx12" else "natural"]


def _row_sum(instance: ForwardInstance) -> RowSum:
    """Lane group g holds runs of keys, every `groups`-th from the g-th on; a shuffle reduction joins the groups."""
    wide = instance.warp_qk[1] == 32
    if instance.table.startswith("gfx9"):
        run = {"mxfp8": 16, "mxfp4": 32}.get(
            instance.dtype, 8 if wide and instance.pipeline != "qr_async_trload" else 4
        )
        groups = 2 if wide else 4
    else:
        run, groups = 1 if instance.table.startswith("gfx11") else 8, 2
    chains = [runs(run, *range(group * run, instance.bn0, groups * run)) for group in range(groups)]
    return RowSum((Carry(butterfly([chain for chain in chains if chain])),))


def _p_cast(build: Build, instance: ForwardInstance) -> PCast:
    if instance.dtype.startswith("mx"):
        from fmha_ref.mx.p_cast import cast_blocks

        return lambda p, rows: cast_blocks(p, build.elements, rows=rows)
    packs_toward_zero = build.elements is FP16 and (instance.pipeline, instance.table) == ("qr_async", "gfx9")
    return rounding_only(Cast(FP16, Rounding.TRUNCATE) if packs_toward_zero else build.cast)


def _lse(
    functions: SpecialFunctions, c: np.float32, by_fma: bool, maximum: np.ndarray, total: np.ndarray
) -> np.ndarray:
    """The compiler's expansion of logf; then, since the source has a double constant there, float64."""
    y = functions.log2(total)
    high = y * _LN2_HIGH
    ln = np.where(np.isfinite(y), high + fma_array(y, _LN2_LOW, fma_array(y, _LN2_HIGH, -high)), y).astype(np.float64)
    x = flush_array(c * maximum).astype(np.float64)
    return flush_array((fma_array(x, 1 / np.float64(LOG2E), ln) if by_fma else x / LOG2E_64 + ln).astype(np.float32))


def _guards(build: Build, instance: ForwardInstance) -> dict[str, Guard]:
    guard, spad, skpad, dpad, dvpad = build.guard, instance.spad, instance.skpad, instance.dpad, instance.dvpad
    tested = instance.pipeline != "qr_async"  # its loads of K and V ignore the coordinate tests
    v_flags = (skpad, dvpad) if instance.v_layout == "row" else (dvpad, skpad)
    return {
        "q": guard(spad, dpad),
        "k": guard(skpad, dpad) if tested else guard(),
        "v": guard(*v_flags) if tested else guard(),
        "q_scale": guard(spad, dpad, UNIT_SCALE),
        "k_scale": guard(False, dpad, UNIT_SCALE),
        "v_scale": guard(False, skpad, UNIT_SCALE),
        "bias": guard(spad, skpad),
        "o": guard(spad, dvpad),
        "lse": guard(spad),
    }


def _mx_layouts(build: Build, problem: Problem) -> tuple[Layout, ...]:
    """V and its scales have their keys contiguous."""
    packed, keys_last = build.elements.bits == 4, ("batch", "head", "column", "row")
    if packed and any(start % 2 for start in problem.starts_k or ()):
        raise BadInput("mxfp4 holds two keys of V in a byte, so every entry of cu_seqlens_k must be even")
    stored = np.dtype(np.uint8) if packed else build.elements.dtype
    return (
        *(layout_of(problem, name, stored, Role.INPUT, packed=packed) for name in "qk"),
        layout_of(problem, "v", stored, Role.INPUT, keys_last, column_major=True, packed=packed),
        *plain_layouts(problem, Role.INPUT, q_scale=E8M0.dtype, k_scale=E8M0.dtype),
        layout_of(problem, "v_scale", E8M0.dtype, Role.INPUT, keys_last, column_major=True),
        *plain_layouts(problem, Role.OUTPUT, o=FP32.dtype, lse=FP32.dtype),
    )
