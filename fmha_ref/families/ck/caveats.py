"""What a user must be told about a CK instance: that it has no model, what the model assumes, and what it lacks."""

from collections.abc import Iterator

from fmha_ref.families.ck.build import Build
from fmha_ref.families.ck.forward_forms import form_of
from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem


def refuse_unmodelled(problem: Problem, instance: ForwardInstance | BackwardInstance) -> None:
    if isinstance(instance, BackwardInstance):
        return
    if instance.splits and not instance.lse:
        raise NotModelled("CK's split-KV forward is not modelled with lse=false")
    if problem.sink_tokens and instance.splits:
        raise NotModelled("CK's split-KV forward is not modelled with sink tokens; leave out splits")
    if problem.sink_tokens and (instance.pipeline, problem.dtype) == ("qr_async", "mxfp8"):
        raise NotModelled("CK's qr_async is not modelled with mxfp8 and sink tokens, whose scales it reads elsewhere")


def notes_on(problem: Problem, build: Build, instance: ForwardInstance | BackwardInstance) -> tuple[str, ...]:
    if isinstance(instance, BackwardInstance):
        return tuple(_backward_notes(problem))
    return tuple(_forward_notes(problem, build, instance))


def _forward_notes(problem: Problem, build: Build, instance: ForwardInstance) -> Iterator[str]:
    vector, pipeline = 128 // build.elements.bits, instance.pipeline
    if pipeline == "qr_async" and (problem.hdim_q % vector or problem.hdim_v % vector):
        yield f"qr_async moves {vector} elements at a time; this is its result on head dims zero-padded to that."
    if pipeline == "qr_async" and build.release.async_lacks_barrier and instance.bk0max in (96, 192):
        yield "This qr_async lacks a barrier, so a GPU can give other values at times. These are with waves in step."
    if not instance.lse:
        yield "This instance stores no lse."
    elif pipeline == "qr_async_trload_v3":
        yield f"{pipeline} is assumed to compute lse as qr does; the revision that was read stores none."


def _backward_notes(problem: Problem) -> Iterator[str]:
    if problem.sink_logits:
        yield "dsink is a sum of atomics, here in ascending order; a GPU may round it otherwise."


def lacking_options(build: Build, instance: ForwardInstance | BackwardInstance) -> dict[str, str]:
    """The options that this instance does not have, and why. A resolved spec holds defaults, so those pass."""
    spec, lacks = build.spec, {}
    if build.dtype not in ("bf16", "fp8"):
        lacks["bf16_cast"] = f"with {build.dtype} inputs nothing is cast to bf16"
    if isinstance(instance, ForwardInstance):
        if form_of(instance).softmax != "compiled":
            if spec.positions("unfused_keys"):
                lacks["unfused_keys"] = f"{instance.pipeline} writes its fmas out"
            if not spec.flag("rescale_fma", True):
                lacks["rescale_fma"] = f"{instance.pipeline} writes its fmas out"
        return lacks
    if "unfused_keys_backward" in spec.options:
        lacks["unfused_keys"] = "the backward has unfused_keys_backward"
    if spec.options.get("atomics") == "raw" and (
        instance.short_q or (instance.deterministic and not build.release.persistent_deterministic)
    ):
        lacks["atomics"] = "this backward has no atomics"
    if (
        instance.short_q
        and spec.options.get("dq_acc_layout", build.release.dq_acc_layout) != build.release.dq_acc_layout
    ):
        lacks["dq_acc_layout"] = f"{instance.pipeline} has no dq_acc"
    return lacks
