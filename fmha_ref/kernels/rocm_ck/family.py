"""The family `rocm_ck`: CK Tile's backward, behind a registry and a host that computes the grid itself."""

from dataclasses import replace
from typing import Any

from fmha_ref.kernels.choice import Choice
from fmha_ref.kernels.ck import family as ck
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.kernels.rocm_ck import registry
from fmha_ref.kernels.rocm_ck.variants import DQDKDV_PREFIX
from fmha_ref.problem.errors import NotModelled

OPTIONS = (*ck.OPTIONS, *registry.OPTIONS)
builds = ck.builds


def choose(request: Request) -> Choice[Any]:
    return ck.choose(request) if request.direction == "forward" else registry.choose(request.spec, request.problem)


def model(request: Request, instance: Any) -> Half:
    if request.problem.sink_logits and (request.direction == "backward" or not request.alone):
        raise NotModelled("rocm_ck's backward is not modelled with sink logits; ck_tile's is")
    if request.direction == "forward":
        registry.check_options(request.spec)
        half = ck.model(request, instance)
        return half._replace(notes=(*half.notes, "rocm_ck has no forward, so CK Tile's runs."))
    half = ck.model(request, instance.instance, instance.host_block_n0)
    pipeline = half.pipeline
    if not instance.instance.dbias:
        pipeline = replace(pipeline, layouts=tuple(layout for layout in pipeline.layouts if layout.name != "dbias"))
    notes = (f"rocm_ck has no {stage} variant for this problem, so CK Tile's runs." for stage in instance.fallbacks)
    options = {
        **half.options,
        "variant": instance.name.removeprefix(DQDKDV_PREFIX),
        "host_block_n0": instance.host_block_n0,
    }
    lacks = dict(half.lacks)
    if (
        request.problem.deterministic
        and instance.instance.version > 2025
        and instance.host_block_n0 != instance.instance.bn0
    ):
        lacks["host_block_n0"] = "the persistent kernel numbers its own jobs"
    evidence = replace(half.evidence, order="source")
    return Half(pipeline, instance, evidence, options, (*half.notes, *notes), half.defects, lacks)
