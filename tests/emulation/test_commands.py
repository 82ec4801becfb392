"""`fmha-ref emulate` and `pytest --fmha-emulate`."""

import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton", reason="needs the triton extra")
pytestmark = pytest.mark.kernels

KERNEL = """import sys, torch, triton, triton.language as tl
assert torch.cuda.is_available()

@triton.jit
def fill(out):
    tl.store(out + tl.arange(0, 64), 1.0)

@triton.jit
def wild(out):
    tl.store(out + tl.program_id(0).to(tl.int64) * 100_000, 1.0)

def filled(n):
    fill[(1,)](torch.zeros(n, device="cuda"))
"""


@pytest.mark.parametrize(
    ("rest", "status", "words"),
    [
        ("assert sys.argv[1:] == ['--json', '-n', '3'] and __name__ == '__main__'; filled(64)", 0, "No finding."),
        ("filled(64); sys.exit(0)", 0, "fill (num_warps=4"),
        ("filled(60)", 1, "script.py:6"),
        ("filled(60); raise ValueError", 1, "out[60]"),
        ("filled(64); raise ValueError('mine')", 2, "ValueError: mine"),
        ("filled(64); sys.exit(1)", 2, "exited with 1"),
        (
            "filled(64)\ntry: wild[(5000,)](torch.zeros(1))\nexcept Exception: pass",
            1,
            "out_of_bounds_write: out, in wild",
        ),
        ("filled(64)\ntry: wild[(2**32,)](torch.zeros(1))\nexcept Exception: pass", 2, "Not checked"),
        ("fill[(0,)](torch.zeros(1))", 2, "nothing was checked"),
        ("pass", 2, "launched no Triton kernel"),
        ("def broken(:", 2, "SyntaxError"),
    ],
)
def test_the_exit_status(fmha, tmp_path, rest, status, words):
    (tmp_path / "script.py").write_text(KERNEL + rest)
    done = fmha("emulate --arch gfx950", tmp_path / "script.py", "--json", "-n", "3")
    assert (done.status, words in done.out + done.err) == (status, True), done


def test_json_holds_only_the_report(fmha, tmp_path):
    (tmp_path / "script.py").write_text(KERNEL + "print('mine'); filled(60)")
    done = fmha("emulate --json", tmp_path / "script.py")
    assert ([fault["kind"] for fault in done.json["faults"]], done.err) == (["out_of_bounds_write"], "mine\n")
    assert fmha("emulate", tmp_path / "absent.py").status == 2


def test_a_finding_fails_its_own_test(tmp_path):
    (tmp_path / "conftest.py").write_text("import torch\nassert torch.cuda.is_available()")
    tests = "def test_stray(): filled(60)\ndef test_right(): filled(64)\n"
    (tmp_path / "test_mine.py").write_text(KERNEL + tests)
    command = [sys.executable, "-m", "pytest", "--fmha-emulate", "gfx942"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    for words in ("1 failed, 1 passed", "FAILED test_mine.py::test_stray", "test_mine.py:6", "emulated 1 kernels"):
        assert words in done.stdout, done.stdout
