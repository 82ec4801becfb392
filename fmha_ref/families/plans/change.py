"""What a family gives `review`: what differs between two checkouts of its library, and which kernels that reaches."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

from fmha_ref.families.kernel import Direction
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec

InstanceT = TypeVar("InstanceT")


class Reach(NamedTuple):
    """How a change reaches the kernel of one call."""

    kernel: str  # Calls with the same text here test the same part of the change.
    distance: int  # 0 if the kernel's own object, row or source differs. The larger, the less likely that it matters.
    through: str  # the changed files or rows, for the report
    objects: tuple[str, ...] = ()  # the paths of the checkout's code objects that it runs


class Breakage(NamedTuple):
    """A regression that shows in the checkouts' files, with nothing run."""

    what: str
    command: tuple[str, ...] = ()  # the arguments of `fmha-ref` that show its effect
    kind: Literal["lost kernel", "does not build"] = "lost kernel"


@dataclass(frozen=True, kw_only=True)
class Change(Generic[InstanceT]):
    """What differs between BASE and HEAD. Comments and white space do not count. It is sent to workers."""

    base: Sources
    head: Sources
    files: tuple[str, ...]  # those that kernels or dispatch are made from, by their paths in the checkout
    not_run: tuple[str, ...] = ()  # other files that may matter to attention, such as those of the host
    broken: tuple[Breakage, ...] = ()
    notes: tuple[str, ...] = ()
    specs: tuple[tuple[Spec, Direction], ...] = ()  # under which a call can meet the change; the usual ones first
    features: Collection[str] = ()  # of a problem, those that can lead it to other kernels
    hdims: tuple[tuple[int, int], ...] = ()  # of q and v, that new rows name
    same_dispatch: bool = False  # Every call has the same instance on both sides.
    build_seconds: float = 0  # about what it takes to build the kernels of one pass

    def reach(self, base: InstanceT | None, head: InstanceT) -> Reach | None:
        """From what the two sides dispatch one call to. None if both launch the same. It builds nothing."""
        raise NotImplementedError

    def paged_calls(self, spec: Spec) -> Sequence[Mapping[str, object]]:
        """If the spec's kernels are paged: the kinds of call to try, as options of `make_problem` but for the keys."""
        return ()


def differing_files(base: Path, head: Path, patterns: Iterable[str], read: Callable[[Path], object]) -> list[str]:
    """The files that match a pattern, and that only one folder has or that `read` gives another result for."""
    found = (path.relative_to(root) for root in (base, head) for each in patterns for path in root.glob(each))

    def contents(path: Path) -> object:
        return read(path) if path.is_file() else None

    return sorted(path.as_posix() for path in set(found) if contents(base / path) != contents(head / path))


def lost_targets(base: Mapping[str, Collection[str]], head: Mapping[str, Collection[str]]) -> dict[str, list[str]]:
    """Both give the GPUs that each build is for. The result has those that a build has lost, if it lost any."""
    lost = {build: [arch for arch in base[build] if arch not in head[build]] for build in base if build in head}
    return {build: archs for build, archs in lost.items() if archs}
