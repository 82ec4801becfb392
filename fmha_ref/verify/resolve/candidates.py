"""Which builds a dump may have come from. What the user stated must hold, and the other options are open."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from enum import Enum
from itertools import chain, zip_longest
from typing import NamedTuple

from fmha_ref.backends.interface import spec_of
from fmha_ref.families import registry as families
from fmha_ref.families.alterations import ALTERATIONS
from fmha_ref.families.builds import Builds, Change, Description, OptionGroup
from fmha_ref.families.kernel import Direction, Kernel, KernelKey
from fmha_ref.families.spec import Spec
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError, NoKernel

MakeKernel = Callable[[Case, Spec, Direction | None], Kernel]
"""Resolves a spec for a case: every pass, or only the one named."""


class Open(Enum):
    """How much of the build is found from the dump."""

    FUSING = 0  # a gate: only the compiler's fusing, unless it is stated. Other options take their defaults
    UNSTATED = 1  # whatever the spec, the flags and the dump leave out
    EVERYTHING = 2  # --identify: even what is stated


class Candidate(NamedTuple):
    """A build to try. `deterministic` belongs to the problem, but it only changes the order of sums."""

    spec: Spec
    deterministic: bool

    def applied_to(self, case: Case) -> Case:
        """The case as this build would have run it."""
        if self.deterministic != case.problem.deterministic:
            case = replace(case, problem=replace(case.problem, deterministic=self.deterministic))
        return replace(case, kernel=str(self.spec))

    def with_options(self, change: Change) -> "Candidate":
        """The same build with these options set."""
        return self._replace(spec=self.spec.with_options(**change))


def make_kernel(case: Case, spec: Spec, only: Direction | None = None) -> Kernel:
    """The kernel that a spec gives for a case."""
    return families.resolve(spec, case.problem, case.pass_, case.placement, only)


class Candidates:
    """The builds that are open for one case. A search meets most of them many times, so their kernels are kept."""

    def __init__(self, case: Case, open_: Open, make: MakeKernel = make_kernel) -> None:
        self.case = case
        self.open_ = open_
        self._make = make
        self._kernels: dict[tuple[Candidate, Direction | None], Kernel | FmhaError] = {}
        self._descriptions: dict[str, Description] = {}
        specs = _stated_specs(case, other_families=open_ is Open.EVERYTHING)
        self._stated = {spec.family: spec for spec in specs}
        self._builds = {spec.family: families.family_of(spec).builds(spec.arch) for spec in specs}
        # A resolved spec, as results and case files hold it, means one build, even in what it leaves to the dispatcher.
        self._all_open = {spec.family for spec in specs if open_ is Open.UNSTATED and not _is_resolved(case, spec)}
        self._implied: set[tuple[str, str]] = set()  # each a family and an option
        for spec in specs:
            self._state_what_outputs_imply(spec)

    def _state_what_outputs_imply(self, spec: Spec) -> None:
        candidate = Candidate(spec, self.case.problem.deterministic)
        for output, change in self.builds_of(candidate).implied_by.items():
            if output in self.case.outputs:
                (candidate,) = self.changed(candidate, [change])
                self._implied |= {(spec.family, name) for name in change}
        self._stated[spec.family] = candidate.spec

    def widened(self) -> "Candidates":
        """The candidates of the same case with every option open. They keep the kernels that these have resolved."""
        wider = Candidates(self.case, Open.EVERYTHING, self._make)
        wider._kernels = self._kernels
        return wider

    def starts(self) -> Iterator[Candidate]:
        """Where searches begin: each family's default, and each other choice of the options that both passes share.

        A family that the user named comes first, and the others take turns, so that every default comes early.
        Builds that give the same bits come once.
        """
        each_family = [self._family_starts(spec) for spec in self._stated.values()]
        named = () if is_architecture(_stated_text(self.case)) else each_family.pop(0)
        return chain(named, filter(None, chain.from_iterable(zip_longest(*each_family))))

    def _family_starts(self, stated: Spec) -> Iterator[Candidate]:
        case = self.case
        given = case.problem.deterministic
        # A stated `deterministic` is part of the problem, even under --identify. With it there is no dq_acc to dump.
        is_open = self.open_ is not Open.FUSING and "deterministic" in case.unstated and "dq_acc" not in case.tensors
        has_gradients = case.outputs.keys() - {"o", "lse"}
        orders = [given, not given] if is_open and has_gradients else [given]
        default = Candidate(stated, given)
        builds = self.builds_of(default)
        shared = self.changed(default, [{}, *builds.shared])
        shared.sort(key=lambda each: len(stated.options.items() - each.spec.options.items()))  # the nearest first
        seen: set[Hashable] = set()
        distinct = []
        for candidate in self._unseen((Candidate(each.spec, order) for each in shared for order in orders), seen):
            distinct.append(candidate)
            yield candidate
        for cast in builds.casts:
            yield from self._unseen((self._with_cast(each, cast) for each in distinct), seen)

    def _with_cast(self, candidate: Candidate, cast: Change) -> Candidate:
        """The candidate with those options of the change that its kernels read."""
        read = self.kernel(candidate).spec.options
        return self.changed(candidate, [{name: value for name, value in cast.items() if name in read}])[0]

    def _unseen(self, candidates: Iterable[Candidate], seen: set[Hashable]) -> Iterator[Candidate]:
        """Those that have a kernel whose identity is not in `seen`, which gains it."""
        for candidate in candidates:
            try:
                key = self.identity(candidate)
            except FmhaError:  # the family has no such kernel for this problem
                continue
            if key not in seen:
                seen.add(key)
                yield candidate

    def in_each_release(self, candidate: Candidate) -> dict[str | None, Candidate]:
        """The candidate's very kernel in each release of its family that runs it, by `version`. A search tries one."""
        identity = self.identity(candidate)
        found: dict[str | None, Candidate] = {}
        for other in [candidate, *self.changed(candidate, self.builds_of(candidate).shared)]:
            with suppress(FmhaError):  # that release has no kernel for this problem
                if self.identity(other) == identity:
                    found.setdefault(self.kernel(other).spec.options.get("version"), other)
        return found

    def builds_of(self, candidate: Candidate) -> Builds:
        """What the candidate's family lists."""
        return self._builds[candidate.spec.family]

    def groups_of(self, candidate: Candidate) -> list[OptionGroup]:
        """The groups of a described kernel's options in which some option is open."""
        return [
            group
            for group in self._description(candidate).groups
            if (self.open_ is Open.EVERYTHING or not group.must_be_stated)
            and any(self.is_open(candidate, name) for change in group.changes for name in change)
        ]

    def known_kernels(self, candidate: Candidate) -> list[Candidate]:
        """The candidate as each described kernel that is known to exist, as far as the options are open."""
        return self.changed(candidate, self._description(candidate).known)

    def _description(self, candidate: Candidate) -> Description:
        family, arch = candidate.spec.family, candidate.spec.arch
        if family not in self._descriptions:
            describe = self._builds[family].describe
            spec = Spec(family, arch) if self.open_ is Open.EVERYTHING else self._stated[family]
            self._descriptions[family] = describe(spec, self.case.problem) if describe else Description()
        return self._descriptions[family]

    def without_unread(self, candidate: Candidate) -> Candidate:
        """The candidate without the options that a search has added and that its kernel does not read."""
        kept = {name for each in self.kernel(candidate).passes.values() for name in each.options}
        kept |= self._stated[candidate.spec.family].options.keys()
        return candidate.with_options(dict.fromkeys(candidate.spec.options.keys() - kept))

    def changed(self, candidate: Candidate, changes: Iterable[Change]) -> list[Candidate]:
        """The candidate with each of these changes, as far as their options are open."""
        results = []
        for change in changes:
            allowed = {name: value for name, value in change.items() if self.is_open(candidate, name)}
            results.append(candidate.with_options(allowed))
        return list(dict.fromkeys(results))

    def is_open(self, candidate: Candidate, option: str) -> bool:
        """Whether the search may change this option of the candidate's family."""
        family = candidate.spec.family
        if (family, option) in self._implied:
            return False
        if self.open_ is Open.EVERYTHING:
            return True
        builds = self._builds[family]
        if self._stated[family].options.keys() & {option, *builds.decided_by.get(option, ())}:
            return False
        return self.has_open_choices(candidate) or option in builds.fusing_options

    def has_open_choices(self, candidate: Candidate) -> bool:
        """Whether more is open than the compiler's fusing."""
        return self.open_ is Open.EVERYTHING or candidate.spec.family in self._all_open

    def is_default(self, candidate: Candidate) -> bool:
        """Whether it is the stated spec, with nothing added."""
        return candidate == Candidate(self._stated[candidate.spec.family], self.case.problem.deterministic)

    def widens_bound(self, candidate: Candidate, kernel: Kernel) -> bool:
        """Whether an option that the user did not state makes it sum dQ in 16 bits, where `legal` allows far more."""
        add = kernel.backward.unordered_add if "backward" in kernel.passes else None
        if add is None or add.format.bits >= 32:
            return False
        stated = self._stated[candidate.spec.family].options
        looser = {(name, str(value)) for name, value in self.builds_of(candidate).looser.items()}
        return bool(looser.intersection(candidate.spec.options.items()).difference(stated.items()))

    def kernel(self, candidate: Candidate, only: Direction | None = None) -> Kernel:
        """The candidate's kernel, or one pass of it. Raises NoKernel or NotModelled if there is none."""
        if self.case.pass_ != "both":
            only = self.case.pass_
        if (candidate, only) not in self._kernels:
            try:
                self._kernels[candidate, only] = self._make(candidate.applied_to(self.case), candidate.spec, only)
            except FmhaError as error:
                self._kernels[candidate, only] = error
        kernel = self._kernels[candidate, only]
        if isinstance(kernel, FmhaError):
            raise kernel
        return kernel

    def kernel_with_notes(self, candidate: Candidate) -> Kernel:
        """The candidate's kernel for a whole run, with the notes that the user reads."""
        return self._make(candidate.applied_to(self.case), candidate.spec, None)

    def identity(self, candidate: Candidate, kernel: Kernel | None = None, with_fusing: bool = True) -> Hashable:
        """A key that is equal for builds that give the same bits, as when two families or releases run one kernel.

        `kernel` may hold only some of the candidate's passes.
        """
        builds = self.builds_of(candidate)
        fusing = set() if with_fusing else builds.fusing_options
        alterations = {name: value for name, value in candidate.spec.options.items() if name in ALTERATIONS}
        passes = []
        for direction, pass_kernel in (kernel or self.kernel(candidate)).passes.items():
            key = pass_kernel.key or KernelKey(repr(pass_kernel.instance))
            taken = pass_kernel.options
            ignored = key.covers | fusing
            options = {builds.synonyms.get(name, name): str(taken[name]) for name in taken if name not in ignored}
            options |= alterations
            if direction == "backward" and candidate.deterministic:
                options["deterministic"] = "true"
            else:  # the device's size then acts only through the instance that is chosen
                options.pop("compute_units", None)
            passes.append((direction, key.value, frozenset(options.items()), pass_kernel.pipeline.host_change))
        return tuple(passes)


def is_architecture(text: str) -> bool:
    """Whether a spec names no family, as in `gfx942` or `gfx942,version=2025`."""
    return bool(re.match(r"\s*(gfx|sm)\w+\s*(,|$)", text, re.IGNORECASE))


def as_described(case: Case, open_: Open) -> Case | None:
    """The case under the family that describes any kernel, if the user has left the family open."""
    text = _stated_text(case)
    spec = _parsed(text)[0]
    options = spec.options
    if not is_architecture(text):
        if open_ is not Open.EVERYTHING or spec.family == families.DESCRIBED_FAMILY:
            return None
        options = {name: value for name, value in options.items() if name in families.DEVICE_OPTIONS}
    described = Spec(families.DESCRIBED_FAMILY, spec.arch, options)
    try:
        make_kernel(case, described)
    except FmhaError:  # it lacks one of the options, or a feature of the problem
        return None
    # Arguments of a call, such as a choice of rounding, mean nothing to that family, and yet they bind.
    return None if case.call else replace(case, kernel=str(described))


def default_kernel(case: Case) -> Kernel | None:
    """The first kernel that `resolve` tries for the case. As a rule, that is the stated spec with its defaults."""
    candidates = Candidates(case, Open.UNSTATED)
    return next(map(candidates.kernel, candidates.starts()), None)


def why_no_kernel(case: Case) -> FmhaError | None:
    """The error that the stated spec gives for the case, or None if it has a modelled kernel."""
    text = _stated_text(case)
    errors = {}
    for spec in _parsed(text):
        try:
            make_kernel(case, families.with_call(spec, case.call))
        except FmhaError as error:
            errors[spec.family] = error
        else:
            return None
    if not is_architecture(text):
        return next(iter(errors.values()))
    reasons = "".join(f"\n  {family}: {error}" for family, error in errors.items())
    return NoKernel(f"no family has a modelled kernel for this problem on {text}:{reasons}")


def gate_spec(ran: Kernel, stated: str | None) -> str:
    """The spec that a real kernel's run is held to: the one that it ran under, less any fusing that was not stated."""
    fusing = families.family_of(ran.spec).builds(ran.spec.arch).fusing_options
    given = Spec.parse(stated).options if stated else {}
    return str(ran.spec.with_options(**dict.fromkeys(fusing - given.keys())))


def _stated_text(case: Case) -> str:
    """The spec as the user gave it. It may be an architecture alone, so the dump's arguments cannot apply yet."""
    return spec_of(replace(case, call={})).strip()


def _parsed(text: str) -> list[Spec]:
    """An architecture alone stands for a spec of each family."""
    if is_architecture(text):
        return [Spec.parse(f"{family}:{text}") for family in families.SEARCHED_FAMILIES]
    return [Spec.parse(text)]


def _stated_specs(case: Case, other_families: bool) -> list[Spec]:
    """The stated spec of each family that is searched, with the options that the dump's own arguments state."""
    text = _stated_text(case)
    specs = []
    for spec in _parsed(text):
        try:
            families.family_of(spec)
        except BadInput:  # there is no such family, or it lacks one of the options
            if is_architecture(text):
                continue
            raise
        specs.append(families.with_call(spec, case.call))
        if other_families and not is_architecture(text) and spec.family != families.DESCRIBED_FAMILY:
            device = {name: value for name, value in spec.options.items() if name in families.DEVICE_OPTIONS}
            specs += [Spec(family, spec.arch, device) for family in families.SEARCHED_FAMILIES if family != spec.family]
    return specs


def _is_resolved(case: Case, spec: Spec) -> bool:
    try:
        return make_kernel(case, spec).spec == spec
    except FmhaError:
        return False
