"""Heads of equal lengths, indexed together, so that a problem of many small heads costs no Python for each."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fmha_ref.problem.blocks import BLOCK_ELEMENTS, spans
from fmha_ref.problem.paging import POOLS
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import KEY_SIDE, axis_names, row_range

Head = tuple[Sequence, int]  # a sequence and a query head
KindOfHead = Callable[[Sequence, int], Hashable]  # tells apart heads that have the same lengths


def one_kind(sequence: Sequence, head: int) -> None:
    """The `KindOfHead` of a kernel that treats all heads alike."""


@dataclass(frozen=True, eq=False)
class HeadBatch:
    """Some query heads whose sequences all have the same `seqlen_q` and the same `seqlen_k`."""

    problem: Problem
    slices: list[Head]

    def __len__(self) -> int:
        return len(self.slices)

    @property
    def sequence(self) -> Sequence:
        """The first head's sequence. Its lengths are those of all."""
        return self.slices[0][0]

    @cached_property
    def batches(self) -> np.ndarray:
        """Each one's batch entry."""
        return np.array([sequence.batch for sequence, _ in self.slices])

    @cached_property
    def heads(self) -> np.ndarray:
        """Each one's query head."""
        return np.array([head for _, head in self.slices])

    def length(self, name: str) -> int:
        """How many rows each has in a tensor."""
        rows = row_range(self.problem, name, self.sequence)
        return rows.stop - rows.start

    def places(self, name: str) -> list[tuple[int, int]]:
        """Each one's batch entry, and its position on the head axis of q or k, whichever the tensor is like."""
        step = self.problem.group if name in KEY_SIDE else 1
        return [(sequence.batch, head // step) for sequence, head in self.slices]

    def index(self, name: str, shape: tuple[int, ...], rows: slice | np.ndarray) -> tuple[np.ndarray, ...]:
        """As `head_of`, for some rows of all these heads. It gives [heads, rows] or [heads, rows, columns]."""
        axes = [axis for axis in axis_names(name, self.problem.varlen) if axis != "column"]
        extent = dict(zip(axes, shape, strict=False))
        index = {
            "batch": self.batches[:, None] % extent.get("batch", 1),
            "head": self.heads[:, None] * extent["head"] // self.problem.heads,
            "row": self._first_rows(name)[:, None] + _numbers(rows),
        }
        return tuple(index[axis] for axis in axes)

    def take(self, name: str, tensor: np.ndarray, rows: slice | np.ndarray) -> np.ndarray:
        """A copy of these rows of each head."""
        if self.problem.paging and name in POOLS:
            kv_heads = self.heads[:, None] // self.problem.group
            return self.problem.paging.gather(name, tensor, self.batches[:, None], _numbers(rows), kv_heads)
        return tensor[self.index(name, tensor.shape, rows)]

    def _first_rows(self, name: str) -> np.ndarray:
        if not self.problem.varlen:
            return np.zeros(1, np.int64)
        return np.array([row_range(self.problem, name, sequence).start for sequence, _ in self.slices])


def _numbers(rows: slice | np.ndarray) -> np.ndarray:
    return np.arange(rows.start, rows.stop) if isinstance(rows, slice) else rows


def by_lengths(heads: Iterable[Head], kind: KindOfHead = one_kind) -> list[list[Head]]:
    """The heads, in sets whose sequences have the same lengths, and that are of one `kind`."""
    sets = defaultdict(list)
    for sequence, head in heads:
        sets[sequence.seqlen_q, sequence.seqlen_k, kind(sequence, head)].append((sequence, head))
    return list(sets.values())


def head_blocks(problem: Problem, heads: Iterable[Head], name: str, columns: int) -> Iterator[tuple[HeadBatch, slice]]:
    """All rows of these heads in a tensor, in blocks: many small heads at a time, or some rows of a large one."""
    most_rows = max(BLOCK_ELEMENTS // max(columns, 1), 1)
    for alike in by_lengths(heads):
        length = HeadBatch(problem, alike).length(name)
        for some in spans(0, len(alike), max(most_rows // max(length, 1), 1)):
            batch = HeadBatch(problem, alike[some])
            for rows in spans(0, length, most_rows):
                yield batch, rows
