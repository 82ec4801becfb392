"""AITER's compiled attention operators. Unlike `flash_attn_func`, each runs one family and pads no head dim.

An operator gets its arguments by the names that the user's checkout declares, so that it suits every release.
Source: csrc/py_itfs_ck/ and csrc/py_itfs_cu/ in ROCm/aiter e4048607a5.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from fmha_ref.compat.aiter.batch_prefill import batch_prefill
from fmha_ref.compat.aiter.functions import add_descales, call_of, narrowed, spec_of, store, two_dimensional, with_table
from fmha_ref.compat.call import HDIM_MULTIPLE, Call, CkCall, Keywords, Tensor, common_options, group_options, torch
from fmha_ref.families.aiter.family import CK, V3
from fmha_ref.mx import from_device
from fmha_ref.problem.arrays import to_numpy
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.tensors import DESCALES, MX_BLOCK, ceil_div

_EVERY_PASS = "q k v out dropout_p softmax_scale is_causal window_size_left window_size_right alibi_slopes"
_FORWARD = f"{_EVERY_PASS} sink_size sink_ptr return_softmax_lse return_dropout_randval q_descale k_descale v_descale"
_BACKWARD = f"{_EVERY_PASS} dout softmax_lse deterministic dq dk dv rng_state sink d_sink"
_VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k cu_seqlens_q_padded cu_seqlens_k_padded"
_VARLEN_FORWARD = f"{_FORWARD} {_VARLEN} min_seqlen_q logits_soft_cap"
_TABLES = "kv_indptr kv_page_indices kv_last_page_lens block_table seqlen_k"
_BATCH_PREFILL = f"{_FORWARD} {_TABLES} cu_seqlens_q max_seqlen_q max_seqlen_k logits_soft_cap"
_MXFP8 = "q k v q_scale k_scale v_scale out lse softmax_scale is_causal return_lse"


@dataclass(frozen=True)
class Operator:
    """The model of one operator."""

    run: Callable[[Keywords], object]
    modelled: str  # the names of the arguments that `run` reads

    def __call__(self, name: str, arguments: Keywords) -> object:
        """Any other argument must be None or False."""
        for argument, value in arguments.items():
            if argument not in self.modelled.split() and value is not None and value is not False:
                raise NotModelled(f"{name} with {argument} is not modelled")
        return self.run(arguments)


def _call(family: str, given: Keywords) -> Call:
    """What the hosts of both passes make of their arguments."""
    q = given["q"]
    for name in "qv":
        if given[name].shape[-1] % HDIM_MULTIPLE:
            raise BadInput(f"{name} has head dim {given[name].shape[-1]}; this operator takes a multiple of 8")
    deterministic = given.get("deterministic", False)
    options = common_options(q, given["dropout_p"], given["softmax_scale"], given.get("alibi_slopes"), deterministic)
    if "max_seqlen_q" in given:
        for side in "qk":
            padded = given.get(f"cu_seqlens_{side}_padded")
            options |= group_options(side, given[f"cu_seqlens_{side}"], given[f"max_seqlen_{side}"], padded)
    add_descales(options, {name: given[name] for name in DESCALES if given.get(name) is not None})

    window_size = (given["window_size_left"], given["window_size_right"], given.get("sink_size", 0))
    forward = {"softcap": given.get("logits_soft_cap", 0.0), "min_seqlen_q": given.get("min_seqlen_q", 0)}
    causal = given["is_causal"]
    spec = narrowed(spec_of(given.get("how_v3_bf16_cvt")), family, q)
    call = call_of(spec, options, causal, window_size, _seqlen(given, "k"), given.get("sink_ptr"), **forward)
    return call if given.get("block_table") is None else with_table(call, given["block_table"], given["k"])


def _seqlen(given: Keywords, side: str) -> int:
    return int(given.get(f"max_seqlen_{side}", given[side].shape[1]))


def _bias(given: Keywords) -> Tensor | None:
    return None if given.get("bias") is None else two_dimensional(given["bias"])[None, None]


def _forward(family: str, given: Keywords) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    if _seqlen(given, "q") == 1 and given.get("alibi_slopes") is None:
        given = given | {"is_causal": False}
    call = _call(family, given)
    return _forward_results(CkCall(call.spec, call.options, call.forward_options), given)


def _forward_results(call: Call, given: Keywords) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`out`, `lse`, dropout's bytes and dropout's state. What was not asked for is empty."""
    q = given["q"]
    out, lse = call.forward(q, given["k"], given["v"], _bias(given))
    if not given["return_softmax_lse"]:
        lse = q.new_empty(0, dtype=torch.float32)
    drawn = call.dropout_bytes(q, _seqlen(given, "k")) if given["return_dropout_randval"] else q.new_empty(0)
    state = np.array([call.options.get("dropout_seed", 0), call.options.get("dropout_offset", 0)], np.uint64)
    return store("out", out, given.get("out")), lse, drawn, torch.from_numpy(state.view(np.int64))


def _backward(given: Keywords) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`dq`, `dk`, `dv` and `softmax_d`. The gradients of the bias and the sink go into the caller's tensors."""
    call = _call(CK, given)
    options = call.options | {"sink": _sink(given)}
    if given["dropout_p"] and given.get("rng_state") is not None:
        seed, offset = given["rng_state"].tolist()
        options |= {"dropout_seed": seed % 2**64, "dropout_offset": offset % 2**64}
    if given.get("dbias") is not None and given.get("bias") is None:
        raise BadInput("dbias needs bias")

    inputs = [given[name] for name in ("dout", "q", "k", "v", "out", "softmax_lse")]
    inputs.append(_bias(given))
    grads = replace(call, options=options).backward(*inputs)
    if given.get("dbias") is not None:
        store("dbias", grads.dbias[0, 0], given["dbias"])
    if given.get("d_sink") is not None:
        store("d_sink", grads.dsink, given["d_sink"])
    dq, dk, dv = (store(name, grads.tensors[name], given.get(name)) for name in ("dq", "dk", "dv"))
    return dq, dk, dv, grads.d


def _sink(given: Keywords) -> Tensor | None:
    """The backward takes `[batch, heads]` sink logits, and the model has one for each head."""
    sink = given.get("sink")
    d_sink = given.get("d_sink")
    if sink is None:
        if d_sink is not None:
            raise BadInput("d_sink needs sink")
        return None
    batch = len(given["cu_seqlens_q"]) - 1 if "cu_seqlens_q" in given else len(given["q"])
    shape = [batch, given["q"].shape[-2]]
    if list(sink.shape) != shape or sink.dtype != torch.float32:
        raise BadInput(f"sink is {sink.dtype} {list(sink.shape)}; it must be torch.float32 {shape}")
    if not torch.equal(sink, sink[0].expand(shape)):
        raise NotModelled("a sink that differs between batch entries is not modelled")
    if d_sink is not None and d_sink.any():
        raise NotModelled("the kernel adds to d_sink, and only a d_sink that starts as zeros is modelled")
    return sink[0]


def _mxfp8_forward(given: Keywords) -> None:
    """It fills `out` and `lse`. The scales come in the kernel's own order, as flat buffers."""
    q, k, v = given["q"], given["k"], given["v"]
    batch, seqlen_k, kv_heads, hdim_v = v.shape
    shapes = {
        "q_scale": (*q.shape[:3], q.shape[3] // MX_BLOCK),
        "k_scale": (*k.shape[:3], k.shape[3] // MX_BLOCK),
        "v_scale": (batch, ceil_div(seqlen_k, MX_BLOCK), kv_heads, hdim_v),
    }
    scales = {name: from_device("aiter_v3", name, to_numpy(name, given[name]), shapes[name]) for name in shapes}
    # The kernel prefetches past K's last scales, so it matters whether the caller's buffer has room for that.
    memory = {"k_scale": {"size": given["k_scale"].numel()}, "o": {"strides": given["out"].stride()}}
    options = {"softmax_scale": given["softmax_scale"], "causal": given["is_causal"], "memory": memory}
    out, lse = Call(narrowed(spec_of(), V3, q), options | scales).forward(q, k, v, None)
    store("out", out, given["out"])
    store("lse", lse, given["lse"])


# By the name in AITER's compiled modules.
OPERATORS = {
    "mha_fwd": Operator(partial(_forward, CK), f"{_FORWARD} bias"),
    "mha_varlen_fwd": Operator(partial(_forward, CK), f"{_VARLEN_FORWARD} block_table"),
    "mha_batch_prefill": Operator(lambda given: _forward_results(batch_prefill(given), given), _BATCH_PREFILL),
    "fmha_v3_fwd": Operator(partial(_forward, V3), f"{_FORWARD} how_v3_bf16_cvt"),
    "fmha_v3_varlen_fwd": Operator(partial(_forward, V3), f"{_VARLEN_FORWARD} how_v3_bf16_cvt"),
    "mha_bwd": Operator(_backward, f"{_BACKWARD} bias dbias"),
    "mha_varlen_bwd": Operator(_backward, f"{_BACKWARD} {_VARLEN}"),
    "fmha_fwd_mxfp8_asm": Operator(_mxfp8_forward, _MXFP8),
}
