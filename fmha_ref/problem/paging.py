"""Paged KV: K and V are pools of [pages, page_size, kv_heads, dim], and a table lists each sequence's pages.

The table belongs to the problem, so a kernel's addresses can be walked without any values.
"""

import hashlib
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fmha_ref.problem.errors import BadInput

POOLS = ("k", "v")
POOL_AXES = ("page", "slot", "head", "column")
MAX_PAGES = 2**31  # kernels hold page numbers in int32
MAX_ENTRIES = 2**26  # of a table


@dataclass(frozen=True, kw_only=True)
class Paging:
    """Key n of sequence b is in slot `n % page_size` of page `table[b, n // page_size]`.

    Sequences may share pages. The entries that follow a sequence's own may hold anything. One of its own that lies
    outside the pool is not refused: that is a finding of the run, as it would be a fault on the GPU.
    """

    page_size: int
    pages: int  # of the pool
    table: np.ndarray = field(compare=False, repr=False)  # int32 [batch, entries]
    v_in_k: bool = False  # MLA: V is the first columns of K, and has no memory of its own
    digest: str = field(init=False)  # stands for the table in comparisons

    def __post_init__(self) -> None:
        for name, count in {"page_size": self.page_size, "pages": self.pages}.items():
            if not isinstance(count, int | np.integer) or not 1 <= count <= MAX_PAGES:
                raise BadInput(f"{name} is {count!r}; it must be a whole number from 1 to 2^31")
            object.__setattr__(self, name, int(count))
        table = _checked_table(self.table)
        object.__setattr__(self, "table", table)
        object.__setattr__(self, "digest", hashlib.sha256(table.tobytes() + str(table.shape).encode()).hexdigest()[:16])

    def check(self, seqlens_k: Sequence[int]) -> None:
        """Raise BadInput unless the table has a row for each of these sequences, with enough pages."""
        rows, entries = self.table.shape
        if rows != len(seqlens_k):
            raise BadInput(f"block_table has {rows} rows, but there are {len(seqlens_k)} sequences")
        longest = max(seqlens_k)
        if longest > entries * self.page_size:
            raise BadInput(
                f"sequence {seqlens_k.index(longest)} has {longest} keys, which take {self.entries(longest)} pages of "
                f"{self.page_size}, but block_table has {entries} for each sequence"
            )

    def entries(self, seqlen_k: int) -> int:
        """How many entries of the table a sequence of this length owns."""
        return -(-seqlen_k // self.page_size)

    def own_pages(self, batch: int, seqlen_k: int) -> np.ndarray:
        """A sequence's pages, in the order of its keys."""
        return self.table[batch, : self.entries(seqlen_k)]

    def holds(self, pages: np.ndarray) -> np.ndarray:
        """Which page numbers lie in the pool."""
        return (pages >= 0) & (pages < self.pages)

    def slots(self, batches: np.ndarray | int, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The page and the slot of each of these keys. `batches` broadcasts against them."""
        entries, slots = np.divmod(keys, self.page_size)
        return self.table[batches, entries].astype(np.int64), slots

    def gather(
        self, name: str, pool: np.ndarray, batches: np.ndarray | int, keys: np.ndarray, heads: np.ndarray | int
    ) -> np.ndarray:
        """The rows of these keys and KV heads. Outside the pool K is NaN and V is 0, so a mask can still hide them."""
        pages, slots = self.slots(batches, keys)
        rows = pool[pages.clip(0, self.pages - 1), slots, heads]
        rows[~self.holds(pages)] = np.nan if name == "k" else 0
        return rows


class UsedSlots:
    """How many slots of each page hold keys of some sequences."""

    def __init__(self, paging: Paging, lengths: dict[int, int]) -> None:
        """`lengths` has each sequence's `seqlen_k`, by its batch entry."""
        size = paging.page_size
        pages = np.concatenate([paging.own_pages(batch, length) for batch, length in lengths.items()])
        counts = np.concatenate([np.minimum(length - np.arange(0, length, size), size) for length in lengths.values()])
        held = paging.holds(pages)
        self.pages, which = np.unique(pages[held].astype(np.int64), return_inverse=True)
        self._counts = np.zeros(len(self.pages) + 1, np.int64)
        np.maximum.at(self._counts, which, counts[held])
        self._with_end = np.append(self.pages, np.iinfo(np.int64).max)

    def of(self, pages: np.ndarray) -> np.ndarray:
        """The count for each of these pages, which is 0 if no sequence has it."""
        at = np.searchsorted(self.pages, pages)
        return np.where(self._with_end[at] == pages, self._counts[at], 0)


def shuffled_paging(seqlens_k: Sequence[int], page_size: int, pages: int | None = None, v_in_k: bool = False) -> Paging:
    """A table that scatters the sequences over a whole pool, from its last page on. Spare entries are 0.

    By default the pool has one page that no sequence uses, which is page 0.
    """
    paging = Paging(page_size=page_size, pages=1 if pages is None else pages, table=np.zeros((1, 1), np.int32))
    counts = [paging.entries(length) for length in seqlens_k]
    needed = sum(counts)
    _check_size(len(counts) * max(counts))
    pages = needed + 1 if pages is None else pages
    if pages < needed:
        raise BadInput(f"the sequences take {needed} pages of {page_size} keys, but the pool has {pages}")
    usable = pages - 1 if pages > needed else pages
    step = next(step for step in itertools.count(usable * 382 // 1000) if math.gcd(step, usable) == 1)
    table = np.zeros((len(counts), max(*counts, 1)), np.int32)
    table[np.arange(table.shape[1]) < np.array(counts)[:, None]] = pages - 1 - np.arange(needed) * step % max(usable, 1)
    return Paging(page_size=page_size, pages=pages, table=table, v_in_k=v_in_k)


def _checked_table(given: object) -> np.ndarray:
    try:
        table = np.asarray(given)
    except ValueError as error:
        raise BadInput("the rows of block_table differ in length; pad the short ones with any number") from error
    if table.ndim != 2 or (table.dtype.kind not in "iu" and table.size):
        raise BadInput(f"block_table is {table.dtype} {list(table.shape)}; it must be integers of [batch, pages]")
    _check_size(table.size)
    words = np.array(table, np.int32, order="C")
    if (words != table).any():
        raise BadInput(f"block_table holds {table[words != table][0]}, which does not fit a kernel's int32")
    words.flags.writeable = False
    return words


def _check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise BadInput(f"block_table has {entries} entries; the limit is {MAX_ENTRIES}")
