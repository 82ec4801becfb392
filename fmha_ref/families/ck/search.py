"""What the forward and the backward dispatcher share: the first match wins, and a spec may name another tile."""

import re
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Protocol, TypeVar

from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.ck.conditions import Facts, first_failure
from fmha_ref.families.ck.tile_tables import Row
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput

MAX_TILE = 512


class Named(Protocol):
    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=Named)


class Stage(IntEnum):
    """How far a candidate got. Those that got furthest explain a failure best."""

    TILE = 0
    FEATURES = 1
    SHAPE = 2


Failure = tuple[Stage, str]


def row_failure(row: Row, facts: Facts) -> Failure | None:
    if reason := first_failure(row.needs, facts):
        return Stage.FEATURES, reason
    if reason := first_failure(row.tuned_for + row.when, facts):
        return Stage.TILE, reason
    return None


def first_match(candidates: Iterable[tuple[T, Failure | None]], label: Callable[[T], str]) -> Choice[T]:
    refused: dict[str, tuple[T, Failure]] = {}
    chosen = None
    for instance, failure in candidates:
        if failure is None:
            chosen = instance
            refused.pop(instance.name, None)
            break
        refused.setdefault(instance.name, (instance, failure))
    refusals = tuple(Refusal(name, reason) for name, (_, (_, reason)) in refused.items())
    if chosen is not None:
        return Choice(chosen, refusals)
    furthest = max(stage for _, (stage, _) in refused.values())
    labels: dict[str, dict[str, None]] = {}
    for instance, (stage, reason) in refused.values():
        if stage == furthest:
            labels.setdefault(reason, {})[label(instance)] = None
    if len(labels) == 1:
        return Choice(None, refusals, cause=next(iter(labels)))
    return Choice(None, refusals, cause="; ".join(f"{', '.join(who)}: {reason}" for reason, who in labels.items()))


def no_kernel(spec: Spec, direction: str, cause: str) -> str:
    return f"{spec.family}:{spec.arch} has no {direction} kernel for this problem: {cause}"


def tile_option(spec: Spec, name: str) -> tuple[int, int] | None:
    if name not in spec.options:
        return None
    match = re.fullmatch("([0-9]{1,4})x([0-9]{1,4})", spec.options[name])
    if not match or not all(0 < int(size) <= MAX_TILE and int(size) % 16 == 0 for size in match.groups()):
        raise BadInput(
            f"{name}={spec.options[name]} is not a tile; give query rows x keys, as in 128x64, "
            f"each a multiple of 16 up to {MAX_TILE}"
        )
    return int(match[1]), int(match[2])


def rows_with_tile(rows: Iterable[Row], tile: tuple[int, int]) -> list[Row]:
    """The table's own rows of that size, whatever calls they are tuned for."""
    return [row._replace(tuned_for=()) for row in rows if (row.fields["bm0"], row.fields["bn0"]) == tile]
