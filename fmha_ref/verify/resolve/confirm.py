"""Confirming a build on the whole dump. The blocks that it gets wrong join the sample, and the search goes on.

An open build can cost twice as much as a pinned one if the dump has no LSE. Other fusing then shows in about one score
of ten million, so no sample finds it: the whole run stops at that score, and starts again with another build.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from fmha_ref.backends.interface import Settings
from fmha_ref.backends.model import KeptForward, walk
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case, Reading
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.head_batch import Head, HeadBatch
from fmha_ref.problem.tensors import KEY_SIDE, logical_shapes
from fmha_ref.tiles.access import Write
from fmha_ref.tiles.dq import WalkedDq
from fmha_ref.verify.bits import differs
from fmha_ref.verify.blocks import OUTPUTS_OF, SIDE_OF, Block, block_at, score_total
from fmha_ref.verify.compare import Comparison, compare, require_outputs
from fmha_ref.verify.legal.orders import ORDER_DEPENDENT
from fmha_ref.verify.replay import group_sum
from fmha_ref.verify.resolve.candidates import Candidate, Candidates, Open, as_described, is_architecture, why_no_kernel
from fmha_ref.verify.resolve.descent import Descent
from fmha_ref.verify.resolve.sample import DumpSample, failed_blocks, first_blocks
from fmha_ref.verify.resolve.search import Scoreboard, Search
from fmha_ref.verify.resolve.undecided import Undecided, undecided

SMALL_DUMP = 2**22  # scores, up to which an extra whole run is cheap
_MOST_ROUNDS = 12
_MOST_DESCENTS = 24
_MOST_WAITING_KEYS = 2**13  # of a group of heads, whose dK and dV an early stop keeps for each query head
_CLEARLY_CLOSER = 0.5
_SPARE_RUNS = 4  # on a small dump; a large one gets one
_SAME_KERNEL = 0.1  # a build that misses less than this share of every output is the dump's kernel, with a fault
_MISREAD = 0.25  # a dump whose axes are read in the wrong order differs in more than this share of some output


@dataclass(frozen=True)
class Resolution:
    """The build that gives a whole dump or, if none does, the closest one."""

    comparison: Comparison
    build: Candidate
    candidates: Candidates  # those from which it was picked
    is_default: bool  # the build is the stated spec with its defaults
    blocks: tuple[Block, ...] = ()  # the sample, as it has grown
    builds_tried: int = 1
    looser: tuple[Kernel, ...] = ()  # builds with a wider bound that were not stated, and so were not adopted
    looser_allows: str | None = None  # the spec of one whose bound does allow the dump
    undecided: Undecided | None = None  # for a described kernel that was found

    def pin(self, case: Case) -> str:
        """The flags that state this build, for the case as the user gave it."""
        flags = f"--kernel {self.comparison.kernel}"
        if self.build.deterministic != case.problem.deterministic:
            flags += " --deterministic" if self.build.deterministic else " --no-deterministic"
        return flags


def resolve(case: Case, settings: Settings, open_: Open) -> Resolution:
    """Find the build that gives the dump, or the closest.

    Raises BadInput if the dump is right only when its file is read in another way. Only the user can choose that.
    """
    require_outputs(case)
    resolver = Resolver(Candidates(case, open_), settings)
    described = as_described(case, open_)
    resolution = _find_in_any_family(resolver, described, settings, open_) if described else resolver.find()
    if resolution and resolution.comparison.matches:
        return resolution
    missed = 1.0
    if resolution:
        missed = max(check.unexplained / max(check.elements, 1) for check in resolution.comparison.tensors.values())
    for reading in case.other_readings:
        if _gives_dump(reading, case, settings, open_, other_axes=missed > _MISREAD):
            raise BadInput(reading.message)
    # Where the stated kernel has no model, a dump that resembles no other build may well be right.
    if (
        missed > _SAME_KERNEL
        and not (described and is_architecture(str(case.kernel)))
        and (error := why_no_kernel(case))
    ):
        raise error
    if resolution is None:
        raise resolver.errors[0]
    return resolution


def _find_in_any_family(modelled: "Resolver", case: Case, settings: Settings, open_: Open) -> Resolution | None:
    """A modelled kernel comes first, since its addresses are known too. `case` names the described one."""
    if modelled.has_exact_build(with_stray_stores=True):
        return modelled.find()
    described = Resolver(Candidates(case, open_), settings).find()
    if described and described.comparison.matches:
        return described
    closest = modelled.find()
    if described and (
        not closest or described.comparison.unexplained < _CLEARLY_CLOSER * closest.comparison.unexplained
    ):
        return described
    return closest


def _gives_dump(reading: Reading, case: Case, settings: Settings, open_: Open, other_axes: bool) -> bool:
    """A reading that takes the axes in another order is tried only with `other_axes`."""
    try:
        other = replace(reading.read(), kernel=case.kernel)
        other_options = other.problem != case.problem and logical_shapes(other.problem) == logical_shapes(case.problem)
        return (other_axes or other_options) and Resolver(Candidates(other, open_), settings).has_exact_build()
    except FmhaError:  # when it is read in this way, no kernel takes the problem
        return False


class Resolver:
    """One search, in rounds: the sample picks a candidate, which is then run on the whole dump.

    `blocks` are the first sample. By default, they are those with the longest sums.
    """

    def __init__(self, candidates: Candidates, settings: Settings, blocks: Iterable[Block] = ()) -> None:
        self.errors: list[FmhaError] = []  # of kernels that lack one of the dump's outputs, or store another type
        self._candidates = candidates
        self._case = candidates.case
        self._settings = settings
        self._blocks = list(blocks)
        self._best: Resolution | None = None
        self._builds_tried = 1
        self._started: set[Hashable] = set()  # the identities of whole runs
        self._finished: set[Hashable] = set()
        self._last_forward: dict[Hashable, KeptForward] = {}
        self._looser: list[Kernel] = []
        self._looser_allows: str | None = None
        self._descent: Descent | None = None

    def find(self) -> Resolution | None:
        """The best build, or None if there is none that can be compared with the dump."""
        first = next(self._candidates.starts(), None)
        if first is None:
            return None
        self._begin_sample(first)
        if not self._is_found and self._is_anything_open(first):  # if not, a sample would only cost time
            self._search()
        self._run_defaults()
        if self._best is None and not self.errors:
            self._run_whole(first)
        if self._best and self._descent and self._is_found and self._candidates.has_open_choices(first):
            self._best = replace(self._best, undecided=undecided(self._descent))
        return self._best and self._with_history(self._best)

    def improve_on(self, failed: Resolution) -> Resolution:
        """Go on from a narrower search that failed, to explain the failure. Its build stands unless one beats it."""
        self._best = failed
        self._finished.add(self._candidates.identity(failed.build, failed.comparison.resolved))
        self._looser += failed.looser
        self._looser_allows = failed.looser_allows
        # Many builds will be tried, so each side keeps two blocks: those that differ most and least, or else its first.
        blocks = list(dict.fromkeys([*failed_blocks(failed.comparison), *failed.blocks]))
        for side in OUTPUTS_OF:
            self._blocks += [block for block in blocks if block.side == side][:2]
        self._search(quick=True)
        self._run_defaults()
        return self._with_history(self._best)

    def has_exact_build(self, with_stray_stores: bool = False) -> bool:
        """Whether some build gives the dump. This is cheaper than `find`, since the closest build is of no interest."""
        if first := next(self._candidates.starts(), None):
            self._begin_sample(first)
            self._search(exact_only=True)
            if with_stray_stores:
                self._run_defaults(exact_only=True)
        return self._is_found

    @property
    def _is_found(self) -> bool:
        return self._best is not None and self._best.comparison.matches

    def _with_history(self, best: Resolution) -> Resolution:
        return replace(
            best,
            blocks=tuple(dict.fromkeys(self._blocks)),
            builds_tried=self._builds_tried,
            looser=tuple(self._looser),
            looser_allows=self._looser_allows,
        )

    def _begin_sample(self, first: Candidate) -> None:
        self._blocks = self._blocks or first_blocks(self._case, self._candidates.kernel(first))

    def _is_anything_open(self, first: Candidate) -> bool:
        builds = self._candidates.builds_of(first)
        if builds.describe:
            return bool(self._candidates.groups_of(first))
        others = []
        for direction in self._candidates.kernel(first).passes:
            others += self._candidates.changed(first, builds.variants.get(direction, ()))
            if direction in builds.fusing:
                others += self._candidates.changed(first, builds.fusing[direction].seen)
        return any(other != first for other in chain(others, self._candidates.starts()))

    def _search(self, quick: bool = False, exact_only: bool = False) -> None:
        """Run rounds until a build gives the dump. With `exact_only`, a candidate must give the whole sample."""
        candidates = self._candidates
        # Spare runs are for candidates that the sample does not single out, but that are closer than the best so far.
        spare_runs = _SPARE_RUNS if score_total(self._case) <= SMALL_DUMP else 1
        first = next(candidates.starts(), None)
        if first and candidates.builds_of(first).describe:
            start = self._best.build if self._best else first
            self._descend(Descent(candidates, start, goes_back=not quick), 0 if exact_only else min(1 + spare_runs, 2))
            return
        for _ in range(_MOST_ROUNDS):
            scores = Scoreboard(DumpSample(self._case, self._blocks), candidates, self._finished, self._looser)
            search = Search(scores)
            candidate = search.best(quick)
            if candidate is None:
                return
            if not scores.in_all(candidate).none:
                candidate = search.solve_fusing(candidate) or candidate
            misses = scores.in_all(candidate)
            self._builds_tried = max(self._builds_tried, scores.kernels_tried)
            if exact_only and not misses.none:
                return
            if self._best:
                to_beat = scores.in_all(self._best.build)
                singled_out = misses.none and to_beat.count > 0
                if not singled_out:
                    if not (spare_runs and misses.beats(to_beat)):
                        return
                    spare_runs -= 1
            del scores, search  # the sample holds a copy of the inputs, and the whole run needs the room
            fusing = candidates.builds_of(candidate).fusing_options
            may_fuse_otherwise = misses.none and any(candidates.is_open(candidate, option) for option in fusing)
            if not self._run_whole(candidate, stop_early=may_fuse_otherwise) or self._is_found:
                return

    def _descend(self, descent: Descent, inexact_runs: int) -> None:
        """The rounds for a described kernel. Only so many candidates that miss some of the sample are run whole."""
        self._descent = descent
        # The backward's blocks wait until a run has come through the forward, whose last bits they may depend on.
        waiting = [block for block in self._blocks if block.direction == "backward"]
        if len(waiting) == len(self._blocks) or score_total(self._case) <= SMALL_DUMP or self._best:
            waiting = []
        self._blocks = [block for block in self._blocks if block not in waiting]
        for round_ in range(_MOST_DESCENTS):
            descent.add(self._blocks)
            is_exact = descent.search() or descent.solve_fusing()
            if waiting and not is_exact:
                self._blocks, waiting = self._blocks + waiting, []
                continue
            self._builds_tried = max(self._builds_tried, descent.kernels_tried)
            if not is_exact and not inexact_runs:
                return
            inexact_runs -= not is_exact
            stop_early = is_exact and round_ < _MOST_DESCENTS - 1
            if not self._run_whole(self._candidates.without_unread(descent.best), stop_early) or self._is_found:
                break
            if waiting and self._blocks[-1].direction == "backward":  # That run says only that they are now needed.
                self._blocks, waiting = self._blocks[:-1] + waiting, []
                self._started.clear()
        descent.add(waiting)

    def _run_defaults(self, exact_only: bool = False) -> None:
        """A replay does not follow stray stores, so the sample can reject the very kernel that made them.

        Nor does it hold dbias or dsink, so a described kernel that gives the sample may not be the only one.
        """
        if self._is_found:
            return
        for candidate in filter(self._candidates.is_default, self._candidates.starts()):
            if self._is_found or self._candidates.identity(candidate) in self._finished:
                continue
            is_only_one = self._best is None and not exact_only
            gives_sample = self._descent and self._descent.cost(candidate, self._descent.blocks, enough=1) == 0
            if is_only_one or gives_sample or self._has_stray_stores(self._candidates.kernel(candidate)):
                self._run_whole(candidate)

    def _has_stray_stores(self, kernel: Kernel) -> bool:
        case = self._case
        try:
            report = walk(kernel, case.problem, case.placement, case.selection, case.tensors)
        except FmhaError:  # it does not take these strides
            return False
        return any(not fault.kind.endswith("read") for fault in report.faults)

    def _kept_forward(self, candidate: Candidate, kernel: Kernel) -> KeptForward | None:
        """Builds that differ only in the backward share one run of the forward. Only the last forward is kept."""
        if len(kernel.passes) < 2:
            return None
        forward = replace(kernel, passes={"forward": kernel.passes["forward"]})
        key = candidate.spec.family, self._candidates.identity(candidate, forward)
        if key not in self._last_forward:
            self._last_forward = {key: KeptForward()}
        return self._last_forward[key]

    def _run_whole(self, candidate: Candidate, stop_early: bool = False) -> bool:
        """Compare the whole dump with a candidate. Returns False if that taught the search nothing new."""
        case = candidate.applied_to(self._case)
        kernel = self._candidates.kernel_with_notes(candidate)
        identity = self._candidates.identity(candidate, kernel)
        if identity in self._finished:
            return False
        watcher = _EarlyStop(case, kernel) if stop_early and identity not in self._started else None
        self._started.add(identity)
        try:
            comparison = compare(case, self._settings, kernel, watcher, self._kept_forward(candidate, kernel))
        except _StoreDiffers as stop:
            self._blocks.append(stop.block)
            return True
        except FmhaError as error:
            self._finished.add(identity)
            self.errors.append(error)
            return False
        self._finished.add(identity)

        # A build with a wider bound that was not stated is adopted only if it matches without that bound.
        by_bound = any(check.method == "bound" for name, check in comparison.tensors.items() if name in ORDER_DEPENDENT)
        if self._candidates.widens_bound(candidate, kernel) and (by_bound or not comparison.matches):
            self._looser.append(kernel)
            if comparison.matches and not self._looser_allows:
                self._looser_allows = comparison.kernel
            return True
        if self._best is None or comparison.unexplained < self._best.comparison.unexplained:
            self._best = Resolution(comparison, candidate, self._candidates, self._candidates.is_default(candidate))
        self._blocks += failed_blocks(comparison)
        return True


class _StoreDiffers(Exception):
    def __init__(self, block: Block) -> None:
        self.block = block


class _EarlyStop:
    """A watcher of the model. It ends a run at the first store that differs from the dump, to save the rest of it."""

    def __init__(self, case: Case, kernel: Kernel) -> None:
        self._case = case
        self._kernel = kernel
        stored = ["o", "lse", "dk", "dv"] if case.selection.rows is None else []
        if stored and "backward" in kernel.passes and isinstance(kernel.backward.dq, WalkedDq):  # others add it up
            stored.append("dq")
        self._names = [name for name in stored if name in case.outputs and name not in case.digits]
        self._groups: dict[Hashable, dict[int, np.ndarray]] = defaultdict(dict)  # tiles of dK and dV, by query head

    def __call__(self, write: Write) -> None:
        case = self._case
        name = write.name
        if name not in self._names or write.values.dtype != case.tensors[name].dtype:
            return
        heads = write.heads.members
        values = write.values
        if name in KEY_SIDE and self._kernel.backward.group_sum == "host" and name not in case.per_head:
            heads, values = self._finished_groups(write)
        if not heads:
            return
        batch = HeadBatch(case.problem, heads)
        rows = slice(write.box.top, min(write.box.top + values.shape[1], batch.length(name)))
        got = batch.take(name, case.per_head.get(name, case.tensors[name]), rows)
        got = got if got.ndim == 3 else got[..., None]
        wrong = differs(got, values[:, : got.shape[1], : got.shape[2]]).any(axis=(1, 2))
        if wrong.any():
            sequence, head = heads[wrong.argmax()]
            first_head = head - head % case.problem.group if name in KEY_SIDE else head
            raise _StoreDiffers(block_at(self._kernel, SIDE_OF[name], sequence, first_head, rows.start))

    def _finished_groups(self, write: Write) -> tuple[list[Head], np.ndarray]:
        """A tile of dK or dV waits for its group's other heads. Give the groups that are now whole, and their sums."""
        group = self._case.problem.group
        if group == 1:
            return write.heads.members, write.values
        finished = {}
        for (sequence, head), values in zip(write.heads.members, write.values, strict=True):
            first = sequence, head - head % group
            key = write.name, first, write.box.top
            if write.box.top < _MOST_WAITING_KEYS:
                self._groups[key][head] = values
                if len(self._groups[key]) == group:
                    finished[first] = self._groups.pop(key)
        if not finished:
            return [], write.values
        members = [np.stack([each[head + n] for (_, head), each in finished.items()]) for n in range(group)]
        return list(finished), group_sum(self._kernel.backward, members)
