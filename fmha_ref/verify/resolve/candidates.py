"""Which builds a dump may have come from: what was stated binds, and the rest is open."""

import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import Enum
from itertools import chain, zip_longest
from typing import NamedTuple, cast

from fmha_ref.backends.interface import spec_of
from fmha_ref.families import registry as families
from fmha_ref.families.alterations import ALTERATIONS
from fmha_ref.families.builds import Builds, Change
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel

# Tried for an architecture, in this order. rocm_ck has CK Tile's arithmetic, so only a spec can name it.
FAMILIES = ("ck_tile", "aiter_v3", "aiter", "flash_attn_2")
_PORTABLE = ("atomic_order", "compute_units", "matrix", "functions")  # options that are kept in another family

MakeKernel = Callable[[Case, Spec, Direction | None], Kernel]
"""Resolves a spec for a case: every pass, or only one."""


class Open(Enum):
    """How much of the build is found from the dump."""

    FUSING = 0  # a gate: the compiler's fusing, where it is not stated. The rest takes its default
    UNSTATED = 1  # whatever the spec, the flags and the dump leave out
    EVERYTHING = 2  # --identify


class Build(NamedTuple):
    """A spec, and the one option of a problem that only changes the order of sums."""

    spec: Spec
    deterministic: bool

    def pose(self, case: Case) -> Case:
        """The case as this build would have run it."""
        if self.deterministic != case.problem.deterministic:
            case = replace(case, problem=replace(case.problem, deterministic=self.deterministic))
        return replace(case, kernel=str(self.spec))

    def flags(self, kernel: Kernel, case: Case) -> str:
        """The flags that state it, for a case as the user posed it. `kernel` is what it resolves to."""
        if self.deterministic == case.problem.deterministic:
            return f"--kernel {kernel}"
        return f"--kernel {kernel} {'--deterministic' if self.deterministic else '--no-deterministic'}"


def plain_kernel(case: Case, spec: Spec, only: Direction | None = None) -> Kernel:
    return families.resolve(spec, case.problem, case.pass_, case.placement, only)


def is_architecture(text: str) -> bool:
    """Whether a spec names no family, as in `gfx942` or `gfx942,version=2025`."""
    return bool(re.match(r"\s*(gfx|sm)\w+\s*(,|$)", text, re.IGNORECASE))


@dataclass(frozen=True)
class Candidates:
    """One family's builds, as far as they are open."""

    stated: Spec
    builds: Builds
    open_: Open

    def changed(self, build: Build, changes: Iterable[Change]) -> list[Build]:
        """The build with each change, but for the options that are not open."""
        allowed = ({name: value for name, value in change.items() if self.is_open(name)} for change in changes)
        return list(dict.fromkeys(build._replace(spec=build.spec.with_options(**change)) for change in allowed))

    def is_open(self, option: str) -> bool:
        if self.open_ is Open.EVERYTHING:
            return True
        if self.stated.options.keys() & {option, *self.builds.decided_by.get(option, ())}:
            return False
        return self.open_ is Open.UNSTATED or option in self.builds.fusing_options

    @property
    def opens_fusing(self) -> bool:
        return any(map(self.is_open, self.builds.fusing_options))

    def is_looser(self, build: Build, kernel: Kernel) -> bool:
        """Whether an option that the user did not state makes it sum dQ in 16 bits, with a far wider bound."""
        add = kernel.backward.unordered_add if "backward" in kernel.passes else None
        loosened = any(
            build.spec.options.get(name) == str(value) != self.stated.options.get(name)
            for name, value in self.builds.looser.items()
        )
        return loosened and add is not None and add.format.bits < 32

    def starts(self, orders: list[bool]) -> Iterator[Build]:
        """The stated spec with its defaults, and then each other choice of what both passes share."""
        for build in self.changed(Build(self.stated, orders[0]), [{}, *self.builds.shared]):
            yield from (build._replace(deterministic=order) for order in orders)


class Start(NamedTuple):
    """Where a search begins. Each pass's variant and fusing are then chosen on their own."""

    candidates: Candidates
    build: Build
    kernel: Kernel


def identity_of(kernel: Kernel, build: Build, apart_from: Collection[str] = ()) -> Hashable:
    """Equal for two builds that give the same bits, as when two families name one kernel, but for these options."""
    passes = []
    for direction, pass_kernel in kernel.passes.items():
        # The family `aiter` runs the kernels of two others, under its own names for the cast.
        options = {
            "bf16_cast" if "bf16" in name else name: str(value)
            for name, value in pass_kernel.options.items()
            if name not in apart_from
        }
        options |= {name: value for name, value in build.spec.options.items() if name in ALTERATIONS}
        if direction == "backward" and build.deterministic:
            options["deterministic"] = "true"
        else:  # the device's size then acts only through the instance that is chosen
            options.pop("compute_units", None)
        passes.append(
            (direction, repr(pass_kernel.instance), frozenset(options.items()), pass_kernel.pipeline.restated)
        )
    return tuple(passes)


class Kernels:
    """The kernel of each build for one case. A search meets most builds many times, and each is resolved once."""

    def __init__(self, case: Case, make: MakeKernel = plain_kernel) -> None:
        self.case = case
        self._make = make
        self._made: dict[tuple[Build, Direction | None], Kernel | FmhaError] = {}

    def of(self, build: Build, only: Direction | None = None) -> Kernel:
        """Raises as `families.resolve` does."""
        key = build, only if self.case.pass_ == "both" else cast(Direction, self.case.pass_)
        if key not in self._made:
            try:
                self._made[key] = self._make(build.pose(self.case), build.spec, key[1])
            except FmhaError as error:
                self._made[key] = error
        made = self._made[key]
        if isinstance(made, FmhaError):
            raise made
        return made

    def whole(self, build: Build) -> Kernel:
        """With the notes that a user reads."""
        return self._make(build.pose(self.case), build.spec, None)

    def starts(self, open_: Open) -> Iterator[Start]:
        """Each family's distinct kernels for the case. Families take turns, so that each one's default comes early."""
        case = self.case
        each_family = []
        for spec in stated_specs(case, open_ is Open.EVERYTHING):
            pinned = open_ is Open.UNSTATED and _is_resolved(case, spec)
            candidates = Candidates(spec, families.family_of(spec).builds(spec.arch), Open.FUSING if pinned else open_)
            each_family.append([(candidates, build) for build in candidates.starts(_orders(case, open_))])
        seen = set()
        for candidates, build in filter(None, chain.from_iterable(zip_longest(*each_family))):
            try:
                kernel = self.of(build)
            except FmhaError:
                continue
            identity = build.spec.family, identity_of(kernel, build)
            if identity not in seen:
                seen.add(identity)
                yield Start(candidates, build, kernel)


def stated_specs(case: Case, other_families: bool = False) -> list[Spec]:
    """The case's spec with what its dump states; for an architecture alone, that of each family which takes it."""
    text = _stated_text(case)
    if not is_architecture(text):
        spec = Spec.parse(text)
        families.family_of(spec)  # refuses an unknown family or option
        portable = {name: value for name, value in spec.options.items() if name in _PORTABLE}
        others = [Spec(name, spec.arch, portable) for name in FAMILIES if other_families and name != spec.family]
        return [families.with_call(spec, case.call), *others]
    specs = []
    for name in FAMILIES:
        spec = Spec.parse(f"{name}:{text}")
        try:
            families.family_of(spec)
        except BadInput:  # it lacks one of the options
            continue
        specs.append(families.with_call(spec, case.call))
    return specs


def refusal(case: Case) -> FmhaError | None:
    """Why the spec as it is stated has no modelled kernel for the case, if it has none."""
    text = _stated_text(case)
    alone = is_architecture(text)
    errors = {}
    for spec in [Spec.parse(f"{name}:{text}") for name in FAMILIES] if alone else [Spec.parse(text)]:
        try:
            plain_kernel(case, families.with_call(spec, case.call))
        except FmhaError as error:
            errors[spec.family] = error
        else:
            return None
    if not alone:
        return next(iter(errors.values()))
    reasons = "".join(f"\n  {family}: {error}" for family, error in errors.items())
    return NoKernel(f"no family has a modelled kernel for this problem on {text}:{reasons}")


def default_kernel(case: Case) -> Kernel | None:
    """The first that `resolve` tries for the case: as a rule, the stated spec with its defaults."""
    return next((start.kernel for start in Kernels(case).starts(Open.UNSTATED)), None)


def gate_spec(ran: Kernel, stated: str | None) -> str:
    """What a real kernel's run is held to: the spec that it ran under, less the fusing that nobody stated."""
    fusing = families.family_of(ran.spec).builds(ran.spec.arch).fusing_options
    given = Spec.parse(stated).options if stated else {}
    return str(ran.spec.with_options(**dict.fromkeys(fusing - given.keys())))


def _stated_text(case: Case) -> str:
    """The spec as the user gave it. It may be an architecture alone, so the dump's arguments cannot apply yet."""
    return spec_of(replace(case, call={})).strip()


def _is_resolved(case: Case, spec: Spec) -> bool:
    """A resolved spec, as results and case files hold it, means one build: even what it leaves to the dispatcher."""
    try:
        return plain_kernel(case, spec).spec == spec
    except FmhaError:
        return False


def _orders(case: Case, open_: Open) -> list[bool]:
    """The values of `deterministic` to try. A deterministic backward has no `dq_acc` to dump."""
    given = case.problem.deterministic
    is_open = open_ is not Open.FUSING and "deterministic" in case.unstated  # a stated one is part of the problem
    has_gradients = case.outputs.keys() - {"o", "lse"}
    return [given, not given] if is_open and has_gradients and "dq_acc" not in case.tensors else [given]
