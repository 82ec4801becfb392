"""`flash_attn`'s functions, as its ROCm build runs them on CK Tile (Dao-AILab/flash-attention 0251105a)."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

from fmha_ref.compat.call import Call, Tensor, common_options, group_options, refuse_paging, window_of
from fmha_ref.compat.target import current, modelling
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel, NotModelled

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "modelling",
]

_MAX_HDIM = 256


class _CkCall(Call):
    """The two short cuts of the host code in csrc/flash_attn_ck."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        if not k.shape[-3]:
            return q.new_zeros(q.shape), q.float().new_full((*q.shape[:-3], q.shape[-2], q.shape[-3]), math.inf)
        heads, kv_heads, options = q.shape[-2], k.shape[-2], {**self.options, **self.forward_options}
        plain = max(options["window"]) < 0 and not options["dropout_p"] and options["alibi_slopes"] is None
        if not (plain and q.ndim == 4 and q.shape[1] == 1 and heads > kv_heads and heads % kv_heads == 0):
            return super().forward(q, k, v, bias)
        rows = q.reshape(len(q), kv_heads, heads // kv_heads, -1).transpose(1, 2)  # a group's heads become query rows
        out, lse = super().forward(rows, k, v, bias)
        return out.transpose(1, 2).reshape(q.shape), lse.reshape(len(q), heads, 1)


def _spec(q: Tensor) -> Spec:
    spec = current().spec("ck_tile")
    if spec.family == "flash_attn_2" or "bf16_cast" in spec.options or str(q.dtype) != "torch.bfloat16":
        return spec
    # setup.py builds CK with conversion 3, or on RDNA 5, where CK's own default truncates.
    return spec.with_options(bf16_cast="nearest_even") if spec.family in ("ck_tile", "rocm_ck") else spec


def _attend(
    qkv: tuple[Tensor, Tensor, Tensor],
    seqlens: tuple[int, int],
    options: Mapping[str, Any],
    causal: bool,
    window_size: Any,
    softcap: float,
    return_attn_probs: bool,
) -> Any:
    q, _, v = qkv
    spec = _spec(q)
    on_ck = spec.family != "flash_attn_2"
    if softcap > 0 and on_ck:
        raise NotModelled("softcap is refused, because flash-attention's CK build would ignore it without a word")
    if q.shape[-1] != v.shape[-1] or q.shape[-1] > _MAX_HDIM:
        raise NoKernel(f"flash-attention takes equal head dims up to {_MAX_HDIM}, not {q.shape[-1]} and {v.shape[-1]}")
    options = {**options, "window": window_of(window_size, causal, seqlens[1]), "softcap": max(softcap, 0)}
    one_row = seqlens[0] == 1 and options["alibi_slopes"] is None  # the forward then drops `causal`
    forward = {"window": window_of(window_size, causal and not one_row, seqlens[1])}
    call = (_CkCall if on_ck else Call)(spec, options, forward)
    out, lse = call(*qkv)
    return (out, lse, call.dropout_bytes(q, seqlens[1])) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """On `[batch, seqlen, heads, dim]`. Gives `out`, or with `return_attn_probs` also `lse` and dropout's bytes."""
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    return _attend((q, k, v), (q.shape[1], k.shape[1]), options, causal, window_size, softcap, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[batch, seqlen, 2, kv_heads, dim]`."""
    k, v = kv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[batch, seqlen, 3, heads, dim]`."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor = None,
) -> Any:
    """On `[total, heads, dim]`."""
    refuse_paging(block_table)
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    options |= group_options("q", cu_seqlens_q, max_seqlen_q) | group_options("k", cu_seqlens_k, max_seqlen_k)
    options |= {"max_seqlen_q": int(max_seqlen_q), "max_seqlen_k": int(max_seqlen_k)}
    seqlens = int(max_seqlen_q), int(max_seqlen_k)
    return _attend((q, k, v), seqlens, options, causal, window_size, softcap, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`kv` is `[total, 2, kv_heads, dim]`."""
    k, v = kv.unbind(1)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, *lengths, *rest)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Any = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`qkv` is `[total, 3, heads, dim]`."""
    q, k, v = qkv.unbind(1)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest)


def flash_attn_with_kvcache(*arguments: Any, **keywords: Any) -> NoReturn:
    """Refused when called. The name is here so that a test file that imports it can run its other tests."""
    raise NotModelled("flash_attn_with_kvcache (append-KV, paged KV, rotary embedding) is not modelled")
