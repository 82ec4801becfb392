"""The parameters of the functions that the torch backend calls. Only names, order and being optional matter.

From aiter/ops/mha.py in the amd-aiter wheel and at e4048607a5, and flash_attn/flash_attn_interface.py at 0251105a2f.
"""

SIGNATURES = {
    "aiter 2025": {
        "mha_fwd": """
            q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, return_softmax_lse,
            return_dropout_randval, cu_seqlens_q=0, cu_seqlens_kv=0, out=0, bias=0, alibi_slopes=0, gen=0""",
        "fmha_v3_fwd": """
            q, k, v, dropout_p, softmax_scale, is_causal, window_size_left, window_size_right, return_softmax_lse,
            return_dropout_randval, how_v3_bf16_cvt, out=0, bias=0, alibi_slopes=0, gen=0""",
        "mha_varlen_fwd": """
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale,
            logits_soft_cap, zero_tensors, is_causal, window_size_left, window_size_right, return_softmax_lse,
            return_dropout_randval, out=0, block_table=0, bias=0, alibi_slopes=0, gen=0, cu_seqlens_q_padded=0,
            cu_seqlens_k_padded=0""",
        "fmha_v3_varlen_fwd": """
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale,
            logits_soft_cap, zero_tensors, is_causal, window_size_left, window_size_right, return_softmax_lse,
            return_dropout_randval, how_v3_bf16_cvt, out=0, block_table=0, bias=0, alibi_slopes=0, gen=0""",
        "mha_bwd": """
            dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
            window_size_right, deterministic, dq=0, dk=0, dv=0, dbias=0, bias=0, alibi_slopes=0, rng_state=0, gen=0""",
        "fmha_v3_bwd": """
            dout, q, k, v, out, softmax_lse, dropout_p, softmax_scale, is_causal, window_size_left,
            window_size_right, deterministic, is_v3_atomic_fp32, how_v3_bf16_cvt, dq=0, dk=0, dv=0, alibi_slopes=0,
            rng_state=0, gen=0""",
        "mha_varlen_bwd": """
            dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
            softmax_scale, zero_tensors, is_causal, window_size_left, window_size_right, deterministic, dq=0, dk=0,
            dv=0, alibi_slopes=0, rng_state=0, gen=0, cu_seqlens_q_padded=0, cu_seqlens_k_padded=0""",
        "fmha_v3_varlen_bwd": """
            dout, q, k, v, out, softmax_lse, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
            softmax_scale, zero_tensors, is_causal, window_size_left, window_size_right, deterministic,
            is_v3_atomic_fp32, how_v3_bf16_cvt, dq=0, dk=0, dv=0, alibi_slopes=0, rng_state=0, gen=0,
            cu_seqlens_q_padded=0, cu_seqlens_k_padded=0""",
        "_flash_attn_forward": """
            q, k, v, dropout_p, softmax_scale, causal, window_size_left, window_size_right, bias, alibi_slopes,
            return_lse, return_softmax, how_v3_bf16_cvt=0, cu_seqlens_q=0, cu_seqlens_kv=0""",
        "_flash_attn_backward": """
            dout, q, k, v, out, softmax_lse, dq, dk, dv, dbias, dropout_p, softmax_scale, causal, window_size_left,
            window_size_right, bias, alibi_slopes, deterministic, rng_state=0, is_v3_atomic_fp32=0,
            how_v3_bf16_cvt=0""",
        "_flash_attn_varlen_forward": """
            q, k, v, cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded, max_seqlen_q,
            max_seqlen_k, min_seqlen_q, dropout_p, softmax_scale, causal, logits_soft_cap=0, window_size_left=0,
            window_size_right=0, bias=0, alibi_slopes=0, return_lse=0, return_softmax=0, how_v3_bf16_cvt=0,
            block_table=0, out=0, zero_tensors=0""",
        "_flash_attn_varlen_backward": """
            dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k,
            dropout_p, softmax_scale, causal, window_size_left, window_size_right, alibi_slopes, deterministic,
            rng_state=0, is_v3_atomic_fp32=0, how_v3_bf16_cvt=0, zero_tensors=0, cu_seqlens_q_padded=0,
            cu_seqlens_k_padded=0""",
    },
    "aiter 2026": {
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
    },
    "flash_attn": {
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
    },
}
