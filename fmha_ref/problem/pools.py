"""A large pool costs only the pages that are read. It is a virtual array, in which the others are never touched."""

from collections.abc import Callable, Sequence

import numpy as np

from fmha_ref.problem.blocks import BLOCK_ELEMENTS, ForEach, in_turn, largest_magnitude, spans
from fmha_ref.problem.paging import POOLS
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ELEMENT_TYPES, Tensors
from fmha_ref.problem.untouched import drop_file_pages, untouched_zeros

SMALL_POOL = 2**23  # elements, up to which a pool is held whole
WRAP_LIMITS = (2**32, 2**31, 2**33)  # bytes. The last is for an offset that counts 16-bit elements

Fetch = Callable[[np.ndarray], None]
"""Brings these pages into virtual pools, from the caller's arrays of another layout, type or device."""


def pool_names(problem: Problem) -> tuple[str, ...]:
    """The tensors that are pools with memory of their own."""
    if not problem.paging:
        return ()
    return ("k",) if problem.paging.v_in_k else POOLS


def existing_pages(
    problem: Problem,
    held: np.ndarray | None = None,
    *,
    strays: np.ndarray | None = None,
    pools: Sequence[np.ndarray] = (),
    fetch: Fetch | None = None,
) -> np.ndarray | None:
    """The pages of a large pool that exist, sorted. None if there is no pool, or it may as well be held whole.

    They are `held`, if that has been settled. Otherwise they are the sequences' own, the `strays` that a kernel is
    known to read, and those likely strays that hold anything in `pools`. `fetch` first brings them all into `pools`.
    """
    paging = problem.paging
    if held is not None or not paging:
        return held
    pages = problem.used_slots.pages
    if (paging.pages - len(pages)) * _page_elements(problem) <= SMALL_POOL:
        return None
    if strays is not None:
        pages = np.union1d(pages, strays)
    if not pools:
        return pages
    likely = np.setdiff1d(_likely_strays(problem), pages)
    if fetch:
        fetch(np.union1d(pages, likely))
    return np.unique(np.concatenate([pages, *(_nonzero_pages(pool, likely) for pool in pools)]))


def wrapped_pages(problem: Problem, pages: np.ndarray, limit: int) -> np.ndarray:
    """The page in which each of these starts, if its offset in K wraps at `limit` bytes."""
    page_bytes = _page_elements(problem) * ELEMENT_TYPES[problem.dtype][0].itemsize
    return pages.astype(np.int64) * page_bytes % limit // page_bytes


def _likely_strays(problem: Problem) -> np.ndarray:
    """Unused pages that faulty kernels read: page 0, where offsets wrap, and spare entries. As many as are cheap."""
    assert problem.paging
    own = problem.used_slots.pages
    wrapped = [wrapped_pages(problem, own, limit) for limit in WRAP_LIMITS]
    pages = np.concatenate([[0], *wrapped, np.unique(problem.paging.table)])
    pages = pages[problem.paging.holds(pages) & ~np.isin(pages, own)]
    return pages[: max(SMALL_POOL // _page_elements(problem), 1)]


def _nonzero_pages(pool: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """Those of these pages that hold anything but zero bits."""
    return pages[pool[pages].view(f"u{pool.itemsize}").any(axis=tuple(range(1, pool.ndim)))]


def _page_elements(problem: Problem) -> int:
    assert problem.paging
    return problem.paging.page_size * problem.kv_heads * problem.hdim_q


def copy_pages(target: np.ndarray, pool: np.ndarray, pages: np.ndarray, for_each: ForEach = in_turn) -> np.ndarray:
    """Copy some pages of a pool to the same places in `target`, which may divide a page's axes further."""
    words = f"u{pool.itemsize}"

    def copy(some: slice) -> None:
        target.view(words)[pages[some]] = pool.view(words)[pages[some]].reshape(-1, *target.shape[1:])
        drop_file_pages(pool)

    for_each(copy, page_blocks(pool, pages))
    return target


def sparse_pool(pool: np.ndarray, pages: np.ndarray, for_each: ForEach = in_turn) -> np.ndarray:
    """A copy of these pages alone. The others read as zeros."""
    return copy_pages(untouched_zeros(pool.shape, pool.dtype), pool, pages, for_each)


def largest_in_pages(pool: np.ndarray, pages: np.ndarray) -> np.ndarray:
    """The largest magnitude in each block of these pages, in the pool's type."""
    return np.array([largest_magnitude(pool[pages[some]]) for some in page_blocks(pool, pages)]).astype(pool.dtype)


def page_blocks(pool: np.ndarray, pages: np.ndarray) -> list[slice]:
    """Split `pages` into blocks that are small enough to copy at once."""
    return spans(0, len(pages), max(BLOCK_ELEMENTS // max(pool[0].size, 1), 1))


def unused_slots(problem: Problem, pages: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The page and the slot of all that holds no key, among these pages. None is the whole pool."""
    assert problem.paging
    size = problem.paging.page_size
    pages = np.arange(problem.paging.pages) if pages is None else pages
    used = problem.used_slots.of(pages)
    which, slots = np.nonzero(np.arange(size) >= used[used < size, None])
    return pages[used < size][which], slots


def fill_unused_slots(problem: Problem, tensors: Tensors, fill: int, pages: np.ndarray | None) -> None:
    """Put a byte in the slots of these pages that hold no key. 0xFF stands for NaN, which FNUZ spells 0x80."""
    for name in pool_names(problem):
        pool = tensors[name]
        value = np.full(pool.itemsize, fill, np.uint8).view(pool.dtype)
        pool[unused_slots(problem, pages)] = np.nan if fill == 0xFF and "fnuz" in pool.dtype.name else value


def describe_slot(problem: Problem, name: str, page: int, slot: int, head: int, column: int) -> str:
    """An element of a pool, and whose key its slot holds."""
    assert problem.paging
    element = f"{name}[page {page}, slot {slot}, head {head}, column {column}]"
    content = "in a page that no sequence uses"
    for batch, entry in _users(problem, page):
        length = problem.seqlens_k[batch]
        key = entry * problem.paging.page_size + slot
        if key < length:
            return f"{element}, which holds key {key} of sequence {batch}"
        content = f"an unused slot of the last page of sequence {batch}, which has {length} keys"
    return f"{element}, {content}"


def describe_page(problem: Problem, page: int) -> str:
    """A page, and where the table has it."""
    users = [f"block_table[{batch}, {entry}], of sequence {batch}" for batch, entry in _users(problem, page)]
    return f"page {page} ({users[0] if users else 'which no sequence uses'})"


def _users(problem: Problem, page: int) -> list[tuple[int, int]]:
    """Each sequence that has the page, with its entry in the table."""
    paging = problem.paging
    assert paging
    places = np.argwhere(paging.table == page).tolist()
    return [(batch, entry) for batch, entry in places if entry < paging.entries(problem.seqlens_k[batch])]
