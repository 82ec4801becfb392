"""Blocks: the smallest parts of the outputs that can be computed alone, without running the whole kernel."""

from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, KEY_SIDE, head_of, round_up
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT

# The outputs fall into three sides: the forward's, and in the backward those with a row for each query or each key.
Side = Literal["forward", "queries", "keys"]
OUTPUTS_OF: dict[Side, tuple[str, ...]] = {
    "forward": FORWARD_OUTPUTS,
    "queries": ("d", *ORDER_DEPENDENT),
    "keys": ("dv", "dk"),
}
SIDE_OF = {name: side for side, names in OUTPUTS_OF.items() for name in names}
_QUERY_ROWS = 64  # of a block of dQ: a smaller one would spend its time on packing K and V


class Block(NamedTuple):
    """Rows [start, stop) of one head. On the side of the keys, `head` is the first query head of a KV head."""

    side: Side
    sequence: Sequence
    head: int
    start: int
    stop: int

    @property
    def direction(self) -> Direction:
        """The pass that computes it."""
        return "forward" if self.side == "forward" else "backward"

    def heads(self, problem: Problem) -> range:
        """The query heads that add to it."""
        return range(self.head, self.head + (problem.group if self.side == "keys" else 1))

    def scores(self, problem: Problem) -> int:
        """How many scores it depends on without a mask, which measures the cost of a replay."""
        across = self.sequence.seqlen_q if self.side == "keys" else self.sequence.seqlen_k
        return (self.stop - self.start) * across * len(self.heads(problem))

    def of(self, problem: Problem, name: str, tensor: np.ndarray) -> np.ndarray:
        """A view of its rows in the tensor `name`, or in an array of that shape."""
        return head_of(problem, name, tensor, self.sequence, self.head)[self.start : self.stop]


def tile_height(kernel: Kernel, side: Side) -> int:
    """How many rows of this side's outputs one tile of the kernel covers."""
    if side == "forward":
        return kernel.forward.tile.block_m
    return kernel.backward.tile.block_n if side == "keys" else kernel.backward.tile.block_m


def height_of(kernel: Kernel, side: Side) -> int:
    """How many rows a block has."""
    height = tile_height(kernel, side)
    return round_up(_QUERY_ROWS, height) if side == "queries" else height


def block_at(kernel: Kernel, side: Side, sequence: Sequence, head: int, row: int) -> Block:
    """The block that holds this row, or this key."""
    height = height_of(kernel, side)
    length = sequence.seqlen_k if side == "keys" else sequence.seqlen_q
    start = row // height * height
    return Block(side, sequence, head, start, min(start + height, length))


def heads_of(case: Case, name: str) -> list[tuple[Sequence, int]]:
    """Each selected head of a tensor once, as a sequence and a query head."""
    step = case.problem.group if name in KEY_SIDE else 1
    return [(sequence, head) for sequence, head in case.selection.slices(case.problem) if head % step == 0]


def score_total(case: Case) -> int:
    """How many scores the selected heads have without a mask, which measures the cost of a whole run."""
    return sum(sequence.seqlen_q * sequence.seqlen_k for sequence, _ in case.selection.slices(case.problem))


def differing_blocks(comparison: Comparison, name: str, wrong: np.ndarray | None = None) -> list[Block]:
    """The blocks of an output that hold `wrong` elements, worst first. By default, those are the unexplained ones.

    A block's error is the sum of its squared differences, each relative to the largest value of its row.
    """
    wrong = comparison.tensors[name].wrong if wrong is None else wrong
    if wrong is None:
        return []
    problem = comparison.case.problem
    height = height_of(comparison.resolved, SIDE_OF[name])
    errors = {}
    for sequence, head in heads_of(comparison.case, name):
        mask = head_matrix(problem, name, wrong, sequence, head)
        rows = np.flatnonzero(mask.any(axis=1))
        got = widen(head_matrix(problem, name, comparison.got[name], sequence, head)[rows])
        expected = widen(head_matrix(problem, name, comparison.expected[name], sequence, head)[rows])
        with np.errstate(all="ignore"):
            largest = np.maximum(abs(got), abs(expected)).max(axis=1, keepdims=True, initial=1e-38)
            relative = np.where(mask[rows], (got - expected) / largest, 0)
        totals = np.bincount(rows // height, np.nan_to_num(np.square(relative).sum(axis=1), nan=1e9, posinf=1e9))
        for index in np.unique(rows // height).tolist():
            errors[block_at(comparison.resolved, SIDE_OF[name], sequence, head, index * height)] = totals[index]
    return sorted(errors, key=lambda block: -errors[block])


def head_matrix(problem: Problem, name: str, tensor: np.ndarray, sequence: Sequence, head: int) -> np.ndarray:
    """A view of one head of a tensor, as [rows, columns]."""
    return as_matrix(head_of(problem, name, tensor, sequence, head))


def as_matrix(part: np.ndarray) -> np.ndarray:
    """Give LSE or D an axis of one column, so that it can be treated as the other outputs are."""
    return part[:, None] if part.ndim == 1 else part
