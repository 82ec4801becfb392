"""fmha-ref as a user gets it: outside the checkout, with its core dependencies only. Needs a package index."""

import os
import subprocess
import sys

import pytest

from fmha_ref.workflows.repro.gallery import GALLERY
from tests.support import ROOT

pytestmark = [pytest.mark.wide, pytest.mark.skipif(sys.platform == "win32", reason="uses a POSIX virtual environment")]


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Runs a program of the new environment, in its folder."""
    home = tmp_path_factory.mktemp(request.param)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def run(program, *words):
        command = [home / "venv" / "bin" / program, *words]
        return subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)

    def pip(*words):
        done = run("python", "-m", "pip", *words)
        assert done.returncode == 0, done.stderr

    if request.param == "git" and not (ROOT / ".git").exists():
        pytest.skip("this copy is no git checkout")
    subprocess.run([sys.executable, "-m", "venv", home / "venv"], check=True)
    if request.param == "wheel":
        pip("wheel", "--no-deps", ROOT)
    pip("install", "--no-compile", next(home.glob("*.whl"), f"git+{ROOT.as_uri()}"))
    return run


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (["demo"], "identical"),
        (["repro"], next(iter(GALLERY))),
        (["repro", next(iter(GALLERY))], "fix"),
        (["golden", "check"], "cases match"),
        (["golden", "check", "flash_attn_2"], "8 of 8 cases match"),
        (["sweep", "rocm_ck"], "4 passed"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_commands_run(installed, words, printed):
    done = installed("fmha-ref", *words)
    assert (done.returncode, printed in done.stdout) == (0, True), done


PROBLEM = ["--kernel", "ck_tile:gfx942,version=2025", "--seqlen-q", "16"]


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ("cluster", ["sweep", "rocm_ck", "--scheduler", "unused"]),
        ("kernels", ["diff", *PROBLEM, "--backend", "emulator"]),
        ("kernels", ["repro", "emulated-tail-atomics"]),
        ("report", ["diff", *PROBLEM, "--backend", "float64", "--report", "report.html"]),
        ("triton", ["emulate", "venv/bin/fmha-ref"]),
        ("torch", ["diff", *PROBLEM, "--backend", "torch"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_command_names_its_missing_extra(installed, extra, words):
    done = installed("fmha-ref", *words)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False), done
    assert f"pip install '.[{extra}]'" in done.stderr


@pytest.mark.parametrize(
    ("extra", "module"), [("torch", "compat.flash_attn"), ("torch", "compat.aiter"), ("test", "testing.strategies")]
)
def test_a_module_names_its_missing_extra(installed, extra, module):
    assert f"pip install '.[{extra}]'" in installed("python", "-c", f"import fmha_ref.{module}").stderr


def test_the_pytest_plugin_is_registered(installed):
    source = (
        "from importlib.metadata import entry_points as points; print(*(p.value for p in points(group='pytest11')))"
    )
    assert "fmha_ref.testing.plugin" in installed("python", "-c", source).stdout.split()
