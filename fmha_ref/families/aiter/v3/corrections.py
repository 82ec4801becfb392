"""The corrections of the models of AITER's objects, and the problems that each one reaches."""

from collections.abc import Iterator

from fmha_ref.families.aiter.v3.layouts import reaches_far, row_bytes, stride
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject, Gfx1250Object, V3Object
from fmha_ref.families.aiter.v3.q_bound import has_wrong_bound
from fmha_ref.families.corrections import Correction
from fmha_ref.families.interface import Request

_FAR = Correction("0.3.0", "in a tensor of 2 GiB or with very wide rows, offsets overflow where each object forms them")
_Q_BOUND = Correction("0.3.0", "gfx950's backward shortens the bound of q and do for equal strides, and for the batch")
_O_FROM_Q = Correction("0.3.0", "with a row stride of 0 in q, the forward stores o two rows too low")
_WINDOW = Correction("0.3.0", "a window's backward prefetches 64 rows of lse and d, so more of its reads stray")
_NO_QUERIES = Correction("0.3.0", "a bottom_right backward leaves dk and dv of a sequence without queries unwritten")
_GFX1250 = Correction("0.3.0", "gfx1250 does one tile at a length of 0, and bounds a tensor with a row stride of 0")


def corrections(request: Request, kernel: V3Object) -> Iterator[Correction]:
    """Those that may have changed this pass's result."""
    problem = request.problem
    names = ("q", "k", "v", "o") + (() if request.direction == "forward" else ("do", "dq", "dk", "dv", "dq_acc"))
    if reaches_far(request, *names):
        yield _FAR
    if isinstance(kernel, ForwardObject) and not row_bytes(request, "q"):
        yield _O_FROM_Q
    if isinstance(kernel, BackwardObject):
        if kernel.native and any(_has_other_bound(request, kernel, name) for name in ("q", "do")):
            yield _Q_BOUND
        if kernel.mask == "window":
            yield _WINDOW
        is_early_port = kernel.arch == "gfx950" and not (kernel.native or kernel.release.ported_backward_returns_early)
        if is_early_port and kernel.returns_without_queries and 0 in problem.seqlens_q:
            yield _NO_QUERIES
    if isinstance(kernel, Gfx1250Object):
        is_empty = not (problem.max_seqlen_q and problem.max_seqlen_k)
        if is_empty or not all(row_bytes(request, name) for name in names):
            yield _GFX1250


def _has_other_bound(request: Request, kernel: BackwardObject, name: str) -> bool:
    axes = ("head",) if kernel.group else ("head", "batch")
    is_equal = any(stride(request, name, axis) == stride(request, name, "row") for axis in axes)
    batches_inside = not kernel.group and stride(request, name, "batch") < stride(request, name, "row")
    return (is_equal and request.problem.heads > 1) or batches_inside or has_wrong_bound(request, kernel, name)
