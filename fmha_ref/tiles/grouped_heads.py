"""Where dK and dV lie under GQA. The kernel writes them for each query head, and the host sums each group.

So the user's place for `dk` can describe the kernel's own buffer, perhaps one that is too small, or the host's sum,
which the kernel never sees. A place with a `size` is the kernel's. Strides alone describe the sum if they are not
contiguous, as those taken from a dump's arrays, or if they repeat those of K or V, as a grid's layout does.
"""

from dataclasses import replace

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.problem.head_sums import KV_GRADIENTS
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import axis_names, logical_shapes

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
    """Mark the strides of dk and dv as the kernel's, by giving them a size. They must not come from a dump."""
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
    slower = slower or [stride for stride in row_strides if stride >= head_stride]
    has_room = all(stride >= problem.heads * head_stride for stride in slower)
    heads = problem.heads if has_room else kv_heads
    last = sum((extent - 1) * stride for extent, stride in zip((*rows, heads, hdim), place.strides, strict=True))
    return replace(place, size=(last + 1) * _ITEMSIZE)
