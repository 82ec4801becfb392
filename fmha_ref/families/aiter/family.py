"""The family `aiter`: whichever of `aiter_v3` and `ck_tile` AITER's `flash_attn_func` runs for a call.

A call goes through three steps. restate.py changes it as AITER's host does, rules.py decides between the assembly and
CK, and the family that is taken then dispatches and models it. With `host=pytorch`, PyTorch's rule replaces the
second step.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.aiter import pasted, rules
from fmha_ref.families.aiter.host_arguments import with_call
from fmha_ref.families.aiter.paged import dispatch as paged_dispatch
from fmha_ref.families.aiter.paged import family as paged
from fmha_ref.families.aiter.paged.change import change as paged_change
from fmha_ref.families.aiter.paged.objects import PagedObject
from fmha_ref.families.aiter.paged.plans import real_pass as paged_pass
from fmha_ref.families.aiter.plans.stages import PLANS as V3_PLANS
from fmha_ref.families.aiter.releases import ROWS, VERSIONS, release_of
from fmha_ref.families.aiter.restate import (
    folded_heads,
    folds_sink,
    restate,
    with_folded_sink,
    without_dropped_arguments,
)
from fmha_ref.families.aiter.v3 import family as v3
from fmha_ref.families.aiter.v3.dispatch import pci_id_option
from fmha_ref.families.aiter.v3.objects import BackwardObject, V3Object
from fmha_ref.families.builds import BF16_CASTS, Builds, each
from fmha_ref.families.choice import Choice, KernelInstance, Refusal
from fmha_ref.families.ck import family as ck
from fmha_ref.families.ck.build import FEATURES as CK_FEATURES
from fmha_ref.families.ck.instances import CkInstance, ForwardInstance
from fmha_ref.families.ck.plans.release_in_tree import read_behaviours
from fmha_ref.families.ck.plans.stages import PLANS as CK_PLANS
from fmha_ref.families.ck.plans.stages import checkout_at
from fmha_ref.families.common import PAGED_FEATURES, USUAL_FEATURES, refuse_others
from fmha_ref.families.corrections import Correction
from fmha_ref.families.flash_attn_2.host_window import host_window_defects
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import Defect, PassKernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import FromCheckout, LaunchPlans, PlanRequest, RealPass
from fmha_ref.families.registry import family_named
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.problem import Pass, Problem, Sequence
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.pipeline import HostChange
from fmha_ref.tiles.work import Work

V3 = "aiter_v3"
CK = "ck_tile"
_TITLES = {V3: "its v3 assembly", CK: "CK Tile"}
# how_v3_bf16_cvt is an argument of the call, and CK's rounding is fixed when it is built. `bf16_cast` sets both.
_CAST_OPTIONS = {V3: "v3_bf16_cast", CK: "ck_bf16_cast"}

# By defect, the correction that brought it into the model.
_CORRECTIONS = {
    "folded-sink": Correction("0.3.0", "with one query row and GQA, AITER gives each head the sink of another"),
    "alibi-window": Correction("0.3.0", "ALiBi under a window that the host makes causal is a known defect"),
}

OPTIONS: dict[str, Pass] = {
    **v3.FAMILY.options,
    **ck.FAMILY.options,
    **paged.OPTIONS,
    "v3_bf16_cast": "both",
    "ck_bf16_cast": "both",
    "num_splits": "forward",
    "scalar_descales": "forward",
    "host": "both",  # who calls the kernels: AITER's Python layer, or PyTorch's CK backend
}


class UnmodelledKernel(NamedTuple):
    """A kernel of AITER's that belongs to neither family."""

    name: str


class Route(NamedTuple):
    """Where AITER's Python layer sends one pass of a call."""

    request: Request  # as the family that is taken receives it
    changes: tuple[str, ...]  # what AITER changed in the call without saying so
    v3_needs: tuple[str, ...]  # what the call lacks for the assembly; empty if that is taken
    defects: tuple[Defect, ...] = ()  # the changes that make the result wrong

    @property
    def family(self) -> str:
        """The name of the family that is taken."""
        return self.request.spec.family


def choose(request: Request) -> Choice[KernelInstance]:
    """What the family that AITER takes would pick."""
    if paged_dispatch.takes(request.spec, request.problem):
        return paged_dispatch.choose(request)
    route = _route(request)
    path = list(route.changes)
    other = None if _host_is_pytorch(request) else rules.other_kernel(route.request, release_of(request.spec))
    if other:
        return Choice(UnmodelledKernel(other), path=(*path, f"AITER runs {other}"))
    inner = route.request
    folded = folded_heads(inner.problem) if request.direction == "forward" else None
    if folded:
        inner = inner._replace(problem=folded)
        path.append("each GQA group's heads become the rows of one head")
    path.append(f"AITER takes {_TITLES[route.family]}")

    choice = family_named(route.family).choose(inner)
    choice = replace(choice, path=(*path, *choice.path))
    if route.v3_needs:
        return replace(choice, refused=(Refusal(V3, f"needs {'; '.join(route.v3_needs)}"), *choice.refused))
    if choice.instance is None:
        return replace(choice, cause=f"AITER's Python layer takes v3, and then raises an error. {choice.cause}")
    return choice


def model(request: Request, instance: KernelInstance) -> PassKernel:
    """The model of the family that is taken, on the call as AITER changed it."""
    if isinstance(instance, PagedObject):
        raise paged.refusal(instance)
    if isinstance(instance, UnmodelledKernel):
        raise NotModelled(f"AITER runs {instance.name} for this call, which is not modelled")
    refuse_others(request.spec, request.problem, CK_FEATURES)
    route = _route(request)
    inner = family_named(route.family).model(route.request, instance)
    if isinstance(instance, CkInstance) and folds_sink(route.request.problem, request.direction):
        inner = with_folded_sink(inner, request.problem.group)
    pipeline = inner.pipeline
    notes = [f"AITER: {change}." for change in route.changes]
    defects = (*host_window_defects(request.problem), *route.defects, *inner.defects)
    seen = pipeline.host_change.seen if pipeline.host_change else route.request.problem
    if seen != request.problem:
        pipeline = replace(pipeline, host_change=HostChange(request.problem, seen))
    if isinstance(pipeline, Forward) and seen.host_seqlen_k == 0:
        pipeline = _without_launch(pipeline)
        inner = inner._replace(key=None)  # It no longer gives the bits of the bare kernel.
        notes.append("AITER: with no keys it launches nothing, and fills o with 0 and lse with +inf.")
        defects = ()
    return inner._replace(
        pipeline=pipeline,
        options=_resolved_options(request, route, inner),
        notes=(*notes, *inner.notes),
        defects=defects,
        corrections=(*inner.corrections, *(each for defect in defects if (each := _CORRECTIONS.get(defect.name)))),
        lacks=_lacking_options(request, route, inner),
        fingerprint=inner.fingerprint or fingerprint_of(route.request, inner),
    )


def buffers_only(request: Request, instance: KernelInstance) -> PassKernel:
    """The stand-in of the family that is taken."""
    if isinstance(instance, PagedObject):
        return paged.buffers_only(request, instance, tuple(OPTIONS))
    route = _route(request)
    stand_in = family_named(route.family).buffers_only
    if isinstance(instance, UnmodelledKernel) or stand_in is None or route.request.problem != request.problem:
        raise NotModelled(f"AITER runs {instance.name} for this call, which has no model and no launch plan")
    inner = stand_in(route.request, instance)
    return inner._replace(options=_resolved_options(request, route, inner))


def _without_launch(pipeline: Forward) -> Forward:
    def schedule(sequence: Sequence, head: int) -> Work:
        return pipeline.schedule(sequence, head).with_columns(k_start=0, k_end=0)

    scalars = pipeline.scalars._replace(empty_lse=float("inf"))
    return replace(pipeline, schedule=schedule, scalars=scalars, epilogue=replace(pipeline.epilogue, empty_o=0.0))


def _resolved_options(request: Request, route: Route, inner: PassKernel) -> dict[str, object]:
    """The inner kernel's options, under this family's names."""
    cast_option = _CAST_OPTIONS[route.family]
    options = {cast_option if name == "bf16_cast" else name: value for name, value in inner.options.items()}
    options |= release_of(request.spec).resolved(request.direction)  # `version` is not that of the CK that it pins
    # Where AITER overrides a stated width, the spec keeps the call's, so that it still agrees with a stored call.
    if "atomic_bits" in options and "atomic_bits" in request.spec.options:
        options["atomic_bits"] = request.spec.options["atomic_bits"]
    return options


def _lacking_options(request: Request, route: Route, inner: PassKernel) -> dict[str, str]:
    """The options of the family that was not taken, and those that the instance lacks, each with the reason."""
    reason = f"AITER takes {_TITLES[route.family]} for the {request.direction}"
    if route.v3_needs:
        reason += f", since v3 needs {' and '.join(route.v3_needs)}"
    other = CK if route.family == V3 else V3
    foreign = {*family_named(other).options, _CAST_OPTIONS[other]} - set(family_named(route.family).options)
    lacks = dict.fromkeys(foreign, reason) | dict(inner.lacks)
    lacks |= dict.fromkeys(paged.OPTIONS, "it is for paged decode and MLA")
    if "bf16_cast" in inner.lacks:
        lacks[_CAST_OPTIONS[route.family]] = inner.lacks["bf16_cast"]
    asks_for_splits = request.spec.integer("num_splits", 0, least=0) > 0
    if asks_for_splits and not rules.suits_split_kv(route.request, release_of(request.spec)):
        lacks["num_splits"] = "AITER splits the keys only in its gfx942 kernel for plain bf16 at head dim 64"
    return lacks


def _route(asked: Request) -> Route:
    release = release_of(asked.spec)
    # A bad value is refused whichever family runs.
    release.ck.as_stated(asked.spec)
    pci_id_option(asked.spec)
    asked.spec.flag("scalar_descales", False)
    request, changes = restate(asked)
    if _host_is_pytorch(asked):
        return _pytorch_route(request, tuple(changes))
    if request.problem.paging:
        return _paged_route(request, changes)
    atomic_bits = int(asked.spec.choice("atomic_bits", ("32", "16")))
    if request.direction == "backward":
        needs = rules.backward_needs(request, asked.problem, release, atomic_bits)
    elif request.spec.arch == "gfx1250" and release.gfx1250:  # here the layer's rule is the dispatcher's own
        needs = [refusal.reason.removeprefix("needs ") for refusal in v3.choose(_for_family(V3, request)).refused]
    else:
        needs = rules.forward_needs(request, release)
        if needs and request.problem.sink_logits and not (request.problem.sink_tokens or release.sink_ptr_sets_flag):
            changes.append("it gives sink_ptr to CK's instance without the sink flag; the model has the one with it")
        if rules.raises_on_this_gpu(needs, release):
            changes.append(
                "flash_attn_func asks for assembly, which this GPU lacks, and raises. This is mha_fwd's kernel"
            )
    request = _for_family(CK if needs else V3, request)
    if needs or request.spec.arch == "gfx1250":
        return Route(request, tuple(changes), tuple(needs))
    if request.direction == "forward":
        problem, defects = without_dropped_arguments(request.problem)
        return Route(request._replace(problem=problem), tuple(changes), (), defects)

    # The layer overrides some arguments of the assembly's backward.
    spec = request.spec
    problem = request.problem
    if problem.sink_logits:
        problem = replace(problem, sink_logits=False)
        changes.append("the assembly's backward is not given the sink, and stores no dsink")
    if spec.arch == "gfx950" and not problem.varlen and spec.options.get("bf16_cast", "nearest_even") != "nearest_even":
        spec = spec.with_options(bf16_cast="nearest_even")
        changes.append("on gfx950 the backward rounds to nearest even, whatever was asked")
    if rules.has_one_key_tile(request, asked.problem, release):
        spec = spec.with_options(atomic_bits=16)
        problem = replace(problem, deterministic=False)
        if atomic_bits == 32:
            changes.append("seqlen_k <= 256 is one key tile, so it takes 16-bit atomics, whatever was asked")
    return Route(request._replace(spec=spec, problem=problem), tuple(changes), ())


def _paged_route(request: Request, changes: list[str]) -> Route:
    """The operators that read a table are CK's: mha_varlen_fwd calls split-KV, and mha_batch_prefill the other."""
    if request.spec.options.get("paged") == "pagedkv":
        raise NoKernel("AITER never calls fmha_fwd_pagedkv; for that, use the family ck_tile")
    inner = _for_family(CK, request)
    if request.problem.dtype == "fp8" and "receipt" not in inner.spec.options:  # only its Python module has fp8
        inner = inner._replace(spec=inner.spec.with_options(receipt=200))
    instance = ck.choose(inner).instance
    if isinstance(instance, ForwardInstance) and instance.paged != "batch_prefill":
        inner = inner._replace(spec=inner.spec.with_options(paged="splitkv"))
        if request.problem.bias:
            raise NoKernel("AITER's mha_varlen_fwd takes no bias with a block_table")
        if not rules.forward_needs(request, release_of(request.spec)):
            changes.append("flash_attn_varlen_func would take assembly that ignores the table. This is mha_varlen_fwd")
    return Route(inner, tuple(changes), ("keys that are not paged",))


def _host_is_pytorch(request: Request) -> bool:
    return request.spec.choice("host", ("aiter", "pytorch")) == "pytorch"


def _pytorch_route(request: Request, changes: tuple[str, ...]) -> Route:
    """PyTorch's backward in batch mode calls AITER's C++ dispatcher, which tries the assembly. All else is CK's.

    Source: mha_bwd_ck.hip and its neighbours in aten/src/ATen/native/transformers/hip/flash_attn/ck.
    """
    spec = request.spec
    cast = spec.options.get("bf16_cast", "nearest_away")  # It passes how_v3_bf16_cvt=1.
    options = {"filtered": False, "v3_bf16_cast": cast, **spec.options}
    request = request._replace(spec=spec.with_options(**options))
    if request.direction == "forward" or request.problem.varlen or spec.arch not in rules.ARCHS:
        need = f"a backward in batch mode on {' or '.join(rules.ARCHS)}, when PyTorch is the host"
        return Route(_for_family(CK, request), changes, (need,))
    assembly = _for_family(V3, request)
    choice = v3.choose(assembly)
    if choice.instance is None:
        return Route(_for_family(CK, request), changes, (f"an object that fits ({choice.cause})",))
    if isinstance(choice.instance, BackwardObject) and choice.instance.lacks_a_row:
        return Route(_for_family(CK, request), changes, (f"a row for {choice.instance.name}",))
    return Route(assembly, changes, ())


def _for_family(family: str, request: Request) -> Request:
    """The request with a spec of `aiter_v3` or `ck_tile`."""
    spec = replace(request.spec, family=family)
    if family == CK:
        spec = spec.with_options(version=release_of(request.spec).ck.name)
        if request.problem.dtype in ("bf16", "fp16") and "filtered" not in spec.options:
            spec = spec.with_options(filtered=True)  # cmdGenFunc_mha_fwd builds a module for each set of features
    cast = spec.options.get(_CAST_OPTIONS[family], spec.options.get("bf16_cast"))
    return request._replace(spec=spec.with_options(bf16_cast=cast))


def builds(arch: str) -> Builds:
    """AITER's Python layer picks CK's pipeline itself, and never splits the keys in CK."""
    of_ck = ck.builds(arch)
    of_v3 = v3.builds(arch)
    devices = each(compute_units=GPUS[arch].other_compute_units if arch in GPUS else ())
    splitting = tuple(row.name for row in ROWS if row.hip_split_kv and arch == "gfx942")
    return Builds(
        shared=(
            *each(version=VERSIONS, dq_acc_layout=(None,)),
            # Where no object has 16-bit atomics, asking for them sends the backward to CK.
            *each(atomic_bits=(16,), version=VERSIONS),
            *each(num_splits=(1,), version=splitting),  # which keeps a call from AITER's own split-KV kernel
        ),
        casts=each(ck_bf16_cast=BF16_CASTS, v3_bf16_cast=BF16_CASTS),
        variants={
            "forward": (*devices, *each(scalar_descales=(True,)), *each(paged=("batch_prefill",))),
            "backward": devices,
        },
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
        synonyms=dict.fromkeys(_CAST_OPTIONS.values(), "bf16_cast"),
        decided_by={
            **dict.fromkeys(_CAST_OPTIONS.values(), ("bf16_cast",)),
            "compute_units": ("device", "pci_id"),
            "row_sum_fma": of_ck.decided_by["row_sum_fma"],
        },
    )


def _stages(request: PlanRequest, instance: KernelInstance) -> RealPass:
    if isinstance(instance, PagedObject):
        return paged_pass(request, instance)
    if request.direction == "forward" and request.problem.host_seqlen_k == 0:
        raise NotModelled("with no keys AITER launches no forward kernel, so there is none to run")
    if isinstance(instance, V3Object):
        return V3_PLANS.find(request, instance)
    assert isinstance(instance, CkInstance)  # `model` has refused any other
    if folds_sink(request.problem, request.direction):
        raise NotModelled("there is no launch plan for a sink where AITER makes a GQA group's heads the rows of one")
    options = {"bf16_cast" if name == "ck_bf16_cast" else name: value for name, value in request.options.items()}
    return CK_PLANS.find(request._replace(options=options), instance)


def _other_objects(instance: KernelInstance, sources: Sources) -> Iterable[str]:
    return V3_PLANS.other_objects(instance, sources) if isinstance(instance, V3Object) else ()


def _from_checkouts(spec: Spec, problem: Problem, sources: Sources) -> FromCheckout:
    """AITER's checkout gives the release, and CK's the behaviours in which it is not the CK of that release."""
    if paged_dispatch.takes(spec, problem):
        return paged.from_checkout(spec, sources)
    of_aiter = V3_PLANS.from_checkout(spec, problem, sources)
    if sources.ck_root is None:
        return of_aiter
    pinned = release_of(spec.with_options(**of_aiter.options)).ck
    of_ck = read_behaviours(spec, pinned, checkout_at(sources.ck_root))
    return FromCheckout({**of_aiter.options, **of_ck.options}, (*of_aiter.notes, *of_ck.notes))


FAMILY = Family(
    options=OPTIONS,
    instance_options=ck.FAMILY.instance_options,
    choose=choose,
    model=model,
    buffers_only=buffers_only,
    builds=builds,
    with_call=with_call,
    programs={"test_mha.py": pasted.parse_test_mha},
    plans=LaunchPlans(
        stages=_stages,
        features=(*USUAL_FEATURES, *PAGED_FEATURES),
        from_checkout=_from_checkouts,
        other_objects=_other_objects,
    ),
    change=paged_change,
    torch_library="aiter",
)
