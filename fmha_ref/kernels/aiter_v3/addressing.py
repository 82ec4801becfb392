"""How each object forms the address of a head. Strides reach a kernel as 32-bit byte counts."""

from collections.abc import Callable

from fmha_ref.atomics.guards import U32, summed_in_32_bits
from fmha_ref.atomics.layout import Slice
from fmha_ref.kernels.aiter_v3.objects import BackwardObject, ForwardObject

__all__ = ["Offset", "backward_offset", "forward_offset"]

Offset = Callable[[Slice, int], int]


def _products(slice_: Slice, itemsize: int) -> tuple[int, int]:
    batch, head = (slice_.terms[axis] for axis in ("batch", "head"))
    return batch.position * (batch.stride * itemsize % U32), head.position * (head.stride * itemsize % U32)


def wide_sum(slice_: Slice, itemsize: int) -> int:
    return sum(_products(slice_, itemsize))


def lost_carry(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's is added to the low half alone."""
    batch, head = _products(slice_, itemsize)
    return batch - batch % U32 + (batch + head) % U32


def forward_offset(kernel: ForwardObject, name: str) -> Offset:
    return summed_in_32_bits if kernel.version == 2025 or name == "lse" else lost_carry


def backward_offset(kernel: BackwardObject, stage: str, name: str) -> Offset:
    if kernel.version == 2025 or stage == "dot_do_o" or name in ("lse", "d"):
        return summed_in_32_bits
    if stage == "dq_dk_dv" and not kernel.pads_lengths and name in ("dk", "dv", "dq_acc", "dq"):
        return summed_in_32_bits
    return wide_sum
