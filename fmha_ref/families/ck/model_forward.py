"""The model of a CK forward: it fills in `tiles.forward.Forward` for one instance.

The instance gives the tile and the pad flags, and the build gives the GPU and the compiler's choices. `ForwardForm`
says how the instance's pipeline differs from `qr`. Head dims below the tile's are padded with zeros.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast, Overflow, Rounding
from fmha_ref.arith.formats import E8M0, FP16, FP32
from fmha_ref.atomics.layout import Layout, Role
from fmha_ref.families.ck.build import K_ORDERS, CkBuild, score_transform
from fmha_ref.families.ck.forward_forms import FIXED_P_SCALE, form_of, skips_rescales
from fmha_ref.families.ck.forward_scalars import LateSink, lse_of, read_scalars
from fmha_ref.families.ck.forward_schedule import refuse_unmodelled_jumps, schedule_of, tile_of, window_of
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.ck.options import KV_TABLES
from fmha_ref.families.ck.paged_kv import with_pages
from fmha_ref.families.ck.split_kv import with_splits
from fmha_ref.families.common import forward_layouts, optional_inputs, plain_layouts, runs
from fmha_ref.mx.blocks import element_format
from fmha_ref.mx.p_cast import BlockCast, UnscaledCast
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import SCALES
from fmha_ref.tiles.elementwise import ONE, Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.operand import PREDICATED, Guard, last_element
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Bias, Dropout, Score
from fmha_ref.tiles.softmax import CastNarrowP, CastP, Epilogue, OnlineSoftmax, Scalars
from fmha_ref.tiles.sums import Carry, RowSum, Tree, butterfly, pairwise_tree
from fmha_ref.tiles.tensors import Slice

UNIT_SCALE = 127  # the E8M0 scale of 1, which a load of a scale gives outside the tensor
# The entry of K_ORDERS for each warp tile (m, n, k). gfx90a and gfx942 issue a step as two instructions, each with half
# of every lane's elements.
_GFX9_ORDERS = {(32, 32, 16): "M16D", (16, 16, 32): "M16x2", (16, 16, 16): "M16", (32, 32, 32): "M32x2"}
_RESCALES = {"tree": Rescale.FUSED_NEW, "difference": Rescale.DIFFERENCE}


def forward_record(build: CkBuild, problem: Problem, instance: ForwardInstance) -> Forward:
    """An instance's order of operations and its addressing, for one problem."""
    form = form_of(instance)
    refuse_unmodelled_jumps(problem, instance)
    tile = tile_of(instance)
    window = partial(window_of, problem, instance)

    # `total` is l, the row's sum of P.
    def reciprocal(total: np.ndarray) -> np.ndarray:
        tests_for_zero = instance.mask or (instance.bias == "bias" and form.guards_bias_rows)
        return np.where((total == 0) & tests_for_zero, np.float32(0), flush_array(ONE / total))

    lse = partial(lse_of, build.functions, instance)
    epilogue = Epilogue(reciprocal=reciprocal, lse=lse)
    if form.late_sink:
        epilogue = LateSink(reciprocal=reciprocal, lse=lse, max_is_scaled=instance.transform is not None)
    gemm_pv = build.gemm(_k_order(build, instance, instance.warp_pv, form.transposes_v))
    kernel = Forward(
        tile=tile,
        schedule=partial(schedule_of, problem, instance),
        layouts=_layouts(build, problem, instance),
        guards={"forward": _guards(build, problem, instance)},
        functions=build.functions,
        ftz=FLUSH_SUBNORMALS,
        scalars=Scalars(
            build.scale_log2,
            np.float32(problem.softmax_scale),
            empty_lse=-np.inf,
            initial_max=float(np.finfo(np.float32).min) if form.softmax == "difference" else -np.inf,
            early_o_scale=np.float32(1 / FIXED_P_SCALE) if form.p_scale == "fixed" else None,
        ),
        read_scalars=partial(read_scalars, build, instance),
        gemm_qk=build.gemm(_k_order(build, instance, instance.warp_qk, transposed=False)),
        score=Score(window, score_transform(problem, Bias(tile.block_m), alibi_fuses_score=False)),
        softmax=_softmax(build, instance),
        dropout=Dropout(problem) if problem.dropout_p else None,
        cast_p=_cast_p(build, instance),
        gemm_pv=replace(gemm_pv, right_format=build.p_format),
        epilogue=epilogue,
        o_cast=Cast(FP32) if problem.dtype.startswith("mx") else build.cast,
    )
    if instance.splits:
        kernel = with_splits(kernel, build, problem, instance)
    return with_pages(kernel, problem, instance) if instance.paged else kernel


def _softmax(build: CkBuild, instance: ForwardInstance) -> OnlineSoftmax:
    form = form_of(instance)
    compiled_rescale = Rescale.FUSED if build.rescale_fma else Rescale.UNFUSED
    tile_sum = _scheduled_sum(instance.bn0) if form.softmax == "tree" else _lane_sums(instance)
    # A row keeps its maximum until that has grown by 8 in the exponent, so P can reach 256. fp8 has no such room.
    threshold = 8 if build.elements.bits == 16 else 0
    # Under the conditional rescale one branch adds the tile's sum to alpha * l, and the other to l. The compiler
    # merges the two adds, and so rounds the product alone.
    fused_sum = build.row_sum_fma if skips_rescales(instance) else form.softmax != "difference"
    return OnlineSoftmax(
        rescale=_RESCALES.get(form.softmax, compiled_rescale),
        row_sum=RowSum((Carry(tile_sum, fused=fused_sum),)),
        guarded_max=instance.mask or instance.bias == "bias",
        unfused_keys=build.unfused_keys if form.softmax == "compiled" else (),
        rescale_threshold=threshold if skips_rescales(instance) else None,
    )


def _k_order(
    build: CkBuild, instance: ForwardInstance, warp: tuple[int, int, int], transposed: bool
) -> tuple[int, ...]:
    """The order of the products in one step of a warp tile. `transposed` says that a transposing load feeds it."""
    if build.gpu.instruction_set == "CDNA2" and instance.dtype == "fp8":  # It multiplies fp8 with the float32 MFMA.
        return K_ORDERS["M32x16"]
    if instance.table == "gfx950" and instance.dtype == "fp8":  # as on gfx942, unless a lane holds two runs of 8
        return K_ORDERS["natural" if transposed else "M32x2"]
    if instance.table == "gfx9":
        return K_ORDERS[_GFX9_ORDERS[warp]]
    if instance.table == "gfx12" and instance.dtype != "fp8":
        return K_ORDERS["W12"]
    return K_ORDERS[f"M{warp[2]}D" if transposed else "natural"]


def _lane_sums(instance: ForwardInstance) -> Tree:
    """The order of a compiled row sum of P.

    A row's keys are dealt in runs to a few lanes in turn. Each lane adds its keys in order; shuffles join the lanes.
    """
    if instance.table.startswith("gfx9"):
        wide = instance.warp_qk[1] == 32
        lanes = 2 if wide else 4
        run = {"fp8": 16, "mxfp8": 16, "mxfp4": 32}.get(instance.dtype, 8 if wide else 4)
        if wide and form_of(instance).transposes_v:
            run //= 2
    else:
        lanes = 2
        run = 1 if instance.table.startswith("gfx11") else 8
    chains = [runs(run, *range(lane * run, instance.bn0, lanes * run)) for lane in range(lanes)]
    return butterfly([chain for chain in chains if chain])


def _scheduled_sum(keys: int) -> Tree:
    """The order of the hand-scheduled row sum, in which each of two lanes has 8 of every 16 keys."""

    def fragment(first: int) -> Tree:
        """The 8 keys from `first` in every 32: a tree of the even ones, plus a tree of the odd ones."""
        own = runs(8, *range(first, keys, 32))
        return pairwise_tree(list(own[::2])), pairwise_tree(list(own[1::2]))

    return (fragment(0), fragment(16)), (fragment(8), fragment(24))


def _cast_p(build: CkBuild, instance: ForwardInstance) -> CastP | CastNarrowP:
    """The cast of P for its product with V. In at most 8 bits P is scaled first, as `ForwardForm.p_scale` says."""
    if build.elements.bits == 16:
        packs = instance.table == "gfx9" or build.release.truncates_fp16_p_on_gfx950
        toward_zero = build.elements is FP16 and instance.pipeline == "qr_async" and packs
        return CastP(Cast(FP16, Rounding.TRUNCATE) if toward_zero else build.cast)
    form = form_of(instance)
    if form.p_scale == "blocks" or (form.p_scale == "largest" and instance.dtype != "fp8"):
        least_scale = 1 if instance.table == "gfx125" else 0
        return CastNarrowP(BlockCast(element_format(build.p_format), least_scale))
    clamps = build.release.clamps_fp8_p and form.softmax == "compiled" and not instance.paged
    overflow = Overflow.SATURATE_FINITE if clamps else Overflow.HARDWARE
    if not build.gpu.casts_to_fp8:  # gfx90a casts in software, which saturates.
        overflow = Overflow.SATURATE
    cast = Cast(build.elements, overflow=overflow)
    factor = np.float32(FIXED_P_SCALE if form.p_scale == "fixed" else build.elements.largest)
    return CastNarrowP(UnscaledCast(cast, factor))


def _guards(build: CkBuild, problem: Problem, instance: ForwardInstance) -> dict[str, Guard]:
    """How the kernel addresses each tensor. The pad flags switch on the tests of rows and of columns."""
    form = form_of(instance)
    guard = build.guard
    spad, skpad, dpad, dvpad = instance.spad, instance.skpad, instance.dpad, instance.dvpad
    o = replace(guard(spad, dvpad), lanes_off=True)
    if form.loads == "flags":
        q = replace(guard(spad, dpad), needs_work=instance.table.startswith("gfx9"))
        k = guard(skpad, dpad)
        v = guard(skpad, dvpad) if instance.v_layout == "row" else guard(dvpad, skpad)
        if instance.pipeline in ("qr", "qr_hpad", "qr_pagedkv"):
            tests_v_rows = v.rows and (instance.v_layout == "column" or instance.splits > 0)
            q, k, v = map(build.loading, (q, replace(k, rows=False), replace(v, rows=tests_v_rows)))
    elif form.loads == "untested":
        q = replace(guard(spad, dpad), lanes_off=True)
        k = v = guard()
        if instance.pipeline == "qr_async":  # It loads each slice of K as wide as a step of P V.
            k = replace(k, spare_columns=max(instance.bk1 - instance.bk0, 0))
    else:
        q = k = v = PREDICATED
    if form.moves_vectors:
        q = replace(q, lane_bytes=16)
        k = replace(k, lane_bytes=16)
        v = replace(v, lane_bytes=16 if instance.v_layout == "row" else 0)  # Rows of keys have any length.
        o = replace(o, lane_bytes=16 if problem.dtype.startswith("mx") else 8)  # four elements
    if build.elements.bits == 4:
        q = replace(q, bound=partial(_whole_pairs, (problem.hdim_q,) * problem.batch))
        k = replace(k, bound=q.bound)
        v = replace(v, bound=partial(_whole_pairs, problem.seqlens_k))
    guards = {
        "q": q,
        "k": replace(k, lookahead=form.prefetch[0] * instance.bn0),
        "v": replace(v, lookahead=form.prefetch[1] * instance.bn0),
        "q_scale": guard(spad, dpad, UNIT_SCALE),
        "k_scale": guard(False, dpad, UNIT_SCALE),
        "v_scale": guard(False, skpad, UNIT_SCALE),
        "bias": build.loading(guard(spad, skpad)),
        "o": o,
        "lse": guard(spad),
    }
    if form.p_scale == "fixed":  # That pipeline clamps the indices of the scales, and stores O by DMA too.
        return guards | dict.fromkeys(SCALES, replace(PREDICATED, filler=UNIT_SCALE)) | {"o": PREDICATED}
    return guards


def _whole_pairs(row_lengths: tuple[int, ...], slice_: Slice) -> int:
    """fp4's buffer bound, given each sequence's elements in a row. CK rounds it down to a byte."""
    return max(last_element(slice_) - row_lengths[slice_.batch] % 2, 0)


def _layouts(build: CkBuild, problem: Problem, instance: ForwardInstance) -> tuple[Layout, ...]:
    if problem.dtype.startswith("mx"):
        return _mx_layouts(build, problem, instance.v_layout == "column") + optional_inputs(problem, build.elements)
    table = KV_TABLES[instance.cache.table if instance.cache else "vllm"]
    layouts = {layout.name: layout for layout in forward_layouts(problem, build.elements, table)}
    if not instance.lse:
        del layouts["lse"]
    elif instance.group and not problem.varlen:  # The sequences are packed, so a head has the rows of them all.
        layouts["lse"] = layout_of(problem, "lse", np.float32, Role.OUTPUT, ("head", "batch", "row"))
    return tuple(layouts.values())


def _mx_layouts(build: CkBuild, problem: Problem, column_major_v: bool) -> tuple[Layout, ...]:
    """V's scales have their keys contiguous, and so has V on gfx950. mxfp4 packs two elements in a byte."""
    packed = build.elements.bits == 4
    if packed and any(start % 2 for start in problem.starts_k or ()):
        raise BadInput("mxfp4 holds two keys of V in a byte, so every entry of cu_seqlens_k must be even")
    stored = np.dtype(np.uint8) if packed else build.elements.dtype
    keys_last = ("batch", "head", "column", "row")
    v_order = keys_last if column_major_v else None
    return (
        layout_of(problem, "q", stored, Role.INPUT, packed=packed),
        layout_of(problem, "k", stored, Role.INPUT, packed=packed),
        layout_of(problem, "v", stored, Role.INPUT, v_order, column_major=column_major_v, packed=packed),
        *plain_layouts(problem, Role.INPUT, q_scale=E8M0, k_scale=E8M0),
        layout_of(problem, "v_scale", E8M0.dtype, Role.INPUT, keys_last, column_major=True),
        *plain_layouts(problem, Role.OUTPUT, o=FP32, lse=FP32),
    )
