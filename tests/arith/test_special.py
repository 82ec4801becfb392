import csv
import hashlib
import json
import os
import subprocess
import sys

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fmha_ref.arith import special_amd, special_sm90
from fmha_ref.arith.matrix.isa import AVX2
from fmha_ref.arith.special import AMD, CORRECTLY_ROUNDED, FUNCTIONS, SM90
from tests.support import GOLDEN, ROOT, assert_same_bits, external, words

INSTRUCTIONS = {"v_exp_f32": AMD.exp2, "v_log_f32": AMD.log2, "v_rcp_f32": AMD.rcp}
PTX = {"ex2": SM90.exp2, "lg2": SM90.log2, "rcp": SM90.rcp, "expf": special_sm90.expf, "logf": special_sm90.logf}
PTX |= {
    "ex2_ftz": lambda x: each(special_sm90.exp2_ftz_scalar, x),
    "lg2_ftz": lambda x: each(special_sm90.log2_ftz_scalar, x),
    "rcp_ftz": lambda x: each(special_sm90.rcp_ftz_scalar, x),
}
VENDORS = pytest.mark.parametrize("vendor", [special_amd, special_sm90], ids=["amd", "sm90"])


def floats(items):
    return np.asarray(items, np.uint32).view(np.float32)


def run_from(first, count, step=1):
    return floats(np.arange(count, dtype=np.uint32) * np.uint32(step) + np.uint32(first))


def rows_of(name):
    return list(csv.DictReader(external(f"instructions/{name}").read_text().splitlines()))


@numba.njit
def each(function, x):
    out = np.empty_like(x)
    for i in range(len(x)):
        out[i] = function(x[i])
    return out


@numba.njit
def fnv(outputs):
    state = np.uint64(14695981039346656037)
    for word in outputs:
        state = (state ^ np.uint64(word)) * np.uint64(1099511628211)
    return state


def test_points_captured_on_rdna():
    rows = rows_of("rdna_transcendental_points.csv")
    assert len(rows) == 65
    for row in rows:  # 65 copies: whole vectors, and a tail that takes the definition
        got = INSTRUCTIONS[row["instruction"]](floats([int(row["input"], 16)] * 65))
        assert_same_bits(got, floats([int(row["output"], 16)] * 65), str(row))


@pytest.mark.parametrize("number", range(4))
def test_sweeps_captured_on_rdna(number):
    row = rows_of("rdna_transcendental_digests.csv")[number]
    inputs, count = row["inputs"], int(row["count"])
    if inputs.startswith("bits"):
        x = run_from(int(inputs.split()[1], 16), count)
    else:
        x = np.arange(count, dtype=np.float32) * np.float32(-(2.0**-24) if inputs[0] == "-" else 2.0**-24)
    assert fnv(words(INSTRUCTIONS[row["instruction"]](x))) == int(row["digest"], 16)
    if row["instruction"] == "v_exp_f32":
        assert fnv(words(each(special_amd.exp2_scalar, x))) == int(row["digest"], 16)


@pytest.mark.parametrize("name", PTX)
def test_samples_and_sweeps_captured_on_an_h100(name):
    with np.load(GOLDEN / "sm90/sfu_samples.npz") as samples:
        assert_same_bits(PTX[name](floats(samples["x"])), floats(samples[name]))
    digests = json.loads((GOLDEN / "sm90/sfu_sweep.json").read_text())[name]["sha256_of_gpu_outputs"]
    assert len(digests) == 3
    for first, digest in digests.items():
        assert hashlib.sha256(PTX[name](run_from(int(first, 16), 2**23)).data).hexdigest() == digest


def test_amd_special_values():
    x = floats([0, 1 << 31, 1, 0x7F800000, 0xFF800000, 0x7F800001, 0xBF800000])
    one, inf, minus_inf, quieted, invalid = 0x3F800000, 0x7F800000, 0xFF800000, 0x7FC00001, 0xFFC00000
    assert_same_bits(AMD.exp2(x)[:6], floats([one, one, one, inf, 0, quieted]))
    assert_same_bits(AMD.log2(x), floats([minus_inf, minus_inf, minus_inf, inf, invalid, quieted, invalid]))
    assert_same_bits(AMD.rcp(x), floats([inf, minus_inf, inf, 0, 1 << 31, quieted, 0xBF800000]))


@pytest.mark.parametrize("name", ["exp2", "log2", "rcp"])
def test_amd_is_within_one_ulp_but_not_correctly_rounded(name):
    x = np.linspace(-125, 127, 99_999, dtype=np.float32) if name == "exp2" else run_from(1 << 23, 99_999, 21_001)
    got, exact = (words(getattr(functions, name)(x)).astype(np.int64) for functions in (AMD, CORRECTLY_ROUNDED))
    assert np.abs(got - exact).max() == 1


SCORES = st.floats(-160, 130, width=32) | st.floats(width=32) | st.integers(-260, 130).map(float)


@VENDORS
@given(x=arrays(np.float32, st.integers(0, 200), elements=SCORES))
def test_fast_exp2_equals_the_definition(vendor, x):
    assert_same_bits(vendor.exp2(x), each(vendor.exp2_scalar, x))


@VENDORS
def test_fast_exp2_equals_the_definition_across_all_words(vendor):
    limits = words(np.float32([2.0**-24, 2.0**-23, 1, 126, 127, 128, 149, 150, 252, 256, np.inf]))
    near = np.concatenate([run_from(word + sign - 64, 128) for word in limits.tolist() for sign in (0, 1 << 31)])
    for x in (near, run_from(0, 2**20, 4099), run_from(0, 2**16, 2**16)):
        assert_same_bits(vendor.exp2(x), each(vendor.exp2_scalar, x))


@pytest.mark.wide
@VENDORS
def test_fast_exp2_equals_the_definition_on_every_word(vendor):
    for first in range(0, 2**32, 2**22):
        x = run_from(first, 2**22)
        assert np.array_equal(words(vendor.exp2(x)), words(each(vendor.exp2_scalar, x))), hex(first)


@pytest.mark.skipif(not AVX2, reason="this CPU already takes the portable code")
@pytest.mark.parametrize("cpu", ["haswell", pytest.param("generic", marks=pytest.mark.wide)])
def test_fast_exp2_for_older_cpus(cpu):
    script = "import tests.arith.test_special as t\nfor v in t.special_amd, t.special_sm90: t.{}(v)"
    command = [sys.executable, "-c", script.format("test_fast_exp2_equals_the_definition_across_all_words")]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""}, check=True)


def test_records():
    assert list(FUNCTIONS) == ["amd", "sm90", "exact"]
    assert "gfx942" not in AMD.measured_on
    assert CORRECTLY_ROUNDED.exp2(np.float32([-140, -np.inf, 200])).tolist() == [2.0**-140, 0, np.inf]
