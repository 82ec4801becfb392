"""AITER's gfx942 and gfx950 forwards as pipeline records."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.casts import Rounding
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter.v3.addressing import check_strides, forward_guard
from fmha_ref.families.aiter.v3.arithmetic import cast_of, lowest_maximum, lse_of, product, reciprocal_or_zero
from fmha_ref.families.aiter.v3.defects import forward_defects
from fmha_ref.families.aiter.v3.dispatch import V3Options, lacking_options, refuse_unmodelled
from fmha_ref.families.aiter.v3.forward_fp8 import SECOND_TILE, in_fp8
from fmha_ref.families.aiter.v3.forward_variants import variant_of
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import Arithmetic, forward_layouts
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.elementwise import LOG2E, Rescale
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastP, Epilogue, OnlineSoftmax, Scalars
from fmha_ref.tiles.work import TileShape, Work


def model(request: Request, kernel: ForwardObject) -> PassKernel:
    problem, options = request.problem, V3Options.of(request.spec)
    refuse_unmodelled(request, kernel)
    check_strides(request, options.shipped, "q k v o", "lse")
    variant, elements = variant_of(kernel), BF16 if kernel.dtype == "bf16" else GPUS[kernel.arch].fp8
    arithmetic = Arithmetic.of(request.spec, variant.core, "amd")
    tile, functions = TileShape(kernel.rows, variant.keys, kernel.hdim_q, kernel.hdim_v), arithmetic.functions
    scale = np.float32(problem.softmax_scale)
    rounding = Rounding.NEAREST_AWAY if (kernel.arch, kernel.dtype) == ("gfx942", "fp8") else kernel.rounding
    scale_log2 = product(LOG2E, scale)
    cast = cast_of(BF16, rounding)
    guards = {name: forward_guard(kernel, options.shipped, name) for name in ("q", "k", "v", "o", "lse")}
    pipeline = Forward(
        tile=tile,
        schedule=partial(_schedule, kernel, tile, options.shipped),
        layouts=forward_layouts(problem, BF16.dtype),
        guards={"forward": guards},
        functions=functions,
        ftz=FLUSH_SUBNORMALS,
        # Only the defect in `_schedule` leaves a block without a tile. Its O and LSE are NaN.
        scalars=Scalars(scale_log2, scale, empty_lse=np.nan, initial_max=lowest_maximum(functions, scale_log2)),
        gemm_qk=arithmetic.gemm(elements, variant.column_order),
        score=Score(partial(Window.of, replace(problem, mask="bottom_right"), row_tail=False)),
        softmax=OnlineSoftmax(
            rescale=Rescale.DIFFERENCE, row_sum=variant.row_sum, guarded_max=False, rescales_first_tile=False
        ),
        cast_p=CastP(cast),
        gemm_pv=arithmetic.gemm(elements, variant.key_order),
        epilogue=Epilogue(
            reciprocal=partial(reciprocal_or_zero, functions),
            lse=partial(lse_of, kernel.release.nan_lse_becomes_minus_inf, functions),
            empty_o=np.nan,
        ),
        o_cast=cast,
    )
    if kernel.dtype == "fp8":
        pipeline = in_fp8(pipeline, kernel, problem, elements, options.shipped)
    taken = {**options.resolved, **({"device": kernel.device} if kernel.device else {}), **arithmetic.options}
    defects = tuple(forward_defects(problem, kernel, pipeline, options.shipped))
    return PassKernel(pipeline, kernel, arithmetic.assumed, taken, (), defects, lacking_options(request, kernel))


def _schedule(kernel: ForwardObject, tile: TileShape, shipped: bool, sequence: Sequence, head: int) -> Work:
    """Under a mask a workgroup does block x, and then the x-th from the end with its key tiles descending.

    MI308's objects overwrite the argument that asks for this, and always ascend. So does gfx950's FP8.
    """
    block = np.arange(ceil_div(sequence.seqlen_q, tile.block_m))
    q_start = block * tile.block_m
    q_end = q_start + tile.block_m
    native_fp8 = kernel.arch == "gfx950" and kernel.dtype == "fp8"
    diagonal = q_end + sequence.seqlen_k - sequence.seqlen_q if kernel.mask != "none" else np.full(len(block), FAR)
    if native_fp8:  # it can visit a tile that is wholly hidden
        diagonal = diagonal + tile.block_n - 1
    second = kernel.paired & (len(block) > 1) & (block >= len(block) // 2)  # a middle block is done twice
    descending = second & (kernel.device != "mi308" and not native_fp8)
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
        variant=np.where(second, SECOND_TILE, 0),
    )
