"""CK Tile's backward instances as pipeline records."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.atomics.adds import COMPARE_AND_SWAP, NATIVE_ADDS
from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.families.ck import targets
from fmha_ref.families.ck.build import K_ORDERS, Build
from fmha_ref.families.ck.instances import ROWS_1D, BackwardInstance
from fmha_ref.families.ck.persistent import Workers
from fmha_ref.families.ck.sink_gradient import sink_addends
from fmha_ref.families.common import backward_layouts
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.dropout import keep_gain
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import PREDICATED, int32_strides, wide
from fmha_ref.tiles.records import Accumulator, Backward, Stage
from fmha_ref.tiles.schedule import Tile, Work, key_blocks
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.sums import RowDot
from fmha_ref.tiles.tensors import RaggedLayout

# As clang 22 builds them. `kr_ktr_vr_iglp` has a copy of its loop body for the last tile.
_FUSES_SCORE: dict[str, Any] = {"kr_ktr_vr_iglp": "last", "kr_ktr_vr": "none"}


def backward_record(
    build: Build,
    problem: Problem,
    instance: BackwardInstance,
    *,
    unfused: tuple[int, ...],
    atomics: str,
    dq_acc_layout: str,
    host_block_n0: int,
) -> Backward:
    tile, guard, gemm = (
        Tile(instance.bm0, instance.bn0, instance.hdim, instance.hdim),
        build.guard,
        build.arithmetic.gemm,
    )
    window = partial(Window.of, problem, row_tail=instance.mask)
    out = keep_gain(problem) * np.float32(problem.softmax_scale)
    persistent = problem.deterministic and build.release.persistent_deterministic and not instance.short_q
    workers = Workers(problem, tile, targets.compute_units(build.spec)) if persistent else None

    def schedule(sequence: Sequence, head: int) -> Work:
        if workers:
            return workers.schedule(key_blocks(window(sequence), sequence, tile), sequence, head)
        count = ceil_div(problem.host_seqlen_k, host_block_n0)
        if problem.varlen:  # a block past its sequence returns at once
            returns = build.release.skips_sequences_without_queries and sequence.seqlen_q == 0
            count = 0 if returns else min(count, ceil_div(sequence.seqlen_k, tile.keys))
        work = key_blocks(window(sequence), sequence, tile, count=count)
        if instance.short_q:  # from key tile to key tile it moves bias and dbias down, as if it walked the rows
            return work._replace(x=0 * work.x, bias_down=work.x * tile.rows, bias_right=-work.left)
        return work._replace(split=work.x * problem.deterministic)

    def lse_log2(lse: np.ndarray) -> np.ndarray:
        validated = instance.mask or instance.bias == "bias"
        if validated and instance.pipeline == "tdm_kr_ktr":
            return flush_array(LOG2E * np.fmax(lse, np.float32(-1e30)))
        return flush_array(LOG2E * np.where((lse == -np.inf) & validated, np.float32(0), lse))

    q_like, v_like = guard(columns=instance.dpad), guard(columns=instance.dvpad)
    dq_acc = replace(q_like, offset=wide if build.release.wide_dq_acc_offsets else int32_strides)
    stores = problem.deterministic and not persistent
    guards = {
        "q": q_like,
        "do": v_like,
        "k": replace(q_like, needs_work=instance.mask),
        "v": replace(v_like, needs_work=instance.mask),
        **dict.fromkeys(("dk", "dq"), replace(q_like, lanes_off=True)),
        "dv": replace(v_like, lanes_off=True),
        **dict.fromkeys(("lse", "d"), guard(rows=build.release.tests_lse_rows)),
        **dict.fromkeys(("bias", "dbias"), guard(columns=True)),
        "dq_acc": replace(dq_acc, bound=None) if atomics == "raw" and not stores else dq_acc,
    }
    if "tdm" in instance.pipeline:  # the tensor DMA knows the lengths
        guards |= dict.fromkeys(("q", "k", "v", "do"), PREDICATED)
    layouts, accumulator = backward_layouts(problem, build.elements.dtype), None
    if not instance.short_q:
        splits = [
            workers.splits(sequence) if workers else ceil_div(sequence.seqlen_k, tile.keys) if stores else 1
            for sequence in problem.sequences
        ]
        layouts += (
            _dq_acc(problem, instance, dq_acc_layout, splits, cleared=not stores or instance.mask or problem.varlen),
        )
        # HIP's atomicAdd is a loop wherever LLVM does not trust the instruction.
        looped = atomics == "raw" and build.gpu.atomic_add_is_a_loop
        convert = {
            "dq_acc": replace(dq_acc, rows=instance.spad, spans_splits=True),
            "dq": replace(q_like, rows=instance.spad),
        }
        accumulator = Accumulator(
            add=None if stores else COMPARE_AND_SWAP if looped else NATIVE_ADDS[build.gpu.atomic_add],
            convert=Stage("convert_dq", convert, ROWS_1D),
            splits=(lambda sequence, head: splits[sequence.batch]) if problem.deterministic else None,
        )
    dot_rows, statistics = replace(v_like, rows=instance.spad), guard(instance.spad)
    functions = build.arithmetic.functions
    return Backward(
        tile=tile,
        layouts=layouts,
        main=Stage("dq_dk_dv", guards),
        schedule=schedule,
        window=window,
        functions=functions,
        flush=True,
        c=build.c,
        unfused_keys=unfused,
        dot_do_o=Stage("dot_do_o", {"o": dot_rows, "do": dot_rows, "d": statistics, "lse": statistics}, ROWS_1D),
        sink_addends=partial(sink_addends, functions, targets.wave_size(instance.table))
        if problem.sink_logits
        else None,
        row_dot=RowDot((tuple(range(instance.hdim)),)),
        lse_log2=lse_log2,
        fuses_score=_FUSES_SCORE.get(instance.pipeline, "all"),
        scores=gemm(build.elements, K_ORDERS[instance.kmap_02]),
        key_gradients=gemm(build.elements, K_ORDERS[instance.kmap_13]),
        query_gradient=gemm(build.elements, K_ORDERS[instance.kmap_4]),
        inner_cast=build.cast,
        key_cast=build.cast,
        query_cast=build.cast,
        dk_scale=out,
        partial_scale=out if accumulator else None,
        final_scale=None if accumulator else out,
        accumulator=accumulator,
    )


def _dq_acc(problem: Problem, instance: BackwardInstance, name: str, splits: list[int], cleared: bool) -> Layout:
    """A has rows before heads. B has heads first. C is B for each sequence apart, which differs only in group mode."""
    role, order = Role.ZEROED if cleared or name != "A" else Role.OUTPUT, None if name == "A" else HEADS_FIRST
    allocated = max(*splits, 1)
    if problem.deterministic and not instance.release.persistent_deterministic:
        # The caller has a split for each tile of max_seqlen_k.
        allocated = max(allocated, ceil_div(problem.host_seqlen_k, instance.bn0))
    layout = layout_of(problem, "dq_acc", np.float32, role, order, splits=allocated, scratch=True)
    width = instance.hdim if instance.pads_dq_acc_rows else problem.hdim_q
    strides, size = (
        dense_strides(layout.axes, (*layout.shape[:-1], width), order),
        int(np.prod(layout.shape[:-1])) * width,
    )
    if name == "C" and problem.starts_q:
        size = int(np.dot(np.diff(problem.starts_q), splits)) * problem.heads * width
        layout = RaggedLayout(**vars(layout), splits=tuple(splits))
    return replace(layout, strides=strides, size=size)
