"""`torch.nn.functional.scaled_dot_product_attention`, on the kernel that the drop-ins' target names.

Source: aten/src/ATen/native/transformers/attention.cpp and torch/nn/attention/bias.py in PyTorch.
"""

import math

from fmha_ref.compat.call import Call, Tensor, common_options, torch
from fmha_ref.compat.target import current, modelling
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.masks import Mask

__all__ = ["modelling", "scaled_dot_product_attention"]

Shape = tuple[int, ...]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention on `[..., heads, seqlen, dim]`. `is_causal` is aligned top left, and `attn_mask` becomes a bias."""
    query, key, value = map(_autocast, (query, key, value))
    _check_tensors(query, key, value)
    if is_causal and attn_mask is not None:
        raise BadInput("attn_mask cannot be given with is_causal=True")
    seqlen_q = query.shape[-2]
    seqlen_k = key.shape[-2]
    leading = _leading_axes(query, key, value, enable_gqa)

    mask: Mask = "top_left" if is_causal else "none"
    bias = None
    if attn_mask is not None and _is_causal_bias(attn_mask):
        mask = _alignment(attn_mask, seqlen_q, seqlen_k)
    elif attn_mask is not None:
        bias = _bias(_additive(attn_mask, query.dtype), leading, seqlen_q, seqlen_k)

    out_shape = (*leading, seqlen_q, value.shape[-1])
    if 0 in out_shape or seqlen_k == 0:  # No kernel runs. The sums give each input a gradient of zeros.
        return query.new_zeros(out_shape) + sum(x[..., :0].sum() for x in (query, key, value))

    kv_heads = math.lcm(_heads(key), _heads(value))
    q = _as_bshd(query, leading[:-1], leading[-1] if leading else 1)
    k = _as_bshd(key, leading[:-1], kv_heads)
    v = _as_bshd(value, leading[:-1], kv_heads)
    deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    options = common_options(q, dropout_p, scale, None, deterministic and not only_warns)
    out, _ = Call(_spec(), options | {"mask": mask})(q, k, v, bias)
    return out.transpose(1, 2).reshape(out_shape)


def _spec() -> Spec:
    """On an H100, PyTorch's default is cuDNN's kernel."""
    target = current()
    return Spec.parse("generic:sm90,preset=cudnn") if target.text.lower() == "sm90" else target.spec()


def _autocast(x: Tensor) -> Tensor:
    """Under autocast, torch gives the kernel every float but float64 in the lower precision."""
    device = x.device.type
    if torch.is_autocast_enabled(device) and x.is_floating_point() and x.dtype != torch.float64:
        return x.to(torch.get_autocast_dtype(device))
    return x


def _check_tensors(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, x in (("query", query), ("key", key), ("value", value)):
        if x.is_nested:
            raise NotModelled(f"{name} is a nested tensor, which is not modelled; use flash_attn_varlen_func")
        if x.ndim < 2:
            raise BadInput(f"{name} has shape {list(x.shape)}; it must be [..., seqlen, dim]")
        if x.dtype != query.dtype:
            raise BadInput(f"{name} is {x.dtype}, and query is {query.dtype}; they must have one type")
    if query.shape[-1] != key.shape[-1] or not query.shape[-1]:
        raise BadInput(f"query has head dim {query.shape[-1]} and key {key.shape[-1]}; they must be equal and above 0")
    if key.shape[-2] != value.shape[-2]:
        raise BadInput(f"key has {key.shape[-2]} rows and value {value.shape[-2]}; they must have as many")


def _heads(x: Tensor) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def _leading_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> Shape:
    """The result's axes before its rows. The last of them is the heads, and the others are the batch."""
    shapes = [query.shape[:-2]]
    for name, x in (("key", key), ("value", value)):
        if not enable_gqa:
            shapes.append(x.shape[:-2])
        elif _heads(x) and _heads(query) % _heads(x) == 0:
            shapes.append((*x.shape[:-3], _heads(query)))
        else:
            raise BadInput(f"{_heads(query)} query heads are not a multiple of {_heads(x)} {name} heads")
    try:
        return tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError as error:
        given = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
        hint = "" if enable_gqa else "; grouped heads need enable_gqa=True"
        raise BadInput(f"{given} do not broadcast{hint}") from error


def _as_bshd(x: Tensor, batch_axes: Shape, heads: int) -> Tensor:
    """`[batch, seqlen, heads, dim]`. It is a view where it can be, so that the kernel sees the caller's strides."""
    if _heads(x) not in (1, heads):
        x = x.repeat_interleave(heads // _heads(x), dim=-3)
    seqlen, hdim = x.shape[-2:]
    return x.expand(*batch_axes, heads, seqlen, hdim).reshape(-1, heads, seqlen, hdim).transpose(1, 2)


def _is_causal_bias(attn_mask: Tensor) -> bool:
    if type(attn_mask) is Tensor:  # The import below takes seconds.
        return False
    from torch.nn.attention.bias import CausalBias

    return isinstance(attn_mask, CausalBias)


def _alignment(causal_bias: Tensor, seqlen_q: int, seqlen_k: int) -> Mask:
    """The mask that `causal_upper_left` or `causal_lower_right` stands for. torch takes a square one as `is_causal`."""
    lengths = (causal_bias.seq_len_q, causal_bias.seq_len_kv)
    if causal_bias.variant.name == "UPPER_LEFT" or lengths[0] == lengths[1]:
        return "top_left"
    if lengths != (seqlen_q, seqlen_k):
        raise BadInput(f"attn_mask is causal_lower_right{lengths}, but there are {seqlen_q} rows and {seqlen_k} keys")
    return "bottom_right"


def _additive(attn_mask: Tensor, dtype: torch.dtype) -> Tensor:
    """What is added to the scores, in the inputs' type. A boolean mask is True where a row sees a key."""
    if attn_mask.dtype == torch.bool:
        return torch.zeros_like(attn_mask, dtype=dtype).masked_fill(~attn_mask, -math.inf)
    attn_mask = _autocast(attn_mask)
    if attn_mask.dtype not in (dtype, torch.float32):
        raise BadInput(f"attn_mask is {attn_mask.dtype}; it must be torch.bool, torch.float32 or {dtype}")
    added = attn_mask.to(dtype)
    if attn_mask.dtype != dtype and not torch.allclose(added.float(), attn_mask, rtol=0, atol=0, equal_nan=True):
        raise NotModelled(f"a kernel reads its bias as {dtype}, which would round this float32 attn_mask; cast it")
    return added


def _bias(added: Tensor, leading: Shape, seqlen_q: int, seqlen_k: int) -> Tensor:
    """`[batch or 1, heads or 1, seqlen_q, seqlen_k]`."""
    scores = (*leading, seqlen_q, seqlen_k)
    try:
        added.expand(scores)
    except RuntimeError as error:
        raise BadInput(f"attn_mask {list(added.shape)} does not broadcast to the scores, {list(scores)}") from error
    is_shared = math.prod(added.shape[:-3]) == 1
    batch_axes = added.shape[:-3] if is_shared else leading[:-1]
    heads = _heads(added)
    bias = added.expand(*batch_axes, heads, seqlen_q, seqlen_k)
    return bias.reshape(math.prod(batch_axes), heads, seqlen_q, seqlen_k).contiguous()
