"""Goldens and sweeps as gates: they run the user's kernel, pin findings, and fail where a kernel is lost."""

import json
import shlex
from xml.etree import ElementTree

import pytest

from tests.families.aiter_edits import copy_of_wheel
from tests.gpu.emulator_support import needs_decoder

pytest_plugins = ["pytester"]
FORWARDS = "hsa/gfx942/fmha_v3_fwd/MI300"
AITER_FORWARD = 'kernel = "aiter_v3:gfx942"\npass = "forward"\nhdim = 128\nseqlen_q = 40'


@pytest.fixture
def grid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text):
        (tmp_path / "grid.toml").write_text(text)
        return "grid.toml"

    return write


@pytest.fixture
def checkout(tmp_path):
    needs_decoder("gfx942")
    return copy_of_wheel(tmp_path / "aiter")


@pytest.mark.kernels
@pytest.mark.parametrize("form", ["-o set", "--compact -o set"])
def test_check_runs_the_user_s_objects(fmha, grid, checkout, form):
    real = f"--backend emulator --aiter-root {checkout}"
    assert fmha(f"golden make {grid(AITER_FORWARD)} {form} {real}").status == 0
    same = fmha(f"golden check set {real}")
    assert (same.status, "ran on: emulator" in same.out) == (0, True)
    assert "No real kernel ran" in fmha("golden check set").out

    other = fmha(f"golden check set {real} --code-object", checkout / FORWARDS / "fwd_hd128_bf16_rtz.co")
    assert (other.status, "the forward object was" in other.out) == (1, True)
    again = other.out.partition("for the diagnosis, run: fmha-ref ")[2].splitlines()[0]
    assert fmha(again).status == 1


@pytest.mark.parametrize("form", ["-o set", "--compact -o set"])
def test_findings_are_pinned_with_the_bits(fmha, grid, form):
    grid('kernel = "ck_tile:gfx1100"\nseqlen_q = 70')
    assert fmha(f"golden make grid.toml {form}").status == 0
    done = fmha("golden check set --kernel ck_tile:gfx1100,atomics=raw")
    assert (done.status, "new finding: out_of_bounds_write: dq_acc" in done.out) == (1, True)


def test_a_faulty_result_becomes_a_golden_only_when_accepted(fmha, grid, tmp_path):
    grid('kernel = "aiter_v3:gfx1250,dispatch=forced"\nhdim = 128\nseqlen_q = 200')
    refused = fmha("golden make grid.toml -o set")
    assert (refused.status, "--accept faulty" in refused.err, (tmp_path / "set").exists()) == (1, True, False)
    assert "faulty aiter_v3-gfx1250" in fmha("golden make grid.toml -o set --accept faulty").out
    assert fmha("golden check set").status == 0
    assert "is gone" in fmha("golden check set --kernel aiter_v3:gfx1250,dispatch=forced,addressing=repaired").out


def test_what_is_replaced_is_listed(fmha, grid):
    fmha("golden make -o set", grid('kernel = "ck_tile:gfx942"\nseqlen_q = [8, 9]'))
    done = fmha("golden make -o set --overwrite", grid('kernel = "ck_tile:gfx942"\nseqlen_q = 8'))
    assert [line.split("-d64")[0] for line in done.out.splitlines()[:-2]] == ["dropped ck_tile-gfx942-bf16-q9-k9"]


def test_a_problem_without_a_kernel_gets_a_golden_from_float64(fmha, grid):
    grid('kernel = "aiter_v3:gfx942"\npass = "forward"\nhdim = 80')
    assert "--backend float64" in fmha("golden make grid.toml -o set").err
    assert fmha("golden make grid.toml -o set --backend float64").status == 0
    assert fmha("golden check set").status == 0
    assert fmha("golden check set --kernel ck_tile:gfx942 --json").json[0]["verdict"] == "close"


def test_a_lost_kernel_fails_a_sweep_and_one_that_never_was_is_skipped(fmha, grid):
    grid('kernel = "ck_tile:gfx942"\npass = "forward"\nhdim = [160, 512]\nseqlen_k = 256')
    stock = fmha("sweep grid.toml")
    assert (stock.status, "skip  ck_tile-gfx942-bf16-q128-k256-d512" in stock.out) == (0, True)
    assert "known (no fault): misplaced_read" in stock.out
    lost = fmha("sweep grid.toml --kernel ck_tile:gfx942,instances=pr6526")
    assert (lost.status, "1 failed, 0 errors, 1 skipped" in lost.out, "lost kernel" in lost.out) == (1, True, True)


@pytest.mark.kernels
def test_a_failed_case_has_its_diagnosis_and_a_command(fmha, grid, checkout, tmp_path):
    other = checkout / FORWARDS / "fwd_hd128_bf16_rtz.co"
    real = f"--backend emulator --aiter-root {checkout} --code-object {other}"
    done = fmha(f"sweep {grid(AITER_FORWARD)} {real} --junit out.xml -o out.jsonl")
    failure = ElementTree.parse(tmp_path / "out.xml").find(".//failure")
    command = json.loads((tmp_path / "out.jsonl").read_text())["command"]
    assert "bf16_cast=truncate" in failure.get("message")
    assert command in failure.text
    assert command in done.out
    assert fmha("", *shlex.split(command)[1:]).status == 1


TEST_FILE = """
import os, numpy as np, ml_dtypes

def test_it(fmha_oracle):
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 40, 1, 64)).astype(ml_dtypes.bfloat16)
    o = fmha_oracle.forward(q, k, v).o
    if os.environ.get("BREAK"):
        o[0, 3] = float(os.environ["BREAK"]) * o[0, 3]
    fmha_oracle.assert_golden(q, k, v, o=o)
"""


def test_pytest_has_a_golden_for_each_architecture_and_lists_what_it_replaces(pytester, monkeypatch):
    pytester.makepyfile(test_file=TEST_FILE)

    def run(arch, *flags):
        return pytester.runpytest_inprocess(f"--fmha-kernel=ck_tile:{arch}", "-p", "no:xdist", *flags)

    for flags in (["--fmha-record-goldens"], []):
        for arch in ("gfx942", "gfx950"):
            run(arch, *flags).assert_outcomes(passed=1)
    names = sorted(path.name for path in (pytester.path / "goldens/test_file").iterdir())
    assert names == ["test_it.gfx950.safetensors", "test_it.safetensors"]
    monkeypatch.setenv("BREAK", "nan")
    run("gfx950", "--fmha-update-goldens").stdout.fnmatch_lines(["*o is NaN in 64 elements*"])
    monkeypatch.setenv("BREAK", "1.01")
    run("gfx950", "--fmha-update-goldens").stdout.fnmatch_lines(["fmha-ref replaced *test_it.gfx950.safetensors: o:*"])
