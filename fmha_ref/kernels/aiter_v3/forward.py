"""AITER's gfx942 and gfx950 forwards as pipeline records."""

from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.formats import BF16
from fmha_ref.atomics.guards import Guard, last_row, wide
from fmha_ref.kernels.aiter_v3.addressing import forward_offset
from fmha_ref.kernels.aiter_v3.arithmetic import cast_of, interleaved
from fmha_ref.kernels.aiter_v3.dispatch import Options
from fmha_ref.kernels.aiter_v3.objects import ForwardObject
from fmha_ref.kernels.aiter_v3.support import evidence_of
from fmha_ref.kernels.common import Arithmetic, forward_layouts, runs
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.records import Forward, Stage, rounding_only
from fmha_ref.tiles.schedule import Tile, Work
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.softmax import Rescale
from fmha_ref.tiles.sums import Carry, RowSum

LOWEST = np.finfo(np.float32).min


class Variant(NamedTuple):
    keys: int
    column_order: tuple[int, ...]  # in Q K^T
    key_order: tuple[int, ...]  # in P V
    rescale: Rescale
    row_sum: RowSum


_HALVES = runs(4, 0, 8, 16, 24), runs(4, 4, 12, 20, 28)  # the keys of 32 that lanes 0-31 hold, and lanes 32-63
_VARIANTS = {
    ("mi300", 128): Variant(
        32, interleaved(4, 2, 2), (), Rescale.DIFFERENCE, RowSum(tuple(Carry(x, fused=False) for x in _HALVES), (0, 1))
    ),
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

    guards = {
        name: Guard(bound=last_row, offset=forward_offset(kernel, name) if options.shipped else wide)
        for name in ("q", "k", "v", "o", "lse")
    }
    with np.errstate(all="ignore"):
        initial_max = float(np.fmax(LOWEST, LOWEST * functions.rcp(c)))
    pipeline = Forward(
        tile=tile,
        layouts=forward_layouts(problem, BF16.dtype),
        main=Stage("forward", guards),
        schedule=partial(_schedule, kernel, tile, options.shipped),
        window=partial(Window.of, problem, row_tail=False),
        functions=functions,
        flush=True,
        c=c,
        qk=arithmetic.gemm(BF16, variant.column_order),
        pv=arithmetic.gemm(BF16, variant.key_order),
        initial_max=initial_max,
        guarded_max=False,
        rescale=variant.rescale,
        rescales_first_tile=False,
        row_sum=variant.row_sum,
        p_cast=rounding_only(cast),
        reciprocal=lambda total: np.where(total == 0, np.float32(0), functions.rcp(total)),
        lse=lse,
        empty_lse=-np.inf,
        o_cast=cast,
    )
    device = {"device": kernel.device} if kernel.device else {}
    return Half(pipeline, kernel, evidence, {**options.resolved, **device, **arithmetic.options})


def _schedule(kernel: ForwardObject, tile: Tile, shipped: bool, sequence: Sequence, head: int) -> Work:
    """Under a mask a workgroup does block x, and then the x-th from the end with its key tiles descending."""
    block = np.arange(ceil_div(sequence.seqlen_q, tile.rows))
    top, end = block * tile.rows, np.full_like(block, sequence.seqlen_k)
    if kernel.mask != "none":
        end = np.minimum(end, top + tile.rows + sequence.seqlen_k - sequence.seqlen_q)
    descending = kernel.paired & (len(block) > 1) & (block >= len(block) // 2)  # a middle block is done twice
    left, right = 0 * top, round_up(np.maximum(end, 1), tile.keys)
    if shipped and kernel.version == 2025:  # ROCm/aiter#1442: a descending walk over no keys visits a tile before key 0
        left = np.where(descending & (end <= 0), (end - 1) // tile.keys * tile.keys, 0)
        right = right + left
    return Work(
        np.minimum(block, block[::-1]) if kernel.paired else block, top, top + tile.rows, left, right, descending
    )
