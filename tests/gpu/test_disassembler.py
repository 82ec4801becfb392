"""Decoding where the `kernels` extra has no rocm-llvm-python."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fmha_ref.gpu.emulator import disassembler
from fmha_ref.problem.errors import Unavailable
from tests.gpu.emulator_support import needs_decoder

AITER_FORWARD = "--kernel=aiter_v3:gfx942,version=2025 --pass=forward --hdim=128 --seqlen-q=40 --seqlen-k=70"


@pytest.fixture
def without_the_library(monkeypatch):
    monkeypatch.setattr(disassembler, "find_library", lambda: None)
    disassembler.disassemble.cache_clear()
    yield
    disassembler.disassemble.cache_clear()


@pytest.mark.parametrize(
    ("machine", "python", "left_out"),
    [("x86_64", "3.14", []), ("x86_64", "3.15", ["rocm-llvm-python"]), ("aarch64", "3.12", ["rocm-llvm-python"])],
)
def test_the_extra_leaves_out_only_what_has_no_wheel(machine, python, left_out):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    environment = {"sys_platform": "linux", "platform_machine": machine, "python_version": python}
    needs = [Requirement(line) for line in project["optional-dependencies"]["kernels"]]
    assert [need.name for need in needs if need.marker and not need.marker.evaluate(environment)] == left_out


@pytest.mark.kernels
def test_objdump_takes_its_place(without_the_library, fmha):
    needs_decoder("gfx1250")  # which is llvm-objdump
    done = fmha(f"diff --backend=emulator --json --mask=bottom_right {AITER_FORWARD}")
    assert (done.status, done.json["verdict"]) == (0, "identical")


def test_the_message_names_both(without_the_library, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Unavailable, match=r"rocm-llvm-python is not installed.*Python 3\.14.*llvm-objdump 22.*llvm-22"):
        disassembler.find_objdump()
