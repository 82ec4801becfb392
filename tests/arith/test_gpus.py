"""The records of GPUs name things that exist, and stay out of the way of compiled code."""

import subprocess
import sys
from pathlib import Path

import pytest

from fmha_ref.arith import gpus, jit
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.special import FUNCTIONS
from fmha_ref.atomics.adds import NATIVE_ADDS
from fmha_ref.atomics.guards import RANGE_RULES
from fmha_ref.gpu.probes.catalogue import gpu_to_probe, probes_of
from fmha_ref.problem.errors import BadInput, NotModelled


@pytest.mark.parametrize("gpu", gpus.GPUS.values(), ids=gpus.GPUS)
def test_a_record_names_modelled_arithmetic_and_has_probes(gpu):
    assert "bf16" in CORES[gpu.matrix_core].formats
    assert gpu.narrow_matrix_core is None or gpu.fp8.name in CORES[gpu.narrow_matrix_core].formats
    assert gpu.functions in FUNCTIONS
    assert gpu.atomic_add in NATIVE_ADDS
    assert gpu.range_rule in RANGE_RULES
    assert {"matrix", "functions", "casts", "atomic_add"} <= {probe.group for probe in probes_of(gpu)}


def test_each_gpu_has_its_own_machine_number():
    assert len({gpu.elf_machine for gpu in gpus.GPUS.values()}) == len(gpus.GPUS)


def test_an_unknown_gpu_is_refused_by_name():
    with pytest.raises(BadInput, match="'gfx906'; use one of gfx90a"):
        gpus.gpu_named("gfx906")


def test_a_gpu_without_a_record_is_probed_like_its_relative():
    assert gpu_to_probe("gfx1199").instruction_set == "RDNA3"
    assert gpu_to_probe("sm86").name == "sm86"
    with pytest.raises(NotModelled, match="no probes for sm75"):
        gpu_to_probe("sm75")


def test_the_records_do_not_import_numba():
    script = "import sys, fmha_ref.arith.gpus; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_new_gpu_does_not_make_numba_compile_again():
    records = Path(gpus.__file__).resolve()
    compilers = {records.with_name("jit.py"), records.parents[1] / "gpu/emulator/native.py"}
    jitted = {file for file in records.parents[1].rglob("*.py") if "\n@jit" in file.read_text()}
    reached = jitted | compilers | set((records.parents[1] / "gpu/emulator/steps").glob("*.py"))
    while more := {imported for file in reached for imported in jit._imports(file)} - reached:
        reached |= more
    assert records not in reached
