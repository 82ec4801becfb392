"""CK of January 2026, given nothing but the architecture. Its runs are recorded, and must pass as in `diff`."""

import pytest

from fmha_ref.backends.interface import kernel_of
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.steps import verify_run
from fmha_ref.workflows.recipe import Recipe, usual_pass
from tests.recordings.trees import JANUARY_2026, PATCHED, given_tree

pytestmark = [pytest.mark.wide, pytest.mark.kernels]

CAUSAL_GQA = {"hdim": 128, "mask": "bottom_right", "heads": 4, "kv_heads": 2, "seqlen_q": 200, "seqlen_k": 300}
DETERMINISTIC = CAUSAL_GQA | {"deterministic": True}
# Each set of problems shares its kernels. With three compute units, a persistent kernel would give other bits.
PROBLEMS = {
    "plain": [("", {}), ("", {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_k": 256})],
    "deterministic": [(",compute_units=3", DETERMINISTIC), ("", DETERMINISTIC | {"kv_heads": 4})],
    "fp8": [("", CAUSAL_GQA | {"dtype": "fp8"})],
}


@pytest.mark.parametrize("kind", PROBLEMS)
@pytest.mark.parametrize("arch", ["gfx942", "gfx950", "gfx1201"])
def test_january_on_the_emulator(arch, kind):
    tree = given_tree(JANUARY_2026)
    for options, fields in PROBLEMS[kind]:
        problem = make_problem(**fields)
        result = tree.record(Recipe(problem, usual_pass(problem), f"ck_tile:{arch}{options}"))
        assert result.kernel.spec.options["version"] == "2026.01"
        verification = verify_run(result)
        assert verification, verification


def test_persistent_workers_that_span_heads_and_batches():
    """Each of three workers takes four key tiles, and a head has three."""
    tree = given_tree(PATCHED)
    shape = {"batch": 2, "heads": 2, "kv_heads": 1, "seqlen_q": 64, "seqlen_k": 384}
    problem = make_problem(**shape, mask="bottom_right", deterministic=True)
    recipe = Recipe(problem, "backward", "ck_tile:gfx942,compute_units=3")
    if not kernel_of(recipe, tree.sources).passes["backward"].instance.persistent:
        pytest.skip("this needs a tree whose deterministic backward is persistent")
    verification = verify_run(tree.record(recipe))
    assert verification, verification
