"""A tensor of attention in memory: which rows a head of a sequence owns, and who owns the element at an address."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from fmha_ref.atomics.layout import Layout, Matrix
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.space import Allocation
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, ceil_div, row_range
from fmha_ref.tiles.batch import Heads

Numbers = Any  # an int, or an int64 array with one for each of many heads


class Term(NamedTuple):
    """One product in the offset of a slice: position x stride, in elements."""

    position: int
    stride: int


@dataclass(slots=True)
class Slice(Matrix):
    """One head of one sequence: the matrix that a workgroup means to address."""

    batch: int
    head: int  # along the tensor's own axis, so a KV head in K and V
    split: int
    terms: dict[str, Term]  # of `offset`, by axis; in group mode "batch" is the sequence's first row

    def with_strides(self, strides: Mapping[str, int]) -> "Slice":
        """The slice that a kernel reaches if it takes some axes to have these strides."""
        terms = {axis: Term(term.position, strides.get(axis, term.stride)) for axis, term in self.terms.items()}
        return replace(self, terms=terms, offset=sum(position * stride for position, stride in terms.values()))


@dataclass(frozen=True)
class RaggedLayout(Layout):
    """Sequences lie back to back, each as [heads, splits, rows, columns]. Strides alone cannot say that."""

    splits: tuple[int, ...] = ()  # of each sequence

    def with_strides(self, strides: tuple[int, ...]) -> Self:
        """The user's strides make it an ordinary layout."""
        return replace(super().with_strides(strides), splits=())


class AttentionTensor(Tensor):
    """A tensor whose axes are among split, batch, row, head and column. Only a bystander has others."""

    def __init__(self, layout: Layout, allocation: Allocation, problem: Problem) -> None:
        super().__init__(layout, allocation)
        self.problem = problem

    def _span(self, sequence: Sequence) -> range:
        """A sequence's part of the row axis, as the layout counts it: in bytes where each holds two rows."""
        rows = row_range(self.problem, self.name, sequence)
        if self.layout.packed and self.layout.column_major:
            return range(rows.start // 2, ceil_div(rows.stop, 2))
        return range(rows.start, rows.stop)

    def slice(self, sequence: Sequence, head: int, split: int = 0) -> Slice:
        """What query head `head` of a sequence owns here."""
        return self._slice(sequence, sequence.batch, self._span(sequence).start, head, split)

    def slices(self, heads: Heads, split: int = 0) -> Slice:
        """The same for many heads. What differs between them is an array."""
        batches, numbers = heads.positions
        first_rows = [self._span(sequence).start for sequence, _ in heads.members] if self.problem.varlen else 0
        return self._slice(heads.sequence, batches, np.array(first_rows), numbers, split)

    def _slice(self, sequence: Sequence, batch: Numbers, first_row: Numbers, head: Numbers, split: int) -> Slice:
        layout = self.layout
        span = self._span(sequence)
        rows = span.stop - span.start
        columns = sequence.seqlen_k if self.name in ("bias", "dbias") else layout.extent("column")
        if layout.column_major:
            rows, columns = columns, rows
        stride = layout.stride("column" if layout.column_major else "row")

        head = head * layout.extent("head") // self.problem.heads
        first, head_stride, split_stride = self._steps(batch, first_row)
        terms = {"batch": first, "head": Term(head, head_stride), "split": Term(split, split_stride)}
        offset = first.position * first.stride + head * head_stride + split * split_stride
        return Slice(offset, rows, columns, stride, batch, head, split, terms)

    def _steps(self, batch: Numbers, first_row: Numbers) -> tuple[Term, Numbers, Numbers]:
        """Where a sequence starts, and the strides of its heads and of its splits."""
        layout = self.layout
        if self.problem.varlen and "batch" not in layout.axes:
            first = Term(first_row, layout.stride("row"))
        else:
            first = Term(batch % layout.extent("batch"), layout.stride("batch"))
        return first, layout.stride("head"), layout.stride("split")

    def required(self, heads: Iterable[tuple[Sequence, int]]) -> list[Slice]:
        """What these heads have to store in an output. The forward skips sequences of up to `min_seqlen_q` rows."""
        longest_skipped = self.problem.min_seqlen_q if self.name in FORWARD_OUTPUTS else 0
        return [self.slice(sequence, head) for sequence, head in heads if not 0 < sequence.seqlen_q <= longest_skipped]

    @cached_property
    def gapless(self) -> bool:
        """Whether every byte of the allocation belongs to one element of some sequence."""
        return "padded_varlen" not in self.problem.features and super().gapless

    def locate(self, addresses: np.ndarray) -> tuple[np.ndarray, Index]:
        """Which addresses hold an element of some sequence, and its index. That has a batch in group mode too."""
        problem = self.problem
        held, index = super().locate(addresses)
        if self.name == "dq_acc" and "batch" in self.layout.axes:  # a sequence's slot may be longer than it is
            held &= index["row"] < np.take(problem.seqlens_q, index["batch"], mode="clip")
        elif problem.varlen and "row" in index:
            spans = [self._span(sequence) for sequence in problem.sequences]
            index["batch"] = np.searchsorted([span.start for span in spans], index["row"], "right") - 1
            held &= index["row"] < np.take([span.stop for span in spans], index["batch"])
        return held, index

    def owns(self, index: Index, head: int, batch: int) -> np.ndarray | bool:
        """Which of some elements belong to a query head of one sequence. A broadcast axis belongs to all."""
        layout = self.layout
        owned: np.ndarray | bool = True
        if "head" in index and (layout.stride("head") or self.problem.varlen):
            owned = index["head"] == head * layout.extent("head") // self.problem.heads
        broadcast = "batch" in layout.axes and layout.stride("batch") == 0
        if "batch" in index and not broadcast and (layout.extent("batch") > 1 or self.problem.varlen):
            owned = owned & (index["batch"] == batch)
        return owned

    def pads(self, index: Index, head: int, batch: int) -> np.ndarray | bool:
        """Which are padding that it may load. Only the tensors of paged KV have any."""
        return False


class RaggedTensor(AttentionTensor):
    """A tensor that has a `RaggedLayout`."""

    def __init__(self, layout: RaggedLayout, allocation: Allocation, problem: Problem) -> None:
        super().__init__(layout, allocation, problem)
        self._splits = layout.splits
        self._rows = np.diff(problem.starts_q or ())  # of each sequence, with the gap that follows it
        sizes = self._rows * layout.splits * layout.extent("head") * layout.stride("row")
        self._starts = np.cumsum([0, *sizes])  # of each sequence, in elements
        self._sequences = np.stack([self._starts[:-1], self._rows, layout.splits])

    @cached_property
    def gapless(self) -> bool:
        """See `AttentionTensor`."""
        filled = self._starts[-1] * self.itemsize == self.allocation.size
        return "padded_varlen" not in self.problem.features and bool(filled)

    def _steps(self, batch: Numbers, first_row: Numbers) -> tuple[Term, Numbers, Numbers]:
        of_sequence = self._sequences[:, batch]
        start, rows, splits = of_sequence if of_sequence.ndim > 1 else of_sequence.tolist()
        split_stride = rows * self.layout.stride("row")
        return Term(1, start), splits * split_stride, split_stride

    def _unravel(self, offsets: np.ndarray) -> tuple[np.ndarray, Index]:
        batch = np.clip(np.searchsorted(self._starts, offsets, "right") - 1, 0, self.problem.batch - 1)
        rest, column = np.divmod(offsets - self._starts[batch], self.layout.stride("row"))
        rest, row = np.divmod(rest, np.maximum(self._rows, 1)[batch])
        head, split = np.divmod(rest, np.maximum(self._splits, 1)[batch])
        row += np.take(self.problem.starts_q or (), batch)
        return offsets < self._starts[-1], {"split": split, "head": head, "row": row, "column": column}
