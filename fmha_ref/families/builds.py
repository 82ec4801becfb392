"""The builds that a family's kernels exist in, as changes to a spec. `verify` looks for a dump's build among them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from fmha_ref.families.kernel import Direction
from fmha_ref.families.spec import Spec
from fmha_ref.problem.problem import Problem

Change = Mapping[str, object]  # spec options to set; None leaves an option to its default or to the dispatcher
Changes = tuple[Change, ...]

BF16_CASTS = (None, "nearest_even", "truncate", "nearest_away")


@dataclass(frozen=True)
class Fusing:
    """Which multiply-adds a compiler leaves unfused. No source decides that, so even a gate searches for it."""

    seen: Changes  # what real builds were seen to have
    positions: str  # The option that lists key positions. If none of `seen` fits a dump, `verify` solves for it.
    rescale: str | None = None  # The option that says whether the exponent of the rescale factor is fused.

    def any_unfused(self, options: Mapping[str, object]) -> bool:
        """Whether a pass with these resolved options leaves any multiply-add unfused."""
        return bool(options[self.positions]) or (self.rescale is not None and not options[self.rescale])


class OptionGroup(NamedTuple):
    """Changes to the options of one step of a described kernel. They are tried while the other options stay."""

    direction: Direction
    changes: Changes
    only: str | None = None  # "dq" or "dk", if they reach no output of the backward's other side
    coarse: bool = False  # A wrong value changes a large share of the elements of a 16-bit output.
    must_be_stated: bool = False  # as `Builds.custom`: a value that is not stated passes only with --identify
    rare: bool = False  # Few kernels have these values.
    is_start: bool = False  # Each change sets all options of a pass, as some real kernel has them.


class Description(NamedTuple):
    """How to search for a described kernel."""

    known: Changes = ()  # whole kernels that exist, which are tried first
    groups: tuple[OptionGroup, ...] = ()  # in the order in which they are tried


@dataclass(frozen=True)
class Builds:
    """One family's builds. Each list has the likeliest first. A change that the family refuses is skipped."""

    shared: Changes = ()  # what both passes read, such as the release
    casts: Changes = ()  # Both passes read these too. Each is tried on those of `shared` that differ without it.
    variants: Mapping[Direction, Changes] = field(default_factory=dict)  # what a call or a device chooses
    fusing: Mapping[Direction, Fusing] = field(default_factory=dict)
    # What no vendor ships, such as another tile. It can explain a failure, and passes only with --identify.
    custom: Mapping[Direction, Changes] = field(default_factory=dict)
    looser: Change = field(default_factory=dict)  # what widens the error bound on the order of atomics
    # For an option, the other options that decide it too. A spec that states one of those has stated this one.
    decided_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # If the family runs another family's kernels: for each option that it has renamed, the name that it has there.
    synonyms: Mapping[str, str] = field(default_factory=dict)
    # A family whose kernels are described by their options has these in place of lists.
    describe: Callable[[Spec, Problem], Description] | None = None
    compiled: tuple[str, ...] = ()  # the options that the compiler decides
    implied_by: Mapping[str, Change] = field(default_factory=dict)  # what a dump states by having a certain output

    @property
    def fusing_options(self) -> set[str]:
        """The names of the options that describe the compiler's fusing."""
        listed = {name for fusing in self.fusing.values() for change in fusing.seen for name in change}
        return listed.union(self.compiled)


def each(**values: tuple[object, ...]) -> Changes:
    """Every combination of these options' values. The last option changes fastest."""
    return tuple(dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))
