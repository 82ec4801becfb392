"""Operands in the form that the adders read: k in summed order, padded with +0, each value beside its depth.

A depth is one byte, DEPTH_ORIGIN less the value's exponent, and 255 for zero. The largest exponent among products is
then a saturating add and a minimum, on four times as many lanes as float32 allows.

An operand is cut into panels of LANES lines (rows of a, columns of b). For each k a panel holds a vector of values and
then their depths: as bytes on the left, so that one word holds those of ROWS rows, and each repeated through a word on
the right. A panel also has a summary, which says whether the fast path is safe and which steps are all zero.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.vector import Array, Vec, fold, maximum, minimum, repeat, when, where

ROWS = 4  # as many as a word has bytes
LEFT_STRIDE, RIGHT_STRIDE = LANES + LANES // ROWS, 2 * LANES  # words for each k
DEPTH_ORIGIN = 75
SUMMARY = 4
TOP, BOTTOM, FIRST, END = range(SUMMARY)
"""A summary: the largest and smallest exponent of a nonzero value, and a range of k outside which all are zero."""


class Subnormals(NamedTuple):
    """How a core reads an operand's subnormals. Jitted code receives this as an int64 array."""

    exponent: int
    flush_up_to: int = 0  # the bits of the largest magnitude that is flushed
    flush_mask: int = 0  # the bits that a flushed value keeps


@dataclass(frozen=True)
class Panels:
    """A packed operand. `stride` is LEFT_STRIDE or RIGHT_STRIDE."""

    words: Array
    summaries: Array
    lines: Vec
    depth: Vec  # K, padded to whole steps
    stride: int

    def panel(self, line: Vec) -> tuple[Array, Array]:
        """The words and the summary of the panel that starts at this line."""
        index = line >> LANES.bit_length() - 1
        return self.words + index * whole_vectors(self.depth) * self.stride, self.summaries + index * SUMMARY


def whole_vectors(count: Vec) -> Vec:
    """A count, rounded up to a multiple of LANES."""
    return (count + (LANES - 1)) & -LANES


def pack(out: Panels, source: Array, depth: Vec, k_major: Vec, place: Callable[[Vec], Vec], subnormals: Array) -> None:
    """Pack source[depth, lines] if `k_major`, else source[lines, depth]. `place(k)` is where k is summed."""
    min_exponent = subnormals[0]
    min_field, flush_up_to, flush_mask = (x.to(np.uint32) for x in (min_exponent + 127, subnormals[1], subnormals[2]))

    def one_panel(line: Vec) -> None:
        words, summary = out.panel(line)

        def put(k: Vec, x: Vec, top: Vec, bottom: Vec) -> list[Vec]:
            word = x.view(np.uint32)
            word = where((word & 0x7FFFFFFF) - 1 < flush_up_to, word & flush_mask, word)
            size = word & 0x7FFFFFFF
            target = words + place(k) * out.stride
            target.store(0, word)
            target.store(LANES, _depths(size, min_field, out.stride))
            return [maximum(top, size), minimum(bottom, size - 1)]

        def copy(k: Vec, *extremes: Vec) -> list[Vec]:
            count = where(k < depth, out.lines - line, 0)
            return put(k, source.load_some(k * out.lines + line, count, LANES), *extremes)

        def turn(k: Vec, top: Vec, bottom: Vec) -> list[Vec]:
            counts = [where(line + i < out.lines, depth - k, 0) for i in range(LANES)]
            square = [source.load_some((line + i) * depth + k, count, LANES) for i, count in enumerate(counts)]
            for i, x in enumerate(_transpose(square)):
                top, bottom = put(k + i, x, top, bottom)
            return [top, bottom]

        zero = line.constant(0, np.uint32, LANES)
        extremes = fold(0, where(k_major, out.depth, 0), 1, copy, [zero, ~zero])
        top, bottom = fold(0, where(k_major, 0, out.depth), LANES, turn, extremes)
        for field, size in ((TOP, top.largest()), (BOTTOM, ~(~bottom).largest())):
            summary.store(field, maximum((size >> 23).to(np.int64) - 127, min_exponent))

        def is_zero(k: Vec) -> Vec:
            inside = (k >= 0) & (k < out.depth)
            return when(inside, lambda: ~(words.load(k * out.stride, LANES) != 0).any(), inside)

        summary.store(FIRST, repeat(is_zero, lambda k: [k + 1], [line.constant(0)])[0])
        summary.store(END, repeat(is_zero, lambda k: [k - 1], [out.depth - 1])[0] + 1)

    fold(0, out.lines, LANES, one_panel)


def _depths(size: Vec, min_field: Vec, stride: int) -> Vec:
    words = where(size == 0, 255, 127 + DEPTH_ORIGIN - maximum(size >> 23, min_field))
    if stride == LEFT_STRIDE:
        return words.to(np.uint8)
    return words.view(np.uint8).shuffle(words.view(np.uint8), [j & ~3 for j in range(4 * LANES)])


def _transpose(rows: Sequence[Vec]) -> list[Vec]:
    """Of a square of 32-bit lanes. The first two rounds stay within 128 bits, where shuffles are cheapest."""
    size = len(rows)
    rows = list(rows)

    def exchange(distance: int, low: list[int], shift: int) -> None:
        for i in (i for i in range(size) if not i & distance):
            x, y = rows[i], rows[i + distance]
            rows[i], rows[i + distance] = x.shuffle(y, low), x.shuffle(y, [j + shift for j in low])

    exchange(2, [(j & ~3) + (j >> 1 & 1) + size * (j & 1) for j in range(size)], 2)
    exchange(1, [(j & ~3) + (j >> 1 & 1) + size * (j & 1) for j in range(size)], 2)
    for distance in (d for d in (4, 8) if d < size):
        exchange(distance, [j - distance + size if j & distance else j for j in range(size)], distance)
    return rows
