"""The `fix` of the model's findings: why an access missed its element, and what would mend that."""

from fmha_ref.atomics.layout import Layout
from fmha_ref.atomics.walk import Miss
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.operand import OperandView


def fix_for(view: OperandView, miss: Miss, tile_rows: int) -> str:
    """The first cause that applies: an overflow, then the tensor's layout, then where the access lies."""
    if miss.wrapped:
        return _wrap_fix(view)
    return _layout_fix(view, miss.row) or _position_fix(view, miss.row, miss.column, tile_rows)


def fix_for_overlap(layout: Layout) -> str:
    """The fix for an output in which two elements share an address."""
    axes = zip(layout.axes, layout.shape, layout.strides, strict=True)
    steps = ", ".join(f"{axis} {extent} x {stride}" for axis, extent, stride in axes if extent > 1)
    return f"Its extents and strides are {steps}. Make each stride at least the span of the faster axes."


def _wrap_fix(view: OperandView) -> str:
    cause = f"Here one descriptor spans {view.num_records} bytes"
    if view.rows_wrapped:
        return (
            f"The {view.matrix.rows} rows of this head are {view.stride} bytes apart, and the kernel's arithmetic "
            "overflows on the way to them. Widen it, or lay the tensor out with heads before rows."
        )
    if view.base_wrapped:
        size = view.tensor.itemsize
        terms = [f"{axis} {at} x {step * size} bytes" for axis, (at, step) in view.matrix.terms.items() if at * step]
        cause = f"The offset of this head is {' + '.join(terms)}"
    return f"{cause}, which the kernel's 32-bit arithmetic cannot hold. Widen it, or launch fewer heads at a time."


def _layout_fix(view: OperandView, row: int) -> str | None:
    name = view.tensor.name
    slice_ = view.matrix
    if view.tensor.layout.may_be_short and not view.tensor.fits:
        problem = view.tensor.problem
        return (
            f"The kernel writes {name} for each of the {problem.heads} query heads, not for the {problem.kv_heads} of "
            f"K and V. Give it a buffer with {problem.heads} heads, and sum each group afterwards."
        )
    if view.guard.strides_of and not view.faithful:
        return f"The kernel addresses {name} with the strides of {view.guard.strides_of}. Give both one layout."
    assumed = {axis: stride for axis, stride in view.guard.assumed if stride != slice_.terms[axis].stride}
    if "batch" in assumed and view.guard.batch_from:
        lender = view.guard.batch_from
        return (
            f"The kernel computes the batch stride of {name} from that of {lender}, as if {lender} had no gaps, "
            f"and gets {assumed['batch']}. Make {lender} contiguous."
        )
    if assumed:
        strides = " and ".join(f"{axis} stride {stride}" for axis, stride in assumed.items())
        return f"The kernel is not told the strides of {name}, and takes {strides}. Lay it out so."
    if slice_.stride < slice_.columns and view.bound is not None and not view.swizzle:
        effect = "cuts off real elements" if row < slice_.rows else f"does not stop the rows from {slice_.rows} on"
        return (
            f"{name} has a row stride of {slice_.stride}, as a broadcast or overlapping view has, so the buffer bound "
            f"{effect}. Make {name} contiguous."
        )
    if view.swizzle and not view.faithful:
        return f"The kernel counts permuted blocks of {view.swizzle.rows} rows from its first row. Align that row."
    return None


def _position_fix(view: OperandView, row: int, column: int, tile_rows: int) -> str:
    name = view.tensor.name
    slice_ = view.matrix
    if view.negative_bound:
        return f"Where a length is 0, the buffer bound of {name} is negative and stops nothing. Return before the loop."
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
    ends_within_access = view.tensor.layout.packed or view.passing_columns > slice_.columns
    if ends_within_access and view.faithful and row == slice_.rows - 1:
        return f"The rows of {name} end within one access, so the bound cuts the last one short. Pad their length."
    if view.tensor.fits:
        remedy = "Reorder its axes, or pad its strides." if view.tensor.gapless else f"Make {name} contiguous."
        return f"The kernel's bound or addresses do not suit the strides of {name}. {remedy}"
    return f"{name} has {view.tensor.allocation.size} bytes, fewer than its strides span. Allocate more."


def _tail_fix(view: OperandView, tile_rows: int) -> str:
    name = view.tensor.name
    rows = view.matrix.rows
    if view.bound is not None:
        stride = view.matrix.stride
        return f"With a row stride of {stride}, rows from {rows} on lie within the buffer bound. Test the row."
    padded = round_up(rows, tile_rows) + view.guard.lookahead
    if view.guard.lookahead:
        cause = f"The kernel prefetches {view.guard.lookahead} rows past the last that it uses"
    else:
        cause = f"There are {rows} rows, so the last {tile_rows}-row tile has {padded - rows} rows of padding"
    remedy = "use atomics=buffer" if name == "dq_acc" else "bound the access"
    return f"{cause}, and nothing bounds this access. Pad {name} to {padded} rows, or {remedy}."
