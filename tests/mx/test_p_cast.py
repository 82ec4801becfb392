import csv

import ml_dtypes
import numpy as np
import pytest

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.casts import Cast, Overflow, divide_by_scale
from fmha_ref.arith.formats import E4M3, FORMATS
from fmha_ref.arith.scaled_casts import SCALED_CASTS
from fmha_ref.arith.special import AMD
from fmha_ref.mx import quantise
from fmha_ref.mx.p_cast import CastCounts, cast_blocks, cast_packed_in_place, cast_unscaled
from fmha_ref.problem.errors import BadInput
from tests.support import assert_same_bits, external, words


def from_words(*items):
    return np.array(items, np.uint32).view(np.float32)


def blocks_of(values):
    """One row for each value, which fills its block."""
    return np.tile(np.float32(values), (32, 1))


def probabilities(keys, rows, octaves=30):
    return np.exp2(-octaves * np.random.default_rng(0).random((keys, rows))).astype(np.float32)


@pytest.mark.parametrize(
    ("element", "bytes_", "values"),
    [
        ("e4m3", [119, 118, 119, 118, 117, 109, 0], [256, 448, 224, 384, 320, 256, 0]),
        ("e2m1", [125, 125, 125, 124, 123, 115, 0], [4, 4, 4, 6, 4, 4, 0]),
    ],
)
def test_known_blocks(element, bytes_, values):
    amax = [1, 0.875, np.nextafter(np.float32(0.875), 1), 0.75, 0.3, 0.001, 0]
    got, scales, counts = cast_blocks(blocks_of(amax), element)
    assert (scales.tolist(), got.tolist(), counts) == ([bytes_], [values] * 32, CastCounts())


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m3", "e2m1"])
def test_equals_the_library_quantiser_where_the_scale_is_normal(element):
    p = probabilities(96, 37, octaves=60)
    values, scales, counts = cast_blocks(p, element)
    elements, expected = quantise(p, element, axis=0)
    assert_same_bits(values, elements.astype(np.float32))
    assert np.array_equal(scales, words(expected))
    assert counts == CastCounts(flushed=(values == 0).sum()) != CastCounts()


def test_a_flushed_scale_makes_nan_in_e4m3_and_saturates_e2m1():
    values, scales, counts = cast_blocks(blocks_of(from_words(0x050D35D1, 0x04AB4C0D, 0x044FCB14)))
    assert scales.tolist() == [[2, 0, 0]]
    np.testing.assert_array_equal(values[0], [288, np.nan, 416])
    assert counts == CastCounts(nan=32)
    values, scales, counts = cast_blocks(blocks_of([5 * 2.0**-126]), "e2m1")
    assert (values[0, 0], scales[0, 0], counts) == (6, 0, CastCounts(saturated=32))


def test_the_ends_of_the_nan_window():
    """A block whose scores are one below the row's maximum, at softmax scales from 81.23176 to 81.88980."""
    softmax_scale = from_words(0x42A276A8, 0x42A276A9, 0x42A3C794, 0x42A3C795)
    p = AMD.exp2(-(softmax_scale.astype(np.float64) * np.log2(np.e)).astype(np.float32))
    assert np.isnan(cast_blocks(blocks_of(p))[0][0]).tolist() == [False, True, True, False]


def test_a_nan_is_passed_over_by_the_scale_and_not_counted():
    p = blocks_of([1])
    p[[0, 31]] = np.nan
    values, scales, counts = cast_blocks(p)
    assert (scales[0, 0], np.isnan(values).sum(), counts) == (119, 2, CastCounts())


@pytest.mark.parametrize(("name", "element", "width"), [("fp8", "e4m3", 8), ("fp4", "e2m1", 4)])
def test_scaled_conversions_captured_on_mi350x(name, element, width):
    with external(f"instructions/gfx950_cvt_scalef32_pk_{name}_f32.csv").open() as file:
        rows = [{key: int(text, 16) for key, text in row.items()} for row in csv.DictReader(file)]
    assert len(rows) >= 5
    for row in rows:
        x = from_words(row["a"], row["b"])
        x = flush_array(x) if row.get("flush_input_denormals") else x
        scaled = np.float32([divide_by_scale(each, row["scale"] >> 23 & 255) for each in x])
        low, high = words(SCALED_CASTS[FORMATS[element]].encode(scaled)).tolist()
        assert row["old_d"] >> 2 * width << 2 * width | high << width | low == row["d"]


def test_unscaled_counts():
    p = np.float32([[0, 2.0**-10, 1.01 * 2.0**-10, 464, 465, np.nan, 1e-9]])
    values, counts = cast_unscaled(p, Cast(E4M3))
    np.testing.assert_array_equal(values[0], [0, 0, 2.0**-9, 448, np.nan, np.nan, 0])
    assert counts == CastCounts(flushed=2, nan=1)
    assert cast_unscaled(p, Cast(E4M3, overflow=Overflow.SATURATE), rows=6)[1] == CastCounts(flushed=1, saturated=1)
    assert CastCounts(1, 2, 3) + CastCounts(10, 20, 30) == CastCounts(11, 22, 33)


def test_packing_in_place_damages_eight_positions():
    p = np.zeros((128, 3), np.float32)
    p[:16] = from_words(0x3F080000, 0x3F080001, 0)  # the tie between 0.5 and 0.5625, just above it, and zero
    p[16:, 0] = p[16:, 2] = 1
    values, counts = cast_packed_in_place(p)
    damaged = np.isin(np.arange(16), [2, 3, 6, 7, 10, 11, 14, 15])
    assert values[:16].T.tolist() == [[0.5 + d / 16 for d in damaged], [0.5625 - d / 16 for d in damaged], [0] * 16]
    assert counts == CastCounts()


@pytest.mark.parametrize(("x", "y"), [(2, 16), (3, 20), (6, 48), (7, 52), (10, 24), (11, 28), (14, 56), (15, 60)])
def test_each_damaged_position_takes_its_own_pair(x, y):
    p = np.eye(128, dtype=np.float32)  # row i has a one at position i
    p[x] = from_words(0x3F080000)
    assert np.flatnonzero(cast_packed_in_place(p)[0][x] != 0.5).tolist() == [y, y + 1]


def test_packing_in_place_is_otherwise_a_plain_cast():
    p = probabilities(128, 20, octaves=12)
    values, counts = cast_packed_in_place(p, rows=7)
    assert_same_bits(values[16:], p[16:].astype(ml_dtypes.float8_e4m3fn).astype(np.float32))
    assert counts == CastCounts(flushed=(values[:, :7] == 0).sum())


def test_bad_tiles():
    with pytest.raises(BadInput, match="33 keys"):
        cast_blocks(probabilities(33, 1))
    with pytest.raises(BadInput, match="64 keys"):
        cast_packed_in_place(probabilities(64, 1))
    with pytest.raises(BadInput, match="float64"):
        cast_blocks(np.ones((32, 1)))
