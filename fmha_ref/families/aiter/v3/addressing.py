"""How each gfx942 and gfx950 object forms the address of a head, and what bounds its accesses.

With `addressing=shipped` a guard has the object's defects: offsets that wrap at 4 GiB, strides that are assumed and not
passed, and bounds that are too large. With `addressing=repaired` it has none of them.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fmha_ref.atomics.guards import U32
from fmha_ref.atomics.layout import dense_strides
from fmha_ref.families.aiter.releases import Widening
from fmha_ref.families.aiter.v3.layouts import BLOCK_ROWS, backward_tensors, stride
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import KEY_SIDE, axis_names, logical_shapes, round_up
from fmha_ref.tiles.operand import Guard, int32_strides, last_row, summed_in_32_bits
from fmha_ref.tiles.tensors import Slice

Offset = Callable[[Slice, int], int]  # a head's offset in bytes, from its slice and the size of an element
_ROW_STRIDE_LIMIT = 2**23
_SHARED_STRIDES = {"do": "q", "dq": "q", "v": "k"}  # an unpadded object addresses each with the other's strides


def forward_guard(kernel: ForwardObject, shipped: bool, name: str) -> Guard:
    """How a forward addresses one tensor."""
    guard = Guard(bound=last_row)
    return replace(guard, offset=_forward_offset(kernel, name)) if shipped else guard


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
        return guard
    guard = replace(guard, offset=_backward_offset(kernel, stage, name))
    if (stage, name) == ("dot_do_o", "do") and not kernel.release.odo_reads_do_strides:
        return replace(guard, strides_of="o")
    if stage != "dq_dk_dv":
        return guard
    guard = _with_assumed_strides(request, kernel, name, guard)
    return _with_wrong_bounds(kernel, name, guard) if kernel.pads_lengths else guard


def check_strides(request: Request, shipped: bool, matrices: str, statistics: str) -> None:
    """Refuse strides with which the model would not go where the machine code goes. Spaces part the tensors' names."""
    problem = request.problem
    for name in matrices.split() if shipped else ():
        itemsize = 1 if problem.dtype == "fp8" and name != "o" else 2
        row_bytes = itemsize * stride(request, name, "row")
        rows = problem.max_seqlen_k if name in KEY_SIDE else problem.max_seqlen_q
        if row_bytes >= _ROW_STRIDE_LIMIT and rows > 1:
            raise NotModelled(
                f"AITER's v3 kernels multiply row strides in 24 bits. That of {name} is {row_bytes} bytes, and what "
                f"they address from {_ROW_STRIDE_LIMIT} on is not modelled. addressing=repaired runs it"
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
    return replace(guard, assumed=tuple(assumed.items()), strides_of=_SHARED_STRIDES.get(name))


def _finds_batches_by_q(kernel: BackwardObject) -> bool:
    """Whether an unpadded object has the defect batch-gap: it is not told the heads, and takes Q to have no gaps."""
    mended = kernel.atomic_bits == 16 and not (kernel.pads_hdim and kernel.paired)
    return not (mended and _has_new_unpadded_objects(kernel))


def _has_new_unpadded_objects(kernel: BackwardObject) -> bool:
    """Whether the unpadded objects for this GPU are those that were written again for [rows, batch, heads] order."""
    return kernel.release.wide_offsets >= (Widening.PR2937 if kernel.arch == "gfx942" else Widening.PR3124)


def _lse_bytes_before(request: Request, kernel: BackwardObject, batch: int) -> int:
    """The bytes of LSE before a batch entry, as such an object computes them from Q's batch stride."""
    problem = request.problem
    batch_bytes = 2 * stride(request, "q", "batch") % U32
    row_bytes = 2 * stride(request, "q", "row") % U32
    if kernel.pads_hdim:
        before = 2 * batch * (batch_bytes // problem.hdim_q)
    else:
        before = batch * batch_bytes % U32 // (kernel.hdim_q // 2)
    if _has_new_unpadded_objects(kernel) and batch_bytes < row_bytes:  # then that counted heads, not rows
        return before // 4 * 4 * problem.max_seqlen_q
    return before


def _with_wrong_bounds(kernel: BackwardObject, name: str, guard: Guard) -> Guard:
    """Where a padded main kernel's bound or column test lets accesses through that it should stop."""
    if kernel.mask == "window" and name in ("lse", "d"):
        return replace(guard, bound=_counted_from_the_tensor)
    if kernel.native and name in ("q", "do"):  # whole rows of the tile are read; only K's and V's padding is zeroed
        return replace(guard, columns=False, bound=_to_the_last_head, spills=True)
    if name == "dq_acc" and (kernel.atomic_bits, kernel.hdim_q) == (32, 128):  # the padding's zeros are added too
        return replace(guard, columns=False, spills=True)
    if name in ("dk", "dv") and overruns_keys(kernel):
        return replace(guard, bound=_counted_from_the_tile)
    return guard


def overruns_keys(kernel: BackwardObject) -> bool:
    """Whether the object has the defect key-overrun."""
    traits = (kernel.keys, kernel.mask, kernel.atomic_bits)
    has_defect = kernel.release.overruns_keys_in_groups if kernel.group else kernel.release.overruns_keys
    return has_defect and traits == (256, "bottom_right", 32)


# Bounds, in elements from the slice's base.


def _whole_blocks(slice_: Slice) -> int:
    return round_up(slice_.rows, BLOCK_ROWS) * slice_.stride


def _counted_from_the_tensor(slice_: Slice) -> int:
    """The head's offset is in the base, and in the bound again."""
    return slice_.offset + last_row(slice_)


def _counted_from_the_tile(slice_: Slice) -> int:
    """The base moves to the key tile while the bound stays seqlen_k rows. So stores end only with a half tile."""
    return last_row(slice_) if slice_.rows <= 256 else round_up(slice_.rows, 128) * slice_.stride


def _to_the_last_head(slice_: Slice) -> int:
    """Where heads lie side by side, the bound is the end of the last row of all heads. The test is of signed bytes."""
    head = slice_.terms["head"]
    signed_head_bytes = (2 * head.stride + U32 // 2) % U32 - U32 // 2
    if 2 * slice_.stride > signed_head_bytes:
        return last_row(slice_) - head.position * head.stride
    return last_row(slice_)


# Offsets of a slice, in bytes. Strides reach a kernel as 32-bit byte counts.


def _products(slice_: Slice, itemsize: int) -> tuple[int, int]:
    """The batch's and the head's share of the offset, each in 64 bits."""
    batch = slice_.terms["batch"]
    head = slice_.terms["head"]
    return batch.position * (batch.stride * itemsize % U32), head.position * (head.stride * itemsize % U32)


def _wide_sum(slice_: Slice, itemsize: int) -> int:
    return sum(_products(slice_, itemsize))


def _narrow_products(slice_: Slice, itemsize: int) -> int:
    return sum(each % U32 for each in _products(slice_, itemsize))


def _wide_batch(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's has 32."""
    batch, head = _products(slice_, itemsize)
    return batch + head % U32


def _lost_carry(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's is added to its low half alone."""
    batch, head = _products(slice_, itemsize)
    return batch - batch % U32 + (batch + head) % U32


def _scaled_from_lse(before: Callable[[int], int], width: int, wraps: bool, slice_: Slice, itemsize: int) -> int:
    """The head's offset in LSE, times `width`: the number of elements that this tensor has for each of LSE's."""
    in_lse = (before(slice_.terms["batch"].position) + 4 * slice_.rows * slice_.terms["head"].position) % U32
    offset = in_lse * width % U32 if wraps else in_lse * width
    return offset // itemsize * itemsize


def _forward_offset(kernel: ForwardObject, name: str) -> Offset:
    if not kernel.release.wide_offsets or name == "lse":
        return summed_in_32_bits
    if kernel.native_fp8:
        return _narrow_products if kernel.group or name in ("k", "v") else summed_in_32_bits
    return _wide_sum if (kernel.arch, kernel.hdim_q) == ("gfx950", 192) else _lost_carry


def _backward_offset(kernel: BackwardObject, stage: str, name: str) -> Offset:
    """At first every sum had 32 bits. ROCm/aiter#2151 and #2189 widened them object by object, and missed some."""
    if not kernel.is_widened(stage):
        return summed_in_32_bits
    if stage == "dot_do_o":  # gfx942's were made from the narrow source again when they got the strides of dO
        return summed_in_32_bits if kernel.arch == "gfx942" and kernel.release.odo_reads_do_strides else _wide_batch
    if stage == "convert_dq":
        was_missed = kernel.arch == "gfx942" and kernel.hdim_q == 128 and not kernel.group
        return _wide_batch if was_missed or kernel.atomic_bits == 16 else _wide_sum
    if name in _still_32_bits(kernel):
        return summed_in_32_bits
    if name in ("dk", "dv") and kernel.paired and not kernel.native:
        return _lost_carry
    return _wide_sum if name == "dq_acc" and kernel.atomic_bits == 32 else _wide_batch


def _still_32_bits(kernel: BackwardObject) -> tuple[str, ...]:
    """The tensors whose offsets were not widened in this main kernel."""
    inputs = ("q", "k", "v", "do")
    outputs = ("dk", "dv", "dq", "dq_acc")
    if kernel.pads_lengths:
        return inputs + outputs if (kernel.arch, kernel.mask) == ("gfx950", "window") else ()
    if kernel.hdim_q == 64:
        return inputs + outputs if kernel.paired else ()
    if kernel.atomic_bits == 32:
        return () if (kernel.dtype, kernel.mask) == ("fp16", "none") else outputs
    was_written_again = _has_new_unpadded_objects(kernel) and not (kernel.pads_hdim and kernel.paired)
    return inputs + outputs if was_written_again else outputs
