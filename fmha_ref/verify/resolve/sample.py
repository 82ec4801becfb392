"""A few blocks of a dump, on which a build is tried before it is run on the whole dump."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.families.kernel import Direction, Kernel, directions
from fmha_ref.files.digits import printed_alike
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, SECOND_RUN, Tensors, logical_shapes
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.verify.blocks import OUTPUTS_OF, Block, Side, block_at, differing_blocks, heads_of, height_of
from fmha_ref.verify.compare import Comparison, read_by_backward
from fmha_ref.verify.replay import Replayer, Span, group_sum

_SCORES_PER_SIDE = 2**18  # but the forward gets two blocks at least, and each side of the backward one
_MOST_BLOCKS = 5  # for each side
_LAST_BITS = 2.0**-12  # a relative difference below this is less than an ulp of any 16-bit type


class Replayed(NamedTuple):
    """One output's rows in one block, as the dump has them and as a build computes them."""

    name: str
    got: np.ndarray
    expected: np.ndarray  # for dQ, the least that an order of its atomic adds gives
    missed: np.ndarray  # a mask of the dump's elements that the build does not give

    def count_coarse(self) -> int:
        """How many are missed by more than the last bits of a float32, which any change in an earlier step moves."""
        got = widen(self.got[self.missed])
        expected = widen(self.expected[self.missed])
        return int(np.count_nonzero(~(abs(got - expected) <= _LAST_BITS * abs(expected))))


def first_blocks(case: Case, kernel: Kernel) -> list[Block]:
    """The blocks to sample before anything has been compared: on each side, the one with the longest sums."""
    sides = [side for side, names in OUTPUTS_OF.items() if case.outputs.keys() & set(names)]
    if _lacks_forward(case) and case.outputs.keys() & {"dq", "dq_acc"} and "keys" in sides:
        sides.remove("keys")  # a block of keys would need the forward of every row
    return [block for side in sides for block in _longest_block(case, kernel, side)]


def _longest_block(case: Case, kernel: Kernel, side: Side) -> list[Block]:
    """Under a causal mask the last rows see the most keys. Every row sees the key where the diagonal begins."""
    heads = [each for each in heads_of(case, OUTPUTS_OF[side][0]) if is_computed(case, side, *each)]
    if not heads:
        return []
    sequence, head = max(heads, key=lambda each: each[0].seqlen_q * each[0].seqlen_k)
    if side == "keys":
        length = sequence.seqlen_k
        row = max(sequence.seqlen_k - sequence.seqlen_q, 0) if case.problem.mask == "bottom_right" else 0
    else:
        length = sequence.seqlen_q
        row = max(length - height_of(kernel, side), 0)
    if case.selection.rows is not None:
        chosen = [each for each in case.selection.rows if each < length]
        if not chosen:
            return []
        row = min(chosen, key=lambda each: abs(each - row))
    return [block_at(kernel, side, sequence, head, row)]


def is_computed(case: Case, side: Side, sequence: Sequence, head: int) -> bool:
    """Whether a run computes this side of a head from all its terms."""
    problem = case.problem
    chosen = set(case.selection.heads or range(problem.heads))
    has_all_terms = side != "keys" or chosen.issuperset(range(head, head + problem.group))
    return has_all_terms and sequence.seqlen_k > 0 and sequence.seqlen_q > problem.min_seqlen_q


def failed_blocks(comparison: Comparison) -> list[Block]:
    """The blocks to sample after a comparison has failed: those that differ most and least, by turns.

    A fault shows in the worst blocks. The mildest are free of it, so they show which build ran.
    """
    chosen = []
    for side, names in OUTPUTS_OF.items():
        worst_first = [differing_blocks(comparison, name) for name in names if name in comparison.tensors]
        by_turns = chain.from_iterable(zip_longest(*worst_first, *map(reversed, worst_first)))
        fewest = 2 if side == "forward" else 1
        scores = 0
        for count, block in enumerate(dict.fromkeys(filter(None, by_turns))):
            scores += block.scores(comparison.case.problem)
            if count >= _MOST_BLOCKS or (scores > _SCORES_PER_SIDE and count >= fewest):
                break
            chosen.append(block)
    return chosen


def _lacks_forward(case: Case) -> bool:
    """Whether the backward reads an `o` or `lse` that the dump lacks, or holds only as rounded text."""
    exact = case.tensors.keys() - case.digits.keys()
    return case.pass_ == "both" and not exact >= set(FORWARD_OUTPUTS)


class DumpSample:
    """Some blocks of a dump. In a replay, each stage reads the dump's own `o`, `lse` and `d` where it has them."""

    def __init__(self, case: Case, blocks: Iterable[Block]) -> None:
        self.case = case
        self.blocks = tuple(dict.fromkeys(blocks))
        self.directions = [direction for direction in directions("both") if self.blocks_of(direction)]
        self.lacks_forward = _lacks_forward(case)
        earlier = {name: x for name, x in read_by_backward(case.outputs).items() if name not in case.digits}
        self._lacking = [name for name in FORWARD_OUTPUTS if self.lacks_forward and name not in earlier]
        for name in self._lacking:
            dtype = np.float32 if name == "lse" else case.tensors["do"].dtype
            earlier[name] = np.zeros(logical_shapes(case.problem)[name], dtype)
        self._replayer = Replayer(case, earlier)
        self.replayed_scores = 0  # so far, which measures the time spent
        self._forwards: dict[Hashable, Tensors] = {}  # what a forward gives in the rows that some block reads

    def blocks_of(self, direction: Direction) -> list[Block]:
        """The blocks of one pass."""
        return [block for block in self.blocks if block.direction == direction]

    def pass_needed(self, direction: Direction) -> Direction | None:
        """What a replay of this pass needs of a kernel: that pass, or None for both if the dump lacks O or LSE."""
        return None if direction == "backward" and self.lacks_forward else direction

    def replay(self, kernel: Kernel, direction: Direction) -> Iterator[list[Replayed]]:
        """The outputs of each block of one pass, as this kernel computes them."""
        return (self.replay_block(kernel, block) for block in self.blocks_of(direction))

    def replay_block(self, kernel: Kernel, block: Block) -> list[Replayed]:
        """The same for any one block."""
        if block.direction == "backward" and self._lacking:
            self._run_forward_for(kernel, block)
        spans = self._run(kernel.passes[block.direction].pipeline, block)
        names = [name for name in OUTPUTS_OF[block.side] if name in self.case.outputs]
        return [self._compare(kernel, block, name, spans.get(SECOND_RUN.get(name, name))) for name in names]

    def distances(self, kernel: Kernel, direction: Direction) -> dict[str, float]:
        """For each output, the L2 norm of its missed differences over that of the dump, or 1 if that is less."""
        errors: defaultdict[str, float] = defaultdict(float)
        sizes: defaultdict[str, float] = defaultdict(float)
        for output in chain.from_iterable(self.replay(kernel, direction)):
            got = widen(np.ascontiguousarray(output.got)).astype(np.float64)
            expected = widen(np.ascontiguousarray(output.expected))
            errors[output.name] += np.square(got - expected)[output.missed].sum()
            sizes[output.name] += np.square(got[np.isfinite(got)]).sum()
        # fmin also turns a NaN into 1.
        return {name: float(np.fmin(np.sqrt(error / sizes[name]), 1)) if error else 0 for name, error in errors.items()}

    def _run(self, pipeline: Forward | Backward, block: Block) -> dict[str, Span]:
        self.replayed_scores += block.scores(self.case.problem)
        return self._replayer.run(pipeline, block)

    def _run_forward_for(self, kernel: Kernel, block: Block) -> None:
        """Give the backward this kernel's `o` and `lse` where the dump has none, in the rows that a block reads."""
        forward = kernel.passes["forward"]
        start, stop = (0, block.sequence.seqlen_q) if block.side == "keys" else (block.start, block.stop)
        for head in block.heads(self.case.problem):
            rows = Block("forward", block.sequence, head, start, stop)
            # A kernel without a fingerprint has been altered, so its options do not say what it computes.
            key = rows, forward.fingerprint
            if forward.fingerprint is None or key not in self._forwards:
                spans = self._run(kernel.forward, rows)
                self._forwards[key] = {name: spans[name].low for name in self._lacking if name in spans}
            for name, values in self._forwards[key].items():
                self._replayer.replace_earlier(name, rows, values)

    def _compare(self, kernel: Kernel, block: Block, name: str, span: Span | None) -> Replayed:
        case = self.case
        if name in case.per_head:  # the dump has each query head's dK or dV, which this kernel's host adds up
            heads = [block._replace(head=head) for head in block.heads(case.problem)]
            got = group_sum(kernel.backward, [each.of(case.problem, name, case.per_head[name]) for each in heads])
        else:
            got = block.of(case.problem, name, case.tensors[name])
        if span is None or span.low.dtype != got.dtype:  # this kernel has no such output
            return Replayed(name, got, np.zeros_like(got), np.ones(got.shape, bool))
        if name in case.digits:
            missed = span.excludes(got)
            for end in (span.low, span.high):
                missed &= ~printed_alike(got, end, case.digits[name])
        else:
            missed = span.rules_out(got)
        if case.selection.rows is not None:
            missed[~np.isin(np.arange(block.start, block.stop), case.selection.rows)] = False
        return Replayed(name, got, span.low, missed)
