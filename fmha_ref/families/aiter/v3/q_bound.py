"""The bound that gfx950's native backwards put on Q and dO. Where it is wrong, that is the defect q-bound."""

from collections.abc import Iterator
from itertools import product

from fmha_ref.atomics.guards import U32
from fmha_ref.families.aiter.v3.layouts import strides_of
from fmha_ref.families.aiter.v3.objects import BackwardObject
from fmha_ref.families.aiter.v3.offsets import products
from fmha_ref.families.interface import Request
from fmha_ref.problem.tensors import axis_names, round_up
from fmha_ref.tiles.operand import as_int32, last_element, last_row
from fmha_ref.tiles.tensors import Slice, Term


def to_the_last_head(kernel: BackwardObject, slice_: Slice) -> int:
    """The bound ends with the tensor's last row. So the offset along each axis that lies within a row is taken off.

    The test for that is of signed bytes, and some objects count equal strides too (ROCm/aiter#3243).
    """
    batch, head = products(slice_, 2)
    if kernel.hdim_q == 128:
        counts_equal = kernel.release.equal_strides_cut_bound
        lost_register = kernel.mask == "bottom_right"
    else:
        counts_equal = kernel.mask == "bottom_right"
        lost_register = (kernel.mask, kernel.atomic_bits) == ("none", 32)
    if lost_register and kernel.is_widened("dq_dk_dv"):  # it holds the high half of the offset by now
        batch = (batch + head % U32) // U32
    taken_off = 0
    for axis, offset in {"head": head, "batch": 0 if kernel.group else batch}.items():
        if as_int32(2 * slice_.stride) + counts_equal > as_int32(2 * slice_.terms[axis].stride):
            taken_off += offset
    bound = 2 * last_row(slice_) - taken_off % U32
    bound -= (bound < 0) * (bound // U32 * U32)  # a negative one wraps
    lane_dwords = 4 if slice_.columns <= 128 else 1  # It counts dwords, and tests only a lane's first.
    return round_up(bound // 4, lane_dwords) * 2


def has_wrong_bound(request: Request, kernel: BackwardObject, name: str) -> bool:
    """Whether the bound of some head cuts off real elements, or lets rows past the last one in."""
    lets_in = (to_the_last_head(kernel, each) > round_up(last_row(each), 8) for each in _corners(request, kernel, name))
    return any(lets_in) or cuts_off_elements(request, kernel, name)


def cuts_off_elements(request: Request, kernel: BackwardObject, name: str) -> bool:
    """Whether the bound of some head stops real elements that a bound of rows x stride would let through."""
    corners = _corners(request, kernel, name)
    return any(to_the_last_head(kernel, each) < min(last_element(each), last_row(each)) for each in corners)


def _corners(request: Request, kernel: BackwardObject, name: str) -> Iterator[Slice]:
    """The bound falls with the batch and the head, so the first steps and the last show what can happen."""
    problem = request.problem
    strides = dict(zip(axis_names(name, problem.varlen), strides_of(request, name), strict=True))
    columns = problem.hdim_q if name == "q" else problem.hdim_v
    batches = {0, min(1, problem.batch - 1), problem.batch - 1}
    heads = {0, min(1, problem.heads - 1), problem.heads - 1}
    lengths = {rows for rows in problem.seqlens_q if rows or not kernel.returns_without_queries}
    for rows, batch, head in product(lengths, batches, heads):
        terms = {"batch": Term(batch, strides.get("batch", 0)), "head": Term(head, strides["head"])}
        yield Slice(0, rows, columns, strides["row"], batch, head, 0, terms)
