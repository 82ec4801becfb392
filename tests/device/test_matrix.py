"""Each matrix core on a GPU equals the CPU's in every bit, NaNs included."""

import numpy as np
import pytest

from fmha_ref.arith.formats import BF16, E2M1, E4M3, E5M2, FORMATS, FP16
from fmha_ref.arith.matrix.cores import CORES
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.problem.errors import BadInput
from tests.arith.matrix_inputs import FAMILIES, draw
from tests.support import assert_same_bits

pytest.importorskip("torch")
pytest.importorskip("triton", reason="needs the device extra")
from fmha_ref.arith.device import matrix
from fmha_ref.arith.device.launch import download, upload

QUICK = [
    Gemm(CORES["cdna3"], BF16),
    Gemm(CORES["cdna3"], FP16, order=(0, 4, 1, 5, 2, 6, 3, 7, 8, 9, 11, 10), saturate=True),
    Gemm(CORES["sm90"], BF16),
    Gemm(CORES["cdna4_narrow"], E4M3, right_format=E5M2),
]
ALL = [Gemm(core, FORMATS[name]) for core in CORES.values() for name in core.formats[:2]]
ALL.append(Gemm(CORES["cdna4_narrow"], E2M1))


def packed(gemm, a, b, scales=(None, None)):
    needs_cpu = upload(np.zeros(1, np.int32))
    a_scales, b_scales = (None if x is None else upload(x) for x in scales)
    left = matrix.pack(gemm, 0, upload(a).mT, None if a_scales is None else a_scales.mT, needs_cpu)
    right = matrix.pack(gemm, 1, upload(b), b_scales, needs_cpu)
    return (left, right), needs_cpu


def accumulated(gemm, operands, c, fast=True):
    out = upload(c)
    index = upload(np.arange(len(c)))
    matrix.multiply(gemm, out, operands, (index, index), from_zero=False, fast=fast)
    return download(out)


@pytest.mark.parametrize(
    "gemm",
    [*QUICK, *(pytest.param(gemm, marks=pytest.mark.wide) for gemm in ALL)],
    ids=lambda gemm: f"{gemm.core.name}-{gemm.format.name}",
)
def test_boundary_inputs(gpu, gemm):
    for seed, sizes in enumerate([(35, 30, 2 * gemm.step + 3), (1, 33, gemm.step), (32, 32, 64)]):
        drawn = [draw(gemm, family, (seed, n), sizes) for n, family in enumerate(FAMILIES)]
        a, b, c, scales = zip(*drawn, strict=True)
        a, b, c = np.stack(a), np.stack(b), np.stack(c)
        scales = [np.stack(side) if gemm.core.scaled else None for side in zip(*scales, strict=True)]
        got = accumulated(gemm, packed(gemm, a, b, scales)[0], c)
        gemm.accumulate(c, gemm.left(a, scales[0]), gemm.right(b, scales[1]))
        for family, own, expected in zip(FAMILIES, got, c, strict=True):
            assert_same_bits(own, expected, family)


def test_ordinary_inputs_take_the_fast_path(gpu):
    """Only the definition reads a packed operand's smallest exponent, so spoiling it shows which path ran."""
    gemm = QUICK[0]
    a, b, c = (x[None] for x in draw(gemm, "normal", 0, (20, 40, 128))[:3])
    (left, right), _ = packed(gemm, a, b)
    expected = accumulated(gemm, (left, right), c, fast=False)
    spoiled = left._replace(min_exponent=100), right
    assert_same_bits(accumulated(gemm, spoiled, c), expected)
    assert (accumulated(gemm, spoiled, c, fast=False) != expected).any()


def test_an_operand_with_too_many_bits_is_flagged(gpu):
    ones = np.ones((1, 8, 8), np.float32)
    assert download(packed(QUICK[0], ones, ones)[1]) == [0]
    assert download(packed(QUICK[0], ones, ones / 3)[1]) == [1]


def test_operands_that_do_not_fit_are_refused(gpu):
    ones = np.ones((1, 8, 8), np.float32)
    with pytest.raises(BadInput, match=r"do not give a product of shape \(1, 40, 8\)"):
        accumulated(QUICK[0], packed(QUICK[0], ones, ones)[0], np.zeros((1, 40, 8), np.float32))
