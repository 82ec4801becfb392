"""AITER's tags on the emulator, with `--aiter-root`. These runs write the digests that the default tests replay."""

from dataclasses import replace

import pytest

from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.aiter import checkout
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify.known import is_listed
from tests.families import aiter_objects, aiter_tags
from tests.gpu.emulator_support import needs_decoder
from tests.recordings import awkward, awkward_aiter, problems
from tests.recordings.digests import make_sums_cancel, record

pytestmark = [pytest.mark.wide, pytest.mark.kernels]


def check_and_record(recipe, cancelling):
    spec = Spec.parse(recipe.kernel)
    needs_decoder(spec.arch)
    tag = spec.options["version"]
    case = recipe.case()
    if cancelling:
        make_sums_cancel(case.problem, case.tensors)
    without_version = replace(case, kernel=str(spec.with_options(version=None)))
    real = run(without_version, "emulator", Settings(sources=Sources(aiter_root=aiter_tags.checkout_of(tag))))
    model = run(case)
    assert str(real.kernel) == str(model.kernel)
    assert aiter_objects.differences(case, model.outputs, real.outputs) == {}
    record(recipe, case, real.outputs, real.produced_by, cancelling=cancelling, tree=f"ROCm/aiter v{tag}")
    assert all(is_listed(race, (), real.kernel, real.objects) for race in real.memory.find("race"))


@pytest.mark.parametrize("kernel", aiter_tags.one_of_each_design(), ids=aiter_objects.label)
def test_each_design_that_only_tags_have(kernel):
    check_and_record(problems.aiter_recipes(kernel)[0], cancelling=True)


@pytest.mark.parametrize("recipe", aiter_tags.gfx1250_recipes(), ids=lambda recipe: recipe.kernel)
def test_gfx1250(recipe):
    check_and_record(recipe, cancelling=False)


@pytest.mark.parametrize("kernel", aiter_tags.one_of_each_design(), ids=aiter_objects.label)
def test_offsets_past_4_gib(kernel):
    sources = Sources(aiter_root=aiter_tags.checkout_of(kernel.release.name))
    for name, recipe in awkward.cases(awkward_aiter._cdna_subject(kernel), ("batches", "carry", "carrystarts")):
        case = recipe.case()
        assert awkward.on_the_model(case).differences(awkward.on_the_emulator(case, sources)) == [], name


def test_the_list_of_files_is_that_of_the_tags():
    assert checkout.FILES.read_text() == aiter_tags.files_text(), "run: python -m tests.regenerate aiter"


@pytest.mark.parametrize("name", checkout.HISTORY)
def test_a_checkout_is_taken_as_its_own_tag(name):
    sources = Sources(aiter_root=aiter_tags.checkout_of(name))
    found = checkout.from_checkout(Spec("aiter", "gfx942"), make_problem(), sources)
    assert found == ({"version": RELEASES[name].name}, (f"--aiter-root is taken as {RELEASES[name]}.",))
