import numpy as np
import pytest

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16
from fmha_ref.arith.special import AMD, CORRECTLY_ROUNDED
from tests.support import assert_same_bits


@pytest.mark.parametrize("function", [AMD.exp2, CORRECTLY_ROUNDED.exp2, Cast(BF16).round])
def test_any_shape_strides_and_out(function):
    x = np.random.default_rng(0).normal(size=(5, 7, 3)).astype(np.float32)
    before, expected = x.copy(), function(x.ravel()).reshape(x.shape)
    assert_same_bits(function(x.T), expected.T)
    assert function(x[1, 2, 0]) == expected[1, 2, 0]
    for out in (np.empty_like(x), np.empty_like(x, order="F")):
        assert function(x, out) is out
        assert_same_bits(out, expected)
    assert_same_bits(x, before)
    view = x[:, ::2]
    assert function(view, view) is view
    before[:, ::2] = expected[:, ::2]
    assert_same_bits(x, before)
    with pytest.raises(TypeError, match="not float64"):
        function(np.ones(3))
    with pytest.raises(TypeError, match="it must be float32"):
        function(x, np.empty(3, np.float32))


def test_flush_keeps_the_sign():
    x = np.float32([2.0**-126, 2.0**-127, -(2.0**-149), -1, np.inf])
    assert_same_bits(flush_array(x), np.float32([2.0**-126, 0, -0.0, -1, np.inf]))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fma_rounds_once_and_broadcasts(dtype):
    step = np.finfo(dtype).eps
    got = fma_array(np.full((2, 1), 1 + step), np.full(3, 1 - step), -1)
    assert_same_bits(got, np.full((2, 3), -step * step))
    assert fma_array(dtype(2), 3, 4).shape == ()
