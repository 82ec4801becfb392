"""How AITER's objects get from the address of a head to that of each row, where 32 or 24 bits are too few for that.

A head's rows can span 4 GiB, or 4 GiB of a sum that holds the head's offset too can fall among them. What happens then
depends on where the object keeps the offset of a tile: in the descriptor's base, in a scalar, or in each lane. Most
lanes count dwords, so once a tile's offset is formed, the steps to its other rows do not wrap.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fmha_ref.atomics.guards import U32
from fmha_ref.problem.errors import NotModelled
from fmha_ref.tiles.operand import UNBOUNDED, HeadAddress

Summed = Literal["nothing", "head", "all"]  # what the 32-bit sum that takes a tile's offset holds already
WHOLE_WALK = 2**40  # as the rows of a tile: the offset is formed once, for the first row that a workgroup visits
_I24 = 2**24


@dataclass(frozen=True)
class TileInBase:
    """The descriptor's base moves to the tile, and its bound is what remains of the head, in 32 bits."""

    rows: int
    summed: Summed = "nothing"
    bound_wraps: bool = True  # otherwise the bound is that of one tile, which always fits
    offset_wraps: bool = True  # otherwise the tile's offset has 64 bits

    def __call__(self, head: HeadAddress, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Guard.row_addresses`."""
        tile = _first_rows(head, rows, self.rows) * head.stride
        within = rows * head.stride - tile
        before = _already_summed(head, self.summed)
        remaining = head.bound - tile
        if self.bound_wraps and head.bound != UNBOUNDED:
            remaining %= U32
        start = (before + tile) % U32 - before if self.offset_wraps else tile
        return start + within, remaining - within


@dataclass(frozen=True)
class TileInOffset:
    """The descriptor stays, and the tile's offset is in a scalar or in the lanes."""

    rows: int
    summed: Summed = "nothing"  # the bound has it too
    # Each wave forms the offsets of `lane_rows` rows in 32 bits, and steps on from them. Waves start 16 rows apart.
    lane_rows: int = 1
    waves: int = 1

    def __call__(self, head: HeadAddress, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Guard.row_addresses`."""
        first = _first_rows(head, rows, self.rows)
        formed = first + (rows - first) // 16 % self.waves * 16 + (rows - first) % self.lane_rows
        before = _already_summed(head, self.summed)
        offsets = _in_lanes(head, formed, before + formed * head.stride) + (rows - formed) * head.stride
        bound = head.bound if head.bound == UNBOUNDED else (before + head.bound) % U32
        return offsets - before, bound - offsets


@dataclass(frozen=True)
class TileInWideBase:
    """The base moves to the tile in 64 bits, while the bound is made of 32-bit products."""

    rows: int
    bound_moves: bool

    def __call__(self, head: HeadAddress, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Guard.row_addresses`."""
        offsets = rows * head.stride
        tile = _first_rows(head, rows, self.rows) * head.stride
        bound = head.slice.rows * head.stride % U32 - self.bound_moves * (tile % U32)
        return offsets, np.minimum(bound % (4 * U32) - (offsets - tile), head.bound - offsets)


@dataclass(frozen=True)
class NarrowProduct:
    """A lane's row is in one of `groups` of `rows` rows. A factor of its offset is cut to a signed 24 bits."""

    rows: int
    groups: int
    cuts_rows_too: bool  # the factor is rows x stride, and not group x stride

    def shifts(self, head: HeadAddress, rows: np.ndarray) -> np.ndarray:
        """How many bytes each row lies from where it should."""
        group = rows // self.rows % self.groups
        if self.cuts_rows_too:
            return group * _error_in_24_bits(np.array(self.rows * head.stride))
        return self.rows * _error_in_24_bits(group * head.stride)


@dataclass(frozen=True)
class ForwardRows:
    """A forward's loads of Q, K or V. By default each lane forms its offset in 32 bits."""

    scalar_rows: int = 1  # the offset of a tile of so many rows is a scalar, which the range check adds in full
    narrow: NarrowProduct | None = None
    goes_wide: bool = False  # a head that spans 4 GiB is read through 64-bit pointers, with no bound

    def __call__(self, head: HeadAddress, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """See `Guard.row_addresses`."""
        shifts = self.narrow.shifts(head, rows) if self.narrow else 0
        if self.goes_wide and head.bound >= U32:
            tile = rows // 128 * 128 * head.stride
            return tile + (rows * head.stride - tile + shifts) % U32, np.full(len(rows), UNBOUNDED)
        tile = rows // self.scalar_rows * self.scalar_rows * head.stride * (self.scalar_rows > 1)
        offsets = tile % U32 + _in_lanes(head, rows, rows * head.stride - tile + shifts)
        return offsets, head.bound % U32 - offsets


def lost_carry_of_waves(head: HeadAddress, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """gfx1250's bf16 forward has the offset of 256 keys in 64 bits, and adds a wave's 32 to its low half alone."""
    offsets = rows * head.stride
    low_half = rows // 256 * 256 * head.stride % U32
    wave = rows % 128 // 32 * 32 * head.stride
    return offsets - (low_half + wave) // U32 * U32, np.full(len(rows), UNBOUNDED)


def _in_lanes(head: HeadAddress, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The rows' offsets as lanes hold them, in 32 bits. Each lane adds its column, so a wrap could cut a row in two."""
    offsets = offsets % U32
    cut = (offsets + head.slice.columns * head.itemsize > U32) & (rows < head.slice.rows)
    if cut.any():
        raise NotModelled(
            f"a 32-bit offset of AITER's wraps in the middle of row {rows[cut][0]}, which is not modelled. "
            "The emulator backend runs it"
        )
    return offsets


def _first_rows(head: HeadAddress, rows: np.ndarray, tile_rows: int) -> np.ndarray:
    return np.where(rows < head.origin, rows, rows - (rows - head.origin) % tile_rows)


def _already_summed(head: HeadAddress, summed: Summed) -> int:
    term = head.slice.terms["head"]
    return {"nothing": 0, "head": term.position * term.stride * head.itemsize, "all": head.offset}[summed] % U32


def _error_in_24_bits(factor: np.ndarray) -> np.ndarray:
    return (factor + _I24 // 2) % _I24 - _I24 // 2 - factor
