"""The pytest plugin, in test suites of its own.

The model stands in for the kernel under test, and so is compared with itself.
"""

import os
import subprocess
import sys
import tomllib
from dataclasses import replace

import pytest

import fmha_ref
from fmha_ref.testing.oracle import Oracle, file_name
from fmha_ref.testing.strategies import Example
from tests.support import ROOT

(PLUGIN,) = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]["pytest11"].values()
KERNEL = "ck_tile:gfx942"
USER_TEST = """
import pytest, fmha_ref
from fmha_ref.problem.generate import generate, make_problem

q, k, v = generate(make_problem(seqlen_q=20), "forward", 0).values()
o = fmha_ref.forward(q, k, v, kernel="ck_tile:gfx942,version=2025").o

def test_by_option(fmha_oracle):
    fmha_oracle.assert_matches(q, k, v, o=o)

@pytest.mark.fmha_kernel(spec="gfx942,bf16_cast=truncate")
def test_by_marker(fmha_oracle):
    fmha_oracle.assert_matches(q, k, v, o=o)

def test_golden(fmha_oracle):
    fmha_oracle.assert_golden(q, k, v, o=o)
"""


def run_pytest(folder, source, *flags):
    (folder / "test_user.py").write_text(source)
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", PLUGIN, "-q", "--strict-markers", *flags]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True).stdout


def test_a_suite_that_does_not_use_it_loads_nothing_else(tmp_path):
    source = """
import sys

def test_modules():
    ours = {name for name in sys.modules if name.split(".")[0] in ("fmha_ref", "numpy", "numba", "hypothesis")}
    assert ours == {"fmha_ref", "fmha_ref.testing", "fmha_ref.testing.plugin"}
"""
    assert run_pytest(tmp_path, source).splitlines()[-1].startswith("1 passed in")


def test_options_reach_the_fixture_and_a_failure_is_saved(tmp_path, fmha):
    flags = "--fmha-kernel", f"{KERNEL},version=2025", "--fmha-save", "failed", "--fmha-record-goldens"
    out = run_pytest(tmp_path, USER_TEST, *flags)
    assert "1 failed, 2 passed" in out
    (saved,) = (tmp_path / "failed").iterdir()
    assert "test_by_marker" in saved.name
    assert f"fmha-ref verify {saved}" in out
    assert fmha("verify", saved).status == 1
    assert (tmp_path / "goldens" / "test_user" / "test_golden.safetensors").is_file()


@pytest.fixture
def oracle(tmp_path):
    """A new one for each run of the imagined test."""
    return lambda **flags: Oracle(KERNEL, tmp_path / "golden", tmp_path / "failed", **flags)


@pytest.fixture(scope="module")
def example():
    return Example.of(seqlen_q=20, seqlen_k=400)


def outputs(example, kernel=KERNEL):
    qkv = example.q, example.k, example.v
    forward = fmha_ref.forward(*qkv, kernel=kernel)
    grads = fmha_ref.backward(example.do, *qkv, forward.o, forward.lse, kernel=kernel)
    given = {"do": example.do, "o": forward.o} | {name: grads.tensors[name] for name in ("dq_acc", "dk")}
    return dict(zip("qkv", qkv, strict=True)) | given


def test_gradients_are_checked_without_lse_and_in_any_atomic_order(oracle, example):
    assert oracle().assert_matches(**outputs(example)).verdict == "identical"
    given = outputs(example, f"{KERNEL},atomic_order=descending")
    assert oracle().assert_matches(**given).verdict == "legal"
    with pytest.raises(AssertionError, match=r"dk +different"):
        oracle().assert_matches(**given | {"dk": -given["dk"]})


@pytest.mark.parametrize(("arch", "spec"), [("gfx950", "ck_tile:gfx950"), ("sm90", "flash_attn_2:sm90")])
def test_an_architecture_alone_names_its_usual_family(oracle, example, arch, spec):
    assert oracle().forward(example.q, example.k, example.v, kernel=arch).kernel.startswith(spec)


@pytest.mark.parametrize("names", [(), ("dk",)])
def test_an_assertion_cannot_be_empty(oracle, example, names):
    with pytest.raises(fmha_ref.BadInput, match="give outputs by name"):
        oracle().assert_matches(example.q, example.k, example.v, **dict.fromkeys(names, example.k))


def test_a_golden_is_written_only_by_its_flag(oracle, example, tmp_path):
    given = outputs(example)
    changed = given | {"dk": -given["dk"]}
    with pytest.raises(AssertionError, match="--fmha-record-goldens"):
        oracle().assert_golden(**given)
    oracle(record=True).assert_golden(**given)
    before = (tmp_path / "golden.safetensors").read_bytes()
    oracle().assert_golden(**outputs(example, f"{KERNEL},atomic_order=descending"))
    with pytest.raises(AssertionError, match=r"dk: 25600 of(.|\n)*golden is identical, and this run is different"):
        oracle(record=True).assert_golden(**changed)
    assert (tmp_path / "golden.safetensors").read_bytes() == before
    with pytest.raises(AssertionError, match=r"dk is far from float64(.|\n)*No golden was written"):
        oracle(update=True).assert_golden(**changed)
    assert (tmp_path / "golden.safetensors").read_bytes() == before
    oracle(update=True).assert_golden(**changed, accept="faulty")
    oracle().assert_golden(**changed)


def test_a_golden_says_what_else_changed(oracle, example):
    oracle(record=True).assert_golden(**(given := outputs(example)))
    changes = {
        "the inputs changed": outputs(replace(example, seed=1)),
        "mask was none, and is bottom_right": given | {"causal": True},
        "the tensors changed": {name: x for name, x in given.items() if name != "dk"},
        "dq_acc: ": given | {"dq_acc": 2 * given["dq_acc"]},
    }
    for message, changed in changes.items():
        with pytest.raises(AssertionError, match=message):
            oracle().assert_golden(**changed)


def test_no_two_assertions_share_a_file(oracle, example, tmp_path):
    twice = oracle(record=True)
    for scale in (1, 2):
        twice.assert_golden(example.q, example.k, example.v, o=example.q, softmax_scale=scale, accept="faulty")
    assert len(list(tmp_path.iterdir())) == 2
    tests = ["test_a[1/2]", "test_a[1-2]", "test_a-1-2", "test_A", "test_a", "test_a[../" + "x" * 300 + "]"]
    names = {file_name(test).lower() for test in tests}
    assert len(names) == len(tests)
    assert all("/" not in name and len(name) < 200 for name in names)
