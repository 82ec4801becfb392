"""What the forward and the backward dispatcher share: the first candidate that fits is taken."""

from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import NamedTuple, TypeVar

from fmha_ref.families.choice import Choice, KernelInstance, Refusal
from fmha_ref.families.ck.conditions import Conditions, Facts, first_failure
from fmha_ref.families.spec import Spec

T = TypeVar("T", bound=KernelInstance)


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


def first_match(candidates: Iterable[tuple[T, Misfit | None]], label: Callable[[T], str]) -> Choice[T]:
    """Choose the first candidate without a misfit. If there is none, the cause names candidates by their `label`."""
    refused: dict[str, tuple[T, Misfit]] = {}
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
