"""The model of AITER's gfx1250 backward. With `addressing=shipped` it has the defects of the binaries.

A workgroup owns 128 keys, and walks 32 rows at a time from the first row that sees one of them. The formulas are those
of backward.py. Every cast rounds to nearest even, and dQ is always added to a float32 dq_acc that is then converted.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.atomics.guards import GFX1250_RULE
from fmha_ref.atomics.layout import Role, Swizzle
from fmha_ref.families.aiter.v3.gfx1250_dispatch import HDIM
from fmha_ref.families.aiter.v3.layouts import reaches_far, stride
from fmha_ref.families.aiter.v3.offsets import wide_sum
from fmha_ref.families.aiter.v3.row_addresses import WHOLE_WALK, TileInBase
from fmha_ref.families.common import Arithmetic, backward_layouts, runs
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.backward import Backward, DotDoO, GemmDkv
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.dq import AtomicDq
from fmha_ref.tiles.elementwise import LOG2E
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import Displace, Displacement, Guard, last_element, last_row, summed_in_32_bits
from fmha_ref.tiles.ops import Loaded, Tile
from fmha_ref.tiles.pipeline import FLUSH_SUBNORMALS
from fmha_ref.tiles.score import Score
from fmha_ref.tiles.softmax import RecomputedSoftmax
from fmha_ref.tiles.sums import RowDot
from fmha_ref.tiles.work import TileShape, Work, WorkRow, key_blocks

TILE = TileShape(block_m=32, block_n=128, hdim_q=HDIM, hdim_v=HDIM)
WAVE_KEYS = 32  # each of the four waves of 32 threads owns this many keys
_TENSORS = {
    "dot_do_o": ("o", "do", "d"),
    "dq_dk_dv": ("q", "k", "v", "do", "lse", "d", "dk", "dv", "dq_acc"),
    "convert_dq": ("dq_acc", "dq"),
}

# dq_acc is permuted in blocks of 16 rows. This is the place of element (r, c) in its block.
_r, _c = np.indices((16, HDIM))
DQ_ACC_SWIZZLE = Swizzle(1024 * (_c // 16 % 2) + 128 * (_r % 8) + 32 * (_c // 32) + 16 * (_r // 8) + _c % 16)

# odo has a chain of fmas over each 8 columns. It adds those in fours as (a + b) + (c + d), and the four results in
# order. Rows 16 to 31 of each 32 take the results as second, first, fourth, third.
_QUADS = [((n, n + 1), (n + 2, n + 3)) for n in range(0, 16, 4)]
_ROW_DOT = RowDot(
    chains=tuple(runs(8, start) for start in range(0, HDIM, 8)),
    totals=(tuple(_QUADS), tuple(_QUADS[n] for n in (1, 0, 3, 2))),
    run=16,
)


def record(request: Request, arithmetic: Arithmetic, shipped: bool) -> Backward:
    """The order of operations and the addressing of the three stages, for one problem."""
    problem = request.problem
    window = partial(Window.of, problem, row_tail=False)
    scale = np.float32(problem.softmax_scale)
    cast = Cast(BF16)
    gemm = arithmetic.gemm()

    def schedule(sequence: Sequence, head: int) -> Work:
        work = key_blocks(window(sequence), sequence, head, TILE, aligned=False)
        if shipped and not sequence.seqlen_q:  # the first tile is done before any test
            work = work.with_columns(q_start=0, q_end=TILE.block_m)
        # Under a causal mask workgroup x does tile x, and then the x-th from the end.
        return work.with_columns(block=np.minimum(work.block, work.block[::-1])) if problem.causal else work

    swizzle = DQ_ACC_SWIZZLE if shipped else None
    dq_acc = layout_of(problem, "dq_acc", np.float32, Role.ZEROED, HEADS_FIRST, swizzle=swizzle, scratch=True)
    add = NATIVE_ADDS[arithmetic.gpu.atomic_add]
    guards = {stage: {name: _guard(request, shipped, stage, name) for name in _TENSORS[stage]} for stage in _TENSORS}
    return Backward(
        tile=TILE,
        schedule=schedule,
        layouts=(*backward_layouts(problem, BF16), dq_acc),
        guards=guards,
        displacements={"dq_dk_dv": _displacements(request)} if shipped else {},
        functions=arithmetic.functions,
        ftz=FLUSH_SUBNORMALS,
        dot_do_o=DotDoO(128, _ROW_DOT),
        gemm_qk=gemm,
        score=Score(window),
        softmax=RecomputedSoftmax(scale_log2=LOG2E * scale, lse_log2=lambda lse: flush_array(lse * LOG2E)),
        p_ds_cast=cast,
        gemm_dq=gemm,
        gemm_dkv=(_StaleLastTile if shipped else GemmDkv)(gemm, TILE.block_m),
        dk_scale=scale,
        dkv_cast=cast,
        dq=AtomicDq(cast=cast, partial_scale=scale, add=add, convert_rows=64),
    )


def buffers_only(request: Request, arithmetic: Arithmetic) -> Backward:
    """For objects without a model: the record of those for bf16 at head dim 128, with this problem's tensors."""
    problem = request.problem
    pipeline = record(request, arithmetic, shipped=False)
    layouts = (*backward_layouts(problem, arithmetic.elements), pipeline.layouts[-1])
    return replace(pipeline, tile=TILE._replace(hdim_q=problem.hdim_q, hdim_v=problem.hdim_v), layouts=layouts)


def _guard(request: Request, shipped: bool, stage: str, name: str) -> Guard:
    """Tensor loads and stores count rows. The other accesses have a range."""
    if stage != "dq_dk_dv":
        guard = Guard(bound=last_row, rule=GFX1250_RULE, lane_bytes=0 if name == "d" else 16)
    else:
        guard = Guard(rows=name != "dq_acc", rule=GFX1250_RULE, bound=last_row if name == "dq_acc" else last_element)
    if not shipped:
        return guard
    guard = replace(guard, offset=wide_sum if stage == "convert_dq" else summed_in_32_bits)
    is_matrix = name not in ("lse", "d", "dq_acc")
    # odo and dq_convert write their byte count where older GPUs keep it, which makes their range 128 times too large.
    # Unless the row stride is 0, it stops nothing in a tile.
    if stage != "dq_dk_dv" and not (is_matrix and stride(request, name, "row") == 0):
        guard = replace(guard, bound=None)
    if not (is_matrix and reaches_far(request, name)):
        return guard
    if stage == "convert_dq":
        return replace(guard, row_addresses=TileInBase(64))
    if stage == "dot_do_o":
        return replace(guard, row_addresses=TileInBase(128, "all"))
    rows = WHOLE_WALK if name in ("q", "do") else WAVE_KEYS
    return replace(guard, row_addresses=TileInBase(rows, bound_wraps=False))


def _displacements(request: Request) -> dict[str, Displace]:
    def from_first_row(sequence: Sequence, work: WorkRow) -> Displacement:
        return Displacement(origin=work.q_start)

    far = [name for name in ("q", "do") if request.problem.causal and reaches_far(request, name)]
    return {"dq_acc": _dq_acc_from_first_row, **dict.fromkeys(far, from_first_row)}


def _dq_acc_from_first_row(sequence: Sequence, work: WorkRow) -> Displacement:
    """The permutation of dq_acc is applied from the first row visited, and the last tile's range ignores that row."""
    rows_in_last_tile = (sequence.seqlen_q - 1) % TILE.block_m + 1
    rows_in_range = max(work.q_end - TILE.block_m + rows_in_last_tile, 0)
    return Displacement(origin=work.q_start % DQ_ACC_SWIZZLE.rows, bound=rows_in_range * HDIM)


class _StaleLastTile(GemmDkv):
    """The epilogue picks its LDS slot by the wave's index, where it means the count of tiles.

    So if that count is 3 modulo 4, the keys of three waves meet zeros in place of the last tile's Q and dO.
    """

    def __call__(self, tiles: Tiles, weights: Tile, operand: Loaded, acc: Tile, at: Batch) -> Tile:
        """As `GemmDkv`, but for those keys."""
        for one in at.apart():
            self._add(tiles, weights[one.entries], operand[one.entries], acc[one.entries], one)
        return acc

    def _add(self, tiles: Tiles, weights: Tile, operand: Loaded, acc: Tile, at: Batch) -> None:
        work = at.first.work
        if at.first.q_end < work.q_end or (work.q_end - work.q_start) // TILE.block_m % 4 != 3:
            super().__call__(tiles, weights, operand, acc, at)
            return
        stale_keys = 3 * WAVE_KEYS
        stale_rows = operand.values[operand.index]
        stale_rows[:, -TILE.block_m :] = 0
        tiles.ops.gemm(self.gemm, weights[:, :stale_keys], stale_rows, acc[:, :stale_keys])
        tiles.ops.gemm(self.gemm, weights[:, stale_keys:], operand, acc[:, stale_keys:])
