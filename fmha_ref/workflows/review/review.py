"""The course of a review: what changed, what is dispatched, which kernels run in which order, and when it ends."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.plans.change import Breakage
from fmha_ref.families.registry import FAMILIES, family_named
from fmha_ref.gpu.emulator.instruction_sets import EMULATED
from fmha_ref.problem.errors import BadInput, Unavailable
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.printing import shell_line
from fmha_ref.workflows.pools import WORKERS_DIED, Pool
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.recipe_flags import flags_of, flags_of_sources
from fmha_ref.workflows.review.edges import edges_of
from fmha_ref.workflows.review.report import KernelReport, Regression, Review
from fmha_ref.workflows.review.survey import AnyChange, Call, Survey, Touched, survey
from fmha_ref.workflows.review.trial import Outcome
from fmha_ref.workflows.review.work import Done, Job, Task

# The most used first, and then the others that the emulator runs.
ARCHS = ("gfx942", "gfx950", "gfx1201", *EMULATED, *(name for name, gpu in GPUS.items() if gpu.vendor == "amd"))
_OTHER_CALLS = 3  # kinds of call, besides a kernel's usual one, that get the first few edges
_EDGES_OF_OTHER_CALLS = 2
_ENOUGH_REGRESSIONS = 3
_AFTER_A_REGRESSION = 20  # seconds for which others are still looked for
_LEAST_SECONDS = 5  # for running kernels, even if dispatch has used the budget up
_MOST_ORDERED = 200  # kernels. No budget reaches further


@dataclass(frozen=True)
class Options:
    """How a review runs."""

    backend: str = "emulator"
    budget: float = 480  # seconds
    accepts_other_bits: bool = False
    keep_going: bool = False  # after a regression
    progress: Callable[[float, str], None] = lambda share, text: None


def changes_between(base: Path, head: Path, archs: Sequence[str] = ()) -> list[AnyChange]:
    """One for each library that both folders hold. Raises BadInput if there is none."""
    for arch in archs:
        check_choice("--arch", arch, sorted(set(ARCHS)))
    archs = tuple(dict.fromkeys(archs or ARCHS))
    held = []
    for root in (base, head):
        if not root.is_dir():
            raise BadInput(f"'{root}' is not a folder. Give two checkouts; `git worktree add FOLDER COMMIT` makes one")
        held.append([name for name in FAMILIES if family_named(name).change(root, root, ())])
        if not held[-1]:
            raise BadInput(
                f"'{root}' is no checkout of AITER or CK: it holds neither hsa/ nor example/ck_tile/01_fmha/"
            )
    if set(held[0]).isdisjoint(held[1]):
        raise BadInput(f"'{base}' and '{head}' are checkouts of different libraries")
    changes = (family_named(name).change(base, head, archs) for name in FAMILIES)
    return [change for change in changes if change]


def review(changes: Sequence[AnyChange], pool: Pool, options: Options) -> Review:
    """Each change gets an equal share of the time that is left."""
    start = time.time()
    found = Review(options.backend, options.budget)
    for change in changes:
        found.files += change.files
        found.not_run += change.not_run
        found.notes += change.notes
        found.regressions += map(_of_breakage, change.broken)
    found.not_run = [file for file in found.not_run if file not in found.files]  # Another family runs those.
    active = [change for change in changes if change.specs]
    for number, change in enumerate(active):
        now = time.time()
        deadline = now + (start + options.budget - now) / (len(active) - number)
        touched = _compare_dispatch(change, pool, found, options)
        deadline = max(deadline, time.time() + _LEAST_SECONDS)
        _Runs(Job(change, options.backend, deadline), touched, found, options).run(replace(pool, ahead=1))
    found.seconds = time.time() - start
    return found


def _of_breakage(breakage: Breakage) -> Regression:
    command = shell_line("fmha-ref", *breakage.command) if breakage.command else ""
    return Regression(breakage.kind, "", (breakage.what,), command=command)


def _compare_dispatch(change: AnyChange, pool: Pool, found: Review, options: Options) -> list[Touched]:
    """Report the kernels that are lost. Returns those that are touched, in the order in which they are to run."""

    def died(item: object) -> Survey:
        raise Unavailable(WORKERS_DIED)

    surveys = []
    for (done,) in pool.map(partial(survey, change), ([each] for each in change.specs), died):
        surveys.append(done)
        options.progress(0, f"dispatch: {done.spec} {done.direction}, {done.calls} calls")
    surveys.sort(key=lambda each: change.specs.index((each.spec, each.direction)))
    touched: dict[str, Touched] = {}
    for each in surveys:
        found.calls += each.calls
        found.notes += each.notes
        found.unchecked += each.unchecked
        for kernel, one in each.touched.items():
            touched.setdefault(kernel, one)
    reached = {file for each in touched.values() for file in each.reach.objects}
    found.not_run += (file for file in change.files if file.endswith(".co") and file not in reached)
    for error in dict.fromkeys(each.does_not_build for each in surveys if each.does_not_build):
        found.regressions.append(Regression("does not build", "", (error,)))
    losing = {(each.spec.arch, each.direction): each for each in reversed(surveys) if each.lost}
    found.regressions += (_of_lost_calls(change, each) for each in reversed(losing.values()))
    return _in_order(list(touched.values()), options.backend)


def _of_lost_calls(change: AnyChange, found: Survey) -> Regression:
    def size(lost: tuple[Call, str, str]) -> tuple[int, int]:
        call = lost[0]
        return len(call.options), sum(each.seqlen_q * each.seqlen_k for each in call.problem().sequences)

    call, kernel, cause = min(found.lost, key=size)
    kernels = len({name for _, name, _ in found.lost})
    reasons = (
        f"{len(found.lost)} of {found.calls} calls, which {kernels} of BASE's kernels took, now have no kernel",
        cause,
    )
    flags = flags_of(call.recipe())
    command = shell_line("fmha-ref", "dispatch", *flags, *flags_of_sources(change.head))
    return Regression("lost kernel", f"{call.spec.arch} {kernel}", reasons, shell_line(*flags), command)


def _in_order(touched: list[Touched], backend: str) -> list[Touched]:
    """The nearest first. Among those, each next is the least like all before it, by the words of their names."""
    words = {id(each): {*re.split(r"[_/ ]", each.title), each.calls[0].direction} for each in touched}
    seen: set[str] = set()
    kinds: set[tuple[str, str]] = set()

    def rank(each: Touched) -> tuple[object, ...]:
        call = each.calls[0]
        cannot_run = backend == "emulator" and call.spec.arch not in EMULATED
        is_plain = call.options.keys() <= {"dtype", "hdim", "hdim_v", "mask"}
        has_like = (call.spec.arch, call.direction) in kinds
        novelty = len(words[id(each)] - seen) if has_like else 0
        has_its_pass = any(direction == call.direction for _, direction in kinds)
        return cannot_run, each.reach.distance, has_like, has_its_pass, -novelty, not is_plain

    ordered: list[Touched] = []
    left = list(touched)
    while left and len(ordered) < _MOST_ORDERED:
        best = min(range(len(left)), key=lambda index: rank(left[index]))
        ordered.append(chosen := left.pop(best))
        seen |= words[id(chosen)]
        kinds.add((chosen.calls[0].spec.arch, chosen.calls[0].direction))
    return ordered + left


class _Runs:
    """Runs the touched kernels of one change, until all are done or its time is up."""

    def __init__(self, job: Job, touched: list[Touched], found: Review, options: Options) -> None:
        self._job = job
        self._found = found
        self._options = options
        self._tasks = [list(_tasks_of(number, each)) for number, each in enumerate(touched)]
        self._reports = [
            KernelReport(each.title, each.reach.through, len(tasks))
            for each, tasks in zip(touched, self._tasks, strict=True)
        ]
        self._worse: dict[int, Done] = {}  # by kernel
        self._start = time.time()
        self._end = job.deadline
        if found.regressions:
            self._hurry()

    def run(self, pool: Pool) -> None:
        """Add the kernels and their regressions to the review."""
        total = sum(map(len, self._tasks))
        finished = 0
        for results in pool.map(self._job.run, self._chunks(), _of_death):
            for done in results:
                self._note(done)
            finished += len(results)
            spent = (time.time() - self._start) / max(self._end - self._start, 1e-9)
            self._options.progress(max(finished / total, min(spent, 1)), self._reports[results[0].task.kernel].line)
        self._found.kernels += self._reports
        worse = [[done] for done in self._worse.values() if self._counts(done)]
        shrunk = [done for (done,) in pool.map(self._job.shrink, iter(worse), lambda done: done)]
        self._found.regressions += map(self._regression, sorted(shrunk, key=lambda done: done.task.kernel))

    def _chunks(self) -> Iterator[list[Task]]:
        """A kernel that has to be built gets all its edges at once. Others take turns, the first with a lead."""
        build_seconds = self._job.change.build_seconds
        chunks = self._tasks
        if not build_seconds:
            turns = sorted(
                ((turn + 0.25 * task.kernel, task) for tasks in chunks for turn, task in enumerate(tasks)),
                key=lambda each: each[0],
            )
            chunks = [[task] for _, task in turns]
        for number, chunk in enumerate(chunks):
            is_first = number == 0 and not self._found.regressions
            if time.time() + build_seconds > self._end and not is_first:
                return
            if not self._is_settled(chunk[0].kernel):
                yield chunk

    def _is_settled(self, kernel: int) -> bool:
        """Other bits alone settle nothing: a later problem may show what they mend, or a worse fault."""
        done = self._worse.get(kernel)
        has_failed = bool(done and done.outcome and done.outcome.kind != "other bits")
        return has_failed or bool(self._reports[kernel].cannot_run)

    def _note(self, done: Done) -> None:
        kernel = done.task.kernel
        if done.is_late:
            return
        was_settled = self._is_settled(kernel)
        self._reports[kernel].add(edges_of(done.task.call)[done.task.edge].name, done.outcome, done.seconds)
        if done.outcome and done.outcome.status == "unchecked":
            self._found.unchecked.append(done.outcome.reasons[0])
        if done.outcome and done.outcome.status == "traded" and not self._found.trades:
            self._found.trades.append(self._regression(done))
        if done.outcome is None or done.outcome.status != "worse" or was_settled:
            return
        if done.outcome.kind == "other bits":
            self._worse.setdefault(kernel, done)
        else:
            self._worse[kernel] = done
            self._hurry()

    def _hurry(self) -> None:
        if not self._options.keep_going:
            failed = len(self._found.regressions) + sum(map(self._is_settled, self._worse))
            self._end = min(self._end, time.time() + (_AFTER_A_REGRESSION if failed < _ENOUGH_REGRESSIONS else 0))

    def _counts(self, done: Done) -> bool:
        """A kernel that mends a fault may change its last bits."""
        assert done.outcome
        report = self._reports[done.task.kernel]
        if done.outcome.kind == "other bits" and (report.mends or self._options.accepts_other_bits):
            self._found.notes.append(f"{report.title} has other last bits than its model, within rounding of float64")
            return False
        report.is_worse = True
        return True

    def _regression(self, done: Done) -> Regression:
        assert done.recipe and done.outcome and done.outcome.kind
        flags = flags_of(done.recipe)
        command = _command(self._job, done.recipe, done.outcome)
        title = self._reports[done.task.kernel].title
        return Regression(done.outcome.kind, title, done.outcome.reasons, shell_line(*flags), command)


def _tasks_of(number: int, touched: Touched) -> Iterator[Task]:
    usual, *others = touched.calls
    unlike = {_traits(call): call for call in reversed(others)}
    for edge in range(len(edges_of(usual))):
        yield Task(number, usual, edge)
        if edge < _EDGES_OF_OTHER_CALLS:
            yield from (Task(number, call, edge) for call in list(reversed(unlike.values()))[:_OTHER_CALLS])


def _traits(call: Call) -> tuple[object, ...]:
    """Calls that differ in one of these may take other paths through one kernel. Only paged ones state their rows."""
    options = (call.options.get(name) for name in ("hdim", "mask", "heads", "seqlen_q"))
    return (*options, isinstance(call.lengths[0], tuple))


def _of_death(task: Task) -> Done:
    return Done(task, outcome=Outcome("unchecked", reasons=(WORKERS_DIED,)))


def _command(job: Job, recipe: Recipe, outcome: Outcome) -> str:
    words = [*flags_of(recipe), "--backend", job.backend, *flags_of_sources(job.change.head)]
    if outcome.has_base:
        return shell_line("fmha-ref", "compare", *words, *flags_of_sources(job.change.base, "against-"))
    return shell_line("fmha-ref", "diff", *words)
