"""The options of a described kernel that a dump leaves undecided: another value gives the same bits."""

from collections import defaultdict
from typing import NamedTuple

from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.verify.blocks import OUTPUTS_OF, SIDE_OF, Block, heads_of, score_total
from fmha_ref.verify.resolve.descent import Descent
from fmha_ref.verify.resolve.sample import is_computed

_WHOLE = 2**19  # scores, up to which each value is tried on the whole dump
_MOST_STEPS = 400  # of such a dump. A step takes its time, however few its rows
_MOST_VALUES = 3  # of one option that are tried on the sample of a larger dump


class Undecided(NamedTuple):
    """For each such option, one other value that fits."""

    others: dict[str, str]
    whole: bool  # they fit the whole dump, and not only the sample

    def __str__(self) -> str:
        if not self.others:
            return f"no other value of an option fits {'this dump' if self.whole else 'the sample'}"
        subject = "this dump cannot" if self.whole else "the sampled rows of this dump cannot"
        others = ", ".join(f"{name}={value}" for name, value in self.others.items())
        return f"{subject} tell these apart from the values above: {others}"


def undecided(descent: Descent) -> Undecided:
    """Change one open option of the candidate that gave the dump at a time."""
    candidates = descent.candidates
    found = descent.best
    taken = candidates.kernel(candidates.without_unread(found)).spec.options
    values: defaultdict[str, dict[str, str | None]] = defaultdict(dict)  # with the only output that each can change
    for group in candidates.groups_of(found):
        for name, value in (item for change in group.changes for item in change.items()):
            if name in taken and value not in (None, taken[name]) and candidates.is_open(found, name):
                values[name][str(value)] = group.only

    whole = score_total(candidates.case) <= _WHOLE and _steps(candidates.case, candidates.kernel(found)) <= _MOST_STEPS
    blocks = descent.blocks + (_whole_heads(descent) if whole else [])
    of_forward = getattr(candidates.kernel(found).passes.get("forward"), "options", ())
    others = {}
    for name in taken:
        for value, only in list(values[name].items())[: None if whole else _MOST_VALUES]:
            reached = [block for block in blocks if only is None or block.side == SIDE_OF[only]]
            if not whole and name in of_forward:  # a block of keys would need the forward of every row
                reached = [block for block in reached if block.side != "keys"]
            if descent.fits(found.with_options({name: value}), reached):
                others[name] = value
                break
    return Undecided(others, whole)


def _steps(case: Case, kernel: Kernel) -> int:
    """The key tiles and the splits that the forward goes through, if it takes one head at a time."""
    if "forward" not in kernel.passes:
        return 0
    forward = kernel.forward
    splits = forward.combine.splits if forward.combine else 0
    return sum(sequence.seqlen_k // forward.tile.block_n + splits for sequence, _ in heads_of(case, "o"))


def _whole_heads(descent: Descent) -> list[Block]:
    case = descent.candidates.case
    blocks = []
    for side, names in OUTPUTS_OF.items():
        for sequence, head in heads_of(case, names[0]) if case.outputs.keys() & set(names) else ():
            length = sequence.seqlen_k if side == "keys" else sequence.seqlen_q
            if length and is_computed(case, side, sequence, head):
                blocks.append(Block(side, sequence, head, 0, length))
    return blocks
