"""Dot products captured on real GPUs, reproduced to the bit by each core's definition and by its fast path."""

import csv
from collections import defaultdict

import numpy as np
import pytest

from fmha_ref.arith.formats import FORMATS
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from tests.support import assert_same_bits, external

WAVE32_ORDER = (0, 1, 2, 3, 8, 9, 10, 11, 4, 5, 6, 7, 12, 13, 14, 15)
AMD = {  # the file, its rows, and the cores of 16-bit and of narrower operands
    "gfx942": ("gfx942_mfma.csv", 78, "cdna3", "cdna3_fp8"),
    "gfx950": ("gfx950_mfma.csv", 22, "cdna3", "cdna4_narrow"),
    "gfx1100": ("gfx1100_dot_wmma.csv", 615, "rdna3", None),
    "gfx1201": ("gfx1201_dot_wmma.csv", 206, "rdna4", "rdna4_fp8"),
}
NVIDIA = [
    ("sm80", "sm80", "a100", "f16"),
    ("sm80", "sm80", "a100", "bf16"),
    ("sm90", "sm90", "h100", "f16"),
    ("sm90", "sm90", "h100", "bf16"),
    ("sm90", "sm90_fp8", "h100", "e4m3fn"),
    ("sm90", "sm90_fp8", "h100", "e5m2"),
]


def format_named(name):
    return FORMATS[{"f16": "fp16", "e4m3fn": "e4m3"}.get(name, name)]


def decode(codes, number_format):
    with np.errstate(invalid="ignore"):
        return np.asarray(codes, f"u{number_format.dtype.itemsize}").view(number_format.dtype).astype(np.float32)


def hexadecimal(text):
    return [int(code, 16) for code in text.split()]


def dot(gemm, a, b, c, fast, scales=(None, None)):
    out = np.array([[c]], np.uint32).view(np.float32)
    gemm.accumulate(out, gemm.left(a[None], scales[0]), gemm.right(b[:, None], scales[1]), fast=fast)
    return out[0, 0]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("arch", AMD)
def test_amd_captures(arch, fast):
    name, count, wide_core, narrow_core = AMD[arch]
    rows = list(csv.DictReader(external(f"instructions/{name}").read_text().splitlines()))
    assert len(rows) == count
    for row in rows:
        left, right = format_named(row["a_format"]), format_named(row["b_format"])
        order = WAVE32_ORDER if row["instruction"].endswith("_w32") else ()
        core = CORES[wide_core if left.bits == 16 else narrow_core]
        gemm = Gemm(core, left, order, right, saturate=row.get("fp16_ovfl") == "1")
        scales = (None, None)
        if row.get("a_scale"):
            a_scale, b_scale = (np.array([hexadecimal(row[key])], np.uint8) for key in ("a_scale", "b_scale"))
            scales = a_scale, b_scale.T
        a, b = decode(hexadecimal(row["a"]), left), decode(hexadecimal(row["b"]), right)
        assert f"{dot(gemm, a, b, int(row['c'], 16), fast, scales).view(np.uint32):08x}" == row["d"], row


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("arch", "core", "gpu", "name"), NVIDIA)
def test_nvidia_captures(arch, core, gpu, name, fast):
    data = dict(np.load(external(f"instructions/{gpu}_{name}.npz")))
    gemm = Gemm(CORES[core], format_named(name))
    a, b = decode(data["a"], gemm.format), decode(data["b"], gemm.format)
    got = np.array([dot(gemm, *inputs, fast) for inputs in zip(a, b, data["c"], strict=True)])
    assert len(got) == 5000
    assert_same_bits(got, data["d"].view(np.float32))


def test_a_core_claims_only_the_architectures_above():
    held = defaultdict(set)
    for arch, (_, _, *cores) in AMD.items():
        for core in cores:
            held[core].add(arch)
    for arch, core, _, _ in NVIDIA:
        held[core].add(arch)
    assert {name: set(core.measured_on) for name, core in CORES.items()} == {name: held[name] for name in CORES}
