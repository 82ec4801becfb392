"""Where the backward's atomics go: dq itself, or a dq_acc that AITER's host allocates.

32-bit          float32 dq_acc [batch, heads, seqlen_q, hdim]; in group mode [heads, total_q, hdim]
16-bit, native  16-bit dq_acc [batch, heads, max_seqlen_q rounded up to 16, the tile's hdim], also in group mode.
                It is permuted in blocks of 16 rows, and dq_shuffle copies it to dq
16-bit, other   dq itself, which the caller must have zeroed
"""

from dataclasses import replace

import numpy as np

from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.families.aiter.v3.objects import BackwardObject
from fmha_ref.families.aiter.v3.strides import strides_of
from fmha_ref.families.common import ELEMENTS, backward_layouts
from fmha_ref.families.interface import Request
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.host import HEADS_FIRST, layout_of

BLOCK_ROWS = 16


def backward_tensors(request: Request, kernel: BackwardObject) -> tuple[Layout, ...]:
    """The layouts of all tensors of a backward. If there is a dq_acc, it comes last."""
    problem = request.problem
    element = ELEMENTS[problem.dtype].dtype
    layouts = backward_layouts(problem, element)
    if not kernel.pads_lengths:  # the gradients must follow the inputs' order of axes
        gradients = ("dq", "dk", "dv")
        layouts = tuple(replace(x, strides=strides_of(request, x.name)) if x.name in gradients else x for x in layouts)
    if kernel.atomic_bits == 32:
        return (*layouts, layout_of(problem, "dq_acc", np.float32, Role.ZEROED, HEADS_FIRST, scratch=True))
    if not kernel.has_workspace:
        return tuple(replace(layout, role=Role.ZEROED) if layout.name == "dq" else layout for layout in layouts)
    axes = ("batch", "row", "head", "column")
    shape = (problem.batch, round_up(problem.host_seqlen_q, BLOCK_ROWS), problem.heads, kernel.hdim_q)
    strides = dense_strides(axes, shape, HEADS_FIRST)
    swizzle = _swizzle(kernel.hdim_q)
    return (*layouts, Layout("dq_acc", element, Role.ZEROED, axes, shape, strides, swizzle=swizzle, scratch=True))


def _swizzle(width: int) -> Swizzle:
    """The 16 rows of a pair of columns are adjacent, which is how a wave holds them. dq_shuffle undoes this."""
    row, column = np.indices((BLOCK_ROWS, width))
    pair = column // 2
    if width == 128:
        start = 256 * (pair // 8) + 128 * (pair % 2) + 32 * (pair // 2 % 4)
    else:
        start = (
            768 * (pair // 8 % 4) + 384 * (pair % 2) + 192 * (pair // 4 % 2) + 64 * (pair // 32) + 32 * (pair // 2 % 2)
        )
    return Swizzle(start + 2 * row + column % 2)
