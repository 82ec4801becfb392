"""What a worker does with a touched kernel: it poses problems at its edges, and shrinks one that fails."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import fmha_ref
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import DoesNotBuild, NotModelled
from fmha_ref.workflows.pools import check_version
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.review.edges import edges_of
from fmha_ref.workflows.review.paged_edges import PagedEdge
from fmha_ref.workflows.review.shrink import smallest
from fmha_ref.workflows.review.survey import AnyChange, Call, Dispatcher
from fmha_ref.workflows.review.trial import Outcome, Trial

_SHRINK_SECONDS = 15
_EDGES_FOR_A_TRADE = 12
_Reaches = Callable[[Recipe], bool]


class Task(NamedTuple):
    """One edge of one kernel."""

    kernel: int  # its index among the touched ones
    call: Call
    edge: int  # its index in `edges_of(call)`, whose functions do not pickle


class Done(NamedTuple):
    """A task's result. Without a recipe, the kernel takes no such problem, or time ran out."""

    task: Task
    recipe: Recipe | None = None
    outcome: Outcome | None = None
    seconds: float = 0
    is_late: bool = False


@dataclass(frozen=True)
class Job:
    """All that a worker needs."""

    change: AnyChange
    backend: str
    deadline: float  # by `time.time`, after which no problem starts
    version: str = fmha_ref.__version__

    def run(self, chunk: list[Task], threads: int | None = None) -> list[Done]:
        """The chunk's tasks are of one kernel. They end at the first on which HEAD is worse."""
        check_version(self.version)
        results = []
        for task in chunk:
            results.append(done := self._run(task, threads))
            if done.outcome and done.outcome.status == "worse" and done.outcome.kind != "other bits":
                break
        return results

    def shrink(self, chunk: list[Done], threads: int | None = None) -> list[Done]:
        """Each result again, on the smallest problem that gives its kind."""
        return [self._shrunk(done, threads) for done in chunk]

    @property
    def _trial(self) -> Trial:
        return Trial(self.change.base, self.change.head, self.backend)

    def _reaches(self, call: Call) -> _Reaches:
        """A test of whether a problem goes to the kernel that this call goes to."""

        @cache
        def dispatchers(spec: str) -> list[Dispatcher]:
            return [Dispatcher(Spec.parse(spec), call.direction, side) for side in (self.change.head, self.change.base)]

        def kernel_of(recipe: Recipe) -> str | None:
            head, base = dispatchers(str(recipe.kernel))
            try:
                now = head(recipe.problem, recipe.placement).instance
            except NotModelled:
                return None
            try:
                before = base(recipe.problem, recipe.placement).instance
            except (DoesNotBuild, NotModelled):
                before = None
            reach = now and self.change.reach(before, now)
            return reach.kernel if reach else None

        wanted = kernel_of(call.recipe())
        return lambda recipe: kernel_of(recipe) == wanted

    def _run(self, task: Task, threads: int | None) -> Done:
        start = time.time()
        if start > self.deadline:
            return Done(task, is_late=True)
        reaches = self._reaches(task.call)
        edge = edges_of(task.call)[task.edge]
        recipe = edge.recipe(task.call, reaches)
        if recipe is None:
            return Done(task)
        recipe, outcome = self._judge(recipe, reaches, threads)
        is_fault = outcome.kind in ("new finding", "wrong output")
        needs_base = isinstance(edge, PagedEdge) and (edge.needs_base or edge.is_far)
        if is_fault and needs_base and not outcome.has_base:
            outcome = Outcome("not run", reasons=(f"a new kernel fails on {edge.name}, as many released ones do",))
        elif is_fault and edge.is_far and self._mends_an_ordinary_problem(task.call, reaches, threads):
            outcome = outcome._replace(status="traded")
        return Done(task, recipe, outcome, time.time() - start)

    def _judge(self, recipe: Recipe, reaches: _Reaches, threads: int | None) -> tuple[Recipe, Outcome]:
        """Where both sides are wrong, an old fault can hide a new one. Then each tensor's place is tried by itself."""
        outcome = self._trial.judge(recipe, threads)
        places = recipe.placement.tensors if outcome.status == "both wrong" else {}
        for name in places if len(places) > 1 else ():
            alone = replace(recipe, placement=replace(recipe.placement, tensors={name: places[name]}))
            if time.time() > self.deadline or not reaches(alone):
                continue
            found = self._trial.judge(alone, threads)
            if found.status == "worse":
                return alone, found
        return recipe, outcome

    def _mends_an_ordinary_problem(self, call: Call, reaches: _Reaches, threads: int | None) -> bool:
        edges = [edge for edge in edges_of(call) if not edge.is_far][:_EDGES_FOR_A_TRADE]
        recipes = filter(None, (edge.recipe(call, reaches) for edge in edges))
        return any(self._trial.judge(recipe, threads, always_base=True).status == "mended" for recipe in recipes)

    def _shrunk(self, done: Done, threads: int | None) -> Done:
        assert done.recipe and done.outcome
        kind = done.outcome.kind
        if kind == "does not build":
            return done
        reaches = self._reaches(done.task.call)
        outcomes = [done.outcome]

        def fails(recipe: Recipe) -> bool:
            if reaches(recipe) and (outcome := self._trial.judge(recipe, threads)).kind == kind:
                outcomes.append(outcome)
                return True
            return False

        recipe = smallest(done.recipe, fails, _SHRINK_SECONDS)
        return done._replace(recipe=recipe, outcome=outcomes[-1])
