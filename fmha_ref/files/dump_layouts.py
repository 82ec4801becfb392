"""Finds the order of a dump's axes, and views each tensor in the logical one: batch, seqlen, heads, dim.

Only shapes decide, never values. Where they leave a choice, the other choices are logged as alternatives.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.files.dump_log import Log
from fmha_ref.files.dump_names import PACKED, unpacked
from fmha_ref.files.hints import LAYOUTS
from fmha_ref.files.tensor_bytes import FLOAT4
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.head_sums import per_head_shape
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import DESCALES, MX_BLOCK, ROW_STATISTICS, SCALES, Tensors, ceil_div, logical_shapes

WITH_LAYOUT = ("q", "k", "v", "o", "do", "dq", "dk", "dv", "dq_acc", "dq_alt", "dq_acc_alt", *SCALES)
_KEYS_LAST = ("bhds", "bdhs")  # how CK and torchao hold a block-scaled V and its scales
# Tensors to which a runner gives one layout, which need not be q's.
_LIE_ALIKE = (("dq_acc", "dq_acc_alt"), ("o", "do"), ("dq", "dk", "dv", "dq_alt"))
_AXIS_NAMES = {"b": "batch", "s": "seqlen", "h": "heads", "d": "dim"}
_MOST_HEADS = 128  # of any model: an LSE that suggests more does not settle the layout


def apply_shapes(tensors: Tensors, shapes: Mapping[str, tuple[int, ...]]) -> Tensors:
    """Give tensors the shapes that --shape states."""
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


class Axes:
    """Arranges the tensors of one dump: `unpack`, then `arrange_inputs`, then `arrange_rest`."""

    def __init__(self, orders: Mapping[str, str], log: Log) -> None:
        self.orders = dict(orders)  # of the tensors whose layout is stated one by one
        self.log = log
        self.layout = "bshd"  # of the others
        self._other_packings: list[tuple[str, int]] = []  # a packed tensor, and an axis counted from its last

    def unpack(self, tensors: Tensors) -> Tensors:
        """Split packed QKV and KV into views. flash-attention packs along the axis before the heads."""
        _check_orders(self.orders, tensors)
        tensors = dict(tensors)
        for name, parts in PACKED.items():
            if name not in tensors:
                continue
            packed = tensors.pop(name)
            axis = self._packed_axis(name, packed)
            self.log.notes.append(f"{name} is {', '.join(parts)} packed along axis {axis}")
            for part, view in zip(parts, np.moveaxis(packed, axis, 0), strict=True):
                if part in tensors and tensors[part].tobytes() != view.tobytes():
                    raise BadInput(f"the dump's {part} differs from that in its {name}: leave one out with --ignore")
                tensors.setdefault(part, view)
        return tensors

    def _packed_axis(self, name: str, packed: np.ndarray) -> int:
        parts = PACKED[name]
        count = str(len(parts))
        axes = [axis for axis, extent in enumerate(packed.shape[:-1]) if extent == len(parts)]
        order = self.orders.get(name) or self.orders.get(name.removeprefix("d"))
        if order:
            self.orders |= dict.fromkeys(parts, order.replace(count, ""))
            present = order if packed.ndim == 5 else order.replace("b", "")
            axes = [axis for axis in axes if axis == present.index(count)]
        elif packed.ndim - 3 in axes:
            if name.removeprefix("d") not in dict(self._other_packings):  # a gradient is packed as its tensor is
                self._other_packings += [(name, packed.ndim - axis) for axis in axes if axis != packed.ndim - 3]
            axes = [packed.ndim - 3]
        if len(axes) != 1 or packed.ndim not in (4, 5):
            raise BadInput(
                f"{name} has shape {list(packed.shape)}; give it as [batch, seqlen, {count}, heads, dim], "
                f"as in --shape {name}=1x128x{count}x8x64, or name its axes as in --layout {name}=bsh{count}d"
            )
        return axes[0]

    def arrange_inputs(self, tensors: Tensors, stored_layout: str | None) -> Tensors:
        """View q, k and v in logical order. One that does not fit stays as it is, for the problem to refuse."""
        tensors = _shape_inputs(tensors, self.log.notes)
        varlen = "cu_seqlens_q" in tensors
        self.layout = self.log.hints.layout or stored_layout or self._infer_layout(tensors)
        inputs = self._inputs_as(tensors, self.layout)
        if varlen and tensors["q"].ndim == 4 and "q" not in inputs:
            raise NotModelled("cu_seqlens beside a batched q (a padded batch) is not modelled")
        if not varlen and tensors["q"].ndim < 4:
            self.log.notes.append("q has no batch axis and the dump has no cu_seqlens: it is taken as one sequence")
        if "k" in inputs:
            for order in list(self._views_of_v(tensors, inputs["k"], self.layout))[1:]:
                self._offer({"v": order})
        for name, from_end in self._other_packings:
            rest = self.layout.replace("b", "") if tensors["q"].ndim == 3 else self.layout
            at = len(rest) + 1 - from_end
            self._offer({name: f"{rest[:at]}{len(PACKED[name])}{rest[at:]}"})
        return {name: inputs.get(name, tensors[name]) for name in "qkv"}

    def _inputs_as(self, tensors: Tensors, layout: str) -> Tensors:
        """Those of q, k and v that can be viewed in this layout."""
        varlen = "cu_seqlens_q" in tensors
        views = {name: _logical(tensors[name], self.orders.get(name, layout), varlen) for name in "qkv"}
        if views["k"] is not None:
            views["v"] = next(iter(self._views_of_v(tensors, views["k"], layout).values()), views["v"])
        return {name: view for name, view in views.items() if view is not None}

    def _views_of_v(self, tensors: Tensors, k: np.ndarray, layout: str) -> dict[str, np.ndarray]:
        """Each view of v that has k's keys and heads, by its layout; the likeliest first."""
        v = tensors["v"]
        orders = [self.orders.get("v", layout)]
        if "v" not in self.orders and "v_scale" in tensors:
            scales_have_keys_last = tensors["v_scale"].shape[-1:] == (ceil_div(k.shape[-3], MX_BLOCK),)
            orders = [*_KEYS_LAST, layout] if scales_have_keys_last and v.dtype == FLOAT4 else [layout, *_KEYS_LAST]
        readings: dict[str, np.ndarray] = {}
        for order in orders:
            view = _logical(v, order, varlen=k.ndim == 3)
            if view is None:
                continue
            if v.dtype == FLOAT4:
                view = _packed_along_keys(view, k.shape[-3], keys_last=order.endswith("s"))
            if view.shape[:-1] == k.shape[:-1] and not any(_same_view(view, other) for other in readings.values()):
                readings[order] = view
        return readings

    def _infer_layout(self, tensors: Tensors) -> str:
        """Of the layouts in which q, k and v agree, prefer one that fits LSE, and then the longest sequences."""
        readings: dict[str, Tensors] = {}
        for layout in LAYOUTS:
            inputs = self._inputs_as(tensors, layout)
            repeats = any(all(_same_view(x, other[name]) for name, x in inputs.items()) for other in readings.values())
            if _inputs_agree(inputs, tensors) and not repeats:
                readings[layout] = inputs
        fitting = {layout: x for layout, x in readings.items() if _fits_statistics(x["q"], tensors)} or readings
        lengths = {layout: x["q"].shape[-3] + x["k"].shape[-3] for layout, x in fitting.items()}
        best, *tied = [layout for layout, length in lengths.items() if length == max(lengths.values())] or ["bshd"]
        if tied:
            raise BadInput(
                f"q has shape {list(tensors['q'].shape)}, which fits the layouts {' and '.join([best, *tied])} alike: "
                f"give --layout {best} or --layout {tied[0]}"
            )
        reason = "from the shapes" if len(fitting) <= 1 else "taking the longest axis as the sequence"
        self.log.notes.append(f"layout {best}, {reason} (--layout)")
        for layout, inputs in readings.items():
            if layout != best:
                rows, heads = inputs["q"].shape[-3:-1]
                stored = tensors["q"]
                axes = _axes_in_words(layout, stored.ndim)
                claim = f"q {list(stored.shape)} is {axes}, with {heads} heads of {rows} rows"
                self.log.offer(claim, f"--layout {layout}", replace(self.log.hints, layout=layout))
        return best

    def arrange_rest(self, tensors: Tensors, problem: Problem) -> Tensors:
        """View the other tensors in the problem's shapes. A misfit stays as it is, for Case to refuse."""
        shapes = logical_shapes(problem)
        arranged = {}
        for name, x in tensors.items():
            if name in ROW_STATISTICS:
                arranged[name] = self._arrange_statistic(name, x, problem)
            elif name in ("dk", "dv") and x.size == problem.group * math.prod(shapes[name]):
                arranged[name] = self._arrange(name, x, per_head_shape(problem, name))
            elif name in WITH_LAYOUT:
                arranged[name] = self._arrange(name, x, shapes[name])
            else:
                arranged[name] = _unflatten(name, x, shapes[name]) if x.ndim == 1 else x
        if problem.heads > 1:
            self._offer_transposes(tensors)
        return arranged

    def _offer_transposes(self, tensors: Tensors) -> None:
        """A flat tensor's size does not show whether heads or rows come first."""
        flat = [name for name, x in tensors.items() if x.ndim == 1 and name not in self.orders]
        groups = [[name for name in group if name in flat] for group in _LIE_ALIKE]
        groups.append([name for group in groups for name in group])
        other = "bshd" if self.layout == "bhsd" else "bhsd"
        for group in dict.fromkeys(tuple(group) for group in groups if group):
            self._offer(dict.fromkeys(group, other))
        statistics = [name for name in ROW_STATISTICS if name in flat]
        if statistics:
            self._offer(dict.fromkeys(statistics, "bsh"))
        if statistics and groups[-1]:
            self._offer(dict.fromkeys(groups[-1], other) | dict.fromkeys(statistics, "bsh"))

    def _offer(self, orders: Mapping[str, str]) -> None:
        claim = " and ".join(f"{name} is stored as {_axes_in_words(order)}" for name, order in orders.items())
        flags = "--layout " + ",".join(f"{name}={order}" for name, order in orders.items())
        self.log.offer(claim, flags, replace(self.log.hints, layouts={**self.log.hints.layouts, **orders}))

    def _arrange(self, name: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        varlen = len(shape) == 3
        layout = self.orders.get(name, self.layout)
        if x.ndim == 1 and name in SCALES:
            raise BadInput(
                f"{name} is flat. AITER's scale buffers are padded and permuted: dump the logical {list(shape)} array. "
                f"If this is one, give its shape with --shape {name}=..."
            )
        if x.ndim == 1 and (name != "dq_acc" or x.size == math.prod(shape)):
            extent = dict(zip("bshd"[-len(shape) :], shape, strict=True))
            if name == "dq_acc" and name not in self.orders:
                self.log.notes.append(
                    "dq_acc is taken to lie as q does, which it often does not (--layout dq_acc=bhsd)"
                )
            x = _unflatten(name, x, tuple(extent[axis] for axis in layout if axis in extent))
        if x.ndim == 5 and len(x) == 1:  # dq_acc's one split
            x = x[0]
        # CK's runners lay out o by a flag of its own.
        others = (*LAYOUTS, *_KEYS_LAST) if name == "v_scale" else LAYOUTS
        for candidate in [layout] if name in self.orders else [layout, *others]:
            view = _logical(x, candidate, varlen)
            if view is not None and view.shape == shape:
                if candidate != layout:
                    self.log.notes.append(f"{name} has the layout {candidate}")
                return view
        if x.ndim == 3 and x.shape == (*shape[:2], math.prod(shape[2:])):  # heads merged, as a model's next layer wants
            return x.reshape(shape)
        return x

    def _arrange_statistic(self, name: str, x: np.ndarray, problem: Problem) -> np.ndarray:
        shape = logical_shapes(problem)[name]
        if self.orders.get(name, "").endswith("sh"):
            x = _unflatten(name, x, (*shape[:-2], shape[-1], shape[-2])) if x.ndim == 1 else x
            x = x.swapaxes(-1, -2)
        if x.ndim == 1:
            return _unflatten(name, x, shape)
        if [n for n in x.shape if n != 1] == [n for n in shape if n != 1]:
            return x.reshape(shape)
        if x.ndim == 3 and x.shape[:2] == (problem.batch, problem.heads) and x.shape[2] >= problem.max_seqlen_q:
            self.log.notes.append(f"{name} is padded to {x.shape[2]} rows for each sequence; the padding is left out")
            if not problem.varlen:
                return x[..., : shape[-1]]
            packed = np.zeros(shape, x.dtype)
            for sequence in problem.sequences:
                packed[:, sequence.start_q :][:, : sequence.seqlen_q] = x[sequence.batch, :, : sequence.seqlen_q]
            return packed
        if name not in self.orders and x.ndim == len(shape) and x.swapaxes(-1, -2).shape == shape:
            self.log.notes.append(f"{name} has its rows before its heads")
            return x.swapaxes(-1, -2)
        return x


def _check_orders(orders: Mapping[str, str], tensors: Tensors) -> None:
    present = {*tensors, *unpacked(tensors)}
    for name, order in orders.items():
        if name not in present or name not in (*WITH_LAYOUT, *ROW_STATISTICS, *PACKED):
            raise BadInput(f"--layout names {name}, which is none of the dump's tensors with rows and heads")
        usual = "bhs" if name in ROW_STATISTICS else "bshd"
        if name in PACKED:
            usual = f"bs{len(PACKED[name])}hd"
        in_any_order = sorted(order) in (sorted(usual), sorted(usual[1:]))
        if not in_any_order or (name in ROW_STATISTICS and "b" in order[1:]):
            raise BadInput(f"--layout {name}={order}: give the letters of {usual}, in the order of {name}'s axes")


def _axes_in_words(order: str, axes: int | None = None) -> str:
    present = [axis for axis in order if axes in (None, 4) or axis != "b"]
    return f"[{', '.join(_AXIS_NAMES.get(axis, axis) for axis in present)}]"


def _shape_inputs(tensors: Tensors, notes: list[str]) -> Tensors:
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
    """View `x` in logical order, if it can be. Three axes lack the batch, and two lack the heads as well."""
    if not 2 <= x.ndim <= 4:
        return None
    present = {2: "sd", 3: "shd", 4: "bshd"}[x.ndim]
    order = [axis for axis in (layout if "b" in layout else f"b{layout}") if axis in present]
    x = x.transpose([order.index(axis) for axis in present])
    extent = dict(zip(present, x.shape, strict=True))
    if varlen and extent.get("b", 1) != 1:
        return None
    return x.reshape([extent.get(axis, 1) for axis in ("shd" if varlen else "bshd")])


def _packed_along_keys(v: np.ndarray, keys: int, keys_last: bool) -> np.ndarray:
    """A 4-bit V, whose pairs were unpacked along its last stored axis, with `keys` rows if its shape allows that."""
    *batch, rows, heads, columns = v.shape
    if rows == keys:
        return v
    if keys_last:
        return v[..., :keys, :, :] if rows == keys + keys % 2 else v
    if rows != ceil_div(keys, 2) or columns % 2:
        return v
    pairs = np.moveaxis(v.reshape(*batch, rows, heads, columns // 2, 2), -1, -3)  # each byte holds two keys
    return np.ascontiguousarray(pairs.reshape(*batch, 2 * rows, heads, columns // 2)[..., :keys, :, :])


def _inputs_agree(inputs: Tensors, tensors: Tensors) -> bool:
    if len(inputs) < 3:
        return False
    q, k, v = (inputs[name] for name in "qkv")
    agree = q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and q.shape[-2] % max(k.shape[-2], 1) == 0
    totals = [tensors[name].ravel()[-1:].tolist() for name in ("cu_seqlens_q", "cu_seqlens_k") if name in tensors]
    return agree and totals in ([], [[len(q)], [len(k)]])


def _same_view(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether two views of one array differ only in the strides of axes that have one element."""
    return a.shape == b.shape and all(n <= 1 or x == y for n, x, y in zip(a.shape, a.strides, b.strides, strict=True))


def _fits_statistics(q: np.ndarray, tensors: Tensors) -> bool:
    *batch, rows, heads, _ = q.shape
    shapes = [tensors[name].shape for name in ROW_STATISTICS if name in tensors]
    return (*batch, heads, rows) in shapes and heads <= max(rows, _MOST_HEADS)


def with_leading_axes(tensors: Tensors) -> Tensors:
    """Add the axes along which a tensor broadcasts: AITER's bias is [seqlen_q, seqlen_k], and its slopes [heads]."""
    tensors = dict(tensors)
    if "bias" in tensors and tensors["bias"].ndim == 1:
        raise BadInput(f"bias has {tensors['bias'].size} values and no shape: give it as in --shape bias=1x1x128x128")
    heads = tensors["q"].shape[-2]
    slopes = tensors.get("alibi_slopes")
    if slopes is not None and slopes.ndim == 1 and heads and slopes.size % heads == 0:
        tensors["alibi_slopes"] = slopes.reshape(slopes.size // heads, heads)
    ranks = dict.fromkeys(("bias", "dbias"), 3 if "cu_seqlens_q" in tensors else 4) | dict.fromkeys(DESCALES, 1)
    for name, rank in ranks.items():
        x = tensors.get(name)
        if x is not None and x.ndim != 1 and math.prod(x.shape[:-rank]) == 1:
            tensors[name] = x.reshape((1,) * (rank - x.ndim) + x.shape[-rank:])
    return tensors


def _unflatten(name: str, x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    if x.size != math.prod(shape):
        raise BadInput(
            f"{name} has {x.size} values, but q, k and v call for {math.prod(shape)} ({list(shape)}): "
            f"the file is truncated, or a --shape is wrong"
        )
    return x.reshape(shape)
