"""A pool in logical form: a view of the user's array, or a virtual array into which some pages are copied."""

from collections.abc import Callable

import numpy as np

from fmha_ref.files.pool_layouts import Stated, StoredPool
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.pools import SMALL_POOL, page_blocks
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors
from fmha_ref.problem.untouched import drop_file_pages, untouched_zeros

_MAX_POOL_BYTES = 2**44  # of address space
_SPARE_SLOTS = 1024  # more than any key tile reaches past the end of a sequence

Retype = Callable[[np.ndarray], np.ndarray]


def is_viewed(columns: list[StoredPool], dtype: np.dtype, pool_pages: int | None) -> bool:
    """Whether the user's array serves as it is."""
    first = columns[0]
    return len(columns) == 1 and not pool_pages and not first.order.endswith("x") and first.array.dtype == dtype


def logical_pool(columns: list[StoredPool], dtype: np.dtype, pool_pages: int | None) -> np.ndarray:
    """A view of the user's array if there can be one, and otherwise zeros for `copy_columns` to fill."""
    first = columns[0]
    if is_viewed(columns, dtype, pool_pages):
        return first.by_page
    shape = (pool_pages or first.shape[0], *first.shape[1:3], sum(part.shape[3] for part in columns))
    if np.prod(shape, dtype=float) * dtype.itemsize > _MAX_POOL_BYTES:
        raise BadInput(f"a pool of {list(shape)} is over the limit of {_MAX_POOL_BYTES // 2**40} TiB")
    return untouched_zeros(shape, dtype)


def copy_columns(
    pool: np.ndarray, columns: list[StoredPool], pages: np.ndarray, is_compact: bool, retype: Retype
) -> None:
    """Fill these pages. Compact arrays hold only them, in order."""
    start = 0
    for part in columns:
        target = pool[..., start : start + part.shape[3]]
        source = part.by_page
        for some in page_blocks(pool, pages):
            values = retype(source[some if is_compact else pages[some]])
            target[pages[some]] = values.reshape(len(values), *part.shape[1:])
            drop_file_pages(source)
        start += part.shape[3]


def given_pages(given: Tensors, stated: Stated, k: StoredPool) -> np.ndarray | None:
    """The numbers of the pages that are given, if those are only a part of the pool."""
    held = given.get("held_pages")
    if held is None and stated.pool_pages is None:
        return None
    if held is None or stated.pool_pages is None:
        raise BadInput("a part of a pool needs both held_pages, its pages' numbers, and pool_pages, the size of all")
    if held.shape != k.shape[:1] or held.dtype.kind not in "iu":
        raise BadInput(f"held_pages is {held.dtype} {list(held.shape)}; it must be {k.shape[0]} integers, as k has")
    held = held.astype(np.int64)
    if (np.diff([-1, *held, stated.pool_pages]) <= 0).any():
        raise BadInput(f"held_pages must rise, and lie between 0 and {stated.pool_pages - 1}")
    return held


def check_held(problem: Problem, held: np.ndarray) -> None:
    """The pages that are given must include the sequences' own."""
    missing = np.setdiff1d(problem.used_slots.pages, held)
    if len(missing):
        raise BadInput(f"block_table gives a sequence page {missing[0]}, which is not among held_pages")


def slots_in_reach(cache: np.ndarray, seqlens_k: np.ndarray) -> int:
    """How much of each row of a dense cache is kept. A large one ends soon after its longest sequence."""
    if cache.size <= SMALL_POOL:
        return cache.shape[1]
    return min(cache.shape[1], (max(int(seqlens_k.max()), 0) // _SPARE_SLOTS + 2) * _SPARE_SLOTS)
