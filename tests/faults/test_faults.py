"""`verify` fails each of twenty injected faults, and says where it lies.

Both sides are the model: a fault is put into one copy of it. So this tests the verdict and the diagnosis, and says
nothing about real kernels. `make test` runs each fault once on the smallest shape, and `make test-wide` the rest.
"""

from functools import cache

import pytest

from fmha_ref.verify.steps import verify_case
from tests.faults import blind_faults, known_faults
from tests.faults.campaign import ONE_THREAD, SHAPES, located, rig_for

FAULTS = known_faults.FAULTS + blind_faults.FAULTS
MASKS = ("none", "bottom_right")


def each_run():
    for shape in range(len(SHAPES)):
        for number, fault in enumerate(FAULTS):
            quick_mask = fault.masks[number % len(fault.masks)]
            for mask in fault.masks:
                marks = () if (shape, mask) == (0, quick_mask) else pytest.mark.wide
                yield pytest.param(fault, shape, mask, id=f"{fault.inject.__name__}-{shape}-{mask}", marks=marks)


@cache
def faultless(shape, mask):
    rig = rig_for(SHAPES[shape], mask, seed=2 * shape + MASKS.index(mask))
    return rig, rig.dump()


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("shape", [0, *(pytest.param(n, marks=pytest.mark.wide) for n in range(1, len(SHAPES)))])
def test_a_run_without_a_fault_passes(shape, mask):
    _, clean = faultless(shape, mask)
    assert verify_case(clean, ONE_THREAD).passed


@pytest.mark.parametrize(("fault", "shape", "mask"), list(each_run()))
def test_a_fault_fails_and_is_located(fault, shape, mask):
    rig, clean = faultless(shape, mask)
    faulty, site = fault.inject(rig)
    dump = faulty.dump()
    found = verify_case(dump, ONE_THREAD)
    assert not found.passed
    assert found.verdict != "near" or not fault.logic
    assert located(found.diagnosis.location, site, dump, clean)
