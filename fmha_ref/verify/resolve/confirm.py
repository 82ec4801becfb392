"""Confirming a build on the whole dump. What a whole run finds wrong joins the sample, and the search goes on."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fmha_ref.backends.interface import Settings
from fmha_ref.backends.model import KeptForward, walk
from fmha_ref.families.builds import Change
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case, Reading
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import KEY_SIDE, head_of, logical_shapes
from fmha_ref.verify.bits import differs
from fmha_ref.verify.blocks import NAMES, SIDES, Block, as_matrix, block_at, score_total
from fmha_ref.verify.compare import Comparison, compare, require_outputs, with_host_sums
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT
from fmha_ref.verify.replay import group_sum
from fmha_ref.verify.resolve.candidates import (
    Build,
    Candidates,
    Kernels,
    MakeKernel,
    Open,
    Start,
    identity_of,
    plain_kernel,
    refusal,
)
from fmha_ref.verify.resolve.misses import Misses, Replays
from fmha_ref.verify.resolve.sample import Sample, first_blocks, telling_blocks
from fmha_ref.verify.resolve.search import Search, Trial

CHEAP = 2**22  # scores, up to which whole runs are not rationed
MOST_ROUNDS = 12
_SPARE_RUNS = 4  # on a cheap dump; a large one gets one
_SAME_KERNEL = 0.1  # a build that misses less than this share of every output is the dump's kernel, with a fault
_MISREAD = 0.25  # a dump whose axes are read in the wrong order differs in more than this share of some output


@dataclass(frozen=True)
class Resolution:
    """The build that gives a whole dump or, if none does, the closest one."""

    comparison: Comparison
    build: Build
    is_default: bool  # the build is the stated spec with its defaults
    blocks: tuple[Block, ...] = ()  # the sample, as it has grown
    builds_tried: int = 1
    looser: tuple[Kernel, ...] = ()  # builds with a wider bound that were not stated, and so were not adopted
    looser_allows: str | None = None  # the spec of one whose bound does allow the dump


def resolve(case: Case, settings: Settings, open_: Open) -> Resolution:
    """Raises BadInput if the dump is right only when it is read in another way, since only the user can say so."""
    require_outputs(case)
    rounds = Rounds(case, settings, open_)
    resolution = rounds.run()
    if resolution and resolution.comparison.matches:
        return resolution
    missed = _missed_share(resolution.comparison) if resolution else 1
    for reading in case.other_readings:
        if _gives_dump(reading, case, settings, open_, other_axes=missed > _MISREAD):
            raise BadInput(reading.message)
    # Where the stated kernel has no model, a dump that no other build resembles may well be right.
    if missed > _SAME_KERNEL and (error := refusal(case)):
        raise error
    if resolution is None:
        raise rounds.errors[0]
    return resolution


def _missed_share(comparison: Comparison) -> float:
    return max(check.unexplained / max(check.elements, 1) for check in comparison.tensors.values())


def _gives_dump(reading: Reading, case: Case, settings: Settings, open_: Open, other_axes: bool) -> bool:
    """A reading that takes the axes in another order is tried only with `other_axes`."""
    try:
        other = replace(reading.read(), kernel=case.kernel)
        other_options = other.problem != case.problem and logical_shapes(other.problem) == logical_shapes(case.problem)
        if not (other_axes or other_options):
            return False
        resolution = Rounds(other, settings, open_).run(exact_only=True)
    except FmhaError:  # read like that, it is no problem that a kernel takes
        return False
    return resolution is not None and resolution.comparison.matches


class Rounds:
    """One search, in rounds: the sample picks a build, and that is run whole."""

    def __init__(self, case: Case, settings: Settings, open_: Open, make: MakeKernel = plain_kernel) -> None:
        self.case = case
        self.settings = settings
        self.open_ = open_
        self.kernels = Kernels(case, make)
        self.errors: list[FmhaError] = []  # of kernels that lack one of the dump's outputs, or store another type
        self.builds_tried = 0
        self._best: Resolution | None = None
        self._only_explains = False
        self._blocks: list[Block] = []
        self._begun: set[Hashable] = set()  # whole runs
        self._finished: set[Hashable] = set()
        self._forwards: dict[Hashable, KeptForward] = {}
        self._looser: list[Kernel] = []
        self._looser_allows: str | None = None

    def run(self, after: Resolution | None = None, exact_only: bool = False) -> Resolution | None:
        """None if no build could be compared.

        `after` is a narrower search that failed; it stands unless a build beats it.
        With `exact_only`, only a build that gives the whole sample is run whole.
        """
        first = next(self._starts(), None)
        if first is None:
            return after
        self.case = with_host_sums(self.case, first.kernel)
        if after:
            self._resume(after)
        self._blocks = self._blocks or first_blocks(self.case, first.kernel)
        if after or exact_only or self._has_rivals(first):
            self._search(exact_only)
        if not exact_only and not self._is_found:
            self._run_defaults()
        return self._best and replace(
            self._best,
            blocks=tuple(dict.fromkeys(self._blocks)),
            builds_tried=max(self.builds_tried, 1),
            looser=tuple(self._looser),
            looser_allows=self._looser_allows,
        )

    def sample_also(self, blocks: tuple[Block, ...]) -> "Rounds":
        """Begin with these blocks, in place of those that need no comparison to choose."""
        self._blocks += blocks
        return self

    def _starts(self) -> Iterator[Start]:
        return self.kernels.starts(self.open_)

    def _resume(self, after: Resolution) -> None:
        self._best = after
        self._only_explains = True
        # Many builds will be tried, so each side keeps two blocks: those that differ most and least, or else its first.
        blocks = list(dict.fromkeys([*telling_blocks(after.comparison), *after.blocks]))
        for side in NAMES:
            self._blocks += [block for block in blocks if block.side == side][:2]
        self._finished.add(identity_of(after.comparison.resolved, after.build))
        self._looser += after.looser
        self._looser_allows = after.looser_allows

    def _has_rivals(self, first: Start) -> bool:
        """Whether anything at all is open. If not, a sample would only cost time."""
        candidates, build, kernel = first
        changes: list[Change] = []
        for direction in kernel.passes:
            changes += candidates.builds.variants.get(direction, ())
            if direction in candidates.builds.fusing:
                changes += candidates.builds.fusing[direction].seen
        others = chain(candidates.changed(build, changes), (start.build for start in self._starts()))
        return any(other != build for other in others)

    def _search(self, exact_only: bool) -> None:
        # Whole runs for builds that the sample does not single out: they are only closer, or as good as a failed one.
        spare_runs = _SPARE_RUNS if score_total(self.case) <= CHEAP else 1
        for _ in range(MOST_ROUNDS):
            trial, standing = self._pick()
            if trial is None or (exact_only and not trial.misses.none):
                return
            singled_out = standing is None or (trial.misses.none and standing.count > 0)
            if standing and not singled_out:
                if not (spare_runs and trial.misses.beats(standing)):
                    return
                spare_runs -= 1
            # Other fusing shows in about one score of ten million, which a sample can well lack.
            unsure = trial.misses.none and trial.candidates.opens_fusing
            if not self._run_whole(trial.candidates, trial.build, unsure) or self._is_found:
                return

    @property
    def _is_found(self) -> bool:
        return self._best is not None and self._best.comparison.matches

    def _pick(self) -> tuple[Trial | None, Misses | None]:
        """The best build on the sample; and what the best that has been run whole misses of it."""
        replays = Replays(Sample.of(self.case, self._blocks), self.kernels, self._finished, self._looser)
        search = Search(replays)
        trial = search.best(self._starts(), self._only_explains)
        if trial and not trial.misses.none:
            trial = search.solve_fusing(trial) or trial
        self.builds_tried = max(self.builds_tried, replays.kernels_tried)
        return trial, replays.in_all(self._best.build) if self._best else None

    def _run_defaults(self) -> None:
        """A sample does not follow stray stores, so it can reject the very kernel that made them."""
        for candidates, build, kernel in self._starts():
            if build.spec != candidates.stated or build.deterministic != self.case.problem.deterministic:
                continue
            if self._is_found or identity_of(kernel, build) in self._finished:
                continue
            if self._best is None or self._stores_astray(kernel):
                self._run_whole(candidates, build)
        if self._best is None and not self.errors and (first := next(self._starts(), None)):
            self._run_whole(first.candidates, first.build)

    def _stores_astray(self, kernel: Kernel) -> bool:
        case = self.case
        try:
            report = walk(kernel, case.problem, case.placement, case.selection, case.tensors)
        except FmhaError:  # it does not take these strides
            return False
        return any(not fault.kind.endswith("read") for fault in report.faults)

    def _forward_of(self, kernel: Kernel, build: Build) -> KeptForward | None:
        """Builds that differ only in the backward share one run of the forward. Only the last is kept."""
        if len(kernel.passes) < 2:
            return None
        identity = build.spec.family, identity_of(replace(kernel, passes={"forward": kernel.passes["forward"]}), build)
        self._forwards = {identity: self._forwards.get(identity, KeptForward())}
        return self._forwards[identity]

    def _run_whole(self, candidates: Candidates, build: Build, unsure: bool = False) -> bool:
        """False if there is nothing more to learn from this build. An `unsure` one stops at its first difference."""
        case = build.pose(self.case)
        kernel = self.kernels.whole(build)
        identity = identity_of(kernel, build)
        if identity in self._finished:
            return False
        on_store = EarlyStop(case, kernel) if unsure and identity not in self._begun else None
        self._begun.add(identity)
        try:
            comparison = compare(case, self.settings, kernel, on_store, self._forward_of(kernel, build))
        except Differs as stop:
            self._blocks.append(stop.block)
            return True
        except FmhaError as error:
            self._finished.add(identity)
            self.errors.append(error)
            return False
        self._finished.add(identity)
        is_default = build == Build(candidates.stated, self.case.problem.deterministic)
        by_bound = any(check.method == "bound" for name, check in comparison.tensors.items() if name in ORDER_DEPENDENT)
        if candidates.is_looser(build, kernel) and (by_bound or not comparison.matches):
            self._looser.append(kernel)
            if comparison.matches and not self._looser_allows:
                self._looser_allows = comparison.kernel
            return True
        if self._best is None or comparison.unexplained < self._best.comparison.unexplained:
            self._best = Resolution(comparison, build, is_default)
        self._blocks += telling_blocks(comparison)
        return True


_STORED = ("o", "lse", "dk", "dv")  # dQ is added, in any order


class Differs(Exception):
    def __init__(self, block: Block) -> None:
        self.block = block


class EarlyStop:
    """Give it to the model as `on_store`. It raises Differs at the first store of other values than the dump's."""

    def __init__(self, case: Case, kernel: Kernel) -> None:
        self._case = case
        self._kernel = kernel
        whole_rows = case.selection.rows is None
        self._names = [name for name in _STORED if name in case.outputs and name not in case.digits and whole_rows]
        self._terms: dict[tuple[str, int, int, int], dict[int, np.ndarray]] = {}  # of dk and dv, by query head

    def __call__(self, name: str, sequence: Sequence, head: int, top: int, values: np.ndarray) -> None:
        case = self._case
        if name not in self._names or values.dtype != case.tensors[name].dtype:
            return
        if name in KEY_SIDE:
            first = head - head % case.problem.group
            key = name, sequence.batch, first, top
            self._terms.setdefault(key, {})[head] = values
            if len(self._terms[key]) < case.problem.group:
                return
            terms = self._terms.pop(key)
            values = group_sum(self._kernel.backward, [terms[member] for member in sorted(terms)])
            head = first
        got = as_matrix(head_of(case.problem, name, case.tensors[name], sequence, head))[top : top + len(values)]
        if differs(got, values[: len(got), : got.shape[1]]).any():
            raise Differs(block_at(self._kernel, SIDES[name], sequence, head, top))
