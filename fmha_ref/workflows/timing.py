"""How long some work will take on this machine. If that may be long, a small problem of the same kind is timed.

`backends/cost.py` only has to know how the time grows from that problem to the real one.
"""

import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace

from fmha_ref.backends import cost, interface, model
from fmha_ref.backends.interface import CaseLike, Settings, kernel_of, spec_of
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import Recipe

WORTH_TIMING = 4  # seconds at the usual rates
_LONG_ENOUGH = 0.12  # seconds of a trial
_FIRST_TRIAL = 0.04  # seconds for each thread, at the usual rates
_GROWTH = 4
_LEAST_RISE = 2.5  # of the time from one trial to the next. With less, most of it is the start of a run
_SHORTEST = 128  # rows or keys to which a sequence is cut
_MOST_IN_A_GROUP = 8
_CORES_OF_A_GPU = 150  # an H100 computes a large model about as fast as so many cores

Cost = Callable[[Recipe], float]  # seconds on one core, at the usual rates
Trial = Callable[[Recipe], float]  # does the work, and gives the seconds that it took


def walk_seconds(case: CaseLike, kernel: Kernel, long_enough: float = _LONG_ENOUGH) -> float:
    """The time to walk the kernel's addresses alone. More and more heads are walked, until that takes long enough.

    No rate would do: the first of some heads that are alike stands for them all, unless it has findings or pages.
    """
    problem = case.problem
    heads = case.selection.chosen_heads(problem)
    sequences = sorted(case.selection.chosen_sequences(problem), key=lambda each: (each.seqlen_k, each.seqlen_q))
    count = problem.group
    while True:
        some_heads = heads[-count:]
        length = min(max(count // len(heads), 1), len(sequences))
        middle = sequences[(len(sequences) - length) // 2 :][:length]  # so as many are alike as in the whole
        batches = tuple(sorted(each.batch for each in middle))
        part = replace(case.selection, batches=batches, heads=tuple(some_heads))
        start = time.process_time()
        model.walk(kernel, problem, case.placement, part, getattr(case, "tensors", {}))
        seconds = time.process_time() - start
        share = length * len(some_heads) / (len(sequences) * len(heads))
        if share == 1 or (seconds > long_enough and count > problem.group) or seconds > _GROWTH * long_enough:
            return seconds / share
        count *= _GROWTH


def seconds_here(
    case: CaseLike, kernel: Kernel | None, settings: Settings, model_runs: int = 1, float64_runs: int = 0
) -> float:
    """The time to make any seeded inputs, and to run the kernel's model and float64 attention so many times."""
    threads = thread_count(settings.threads)
    on_cpu = Settings(threads=threads)
    work: list[tuple[float, Cost, Trial]] = [
        (cost.input_seconds(case), cost.input_seconds, lambda recipe: _timed(lambda: recipe.case(threads))),
        (float64_runs * cost.float64_seconds(case), cost.float64_seconds, _trial_of("float64", on_cpu)),
    ]
    of_model = model_runs * cost.model_seconds(case, kernel) if kernel else 0
    total = 0.0
    if settings.device == "cpu":
        work.append((of_model, _model_cost, _trial_of("model", on_cpu)))
    else:  # a small problem would show only what a launch costs
        total += of_model / _CORES_OF_A_GPU
    for usual, cost_of, trial in work:
        is_long = usual / threads > WORTH_TIMING
        total += usual * _pace(case, usual, threads, cost_of, trial) if is_long else usual / threads
    return total


def model_pace(case: CaseLike, usual: float) -> float:
    """The model's time for such a case on one of this machine's cores, over its time at the usual rates.

    `usual` is that of all the work for which this case stands.
    """
    return _pace(case, usual, 1, _model_cost, _trial_of("model", Settings(threads=1)))


def _model_cost(recipe: Recipe) -> float:
    return cost.model_seconds(recipe, kernel_of(recipe))


def _timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _trial_of(backend: str, settings: Settings) -> Trial:
    def trial(recipe: Recipe) -> float:
        case = recipe.case(thread_count(settings.threads))
        return _timed(lambda: interface.run(case, backend, settings))

    return trial


def _pace(case: CaseLike, usual: float, threads: int, cost_of: Cost, trial: Trial) -> float:
    """The seconds here for each second of `cost_of`. A trial grows until it can be timed, or the work proves short."""
    budget = _FIRST_TRIAL * threads
    previous = math.inf
    try:
        while True:
            recipe = _smaller(case, cost_of, budget)
            seconds = trial(recipe)
            budget *= _GROWTH
            if seconds >= _LONG_ENOUGH:  # which it may have spent on loading or compiling code
                seconds = min(seconds, trial(recipe))
            pace = seconds / cost_of(recipe)
            is_settled = seconds >= max(_LONG_ENOUGH, _LEAST_RISE * previous)
            if is_settled or budget > usual or pace * usual < WORTH_TIMING:
                return pace
            previous = seconds
    except FmhaError:  # no kernel takes the smaller problem
        return 1 / threads


def _smaller(case: CaseLike, cost_of: Cost, budget: float) -> Recipe:
    """A problem like the case's that costs about this much: with fewer heads, and if need be shorter ones."""
    problem = case.problem
    heads = cost.heads_by_lengths(problem, case.selection)
    longest = max(heads, key=lambda each: heads[each] * each.seqlen_q * each.seqlen_k)
    spec = spec_of(case) if case.kernel else None

    def recipe_of(length: int, groups: int) -> Recipe:
        return Recipe(_cut(problem, longest, length, groups), case.pass_, spec)

    length = max(longest.seqlen_q, longest.seqlen_k, 1)
    while length > _SHORTEST and cost_of(recipe_of(length, 1)) > budget:
        length = max(length * 3 // 4 // _SHORTEST, 1) * _SHORTEST
    most_groups = max(heads[longest] // problem.group, 1)
    return recipe_of(length, min(max(int(budget / cost_of(recipe_of(length, 1))), 1), most_groups))


def _cut(problem: Problem, sequence: Sequence, length: int, groups: int) -> Problem:
    """About so many KV heads in all, whose sequences are this one, cut to this length."""
    kv_heads = min(groups, problem.kv_heads)
    heads = kv_heads * min(problem.group, _MOST_IN_A_GROUP)
    batch = groups // kv_heads
    seqlens_q = (max(min(sequence.seqlen_q, length), 1),) * batch
    seqlens_k = (max(min(sequence.seqlen_k, length), 1),) * batch
    return replace(
        problem,
        heads=heads,
        kv_heads=kv_heads,
        seqlens_q=seqlens_q,
        seqlens_k=seqlens_k,
        starts_q=problem.starts_q and (0, *itertools.accumulate(seqlens_q)),
        starts_k=problem.starts_k and (0, *itertools.accumulate(seqlens_k)),
        bias=problem.bias and (1, 1),
        alibi=problem.alibi and (1,),
        launch_seqlen_q=0,
        launch_seqlen_k=0,
        min_seqlen_q=0,
    )
