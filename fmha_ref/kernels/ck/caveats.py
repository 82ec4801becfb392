"""What a user must be told about a CK instance: that it has no model, or that its result is faithful and yet wrong."""

from collections.abc import Iterator

from fmha_ref.kernels.ck.build import Build
from fmha_ref.kernels.ck.forward_forms import form_of, transform_of
from fmha_ref.kernels.ck.instances import BackwardInstance, ForwardInstance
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
        return tuple(_backward_notes(problem, instance))
    return tuple(_forward_notes(problem, build, instance))


def _forward_notes(problem: Problem, build: Build, instance: ForwardInstance) -> Iterator[str]:
    vector, form, pipeline = 128 // build.elements.bits, form_of(instance), instance.pipeline
    if pipeline == "qr_async" and (problem.hdim_q % vector or problem.hdim_v % vector):
        yield f"qr_async moves {vector} elements at a time; this is its result on head dims zero-padded to that."
    if (build.version, pipeline) == (2025, "qr_async") and instance.bk0max in (96, 192):
        yield "This qr_async lacks a barrier, so a GPU can give other values at times. These are with waves in step."
    if problem.softmax_scale <= 0 and not transform_of(instance):
        yield "CK masks the scores and takes their maximum before it scales them, so it needs a positive softmax scale."
    if not instance.lse:
        yield "This instance stores no lse."
    elif pipeline == "qr_async_trload_v3":
        yield f"{pipeline} is assumed to compute lse as qr does; the revision that was read stores none."
    if instance.causal_only and problem.window[0] >= 0:
        yield f"{pipeline} is built for causal masks only, and ignores the window's left edge."
    if problem.sink_tokens and problem.window[0] >= 0:
        if not form.sink_tokens:
            yield f"{pipeline} ignores sink tokens, so the window hides them."
        elif any(each.seqlen_k < max(each.seqlen_q, problem.sink_tokens) for each in problem.sequences):
            yield "CK hides sink tokens from rows at or past seqlen_k, and takes padding below sink_tokens for keys."
    if problem.sink_logits and transform_of(instance) not in (None, *form.scales_sink_with):
        yield f"With {transform_of(instance)}, {pipeline} leaves the sink logit divided by the softmax scale."
    elif problem.sink_logits and problem.dtype == "fp8" and not form.cancels_descales:
        yield "With fp8, CK multiplies the sink logit by q_descale and k_descale."
    if problem.sink_logits and instance.splits > 1:
        yield "Split-KV counts the sink logit once more for each split in which a block of rows has no key."


def _backward_notes(problem: Problem, instance: BackwardInstance) -> Iterator[str]:
    if instance.short_q and problem.bias and problem.max_seqlen_k > instance.bn0:
        yield f"{instance.pipeline} applies the bias, and stores dbias, for the first {instance.bn0} keys only."
    if problem.sink_logits:
        yield "dsink is a sum of atomics, here in ascending order; a GPU may round it otherwise."
    if problem.sink_logits and problem.dropout_p:
        yield "With dropout, CK's dsink is too small by the factor 1 - dropout_p."
