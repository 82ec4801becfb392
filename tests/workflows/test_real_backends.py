"""What golden sets, sweeps and the sanitizer make of a backend that runs real kernels. The model stands in for it."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import fmha_ref
from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.backends import emulator, hip, model, torch_gpu
from fmha_ref.gpu.emulator.errors import UnknownInstruction
from fmha_ref.workflows.goldens.manifest import read_manifest


@pytest.fixture
def grid(tmp_path):
    (path := tmp_path / "grid.toml").write_text('kernel = "ck_tile:gfx942"\npass = "forward"\nseqlen_q = [20, 21]')
    return path


def use_device(monkeypatch, *faults):
    def run(case, settings):
        result = model.run(replace(case, kernel="ck_tile:gfx942,compute_units=80"), settings)
        return replace(result, produced_by="hardware", audit=lambda: MemoryReport.of(faults, {}, {}))

    monkeypatch.setattr(hip, "run", run)


def test_the_spec_that_the_device_completed_is_the_one_reported(monkeypatch, fmha, grid):
    use_device(monkeypatch)
    assert fmha("golden make --backend hip", grid, "-o", grid.with_name("set")).status == 0
    assert "compute_units=80" in read_manifest(grid.with_name("set") / "manifest.json").cases[0].kernel
    assert "compute_units=80" in fmha("sanitize --backend hip --pass forward --json").json["kernel"]


def test_a_hang_is_neither_a_golden_nor_a_pass(monkeypatch, fmha, refusal, grid):
    use_device(monkeypatch, Finding("gpu_hang", "unknown", "forward", 1, ()))
    assert "gave no outputs" in refusal("golden make --backend hip", grid, "-o", grid.with_name("set"))
    assert "gave no outputs" in refusal("run --backend hip --pass forward -o", grid.with_name("set"))
    assert not grid.with_name("set").exists()
    assert "0 passed, 2 failed" in fmha("sweep --backend hip", grid).out
    found = fmha_ref.check(fmha_ref.forward(*np.ones((3, 1, 20, 1, 64), np.float16), backend="hip"))
    assert (found.passed, "gpu_hang" in str(found)) == (False, True)


def test_calibrate_replaces_no_file_unasked(refusal, grid):
    assert "--overwrite" in refusal("calibrate -o", grid)


def test_float64_stores_no_misspelt_spec(refusal, tmp_path):
    assert "no kernel family" in refusal("run --backend float64 --kernel ck_tyle:gfx942 -o", tmp_path / "out")


def test_a_sweep_passes_on_the_flags_of_a_gpu(monkeypatch, fmha, grid):
    seen = []

    def run(case, settings):
        seen.append((settings.library, settings.repeat))
        return model.run(case, settings)

    monkeypatch.setattr(torch_gpu, "run", run)
    assert fmha("sweep --backend torch --library flash_attn --repeat 3", grid).status == 0
    assert seen == [("flash_attn", 3)] * 2


def test_an_unknown_instruction_is_not_skipped(monkeypatch, fmha, refusal, grid):
    def run(case, settings):
        if case.problem.max_seqlen_q == 21:
            raise UnknownInstruction("v_new_f32 is not emulated")
        return model.run(case, settings)

    monkeypatch.setattr(emulator, "run", run)
    ran = fmha("sweep --backend emulator", grid)
    assert (ran.status, "1 passed, 0 failed, 1 errors, 0 skipped" in ran.out) == (1, True)
    assert "v_new_f32" in refusal("golden make --backend emulator", grid, "-o", grid.with_name("set"))


def test_the_model_takes_no_code_object(refusal, grid):
    commands = ("sweep", grid), ("golden make", grid, "-o", grid.with_name("set")), ("diff --backend float64",)
    for command in commands:
        assert "--code-object is for --backend emulator or hip" in refusal(*command, "--code-object", "my.co")


def test_the_models_load_without_fcntl():
    program = "import sys; sys.modules['fcntl'] = None; import fmha_ref.families.plans.sources"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
