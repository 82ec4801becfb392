"""The strides that AITER's host passes on, in elements, and the tensors of a backward.

The backward's atomics go to dq itself, or to a dq_acc that AITER's host allocates.

32-bit          float32 dq_acc [batch, heads, seqlen_q, hdim]; in group mode [heads, total_q, hdim]
16-bit, native  16-bit dq_acc [batch, heads, max_seqlen_q rounded up to 16, the tile's hdim], also in group mode.
                It is permuted in blocks of 16 rows, and dq_shuffle copies it to dq
16-bit, other   dq itself, which the caller must have zeroed
"""

from dataclasses import replace

import numpy as np

from fmha_ref.atomics.guards import U32
from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.families.aiter.v3.objects import BackwardObject
from fmha_ref.families.common import ELEMENTS, backward_layouts
from fmha_ref.families.interface import Request
from fmha_ref.problem.head_sums import KV_GRADIENTS, per_head_shape
from fmha_ref.problem.tensors import KEY_SIDE, axis_names, logical_shapes, round_up
from fmha_ref.tiles.grouped_heads import kernel_place
from fmha_ref.tiles.host import HEADS_FIRST, layout_of

BLOCK_ROWS = 16  # of a 16-bit dq_acc
SHARED_STRIDES = {"do": "q", "dq": "q", "v": "k"}  # an unpadded object addresses each with the other's strides
_NARROWEST_LIMIT = 2**19  # of a row stride that some object multiplies by 16, and then cuts to 24 bits
_LIKE = {"dq": "q", "dk": "k", "dv": "k"}


def strides_of(request: Request, name: str) -> tuple[int, ...]:
    """A tensor's strides. A gradient without any of its own has its axes in the order that an unpadded object needs.

    With GQA, dk and dv have a slice for each query head.
    """
    problem = request.problem
    given = kernel_place(problem, request.placement, name).strides
    axes = axis_names(name, problem.varlen)
    shape = logical_shapes(problem)[name]
    if given and len(given) == len(axes):
        return given
    if name in KV_GRADIENTS and problem.group > 1:
        return dense_strides(axes, (*shape[:-2], problem.heads, shape[-1]))
    return empty_like(request, _LIKE[name], shape) if name in _LIKE else dense_strides(axes, shape)


def stride(request: Request, name: str, axis: str) -> int:
    """One of a tensor's strides, by the name of its axis."""
    return strides_of(request, name)[axis_names(name, request.problem.varlen).index(axis)]


def row_bytes(request: Request, name: str) -> int:
    """A matrix's row stride in bytes."""
    return _itemsize(request, name) * stride(request, name, "row")


def _itemsize(request: Request, name: str) -> int:
    return 4 if name == "dq_acc" else 1 if "fp8" in request.problem.dtype and name != "o" else 2


def longest(request: Request, name: str) -> int:
    """The rows that the longest sequence has in a matrix."""
    return request.problem.max_seqlen_k if name in KEY_SIDE else request.problem.max_seqlen_q


def spans_4_gib(request: Request, name: str) -> bool:
    """Whether the rows of one head of a matrix do."""
    return longest(request, name) * row_bytes(request, name) >= U32


def reaches_far(request: Request, *names: str) -> bool:
    """Whether an offset within a head of one of these matrices may overflow. Few problems are so large."""
    for name in names:
        shape = logical_shapes(request.problem)[name]
        if name in KV_GRADIENTS:
            shape = per_head_shape(request.problem, name)
        span = sum(max(extent - 1, 0) * step for extent, step in zip(shape, strides_of(request, name), strict=True))
        if span * _itemsize(request, name) >= U32 // 2 or row_bytes(request, name) >= _NARROWEST_LIMIT:
            return True
    return False


def empty_like(request: Request, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides that `torch.empty_like` gives: without gaps, and with the axes in the order of that tensor's."""
    axes = axis_names(name, request.problem.varlen)
    outer = sorted(axes[:-1], key=lambda axis: -stride(request, name, axis))
    return dense_strides(axes, shape, (*outer, axes[-1]))


def shares_strides(request: Request) -> bool:
    """Whether the strides of q and k describe do, v, dk and dv too, which is all that an unpadded object is told."""
    inputs = all(strides_of(request, a) == strides_of(request, b) for a, b in (("q", "do"), ("k", "v")))
    return inputs and all(
        stride(request, name, "head") == stride(request, "k", "head")
        and stride(request, name, "batch") == request.problem.group * stride(request, "k", "batch")
        for name in ("dk", "dv")
    )


def backward_tensors(request: Request, kernel: BackwardObject) -> tuple[Layout, ...]:
    """The layouts of all tensors of a backward. If there is a dq_acc, it comes last."""
    problem = request.problem
    elements = ELEMENTS[problem.dtype]
    layouts = backward_layouts(problem, elements)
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
    dq_acc = Layout("dq_acc", elements.dtype, Role.ZEROED, axes, shape, strides, scratch=True)
    return (*layouts, replace(dq_acc, swizzle=_swizzle(kernel.hdim_q)))


def _swizzle(width: int) -> Swizzle:
    """The 16 rows of a pair of columns are adjacent, which is how a wave holds them. dq_shuffle undoes this."""
    row, column = np.indices((BLOCK_ROWS, width))
    pair = column // 2
    if width == 128:
        start = 256 * (pair // 8) + 128 * (pair % 2) + 32 * (pair // 2 % 4)
    else:
        start = 768 * (pair // 8 % 4) + 384 * (pair % 2) + 192 * (pair // 4 % 2)
        start += 64 * (pair // 32) + 32 * (pair // 2 % 2)
    return Swizzle(start + 2 * row + column % 2)
