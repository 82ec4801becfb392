"""The tensors of paged KV in memory: the pools, which know who owns each slot, and the table of pages."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.space import AddressSpace, Allocation
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.paging import POOL_AXES, UsedSlots
from fmha_ref.problem.pools import describe_slot
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes
from fmha_ref.tiles.tensors import AttentionTensor

TABLE = "block_table"  # [batch, entries]
PACKED_TABLE = "kv_page_indices"  # each sequence's own entries, back to back
WRAP = 2**31  # an offset that overflows 32 bits, with or without a sign, is short by a multiple of this


def vectorised_pool(
    problem: Problem, name: str, dtype: DTypeLike, axis: str, width: int, order: Sequence[str]
) -> Layout:
    """A pool whose `slot` or `column` axis is cut into groups of `width`, which `slot_group` or `column_group` counts.

    vLLM's K of [pages, heads, dim / x, page_size, x] has the order page, head, column_group, slot, column.
    """
    extents: dict[str, int] = {}
    for each, extent in zip(POOL_AXES, logical_shapes(problem)[name], strict=True):
        if each == axis and extent % width:
            raise NotModelled(f"this kernel keeps the {axis}s of {name} in groups of {width}, but there are {extent}")
        extents |= {f"{axis}_group": extent // width, axis: width} if each == axis else {each: extent}
    axes = tuple(extents)
    shape = tuple(extents.values())
    return Layout(name, np.dtype(dtype), Role.INPUT, axes, shape, dense_strides(axes, shape, order))


def table_layout(problem: Problem, name: str = TABLE) -> Layout:
    """The table of pages, as `TABLE` or as `PACKED_TABLE`."""
    shape = _table_values(problem, name).shape
    axes = ("batch", "entry")[-len(shape) :]
    return Layout(name, np.dtype(np.int32), Role.INPUT, axes, shape, dense_strides(axes, shape))


def _table_values(problem: Problem, name: str) -> np.ndarray:
    paging = problem.paging
    assert paging
    if name == TABLE:
        return paging.table
    return np.concatenate([paging.own_pages(batch, length) for batch, length in enumerate(problem.seqlens_k)])


class Pool(AttentionTensor):
    """K or V as pages. An index has `page`, `slot`, `head` and `column`, however the layout divides them."""

    def __init__(self, layout: Layout, allocation: Allocation, problem: Problem) -> None:
        super().__init__(layout, allocation, problem)
        assert problem.paging
        self.paging = problem.paging
        self.wraps = range(WRAP, allocation.size + WRAP, WRAP) if allocation.size > WRAP else range(0)
        self._used_slots: dict[int, UsedSlots] = {}

    def offsets(self, pages: np.ndarray | int, slots: np.ndarray | int, kv_head: np.ndarray | int) -> np.ndarray:
        """Where the rows in these slots start, in bytes from the pool's base."""
        layout = self.layout
        elements = (
            pages * layout.stride("page") + self._along("slot", np.asarray(slots)) + kv_head * layout.stride("head")
        )
        return elements * self.itemsize

    @cached_property
    def column_offsets(self) -> np.ndarray:
        """Where each column lies, in bytes from the start of its row."""
        count = self.layout.extent("column_group") * self.layout.extent("column")
        return self.offsets_of_columns(np.arange(count))

    def offsets_of_columns(self, columns: np.ndarray) -> np.ndarray:
        """The same for any columns, also beyond the last."""
        return self._along("column", columns) * self.itemsize

    @property
    def run_of_columns(self) -> int:
        """How many columns lie side by side."""
        return self.layout.extent("column") if self.layout.stride("column") == 1 else 1

    def _along(self, axis: str, positions: np.ndarray) -> np.ndarray:
        if f"{axis}_group" not in self.layout.axes:
            return positions * self.layout.stride(axis)
        groups, within = np.divmod(positions, self.layout.extent(axis))
        return groups * self.layout.stride(f"{axis}_group") + within * self.layout.stride(axis)

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, Index]:
        """Which addresses hold a key of some sequence, and their indices. Outside the pool, the page is -1."""
        is_element, index = Tensor.locate(self, addresses)
        for axis in ("slot", "column"):
            index[axis] = index[axis] + index.pop(f"{axis}_group", 0) * self.layout.extent(axis)
        index["page"] = np.where(is_element, index["page"], -1)
        return index["slot"] < self.problem.used_slots.of(index["page"]), index

    def owns(self, index: Index, head: int, batch: int) -> np.ndarray:
        """Which of some elements are keys that a query head of one sequence attends to."""
        return (index["head"] == head // self.problem.group) & (index["slot"] < self._used(index, batch))

    def pads(self, index: Index, head: int, batch: int, width: int = 0) -> np.ndarray:
        """Which lie in the slots of its last page that follow its keys, or in the `width` columns of its tiles."""
        kv_head = head // self.problem.group
        used = self._used(index, batch)
        is_padding = (index["head"] == kv_head) & (used > 0) & (index["slot"] >= used)
        hdim = len(self.column_offsets)
        if width > hdim:
            from_head = self.offsets(0, index["slot"], index["head"] - kv_head) // self.itemsize + index["column"]
            column = from_head % max(self.layout.stride("slot"), 1)
            is_padding |= (used > 0) & (from_head >= 0) & (column >= hdim) & (column < width)
        return is_padding

    def _used(self, index: Index, batch: int) -> np.ndarray:
        if batch >= self.problem.batch:  # a grid may be larger than the batch
            return np.zeros_like(index["page"])
        if batch not in self._used_slots:
            self._used_slots[batch] = self.paging.used_slots({batch: self.problem.seqlens_k[batch]})
        return self._used_slots[batch].of(index["page"])

    def is_one_run(self, ends: Index, steps: np.ndarray) -> np.ndarray:
        """Whether all that lies between two elements has the owner of both. It has, within one run of columns."""
        in_one_row = np.logical_and.reduce([ends[axis][0] == ends[axis][1] for axis in ("page", "slot", "head")])
        return in_one_row & (ends["column"][1] - ends["column"][0] == steps) & (steps < self.run_of_columns)

    def describe_place(self, address: int, space: AddressSpace) -> str | None:
        """The slot at an address, and whose key it holds."""
        _, index = self.locate(np.array([address]))
        page, slot, head, column = (int(index[axis][0]) for axis in POOL_AXES)
        if page >= 0:
            return describe_slot(self.problem, self.name, page, slot, head, column)
        place = super().describe_place(address, space)
        if self.allocation.base <= address < self.allocation.end:
            return place
        page = (address - self.allocation.base) // max(self.layout.stride("page") * self.itemsize, 1)
        return f"page {page}, outside the pool of {self.paging.pages} pages: {place}"


class PageTable(AttentionTensor):
    """The table of pages. It belongs to the problem, so it has its values even in a walk of addresses alone."""

    def __init__(self, layout: Layout, allocation: Allocation, problem: Problem) -> None:
        super().__init__(layout, allocation, problem)
        assert problem.paging
        self.counts = np.array([problem.paging.entries(length) for length in problem.seqlens_k])  # of own entries
        self.starts = np.cumsum([0, *self.counts])  # of each sequence, in a packed table
        self.array[...] = _table_values(problem, self.name)

    def addresses(self, batch: int, entries: np.ndarray) -> np.ndarray:
        """Where some entries of a sequence would lie, whether or not it has so many."""
        first = batch * self.layout.stride("batch") if self.name == TABLE else self.starts[batch]
        return self.allocation.base + (first + entries * self.layout.stride("entry")) * self.itemsize

    def release(self) -> None:
        """The report needs the table, so it stays."""

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, Index]:
        """Which addresses hold an entry, and its sequence and its number in that."""
        held, index = Tensor.locate(self, addresses)
        if self.name == PACKED_TABLE:
            batch = (np.searchsorted(self.starts, index["entry"], "right") - 1).clip(0, self.problem.batch - 1)
            index = {"batch": batch, "entry": index["entry"] - self.starts[batch]}
        index["batch"] = np.where(held, index["batch"], -1)
        return held, index

    def owns(self, index: Index, head: int, batch: int) -> np.ndarray:
        """Which of some entries are those of a sequence's keys."""
        return self._in_row(index, batch) & (index["entry"] < self.counts[batch % self.problem.batch])

    def pads(self, index: Index, head: int, batch: int) -> np.ndarray:
        """Which follow those in the same row."""
        return self._in_row(index, batch) & ~self.owns(index, head, batch)

    def _in_row(self, index: Index, batch: int) -> np.ndarray:
        is_shared = self.name == TABLE and not self.layout.stride("batch")
        return index["batch"] == (0 if is_shared else batch)

    def is_one_run(self, ends: Index, steps: np.ndarray) -> np.ndarray:
        """Whether two entries of one sequence lie this far apart."""
        return ends["entry"][1] - ends["entry"][0] == steps

    def describe_place(self, address: int, space: AddressSpace) -> str | None:
        """The entry at an address, or how far past the table it lies."""
        held, index = self.locate(np.array([address]))
        if not held[0]:
            return Tensor.describe_place(self, address, space)
        return f"{self.name}, at entry {index['entry'][0]} of sequence {index['batch'][0]}"
