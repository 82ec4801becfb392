"""Which rows of its inputs a kernel's model reads, so that a large problem needs values nowhere else."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.view import Box
from fmha_ref.backends.interface import CaseLike
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.pools import existing_pages, pool_names
from fmha_ref.problem.sparse import own_rows
from fmha_ref.problem.tensors import Tensors, input_names, logical_shapes
from fmha_ref.tiles import host
from fmha_ref.tiles.audit import accesses, paged_loads
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.findings import Access
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.memory import AttentionMemory

_MATRICES = ("q", "k", "v", "o", "do", "bias")
_WORTH_IT = 2**22  # elements, below which a tensor is made whole
_AT_ONCE = 2**20  # addresses


def rows_read(kernel: Kernel | None, case: CaseLike) -> Tensors:
    """`Case.drawn_rows`: the rows of the chosen heads, and any other that one of their reads strays into.

    Small inputs are left out, and so are those that a layout permutes, packs or overlaps. float64 attention has no
    kernel, and reads only the chosen heads.
    """
    problem = case.problem
    shapes = logical_shapes(problem)
    large = {name for name in _MATRICES if math.prod(shapes[name]) >= _WORTH_IT}
    reads_all = case.selection.batches is case.selection.heads is None and "padded_varlen" not in problem.features
    if not large or reads_all or problem.paging:
        return {}
    heads = case.selection.slices(problem)
    large &= set(input_names(problem, "backward" if case.pass_ == "both" else case.pass_))
    found = {name: [own_rows(problem, name, shapes[name], heads)] for name in large}
    for pass_kernel in kernel.passes.values() if kernel else ():
        memory = host.lay_out(pass_kernel.pipeline, problem, case.placement, {})
        for name, rows in stray_rows(pass_kernel.pipeline, memory, heads, large).items():
            layout = memory[name].layout
            if layout.swizzle or layout.packed or layout.overlaps:
                large.discard(name)
            found[name].append(rows)
    return {name: np.unique(np.concatenate(rows)) for name, rows in found.items() if name in large}


def pages_read(kernel: Kernel | None, case: CaseLike) -> np.ndarray | None:
    """`Case.held_pages`: the sequences' own pages, and any other that a read of the kernel strays into."""
    problem = case.problem
    own = existing_pages(problem)
    if own is None or kernel is None or kernel.unmodelled or not kernel.knows_addresses:
        return own
    memory = host.lay_out(kernel.forward, problem, case.placement, {})
    selection = case.selection
    if all(memory[name].layout.stride("head") < memory[name].layout.stride("page") for name in pool_names(problem)):
        heads = selection.chosen_heads(problem)  # Those between the first and the last land in the same pages.
        selection = replace(selection, heads=(heads[0], heads[-1]))
    loads = paged_loads(launches_of(kernel.forward), memory, selection.slices(problem))
    return existing_pages(problem, strays=np.concatenate([own, *(each.pages() for each in loads)]))


def stray_rows(
    pipeline: Forward | Backward, memory: AttentionMemory, heads: list[Head], names: Iterable[str]
) -> Tensors:
    """For those of these tensors that are inputs of the pass, the rows in which a stray read of these heads lands."""
    inputs = [name for name in names if name in memory and memory[name].layout.role is Role.INPUT]
    found = {name: [np.zeros(0, np.int64)] for name in inputs}
    for access in accesses(launches_of(pipeline), memory, heads):
        for addresses in () if access.writing else stray_addresses(access):
            for name in inputs:
                found[name].append(_rows_at(memory[name], addresses))
    return {name: np.concatenate(rows) for name, rows in found.items()}


def stray_addresses(access: Access) -> Iterator[np.ndarray]:
    """The addresses that are read or written outside the rectangle which is known to be right."""
    view = access.view
    boxes = access.boxes[access.boxes[:, 1] > access.boxes[:, 0]]
    if not len(boxes):
        return
    top, _, left, _ = boxes.min(0).tolist()
    _, bottom, _, right = boxes.max(0).tolist()
    clean = min(max(view.clean_rows, top), bottom) if top >= 0 else top
    for part in (Box(top, clean, max(view.matrix.columns, left), right), Box(clean, bottom, left, right)):
        if part.empty or view.tested_off(part):
            continue
        step = max(_AT_ONCE // part.shape[1], 1)
        for row in range(part.top, part.bottom, step):
            rows = part._replace(top=row, bottom=min(row + step, part.bottom))
            addresses, _, lands = view.resolve(rows, access.writing)
            yield addresses[lands]


def _rows_at(tensor: Tensor, addresses: np.ndarray) -> np.ndarray:
    """Rows between sequences count too."""
    layout = tensor.layout
    held, index = Tensor.locate(tensor, addresses[tensor.allocation.holds(addresses)])
    return np.unique(np.ravel_multi_index([index[axis][held] for axis in layout.axes[:-1]], layout.shape[:-1]))
