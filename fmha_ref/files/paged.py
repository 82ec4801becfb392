"""From a paged call as a library takes it, to the tensors that `infer_problem` takes. Dumps and Python both use it.

Nothing here reads more of a large pool than the pages of the sequences, and a few that faulty kernels stray into.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.files import page_tables, paged_names
from fmha_ref.files.page_tables import PageTable
from fmha_ref.files.pool_layouts import Pools, Stated, StoredPool, readings
from fmha_ref.problem.blocks import BLOCK_ELEMENTS, spans
from fmha_ref.problem.case import infer_problem
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.pools import likely_strays, nonzero_pages, usual_pages
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES, Tensors, logical_shapes
from fmha_ref.problem.untouched import drop_file_pages, untouched_zeros

POOL_NAMES = ("k", "v", "kv", *paged_names.CACHES)
_CONSUMED = {*POOL_NAMES, *paged_names.QUERIES, *page_tables.NAMES, "held_pages", "kv_descale"}
_MAX_POOL_BYTES = 2**44  # of address space

Retype = Callable[[np.ndarray], np.ndarray]


@dataclass(frozen=True)
class PagedCall:
    """A paged call in logical form."""

    tensors: Tensors  # K and V are views of the user's own arrays where strides can express their layout
    v_in_k: bool
    held_pages: np.ndarray | None  # as in `Case`
    packed_entries: int | None  # of a packed table that the caller has padded
    pools: Sequence[Pools]  # how they were read, and then the other ways that fit
    is_decode: bool  # q was [batch, heads, dim]

    @property
    def notes(self) -> tuple[str, ...]:
        """What the user should know of the conversion."""
        if not self.pools[0].layout.endswith("x"):
            return ()
        return ("the cache is vectorised. The kernel gets its values in the layout of the instance that is named",)

    def placed(self, placement: Placement, tensors: Tensors) -> Placement:
        """The placement with the strides of these tensors and the size of the table, where it states none."""
        if self.packed_entries and "kv_page_indices" not in placement.tensors:
            table = Place(size=self.packed_entries * np.dtype(np.int32).itemsize)
            placement = replace(placement, tensors={**placement.tensors, "kv_page_indices": table})
        return placement.with_strides_of({name: x for name, x in tensors.items() if name != "v" or not self.v_in_k})


def paged_call(given: Tensors, stated: Stated, retype: Retype | None = None) -> PagedCall:
    """`given` has the names of `paged_names`. `retype` turns some pages of a pool that was widened into q's type."""
    k, v = _stored_pools(given)
    q, hdim_nope = _query(given)
    is_decode = q.ndim == 3 and "cu_seqlens_q" not in given
    if is_decode:
        q = q[:, None]
    if q.ndim not in (3, 4) or not q.shape[-1]:
        raise BadInput(f"q has shape {list(q.shape)}; it must be [batch, seqlen, heads, dim] or [batch, heads, dim]")
    batch = given["cu_seqlens_q"].size - 1 if "cu_seqlens_q" in given else len(q)
    if batch < 1:
        raise BadInput("q has no sequence; there must be at least 1")
    table = page_tables.page_table(given, batch)
    _check_types(q, {name: given[name] for name in POOL_NAMES if name in given}, retype)

    pools = _likeliest(readings(k, v, q, stated), q, table, stated)
    parts = _parts(pools[0], given, stated, "block_table" in given)
    cached = pools[0].k.shape[0]
    if not {"block_table", "kv_indptr", "cache_batch_idx"} & given.keys() and cached < batch:
        raise BadInput(f"q has {batch} sequences, but the cache has only {cached}")
    held = _held_pages(given, stated, parts["k"][0])
    tensors = {name: x for name, x in given.items() if name not in _CONSUMED} | _descales(given)
    tensors |= {name: _pool(columns, q.dtype, stated.pool_pages) for name, columns in parts.items()}
    v_in_k = "v" not in parts
    if v_in_k:
        tensors["v"] = tensors["k"][..., : _mla_hdim_v(tensors["k"], hdim_nope, stated)]
    tensors |= {"q": q, "block_table": table.table, "seqlens_k": table.seqlens_k(tensors["k"].shape[1])}
    problem = infer_problem(tensors, v_in_k=v_in_k or None)
    _check_stated(problem, stated)

    copied = [name for name, columns in parts.items() if not _is_viewed(columns, q.dtype, stated.pool_pages)]
    pages = held
    if held is not None:
        _check_held(problem, held)
    elif copied and (own := usual_pages(problem)) is not None:
        strays = likely_strays(problem)
        in_use = [nonzero_pages(part.by_page, strays) for columns in parts.values() for part in columns]
        pages = np.unique(np.concatenate([own, *in_use]))
    for name in copied:
        _copy(tensors[name], parts[name], pages, held is not None, retype or np.asarray)
    assert problem.paging
    return PagedCall(tensors, problem.paging.v_in_k, pages, _padded(given), pools, is_decode)


def with_row_axis(problem: Problem, name: str, x: np.ndarray) -> np.ndarray:
    """An output of a paged call in its logical shape. A decode's may lack the rows, and vLLM merges O's heads."""
    shape = logical_shapes(problem).get(name)
    if not problem.paging or shape is None:
        return x
    is_decode = not problem.varlen and problem.max_seqlen_q == 1
    forms = [(problem.batch, problem.heads, *shape[3:])] if is_decode else []
    if name == "o":
        forms.append((int(np.prod(shape[:-2])), problem.heads * problem.hdim_v))
    return x.reshape(shape) if x.shape in forms else x


def _stored_pools(given: Tensors) -> tuple[np.ndarray, np.ndarray | None]:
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


def _query(given: Tensors) -> tuple[np.ndarray, int | None]:
    """Q, and if it came in MLA's two parts the width of the first. flash-attention calls those qv and q."""
    if "qv" in given:
        names = ["qv", "q"]
    elif "q_pe" in given or "q_nope" in given:
        names = ["q_nope" if "q_nope" in given else "q", "q_pe"]
    else:
        return given["q"], None
    unused = sorted(given.keys() & {"q", *paged_names.QUERIES} - set(names))
    if not given.keys() >= set(names) or unused:
        raise BadInput("MLA's queries are q alone, or q_nope with q_pe, or q with qv: give just one of these")
    nope, rope = (given[name] for name in names)
    if nope.shape[:-1] != rope.shape[:-1] or nope.dtype != rope.dtype or not nope.ndim:
        shapes = " and ".join(f"{name} is {given[name].dtype} {list(given[name].shape)}" for name in names)
        raise BadInput(f"{shapes}; they may differ only in their last axis")
    return np.concatenate([nope, rope], axis=-1), nope.shape[-1]


def check_cache_type(q: np.ndarray, pools: Tensors) -> None:
    """A problem has one type for q, k and v."""
    for name, x in pools.items():
        if x.itemsize == 1 < q.itemsize:
            raise NotModelled(f"{name} is {x.dtype} and q is {q.dtype}: an 8-bit cache with a wider q is not modelled")


def _check_types(q: np.ndarray, pools: Tensors, retype: Retype | None) -> None:
    check_cache_type(q, pools)
    for name, x in pools.items():
        if x.dtype != q.dtype and not retype:
            raise BadInput(f"{name} is {x.dtype}, and q is {q.dtype}; they must have one type")


def _likeliest(found: list[Pools], q: np.ndarray, table: PageTable, stated: Stated) -> list[Pools]:
    """A test that all fail drops none, so that its own message comes later."""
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


def _parts(pools: Pools, given: Tensors, stated: Stated, has_table: bool) -> dict[str, list[StoredPool]]:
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


def _is_viewed(columns: list[StoredPool], dtype: np.dtype, pool_pages: int | None) -> bool:
    first = columns[0]
    return len(columns) == 1 and not pool_pages and not first.order.endswith("x") and first.array.dtype == dtype


def _pool(columns: list[StoredPool], dtype: np.dtype, pool_pages: int | None) -> np.ndarray:
    """A view of the user's array if there can be one, and otherwise zeros for `_copy` to fill."""
    first = columns[0]
    if _is_viewed(columns, dtype, pool_pages):
        return first.by_page
    shape = (pool_pages or first.shape[0], *first.shape[1:3], sum(part.shape[3] for part in columns))
    if np.prod(shape, dtype=float) * dtype.itemsize > _MAX_POOL_BYTES:
        raise BadInput(f"a pool of {list(shape)} is over the limit of {_MAX_POOL_BYTES // 2**40} TiB")
    return untouched_zeros(shape, dtype)


def _copy(
    pool: np.ndarray, columns: list[StoredPool], pages: np.ndarray | None, is_compact: bool, retype: Retype
) -> None:
    """Fill these pages, or all. Compact arrays hold only them, in order."""
    pages = np.arange(len(pool)) if pages is None else pages
    start = 0
    for part in columns:
        target = pool[..., start : start + part.shape[3]]
        source = part.by_page
        for some in spans(0, len(pages), max(BLOCK_ELEMENTS // max(pool[0].size, 1), 1)):
            values = retype(source[some if is_compact else pages[some]])
            target[pages[some]] = values.reshape(len(values), *part.shape[1:])
            drop_file_pages(source)
        start += part.shape[3]


def _held_pages(given: Tensors, stated: Stated, k: StoredPool) -> np.ndarray | None:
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


def _check_held(problem: Problem, held: np.ndarray) -> None:
    missing = np.setdiff1d(problem.used_slots.pages, held)
    if len(missing):
        raise BadInput(f"block_table gives a sequence page {missing[0]}, which is not among held_pages")


def _mla_hdim_v(k: np.ndarray, hdim_nope: int | None, stated: Stated) -> int:
    usual = MLA_SHAPE["hdim_v"] if k.shape[-1] == MLA_SHAPE["hdim"] else None
    hdim_v = hdim_nope or stated.hdim_v or usual
    if hdim_v is None:
        raise BadInput("there is no v. If it is the first columns of k, as in MLA, give their number as hdim_v")
    if hdim_v > k.shape[-1]:
        raise BadInput(f"hdim_v is {hdim_v}, but v is the first columns of k, which has {k.shape[-1]}")
    return hdim_v


def _check_stated(problem: Problem, stated: Stated) -> None:
    assert problem.paging
    found = {"page_size": problem.paging.page_size, "kv_heads": problem.kv_heads, "hdim_v": problem.hdim_v}
    for name, count in found.items():
        if getattr(stated, name) not in (None, count):
            raise BadInput(f"{name} is {getattr(stated, name)}, but the shape of the cache gives {count}")


def _descales(given: Tensors) -> Tensors:
    """MLA has one scale for K and V."""
    scales = {name: given[name] for name in (*DESCALES, "kv_descale") if name in given}
    for name, x in scales.items():
        if x.dtype.kind in "OUSc":
            raise BadInput(f"{name} is {x.dtype}; it must be a number")
        if x.size != 1:
            raise NotModelled(f"{name} has shape {list(x.shape)}: a scale for each head or token is not modelled")
    if "kv_descale" in scales:
        if scales.keys() & {"k_descale", "v_descale"}:
            raise BadInput("kv_descale stands for k_descale and v_descale, so it cannot be given with them")
        scales |= dict.fromkeys(("k_descale", "v_descale"), scales.pop("kv_descale"))
    return {name: x.reshape(1).astype(np.float32) for name, x in scales.items()}


def _padded(given: Tensors) -> int | None:
    """Callers pad kv_page_indices, so that a kernel which reads past the last sequence stays in the allocation."""
    if "kv_page_indices" not in given or len(given["kv_page_indices"]) == given["kv_indptr"][-1]:
        return None
    return len(given["kv_page_indices"]) - int(given["kv_indptr"][0])
