"""What the caller does around a launch: lay tensors out, copy inputs in, and read results back."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.arith.casts import Cast, Rounding, widen
from fmha_ref.arith.formats import format_of
from fmha_ref.atomics.layout import Layout, Role, Swizzle, dense_strides
from fmha_ref.atomics.view import Box, View
from fmha_ref.mx.blocks import pack_e2m1
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.head_sums import KV_GRADIENTS, sum_to_shape
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import DESCALES, Tensors, axis_names, ceil_div, head_of, logical_shapes, row_index
from fmha_ref.problem.untouched import untouched_zeros
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.grouped_heads import kernel_place
from fmha_ref.tiles.operand import RAW, Operand
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.tensors import AttentionMemory

HEADS_FIRST = ("batch", "head", "split", "row", "column")
_SUMMED = (*KV_GRADIENTS, "dbias")  # the kernel writes these for every batch and query head; the host adds them up
_SHAPED_LIKE = {"o_acc": "o", "lse_acc": "lse"}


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
    axes = ("value",) if name in DESCALES else axis_names(like, problem.varlen)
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


def upload(memory: AttentionMemory, tensors: Mapping[str, np.ndarray], drawn_rows: Tensors | None = None) -> None:
    """Copy each input into memory, padded, packed and permuted as its layout says. See `Case.drawn_rows`."""
    head_dims = _head_dims(memory.problem)
    for name, tensor in memory.tensors.items():
        layout = tensor.layout
        if layout.role is not Role.INPUT:
            continue
        values = tensors[name]
        if name in ("q", "k", "v") and memory.problem.dtype == "fp8" and values.dtype != tensor.dtype:
            raise BadInput(f"{name} is {values.dtype}, but this GPU's fp8 is {tensor.dtype}")
        if drawn_rows and name in drawn_rows:
            index = row_index(values, drawn_rows[name])
            tensor.array[index] = np.pad(values[index], [(0, 0), (0, layout.shape[-1] - values.shape[-1])])
            continue
        if name in head_dims and values.shape[-1] < head_dims[name]:
            widths = [(0, 0)] * (values.ndim - 1) + [(0, head_dims[name] - values.shape[-1])]
            values = np.pad(values, widths, constant_values=1 if name == "v_scale" else 0)
        if layout.packed:
            values = pack_e2m1(values, layout.axes.index("row" if layout.column_major else "column"))
        if layout.swizzle:
            for view, part in _heads(memory, name, values, Selection()):
                view.write(Box(0, len(part), 0, part.shape[1]), part)
            continue
        tensor.array[...] = values
        words = f"u{values.itemsize}"
        if layout.overlaps and not np.array_equal(tensor.array.view(words), values.view(words)):
            raise BadInput(f"the strides of {name} give one address to elements that differ")


def download(kernel: Pipeline, memory: AttentionMemory, heads: Selection | None = None) -> Tensors:
    """The logical outputs, and any bystander as the run left it. With `heads`, the other heads may be left at zero."""
    heads = heads or Selection()
    shapes = logical_shapes(memory.problem)
    outputs = {}
    for name, tensor in memory.tensors.items():
        layout = tensor.layout
        if name == "dq_acc" and not memory.problem.deterministic:
            outputs[name] = untouched_zeros(shapes[name], np.float32)
            for view, part in _heads(memory, name, outputs[name], heads):
                total = _load_head(view, part)
                part[...] = kernel.float_cast.round(total, total) if tensor.itemsize == 4 else widen(total)
        elif name in _SUMMED and layout.shape != shapes[name] and isinstance(kernel, Backward):
            # If the buffer is too short, the host reads past its end, just as the kernel wrote.
            parts = tensor.array if tensor.fits else _read_by_head(memory, name, layout.shape, heads)
            outputs[name] = _summed(kernel, memory.problem, name, parts, heads)
        elif name in _head_dims(memory.problem) and layout.role is not Role.INPUT and not layout.scratch:
            in_place = heads.whole or tensor.array.flags.c_contiguous
            outputs[name] = tensor.array if in_place else _read_by_head(memory, name, layout.shape, heads)
        elif not layout.scratch and (layout.role is not Role.INPUT or name not in shapes):
            outputs[name] = tensor.array
    outputs = {name: np.ascontiguousarray(x) for name, x in outputs.items()}
    return _as_asked(outputs, kernel.host_change.asked) if kernel.host_change else outputs


def _summed(kernel: Backward, problem: Problem, name: str, parts: np.ndarray, heads: Selection) -> np.ndarray:
    """The host's sum of what the kernel wrote for each query head."""
    shape = logical_shapes(problem)[name]
    if heads.whole or name not in KV_GRADIENTS:
        return host_sum(parts, shape, kernel.group_lanes, kernel.dkv_cast)
    sums = untouched_zeros(shape, parts.dtype)
    for sequence, first in {(sequence, head - head % problem.group) for sequence, head in heads.slices(problem)}:
        group = np.stack([head_of(problem, name, parts, sequence, first + n) for n in range(problem.group)])
        total = host_sum(group, (1, *group.shape[1:]), kernel.group_lanes, kernel.dkv_cast)
        head_of(problem, name, sums, sequence, first)[...] = total[0]
    return sums


def host_sum(parts: np.ndarray, shape: tuple[int, ...], lanes: int, cast: Cast) -> np.ndarray:
    """PyTorch's sum of the heads' parts. It rounds to nearest even, and gives the NaN of `cast` if that does too."""
    nan = cast.nan if cast.rounding is Rounding.NEAREST_EVEN else None
    return Cast(format_of(parts.dtype), nan=nan).encode(sum_to_shape(parts, shape, lanes))


def _as_asked(outputs: Tensors, asked: Problem) -> Tensors:
    """Undo the host's changes to the problem: cut off the padded columns. A deterministic call has no dq_acc."""
    if asked.deterministic:
        outputs.pop("dq_acc", None)
    head_dims = _head_dims(asked)
    return {name: np.ascontiguousarray(x[..., : head_dims.get(name)]) for name, x in outputs.items()}


def _read_by_head(memory: AttentionMemory, name: str, shape: tuple[int, ...], heads: Selection) -> np.ndarray:
    """What lies at each element's address, in logical order, even beyond the allocation."""
    values = untouched_zeros(shape, memory[name].dtype)
    for view, part in _heads(memory, name, values, heads):
        part[...] = _load_head(view, part)
    return values


def _load_head(view: View, like: np.ndarray) -> np.ndarray:
    """A contiguous copy of as many rows and columns as `like` has."""
    whole_rows = view.load(Box(0, len(like), 0, view.matrix.columns))
    return whole_rows[:, : like.shape[1]].copy()


def _heads(
    memory: AttentionMemory, name: str, logical: np.ndarray, heads: Selection
) -> Iterator[tuple[View, np.ndarray]]:
    """For each of these heads that is not empty, its view of memory and its part of an array in logical order."""
    for sequence, head in heads.slices(memory.problem):
        part = head_of(memory.problem, name, logical, sequence, head)
        if part.size:
            yield Operand(name, RAW).view(memory, sequence, head), part
