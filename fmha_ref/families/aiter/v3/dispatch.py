"""Which of AITER's gfx942 and gfx950 objects takes a problem: `fmha_fwd_v3` and `fmha_v3_bwd` of its C++ API."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.releases import AiterRelease, release_of
from fmha_ref.families.aiter.v3.objects import (
    DEVICES,
    BackwardObject,
    ForwardObject,
    MaskKind,
    backward_objects,
    forward_objects,
)
from fmha_ref.families.aiter.v3.strides import shares_strides, stride
from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.interface import Request
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem

_MI308_COMPUTE_UNITS = (64, 80)
_DECLINED = {"bias": "a bias", "alibi": "ALiBi", "dropout": "dropout"}
_UNSEEN = ("softcap", "sink_tokens", "sink_logits", "min_seqlen_q")  # the dispatcher does not look at these


@dataclass(frozen=True)
class Options:
    release: AiterRelease
    rounding: Rounding  # how_v3_bf16_cvt
    atomic_bits: int  # v3_atomic_fp32
    device: str | None
    shipped: bool  # with the defects of the binaries

    @classmethod
    def of(cls, spec: Spec) -> "Options":
        gfx942 = spec.arch == "gfx942"
        cast = spec.choice("bf16_cast", list(Rounding), default_rounding(spec.arch))
        small = spec.integer("compute_units", 304) in _MI308_COMPUTE_UNITS
        if not gfx942:
            spec.allow(spec.options.keys() - {"device"})
        return cls(
            release=release_of(spec),
            rounding=Rounding(cast),
            atomic_bits=int(spec.choice("atomic_bits", ("32", "16"))),
            device=spec.choice("device", DEVICES, DEVICES[small]) if gfx942 else None,
            shipped=spec.choice("addressing", ("shipped", "repaired")) == "shipped",
        )

    @property
    def resolved(self) -> dict[str, object]:
        addressing = "shipped" if self.shipped else "repaired"
        return {"version": self.release.name, "bf16_cast": self.rounding.value, "addressing": addressing}


def default_rounding(arch: str) -> Rounding:
    return Rounding.NEAREST_AWAY if arch == "gfx942" else Rounding.NEAREST_EVEN


def choose(request: Request) -> Choice[Any]:
    spec, problem, options = request.spec, request.problem, Options.of(request.spec)
    forced = spec.choice("dispatch", ("checked", "forced")) == "forced"
    choice = _forward(request, options) if request.direction == "forward" else _backward(request, options)
    if choice.instance is None:
        if forced:
            raise NotModelled(f"dispatch=forced is not modelled on {spec.arch}. {choice.cause}")
        return choice
    notes = [f"AITER would launch this and ignore {name}" for name in _UNSEEN if name in problem.features]
    if (
        spec.arch == "gfx950"
        and choice.instance.rounding is None
        and problem.dtype != "fp16"
        and options.rounding is not Rounding.NEAREST_EVEN
    ):
        notes.append(f"this object rounds to nearest even; AITER ignores bf16_cast={options.rounding} for it")
    return Choice(choice.instance, choice.refused, (*choice.path, *notes))


def _forward(request: Request, options: Options) -> Choice[ForwardObject]:
    problem, mask = request.problem, _mask_kind(request.problem)
    if (
        mask == "top_left"
        and _square(problem)
        and (not problem.varlen or options.release.group_top_left_as_bottom_right)
    ):
        mask = "bottom_right"
    uneven = mask != _mask_kind(problem) and problem.seqlens_q != problem.seqlens_k
    path = ("AITER compares only the total lengths, and runs bottom_right for this top_left mask",) * uneven
    wanted = {"hdims": (problem.hdim_q, problem.hdim_v), "mask": mask, "device": options.device}
    found, cause = _narrow(request, options, forward_objects(request.spec.arch, options.release), wanted)
    if found and problem.dtype == "fp8" and options.device and options.rounding is not Rounding.NEAREST_AWAY:
        found, cause = [], f"{found[0].name} is listed under bf16_cast=nearest_away only"
    return Choice(found[0], path=path) if found else _declined(request, cause)


def _backward(request: Request, options: Options) -> Choice[BackwardObject]:
    problem, arch = request.problem, request.spec.arch
    if problem.deterministic:
        return _declined(request, "it has no deterministic kernel")
    if problem.hdim_q % 8 or problem.hdim_v % 8:
        return _declined(request, "head dims must be multiples of 8")
    hdims = problem.hdim_q, problem.hdim_v
    if problem.hdim_q == problem.hdim_v <= 192:
        hdims = (-(-problem.hdim_q // 64) * 64,) * 2
    mask = _mask_kind(problem)
    if mask == "bottom_right" and _takes_top_left(problem, options, arch, hdims[1]):
        mask = "top_left"
    if mask == "window" and options.release.window_needs_positive_side and max(problem.window) <= 0:
        return _declined(request, "a window needs a side above 0")
    wanted = {"hdims": hdims, "atomic_bits": options.atomic_bits, "mask": mask}
    found, cause = _narrow(request, options, backward_objects(arch, options.release), wanted)
    refused: list[Refusal] = []
    for candidate in found:
        if not (reason := _misfit(request, candidate)):
            return Choice(candidate, tuple(refused))
        refused.append(Refusal(candidate.name, reason))
    return _declined(request, cause or f"{refused[-1].candidate} {refused[-1].reason}", refused)


def _takes_top_left(problem: Problem, options: Options, arch: str, hdim_v: int) -> bool:
    """Whether a bottom_right mask on equal lengths goes to the top_left object."""
    if problem.varlen or not _square(problem):
        return False
    if options.release.square_causal_prefers_top_left:
        return arch == "gfx942" or hdim_v != 128
    return arch == "gfx942" and options.atomic_bits == 16


def _misfit(request: Request, candidate: BackwardObject) -> str:
    problem = request.problem
    if not candidate.pads_hdim and problem.hdim_q != candidate.hdim_q:
        return f"needs head dim {candidate.hdim_q}"
    if candidate.pads_lengths:
        return ""
    multiple = candidate.keys if candidate.release.unpadded_a32_whole_tiles and candidate.atomic_bits == 32 else 64
    if not _square(problem) or problem.max_seqlen_k % multiple:
        return f"needs seqlen_q = seqlen_k, a multiple of {multiple}"
    if candidate.release.checks_unpadded_strides and not (
        shares_strides(request) and stride(request, "q", "batch") >= stride(request, "q", "row")
    ):
        return "needs do with the strides of q, and v, dk and dv with those of k"
    return ""


def _narrow(
    request: Request, options: Options, objects: Iterable[Any], wanted: Mapping[str, object]
) -> tuple[list[Any], str]:
    """The objects that have every wanted trait, or the first trait that leaves none."""
    problem = request.problem
    if declined := [words for feature, words in _DECLINED.items() if feature in problem.features]:
        return [], f"it takes no {' and no '.join(declined).removeprefix('a ')}"
    found = [each for each in objects if each.rounding in (None, options.rounding)]
    traits: list[str] = []
    for name, value in {"dtype": problem.dtype, **wanted, "group": problem.varlen}.items():
        found = [x for x in found if ((x.hdim_q, x.hdim_v) if name == "hdims" else getattr(x, name)) == value]
        traits += _words(problem, name, value)
        if not found:
            return [], f"version {options.release.name} has no {request.spec.arch} object for {', '.join(traits)}"
    return found, ""


def _words(problem: Problem, name: str, value: object) -> list[str]:
    words: dict[str, list[str]] = {
        "dtype": [problem.dtype],
        "hdims": [f"head dims {problem.hdim_q} and {problem.hdim_v}"],
        "atomic_bits": [f"{value}-bit atomics"],
        "mask": ["a window" if value == "window" else f"mask {value}"],
        "group": ["group mode" if value else "batch mode"],
    }
    return words.get(name, [])


def _declined(request: Request, reason: str, refused: Iterable[Refusal] = ()) -> Choice[Any]:
    return Choice(None, tuple(refused), cause=f"AITER's v3 dispatcher declines this {request.direction}: {reason}")


def _mask_kind(problem: Problem) -> MaskKind:
    if problem.window == (-1, -1):
        return "none"
    return problem.mask if problem.causal else "window"


def _square(problem: Problem) -> bool:
    """In group mode the dispatcher is given the totals."""
    if problem.starts_q and problem.starts_k:
        return problem.starts_q[-1] == problem.starts_k[-1]
    return problem.max_seqlen_q == problem.max_seqlen_k
