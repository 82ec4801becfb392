"""The buffers of a paged kernel: how each is laid out, and what the host puts in those that it prepares.

An 8-bit cache is made from the problem's values as AITER's cache writers make it, with a scale for each key or page.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.arith.gpus import gpu_named
from fmha_ref.atomics.layout import Layout, Role, dense_strides
from fmha_ref.families.aiter.paged.objects import PagedObject
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.paging import POOL_AXES
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import page_blocks
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES, SCALE_TYPE
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE, table_layout, vectorised_pool

_VECTOR = 16  # bytes that lie side by side in a cache of pa_fwd_asm
_K_ORDER = ("page", "head", "column_group", "slot", "column")
_V_ORDER = ("page", "head", "slot_group", "column", "slot")
_SCALE_ORDER = ("page", "head", "slot", "column")
_TOKENS_FIRST = ("batch", "row", "split", "head", "column")
# A row of mla_v4 has 448 columns in fp8, then twice the scale of each 64 of them. The last 64 lie apart, in bf16.
_V4_NARROW = 448
_V4_BLOCK = 64
_V4_LEAST_SCALE = 1e-4
_BF16 = np.dtype(ml_dtypes.bfloat16)

_Convert = Callable[[np.ndarray], tuple[np.ndarray, ...]]  # from some pages to what each of a cache's buffers holds


def plain(name: str, dtype: DTypeLike, role: Role, **extents: int) -> Layout:
    """A buffer without gaps."""
    axes = tuple(extents)
    shape = tuple(extents.values())
    return Layout(name, np.dtype(dtype), role, axes, shape, dense_strides(axes, shape))


def _dtype(kernel: PagedObject, column: str) -> np.dtype:
    types = {"bf16": _BF16, "fp16": np.float16, "int8": np.int8, "fp8": gpu_named(kernel.arch).fp8.dtype}
    return np.dtype(types[kernel.row[column]])


def layouts_of(problem: Problem, kernel: PagedObject) -> tuple[Layout, ...]:
    """Those that the problem's tensors have. Workspaces and the host's lists come with the plan."""
    q_type = _dtype(kernel, "qType")
    q = layout_of(problem, "q", q_type, Role.INPUT)
    o = layout_of(problem, "o", q_type if q_type.itemsize == 2 else _BF16, Role.OUTPUT)
    return (q, *(_pa_layouts if kernel.row.folder == "pa" else _mla_layouts)(problem, kernel), o)


def _pa_layouts(problem: Problem, kernel: PagedObject) -> Iterator[Layout]:
    dtype = _dtype(kernel, "kvType")
    width = _VECTOR // dtype.itemsize
    yield vectorised_pool(problem, "k", dtype, "column", width, _K_ORDER)
    yield vectorised_pool(problem, "v", dtype, "slot", width, _V_ORDER)
    for name in "kv" if dtype.itemsize == 1 else ():
        yield _side_pool(problem, f"{name}_cache_scale", np.float32, 1, _SCALE_ORDER, kernel.row.has_page_scales)
    yield table_layout(problem, PACKED_TABLE if kernel.is_persistent else TABLE)


def _mla_layouts(problem: Problem, kernel: PagedObject) -> Iterator[Layout]:
    yield layout_of(problem, "k", _dtype(kernel, "kvType"), Role.INPUT)
    yield table_layout(problem, PACKED_TABLE)
    if kernel.row.folder == "mla_v4":
        columns = problem.hdim_q - _V4_NARROW
        q = layout_of(problem, "q", _BF16, Role.INPUT)
        yield plain("q_rope", _BF16, Role.INPUT, **dict(zip(q.axes, (*q.shape[:-1], columns), strict=True)))
        yield _side_pool(problem, "k_rope", _BF16, columns, POOL_AXES)
        yield layout_of(problem, "sink", np.float32, Role.INPUT)
    elif problem.dtype == "fp8":
        yield from (layout_of(problem, name, np.float32, Role.INPUT) for name in ("q_descale", "k_descale"))


def _side_pool(
    problem: Problem, name: str, dtype: DTypeLike, columns: int, order: tuple[str, ...], one_slot: bool = False
) -> Layout:
    assert problem.paging
    shape = problem.paging.pages, 1 if one_slot else problem.paging.page_size, problem.kv_heads, columns
    return Layout(name, np.dtype(dtype), Role.INPUT, POOL_AXES, shape, dense_strides(POOL_AXES, shape, order))


def result_layouts(problem: Problem, kernel: PagedObject, partial_rows: int) -> Iterator[Layout]:
    """What a kernel with splits stores besides O. The parts of a persistent one have `partial_rows` in all."""
    if kernel.is_persistent:
        parts = {"part": max(partial_rows, 1), "head": kernel.heads}
        yield plain("o_acc", np.float32, Role.OUTPUT, **parts, column=problem.hdim_v)
        yield plain("lse_acc", np.float32, Role.OUTPUT, **parts)
        if kernel.row.says("lse"):
            yield layout_of(problem, "lse", np.float32, Role.OUTPUT, _TOKENS_FIRST)
    elif kernel.merge:
        for name in ("lse_acc",) if kernel.merge.is_skipped else ("o_acc", "lse_acc"):
            yield layout_of(problem, name, np.float32, Role.OUTPUT, _TOKENS_FIRST, splits=kernel.merge.splits)


def kernel_placement(problem: Problem, layouts: tuple[Layout, ...], placement: Placement) -> Placement:
    """The user's placement, in the kernel's own axes. Of all strides, the host passes on only that of pages."""
    places = dict(placement.tensors)
    for layout in layouts:
        given = placement[layout.name].strides
        if given is None or layout.name == TABLE:
            continue
        if layout.name not in ("q", "k", "v", "o"):
            raise BadInput(f"the host lays {layout.name} out itself, so it takes no strides")
        dense = layout_of(problem, layout.name, layout.dtype, layout.role)
        steps = zip(dense.axes, dense.shape, dense.strides, given, strict=False)
        if len(given) != len(dense.axes) or any(axis != "page" and n > 1 and a != b for axis, n, a, b in steps):
            but = ", but for the stride of its pages" if "page" in dense.axes else ""
            raise NotModelled(f"AITER's paged assembly needs {layout.name} contiguous{but}. It has {list(given)}")
        strides = (given[0], *layout.strides[1:]) if "page" in dense.axes else None
        places[layout.name] = replace(places[layout.name], strides=strides)
    return replace(placement, tensors=places)


def upload(memory: AttentionMemory, case: Case, kernel: PagedObject) -> None:
    """Put the case's inputs in memory, in the types that the kernel takes."""
    tensors = case.tensors
    fp8 = gpu_named(kernel.arch).fp8.dtype
    if case.problem.dtype == "fp8" and tensors["q"].dtype != fp8:
        raise BadInput(f"q is {tensors['q'].dtype}, but this GPU's fp8 is {fp8}")
    q_descale, k_descale, v_descale = (tensors[name][0] if name in case.inputs else np.float32(1) for name in DESCALES)
    if kernel.row.folder != "pa" and k_descale != v_descale:
        raise NotModelled(f"MLA has one descale for its cache, but k_descale is {k_descale} and v_descale {v_descale}")

    if kernel.row.folder == "mla_v4":
        memory["q"].array[...], memory["q_rope"].array[...] = _v4_rows(tensors["q"], q_descale, fp8)
        memory["sink"].array[...] = tensors["sink"] if case.problem.sink_logits else -np.inf
        _write_pages(memory, case, ("k", "k_rope"), lambda pages: _v4_rows(pages, k_descale, fp8))
        return
    memory["q"].array[...] = tensors["q"].astype(memory["q"].dtype)  # fp8 is exact in a wider type
    if "k_cache_scale" in memory:
        quantised = partial(_quantised, dtype=memory["k"].dtype, by_page=kernel.row.has_page_scales)
        # A wide Q has no descale, so K's scales take it.
        _write_pages(memory, case, ("k", "k_cache_scale"), partial(quantised, descale=q_descale * k_descale))
        _write_pages(memory, case, ("v", "v_cache_scale"), partial(quantised, descale=v_descale))
        return
    for name in ("k", "v"):
        if name in memory:
            _write_pages(memory, case, (name,), lambda pages: (pages,))
    for name in DESCALES:
        if name in memory:
            memory[name].array[...] = tensors[name]


def _write_pages(memory: AttentionMemory, case: Case, names: tuple[str, ...], convert: _Convert) -> None:
    """Fill some buffers from the pool that has the first one's name."""
    pool = case.tensors[names[0]]
    pages = np.arange(len(pool)) if case.pages_to_copy is None else case.pages_to_copy
    for some in page_blocks(pool, pages):
        with np.errstate(all="ignore"):
            converted = convert(pool[pages[some]])
        for name, values in zip(names, converted, strict=True):
            target = memory[name].array
            target[pages[some]] = values.reshape(-1, *target.shape[1:])


def _quantised(pages: np.ndarray, descale: np.float32, dtype: np.dtype, by_page: bool) -> tuple[np.ndarray, np.ndarray]:
    """Elements that fill the type's range, and the scale of each key or page. For fp8 that is an exact power of two."""
    values = pages.astype(np.float32)
    largest = abs(values).max(-1, keepdims=True)
    if by_page:  # An unused slot has no part in the scale.
        largest = largest.max(1, keepdims=True, initial=0, where=np.isfinite(largest))
    if dtype == np.int8:
        scales = np.where(largest == 0, 1, largest / 127)
        return np.nan_to_num(np.rint(values / scales)).astype(dtype), scales * descale
    scales = np.where(largest == 0, 1, np.exp2(np.ceil(np.log2(largest / float(ml_dtypes.finfo(dtype).max)))))
    return (values / scales).astype(dtype), scales * descale


def _v4_rows(rows: np.ndarray, descale: np.float32, fp8: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """The packed rows and their last columns. Source: AITER's op_tests/test_mla_v4_nm.py."""
    values = rows.astype(np.float32) * descale
    outer = values.shape[:-1]
    blocks = values[..., :_V4_NARROW].reshape(*outer, -1, _V4_BLOCK)
    ratios = abs(blocks).max(-1, keepdims=True) / float(ml_dtypes.finfo(fp8).max)
    scales = np.exp2(np.ceil(np.log2(np.maximum(ratios, _V4_LEAST_SCALE))))
    scale_bytes = scales.astype(SCALE_TYPE).repeat(2, -1).reshape(*outer, -1)
    packed = np.zeros(values.shape, fp8)
    packed[..., :_V4_NARROW] = (blocks / scales).reshape(*outer, -1)
    packed.view(np.uint8)[..., _V4_NARROW : _V4_NARROW + scale_bytes.shape[-1]] = scale_bytes.view(np.uint8)
    return packed, values[..., _V4_NARROW:].astype(_BF16)
