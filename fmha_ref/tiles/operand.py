"""How a kernel forms the addresses of one head of a tensor. With pages.py, this is all the model's address arithmetic.

A `Guard` states the kernel's arithmetic and bounds, right or wrong. An `Operand` applies them to a tensor, and gives
the view through which a workgroup loads and writes.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.guards import U32, Checks
from fmha_ref.atomics.layout import Layout
from fmha_ref.atomics.memory import Index
from fmha_ref.atomics.view import Box, View
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pages import PageWalk, exact_addresses
from fmha_ref.tiles.tensors import AttentionTensor, Slice
from fmha_ref.tiles.work import Rect, TileShape, Work, WorkRow


def last_element(slice_: Slice) -> int:
    """A buffer bound, in elements from the slice's base, that ends with its last element."""
    return signed_extent(slice_) if slice_.rows and slice_.columns else 0


def signed_extent(slice_: Slice) -> int:
    """`last_element` without its test for an empty slice, where it is negative unless rows have no gap between them."""
    return (slice_.rows - 1) * slice_.stride + slice_.columns


def last_row(slice_: Slice) -> int:
    """A buffer bound that includes the gap after the last row."""
    return slice_.rows * slice_.stride


def wide(slice_: Slice, itemsize: int) -> int:
    """A slice's offset from its tensor, in bytes, computed in 64 bits."""
    return slice_.offset * itemsize


def as_int32(value: int) -> int:
    """What a conversion to int32 leaves of a number."""
    return (value + 2**31) % U32 - 2**31


def int32_strides(slice_: Slice, itemsize: int) -> int:
    """The same offset from 64-bit products of strides that were passed as int32."""
    return sum(position * as_int32(stride) for position, stride in slice_.terms.values()) * itemsize


def summed_in_32_bits(slice_: Slice, itemsize: int) -> int:
    """The same offset, computed in 32 bits."""
    return slice_.offset * itemsize % U32


UNBOUNDED = 2**61  # in place of a bound
_PADDING_ROWS = 512  # more than any tile and its prefetch


class HeadAddress(NamedTuple):
    """What a kernel has for one head before it addresses its rows. All is in bytes, and nothing is cut to 32 bits."""

    slice: Slice
    itemsize: int
    offset: int  # from the tensor's base, as the kernel formed it
    stride: int
    bound: int
    origin: int  # see `Displacement`


RowAddresses = Callable[[HeadAddress, np.ndarray], tuple[np.ndarray, np.ndarray]]


@dataclass(frozen=True, kw_only=True)
class Guard(Checks):
    """How one launch addresses one tensor, and what stops an access that runs past the end of a head.

    `bound` and `offset` also take the `slices` of many heads, so they may not branch on a head's position.
    """

    bound: Callable[[Slice], int] | None = last_element  # None is a raw pointer
    offset: Callable[[Slice, int], int] = wide
    strides_of: str | None = None  # the kernel uses this other tensor's strides
    assumed: tuple[tuple[str, int], ...] = ()  # by axis, strides in elements that it uses in place of the true ones
    batch_from: str | None = None  # the assumed batch stride is computed from this other tensor's
    spans_splits: bool = False  # one descriptor covers all splits, so the split's offset is part of the lane's
    needs_work: bool = False  # a workgroup whose tile the mask hides whole returns before this load
    lookahead: int = 0  # rows that are prefetched beyond those used
    least_rows: int = 0  # it prefetches this many from its first, however few it uses
    # For some rows: the offset of each from the head's address, and how many bytes from there the bound lets pass.
    # Without it, each lane forms its offset in 32 bits. Heads differ in this only by a wrap at 4 GiB.
    row_addresses: RowAddresses | None = None
    clamps: int = 0  # past a bound of 4 GiB or more, a load gets this many last bytes of the range, again and again
    spare_columns: int = 0  # columns that are loaded beyond a tile's, and not used
    spills: bool = False  # by design, columns of padding fall on the head's next row; that is reported as padding
    pages: PageWalk = exact_addresses  # in a pool, this gives every address


PREDICATED = Guard(rows=True, columns=True, bound=None)
RAW = Guard(bound=None)


class Extent(NamedTuple):
    """Which part of a tensor a launch needs for a rectangle of scores, and what it does with that."""

    side: Literal["rows", "keys", "scores"]  # what the tensor's rows follow; "scores" has query rows by keys
    width: int = 1  # the columns of a tile, padding included
    writing: bool = False
    keys_a_row: int = 1  # more than 1 for block scales along the keys
    walked: bool = False  # every workgroup of a head walks it, so each tile is read and packed once for them all
    once_a_head: bool = False  # it is stored whole, after the head's last tile
    splits: Callable[[Sequence, int], int] | None = None  # where a launch reads every split: how many a head has
    padding_splits: int = 0  # and how many more it loads, which have no rows
    least_splits: int = 0  # it loads this many even of a head that has fewer, and leaves the rest to the bound
    repeats: int = 1  # how many workgroups access each rectangle

    def corners(self, layout: Layout, at: Rect | Work) -> tuple[np.ndarray | int, ...]:
        """Top, bottom, left and right of the matrix in memory, for one rectangle of scores or for a table of them."""
        rows: _Range = at.q_start, at.q_end
        columns: _Range = 0, self.width
        if self.side == "keys":
            rows = at.k_start // self.keys_a_row, at.k_end // self.keys_a_row
        elif self.side == "scores":
            columns = at.k_start, at.k_end
        if layout.column_major:
            rows, columns = columns, rows
        if layout.packed:
            columns = columns[0] // 2, columns[1] // 2
        return (*rows, *columns)

    def tile_rows(self, layout: Layout, tile: TileShape) -> int:
        """How many rows of the matrix in memory one tile has."""
        if layout.column_major:
            return self.width
        return tile.block_n // self.keys_a_row if self.side == "keys" else tile.block_m


class Displacement(NamedTuple):
    """How a workgroup addresses a tensor, where that depends on its work. The default is as every other does."""

    rows: int = 0  # its tiles lie this many rows further down
    keys: int = 0  # and this many keys further right
    origin: int = 0  # the row from which it counts the blocks of a swizzle, or the tiles of `row_addresses` or `pages`
    bound: int | None = None  # its buffer's bound in elements, in place of the guard's


NOT_DISPLACED = Displacement()
Displace = Callable[[Sequence, WorkRow], Displacement]
_Range = tuple[np.ndarray | int, np.ndarray | int]
_ROWS = Extent("rows")


class Operand(NamedTuple):
    """A tensor as one launch addresses it."""

    name: str
    guard: Guard
    extent: Extent = _ROWS
    displacement: Displace | None = None

    def origin(self, sequence: Sequence, work: WorkRow) -> int:
        """The `origin` of a workgroup's displacement, which is all of it that acts on a pool."""
        return self.displacement(sequence, work).origin if self.displacement else 0

    def view(
        self,
        memory: AttentionMemory,
        sequence: Sequence,
        head: int,
        split: int = 0,
        displacement: Displacement = NOT_DISPLACED,
    ) -> "OperandView":
        """The view of query head `head` of a sequence, in one split of a workspace."""
        guard = self.guard
        tensor = memory[self.name]
        size = tensor.itemsize
        splits = self.extent.splits(sequence, head) if self.extent.splits else 1
        meant = tensor.slice(sequence, head, split)
        used, skip, num_records = self._as_addressed(
            memory, meant, lambda other, at: other.slice(sequence, head, at), splits, displacement.bound
        )
        spare = self.extent.splits is not None and split >= splits
        if spare and (self.extent.padding_splits or not guard.bound):  # the kernel tests the split
            meant = replace(meant, rows=0)
        offset = guard.offset(used, size)
        view = OperandView(
            space=memory.space,
            tensor=tensor,
            matrix=meant,
            guard=guard,
            base=tensor.allocation.base + offset,
            stride=used.stride * size,
            skip=skip,
            num_records=num_records,
            origin=displacement.origin,
            base_wrapped=offset != used.offset * size,
            exists=split < tensor.layout.extent("split"),
            spare=spare,
            head=head,
        )
        if guard.row_addresses:
            bound = UNBOUNDED if num_records is None else num_records
            address = HeadAddress(used, size, offset, view.stride, bound, displacement.origin)
            view.pieces = _pieces(view, guard.row_addresses, address)
        return view

    def _as_addressed(
        self,
        memory: AttentionMemory,
        meant: Slice,
        slice_of: Callable[[AttentionTensor, int], Slice],
        splits: int,
        own_bound: int | None = None,
    ) -> tuple[Slice, int, int | None]:
        """The slice as the kernel takes it to be, the bytes that each lane adds for the split, and the bound."""
        guard = self.guard
        size = memory[self.name].itemsize
        used = meant
        if guard.strides_of or guard.spans_splits:
            used = slice_of(memory[guard.strides_of or self.name], 0 if guard.spans_splits else meant.split)
        if guard.assumed:
            used = used.with_strides(dict(guard.assumed))
        split_bytes = used.terms["split"].stride * size if guard.spans_splits else 0
        if not guard.bound:
            return used, meant.split * split_bytes, None
        elements = guard.bound(used) if own_bound is None else own_bound
        return used, meant.split * split_bytes, elements * size + (splits - 1) * split_bytes

    def shifts(self, memory: AttentionMemory, heads: Heads, first: "OperandView") -> np.ndarray | None:
        """By how many bytes each head's view lies beyond the `first` head's, if they differ in nothing else.

        It is None too unless all their elements are plain rows of the allocation, each at its own address.
        """
        tensor = first.tensor
        layout = tensor.layout
        if self.displacement or layout.swizzle or layout.packed or first.pieces or not tensor.fits:
            return None
        is_stopped = first.spare and not first.direct_rows  # a split that does not exist
        if first.clean_rows != first.matrix.rows and not is_stopped:
            return None
        if len(heads) == 1:
            return np.zeros(1, np.int64)
        split = first.matrix.split
        splits = self.extent.splits(*heads.members[0]) if self.extent.splits else 1
        meant = tensor.slices(heads, split)
        used, skip, num_records = self._as_addressed(memory, meant, lambda other, at: other.slices(heads, at), splits)
        shifts = np.subtract(meant.offset, first.matrix.offset) * tensor.itemsize
        bases = tensor.allocation.base + self.guard.offset(used, tensor.itemsize)
        ends = (meant.offset + last_element(meant)) * tensor.itemsize
        alike = (bases == first.base + shifts) & (skip == first.skip) & (num_records == first.num_records)
        if not np.all(alike & (is_stopped | (ends <= tensor.allocation.size))):
            return None
        reach = max(first.num_records or 0, (first.matrix.rows + _PADDING_ROWS) * first.stride)
        may_wrap = self.guard.row_addresses and tensor.allocation.size + reach >= U32
        if may_wrap and any(self.view(memory, *head, split).pieces for head in heads.members):
            return None
        return shifts


def _pieces(view: "OperandView", row_addresses: RowAddresses, head: HeadAddress) -> list["Piece"]:
    """Cut a head into runs of rows that each have one base and one bound, and whose offsets do not wrap.

    There are none if the view itself is right for every row.
    """
    count = view.matrix.rows
    rows = np.arange(count + _PADDING_ROWS)
    offsets, room = row_addresses(head, rows)
    shifts = offsets - rows * head.stride
    ends = np.clip(rows * head.stride + room, 0, UNBOUNDED // 2)
    is_clamped = view.guard.clamps and head.bound >= U32
    usual_end = UNBOUNDED // 2 if view.bound is None else view.bound
    stays_below_4_gib = len(rows) * head.stride < U32
    if stays_below_4_gib and not shifts.any() and (ends[: max(count, 1)] == usual_end).all():
        return []
    cuts = {0, len(rows), *(np.flatnonzero(np.diff(shifts) | np.diff(ends)) + 1).tolist()}
    guard = replace(view.guard, rule=replace(view.guard.rule, wraps=False))
    pieces = [Piece(-UNBOUNDED, 0, replace(view, samples={}))]
    for top, bottom in pairwise(sorted(cuts | {count})):
        shift = int(shifts[top])
        end = int(ends[top])
        part = replace(view, guard=guard, base=view.base + shift, samples={})
        part = replace(part, num_records=None if end == UNBOUNDED // 2 else end)
        if shift or end < min(head.bound, UNBOUNDED // 2):
            part.rows_wrapped = not view.base_wrapped
            part.base_wrapped = True
        if is_clamped and top >= count:
            part = _ClampedView(**{each.name: getattr(part, each.name) for each in fields(part)})
            part.base = view.base + head.bound - guard.clamps
            part.stride = 0
        pieces.append(Piece(top, bottom, part))
    return pieces


class Piece(NamedTuple):
    """Some rows of a head, and the view that has their addresses."""

    top: int
    bottom: int
    view: "OperandView"


@dataclass(eq=False, kw_only=True)
class OperandView(View):
    """The view of one head of an operand."""

    tensor: AttentionTensor
    matrix: Slice
    guard: Guard
    head: int  # the query head
    pieces: list[Piece] = field(default_factory=list)  # if there are any, their views stand in for this one
    rows_wrapped: bool = False  # the head's address is right, and the overflow came on the way to these rows

    def load(self, box: Box) -> np.ndarray:
        """The elements, in the tensor's type."""
        if not self.pieces:
            return super().load(box)
        values = np.zeros(box.shape, self.tensor.dtype)
        for view, part in self._parts(box):
            values[part.within(box)] = view.load(part)
        return values

    def write(self, box: Box, values: np.ndarray, add: AtomicAdd | None = None) -> None:
        """Store `values`, or add them atomically."""
        if not self.pieces:
            super().write(box, values, add)
        for view, part in self._parts(box):
            view.write(part, values[part.within(box)], add)

    def _parts(self, box: Box) -> Iterator[tuple["OperandView", Box]]:
        for top, bottom, view in self.pieces:
            if top < box.bottom and box.top < bottom:
                yield view, box._replace(top=max(top, box.top), bottom=min(bottom, box.bottom))

    def owns(self, index: Index) -> np.ndarray | bool:
        """Which of some elements are in this view's batch, head and split. A broadcast axis belongs to all."""
        owned: np.ndarray | bool = True
        for axis in ("batch", "head", "split"):
            if axis in index and (self.tensor.layout.stride(axis) or self.tensor.problem.varlen):
                owned = owned & (index[axis] == getattr(self.matrix, axis))
        return owned


class _ClampedView(OperandView):
    """Every lane reads the same `guard.clamps` bytes."""

    def _offsets(self, box: Box, stride: int, origin: int) -> np.ndarray:
        return super()._offsets(box, 0, origin) % self.guard.clamps

    def _direct(self, box: Box) -> Box:
        return box._replace(bottom=box.top)
