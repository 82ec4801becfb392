"""The words of a finding: where an access lands, what it carries, and what would fix it. All from the view itself."""

import numpy as np

from fmha_ref.atomics.memory import Tensor
from fmha_ref.atomics.report import HARMLESS
from fmha_ref.atomics.space import AddressSpace
from fmha_ref.atomics.view import View
from fmha_ref.problem.tensors import round_up


def describe_value(value: np.generic) -> str:
    """As bits and as a number."""
    word = int(np.array(value).view(f"u{value.itemsize}"))
    number = value.item() if value.dtype.kind in "iu" else float(f"{value.astype(np.float64):.6g}")
    return f"{word:#0{2 + 2 * value.itemsize}x} ({number})"


def describe_place(tensor: Tensor, space: AddressSpace, address: int) -> str:
    own = tensor.allocation
    if own.base <= address < own.end:
        held, index = tensor.locate(np.array([address]))
        axes = [axis for axis in tensor.layout.axes if axis != "split" or tensor.layout.extent(axis) > 1]
        place = ", ".join(f"{axis} {index[axis][0]}" for axis in axes)
        return f"{tensor.name}[{place}]" if held[0] else f"the padding of {tensor.name}"
    for other in space.touching(address, address + 1):
        return f"{other.name}, at its byte {address - other.base}"
    side = (
        f"{address - own.end} bytes past the end"
        if address >= own.end
        else f"{own.base - address} bytes before the start"
    )
    return f"no allocation, {side} of {tensor.name}"


def fix_for(kind: str, view: View, row: int, column: int, tile_rows: int, wrapped: bool) -> str:
    name, slice_, size = view.tensor.name, view.slice, view.tensor.itemsize
    if kind in HARMLESS:
        return ""
    if wrapped:
        terms = [f"{axis} {at} x {stride * size} bytes" for axis, (at, stride) in slice_.terms.items() if at * stride]
        span = f"one descriptor spans {view.true_bound} bytes"
        cause = f"The offset of this head is {' + '.join(terms)}" if view.base_wrapped else f"Here {span}"
        return f"{cause}, which the kernel's 32-bit arithmetic cannot hold. Widen it, or launch fewer heads at a time."
    if view.tensor.layout.per_query_head and not view.tensor.fits:
        problem = view.tensor.problem
        return (
            f"The kernel writes {name} for each of the {problem.heads} query heads, not for the {problem.kv_heads} of "
            f"K and V. Give it a buffer with {problem.heads} heads, and sum each group afterwards."
        )
    if view.guard.strides_of and not view.faithful:
        return f"The kernel addresses {name} with the strides of {view.guard.strides_of}. Give both one layout."
    assumed = {axis: n for axis, n in view.guard.assumed if n != slice_.terms[axis].stride}
    if "batch" in assumed and view.guard.batch_from:
        lender = view.guard.batch_from
        return (
            f"The kernel computes the batch stride of {name} from that of {lender}, as if {lender} had no gaps, "
            f"and gets {assumed['batch']}. Make {lender} contiguous."
        )
    if assumed:
        strides = " and ".join(f"{axis} stride {n}" for axis, n in assumed.items())
        return f"The kernel is not told the strides of {name}, and takes {strides}. Lay it out so."
    if slice_.stride < slice_.columns and view.bound is not None and not view.swizzle:
        effect = "cuts off real elements" if row < slice_.rows else f"does not stop the rows from {slice_.rows} on"
        return (
            f"{name} has a row stride of {slice_.stride}, as a broadcast or overlapping view has, so the buffer bound "
            f"{effect}. Make {name} contiguous."
        )
    if view.swizzle and not view.faithful:
        return f"The kernel counts permuted blocks of {view.swizzle.rows} rows from its first row. Align that row."
    if row < 0:
        return f"The loop visits a tile at row {row}. Skip an empty range."
    if column >= slice_.columns:
        what = "keys" if view.tensor.layout.column_major else "columns"
        return f"The tile is wider than the {slice_.columns} {what} of {name}, and this access does not test them."
    if row >= slice_.rows:
        return _tail_fix(view, tile_rows)
    if view.swizzle:
        return f"A byte range cannot bound part of a permuted block. Pad the rows to a multiple of {view.swizzle.rows}."
    if not view.exists:
        return f"The grid uses split {slice_.split}, which {name} lacks. Size it by the grid."
    if view.tensor.fits:
        return f"The kernel's bound or addresses do not suit the strides of {name}. Make {name} contiguous."
    return f"{name} has {view.tensor.allocation.size} bytes, fewer than its strides span. Allocate more."


def _tail_fix(view: View, tile_rows: int) -> str:
    name, rows = view.tensor.name, view.slice.rows
    if view.bound is not None:
        return (
            f"With a row stride of {view.slice.stride}, rows from {rows} on lie within the buffer bound. Test the row."
        )
    padded = round_up(rows, tile_rows) + view.guard.lookahead
    cause = (
        f"The kernel prefetches {view.guard.lookahead} rows past the last that it uses"
        if view.guard.lookahead
        else f"There are {rows} rows, so the last {tile_rows}-row tile has {padded - rows} rows of padding"
    )
    remedy = "use atomics=buffer" if name == "dq_acc" else "bound the access"
    return f"{cause}, and nothing bounds this access. Pad {name} to {padded} rows, or {remedy}."
