"""CK's addressing on the awkward cases. The long run holds the model to machine code, and records what that gave."""

import pytest

from tests.gpu.emulator_support import needs_decoder
from tests.recordings.awkward import CASES, differing_digests, hold_to_machine_code, read_digests
from tests.recordings.awkward_ck import subjects

every_subject = pytest.mark.parametrize("subject", subjects(), ids=lambda subject: subject.label)
EMPTY = ("q0", "k0", "mixed")
TURNS = 24  # In the quick run the subjects take turns with the other cases.


@pytest.mark.wide
@pytest.mark.kernels
@every_subject
def test_the_model_equals_the_machine_code(subject):
    needs_decoder("gfx942")
    assert hold_to_machine_code(subject) == {}


@pytest.mark.wide
@every_subject
def test_the_model_gives_every_digest(subject):
    assert differing_digests(subject) == []


@every_subject
def test_the_model_gives_some_digests(subject):
    recorded = [name for name in CASES if name in read_digests(subject)[subject.label]]
    turn = subjects().index(subject) % min(TURNS, len(recorded))
    assert differing_digests(subject, {*EMPTY, *recorded[turn::TURNS]}) == []
