"""AITER's objects equal their models on the awkward cases, in bits and in findings."""

import pytest

from tests.gpu.emulator_support import needs_decoder
from tests.recordings import awkward, awkward_aiter

SUBJECTS = awkward_aiter.subjects()
EACH = [pytest.param(subject, names, id=subject.label) for subject, names in SUBJECTS]


def test_every_object_has_digests():
    recorded = awkward.read_digests(SUBJECTS[0][0])
    assert {subject.label for subject, _ in SUBJECTS} == {label for label, digests in recorded.items() if digests}


@pytest.mark.parametrize("name", awkward.CASES)
def test_the_model_gives_a_sample_of_the_digests(name):
    recorded = awkward.read_digests(SUBJECTS[0][0])
    subjects = [subject for subject, _ in SUBJECTS if name in recorded[subject.label]]
    count = 6 if name in awkward_aiter.FOR_EVERY_DESIGN else 2
    step = max(len(subjects) // count, 1)
    for subject in subjects[len(name) % step :: step]:
        assert awkward.differing_digests(subject, [name], awkward_aiter.model) == [], subject.label


@pytest.mark.wide
@pytest.mark.parametrize(("subject", "names"), EACH)
def test_the_model_gives_every_digest(subject, names):
    assert awkward.differing_digests(subject, model=awkward_aiter.model) == []


@pytest.mark.wide
@pytest.mark.kernels
@pytest.mark.parametrize(("subject", "names"), EACH)
def test_on_the_emulator(subject, names):
    needs_decoder(subject.label.split("/")[1])
    assert awkward.hold_to_machine_code(subject, names, awkward_aiter.emulate, awkward_aiter.model) == {}
