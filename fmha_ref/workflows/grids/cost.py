"""How long a grid will take, from a sample of its points."""

from collections.abc import Sequence

from fmha_ref.backends.cost import estimate_seconds
from fmha_ref.backends.interface import kernel_of
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.workflows.grids.grid import Grid, sample
from fmha_ref.workflows.grids.point import Point, recipe_of

_SAMPLE = 100
_SECONDS_A_CASE = 0.02  # inputs, layout and the memory report of the smallest problem
_EMULATOR_SLOWDOWN = 100  # against the model, to an order of magnitude


def core_seconds(grid: Grid, indices: Sequence[int], backend: str = "model", values: bool = True) -> float:
    """The seconds that these points take on one core. Without `values`, only addresses are walked."""
    chosen = sample(indices, _SAMPLE)
    seconds = sum(_SECONDS_A_CASE + _case_seconds(grid[index], backend, values) for index in chosen)
    return seconds * len(indices) / max(len(chosen), 1)


def _case_seconds(point: Point, backend: str, values: bool) -> float:
    recipe = recipe_of(point)
    try:
        kernel = kernel_of(recipe)
    except (NoKernel, NotModelled):  # such a case is skipped before its inputs are made
        return 0
    model_runs = _EMULATOR_SLOWDOWN if backend == "emulator" else 1
    return estimate_seconds(recipe, kernel, model_runs=model_runs, float64_runs=backend == "float64", values=values)
