"""FlashAttention-2's kernels as pipeline records. Fusions are those of the machine code in torch 2.11 for CUDA 13."""

from functools import partial
from typing import Any

import numpy as np

from fmha_ref.arith import special_sm90
from fmha_ref.arith.arrays import fma_array
from fmha_ref.arith.casts import Cast, NanRule
from fmha_ref.arith.formats import FP32
from fmha_ref.atomics.adds import FLUSHING
from fmha_ref.atomics.layout import Role
from fmha_ref.families.builds import Builds, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.common import ELEMENTS, Arithmetic, backward_layouts, forward_layouts, refuse_others, runs
from fmha_ref.families.flash_attn_2 import dispatch
from fmha_ref.families.flash_attn_2.dispatch import Instance
from fmha_ref.families.host_window import host_window_change, host_window_defects, with_host_window
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import PREDICATED
from fmha_ref.tiles.records import Accumulator, Backward, Combine, Forward, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, Work, key_blocks, query_blocks
from fmha_ref.tiles.scores import LN2, LOG2E, LOG2E_64
from fmha_ref.tiles.softmax import Rescale
from fmha_ref.tiles.sums import Carry, RowDot, RowSum, add_tree, butterfly

_TENSORS = ("q", "k", "v", "o", "lse", "o_acc", "lse_acc", "do", "d", "dq_acc", "dq", "dk", "dv")
_GUARDS = dict.fromkeys(_TENSORS, PREDICATED)
_KEEP = np.float32(0)  # the denormal mode: subnormals are kept


def builds(arch: str) -> Builds:
    return Builds(shared=each(compute_units=(132, 114, 78)))  # H100 SXM and H200; H100 PCIe; H20


def choose(request: Request) -> Choice[Instance]:
    return dispatch.choose(request.spec, request.problem, request.direction)


def model(request: Request, instance: Instance) -> PassKernel:
    spec, problem = request.spec, with_host_window(request.problem)
    refuse_others(spec, problem, ["varlen"])
    if problem.softmax_scale <= 0:
        raise NotModelled(f"flash_attn_2 is not modelled with a softmax_scale of {problem.softmax_scale}")
    arithmetic = Arithmetic.of(spec, "sm90", "sm90")
    shared = {
        "tile": Tile(instance.rows, instance.keys, instance.hdim, instance.hdim),
        "window": partial(Window.of, problem, row_tail=True),
        "functions": arithmetic.functions,
        "flush": False,
        "c": np.float32(problem.softmax_scale * LOG2E_64),
        "unfused_keys": tuple(range(instance.keys)),  # PyTorch builds with UNFUSE_FMA
        "float_cast": Cast(FP32, nan=NanRule.CANONICAL),
    }
    pipeline = (_forward if request.direction == "forward" else _backward)(problem, instance, arithmetic, shared)
    options = {"compute_units": instance.multiprocessors, **arithmetic.options}
    notes = tuple(f"FlashAttention-2: {change}." for change in host_window_change(request.problem))
    defects = tuple(host_window_defects(request.problem))
    return PassKernel(pipeline, instance, arithmetic.assumed, options, notes, defects)


def _forward(problem: Problem, instance: Instance, arithmetic: Arithmetic, shared: dict[str, Any]) -> Forward:
    elements, tile, splits = ELEMENTS[problem.dtype], shared["tile"], instance.splits
    cast, scale = Cast(elements, nan=NanRule.CANONICAL), np.float32(problem.softmax_scale)
    no_key = np.float32(np.inf if splits == 1 else -np.inf)
    layouts, combine = forward_layouts(problem, elements.dtype), None
    if splits > 1:
        layouts += tuple(
            layout_of(problem, n, np.float32, Role.OUTPUT, splits=splits, scratch=True) for n in ("o_acc", "lse_acc")
        )
        lanes = 32 if instance.hdim % 128 == 0 else 16 if instance.hdim % 64 == 0 else 8
        combine = Combine(Stage("combine", _GUARDS, 128 // lanes), splits, partial(_merge, lanes))

    def schedule(sequence: Sequence, head: int) -> Work:
        work = query_blocks(shared["window"](sequence), sequence, tile)
        x, split = np.divmod(np.arange(len(work.x) * splits), splits)
        span = ceil_div(ceil_div(problem.host_seqlen_k, tile.keys), splits) * tile.keys
        right = np.maximum(np.minimum(work.right[x], (split + 1) * span), split * span)
        return Work(x, work.top[x], work.bottom[x], split * span, right, descending=True, split=split)

    def lse(maximum: np.ndarray, total: np.ndarray) -> np.ndarray:
        return np.where(total > 0, fma_array(maximum, scale, arithmetic.functions.log2(total) * LN2), no_key)

    # Lane t owns keys 8j + 2t and 8j + 2t + 1. The compiler fuses the rescale with the lane's first add.
    owned = [runs(2, *range(2 * lane, tile.keys, 8)) for lane in range(4)]
    return Forward(
        **shared,
        layouts=layouts,
        main=Stage("forward", _GUARDS),
        schedule=schedule,
        qk=arithmetic.gemm(elements),
        pv=arithmetic.gemm(elements),
        guarded_max=True,
        rescale=Rescale.DIFFERENCE,
        row_sum=RowSum(tuple((Carry(first), *rest) for first, *rest in owned), butterfly(range(4))),
        p_cast=rounding_only(cast),
        reciprocal=lambda total: np.where(total > 0, np.float32(1) / total, np.float32(1)),
        lse=lse,
        empty_lse=float(no_key),
        o_cast=cast,
        combine=combine,
    )


def _merge(lanes: int, parts: np.ndarray, part_lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    padded = np.full((1 << (len(parts) - 1).bit_length(), part_lse.shape[1]), -np.inf, np.float32)
    padded[: len(parts)] = part_lse
    maximum = np.fmax.reduce(padded)
    maximum[maximum == -np.inf] = 0
    lanes = min(lanes, len(padded))
    tree = butterfly([tuple(range(lane, len(padded), lanes)) for lane in range(lanes)])
    total = add_tree(tree, special_sm90.expf(padded - maximum), _KEEP)
    lse = np.where(total > 0, special_sm90.logf(total) + maximum, np.float32(np.inf))
    o = np.zeros(parts.shape[1:], np.float32)
    for weights, part in zip(special_sm90.expf(part_lse - lse), parts, strict=True):
        o = fma_array(weights[:, None], part, o)
    return o, lse


def _backward(problem: Problem, instance: Instance, arithmetic: Arithmetic, shared: dict[str, Any]) -> Backward:
    elements, tile = ELEMENTS[problem.dtype], shared["tile"]
    cast, scale, gemm = (
        Cast(elements, nan=NanRule.CANONICAL),
        np.float32(problem.softmax_scale),
        arithmetic.gemm(elements),
    )
    splits = 1
    if problem.deterministic:  # accumulators beyond the number of key tiles would stay zero
        tiles = max(ceil_div(problem.max_seqlen_k, tile.keys), 1)
        splits = min(ceil_div(instance.multiprocessors, problem.batch * problem.heads), tiles)

    def schedule(sequence: Sequence, head: int) -> Work:
        work = key_blocks(shared["window"](sequence), sequence, tile)
        return work._replace(descending=True, split=work.x % splits)

    lanes = 8 if instance.hdim % 64 == 0 else 4
    chains = [runs(8, *range(8 * lane, instance.hdim, 8 * lanes)) for lane in range(lanes)]
    dq_acc = layout_of(problem, "dq_acc", np.float32, Role.ZEROED, splits=splits, scratch=True)
    return Backward(
        **shared,
        layouts=(*backward_layouts(problem, elements.dtype), dq_acc),
        main=Stage("dq_dk_dv", _GUARDS),
        schedule=schedule,
        dot_do_o=Stage("dot_do_o", _GUARDS, tile.rows),
        # A chain's first fma takes the first product, and the second product as its addend.
        row_dot=RowDot(tuple((b, a, *rest) for a, b, *rest in chains), (butterfly(range(lanes)),), from_zero=False),
        lse_log2=lambda lse: np.where(lse == -np.inf, np.float32(0), lse * LOG2E),
        scores=gemm,
        key_gradients=gemm,
        query_gradient=gemm,
        inner_cast=cast,
        key_cast=cast,
        query_cast=cast,
        dk_scale=scale,
        partial_scale=None,
        final_scale=scale,
        accumulator=Accumulator(
            add=FLUSHING,
            convert=Stage("convert_dq", _GUARDS, tile.rows),
            splits=(lambda sequence, head: splits) if problem.deterministic else None,
        ),
        group_lanes=4,
    )


FAMILY = Family(options={}, choose=choose, model=model, builds=builds)
