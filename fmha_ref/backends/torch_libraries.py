"""The three libraries that the torch backend can call: which kernels each has, and one call of each pass."""

import contextlib
import importlib
import importlib.util
import inspect
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Protocol

from fmha_ref.backends.torch_entries import entry_for
from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NotModelled, Unavailable
from fmha_ref.problem.problem import Problem

LIBRARIES = ("aiter", "flash_attn", "pytorch")
_CVT = {cast: number for number, cast in V3_CASTS.items()}
OnDevice = dict[str, Any]  # torch tensors, by canonical name


class Library(Protocol):
    title: str
    notes: tuple[str, ...]

    def defaults(self, arch: str, family: str | None) -> Spec:
        """What its build fixes of a spec. Raises BadInput for a family that it does not hold."""

    def call(self, spec: Spec, options: Mapping[str, Any], direction: str, p: Problem, t: OnDevice) -> OnDevice:
        """One pass. `options` are those that the dispatcher resolved for this direction."""


def open_library(torch: Any, name: str | None, family: str | None) -> Library:
    """By default PyTorch's own on CUDA; on ROCm, the first of the three that is installed."""
    if name is None and family in ("aiter", "aiter_v3"):
        name = "aiter"
    elif name is None:
        installed = [name for name in LIBRARIES[:2] if torch.version.hip and importlib.util.find_spec(name)]
        name = next(iter(installed), "pytorch")
    if name not in LIBRARIES:
        raise BadInput(f"there is no library {name!r}; use one of {', '.join(LIBRARIES)}")
    return _Aiter(torch) if name == "aiter" else _FlashAttn(torch) if name == "flash_attn" else _PyTorch(torch)


def _import(name: str) -> Any:
    try:
        module = importlib.import_module(name)
    except Exception as error:  # these packages build and load GPU code as they are imported
        raise Unavailable(f"cannot import {name}: {error}") from error
    if module.__name__.startswith("fmha_ref"):
        raise Unavailable(f"{name} is fmha-ref's own drop-in in this process, not the GPU library")
    return module


def _family(title: str, asked: str | None, *held: str) -> str:
    if asked not in (None, *held):
        raise BadInput(f"{title} on this GPU has the kernels of {' and '.join(held)}, not of {asked}")
    return asked or held[0]


class _Aiter:
    def __init__(self, torch: Any) -> None:
        self.torch, self.module = torch, _import("aiter.ops.mha")
        newer = "sink_size" in inspect.signature(self.module._flash_attn_forward).parameters
        self.version, self.title = 2026 if newer else 2025, "aiter"
        self.notes: tuple[str, ...] = ()

    def defaults(self, arch: str, family: str | None) -> Spec:
        return Spec(_family(self.title, family, "aiter", "aiter_v3", "ck_tile"), arch).with_options(
            version=self.version
        )

    def call(self, spec: Spec, options: Mapping[str, Any], direction: str, p: Problem, t: OnDevice) -> OnDevice:
        if options.get("dispatch") == "forced":
            raise NotModelled("aiter's own dispatcher cannot be forced; the hip backend runs dispatch=forced")
        route = "aiter_ck" if spec.family == "ck_tile" else spec.family
        if route == "aiter_v3" and spec.arch == "gfx1250" and direction == "forward":
            route = "aiter"  # the op fmha_v3_fwd has no gfx1250 kernels
        options = {**options, "num_splits": spec.integer("num_splits", 0, least=0)}
        return _call_entry(self.torch, self.module, route, self.version, options, direction, p, t)


class _FlashAttn:
    def __init__(self, torch: Any) -> None:
        self.torch, self.module = torch, _import("flash_attn.flash_attn_interface")
        release = _import("flash_attn").__version__
        if getattr(self.module, "USE_TRITON_ROCM", False):
            raise NotModelled("this flash_attn runs Triton kernels, which are not modelled")
        self.title = f"flash_attn {release}"
        self.version = 2026 if tuple(map(int, re.findall(r"\d+", release)[:3])) >= (2, 8, 4) else 2025
        self.notes: tuple[str, ...] = (
            () if torch.version.hip else ("The model is of PyTorch's build; this one's fusing differs.",)
        )

    def defaults(self, arch: str, family: str | None) -> Spec:
        if not self.torch.version.hip:
            return Spec(_family(self.title, family, "flash_attn_2"), arch)
        spec = Spec(_family(self.title, family, "ck_tile"), arch)
        return spec.with_options(version=self.version, bf16_cast="nearest_even")

    def call(self, spec: Spec, options: Mapping[str, Any], direction: str, p: Problem, t: OnDevice) -> OnDevice:
        return _call_entry(self.torch, self.module, "flash_attn", self.version, options, direction, p, t)


def _call_entry(
    torch: Any,
    module: Any,
    route: str,
    version: int,
    options: Mapping[str, Any],
    direction: str,
    p: Problem,
    t: OnDevice,
) -> OnDevice:
    entry = entry_for(route, direction, p.varlen)
    names = entry.keywords(version, p)
    if p.hdim_q % 8 or p.hdim_v % 8:
        raise NotModelled(
            "this library pads head dims to a multiple of 8 before it dispatches; give the padded problem"
        )
    if p.bias not in (None, (1, 1)):
        raise NotModelled("aiter takes one bias for all batches and heads")
    gradients = _empty_gradients(torch, t) if direction == "backward" else {}
    values = _keyword_values(torch, options, p, t | gradients)
    with _philox(torch, p):
        result = getattr(module, entry.function)(**{name: values[name] for name in names})
    if direction == "forward":
        return {"o": result[0], "lse": result[1]}
    d = result[-1] if isinstance(result, tuple | list) else result
    return gradients | ({"d": d} if d is not None and d.shape == t["lse"].shape else {})  # on CUDA it is padded


def _empty_gradients(torch: Any, t: OnDevice) -> OnDevice:
    """NaN shows an element that is never written. dq starts at zero, which 16-bit atomics need."""
    fills = {"q": 0.0, "k": torch.nan, "v": torch.nan, "bias": torch.nan, "sink": 0.0}
    return {
        f"d{n}": torch.full(t[n].shape, x, dtype=t[n].dtype, device=t[n].device) for n, x in fills.items() if n in t
    }


def _keyword_values(torch: Any, options: Mapping[str, Any], p: Problem, t: OnDevice) -> dict[str, Any]:
    def integers(values: Any, dtype: Any = torch.int32) -> Any:
        return torch.tensor(list(values), dtype=dtype, device=t["q"].device)

    left, right = (-1, -1) if p.causal else p.window
    slopes, padded = t.get("alibi_slopes"), "padded_varlen" in p.features
    philox = [(word + 2**63) % 2**64 - 2**63 for word in (p.dropout_seed, p.dropout_offset)]
    values = {name: t.get(name) for name in ("q", "k", "v", "dq", "dk", "dv")}
    values |= {"dout": t.get("do"), "out": t.get("o"), "softmax_lse": t.get("lse"), "d_sink": t.get("dsink")}
    values |= {name: t[name].flatten(0, -2) if name in t else None for name in ("bias", "dbias")}
    values |= {f"{name}_descale": t.get(f"{name}_scale", t.get(f"{name}_descale")) for name in "qkv"}
    for side, lengths, starts in (("q", p.seqlens_q, p.starts_q), ("k", p.seqlens_k, p.starts_k)):
        values[f"cu_seqlens_{side}"] = integers(accumulate(lengths, initial=0)) if starts else None
        values[f"cu_seqlens_{side}_padded"] = integers(starts) if padded else None
    return values | {
        **dict.fromkeys(("causal", "is_causal"), p.causal),
        **dict.fromkeys(("return_lse", "return_softmax_lse"), True),
        **dict.fromkeys(("return_softmax", "return_dropout_randval", "zero_tensors"), False),
        **dict.fromkeys(("softcap", "logits_soft_cap"), p.softcap),
        "max_seqlen_q": p.host_seqlen_q,
        "max_seqlen_k": p.host_seqlen_k,
        "window_size_left": left,
        "window_size_right": right,
        "softmax_scale": p.softmax_scale,
        "dropout_p": p.dropout_p,
        "rng_state": integers(philox, torch.int64) if p.dropout_p else None,
        "deterministic": p.deterministic,
        "min_seqlen_q": p.min_seqlen_q,
        "alibi_slopes": slopes[0] if slopes is not None and len(slopes) == 1 else slopes,
        "sink_size": p.sink_tokens,
        "sink_ptr": t.get("sink"),
        "sink": t["sink"].expand(p.batch, -1).contiguous() if "sink" in t else None,
        "how_v3_bf16_cvt": _CVT[options.get("v3_bf16_cast", options.get("bf16_cast", "nearest_even"))],
        "num_splits": options.get("num_splits", 0),
        "is_v3_atomic_fp32": int(options.get("atomic_bits", 32)) == 32,
    }


@contextlib.contextmanager
def _philox(torch: Any, p: Problem) -> Iterator[None]:
    """A forward takes its dropout seed and offset from the device's generator, which is then put back."""
    if not p.dropout_p:
        yield
        return
    if p.dropout_offset % 4:
        raise NotModelled(f"PyTorch's generator takes a dropout_offset that is a multiple of 4, not {p.dropout_offset}")
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    state = generator.get_state()
    try:
        generator.manual_seed(p.dropout_seed).set_offset(p.dropout_offset)
        yield
    finally:
        generator.set_state(state)


class _PyTorch:
    """FlashAttention-2 on CUDA. On ROCm the same two operators run CK's kernels, if PyTorch was built with them."""

    def __init__(self, torch: Any) -> None:
        self.torch, self.title = torch, f"PyTorch {torch.__version__}"
        self.notes: tuple[str, ...] = ()
        if torch.version.hip and not getattr(torch.backends.cuda, "is_ck_sdpa_available", bool)():
            raise NotModelled("this PyTorch has AOTriton's kernels only, which are not modelled. Install aiter")

    def defaults(self, arch: str, family: str | None) -> Spec:
        return Spec(_family(self.title, family, "ck_tile" if self.torch.version.hip else "flash_attn_2"), arch)

    def call(self, spec: Spec, options: Mapping[str, Any], direction: str, p: Problem, t: OnDevice) -> OnDevice:
        torch, spare = self.torch, -p.hdim_q % 8  # scaled_dot_product_attention pads in the same way
        if lost := sorted(p.features - {"varlen"}):
            raise NotModelled(f"the torch backend does not call PyTorch's own kernels with {' or '.join(lost)}")
        t = {name: torch.nn.functional.pad(x, (0, spare)) if spare and name != "lse" else x for name, x in t.items()}
        values, q, k, v = _keyword_values(torch, options, p, t), t["q"], t["k"], t["v"]
        shared = [values[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")]
        shared += [0.0, p.causal]
        with self._mode(p.deterministic):
            o, lse, *state, _ = torch.ops.aten._flash_attention_forward(q, k, v, *shared, False, scale=p.softmax_scale)
            if direction == "forward":
                return {"o": o[..., : p.hdim_v], "lse": lse}
            saved = t["o"].contiguous(), t["lse"].contiguous()  # the forward above only supplies `state`
            gradients = torch.ops.aten._flash_attention_backward(
                t["do"], q, k, v, *saved, *shared, *state, scale=p.softmax_scale
            )
        return {name: x[..., : p.hdim_q] for name, x in zip(("dq", "dk", "dv"), gradients, strict=True)}

    @contextlib.contextmanager
    def _mode(self, deterministic: bool) -> Iterator[None]:
        torch = self.torch
        with contextlib.ExitStack() as undo:
            before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(torch.use_deterministic_algorithms, before[0], warn_only=before[1])
            torch.use_deterministic_algorithms(deterministic)
            if torch.version.hip:
                prefer = torch.backends.cuda.preferred_rocm_fa_library
                undo.callback(prefer, prefer())
                prefer("ck")
            yield
