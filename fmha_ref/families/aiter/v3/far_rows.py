"""Which of the ways in row_addresses.py each gfx942 and gfx950 object has, for each tensor.

The defect wide-rows begins at a row stride of 2.7 MiB in gfx950's bf16 Q, and of 512 KiB in gfx942's fp8 Q and K.
"""

from functools import partial

from fmha_ref.atomics.guards import U32
from fmha_ref.families.aiter.v3.arithmetic import forward_orders
from fmha_ref.families.aiter.v3.layouts import SHARED_STRIDES, reaches_far, row_bytes, stride
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.aiter.v3.offsets import (
    Offset,
    wide_batch,
)
from fmha_ref.families.aiter.v3.q_bound import has_wrong_bound
from fmha_ref.families.aiter.v3.row_addresses import (
    WHOLE_WALK,
    ForwardRows,
    NarrowProduct,
    Summed,
    TileInBase,
    TileInOffset,
    TileInWideBase,
)
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import (
    Displace,
    Displacement,
    RowAddresses,
    summed_in_32_bits,
)
from fmha_ref.tiles.work import WorkRow


def reads_long_heads_in_64_bits(kernel: ForwardObject) -> bool:
    """Whether it has the fix of ROCm/aiter#4239, which only the causal objects got."""
    return kernel.release.wide_hdim192_rows and (kernel.arch, kernel.hdim_q) == ("gfx950", 192) and kernel.paired


def forward_rows(request: Request, kernel: ForwardObject, name: str) -> RowAddresses | None:
    """How a forward addresses the rows of one matrix. None is in each lane, in 32 bits."""
    if kernel.native_fp8:
        return TileInBase(kernel.rows, bound_wraps=False) if name in ("q", "o") else None
    if name == "o":
        return None
    if (kernel.arch, kernel.hdim_q, name) == ("gfx942", 192, "q"):
        return TileInOffset(kernel.rows, lane_rows=32)
    narrow = None
    if kernel.arch == "gfx950" and name == "q":
        narrow = NarrowProduct(rows=32, groups=4, cuts_rows_too=False)
    elif kernel.dtype == "fp8" and name != "v":
        narrow = NarrowProduct(rows=16, groups=2, cuts_rows_too=True)
    scalar_rows = 1 if name == "q" else forward_orders(kernel).keys
    return ForwardRows(scalar_rows, narrow, goes_wide=reads_long_heads_in_64_bits(kernel))


def misplaced_o(request: Request, kernel: ForwardObject) -> Displace | None:
    """The defect o-from-q: the first row of a tile of O is the 32-bit offset of Q's tile over Q's row stride."""
    is_mended = (kernel.arch, kernel.hdim_q) == ("gfx950", 192) and kernel.release.wide_hdim192_rows
    q_row = row_bytes(request, "q") % U32
    last_tile = round_up(request.problem.max_seqlen_q, kernel.rows) - kernel.rows
    if is_mended or kernel.native_fp8 or last_tile < 0 or 0 < q_row * max(last_tile, 1) < U32:
        return None

    def displace(sequence: Sequence, work: WorkRow) -> Displacement:
        # The division makes an estimate, and then corrects it upward twice. By 0, both corrections are made.
        first_row = work.q_start * q_row % U32 // q_row if q_row else 2
        return Displacement(rows=first_row - work.q_start)

    return displace


def borrowed_from(kernel: BackwardObject, stage: str, name: str) -> str:
    """The tensor whose strides this stage may use for this one."""
    if stage == "dot_do_o":
        return "o"
    return name if kernel.pads_lengths else {**SHARED_STRIDES, "dk": "k", "dv": "k", "dq_acc": "q"}.get(name, name)


def backward_rows(kernel: BackwardObject, stage: str, name: str, offset: Offset) -> RowAddresses | None:
    """Objects without a mask add a tile's offset to the head's. Those that do two tiles keep it apart."""
    summed: Summed = "all" if offset is summed_in_32_bits else "head" if offset is wide_batch else "nothing"
    if stage != "dq_dk_dv":
        return TileInBase(128 if stage == "dot_do_o" else 64, summed)
    if not kernel.pads_lengths and name in ("dk", "dv"):  # no bound stops these, so every row wraps
        return TileInOffset(1, summed)
    if name in ("dq", "dq_acc"):
        return None if kernel.pads_lengths else TileInOffset(WHOLE_WALK, summed)
    if kernel.paired and kernel.pads_lengths:
        summed = "nothing"
    if name in ("k", "v"):
        if kernel.native and (kernel.hdim_q, kernel.atomic_bits) == (128, 16) and offset is wide_batch:
            return TileInBase(kernel.keys, offset_wraps=not kernel.paired)  # these were widened with more care
        return TileInBase(kernel.keys, summed)
    if name in ("q", "do"):
        if kernel.native:
            return TileInOffset(WHOLE_WALK, lane_rows=16)
        return TileInBase(WHOLE_WALK, summed)
    if kernel.hdims == (192, 128):
        return None if kernel.paired else TileInBase(kernel.keys, summed)
    if kernel.release.overruns_keys and (kernel.keys, kernel.mask, kernel.atomic_bits) == (256, "bottom_right", 32):
        return TileInWideBase(kernel.keys, bound_moves=not kernel.overruns_keys)
    return TileInOffset(kernel.keys, summed, lane_rows={64: 8, 128: 4, 192: 16}[kernel.hdim_q], waves=4)


def from_first_row(request: Request, kernel: BackwardObject) -> dict[str, Displace]:
    """Under a mask, a workgroup forms its addresses in Q and dO for the first row that it visits."""
    problem = request.problem

    def displace(name: str, sequence: Sequence, work: WorkRow) -> Displacement:
        if kernel.mask != "window":  # no later than the end of the rows
            first_row = min(work.q_start, sequence.seqlen_q)
            return Displacement(rows=first_row - work.q_start, origin=first_row)
        end = min(max(work.k_end + Window.of(problem, sequence, row_tail=False).y, 0), sequence.seqlen_q)
        return Displacement(origin=work.q_start, bound=end * stride(request, name, "row"))

    if kernel.mask == "none":
        return {}
    names = ["q", "do"] if kernel.pads_lengths else ["q", "do", "dq_acc" if kernel.has_workspace else "dq"]
    if not (kernel.native and any(has_wrong_bound(request, kernel, name) for name in names)):
        names = [name for name in names if reaches_far(request, name, borrowed_from(kernel, "dq_dk_dv", name))]
    elif kernel.atomic_bits == 16:  # rows past the end add something, and the last block of 16 has room for it
        names.append("dq_acc")
    return {name: partial(displace, name) for name in names}
