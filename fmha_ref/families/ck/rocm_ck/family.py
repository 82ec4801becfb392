"""The family `rocm_ck`: CK Tile's backward, behind a registry and a host that computes the grid itself."""

from dataclasses import replace
from typing import Any

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import family as ck
from fmha_ref.families.ck.rocm_ck import registry
from fmha_ref.families.ck.rocm_ck.variants import DQDKDV_PREFIX
from fmha_ref.families.kernel import PassKernel
from fmha_ref.families.registry import Request
from fmha_ref.problem.errors import NotModelled

OPTIONS = (*ck.OPTIONS, *registry.OPTIONS)
builds = ck.builds


def choose(request: Request) -> Choice[Any]:
    return ck.choose(request) if request.direction == "forward" else registry.choose(request.spec, request.problem)


def model(request: Request, instance: Any) -> PassKernel:
    if request.problem.sink_logits and (request.direction == "backward" or not request.alone):
        raise NotModelled("rocm_ck's backward is not modelled with sink logits; ck_tile's is")
    if request.direction == "forward":
        registry.check_options(request.spec)
        pass_kernel = ck.model(request, instance)
        return pass_kernel._replace(notes=(*pass_kernel.notes, "rocm_ck has no forward, so CK Tile's runs."))
    pass_kernel = ck.model(request, instance.instance, instance.host_block_n0)
    pipeline = pass_kernel.pipeline
    if not instance.instance.dbias:
        pipeline = replace(pipeline, layouts=tuple(layout for layout in pipeline.layouts if layout.name != "dbias"))
    notes = (f"rocm_ck has no {stage} variant for this problem, so CK Tile's runs." for stage in instance.fallbacks)
    options = {
        **pass_kernel.options,
        "variant": instance.name.removeprefix(DQDKDV_PREFIX),
        "host_block_n0": instance.host_block_n0,
    }
    lacks = dict(pass_kernel.lacks)
    if (
        request.problem.deterministic
        and instance.instance.release.persistent_deterministic
        and instance.host_block_n0 != instance.instance.bn0
    ):
        lacks["host_block_n0"] = "the persistent kernel numbers its own jobs"
    evidence = replace(pass_kernel.evidence, order="source")
    return PassKernel(pipeline, instance, evidence, options, (*pass_kernel.notes, *notes), pass_kernel.defects, lacks)
