"""How a kernel forms the addresses of one head of a tensor. This is the model's only address arithmetic.

A `Guard` states the kernel's habits, right or wrong. An `Operand` applies them to a tensor, and gives the view through
which a workgroup loads and writes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.guards import U32, Checks
from fmha_ref.atomics.memory import Index
from fmha_ref.atomics.view import Descriptor, View
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.tensors import AttentionMemory, AttentionTensor, Slice


def last_element(slice_: Slice) -> int:
    """A buffer bound, in elements from the slice's base, that ends with its last element."""
    return (slice_.rows - 1) * slice_.stride + slice_.columns if slice_.rows and slice_.columns else 0


def last_row(slice_: Slice) -> int:
    """A buffer bound that includes the gap after the last row."""
    return slice_.rows * slice_.stride


def wide(slice_: Slice, itemsize: int) -> int:
    """A slice's offset from its tensor, in bytes, computed in 64 bits."""
    return slice_.offset * itemsize


def int32_strides(slice_: Slice, itemsize: int) -> int:
    """The same offset from 64-bit products of strides that were passed as int32."""
    return sum(position * ((stride + 2**31) % U32 - 2**31) for position, stride in slice_.terms.values()) * itemsize


def summed_in_32_bits(slice_: Slice, itemsize: int) -> int:
    """The same offset, computed in 32 bits."""
    return slice_.offset * itemsize % U32


@dataclass(frozen=True, kw_only=True)
class Guard(Checks):
    """How one stage addresses one tensor, and what stops an access that runs past the end of a head."""

    bound: Callable[[Slice], int] | None = last_element  # None is a raw pointer
    offset: Callable[[Slice, int], int] = wide
    strides_of: str | None = None  # the kernel uses this other tensor's strides
    assumed: tuple[tuple[str, int], ...] = ()  # by axis, strides in elements that it uses in place of the true ones
    batch_from: str | None = None  # the assumed batch stride is computed from this other tensor's
    spans_splits: bool = False  # one descriptor covers all splits, so the split's offset is part of the lane's
    needs_work: bool = False  # a workgroup whose tile the mask hides whole returns before this load
    lookahead: int = 0  # rows that are prefetched beyond those used
    spills: bool = False  # by design, columns of padding fall on the head's next row; that is reported as padding


PREDICATED = Guard(rows=True, columns=True, bound=None)
RAW = Guard(bound=None)


class Operand(NamedTuple):
    """A tensor as one stage addresses it."""

    memory: AttentionMemory
    name: str
    guard: Guard

    def view(
        self, sequence: Sequence, head: int, split: int = 0, splits: int = 1, origin: int = 0, bound: int | None = None
    ) -> "OperandView":
        """The view of query head `head` of a sequence, in one of a workspace's `splits`.

        `origin` is the row from which the kernel counts a swizzle's blocks. `bound`, in elements, replaces the guard's.
        """
        memory, name, guard = self
        tensor = memory[name]
        size = tensor.itemsize
        meant = used = tensor.slice(sequence, head, split)
        if guard.strides_of or guard.spans_splits:
            used = memory[guard.strides_of or name].slice(sequence, head, 0 if guard.spans_splits else split)
        if guard.assumed:
            used = used.with_strides(dict(guard.assumed))
        split_bytes = used.terms["split"].stride * size if guard.spans_splits else 0
        num_records = None
        if guard.bound:
            elements = guard.bound(used) if bound is None else bound
            num_records = elements * size + (splits - 1) * split_bytes
        offset = guard.offset(used, size)
        descriptor = Descriptor(
            base=tensor.allocation.base + offset,
            skip=split * split_bytes,
            stride=used.stride * size,
            num_records=num_records,
            origin=origin,
            base_wrapped=offset != used.offset * size,
        )
        return OperandView(self, head, meant, descriptor)


class OperandView(View):
    """The view of one head of an operand."""

    tensor: AttentionTensor

    def __init__(self, operand: Operand, head: int, meant: Slice, descriptor: Descriptor) -> None:
        memory, name, guard = operand
        super().__init__(memory.space, memory[name], meant, descriptor, guard)
        self.guard = guard
        self.head = head  # the query head
        self.slice = meant
        self.exists = meant.split < self.tensor.layout.extent("split")

    def owns(self, index: Index) -> np.ndarray | bool:
        """Which of some elements are in this view's batch, head and split. A broadcast axis belongs to all."""
        owned: np.ndarray | bool = True
        for axis, position in (("batch", self.slice.batch), ("head", self.slice.head), ("split", self.slice.split)):
            if axis in index and (self.tensor.layout.stride(axis) or self.tensor.problem.varlen):
                owned = owned & (index[axis] == position)
        return owned
