"""What a family gives `review`: how to know a checkout of its library, and what a change to one reaches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.sources import Sources

InstanceT = TypeVar("InstanceT")


class Reach(NamedTuple):
    """How a change reaches one kernel."""

    distance: int  # 0 if the kernel's own object, row or source differs. The larger, the less likely that it matters.
    through: str  # the changed file or row, for the report


@dataclass(frozen=True, kw_only=True)
class Change(Generic[InstanceT]):
    """What differs between two checkouts, for one architecture. Comments and white space do not count."""

    files: tuple[str, ...]  # those that kernels or dispatch are made from, by their paths in the checkout
    not_run: tuple[str, ...]  # a sentence for each other change that may matter, such as one to host code
    # From what BASE and HEAD dispatch one call to. None if both launch the same. It builds nothing.
    reach: Callable[[InstanceT | None, InstanceT], Reach | None]


@dataclass(frozen=True, kw_only=True)
class Checkouts(Generic[InstanceT]):
    """How `review` takes the checkouts of a family's library."""

    library: str  # its name, for messages
    # The sources that a folder stands for, or None if it does not hold this library.
    find: Callable[[Path], Sources | None]
    # From the architecture, BASE and HEAD.
    change: Callable[[str, Sources, Sources], Change[InstanceT]]
    # The sets of spec options that lead a call to other kernels, for an architecture and a pass. The usual is first.
    options: Callable[[str, Direction], Sequence[Mapping[str, object]]] = lambda arch, direction: ({},)
    build_seconds: float = 0  # about what it takes to build the kernels of one pass
