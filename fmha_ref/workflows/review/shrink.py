"""Makes a failing problem as small as it can be while it still fails."""

import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.paging import shuffled_paging
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import existing_pages
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.workflows.recipe import Recipe

# One row, and the two sides of each size of tile.
_LENGTHS = (1, 2, 16, 17, 32, 33, 64, 65, 128, 129, 192, 193, 256, 257, 384, 385, 512, 513)


def smallest(recipe: Recipe, fails: Callable[[Recipe], bool], seconds: float) -> Recipe:
    """Takes one step after another for as long as one still fails, and time is left."""
    end = time.monotonic() + seconds
    tried = {repr(recipe)}
    steps = _steps(recipe)
    while time.monotonic() < end and (step := next(steps, None)):
        try:
            smaller = step()
        except FmhaError:  # no such problem
            continue
        if repr(smaller) not in tried:
            tried.add(repr(smaller))
            if fails(smaller):
                recipe = smaller
                steps = _steps(recipe)
    return recipe


def _steps(recipe: Recipe) -> Iterator[Callable[[], Recipe]]:
    problem = recipe.problem
    placement = recipe.placement

    def changed(**fields: object) -> Callable[[], Recipe]:
        return lambda: replace(recipe, **fields)  # type: ignore[arg-type]

    def reshaped(change: Callable[[], Problem]) -> Callable[[], Recipe]:
        return lambda: replace(recipe, problem=change(), selection=Selection())

    if not recipe.selection.whole:  # Its size is the point, and all of it would take hours.
        return
    yield changed(placement=Placement())
    yield changed(values="normal")
    yield reshaped(lambda: replace(problem, softmax_scale=make_problem(hdim=problem.hdim_q).softmax_scale))
    for name in placement.tensors:
        yield changed(placement=replace(placement, tensors={name: placement[name]}))
    yield changed(placement=replace(placement, fill=0))
    yield changed(placement=replace(placement, tight=False))
    for heads, kv_heads in ((1, 1), (2, 2), (2, 1)):
        if heads < problem.heads and not problem.bias:
            yield reshaped(partial(replace, problem, heads=heads, kv_heads=kv_heads))
    for batch in range(problem.batch if problem.batch > 1 else 0):
        yield reshaped(partial(_with_lengths, problem, *(x[:batch] + x[batch + 1 :] for x in _sides(problem))))
    rows, keys = _sides(problem)
    for most in _LENGTHS:
        fewer_rows, fewer_keys = (tuple(min(n, most) for n in side) for side in (rows, keys))
        for lengths in ((fewer_rows, fewer_keys), (fewer_rows, keys), (rows, fewer_keys)):
            yield reshaped(partial(_with_lengths, problem, *lengths))


def _sides(problem: Problem) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return problem.seqlens_q, problem.seqlens_k


def _with_lengths(problem: Problem, rows: tuple[int, ...], keys: tuple[int, ...]) -> Problem:
    """Without gaps between sequences. Pages are scattered anew, and a large pool keeps its size."""
    starts_q, starts_k = ((0, *itertools.accumulate(side)) if problem.varlen else None for side in (rows, keys))
    bias = problem.bias and (1 if problem.varlen else len(rows), problem.heads)
    alibi = problem.alibi and (len(rows),)
    paging = problem.paging
    if paging:
        pages = None if existing_pages(problem) is None else paging.pages
        paging = shuffled_paging(keys, paging.page_size, pages, paging.v_in_k)
        starts_k = None
    return replace(
        problem,
        seqlens_q=rows,
        seqlens_k=keys,
        starts_q=starts_q,
        starts_k=starts_k,
        bias=bias,
        alibi=alibi,
        paging=paging,
    )
