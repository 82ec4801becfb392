"""`aiter`'s attention functions, on the kernel that AITER picks for each call. Source: aiter/ops/mha.py at its tags."""

import os
from collections.abc import Sequence
from dataclasses import replace

from fmha_ref.api.keywords import make_case
from fmha_ref.compat.call import (
    HDIM_MULTIPLE,
    Call,
    CkCall,
    Keywords,
    Outputs,
    Tensor,
    common_options,
    group_options,
    window_of,
)
from fmha_ref.compat.paged import on_paged_kernel, table_options
from fmha_ref.compat.target import current
from fmha_ref.families.aiter.family import CK
from fmha_ref.families.aiter.host_arguments import value_of, with_call
from fmha_ref.families.aiter.releases import NEWEST_TAG, release_of
from fmha_ref.families.aiter.rules import forward_needs
from fmha_ref.families.interface import Request
from fmha_ref.families.registry import family_named
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.masks import CAUSAL, UNBOUNDED
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.tensors import round_up

_UPSTREAM_NAMES = {"sink_tokens": "window_size[2]", "softcap": "logits_soft_cap"}


def spec_of(how_v3_bf16_cvt: int | None = 1, num_splits: int = 0) -> Spec:
    """The spec for a call with these arguments. A rounding that the user's spec names wins over the call's."""
    spec = current().spec("aiter")
    if spec.family in ("aiter", "aiter_v3") and "version" not in spec.options:
        spec = spec.with_options(version=NEWEST_TAG)
    if num_splits and spec.family == "aiter" and not release_of(spec).hip_split_kv:
        raise BadInput(f"{release_of(spec)} has no argument num_splits; it came with version=0.1.16")
    how_v3_bf16_cvt = 1 if how_v3_bf16_cvt is None else how_v3_bf16_cvt
    is_default = value_of("how_v3_bf16_cvt", how_v3_bf16_cvt) == "nearest_away"
    has_cast = "bf16_cast" in spec.options or "v3_bf16_cast" in spec.options
    if spec.arch == "gfx942" and not is_default and not has_cast:  # on other GPUs AITER replaces the argument
        spec = with_call(spec, {"how_v3_bf16_cvt": how_v3_bf16_cvt})
    return spec.with_options(num_splits=num_splits) if num_splits else spec


def narrowed(spec: Spec, family: str, q: Tensor) -> Spec:
    """The target, narrowed to one of AITER's two families. A target that is not `aiter` stays as it is."""
    if spec.family != "aiter":
        return spec
    options = {name: value for name, value in spec.options.items() if name in family_named(family).options}
    own_cast = spec.options.get("ck_bf16_cast" if family == CK else "v3_bf16_cast")
    own = Spec(family, spec.arch, options)
    if own_cast:
        own = own.with_options(bf16_cast=own_cast)
    if family == CK:
        own = own.with_options(version=release_of(spec).ck.name)
    if family == CK and q.element_size() == 2 and "filtered" not in options:
        own = own.with_options(filtered=True)  # AITER builds a module for each set of features
    return own


def call_of(
    spec: Spec,
    options: Keywords,
    causal: bool,
    window_size: Sequence[int],
    seqlen_k: int,
    sink: Tensor | None,
    **forward: float,
) -> Call:
    """`forward` holds the options that AITER's autograd does not give its backward.

    The backward is not given the sink logits either. That does no harm, since `lse` includes them.
    """
    window = window_of(window_size, causal, seqlen_k)
    sink_tokens = int(window_size[2]) if len(window_size) > 2 and window[0] >= 0 else 0
    if "cu_seqlens_q" in options and sink_tokens >= seqlen_k:  # only the varlen functions drop them
        sink_tokens = 0
    forward["sink_tokens"] = sink_tokens
    lost = tuple(_UPSTREAM_NAMES.get(name, name) for name, value in forward.items() if value)
    return Call(spec, options | {"window": window}, forward | {"sink": None if sink is None else sink.float()}, lost)


def paged_module(spec: Spec, kernel: str) -> Spec:
    """One of CK's paged kernels, as AITER's Python modules generate it. Only there batch prefill has fp8."""
    is_aiter = current().spec("aiter").family == "aiter"
    return on_paged_kernel(
        spec.with_options(receipt=200) if is_aiter and "receipt" not in spec.options else spec, kernel
    )


def with_table(call: Call, block_table: Tensor, k: Tensor) -> Call:
    """What `mha_varlen_fwd` makes of a call on CK that has a table of pages. It passes no `min_seqlen_q` on."""
    if "seqlens_q" in call.options or "seqlens_k" in call.options:
        raise NoKernel("AITER takes no cu_seqlens_q_padded or cu_seqlens_k_padded with block_table")
    options = table_options(call.spec, block_table, k, call.options)
    return Call(paged_module(call.spec, "splitkv"), options, call.forward_options | {"min_seqlen_q": 0})


def _paged_call(call: Call, block_table: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Call:
    """The Python layer chooses between the assembly and CK without a look at the table, which only CK is given."""
    paged = with_table(replace(call, spec=narrowed(call.spec, CK, q)), block_table, k)
    options = paged.options | paged.forward_options
    if call.spec.family == "aiter" and bias is None:
        problem = make_case("forward", {"q": q, "k": k, "v": v}, None, options).problem
        if not forward_needs(Request(call.spec, problem, "forward", Placement(), alone=True), release_of(call.spec)):
            raise NotModelled(
                "for this call AITER runs fmha_v3_varlen_fwd, which silently ignores block_table, so a GPU would be "
                f"wrong. To get CK's paged kernel, call mha_varlen_fwd, or model ck_tile:{call.spec.arch}"
            )
    if options["max_seqlen_q"] == 1 and options["alibi_slopes"] is None and options["window"] == CAUSAL:
        paged = replace(paged, options=paged.options | {"window": UNBOUNDED})
    return CkCall(paged.spec, paged.options, paged.forward_options)


def _results(
    call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, seqlen_k: int, with_lse: bool, with_bytes: bool
) -> list[Tensor]:
    if not with_lse and bias is None and _takes_opus(call, q, v):
        raise NotModelled("without return_lse AITER runs fmha_fwd_bf16_opus for this call, which is not modelled")
    if bias is None and _fails_to_unfold(call, q, v):
        raise NoKernel("with one query row, GQA and unequal head dims, AITER raises an error as it reshapes out")
    out, lse = call(q, k, v, bias)
    results = [out, lse] if with_lse else [out]
    if with_bytes:
        results.append(call.dropout_bytes(q, seqlen_k))
    return results


def _fails_to_unfold(call: Call, q: Tensor, v: Tensor) -> bool:
    """Whether AITER makes a GQA group's heads the rows of one head, and undoes that with the head dim of q."""
    one_row_of_gqa = q.ndim == 4 and q.shape[1] == 1 and q.shape[2] > v.shape[2]
    hdims_differ = round_up(q.shape[-1], HDIM_MULTIPLE) != round_up(v.shape[-1], HDIM_MULTIPLE)
    return call.spec.family == "aiter" and one_row_of_gqa and hdims_differ and _is_plain(call)


def _is_plain(call: Call) -> bool:
    """Whether the call has no ALiBi, dropout, soft cap or sliding window."""
    options = call.options | call.forward_options
    if options["alibi_slopes"] is not None or options["dropout_p"] or options.get("softcap"):
        return False
    return options["window"] in (UNBOUNDED, CAUSAL)


def _takes_opus(call: Call, q: Tensor, v: Tensor) -> bool:
    """Whether AITER picks its opus kernel, which stores no LSE. The family `aiter` always asks for LSE."""
    if (call.spec.family, call.spec.arch) != ("aiter", "gfx950") or not release_of(call.spec).opus_forward:
        return False
    if call.forward_options["sink"] is not None or not _is_plain(call):
        return False
    if str(q.dtype) != "torch.bfloat16":
        return False
    hdims = (q.shape[-1], v.shape[-1])
    if hdims == (128, 128):
        return q.ndim == 4 and _is_set("AITER_ENABLE_FMHA_OPUS")
    return hdims == (192, 128) and not _is_set("AITER_DISABLE_FMHA_OPUS")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") != "0"


def two_dimensional(bias: Tensor) -> Tensor:
    """The bias, if it is as AITER takes it."""
    if bias.ndim != 2:
        raise BadInput(f"bias has shape {list(bias.shape)}; AITER takes one [query rows, keys] for every head")
    if bias.stride(-1) != 1:
        raise BadInput("AITER takes a bias only with a contiguous last axis")
    return bias


def store(name: str, result: Tensor, given: Tensor | None) -> Tensor:
    """The result, in the caller's own tensor if there is one."""
    if given is None:
        return result
    if (given.shape, given.dtype) != (result.shape, result.dtype):
        raise BadInput(f"{name} is {given.dtype} {list(given.shape)}; it must be {result.dtype} {list(result.shape)}")
    return given.copy_(result)


def add_descales(options: Keywords, descales: dict[str, Tensor]) -> None:
    """Check the scales of fp8 tensors, and add them to the options."""
    for name, descale in descales.items():
        if descale.numel() != 1:
            raise NotModelled(f"{name} has shape {list(descale.shape)}; a scale for each head is not modelled")
        if str(descale.dtype) != "torch.float32":
            raise BadInput(f"{name} is {descale.dtype}; AITER reads it as torch.float32")
        options[name] = descale.reshape(1)


def _fp8_spec(options: Keywords, **descales: Tensor) -> Spec:
    """Add the descales to the options. AITER takes its assembly only for those of shape [1], so the spec says which."""
    add_descales(options, descales)
    spec = spec_of()
    if spec.family == "aiter" and any(descale.shape != (1,) for descale in descales.values()):
        return spec.with_options(scalar_descales=True)
    return spec


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_kv: Tensor | None = None,
    sink_ptr: Tensor | None = None,
    num_splits: int = 0,
) -> Outputs:
    """Attention on `[batch, seqlen, heads, dim]`. Gives `out`, then `lse` and dropout's bytes if asked for."""
    if cu_seqlens_q is not None or cu_seqlens_kv is not None:
        raise NotModelled("cu_seqlens_q and cu_seqlens_kv ask for a padded batch, which is not modelled")
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    call = call_of(spec_of(how_v3_bf16_cvt, num_splits), options, causal, window_size, k.shape[1], sink_ptr)
    bias = None if bias is None else two_dimensional(bias)[None, None]
    out, *more = _results(call, q, k, v, bias, k.shape[1], return_lse, return_attn_probs)
    return (out, *more) if more else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    bias: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: Tensor | None = None,
    out: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    sink_ptr: Tensor | None = None,
) -> Outputs:
    """Attention on packed sequences, `[total, heads, dim]`. Gives what `flash_attn_func` gives."""
    options = common_options(q, dropout_p, softmax_scale, alibi_slopes, deterministic)
    options |= group_options("q", cu_seqlens_q, max_seqlen_q, cu_seqlens_q_padded)
    options |= group_options("k", cu_seqlens_k, max_seqlen_k, cu_seqlens_k_padded)
    forward = {"softcap": logits_soft_cap, "min_seqlen_q": min_seqlen_q}
    call = call_of(spec_of(how_v3_bf16_cvt), options, causal, window_size, int(max_seqlen_k), sink_ptr, **forward)
    if block_table is not None:
        call = _paged_call(call, block_table, q, k, v, bias)
    if bias is not None:
        bias = two_dimensional(bias)[None, : len(q), : int(cu_seqlens_k.diff().max())]
        call = replace(call, lost=(*call.lost, "bias"))
    result, *more = _results(call, q, k, v, bias, int(max_seqlen_k), return_lse, return_attn_probs)
    result = store("out", result, out)
    return (result, *more) if more else result


def flash_attn_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor:
    """Attention on fp8 `[batch, seqlen, heads, dim]`, with one scale for each tensor. Gives `out` in bf16."""
    options = common_options(q, 0.0, softmax_scale, None, False)
    spec = _fp8_spec(options, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    return call_of(spec, options, causal, window_size, k.shape[1], sink_ptr)(q, k, v)[0]


def flash_attn_varlen_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor:
    """Attention on packed fp8 sequences, `[total, heads, dim]`, with one scale for each tensor."""
    options = common_options(q, 0.0, softmax_scale, None, False)
    spec = _fp8_spec(options, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    options |= group_options("q", cu_seqlens_q, max_seqlen_q) | group_options("k", cu_seqlens_k, max_seqlen_k)
    forward = {"softcap": logits_soft_cap, "min_seqlen_q": min_seqlen_q}
    return call_of(spec, options, causal, window_size, int(max_seqlen_k), sink_ptr, **forward)(q, k, v)[0]
