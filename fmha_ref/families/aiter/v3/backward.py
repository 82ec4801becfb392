"""The model of AITER's gfx942 and gfx950 backwards. Vector instructions flush subnormals.

    P  = exp2(fma(S, c, -lse * log2(e)))    c is scale * log2(e). Native objects mask this exponent, the others S
    dS = P * (dP - D)                       from the float32 P
    dV, dK                                  one chain over the rows each; dK is scaled at the end
    dQ += scale * (cast(dS) K)              atomically, for each key tile; layouts.py says into what

A 16-bit atomic rounds at every add, so with those the order of the key tiles changes dq a good deal.

With an infinite gradient, gfx950's causal objects with 16-bit atomics can give NaN where the model has an infinity.
"""

from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.arith.formats import BF16, FP16
from fmha_ref.atomics.adds import NATIVE_ADDS, PACKED_BF16, PACKED_FP16
from fmha_ref.families.aiter.v3.addressing import backward_guard, check_strides
from fmha_ref.families.aiter.v3.arithmetic import bf16_cast, ck_rounding, interleaved
from fmha_ref.families.aiter.v3.far_rows import from_first_row
from fmha_ref.families.aiter.v3.layouts import backward_tensors
from fmha_ref.families.aiter.v3.objects import BackwardObject
from fmha_ref.families.aiter.v3.q_bound import has_wrong_bound
from fmha_ref.families.common import ELEMENTS, Arithmetic, runs
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.backward import Backward, DotDoO, GemmDkv
from fmha_ref.tiles.dq import AtomicDq
from fmha_ref.tiles.elementwise import LOG2E
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import Guard
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import RecomputedSoftmax
from fmha_ref.tiles.sums import RowDot
from fmha_ref.tiles.work import TileShape, Work, key_blocks


def record(request: Request, kernel: BackwardObject, arithmetic: Arithmetic, shipped: bool) -> Backward:
    """The order of operations and the addressing of a main object and the stages around it, for one problem."""
    problem = request.problem
    check_strides(request, shipped, "q k v o do dq dk dv", "lse d")
    scale = np.float32(problem.softmax_scale)
    tile = TileShape(32 if kernel.hdim_q == 64 else 16, kernel.keys, kernel.hdim_q, kernel.hdim_v)
    gemm = arithmetic.gemm()

    def guards_of(launch: str, tensors: str) -> dict[str, Guard]:
        return {name: backward_guard(request, kernel, shipped, launch, name) for name in tensors.split()}

    # These objects start at a multiple of 16 rows, and so can meet a row that sees no key. They take its LSE as 0.
    aligned_causal = kernel.native and kernel.mask == "bottom_right" and kernel.atomic_bits == 16
    meets_empty_rows = kernel.mask == "window" or aligned_causal
    p_ds_cast, dkv_cast, dq_cast = _casts(kernel)
    packed = PACKED_BF16 if kernel.dtype == "bf16" else PACKED_FP16
    add = NATIVE_ADDS[arithmetic.gpu.atomic_add] if kernel.atomic_bits == 32 else packed
    dq = AtomicDq(cast=dq_cast, partial_scale=scale, add=add, convert_rows=64 if kernel.has_workspace else None)
    guards = {
        "dot_do_o": guards_of("dot_do_o", "o do d"),
        "dq_dk_dv": guards_of("dq_dk_dv", f"q k v do lse d dk dv {dq.target}"),
    }
    if kernel.has_workspace:
        guards["convert_dq"] = guards_of("convert_dq", "dq_acc dq")

    def lse_log2(lse: np.ndarray) -> np.ndarray:
        return flush_array(np.where((lse == -np.inf) & meets_empty_rows, np.float32(0), lse) * LOG2E)

    reads_past_q = shipped and kernel.native and any(has_wrong_bound(request, kernel, name) for name in ("q", "do"))
    return Backward(
        tile=tile,
        schedule=partial(_schedule, problem, kernel, tile, shipped, reads_past_q),
        layouts=backward_tensors(request, kernel),
        guards=guards,
        displacements={"dq_dk_dv": from_first_row(request, kernel)} if shipped else {},
        functions=arithmetic.functions,
        ftz=FLUSH_SUBNORMALS,
        dot_do_o=_dot_do_o(kernel),
        gemm_qk=gemm,
        score=Score(partial(Window.of, problem, row_tail=False)),
        softmax=RecomputedSoftmax(scale_log2=LOG2E * scale, lse_log2=lse_log2, masks_exponents=kernel.native),
        p_ds_cast=p_ds_cast,
        gemm_dq=gemm if kernel.native else arithmetic.gemm(interleaved(8)),
        gemm_dkv=GemmDkv(gemm, tile.block_m),
        dk_scale=scale,
        dkv_cast=dkv_cast,
        dq=dq,
    )


def _dot_do_o(kernel: BackwardObject) -> DotDoO:
    """AITER's own stage has a chain of fmas over each 8 columns, and adds those in order. CK's has one chain."""
    columns = 8 if kernel.dot_do_o else kernel.hdim_v
    chains = tuple(runs(columns, start) for start in range(0, kernel.hdim_v, columns))
    return DotDoO(128 if kernel.dot_do_o else 64, RowDot(chains, (tuple(range(len(chains))),)))


def _casts(kernel: BackwardObject) -> tuple[Cast, Cast, Cast]:
    """The casts of P and dS, of dK and dV, and of dQ: of its sum with 32-bit atomics, and of each addend otherwise."""
    hardware = Cast(ELEMENTS[kernel.dtype])
    if kernel.native:
        return hardware, hardware, hardware
    if kernel.dtype == "fp16":
        p_ds = dkv = dq = Cast(FP16, Rounding.TRUNCATE)  # v_cvt_pkrtz_f16_f32
    else:
        p_ds = dq = bf16_cast(kernel.rounding)
        dkv = bf16_cast(Rounding.NEAREST_EVEN)
        if kernel.release.unpadded_a32_ignores_cast and kernel.atomic_bits == 32 and not kernel.padding:
            p_ds = bf16_cast(Rounding.NEAREST_AWAY)
    if kernel.atomic_bits == 32 and kernel.convert_dq is None:  # CK's convert_dq
        dq = Cast(BF16, ck_rounding(kernel)) if kernel.dtype == "bf16" else hardware
    elif kernel.atomic_bits == 32 and kernel.arch == "gfx950":
        dq = hardware
    return p_ds, dkv, dq


def _schedule(
    problem: Problem,
    kernel: BackwardObject,
    tile: TileShape,
    shipped: bool,
    reads_past_q: bool,
    sequence: Sequence,
    head: int,
) -> Work:
    """The rows of a key tile start at the first that sees it, or at the multiple of 16 before that."""
    seen = Window.of(problem, sequence, row_tail=False)
    returns_at_once = shipped and kernel.returns_without_queries and sequence.seqlen_q == 0
    aligned = kernel.native and kernel.atomic_bits == 16
    work = key_blocks(seen, sequence, head, tile, count=0 if returns_at_once else None, aligned=aligned)
    if kernel.mask == "window":  # one row more at each end
        q_start = np.clip(work.k_start - seen.x, 0, sequence.seqlen_q) // tile.block_m * tile.block_m
        q_end = round_up(np.clip(work.k_end + seen.y, 0, sequence.seqlen_q), tile.block_m)
        return work.with_columns(q_start=q_start, q_end=np.maximum(q_start, q_end))
    if reads_past_q:  # A tile is done before the first test. With a right bound, one past the last row adds nothing.
        work = work.with_columns(q_end=np.maximum(work.q_end, work.q_start + tile.block_m))
    return work.with_columns(block=np.minimum(work.block, work.block[::-1])) if kernel.paired else work
