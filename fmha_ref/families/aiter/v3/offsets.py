"""The offset in bytes that each of AITER's objects forms for a head. Strides reach a kernel as 32-bit byte counts.

2025 sums batch and head offsets in 32 bits. 2026 still does so in gfx942's `odo`, most unpadded objects, and gfx950's
window and fp8 objects. Most 2026 forwards and some causal backwards drop the carry from a head's offset to the batch's.
"""

from collections.abc import Callable

from fmha_ref.atomics.guards import U32
from fmha_ref.families.aiter.releases import Widening
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.tiles.operand import (
    summed_in_32_bits,
)
from fmha_ref.tiles.tensors import Slice

Offset = Callable[[Slice, int], int]  # a head's offset in bytes, from its slice and the size of an element


def products(slice_: Slice, itemsize: int) -> tuple[int, int]:
    """The batch's and the head's share of the offset, each in 64 bits."""
    batch = slice_.terms["batch"]
    head = slice_.terms["head"]
    return batch.position * (batch.stride * itemsize % U32), head.position * (head.stride * itemsize % U32)


def wide_sum(slice_: Slice, itemsize: int) -> int:
    """Both products have 64 bits. Only a stride of 4 GiB or more goes wrong."""
    return sum(products(slice_, itemsize))


def _narrow_products(slice_: Slice, itemsize: int) -> int:
    return sum(each % U32 for each in products(slice_, itemsize))


def wide_batch(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's has 32."""
    batch, head = products(slice_, itemsize)
    return batch + head % U32


def _lost_carry(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's is added to its low half alone."""
    batch, head = products(slice_, itemsize)
    return batch - batch % U32 + (batch + head) % U32


def forward_offset(kernel: ForwardObject, name: str) -> Offset:
    """How a forward forms the offset of a head of one tensor."""
    if not kernel.release.wide_offsets or name == "lse":
        return summed_in_32_bits
    if kernel.native_fp8:
        return _narrow_products if kernel.group or name in ("k", "v") else summed_in_32_bits
    keeps_carry = kernel.release.wide_hdim192_rows and (kernel.arch, kernel.hdim_q) == ("gfx950", 192)
    return wide_sum if keeps_carry else _lost_carry


def backward_offset(kernel: BackwardObject, stage: str, name: str) -> Offset:
    """At first every sum had 32 bits. ROCm/aiter#2151 and #2189 widened them object by object, and missed some."""
    if not kernel.is_widened(stage):
        return summed_in_32_bits
    if stage == "dot_do_o":  # gfx942's were made from the narrow source again when they got the strides of dO
        return summed_in_32_bits if kernel.arch == "gfx942" and kernel.release.odo_reads_do_strides else wide_batch
    if stage == "convert_dq":
        was_missed = kernel.arch == "gfx942" and kernel.hdim_q == 128 and not kernel.group
        return wide_batch if was_missed or kernel.atomic_bits == 16 else wide_sum
    if name in _still_32_bits(kernel):
        return summed_in_32_bits
    if name in ("dk", "dv") and kernel.paired and not kernel.native:
        return _lost_carry
    return wide_sum if name == "dq_acc" and kernel.atomic_bits == 32 else wide_batch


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
    was_written_again = has_new_unpadded_objects(kernel) and not (kernel.pads_hdim and kernel.paired)
    return inputs + outputs if was_written_again else outputs


def has_new_unpadded_objects(kernel: BackwardObject) -> bool:
    """Whether the unpadded objects for this GPU are those that were written again for [rows, batch, heads] order."""
    return kernel.release.wide_offsets >= (Widening.PR2937 if kernel.arch == "gfx942" else Widening.PR3124)
