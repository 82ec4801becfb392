"""`flash_attn`'s functions, as its ROCm build runs them on CK Tile.

Source: Dao-AILab/flash-attention at v2.8.3 and 0251105a, whose hosts test and change a call in the same way.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fmha_ref.compat.call import (
    HDIM_MULTIPLE,
    Call,
    CkCall,
    FoldingCall,
    Keywords,
    Outputs,
    Tensor,
    common_options,
    group_options,
    torch,
    window_of,
)
from fmha_ref.compat.paged import check_int32, on_paged_kernel, table_options
from fmha_ref.compat.target import current, modelling
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.problem import MAX_SEQLEN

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

Function = Callable[..., Outputs]
_MAX_HDIM = 256
_MAX_SPLITS = 128
# By architecture: the newest published release, or else the first that builds for it. None builds for gfx1250.
_RELEASES = {("gfx9",): "flash-attn-2.8.3", ("gfx11", "gfx120"): "flash-attn-main"}
_GENERATOR_FLAGS = {"receipt": "2", "optdim": "32+64+128+256"}  # which those two have of themselves


def _spec(q: Tensor) -> Spec:
    """The user's spec. What it leaves out is as flash-attention's setup.py builds CK."""
    spec = current().spec("ck_tile")
    if spec.family not in ("ck_tile", "rocm_ck"):
        return spec
    defaults = {}
    if spec.family == "ck_tile":
        release = next((name for archs, name in _RELEASES.items() if spec.arch.startswith(archs)), None)
        defaults = {"version": release} if release and "version" not in spec.options else dict(_GENERATOR_FLAGS)
    if str(q.dtype) == "torch.bfloat16":  # CK's own default truncates, but it is built with conversion 3, or on RDNA 5.
        defaults["bf16_cast"] = "nearest_even"
    return spec.with_options(**{name: value for name, value in defaults.items() if name not in spec.options})


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, options: Keywords) -> None:
    """Refuse what upstream's host refuses. It tests all this even for a call that launches no kernel."""
    varlen = "cu_seqlens_q" in options
    for name, x in (("q", q), ("k", k), ("v", v)):
        is_packed = varlen and (name == "q" or "block_table" not in options)
        axes = "[total, heads, dim]" if is_packed else "[batch, seqlen, heads, dim]"
        if x.ndim != (3 if is_packed else 4):
            raise BadInput(f"{name} has shape {list(x.shape)}; it must be {axes}")
        if x.dtype != q.dtype:
            raise BadInput(f"{name} is {x.dtype}, and q is {q.dtype}; they must have one type")
    if str(q.dtype) not in ("torch.float16", "torch.bfloat16"):
        raise NoKernel(f"flash-attention takes float16 and bfloat16, not {q.dtype}")
    if q.shape[-1] != v.shape[-1] or q.shape[-1] > _MAX_HDIM:
        raise NoKernel(f"flash-attention takes equal head dims up to {_MAX_HDIM}, not {q.shape[-1]} and {v.shape[-1]}")
    if k.shape != v.shape:
        raise BadInput(f"k has shape {list(k.shape)} and v {list(v.shape)}; they must have one shape")

    batch, key_batch = (len(options[f"cu_seqlens_{side}"]) - 1 for side in "qk") if varlen else (len(q), len(k))
    if "cache_seqlens" in options:
        key_batch = len(options["cache_seqlens"])
    if not 0 < batch == key_batch:
        raise BadInput(f"there are {batch} query and {key_batch} key sequences; give as many of each, and at least 1")
    heads = q.shape[-2]
    kv_heads = k.shape[-2]
    if not kv_heads or heads % kv_heads:
        raise BadInput(f"{heads} query heads are not a multiple of {kv_heads} KV heads")
    slopes = options["alibi_slopes"]
    if slopes is not None and (slopes.shape not in ((heads,), (batch, heads)) or slopes.stride(-1) != 1):
        raise BadInput(f"alibi_slopes must be [{heads}] or [{batch}, {heads}], with a contiguous last axis")


def _check_softcap(spec: Spec, softcap: float) -> None:
    if softcap > 0 and spec.family != "flash_attn_2":
        raise NotModelled("softcap is refused, because flash-attention's CK build silently ignores it")


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Keywords,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    return_attn_probs: bool,
) -> Outputs:
    _check_tensors(q, k, v, options)
    seqlen_q = options.get("max_seqlen_q", q.shape[1])
    seqlen_k = options.get("max_seqlen_k", k.shape[1])
    spec = _spec(q)
    on_ck = spec.family != "flash_attn_2"
    _check_softcap(spec, softcap)
    if "block_table" in options:
        spec = on_paged_kernel(spec, "splitkv")
    options = {**options, "window": window_of(window_size, causal, seqlen_k), "softcap": max(softcap, 0)}
    if on_ck and min(window_size[0], window_size[1]) < -1:  # This host takes the kernel without a mask only for -1.
        options["mask"] = "bottom_right"
    one_row = seqlen_q == 1 and options["alibi_slopes"] is None  # the forward then drops `causal`
    forward = {"window": window_of(window_size, causal and not one_row, seqlen_k)}
    call = (CkCall if on_ck else Call)(spec, options, forward)
    out, lse = call(q, k, v)
    return (out, lse, call.dropout_bytes(q, seqlen_k)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Outputs:
    """Attention on `[batch, seqlen, heads, dim]`. Gives `out`; `return_attn_probs` adds `lse` and dropout's bytes."""
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    return _attend(q, k, v, options, causal, window_size, softcap, return_attn_probs)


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
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Outputs:
    """Attention on packed sequences, `[total, heads, dim]`. Gives what `flash_attn_func` gives."""
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    if block_table is not None:
        options = table_options(_spec(q), block_table, k, options)
    options |= group_options("q", cu_seqlens_q, max_seqlen_q)
    options |= group_options("k", cu_seqlens_k, max_seqlen_k)
    return _attend(q, k, v, options, causal, window_size, softcap, return_attn_probs)


def _continues_as(unpacked: Function, first: str) -> Callable[[Function], Function]:
    """Show the parameters of `unpacked` from `first` on in place of `*rest, **keywords`, as upstream has them."""

    def with_signature(packed: Function) -> Function:
        own = list(inspect.signature(packed).parameters.values())[:-2]
        shared = inspect.signature(unpacked).parameters
        names = [name for name in shared if name != "block_table"]
        vars(packed)["__signature__"] = inspect.Signature(own + [shared[name] for name in names[names.index(first) :]])
        return packed

    return with_signature


@_continues_as(flash_attn_func, "dropout_p")
def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **keywords: Any) -> Outputs:
    """As `flash_attn_func`, with `kv` packed as `[batch, seqlen, 2, kv_heads, dim]`."""
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *rest, **keywords)


@_continues_as(flash_attn_func, "dropout_p")
def flash_attn_qkvpacked_func(qkv: Tensor, *rest: Any, **keywords: Any) -> Outputs:
    """As `flash_attn_func`, with `qkv` packed as `[batch, seqlen, 3, heads, dim]`."""
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *rest, **keywords)


@_continues_as(flash_attn_varlen_func, "cu_seqlens_q")
def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *rest: Any, **keywords: Any) -> Outputs:
    """As `flash_attn_varlen_func`, with `kv` packed as `[total, 2, kv_heads, dim]`."""
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *rest, **keywords)


@_continues_as(flash_attn_varlen_func, "dropout_p")
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *rest: Any, **keywords: Any
) -> Outputs:
    """As `flash_attn_varlen_func`, with `qkv` packed as `[total, 3, heads, dim]`."""
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *rest, **keywords)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Outputs:
    """Attention on a cache, paged or dense, by CK's split-KV forward. Gives `out`, and `lse` if asked for."""
    if k is not None or v is not None:
        raise NotModelled("k and v ask for append-KV, which is not modelled. Write them to the cache first")
    if rotary_cos is not None or rotary_sin is not None:
        raise NotModelled("rotary_cos and rotary_sin ask for rotary embedding, which is not modelled")
    if cache_leftpad is not None:
        raise NotModelled("cache_leftpad is refused, because flash-attention's CK build silently ignores it")
    spec = _with_splits(_spec(q), num_splits)
    _check_softcap(spec, softcap)
    options = common_options(q, 0.0, softmax_scale, alibi_slopes, False)
    options["cache_seqlens"] = _cache_lengths(cache_seqlens, len(q))
    if block_table is not None:
        options = table_options(spec, block_table, k_cache, options)
        options["max_seqlen_k"] = block_table.shape[1] * k_cache.shape[1]
    if cache_batch_idx is not None:
        options["cache_batch_idx"] = check_int32("cache_batch_idx", cache_batch_idx, 1)
    _check_tensors(q, k_cache, v_cache, options)

    # Unlike the other hosts, this one makes its mask before it drops a side of the window that is too long.
    causal = causal and (q.shape[1] != 1 or alibi_slopes is not None)
    options["window"] = window_of(window_size, causal, MAX_SEQLEN)
    if min(window_size[0], window_size[1]) < -1:
        options["mask"] = "bottom_right"
    kind = Call if q.shape[-1] % HDIM_MULTIPLE else FoldingCall
    with torch.no_grad():
        if block_table is None and spec.family == "ck_tile":
            out, lse = _on_dense_cache(kind(spec, options), q, k_cache, v_cache)
        else:
            out, lse = kind(on_paged_kernel(spec, "splitkv"), options)(q, k_cache, v_cache)
    return (out, lse) if return_softmax_lse else out


def _with_splits(spec: Spec, num_splits: int) -> Spec:
    """The host's own heuristic always gives one split, since it counts one tile of keys."""
    if spec.family == "flash_attn_2":
        raise NotModelled(f"flash_attn_with_kvcache is modelled on CK Tile only, and not on {spec}")
    if num_splits > _MAX_SPLITS:
        raise NoKernel(f"num_splits is {num_splits}; flash-attention takes up to {_MAX_SPLITS}")
    if num_splits > 0 or (spec.family == "ck_tile" and "splits" not in spec.options):
        return spec.with_options(splits=max(num_splits, 1))
    return spec


def _cache_lengths(cache_seqlens: int | Tensor | None, batch: int) -> Tensor:
    if cache_seqlens is None:
        raise NotModelled("cache_seqlens=None is refused, because flash-attention's CK build then reads no key at all")
    if isinstance(cache_seqlens, int):
        return torch.full((batch,), cache_seqlens, dtype=torch.int32, device="cpu")
    return check_int32("cache_seqlens", cache_seqlens, 1)


def _on_dense_cache(call: Call, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """CK's instance without pages cuts its splits elsewhere than the paged one does, so its bits differ.

    A problem without pages has one `seqlen_k`, so this makes a call for each length.
    """
    options = dict(call.options)
    lengths = options.pop("cache_seqlens").cpu()
    rows = options.pop("cache_batch_idx", torch.arange(len(q), device="cpu")).cpu().long()
    if len(rows) != len(q) or not ((rows >= 0) & (rows < len(k))).all():
        raise BadInput(f"each of the {len(q)} sequences needs one of the cache's {len(k)} rows; see cache_batch_idx")
    if not ((lengths >= 0) & (lengths <= k.shape[1])).all():
        raise BadInput(f"cache_seqlens must lie between 0 and the cache's {k.shape[1]} keys")
    out = q.new_empty(q.shape)
    lse = q.new_empty((len(q), q.shape[2], q.shape[1]), dtype=torch.float32)
    slopes = options["alibi_slopes"]
    for length in lengths.unique().tolist():
        chosen = lengths == length
        if slopes is not None and slopes.ndim == 2:
            options["alibi_slopes"] = slopes[chosen]
        keys = (rows[chosen], slice(length))
        out[chosen], lse[chosen] = replace(call, options=dict(options))(q[chosen], k[keys], v[keys])
    return out, lse
