"""Recorded results, saved again as users save them, still get their verdict."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.files.case_file import read_case
from fmha_ref.files.load import Hints, load_case
from fmha_ref.verify.compare import compare
from tests.files.samples import savetxt, stored_as
from tests.support import GOLDEN


@pytest.fixture
def case():
    return read_case(GOLDEN / "ck-gfx942" / "ck_both_d64.safetensors")


def verdict_of_text(folder, case):
    for name, x in case.tensors.items():
        savetxt(folder / f"{name}.txt", stored_as("bhsd", x))
    shapes = {name: stored_as("bhsd", case.tensors[name]).shape for name in "qk"}
    options = {"mask": case.problem.mask, "softmax_scale": case.problem.softmax_scale}
    return compare(replace(load_case(folder, Hints(shapes=shapes, options=options)), kernel=case.kernel)).verdict


def test_digits_that_text_lost_are_not_blamed_on_the_kernel(tmp_path, case):
    assert verdict_of_text(tmp_path, case) == "identical"


def test_one_bit_still_shows_through_text(tmp_path, case):
    case.tensors["dv"].view(np.uint16)[0, 7, 0, 3] ^= 1
    assert verdict_of_text(tmp_path, case) != "identical"
