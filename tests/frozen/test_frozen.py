"""Regression pins: the model's own outputs and memory reports. They show that nothing changed, not that it is right.

A change that is meant to move a bit or a finding writes them again, with `python -m tests.regenerate frozen`.
"""

import json

import pytest

from tests.frozen.problems import COUNT, DIGESTS, record_of

RECORDS = [json.loads(line) for line in DIGESTS.read_text().splitlines()]
QUICK_STEP = 7  # no divisor of the families' turns, so the quick run meets them all


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.wide] if n % QUICK_STEP else []) for n in range(COUNT)]
)
def test_no_bit_and_no_finding_has_changed(number):
    assert record_of(RECORDS[number]["flags"]) == RECORDS[number]
