"""Operands in the form that the adders read: k in summed order, padded with +0, each value beside its depth.

A depth is one byte, DEPTH_ORIGIN less the value's exponent, and 255 for zero. The largest exponent among products is
then a saturating add and a minimum, on four times as many lanes as float32 allows.

    left    float32 [groups, ROWS + 1, width]    ROWS rows of values, then a row of words with one depth of each
    right   float32 [panels, k, 2, LANES]        a vector of values, then its depths, each repeated through its word

Each group or panel also has a summary, which says whether the fast path is safe and which steps are all zero.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.vector import Array, Vec, fold, maximum, minimum, traced, where

ROWS = 4  # as many as a word has bytes
DEPTH_ORIGIN = 75
TOP, BOTTOM, FIRST, END = range(4)
"""A summary: the largest and smallest exponent of a nonzero value, and a range of k outside which all are zero."""


def _depth(size: Vec, min_exponent: Vec) -> Vec:
    depth = 127 + DEPTH_ORIGIN - maximum(size >> 23, (min_exponent + 127).to(np.uint32))
    return where(size == 0, 255, depth)


def _summarise(
    summary: Array, stop: Vec, stride: int, min_exponent: Vec, visit: Callable[[Vec], Sequence[Vec]]
) -> None:
    """`visit(k)` stores the depths of `stride` values of k, and returns the bits of their magnitudes."""

    def scan(k: Vec, top: Vec, bottom: Vec, first: Vec, end: Vec) -> list[Vec]:
        sizes = visit(k)
        largest = maximum(*sizes)
        here = k.to(np.uint32)
        first = minimum(first, where(largest != 0, here, first))
        end = where(largest != 0, here + stride, end)
        return [maximum(top, largest), minimum(bottom, *(size - 1 for size in sizes)), first, end]

    zero = stop.constant(0, np.uint32, LANES)
    top, bottom, first, end = fold(0, stop, stride, scan, [zero, ~zero, ~zero, zero])
    for field, size in ((TOP, top.largest()), (BOTTOM, ~(~bottom).largest())):
        summary.store(field, maximum((size >> 23).to(np.int64) - 127, min_exponent))
    summary.store(FIRST, (~(~first).largest()).to(np.int64))
    summary.store(END, end.largest().to(np.int64))


@traced
def _describe_group(group: Array, summary: Array, min_exponent: Vec) -> None:
    width = group.shape[1]

    def visit(k: Vec) -> list[Vec]:
        sizes = [abs(group.load(width * row + k, LANES)).view(np.uint32) for row in range(ROWS)]
        depths = [(_depth(size, min_exponent) & 255) << 8 * row for row, size in enumerate(sizes)]
        group.store(width * ROWS + k, depths[0] | depths[1] | depths[2] | depths[3])
        return sizes

    _summarise(summary, width, LANES, min_exponent, visit)


@traced
def _describe_panel(panel: Array, summary: Array, min_exponent: Vec) -> None:
    def visit(k: Vec) -> list[Vec]:
        sizes = [abs(panel.load((k + i) * (2 * LANES), LANES)).view(np.uint32) for i in range(2)]
        for i, size in enumerate(sizes):
            depth = _depth(size, min_exponent).view(np.uint8)
            panel.store((k + i) * (2 * LANES) + LANES, depth.shuffle(depth, [j & ~3 for j in range(4 * LANES)]))
        return sizes

    _summarise(summary, panel.shape[0], 2, min_exponent, visit)


@inline
def aligned(count: int) -> np.ndarray:
    spare = np.empty(count + 16, np.float32)
    skip = (-np.int64(spare.ctypes.data) & 63) >> 2
    return spare[skip : skip + count]


@jit
def pack_left(a: np.ndarray, transposed: bool, ks: np.ndarray, min_exponent: int) -> tuple[np.ndarray, np.ndarray]:
    rows, depth = (a.shape[1], a.shape[0]) if transposed else (a.shape[0], a.shape[1])
    groups, width = -(-rows // ROWS), -(-len(ks) // LANES) * LANES
    words = aligned(groups * (ROWS + 1) * width).reshape(groups, ROWS + 1, width)
    summaries = np.empty((groups, 4), np.int64)
    for group in range(groups):
        for row in range(ROWS):
            i = group * ROWS + row
            for k in range(width):
                inside = i < rows and k < len(ks) and ks[k] < depth
                words[group, row, k] = (a[ks[k], i] if transposed else a[i, ks[k]]) if inside else np.float32(0)
        _describe_group(words[group], summaries[group], min_exponent)
    return words, summaries


@jit
def pack_right(b: np.ndarray, transposed: bool, ks: np.ndarray, min_exponent: int) -> tuple[np.ndarray, np.ndarray]:
    depth, columns = (b.shape[1], b.shape[0]) if transposed else (b.shape[0], b.shape[1])
    panels = -(-columns // LANES)
    words = aligned(panels * len(ks) * 2 * LANES).reshape(panels, len(ks), 2, LANES)
    summaries = np.empty((panels, 4), np.int64)
    for panel in range(panels):
        for k in range(len(ks)):
            for lane in range(LANES):
                j = panel * LANES + lane
                inside = j < columns and ks[k] < depth
                words[panel, k, 0, lane] = (b[j, ks[k]] if transposed else b[ks[k], j]) if inside else np.float32(0)
        _describe_panel(words[panel], summaries[panel], min_exponent)
    return words, summaries
