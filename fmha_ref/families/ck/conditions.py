"""How both dispatchers search: they test each candidate's conditions on the facts of a call, and take the first fit.

A cell of a tile table lists conditions between commas, all of which must hold, or is `-`. A condition is a feature
(`dropout`), its absence (`!dropout`), a comparison with a number or another fact (`max_seqlen_q<=32`,
`blocks_of_64<=compute_units`), or a test for a multiple (`seqlen_k%64`).
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from fmha_ref.families.choice import Choice, InstanceT, Refusal, total_lengths
from fmha_ref.families.spec import Spec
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
    "window": "a sliding window",
    "deterministic": "deterministic mode",
    "group": "group mode",
    "key_lengths": "key lengths apart from the starts",
    "heads_first": "Q laid out with heads before rows",
    "gfx942": "gfx942",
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
    return tuple(_parse(word) for word in cell.split(",") if word)


def _parse(word: str) -> Condition:
    comparison = re.fullmatch(rf"(\w+)({'|'.join(_OPERATORS)})(\w+)", word)
    if comparison:
        return Condition(*comparison.groups())
    return Condition(word.removeprefix("!"), "!" if word.startswith("!") else "")


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    """Why the first condition that fails does so, or None if all hold."""
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)


def facts_of(problem: Problem, compute_units: int) -> dict[str, int]:
    """What the dispatchers know about a call. The forward's adds `lse`, `heads_first`, `asked` and `gfx942`."""
    seqlen_q, seqlen_k = total_lengths(problem)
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
        "window": problem.mask != "none" and not problem.causal,
        "deterministic": problem.deterministic,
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
        "blocks_of_256": batch_times_heads * ceil_div(problem.host_seqlen_q, 256),
        "blocks_of_64_in_4096_rows": batch_times_heads * ceil_div(min(problem.host_seqlen_q, 4096), 64),
        "compute_units": compute_units,
        "most_compute_units": ceil_div(4 * compute_units, 5),
        "twice_compute_units": 2 * compute_units,
        "four_times_compute_units": 4 * compute_units,
    }


class FailedTest(IntEnum):
    """The kinds of test that a candidate can fail. If all candidates fail, the highest kind explains that best."""

    TILE = 0
    FEATURES = 1
    SHAPE = 2


class Misfit(NamedTuple):
    """Why a candidate does not take a call."""

    test: FailedTest
    reason: str


def row_misfit(needs: Conditions, when: Conditions, facts: Facts) -> Misfit | None:
    """Test the conditions of a table's row: first the features that it is generated for, and then the call."""
    for test, conditions in ((FailedTest.FEATURES, needs), (FailedTest.TILE, when)):
        reason = first_failure(conditions, facts)
        if reason:
            return Misfit(test, reason)
    return None


def first_match(
    candidates: Iterable[tuple[InstanceT, Misfit | None]], label: Callable[[InstanceT], str]
) -> Choice[InstanceT]:
    """Choose the first candidate without a misfit. If there is none, the cause names candidates by their `label`."""
    refused: dict[str, tuple[InstanceT, Misfit]] = {}
    chosen = None
    for instance, misfit in candidates:
        if misfit is None:
            chosen = instance
            refused.pop(instance.name, None)  # A table may list a tile twice, under different conditions.
            break
        refused.setdefault(instance.name, (instance, misfit))
    refusals = tuple(Refusal(name, misfit.reason) for name, (_, misfit) in refused.items())
    if chosen is not None:
        return Choice(chosen, refusals)

    highest = max(misfit.test for _, misfit in refused.values())
    labels: dict[str, list[str]] = {}  # by reason
    for instance, misfit in refused.values():
        if misfit.test == highest:
            labels.setdefault(misfit.reason, []).append(label(instance))
    if len(labels) == 1:
        return Choice(None, refusals, cause=next(iter(labels)))
    causes = [f"{', '.join(dict.fromkeys(names))}: {reason}" for reason, names in labels.items()]
    return Choice(None, refusals, cause="; ".join(causes))


def no_kernel(spec: Spec, direction: str, cause: str) -> str:
    """The message for a problem that no instance takes."""
    return f"{spec.family}:{spec.arch} has no {direction} kernel for this problem: {cause}"
