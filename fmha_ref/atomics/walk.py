"""From the rectangles that are accessed through a view to those accesses that miss their element.

Nothing here needs a value. A rectangle whose elements all land alike is counted whole, however large. Any other is
cut until they do, or until it is small enough to go element by element.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.fates import Fate, Landing
from fmha_ref.atomics.guards import REJECTED, U32
from fmha_ref.atomics.report import Ranges, byte_ranges, describe_value
from fmha_ref.atomics.view import Box, View

SMALL = 2**15  # elements
_ALL = np.array(True)


class Miss(NamedTuple):
    """Accesses within one rectangle that meet one fate. `row`, `column` and `lands_in` describe the first."""

    fate: Fate
    accesses: int  # repeats included
    ranges: Ranges  # bytes from the tensor's base
    row: int
    column: int
    lands_in: str | None
    value: str | None
    real: bool  # they were meant for elements, and not for a tile's padding
    wrapped: bool  # an offset overflowed on the way


class Walk:
    """Follows rectangles through a view. `boxes` is [n, 4], with the fields of `Box`, and none is empty."""

    def __init__(self, view: View, boxes: np.ndarray, writing: bool) -> None:
        self.view = view
        self.boxes = boxes
        self.writing = writing
        self.size = view.tensor.itemsize
        self.highest: int | None = None  # the last byte touched, from the tensor's base, once `misses` has ended

    def misses(self) -> Iterator[Miss]:
        """Every access that is stopped, or lands anywhere but on its own element."""
        view = self.view
        top, bottom, left, right = _hull(self.boxes)
        rows = {top, bottom} | {row for row in (0, view.clean_rows, view.matrix.rows) if top < row < bottom}
        columns = {left, right} | {edge for edge in (view.matrix.columns, view.passing_columns) if left < edge < right}
        for row_span in pairwise(sorted(rows)):
            for column_span in pairwise(sorted(columns)):
                yield from self._visit(Box(*row_span, *column_span))

    def _visit(self, region: Box) -> Iterator[Miss]:
        view = self.view
        if view.guard.lanes_off and view.tested_off(region):
            return
        floor = np.array([region.top, region.top, region.left, region.left])
        ceiling = np.array([region.bottom, region.bottom, region.right, region.right])
        boxes = np.minimum(np.maximum(self.boxes, floor), ceiling)
        areas = (boxes[:, 1] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 2])
        boxes = boxes[areas > 0]
        if not len(boxes):
            return
        box = _hull(boxes)
        low, high = self._offsets(box)
        if view.is_clean(box):
            self._reach(view.base + high - 1)
        elif self._discards(box, low) and high <= (view.bound or 0):
            return
        elif landing := self._common_landing(box, low, high):
            yield from self._whole(box, boxes, landing, int(areas.sum()))
        elif box.shape[0] * box.shape[1] > SMALL:
            for part in self._cut(box, low, high):
                yield from self._visit(part)
        else:
            yield from self._by_element(box, boxes)

    def _offsets(self, box: Box) -> tuple[int, int]:
        """The bytes [low, high) from the view's base that hold a box, before any wrap."""
        view = self.view
        top, bottom, left, right = box
        if view.swizzle:
            top -= (top - view.origin) % view.swizzle.rows
            bottom += (view.origin - bottom) % view.swizzle.rows
        low = view.skip + top * view.stride + left * self.size
        high = view.skip + (bottom - 1) * view.stride + right * self.size
        return low, high

    def _address(self, offset: int) -> int:
        return self.view.base + (offset % U32 if self.view.wraps else offset)

    def _reach(self, address: int) -> None:
        byte = address - self.view.tensor.allocation.base
        self.highest = byte if self.highest is None else max(self.highest, byte)

    def _discards(self, box: Box, low: int) -> bool:
        """A load that fails a coordinate test is still issued. Within the bound it is made, and its value not used."""
        view = self.view
        return not (self.writing or view.negative_bound) and view.tested_off(box) and 0 <= low < (view.bound or 0)

    # The definition: element by element.

    def _by_element(self, box: Box, boxes: np.ndarray) -> Iterator[Miss]:
        view = self.view
        tensor = view.tensor
        repeats = _repeats(box, boxes)
        addresses, _, lands = view.resolve(box, self.writing)
        if self._discards(box, self._offsets(box)[0]):
            repeats[addresses - view.base < view.bound] = 0
        touched = addresses[lands & (repeats > 0)]
        if len(touched):
            self._reach(int(touched.max()) + self.size - 1)

        inside = tensor.allocation.holds(addresses)
        held, index = tensor.locate(addresses)
        owned = held & view.owns(index)
        if tensor.layout.overlaps:
            owned |= inside & tensor.in_matrix(view.matrix, addresses)
            held |= owned
        real = view.is_real(box)
        correct = (real and view.exists) & (addresses == view.meant(box)) & (owned if view.swizzle else inside)
        landing = Landing(lands, inside, held, owned, correct)
        for fate, chosen in landing.fates(repeats > 0, real=real, scratch=tensor.layout.scratch):
            row, column = np.argwhere(chosen)[0].tolist()
            ranges = byte_ranges(addresses[chosen] - tensor.allocation.base, self.size)
            count = int(repeats[chosen].sum())
            yield from self._miss(fate, box, chosen, count, ranges, box.top + row, box.left + column)

    # The fast path, which must count the same: a whole rectangle at once.

    def _whole(self, box: Box, boxes: np.ndarray, landing: Landing, count: int) -> Iterator[Miss]:
        tensor = self.view.tensor
        low, high = self._offsets(box)
        if landing.lands:
            self._reach(self._address(low) + high - low - 1)
        start = self._address(low) - tensor.allocation.base
        column = int(boxes[boxes[:, 0] == box.top, 2].min())
        fate, _ = next(landing.fates(_ALL, real=self.view.is_real(box), scratch=tensor.layout.scratch))
        return self._miss(fate, box, _ALL, count, ((start, start + high - low),), box.top, column)

    def _common_landing(self, box: Box, low: int, high: int) -> Landing | None:
        """Where all the elements of a box land, if its corners show that they land alike."""
        view = self.view
        if view.tested_off(box):
            leaks = self.writing and view.wraps and max(high, view.bound or 0) > REJECTED
            return None if leaks or view.negative_bound or self._discards(box, low) else Landing(lands=False)
        if view.wraps:
            if low // U32 != (high - 1) // U32:
                return None
            low %= U32
            high = (high - 1) % U32 + 1
        if view.bound is not None and high + view.guard.lane_bytes > view.bound:
            return None if low < view.bound else Landing(lands=False)
        if box.shape[0] * box.shape[1] <= SMALL:
            return None
        low += view.base
        high += view.base
        allocation = view.tensor.allocation
        if high <= allocation.base or low >= allocation.end:
            return Landing(inside=False)
        inside = allocation.base <= low and high <= allocation.end
        distinct_rows = view.matrix.stride >= max(view.matrix.columns, 1)
        return self._landing_inside(box, low, high) if inside and distinct_rows else None

    def _landing_inside(self, box: Box, low: int, high: int) -> Landing | None:
        """The same for a box at the addresses [low, high), if it wholly misses or wholly hits the view's matrix."""
        view = self.view
        start = view.tensor.address(view.matrix.offset)
        stride = view.matrix.stride * self.size
        width = view.matrix.columns * self.size
        end = start + (view.matrix.rows - 1) * stride + width
        left = (low - start) % stride
        right = left + box.shape[1] * self.size
        between_rows = view.stride == stride and width <= left and right <= stride
        if high <= start or low >= end or between_rows:
            return Landing(inside=True, held=True) if view.tensor.gapless else None
        shifted = view.stride == stride and not view.swizzle and low != start + box.top * stride + box.left * self.size
        if shifted and start <= low and high <= end and right <= width:
            return Landing(inside=True, held=True, owned=True)
        return None

    def _cut(self, box: Box, low: int, high: int) -> tuple[Box, Box]:
        """Cut a box where its landing may change. Halving alone would end in single rows after a wrap."""
        view = self.view
        row = (box.top + box.bottom) // 2
        column = (box.left + box.right) // 2
        if not view.swizzle and view.stride >= box.shape[1] * self.size:
            if (edge := self._wrap_or_bound(low, high)) is not None:
                row = box.top + (edge - low) // view.stride
                column = box.left + (edge - low) // self.size
            elif (crossing := self._crossing(box, low)) is not None:
                return box._replace(right=crossing), box._replace(left=crossing)
        if box.shape[0] == 1:
            column = max(column, box.left + 1)
            return box._replace(right=column), box._replace(left=column)
        row = max(row, box.top + 1)
        return box._replace(bottom=row), box._replace(top=row)

    def _wrap_or_bound(self, low: int, high: int) -> int | None:
        """An offset near the middle of the range at which 32 bits wrap, or at which the buffer's bound falls."""
        if not self.view.wraps:
            return None
        middle = (low + high) // 2
        wrap = middle - middle % U32
        edges = [edge for edge in (wrap, wrap + (self.view.bound or 0), wrap + U32) if low < edge < high]
        return min(edges, key=lambda edge: abs(edge - middle), default=None)

    def _crossing(self, box: Box, low: int) -> int | None:
        """The column at which every row of a shifted box enters or leaves a row of the view's matrix."""
        view = self.view
        if view.stride != view.matrix.stride * self.size:
            return None
        width = view.matrix.columns * self.size
        offset = (self._address(low) - view.tensor.address(view.matrix.offset)) % view.stride
        edge = width if offset < width else view.stride
        column = box.left + (edge - offset) // self.size
        return column if box.left < column < box.right else None

    def _miss(
        self, fate: Fate, box: Box, chosen: np.ndarray, count: int, ranges: Ranges, row: int, column: int
    ) -> Iterator[Miss]:
        view = self.view
        if fate is Fate.STOPPED and view.bound is None:
            return  # a predicated access is never issued
        lands_in = None
        if fate.lands:
            addresses, _, _ = view.resolve(Box(row, row + 1, column, column + 1), self.writing)
            lands_in = view.tensor.describe_place(int(addresses[0, 0]), view.space)
        moved = view.sample_value(box, chosen) if fate.lands or self.writing else None
        value = None if moved is None else describe_value(moved)
        overflows = view.wraps and box.top >= 0 and max(self._offsets(box)[1], view.num_records or 0) > U32
        yield Miss(fate, count, ranges, row, column, lands_in, value, view.is_real(box), view.base_wrapped or overflows)


def _hull(boxes: np.ndarray) -> Box:
    top, _, left, _ = boxes.min(0).tolist()
    _, bottom, _, right = boxes.max(0).tolist()
    return Box(top, bottom, left, right)


def _repeats(hull: Box, boxes: np.ndarray) -> np.ndarray:
    """For each element of the hull, how many boxes hold it. Their corners are marked, and summed along both axes."""
    tops, bottoms = boxes[:, :2].T - hull.top
    lefts, rights = boxes[:, 2:].T - hull.left
    marks = np.zeros((hull.shape[0] + 1, hull.shape[1] + 1), np.int64)
    for rows, columns, sign in ((tops, lefts, 1), (tops, rights, -1), (bottoms, lefts, -1), (bottoms, rights, 1)):
        np.add.at(marks, (rows, columns), sign)
    return marks.cumsum(0).cumsum(1)[:-1, :-1]
