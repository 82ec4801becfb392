"""The model's findings in a pool and its table. A row of keys lands as a whole, so no rectangle is needed."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.fates import Fate, Landing
from fmha_ref.atomics.report import Finding, MemoryReport, byte_ranges
from fmha_ref.tiles.findings import WORDING
from fmha_ref.tiles.operand import Guard
from fmha_ref.tiles.pages import KeyAddresses, PagedHead, exact_addresses
from fmha_ref.tiles.pool import WRAP, PageTable, Pool


class PagedLoads(NamedTuple):
    """What the query heads that share a KV head load from one pool, in one launch."""

    stage: str
    head: PagedHead
    query_heads: list[int]
    guard: Guard
    block_n: int
    workgroups: np.ndarray  # [n], of the first query head
    spans: np.ndarray  # [n, 2]: the first key of each, and the end of its keys

    def keys(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys that are loaded, and how often each is."""
        first = self.spans.min()
        marks = np.zeros(self.spans.max() - first + 1, np.int64)
        np.add.at(marks, self.spans[:, 0] - first, 1)
        np.add.at(marks, self.spans[:, 1] - first, -1)
        repeats = marks.cumsum() * len(self.query_heads)
        return np.flatnonzero(repeats) + first, repeats[repeats > 0]

    def report(self) -> MemoryReport:
        """The accesses that miss their element, and the highest byte of the pool that is touched."""
        pool = self.head.pool
        keys, repeats = self.keys()
        addresses = self.guard.pages(self.head, keys)
        findings = [*self._in_table(addresses.entries), *self._in_pool(keys, repeats, addresses)]
        ends = _ends(pool, addresses)[1] + pool.itemsize
        return MemoryReport.of(findings, {pool.name: int(ends.max()) - 1} if len(ends) else {}, {})

    def pages(self) -> np.ndarray:
        """The pages in which those of these loads land that may leave the sequence's own."""
        pool = self.head.pool
        keys, _ = self.keys()
        addresses = self.guard.pages(self.head, keys)
        meant = exact_addresses(self.head, keys)
        is_own = meant.loaded & (addresses.offsets == meant.offsets) & (addresses.counts(pool) <= meant.counts(pool))
        addresses = addresses._replace(loaded=addresses.loaded & ~is_own)
        if not addresses.loaded.any():
            return np.zeros(0, np.int64)
        _, index = pool.locate(pool.allocation.base + _ends(pool, addresses))
        return np.unique(index["page"][index["page"] >= 0])

    def _in_table(self, entries: np.ndarray) -> Iterator[Finding]:
        table = self.head.table
        batch = self.head.sequence.batch
        entries = np.unique(entries[(entries < 0) | (entries >= table.counts[batch])])
        if not len(entries):
            return
        addresses = table.addresses(batch, entries)
        landing = self._landing(table, addresses)
        for fate, chosen in landing.fates(np.ones(len(entries), bool), real=False, scratch=False):
            key = int(entries[chosen][0]) * self.head.pool.paging.page_size
            count = int(chosen.sum()) * len(self.query_heads)
            yield self._finding(fate, table, addresses[chosen], table.itemsize, count, key)

    def _in_pool(self, keys: np.ndarray, repeats: np.ndarray, addresses: KeyAddresses) -> Iterator[Finding]:
        pool = self.head.pool
        meant = exact_addresses(self.head, keys)
        is_inside = (addresses.offsets >= 0) & (addresses.offsets < pool.allocation.size)
        counts = addresses.counts(pool)
        hdim = len(pool.column_offsets)
        is_right = meant.loaded & (counts >= hdim) & (addresses.offsets == meant.offsets) & is_inside
        is_issued = meant.loaded | addresses.loaded | (self.guard.bound is not None)
        short_by = meant.offsets - addresses.offsets
        is_in_pool = (meant.offsets >= 0) & (meant.offsets < pool.allocation.size)
        is_wrapped = meant.loaded & is_in_pool & (short_by != 0) & (short_by % WRAP == 0)
        parts = (  # whether the kernel means these elements, their keys, and their columns
            (True, ~is_right & meant.loaded, np.arange(hdim)),
            (False, is_issued & ~meant.loaded, np.arange(hdim)),
            (False, counts > hdim, np.arange(hdim, counts.max())),
        )
        for is_real, has_row, columns in parts:
            rows = np.flatnonzero(has_row)
            if not len(rows):
                continue
            # A row that is out of place may straddle two others. Pieces of this many columns do not.
            edges = np.concatenate([addresses.offsets[rows] // pool.itemsize, counts[rows]])
            piece = math.gcd(pool.run_of_columns, int(np.gcd.reduce(edges)))
            starts = pool.allocation.base + addresses.offsets[rows, None] + pool.offsets_of_columns(columns[::piece])
            landing = self._landing(pool, starts)._replace(lands=columns[::piece] < counts[rows, None])
            if is_real:
                landing = landing._replace(padding=False)
            else:  # A tile may be filled up with the sequence's own keys too, which are then masked.
                landing = landing._replace(padding=landing.padding | landing.owned)
            for fate, chosen in landing.fates(np.ones(starts.shape, bool), real=is_real, scratch=False):
                count = int(repeats[rows] @ chosen.sum(axis=1)) * piece
                hit = rows[chosen.any(axis=1)]
                found = self._finding(fate, pool, starts[chosen], piece * pool.itemsize, count, int(keys[hit[0]]))
                yield replace(found, real=is_real)
                if is_real and is_wrapped[hit].any():
                    yield replace(found, kind="offset_wrap", real=True)

    def _landing(self, tensor: Pool | PageTable, addresses: np.ndarray) -> Landing:
        who = self.query_heads[0], self.head.sequence.batch
        held, index = tensor.locate(addresses)
        inside = tensor.allocation.holds(addresses)
        return Landing(
            inside=inside, held=held, owned=held & tensor.owns(index, *who), padding=tensor.pads(index, *who)
        )

    def _finding(
        self, fate: Fate, tensor: Pool | PageTable, addresses: np.ndarray, size: int, count: int, key: int
    ) -> Finding:
        """`key` is the first for which it happens. A table may be read ahead of the keys that are loaded."""
        nearest = np.maximum(self.spans[:, 0] - key, key + 1 - self.spans[:, 1]).clip(0).argmin()
        return Finding(
            fate.kind(writing=False),
            tensor.name,
            self.stage,
            count,
            byte_ranges(addresses - tensor.allocation.base, size),
            workgroup=(int(self.workgroups[nearest]), self.query_heads[0], self.head.sequence.batch),
            tile=key - (key - int(self.spans[nearest, 0])) % self.block_n,
            row=key,
            lands_in=tensor.describe_place(int(addresses[0]), self.head.space) if fate.lands else None,
            wording=WORDING,
        )


def _ends(pool: Pool, addresses: KeyAddresses) -> np.ndarray:
    """[2, keys]: the offsets of the first and of the last element of each key that is loaded."""
    firsts = addresses.offsets[addresses.loaded]
    return np.stack([firsts, firsts + pool.offsets_of_columns(addresses.counts(pool)[addresses.loaded] - 1)])
