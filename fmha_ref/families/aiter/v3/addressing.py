"""How each gfx942 and gfx950 object forms the address of a head, and what bounds its accesses.

With `addressing=shipped` a guard has the object's defects: offsets that wrap at 4 GiB, strides that are assumed and not
passed, and bounds that are too large. With `addressing=repaired` it has none of them.

gfx942's range check is taken to count `soffset`. Otherwise the forward would read past K and V.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fmha_ref.atomics.guards import U32
from fmha_ref.atomics.layout import dense_strides
from fmha_ref.families.aiter.v3.far_rows import backward_rows, borrowed_from, forward_rows, reads_long_heads_in_64_bits
from fmha_ref.families.aiter.v3.layouts import (
    BLOCK_ROWS,
    SHARED_STRIDES,
    backward_tensors,
    longest,
    reaches_far,
    row_bytes,
    spans_4_gib,
    stride,
)
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.aiter.v3.offsets import (
    backward_offset,
    forward_offset,
    has_new_unpadded_objects,
)
from fmha_ref.families.aiter.v3.q_bound import has_wrong_bound, to_the_last_head
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import axis_names, logical_shapes, round_up
from fmha_ref.tiles.operand import (
    Guard,
    int32_strides,
    last_row,
    summed_in_32_bits,
)
from fmha_ref.tiles.tensors import Slice

_ROW_STRIDE_LIMIT = 2**23
_PREFETCHED_ROWS = 64  # a main backward loads four tiles before it starts


def forward_guard(request: Request, kernel: ForwardObject, shipped: bool, name: str) -> Guard:
    """How a forward addresses one tensor."""
    guard = Guard(bound=last_row)
    if not shipped:
        return _in_64_bits(request, name, guard)
    guard = replace(guard, offset=forward_offset(kernel, name))
    if name == "lse" or not reaches_far(request, name):
        return guard
    guard = replace(guard, row_addresses=forward_rows(request, kernel, name))
    if name in ("k", "v") and reads_long_heads_in_64_bits(kernel) and spans_4_gib(request, name):
        return replace(guard, clamps=16, lookahead=1)  # the prefetch of one more tile reads those 16 bytes too
    return guard


def backward_guard(request: Request, kernel: BackwardObject, shipped: bool, stage: str, name: str) -> Guard:
    """How one stage of a backward addresses one tensor."""
    if stage not in kernel.files:  # this stage is CK's kernel
        guard = Guard(rows=True, columns=True)
        return replace(guard, offset=int32_strides) if shipped else guard
    if stage == "dq_dk_dv" and not kernel.pads_lengths:  # no bound: the code itself stops at the last row
        guard = Guard(rows=True, columns=True, bound=None)
    elif name == "dq_acc" and kernel.atomic_bits == 16:
        guard = Guard(columns=True, bound=_whole_blocks)
    else:
        guard = Guard(columns=True, bound=last_row)
    if not shipped:
        return _in_64_bits(request, name, guard)
    guard = replace(guard, offset=backward_offset(kernel, stage, name))
    if name not in ("lse", "d") and reaches_far(request, *{name, borrowed_from(kernel, stage, name)}):
        guard = replace(guard, row_addresses=backward_rows(kernel, stage, name, guard.offset))
    if (stage, name) == ("dot_do_o", "do") and not kernel.release.odo_reads_do_strides:
        return replace(guard, strides_of="o")
    if stage != "dq_dk_dv":
        return guard
    guard = _with_assumed_strides(request, kernel, name, guard)
    return _with_wrong_bounds(request, kernel, name, guard) if kernel.pads_lengths else guard


def _in_64_bits(request: Request, name: str, guard: Guard) -> Guard:
    """A repaired guard. No buffer can span 4 GiB, so there a test of the row takes the place of the bound."""
    is_long = name not in ("lse", "d") and spans_4_gib(request, name)
    return replace(guard, rows=True, bound=None) if is_long else guard


def check_strides(request: Request, shipped: bool, matrices: str, statistics: str) -> None:
    """Refuse strides with which the model would not go where the machine code goes. Spaces part the tensors' names."""
    problem = request.problem
    for name in matrices.split() if shipped else ():
        if row_bytes(request, name) >= _ROW_STRIDE_LIMIT and longest(request, name) > 1:
            raise NotModelled(
                f"AITER's v3 kernels multiply row strides in 24 bits. That of {name} is {row_bytes(request, name)} "
                f"bytes, and what they address from {_ROW_STRIDE_LIMIT} on is not modelled. addressing=repaired runs it"
            )
    for name in statistics.split():  # no kernel is told their strides in full
        given = request.placement[name].strides
        shape = logical_shapes(problem)[name]
        dense = dense_strides(axis_names(name, problem.varlen), shape)
        if given and any(a != b and extent > 1 for a, b, extent in zip(given, dense, shape, strict=False)):
            raise BadInput(f"AITER's v3 kernels need {name} contiguous, but its strides are {list(given)}")


def _with_assumed_strides(request: Request, kernel: BackwardObject, name: str, guard: Guard) -> Guard:
    """Add what the main kernel takes for the strides that it is not given. An unpadded one is given very few."""
    assumed = {}
    given = request.placement[name].strides
    if name == "dq_acc" and given:
        own = backward_tensors(request, kernel)[-1]
        if len(given) == len(own.axes) and given[own.axes.index("row")] != own.stride("row"):
            raise BadInput(f"{kernel.name} needs rows of {own.stride('row')} in dq_acc, not the strides {list(given)}")
        assumed = {axis: own.stride(axis) for axis in ("batch", "head") if axis in own.axes}
    if kernel.pads_lengths:
        return replace(guard, assumed=tuple(assumed.items()))

    if name == "dq" and stride(request, "q", "row") < request.problem.hdim_q:
        raise NotModelled(f"{kernel.name} adds to dq with the strides of q, whose rows overlap. That is not modelled")
    if name in ("dk", "dv"):
        if stride(request, "dk", "row") != stride(request, "dv", "row"):
            raise NotModelled(f"{kernel.name} stores dv with the row stride of dk; two that differ are not modelled")
        assumed = {"batch": request.problem.group * stride(request, "k", "batch"), "head": stride(request, "k", "head")}
    if name in ("lse", "d", "dq_acc") and _finds_batches_by_q(kernel):
        width = kernel.hdim_q if name == "dq_acc" else 1
        lse_bytes_before = partial(_lse_bytes_before, request, kernel)
        offset = partial(_scaled_from_lse, lse_bytes_before, width, guard.offset is summed_in_32_bits)
        guard = replace(guard, offset=offset, batch_from="q")
        assumed["batch"] = lse_bytes_before(1) * width // 4
    return replace(guard, assumed=tuple(assumed.items()), strides_of=SHARED_STRIDES.get(name))


def _finds_batches_by_q(kernel: BackwardObject) -> bool:
    """Whether an unpadded object has the defect batch-gap: it is not told the heads, and takes Q to have no gaps."""
    mended = kernel.atomic_bits == 16 and not (kernel.pads_hdim and kernel.paired)
    return not (mended and has_new_unpadded_objects(kernel))


def _lse_bytes_before(request: Request, kernel: BackwardObject, batch: int) -> int:
    """The bytes of LSE before a batch entry, as such an object computes them from Q's batch stride."""
    problem = request.problem
    batch_bytes = 2 * stride(request, "q", "batch") % U32
    if kernel.pads_hdim:
        before = 2 * batch * (batch_bytes // problem.hdim_q)
    else:
        before = batch * batch_bytes % U32 // (kernel.hdim_q // 2)
    if has_new_unpadded_objects(kernel) and batch_bytes < row_bytes(request, "q") % U32:
        return before // 4 * 4 * problem.max_seqlen_q  # then that counted heads, not rows
    return before


def _with_wrong_bounds(request: Request, kernel: BackwardObject, name: str, guard: Guard) -> Guard:
    """Where a padded main kernel's bound or column test lets accesses through that it should stop."""
    if kernel.mask == "window" and name in ("lse", "d"):
        return replace(guard, bound=_counted_from_the_tensor, least_rows=_PREFETCHED_ROWS)
    if kernel.native and name in ("q", "do"):  # whole rows of the tile are read; only K's and V's padding is zeroed
        least_rows = _PREFETCHED_ROWS if has_wrong_bound(request, kernel, name) else 0  # a right one stops them all
        bound = partial(to_the_last_head, kernel)
        return replace(guard, columns=False, bound=bound, spills=True, least_rows=least_rows)
    if name == "dq_acc" and (kernel.atomic_bits, kernel.hdim_q) == (32, 128):  # the padding's zeros are added too
        return replace(guard, columns=False, spills=True)
    if name in ("dk", "dv") and kernel.overruns_keys:
        return replace(guard, bound=_counted_from_the_tile)
    return guard


# Bounds, in elements from the slice's base.


def _whole_blocks(slice_: Slice) -> int:
    return round_up(slice_.rows, BLOCK_ROWS) * slice_.stride


def _counted_from_the_tensor(slice_: Slice) -> int:
    """The head's offset is in the base, and in the bound again."""
    return slice_.offset + last_row(slice_)


def _counted_from_the_tile(slice_: Slice) -> int:
    """The base moves to the key tile while the bound stays seqlen_k rows. So stores end only with a half tile."""
    return last_row(slice_) if slice_.rows <= 256 else round_up(slice_.rows, 128) * slice_.stride


def _scaled_from_lse(before: Callable[[int], int], width: int, wraps: bool, slice_: Slice, itemsize: int) -> int:
    """The head's offset in LSE, times `width`: the number of elements that this tensor has for each of LSE's."""
    in_lse = (before(slice_.terms["batch"].position) + 4 * slice_.rows * slice_.terms["head"].position) % U32
    offset = in_lse * width % U32 if wraps else in_lse * width
    return offset // itemsize * itemsize
