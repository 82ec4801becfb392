"""From a paged call as a library takes it, to the tensors that `infer_problem` takes. Dumps and Python both use it.

Nothing here reads more of a large pool than the pages of the sequences, and a few that faulty kernels stray into.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.files import page_tables, paged_names
from fmha_ref.files.mla_parts import mla_hdim_v, whole_query
from fmha_ref.files.paged_types import check_cache_type, descales_of
from fmha_ref.files.pool_choice import likeliest, parts_of, stored_pools
from fmha_ref.files.pool_copies import (
    Retype,
    check_held,
    copy_columns,
    given_pages,
    is_viewed,
    logical_pool,
    slots_in_reach,
)
from fmha_ref.files.pool_layouts import Pools, Stated, readings
from fmha_ref.problem.case import infer_problem
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.paging import filled_table
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.pools import Fetch, existing_pages
from fmha_ref.problem.tensors import Tensors

POOL_NAMES = ("k", "v", "kv", *paged_names.CACHES)
_CONSUMED = {*POOL_NAMES, *paged_names.QUERIES, *page_tables.NAMES, "held_pages", "kv_descale"}

Download = Callable[[str, tuple[int, ...], np.ndarray], None]
"""Fills some pages of the given pools from a GPU. It takes their layout, the logical shape of K, and the pages."""


@dataclass(frozen=True)
class PagedCall:
    """A paged call in logical form."""

    tensors: Tensors  # K and V are views of the user's own arrays where strides can express their layout
    v_in_k: bool
    held_pages: np.ndarray | None  # as in `Case`
    fetch_pages: Fetch | None  # as in `Case`
    reads_part: bool  # of the arrays that were given as pools
    packed_entries: int | None  # of a packed table that the caller has padded
    pools: Sequence[Pools]  # how they were read, and then the other ways that fit
    is_decode: bool  # q was [batch, heads, dim]
    notes: tuple[str, ...]  # what the user should know of the conversion

    def placed(self, placement: Placement, tensors: Tensors) -> Placement:
        """The placement with the strides of these tensors and the size of the table, where it states none."""
        if self.packed_entries and "kv_page_indices" not in placement.tensors:
            table = Place(size=self.packed_entries * np.dtype(np.int32).itemsize)
            placement = replace(placement, tensors={**placement.tensors, "kv_page_indices": table})
        return placement.with_strides_of({name: x for name, x in tensors.items() if name != "v" or not self.v_in_k})


def paged_call(
    given: Tensors, stated: Stated, retype: Retype | None = None, download: Download | None = None
) -> PagedCall:
    """`given` has the names of `paged_names`. `retype` turns some pages of a pool that was widened into q's type."""
    q, hdim_nope = whole_query(given)
    is_decode = q.ndim == 3 and "cu_seqlens_q" not in given
    if is_decode:
        q = q[:, None]
    batch = _batch(q, given)
    table = page_tables.page_table(given, batch)
    k, v = stored_pools(given)
    _check_types(q, {name: given[name] for name in POOL_NAMES if name in given}, retype)

    pools = likeliest(readings(k, v, q, stated), q, table, stated)
    parts = parts_of(pools[0], given, stated, "block_table" in given)
    is_dense = not {"block_table", "kv_indptr"} & given.keys()
    if is_dense and "cache_batch_idx" not in given and pools[0].k.shape[0] < batch:
        raise BadInput(f"q has {batch} sequences, but the cache has only {pools[0].k.shape[0]}")
    held = given_pages(given, stated, parts["k"][0])
    copied = [name for name, columns in parts.items() if not is_viewed(columns, q.dtype, stated.pool_pages)]
    logical = {name: logical_pool(columns, q.dtype, stated.pool_pages) for name, columns in parts.items()}
    page_size = logical["k"].shape[1]
    seqlens_k = table.seqlens_k(page_size)
    slots = slots_in_reach(logical["k"], seqlens_k) if is_dense and not copied else page_size
    logical = {name: pool[:, :slots] for name, pool in logical.items()}

    tensors = {name: x for name, x in given.items() if name not in _CONSUMED} | descales_of(given) | logical
    v_in_k = "v" not in parts
    if v_in_k and "k_descale" in tensors:
        tensors.setdefault("v_descale", tensors["k_descale"])
    if v_in_k:
        tensors["v"] = tensors["k"][..., : mla_hdim_v(tensors["k"], hdim_nope, stated)]
    tensors |= {"q": q, "block_table": filled_table(table.table, seqlens_k.tolist(), page_size), "seqlens_k": seqlens_k}
    if is_dense:
        tensors["cache_batch_idx"] = table.table[:, 0]
    problem = infer_problem(tensors, v_in_k=v_in_k or None)
    assert problem.paging
    _check_stated(stated, page_size=page_size, kv_heads=problem.kv_heads, hdim_v=problem.hdim_v)

    def fetch(pages: np.ndarray) -> None:
        if download:
            download(pools[0].layout, logical["k"].shape, pages)
        for name in copied:
            copy_columns(logical[name], parts[name], pages, held is not None, retype or np.asarray)

    pages = held
    if held is not None:
        check_held(problem, held)
        fetch(held)
    elif copied or download:
        pages = existing_pages(problem, pools=list(logical.values()), fetch=fetch)
        if pages is None:
            fetch(np.arange(problem.paging.pages))
    return PagedCall(
        tensors=tensors,
        v_in_k=problem.paging.v_in_k,
        held_pages=pages,
        fetch_pages=fetch if held is None and pages is not None else None,
        reads_part=slots < page_size or (held is None and existing_pages(problem) is not None),
        packed_entries=_padded(given),
        pools=pools,
        is_decode=is_decode,
        notes=(*_cache_notes(pools[0], slots, page_size), *page_tables.unused_starts(given, seqlens_k)),
    )


def _batch(q: np.ndarray, given: Tensors) -> int:
    if q.ndim not in (3, 4) or not q.shape[-1]:
        raise BadInput(f"q has shape {list(q.shape)}; it must be [batch, seqlen, heads, dim] or [batch, heads, dim]")
    batch = given["cu_seqlens_q"].size - 1 if "cu_seqlens_q" in given else len(q)
    if batch < 1:
        raise BadInput("q has no sequence; there must be at least 1")
    return batch


def _cache_notes(pools: Pools, slots: int, page_size: int) -> list[str]:
    if pools.layout.endswith("x"):
        return ["the cache is vectorised. The kernel gets its values in the layout of the instance that is named"]
    if slots < page_size:
        return [f"of the {page_size} keys in each row of the cache the first {slots} are kept, at their own strides"]
    return []


def _check_types(q: np.ndarray, pools: Tensors, retype: Retype | None) -> None:
    check_cache_type(q, pools)
    for name, x in pools.items():
        if x.dtype != q.dtype and not retype:
            raise BadInput(f"{name} is {x.dtype}, and q is {q.dtype}; they must have one type")


def _check_stated(stated: Stated, **found: int) -> None:
    for name, count in found.items():
        if getattr(stated, name) not in (None, count):
            raise BadInput(f"{name} is {getattr(stated, name)}, but the shape of the cache gives {count}")


def _padded(given: Tensors) -> int | None:
    """Callers pad kv_page_indices, so that a kernel which reads past the last sequence stays in the allocation."""
    if "kv_page_indices" not in given or len(given["kv_page_indices"]) == given["kv_indptr"][-1]:
        return None
    return len(given["kv_page_indices"]) - int(given["kv_indptr"][0])
