"""CK's less common kernels, built from the 2025 sources and emulated, against their models: every bit agrees."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.problem.selection import Selection
from tests.families.test_ck_features import case_of
from tests.gpu.test_emulator_kernels import assert_model_equals_machine_code
from tests.support import assert_same_bits

pytestmark = [pytest.mark.kernels, pytest.mark.wide]


def check(case):
    modelled, emulated = run(case), run(case, backend="emulator")
    assert not emulated.memory.faults
    for name, x in modelled.outputs.items():
        written = np.broadcast_to(case.selection.covered(case.problem, name, x.shape), x.shape)
        assert_same_bits(emulated.outputs[name][written], x[written])


@pytest.mark.parametrize("options", [{"mask": "top_left"}, {"bias": True}], ids=str)
def test_fp8(options):
    check(case_of("gfx942,version=2025", dtype="fp8", hdim=128, seqlen_q=200, seqlen_k=300, **options))


@pytest.mark.parametrize("splits", [1, 3, 7, 20])
def test_split_kv(splits):
    spec = f"gfx942,version=2025,splits={splits}"
    check(case_of(spec, mask="top_left", seqlen_q=150, seqlen_k=300))
    check(case_of(spec, mask="bottom_right", window=(200, 3), seqlen_k=500))


def test_split_kv_on_a_selection_of_rows():
    case = case_of("gfx942,version=2025,splits=3", mask="top_left", seqlen_q=150, seqlen_k=300)
    check(replace(case, selection=Selection(rows=(140,))))


@pytest.mark.parametrize(("splits", "hdim"), [(1, 64), (3, 64), (4, 64), (7, 64), (3, 72)])
def test_split_kv_has_the_findings_of_its_machine_code(splits, hdim):
    """Both kernels load padding: rows, columns, and in the combine kernel whole splits."""
    spec = f"gfx942,version=2025,splits={splits}"
    assert_model_equals_machine_code(case_of(spec, hdim=hdim, mask="top_left", seqlen_q=150, seqlen_k=300))


def test_min_seqlen_q():
    check(case_of("gfx942,version=2025", seqlen_q=[8, 70, 9], seqlen_k=[50, 50, 50], min_seqlen_q=8))


@pytest.mark.parametrize("arch", ["gfx950", "gfx1201"])
def test_the_same_on_other_targets(arch):
    spec = f"{arch},version=2025"
    check(case_of(spec, dtype="fp8", hdim=128, seqlen_q=200, seqlen_k=300, mask="top_left"))
    check(case_of(f"{spec},splits=3", mask="bottom_right", window=(200, 3), seqlen_k=500))
    check(case_of(spec, seqlen_q=[8, 70, 9], seqlen_k=[50, 50, 50], min_seqlen_q=8, bias=True))


@pytest.mark.parametrize("bias", [False, True])
def test_the_short_q_backward(bias):
    """With a bias, this holds upstream's defect too: only the first key tile gets it."""
    case = case_of("gfx950,version=2025", "both", seqlen_q=20, bias=bias)
    forward = run(case).outputs
    check(replace(case, pass_="backward", tensors={**case.tensors, "o": forward["o"], "lse": forward["lse"]}))
