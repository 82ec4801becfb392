"""The long runs: real kernels write golden/digests/, and must give again what is already there.

After a run that adds a line, `python -m tests.regenerate evidence` brings the package's index up to date.
"""

import pytest

from fmha_ref.backends.interface import run
from tests.families import aiter_objects
from tests.gpu.emulator_support import needs_decoder
from tests.recordings import problems
from tests.recordings.digests import make_sums_cancel, record

pytestmark = pytest.mark.wide
AITER_OBJECTS = aiter_objects.modelled(2025) + aiter_objects.modelled(2026)


def run_and_record(recipe, backend, with_findings=False):
    case = recipe.case()
    result = run(case, backend)
    assert not result.unstable
    record(recipe, case, result.outputs, result.produced_by, report=result.memory if with_findings else None)


@pytest.mark.kernels
@pytest.mark.parametrize("variant", problems.CK_VARIANTS, ids=str)
def test_ck_on_the_emulator(variant):
    needs_decoder(variant.arch)
    for recipe in problems.ck_recipes(variant):
        run_and_record(recipe, "emulator", with_findings="atomics=raw" in variant.options)


@pytest.mark.kernels
@pytest.mark.parametrize("recipe", list(problems.rare_ck_recipes()), ids=lambda recipe: recipe.kernel)
def test_rarer_kernels_of_ck_on_the_emulator(recipe):
    needs_decoder("gfx942")
    run_and_record(recipe, "emulator")


@pytest.mark.kernels
@pytest.mark.parametrize("code_object", AITER_OBJECTS, ids=aiter_objects.label)
def test_aiter_on_the_emulator(code_object):
    """A backward of 2025 takes D from a kernel of CK's. Here D is an input, and so is not among the digests."""
    needs_decoder(code_object.arch)
    for recipe in problems.aiter_recipes(code_object):
        case = recipe.case()
        make_sums_cancel(case.problem, case.tensors)
        given_d = recipe.pass_ == "backward" and aiter_objects.label(code_object).startswith("2025")
        outputs, _ = aiter_objects.emulate(case, run(case).outputs["d"] if given_d else None)
        if given_d:
            outputs.pop("d", None)
        record(recipe, case, outputs, "emulated", cancelling=True)


@pytest.mark.gpu
def test_flash_attention_2_on_an_sm90_gpu():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm90 GPU")
    for recipe in problems.flash_attn_2_recipes():
        run_and_record(recipe, "torch")
