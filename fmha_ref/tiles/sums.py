"""Orders of float32 sums, as data.

A tree is an index, or a tuple of trees that are added from left to right: (0, 1, (2, 3)) is (x0 + x1) + (x2 + x3).
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import TypeAlias

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import SIGN, flush_below, fma, from_bits
from fmha_ref.arith.vector import one_lane
from fmha_ref.problem.errors import NotModelled
from fmha_ref.tiles import lane_steps

_PUSH, _ADD, _JOIN, _FUSED_CARRY, _CARRY, _STORE = range(6)
_STACK = 16  # partial sums that a row sum may hold at once
_fused_carry = one_lane(lane_steps.fused_carry, np.float32)
_unfused_carry = one_lane(lane_steps.unfused_carry, np.float32)


@dataclass(frozen=True)
class Carry:
    """`tree` plus the rescaled running sum of its lane: fma(alpha, l, tree), or alpha * l + tree."""

    tree: "Tree"
    fused: bool = True


Tree: TypeAlias = "int | Carry | tuple[Tree, ...]"


def butterfly(lanes: Sequence[Tree]) -> Tree:
    """A shuffle reduction: lane i takes lane i + n/2, and so on in the first half."""
    half = len(lanes) // 2
    return butterfly(list(zip(lanes[:half], lanes[half:], strict=True))) if half else lanes[0]


def pairwise_tree(terms: Sequence[Tree]) -> Tree:
    """Neighbours first: ((0, 1), (2, 3))."""
    half = len(terms) // 2
    return (pairwise_tree(terms[:half]), pairwise_tree(terms[half:])) if half else terms[0]


def renumbered(tree: Tree, index: Callable[[int], int]) -> Tree:
    """The same order of adds over other terms."""
    if isinstance(tree, Carry):
        return Carry(renumbered(tree.tree, index), tree.fused)
    return tuple(renumbered(branch, index) for branch in tree) if isinstance(tree, tuple) else index(tree)


def flushed(x: np.ndarray, ftz: np.float32) -> np.ndarray:
    """`flush_below` for short arrays."""
    return np.where(abs(x) < ftz, np.copysign(np.float32(0), x), x) if ftz else x


def add_tree(tree: Tree, terms: np.ndarray, ftz: np.float32) -> np.ndarray:
    """The sum that a tree without a Carry describes, over the first axis of `terms`."""
    if isinstance(tree, tuple):
        return reduce(lambda a, b: flushed(a + b, ftz), (add_tree(branch, terms, ftz) for branch in tree))
    return terms[tree]  # type: ignore[index]


@dataclass(frozen=True)
class RowSum:
    """The softmax denominator. Each lane keeps a running sum, which a key tile's P updates by a tree over its keys."""

    lanes: tuple[Tree, ...]
    total: Tree = 0  # over the lanes, after the last tile

    @cached_property
    def _program(self) -> np.ndarray:
        steps = [step for lane, tree in enumerate(self.lanes) for step in (*_compile(tree, lane), (_STORE, lane))]
        depths = np.cumsum([(step == _PUSH) - (step in (_JOIN, _STORE)) for step, _ in steps])
        if depths.max() >= _STACK:  # compiled code checks no bounds
            raise NotModelled(f"a row sum that holds {_STACK} or more partial sums at once is not modelled")
        return np.array(steps, np.int64)

    def update(self, sums: np.ndarray, p: np.ndarray, alpha: np.ndarray, ftz: np.float32) -> None:
        """Add [batch, keys, rows] of P to the lanes' [batch, lanes, rows] sums, in place."""
        _run_batch(self._program, sums, p, alpha, ftz)


def _compile(tree: Tree, lane: int) -> Iterator[tuple[int, int]]:
    if isinstance(tree, Carry):
        yield from _compile(tree.tree, lane)
        yield _FUSED_CARRY if tree.fused else _CARRY, lane
    elif isinstance(tree, tuple):
        yield from _compile(tree[0], lane)
        for branch in tree[1:]:
            yield from [(_ADD, branch)] if isinstance(branch, int) else [*_compile(branch, lane), (_JOIN, 0)]
    else:
        yield _PUSH, tree


@jit
def _run_batch(program: np.ndarray, sums: np.ndarray, p: np.ndarray, alpha: np.ndarray, ftz: np.float32) -> None:
    stack = np.empty((_STACK, p.shape[2]), np.float32)
    for n in range(len(p)):
        _run(program, stack, sums[n], p[n], alpha[n], ftz)


@inline
def _run(
    program: np.ndarray, stack: np.ndarray, sums: np.ndarray, p: np.ndarray, alpha: np.ndarray, ftz: np.float32
) -> None:
    """A stack machine on whole rows. P is never negative, so only a product can be subnormal."""
    rows, depth = p.shape[1], 0
    for n in range(len(program)):
        step, at = program[n, 0], program[n, 1]
        depth += (step == _PUSH) - (step == _JOIN)
        top = stack[depth]
        if step == _PUSH:
            for i in range(rows):
                top[i] = p[at, i]
        elif step in (_ADD, _JOIN):
            term = p[at] if step == _ADD else stack[depth + 1]
            for i in range(rows):
                top[i] += term[i]
        elif step == _FUSED_CARRY:
            for i in range(rows):
                top[i] = _fused_carry(top[i], alpha[i], sums[at, i], ftz)
        elif step == _CARRY:
            for i in range(rows):
                top[i] = _unfused_carry(top[i], alpha[i], sums[at, i], ftz)
        else:
            depth -= 1
            for i in range(rows):
                sums[at, i] = top[i]


@dataclass(frozen=True)
class RowDot:
    """D, the row sums of O * dO: an fma chain over some columns in each lane, then a tree over the lanes."""

    chains: tuple[tuple[int, ...], ...]
    totals: tuple[Tree, ...] = (0,)  # taken in turn by each `run` rows
    run: int = 1
    from_zero: bool = True  # otherwise a chain starts with a bare product, which keeps a -0

    def __call__(self, o: np.ndarray, do: np.ndarray, ftz: np.float32) -> np.ndarray:
        """D of each row, from O and dO as [..., rows, columns]."""
        flat = -1, o.shape[-1]
        lanes = _chains(
            o.reshape(flat), do.reshape(flat), np.array(self.chains, np.uint64), 0 if self.from_zero else SIGN, ftz
        )
        lanes = lanes.reshape(len(lanes), *o.shape[:-1])
        turn = np.arange(o.shape[-2]) // self.run % len(self.totals)
        return np.choose(turn, [add_tree(total, lanes, ftz) for total in self.totals])


@jit
def _chains(o: np.ndarray, do: np.ndarray, chains: np.ndarray, start: int, ftz: np.float32) -> np.ndarray:
    lanes = np.empty((len(chains), len(o)), np.float32)
    for top in range(0, len(o), 16):  # a few rows at a time, so that their chains overlap
        for lane in range(len(chains)):
            totals = lanes[lane, top : top + 16]
            totals[:] = from_bits(start)
            for column in chains[lane]:
                for i in range(len(totals)):
                    a, b = flush_below(o[top + i, column], ftz), flush_below(do[top + i, column], ftz)
                    totals[i] = flush_below(fma(a, b, totals[i]), ftz)
    return lanes
