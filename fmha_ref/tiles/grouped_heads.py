"""Where dK and dV lie under GQA. The kernel writes them for each query head, and the host sums each group.

So a place for `dk` can mean two tensors: the host's sum, which the kernel never sees, or the kernel's own buffer,
perhaps one that is too small. A place with a `size` is the kernel's. Strides alone can come from the sum: a dump
lends those that are not contiguous, and a grid's layout repeats those of K and V.
"""

from dataclasses import replace

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import axis_names, logical_shapes

KV_GRADIENTS = ("dk", "dv")
_ITEMSIZE = 2  # every backward is bf16 or fp16


def kernel_place(problem: Problem, placement: Placement, name: str) -> Place:
    """The place of the buffer that the kernel writes."""
    place = placement[name]
    if name not in KV_GRADIENTS or problem.group == 1 or place.strides is None or place.size is not None:
        return place
    shape = logical_shapes(problem)[name]
    dense = dense_strides(axis_names(name, problem.varlen), shape)
    contiguous = all(a == b or extent == 1 for a, b, extent in zip(place.strides, dense, shape, strict=False))
    if contiguous and not _repeats_input(placement, name):
        return _with_size(problem, name, place)
    return replace(place, strides=None)


def with_kv_gradient_sizes(problem: Problem, placement: Placement) -> Placement:
    """For a placement that no dump has lent strides to: those of dk and dv become the kernel's, by a size."""
    names = [name for name in KV_GRADIENTS if problem.group > 1 and not _repeats_input(placement, name)]
    sized = {name: _with_size(problem, name, placement[name]) for name in names if name in placement.tensors}
    return replace(placement, tensors={**placement.tensors, **sized})


def _repeats_input(placement: Placement, name: str) -> bool:
    return placement[name].strides == placement[name.removeprefix("d")].strides


def _with_size(problem: Problem, name: str, place: Place) -> Place:
    """Strides that leave room for every query head get a buffer for them all. Others get one for the KV heads."""
    *rows, kv_heads, hdim = logical_shapes(problem)[name]
    if place.strides is None or place.size is not None or len(place.strides) != len(rows) + 2 or 0 in rows:
        return place
    *row_strides, head_stride, _ = place.strides
    slower = [stride for stride, extent in zip(row_strides, rows, strict=True) if extent > 1 and stride >= head_stride]
    # Where no axis is slower than the heads, only the stride of a batch of one tells how many there are.
    room = min(slower or [stride for stride in row_strides if stride >= head_stride] or [problem.heads * head_stride])
    heads = problem.heads if room >= problem.heads * head_stride else kv_heads
    last = sum((extent - 1) * stride for extent, stride in zip((*rows, heads, hdim), place.strides, strict=True))
    return replace(place, size=(last + 1) * _ITEMSIZE)
