"""The members of CK's `fmha_fwd_args` and `fmha_bwd_args` for a problem in memory.

Names that the pinned wheel lacks are those of ROCm/rocm-libraries: fmha_fwd.hpp at 00e4a6609e71, and fmha_bwd.hpp at
0b85deea1022. The members that a tree really has decide which form is given.
"""

from collections.abc import Collection

import numpy as np

from fmha_ref.arith.formats import format_of
from fmha_ref.families.choice import total_lengths
from fmha_ref.families.ck.plans.packer import Fields, FieldValue
from fmha_ref.gpu.plan import Bases
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.paging import Paging
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import MX_BLOCK, Tensors, ceil_div, length_tensors
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE

# The values of two enums of batch prefill.
_VECTORIZED_LAYOUT = 0
_LINEAR_LAYOUT = 1
_LOOKUP_TABLES = {TABLE: 0, PACKED_TABLE: 1}
_MASK_TYPES = {"none": 0, "top_left": 1, "bottom_right": 2}
# Members for what a problem here cannot ask for. They keep CK's defaults.
_UNUSED = (
    *("rand_val_ptr", "s_randval", "stride_randval", "nhead_stride_randval", "batch_stride_randval"),
    *("cu_seqlen_q_ptr", "cu_seqlen_k_ptr", "selected_kernel_name", "num_head_q_total", "head_start"),
    *("block_scale_seqstart_q_ptr", "block_scale_seqstart_k_ptr", "block_scale_size_q", "block_scale_size_kv"),
    *("block_table_ptr", "batch_stride_block_table", "page_block_size", "is_gappy", "cache_batch_idx"),
    *("nblock_stride_kv_block_descale", "nhead_stride_kv_block_descale"),
)


def tables(problem: Problem, as_group: bool = False) -> Tensors:
    """The arrays from which a kernel reads its sequences. `as_group` passes a batch as sequences of one length."""
    found = length_tensors(problem)
    if problem.paging:
        del found["cache_batch_idx" if problem.paging.is_dense else TABLE]  # The model lays that out.
        found |= _paged_tables(problem, problem.paging, problem.varlen or as_group)
    if problem.varlen and problem.dtype.startswith("mx"):
        found["cu_v_scale"] = np.cumsum([0, *ceil_div(np.array(problem.seqlens_k), MX_BLOCK)], dtype=np.int32)
    return found


def _paged_tables(problem: Problem, paging: Paging, group: bool) -> Tensors:
    if not group:
        return {}
    lengths = np.array(problem.seqlens_k)
    counts = {
        "cu_seqlens_q": problem.seqlens_q,
        "cu_seqlens_k": lengths,
        "kv_indptr": ceil_div(lengths, paging.page_size),
    }
    found = {name: np.cumsum([0, *each], dtype=np.int32) for name, each in counts.items()}
    return found | {"kv_last_page_lens": ((lengths - 1) % paging.page_size + 1).astype(np.int32)}


def forward_fields(memory: AttentionMemory, bases: Bases, members: Collection[str]) -> Fields:
    """The forward's arguments by name. `members` are those that this CK's struct has."""
    problem = memory.problem
    fields = {
        **_common_fields(memory, bases),
        **_tensor(memory, bases, "o"),
        "lse_ptr": bases.get("lse", 0),
        "nhead_stride_lse": _stride(memory, "lse", "head"),
        "batch_stride_lse": _stride(memory, "lse", "batch"),
        "scale_s": problem.softmax_scale,
        "logits_soft_cap": problem.softcap,
        "min_seqlen_q": problem.min_seqlen_q,
        "sink_size": problem.sink_tokens,
        "seqstart_v_scale_ptr": bases.get("cu_v_scale", 0),
    }
    if "o_acc" in memory:
        fields |= _split_fields(memory, bases)
    if "drop_seed_offset" not in members:  # split-KV and paged prefill have no dropout
        del fields["drop_seed_offset"]
    if problem.paging:
        fields |= _page_fields(memory, problem.paging, bases, members)
    if "scale_p" in members and "q_descale_ptr" not in members:
        return fields | _static_scales(memory)
    for name in "qkv":  # one member takes either MX block scales or a tensor's descale factor
        own = f"{name}_scale" if f"{name}_scale" in memory else f"{name}_descale"
        fields |= _tensor(memory, bases, own, f"{name}_descale")
    return fields


def backward_fields(memory: AttentionMemory, bases: Bases, members: Collection[str]) -> Fields:
    """The arguments that the backward's three kernels share, by name. `members` are those that this CK's struct has."""
    problem = memory.problem
    if "lse" in memory and memory["lse"].layout.strides != memory["d"].layout.strides:
        raise BadInput("CK takes one set of strides for lse and d, so give both the same")
    fields = {
        **_common_fields(memory, bases),
        "lse_ptr": bases.get("lse", 0),
        "d_ptr": bases["d"],
        "d_sink_ptr": bases.get("dsink", 0),
        "nhead_stride_lsed": _stride(memory, "d", "head"),
        "batch_stride_lsed": _stride(memory, "d", "batch"),
        "max_seqlen_k": problem.host_seqlen_k,
        "scale": problem.softmax_scale,
        "p_undrop": float(np.float32(1) - np.float32(problem.dropout_p)),
    }
    for name in ("o", "do", "dq", "dk", "dv", "dbias"):
        fields |= _tensor(memory, bases, name)
    if "workspace_ptr" in members:
        return fields | {"workspace_ptr": bases.get("workspace", 0)}
    return fields | _tensor(memory, bases, "dq_acc") | {"split_stride_dq_acc": _stride(memory, "dq_acc", "split")}


def unknown_fields(fields: Fields, members: Collection[str]) -> list[str]:
    """The members that a newer CK has gained, for which no value is known here."""
    return [name for name in members if name not in fields and name not in _UNUSED]


def _common_fields(memory: AttentionMemory, bases: Bases) -> dict[str, FieldValue]:
    problem = memory.problem
    seqlen_q, seqlen_k = total_lengths(problem)
    fields: dict[str, FieldValue] = {
        **_tensor(memory, bases, "q"),
        **_tensor(memory, bases, "k"),
        **_tensor(memory, bases, "v"),
        **_tensor(memory, bases, "bias"),
        "sink_ptr": bases.get("sink", 0),
        "seqstart_q_ptr": bases.get("cu_seqlens_q", 0),
        "seqstart_k_ptr": bases.get("cu_seqlens_k", 0),
        "seqlen_q_ptr": bases.get("seqlens_q", 0),
        "seqlen_k_ptr": bases.get("seqlens_k", 0),
        "seqlen_q": seqlen_q,
        "seqlen_k": seqlen_k,
        "max_seqlen_q": problem.host_seqlen_q,
        "batch": problem.batch,
        "hdim_q": problem.hdim_q,
        "hdim_v": problem.hdim_v,
        "nhead_q": problem.heads,
        "nhead_k": problem.kv_heads,
        "window_size_left": problem.window[0],
        "window_size_right": problem.window[1],
        "mask_type": _MASK_TYPES[problem.mask],
        "p_drop": problem.dropout_p,
        "drop_seed_offset": (problem.dropout_seed, problem.dropout_offset),
    }
    if problem.alibi:
        fields |= {"bias_ptr": bases["alibi_slopes"], "stride_bias": _stride(memory, "alibi_slopes", "batch")}
    return fields


def _page_fields(memory: AttentionMemory, paging: Paging, bases: Bases, members: Collection[str]) -> dict[str, int]:
    """A page takes the place of a batch entry in the strides of K and V."""
    table = TABLE if TABLE in memory else PACKED_TABLE
    fields = {"batch_stride_block_table": _stride(memory, TABLE, "batch"), "page_block_size": paging.page_size}
    for name in "kv":
        fields[f"stride_{name}"] = _stride(memory, name, "slot")
        fields[f"batch_stride_{name}"] = _stride(memory, name, "page")
    if "kv_indptr" not in members:
        # In group mode the hosts give the lengths by their sums alone.
        return fields | {
            "block_table_ptr": bases[TABLE],
            "seqlen_k_ptr": 0 if memory.problem.varlen else bases["seqlens_k"],
        }
    _check_packed(memory)
    fields |= {
        "num_total_pages": paging.pages,
        "kv_indptr": bases["kv_indptr"],
        "kv_page_indices": bases[table],
        "seqstart_k_ptr": 0,
    }
    if "kv_lookup_table" not in members:  # It has pages of one key only.
        rows = {f"stride_{name}": fields[f"batch_stride_{name}"] for name in "kv"}
        return fields | rows | {"page_block_size": 0, "seqlen_k_ptr": 0}
    layout = _VECTORIZED_LAYOUT if "column_group" in memory["k"].layout.axes else _LINEAR_LAYOUT
    enums = {"kv_lookup_table": _LOOKUP_TABLES[table], "kv_memory_layout": layout}
    return fields | enums | {"kv_last_page_lens": bases["kv_last_page_lens"]}


def _check_packed(memory: AttentionMemory) -> None:
    """A batch can be passed as sequences only if each one's rows follow those of the one before."""
    problem = memory.problem
    if problem.varlen or problem.batch == 1:
        return
    for name in ("q", "o", "lse", "bias"):
        if _stride(memory, name, "batch") != problem.max_seqlen_q * _stride(memory, name, "row"):
            raise BadInput(f"batch prefill takes packed sequences, so {name}'s batch stride must be seqlen_q rows")


def _split_fields(memory: AttentionMemory, bases: Bases) -> dict[str, int]:
    fields = _tensor(memory, bases, "o_acc") | _tensor(memory, bases, "lse_acc")
    del fields["stride_lse_acc"]
    strides = {f"split_stride_{name}": _stride(memory, name, "split") for name in ("o_acc", "lse_acc")}
    return fields | strides | {"num_splits": memory["o_acc"].layout.extent("split")}


def _tensor(memory: AttentionMemory, bases: Bases, name: str, member: str | None = None) -> dict[str, int]:
    """A pointer and three strides; all zero for a tensor that the run does not have."""
    member = member or name
    rows = "column" if name in memory and memory[name].layout.column_major else "row"
    return {
        f"{member}_ptr": bases.get(name, 0),
        f"stride_{member}": _stride(memory, name, rows),
        f"nhead_stride_{member}": _stride(memory, name, "head"),
        f"batch_stride_{member}": _stride(memory, name, "batch"),
    }


def _stride(memory: AttentionMemory, name: str, axis: str) -> int:
    """A stride in elements, also where a byte holds two. A bias or slopes that batches or heads share has stride 0."""
    if name not in memory:
        return 0
    layout = memory[name].layout
    shared = name in ("bias", "alibi_slopes") and axis != "row" and layout.extent(axis) == 1
    return 0 if shared else layout.stride(axis) * (2 if layout.packed else 1)


def _static_scales(memory: AttentionMemory) -> dict[str, float]:
    """For a forward that does not read fp8's descale factors, the caller folds them into three scalars."""
    if "q_descale" not in memory:
        return {"scale_p": 1.0, "scale_o": 1.0}
    q, k, v = (memory[f"{name}_descale"].array[0] for name in "qkv")
    largest = np.float32(format_of(memory["q"].dtype).largest)
    scale = np.float32(memory.problem.softmax_scale) * q * k
    return {"scale_s": float(scale), "scale_p": float(largest), "scale_o": float(v / largest)}
