"""What the reader records on its way from a dump to a case."""

from dataclasses import dataclass, field
from typing import NamedTuple

from fmha_ref.files.hints import Hints
from fmha_ref.problem.case import Unused


class Alternative(NamedTuple):
    """What the dump may be instead, where the reader had to guess."""

    claim: str  # as in "dq_acc is [batch, heads, seqlen, dim]"
    flags: str  # those that say so
    hints: Hints  # the user's, with those flags


@dataclass
class Log:
    notes: list[str] = field(default_factory=list)
    unused: list[Unused] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    alternatives: list[Alternative] = field(default_factory=list)
    matched: set[str] = field(default_factory=set)  # the patterns of --ignore that have named something
