"""Each fast path equals its definition, on inputs aimed at the places where the two could part."""

import os
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmha_ref.arith.formats import FORMATS
from fmha_ref.arith.matrix import isa
from fmha_ref.arith.matrix.adders import ADDERS
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from tests.arith.matrix_inputs import FAMILIES, draw
from tests.support import ROOT, assert_same_bits

FAST = [name for name, adder in ADDERS.items() if adder.fast_step]


def check(gemm, family, seed, steps):
    a, b, c, (a_scales, b_scales) = draw(gemm, family, seed, (32, 48, steps * gemm.step))
    left, right, defined = gemm.left(a, a_scales), gemm.right(b, b_scales), c.copy()
    gemm.accumulate(c, left, right)
    gemm.accumulate(defined, left, right, fast=False)
    assert_same_bits(c, defined, family)


@pytest.mark.parametrize("name", FAST)
def test_fast_path_equals_definition(name):
    formats = st.sampled_from([FORMATS[x] for x in CORES[name].formats])

    @settings(max_examples=30, derandomize=True, deadline=None, database=None)
    @given(formats, formats, st.integers(0, 2**32), st.sampled_from([1, 1, 2, 3, 8]))
    def holds(left, right, seed, steps):
        gemm = Gemm(CORES[name], left, right_format=right if left.bits < 16 else None)
        for family in FAMILIES:
            check(gemm, family, seed, steps)

    holds()


@pytest.mark.parametrize("name", [name for name in FAST if name != "cdna2_fp32"])  # its definition reads no more
def test_ordinary_inputs_take_the_fast_path(name):
    """Only the definition reads the last part of a packed operand, so spoiling it shows which path ran."""
    gemm = Gemm(CORES[name], FORMATS[CORES[name].formats[0]])
    a, b, _, _ = draw(gemm, "normal", 0, (32, 48, 128))
    left, right = gemm.left(a), gemm.right(b)
    expected = gemm.multiply(left, right, fast=False)
    left.parts = (*left.parts[:-1], 100)
    assert_same_bits(gemm.multiply(left, right), expected)
    assert (gemm.multiply(left, right, fast=False) != expected).any()


def run_on(cpu, target, names):
    code = (
        "from fmha_ref.arith.matrix import isa; from tests.arith import test_matrix_fast as t\n"
        f"assert isa.NAME == {target!r}\n"
        f"for name in {names}: t.test_fast_path_equals_definition(name)"
    )
    environment = {**os.environ, "NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}
    subprocess.run([sys.executable, "-c", code], env=environment, cwd=ROOT, check=True)


@pytest.mark.skipif(not isa.AVX512, reason="the host's own code is already this, or it cannot run it")
def test_avx2_code():
    run_on("haswell", "AVX2", ["cdna3", "sm90"])


@pytest.mark.wide
@pytest.mark.skipif(not isa.AVX2, reason="needs an x86 host with AVX2")
@pytest.mark.parametrize(("cpu", "name"), [("haswell", "AVX2"), ("nehalem", "portable")])
def test_every_core_on_other_targets(cpu, name):
    run_on(cpu, name, FAST)
