"""Large arrays in blocks, so that temporaries stay small and threads can share the work."""

import math
import operator
from collections.abc import Callable, Iterable
from itertools import zip_longest
from types import EllipsisType
from typing import SupportsIndex

import numpy as np

BLOCK_ELEMENTS = 2**19  # enough to hide the cost of a call, and few enough for the cache

ArrayBlock = tuple[slice | EllipsisType, ...]  # an index that keeps every axis
ForEach = Callable[[Callable[[slice], None], list[slice]], object]  # does some work for each block, maybe on threads


def in_turn(work: Callable[[slice], None], blocks: list[slice]) -> None:
    """The `ForEach` without threads."""
    for block in blocks:
        work(block)


def spans(start: int, stop: int, most: int) -> list[slice]:
    """A range as slices of at most this length."""
    return [slice(first, min(first + most, stop)) for first in range(start, stop, most)]


def array_blocks(shape: tuple[int, ...]) -> list[ArrayBlock]:
    """Indices that cover an array in row-major order. There is at least one, and none cuts the last axis."""
    if len(shape) < 2 or math.prod(shape) <= BLOCK_ELEMENTS:
        return [(...,)]
    axis = 0
    while axis < len(shape) - 2 and math.prod(shape[axis + 1 :]) > BLOCK_ELEMENTS:
        axis += 1
    parts = spans(0, shape[axis], max(BLOCK_ELEMENTS // math.prod(shape[axis + 1 :]), 1))
    return [(*(slice(n, n + 1) for n in outer), part) for outer in np.ndindex(shape[:axis]) for part in parts]


def index_in_array(block: ArrayBlock, index: Iterable[SupportsIndex]) -> tuple[int, ...]:
    """From an element's index in a block to its index in the array."""
    starts = [span.start for span in block if isinstance(span, slice)]
    return tuple(start + operator.index(at) for start, at in zip_longest(starts, index, fillvalue=0))


def largest_magnitude(x: np.ndarray) -> float:
    """The largest absolute value, or NaN if there is one. From the bits, this is ten times as fast in a 16-bit type."""
    if x.itemsize == 1:  # Some of these types have no sign, and some keep their NaN in the place of -0.
        return float(np.max([abs(x[block].astype(np.float32)).max(initial=0) for block in array_blocks(x.shape)]))
    words = np.asarray(x).view(f"u{x.itemsize}")
    without_sign = np.iinfo(words.dtype).max >> 1
    largest = max((words[block] & without_sign).max(initial=0) for block in array_blocks(x.shape))
    with np.errstate(invalid="ignore"):
        return float(largest.view(x.dtype))
