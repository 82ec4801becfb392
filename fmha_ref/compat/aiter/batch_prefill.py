"""AITER's batch prefill. Source: aiter/ops/mha.py and csrc/py_itfs_ck/mha_batch_prefill_kernels.cu at e4048607a5."""

from collections.abc import Sequence

from fmha_ref.compat.aiter.functions import add_descales, call_of, narrowed, paged_module, spec_of, store
from fmha_ref.compat.call import CkCall, Keywords, Outputs, Tensor, common_options, group_options
from fmha_ref.compat.paged import check_int32
from fmha_ref.families.aiter.family import CK
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.paging import VECTOR_BYTES
from fmha_ref.problem.tensors import DESCALES


def batch_prefill(given: Keywords) -> CkCall:
    """The call that the operator's host makes of its arguments."""
    q = given["q"]
    _check_tensors(q, given["k"], given["v"])
    options = common_options(q, given["dropout_p"], given["softmax_scale"], given.get("alibi_slopes"), False)
    options |= group_options("q", given["cu_seqlens_q"], given["max_seqlen_q"])
    options |= _table(given) | {"max_seqlen_k": int(given["max_seqlen_k"])}
    add_descales(options, {name: given[name] for name in DESCALES if given.get(name) is not None})

    spec = paged_module(narrowed(spec_of(), CK, q), "batch_prefill")
    if spec.family == "ck_tile":
        kv_layout = "vectorized" if given["k"].ndim == 5 else "linear"
        spec = spec.with_options(kv_layout=kv_layout, kv_table="vllm" if "block_table" in options else "sglang")
    causal = given["is_causal"] and (given["max_seqlen_q"] != 1 or given.get("alibi_slopes") is not None)
    window_size = (given["window_size_left"], given["window_size_right"], given.get("sink_size", 0))
    softcap = given.get("logits_soft_cap", 0.0)
    call = call_of(spec, options, causal, window_size, options["max_seqlen_k"], given.get("sink_ptr"), softcap=softcap)
    return CkCall(call.spec, call.options, call.forward_options)


def _check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if k.ndim != v.ndim or k.ndim not in (3, 4, 5):
        raise BadInput(
            f"k has shape {list(k.shape)} and v {list(v.shape)}. Both must be [pages, page_size, kv_heads, dim], "
            "or lack the page size if that is 1, or be vectorised with five axes"
        )
    vector = VECTOR_BYTES // q.element_size()
    hdim_v = v.shape[3 if v.ndim == 5 else -1]
    if q.shape[-1] % vector or hdim_v % vector:
        raise BadInput(f"the head dims are {q.shape[-1]} and {hdim_v}; batch prefill takes multiples of {vector}")
    if k.stride(-1) != 1 or v.stride(-1) != 1:
        raise BadInput("batch prefill takes k and v only with a contiguous last axis")


def _table(given: Keywords) -> Keywords:
    """With a block_table, the kernel does not read the packed one."""
    if given.get("block_table") is not None:
        if given.get("seqlen_k") is None:
            raise BadInput("block_table needs seqlen_k: how many keys each sequence has")
        table = check_int32("block_table", given["block_table"], 2)
        return {"block_table": table, "seqlens_k": check_int32("seqlen_k", given["seqlen_k"], 1)}
    names = ("kv_indptr", "kv_page_indices", "kv_last_page_lens")
    return {name: check_int32(name, given[name], 1) for name in names if given.get(name) is not None}


def mha_batch_prefill_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: Tensor | None = None,
    kv_last_page_lens: Tensor | None = None,
    block_table: Tensor | None = None,
    seqlen_k: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    kv_block_descale: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    sink_size: int = 0,
) -> Outputs:
    """Attention of packed queries on a pool of pages. Gives `out`, then `lse` and dropout's bytes if asked for."""
    given = dict(locals(), is_causal=causal, window_size_left=window_size[0], window_size_right=window_size[1])
    if kv_block_descale is not None:
        raise NotModelled("kv_block_descale asks for a scale for each page, which is not modelled")
    call = batch_prefill(given)
    result, lse = call.forward(q, k, v, None)
    results = [store("out", result, out), lse] if return_lse else [store("out", result, out)]
    if return_attn_probs:
        results.append(call.dropout_bytes(q, int(max_seqlen_k)))
    return tuple(results) if len(results) > 1 else results[0]
