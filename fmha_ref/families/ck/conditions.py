"""The conditions in the tile tables, and the facts about a call that they test.

A condition is `dropout`, `!dropout`, `max_seqlen_q<=32`, `blocks_of_64<=compute_units` or `seqlen_k%64` (a multiple).
"""

import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

Facts = Mapping[str, int]

_OPERATORS: dict[str, tuple[Callable[[int, int], bool], str]] = {
    "<=": (operator.le, "at most"),
    ">=": (operator.ge, "at least"),
    "==": (operator.eq, "equal to"),
    "<": (operator.lt, "below"),
    "%": (lambda value, step: value % step == 0, "a multiple of"),
}
_FEATURES = {
    "bias": "a bias tensor",
    "alibi": "ALiBi",
    "dropout": "dropout",
    "softcap": "a soft cap",
    "skip": "min_seqlen_q",
    "sink": "a sink",
    "sink_logits": "sink logits",
    "lse": "LSE output",
    "mask": "a mask",
    "causal": "a causal mask",
    "group": "group mode",
    "key_lengths": "key lengths apart from the starts",
    "heads_first": "Q laid out with heads before rows",
    "asked": "receipt 1, which pipeline=qr stands for",
}


class Condition(NamedTuple):
    fact: str
    operator: str  # "" or "!" for a feature
    operand: str = ""  # a number or another fact

    def failure(self, facts: Facts) -> str | None:
        value = facts[self.fact]
        if not self.operand:
            if bool(value) == (self.operator == ""):
                return None
            return f"{'not' if value else 'only'} built for {_FEATURES[self.fact]}"
        bound = int(self.operand) if self.operand.isdigit() else facts[self.operand]
        holds, words = _OPERATORS[self.operator]
        if holds(value, bound):
            return None
        named = self.operand if self.operand.isdigit() else f"{self.operand} ({bound})"
        return f"{self.fact} is {value}, and must be {words} {named}"


Conditions = tuple[Condition, ...]


def parse_conditions(text: str) -> Conditions:
    """Conditions between commas, all of which must hold; `-` is none."""
    return tuple(_parse(word) for word in text.split(",") if word != "-")


def _parse(word: str) -> Condition:
    if match := re.fullmatch(rf"(\w+)({'|'.join(_OPERATORS)})(\w+)", word):
        return Condition(*match.groups())
    return Condition(word.removeprefix("!"), "!" * word.startswith("!"))


def first_failure(conditions: Iterable[Condition], facts: Facts) -> str | None:
    return next(filter(None, (condition.failure(facts) for condition in conditions)), None)


def facts_of(problem: Problem, compute_units: int) -> dict[str, int]:
    p = problem
    # In group mode AITER and flash-attention pass the total of rows as seqlen_q and seqlen_k.
    seqlen_q = p.starts_q[-1] if p.starts_q else p.max_seqlen_q
    seqlen_k = p.starts_k[-1] if p.starts_k else p.max_seqlen_k
    return {
        "bias": p.bias is not None,
        "alibi": p.alibi is not None,
        "dropout": p.dropout_p > 0,
        "softcap": p.softcap > 0,
        "skip": p.min_seqlen_q > 0,
        "sink": p.sink_logits or p.sink_tokens > 0,
        "sink_logits": p.sink_logits,
        "mask": p.mask != "none",
        "causal": p.causal,
        "group": p.varlen,
        "key_lengths": p.varlen and seqlen_k != sum(p.seqlens_k),
        "hdim_q": p.hdim_q,
        "hdim_v": p.hdim_v,
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "max_seqlen_q": p.host_seqlen_q,
        "max_seqlen_k": p.host_seqlen_k,
        "mean_seqlen_k": seqlen_k // p.batch if p.varlen else seqlen_k,
        "batch_times_heads": p.batch * p.heads,
        "blocks_of_64": p.batch * p.heads * ceil_div(p.host_seqlen_q, 64),
        "blocks_of_128": p.batch * p.heads * ceil_div(p.host_seqlen_q, 128),
        "compute_units": compute_units,
        "twice_compute_units": 2 * compute_units,
    }
