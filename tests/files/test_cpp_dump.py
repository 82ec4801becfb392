import shutil
import subprocess
from dataclasses import replace
from importlib import resources
from pathlib import Path

import pytest

from fmha_ref.files.case_file import read_case
from fmha_ref.files.load import load_case
from fmha_ref.files.raw_export import export_raw
from fmha_ref.verify.compare import compare
from tests.files.samples import assert_same_case, sample
from tests.support import GOLDEN


@pytest.fixture(scope="module")
def harness(tmp_path_factory):
    if not (compiler := shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("no C++ compiler on PATH")
    program = tmp_path_factory.mktemp("harness") / "harness"
    include = resources.files("fmha_ref.files") / "include"
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Wshadow", "-Werror", f"-I{include}"]
    subprocess.run([compiler, *flags, Path(__file__).with_name("harness.cpp"), "-o", program], check=True)
    return program


def through_cpp(harness, folder, case):
    export_raw(folder / "raw", case)
    subprocess.run([harness, folder / "raw", folder / "dump.safetensors"], check=True)
    return folder / "dump.safetensors"


@pytest.mark.parametrize(
    "options",
    [
        {"mask": "top_left", "window": (5, 2), "softmax_scale": 1 / 3, "dropout_p": 0.1, "dropout_seed": 2**64 - 1},
        {"pass_": "backward", "dtype": "fp16", "seqlen_q": [3, 8], "seqlen_k": [9, 0], "alibi": True},
        {"seqlen_q": [3, 8], "starts_q": (0, 4, 14)},
        {"pass_": "forward", "dtype": "mxfp8", "hdim": 64, "seqlen_k": 40},
        {"pass_": "forward", "dtype": "mxfp4", "hdim": 64},
        {"pass_": "forward", "seqlen_q": [3, 8], "seqlen_k": [9, 2], "page_size": 4},
        {"pass_": "forward", "seqlen_k": [9, 2], "page_size": 4, "hdim_v": 4, "v_in_k": True},
    ],
)
def test_what_cpp_writes_is_the_case_with_its_strides(harness, tmp_path, options):
    case = replace(sample(**options), kernel="ck_tile:gfx950")
    got = load_case(through_cpp(harness, tmp_path, case))
    assert_same_case(got, case)
    row, rows = case.problem.hdim_q + 8, case.tensors["q"].shape[-3]
    assert got.placement["q"].strides == (4 * rows * row, row, rows * row, 1)[case.problem.varlen :]
    assert (got.kernel, got.provenance) == (case.kernel, {"notes": 'a "quoted\\" word\n'})


def test_a_recorded_case_verifies_after_cpp_wrote_it(harness, tmp_path):
    case = read_case(GOLDEN / "ck-gfx942" / "ck_both_d64.safetensors")
    checked = compare(load_case(through_cpp(harness, tmp_path, case)))
    assert checked.verdict == "identical"


def test_a_failed_write_is_an_error(harness, tmp_path):
    export_raw(tmp_path / "raw", sample())
    result = subprocess.run([harness, tmp_path / "raw", tmp_path / "raw"], capture_output=True, text=True)
    assert (result.returncode, "cannot write" in result.stderr) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["raw"]
