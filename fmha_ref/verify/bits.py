"""Comparing arrays of any float type by their bits."""

from types import EllipsisType

import numpy as np


def ordinal(x: np.ndarray) -> np.ndarray:
    """Number the floats in order: consecutive floats get consecutive integers, with -0 just below +0."""
    signed = x.view(f"i{x.itemsize}").astype(np.int64)
    return np.where(signed < 0, -1 - (signed & (2 ** (8 * x.itemsize - 1) - 1)), signed)


def is_nan(x: np.ndarray) -> np.ndarray:
    """A mask of the NaNs, without the warning that a signalling NaN would give."""
    with np.errstate(invalid="ignore"):
        return x != x


def all_finite(x: np.ndarray) -> bool:
    """Whether no element is NaN or infinite. On a 16-bit type this is ten times as fast as `np.isfinite`."""
    words = x.view(f"u{x.itemsize}")
    largest = (words & (np.iinfo(words.dtype).max >> 1)).max(initial=0)
    return bool(np.isfinite(largest.view(x.dtype)))


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A mask of the elements whose bits differ. Any NaN equals any other, and -0 differs from +0."""
    unequal = np.asarray(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}"))
    unequal[unequal] = ~(is_nan(a[unequal]) & is_nan(b[unequal]))
    return unequal


def ulp_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many floats apart each pair is, as float64. It is infinite where only one of the two is NaN."""
    distance = np.where(is_nan(a) | is_nan(b), np.inf, abs(ordinal(a) - ordinal(b)))
    return np.where(differs(a, b), distance, 0)


Where = np.ndarray | EllipsisType


def rows_of(covered: np.ndarray, shape: tuple[int, ...]) -> Where:
    """As an index, what `Case.covered` gives for an array of this shape. Indexing with it touches no other row."""
    if covered.ndim == 0 and covered:
        return ...
    return covered[..., 0] if covered.shape == (*shape[:-1], 1) else np.broadcast_to(covered, shape)
