import numpy as np
import pytest

from fmha_ref import mx
from fmha_ref.problem.errors import BadInput
from tests.support import words

SHAPES = {"q_scale": (2, 300, 3, 4), "k_scale": (2, 140, 3, 4), "v_scale": (2, 5, 3, 128)}


def scales(name):
    return np.random.default_rng(0).integers(0, 255, SHAPES[name], dtype=np.uint8)


def heads_first(x, tile):
    return np.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, -x.shape[1] % tile), (0, 0)), constant_values=127)


@pytest.mark.parametrize(("name", "tile", "spare"), [("q_scale", 256, 0), ("k_scale", 128, 1024)])
def test_aiter_interleaves_each_32_rows(name, tile, spare):
    expected = heads_first(scales(name), tile).reshape(-1, 2, 16, 4).swapaxes(1, 2).ravel().tolist()
    assert words(mx.to_device("aiter_v3", name, scales(name))).tolist() == expected + [127] * spare
    assert words(mx.to_device("aiter_v3", name, scales(name), guard=False)).tolist() == expected


def test_aiter_halves_the_columns_of_each_key_tile():
    expected = heads_first(scales("v_scale"), 4).reshape(-1, 4, 2, 64).swapaxes(1, 2).ravel()
    assert np.array_equal(words(mx.to_device("aiter_v3", "v_scale", scales("v_scale"))), expected)


def test_ck_keeps_blocks_contiguous():
    k, v = scales("k_scale"), scales("v_scale")
    assert np.array_equal(words(mx.to_device("ck_tile", "k_scale", k)), k.ravel())
    assert np.array_equal(words(mx.to_device("ck_tile", "v_scale", v)), v.transpose(0, 2, 3, 1).ravel())
    assert np.array_equal(words(mx.to_device("ck_tile", "v_scale", v[0])), v[0].transpose(1, 2, 0).ravel())


@pytest.mark.parametrize("family", ["ck_tile", "aiter_v3"])
@pytest.mark.parametrize("name", SHAPES)
def test_round_trip_and_the_index_formula(family, name):
    logical = scales(name)
    buffer = mx.to_device(family, name, logical)
    assert np.array_equal(words(mx.from_device(family, name, buffer, logical.shape)), logical)
    assert words(buffer)[mx.scale_offset(family, name, logical.shape, 1, 4, 2, 3)] == logical[1, 4, 2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mx.to_device("triton", "q_scale", scales("q_scale")), "no scale layout 'triton'"),
        (lambda: mx.to_device("ck_tile", "q", scales("q_scale")), "'q' is no block scale"),
        (lambda: mx.to_device("aiter_v3", "q_scale", scales("v_scale")), "head dim 128"),
        (lambda: mx.to_device("ck_tile", "q_scale", np.ones((1, 1, 1))), "scales are float64"),
        (lambda: mx.from_device("aiter_v3", "q_scale", scales("q_scale"), SHAPES["q_scale"]), "has 7200 bytes"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BadInput, match=message):
        call()
