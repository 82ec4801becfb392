"""Calls the `flash_attn` package or PyTorch's own operators: FlashAttention-2 on CUDA, and CK Tile on ROCm.

AITER's functions extend the interface of `flash_attn`, so aiter/torch_call.py uses `call_function` too.
Source: flash_attn/flash_attn_interface.py at 0251105a2f.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from types import ModuleType

import torch

from fmha_ref.families.spec import Spec
from fmha_ref.families.torch_library import DeviceTensors, LibraryCall, held_family, import_library
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

# The keywords that all functions of a kind take.
FORWARD = "q k v dropout_p softmax_scale window_size_left window_size_right alibi_slopes"
BACKWARD = f"{FORWARD} dout out softmax_lse dq dk dv deterministic rng_state"
VARLEN = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k zero_tensors"

# By direction and group mode: the function of flash_attn, and the keywords that it is given.
FUNCTIONS = {
    ("forward", False): ("_flash_attn_forward", f"{FORWARD} causal softcap return_softmax"),
    ("backward", False): ("_flash_attn_backward", f"{BACKWARD} causal softcap"),
    ("forward", True): ("_flash_attn_varlen_forward", f"{FORWARD} causal softcap return_softmax {VARLEN}"),
    ("backward", True): ("_flash_attn_varlen_backward", f"{BACKWARD} causal softcap {VARLEN}"),
}

# A feature is passed on by one of these keywords. A feature that is not listed here is refused.
_KEYWORDS_OF_FEATURE = {
    "varlen": {"cu_seqlens_q"},
    "padded_varlen": {"cu_seqlens_q_padded"},
    "window": {"window_size_left"},
    "unequal_hdims": {"v"},
    "dropout": {"dropout_p"},
    "bias": {"bias"},
    "alibi": {"alibi_slopes"},
    "softcap": {"logits_soft_cap"},  # not flash_attn's `softcap`, which on ROCm is never read
    "sink_tokens": {"sink_size"},
    "sink_logits": {"sink_ptr", "sink"},
    "min_seqlen_q": {"min_seqlen_q"},
    "8-bit inputs": {"q_descale"},
}

# The release of CK that flash_attn pins, by the first version of flash_attn that has it. The newest comes first.
_CK_RELEASES = {(2, 8, 4): "2026", (): "2025"}


class FlashAttnLibrary:
    """The `flash_attn` package."""

    def __init__(self) -> None:
        self.module = import_library("flash_attn.flash_attn_interface")
        self.version = import_library("flash_attn").__version__
        self.title = f"flash_attn {self.version}"
        if getattr(self.module, "USE_TRITON_ROCM", False):
            raise NotModelled("this flash_attn runs Triton kernels, which are not modelled")

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """On ROCm, the package's version decides the release of CK."""
        spec = _platform_spec(self.title, arch, family)
        if not torch.version.hip:
            return spec
        numbers = tuple(int(number) for number in re.findall(r"\d+", self.version)[:3])
        release = next(name for first, name in _CK_RELEASES.items() if numbers >= first)
        return spec.with_options(version=release, bf16_cast="nearest_even")

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """On CUDA, the package is compiled with other flags than the model's kernel."""
        if torch.version.hip:
            return one_row_notes(problem)
        return ["The model is of PyTorch's build; this one's fusing differs."]

    def run(self, call: LibraryCall) -> DeviceTensors:
        """Call the function that `flash_attn_func` or `flash_attn_varlen_func` would."""
        function, keywords = FUNCTIONS[call.direction, call.problem.varlen]
        return call_function(self.module, function, keywords.split(), call, {})


class PyTorchLibrary:
    """PyTorch's two flash attention operators. On ROCm they run CK's kernels, if PyTorch was built with those."""

    def __init__(self) -> None:
        self.title = f"PyTorch {torch.__version__}"
        if torch.version.hip and not getattr(torch.backends.cuda, "is_ck_sdpa_available", bool)():
            raise NotModelled("this PyTorch has AOTriton's kernels only, which are not modelled. Install AMD's AITER")

    def default_spec(self, arch: str, family: str | None) -> Spec:
        """PyTorch fixes only the family."""
        return _platform_spec(self.title, arch, family)

    def notes(self, spec: Spec, problem: Problem) -> list[str]:
        """On CUDA, this is the very kernel that is modelled."""
        return one_row_notes(problem) if torch.version.hip else []

    def run(self, call: LibraryCall) -> DeviceTensors:
        """The backward takes the forward's generator state, so the forward runs in either case."""
        problem = call.problem
        if lost := sorted(problem.features - {"varlen"}):
            raise NotModelled(f"the torch backend does not call PyTorch's own kernels with {' or '.join(lost)}")
        tensors = dict(call.inputs)
        if padding := -problem.hdim_q % 8:  # as scaled_dot_product_attention pads
            tensors |= {name: torch.nn.functional.pad(x, (0, padding)) for name, x in tensors.items() if name != "lse"}
        values = _keyword_values(problem, tensors)
        qkv = [tensors[name] for name in "qkv"]
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k", "dropout_p", "causal")
        shared = [values[name] for name in names]
        scale = problem.softmax_scale
        with _operator_mode(problem.deterministic):
            o, lse, *state, _ = torch.ops.aten._flash_attention_forward(*qkv, *shared, False, scale=scale)
            if call.direction == "forward":
                return {"o": o[..., : problem.hdim_v], "lse": lse}
            saved = [tensors[name].contiguous() for name in ("o", "lse")]
            gradients = torch.ops.aten._flash_attention_backward(
                tensors["do"], *qkv, *saved, *shared, *state, scale=scale
            )
        return {name: x[..., : problem.hdim_q] for name, x in zip(("dq", "dk", "dv"), gradients, strict=True)}


def _platform_spec(title: str, arch: str, family: str | None) -> Spec:
    return Spec(held_family(title, family, "ck_tile" if torch.version.hip else "flash_attn_2"), arch)


@contextlib.contextmanager
def _operator_mode(deterministic: bool) -> Iterator[None]:
    """PyTorch's operators read these two choices from global state."""
    with contextlib.ExitStack() as undo:
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        undo.callback(torch.use_deterministic_algorithms, was_deterministic, warn_only=warn_only)
        torch.use_deterministic_algorithms(deterministic)
        if torch.version.hip:
            prefer = torch.backends.cuda.preferred_rocm_fa_library
            undo.callback(prefer, prefer())
            prefer("ck")
        yield


def one_row_notes(problem: Problem) -> list[str]:
    """What the libraries' hosts change in a call, and the families of bare kernels do not."""
    if problem.host_seqlen_q != 1:
        return []
    return ["With one query row the library drops a causal mask and turns a GQA group into rows; the model does not."]


def call_function(
    module: ModuleType, function: str, keywords: list[str], call: LibraryCall, extra: Mapping[str, object]
) -> DeviceTensors:
    """Call a function in the style of flash_attn with these keywords. `extra` has the values of a library's own."""
    problem = call.problem
    _refuse_what_is_not_passed(function, keywords, problem)
    gradients = _empty_gradients(call.inputs) if call.direction == "backward" else {}
    values = {**_keyword_values(problem, call.inputs | gradients), **extra}
    with _dropout_generator(problem):
        result = getattr(module, function)(**{name: values[name] for name in keywords})
    if call.direction == "forward":
        return {"o": result[0], "lse": result[1]}
    d = result[-1] if isinstance(result, tuple | list) else result
    if d is not None and d.shape == call.inputs["lse"].shape:  # on CUDA it is padded, and so left out
        gradients["d"] = d
    return gradients


def _refuse_what_is_not_passed(function: str, keywords: list[str], problem: Problem) -> None:
    used = sorted(problem.features)
    if problem.dtype not in ("bf16", "fp16"):
        used.append("8-bit inputs")
    if lost := [feature for feature in used if _KEYWORDS_OF_FEATURE.get(feature, set()).isdisjoint(keywords)]:
        raise NotModelled(f"the installed {function} cannot be given {' or '.join(lost)}")
    if problem.hdim_q % 8 or problem.hdim_v % 8:
        raise NotModelled(
            "this library pads head dims to a multiple of 8 before it dispatches; give the padded problem"
        )
    if problem.bias not in (None, (1, 1)):
        raise NotModelled("aiter takes one bias for all batches and heads")


def _empty_gradients(inputs: DeviceTensors) -> DeviceTensors:
    """NaN shows an element that is never written. dq starts at zero, which 16-bit atomics need."""
    fills = {"q": 0.0, "k": torch.nan, "v": torch.nan, "bias": torch.nan, "sink": 0.0}
    return {f"d{name}": x.new_full(x.shape, fills[name]) for name, x in inputs.items() if name in fills}


def _keyword_values(problem: Problem, tensors: DeviceTensors) -> dict[str, object]:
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
        **dict.fromkeys(("return_lse", "return_softmax_lse"), True),
        **dict.fromkeys(("return_softmax", "return_dropout_randval", "zero_tensors"), False),
        **dict.fromkeys(("softcap", "logits_soft_cap"), problem.softcap),
        "dout": tensors.get("do"),
        "out": tensors.get("o"),
        "softmax_lse": tensors.get("lse"),
        "max_seqlen_q": problem.host_seqlen_q,
        "max_seqlen_k": problem.host_seqlen_k,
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
