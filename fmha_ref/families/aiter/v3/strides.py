"""The strides that AITER's host passes on, in elements."""

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.families.interface import Request
from fmha_ref.problem.head_sums import KV_GRADIENTS
from fmha_ref.problem.tensors import axis_names, logical_shapes
from fmha_ref.tiles.grouped_heads import kernel_place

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
