"""One paged decode and one MLA decode, in each of the forms in which a library takes them."""

import functools

import ml_dtypes
import numpy as np

import fmha_ref

BF16 = np.dtype(ml_dtypes.bfloat16)
KERNEL = "generic:gfx942"
LENGTHS = np.array([37, 16, 5], np.int32)
TABLE = np.array([[6, 1, 4], [3, 0, 0], [6, 0, 0]], np.int32)  # the last sequence shares a page with the first
STARTS = np.array([0, 3, 4, 5], np.int32)
PACKED = {
    "kv_indptr": STARTS,
    "kv_page_indices": np.array([6, 1, 4, 3, 6], np.int32),
    "kv_last_page_lens": np.array([5, 16, 5], np.int32),
}
CU_K = np.array([0, 37, 53, 58], np.int32)
ONE_ROW_EACH = np.arange(4, dtype=np.int32)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(BF16)


Q = normal(0, 3, 1, 4, 32)
K = normal(1, 7, 16, 2, 32)
V = normal(2, 7, 16, 2, 32)
MLA_Q = normal(3, 3, 1, 4, 576)
MLA_K = normal(4, 7, 16, 1, 576)


def keys_of(pool):
    """All sequences' keys, back to back."""
    return np.concatenate([pool[row].reshape(-1, *pool.shape[2:])[:n] for row, n in zip(TABLE, LENGTHS, strict=True)])


@functools.cache
def expected(mla=False):
    """The kernel's o for the same keys without pages, as [batch, heads, dim]."""
    q, k, v = (MLA_Q, MLA_K, MLA_K[..., :512]) if mla else (Q, K, V)
    lengths = {"cu_seqlens_q": ONE_ROW_EACH, "cu_seqlens_k": CU_K}
    return fmha_ref.forward(q[:, 0], keys_of(k), keys_of(v), kernel=KERNEL, **lengths).o


def stored(x, *axes):
    return np.ascontiguousarray(x.transpose(axes))


def heads_first(pool):
    return stored(pool, 0, 2, 1, 3)


def vllm_k(pool):
    return stored(pool.reshape(*pool.shape[:3], -1, 8), 0, 2, 3, 1, 4)


def vllm_v(pool):
    return stored(pool, 0, 2, 3, 1)


def aiter_v(pool):
    return stored(pool.reshape(len(pool), -1, 8, *pool.shape[2:]), 0, 3, 1, 4, 2)


def dense_cache(pool):
    """Each sequence in a row of its own, in reverse order."""
    return np.ascontiguousarray(pool[TABLE].reshape(3, 48, *pool.shape[2:])[::-1])


def slots():
    """SGLang's packed table, with an entry for each token."""
    return {"kv_indptr": CU_K, "kv_indices": keys_of(np.arange(7 * 16, dtype=np.int32).reshape(7, 16))}


VLLM = {"block_tables": TABLE, "seq_lens": LENGTHS}
FLASH = {"block_table": TABLE, "cache_seqlens": LENGTHS}
VLLM_ON_ROCM = np.stack([vllm_k(K).reshape(7, -1), vllm_v(V).reshape(7, -1)])

# The entries of a dump. The first ones are Python's positional arguments, and the others its keywords.
CALLS = {
    "ours": {"q": Q, "k": K, "v": V, "block_table": TABLE, "seqlens_k": LENGTHS},
    "flash_attn_with_kvcache": {"q": Q, "k_cache": K, "v_cache": V, **FLASH},
    "lists": {"q": Q, "k": K, "v": V, "page_table": [[6, 1, 4], [3], [6]], "seqused_k": [37, 16, 5]},
    "varlen": {"q": Q[:, 0], "k": K, "v": V, "block_table": TABLE, "cu_seqlens_q": ONE_ROW_EACH, "cu_seqlens_k": CU_K},
    "dense cache": {
        "q": Q,
        "k_cache": dense_cache(K),
        "v_cache": dense_cache(V),
        "cache_seqlens": LENGTHS,
        "cache_batch_idx": np.array([2, 1, 0], np.int32),
    },
    "vllm": {"query": Q[:, 0], "key_cache": vllm_k(K), "value_cache": vllm_v(V), **VLLM, "k_scale": 1.0},
    "pa_fwd_asm": {"Q": Q[:, 0], "K": vllm_k(K), "V": aiter_v(V), "block_tables": TABLE, "context_lens": LENGTHS},
    "heads first": {"q": Q, "k": heads_first(K), "v": heads_first(V), **PACKED, "kv_cache_layout": "HND"},
    "2, pages": {"q": Q[:, 0], "kv_cache": np.stack([K, V]), **VLLM, "query_start_loc": ONE_ROW_EACH},
    "pages, 2": {"q": Q[:, 0], "kv_cache": np.stack([K, V], 1), **PACKED, "qo_indptr": ONE_ROW_EACH},
    "vllm on rocm": {"q": Q[:, 0], "kv_cache": VLLM_ON_ROCM, **VLLM, "num_kv_heads": 2, "kv_layout": "2phdsx"},
    "sglang": {"q": Q[:, 0], "k_buffer": K.reshape(-1, 2, 32), "v_buffer": V.reshape(-1, 2, 32), **slots()},
    "tokens": {"q": Q, "k": K.reshape(-1, 2, 32), "v": V.reshape(-1, 2, 32), **FLASH, "page_size": 16},
    "held pages": {
        **{"q": Q, "k": K[[1, 3, 4, 6]], "v": V[[1, 3, 4, 6]], **FLASH},
        **{"held_pages": np.array([1, 3, 4, 6]), "pool_pages": 2**24},
    },
}
MLA_CALLS = {
    "mla view": {"q": MLA_Q, "k": MLA_K, "v": MLA_K[..., :512], **FLASH},
    "mla_decode_fwd": {"q": MLA_Q[:, 0], "kv_buffer": MLA_K, "qo_indptr": ONE_ROW_EACH, **PACKED},
    "flash_mla": {"q": MLA_Q, "k_cache": MLA_K, **FLASH, "head_dim_v": 512},
    "mla in vllm": {"q_nope": MLA_Q[:, 0, :, :512], "kv_cache": MLA_K[:, :, 0], "q_pe": MLA_Q[:, 0, :, 512:], **VLLM},
    "mla in sglang": {"q": MLA_Q[:, 0], "kv_buffer": MLA_K.reshape(-1, 1, 576), **slots()},
    "qv": {"q": MLA_Q[..., 512:], "k": MLA_K[..., 512:], "v": MLA_K[..., :512], "qv": MLA_Q[..., :512], **FLASH},
    "two pools": {"q": MLA_Q, "ckv_cache": MLA_K[:, :, 0, :512], "k_pe": MLA_K[:, :, 0, 512:], **FLASH},
}


def arguments(call):
    """The positional arguments and the keywords with which Python makes this call."""
    names = list(call)
    count = 3 if names[2].lower().startswith("v") else 2
    return [call[name] for name in names[:count]], {name: call[name] for name in names[count:]}
