"""How a kernel gets from a key to its address in a pool. It is to a pool what the rest of a `Guard` is to a matrix."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import AddressSpace
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.pool import PageTable, Pool


class PagedHead(NamedTuple):
    """One KV head of one sequence in a pool."""

    space: AddressSpace
    table: PageTable
    pool: Pool
    sequence: Sequence
    kv_head: int
    origin: int = 0  # that of the workgroup's `Displacement`

    def pages(self, entries: np.ndarray) -> np.ndarray:
        """What a kernel reads for these entries of the sequence, from whatever lies at their addresses."""
        addresses = self.table.addresses(self.sequence.batch, entries)
        own = self.table.allocation
        if own.holds(addresses).all():
            return own.data.view(np.int32)[(addresses - own.base) // self.table.itemsize].astype(np.int64)
        return self.space.gather(addresses, self.table.dtype).astype(np.int64)


class KeyAddresses(NamedTuple):
    """What a kernel does to load some keys."""

    entries: np.ndarray  # those of the sequence's table that it reads, in any order
    offsets: np.ndarray  # for each key: its first column, in bytes from the pool's base
    loaded: np.ndarray  # for each key: no test and no bound stops the load, which would give zeros
    # For each key: how many columns are loaded. By default those of the pool, and a tile's others are zero.
    columns: np.ndarray | None = None
    zeroed: np.ndarray | bool = False  # for each key: it is loaded, and a failed test then replaces it with zeros

    def counts(self, pool: Pool) -> np.ndarray:
        """How many columns of each key are loaded."""
        return self.loaded * (len(pool.column_offsets) if self.columns is None else self.columns)


PageWalk = Callable[[PagedHead, np.ndarray], KeyAddresses]
"""It is given the keys of whole tiles, padding included."""


def exact_addresses(head: PagedHead, keys: np.ndarray) -> KeyAddresses:
    """The `PageWalk` of a kernel that tests each key against the length, and forms its address in 64 bits."""
    is_real = (keys >= 0) & (keys < head.sequence.seqlen_k)
    entries, slots = np.divmod(keys[is_real], head.pool.paging.page_size)
    offsets = np.zeros(len(keys), np.int64)
    offsets[is_real] = head.pool.offsets(head.pages(entries), slots, head.kv_head)
    return KeyAddresses(entries, offsets, is_real)


class PagedKeys:
    """Where a kernel finds a span of keys in some heads of a pool. A job works that out once for all its steps."""

    def __init__(self, walk: PageWalk, heads: list[PagedHead], span: range) -> None:
        """`heads` has one for each query head. Those of a group share their rows."""
        numbers = {head: n for n, head in enumerate(dict.fromkeys(heads))}
        self.span = span
        self._of_head = np.array([numbers[head] for head in heads])
        self._pool = heads[0].pool
        self._space = heads[0].space
        walks = [walk(head, np.arange(span.start, span.stop)) for head in numbers]
        self._offsets = np.stack([each.offsets for each in walks])
        self._counts = np.stack([np.where(each.zeroed, 0, each.counts(self._pool)) for each in walks])

    def index(self, tiles: int) -> np.ndarray:
        """For each of so many tiles in each query head, which of the distinct ones it is."""
        return (np.arange(tiles)[:, None] * len(self._offsets) + self._of_head).ravel()

    def load(self, starts: list[int], block_n: int, width: int) -> np.ndarray:
        """The distinct tiles that start at these keys, as [n, block_n, width] in the pool's type."""
        pool = self._pool
        tiles = [slice(start - self.span.start, start - self.span.start + block_n) for start in starts]
        offsets = np.concatenate([self._offsets[:, tile] for tile in tiles]).ravel()
        counts = np.minimum(np.concatenate([self._counts[:, tile] for tile in tiles]).ravel(), width)

        is_inside = (offsets >= 0) & (offsets + counts * pool.itemsize <= pool.allocation.size)
        is_plain = is_inside & (counts <= pool.run_of_columns)
        places = np.stack([offsets, is_plain, counts], axis=1)
        rows = Rectangles(pool.allocation, pool.dtype, (1, width), 0, places).load()[:, 0]
        for count in set(counts[~is_plain].tolist()) - {0}:
            others = np.flatnonzero((counts == count) & ~is_plain)
            addresses = pool.allocation.base + offsets[others, None] + pool.offsets_of_columns(np.arange(count))
            rows[others, :count] = self._space.gather(addresses, pool.dtype)
        return rows.reshape(-1, block_n, width)
