"""The backward of a described kernel: from its choices to the parts of `tiles/backward.py`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.families.common import backward_layouts
from fmha_ref.families.generic.forward import first_hidden_key, first_masked_block
from fmha_ref.families.generic.orders import SumOrder
from fmha_ref.families.generic.steps import GUARDS, Steps
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.head_sums import KV_GRADIENTS
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import logical_shapes, round_up
from fmha_ref.tiles.backward import IN_ORDER, Backward, DotDoO, GemmDkv
from fmha_ref.tiles.dq import AtomicDq, WalkedDq
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.softmax import RecomputedSoftmax
from fmha_ref.tiles.sums import RowDot
from fmha_ref.tiles.work import Schedule, TileShape, Work, key_blocks, query_blocks

_TORCH_LANES = 4  # the accumulators in which PyTorch sums over an axis on a GPU
_ROW_RUNS = {"masked_first": ("masked", "tail", "plain"), "masked_last": ("plain", "masked", "tail")}
_EVERY_KEY = (0,)  # as `unfused_keys`, with a period of 1
_D_ROWS = 16
_STEP = 16  # rows of the least matrix instruction


def backward_of(steps: Steps) -> Backward:
    """The record of the backward."""
    problem = steps.problem
    choices = steps.choices
    elements = steps.arithmetic.elements
    tile = steps.tile()
    scale = np.float32(steps.scale)
    scales_ds = choices["ds_scale"] == "ds"
    scale_at = choices["bwd_scale_at"]
    first_factor = steps.with_log2e(steps.scale) if scale_at == "scores" else ONE
    gemm_dp = steps.gemm("bwd_qk_order")
    gemm_dq = steps.gemm("dq_order")
    dq_scale = None if scales_ds else scale
    if scale_at == "k_everywhere":  # K has the scale in it, and dQ must lose its log2(e)
        if scales_ds:
            raise NotModelled("bwd_scale_at=k_everywhere and ds_scale=ds would scale dQ twice")
        gemm_dq = steps.scaling(gemm_dq, "right")
        dq_scale = LN2 if steps.log2e_at == "scale" else None
    gemm_qk = gemm_dp if scale_at == "scores" else steps.scaling(gemm_dp, "right" if scale_at == "q" else "left")
    dq = _dq(steps, tile, dq_scale)

    group_sum = choices["group_sum"] if problem.group > 1 else "rounded"
    layouts = backward_layouts(problem, elements)
    if group_sum in ("chain", "float32"):
        layouts = tuple(_for_kv_heads(problem, each) if each.name in KV_GRADIENTS else each for each in layouts)
    if isinstance(dq, AtomicDq):
        layouts += (layout_of(problem, "dq_acc", np.float32, Role.ZEROED, scratch=True),)
    walk = _walk(steps, "dkv_walk")
    softmax = _softmax(steps, first_factor)
    sink_addends = _sink_addends(steps) if problem.sink_logits else None
    kernel = Backward(
        tile=tile,
        schedule=_schedule(steps, tile, walk),
        layouts=layouts,
        guards=dict.fromkeys(("dot_do_o", "dq_dk_dv", "convert_dq"), GUARDS),
        knows_addresses=False,
        lse_in_base_2=steps.lse_in_base_2,
        functions=steps.functions,
        ftz=steps.ftz,
        float_cast=steps.float_cast,
        dot_do_o=DotDoO(_D_ROWS, _row_dot(choices["d_sum"], problem.hdim_v), sink_addends),
        gemm_qk=gemm_qk,
        score=steps.score(tile.block_m, first_factor),
        softmax=softmax,
        gemm_dp=gemm_dp,
        ds_scale=scale if scales_ds else None,
        ds_takes_cast_p=choices["ds_from"] == "cast_p",
        p_ds_cast=steps.cast("p_cast", elements),
        gemm_dq=gemm_dq,
        gemm_dkv=GemmDkv(steps.gemm("dkv_order"), tile.block_m),
        dk_scale=ONE if scales_ds else scale,
        dkv_cast=steps.cast("out_cast", elements),
        dq=dq,
        row_runs=_ROW_RUNS.get(walk, IN_ORDER),
        group_lanes=_TORCH_LANES if group_sum == "torch" else 1,
        group_sum="chain" if group_sum == "chain" else "float32" if group_sum == "float32" else "host",
    )
    unfused_keys = steps.unfused_keys() if choices["bwd_exponent_fma"] == "score" else ()
    if unfused_keys:
        kernel = replace(kernel, softmax=replace(softmax, unfused_keys=unfused_keys, block_n=tile.block_n))
    if isinstance(dq, AtomicDq):
        if scale_at == "k_and_q":
            raise NotModelled("bwd_scale_at=k_and_q needs dq=chain, whose own workgroups scale Q")
        return kernel
    if problem.mask != "none" and choices["masked_order"] != "same":
        in_masked = steps.gemm("masked_order")
        masked_dq = steps.scaling(in_masked, "right") if scale_at == "k_everywhere" else in_masked
        when_masked = partial(replace, gemm_dq=masked_dq, gemm_dkv=GemmDkv(in_masked, tile.block_m))
        kernel = replace(kernel, when_masked=when_masked)
    dq_gemm_qk = steps.scaling(gemm_dp, "right") if scale_at == "k_and_q" else gemm_qk
    return replace(kernel, in_dq=partial(_in_dq, _dq_fusing(steps), dq_gemm_qk, softmax))


def _dq_fusing(steps: Steps) -> str:
    return steps.choices["dq_exponent_fma"] if steps.choices["bwd_exponent_fma"] == "score" else "same"


def _in_dq(fusing: str, gemm_qk: Gemm, softmax: RecomputedSoftmax, kernel: Backward) -> Backward:
    """The record of dQ's own workgroups."""
    unfused = replace(softmax, unfused_keys=_EVERY_KEY)
    in_masked = unfused if fusing == "none" else softmax
    return replace(
        kernel,
        gemm_qk=gemm_qk,
        softmax=softmax if fusing == "same" else unfused,
        when_masked=lambda own: replace(kernel.when_masked(own), softmax=in_masked),
    )


def _for_kv_heads(problem: Problem, layout: Layout) -> Layout:
    shape = logical_shapes(problem)[layout.name]
    return replace(layout, shape=shape, strides=dense_strides(layout.axes, shape), may_be_short=False)


def _walk(steps: Steps, option: str) -> str:
    """Without a mask, a walk goes up or down."""
    walk = steps.choices[option]
    return "ascending" if steps.problem.mask == "none" and walk != "descending" else walk


def _schedule(steps: Steps, tile: TileShape, walk: str) -> Schedule:
    if walk == "descending" and tile.block_m % (len(steps.gemm("dkv_order").order) or 1):
        raise NotModelled("with dkv_walk=descending, bwd_block_m must hold whole periods of dkv_order")

    def schedule(sequence: Sequence, head: int) -> Work:
        window = steps.window(sequence)
        # `first_visible` counts its tiles of rows from the first row that has a key, where that is not row 0.
        work = key_blocks(window, sequence, head, tile, aligned=walk != "first_visible" or window.x >= 1)
        first_row = work.k_start + 1 - window.x  # that sees the tile's first key
        masked_rows = np.zeros_like(first_row)
        if walk in ("masked_first", "masked_last"):  # the tiles of rows that the diagonal crosses
            masked_rows = round_up(np.maximum(first_row + tile.block_n - 1 - work.q_start, 0), tile.block_m)
        if walk == "masked_first":  # padded keys are hidden in every tile
            masked_rows = np.where(work.k_end > sequence.seqlen_k, work.q_end, masked_rows)
        if walk == "first_visible":  # as many rows as there are keys, and those that lie before `first_row`
            rows = np.minimum(tile.block_n + np.maximum(first_row - work.q_start, 0), sequence.seqlen_q)
            masked_rows = np.where(first_row + tile.block_n > 0, round_up(rows, _STEP), 0)
        return work.with_columns(descending=walk == "descending", masked_rows=masked_rows)

    return schedule


@cache
def _row_dot(text: str, hdim: int) -> RowDot:
    """A product of two 16-bit values is exact in float32, so it makes no difference whether it is fused."""
    columns = tuple((column,) for column in range(hdim))
    return RowDot(columns, (SumOrder.parse("d_sum", text).tree(hdim),), from_zero=False)


def _softmax(steps: Steps, first_factor: np.float32) -> RecomputedSoftmax:
    fused = steps.choices["bwd_exponent_fma"]
    to_base = ONE if steps.in_base_e != steps.lse_in_base_2 else LN2 if steps.in_base_e else LOG2E
    if fused == "lse" and to_base != LOG2E:
        raise NotModelled("bwd_exponent_fma=lse needs exponents in base 2, and lse_base=e")
    return RecomputedSoftmax(
        scale_log2=first_factor,
        lse_log2=_converter(to_base),
        unfused_keys=_EVERY_KEY if fused == "none" else (),
        block_n=1,
        masks_exponents=True,
        fuses_lse=fused == "lse",
        lse_to_fuse=_converter(ONE),
        exp=steps.power(base_e=True) if steps.in_base_e else None,
    )


@cache
def _converter(to_base: np.float32) -> "partial[np.ndarray]":
    return partial(_converted, to_base)


def _converted(to_base: np.float32, lse: np.ndarray) -> np.ndarray:
    """A row that a bias of -inf hides whole has no LSE, and must get a P of 0."""
    return np.where(lse == -np.inf, np.float32(0), lse * to_base)


def _dq(steps: Steps, tile: TileShape, scale: np.float32 | None) -> AtomicDq | WalkedDq:
    choices = steps.choices
    cast = steps.cast("out_cast", steps.arithmetic.elements)
    if choices["dq"] == "atomic":
        if steps.problem.deterministic:
            raise NotModelled("dq=atomic is not deterministic")
        add = NATIVE_ADDS[steps.arithmetic.gpu.atomic_add]
        if scale is not None and choices["dq_scale"] == "shares":
            return AtomicDq(cast=cast, partial_scale=scale, add=add, convert_rows=tile.block_m)
        return AtomicDq(cast=cast, final_scale=scale, add=add, convert_rows=tile.block_m)

    walk = _walk(steps, "dq_walk")
    in_order = walk in ("ascending", "descending")
    has_masked_block = not in_order or (steps.problem.mask != "none" and _dq_fusing(steps) == "masked")
    block_m = choices.number("dq_block_m") if has_masked_block else 128

    def schedule(sequence: Sequence, head: int) -> Work:
        window = steps.window(sequence)
        work = query_blocks(window, sequence, head, tile._replace(block_m=block_m))
        first_key = work.k_end
        if walk == "last_rows_first":
            first_key = np.clip(work.q_end - 1 + window.x, 0, window.keys) - block_m
        elif walk == "masked_first":
            first_key = first_masked_block(work, window, block_m)
        elif has_masked_block:
            first_key = first_hidden_key(work, window) // block_m * block_m
        return work.with_columns(descending=walk == "descending", first_key=first_key)

    return WalkedDq(cast=cast, final_scale=scale, schedule=schedule, masked_first=not in_order)


def _sink_addends(steps: Steps) -> Callable[[np.float32, np.ndarray, np.ndarray], np.ndarray]:
    """Each row's -exp(sink - LSE) * D is an addend of its own, so that any order of the sum is legal."""
    power = steps.power(base_e=not steps.lse_in_base_2)

    def addends(sink: np.float32, lse: np.ndarray, d: np.ndarray) -> np.ndarray:
        logit = sink * LOG2E if steps.lse_in_base_2 else sink
        return (-power(logit - lse) * d)[d != 0]

    return addends
