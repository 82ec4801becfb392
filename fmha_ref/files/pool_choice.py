"""Which arrays of a paged call are its pools, and which of the layouts that fit them is meant."""

from collections.abc import Callable

import numpy as np

from fmha_ref.files.page_tables import GivenTable
from fmha_ref.files.pool_layouts import Pools, Stated, StoredPool
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import Tensors


def stored_pools(given: Tensors) -> tuple[np.ndarray, np.ndarray | None]:
    """K and V, or one tensor for both."""
    caches = [name for name in ("k_cache", "v_cache", "kv_cache") if name in given]
    new = [name for name in ("k", "v", "kv") if name in given]
    if caches and new:
        raise NotModelled(
            f"{' and '.join(new)} beside {caches[0]} ask for append-KV, which is not modelled. "
            f"If the cache and the lengths include them already, give --ignore {','.join(new)}"
        )
    parts = {name.removesuffix("_cache"): given[name] for name in caches or new}
    if "kv" in parts and len(parts) > 1:
        raise BadInput(f"{' and '.join(caches or new)} each hold keys or values: leave out what the kernel did not get")
    if not parts.keys() & {"k", "kv"}:
        raise BadInput("there are no keys: give k, k_cache or kv_cache. In a dump, name them as in --map k=NAME")
    for name in caches or new:
        if given[name].ndim <= 1:
            raise BadInput(f"{name} has {given[name].size} values and no shape: give it as in --shape {name}=9x16x8x64")
        if not given[name].size:
            raise BadInput(f"{name} has shape {list(given[name].shape)}; a cache must not be empty")
    return parts["kv" if "kv" in parts else "k"], parts.get("v")


def likeliest(found: list[Pools], q: np.ndarray, table: GivenTable, stated: Stated) -> list[Pools]:
    """The readings that fit the call. A test that all fail drops none, so that its own message comes later."""
    tests: list[Callable[[Pools], bool]] = [
        lambda pools: stated.page_size in (None, pools.k.shape[1]),
        lambda pools: stated.kv_heads in (None, pools.k.shape[2]),
        lambda pools: pools.v is not None or pools.k.shape[2] == 1,  # MLA has one KV head
        lambda pools: q.shape[-2] % max(pools.k.shape[2], 1) == 0,
        lambda pools: table.fits(pools.k.shape[1]),
    ]
    if found[0].layout == "phd" and found[0].v is not None:  # SGLang's, with a slot for each token
        found = found[:1]
    for test in tests:
        found = list(filter(test, found)) or found
    first = found[0]
    is_flat = 1 in first.k.shape[1:3]
    return [first, *(other for other in found[1:] if not is_flat or other.k.shape != first.k.shape)]


def parts_of(pools: Pools, given: Tensors, stated: Stated, has_table: bool) -> dict[str, list[StoredPool]]:
    """For K, and for V if it has memory of its own, the arrays that hold its columns."""
    parts = {"k": [pools.k]} if pools.v is None else {"k": [pools.k], "v": [pools.v]}
    if "qv" in given:
        if pools.v is None:
            raise BadInput("qv is multiplied with v, which is missing")
        parts = {"k": [pools.v, pools.k]}
    if "k_pe" in given:
        if pools.v is not None or given["k_pe"].ndim != len(pools.k.order):
            raise BadInput("k_pe holds the last columns of MLA's keys: give it with k's axes, and leave out v")
        parts["k"].append(StoredPool(given["k_pe"], pools.k.order))
    shapes = [list(part.shape) for columns in parts.values() for part in columns]
    if any(shape[:3] != shapes[0][:3] for shape in shapes):
        raise BadInput(
            f"as [pages, page_size, kv_heads, dim], the parts of the cache are {' and '.join(map(str, shapes))}; "
            "they may differ only in dim"
        )
    if has_table and stated.page_size and pools.k.order == "phd" and shapes[0][0] % stated.page_size == 0:
        return {name: [_in_pages(part, stated.page_size) for part in columns] for name, columns in parts.items()}
    return parts


def _in_pages(tokens: StoredPool, page_size: int) -> StoredPool:
    """SGLang keeps a row for each token, whatever size its pages have."""
    return StoredPool(tokens.array.reshape(-1, page_size, *tokens.array.shape[1:]), "pshd")
