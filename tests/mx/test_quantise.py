from dataclasses import replace

import gfloat
import gfloat.formats
import ml_dtypes
import numpy as np
import pytest

from fmha_ref import mx
from fmha_ref.backends.float64 import attention
from fmha_ref.mx.blocks import ELEMENT_FORMATS
from fmha_ref.mx.cases import quantise_case
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import generate, make_problem
from tests.support import assert_same_bits, words

OCP = {
    "e4m3": gfloat.formats.format_info_mxfp8_e4m3,
    "e5m2": gfloat.formats.format_info_mxfp8_e5m2,
    "e2m3": gfloat.formats.format_info_mxfp6_e2m3,
    "e2m1": gfloat.formats.format_info_mxfp4_e2m1,
}


def test_scale_values_equal_ml_dtypes_and_gfloat():
    codes = np.arange(256, dtype=np.uint8)
    values = mx.scale_values(codes)
    np.testing.assert_array_equal(values, codes.view(ml_dtypes.float8_e8m0fnu).astype(np.float64))
    e8m0 = gfloat.formats.format_info_ocp_e8m0
    np.testing.assert_array_equal(values, [gfloat.decode_float(e8m0, code).fval for code in range(256)])


@pytest.mark.parametrize("element", OCP)
def test_the_ocp_rule_equals_gfloat(element):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 32)) * 2.0 ** rng.integers(-140, 120, (60, 1))
    tops = np.float32([1, 1.5, 1.75, 2])
    edges = np.concatenate([np.nextafter(tops, 0), tops, np.nextafter(tops, 3), [0]])
    x = np.concatenate([x, edges[:, None] * np.linspace(-1, 1, 32)]).astype(np.float32)
    expected = [gfloat.quantize_block(OCP[element], row, gfloat.compute_scale_amax) for row in x.astype(np.float64)]
    np.testing.assert_array_equal(mx.dequantise(*mx.quantise(x, element, rule="ocp"), dtype=np.float64), expected)


@pytest.mark.parametrize("element", OCP)
def test_the_round_up_rule_is_the_smallest_scale_that_does_not_clip_for_every_mantissa(element):
    largest = ELEMENT_FORMATS[element].largest
    amax = np.arange(127 << 23, 128 << 23, dtype=np.uint32).view(np.float32)
    scales = mx.block_scales(amax, element)
    scaled = amax / mx.scale_values(scales)
    assert scaled.min() > largest / 2 and scaled.max() == largest
    in_kernel = (amax * np.float32(1 / largest)).view(np.uint32) + 0x7FFFFF >> 23
    assert np.array_equal(words(scales), in_kernel)


def test_the_rules_part_above_the_largest_mantissa():
    amax = np.float32([0, 1e-45, 1.75, 1.76, np.inf, np.nan])
    assert words(mx.block_scales(amax)).tolist() == [0, 0, 119, 120, 255, 255]
    assert words(mx.block_scales(amax, rule="ocp")).tolist() == [0, 0, 119, 119, 255, 255]


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float16])
def test_any_axis_with_a_short_last_block(axis, dtype):
    x = np.random.default_rng(1).normal(size=(70, 5, 33)).astype(dtype).transpose(2, 1, 0)
    before = x.copy()
    elements, scales = mx.quantise(x, axis=axis)
    assert_same_bits(x, before)
    last = np.moveaxis(x, axis, -1).astype(np.float32)
    blocks = np.pad(last, ((0, 0), (0, 0), (0, -last.shape[-1] % 32))).reshape(*last.shape[:2], -1, 32)
    expected = 2 ** np.ceil(np.log2(np.abs(blocks).max(-1).astype(np.float64) / 448))
    np.testing.assert_array_equal(np.moveaxis(mx.scale_values(scales), axis, -1), expected)
    factors = expected.repeat(32, -1)[..., : last.shape[-1]]
    rounded = (last / factors).astype(np.float32).astype(ml_dtypes.float8_e4m3fn)
    assert_same_bits(np.moveaxis(elements, axis, -1), rounded)
    values = np.moveaxis(mx.dequantise(elements, scales, axis), axis, -1)
    assert_same_bits(values, (rounded.astype(np.float64) * factors).astype(np.float32))


@pytest.mark.parametrize("element", OCP)
def test_a_block_that_is_not_finite_stays_so(element):
    x = np.ones(96, np.float32)
    x[3], x[40] = np.nan, -np.inf
    values = mx.dequantise(*mx.quantise(x, element))
    assert np.isnan(values[:64]).all() and (values[64:] == 1).all()


def test_empty_arrays():
    elements, scales = mx.quantise(np.zeros((0, 3), np.float32), axis=0)
    assert scales.shape == mx.dequantise(elements, scales, axis=0).shape == (0, 3)


def test_e2m1_packs_low_nibble_first():
    x = np.float32([[0.5, -6, 2], [1, 0, -0.5]]).astype(ml_dtypes.float4_e2m1fn)
    assert mx.pack_e2m1(x).tolist() == [[0xF1, 0x04], [0x02, 0x09]]
    assert mx.pack_e2m1(x, axis=0).tolist() == [[0x21, 0x0F, 0x94]]
    assert_same_bits(mx.unpack_e2m1(mx.pack_e2m1(x), length=3), x)
    assert_same_bits(mx.unpack_e2m1(mx.pack_e2m1(x, 0), 0), x)


ONES = np.ones((2, 40), ml_dtypes.float8_e4m3fn)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.quantise(ONES, "e3m4"), "element type is 'e3m4'"),
        (lambda: mx.quantise(ONES, rule="floor"), "scale rule is 'floor'"),
        (lambda: mx.quantise(ONES, axis=2), "axis is 2"),
        (lambda: mx.quantise(np.ones(3, complex)), "real numbers"),
        (lambda: mx.dequantise(ONES, np.ones((2, 1), np.uint8)), r"call for \[2, 2\]"),
        (lambda: mx.dequantise(ONES, np.ones((2, 2), np.float32)), "scales are float32"),
        (lambda: mx.dequantise(words(ONES), np.ones((2, 2), np.uint8)), "needs unpack_e2m1"),
        (lambda: mx.pack_e2m1(ONES), "only float4_e2m1fn"),
        (lambda: mx.unpack_e2m1(words(ONES), length=3), "3 elements take 2 bytes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BadInput, match=message):
        call()


@pytest.mark.parametrize(("dtype", "limit"), [("mxfp8", 0.07), ("mxfp4", 0.3)])
@pytest.mark.parametrize(
    "lengths", [{"batch": 2, "seqlen_k": 70}, {"seqlen_k": [40, 0, 70], "starts_k": (0, 45, 45, 120)}]
)
def test_a_quantised_case_is_near_its_source(lengths, dtype, limit):
    problem = make_problem(heads=4, kv_heads=2, seqlen_q=20, hdim=80, **lengths)
    case = Case(problem, "both", generate(problem, "both", 0), kernel="ck_tile:gfx942")
    quantised = quantise_case(case, dtype)
    assert (quantised.problem, quantised.pass_, quantised.kernel) == (replace(problem, dtype=dtype), "forward", None)
    got, expected = attention(quantised)["o"], attention(case)["o"]
    assert 0 < np.linalg.norm(got - expected) / np.linalg.norm(expected) < limit
    with pytest.raises(BadInput, match=f"{dtype} already"):
        quantise_case(quantised)


def test_the_blocks_of_v_restart_at_each_sequence():
    problem = make_problem(seqlen_q=[33, 2], hdim=32)
    tensors = generate(problem, "forward", 0)
    tensors["v"][:32], tensors["v"][32], tensors["v"][33:] = 448, 896, 224
    scales = quantise_case(Case(problem, "forward", tensors)).tensors["v_scale"]
    assert words(scales)[:, 0, 0].tolist() == [127, 128, 126]
