import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmha_ref.arith.philox import dropout_bytes, keep_threshold


def one_byte(seed, offset, slice_index, i, j):
    """CK Tile's rule for one element, in Python's integers."""
    lane, n = j % 32 + 32 * (i // 8 % 2), 8 * (i % 32 // 16) + i % 8
    counter = (offset + 64 * slice_index + lane) % 2**64
    x, key = (counter % 2**32, counter >> 32, i // 32, j // 32), (seed % 2**32, seed >> 32)
    for _ in range(7):
        a, b = 0xD2511F53 * x[0], 0xCD9E8D57 * x[2]
        x = (b >> 32 ^ x[1] ^ key[0], b % 2**32, a >> 32 ^ x[3] ^ key[1], a % 2**32)
        key = ((key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32)
    return x[n // 4] >> 8 * (n % 4) & 255


@pytest.mark.parametrize(
    ("seed", "offset", "slice_index", "row", "key", "expected"),
    [
        (123, 1024, 6, 0, 0, [79, 36, 61, 121]),
        (123, 1024, 6, 9, 0, [5, 96, 15, 27]),
        (123, 1024, 6, 70, 40, [58, 247, 100, 31]),
        (2**63 + 5, 2**32 - 2, 0, 0, 0, [216, 155, 102, 248]),
    ],
)
def test_known_bytes(seed, offset, slice_index, row, key, expected):
    assert dropout_bytes(seed, offset, slice_index, row, 1, key, 4)[:, 0].tolist() == expected


WORD = st.integers(0, 2**64 - 1) | st.sampled_from([2**32 - 1, 2**64 - 1])
START = st.integers(0, 100) | st.integers(0, 2**31 - 100)


@given(WORD, WORD, st.integers(0, 2**22), START, st.integers(0, 70), START, st.integers(0, 40))
def test_any_rectangle_equals_the_rule_for_each_element(seed, offset, index, row0, rows, key0, keys):
    drawn = dropout_bytes(seed, offset, index, row0, rows, key0, keys)
    assert (drawn.shape, drawn.dtype, drawn.flags.c_contiguous) == ((keys, rows), np.uint8, True)
    expected = [[one_byte(seed, offset, index, row0 + i, key0 + j) for i in range(rows)] for j in range(keys)]
    assert drawn.tolist() == expected


def test_thresholds():
    assert [keep_threshold(p) for p in (0, 0.1, 0.2, 0.5)] == [255, 229, 204, 127]
