"""Paged KV: K and V are pools of [pages, page_size, kv_heads, dim], and a table lists each sequence's pages.

The table belongs to the problem, so a kernel's addresses can be walked without any values.
"""

import hashlib
import itertools
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.options import COUNT

POOLS = ("k", "v")
POOL_AXES = ("page", "slot", "head", "column")
MAX_ENTRIES = 2**26  # of a table
VECTOR_BYTES = 16  # that a vectorised cache keeps together
HOST_PAGE_STEP = 128  # The callers of CK's fmha_fwd_splitkv and fmha_fwd_pagedkv take multiples of this page size.
NEEDS_LENGTHS = "block_table needs seqlens_k: how many keys each sequence has"
_NO_ENTRY = -(2**62)  # follows a short row of a table until `filled_table` has checked the row
_STEP_PER_MILLE = 382  # of the pool, between pages. This is the golden section, whose multiples spread most evenly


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
    is_dense: bool = False  # the call had no table: each sequence has a row of a cache, which stands as its one page
    digest: str = field(init=False)  # stands for the table in comparisons

    def __post_init__(self) -> None:
        for name, count in {"page_size": self.page_size, "pages": self.pages}.items():
            object.__setattr__(self, name, checked_count(name, count))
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
            raise _too_few_pages(seqlens_k.index(longest), longest, self.page_size, f"{entries} for each sequence")

    def entries(self, seqlen_k: int) -> int:
        """How many entries of the table a sequence of this length owns."""
        return -(-seqlen_k // self.page_size)

    def own_pages(self, batch: int, seqlen_k: int) -> np.ndarray:
        """A sequence's pages, in the order of its keys."""
        return self.table[batch, : self.entries(seqlen_k)]

    def used_slots(self, lengths: dict[int, int]) -> "UsedSlots":
        """The slots of some sequences, whose lengths are given by their batch entries."""
        return UsedSlots(self, lengths)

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
    step = next(step for step in itertools.count(usable * _STEP_PER_MILLE // 1000) if math.gcd(step, usable) == 1)
    table = padded_table(pages - 1 - np.arange(needed) * step % max(usable, 1), np.array(counts))
    return Paging(page_size=page_size, pages=pages, table=table, v_in_k=v_in_k)


def checked_count(name: str, count: object) -> int:
    """A number of pages, slots, heads or columns."""
    if isinstance(count, bool) or not isinstance(count, int | np.integer) or int(count) not in COUNT:
        raise BadInput(f"{name} is {count!r}; it must be {COUNT.description}")
    return int(count)


def padded_table(pages: np.ndarray, counts: np.ndarray, spare: int = 0) -> np.ndarray:
    """A table from its rows back to back, and the length of each."""
    width = max(int(counts.max()), 1)
    _check_size(len(counts) * width)
    table = np.full((len(counts), width), spare, np.int64)
    table[np.arange(width) < counts[:, None]] = pages
    return table


def are_rows(value: object) -> TypeGuard[Sequence[Sequence[object]]]:
    """Whether it is a list of lists."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(row, list | tuple) for row in value)


def table_of_rows(rows: Sequence[Sequence[object]], plain: Callable[[object], object] = lambda x: x) -> np.ndarray:
    """A table for `filled_table`, from lists that may differ in length. `plain` reads a file's spelling of a number."""
    counts = np.array(list(map(len, rows)))
    _check_size(len(rows) * int(counts.max()))
    return padded_table(np.array([_page_number(plain(page)) for row in rows for page in row]), counts, _NO_ENTRY)


def filled_table(table: np.ndarray, seqlens_k: Sequence[int], page_size: int) -> np.ndarray:
    """The table with page 0 after each short row, as vLLM fills it. A row must list all its sequence's pages."""
    if table.ndim != 2 or table.dtype != np.int64:
        return table
    is_listed = table != _NO_ENTRY
    for batch, (count, length) in enumerate(zip(is_listed.sum(axis=1).tolist(), seqlens_k, strict=False)):
        if length > count * page_size:
            raise _too_few_pages(batch, length, page_size, f"{count} for it")
    return np.where(is_listed, table, 0)


def _too_few_pages(batch: int, length: int, page_size: int, listed: str) -> BadInput:
    return BadInput(
        f"sequence {batch} has {length} keys, which take {-(-length // page_size)} pages of {page_size}, "
        f"but block_table has {listed}"
    )


def _page_number(item: object) -> int:
    """JSON may spell one as 3.0."""
    number = item.item() if isinstance(item, np.generic) else item
    if type(number) is not bool and isinstance(number, int | float) and abs(number) < 2**62 and number % 1 == 0:
        return int(number)
    raise BadInput(f"block_table holds {reprlib.repr(number)}, which is no page number")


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
