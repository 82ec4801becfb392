"""Comparing arrays of any float type by their bits."""

import math
from types import EllipsisType

import numpy as np

from fmha_ref.problem.blocks import ArrayBlock, array_blocks, largest_magnitude


def ordinal(x: np.ndarray) -> np.ndarray:
    """Number the floats in order: consecutive floats get consecutive integers, with -0 just below +0."""
    signed = x.view(f"i{x.itemsize}")
    return (signed ^ (signed >> 8 * x.itemsize - 1 & np.iinfo(signed.dtype).max)).astype(np.int64)


def is_nan(x: np.ndarray) -> np.ndarray:
    """A mask of the NaNs, without the warning that a signalling NaN would give."""
    with np.errstate(invalid="ignore"):
        return x != x


def all_finite(x: np.ndarray) -> bool:
    """Whether no element is NaN or infinite."""
    return math.isfinite(largest_magnitude(x))


def differs(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A mask of the elements whose bits differ. Any NaN equals any other, and -0 differs from +0."""
    unequal = np.asarray(a.view(f"u{a.itemsize}") != b.view(f"u{b.itemsize}"))
    if unequal.any() and not all_finite(a):
        unequal &= ~(is_nan(a) & is_nan(b))
    return unequal


def ulp_distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """How many floats apart each pair is, as float64. It is infinite where only one of the two is NaN."""
    distance = abs(ordinal(a) - ordinal(b)).astype(np.float64)
    if all_finite(a) and all_finite(b):
        return distance
    return np.where(differs(a, b), np.where(is_nan(a) | is_nan(b), np.inf, distance), 0)


Where = np.ndarray | EllipsisType


def rows_of(covered: np.ndarray, shape: tuple[int, ...]) -> Where:
    """As an index, what `Case.covered` gives for an array of this shape. Indexing with it touches no other row."""
    if covered.ndim == 0 and covered:
        return ...
    return covered[..., 0] if covered.shape == (*shape[:-1], 1) else np.broadcast_to(covered, shape)


def covered_blocks(covered: np.ndarray, shape: tuple[int, ...]) -> list[tuple[ArrayBlock, Where]]:
    """The blocks of an array in which `Case.covered` has something, each with the `rows_of` that part."""
    if covered.ndim == 0:
        return [(block, ...) for block in array_blocks(shape) if covered]
    whole = np.broadcast_to(covered, shape)
    parts = [(block, covered[block]) for block in array_blocks(shape)]
    return [(block, rows_of(part, whole[block].shape)) for block, part in parts if part.any()]
