"""How long a grid will take, from a sample of its points."""

from collections.abc import Sequence

import numpy as np

from fmha_ref.backends.cost import estimate_seconds, float64_seconds, input_seconds
from fmha_ref.backends.interface import kernel_of
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.workflows.grids.grid import Grid, sample
from fmha_ref.workflows.grids.point import Point, recipe_of

_SAMPLE = 100
_LONGEST_COUNTED = 2**14
_SECONDS_A_CASE = 0.02  # inputs, layout and the memory report of the smallest problem
_WALK_SHARE = 0.01  # of the model's time, for addresses alone
_SLOWER_THAN_THE_MODEL = {"emulator": 100}  # an order of magnitude


def core_seconds(grid: Grid, indices: Sequence[int], backend: str = "model", values: bool = True) -> float:
    """On one core. Without `values`, only addresses are walked."""
    chosen = sample(indices, _SAMPLE)
    seconds = sum(_SECONDS_A_CASE + _case_seconds(grid[index], backend, values) for index in chosen)
    return seconds * len(indices) / max(len(chosen), 1)


def _case_seconds(point: Point, backend: str, values: bool) -> float:
    model = _model_seconds(point)
    if not values or not model:  # a case without a model is skipped before its inputs are made
        return _WALK_SHARE * model
    recipe = recipe_of(point)
    seconds = _SLOWER_THAN_THE_MODEL.get(backend, 1) * model
    seconds += input_seconds(recipe.problem, recipe.pass_, recipe.selection)
    if backend == "float64":
        seconds += float64_seconds(recipe.problem, recipe.pass_, recipe.selection)
    return seconds


def _model_seconds(point: Point) -> float:
    """A schedule takes long to count if its sequences are, so those are counted shorter and scaled up."""
    shorter, scale = {"seqlen_k": point["seqlen_q"], **point}, 1
    for key in ("seqlen_q", "seqlen_k"):
        factor = ceil_div(int(np.max(shorter[key])), _LONGEST_COUNTED) or 1
        shorter[key], scale = ceil_div(np.array(shorter[key]), factor).tolist(), scale * factor
    recipe = recipe_of(shorter)
    try:
        return scale * estimate_seconds(kernel_of(recipe), recipe.problem, recipe.selection, threads=1)
    except (NoKernel, NotModelled):
        return 0
