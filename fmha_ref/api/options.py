"""The keyword arguments of `forward` and `backward`, and the case that they describe."""

import difflib
import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict

import numpy as np

from fmha_ref.arith.from_float64 import round_once
from fmha_ref.families.spec import Spec
from fmha_ref.problem.arrays import to_numpy
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Mask, Pass
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, DESCALES, FORWARD_OUTPUTS, LENGTHS, SCALES


class Options(TypedDict, total=False):
    """docs/python.md describes each. None is the same as leaving one out."""

    causal: bool  # bottom-right, as in flash-attention
    mask: Mask
    window: tuple[int, int]
    softmax_scale: float | None
    deterministic: bool
    softcap: float
    dropout_p: float
    dropout_seed: int
    dropout_offset: int
    sink_tokens: int
    min_seqlen_q: int
    max_seqlen_q: int
    max_seqlen_k: int
    cu_seqlens_q: Any
    cu_seqlens_k: Any
    seqlens_q: Any
    seqlens_k: Any
    bias: Any
    alibi_slopes: Any
    sink: Any
    q_scale: Any
    k_scale: Any
    v_scale: Any
    q_descale: Any
    k_descale: Any
    v_descale: Any
    memory: Mapping[str, Any] | str
    bystanders: Mapping[str, Any]
    batches: Iterable[int]
    heads: Iterable[int]
    rows: Iterable[int]


_TENSORS = (*LENGTHS, "bias", "alibi_slopes", "sink", *SCALES, *DESCALES)
_CONVERSIONS = {
    **dict.fromkeys(("softmax_scale", "softcap", "dropout_p"), float),
    **dict.fromkeys(("dropout_seed", "dropout_offset", "sink_tokens", "min_seqlen_q"), operator.index),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), operator.index),
    "deterministic": bool,
}
_FIELDS = {"max_seqlen_q": "launch_seqlen_q", "max_seqlen_k": "launch_seqlen_k"}  # where a Problem has another name
_OUT_OF_SCOPE = {
    "paged KV": ("block_table", "page_table", "page_block_size"),
    "append-KV": ("k_new", "v_new", "cache_seqlens", "cache_batch_idx"),
    "rotary embedding": ("rotary_cos", "rotary_sin", "rotary_dim"),
    "MLA": ("qv", "kv_lora_rank"),
}


def make_case(
    pass_: Pass, arrays: Mapping[str, Any], kernel: str | None, options: Mapping[str, Any], narrow: bool = False
) -> Case:
    """`narrow` takes `o` and `lse` in any type, for a backend that computes its own."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - Options.__annotations__.keys():
        _refuse(name)
    bystanders = _converted("bystanders", dict, given.get("bystanders", {}))
    if taken := bystanders.keys() & {*arrays, *_TENSORS, *FORWARD_OUTPUTS, *BACKWARD_OUTPUTS}:
        raise BadInput(f"a bystander cannot be called {min(taken)}, which is one of attention's own tensors")
    arrays = {**bystanders, **arrays, **{name: given[name] for name in _TENSORS if name in given}}
    tensors = {name: to_numpy(name, x) for name, x in arrays.items()}
    if narrow:
        tensors |= {"o": round_once(tensors["o"], tensors["q"].dtype), "lse": tensors["lse"].astype("float32")}
    if "alibi_slopes" in tensors and tensors["alibi_slopes"].ndim == 1:
        tensors["alibi_slopes"] = tensors["alibi_slopes"][None]
    tensors |= {name: tensors[name].reshape(-1) for name in DESCALES if name in tensors}
    numbers = {
        _FIELDS.get(name, name): _converted(name, kind, given[name])
        for name, kind in _CONVERSIONS.items()
        if name in given
    }
    problem = infer_problem(tensors, **numbers, **mask_of(given))
    if unread := [name for name in DESCALES if name in tensors and problem.dtype != "fp8"]:
        raise BadInput(f"{unread[0]} is the scale of a whole fp8 tensor, and these inputs are {problem.dtype}")
    tensors = {name: x for name, x in tensors.items() if name not in LENGTHS}
    placement = Placement.parse(given.get("memory", {}))
    v = tensors["v"]
    if problem.dtype.startswith("mx") and placement["v"].strides is None and min(v.strides) >= 0:
        # Some MX kernels take only a column-major V, so here even a contiguous array says something.
        strides = tuple(stride // v.itemsize for stride in v.strides)
        placement = replace(placement, tensors={**placement.tensors, "v": replace(placement["v"], strides=strides)})
    placement = placement.with_strides_of({name: x for name, x in tensors.items() if name not in SCALES})
    tensors = {name: _own_copy(x) for name, x in tensors.items()}  # the caller may change its arrays later
    unstated = frozenset({"deterministic"} - given.keys())
    return Case(problem, pass_, tensors, kernel and str(kernel), placement, selection_of(given), unstated=unstated)


def _own_copy(x: np.ndarray) -> np.ndarray:
    """An axis that is broadcast stays so."""
    held = x[tuple(slice(None) if stride else slice(1) for stride in x.strides)]
    return np.array(x, order="K") if held.shape == x.shape else np.broadcast_to(np.array(held, order="K"), x.shape)


def whole_spec(text: str, family: str = "ck_tile") -> Spec:
    """An architecture alone, perhaps with options, gets this family; or on NVIDIA the only one there is."""
    text = text.strip()
    if ":" not in text:
        text = f"{'flash_attn_2' if text.lower().startswith('sm') else family}:{text}"
    return Spec.parse(text)


def selection_of(given: Mapping[str, Any]) -> Selection:
    def whole_numbers(items: Iterable[int]) -> tuple[int, ...]:
        return tuple(sorted({operator.index(item) for item in items}))

    names = [name for name in ("batches", "heads", "rows") if given.get(name) is not None]
    return Selection(**{name: _converted(name, whole_numbers, given[name]) for name in names})


def _converted(name: str, kind: Any, value: Any) -> Any:
    try:
        return kind(value)
    except (TypeError, ValueError) as error:
        raise BadInput(f"{name} is {value!r}: {error}") from error


def mask_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """A window is bottom-right unless `mask` says otherwise, and `causal` cuts its right side to 0."""
    causal, mask = given.get("causal"), given.get("mask")
    if causal and mask not in (None, "bottom_right"):
        raise BadInput(f"causal=True means mask='bottom_right'; leave it out to use mask={mask!r}")
    window = _converted("window", lambda sides: tuple(map(operator.index, sides)), given.get("window", (-1, -1)))
    if len(window) != 2:
        raise BadInput(f"window is {window}; give (left, right), where -1 is unbounded")
    if max(window) < 0 and (causal or "window" not in given or not mask):
        return {"mask": mask or ("bottom_right" if causal else "none")}
    return {"mask": mask or "bottom_right", "window": (window[0], 0) if causal else window}


def _refuse(name: str) -> None:
    for feature, names in _OUT_OF_SCOPE.items():
        if name in names:
            raise NotModelled(f"{name} asks for {feature}, which is not modelled")
    known = [*Options.__annotations__, "kernel", "backend", "threads", "quantise"]
    near = ["softmax_scale"] if name in ("scale", "sm_scale") else difflib.get_close_matches(name, known, 1)
    raise BadInput(f"there is no option {name!r}." + (f" Did you mean {near[0]}?" if near else ""))
