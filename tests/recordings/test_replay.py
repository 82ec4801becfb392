"""The model gives every digest that a real kernel gave. tests/test_recorded_cases.py replays the whole tensors."""

import pytest

from fmha_ref.backends.interface import Settings, run
from tests.families import aiter_objects
from tests.recordings.digests import findings_of, read_digests

PARTS = 8
DIGESTS = read_digests()
ONE_THREAD = Settings(threads=1)  # these problems are too small for more


@pytest.mark.parametrize("part", range(PARTS))
def test_the_model_gives_each_digest(part):
    differing = {}
    for digest in DIGESTS[part::PARTS]:
        case = digest.case()
        assert digest.outputs
        result = run(case, "model", ONE_THREAD)
        if names := digest.differing(case, result.outputs):
            differing[digest.line()] = names
        elif digest.findings is not None and digest.findings != findings_of(result.memory):
            differing[digest.line()] = findings_of(result.memory)
    assert differing == {}


@pytest.mark.parametrize("part", range(PARTS))
def test_the_model_gives_each_digest_of_aiter_s_2026_objects(part):
    for code_object, seed, recorded in aiter_objects.digests_of_2026()[part::PARTS]:
        case = aiter_objects.seeded_case(code_object, seed)
        outputs = run(case, "model", ONE_THREAD).outputs
        assert aiter_objects.digest(case, outputs) == recorded, aiter_objects.label(code_object)
