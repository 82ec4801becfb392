"""The model of AITER's gfx942 and gfx950 forwards. Vector instructions flush subnormals.

For each key tile, with c the float32 product of the scale and log2(e), and m starting at the lowest finite value:

    S = Q K^T, -inf where hidden        m' = max(m, S)
    a = exp2(c * (m - m'))              P  = exp2(fma(S, c, -c * m'))
    l = a * l + sum(P)                  O  = a * O + cast(P) V

At the end o = cast(O * rcp(l)), or 0 if l is 0. arithmetic.py has the order of each sum.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import Format
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.aiter.v3.addressing import check_strides, forward_guard
from fmha_ref.families.aiter.v3.arithmetic import bf16_cast, forward_orders
from fmha_ref.families.aiter.v3.far_rows import misplaced_o
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import Arithmetic, forward_layouts
from fmha_ref.families.interface import Request
from fmha_ref.mx.p_cast import UnscaledCast
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import DESCALES, ceil_div, round_up
from fmha_ref.tiles.elementwise import LN2, LOG2E, Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastNarrowP, CastP, Epilogue, OnlineSoftmax, Scalars
from fmha_ref.tiles.work import Schedule, TileShape, Work, WorkRow

_LOWEST = np.finfo(np.float32).min
_SECOND_TILE = 1  # the `variant` of the work that a workgroup does after another tile


def record(request: Request, kernel: ForwardObject, arithmetic: Arithmetic, shipped: bool) -> Forward:
    """An object's order of operations and its addressing, for one problem."""
    problem = request.problem
    check_strides(request, shipped, "q k v o", "lse")
    fp8 = kernel.dtype == "fp8"
    functions = arithmetic.functions
    orders = forward_orders(kernel)
    tile = TileShape(kernel.rows, orders.keys, kernel.hdim_q, kernel.hdim_v)
    scale = np.float32(problem.softmax_scale)
    rounding = Rounding.NEAREST_AWAY if fp8 and kernel.arch == "gfx942" else kernel.rounding
    scale_log2 = _product(LOG2E, scale)
    cast = bf16_cast(rounding)
    layouts = tuple(x for x in forward_layouts(problem, arithmetic.elements) if x.name != "lse" or kernel.stores_lse)
    guards = {name: forward_guard(request, kernel, shipped, name) for name in ("q", "k", "v", "o", "lse")}
    displace_o = misplaced_o(request, kernel) if shipped else None
    schedule = partial(_schedule, kernel, tile, shipped)
    pipeline = Forward(
        tile=tile,
        schedule=partial(_in_launch_order, kernel, schedule) if displace_o else schedule,
        layouts=layouts,
        guards={"forward": guards},
        displacements={"forward": {"o": displace_o}} if displace_o else {},
        functions=functions,
        ftz=FLUSH_SUBNORMALS,
        # Only the defect in `_schedule` leaves a block without a tile. Its O and LSE are NaN.
        scalars=Scalars(scale_log2, scale, empty_lse=np.nan, initial_max=lowest_maximum(functions, scale_log2)),
        gemm_qk=arithmetic.gemm(orders.column_order),
        score=Score(partial(Window.of, replace(problem, mask="bottom_right"), row_tail=False)),
        softmax=OnlineSoftmax(
            rescale=Rescale.DIFFERENCE, row_sum=orders.row_sum, guarded_max=False, rescales_first_tile=False
        ),
        cast_p=CastP(cast),
        gemm_pv=arithmetic.gemm(orders.key_order),
        epilogue=Epilogue(
            reciprocal=partial(reciprocal_or_zero, functions),
            lse=partial(_lse, kernel.release.nan_lse_becomes_minus_inf, functions),
            empty_o=np.nan,
        ),
        o_cast=cast,
    )
    return _in_fp8(pipeline, kernel, problem, arithmetic.elements, shipped) if fp8 else pipeline


def buffers_only(request: Request, kernel: ForwardObject, arithmetic: Arithmetic) -> Forward:
    """For an object without a model: the record of the plainest one, with this one's tile and tensors."""
    pipeline = record(request, replace(kernel, dtype="bf16", hdim_q=128), arithmetic, shipped=False)
    tile = TileShape(kernel.tile_of("forward"), pipeline.tile.block_n, kernel.hdim_q, kernel.hdim_v)
    layouts = tuple(each for each in pipeline.layouts if each.name != "lse" or kernel.stores_lse)
    return replace(pipeline, tile=tile, layouts=layouts)


def _schedule(kernel: ForwardObject, tile: TileShape, shipped: bool, sequence: Sequence, head: int) -> Work:
    """Under a mask a workgroup does block x, and then the x-th from the end with its key tiles descending.

    MI308's objects overwrite the argument that asks for this, and always ascend. So does gfx950's FP8.
    """
    block = np.arange(ceil_div(sequence.seqlen_q, tile.block_m))
    q_start = block * tile.block_m
    q_end = q_start + tile.block_m
    stops_at_diagonal = kernel.paired if kernel.native_fp8 else kernel.mask != "none"
    diagonal = q_end + sequence.seqlen_k - sequence.seqlen_q if stops_at_diagonal else np.full(len(block), FAR)
    if kernel.native_fp8:  # it can visit a tile that is wholly hidden
        diagonal = diagonal + tile.block_n - 1
    second = kernel.paired & (len(block) > 1) & (block >= len(block) // 2)  # a middle block is done twice
    descending = second & (kernel.device != "mi308" and not kernel.native_fp8)
    k_start = np.zeros_like(block)
    k_end = round_up(np.clip(diagonal, 1, max(sequence.seqlen_k, 1)), tile.block_n)
    if shipped and kernel.release.walks_before_key_0:
        # ROCm/aiter#1442. A descending walk over no keys visits a tile before key 0. And with no mask and no keys,
        # the epilogue takes scores from registers that nothing has written.
        k_start = np.where(descending & (diagonal <= 0), (diagonal - 1) // tile.block_n * tile.block_n, 0)
        k_end = k_start + k_end if kernel.mask != "none" or sequence.seqlen_k else k_start
    return Work.of(
        sequence,
        head,
        np.minimum(block, block[::-1]) if kernel.paired else block,
        q_start=q_start,
        q_end=q_end,
        k_start=k_start,
        k_end=k_end,
        descending=descending,
        variant=np.where(second, _SECOND_TILE, 0),
    )


def _in_launch_order(kernel: ForwardObject, schedule: Schedule, sequence: Sequence, head: int) -> Work:
    """Where misplaced tiles of O meet, the last workgroup's stays. Unpaired causal objects count from the end."""
    work = schedule(sequence, head)
    order = np.argsort(work.block, kind="stable")
    return work.take(order[::-1] if kernel.mask != "none" and not kernel.paired else order)


def _in_fp8(pipeline: Forward, kernel: ForwardObject, problem: Problem, elements: Format, shipped: bool) -> Forward:
    """What the FP8 objects add. They cast P to fp8 unscaled, and have one descale factor for each of Q, K and V.

    Those of Q and K are folded into the scale, and that of V into rcp(l).
    """
    if kernel.arch == "gfx950" and problem.group not in (1, 2, 4, 8, 16):
        raise NotModelled(
            f"{kernel.name} finds a KV head by a shift of 0 to 4; a GQA ratio of {problem.group} is not modelled"
        )
    functions = pipeline.functions
    pipeline = replace(pipeline, cast_p=CastNarrowP(UnscaledCast(Cast(elements))))
    if kernel.arch == "gfx942":
        return replace(
            pipeline,
            read_scalars=partial(_read_descales_gfx942, functions, shipped),
            epilogue=replace(pipeline.epilogue, lse=partial(_lse, True, functions)),
        )

    def lse(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        return flush_array(flush_array(m * scalars.scale) + flush_array(functions.log2(total) * LN2))

    return replace(
        pipeline,
        read_scalars=_read_descales_gfx950,
        softmax=replace(pipeline.softmax, guarded_max=True),
        epilogue=replace(pipeline.epilogue, lse=lse),
    )


def _read_descales_gfx942(
    functions: SpecialFunctions, shipped: bool, scalars: Scalars, memory: AttentionMemory, work: WorkRow
) -> Scalars:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    descale = _product(q, k)
    scale = scalars.scale
    # The kernel overwrites the scale with its product by the descales, so a second tile has them twice.
    if shipped and work.variant == _SECOND_TILE:
        scale = _product(scale, descale)
    return scalars._replace(
        scale_log2=_product(_product(LOG2E, scale), descale),
        scale=_product(scale, descale),
        initial_max=lowest_maximum(functions, descale),
        reciprocal_scale=v,
    )


def _read_descales_gfx950(scalars: Scalars, memory: AttentionMemory, work: WorkRow) -> Scalars:
    q, k, v = (memory[name].array[0] for name in DESCALES)
    scale = _product(_product(q, scalars.scale), k)
    return scalars._replace(scale_log2=_product(LOG2E, scale), scale=scale, initial_max=-np.inf, reciprocal_scale=v)


def _product(a: np.float32, b: np.float32) -> np.float32:
    """A float32 product that flushes a subnormal result."""
    with np.errstate(all="ignore"):
        return np.float32(flush_array(np.array([a * b]))[0])


def lowest_maximum(functions: SpecialFunctions, factor: np.float32) -> float:
    """Where the running maximum starts: the lowest float32 that stays finite times `factor`."""
    return float(np.fmax(_LOWEST, _product(_LOWEST, np.float32(functions.rcp(factor)))))


def _lse(
    nan_to_minus_inf: bool, functions: SpecialFunctions, m: np.ndarray, total: np.ndarray, scalars: Scalars
) -> np.ndarray:
    """log2(l) / log2(e) + m * scale, as one fma."""
    lse = flush_array(fma_array(functions.log2(total), functions.rcp(LOG2E), flush_array(m * scalars.scale)))
    return np.where(np.isnan(lse), np.float32(-np.inf), lse) if nan_to_minus_inf else lse


def reciprocal_or_zero(functions: SpecialFunctions, total: np.ndarray) -> np.ndarray:
    """1 / l by v_rcp_f32, and 0 for a row that saw no key."""
    return np.where(total == 0, np.float32(0), functions.rcp(total))
