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

    def pages(self, entries: np.ndarray) -> np.ndarray:
        """What a kernel reads for these entries of the sequence, from whatever lies at their addresses."""
        addresses = self.table.addresses(self.sequence.batch, entries)
        own = self.table.allocation
        if own.holds(addresses).all():
            return own.data.view(np.int32)[(addresses - own.base) // self.table.itemsize].astype(np.int64)
        return self.space.gather(addresses, self.table.dtype).astype(np.int64)


class KeyAddresses(NamedTuple):
    """What a kernel does to load some keys. A tile's columns of padding are taken to be tested, and so zero."""

    entries: np.ndarray  # those of the sequence's table that it reads, in any order
    offsets: np.ndarray  # for each key: its first column, in bytes from the pool's base
    loaded: np.ndarray  # for each key: no test and no bound stops the load, which would give zeros


PageWalk = Callable[[PagedHead, np.ndarray], KeyAddresses]
"""It is given the keys of whole tiles, padding included."""


def exact_addresses(head: PagedHead, keys: np.ndarray) -> KeyAddresses:
    """The `PageWalk` of a kernel that tests each key against the length, and forms its address in 64 bits."""
    is_real = (keys >= 0) & (keys < head.sequence.seqlen_k)
    entries, slots = np.divmod(keys[is_real], head.pool.paging.page_size)
    offsets = np.zeros(len(keys), np.int64)
    offsets[is_real] = head.pool.offsets(head.pages(entries), slots, head.kv_head)
    return KeyAddresses(entries, offsets, is_real)


def load_keys(walk: PageWalk, heads: list[PagedHead], keys: np.ndarray, width: int) -> np.ndarray:
    """From `keys` of [tiles, block_n], each head's tiles as [tiles x heads, block_n, width], in the pool's type."""
    pool = heads[0].pool
    walks = [walk(head, keys.ravel()) for head in heads]
    offsets = np.stack([each.offsets.reshape(keys.shape) for each in walks], axis=1).ravel()
    loaded = np.stack([each.loaded.reshape(keys.shape) for each in walks], axis=1).ravel()
    columns = pool.column_offsets[:width]

    is_inside = (offsets >= 0) & (offsets + columns[-1] < pool.allocation.size)
    is_plain = loaded & is_inside & (len(columns) <= pool.run_of_columns)
    places = np.stack([offsets * is_plain, is_plain, len(columns) * is_plain], axis=1)
    rows = Rectangles(pool.allocation, pool.dtype, (1, width), 0, places).load()[:, 0]
    others = np.flatnonzero(loaded & ~is_plain)
    if len(others):
        addresses = pool.allocation.base + offsets[others, None] + columns
        rows[others, : len(columns)] = heads[0].space.gather(addresses, pool.dtype)
    return rows.reshape(-1, keys.shape[1], width)
