"""A run's tensors, placed in an address space. Nothing is backed by bytes until it is read or written."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from fmha_ref.atomics.layout import Layout, Role, Slice, Term
from fmha_ref.atomics.space import AddressSpace, Allocation, place
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div, row_range


class Tensor:
    """A layout at an address."""

    def __init__(self, layout: Layout, allocation: Allocation, problem: Problem) -> None:
        self.layout, self.allocation, self.problem = layout, allocation, problem
        self.name, self.dtype, self.itemsize = layout.name, layout.dtype, layout.dtype.itemsize

    @property
    def fits(self) -> bool:
        """The allocation holds every element."""
        return _span(self.layout) <= self.allocation.size

    @cached_property
    def array(self) -> np.ndarray:
        """The elements by logical index, sharing the allocation's bytes. A swizzle is not undone."""
        if not self.fits:
            raise BadInput(f"{self.name} needs {_span(self.layout)} bytes, but its size is {self.allocation.size}")
        strides = [stride * self.itemsize for stride in self.layout.strides]
        return np.ndarray(self.layout.shape, self.dtype, self.allocation.data, 0, strides)

    def slice(self, sequence: Sequence, head: int, split: int = 0) -> Slice:
        """What query head `head` of a sequence owns here."""
        layout = self.layout
        span = row_range(self.problem, self.name, sequence)
        if layout.packed and layout.column_major:
            span = slice(span.start // 2, ceil_div(span.stop, 2))
        rows, columns, stride = span.stop - span.start, layout.extent("column"), layout.stride("row")
        own_head = head * layout.extent("head") // self.problem.heads
        if self.name in ("bias", "dbias"):
            columns = sequence.seqlen_k
        if layout.splits_by_sequence:
            physical = self._physical_rows[sequence.batch] * stride
            first = Term(1, int(self._sequence_offsets[sequence.batch]))
            heads, splits = layout.splits_by_sequence[sequence.batch] * physical, physical
        else:
            first = Term(sequence.batch % layout.extent("batch"), layout.stride("batch"))
            first = Term(span.start, stride) if self.problem.varlen and "batch" not in layout.axes else first
            heads, splits = layout.stride("head"), layout.stride("split")
        if layout.column_major:
            rows, columns, stride = columns, rows, layout.stride("column")
        terms = {"batch": first, "head": Term(own_head, heads), "split": Term(split, splits)}
        return Slice(sequence.batch, own_head, split, terms, rows, columns, stride)

    def address(self, slice_: Slice) -> int:
        return self.allocation.base + slice_.offset * self.itemsize

    @cached_property
    def _physical_rows(self) -> list[int]:
        return np.diff(self.problem.starts_q or ()).tolist()

    @cached_property
    def _sequence_offsets(self) -> np.ndarray:
        sizes = np.multiply(self._physical_rows, self.layout.splits_by_sequence or ())
        return np.cumsum([0, *sizes]) * self.layout.extent("head") * self.layout.stride("row")

    @cached_property
    def gapless(self) -> bool:
        """Every byte of the allocation belongs to one element."""
        layout = self.layout
        if "padded_varlen" in self.problem.features or layout.stride("row") < 1:
            return False
        if layout.splits_by_sequence:
            return self._sequence_offsets[-1] * self.itemsize == self.allocation.size
        return math.prod(layout.shape) * self.itemsize == _span(layout) == self.allocation.size

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Which addresses hold an element, and its index along each axis (with the batch, also in group mode)."""
        layout = self.layout
        rest = (np.asarray(addresses, np.int64) - self.allocation.base) // self.itemsize
        held, index = (rest >= 0) & (rest < self.allocation.size // self.itemsize), {}
        if layout.splits_by_sequence:
            held &= rest < self._sequence_offsets[-1]
            batch = np.clip(np.searchsorted(self._sequence_offsets, rest, "right") - 1, 0, self.problem.batch - 1)
            rest, index["column"] = np.divmod(rest - self._sequence_offsets[batch], layout.stride("row"))
            rest, row = np.divmod(rest, np.maximum(self._physical_rows, 1)[batch])
            index["head"], index["split"] = np.divmod(rest, np.maximum(layout.splits_by_sequence, 1)[batch])
            index["row"], rest = row + np.take(self.problem.starts_q or (), batch), rest * 0
        else:
            for stride, extent, axis in sorted(zip(layout.strides, layout.shape, layout.axes, strict=True))[::-1]:
                index[axis], rest = np.divmod(rest, stride) if stride and extent > 1 else (rest * 0, rest)
        if swizzle := layout.swizzle:
            inner, width = index["row"] % swizzle.rows, swizzle.index.shape[1]
            logical = np.argsort(swizzle.index, None).take(inner * width + index["column"], mode="clip")
            index["row"], index["column"] = index["row"] - inner + logical // width, logical % width
        for axis, extent in zip(layout.axes, layout.shape, strict=True):
            held &= index[axis] < extent
        if self.name == "dq_acc" and "batch" in layout.axes:  # a sequence's slot may be longer than it is
            held &= index["row"] < np.take(self.problem.seqlens_q, index["batch"], mode="clip")
        elif self.problem.varlen and "row" in index:
            spans = [row_range(self.problem, self.name, sequence) for sequence in self.problem.sequences]
            index["batch"] = np.searchsorted([span.start for span in spans], index["row"], "right") - 1
            held &= index["row"] < np.take([span.stop for span in spans], index["batch"])
        return held & (rest == 0), index


class Memory:
    """Tensors by name, each in an allocation of its own, placed as the user asks."""

    def __init__(self, problem: Problem, layouts: Iterable[Layout], placement: Placement) -> None:
        placed = {layout.name: _with_strides(layout, placement[layout.name]) for layout in layouts}
        sizes = {name: _size(layout, placement[name]) for name, layout in placed.items()}
        bases = place(sizes, placement)
        self.problem, self.tensors = problem, {}
        for name, layout in placed.items():
            fill = 0 if layout.role is Role.ZEROED else placement.fill
            self.tensors[name] = Tensor(layout, Allocation(name, bases[name], sizes[name], fill), problem)
        self.space = AddressSpace([tensor.allocation for tensor in self.tensors.values()], placement.fill)

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name]

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def release(self) -> None:
        """Let go of the bytes. The addresses stay, for the report."""
        for tensor in self.tensors.values():
            vars(tensor).pop("array", None)
            vars(tensor.allocation).pop("data", None)


def _with_strides(layout: Layout, place: Place) -> Layout:
    if place.strides is None:
        return layout
    strides, name = place.strides, layout.name
    if "split" in layout.axes and layout.extent("split") == 1 and len(strides) == len(layout.axes) - 1:
        strides = (0, *strides)
    if len(strides) != len(layout.axes):
        raise BadInput(f"{name} has the axes {', '.join(layout.axes)}, but {len(strides)} strides are given")
    inner = "row" if layout.column_major or "column" not in layout.axes else "column"
    if layout.packed:
        if any(stride % 2 for axis, stride in zip(layout.axes, strides, strict=True) if axis != inner):
            raise BadInput(f"{name} holds two elements in a byte, so its strides must be even, not {list(strides)}")
        strides = tuple(ceil_div(stride, 2) for stride in strides)
    usual, layout = layout, replace(layout, strides=strides, size=None, splits_by_sequence=None)
    if layout.stride(inner) != 1 and layout.extent(inner) > 1:
        raise BadInput(f"this kernel needs the {inner} axis of {name} contiguous, but its strides are {list(strides)}")
    if layout.swizzle and layout.stride("row") != usual.stride("row"):
        raise BadInput(
            f"this kernel permutes blocks of rows of {name}, so its row stride must be {usual.stride('row')}"
        )
    return layout


def _span(layout: Layout) -> int:
    if layout.size is not None or 0 in layout.shape:
        return (layout.size or 0) * layout.dtype.itemsize
    last = sum((extent - 1) * stride for extent, stride in zip(layout.shape, layout.strides, strict=True))
    return (last + 1) * layout.dtype.itemsize


def _size(layout: Layout, place: Place) -> int:
    """A workspace, or dK and dV under GQA, may be smaller than the strides span: a caller's fault worth reproducing."""
    size = _span(layout) if place.size is None else place.size
    if size < _span(layout) and not (layout.scratch or layout.per_query_head):
        raise BadInput(f"{layout.name} spans {_span(layout)} bytes with its strides, but its size is given as {size}")
    if size >= 2**60:
        raise BadInput(f"{layout.name} spans {size} bytes; the limit is 2^60")
    return size
