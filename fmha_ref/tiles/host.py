"""What the caller does around a launch: lay tensors out, copy inputs in, and read results back."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import DTypeLike

from fmha_ref.arith.casts import Cast, Rounding, widen
from fmha_ref.arith.formats import format_of
from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.atomics.space import SPACING, WORD
from fmha_ref.atomics.view import Box
from fmha_ref.mx.blocks import pack_e2m1
from fmha_ref.problem.blocks import ArrayBlock, array_blocks
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.head_batch import HeadBatch, head_blocks
from fmha_ref.problem.head_sums import KV_GRADIENTS, sum_to_shape
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.pools import copy_pages
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.sparse import MATRICES, sparse_zeros
from fmha_ref.problem.tensors import DESCALES, Tensors, axes_of, ceil_div, head_of, logical_shapes, row_index
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.grouped_heads import kernel_place
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.operand import RAW, Operand
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE, PageTable, Pool
from fmha_ref.tiles.tensors import AttentionTensor
from fmha_ref.tiles.threads import copy_into, in_blocks

HEADS_FIRST = ("batch", "head", "split", "row", "column")
_SUMMED = (*KV_GRADIENTS, "dbias")  # the kernel writes these for every batch and query head; the host adds them up
_SHAPED_LIKE = {"o_acc": "o", "lse_acc": "lse", "l_acc": "lse"}


def layout_of(
    problem: Problem,
    name: str,
    dtype: DTypeLike,
    role: Role,
    order: Sequence[str] | None = None,
    *,
    splits: int = 0,
    scratch: bool = False,
    column_major: bool = False,
    packed: bool = False,
    swizzle: Swizzle | None = None,
) -> Layout:
    """A tensor without gaps, its axes in `order` or else in the logical one. With `splits` it has that axis too."""
    like = _SHAPED_LIKE.get(name, name)
    axes = ("value",) if name in DESCALES else axes_of(problem, like)
    extents = dict(zip(axes, logical_shapes(problem)[like], strict=True))
    if name in _SUMMED:
        extents["head"] = problem.heads
        if "batch" in extents:
            extents["batch"] = problem.batch
    if splits:
        extents = {"split": splits, **extents}
    if packed:
        inner = "row" if column_major else "column"
        extents[inner] = ceil_div(extents[inner], 2)
    axes = tuple(extents)
    shape = tuple(extents.values())
    return Layout(
        name,
        np.dtype(dtype),
        role,
        axes,
        shape,
        dense_strides(axes, shape, order),
        column_major=column_major,
        swizzle=swizzle,
        scratch=scratch,
        may_be_short=name in KV_GRADIENTS and problem.group > 1,  # a caller may allocate only the KV heads
        packed=packed,
    )


def lay_out(
    kernel: Pipeline, problem: Problem, placement: Placement, tensors: Mapping[str, np.ndarray]
) -> AttentionMemory:
    """The kernel's tensors at their addresses, and any bystander: an array with a place but no part in attention."""
    if kernel.host_change:
        problem = kernel.host_change.seen
        placement = for_copies(placement, *kernel.host_change)
    if not kernel.knows_addresses:
        placement = Placement(fill=placement.fill)
    shapes = logical_shapes(problem)
    layouts = {layout.name: layout for layout in kernel.layouts}
    _check_table(placement, layouts)
    for name in placement.tensors:
        if name in tensors and name not in layouts and name not in shapes:
            layouts[name] = _bystander(name, tensors[name])
    places = {}
    for name, layout in layouts.items():
        place = kernel_place(problem, placement, name)
        if name == "dbias" and layout.shape != shapes[name]:
            place = replace(place, strides=None)  # they are those of the host's sum, not the kernel's
        if layout.swizzle and place.strides is not None and name != "dq_acc":
            raise BadInput(f"this kernel reads {name} in a layout of its own, so it takes no strides")
        if place.after in shapes and place.after not in layouts:
            place = replace(place, after=None)  # it follows a tensor of the other pass
        places[name] = place
    return AttentionMemory(problem, list(layouts.values()), replace(placement, tensors=places))


def _check_table(placement: Placement, names: Collection[str]) -> None:
    """Refuse a place for the table in a form that the kernel does not read. A padded packed table has a size anyway."""
    for read, other in ((TABLE, PACKED_TABLE), (PACKED_TABLE, TABLE)):
        place = replace(placement[other], size=None) if other == PACKED_TABLE else placement[other]
        if read in names and place != Place():
            raise BadInput(f"memory places {other}, but this kernel reads its table as {read}")


def _bystander(name: str, array: np.ndarray) -> Layout:
    axes = tuple(f"axis {n}" for n in range(array.ndim))
    return Layout(name, array.dtype, Role.INPUT, axes, array.shape, dense_strides(axes, array.shape))


def placed_strides(kernel: Pipeline, problem: Problem, placement: Placement, name: str) -> dict[str, int]:
    """By axis, the strides that one of the kernel's tensors has in memory."""
    if kernel.host_change:
        placement = for_copies(placement, *kernel.host_change)
    layout = next(layout for layout in kernel.layouts if layout.name == name)
    given = kernel_place(problem, placement, name).strides
    strides = given if given and len(given) == len(layout.axes) else layout.strides
    return dict(zip(layout.axes, strides, strict=True))


def for_copies(placement: Placement, asked: Problem, seen: Problem) -> Placement:
    """The placement without the tensors whose head dim the host pads, since it makes new, contiguous ones."""
    copied = {name for name, hdim in _head_dims(asked).items() if hdim != _head_dims(seen)[name]}
    return replace(placement, tensors={name: x for name, x in placement.tensors.items() if name not in copied})


def _head_dims(problem: Problem) -> dict[str, int]:
    """The columns of each tensor that has a head dim."""
    like_q = dict.fromkeys(("q", "k", "dq", "dk", "dq_acc"), problem.hdim_q)
    return like_q | dict.fromkeys(("v", "v_scale", "o", "do", "dv"), problem.hdim_v)


def upload(
    memory: AttentionMemory,
    tensors: Mapping[str, np.ndarray],
    drawn_rows: Tensors | None = None,
    threads: int = 1,
    share: bool = False,
    pages: np.ndarray | None = None,
) -> None:
    """Copy each input into memory, padded, packed and permuted as its layout says. See `Case.drawn_rows`.

    Of a pool only `pages` are copied, if they are given.
    With `share`, an array that already lies as its tensor does is not copied, unless a stray write could reach it.
    """
    head_dims = _head_dims(memory.problem)
    for name, tensor in memory.tensors.items():
        layout = tensor.layout
        if layout.role is not Role.INPUT or isinstance(tensor, PageTable):
            continue
        values = tensors[name]
        if name in ("q", "k", "v") and memory.problem.dtype == "fp8" and values.dtype != tensor.dtype:
            raise BadInput(f"{name} is {values.dtype}, but this GPU's fp8 is {tensor.dtype}")
        needs_fill = isinstance(tensor, Pool) and pages is not None and tensor.allocation.fill
        if (
            share
            and not needs_fill
            and is_apart(memory, name)
            and (data := _bytes_as_laid_out(values, tensor)) is not None
        ):
            tensor.allocation.use(data)
            continue
        if isinstance(tensor, Pool):
            if values.shape[-1] != len(tensor.column_offsets):
                raise NotModelled(f"this host pads a head dim of {values.shape[-1]}, which it cannot do to a pool")
            own = np.arange(len(values)) if pages is None else pages
            copy_pages(tensor.array, values, own, partial(in_blocks, threads=threads))
            continue
        if drawn_rows and name in drawn_rows and not (layout.swizzle or layout.packed):
            index = row_index(values, drawn_rows[name])
            tensor.array[index] = np.pad(values[index], [(0, 0), (0, layout.shape[-1] - values.shape[-1])])
            continue
        if name in head_dims and values.shape[-1] < head_dims[name]:
            widths = [(0, 0)] * (values.ndim - 1) + [(0, head_dims[name] - values.shape[-1])]
            values = np.pad(values, widths, constant_values=1 if name == "v_scale" else 0)
        if layout.packed:
            values = pack_e2m1(values, layout.axes.index("row" if layout.column_major else "column"))
        if layout.swizzle:
            _write_swizzled(memory, name, values)
        elif layout.overlaps:
            _write_overlapping(tensor, values)
        else:
            copy_into(tensor.array, values, threads)


def is_apart(memory: AttentionMemory, name: str) -> bool:
    """Whether no other tensor lies so near that a stray access, even with a wrapped offset, gets from there to here."""
    own = memory[name].allocation
    return memory.space.touching(own.base - SPACING // 2, own.end + SPACING // 2) == [own]


def _bytes_as_laid_out(values: np.ndarray, tensor: AttentionTensor) -> np.ndarray | None:
    """The array's own bytes, if they are just what the tensor's allocation is to hold."""
    layout = tensor.layout
    if layout.swizzle or layout.packed or (values.dtype, values.shape) != (layout.dtype, layout.shape):
        return None
    if values.nbytes != tensor.allocation.size or values.nbytes % WORD or layout.overlaps:
        return None
    slowest_first = sorted(range(values.ndim), key=lambda axis: -layout.strides[axis])
    stored = values.transpose(slowest_first)
    if not (stored.flags.c_contiguous and stored.flags.writeable and stored.flags.aligned):
        return None
    return stored.reshape(-1).view(np.uint8)


def _write_swizzled(memory: AttentionMemory, name: str, values: np.ndarray) -> None:
    for sequence, head in Selection().slices(memory.problem):
        part = head_of(memory.problem, name, values, sequence, head)
        if part.size:
            Operand(name, RAW).view(memory, sequence, head).write(Box(0, len(part), 0, part.shape[1]), part)


def _write_overlapping(tensor: AttentionTensor, values: np.ndarray) -> None:
    """An axis along which both sides are broadcast is written once."""
    strides = zip(tensor.array.strides, values.strides, strict=True)
    distinct = tuple(slice(None) if any(pair) else slice(1) for pair in strides)
    tensor.array[distinct] = values[distinct]
    words = f"u{values.itemsize}"
    if not np.array_equal(tensor.array[distinct].view(words), values[distinct].view(words)):
        raise BadInput(f"the strides of {tensor.name} give one address to elements that differ")


def download(
    kernel: Pipeline,
    memory: AttentionMemory,
    heads: Selection | None = None,
    threads: int = 1,
    summed: Tensors | None = None,
) -> Tensors:
    """The logical outputs, and any bystander as the run left it.

    They are C-contiguous. With `heads` they are sparse instead, and the other heads may be left at zero.
    `summed` has any sums over heads that have been made already.
    """
    problem = memory.problem
    heads = heads or Selection()
    shapes = logical_shapes(problem)
    columns = _head_dims(kernel.host_change.asked if kernel.host_change else problem)  # the host cuts its padding off
    has_dq_acc = not (problem.deterministic or (kernel.host_change and kernel.host_change.asked.deterministic))
    outputs = {}
    for name, tensor in memory.tensors.items():
        layout = tensor.layout
        if summed and name in summed:
            values = summed[name]
        elif name == "dq_acc" and has_dq_acc:
            finish = kernel.float_cast.round if tensor.itemsize == 4 else widen
            values = _read_by_head(memory, name, shapes[name], heads, threads, finish)
        elif name in _SUMMED and layout.shape != shapes[name] and isinstance(kernel, Backward):
            # If the buffer is too short, the host reads past its end, just as the kernel wrote.
            parts = tensor.array if tensor.fits else _read_by_head(memory, name, layout.shape, heads, threads)
            values = _summed(kernel, problem, name, parts, heads, threads)
        elif (
            name == "dq_acc" or layout.scratch or (layout.role is Role.INPUT and name in (*shapes, TABLE, PACKED_TABLE))
        ):
            continue
        else:
            values = tensor.array
        if name in columns:
            values = values[..., : columns[name]]
        if not values.flags.c_contiguous and (heads.whole or name not in MATRICES):
            values = copy_into(np.empty(values.shape, values.dtype), values, threads)
        outputs[name] = values
    return outputs


def _summed(
    kernel: Backward, problem: Problem, name: str, parts: np.ndarray, heads: Selection, threads: int
) -> np.ndarray:
    """The host's sum of what the kernel wrote for each query head."""
    shape = logical_shapes(problem)[name]
    if heads.whole or name not in KV_GRADIENTS:
        return host_sum(parts, shape, kernel.group_lanes, kernel.dkv_cast, threads)
    sums = sparse_zeros(name, shape, parts.dtype)
    for sequence, first in {(sequence, head - head % problem.group) for sequence, head in heads.slices(problem)}:
        group = np.stack([head_of(problem, name, parts, sequence, first + n) for n in range(problem.group)])
        total = host_sum(group, (1, *group.shape[1:]), kernel.group_lanes, kernel.dkv_cast, threads)
        head_of(problem, name, sums, sequence, first)[...] = total[0]
    return sums


def cast_of_sums(dtype: np.dtype, kernels_cast: Cast) -> Cast:
    """The host rounds to nearest even, and gives the NaN of the kernel's cast if that does too."""
    return Cast(format_of(dtype), nan=kernels_cast.nan if kernels_cast.rounding is Rounding.NEAREST_EVEN else None)


def host_sum(parts: np.ndarray, shape: tuple[int, ...], lanes: int, cast: Cast, threads: int = 1) -> np.ndarray:
    """PyTorch's sum of the heads' parts. `cast` is the kernel's own."""
    to_type = cast_of_sums(parts.dtype, cast)
    sums = np.empty(shape, parts.dtype)

    def add_up(block: ArrayBlock) -> None:
        terms = []
        for span, whole, kept in zip(block, parts.shape, shape, strict=False):
            count = whole // max(kept, 1)
            terms.append(span if span is ... else slice(span.start * count, span.stop * count))
        sums[block] = to_type.encode(sum_to_shape(parts[tuple(terms)], sums[block].shape, lanes))

    in_blocks(add_up, array_blocks(shape), threads)
    return sums


def _read_by_head(
    memory: AttentionMemory,
    name: str,
    shape: tuple[int, ...],
    heads: Selection,
    threads: int,
    finish: Callable[[np.ndarray], np.ndarray] = np.asarray,
) -> np.ndarray:
    """What lies at each element's address, even beyond the allocation, in logical order and after `finish`."""
    problem = memory.problem
    dtype = finish(np.zeros(0, memory[name].dtype)).dtype
    values = np.zeros(shape, dtype) if heads.whole else sparse_zeros(name, shape, dtype)

    def read(block: tuple[HeadBatch, slice]) -> None:
        batch, rows = block
        columns = batch.sequence.seqlen_k if name == "dbias" else shape[-1]
        values[..., :columns][batch.index(name, shape, rows)] = finish(_gather(memory, name, batch, rows, columns))

    in_blocks(read, list(head_blocks(problem, heads.slices(problem), name, shape[-1])), threads)
    return values


def _gather(memory: AttentionMemory, name: str, heads: HeadBatch, span: slice, columns: int) -> np.ndarray:
    """Some rows of these heads, as [heads, rows, columns]."""
    tensor = memory[name]
    matrices = tensor.slices(Heads(heads.slices))
    rows = np.arange(span.start, span.stop)
    swizzle = tensor.layout.swizzle
    row_in_block = rows % swizzle.rows if swizzle else 0
    starts = np.reshape(matrices.offset, (-1, 1)) + (rows - row_in_block) * matrices.stride
    within = swizzle.index[row_in_block, :columns] if swizzle else np.arange(columns)
    elements = tensor.allocation.data.view(f"u{tensor.itemsize}")
    if starts.max() + within.max(initial=0) >= len(elements):
        return memory.space.gather(tensor.address(0) + (starts[..., None] + within) * tensor.itemsize, tensor.dtype)
    if swizzle:
        return elements.take(starts[..., None] + within).view(tensor.dtype)
    return sliding_window_view(elements, columns)[starts].view(tensor.dtype)
