"""The family `aiter`: whichever of `aiter_v3` and `ck_tile` AITER's `flash_attn_func` runs for a call."""

from dataclasses import replace
from types import ModuleType
from typing import Any, NamedTuple

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter import pasted, rules
from fmha_ref.families.aiter.host_arguments import with_call
from fmha_ref.families.aiter.releases import RELEASES, AiterRelease, release_of
from fmha_ref.families.aiter.restate import folded_heads, restate
from fmha_ref.families.aiter.v3 import family as v3
from fmha_ref.families.builds import BF16_CASTS, Builds, each
from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.ck import family as ck
from fmha_ref.families.ck import targets
from fmha_ref.families.host_window import host_window_defects
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Pass, Sequence
from fmha_ref.tiles.records import Forward, Restated
from fmha_ref.tiles.schedule import Work

# how_v3_bf16_cvt is an argument of the call, and CK's rule is fixed when it is built. `bf16_cast` sets both.
_CASTS = {v3: "v3_bf16_cast", ck: "ck_bf16_cast"}
OPTIONS: dict[str, Pass] = {
    **v3.FAMILY.options,
    **ck.FAMILY.options,
    "v3_bf16_cast": "both",
    "ck_bf16_cast": "both",
    "num_splits": "forward",
}


class Other(NamedTuple):
    """A kernel of AITER's that belongs to neither family."""

    name: str


class Route(NamedTuple):
    family: ModuleType
    request: Request  # as that family is given it
    changes: tuple[str, ...]  # what AITER does without saying so
    lacks: tuple[str, ...]  # why not v3


def choose(request: Request) -> Choice[Any]:
    route = _route(request)
    if other := _other(route.request, release_of(request.spec)):
        return Choice(Other(other), path=(*route.changes, f"AITER runs {other}"))
    inner, path = route.request, route.changes
    if request.direction == "forward" and (folded := folded_heads(inner.problem)):
        inner, path = inner._replace(problem=folded), (*path, "each GQA group's heads become the rows of one head")
    choice = route.family.choose(inner)
    path = (*path, f"AITER takes {'its v3 assembly' if route.family is v3 else 'CK Tile'}", *choice.path)
    refused = (Refusal("aiter_v3", f"needs {'; '.join(route.lacks)}"),) if route.lacks else ()
    fails = route.family is v3 and choice.instance is None
    cause = f"AITER's Python layer takes v3, and then raises an error. {choice.cause}" if fails else choice.cause
    return Choice(choice.instance, (*refused, *choice.refused), path, cause)


def model(request: Request, instance: Any) -> PassKernel:
    if isinstance(instance, Other):
        raise NotModelled(f"AITER runs {instance.name} for this call, which is not modelled")
    route = _route(request)
    pass_kernel: PassKernel = route.family.model(route.request, instance)
    pipeline = pass_kernel.pipeline
    seen = pipeline.restated.seen if pipeline.restated else route.request.problem
    notes = [f"AITER: {change}." for change in route.changes]
    defects = (*host_window_defects(request.problem), *pass_kernel.defects)
    if seen != request.problem:
        pipeline = replace(pipeline, restated=Restated(request.problem, seen))
    if isinstance(pipeline, Forward) and seen.host_seqlen_k == 0:
        pipeline = _without_launch(pipeline)
        notes.append("AITER: with no keys it launches nothing, and fills o with 0 and lse with +inf.")
        defects = ()
    options = {
        _CASTS[route.family] if name == "bf16_cast" else name: value for name, value in pass_kernel.options.items()
    }
    options["version"] = release_of(request.spec).name  # not that of the CK that it pins
    # Where AITER overrides a stated width, the spec keeps the call's, so that it still agrees with a stored call.
    if "atomic_bits" in options and "atomic_bits" in request.spec.options:
        options["atomic_bits"] = request.spec.options["atomic_bits"]
    return PassKernel(
        pipeline,
        instance,
        pass_kernel.assumed,
        options,
        (*notes, *pass_kernel.notes),
        defects,
        _lacks(request, route, pass_kernel),
        fingerprint_of(route.request, pass_kernel),
    )


def _lacks(request: Request, route: Route, pass_kernel: PassKernel) -> dict[str, str]:
    """The options of the family that was not taken, and those that the instance lacks."""
    other = ck if route.family is v3 else v3
    reason = f"AITER takes {'its v3 assembly' if route.family is v3 else 'CK Tile'} for the {request.direction}"
    if route.lacks:
        reason += f", since v3 needs {' and '.join(route.lacks)}"
    foreign = {*other.FAMILY.options, _CASTS[other]} - set(route.family.FAMILY.options)
    lacks = dict.fromkeys(foreign, reason) | dict(pass_kernel.lacks)
    if "bf16_cast" in pass_kernel.lacks:
        lacks[_CASTS[route.family]] = pass_kernel.lacks["bf16_cast"]
    if request.spec.options.get("num_splits", "0") != "0" and not rules.has_native_splits(
        route.request, release_of(request.spec)
    ):
        lacks["num_splits"] = "AITER splits the keys only in its gfx942 kernel for plain bf16 at head dim 64"
    return lacks


def builds(arch: str) -> Builds:
    """AITER's Python layer picks CK's pipeline itself, and never calls its split-KV forward."""
    of_ck, of_v3 = ck.builds(arch), v3.builds(arch)
    devices = each(compute_units=GPUS[arch].other_compute_units if arch in GPUS else ())
    return Builds(
        shared=(
            *each(ck_bf16_cast=BF16_CASTS, v3_bf16_cast=BF16_CASTS, version=tuple(RELEASES), dq_acc_layout=(None,)),
            # Where no object has 16-bit atomics, asking for them sends the backward to CK.
            *each(atomic_bits=(16,), ck_bf16_cast=BF16_CASTS, v3_bf16_cast=BF16_CASTS, version=tuple(RELEASES)),
            *each(num_splits=(1,), ck_bf16_cast=BF16_CASTS),  # which keeps a call from AITER's own split-KV kernel
        ),
        variants={"forward": devices, "backward": devices},
        fusing=of_ck.fusing,
        custom={
            direction: (
                *of_ck.variants[direction],
                *of_ck.custom[direction],
                *of_v3.variants.get(direction, ()),
                *of_v3.custom[direction],
            )
            for direction in of_ck.custom
        },
        looser=of_v3.looser,
        decided_by={**dict.fromkeys(_CASTS.values(), ("bf16_cast",)), "compute_units": ("device",)},
        synonyms=dict.fromkeys(_CASTS.values(), "bf16_cast"),
    )


def _route(asked: Request) -> Route:
    spec, release = asked.spec, release_of(asked.spec)
    request, changes = restate(asked)
    bits = int(spec.choice("atomic_bits", ("32", "16")))
    if request.direction == "backward":
        lacks = rules.backward_lacks(request, asked.problem, release, bits)
    elif spec.arch == "gfx1250" and release.gfx1250:  # its rule is its dispatcher's
        lacks = [refusal.reason.removeprefix("needs ") for refusal in v3.choose(_for(v3, request)).refused]
    else:
        lacks = rules.forward_lacks(request, release)
    request = _for(ck if lacks else v3, request)
    if not lacks and request.direction == "backward":
        request, more = _backward_overrides(request, rules.one_block(request, asked.problem, release), bits)
        changes += more
    return Route(ck if lacks else v3, request, tuple(changes), tuple(lacks))


def _for(family: ModuleType, request: Request) -> Request:
    spec = replace(request.spec, family="aiter_v3" if family is v3 else "ck_tile")
    if family is ck:
        spec = spec.with_options(version=release_of(request.spec).ck.name)
    cast = spec.options.get(_CASTS[family], spec.options.get("bf16_cast"))
    if family is ck and request.problem.dtype in ("bf16", "fp16") and "filtered" not in spec.options:
        spec = spec.with_options(filtered=True)  # cmdGenFunc_mha_fwd builds a module for each set of features
    return request._replace(spec=spec.with_options(bf16_cast=cast))


def _backward_overrides(request: Request, one_block: bool, bits: int) -> tuple[Request, list[str]]:
    spec, problem, changes = request.spec, request.problem, []
    if spec.arch == "gfx950" and not problem.varlen and spec.options.get("bf16_cast", "nearest_even") != "nearest_even":
        spec = spec.with_options(bf16_cast="nearest_even")
        changes.append("on gfx950 the backward rounds to nearest even, whatever was asked")
    if one_block:
        changes += ["seqlen_k <= 256 is one key tile, so it takes 16-bit atomics, whatever was asked"] * (bits == 32)
        spec, problem = spec.with_options(atomic_bits=16), replace(problem, deterministic=False)
    return request._replace(spec=spec, problem=problem), changes


def _other(request: Request, release: AiterRelease) -> str:
    spec, problem = request.spec, request.problem
    if request.direction == "backward":
        return ""
    if (splits := rules.native_splits(request, release, targets.compute_units(spec))) > 1:
        return f"mha_fwd_native_splitkv with {splits} splits"
    flydsl = release.flydsl_forward and (spec.arch, problem.dtype, problem.hdim_q, problem.hdim_v) == (
        "gfx1250",
        "bf16",
        192,
        128,
    )
    return (
        "FlyDSL's flash_attn_varlen_d192_gfx1250" if flydsl and problem.features == {"varlen", "unequal_hdims"} else ""
    )


def _without_launch(pipeline: Forward) -> Forward:
    def schedule(sequence: Sequence, head: int) -> Work:
        return pipeline.schedule(sequence, head)._replace(left=0, right=0)

    return replace(pipeline, schedule=schedule, empty_lse=float("inf"), empty_o=0.0)


FAMILY = Family(
    options=OPTIONS,
    choose=choose,
    model=model,
    builds=builds,
    with_call=with_call,
    programs={"test_mha.py": pasted.parse},
)
