"""The pinned wheel's Triton kernels for a paged cache, each as a function from a problem and its inputs to O."""

import importlib
from itertools import accumulate

import numpy as np
import pytest

from tests.generic.real_kernels import folder_named_by, torch


def _module(name):
    """AITER's own `__init__` needs ROCm, so the folder must hold nothing but aiter/ops/triton/."""
    root = folder_named_by("FMHA_REF_WHEEL_TRITON", "a folder into which the wheel's aiter/ops/triton/ is unpacked")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(root)
        return importlib.import_module(f"aiter.ops.triton.{name}")


def _int32(values):
    return torch.from_numpy(np.array(values, np.int32)).to("cuda")


def _packed_q(tensors):
    """[tokens, heads, hdim]"""
    return tensors["q"].flatten(0, -3)


def _scale(problem):
    """The float64 that a caller would pass."""
    usual = problem.hdim_q**-0.5
    return usual if np.float32(usual) == problem.softmax_scale else float(str(np.float32(problem.softmax_scale)))


def unified_attention(problem, tensors):
    """Above 512 keys it splits each sequence into segments, unless there is a window."""
    q = _packed_q(tensors)
    o = torch.empty_like(q)
    _module("unified_attention").unified_attention(
        q,
        tensors["k"],
        tensors["v"],
        o,
        cu_seqlens_q=_int32([0, *accumulate(problem.seqlens_q)]),
        max_seqlen_q=problem.max_seqlen_q,
        seqused_k=_int32(problem.seqlens_k),
        max_seqlen_k=problem.max_seqlen_k,
        softmax_scale=_scale(problem),
        causal=True,
        window_size=problem.window,
        block_table=_int32(problem.paging.table),
        softcap=problem.softcap,
        q_descale=None,
        k_descale=None,
        v_descale=None,
        sinks=tensors.get("sink"),
    )
    return {"o": o.reshape(tensors["q"].shape)}


def pa_decode(problem, tensors):
    """Above 1024 keys it takes its second version, with partitions of that many."""
    import triton.language as tl

    q = _packed_q(tensors)
    o = torch.empty_like(q)
    k, v = (tensors[name].transpose(1, 2).contiguous() for name in "kv")
    _module("pa_decode").paged_attention_decode(
        o,
        q,
        k,
        v,
        seq_lens=_int32(problem.seqlens_k),
        block_tables=_int32(problem.paging.table),
        attn_scale=_scale(problem),
        max_seq_len=problem.max_seqlen_k,
        compute_type=tl.bfloat16 if problem.dtype == "bf16" else tl.float16,
        k_scale=torch.ones(1),
        v_scale=torch.ones(1),
    )
    return {"o": o.reshape(tensors["q"].shape)}


def _pool_rows(problem, keys_of):
    """SGLang's kernels take no pages, but each key's row of the pool. `keys_of` gives some keys of a sequence."""
    slots = [problem.paging.slots(each.batch, keys_of(each)) for each in problem.sequences]
    return _int32(np.concatenate([page * problem.paging.page_size + slot for page, slot in slots]))


def extend_attention(problem, tensors):
    """SGLang's prefill. The keys of the query rows are passed apart from the prefix that is cached."""
    prefixes = [each.seqlen_k - each.seqlen_q for each in problem.sequences]
    q = _packed_q(tensors)
    k = tensors["k"].flatten(0, 1)
    v = k[..., : problem.hdim_v] if problem.paging.v_in_k else tensors["v"].flatten(0, 1)
    o = q.new_empty(*q.shape[:2], problem.hdim_v)
    own_rows = _pool_rows(problem, lambda each: np.arange(prefixes[each.batch], each.seqlen_k)).long()
    _module("extend_attention").extend_attention_fwd(
        q,
        k[own_rows],
        v[own_rows],
        o,
        k,
        v,
        qo_indptr=_int32([0, *accumulate(problem.seqlens_q)]),
        kv_indptr=_int32([0, *accumulate(prefixes)]),
        kv_indices=_pool_rows(problem, lambda each: np.arange(prefixes[each.batch])),
        custom_mask=None,
        is_causal=problem.causal,
        mask_indptr=None,
        max_len_extend=problem.max_seqlen_q,
        sm_scale=_scale(problem),
        logit_cap=problem.softcap,
    )
    return {"o": o.reshape(*tensors["q"].shape[:-1], -1)}


def mla_decode(splits, problem, tensors):
    """SGLang's two stages, without the rotary embedding. They take no descales, so with fp8 the caller applies them."""
    is_fp8 = problem.dtype == "fp8"
    q_descale, k_descale = (np.float32(tensors[f"{name}_descale"].item() if is_fp8 else 1) for name in "qk")
    q = _packed_q(tensors)
    k = tensors["k"].flatten(0, 1)
    o = q.new_empty(*q.shape[:2], problem.hdim_v, dtype=torch.float32 if is_fp8 else q.dtype)
    _module("mla_decode_rope").decode_attention_fwd_grouped_rope(
        q,
        k,
        k[..., : problem.hdim_v],
        o,
        kv_indptr=_int32([0, *accumulate(problem.seqlens_k)]),
        kv_indices=_pool_rows(problem, lambda each: np.arange(each.seqlen_k)),
        k_pe_tokens=None,
        kv_lora_rank=problem.hdim_v,
        rotary_dim=None,
        cos_sin_cache=None,
        positions=None,
        attn_logits=q.new_empty(*q.shape[:2], splits, problem.hdim_v + 1, dtype=torch.float32),
        num_kv_splits=splits,
        sm_scale=float(np.float32(problem.softmax_scale) * q_descale * k_descale),
        logit_cap=problem.softcap,
    )
    o = (o * tensors["k_descale"]).bfloat16() if is_fp8 else o
    return {"o": o.reshape(*tensors["q"].shape[:-1], -1)}
