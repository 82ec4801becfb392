"""The family `rocm_ck`: CK Tile's backward, behind a registry and a host that computes the grid itself.

rocm_ck has no forward, so CK Tile's runs in its place.

The model computes scale x log2(e) in float64. rocm_ck's example uses float32, which can differ in the last bit.

If `host_block_n0` exceeds the kernel's tile, the last rows of dK and dV are never stored, and dQ lacks their part. If
it is smaller, 2025's deterministic kernel stores to splits that do not exist.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import family as ck
from fmha_ref.families.ck.change import BUILD_SECONDS, ck_in
from fmha_ref.families.ck.instances import CkInstance
from fmha_ref.families.ck.plans.stages import PLANS, checkout_at, ck_stages
from fmha_ref.families.ck.rocm_ck import registry
from fmha_ref.families.ck.rocm_ck.arguments import ARGS, pack_dq_dk_dv
from fmha_ref.families.ck.rocm_ck.checkout import FOLDERS, Registry, registry_in
from fmha_ref.families.ck.rocm_ck.registry import DQDKDV_PREFIX, RocmCkInstance
from fmha_ref.families.common import USUAL_FEATURES, refuse_others
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import PassKernel
from fmha_ref.families.plans.change import Change, Reach, differing_files
from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.stages import LaunchPlans, PlanRequest, RealPass, RealStage
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput, NotModelled


def choose(request: Request) -> Choice[CkInstance | RocmCkInstance]:
    """CK Tile's forward, or the variant that rocm_ck's registry finds for the backward."""
    if request.direction == "forward":
        return ck.choose(request)
    return registry.choose(request.spec, request.problem, _checkout_of(request))


def _checkout_of(request: Request) -> Registry | None:
    root = request.sources and request.sources.ck_root
    return registry_in(checkout_at(root).root) if root else None


def model(request: Request, instance: CkInstance | RocmCkInstance) -> PassKernel:
    """CK Tile's model of the instance, on the grid that rocm_ck's host launches."""
    refuse_others(request.spec, request.problem, USUAL_FEATURES)
    if request.problem.sink_logits and (request.direction == "backward" or not request.alone):
        raise NotModelled("rocm_ck's backward is not modelled with sink logits; ck_tile's is")
    if not isinstance(instance, RocmCkInstance):
        registry.check_options(request.spec, _checkout_of(request))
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


def _buffers_only(request: Request, instance: CkInstance | RocmCkInstance) -> PassKernel:
    return model(request, instance) if isinstance(instance, RocmCkInstance) else ck.buffers_only(request, instance)


class _RocmCkChange(Change[CkInstance | RocmCkInstance]):
    def reach(self, base: CkInstance | RocmCkInstance | None, head: CkInstance | RocmCkInstance) -> Reach | None:
        return None if base == head else Reach(head.name, 0, ", ".join(self.files))


def _change(base: Path, head: Path, archs: Sequence[str]) -> _RocmCkChange | None:
    """Its variants, tiles and grid are read. Its own device code is not built: CK Tile's kernel stands for it."""
    old = ck_in(base)
    new = ck_in(head)
    checkout = new and registry_in(new.root)
    if not (old and new and checkout):
        return None
    differing = differing_files(old.root, new.root, [f"{folder}/**/*fmha*/**/*.*" for folder in FOLDERS], bare_code)
    files = [file for file in differing if new.root / file in checkout.files]
    covered = [arch for arch in archs if arch in registry.ARCHS and files]
    return _RocmCkChange(
        base=Sources(ck_root=base),
        head=Sources(ck_root=head),
        files=tuple(files),
        not_run=tuple(file for file in differing if file not in files),
        specs=tuple((Spec("rocm_ck", arch), "backward") for arch in covered[:1]),
        features=USUAL_FEATURES,
        build_seconds=BUILD_SECONDS,
    )


FAMILY = Family(
    options={
        **ck.FAMILY.options,
        "variant": "backward",  # a variant by name, in place of the one that `findVariant` gives
        "host_block_n0": "backward",  # the key tile by which the host sizes the grid
    },
    instance_options=ck.FAMILY.instance_options,
    choose=choose,
    model=model,
    buffers_only=_buffers_only,
    change=_change,
    builds=ck.builds,
    plans=LaunchPlans(
        stages=_stages, features=USUAL_FEATURES, from_checkout=PLANS.from_checkout, read_listing=PLANS.read_listing
    ),
)
