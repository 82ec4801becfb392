"""Giving a case tensors of its own, in place of a caller's arrays or a mapped file. A selection keeps only its part."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.backends.rows_read import pages_read, rows_read
from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.blocks import array_blocks
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import check_fit
from fmha_ref.problem.pools import existing_pages, pool_names, sparse_pool
from fmha_ref.problem.sparse import MATRICES, is_small_part, own_rows, sparse_copy
from fmha_ref.problem.tensors import Tensors, is_pool, logical_shapes
from fmha_ref.problem.untouched import drop_file_pages, is_mapped
from fmha_ref.tiles.threads import copy_into, in_blocks, thread_count

_BLOCKS_MAPPED = 64  # of a file at once. They count as memory until they are dropped


def with_own_inputs(case: Case, backend: str | None, settings: Settings) -> Case:
    """A case that no later change to the caller's arrays reaches. With a backend, it is for one run on that."""
    drawn_rows = {}
    if backend in ("model", "emulator", "float64") and is_small_part(case.problem, case.selection):
        drawn_rows = rows_read(None if backend == "float64" else kernel_of(case, settings.sources), case)
    threads = thread_count(settings.threads)
    if backend in ("model", "emulator"):
        case = with_pages_read(case, settings.sources)

    def copy(name: str, x: np.ndarray) -> np.ndarray:
        return sparse_copy(name, x, drawn_rows[name]) if name in drawn_rows else _own_copy(x, threads)

    return replace(_with_copies(case, copy, threads), drawn_rows=drawn_rows)


def with_lent_pools(case: Case, backend: str, settings: Settings) -> Case | None:
    """As `with_own_inputs`, but large pools stay the caller's; see `PackedPools`. None if that does not apply."""
    if backend not in ("model", "float64") or existing_pages(case.problem, case.held_pages) is None:
        return None
    if backend == "model":
        case = with_pages_read(case, settings.sources)
    threads = thread_count(settings.threads)
    own = {name: _own_copy(x, threads) for name, x in case.tensors.items() if not is_pool(case.problem, name)}
    return replace(case, tensors=case.tensors | own, held_pages=case.pages_to_copy, fetch_pages=None)


def with_pages_read(case: Case, sources: Sources | None = None) -> Case:
    """The case with every page of a large pool that its kernel strays into, if the pool's source is still at hand."""
    is_settled = case.held_pages is not None and not case.fetch_pages
    if is_settled or not case.kernel or existing_pages(case.problem) is None:
        return case
    try:
        strays = pages_read(kernel_of(case, sources), case)
    except FmhaError:  # the run reports it, or has a kernel that needs no model
        return case
    pages = existing_pages(case.problem, strays=strays, pools=case.pools, fetch=case.fetch_pages)
    return replace(case, held_pages=pages, fetch_pages=None)


def _with_copies(case: Case, copy: Callable[[str, np.ndarray], np.ndarray], threads: int) -> Case:
    """Of a large pool only the pages that exist are copied. The case itself makes MLA's V, a view of K."""
    problem = case.problem
    pages = case.pages_to_copy
    tensors = {}
    for name, x in case.tensors.items():
        if name in pool_names(problem) and pages is not None:
            tensors[name] = sparse_pool(x, pages, partial(in_blocks, threads=threads))
        elif name in pool_names(problem) or not is_pool(problem, name):
            tensors[name] = copy(name, x)
    return replace(case, tensors=tensors, held_pages=pages, fetch_pages=None)


def _own_copy(x: np.ndarray, threads: int) -> np.ndarray:
    """A copy with its axes in the same order, in which a broadcast axis stays broadcast."""
    stored = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
    copy = copy_into(np.empty_like(stored), stored, threads)
    return copy if stored.shape == x.shape else np.broadcast_to(copy, x.shape)


def read_whole(case: Case, threads: int) -> Case:
    """The case, with all that it has mapped of a file read into memory."""
    mapped = {name: x for name, x in case.tensors.items() if is_mapped(x)}
    check_fit(sum(x.nbytes for name, x in mapped.items() if not is_pool(case.problem, name)))
    if any(name in mapped for name in pool_names(case.problem)):
        case = _with_copies(case, lambda _, x: _read(x, threads), threads)
    else:
        case = replace(case, tensors=case.tensors | {name: _read(x, threads) for name, x in mapped.items()})
    return replace(case, per_head={name: _read(x, threads) for name, x in case.per_head.items()})


def without_file(case: Case, threads: int) -> Case:
    """As `read_whole`, for a case that may outlive its file. Its other readings are made at once, too."""
    if case.fetch_pages or any(map(is_mapped, case.pools)):
        case = with_pages_read(case)
    readings = case.other_readings
    if any(map(is_mapped, case.tensors.values())):
        readings = tuple(each._replace(read=_read_now(each.read, threads)) for each in readings)
    return replace(read_whole(case, threads), other_readings=readings, fetch_pages=None)


def _read_now(read: Callable[[], Case], threads: int) -> Callable[[], Case]:
    outcome: Future[Case] = Future()
    try:
        outcome.set_result(read_whole(read(), threads))
    except FmhaError as error:  # it counts only if that reading is tried
        outcome.set_exception(error)
    return outcome.result


def read_selection(case: Case, threads: int) -> Case:
    """As `read_whole`. But if the case chooses a small part, only the chosen heads are read."""
    problem = case.problem
    if problem.paging:
        return read_whole(with_pages_read(case), threads)
    if not (is_mapped(case.tensors["q"]) and is_small_part(problem, case.selection)):
        return read_whole(case, threads)
    heads = case.selection.slices(problem)

    def chosen_part(tensors: Tensors) -> Tensors:
        return {
            name: sparse_copy(name, x, own_rows(problem, name, x.shape, heads))
            if name in MATRICES
            else _read(x, threads)
            for name, x in tensors.items()
        }

    shapes = logical_shapes(problem)
    read = [name for name in (*case.inputs, "o") if name in MATRICES]
    return replace(
        case,
        tensors=chosen_part(case.tensors),
        per_head=chosen_part(case.per_head),
        drawn_rows={name: own_rows(problem, name, shapes[name], heads) for name in read},
        in_file={name: case.tensors[name] for name in read if name in case.tensors},
    )


def _read(x: np.ndarray, threads: int) -> np.ndarray:
    if not is_mapped(x):
        return x
    copy = np.empty_like(x)
    blocks = array_blocks(x.shape)
    for start in range(0, len(blocks), _BLOCKS_MAPPED):
        in_blocks(lambda block: np.copyto(copy[block], x[block]), blocks[start : start + _BLOCKS_MAPPED], threads)
        drop_file_pages(x)
    return copy
