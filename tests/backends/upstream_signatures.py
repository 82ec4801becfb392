"""The parameters of the functions that the torch backend calls. Only their names and being optional matter.

From aiter/ops/mha.py at each tag and e4048607a5, and flash_attn/flash_attn_interface.py at each tag and 0251105a2f.
"""

from fmha_ref.families.torch_library import version_numbers

# The newest signatures. `=0` marks an optional parameter.
_AITER = {
    "mha_fwd": """
        q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, sink_size,
        return_softmax_lse, return_dropout_randval, cu_seqlens_q=0, cu_seqlens_kv=0, out=0, bias=0,
        alibi_slopes=0, q_descale=0, k_descale=0, v_descale=0, sink_ptr=0, gen=0""",
    "fmha_v3_fwd": """
        q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, return_softmax_lse,
        return_dropout_randval, how_v3_bf16_cvt, out=0, bias=0, alibi_slopes=0, q_descale=0, k_descale=0,
        v_descale=0, gen=0""",
    "mha_varlen_fwd": """
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale,
        logits_soft_cap, zero_tensors, is_causal, window_size_left, window_size_right, sink_size,
        return_softmax_lse, return_dropout_randval, out=0, block_table=0, bias=0, alibi_slopes=0, q_descale=0,
        k_descale=0, v_descale=0, gen=0, cu_seqlens_q_padded=0, cu_seqlens_k_padded=0, sink_ptr=0""",
    "fmha_v3_varlen_fwd": """
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale,
        logits_soft_cap, zero_tensors, is_causal, window_size_left, window_size_right, return_softmax_lse,
        return_dropout_randval, how_v3_bf16_cvt, out=0, block_table=0, bias=0, alibi_slopes=0, q_descale=0,
        k_descale=0, v_descale=0, gen=0, cu_seqlens_q_padded=0, cu_seqlens_k_padded=0""",
    "mha_bwd": """
        dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
        window_size_right, deterministic, dq=0, dk=0, dv=0, dbias=0, bias=0, alibi_slopes=0, rng_state=0, gen=0,
        sink=0, d_sink=0""",
    "fmha_v3_bwd": """
        dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
        window_size_right, deterministic, is_v3_atomic_fp32, how_v3_bf16_cvt, dq=0, dk=0, dv=0, alibi_slopes=0,
        rng_state=0, gen=0""",
    "mha_varlen_bwd": """
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, zero_tensors, is_causal, window_size_left, window_size_right, deterministic, dq=0, dk=0,
        dv=0, alibi_slopes=0, rng_state=0, gen=0, cu_seqlens_q_padded=0, cu_seqlens_k_padded=0, sink=0, d_sink=0""",
    "fmha_v3_varlen_bwd": """
        dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
        softmax_scale, zero_tensors, is_causal, window_size_left, window_size_right, deterministic,
        is_v3_atomic_fp32, how_v3_bf16_cvt, dq=0, dk=0, dv=0, alibi_slopes=0, rng_state=0, gen=0,
        cu_seqlens_q_padded=0, cu_seqlens_k_padded=0""",
    "_flash_attn_forward": """
        q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, sink_size, bias,
        alibi_slopes, q_descale, k_descale, v_descale, return_lse, return_softmax, how_v3_bf16_cvt=0,
        cu_seqlens_q=0, cu_seqlens_kv=0, sink_ptr=0, out=0, num_splits=0""",
    "_flash_attn_backward": """
        dout, q, k, v, out, softmax_lse, dq, dk, dv, dbias, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, bias, alibi_slopes, deterministic, rng_state=0, is_v3_atomic_fp32=0,
        how_v3_bf16_cvt=0, sink=0, d_sink=0""",
    "_flash_attn_varlen_forward": """
        q, k, v, cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded, max_seqlen_q,
        max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale, causal, logits_soft_cap=0, window_size_left=0,
        window_size_right=0, sink_size=0, bias=0, alibi_slopes=0, q_descale=0, k_descale=0, v_descale=0,
        return_lse=0, return_softmax=0, how_v3_bf16_cvt=0, block_table=0, out=0, zero_tensors=0, sink_ptr=0""",
    "_flash_attn_varlen_backward": """
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size_left, window_size_right, alibi_slopes, deterministic,
        rng_state=0, is_v3_atomic_fp32=0, how_v3_bf16_cvt=0, zero_tensors=0, cu_seqlens_q_padded=0,
        cu_seqlens_k_padded=0, sink=0, d_sink=0""",
}
_FLASH_ATTN = {
    "_flash_attn_forward": """
        q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
        return_softmax""",
    "_flash_attn_varlen_forward": """
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
        window_size_left=0, window_size_right=0, softcap=0, alibi_slopes=0, return_softmax=0, block_table=0,
        leftpad_k=0, seqused_k=0, zero_tensors=0, num_splits=0""",
    "_flash_attn_backward": """
        dout, q, k, v, out, softmax_lse, dq, dk, dv, dropout_p, softmax_scale, causal, window_size_left,
        window_size_right, softcap, alibi_slopes, deterministic, rng_state=0""",
    "_flash_attn_varlen_backward": """
        dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
        dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes,
        deterministic, rng_state=0, zero_tensors=0""",
}

_CK_FORWARDS = "mha_fwd mha_varlen_fwd _flash_attn_forward _flash_attn_varlen_forward"
_CK_BACKWARDS = "mha_bwd mha_varlen_bwd _flash_attn_backward _flash_attn_varlen_backward"
_DESCALES = "q_descale k_descale v_descale"
_PADDED = "cu_seqlens_q_padded cu_seqlens_k_padded"

# Newest first: the version of a change, its functions, the parameters that it added, and those that it removed.
CHANGES = {
    "aiter": [
        ("0.1.16", "_flash_attn_forward", "num_splits", ""),
        ("0.1.13", "_flash_attn_forward", "out", ""),
        ("0.1.12", _CK_BACKWARDS, "sink d_sink", "sink_ptr=0"),
        ("0.1.11", "fmha_v3_fwd fmha_v3_varlen_fwd", _DESCALES, ""),
        ("0.1.10", f"{_CK_FORWARDS} {_CK_BACKWARDS}", "sink_ptr", ""),
        ("0.1.8", _CK_FORWARDS, "sink_size", ""),
        ("0.1.8", "fmha_v3_varlen_fwd", _PADDED, ""),
        ("0.1.7.post3", _CK_FORWARDS, _DESCALES, ""),
        ("0.1.6.post2", "fmha_v3_fwd _flash_attn_forward", "how_v3_bf16_cvt", ""),
        ("0.1.6.post2", "mha_varlen_bwd fmha_v3_varlen_bwd _flash_attn_varlen_backward", _PADDED, ""),
        ("0.1.5.post4", "mha_fwd _flash_attn_forward", "cu_seqlens_q cu_seqlens_kv", ""),
        ("0.1.5.post4", "mha_varlen_fwd _flash_attn_varlen_forward", _PADDED, ""),
        ("0.1.5", "_flash_attn_varlen_forward", "how_v3_bf16_cvt", ""),
        ("0.1.5", "mha_varlen_bwd", "", "custom_build_args=0"),
    ],
    "flash_attn": [
        ("2.8.4", "_flash_attn_varlen_forward", "num_splits", ""),
        ("2.7.3", "_flash_attn_varlen_forward _flash_attn_varlen_backward", "zero_tensors", ""),
        ("2.7.0", "_flash_attn_varlen_forward", "window_size_left window_size_right", "window_size=0"),
        (
            "2.7.0",
            "_flash_attn_forward _flash_attn_backward _flash_attn_varlen_backward",
            "window_size_left window_size_right",
            "window_size",
        ),
    ],
}


def signatures(package, version):
    """The parameters of each function, from AITER 0.1.4 and flash-attn 2.6.2 on."""
    newest = _AITER if package == "aiter" else _FLASH_ATTN
    found = {function: text.replace(",", " ").split() for function, text in newest.items()}
    for first, functions, added, removed in CHANGES[package]:
        for function in functions.split() if version_numbers(version) < version_numbers(first) else ():
            found[function] = [name for name in found[function] if name.removesuffix("=0") not in added.split()]
            found[function] += removed.split()
    if package == "aiter" and version_numbers(version) < (0, 1, 5):
        del found["fmha_v3_varlen_fwd"]
    return found
