"""A long estimate follows the machine. Here a clock that the test drives stands in for one."""

import pytest

from fmha_ref.backends import cost
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows import timing
from fmha_ref.workflows.recipe import Recipe

SHAPES = [
    {"batch": 2, "heads": 8, "seqlen_q": 8192, "causal": True},
    {"batch": 512, "heads": 64, "seqlen_q": 4},
    {"heads": 32, "kv_heads": 1, "seqlen_q": [3, 9000, 0], "seqlen_k": [70, 5000, 1], "alibi": True},
]


def estimate(monkeypatch, recipe, slowdown):
    """The estimate where the model takes `slowdown` times its usual time, and the usual times of the trials."""
    trials = []

    def trial(smaller):
        trials.append(cost.model_seconds(smaller, kernel_of(smaller)))
        return slowdown * trials[-1]

    monkeypatch.setattr(timing, "_trial_of", lambda backend, settings: trial)
    monkeypatch.setattr(cost, "input_seconds", lambda case: 0)
    return timing.seconds_here(recipe, kernel_of(recipe), Settings(threads=1)), trials


@pytest.mark.parametrize("slowdown", [0.1, 3])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_long_estimate_is_scaled_from_a_small_trial(monkeypatch, shape, slowdown):
    recipe = Recipe(make_problem(**shape), "both", "ck_tile:gfx942")
    usual = cost.model_seconds(recipe, kernel_of(recipe))
    seconds, trials = estimate(monkeypatch, recipe, slowdown)
    assert seconds == pytest.approx(slowdown * usual)
    assert 0 < slowdown * sum(trials) < 1.5


def test_short_work_is_not_timed(monkeypatch):
    recipe = Recipe(make_problem(seqlen_q=512), "both", "ck_tile:gfx942")
    assert estimate(monkeypatch, recipe, 3) == (cost.model_seconds(recipe, kernel_of(recipe)), [])


@pytest.mark.parametrize("lengths", [[4] * 4096, list(range(1, 4097)), [1, 2, 3, 4] * 1024])
def test_a_walk_is_estimated_from_some_heads(monkeypatch, lengths):
    """In this walk the first head of each length takes 5 ms, and every other 3 microseconds."""
    clock = [0.0]

    def walk(kernel, problem, placement, selection, tensors):
        heads = selection.slices(problem)
        clock[0] += 5e-3 * len({sequence.seqlen_q for sequence, _ in heads}) + 3e-6 * len(heads)

    monkeypatch.setattr(timing.model, "walk", walk)
    monkeypatch.setattr(timing.time, "process_time", lambda: clock[0])
    recipe = Recipe(make_problem(heads=256, seqlen_q=lengths), "forward")
    seconds = timing.walk_seconds(recipe, None)
    assert clock[0] < 1
    assert 0.5 < seconds / (5e-3 * len(set(lengths)) + 3e-6 * 4096 * 256) < 2
