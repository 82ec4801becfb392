"""What many tests share: where recorded data lies, and comparison by bits."""

from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[1]
GOLDEN = ROOT / "golden"
EXTERNAL = ROOT.parent / "shared" / "data"  # recorded data that the repository does not carry


def external(relative):
    """A path in the external data, or a skip."""
    if not (EXTERNAL / relative).exists():
        pytest.skip(f"{relative} is external data that the repository does not carry")
    return EXTERNAL / relative


def words(x):
    x = np.ascontiguousarray(x)
    return x.view(f"u{x.itemsize}")


def assert_same_bits(got, expected, what=""):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), what
    np.testing.assert_array_equal(words(got), words(expected), err_msg=what)
