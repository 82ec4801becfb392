"""Finds the order of a dump's axes, and views each tensor in the logical one: batch, seqlen, heads, dim."""

import math
from collections.abc import Mapping

import numpy as np

from fmha_ref.files.expanded import expanded_shape, sum_expanded
from fmha_ref.files.hints import LAYOUTS
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES, ROW_STATISTICS, SCALES, Tensors, logical_shapes

_PACKED = {"qkv": ("q", "k", "v"), "kv": ("k", "v"), "dqkv": ("dq", "dk", "dv"), "dkv": ("dk", "dv")}
_WITH_LAYOUT = ("q", "k", "v", "o", "do", "dq", "dk", "dv", "dq_acc", "dq_alt", "dq_acc_alt", *SCALES)


def apply_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    shaped = dict(tensors)
    for name, shape in shapes.items():
        if name not in tensors:
            raise BadInput(f"--shape names {name}, but the dump has only {', '.join(tensors)}")
        if math.prod(shape) != tensors[name].size:
            raise BadInput(
                f"--shape {name}={'x'.join(map(str, shape))} has {math.prod(shape)} elements, "
                f"but the file has {tensors[name].size} {tensors[name].dtype} values"
            )
        shaped[name] = tensors[name].reshape(shape)
    return shaped


def unpack(tensors: Tensors, notes: list[str]) -> Tensors:
    """Packed QKV and KV become views. flash-attention packs along the axis before the heads."""
    tensors = dict(tensors)
    for name, parts in _PACKED.items():
        if (packed := tensors.pop(name, None)) is None:
            continue
        if all(part in tensors for part in parts):
            notes.append(f"not used: {name}, since the dump has {', '.join(parts)}")
            continue
        axes = [axis for axis, extent in enumerate(packed.shape[:-1]) if extent == len(parts)]
        axes = [packed.ndim - 3] if packed.ndim - 3 in axes else axes
        if len(axes) != 1 or packed.ndim < 4:
            raise BadInput(
                f"{name} has shape {list(packed.shape)}; give it as [batch, seqlen, {len(parts)}, heads, dim], "
                f"as in --shape {name}=1x128x{len(parts)}x8x64"
            )
        tensors = dict(zip(parts, np.moveaxis(packed, axes[0], 0), strict=True)) | tensors
        notes.append(f"{name} is {', '.join(parts)} packed along axis {axes[0]}")
    return tensors


def shape_inputs(tensors: Tensors, notes: list[str]) -> Tensors:
    """A flat k takes q's shape if it is as large, and a flat v takes k's but for the head dim."""
    q, k, v = (tensors[name] for name in "qkv")
    if k.ndim == 1 and q.ndim > 1 and k.size == q.size:
        k = k.reshape(q.shape)
        notes.append("k is taken to have q's shape (--shape k=...)")
    if v.ndim == 1 and k.ndim > 1 and v.size == k.size:
        v = v.reshape(k.shape)
    for name, x in zip("qkv", (q, k, v), strict=True):
        if x.ndim <= 1:
            raise BadInput(
                f"{name} has {x.size} values and no shape: give it, in the file's order, as in --shape {name}=1x2x3x4"
            )
    return tensors | {"k": k, "v": v}


def _logical(x: np.ndarray, layout: str, varlen: bool) -> np.ndarray | None:
    """A tensor with three axes has no batch axis, and one with two has no head axis either."""
    if not 2 <= x.ndim <= 4:
        return None
    present = {2: "sd", 3: "shd", 4: "bshd"}[x.ndim]
    order = [axis for axis in layout if axis in present]
    x = x.transpose([order.index(axis) for axis in present])
    extent = dict(zip(present, x.shape, strict=True))
    if varlen and extent.get("b", 1) != 1:
        return None
    return x.reshape([extent.get(axis, 1) for axis in ("shd" if varlen else "bshd")])


def _inputs_as(tensors: Tensors, layout: str) -> Tensors | None:
    """q, k and v in logical order, if they make a problem that way."""
    varlen = "cu_seqlens_q" in tensors
    q, k, v = (_logical(tensors[name], layout, varlen) for name in "qkv")
    if q is None or k is None or v is None:
        return None
    agree = q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and q.shape[-2] % max(k.shape[-2], 1) == 0
    totals = [tensors[name].ravel()[-1:].tolist() for name in ("cu_seqlens_q", "cu_seqlens_k") if name in tensors]
    return {"q": q, "k": k, "v": v} if agree and (not varlen or totals == [[len(q)], [len(k)]]) else None


def arrange_inputs(tensors: Tensors, layout: str | None, notes: list[str]) -> tuple[Tensors, str]:
    """q, k and v in logical order, and their layout. Where nothing fits, the problem's own checks will say why."""
    varlen = "cu_seqlens_q" in tensors
    if layout is None:
        layout, reason = _infer_layout(tensors)
        notes.append(f"layout {layout}, {reason} (--layout)")
    inputs = {name: _logical(tensors[name], layout, varlen) for name in "qkv"}
    if varlen and tensors["q"].ndim == 4 and inputs["q"] is None:
        raise NotModelled("cu_seqlens beside a batched q (a padded batch) is not modelled")
    if not varlen and tensors["q"].ndim < 4:
        notes.append("q has no batch axis and the dump has no cu_seqlens: it is taken as one sequence")
    return {name: tensors[name] if x is None else x for name, x in inputs.items()}, layout


def _infer_layout(tensors: Tensors) -> tuple[str, str]:
    readings: dict[str, Tensors] = {}
    for layout in LAYOUTS:
        inputs = _inputs_as(tensors, layout)
        if inputs and not any(_same_reading(inputs, other) for other in readings.values()):
            readings[layout] = inputs
    if len(readings) <= 1:
        return next(iter(readings), "bshd"), "from the shapes"
    statistics = [tensors[name].shape for name in ROW_STATISTICS if name in tensors]
    fitting = {layout: x for layout, x in readings.items() if _statistic_shape(x["q"]) in statistics} or readings
    lengths = {layout: x["q"].shape[-3] + x["k"].shape[-3] for layout, x in fitting.items()}
    best, *tied = (layout for layout, length in lengths.items() if length == max(lengths.values()))
    if tied:
        raise BadInput(
            f"q has shape {list(tensors['q'].shape)}, which fits the layouts {' and '.join([best, *tied])} alike: "
            f"give --layout {best} or --layout {tied[0]}"
        )
    attending = [layout for layout, inputs in readings.items() if _attends(inputs, tensors.get("o"), layout)]
    if len(attending) == 1 and attending != [best]:
        return attending[0], "the only one in which o is the attention of q, k and v"
    return best, "from the shapes" if len(fitting) == 1 else "taking the longest axis as the sequence"


def _same_reading(a: Tensors, b: Tensors) -> bool:
    """Two layouts that differ only in axes of one element."""

    def steps(x: np.ndarray) -> list[tuple[int, int]]:
        return [(extent, stride * (extent > 1)) for extent, stride in zip(x.shape, x.strides, strict=True)]

    return all(steps(a[name]) == steps(b[name]) for name in a)


def _statistic_shape(q: np.ndarray) -> tuple[int, ...]:
    return (*q.shape[:-3], q.shape[-2], q.shape[-3])


def _attends(inputs: Tensors, o: np.ndarray | None, layout: str) -> bool:
    """Whether o's last row is attention at the usual scale; or, under any options, a mix of a few rows of v."""
    o = None if o is None else _logical(o, layout, varlen=False)
    q, k, v = inputs.values()
    if o is None or o.shape != (*q.shape[:-1], v.shape[-1]) or q.shape[-1] != k.shape[-1] or not q.size * k.size:
        return False
    row, keys, values, got = (x.astype(np.float64) for x in (q[0, -1, -1], k[0, :, -1], v[0, :, -1], o[0, -1, -1]))
    with np.errstate(all="ignore"):
        scores = keys @ row / math.sqrt(len(row))
        p = np.exp(scores - scores.max())
        mixes = [p / p.sum()]
        if 2 * len(values) <= len(got) and np.isfinite(values + got).all():
            fitted = np.linalg.lstsq(values.T, got, rcond=None)[0]
            mixes += [fitted] if len(fitted) == 1 or fitted[-1] < 0.9 else []  # every layout has that last row
        return any(np.linalg.norm(mix @ values - got) < 0.02 * np.linalg.norm(got) for mix in mixes)


def with_leading_axes(tensors: Tensors) -> Tensors:
    """AITER's bias is [seqlen_q, seqlen_k] and its slopes may be [heads]: they broadcast."""
    tensors = dict(tensors)
    if "bias" in tensors and tensors["bias"].ndim == 1:
        raise BadInput(f"bias has {tensors['bias'].size} values and no shape: give it as in --shape bias=1x1x128x128")
    heads, slopes = tensors["q"].shape[-2], tensors.get("alibi_slopes")
    if slopes is not None and slopes.ndim == 1 and heads and slopes.size % heads == 0:
        tensors["alibi_slopes"] = slopes.reshape(slopes.size // heads, heads)
    ranks = dict.fromkeys(("bias", "dbias"), 3 if "cu_seqlens_q" in tensors else 4) | dict.fromkeys(DESCALES, 1)
    for name, rank in ranks.items():
        x = tensors.get(name)
        if x is not None and x.ndim != 1 and math.prod(x.shape[:-rank]) == 1:
            tensors[name] = x.reshape((1,) * (rank - x.ndim) + x.shape[-rank:])
    return tensors


def arrange_rest(tensors: Tensors, problem: Problem, layout: str, notes: list[str]) -> Tensors:
    """Tensors whose logical shape the problem gives. One that cannot take it stays as it is, for Case to refuse."""
    shapes, arranged = logical_shapes(problem), {}
    for name, x in tensors.items():
        if name in ROW_STATISTICS:
            arranged[name] = _arrange_statistic(name, x, shapes[name], problem, notes)
        elif name in ("dk", "dv") and x.size == problem.group * math.prod(shapes[name]):
            arranged[name] = _arrange(name, x, expanded_shape(problem, name), layout, notes)
        elif name in _WITH_LAYOUT:
            arranged[name] = _arrange(name, x, shapes[name], layout, notes)
        else:
            arranged[name] = _unflatten(name, x, shapes[name]) if x.ndim == 1 else x
    if "dq_acc" in arranged and arranged["dq_acc"].shape != shapes["dq_acc"]:
        shape = list(arranged.pop("dq_acc").shape)
        notes.append(f"not used: dq_acc, whose shape {shape} is the kernel's own and not q's")
    return arranged | sum_expanded(arranged, problem, notes)


def _unflatten(name: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.size != math.prod(shape):
        raise BadInput(
            f"{name} has {x.size} values, but q, k and v call for {math.prod(shape)} ({list(shape)}): "
            f"the file is truncated, or a --shape is wrong"
        )
    return x.reshape(shape)


def _arrange(name: str, x: np.ndarray, shape: tuple[int, ...], layout: str, notes: list[str]) -> np.ndarray:
    varlen = len(shape) == 3
    if x.ndim == 1 and name in SCALES:
        raise BadInput(
            f"{name} is flat. AITER's scale buffers are padded and permuted: dump the logical {list(shape)} array. "
            f"If this is one, give its shape with --shape {name}=..."
        )
    if x.ndim == 1 and (name != "dq_acc" or x.size == math.prod(shape)):
        extent = dict(zip("bshd"[-len(shape) :], shape, strict=True))
        if name == "dq_acc":
            notes.append("dq_acc is taken to lie as q does, which it often does not (--shape dq_acc=...)")
        x = _unflatten(name, x, tuple(extent[axis] for axis in layout if axis in extent))
    if x.ndim == 5 and len(x) == 1:  # dq_acc's one split
        x = x[0]
    for candidate in (layout, *LAYOUTS):  # CK's runners lay out o by a flag of its own
        if (view := _logical(x, candidate, varlen)) is not None and view.shape == shape:
            if candidate != layout:
                notes.append(f"{name} has the layout {candidate}")
            return view
    if x.ndim == 3 and x.shape == (*shape[:2], math.prod(shape[2:])):  # heads merged, as a model's next layer wants
        return x.reshape(shape)
    return x


def _arrange_statistic(
    name: str, x: np.ndarray, shape: tuple[int, ...], problem: Problem, notes: list[str]
) -> np.ndarray:
    if x.ndim == 1:
        return _unflatten(name, x, shape)
    if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
        return x.reshape(shape)
    if x.ndim == 3 and x.shape[:2] == (problem.batch, problem.heads) and x.shape[2] >= problem.max_seqlen_q:
        notes.append(f"{name} is padded to {x.shape[2]} rows for each sequence; the padding is left out")
        if not problem.varlen:
            return x[..., : shape[-1]]
        packed = np.zeros(shape, x.dtype)
        for sequence in problem.sequences:
            packed[:, sequence.start_q :][:, : sequence.seqlen_q] = x[sequence.batch, :, : sequence.seqlen_q]
        return packed
    if x.ndim == len(shape) and x.swapaxes(-1, -2).shape == shape:
        notes.append(f"{name} has its rows before its heads")
        return x.swapaxes(-1, -2)
    return x
