"""The conditions in the tile tables, and the facts about a call that they test.

A cell lists conditions between commas, all of which must hold, or is `-`. A condition is a feature (`dropout`), its
absence (`!dropout`), a comparison with a number or another fact (`max_seqlen_q<=32`, `blocks_of_64<=compute_units`),
or a test for a multiple (`seqlen_k%64`).
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

Facts = Mapping[str, int]

# Each comparison, and its words in a refusal.
_OPERATORS: dict[str, tuple[Callable[[int, int], bool], str]] = {
    "<=": (operator.le, "at most"),
    ">=": (operator.ge, "at least"),
    "==": (operator.eq, "equal to"),
    "<": (operator.lt, "below"),
    "%": (lambda value, step: value % step == 0, "a multiple of"),
}
# Each feature's words in a refusal.
_FEATURES = {
    "bias": "a bias tensor",
    "alibi": "ALiBi",
    "dropout": "dropout",
    "softcap": "a soft cap",
    "skip": "min_seqlen_q",
    "sink": "a sink",
    "lse": "LSE output",
    "mask": "a mask",
    "causal": "a causal mask",
    "group": "group mode",
    "key_lengths": "key lengths apart from the starts",
    "heads_first": "Q laid out with heads before rows",
    "asked": "receipt 1, which pipeline=qr stands for",
}


class Condition(NamedTuple):
    """One test of one fact."""

    fact: str
    operator: str  # for a feature, "" or "!"
    operand: str = ""  # a number or another fact; empty for a feature

    def failure(self, facts: Facts) -> str | None:
        """Why the condition does not hold, or None if it does."""
        value = facts[self.fact]
        if not self.operand:
            wanted = self.operator != "!"
            if bool(value) == wanted:
                return None
            return f"{'only' if wanted else 'not'} built for {_FEATURES[self.fact]}"
        bound = int(self.operand) if self.operand.isdigit() else facts[self.operand]
        holds, words = _OPERATORS[self.operator]
        if holds(value, bound):
            return None
        named = self.operand if self.operand.isdigit() else f"{self.operand} ({bound})"
        return f"{self.fact} is {value}, and must be {words} {named}"


Conditions = tuple[Condition, ...]


def parse_conditions(cell: str) -> Conditions:
    """The conditions in one cell of a table."""
    return tuple(_parse(word) for word in cell.split(",") if word != "-")


def _parse(word: str) -> Condition:
    comparison = re.fullmatch(rf"(\w+)({'|'.join(_OPERATORS)})(\w+)", word)
    if comparison:
        return Condition(*comparison.groups())
    return Condition(word.removeprefix("!"), "!" if word.startswith("!") else "")


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    """Why the first condition that fails does so, or None if all hold."""
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)


def facts_of(problem: Problem, compute_units: int) -> dict[str, int]:
    """What the dispatchers know about a call. The forward's adds `lse`, `heads_first` and `asked`."""
    # In group mode AITER and flash-attention pass the total of rows as seqlen_q and seqlen_k.
    seqlen_q = problem.starts_q[-1] if problem.starts_q else problem.max_seqlen_q
    seqlen_k = problem.starts_k[-1] if problem.starts_k else problem.max_seqlen_k
    batch_times_heads = problem.batch * problem.heads
    return {
        "bias": problem.bias is not None,
        "alibi": problem.alibi is not None,
        "dropout": problem.dropout_p > 0,
        "softcap": problem.softcap > 0,
        "skip": problem.min_seqlen_q > 0,
        "sink": problem.sink_logits or problem.sink_tokens > 0,
        "mask": problem.mask != "none",
        "causal": problem.causal,
        "group": problem.varlen,
        "key_lengths": problem.varlen and seqlen_k != sum(problem.seqlens_k),
        "hdim_q": problem.hdim_q,
        "hdim_v": problem.hdim_v,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "max_seqlen_q": problem.host_seqlen_q,
        "max_seqlen_k": problem.host_seqlen_k,
        "mean_seqlen_k": seqlen_k // problem.batch if problem.varlen else seqlen_k,
        "batch_times_heads": batch_times_heads,
        "blocks_of_64": batch_times_heads * ceil_div(problem.host_seqlen_q, 64),
        "blocks_of_128": batch_times_heads * ceil_div(problem.host_seqlen_q, 128),
        "compute_units": compute_units,
        "twice_compute_units": 2 * compute_units,
    }
