"""Schedules: which rectangle of the score matrix each workgroup covers. They need no values."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.mask import FAR, Window


class Tile(NamedTuple):
    rows: int
    keys: int
    hdim_q: int  # padded
    hdim_v: int


class Work(NamedTuple):
    """Query rows [top, bottom) by keys [left, right), in whole tiles.

    The forward owns one tile of rows and walks the keys; the backward owns one tile of keys and walks the rows.
    A schedule gives all of one head's work at once, each field an array or one value for all.
    """

    x: Any  # the workgroup's index along the grid's tile axis
    top: Any
    bottom: Any
    left: Any
    right: Any
    descending: Any = False  # the walk goes from the last tile to the first
    split: Any = 0  # of the workspace that takes the partial result
    origin: Any = 0  # the row from which dq_acc's swizzle is counted
    bound: Any = -1  # dq_acc's buffer bound in elements, where it is not the guard's
    stale: Any = 0  # this many leading keys meet zeros in place of the last tile's Q and dO, in dK and dV
    prefix: Any = 0  # the forward walks this many leading keys, for their sink tokens, before [left, right)
    stop: Any = FAR  # keys from here on belong to another split, and are hidden
    bias_down: Any = 0  # the tiles of bias and dbias are addressed this many rows further down
    bias_right: Any = 0  # and this many keys further right
    second: Any = False  # the workgroup has done another tile before this one, or an earlier split has the sink

    def table(self) -> "Work":
        """Every field as an array of the same length."""
        return Work(*np.broadcast_arrays(*self))

    def each(self) -> Iterator["Work"]:
        return map(Work._make, zip(*(field.tolist() for field in self.table()), strict=True))


Schedule = Callable[[Sequence, int], Work]
"""From a sequence and a query head to its work, in ascending order of the tiles owned."""


def query_blocks(window: Window, sequence: Sequence, tile: Tile) -> Work:
    """A workgroup for each tile of rows, over the key tiles that any of its rows, padding included, can see."""
    x = np.arange(ceil_div(sequence.seqlen_q, tile.rows))
    top = x * tile.rows
    left = np.maximum(top - window.y + 1, 0) // tile.keys * tile.keys
    right = round_up(np.minimum(top + tile.rows - 1 + window.x, sequence.seqlen_k), tile.keys)
    sinks = round_up(window.sinks, tile.keys)
    left = np.where(left > sinks, left, 0)
    prefix = np.clip(sinks + right - left, 0, sinks) * (left > 0)  # one count covers both, and can be negative
    return Work(x, top, top + tile.rows, left, np.maximum(left, right), prefix=prefix)


def key_blocks(
    window: Window, sequence: Sequence, tile: Tile, *, count: int | None = None, aligned: bool = True
) -> Work:
    """A workgroup for each tile of keys, or `count` of them. Unless `aligned`, rows start at the first to see one."""
    x = np.arange(ceil_div(sequence.seqlen_k, tile.keys) if count is None else count)
    left = x * tile.keys
    top = np.maximum(left + 1 - window.x, 0)
    top = top // tile.rows * tile.rows if aligned else top
    height = round_up(np.minimum(left + tile.keys - 1 + window.y, sequence.seqlen_q) - top, tile.rows)
    return Work(x, top, top + np.maximum(height, 0), left, left + tile.keys)
