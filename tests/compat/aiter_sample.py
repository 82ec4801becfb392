"""A pytest plugin for AITER's own test files: it runs a seeded sample of their small cases, and sorts the outcomes."""

import json
import math
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from fmha_ref import FaultyKernel, NoKernel, NotModelled

MOST_SCORES = 3_000_000  # of a small case: batch * heads * seqlen_q * seqlen_k
OUTCOMES = defaultdict(Counter)  # by test function


def pytest_addoption(parser):
    parser.addoption("--sample", type=int, help="The most cases of each test function.")
    parser.addoption("--outcomes", type=Path, help="The JSON file to write.")


def is_wanted(item):
    """Whether a case is small, and not one that AITER's test rejects before it calls a kernel."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    if params.get("nheads", 1) % params.get("gqa_ratio", 1):
        return False
    if params.get("input_layout") == "KVPACKED" and params["d"] != params["d_v"]:
        return False
    sizes = [params.get(name, 1) for name in ("batch_size", "nheads", "seqlen_q", "seqlen_k", "seqlen", "seqlen")]
    return math.prod(sizes) <= MOST_SCORES


def pytest_collection_modifyitems(config, items):
    by_function = defaultdict(list)
    for item in filter(is_wanted, items):
        by_function[item.originalname].append(item)
    items.clear()
    for cases in by_function.values():
        items += random.Random(0).sample(cases, min(config.getoption("sample"), len(cases)))


def outcome_of(raised):
    if raised is None:
        return "passed"
    if raised.errisinstance(pytest.skip.Exception):
        return "skipped"
    if raised.errisinstance((NotModelled, NoKernel)):
        return f"refused: {raised.value}"
    if raised.errisinstance(FaultyKernel):
        return f"faulty: {raised.value}"
    return f"failed: {raised.exconly()}"


def pytest_runtest_makereport(item, call):
    if call.when == "call" or call.excinfo:
        OUTCOMES[item.originalname][outcome_of(call.excinfo)] += 1


def pytest_sessionfinish(session):
    session.config.getoption("outcomes").write_text(json.dumps(OUTCOMES, indent=1))
