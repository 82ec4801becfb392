"""From each way to list a sequence's pages and to count its keys, to `block_table` and `seqlens_k`."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.paging import NEEDS_LENGTHS, padded_table
from fmha_ref.problem.tensors import Tensors

NAMES = {"block_table", "kv_page_indices", "kv_indptr", "kv_last_page_lens", "cache_batch_idx"}
NAMES |= {"cache_seqlens", "seqlens_k", "cu_seqlens_k"}


@dataclass(frozen=True)
class GivenTable:
    """A table, with what the call says about its lengths. A packed table gives them only once a page has a size."""

    table: np.ndarray  # [batch, entries], unless the user's own is wrong
    lengths: np.ndarray | None
    counts: np.ndarray | None = None  # of a packed table, each sequence's entries
    last_page_lens: np.ndarray | None = None

    def fits(self, page_size: int) -> bool:
        """Whether pages of this size can hold the sequences."""
        try:
            return self.table.ndim == 2 and self.seqlens_k(page_size).max() <= self.table.shape[1] * page_size
        except BadInput:
            return False

    def seqlens_k(self, page_size: int) -> np.ndarray:
        """Each sequence's keys."""
        if self.counts is None:
            assert self.lengths is not None
            return self.lengths
        room = self.counts * page_size
        if self.lengths is not None and (self.lengths > room).any():
            at = int(np.argmax(self.lengths > room))
            raise BadInput(
                f"sequence {at} has {self.lengths[at]} keys, "
                f"but kv_indptr gives it only {self.counts[at]} pages of {page_size}"
            )
        if self.last_page_lens is None:
            if self.lengths is None and page_size > 1:
                raise BadInput(f"with pages of {page_size} keys, kv_indptr needs kv_last_page_lens")
            return room if self.lengths is None else self.lengths
        is_wrong = (self.counts > 0) & ((self.last_page_lens < 1) | (self.last_page_lens > page_size))
        if is_wrong.any():
            raise BadInput(f"kv_last_page_lens holds {self.last_page_lens[is_wrong][0]}; a page has 1 to {page_size}")
        lengths = np.where(self.counts > 0, room - page_size + self.last_page_lens, 0)
        if self.lengths is not None and not np.array_equal(lengths, self.lengths):
            raise BadInput(f"with pages of {page_size} keys, seqlens_k disagrees with kv_indptr and kv_last_page_lens")
        return lengths


def page_table(tensors: Tensors, batch: int) -> GivenTable:
    """The table of a call. A dense cache has none, and is stated as one page for each sequence."""
    lengths = _lengths(tensors, batch)
    table = tensors.get("block_table")
    is_packed = "kv_page_indices" in tensors or "kv_indptr" in tensors
    if "cache_batch_idx" in tensors and (table is not None or is_packed):
        raise BadInput("cache_batch_idx is for a cache without pages, and cannot be used with a table of them")
    if is_packed:
        packed = _packed(tensors, batch, lengths)
        return packed if table is None else _both(table, packed)
    if "kv_last_page_lens" in tensors:
        raise BadInput("kv_last_page_lens needs kv_indptr and kv_page_indices")
    if lengths is None and table is None:
        raise BadInput("a KV cache needs block_table, or kv_indptr with kv_page_indices, or else cache_seqlens")
    if lengths is None:
        raise BadInput(NEEDS_LENGTHS)
    if table is None:
        entries = _integers(tensors, "cache_batch_idx", batch) if "cache_batch_idx" in tensors else np.arange(batch)
        table = entries[:, None]
    return GivenTable(table, lengths)


def unused_starts(tensors: Tensors, seqlens_k: np.ndarray) -> list[str]:
    """A note if `cu_seqlens_k` gives other lengths than those that count."""
    starts = tensors.get("cu_seqlens_k")
    if starts is None or (starts.dtype.kind in "iu" and np.array_equal(np.diff(starts.ravel()), seqlens_k)):
        return []
    return ["not used: cu_seqlens_k, which disagrees with the sequences' lengths. As in flash-attention, those count"]


def _integers(tensors: Tensors, name: str, count: int | None) -> np.ndarray:
    x = tensors[name]
    if x.ndim != 1 or count not in (None, len(x)) or (x.dtype.kind not in "iu" and x.size):
        wanted = "a list of integers" if count is None else f"{count} integers"
        raise BadInput(f"{name} is {x.dtype} {list(x.shape)}; for the sequences of q it must be {wanted}")
    return x.astype(np.int64)


def _steps(name: str, starts: np.ndarray) -> np.ndarray:
    steps = np.diff(starts)
    if (steps < 0).any():
        at = int(np.argmax(steps < 0))
        raise BadInput(f"{name} decreases from {starts[at]} to {starts[at + 1]} at entry {at + 1}")
    return steps


def _lengths(tensors: Tensors, batch: int) -> np.ndarray | None:
    """As in flash-attention, one number serves every sequence, and lengths come before `cu_seqlens_k`."""
    given = []
    for name in {"seqlens_k", "cache_seqlens"} & tensors.keys():
        x = tensors[name]
        given.append(_integers({name: np.repeat(x, batch) if x.ndim == 0 else x}, name, batch))
    if len(given) > 1 and not np.array_equal(given[0], given[1]):
        raise BadInput("cache_seqlens and seqlens_k disagree")
    if not given and "cu_seqlens_k" in tensors:
        return _steps("cu_seqlens_k", _integers(tensors, "cu_seqlens_k", batch + 1))
    return given[0] if given else None


def _packed(tensors: Tensors, batch: int, lengths: np.ndarray | None) -> GivenTable:
    if not {"kv_indptr", "kv_page_indices"} <= tensors.keys():
        raise BadInput("a packed table needs both kv_indptr and kv_page_indices")
    starts = _integers(tensors, "kv_indptr", batch + 1)
    pages = _integers(tensors, "kv_page_indices", None)
    counts = _steps("kv_indptr", starts)
    if starts[0] < 0 or starts[-1] > len(pages):
        raise BadInput(f"kv_indptr runs from {starts[0]} to {starts[-1]}, but kv_page_indices has {len(pages)} entries")
    last = _integers(tensors, "kv_last_page_lens", batch) if "kv_last_page_lens" in tensors else None
    return GivenTable(padded_table(pages[starts[0] : starts[-1]], counts), lengths, counts, last)


def _both(table: np.ndarray, packed: GivenTable) -> GivenTable:
    """AITER's batch prefill takes both forms at once. Then they must list the same pages."""
    assert packed.counts is not None
    width = int(packed.counts.max())
    own = np.arange(width) < packed.counts[:, None]
    is_as_large = table.ndim == 2 and len(table) == len(own) and table.shape[1] >= width
    if not is_as_large or (table[:, :width] != packed.table[:, :width])[own].any():
        raise BadInput("block_table and kv_page_indices list different pages: give only the one that the kernel read")
    return GivenTable(table, packed.lengths, packed.counts, packed.last_page_lens)
