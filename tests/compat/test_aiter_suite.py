"""AITER's own attention tests, unedited, on the drop-in. They are those of ROCm/aiter e4048607a5."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = pytest.mark.wide

NOT_MODELLED = ("a padded batch", "a sink that differs between batch entries", "opus")


@pytest.fixture
def python():
    """Runs Python in the checkout."""
    root = os.environ.get("FMHA_REF_AITER_ROOT")
    if not root or not Path(root, "op_tests").is_dir():
        pytest.skip("AITER's tests are in no package; set FMHA_REF_AITER_ROOT to a checkout of ROCm/aiter")
    for package in ("torch", "triton", "pandas", "einops", "tabulate"):
        pytest.importorskip(package, reason=f"AITER's tests need {package}")
    path = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": "1"}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)

    return run


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("name", ["test_mha", "test_mha_varlen", "test_mha_fp8", "test_mha_varlen_fp8"])
def test_sampled_cases_pass_or_are_refused_by_name(name, arch, python, tmp_path):
    file = tmp_path / "outcomes.json"
    sample = ("-p", "aiter_sample", "--sample=20", f"--outcomes={file}", "-p", "no:cacheprovider")
    done = python("-m", "pytest", f"op_tests/{name}.py", "--fmha-drop-in", "aiter", "--fmha-kernel", arch, *sample)
    assert file.exists(), done.stdout + done.stderr
    outcomes = sum(map(Counter, json.loads(file.read_text()).values()), Counter())
    assert outcomes["passed"] >= 15, outcomes
    for outcome in outcomes.keys() - {"passed", "skipped"}:
        assert outcome.startswith("refused"), outcome
        assert any(words in outcome for words in NOT_MODELLED), outcome


@pytest.mark.parametrize(
    ("arch", "command", "status", "words"),
    [
        ("gfx942", "test_mha.py -b 1 -n 8 -q 140 -k 130 -d_qk_v 128,128 -d bf16", 0, "mha summary"),
        ("gfx942", "test_mha_fp8.py -b 1 -n 2 -q 200 --lse", 0, "LSE max diff"),
        ("gfx950", "test_mha_varlen_fp8.py -b 2 -n 2 -q 200 --lse", 0, "LSE max diff"),
        ("gfx1250", "test_fmha_fwd_mxfp8_asm.py -b 1 -s 384 -hk 4,2", 0, "passed"),
        ("gfx950", "test_mha_varlen_large_kv.py -n 1 -s 300", 2, "fmha_fwd_bf16_opus"),
        ("gfx1250", "test_mha_flydsl_varlen.py -b 1 -nh 1 -sq 64 -sk 64", 0, "FlyDSL"),  # it catches errors
    ],
)
def test_a_file_runs_as_a_script(arch, command, status, words, python):
    done = python("-m", "fmha_ref.compat", "--drop-in", "aiter", "--kernel", arch, *f"op_tests/{command}".split())
    output = done.stdout + done.stderr
    assert (done.returncode, words in output) == (status, True), output
