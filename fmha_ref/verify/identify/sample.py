"""A few blocks of a dump, on which a candidate is tried before it is run whole."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, zip_longest

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.files.digits import printed_alike
from fmha_ref.kernels.kernel import Direction
from fmha_ref.problem.tensors import SECOND_RUN
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.verify.blocks import NAMES, Block, Side, block_at, differing_blocks, heads_of
from fmha_ref.verify.replay import Replayer, Span
from fmha_ref.verify.verdicts import Verification

BUDGET = 2**18  # scores for each side; but two blocks at least in the forward, and one on each side of the backward
MOST_BLOCKS = 5


def choose_blocks(found: Verification) -> list[Block]:
    """The worst blocks and the mildest, by turns: a fault shows in the first, and the build in the others."""
    chosen = []
    for side, names in NAMES.items():
        if not (present := [name for name in names if name in found.tensors]):
            continue
        ranked = [list(differing_blocks(found, name)) for name in present]
        turns = zip_longest(*ranked, *(blocks[::-1] for blocks in ranked))
        order = dict.fromkeys(block for block in chain(*turns) if block) or _any_block(found, side, present[0])
        spent = 0
        for count, block in enumerate(order):
            spent += block.scores(found.case.problem)
            if count >= MOST_BLOCKS or (spent > BUDGET and count > (side == "forward")):
                break
            chosen.append(block)
    return chosen


def _any_block(found: Verification, side: Side, name: str) -> list[Block]:
    """Where nothing differs, a candidate must still keep it so."""
    row = (found.case.selection.rows or (0,))[0]
    blocks = (block_at(found.resolved, side, *piece, row) for piece in heads_of(found.case, name))
    return [block for block in blocks if block.start < block.stop][:1]


@dataclass(frozen=True)
class Sample:
    found: Verification
    blocks: tuple[Block, ...]
    replayer: Replayer

    @property
    def directions(self) -> list[Direction]:
        return list(dict.fromkeys(block.direction for block in self.blocks))

    def misses(self, pipeline: Forward | Backward) -> Iterator[np.ndarray]:
        """For each block of the pipeline's direction, which of the dump's elements it does not give."""
        for block in self._blocks_of(pipeline):
            yield np.concatenate([missed.ravel() for *_, missed in self._compared(pipeline, block)])

    def distances(self, pipeline: Forward | Backward) -> dict[str, float]:
        """For each output, the size of its differences over that of the dump; 1 at most."""
        sums = dict[str, np.ndarray]()
        for block in self._blocks_of(pipeline):
            for name, got, span, missed in self._compared(pipeline, block):
                got, own = (widen(np.ascontiguousarray(x)).astype(np.float64) for x in (got, span.low))
                with np.errstate(all="ignore"):
                    terms = np.square(got - own)[missed].sum(), np.square(got[np.isfinite(got)]).sum()
                sums[name] = sums.get(name, 0) + np.array(terms)
        return {
            name: 0 if not error else float(np.sqrt(error / size)) if error < size else 1
            for name, (error, size) in sums.items()
        }

    def _blocks_of(self, pipeline: Forward | Backward) -> list[Block]:
        return [block for block in self.blocks if (block.side == "forward") == isinstance(pipeline, Forward)]

    def _compared(
        self, pipeline: Forward | Backward, block: Block
    ) -> Iterator[tuple[str, np.ndarray, Span, np.ndarray]]:
        case, spans = self.found.case, self.replayer.run(pipeline, block)
        for name in (name for name in NAMES[block.side] if name in self.found.got):
            got, span = block.of(case.problem, name, self.found.got[name]), spans.get(SECOND_RUN.get(name, name))
            if span is None or span.low.dtype != got.dtype:  # this kernel has no such output
                yield name, got, Span(np.zeros_like(got), np.zeros_like(got)), np.ones(got.shape, bool)
                continue
            missed = span.excludes(got)
            if name in case.digits:
                missed &= ~np.logical_or(*(printed_alike(got, end, case.digits[name]) for end in span))
            if case.selection.rows is not None:
                missed[~np.isin(np.arange(block.start, block.stop), case.selection.rows)] = False
            yield name, got, span, missed
