"""AITER's gfx1250 backward as a pipeline record. `addressing=shipped` has the binaries' defects in its schedule."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.gpus import GPUS
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.atomics.guards import GFX1250_RULE
from fmha_ref.atomics.layout import Role, Swizzle
from fmha_ref.families.aiter.v3.defects import gfx1250_backward_defects
from fmha_ref.families.aiter.v3.gfx1250_dispatch import HDIM
from fmha_ref.families.aiter.v3.objects import Gfx1250Object
from fmha_ref.families.common import Arithmetic, backward_layouts, runs
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import Guard, last_row, summed_in_32_bits, wide
from fmha_ref.tiles.records import Accumulator, Backward, Stage
from fmha_ref.tiles.schedule import Tile, Work, key_blocks
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.sums import RowDot

TILE = Tile(rows=32, keys=128, hdim_q=HDIM, hdim_v=HDIM)
WAVE_KEYS = 32  # each of the four waves of 32 threads owns this many keys

_r, _c = np.indices((16, HDIM))
DQ_ACC_SWIZZLE = Swizzle(1024 * (_c // 16 % 2) + 128 * (_r % 8) + 32 * (_c // 32) + 16 * (_r // 8) + _c % 16)

_QUADS = [((n, n + 1), (n + 2, n + 3)) for n in range(0, 16, 4)]
_ROW_DOT = RowDot(
    chains=tuple(runs(8, start) for start in range(0, HDIM, 8)),
    totals=(tuple(_QUADS), tuple(_QUADS[n] for n in (1, 0, 3, 2))),
    run=16,
)


def model(request: Request, instance: Gfx1250Object) -> PassKernel:
    problem, arithmetic = request.problem, Arithmetic.of(request.spec, "cdna3", "amd")
    window, scale = partial(Window.of, problem, row_tail=False), np.float32(problem.softmax_scale)
    cast, gemm, shipped = Cast(BF16), arithmetic.gemm(BF16), instance.shipped

    def schedule(sequence: Sequence, head: int) -> Work:
        work = key_blocks(window(sequence), sequence, TILE, aligned=False)
        if instance.causal:  # workgroup x does tile x, then the x-th from the end
            work = work._replace(x=np.minimum(work.x, work.x[::-1]))
        return _as_shipped(work, sequence.seqlen_q) if shipped else work

    # Tensor loads and stores count rows. odo and dq_convert write their byte count where older GPUs keep it, which
    # makes their range 128 times too large: it stops nothing in a tile.
    counted = Guard(rows=True, rule=GFX1250_RULE, offset=summed_in_32_bits if shipped else wide)
    ranged = Guard(bound=None if shipped else last_row, rule=GFX1250_RULE, lane_bytes=16)
    main = dict.fromkeys(("q", "k", "v", "do", "lse", "d", "dk", "dv"), counted)
    odo = dict.fromkeys(("o", "do"), replace(ranged, offset=counted.offset))
    swizzle = DQ_ACC_SWIZZLE if shipped else None
    dq_acc = layout_of(problem, "dq_acc", np.float32, Role.ZEROED, HEADS_FIRST, swizzle=swizzle, scratch=True)
    pipeline = Backward(
        tile=TILE,
        layouts=(*backward_layouts(problem, BF16.dtype), dq_acc),
        main=Stage("dq_dk_dv", {**main, "dq_acc": replace(counted, rows=False, bound=last_row)}),
        schedule=schedule,
        window=window,
        functions=arithmetic.functions,
        flush=True,
        c=LOG2E * scale,
        dot_do_o=Stage("dot_do_o", {**odo, "d": replace(odo["o"], lane_bytes=0)}, 128),
        row_dot=_ROW_DOT,
        lse_log2=lambda lse: flush_array(lse * LOG2E),
        scores=gemm,
        key_gradients=gemm,
        query_gradient=gemm,
        inner_cast=cast,
        key_cast=cast,
        query_cast=cast,
        dk_scale=scale,
        partial_scale=scale,
        accumulator=Accumulator(
            add=NATIVE_ADDS[GPUS["gfx1250"].atomic_add],
            convert=Stage("convert_dq", dict.fromkeys(("dq_acc", "dq"), ranged), 64),
        ),
    )
    options = {**instance.options, "atomic_bits": 32, **arithmetic.options}
    defects = tuple(gfx1250_backward_defects(problem, pipeline, shipped))
    return PassKernel(pipeline, instance, arithmetic.assumed, options, defects=defects)


def _as_shipped(work: Work, seqlen_q: int) -> Work:
    tiles = (work.bottom - work.top) // TILE.rows
    return work._replace(
        # The permutation of dq_acc is applied from the first row visited, and the last tile's range ignores that row.
        origin=work.top % DQ_ACC_SWIZZLE.rows,
        bound=np.maximum(work.bottom - TILE.rows + (seqlen_q - 1) % TILE.rows + 1, 0) * HDIM,
        # The epilogue picks its LDS slot by the wave's index where it means the tile count, so three waves read zeros.
        stale=np.where(tiles % 4 == 3, 3 * WAVE_KEYS, 0),
    )
