"""A few blocks of a dump, on which a build is tried before it is run whole."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.files.digits import printed_alike
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, SECOND_RUN, Tensors, logical_shapes
from fmha_ref.verify.blocks import NAMES, Block, Side, block_at, differing_blocks, heads_of, height_of
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.replay import Replayer, Span

BUDGET = 2**18  # scores for each side; but two blocks at least in the forward, and one on each side of the backward
MOST_BLOCKS = 5
_LAST_BITS = 2.0**-12  # a relative difference below this is less than an ulp of any 16-bit type


class Replayed(NamedTuple):
    """One output's rows in one block."""

    name: str
    got: np.ndarray  # the dump's
    span: Span  # the build's
    missed: np.ndarray  # the dump's elements that the build does not give

    @property
    def coarse(self) -> np.ndarray:
        """Those missed by more than the last bits of a float32, which the least change upstream moves."""
        got, own = widen(self.got[self.missed]), widen(self.span.low[self.missed])
        return ~(abs(got - own) <= _LAST_BITS * abs(own))


def first_blocks(case: Case, kernel: Kernel) -> list[Block]:
    """Before anything has been compared: on each side that the dump has, the block with the longest sums."""
    sides = [side for side, names in NAMES.items() if case.outputs.keys() & set(names)]
    if borrows(case) and case.outputs.keys() & {"dq", "dq_acc"} and "keys" in sides:
        sides.remove("keys")  # a block of keys would need the forward of every row
    return [block for side in sides for block in _longest_block(case, kernel, side)]


def _longest_block(case: Case, kernel: Kernel, side: Side) -> list[Block]:
    """Under a causal mask the last rows see the most keys, and the last keys but for seqlen_q are seen by all rows."""
    heads = [
        (sequence, head)
        for sequence, head in heads_of(case, NAMES[side][0])
        if _is_computed(case, sequence, head, side)
    ]
    if not heads:
        return []
    sequence, head = max(heads, key=lambda piece: piece[0].seqlen_q * piece[0].seqlen_k)
    if side == "keys":
        length = sequence.seqlen_k
        row = max(sequence.seqlen_k - sequence.seqlen_q, 0) * (case.problem.mask == "bottom_right")
    else:
        length = sequence.seqlen_q
        row = max(length - height_of(kernel, side), 0)
    if case.selection.rows is not None:
        chosen = [each for each in case.selection.rows if each < length]
        if not chosen:
            return []
        row = min(chosen, key=lambda each: abs(each - row))
    return [block_at(kernel, side, sequence, head, row)]


def _is_computed(case: Case, sequence: Sequence, head: int, side: Side) -> bool:
    problem = case.problem
    chosen = set(case.selection.heads or range(problem.heads))
    has_all_terms = side != "keys" or chosen.issuperset(range(head, head + problem.group))
    return has_all_terms and sequence.seqlen_k > 0 and sequence.seqlen_q > problem.min_seqlen_q


def telling_blocks(found: Comparison) -> list[Block]:
    """The worst blocks and the mildest, by turns: a fault shows in the first, and the build in the others."""
    chosen = []
    for side, names in NAMES.items():
        ranked = [list(differing_blocks(found, name)) for name in names if name in found.tensors]
        turns = zip_longest(*ranked, *(blocks[::-1] for blocks in ranked))
        spent = 0
        for count, block in enumerate(dict.fromkeys(block for block in chain(*turns) if block)):
            spent += block.scores(found.case.problem)
            if count >= MOST_BLOCKS or (spent > BUDGET and count > (side == "forward")):
                break
            chosen.append(block)
    return chosen


def borrows(case: Case) -> bool:
    """Whether the backward reads an `o` or `lse` that the dump lacks, or holds only as rounded text."""
    exact = case.tensors.keys() - case.digits.keys()
    return case.pass_ == "both" and not exact >= set(FORWARD_OUTPUTS)


@dataclass(frozen=True)
class Sample:
    case: Case
    blocks: tuple[Block, ...]
    replayer: Replayer

    @classmethod
    def of(cls, case: Case, blocks: Iterable[Block]) -> "Sample":
        """Each stage reads the dump's own earlier tensors."""
        earlier = {name: x for name, x in case.outputs.items() if name in ("o", "lse", "d") and name not in case.digits}
        return cls(case, tuple(dict.fromkeys(blocks)), Replayer(case, earlier))

    @property
    def directions(self) -> list[Direction]:
        return [each for each in ("forward", "backward") if self.blocks_of(each)]

    def blocks_of(self, direction: Direction) -> list[Block]:
        return [block for block in self.blocks if block.direction == direction]

    def replay(self, kernel: Kernel, direction: Direction) -> Iterator[list[Replayed]]:
        """Each block of one pass, as this kernel computes it."""
        replayer = self.replayer
        if direction == "backward" and borrows(self.case):
            replayer = Replayer(self.case, self._forward_for_backward(kernel) | replayer.earlier)
        for block in self.blocks_of(direction):
            yield list(self._compared(block, replayer.run(kernel.passes[direction].pipeline, block)))

    def distances(self, kernel: Kernel, direction: Direction) -> dict[str, float]:
        """For each output, the size of its differences over that of the dump; 1 at most."""
        errors, sizes = dict[str, float](), dict[str, float]()
        for name, got, span, missed in chain.from_iterable(self.replay(kernel, direction)):
            got, own = (widen(np.ascontiguousarray(x)).astype(np.float64) for x in (got, span.low))
            errors[name] = errors.get(name, 0) + np.square(got - own)[missed].sum()
            sizes[name] = sizes.get(name, 0) + np.square(got[np.isfinite(got)]).sum()
        return {
            name: 0 if not error else float(np.sqrt(error / sizes[name])) if error < sizes[name] else 1
            for name, error in errors.items()
        }

    def _forward_for_backward(self, kernel: Kernel) -> Tensors:
        """This kernel's `o` and `lse`, in the rows that the backward's blocks read."""
        problem = self.case.problem
        shapes = logical_shapes(problem)
        outputs = {
            "o": np.zeros(shapes["o"], self.case.tensors["do"].dtype),
            "lse": np.zeros(shapes["lse"], np.float32),
        }
        for block in self.blocks_of("backward"):
            start, stop = (0, block.sequence.seqlen_q) if block.side == "keys" else (block.start, block.stop)
            for head in block.heads(problem):
                rows = Block("forward", block.sequence, head, start, stop)
                for name, span in self.replayer.run(kernel.forward, rows).items():
                    rows.of(problem, name, outputs[name])[...] = span.low
        return outputs

    def _compared(self, block: Block, spans: dict[str, Span]) -> Iterator[Replayed]:
        case = self.case
        for name in (name for name in NAMES[block.side] if name in case.outputs):
            got = block.of(case.problem, name, case.tensors[name])
            span = spans.get(SECOND_RUN.get(name, name))
            if span is None or span.low.dtype != got.dtype:  # this kernel has no such output
                yield Replayed(name, got, Span(np.zeros_like(got), np.zeros_like(got)), np.ones(got.shape, bool))
                continue
            missed = span.excludes(got) if name in case.digits else span.rules_out(got)
            if name in case.digits:
                missed &= ~np.logical_or(*(printed_alike(got, end, case.digits[name]) for end in (span.low, span.high)))
            if case.selection.rows is not None:
                missed[~np.isin(np.arange(block.start, block.stop), case.selection.rows)] = False
            yield Replayed(name, got, span, missed)
