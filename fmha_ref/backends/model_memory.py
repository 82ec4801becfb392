"""The memory in which the model computes, with its inputs in place. It costs no more than the selection needs.

In [batch, row, head, column] order each row of one head lies on a page of its own. So under a selection, a tensor that
the kernel addresses without any fault is laid out heads first. That changes no value that the kernel reads or writes.
"""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fmha_ref.atomics.layout import Role, dense_strides
from fmha_ref.atomics.space import WORD, align
from fmha_ref.backends.rows_read import stray_addresses, stray_rows
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_sums import KV_GRADIENTS
from fmha_ref.problem.sparse import MATRICES, sparse_copy
from fmha_ref.problem.tensors import Tensors
from fmha_ref.problem.untouched import SPARSE
from fmha_ref.tiles import host
from fmha_ref.tiles.audit import accesses, audit
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.memory import AttentionMemory


def memory_with_inputs(
    pipeline: Forward | Backward, case: Case, earlier: Tensors, threads: int = 1, by_head: bool = False
) -> AttentionMemory:
    """The memory of one pass. `earlier` has tensors that it reads in place of the case's, or beside them.

    With `by_head`, dK and dV will hold one head at a time.
    """
    memory = host.lay_out(pipeline, case.problem, case.placement, case.tensors)
    tensors = case.tensors | earlier
    drawn_rows = dict(case.drawn_rows)
    if drawn_rows:
        strayed = _stray_addressing(pipeline, case, memory)
        in_file = [name for name in case.in_file if tensors[name] is case.tensors[name]]
        if strayed and in_file:  # a stray read may reach a row that is still only in the file
            for name, rows in stray_rows(pipeline, memory, case.selection.slices(case.problem), in_file).items():
                if len(rows):
                    drawn_rows[name] = np.union1d(drawn_rows[name], rows)
                    tensors[name] = sparse_copy(name, case.in_file[name], drawn_rows[name])
        if case.selection.heads is not None:
            memory = _heads_first(pipeline, case, memory, strayed, MATRICES)
    elif by_head:
        memory = _heads_first(pipeline, case, memory, _stray_addressing(pipeline, case, memory), KV_GRADIENTS)
    elif case.selection.whole:
        _use_large_pages(memory)
    host.upload(memory, tensors, drawn_rows, threads, share=True, pages=case.pages_to_copy)
    return memory


def _use_large_pages(memory: AttentionMemory) -> None:
    """For outputs that will be written all over. numpy asks for large pages, which spares most page faults."""
    for tensor in memory.tensors.values():
        allocation = tensor.allocation
        is_full = tensor.gapless and tensor.layout.role is not Role.INPUT and tensor.layout.extent("split") == 1
        if is_full and allocation.size >= SPARSE and not allocation.fill:
            allocation.use(np.zeros(align(allocation.size, WORD), np.uint8))


def _stray_addressing(pipeline: Forward | Backward, case: Case, memory: AttentionMemory) -> dict[str, list[object]]:
    """For each tensor in which some access misses its element or leaves its head: how the kernel forms addresses."""
    addressing = defaultdict(list)
    strayed = set()
    for access in accesses(launches_of(pipeline), memory, case.selection.slices(case.problem)):
        view = access.view
        name = view.tensor.name
        addressing[name].append((view.base, view.skip, view.stride, view.bound))
        if name not in strayed and (view.clean_rows < view.matrix.rows or any(map(len, stray_addresses(access)))):
            strayed.add(name)
    return {name: list(addressing[name]) for name in strayed}


def _heads_first(
    pipeline: Forward | Backward,
    case: Case,
    memory: AttentionMemory,
    strayed: dict[str, list[object]],
    names: Collection[str],
) -> AttentionMemory:
    """The same allocations, with other strides in as many of these tensors as can have them."""
    if pipeline.host_change:
        return memory
    if case.selection.rows is None and audit(launches_of(pipeline), memory, case.selection.slices(case.problem)).faults:
        return memory  # the report quotes the values of this run
    places = {}
    for name, tensor in memory.tensors.items():
        layout = tensor.layout
        is_plain = not (layout.scratch or layout.swizzle or layout.packed or layout.column_major or layout.overlaps)
        holds_all = math.prod(layout.shape) * tensor.itemsize <= tensor.allocation.size
        if name in names and name not in strayed and is_plain and holds_all and host.is_apart(memory, name):
            strides = dense_strides(layout.axes, layout.shape, host.HEADS_FIRST)
            places[name] = replace(case.placement[name], strides=strides, size=tensor.allocation.size)
    while places:
        placement = replace(case.placement, tensors={**case.placement.tensors, **places})
        other = host.lay_out(pipeline, case.problem, placement, case.tensors)
        now_strayed = _stray_addressing(pipeline, case, other)
        if now_strayed == strayed:
            return other
        kept = {name: place for name, place in places.items() if name not in now_strayed}
        places = kept if len(kept) < len(places) else {}
    return memory
