"""Blocks: the least parts of the outputs that can be computed alone."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, KEY_SIDE, head_of, round_up
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT

Side = Literal["forward", "queries", "keys"]
NAMES: dict[Side, tuple[str, ...]] = {
    "forward": FORWARD_OUTPUTS,
    "queries": ("d", *ORDER_DEPENDENT),
    "keys": ("dv", "dk"),
}
SIDES = {name: side for side, names in NAMES.items() for name in names}
_QUERY_ROWS = 64  # of a block of dQ: fewer would spend their time on packing K and V


class Block(NamedTuple):
    """Rows [start, stop) of one head. On the side of the keys, `head` is the first query head of a KV head."""

    side: Side
    sequence: Sequence
    head: int
    start: int
    stop: int

    @property
    def direction(self) -> Direction:
        return "forward" if self.side == "forward" else "backward"

    def heads(self, problem: Problem) -> range:
        """The query heads that add to it."""
        return range(self.head, self.head + (problem.group if self.side == "keys" else 1))

    def scores(self, problem: Problem) -> int:
        """How many it depends on, at most."""
        across = self.sequence.seqlen_q if self.side == "keys" else self.sequence.seqlen_k
        return (self.stop - self.start) * across * len(self.heads(problem))

    def of(self, problem: Problem, name: str, tensor: np.ndarray) -> np.ndarray:
        """A view of its rows in a tensor."""
        return head_of(problem, name, tensor, self.sequence, self.head)[self.start : self.stop]


def height_of(kernel: Kernel, side: Side) -> int:
    if side == "forward":
        return kernel.forward.tile.rows
    tile = kernel.backward.tile
    return tile.keys if side == "keys" else round_up(_QUERY_ROWS, tile.rows)


def block_at(kernel: Kernel, side: Side, sequence: Sequence, head: int, row: int) -> Block:
    height, length = height_of(kernel, side), sequence.seqlen_k if side == "keys" else sequence.seqlen_q
    start = row // height * height
    return Block(side, sequence, head, start, min(start + height, length))


def heads_of(case: Case, name: str) -> Iterator[tuple[Sequence, int]]:
    """Each chosen head of a tensor once, as a sequence and a query head."""
    step = case.problem.group if name in KEY_SIDE else 1
    return ((sequence, head) for sequence, head in case.selection.slices(case.problem) if head % step == 0)


def score_total(case: Case) -> int:
    return sum(sequence.seqlen_q * sequence.seqlen_k for sequence, _ in case.selection.slices(case.problem))


def differing_blocks(found: Comparison, name: str, wrong: np.ndarray | None = None) -> dict[Block, float]:
    """The blocks that hold `wrong` elements, worst first, each with its sum of (difference / its row's largest)^2."""
    problem, side, weights = found.case.problem, SIDES[name], {}
    wrong = found.tensors[name].wrong if wrong is None else wrong
    height = height_of(found.resolved, side)
    for sequence, head in heads_of(found.case, name) if wrong is not None else ():
        mask, got, expected = (
            as_matrix(head_of(problem, name, x, sequence, head))  # type: ignore[arg-type]
            for x in (wrong, found.got[name], found.expected[name])
        )
        rows = np.flatnonzero(mask.any(axis=1))
        got, expected = widen(got[rows]), widen(expected[rows])
        with np.errstate(all="ignore"):
            largest = np.maximum(abs(got), abs(expected)).max(axis=1, keepdims=True, initial=1e-38)
            relative = np.where(mask[rows], (got - expected) / largest, 0)
        totals = np.bincount(rows // height, np.nan_to_num(np.square(relative).sum(axis=1), nan=1e9, posinf=1e9))
        for index in np.unique(rows // height).tolist():
            weights[block_at(found.resolved, side, sequence, head, index * height)] = float(totals[index])
    return dict(sorted(weights.items(), key=lambda item: -item[1]))


def as_matrix(part: np.ndarray) -> np.ndarray:
    """LSE and D have one column."""
    return part[:, None] if part.ndim == 1 else part
