"""What the releases of every family share. A release is a row of named behaviours, and `version=` picks a row.

A behaviour that changes bits is also a spec option, so that a spec can describe a tree between two releases.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from typing import NamedTuple, Self, TypeVar

from fmha_ref.families.spec import Spec
from fmha_ref.problem.problem import Pass

T = TypeVar("T")


class BehaviourOption(NamedTuple):
    """The spec option that sets one behaviour."""

    name: str
    pass_: Pass  # the pass that reads it
    values: Mapping[str, object]  # the behaviour's value for each word that the option takes


def behaviour(default: T, option: str, pass_: Pass, /, **values: T) -> T:
    """Declare a field of a release that the spec option `option` sets. Without `values`, it takes true and false."""
    declared = BehaviourOption(option, pass_, values or {"true": True, "false": False})
    return field(default=default, metadata={"option": declared})


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Release:
    """A row of behaviours. Each family adds its own fields, and its code asks for those, never for the name."""

    name: str  # the value of `version=`
    departures: tuple[tuple[str, str], ...] = ()  # the options, with their words, in which a spec has changed the row

    @classmethod
    @cache
    def behaviour_options(cls) -> dict[str, BehaviourOption]:
        """The fields that a spec can set, each with its option."""
        return {each.name: each.metadata["option"] for each in fields(cls) if "option" in each.metadata}

    @classmethod
    def spec_options(cls) -> dict[str, Pass]:
        """`version` and the behaviours' options, each with the pass that reads it."""
        return {"version": "both", **{option.name: option.pass_ for option in cls.behaviour_options().values()}}

    def as_stated(self, spec: Spec) -> Self:
        """This row, with the behaviours that the spec states."""
        departures = []
        for name, option in self.behaviour_options().items():
            if option.name in spec.options:
                word = spec.choice(option.name, option.values)
                if option.values[word] != getattr(self, name):
                    departures.append((option.name, word))
        return self._departed(tuple(departures)) if departures else self

    def resolved(self, direction: Pass) -> dict[str, object]:
        """The options that name this row for one pass. A behaviour is left out unless it departs from the release."""
        passes = self.spec_options()
        departures = {option: word for option, word in self.departures if passes[option] in (direction, "both")}
        return {"version": self.name, **departures}

    @cache  # noqa: B019 - Rows are compared by identity, so each variant must be made once.
    def _departed(self, departures: tuple[tuple[str, str], ...]) -> Self:
        words = dict(departures)
        options = self.behaviour_options()
        changed = {name: option.values[words[option.name]] for name, option in options.items() if option.name in words}
        return replace(self, departures=departures, **changed)  # type: ignore[arg-type]
