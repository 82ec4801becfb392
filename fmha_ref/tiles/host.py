"""What the caller does around a launch: lay tensors out, copy inputs in, and read results back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import format_of
from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.atomics.view import Box
from fmha_ref.mx.blocks import pack_e2m1
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import DESCALES, Tensors, axis_names, ceil_div, head_of, logical_shapes
from fmha_ref.tiles.grouped_heads import KV_GRADIENTS, kernel_place
from fmha_ref.tiles.operand import RAW, Operand, OperandView
from fmha_ref.tiles.records import Backward, Pipeline
from fmha_ref.tiles.tensors import AttentionMemory, AttentionTensor

HEADS_FIRST = ("batch", "head", "split", "row", "column")
SUMMED = ("dk", "dv", "dbias")  # the kernel writes these for every batch and query head; the host adds them up
PADDED_TO = {
    **dict.fromkeys(("q", "k", "dq", "dk", "dq_acc"), "hdim_q"),
    **dict.fromkeys(("v", "v_scale", "o", "do", "dv"), "hdim_v"),
}


def layout_of(
    problem: Problem,
    name: str,
    dtype: Any,
    role: Role,
    order: Sequence[str] | None = None,
    *,
    splits: int = 0,
    **fields: Any,
) -> Layout:
    """A tensor without gaps, its axes in `order` or else in the logical one. With `splits` it has that axis too."""
    like = {"o_acc": "o", "lse_acc": "lse"}.get(name, name)
    axes = ("value",) if name in DESCALES else axis_names(like, problem.varlen)
    extents = dict(zip(axes, logical_shapes(problem)[like], strict=True))
    if name in SUMMED:
        extents = {axis: {"batch": problem.batch, "head": problem.heads}.get(axis, n) for axis, n in extents.items()}
    if name in KV_GRADIENTS:
        fields["may_be_short"] = problem.group > 1
    if splits:
        extents = {"split": splits, **extents}
    if fields.get("packed"):
        inner = "row" if fields.get("column_major") else "column"
        extents[inner] = ceil_div(extents[inner], 2)
    axes, shape = tuple(extents), tuple(extents.values())
    return Layout(name, np.dtype(dtype), role, axes, shape, dense_strides(axes, shape, order), **fields)


def lay_out(
    kernel: Pipeline, problem: Problem, placement: Placement, tensors: Mapping[str, np.ndarray]
) -> AttentionMemory:
    """The kernel's tensors at their addresses, and any bystander: an array with a place but no part in attention."""
    if kernel.restated:
        problem, placement = kernel.restated.seen, for_copies(placement, *kernel.restated)
    layouts, shapes = {layout.name: layout for layout in kernel.layouts}, logical_shapes(problem)
    for name in placement.tensors.keys() & tensors.keys() - layouts.keys() - shapes.keys():
        x = tensors[name]
        axes = tuple(f"axis {n}" for n in range(x.ndim))
        layouts[name] = Layout(name, x.dtype, Role.INPUT, axes, x.shape, dense_strides(axes, x.shape))
    places = {}
    for name, layout in layouts.items():
        place = kernel_place(problem, placement, name)
        if (
            name == "dbias" and layout.shape != shapes[name]
        ):  # the strides are those of the host's sum, not the kernel's
            place = replace(place, strides=None)
        if layout.swizzle and place.strides is not None and name != "dq_acc":
            raise BadInput(f"this kernel reads {name} in a layout of its own, so it takes no strides")
        of_other_pass = place.after in shapes and place.after not in layouts
        places[name] = replace(place, after=None) if of_other_pass else place
    return AttentionMemory(problem, list(layouts.values()), replace(placement, tensors=places))


def placed_strides(kernel: Pipeline, problem: Problem, placement: Placement, name: str) -> dict[str, int]:
    """By axis, the strides that one of the kernel's tensors has in memory."""
    if kernel.restated:
        placement = for_copies(placement, *kernel.restated)
    layout = next(layout for layout in kernel.layouts if layout.name == name)
    given = kernel_place(problem, placement, name).strides
    strides = given if given and len(given) == len(layout.axes) else layout.strides
    return dict(zip(layout.axes, strides, strict=True))


def for_copies(placement: Placement, asked: Problem, seen: Problem) -> Placement:
    """A tensor that the host pads is a new, contiguous one."""
    copied = {name for name, hdim in PADDED_TO.items() if getattr(asked, hdim) != getattr(seen, hdim)}
    return replace(placement, tensors={name: x for name, x in placement.tensors.items() if name not in copied})


def upload(memory: AttentionMemory, tensors: Mapping[str, np.ndarray]) -> None:
    for name, tensor in memory.tensors.items():
        if tensor.layout.role is not Role.INPUT:
            continue
        if name in ("q", "k", "v") and memory.problem.dtype == "fp8" and tensors[name].dtype != tensor.dtype:
            raise BadInput(f"{name} is {tensors[name].dtype}, but this GPU's fp8 is {tensor.dtype}")
        values, layout = tensors[name], tensor.layout
        if name in PADDED_TO:
            values = _padded(name, values, getattr(memory.problem, PADDED_TO[name]))
        if layout.packed:
            values = pack_e2m1(values, layout.axes.index("row" if layout.column_major else "column"))
        if tensor.layout.swizzle:
            for view, box, part in _heads(memory, tensor, values):
                view.write(box, part)
            continue
        tensor.array[...] = values
        words = f"u{values.itemsize}"
        if tensor.layout.overlaps and not np.array_equal(tensor.array.view(words), values.view(words)):
            raise BadInput(f"the strides of {name} give one address to elements that differ")


def _padded(name: str, values: np.ndarray, hdim: int) -> np.ndarray:
    """With columns of zeros up to `hdim`. Their scales are 1."""
    if values.shape[-1] >= hdim:
        return values
    widths = [(0, 0)] * (values.ndim - 1) + [(0, hdim - values.shape[-1])]
    return np.pad(values, widths, constant_values=1 if name == "v_scale" else 0)


def download(kernel: Pipeline, memory: AttentionMemory) -> Tensors:
    """The logical outputs, and any bystander as the run left it."""
    problem, shapes, out = memory.problem, logical_shapes(memory.problem), {}
    for name, tensor in memory.tensors.items():
        if name == "dq_acc" and not problem.deterministic:
            out[name] = np.zeros(shapes[name], tensor.dtype)
            for view, box, part in _heads(memory, tensor, out[name]):
                part[...] = view.load(box._replace(right=view.slice.columns))[:, : box.right]
            out[name] = kernel.float_cast.round(out[name], out[name]) if tensor.itemsize == 4 else widen(out[name])
        elif name in SUMMED and tensor.layout.shape != shapes[name] and isinstance(kernel, Backward):
            out[name] = host_sum(_elements(memory, tensor), shapes[name], kernel.group_lanes, kernel.key_cast)
        elif not tensor.layout.scratch and (tensor.layout.role is not Role.INPUT or name not in shapes):
            out[name] = np.ascontiguousarray(tensor.array)
    return _as_asked(out, kernel.restated.asked) if kernel.restated else out


def _elements(memory: AttentionMemory, tensor: AttentionTensor) -> np.ndarray:
    """What lies at each element's address. For dK and dV that can be beyond the allocation."""
    if not tensor.layout.may_be_short or tensor.fits:
        return tensor.array
    elements = np.zeros(tensor.layout.shape, tensor.dtype)
    for view, box, part in _heads(memory, tensor, elements):
        part[...] = view.load(box)
    return elements


def _as_asked(outputs: Tensors, asked: Problem) -> Tensors:
    cut = {name: outputs[name][..., : getattr(asked, hdim)] for name, hdim in PADDED_TO.items() if name in outputs}
    kept = (item for item in (outputs | cut).items() if item[0] != "dq_acc" or not asked.deterministic)
    return {name: np.ascontiguousarray(x) for name, x in kept}


def _heads(
    memory: AttentionMemory, tensor: AttentionTensor, logical: np.ndarray
) -> Iterable[tuple[OperandView, Box, np.ndarray]]:
    for sequence, head in Selection().slices(memory.problem):
        part = head_of(memory.problem, tensor.name, logical, sequence, head)
        if part.size:
            yield Operand(memory, tensor.name, RAW).view(sequence, head), Box(0, len(part), 0, part.shape[1]), part


def host_sum(parts: np.ndarray, shape: tuple[int, ...], lanes: int, cast: Cast) -> np.ndarray:
    """PyTorch's sum: float32 from +0, ascending within each accumulator, rounded once to nearest even."""
    folded = [n for whole, kept in zip(parts.shape, shape, strict=True) for n in (kept, whole // max(kept, 1))]
    terms = np.moveaxis(parts.reshape(folded), range(1, len(folded), 2), range(len(shape)))
    totals = np.zeros((min(lanes, math.prod(terms.shape[: len(shape)])) or 1, *shape), np.float32)
    for n, index in enumerate(np.ndindex(terms.shape[: len(shape)])):
        totals[n % lanes] += widen(terms[index])
    for total in totals[1:]:
        totals[0] += total
    nan = cast.nan if cast.rounding.value == "nearest_even" else None
    return Cast(format_of(parts.dtype), nan=nan).encode(totals[0])
