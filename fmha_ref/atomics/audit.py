"""From the rectangles that a run accesses to its memory report.

Nothing here needs a value. A rectangle whose elements all meet one fate is counted whole, however large; any other
is cut until it does, or is small enough to go element by element.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from fmha_ref.atomics.advice import describe_place, describe_value, fix_for
from fmha_ref.atomics.coverage import Coverage
from fmha_ref.atomics.guards import REJECTED, U32
from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.report import Finding, MemoryReport, merge_ranges
from fmha_ref.atomics.view import Box, View, interest
from fmha_ref.problem.problem import Sequence

SMALL = 2**15  # elements
BY_TILE = -1  # in place of a workgroup: each tile of rows has its own, numbered as the tiles are


@dataclass(frozen=True)
class Access:
    """The rectangles that one stage loads or writes through one view."""

    stage: str
    writing: bool
    view: View
    tile_rows: int
    workgroups: np.ndarray  # [n]: grid x
    boxes: np.ndarray  # [n, 4]: top, bottom, left, right


def audit(memory: Memory, accesses: Iterable[Access], slices: list[tuple[Sequence, int]]) -> MemoryReport:
    """`slices` are the heads that ran, whose outputs should be written."""
    findings: list[tuple[tuple[int, ...], Finding]] = []
    highest: dict[str, int] = {}
    coverage = Coverage(memory)
    for access in accesses:
        view, walk = access.view, _Walk(access)
        if len(walk.boxes):
            for finding in walk.findings():
                order = (view.slice.batch, view.head, view.slice.split, finding.row or 0, finding.column or 0)
                findings.append(((*order, *(finding.workgroup or ())), finding))
            coverage.add(access.stage, access.writing, view, access.tile_rows, walk.boxes)
        if walk.highest is not None:
            name = view.tensor.name
            highest[name] = max(highest.get(name, -(2**63)), walk.highest - view.tensor.allocation.base)
    ordered = [finding for _, finding in sorted(findings, key=lambda pair: pair[0])]
    highest = {name: highest[name] for name in memory.tensors if name in highest}
    sizes = {name: tensor.allocation.size for name, tensor in memory.tensors.items()}
    return MemoryReport.of([*ordered, *coverage.findings(slices)], highest, sizes)


class _Walk:
    def __init__(self, access: Access) -> None:
        used = (access.boxes[:, 1] > access.boxes[:, 0]) & (access.boxes[:, 3] > access.boxes[:, 2])
        self.access, self.view, self.boxes, self.workgroups = (
            access,
            access.view,
            access.boxes[used],
            access.workgroups[used],
        )
        self.verb = "write" if access.writing else "read"
        self.stopped = "dropped" if access.writing else "zero_filled"
        self.highest: int | None = None

    def findings(self) -> Iterator[Finding]:
        view = self.view
        (top, _, left, _), (_, bottom, _, right) = self.boxes.min(0).tolist(), self.boxes.max(0).tolist()
        rows = sorted({top, bottom, *(r for r in (0, view.clean_rows, view.slice.rows) if top < r < bottom)})
        columns = sorted({left, right, *(c for c in (view.slice.columns,) if left < c < right)})
        for row_span in pairwise(rows):
            for column_span in pairwise(columns):
                yield from self._visit(Box(*row_span, *column_span))

    def _clip(self, box: Box) -> np.ndarray:
        """The accessed rectangles, cut to a box; one that misses it becomes empty."""
        low, high = (
            np.array([box.top, box.top, box.left, box.left]),
            np.array([box.bottom, box.bottom, box.right, box.right]),
        )
        return np.minimum(np.maximum(self.boxes, low), high)

    def _visit(self, box: Box) -> Iterator[Finding]:
        view, clipped = self.view, self._clip(box)
        areas = (clipped[:, 1] - clipped[:, 0]) * (clipped[:, 3] - clipped[:, 2])
        if not len(clipped := clipped[areas > 0]) or (view.guard.lanes_off and view.tested_off(box)):
            return
        (top, _, left, _), (_, bottom, _, right) = clipped.min(0).tolist(), clipped.max(0).tolist()
        box = Box(top, bottom, left, right)
        low, high = self._hull(box)
        if top >= 0 and bottom <= view.clean_rows and right <= view.slice.columns:
            self._reach(view.base + high - 1)
        elif self._discards(box, low) and high <= (view.bound or 0):
            return
        elif kind := self._one_fate(box, low, high):
            start = view.base + (low % U32 if view.wraps else low)
            if not kind.startswith(("lost", self.stopped)):
                self._reach(start + high - low - 1)
            place = top, int(clipped[clipped[:, 0] == top, 2].min())
            yield from self._found(kind, box, None, int(areas.sum()), [(start, start + high - low)], place)
        elif box.shape[0] * box.shape[1] > SMALL:
            for part in self._parts(box, low, high):
                yield from self._visit(part)
        else:
            yield from self._each_element(box, clipped)

    def _parts(self, box: Box, low: int, high: int) -> tuple[Box, Box]:
        """Cut a box where its fate may change. Halving alone would end in single rows after a wrap."""
        view = self.view
        size = view.tensor.itemsize
        row = (box.top + box.bottom) // 2
        column = (box.left + box.right) // 2
        plain_rows = not view.swizzle and view.stride >= box.shape[1] * size
        if plain_rows and (edge := self._wrap_or_bound(low, high)) is not None:
            row = box.top + (edge - low) // view.stride
            column = box.left + (edge - low) // size
        elif plain_rows and (crossing := self._crossing(box, low)) is not None:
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
        """The column at which every row of a shifted box enters or leaves a row of its head."""
        view = self.view
        size = view.tensor.itemsize
        width = view.slice.columns * size
        if view.stride != view.slice.stride * size:
            return None
        start = view.base + (low % U32 if view.wraps else low)
        offset = (start - view.tensor.address(view.slice)) % view.stride
        edge = width if offset < width else view.stride
        column = box.left + (edge - offset) // size
        return column if box.left < column < box.right else None

    def _reach(self, address: int) -> None:
        self.highest = address if self.highest is None else max(self.highest, address)

    def _hull(self, box: Box) -> tuple[int, int]:
        """Bytes from the view's base that hold the box, before any wrap."""
        view, (top, bottom, left, right) = self.view, box
        if view.swizzle:
            top, bottom = (
                top - (top - view.origin) % view.swizzle.rows,
                bottom + (view.origin - bottom) % view.swizzle.rows,
            )
        size = view.tensor.itemsize
        return view.skip + top * view.stride + left * size, view.skip + (bottom - 1) * view.stride + right * size

    def _real(self, box: Box) -> bool:
        return box.top >= 0 and box.bottom <= self.view.slice.rows and box.right <= self.view.slice.columns

    def _discards(self, box: Box, low: int) -> bool:
        """A load that fails a coordinate test is still issued. Within the bound it is made, and its value not used."""
        view = self.view
        return not self.access.writing and view.tested_off(box) and 0 <= low < (view.bound or 0)

    def _one_fate(self, box: Box, low: int, high: int) -> str | None:
        view, allocation = self.view, self.view.tensor.allocation
        if view.tested_off(box):
            leaks = self.access.writing and view.wraps and max(high, view.bound or 0) > REJECTED
            return None if leaks or self._discards(box, low) else self.stopped
        if view.wraps:
            if low // U32 != (high - 1) // U32:
                return None
            low, high = low % U32, (high - 1) % U32 + 1
        if view.bound is not None and high > view.bound:
            return None if low < view.bound else f"lost_{self.verb}" if self._real(box) else self.stopped
        if box.shape[0] * box.shape[1] <= SMALL:
            return None
        low, high = view.base + low, view.base + high
        if high <= allocation.base or low >= allocation.end:
            return f"out_of_bounds_{self.verb}"
        inside = allocation.base <= low and high <= allocation.end
        distinct_rows = view.slice.stride >= max(view.slice.columns, 1)
        return self._inside_fate(box, low, high) if inside and distinct_rows else None

    def _inside_fate(self, box: Box, low: int, high: int) -> str | None:
        """Whether the box wholly misses, or wholly hits, the rows and columns of its own head."""
        view, size = self.view, self.view.tensor.itemsize
        own, stride, width = view.tensor.address(view.slice), view.slice.stride * size, view.slice.columns * size
        end, column, used = own + (view.slice.rows - 1) * stride + width, (low - own) % stride, box.shape[1] * size
        if high <= own or low >= end or (view.stride == stride and width <= column <= stride - used):
            return f"neighbour_{self.verb}" if view.tensor.gapless else None
        shifted = view.stride == stride and not view.swizzle and low != own + box.top * stride + box.left * size
        return f"misplaced_{self.verb}" if shifted and own <= low and high <= end and column + used <= width else None

    def _each_element(self, box: Box, clipped: np.ndarray) -> Iterator[Finding]:
        view, tensor, (rows, columns) = self.view, self.view.tensor, box.indices()
        weights = np.zeros((box.shape[0] + 1, box.shape[1] + 1), np.int64)
        for row, column, sign in ((0, 2, 1), (0, 3, -1), (1, 2, -1), (1, 3, 1)):
            np.add.at(weights, (clipped[:, row] - box.top, clipped[:, column] - box.left), sign)
        weights = weights.cumsum(0).cumsum(1)[:-1, :-1]
        addresses, _, lands = view.resolve(box, self.access.writing)
        if self._discards(box, self._hull(box)[0]):
            weights[addresses - view.base < view.bound] = 0
        if (touched := lands & (weights > 0)).any():
            self._reach(int(addresses[touched].max()) + tensor.itemsize - 1)
        held, index = tensor.locate(addresses)
        own = held.copy()
        for axis in {"batch", "head", "split"} & index.keys():
            if tensor.layout.stride(axis) or tensor.problem.varlen:
                own &= index[axis] == getattr(view.slice, axis)
        inside = (tensor.allocation.base <= addresses) & (addresses < tensor.allocation.end)
        meant = view.offsets(rows, columns, 0) - view.skip + rows * (view.slice.stride * tensor.itemsize - view.stride)
        right = self._real(box) & (addresses == tensor.address(view.slice) + meant) & (own if view.swizzle else inside)
        fates = {
            f"lost_{self.verb}" if self._real(box) else self.stopped: ~lands,
            "": right & view.exists,
            f"out_of_bounds_{self.verb}": ~inside,
            f"misplaced_{self.verb}": own,
            f"neighbour_{self.verb}": held,
            "padding" if tensor.layout.scratch else f"gap_{self.verb}": inside,
        }
        open_ = weights > 0
        for kind, condition in fates.items():
            chosen, open_ = open_ & condition, open_ & ~condition
            if kind and chosen.any():
                row, column = np.argwhere(chosen)[0].tolist()
                runs = _runs(addresses[chosen], tensor.itemsize)
                yield from self._found(
                    kind, box, chosen, int(weights[chosen].sum()), runs, (box.top + row, box.left + column)
                )

    def _found(
        self,
        kind: str,
        box: Box,
        chosen: np.ndarray | None,
        count: int,
        runs: list[tuple[int, int]],
        place: tuple[int, int],
    ) -> Iterator[Finding]:
        view, (row, column), tile_rows = self.view, place, self.access.tile_rows
        if view.guard.spills and kind.startswith("misplaced") and column >= view.slice.columns:
            kind = "padding"
        if kind == self.stopped and view.bound is None:
            return  # a predicated access is never issued
        tops, bottoms, lefts, rights = self.boxes.T
        covering = np.flatnonzero((tops <= row) & (row < bottoms) & (lefts <= column) & (column < rights))
        first = covering[self.workgroups[covering].argmin()]
        x = row // tile_rows if self.workgroups[first] == BY_TILE else int(self.workgroups[first])
        landed = not kind.startswith(("lost", self.stopped))
        address = (
            int(view.resolve(Box(row, row + 1, column, column + 1), self.access.writing)[0][0, 0]) if landed else 0
        )
        base = view.tensor.allocation.base
        wrapped = view.base_wrapped or (
            view.wraps and box.top >= 0 and max(self._hull(box)[1], view.true_bound or 0) > U32
        )
        ranges = merge_ranges((low - base, high - base) for low, high in runs)
        lands_in = describe_place(view.tensor, view.space, address) if landed else None
        for name in (kind, "offset_wrap") if wrapped and self._real(box) else (kind,):
            yield Finding(
                name,
                view.tensor.name,
                self.access.stage,
                count,
                ranges,
                workgroup=(x, view.head, view.slice.batch),
                tile=row - (row - int(tops[first])) % tile_rows,
                row=row,
                column=column,
                lands_in=lands_in,
                value=self._value(box, chosen) if landed or self.access.writing else None,
                fix=fix_for(name, view, row, column, tile_rows, wrapped),
                real=self._real(box),
            )

    def _value(self, box: Box, chosen: np.ndarray | None) -> str | None:
        moved = []
        for sampled, values in self.view.samples.items():
            both = Box(*(pick(a, b) for pick, a, b in zip((max, min, max, min), box, sampled, strict=True)))
            if not both.empty:
                part = values[both.within(sampled)]
                moved.append(part.ravel() if chosen is None else part[chosen[both.within(box)]])
        every = np.concatenate(moved) if moved else np.empty(0)
        return describe_value(every[interest(every).argmax()]) if every.size else None


def _runs(addresses: np.ndarray, size: int) -> list[tuple[int, int]]:
    addresses = np.sort(addresses)
    breaks = np.flatnonzero(np.diff(addresses) > size)
    return list(zip(addresses[[0, *breaks + 1]].tolist(), (addresses[[*breaks, -1]] + size).tolist(), strict=True))
