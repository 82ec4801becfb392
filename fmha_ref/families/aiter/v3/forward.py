"""AITER's gfx942 and gfx950 forwards as pipeline records."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.casts import Rounding
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter.v3.addressing import check_strides, forward_guard
from fmha_ref.families.aiter.v3.arithmetic import cast_of, lowest_maximum, lse_of, product
from fmha_ref.families.aiter.v3.defects import forward_defects
from fmha_ref.families.aiter.v3.dispatch import V3Options, lacking_options, refuse_unmodelled
from fmha_ref.families.aiter.v3.forward_fp8 import in_fp8
from fmha_ref.families.aiter.v3.forward_variants import variant_of
from fmha_ref.families.aiter.v3.objects import ForwardObject
from fmha_ref.families.common import Arithmetic, forward_layouts
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.records import Forward, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, Work
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.softmax import Rescale


def model(request: Request, kernel: ForwardObject) -> PassKernel:
    problem, options = request.problem, V3Options.of(request.spec)
    refuse_unmodelled(request, kernel)
    check_strides(request, options.shipped, "q k v o", "lse")
    variant, elements = variant_of(kernel), BF16 if kernel.dtype == "bf16" else GPUS[kernel.arch].fp8
    arithmetic = Arithmetic.of(request.spec, variant.core, "amd")
    tile, functions = Tile(kernel.rows, variant.keys, kernel.hdim_q, kernel.hdim_v), arithmetic.functions
    scale = np.float32(problem.softmax_scale)
    rounding = Rounding.NEAREST_AWAY if (kernel.arch, kernel.dtype) == ("gfx942", "fp8") else kernel.rounding
    c, cast = product(LOG2E, scale), cast_of(BF16, rounding)
    guards = {name: forward_guard(kernel, options.shipped, name) for name in ("q", "k", "v", "o", "lse")}
    pipeline = Forward(
        tile=tile,
        layouts=forward_layouts(problem, BF16.dtype),
        main=Stage("forward", guards),
        schedule=partial(_schedule, kernel, tile, options.shipped),
        window=partial(Window.of, replace(problem, mask="bottom_right"), row_tail=False),
        functions=functions,
        flush=True,
        c=c,
        qk=arithmetic.gemm(elements, variant.column_order),
        pv=arithmetic.gemm(elements, variant.key_order),
        initial_max=lowest_maximum(functions, c),
        guarded_max=False,
        rescale=Rescale.DIFFERENCE,
        rescales_first_tile=False,
        row_sum=variant.row_sum,
        p_cast=rounding_only(cast),
        reciprocal=lambda total: np.where(total == 0, np.float32(0), functions.rcp(total)),
        lse=partial(lse_of, kernel.release.nan_lse_becomes_minus_inf, functions, scale),
        empty_lse=np.nan,  # only the defect in `_schedule` leaves a block without a tile
        empty_o=np.nan,
        o_cast=cast,
    )
    if kernel.dtype == "fp8":
        pipeline = in_fp8(pipeline, kernel, problem, elements, options.shipped)
    taken = {**options.resolved, **({"device": kernel.device} if kernel.device else {}), **arithmetic.options}
    defects = tuple(forward_defects(problem, kernel, pipeline, options.shipped))
    return PassKernel(pipeline, kernel, arithmetic.assumed, taken, (), defects, lacking_options(request, kernel))


def _schedule(kernel: ForwardObject, tile: Tile, shipped: bool, sequence: Sequence, head: int) -> Work:
    """Under a mask a workgroup does block x, and then the x-th from the end with its key tiles descending.

    MI308's objects overwrite the argument that asks for this, and always ascend. So does gfx950's FP8.
    """
    block = np.arange(ceil_div(sequence.seqlen_q, tile.rows))
    top = block * tile.rows
    end = top + tile.rows + sequence.seqlen_k - sequence.seqlen_q if kernel.mask != "none" else 0 * top + FAR
    native_fp8 = (kernel.arch, kernel.dtype) == ("gfx950", "fp8")
    end = end + (tile.keys - 1) * native_fp8  # which can visit a tile that is wholly hidden
    second = kernel.paired & (len(block) > 1) & (block >= len(block) // 2)  # a middle block is done twice
    descending = second & (kernel.device != "mi308" and not native_fp8)
    left, right = 0 * top, round_up(np.clip(end, 1, max(sequence.seqlen_k, 1)), tile.keys)
    if shipped and kernel.release.walks_before_key_0:
        # ROCm/aiter#1442. A descending walk over no keys visits a tile before key 0. And with no mask and no keys,
        # the epilogue takes scores from registers that nothing has written.
        left = np.where(descending & (end <= 0), (end - 1) // tile.keys * tile.keys, 0)
        right = left + right * (kernel.mask != "none" or sequence.seqlen_k > 0)
    x = np.minimum(block, block[::-1]) if kernel.paired else block
    return Work(x, top, top + tile.rows, left, right, descending, second=second)
