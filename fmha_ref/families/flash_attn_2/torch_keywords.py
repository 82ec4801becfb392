"""Calls a function in the style of flash_attn, which AITER's extend, with the parameters that the installed one has."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import ModuleType
from typing import NamedTuple

import torch

from fmha_ref.families.torch_library import DeviceTensors, LibraryCall
from fmha_ref.problem.errors import NotModelled, Unavailable
from fmha_ref.problem.problem import Problem

# A feature is passed on by any one of these keywords. A feature that is not listed here is refused.
_KEYWORDS_OF_FEATURE = {
    "varlen": ("cu_seqlens_q",),
    "padded_varlen": ("cu_seqlens_q_padded",),
    "causal": ("causal", "is_causal"),
    "window": ("window_size_left", "window_size"),
    "unequal_hdims": ("v",),
    "dropout": ("dropout_p",),
    "deterministic": ("deterministic",),
    "bias": ("bias",),
    "alibi": ("alibi_slopes",),
    "softcap": ("logits_soft_cap",),  # not flash_attn's `softcap`, which on ROCm is never read
    "sink_tokens": ("sink_size",),
    "sink_logits": ("sink_ptr", "sink"),
    "dsink": ("d_sink",),
    "min_seqlen_q": ("min_seqlen_q",),
    "8-bit inputs": ("q_descale",),
    "lse=false": ("return_lse", "return_softmax_lse"),
    "softmax_scale": ("softmax_scale",),
}


class Argument(NamedTuple):
    """The value for a parameter that only some libraries have."""

    value: object
    needed_for: str = ""  # the spec option that is lost without it; empty if a library without it does the same


def parameters_of(module: ModuleType, function: str) -> dict[str, bool]:
    """The parameters of the installed function, each with whether it is required."""
    package = module.__name__.partition(".")[0]
    if not hasattr(module, function):
        raise NotModelled(f"the installed {package} has no {function}")
    parameters = inspect.signature(getattr(module, function)).parameters.values()
    if not any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return {each.name: each.default is each.empty for each in parameters if each.kind is not each.VAR_KEYWORD}

    # Both libraries register most of these as PyTorch operators, behind a wrapper that takes `*args, **kwargs`.
    # AITER 0.1.5 and 0.1.6 give the operator's name a prefix.
    operators = getattr(torch.ops, package)
    operator = getattr(operators, function, None) or getattr(operators, f"wrapper_{function}", None)
    if operator is None:
        raise Unavailable(f"the installed {function} of {package} does not say which parameters it takes")
    arguments = operator.default._schema.arguments
    # AITER's wrapper adds the argument `dummy` itself.
    return {each.name: not each.has_default_value() for each in arguments if each.name != "dummy"}


def call_function(module: ModuleType, function: str, call: LibraryCall, own: Mapping[str, Argument]) -> DeviceTensors:
    """Give the function every parameter that it has and that we know. `own` has those of one library."""
    problem = call.problem
    parameters = parameters_of(module, function)
    _refuse_what_is_not_passed(function, parameters, call, own)
    gradients = _empty_gradients(call.inputs) if call.direction == "backward" else {}
    values = keyword_values(problem, call.inputs | gradients)
    values |= dict.fromkeys(_KEYWORDS_OF_FEATURE["lse=false"], "lse" in call.outputs)
    values |= {name: argument.value for name, argument in own.items()}
    if unknown := [name for name, required in parameters.items() if required and name not in values]:
        raise NotModelled(f"the installed {function} requires {' and '.join(unknown)}, which fmha-ref does not know")

    with _dropout_generator(problem):
        result = getattr(module, function)(**{name: values[name] for name in parameters if name in values})
    if call.direction == "forward":
        return {"o": result[0], "lse": result[-3]}  # flash-attn 2.6 returns its padded tensors in between
    d = result[-1] if isinstance(result, tuple | list) else result
    if d is not None and d.shape == call.inputs["lse"].shape:  # on CUDA it is padded, and so left out
        gradients["d"] = d
    return gradients


def _refuse_what_is_not_passed(
    function: str, parameters: Mapping[str, bool], call: LibraryCall, own: Mapping[str, Argument]
) -> None:
    problem = call.problem
    needs = {feature: _KEYWORDS_OF_FEATURE.get(feature, ()) for feature in _features_of(call)}
    needs |= {argument.needed_for: (name,) for name, argument in own.items() if argument.needed_for}
    lost = [
        f"{feature} (it has no {keywords[0]})" if keywords else feature
        for feature, keywords in needs.items()
        if parameters.keys().isdisjoint(keywords)
    ]
    if lost:
        raise NotModelled(f"the installed {function} cannot be given {' or '.join(lost)}")
    if problem.hdim_q % 8 or problem.hdim_v % 8:
        raise NotModelled(
            "this library pads head dims to a multiple of 8 before it dispatches; give the padded problem"
        )
    if problem.bias not in (None, (1, 1)):
        raise NotModelled("aiter takes one bias for all batches and heads")


def _features_of(call: LibraryCall) -> list[str]:
    """All that a function must be told for this call."""
    problem = call.problem
    used = {
        "softmax_scale": True,
        "causal": problem.causal,
        "deterministic": problem.deterministic and call.direction == "backward",
        "dsink": "dsink" in call.outputs,
        "8-bit inputs": problem.dtype not in ("bf16", "fp16"),
        "lse=false": call.direction == "forward" and "lse" not in call.outputs,
    }
    return [*sorted(problem.features), *(name for name, is_used in used.items() if is_used)]


def _empty_gradients(inputs: DeviceTensors) -> DeviceTensors:
    """NaN shows an element that is never written. dq starts at zero, which 16-bit atomics need."""
    fills = {"q": 0.0, "k": torch.nan, "v": torch.nan, "bias": torch.nan, "sink": 0.0}
    return {f"d{name}": x.new_full(x.shape, fills[name]) for name, x in inputs.items() if name in fills}


def keyword_values(problem: Problem, tensors: DeviceTensors) -> dict[str, object]:
    """The value of every keyword that the problem and its tensors decide."""
    device = tensors["q"].device
    values: dict[str, object] = {name: tensors.get(name) for name in ("q", "k", "v", "dq", "dk", "dv")}
    for name in ("bias", "dbias"):
        values[name] = tensors[name].flatten(0, -2) if name in tensors else None
    for name in "qkv":
        values[f"{name}_descale"] = tensors.get(f"{name}_scale", tensors.get(f"{name}_descale"))

    sides = {"q": (problem.seqlens_q, problem.starts_q), "k": (problem.seqlens_k, problem.starts_k)}
    has_gaps = "padded_varlen" in problem.features
    for side, (lengths, starts) in sides.items():
        sums = list(accumulate(lengths, initial=0))
        values[f"cu_seqlens_{side}"] = torch.tensor(sums, dtype=torch.int32, device=device) if starts else None
        values[f"cu_seqlens_{side}_padded"] = (
            torch.tensor(starts, dtype=torch.int32, device=device) if has_gaps else None
        )

    left, right = (-1, -1) if problem.causal else problem.window
    slopes = tensors.get("alibi_slopes")
    signed_state = [(word + 2**63) % 2**64 - 2**63 for word in (problem.dropout_seed, problem.dropout_offset)]
    return values | {
        **dict.fromkeys(("causal", "is_causal"), problem.causal),
        **dict.fromkeys(("return_softmax", "return_dropout_randval", "zero_tensors"), False),
        **dict.fromkeys(("softcap", "logits_soft_cap"), problem.softcap),
        "block_table": None,
        "dout": tensors.get("do"),
        "out": tensors.get("o"),
        "softmax_lse": tensors.get("lse"),
        "max_seqlen_q": problem.host_seqlen_q,
        "max_seqlen_k": problem.host_seqlen_k,
        "window_size": (left, right),
        "window_size_left": left,
        "window_size_right": right,
        "softmax_scale": problem.softmax_scale,
        "dropout_p": problem.dropout_p,
        "rng_state": torch.tensor(signed_state, dtype=torch.int64, device=device) if problem.dropout_p else None,
        "deterministic": problem.deterministic,
        "min_seqlen_q": problem.min_seqlen_q,
        "alibi_slopes": slopes[0] if slopes is not None and len(slopes) == 1 else slopes,
        "sink_size": problem.sink_tokens,
        "sink_ptr": tensors.get("sink"),
        "sink": tensors["sink"].expand(problem.batch, -1).contiguous() if "sink" in tensors else None,
        "d_sink": tensors.get("dsink"),
    }


@contextlib.contextmanager
def _dropout_generator(problem: Problem) -> Iterator[None]:
    """A forward takes its dropout seed and offset from the device's generator. Set those, and then put them back."""
    if not problem.dropout_p:
        yield
        return
    offset = problem.dropout_offset
    if offset % 4:
        raise NotModelled(f"PyTorch's generator takes a dropout_offset that is a multiple of 4, not {offset}")
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.get_state()
    try:
        generator.manual_seed(problem.dropout_seed).set_offset(offset)
        yield
    finally:
        generator.set_state(state)
