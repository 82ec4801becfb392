"""How CK's paged kernels get from a key to its address. All else in them is as in `qr`, `qr_async` and split-KV.

Split-KV and paged prefill point a buffer at one page, which holds the whole key tile.
Batch prefill gathers: each lane looks up the page of its own key, and adds that page's offset to the pool's address.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.atomics.guards import U32
from fmha_ref.atomics.layout import Layout
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.problem.paging import VECTOR_BYTES
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.operand import Displacement
from fmha_ref.tiles.pages import KeyAddresses, PagedHead
from fmha_ref.tiles.pool import Pool, vectorised_pool
from fmha_ref.tiles.work import WorkRow


def with_pages(kernel: Forward, problem: Problem, instance: ForwardInstance) -> Forward:
    """Turn the model of a kernel into one that reads K and V through the table."""
    walk = _gather if instance.cache else _page_by_page
    guards = dict(kernel.guards["forward"])
    for name in "kv":
        guards[name] = replace(guards[name], pages=partial(walk, instance, name), spare_columns=0)
    kernel = replace(kernel, guards={**kernel.guards, "forward": guards})
    if instance.cache and instance.cache.layout == "vectorized":
        kernel = replace(kernel, layouts=tuple(_vectorized(problem, layout) for layout in kernel.layouts))
    if _first_key_matters(problem, instance):
        return replace(kernel, displacements={"forward": dict.fromkeys("kv", _from_first_key)})
    return kernel


def _vectorized(problem: Problem, layout: Layout) -> Layout:
    """K keeps 16 bytes of a key's columns together, and V 16 bytes of a column's keys."""
    width = VECTOR_BYTES // layout.dtype.itemsize
    if layout.name == "k":
        order = ("page", "head", "column_group", "slot", "column")
        return vectorised_pool(problem, "k", layout.dtype, "column", width, order)
    if layout.name == "v":
        order = ("page", "head", "slot_group", "column", "slot")
        return vectorised_pool(problem, "v", layout.dtype, "slot", width, order)
    return layout


def _first_key_matters(problem: Problem, instance: ForwardInstance) -> bool:
    """Whether a key's address depends on where the walk began. Otherwise all workgroups share what they load."""
    if instance.cache:
        return instance.release.misses_window_pages and problem.windowed
    paging = problem.paging
    assert paging
    return not all(paging.holds(paging.own_pages(*each)).all() for each in enumerate(problem.seqlens_k))


def _from_first_key(sequence: Sequence, work: WorkRow) -> Displacement:
    return Displacement(origin=work.k_start)


def _page_by_page(instance: ForwardInstance, name: str, head: PagedHead, keys: np.ndarray) -> KeyAddresses:
    """Only V's keys are tested against the length. The scores of K's others are replaced by the mask."""
    pool = head.pool
    page_size = pool.paging.page_size
    entries, slots = np.divmod(keys, page_size)
    pages = head.pages(entries)
    offsets = pool.offsets(pages, slots, head.kv_head)

    # After its first load it takes a negative page for the end of the table, and points the buffer at address 0.
    first_load = instance.bn0 if name == "k" else instance.bk1
    is_null = (pages < 0) & (keys >= head.origin + first_load)
    if is_null.any():
        offsets[is_null] = pool.offsets(0, slots[is_null], 0) - pool.allocation.base

    # The buffer keeps the bound of the page in which the walk began.
    loaded = slots < head.sequence.seqlen_k - head.origin // page_size * page_size
    if name == "k":
        return KeyAddresses(entries, offsets, loaded)
    fails_test = keys >= head.sequence.seqlen_k
    if instance.release.skips_failed_loads:
        return KeyAddresses(entries, offsets, loaded & ~fails_test)
    return KeyAddresses(entries, offsets, loaded, zeroed=fails_test)


def _gather(instance: ForwardInstance, name: str, head: PagedHead, keys: np.ndarray) -> KeyAddresses:
    """Neither a key nor a column is tested, so a whole tile is loaded unless the buffer's bound stops it."""
    assert instance.cache
    release = instance.release
    pool = head.pool
    page_size = pool.paging.page_size
    if release.misses_window_pages:
        keys = keys - head.origin
    entries, slots = np.divmod(keys, page_size)
    if release.bounds_table_reads:
        read = entries = np.minimum(entries, pool.paging.entries(head.sequence.seqlen_k) - 1)
    else:  # The pages of V are looked up one step of P V ahead.
        read = np.concatenate([entries, (keys + instance.bk1) // page_size]) if name == "v" else entries
    pages = head.pages(entries)

    # `room` is what the buffer's bound leaves after each key's address, in bytes.
    offsets = pool.offsets(pages, slots, head.kv_head)
    if instance.cache.global_loads:
        room = np.full_like(offsets, U32)
    elif release.page_offsets != "int32" and page_size >= instance.bn0:  # The buffer is one page.
        room = pool.offsets(1, 0, 0) - pool.offsets(0, slots, 0)
    else:  # The buffer is the whole pool. Its bound and a lane's offset in it both have 32 bits.
        in_buffer = pool.offsets(pages, slots, 0) % U32
        offsets = pool.offsets(0, 0, head.kv_head) + in_buffer
        room = _extent(pool) % U32 - in_buffer
    width = instance.bk0max if name == "k" else instance.bn1
    columns = pool.offsets_of_columns(np.arange(width)).searchsorted(room)
    return KeyAddresses(read, offsets, columns > 0, columns=columns)


def _extent(pool: Pool) -> int:
    """The bytes from a head's first element in the pool to the end of its last."""
    last_row = pool.offsets(pool.paging.pages - 1, pool.paging.page_size - 1, 0)
    return int(last_row + pool.column_offsets[-1] + pool.itemsize)
