"""The inputs of a paged dump: what the dump and the flags state about its cache, and what is left to a guess."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.files import paged_names
from fmha_ref.files.dump_log import Log
from fmha_ref.files.dump_options import StoredOptions
from fmha_ref.files.dump_types import is_wide, restore_types
from fmha_ref.files.entries import Entries
from fmha_ref.files.paged import POOL_NAMES, PagedCall, paged_call
from fmha_ref.files.paged_types import check_cache_type
from fmha_ref.files.pool_layouts import COUNTS, LOGICAL, Stated
from fmha_ref.problem.case import infer_problem
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.pools import SMALL_POOL, page_blocks
from fmha_ref.problem.tensors import Tensors

_QUERIES = ("q", *paged_names.QUERIES)


def pools_to_narrow(given: Entries) -> Tensors:
    """The large pools that were saved widened. They get their type page by page, and only where they are read."""
    arrays = {name: x for name, x in given.items() if isinstance(x, np.ndarray)}
    pools = {name: x for name, x in arrays.items() if name in POOL_NAMES}
    for name in arrays.keys() & _QUERIES:
        if not is_wide(arrays[name]):
            check_cache_type(arrays[name], pools)
    return {name: x for name, x in pools.items() if x.size > SMALL_POOL and is_wide(x)}


def read_paged(tensors: Tensors, orders: Mapping[str, str], stored: StoredOptions, log: Log) -> PagedCall:
    """`orders` are the layouts that are stated for single tensors."""
    layout = orders.get("q") or log.hints.layout or stored.layout()
    queries = {name: _rows_first(name, tensors[name], layout) for name in _QUERIES if name in tensors}
    element = next(iter(queries.values())).dtype
    of_k = [orders[name] for name in ("k", "k_cache", "kv", "kv_cache") if name in orders]
    stated = Stated(
        layout=of_k[0] if of_k else stored.word("kv_layout"),
        v_layout=orders.get("v") or orders.get("v_cache"),
        **{name: stored.count(name) for name in COUNTS},
    )

    def narrowed(pages: np.ndarray) -> np.ndarray:
        return restore_types({"k": pages}, element, {}, [])[0]["k"]

    call = paged_call(tensors | queries, stated, narrowed)
    if call.reads_part:
        log.read_in_part += [x for name, x in tensors.items() if name in POOL_NAMES]
    if stored.of_case_file:
        return call
    _log_layouts(call, log)
    log.notes += call.notes
    _, rows, heads, _ = (1, *call.tensors["q"].shape)[-4:]
    if layout is None and call.tensors["q"].ndim == 4 and not call.is_decode and rows * heads > 1:
        log.offer("q is stored as [batch, heads, seqlen, dim]", "--layout bhsd", replace(log.hints, layout="bhsd"))
    if not call.v_in_k and _v_repeats_k(call):
        call = replace(call, v_in_k=True)
    if call.v_in_k:
        log.notes.append(f"MLA: v is the first {call.tensors['v'].shape[-1]} columns of k")
    return call


def _rows_first(name: str, q: np.ndarray, layout: str | None) -> np.ndarray:
    """A decode has more heads than rows, so here the longest axis is not taken for the sequence."""
    if q.ndim <= 1:
        raise BadInput(f"{name} has {q.size} values and no shape: give it as in --shape {name}=4x8x128")
    return q.transpose([layout.index(axis) for axis in "bshd"]) if layout and q.ndim == len(layout) == 4 else q


def _log_layouts(call: PagedCall, log: Log) -> None:
    chosen, *others = call.pools
    flags = " or ".join(f"--layout kv={pools.layout}" for pools in others)
    if others or chosen.layout != LOGICAL:
        log.notes.append(f"the cache is taken as {chosen.axes}" + (f". Its shape also fits {flags}" if others else ""))
    for pools in others:
        hints = replace(log.hints, layouts={**log.hints.layouts, "kv": pools.layout})
        log.offer(f"the cache is stored as {pools.axes}", f"--layout kv={pools.layout}", hints)


def _v_repeats_k(call: PagedCall) -> bool:
    """Most formats save MLA's V, which is a view of K, as a copy."""
    k = call.tensors["k"]
    v = call.tensors["v"]
    if k.shape[2] > 1 or v.shape[-1] >= k.shape[-1]:
        return False
    pages = infer_problem(call.tensors).used_slots.pages
    blocks = (pages[some] for some in page_blocks(k, pages))
    return len(pages) > 0 and all(k[some, ..., : v.shape[-1]].tobytes() == v[some].tobytes() for some in blocks)
