"""The family `flash_attn_2`: FlashAttention-2 as PyTorch builds it, on sm90.

The source is Dao-AILab/flash-attention, csrc/flash_attn at 0251105a. Fusions and constants are those of the machine
code in torch 2.11 for CUDA 13. Subnormals are kept, and a stored NaN has every bit set but the sign. Every access tests
its row and column, so none strays. The real workspaces are padded to whole tiles, and the model's are not.
"""

from functools import partial

import numpy as np

from fmha_ref.arith import special_sm90
from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import Cast, NanRule
from fmha_ref.arith.formats import FP32
from fmha_ref.atomics.adds import FLUSHING
from fmha_ref.atomics.layout import Role
from fmha_ref.families.builds import Builds, each
from fmha_ref.families.common import Arithmetic, backward_layouts, forward_layouts, refuse_others, runs
from fmha_ref.families.flash_attn_2.dispatch import FlashKernel, choose
from fmha_ref.families.flash_attn_2.host_window import host_window_change, host_window_defects, with_host_window
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.backward import Backward, DotDoO, GemmDkv
from fmha_ref.tiles.dq import AtomicDq, SplitDq
from fmha_ref.tiles.elementwise import LN2, LOG2E, LOG2E_64, ONE, Rescale
from fmha_ref.tiles.forward import Combine, Forward
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import PREDICATED
from fmha_ref.tiles.pipeline import KEEP_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import CastP, Epilogue, OnlineSoftmax, RecomputedSoftmax, Scalars
from fmha_ref.tiles.sums import Carry, RowDot, RowSum, add_tree, butterfly
from fmha_ref.tiles.work import TileShape, Work, key_blocks, query_blocks

_TENSORS = ("q", "k", "v", "o", "lse", "o_acc", "lse_acc", "do", "d", "dq_acc", "dq", "dk", "dv")
_GUARDS = dict.fromkeys(_TENSORS, PREDICATED)
_FLOAT_CAST = Cast(FP32, nan=NanRule.CANONICAL)


def builds(arch: str) -> Builds:
    """There is one build. Only the size of the GPU varies, which decides how the keys are split."""
    return Builds(shared=each(compute_units=(132, 114, 78)))  # H100 SXM and H200; H100 PCIe; H20


def model(request: Request, instance: FlashKernel) -> PassKernel:
    """The model of a kernel for one problem."""
    problem = with_host_window(request.problem)
    refuse_others(request.spec, problem, ["varlen"])  # the optional features that are modelled
    if problem.softmax_scale <= 0:
        raise NotModelled(f"flash_attn_2 is not modelled with a softmax_scale of {problem.softmax_scale}")
    arithmetic = Arithmetic(request.spec, problem.dtype)
    tile = TileShape(instance.rows, instance.keys, instance.hdim, instance.hdim)
    make_pipeline = _forward if request.direction == "forward" else _backward
    pipeline = make_pipeline(problem, instance, arithmetic, tile)
    options = {"compute_units": instance.multiprocessors, **arithmetic.options}
    notes = tuple(f"FlashAttention-2: {change}." for change in host_window_change(request.problem))
    defects = tuple(host_window_defects(request.problem))
    return PassKernel(pipeline, instance, arithmetic.assumed, options, notes, defects)


def _scale_log2(problem: Problem) -> np.float32:
    return np.float32(problem.softmax_scale * LOG2E_64)


def _forward(problem: Problem, instance: FlashKernel, arithmetic: Arithmetic, tile: TileShape) -> Forward:
    """The forward walks the keys from the last tile down. With few query tiles, workgroups split the keys."""
    cast = Cast(arithmetic.elements, nan=NanRule.CANONICAL)
    window = partial(Window.of, problem, row_tail=True)
    splits = instance.splits
    empty_lse = np.float32(np.inf if splits == 1 else -np.inf)
    layouts = forward_layouts(problem, arithmetic.elements)
    guards = {"forward": _GUARDS}
    combine = None
    if splits > 1:
        for name in ("o_acc", "lse_acc"):
            layouts += (layout_of(problem, name, np.float32, Role.OUTPUT, splits=splits, scratch=True),)
        lanes = next(count for count in (32, 16, 8) if instance.hdim % (4 * count) == 0)  # the lanes that share a row
        guards["combine"] = _GUARDS
        combine = Combine(128 // lanes, splits, partial(_merge, lanes))  # a workgroup has 128 threads

    def schedule(sequence: Sequence, head: int) -> Work:
        work = query_blocks(window(sequence), sequence, head, tile)
        block, split = np.divmod(np.arange(len(work) * splits), splits)
        keys_per_split = ceil_div(ceil_div(problem.host_seqlen_k, tile.block_n), splits) * tile.block_n
        k_start = split * keys_per_split
        k_end = np.clip(work.k_end[block], k_start, k_start + keys_per_split)
        return work.take(block).with_columns(k_start=k_start, k_end=k_end, descending=True, split=split)

    # `total` is l, the row's sum of P.
    def reciprocal(total: np.ndarray) -> np.ndarray:
        return np.where(total > 0, ONE / total, ONE)

    def lse(m: np.ndarray, total: np.ndarray, scalars: Scalars) -> np.ndarray:
        return np.where(total > 0, fma_array(m, scalars.scale, arithmetic.functions.log2(total) * LN2), empty_lse)

    # Lane t owns keys 8j + 2t and 8j + 2t + 1. The compiler fuses the rescale with the lane's first add.
    owned = [runs(2, *range(2 * lane, tile.block_n, 8)) for lane in range(4)]
    return Forward(
        tile=tile,
        schedule=schedule,
        layouts=layouts,
        guards=guards,
        functions=arithmetic.functions,
        ftz=KEEP_SUBNORMALS,
        float_cast=_FLOAT_CAST,
        scalars=Scalars(_scale_log2(problem), np.float32(problem.softmax_scale), float(empty_lse)),
        gemm_qk=arithmetic.gemm(),
        score=Score(window),
        softmax=OnlineSoftmax(
            rescale=Rescale.DIFFERENCE,
            row_sum=RowSum(tuple((Carry(first), *rest) for first, *rest in owned), butterfly(range(4))),
            guarded_max=True,
            unfused_keys=tuple(range(tile.block_n)),  # No exponent is an fma: PyTorch builds with UNFUSE_FMA.
        ),
        cast_p=CastP(cast),
        gemm_pv=arithmetic.gemm(),
        epilogue=Epilogue(reciprocal=reciprocal, lse=lse),
        o_cast=cast,
        combine=combine,
    )


def _merge(lanes: int, parts: np.ndarray, part_lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combine kernel. Each split has a normalised float32 O.

    The LSE is logf(sum of expf(lse_n - max)) + max, summed across lanes by a butterfly. Then expf(lse_n - lse) * O_n is
    added by an fma, in ascending order of the splits.
    """
    padded = np.full((1 << (len(parts) - 1).bit_length(), part_lse.shape[1]), -np.inf, np.float32)
    padded[: len(parts)] = part_lse
    maximum = np.fmax.reduce(padded)
    maximum[maximum == -np.inf] = 0
    lanes = min(lanes, len(padded))
    tree = butterfly([tuple(range(lane, len(padded), lanes)) for lane in range(lanes)])
    total = add_tree(tree, special_sm90.expf(padded - maximum), KEEP_SUBNORMALS)
    lse = np.where(total > 0, special_sm90.logf(total) + maximum, np.float32(np.inf))
    o = np.zeros(parts.shape[1:], np.float32)
    for weights, part in zip(special_sm90.expf(part_lse - lse), parts, strict=True):
        o = fma_array(weights[:, None], part, o)
    return o, lse


def _backward(problem: Problem, instance: FlashKernel, arithmetic: Arithmetic, tile: TileShape) -> Backward:
    """The backward walks the rows from the last tile down. dQ is added unscaled, and scaled when it is cast."""
    cast = Cast(arithmetic.elements, nan=NanRule.CANONICAL)
    gemm = arithmetic.gemm()
    scale = np.float32(problem.softmax_scale)
    window = partial(Window.of, problem, row_tail=True)
    splits = 1
    dq: AtomicDq | SplitDq = AtomicDq(cast=cast, final_scale=scale, add=FLUSHING, convert_rows=tile.block_m)
    if problem.deterministic:
        # Key tile n goes to accumulator n modulo their number. Those beyond the number of key tiles would stay zero.
        key_tiles = max(ceil_div(problem.max_seqlen_k, tile.block_n), 1)
        splits = min(ceil_div(instance.multiprocessors, problem.batch * problem.heads), key_tiles)
        dq = SplitDq(
            cast=cast, final_scale=scale, add=FLUSHING, convert_rows=tile.block_m, splits=lambda sequence, head: splits
        )

    def schedule(sequence: Sequence, head: int) -> Work:
        work = key_blocks(window(sequence), sequence, head, tile)
        return work.with_columns(descending=True, split=work.block % splits)

    lanes = 8 if instance.hdim % 64 == 0 else 4  # the lanes that share a row of D
    chains = [runs(8, *range(8 * lane, instance.hdim, 8 * lanes)) for lane in range(lanes)]
    # A chain's first fma takes the first product, and the second product as its addend.
    row_dot = RowDot(tuple((b, a, *rest) for a, b, *rest in chains), (butterfly(range(lanes)),), from_zero=False)
    dq_acc = layout_of(problem, "dq_acc", np.float32, Role.ZEROED, splits=splits, scratch=True)
    return Backward(
        tile=tile,
        schedule=schedule,
        layouts=(*backward_layouts(problem, arithmetic.elements), dq_acc),
        guards=dict.fromkeys(("dot_do_o", "dq_dk_dv", "convert_dq"), _GUARDS),
        functions=arithmetic.functions,
        ftz=KEEP_SUBNORMALS,
        float_cast=_FLOAT_CAST,
        dot_do_o=DotDoO(tile.block_m, row_dot),
        gemm_qk=gemm,
        score=Score(window),
        softmax=RecomputedSoftmax(
            scale_log2=_scale_log2(problem),
            lse_log2=lambda lse: np.where(lse == -np.inf, np.float32(0), lse * LOG2E),
            unfused_keys=tuple(range(tile.block_n)),
        ),
        p_ds_cast=cast,
        gemm_dq=gemm,
        gemm_dkv=GemmDkv(gemm, tile.block_m),
        dk_scale=scale,
        dkv_cast=cast,
        dq=dq,
        group_lanes=4,
    )


FAMILY = Family(options={}, choose=choose, model=model, builds=builds)
