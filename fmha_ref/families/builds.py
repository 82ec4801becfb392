"""The builds that a family's kernels exist in, as changes to a spec. `verify` looks among them for a dump's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import product

from fmha_ref.families.kernel import Direction

Change = Mapping[str, object]  # spec options; None leaves one to the dispatcher
Changes = tuple[Change, ...]

BF16_CASTS = (None, "nearest_even", "truncate", "nearest_away")


@dataclass(frozen=True)
class Fusing:
    """Which multiply-adds a compiler leaves unfused. No source decides that, so it is open even in a gate."""

    seen: Changes  # in real builds
    positions: str  # the option that lists key positions. If none of `seen` fits, it is solved for


@dataclass(frozen=True)
class Builds:
    """Each list has the likeliest first. A change that the family refuses for a problem is passed over."""

    shared: Changes = ()  # what both passes read, such as the version
    variants: Mapping[Direction, Changes] = field(default_factory=dict)  # what a call or a device chooses
    fusing: Mapping[Direction, Fusing] = field(default_factory=dict)
    # What no vendor ships, such as another tile. It can explain a failure, and passes only with --identify.
    custom: Mapping[Direction, Changes] = field(default_factory=dict)
    looser: Change = field(default_factory=dict)  # what widens the bound on the order of atomics
    # For an option, the others that decide it too: a spec that states one of them has stated it.
    decided_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def fusing_options(self) -> set[str]:
        return {name for fusing in self.fusing.values() for change in fusing.seen for name in change}


def each(**values: tuple[object, ...]) -> Changes:
    """Every combination of these values. The last option changes fastest."""
    return tuple(dict(zip(values, chosen, strict=True)) for chosen in product(*values.values()))
