"""Which rectangle of the score matrix each workgroup covers. No values."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.mask import FAR, Window


class TileShape(NamedTuple):
    """A kernel's tile: `block_m` query rows by `block_n` keys, and the head dims as it pads them."""

    block_m: int
    block_n: int
    hdim_q: int
    hdim_v: int


class WorkRow(NamedTuple):
    """What a workgroup does for one tile: query rows [q_start, q_end) by keys [k_start, k_end), padding included.

    In the forward it owns one tile of rows and walks the keys. In the backward it owns one tile of keys and walks the
    rows. A workgroup that does several tiles has a row for each.
    """

    batch: int
    head: int
    block: int  # the workgroup's index along the grid's tile axis
    q_start: int
    q_end: int
    k_start: int
    k_end: int
    descending: bool  # the walk goes from the last tile to the first
    split: int  # the part of the workspace that takes the partial result
    split_start: int  # keys before this one belong to another split, and are masked
    split_end: int  # and so are those from here on
    sink_end: int  # the forward first walks the keys [0, sink_end), for their sink tokens
    first_key: int  # a walk over the keys begins at the tile that holds this one, and takes the earlier tiles last
    unfused_from: int  # in the forward's tiles from this key on, no exponent is an fma
    masked_rows: int  # a walk over the query rows begins with so many that have code of their own, for the mask
    variant: int  # for the family's own use, where rows differ in their scalars

    @property
    def rect(self) -> "Rect":
        """All of this work."""
        return Rect(self, self.q_start, self.q_end, self.k_start, self.k_end)


@dataclass(frozen=True)
class Work:
    """A table of `WorkRow`, as one array for each field. A schedule computes whole columns at once."""

    batch: np.ndarray
    head: np.ndarray
    block: np.ndarray
    q_start: np.ndarray
    q_end: np.ndarray
    k_start: np.ndarray
    k_end: np.ndarray
    descending: np.ndarray
    split: np.ndarray
    split_start: np.ndarray
    split_end: np.ndarray
    sink_end: np.ndarray
    first_key: np.ndarray
    unfused_from: np.ndarray
    masked_rows: np.ndarray
    variant: np.ndarray

    @classmethod
    def of(cls, sequence: Sequence, head: int, block: np.ndarray, **columns: np.ndarray | int) -> "Work":
        """One head's work, with a row for each of `block`. A column that is left out is 0, or has no effect."""
        zeros = cls(**dict.fromkeys(WorkRow._fields, np.zeros(len(block), np.int64)))
        columns = {"split_start": -FAR, "split_end": FAR, "unfused_from": FAR, **columns}
        return zeros.with_columns(batch=sequence.batch, head=head, block=block, **columns)

    def with_columns(self, **columns: np.ndarray | int) -> "Work":
        """A copy with other columns. A number stands for every row."""
        return replace(self, **{name: np.full(len(self), values, np.int64) for name, values in columns.items()})

    def take(self, index: np.ndarray) -> "Work":
        """The rows that an array of indices or of booleans selects."""
        return Work(**{name: column[index] for name, column in vars(self).items()})

    def rows(self) -> list[WorkRow]:
        """Each row, with Python's numbers."""
        columns = [getattr(self, name).tolist() for name in WorkRow._fields]
        return list(map(WorkRow._make, zip(*columns, strict=True)))

    def __len__(self) -> int:
        return len(self.block)


Schedule = Callable[[Sequence, int], Work]
"""From a sequence and a query head to its work, in ascending order of the tiles owned."""


def query_blocks(window: Window, sequence: Sequence, head: int, tile: TileShape) -> Work:
    """A workgroup for each tile of rows, over the key tiles that any of its rows can see, padded rows included."""
    block = np.arange(ceil_div(sequence.seqlen_q, tile.block_m))
    q_start = block * tile.block_m
    q_end = q_start + tile.block_m
    k_start = np.maximum(q_start - window.y + 1, 0) // tile.block_n * tile.block_n
    k_end = round_up(np.minimum(q_end - 1 + window.x, sequence.seqlen_k), tile.block_n)

    # Where the window reaches the tiles of the sink tokens, there is a single walk from key 0.
    sinks = round_up(window.sinks, tile.block_n)
    k_start = np.where(k_start > sinks, k_start, 0)
    # The kernel has one count of tiles for both walks. A window that ends before it starts shortens the sinks' walk.
    sink_end = np.clip(sinks + k_end - k_start, 0, sinks) * (k_start > 0)
    k_end = np.maximum(k_start, k_end)
    return Work.of(sequence, head, block, q_start=q_start, q_end=q_end, k_start=k_start, k_end=k_end, sink_end=sink_end)


def key_blocks(
    window: Window, sequence: Sequence, head: int, tile: TileShape, *, count: int | None = None, aligned: bool = True
) -> Work:
    """A workgroup for each tile of keys, or `count` of them, over the query rows that can see its keys.

    The walk starts at the first such row, or if `aligned` at the multiple of `block_m` before it.
    """
    block = np.arange(ceil_div(sequence.seqlen_k, tile.block_n) if count is None else count)
    k_start = block * tile.block_n
    k_end = k_start + tile.block_n
    q_start = np.maximum(k_start + 1 - window.x, 0)
    if aligned:
        q_start = q_start // tile.block_m * tile.block_m
    rows = np.minimum(k_end - 1 + window.y, sequence.seqlen_q) - q_start
    q_end = q_start + round_up(np.maximum(rows, 0), tile.block_m)
    return Work.of(sequence, head, block, q_start=q_start, q_end=q_end, k_start=k_start, k_end=k_end)


class Rect(NamedTuple):
    """The scores that are being computed for `work`: all of them, or those of one step."""

    work: WorkRow
    q_start: int
    q_end: int
    k_start: int
    k_end: int

    @property
    def height(self) -> int:
        """The number of query rows."""
        return self.q_end - self.q_start

    @property
    def width(self) -> int:
        """The number of keys."""
        return self.k_end - self.k_start

    @property
    def scores(self) -> int:
        """How many scores a walk over this rectangle computes, those of the sink tokens included."""
        return self.height * (self.work.sink_end + self.width)

    def with_rows(self, q_start: int, q_end: int) -> "Rect":
        """The same keys by other query rows."""
        return Rect(self.work, q_start, q_end, self.k_start, self.k_end)

    def with_keys(self, k_start: int, k_end: int) -> "Rect":
        """The same query rows by other keys."""
        return Rect(self.work, self.q_start, self.q_end, k_start, k_end)
