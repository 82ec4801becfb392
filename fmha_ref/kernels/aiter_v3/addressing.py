"""How each object forms a head's address, and what bounds its accesses. `addressing=shipped` has the defects."""

from collections.abc import Callable
from dataclasses import replace

from fmha_ref.atomics.guards import U32, Guard, int32_strides, last_row, summed_in_32_bits
from fmha_ref.atomics.layout import Slice
from fmha_ref.kernels.aiter_v3.objects import BackwardObject, ForwardObject
from fmha_ref.kernels.aiter_v3.workspace import BLOCK_ROWS
from fmha_ref.problem.tensors import round_up

__all__ = ["backward_guard", "forward_guard"]

Offset = Callable[[Slice, int], int]
_SHARED_STRIDES = {"do": "q", "v": "k"}


def forward_guard(kernel: ForwardObject, shipped: bool, name: str) -> Guard:
    guard = Guard(bound=last_row)
    return replace(guard, offset=_forward_offset(kernel, name)) if shipped else guard


def backward_guard(kernel: BackwardObject, shipped: bool, stage: str, name: str) -> Guard:
    if {"dot_do_o": kernel.dot_do_o, "convert_dq": kernel.convert_dq}.get(stage, kernel.name) is None:  # CK's kernel
        guard = Guard(rows=True, columns=True)
        return replace(guard, offset=int32_strides) if shipped else guard
    main = stage == "dq_dk_dv"
    guard = Guard(columns=True, bound=_whole_blocks if name == "dq_acc" and kernel.atomic_bits == 16 else last_row)
    if main and not kernel.pads_lengths:  # no bound: the code itself stops at the last row
        guard = Guard(rows=True, columns=True, bound=None)
    if not shipped:
        return guard
    guard = replace(guard, offset=_backward_offset(kernel, stage, name))
    return _with_defects(kernel, name, guard) if main else guard


def _with_defects(kernel: BackwardObject, name: str, guard: Guard) -> Guard:
    if not kernel.pads_lengths:
        return replace(guard, strides_of=_SHARED_STRIDES.get(name))
    if kernel.mask == "window" and name in ("lse", "d"):
        return replace(guard, bound=_counted_from_the_tensor)
    if kernel.native and name in ("q", "do"):  # whole rows of the tile are read; only K's and V's padding is zeroed
        return replace(guard, columns=False, bound=_to_the_last_head, spills=True)
    if name == "dq_acc" and (kernel.atomic_bits, kernel.hdim_q) == (32, 128):  # the padding's zeros are added too
        return replace(guard, columns=False, spills=True)
    late = (kernel.version, kernel.keys, kernel.mask, kernel.atomic_bits, kernel.group) == (
        2026,
        256,
        "bottom_right",
        32,
        False,
    )
    return replace(guard, bound=_counted_from_the_tile) if late and name in ("dk", "dv") else guard


# Bounds, in elements from the slice's base.


def _whole_blocks(slice_: Slice) -> int:
    return round_up(slice_.rows, BLOCK_ROWS) * slice_.stride


def _counted_from_the_tensor(slice_: Slice) -> int:
    """The head's offset is in the base, and in the bound again."""
    return slice_.offset + last_row(slice_)


def _counted_from_the_tile(slice_: Slice) -> int:
    """The base moves to the key tile, and the bound stays seqlen_k rows. What is left is that it stores by halves."""
    return last_row(slice_) if slice_.rows <= 256 else round_up(slice_.rows, 128) * slice_.stride


def _to_the_last_head(slice_: Slice) -> int:
    """Where heads lie side by side, the bound is the end of the last row of all heads."""
    head = slice_.terms["head"]
    return last_row(slice_) - head.position * head.stride * (slice_.stride >= head.stride)


# Offsets of a slice, in bytes. Strides reach a kernel as 32-bit byte counts.


def _products(slice_: Slice, itemsize: int) -> tuple[int, int]:
    batch, head = (slice_.terms[axis] for axis in ("batch", "head"))
    return batch.position * (batch.stride * itemsize % U32), head.position * (head.stride * itemsize % U32)


def _wide_sum(slice_: Slice, itemsize: int) -> int:
    return sum(_products(slice_, itemsize))


def _wide_batch(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's has 32."""
    batch, head = _products(slice_, itemsize)
    return batch + head % U32


def _lost_carry(slice_: Slice, itemsize: int) -> int:
    """The batch's offset has 64 bits, and the head's is added to its low half alone."""
    batch, head = _products(slice_, itemsize)
    return batch - batch % U32 + (batch + head) % U32


def _forward_offset(kernel: ForwardObject, name: str) -> Offset:
    if kernel.version == 2025 or name == "lse":
        return summed_in_32_bits
    return _wide_sum if (kernel.arch, kernel.hdim_q) == ("gfx950", 192) else _lost_carry


def _backward_offset(kernel: BackwardObject, stage: str, name: str) -> Offset:
    """In 2025 every sum has 32 bits. ROCm/aiter#2151 and #2189 widened them object by object, and missed some."""
    if kernel.version == 2025:
        return summed_in_32_bits
    if stage == "dot_do_o":
        return summed_in_32_bits if kernel.arch == "gfx942" else _wide_batch
    if stage == "convert_dq":
        older = kernel.atomic_bits == 16 or (kernel.arch, kernel.hdim_q, kernel.group) == ("gfx942", 128, False)
        return _wide_batch if older else _wide_sum
    if name in _still_32_bits(kernel):
        return summed_in_32_bits
    if name in ("dk", "dv") and kernel.paired and not kernel.native:
        return _lost_carry
    return _wide_sum if name == "dq_acc" and kernel.atomic_bits == 32 else _wide_batch


def _still_32_bits(kernel: BackwardObject) -> tuple[str, ...]:
    inputs, outputs = ("q", "k", "v", "do"), ("dk", "dv", "dq", "dq_acc")
    if kernel.pads_lengths:
        return inputs + outputs if (kernel.arch, kernel.mask) == ("gfx950", "window") else ()
    if kernel.hdim_q == 64:
        return inputs + outputs if kernel.paired else ()
    return outputs if kernel.atomic_bits == 32 or (kernel.pads_hdim and kernel.paired) else inputs + outputs
