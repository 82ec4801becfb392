"""AITER's gfx942 and gfx950 forwards as pipeline records."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.formats import BF16
from fmha_ref.kernels.aiter_v3.addressing import forward_guard
from fmha_ref.kernels.aiter_v3.arithmetic import cast_of, interleaved
from fmha_ref.kernels.aiter_v3.dispatch import Options
from fmha_ref.kernels.aiter_v3.objects import ForwardObject
from fmha_ref.kernels.aiter_v3.support import evidence_of
from fmha_ref.kernels.common import Arithmetic, forward_layouts, runs
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.records import Forward, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, Work
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.softmax import Rescale
from fmha_ref.tiles.sums import Carry, RowSum, Tree

LOWEST = np.finfo(np.float32).min


class Variant(NamedTuple):
    keys: int
    column_order: tuple[int, ...]  # in Q K^T
    key_order: tuple[int, ...]  # in P V
    row_sum: RowSum


def _held(half: int, keys: int) -> tuple[int, ...]:
    """The keys of a tile whose scores lie in lanes 0-31, or in lanes 32-63, by register."""
    return runs(4, *range(4 * half, keys, 8))


def _sum_by_half(tree: Callable[[tuple[int, ...]], Tree]) -> RowSum:
    """gfx942: each half of a wave keeps a running sum, and they meet after the last tile."""
    return RowSum(tuple(Carry(tree(_held(half, 32)), fused=False) for half in (0, 1)), (0, 1))


def _sum_by_tile(keys: int, tree: Callable[[tuple[int, ...]], Tree]) -> RowSum:
    """gfx950: the halves meet in every tile."""
    return RowSum((Carry((tree(_held(0, keys)), tree(_held(1, keys))), fused=False),))


_FOURS = interleaved(4, 2, 2)
_MI300 = Variant(32, _FOURS, (), _sum_by_half(lambda keys: keys))
_MI308 = Variant(32, _FOURS, (), _sum_by_half(lambda keys: (keys[::2], keys[1::2])))  # v_pk_add_f32: two chains
_VARIANTS = {
    ("mi300", 128): _MI300,
    ("mi300", 192): _MI300,
    ("mi308", 128): _MI308,
    ("mi308", 192): _MI308,
    ("gfx950", 128): Variant(64, (), _FOURS, _sum_by_tile(64, lambda keys: keys)),
    ("gfx950", 192): Variant(128, (), _FOURS, _sum_by_tile(128, lambda keys: (keys[:32] + keys[32::2], keys[33::2]))),
}


def model(request: Request, kernel: ForwardObject) -> Half:
    problem, options = request.problem, Options.of(request.spec)
    arithmetic = Arithmetic.of(request.spec, "cdna3", "amd")
    evidence = evidence_of(request, kernel, arithmetic)
    variant, functions = _VARIANTS[kernel.device or kernel.arch, kernel.hdim_q], arithmetic.functions
    tile, scale = Tile(kernel.rows, variant.keys, kernel.hdim_q, kernel.hdim_v), np.float32(problem.softmax_scale)
    c, cast = flush_array(np.array([LOG2E * scale]))[0], cast_of(BF16, kernel.rounding)

    def lse(maximum: np.ndarray, total: np.ndarray) -> np.ndarray:
        x = flush_array(fma_array(functions.log2(total), functions.rcp(LOG2E), flush_array(maximum * scale)))
        return np.where(np.isnan(x), np.float32(-np.inf), x) if kernel.version == 2026 else x

    guards = {name: forward_guard(kernel, options.shipped, name) for name in ("q", "k", "v", "o", "lse")}
    with np.errstate(all="ignore"):
        initial_max = float(np.fmax(LOWEST, LOWEST * functions.rcp(c)))
    pipeline = Forward(
        tile=tile,
        layouts=forward_layouts(problem, BF16.dtype),
        main=Stage("forward", guards),
        schedule=partial(_schedule, kernel, tile, options.shipped),
        window=partial(Window.of, replace(problem, mask="bottom_right"), row_tail=False),
        functions=functions,
        flush=True,
        c=c,
        qk=arithmetic.gemm(BF16, variant.column_order),
        pv=arithmetic.gemm(BF16, variant.key_order),
        initial_max=initial_max,
        guarded_max=False,
        rescale=Rescale.DIFFERENCE,
        rescales_first_tile=False,
        row_sum=variant.row_sum,
        p_cast=rounding_only(cast),
        reciprocal=lambda total: np.where(total == 0, np.float32(0), functions.rcp(total)),
        lse=lse,
        empty_lse=np.nan,  # only the defect in `_schedule` leaves a block without a tile
        empty_o=np.nan,
        o_cast=cast,
    )
    device = {"device": kernel.device} if kernel.device else {}
    return Half(pipeline, kernel, evidence, {**options.resolved, **device, **arithmetic.options})


def _schedule(kernel: ForwardObject, tile: Tile, shipped: bool, sequence: Sequence, head: int) -> Work:
    """Under a mask a workgroup does block x, and then the x-th from the end with its key tiles descending.

    MI308's objects overwrite the argument that asks for this, and always ascend.
    """
    block = np.arange(ceil_div(sequence.seqlen_q, tile.rows))
    top = block * tile.rows
    end = top + tile.rows + sequence.seqlen_k - sequence.seqlen_q if kernel.mask != "none" else 0 * top + FAR
    turns = kernel.paired and kernel.device != "mi308"
    descending = turns & (len(block) > 1) & (block >= len(block) // 2)  # a middle block is done twice
    left, right = 0 * top, round_up(np.clip(end, 1, max(sequence.seqlen_k, 1)), tile.keys)
    if shipped and kernel.version == 2025:
        # ROCm/aiter#1442. A descending walk over no keys visits a tile before key 0. And with no mask and no keys,
        # the epilogue takes scores from registers that nothing has written.
        left = np.where(descending & (end <= 0), (end - 1) // tile.keys * tile.keys, 0)
        right = left + right * (kernel.mask != "none" or sequence.seqlen_k > 0)
    return Work(
        np.minimum(block, block[::-1]) if kernel.paired else block, top, top + tile.rows, left, right, descending
    )
