"""AITER's gfx942 and gfx950 backwards as pipeline records."""

from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast, Rounding
from fmha_ref.atomics.adds import native_add
from fmha_ref.atomics.guards import Guard, int32_strides, last_row, wide
from fmha_ref.atomics.layout import Role
from fmha_ref.kernels.aiter_v3.addressing import backward_offset
from fmha_ref.kernels.aiter_v3.arithmetic import cast_of, interleaved
from fmha_ref.kernels.aiter_v3.dispatch import Options
from fmha_ref.kernels.aiter_v3.objects import BackwardObject
from fmha_ref.kernels.aiter_v3.support import evidence_of
from fmha_ref.kernels.common import ELEMENTS, Arithmetic, backward_layouts, runs
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.records import Accumulator, Backward, Stage
from fmha_ref.tiles.schedule import Tile, Work, key_blocks
from fmha_ref.tiles.scores import LOG2E
from fmha_ref.tiles.sums import RowDot

_SHARED_STRIDES = {"do": "q", "v": "k"}


def model(request: Request, kernel: BackwardObject) -> Half:
    problem, options = request.problem, Options.of(request.spec)
    arithmetic = Arithmetic.of(request.spec, "cdna3", "amd")
    evidence = evidence_of(request, kernel, arithmetic)
    elements, scale = ELEMENTS[problem.dtype], np.float32(problem.softmax_scale)
    tile = Tile(32 if kernel.hdim_q == 64 else 16, kernel.keys, kernel.hdim_q, kernel.hdim_v)
    window, gemm = partial(Window.of, problem, row_tail=False), partial(arithmetic.gemm, elements)

    def schedule(sequence: Sequence, head: int) -> Work:
        work = key_blocks(window(sequence), sequence, tile, aligned=False)
        return work._replace(x=np.minimum(work.x, work.x[::-1])) if kernel.paired else work

    def stage(name: str, tensors: str, rows: int = 0) -> Stage:
        return Stage(name, {tensor: _guard(kernel, options.shipped, name, tensor) for tensor in tensors.split()}, rows)

    unpadded = kernel.version == 2026 and kernel.rounding and not kernel.padding
    chains = [runs(8, start) for start in range(0, kernel.hdim_v, 8)] if kernel.dot_do_o else [runs(kernel.hdim_v, 0)]
    dq_acc = layout_of(problem, "dq_acc", np.float32, Role.ZEROED, HEADS_FIRST, scratch=True)
    pipeline = Backward(
        tile=tile,
        layouts=(*backward_layouts(problem, elements.dtype), dq_acc),
        main=stage("dq_dk_dv", "q k v do lse d dk dv dq_acc"),
        schedule=schedule,
        window=window,
        functions=arithmetic.functions,
        flush=True,
        c=LOG2E * scale,
        dot_do_o=stage("dot_do_o", "o do d", 128 if kernel.dot_do_o else 64),
        row_dot=RowDot(tuple(chains), (tuple(range(len(chains))),)),
        lse_log2=lambda lse: flush_array(lse * LOG2E),
        scores=gemm(),
        key_gradients=gemm(),
        query_gradient=gemm(interleaved(8, 2, 2)),
        inner_cast=cast_of(elements, Rounding.NEAREST_AWAY if unpadded else kernel.rounding),
        key_cast=cast_of(elements, kernel.rounding and Rounding.NEAREST_EVEN),
        query_cast=cast_of(elements, kernel.rounding) if kernel.convert_dq else Cast(elements),
        dk_scale=scale,
        partial_scale=scale,
        accumulator=Accumulator(add=native_add(kernel.arch), convert=stage("convert_dq", "dq_acc dq", 64)),
    )
    return Half(
        pipeline, kernel, evidence, {**options.resolved, "atomic_bits": kernel.atomic_bits, **arithmetic.options}
    )


def _guard(kernel: BackwardObject, shipped: bool, stage: str, name: str) -> Guard:
    if stage != "dq_dk_dv" and kernel.version == 2025:  # CK's kernels
        return Guard(rows=True, columns=True, offset=int32_strides if shipped else wide)
    unpadded = stage == "dq_dk_dv" and not kernel.pads_lengths
    return Guard(
        rows=unpadded,
        columns=True,
        bound=None if unpadded else last_row,
        offset=backward_offset(kernel, stage, name) if shipped else wide,
        strides_of=_SHARED_STRIDES.get(name) if unpadded and shipped else None,
    )
