"""The model of a CK backward: it fills in `tiles.backward.Backward` for one instance.

dot_do_o computes D. In dq_dk_dv each workgroup takes one key tile, and adds its part of dQ to the float32 dq_acc, which
convert_dq casts. A deterministic kernel gives each key tile, or each worker (persistent.py), its own split of dq_acc.
A `short_q` kernel has no dq_acc: one workgroup walks all keys, and keeps dQ in registers.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.adds import COMPARE_AND_SWAP, NATIVE_ADDS
from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.families.ck.build import K_ORDERS, CkBuild, score_transform
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance
from fmha_ref.families.ck.persistent import Workers
from fmha_ref.families.common import backward_layouts, runs
from fmha_ref.problem.head_batch import one_kind
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.backward import Backward, DotDoO, GemmDkv
from fmha_ref.tiles.dq import AtomicDq, ChainedDq, SplitDq
from fmha_ref.tiles.elementwise import LOG2E
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import PREDICATED, Displacement, int32_strides, wide
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS, Guards
from fmha_ref.tiles.score import Bias, Dropout, Score, keep_gain
from fmha_ref.tiles.softmax import RecomputedSoftmax
from fmha_ref.tiles.sums import RowDot, add_tree, butterfly
from fmha_ref.tiles.tensors import RaggedLayout
from fmha_ref.tiles.work import TileShape, Work, WorkRow, key_blocks

# With a bias, the exponent starts from fma(scale_log2, S, log2e * bias), or from fma(log2e, bias, scale_log2 * S).
# These are the query tiles that have the first form, as clang 22 builds them; other pipelines have it in all tiles.
# `kr_ktr_vr_iglp` has a copy of its loop body for the last tile.
_FUSES_SCORE: dict[str, Literal["last", "none"]] = {"kr_ktr_vr_iglp": "last", "kr_ktr_vr": "none"}
_VECTOR = 8  # the elements of one 16-byte load


def backward_record(build: CkBuild, problem: Problem, instance: BackwardInstance, host_block_n0: int) -> Backward:
    """An instance's order of operations and its addressing. The host sizes the grid for tiles of `host_block_n0`."""
    tile = TileShape(instance.bm0, instance.bn0, instance.hdim, instance.hdim)
    window = partial(Window.of, problem, row_tail=instance.mask)
    scale = keep_gain(problem) * np.float32(problem.softmax_scale)
    workers = Workers(problem, tile, build.compute_units) if instance.persistent else None

    def schedule(sequence: Sequence, head: int) -> Work:
        if workers:
            return workers.schedule(key_blocks(window(sequence), sequence, head, tile), sequence, head)
        count = ceil_div(problem.host_seqlen_k, host_block_n0)
        if instance.walks_without_keys:
            count = max(count, 1)
        if problem.varlen:  # a block past its sequence returns at once
            returns = build.release.skips_sequences_without_queries and sequence.seqlen_q == 0
            count = 0 if returns else min(count, ceil_div(sequence.seqlen_k, tile.block_n))
        walked_rows = max(sequence.seqlen_q, 1) if instance.walks_without_queries else sequence.seqlen_q
        work = key_blocks(window(sequence), sequence._replace(seqlen_q=walked_rows), head, tile, count=count)
        if instance.short_q:  # one workgroup takes all key tiles
            return work.with_columns(block=0)
        return work.with_columns(split=work.block) if problem.deterministic else work

    def moved_down(sequence: Sequence, work: WorkRow) -> Displacement:
        """From key tile to key tile, the short-query pipeline moves bias and dbias down as if it walked the rows."""
        return Displacement(rows=work.k_start // tile.block_n * tile.block_m, keys=-work.k_start)

    def lse_log2(lse: np.ndarray) -> np.ndarray:
        # A row without keys has an LSE of -inf. Only instances that can hide a whole row test for that.
        tests_lse = instance.mask or instance.bias == "bias"
        if tests_lse and instance.pipeline == "tdm_kr_ktr":
            return flush_array(LOG2E * np.fmax(lse, np.float32(-1e30)))
        return flush_array(LOG2E * np.where((lse == -np.inf) & tests_lse, np.float32(0), lse))

    stores = problem.deterministic and not instance.persistent  # each key tile stores its dQ to a split of its own
    layouts = backward_layouts(problem, build.elements)
    if instance.short_q:
        dq: AtomicDq | SplitDq | ChainedDq = ChainedDq(cast=build.backward_cast, final_scale=scale)
    else:
        splits = [ceil_div(keys, tile.block_n) if stores else 1 for keys in problem.seqlens_k]
        if workers:
            splits = [workers.splits(sequence) for sequence in problem.sequences]
        cleared = not stores or instance.mask or problem.varlen
        layouts += (_dq_acc(problem, instance, build.dq_acc_layout, splits, cleared),)
        dq = _dq_through_workspace(build, scale, splits if problem.deterministic else None, stores)

    bias = Bias(tile.block_m, _FUSES_SCORE.get(instance.pipeline, "all"))
    misplaces_bias = instance.short_q and build.release.misplaces_short_q_bias
    sink_gradient = partial(_sink_addends, build.functions, build.gpu.wave_size) if problem.sink_logits else None
    return Backward(
        tile=tile,
        schedule=schedule,
        kind_of_head=workers.kind_of_head if workers else one_kind,
        layouts=layouts,
        guards=_guards(build, instance, stores),
        displacements={"dq_dk_dv": {"bias": moved_down, "dbias": moved_down}} if misplaces_bias else {},
        functions=build.functions,
        ftz=FLUSH_SUBNORMALS,
        dot_do_o=DotDoO(ROWS_1D, _row_dot(instance), sink_gradient),
        gemm_qk=build.gemm(K_ORDERS[instance.kmap_02]),
        score=Score(window, score_transform(problem, bias, alibi_fuses_score=True)),
        softmax=RecomputedSoftmax(
            scale_log2=build.scale_log2,
            lse_log2=lse_log2,
            unfused_keys=build.unfused_keys_backward,
            fuses_lse=instance.bias == "alibi" and not instance.mask,
        ),
        dropout=Dropout(problem) if problem.dropout_p else None,
        p_ds_cast=build.backward_cast,
        gemm_dq=build.gemm(K_ORDERS[instance.kmap_4]),
        gemm_dkv=GemmDkv(build.gemm(K_ORDERS[instance.kmap_13]), tile.block_m),
        dk_scale=scale,
        dkv_cast=build.backward_cast,
        dq=dq,
        ds_adds_zero=ds_adds_zero(build, problem),
    )


def ds_adds_zero(build: CkBuild, problem: Problem) -> bool:
    """Clang makes dS and its cast to fp16 one `v_fma_mix` with an addend of +0, unless the GPU has a packed cast.

    It shows in dbias, and in dQ and dK on gfx11, whose matrix core rounds by the sign of a zero.
    """
    instruction_set = build.gpu.instruction_set
    if problem.dtype != "fp16" or instruction_set in ("CDNA4", "GFX1250"):
        return False
    return bool(problem.bias) or instruction_set == "RDNA3"


def _row_dot(instance: BackwardInstance) -> RowDot:
    """D's order. A row's vectors are dealt to the lanes in turn; each has one fma chain, and shuffles join them."""
    lanes = math.gcd(instance.hdim // _VECTOR, instance.release.dot_do_o_lanes)
    chains = tuple(runs(_VECTOR, *range(lane * _VECTOR, instance.hdim, lanes * _VECTOR)) for lane in range(lanes))
    return RowDot(chains, (butterfly(range(lanes)),))


def _dq_through_workspace(
    build: CkBuild, scale: np.float32, splits: list[int] | None, stores: bool
) -> AtomicDq | SplitDq:
    """How dQ reaches dq_acc. In deterministic mode, `splits` has the number of splits for each sequence."""
    # HIP's atomicAdd is a loop wherever LLVM does not trust the instruction.
    looped = build.atomics == "raw" and build.gpu.atomic_add_is_a_loop
    add = COMPARE_AND_SWAP if looped else NATIVE_ADDS[build.gpu.atomic_add]
    if splits is None:
        return AtomicDq(cast=build.backward_cast, partial_scale=scale, add=add, convert_rows=ROWS_1D)
    return SplitDq(
        cast=build.backward_cast,
        partial_scale=scale,
        add=None if stores else add,
        convert_rows=ROWS_1D,
        splits=lambda sequence, head: splits[sequence.batch],
        least_splits=2,  # It loads one split ahead, and tests for the end only after that.
    )


def _guards(build: CkBuild, instance: BackwardInstance, stores: bool) -> Guards:
    """How each launch addresses each tensor. In most releases dq_dk_dv tests no row, so only the bound stops a tail."""
    spad = instance.main_spad
    skpad = instance.main_skpad
    like_q = build.guard(spad, instance.dpad > 0)
    like_o = build.guard(spad, instance.dvpad > 0)
    like_k = build.guard(skpad, instance.dpad > 0)
    like_v = build.guard(skpad, instance.dvpad > 0)
    dq_acc = replace(like_q, offset=wide if build.release.wide_dq_acc_offsets else int32_strides)
    returns_without_work = instance.mask or not (instance.short_q or build.release.enters_empty_walk)
    main = {
        "q": like_q,
        "do": like_o,
        "k": replace(like_k, needs_work=returns_without_work),
        "v": replace(like_v, needs_work=returns_without_work),
        "dq": replace(like_q, lanes_off=True),
        "dk": replace(like_k, lanes_off=True),
        "dv": replace(like_v, lanes_off=True),
        **dict.fromkeys(("lse", "d"), build.guard(rows=spad or build.release.tests_lse_rows)),
        **dict.fromkeys(("bias", "dbias"), build.guard(spad, skpad or not build.release.backward_pads_lengths)),
        "dq_acc": replace(dq_acc, bound=None) if build.atomics == "raw" and not stores else dq_acc,
    }
    plain_loads = ("bias",) if "trload" in instance.pipeline else ("bias", "q", "k", "v", "do")
    main |= {name: build.loading(main[name]) for name in (*plain_loads, "lse", "d")}
    if "tdm" in instance.pipeline:  # the tensor DMA knows the lengths
        main |= dict.fromkeys(("q", "k", "v", "do"), PREDICATED)
    dot_do_o = {
        **dict.fromkeys(("o", "do"), build.loading(replace(like_o, rows=instance.spad))),
        "lse": build.loading(build.guard(rows=instance.spad)),
        "d": build.guard(rows=instance.spad),
    }
    convert_dq = {
        "dq_acc": build.loading(replace(dq_acc, rows=instance.spad, spans_splits=True)),
        "dq": replace(like_q, rows=instance.spad),
    }
    return {"dot_do_o": dot_do_o, "dq_dk_dv": main} | ({} if instance.short_q else {"convert_dq": convert_dq})


def _dq_acc(problem: Problem, instance: BackwardInstance, name: str, splits: list[int], cleared: bool) -> Layout:
    """dq_acc in the layout of this name. `cleared` says that the kernel needs it zeroed.

    A has rows before heads. B has heads first. C is B for each sequence apart, which differs only in group mode.
    """
    role = Role.ZEROED if cleared or name != "A" else Role.OUTPUT
    order = None if name == "A" else HEADS_FIRST
    allocated = max(*splits, 1)
    if problem.deterministic and not instance.persistent:
        # The caller has a split for each tile of max_seqlen_k.
        allocated = max(allocated, ceil_div(problem.host_seqlen_k, instance.bn0))
    layout = layout_of(problem, "dq_acc", np.float32, role, order, splits=allocated, scratch=True)
    width = instance.hdim if instance.pads_dq_acc_rows else problem.hdim_q
    strides = dense_strides(layout.axes, (*layout.shape[:-1], width), order)
    size = int(np.prod(layout.shape[:-1])) * width
    if name == "C" and problem.starts_q:
        size = int(np.dot(np.diff(problem.starts_q), splits)) * problem.heads * width
        layout = RaggedLayout(**vars(layout), splits=tuple(splits))
    return replace(layout, strides=strides, size=size)


def _sink_addends(
    functions: SpecialFunctions, wave: int, sink: np.float32, lse: np.ndarray, d: np.ndarray
) -> np.ndarray:
    """What each wave of dot_do_o adds to dsink: its rows' -exp(sink - lse) * D. A sink of -inf adds nothing."""
    if sink == -np.inf:
        return np.empty(0, np.float32)
    sink_log2 = flush_array(np.full_like(lse, LOG2E * sink))
    p = functions.exp2(flush_array(fma_array(-LOG2E, lse, sink_log2)))
    terms = flush_array(-p * d)
    return add_tree(butterfly(range(wave)), terms.reshape(-1, wave).T, SMALLEST_NORMAL)
