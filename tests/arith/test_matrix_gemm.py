"""Packing, shapes, orders and the entry for jitted code; and the definitions against independent models."""

from dataclasses import replace
from fractions import Fraction

import numba
import numpy as np
import pytest

from fmha_ref.arith.formats import BF16, E2M1, E4M3, FORMATS, FP16
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.entries import multiply_add
from fmha_ref.arith.matrix.gemm import Gemm, empty_tile
from fmha_ref.problem.errors import BadInput, NotModelled
from tests.arith.matrix_inputs import FAMILIES, draw
from tests.support import assert_same_bits

CDNA3 = Gemm(CORES["cdna3"], FP16)
MXFP8 = Gemm(CORES["cdna4_narrow"], E4M3)


def result(gemm, a, b, c, scales=(None, None), fast=True):
    c = c.copy()
    gemm.accumulate(c, gemm.left(a, scales[0]), gemm.right(b, scales[1]), fast=fast)
    return c


def every_other(x):
    return x.repeat(2, axis=1)[:, ::2]


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


@pytest.mark.parametrize("store", [np.ascontiguousarray, np.asfortranarray, every_other, read_only])
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (5, 17, 23), (33, 16, 8), (20, 40, 70), (0, 16, 8), (4, 0, 8), (4, 16, 0)]
)
def test_any_shape_and_layout(sizes, store):
    (m, n, k), rng = sizes, np.random.default_rng(0)
    a, b, c = (rng.integers(-99, 99, shape).astype(np.float32) for shape in ((m, k), (k, n), (m, n)))
    left, right = CDNA3.left(store(a)), CDNA3.right(store(b))
    assert_same_bits(CDNA3.multiply(left, right, np.full_like(c, np.nan)), a @ b + 0)
    expected, c = a @ b + c, np.asfortranarray(c)
    a[:], b[:] = np.nan, np.nan  # packed operands own their data
    CDNA3.accumulate(c, left, right)
    assert_same_bits(c, expected)


@pytest.mark.parametrize("store", [np.ascontiguousarray, np.asfortranarray])
@pytest.mark.parametrize(("period", "depth"), [(16, 64), (12, 30), (64, 40)])
def test_order_permutes_k_after_padding(period, depth, store):
    order = np.random.default_rng(1).permutation(period)
    a, b, c, _ = draw(CDNA3, "normal", 0, (8, 16, depth))
    ks = np.arange(192).reshape(-1, period)[:, order].ravel()
    expected = result(CDNA3, np.pad(a, ((0, 0), (0, 192 - depth)))[:, ks], np.pad(b, ((0, 192 - depth), (0, 0)))[ks], c)
    assert_same_bits(result(replace(CDNA3, order=tuple(order.tolist())), store(a), store(b), c), expected)
    assert (expected != result(CDNA3, a, b, c)).any()


def test_scales_apply_to_their_own_block_and_line():
    rng = np.random.default_rng(2)
    a, b = (rng.integers(-3, 4, shape).astype(np.float32) for shape in ((21, 80), (80, 19)))
    sa, sb = (rng.integers(125, 130, shape).astype(np.uint8) for shape in ((21, 3), (3, 19)))
    expected = (a * 2.0 ** (sa.repeat(32, 1)[:, :80] - 127.0)) @ (b * 2.0 ** (sb.repeat(32, 0)[:80] - 127.0))
    assert_same_bits(MXFP8.multiply(MXFP8.left(a, sa), MXFP8.right(b, sb)), expected.astype(np.float32) + 0)


def test_tiles_are_aligned():
    assert {empty_tile(1, rows, 3).ctypes.data % 64 for rows in range(1, 20)} == {0}


def test_bad_input_is_named():
    x = np.ones((32, 32), np.float32)
    left, right = CDNA3.left(x), CDNA3.right(x)
    for error, message, call in [
        (NotModelled, "not e4m3", lambda: Gemm(CORES["cdna3"], E4M3)),
        (NotModelled, "no block scales", lambda: CDNA3.left(x, np.ones((32, 1), np.uint8))),
        (NotModelled, "FP16_OVFL", lambda: Gemm(CORES["rdna4"], BF16, saturate=True)),
        (BadInput, "permutation", lambda: Gemm(CORES["cdna3"], BF16, (0, 2))),
        (BadInput, "float32 matrix", lambda: CDNA3.left(x.astype(np.float64))),
        (BadInput, r"shape \(1, 32\)", lambda: MXFP8.right(x, np.ones((32, 1), np.uint8))),
        (BadInput, "cannot add", lambda: CDNA3.multiply(left, CDNA3.right(x[:8]))),
        (BadInput, "cannot add", lambda: CDNA3.accumulate(x[:4], left, right)),
        (BadInput, "must come from", lambda: CDNA3.multiply(right, left)),
        (BadInput, "must come from", lambda: MXFP8.multiply(left, right)),
    ]:
        with pytest.raises(error, match=message):
            call()


@numba.njit
def issue(handle, a, b, c, a_scales, b_scales):
    m, n = c.shape
    scales = a_scales.ctypes.data, b_scales.ctypes.data
    multiply_add(handle, a.ctypes.data, b.ctypes.data, c.ctypes.data, m, n, len(a), scales[0], scales[1])


@pytest.mark.parametrize(
    ("gemm", "sizes"),
    [
        (CDNA3, (32, 32, 8)),
        (replace(CDNA3, saturate=True), (16, 16, 4)),
        (Gemm(CORES["rdna3"], BF16), (16, 16, 16)),
        (replace(MXFP8, right_format=E2M1), (32, 16, 128)),
    ],
)
def test_one_instruction_from_jitted_code(gemm, sizes):
    for seed, family in enumerate(FAMILIES):
        a, b, c, scales = draw(gemm, family, seed, sizes)
        expected = result(gemm, a, b, c, scales, fast=False)
        a_scales, b_scales = scales if gemm.core.scaled else np.empty((2, 0, 0), np.uint8)
        issue(gemm.instruction, a.T.copy(), b, c, a_scales.T.copy(), b_scales)
        assert_same_bits(c, expected, family)


def nearest_float32(x):
    size = abs(x)
    lead = size.numerator.bit_length() - size.denominator.bit_length()  # the denominator is a power of two
    unit = Fraction(2) ** (max(lead, -126) - 23)
    with np.errstate(over="ignore"):
        return np.float32(float(round(x / unit) * unit)) + np.float32(0)


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("Inf and NaN", "any bits")])
def test_the_control_rounds_the_exact_sum_once(family):
    gemm = Gemm(CORES["exact"], BF16)
    a, b, c, _ = draw(gemm, family, 0, (8, 16, 16))
    rational = np.vectorize(lambda x: Fraction(float(x)), [object])
    expected = np.vectorize(nearest_float32, [np.float32])(rational(a) @ rational(b) + rational(c))
    assert_same_bits(result(gemm, a, b, c), expected)


@pytest.mark.parametrize(
    ("core", "number_format", "arch", "instruction"),
    [
        ("cdna2", "fp16", "CDNA2", "f32_32x32x8f16"),
        ("cdna2", "bf16", "CDNA2", "f32_32x32x8bf16_1k"),
        ("cdna2_fp32", "e4m3fnuz", "CDNA2", "f32_32x32x2f32"),
        ("cdna3", "fp16", "CDNA3", "f32_32x32x8_f16"),
        ("cdna3", "bf16", "CDNA3", "f32_32x32x8_bf16"),
        ("cdna3_fp8", "e4m3fnuz", "CDNA3", "f32_32x32x16_fp8_fp8"),
        ("sm80", "bf16", "Ampere", "m16n8k16.f32.bf16.bf16.f32"),
        ("sm90", "bf16", "Hopper", "m16n8k16.f32.bf16.bf16.f32"),
        ("sm90", "fp16", "Hopper", "m16n8k16.f32.f16.f16.f32"),
    ],
)
def test_definitions_equal_mmasim(core, number_format, arch, instruction):
    """MMA-Sim has its own NaN, and keeps the sign of an underflow that MI300X drops: compare values."""
    torch = pytest.importorskip("torch")
    maker = pytest.importorskip("mmasim.amd").MFMA if "CDNA" in arch else pytest.importorskip("mmasim.nv_ptx").MMA
    unit, gemm = maker(arch, instruction), Gemm(CORES[core], FORMATS[number_format])
    for seed, family in enumerate(FAMILIES):
        a, b, c, _ = draw(gemm, family, seed, (32, 32, 16))
        if core == "cdna3_fp8":
            c[~np.isfinite(c)] = 0  # MMA-Sim drops such an accumulator; the captures hold that MI300X does not
        expected = unit(torch.tensor(a).to(unit.a_type), torch.tensor(b).to(unit.b_type), torch.tensor(c)).numpy()
        np.testing.assert_array_equal(result(gemm, a, b, c, fast=False), expected, family)
