"""What flash-attention, AITER, vLLM and SGLang call the parts of a paged call. Dumps and Python take them all."""

import re
from collections.abc import Iterable

# Each of our names, and its aliases. They hold only in a paged call, where they come before all other meanings.
_INTEGERS = {
    "block_table": "block_tables page_table block_table_tensor",
    "kv_page_indices": "kv_indices paged_kv_indices",
    "kv_indptr": "paged_kv_indptr",
    "kv_last_page_lens": "kv_last_page_len paged_kv_last_page_len",
    "cache_batch_idx": "",
    "cache_seqlens": "cache_seqlens_int32",
    "seqlens_k": "seqused_k seq_lens context_lens kv_lens seqlen_k b_seq_len",
    "cu_seqlens_q": "qo_indptr query_start_loc cu_query_lens",
    "held_pages": "",
}
_CACHES = {
    "k_cache": "key_cache k_buffer ckv_cache",
    "v_cache": "value_cache v_buffer",
    "kv_cache": "kv_buffer paged_kv_cache kv_c_and_k_pe_cache",
    "k_pe": "k_rope kpe_cache",
}
_QUERIES = {"q_nope": "ql_nope", "q_pe": "q_rope", "qv": ""}
_SCALES = {"q_descale": "q_scale", "k_descale": "k_scale k_qscale", "v_descale": "v_scale v_qscale"}
_SCALES |= {"kv_descale": "kv_scale"}
_OPTIONS = {
    "page_size": "page_block_size block_size",
    "kv_heads": "num_kv_heads nhead_kv",
    "hdim_v": "head_dim_v v_head_dim kv_lora_rank",
    "kv_layout": "kv_cache_layout",
    "pool_pages": "",
    "max_seqlen_q": "max_query_len",
    "max_seqlen_k": "max_seq_len max_context_len",
}

INTEGERS = frozenset(_INTEGERS)
CACHES = frozenset(_CACHES)
QUERIES = frozenset(_QUERIES)
TENSORS = INTEGERS | CACHES | QUERIES | frozenset(_SCALES)
NAMES = TENSORS | frozenset(_OPTIONS)
# One of these shows that a call is paged. Other names, such as `seq_lens` and `kv_indices`, have other uses too.
_SIGNS = "block_table block_tables page_table block_table_tensor kv_page_indices paged_kv_indices cache_seqlens"
_SIGNS += " cache_batch_idx k_cache v_cache kv_cache kv_buffer q_nope q_pe k_pe qv page_block_size"
_PACKED_TABLE = {"kv_indptr", "kv_page_indices"}  # together they are a sign, under any of their names


def plain(name: str) -> str:
    """The name without letter case and punctuation, which do not count."""
    return re.sub("[^a-z0-9]", "", name.lower())


_ALIASES = _INTEGERS | _CACHES | _QUERIES | _SCALES | _OPTIONS
_OURS = {plain(alias): name for name, aliases in _ALIASES.items() for alias in (name, *aliases.split())}
_PLAIN_SIGNS = set(map(plain, _SIGNS.split()))


def paged_name(name: str) -> str | None:
    """The meaning that a name has in a paged call, if that gives it one."""
    return _OURS.get(plain(name))


def signs(names: Iterable[str]) -> set[str]:
    """Those of the names in a call that show that it is paged."""
    given = set(names)
    packed = {name for name in given if paged_name(name) in _PACKED_TABLE}
    found = {name for name in given if plain(name) in _PLAIN_SIGNS}
    return found | packed if set(map(paged_name, packed)) == _PACKED_TABLE else found
