"""The family `rocm_ck`: CK Tile's backward, behind a registry and a host that computes the grid itself.

rocm_ck has no forward, so CK Tile's runs in its place.
"""

from dataclasses import replace
from functools import partial

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import family as ck
from fmha_ref.families.ck.instances import CkInstance
from fmha_ref.families.ck.plans.stages import PLANS, ck_stages
from fmha_ref.families.ck.rocm_ck import registry
from fmha_ref.families.ck.rocm_ck.arguments import ARGS, pack_dq_dk_dv
from fmha_ref.families.ck.rocm_ck.registry import DQDKDV_PREFIX, RocmCkInstance
from fmha_ref.families.common import USUAL_FEATURES, refuse_others
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import PassKernel
from fmha_ref.families.plans.stages import LaunchPlans, PlanRequest, RealPass, RealStage
from fmha_ref.problem.errors import BadInput, NotModelled


def choose(request: Request) -> Choice[CkInstance | RocmCkInstance]:
    """CK Tile's forward, or the variant that rocm_ck's registry finds for the backward."""
    return ck.choose(request) if request.direction == "forward" else registry.choose(request.spec, request.problem)


def model(request: Request, instance: CkInstance | RocmCkInstance) -> PassKernel:
    """CK Tile's model of the instance, on the grid that rocm_ck's host launches."""
    refuse_others(request.spec, request.problem, USUAL_FEATURES)
    if request.problem.sink_logits and (request.direction == "backward" or not request.alone):
        raise NotModelled("rocm_ck's backward is not modelled with sink logits; ck_tile's is")
    if not isinstance(instance, RocmCkInstance):
        registry.check_options(request.spec)
        forward = ck.model(request, instance)
        as_ck_tile = request._replace(spec=replace(request.spec, family="ck_tile"))
        note = "rocm_ck has no forward, so CK Tile's runs."
        return forward._replace(notes=(*forward.notes, note), fingerprint=fingerprint_of(as_ck_tile, forward))

    backward = ck.model(request, instance.ck, instance.host_block_n0)
    pipeline = backward.pipeline
    if not instance.ck.dbias:
        pipeline = replace(pipeline, layouts=tuple(layout for layout in pipeline.layouts if layout.name != "dbias"))
    options = {"variant": instance.name.removeprefix(DQDKDV_PREFIX), "host_block_n0": instance.host_block_n0}
    notes = [f"rocm_ck has no {stage} variant for this problem, so CK Tile's runs." for stage in instance.fallbacks]
    lacks = dict(backward.lacks)
    if instance.persistent and instance.host_block_n0 != instance.ck.bn0:
        lacks["host_block_n0"] = "the persistent kernel numbers its own jobs"
    return backward._replace(
        pipeline=pipeline,
        instance=instance,
        options={**backward.options, **options},
        notes=(*backward.notes, *notes),
        lacks=lacks,
    )


def _stages(request: PlanRequest, instance: CkInstance | RocmCkInstance) -> RealPass:
    """A variant is built as the CK Tile instance that it wraps, and launched on the grid of rocm_ck's host."""
    if not isinstance(instance, RocmCkInstance):
        return ck_stages(request, instance)
    real = ck_stages(request, instance.ck, partial(instance.grid, request.problem))
    return replace(real, stages=tuple(_with_own_arguments(request, stage) for stage in real.stages))


def _with_own_arguments(request: PlanRequest, stage: RealStage) -> RealStage:
    """A dq_dk_dv that rocm_ck built itself is known by the size of its arguments."""
    declared = stage.binary.code.kernel(stage.binary.symbol).explicit_bytes
    if stage.name != "dq_dk_dv" or declared != ARGS.itemsize:
        return stage
    if request.problem.varlen and request.options["dq_acc_layout"] == "C":
        raise BadInput("rocm_ck takes the strides of dq_acc, which cannot describe dq_acc_layout=C; use A or B")
    return stage._replace(launch=lambda memory: replace(stage.launch(memory), pack=partial(pack_dq_dk_dv, memory)))


FAMILY = Family(
    options={
        **ck.FAMILY.options,
        "variant": "backward",  # a variant by name, in place of the one that `findVariant` gives
        "host_block_n0": "backward",  # the key tile by which the host sizes the grid
    },
    choose=choose,
    model=model,
    builds=ck.builds,
    plans=LaunchPlans(
        stages=_stages, features=USUAL_FEATURES, from_checkout=PLANS.from_checkout, read_listing=PLANS.read_listing
    ),
)
