"""The family `generic`. It has no dispatcher: the spec says what the kernel computes, and not where it stores."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from fmha_ref.arith.gpus import GPUS, gpu_named
from fmha_ref.families.choice import Choice
from fmha_ref.families.common import PAGED_FEATURES, Arithmetic, refuse_others
from fmha_ref.families.generic.backward import backward_of
from fmha_ref.families.generic.forward import forward_of
from fmha_ref.families.generic.groups import builds
from fmha_ref.families.generic.options import Choices, options_of
from fmha_ref.families.generic.presets import preset_of
from fmha_ref.families.generic.replaced import with_parts
from fmha_ref.families.generic.steps import Steps
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.head_sums import KV_GRADIENTS
from fmha_ref.problem.placement import Placement
from fmha_ref.tiles.pool import PACKED_TABLE

_FEATURES = ("varlen", "padded_varlen", "unequal_hdims", "window", "bias", "sink_logits")
_FORWARD_FEATURES = (*_FEATURES, "softcap", "sink_tokens", *PAGED_FEATURES)
_OPTIONS = options_of(GPUS["sm90"])  # Every GPU has the same names.
NO_ADDRESSES = "generic describes bits, and knows no addresses: stray accesses are not checked. `emulate` finds them."
_CONVENTIONS = {
    ("lse_base", "2"): "LSE is in base 2. If it should be the natural logarithm, state lse_base=e.",
    ("empty_lse", "0"): "a row without keys gets an LSE of 0, where most kernels give an infinity.",
    ("row_sum_type", "narrow"): "a tile's P is added in 16 bits. If it should not be, state row_sum_type=float32.",
    ("dq", "atomic"): "dQ may be any order of its atomic adds. If the kernel has none, state dq=chain.",
}


@dataclass(frozen=True)
class Described:
    """A kernel that exists only as its spec."""

    name: str


def choose(request: Request) -> Choice[Described]:
    """Any problem has a kernel."""
    gpu_named(request.spec.arch)
    return Choice(Described(f"generic {request.direction}"), path=("the spec describes the kernel",))


def model(request: Request, instance: Described) -> PassKernel:
    """The model of the spec's choices for one problem."""
    spec = request.spec
    problem = request.problem
    is_forward = request.direction == "forward"
    refuse_others(spec, problem, _FORWARD_FEATURES if is_forward else _FEATURES)
    if problem.dtype not in ("bf16", "fp16", *["fp8"] * is_forward):
        raise NotModelled(f"generic's {request.direction} is not modelled with {problem.dtype}")
    if problem.softmax_scale <= 0:
        raise NotModelled(f"generic is not modelled with a softmax_scale of {problem.softmax_scale}")
    if _states_addresses(request.placement):
        raise NotModelled("generic knows no addresses, so it takes no base, size, after or tight in --memory")
    spec = replace(spec, options={**preset_of(spec, problem), **spec.options})
    arithmetic = Arithmetic(spec, problem.dtype)
    choices = Choices(spec, arithmetic.gpu)
    steps = Steps(problem, arithmetic, choices, "" if is_forward else "bwd_")
    pipeline = forward_of(steps) if is_forward else backward_of(steps)
    options = {**choices.read, **arithmetic.options}
    if "parts" in spec.options:
        pipeline = with_parts(spec.options["parts"], pipeline)
        options["parts"] = spec.options["parts"]
    return PassKernel(pipeline, instance, arithmetic.assumed, options, (NO_ADDRESSES, *_conventions(options)))


def _conventions(options: Mapping[str, object]) -> list[str]:
    """A note for each choice that a caller of the kernel must know of."""
    return [f"{name}={value}: {note}" for (name, value), note in _CONVENTIONS.items() if options.get(name) == value]


def _states_addresses(placement: Placement) -> bool:
    """Strides change no bit. Under GQA, those of dK and dV come with a size that nobody stated, as a table may."""
    places = placement.tensors.items()
    sized = any(place.size is not None for name, place in places if name not in (*KV_GRADIENTS, PACKED_TABLE))
    return placement.tight or sized or any(place.after or place.base is not None for _, place in places)


FAMILY = Family(
    options={"preset": "both", "parts": "both", **{name: each.pass_ for name, each in _OPTIONS.items()}},
    choose=choose,
    model=model,
    builds=builds,
)
