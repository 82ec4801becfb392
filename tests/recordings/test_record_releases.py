"""What differs in bits between CK's releases, held to the machine code of trees that are in no package.

Each test needs one tree in FMHA_REF_CK_ROOT (see trees.py), and writes digests that the default run replays.
"""

import pytest

from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from tests.gpu.test_emulator_kernels import differences, summary
from tests.recordings.digests import record
from tests.recordings.trees import JANUARY_2026, JULY_2025, PATCHED, given_tree

pytestmark = [pytest.mark.kernels, pytest.mark.wide]
CAUSAL = {"mask": "bottom_right"}
GROUPS = {"seqlen_q": [70, 0, 9, 33], "seqlen_k": [150, 5, 0, 40]}


def recipe_of(spec, pass_, **options):
    problem = make_problem(**{"heads": 2, "kv_heads": 1, "seqlen_q": 150, "seqlen_k": 300, **options})
    return Recipe(problem, pass_, f"ck_tile:{spec}", seed=7)


def hold_to_machine_code(tree, recipe, **inputs):
    """Record the run, whose bits and findings must be the model's."""
    emulated = tree.record(recipe, with_findings=True, **inputs)
    modelled = run(emulated.case)
    assert not differences(emulated.case, emulated.outputs, modelled.outputs)
    assert summary(emulated) == summary(modelled)
    return emulated


@pytest.mark.parametrize(
    ("arch", "pass_", "options"),
    [
        ("gfx942", "forward", CAUSAL),
        ("gfx950", "forward", {"dtype": "fp16", "hdim": 128, **CAUSAL}),
        ("gfx950", "forward", {"dtype": "fp16", "hdim": 72, **CAUSAL}),
        ("gfx942", "forward", {"hdim": 32, "dropout_p": 0.2, **GROUPS}),
        ("gfx942", "backward", CAUSAL),
        ("gfx950", "backward", {"hdim": 128, "dropout_p": 0.2, "deterministic": True, **GROUPS}),
        ("gfx942", "backward", {"dtype": "fp16", "hdim": 72, "alibi": True, "seqlen_q": 70, "seqlen_k": 128}),
    ],
    ids=str,
)
def test_july(arch, pass_, options):
    hold_to_machine_code(given_tree(JULY_2025), recipe_of(f"{arch},version=flash-attn-2.8.3", pass_, **options))


@pytest.mark.parametrize("bias", [False, True], ids=["qr_async", "qr"])
@pytest.mark.parametrize(
    "options",
    [
        {"sink_tokens": 4, "seqlen_q": 330, "seqlen_k": 330},
        {"sink_tokens": 70, "seqlen_q": 330, "seqlen_k": 400},
        {"sink_tokens": 150, "seqlen_q": 500, "seqlen_k": 330},
    ],
    ids=str,
)
def test_january_s_sink_tokens(bias, options):
    recipe = recipe_of("gfx942,version=2026.01", "forward", heads=1, bias=bias, window=(30, 0), **CAUSAL, **options)
    hold_to_machine_code(given_tree(JANUARY_2026), recipe)


@pytest.mark.parametrize(("origin", "result"), [(JANUARY_2026, "nan"), (PATCHED, "zero")], ids=["january", "patched"])
def test_a_row_that_the_bias_hides(origin, result):
    """The patch is ROCm/composable_kernel #3326."""
    recipe = recipe_of(f"gfx942,version=2026.01,hidden_row={result}", "forward", bias=True, seqlen_q=40)
    hold_to_machine_code(given_tree(origin), recipe, hidden_rows=True)


def test_a_row_of_dot_do_o_on_several_lanes():
    """The patch is the reduction of ROCm/composable_kernel de52f6b5fc, with 8 columns for each lane."""
    recipe = recipe_of("gfx942,version=2026.01,dot_do_o_lanes=32", "backward", dtype="fp16", seqlen_q=70, seqlen_k=40)
    hold_to_machine_code(given_tree(PATCHED), recipe)


def test_the_backward_with_alibi_and_no_mask():
    """Nothing tests LSE for -inf there, so the compiler fuses its conversion. The pinned wheel is enough for this."""
    recipe = recipe_of("gfx942,version=2025", "backward", dtype="fp16", alibi=True)
    emulated = run(recipe.case(), "emulator")
    record(recipe, emulated.case, emulated.outputs, emulated.produced_by)
    assert not differences(emulated.case, emulated.outputs, run(emulated.case).outputs)
