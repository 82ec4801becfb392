"""The family `ck_tile`: the fused attention kernels of Composable Kernel's tile library.

`choose` restates CK's two generated dispatchers, which pick an instance from the tile tables of a release. `model`
turns that instance into a pipeline record, with notes for the user. `builds` lists what `verify` tries.

Where no tree could be built, the model assumes the following:

- The compiler fuses as it does with `-fno-slp-vectorize`.
- gfx1250's matrix instructions add as gfx950's do, its packed casts round to nearest even, and its alignment test of MX
  scales passes.
- fp16's `O * (1 / l)` rounds to float32 first, though a compiler may merge the two roundings.
- `qr_async_trload_v3` takes descales as its batch-prefill sibling does, and computes LSE as `qr` does.
- Split-KV on gfx11 and gfx1201 always takes 64 rows, though upstream also has 16-row tiles.
- Prefetches in `qr_tdm_fp8_sched` and `qr_async_trload_v3` are counted only approximately.
"""

from collections.abc import Iterator

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.builds import BF16_CASTS, Builds, Changes, Fusing, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.ck.backward_dispatch import choose_backward
from fmha_ref.families.ck.build import FEATURES, CkBuild
from fmha_ref.families.ck.change import change
from fmha_ref.families.ck.conditions import no_kernel
from fmha_ref.families.ck.corrections import backward_corrections, forward_corrections
from fmha_ref.families.ck.defects import backward_defects, forward_defects
from fmha_ref.families.ck.forward_dispatch import choose_forward
from fmha_ref.families.ck.forward_forms import ends_within_a_byte, form_of, overruns_rows, skips_rescales
from fmha_ref.families.ck.generated.dispatch import choose_in_checkout
from fmha_ref.families.ck.instances import BackwardInstance, CkInstance, ForwardInstance, VLayout
from fmha_ref.families.ck.model_backward import backward_record
from fmha_ref.families.ck.model_forward import forward_record
from fmha_ref.families.ck.options import INSTANCE_OPTIONS, OPTIONS, check_dispatch_options
from fmha_ref.families.ck.paged_dispatch import choose_paged
from fmha_ref.families.ck.pasted import PROGRAMS
from fmha_ref.families.ck.plans.stages import PLANS
from fmha_ref.families.ck.releases import EVERYTHING, RELEASES, CkRelease
from fmha_ref.families.ck.same_kernel import kernel_key
from fmha_ref.families.common import refuse_others
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import BadInput, NotModelled
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward

_PREFILL_OPTIONS = ("kv_layout", "kv_table", "window_pages", "table_reads", "page_offsets")
_RACE_NOTE = "This {} lacks a barrier, so a GPU can give other values at times. These are with waves in step."


def choose(request: Request) -> Choice[CkInstance]:
    """What `fmha_fwd` or `fmha_bwd` launches: that of the checkout if there is one, and otherwise the release's."""
    if request.sources and request.sources.ck_root:
        return choose_in_checkout(request, _choose_in_release)
    return _choose_in_release(request)


def _choose_in_release(request: Request) -> Choice[CkInstance]:
    spec = request.spec
    problem = request.problem
    if request.direction == "backward":
        return choose_backward(spec, problem, alone=request.alone)
    if problem.paging:
        return choose_paged(spec, problem, request.placement)
    if "paged" in spec.options:
        return Choice(None, cause=no_kernel(spec, "forward", f"paged={spec.options['paged']} needs a block_table"))
    lse = spec.flag("lse", True)
    if not lse and not request.alone:
        raise BadInput("the backward reads LSE, so lse=false is for the forward alone; give --pass forward")
    # Strides end with those of the row, the head and the column.
    q_strides = request.placement["q"].strides or ()
    v_strides = request.placement["v"].strides or ()
    heads_first = len(q_strides) >= 3 and q_strides[-3] == problem.hdim_q < q_strides[-2]
    v_layout: VLayout | None = None
    if problem.dtype.startswith("mx") and len(v_strides) >= 3:
        v_layout = "column" if v_strides[-3] == 1 else "row"
    choice = choose_forward(spec, problem, v_layout=v_layout, lse=lse, heads_first=heads_first)
    if choice.instance is None and problem.dtype == "fp8":  # Most fp8 instances store no LSE.
        return choose_forward(spec, problem, lse=False, heads_first=heads_first)
    return choice


def model(request: Request, instance: CkInstance, host_block_n0: int | None = None) -> PassKernel:
    """The model of an instance. `host_block_n0` is for a host that sizes the backward's grid by its own key tile."""
    if instance.launched and not instance.launched.is_usual:
        raise NotModelled(f"the checkout's generator picks other kernels for this call than {instance.release} does")
    return _record(request, instance, host_block_n0)


def _record(request: Request, instance: CkInstance, host_block_n0: int | None = None) -> PassKernel:
    problem = request.problem
    refuse_others(request.spec, problem, FEATURES)
    if isinstance(instance, ForwardInstance):
        _refuse_unmodelled(problem, instance)
    check_dispatch_options(request.spec, problem)
    build = CkBuild(request.spec, problem)
    options = build.release.resolved(request.direction) | build.options
    # A resolved spec holds the default of every option, so only another value counts as one that is lacking.
    lacks = {} if build.casts_to_bf16 else {"bf16_cast": f"with {problem.dtype} inputs nothing is cast to bf16"}

    pipeline: Forward | Backward
    if isinstance(instance, ForwardInstance):
        pipeline = forward_record(build, problem, instance)
        options |= {"pipeline": instance.pipeline, "unfused_keys": build.unfused_keys, "rescale_fma": build.rescale_fma}
        if build.row_sum_fma and skips_rescales(instance):
            options["row_sum_fma"] = True
        options |= _paged_options(instance)
        corrections = tuple(forward_corrections(build, problem, instance))
        notes = tuple(_forward_notes(problem, build, instance))
        defects = forward_defects(problem, instance, pipeline)
        lacks |= _forward_lacks(build, instance)
    else:
        pipeline = backward_record(build, problem, instance, host_block_n0 or instance.bn0)
        options["unfused_keys_backward"] = build.unfused_keys_backward
        options |= {"atomics": build.atomics, "dq_acc_layout": build.dq_acc_layout}
        if build.release.backward_bf16_cast:
            options.pop("bf16_cast", None)
        corrections = tuple(backward_corrections(build, problem, instance))
        notes = tuple(_backward_notes(problem, instance))
        defects = backward_defects(problem, request.placement, instance, pipeline)
        lacks |= _backward_lacks(request, build, instance)
    if build.release.inferred:
        notes += (f"No whole tree of {build.release} was read: its behaviours follow from upstream's dated changes.",)
    key = kernel_key(instance, request, options)
    return PassKernel(
        pipeline, instance, build.assumed, options, notes, tuple(defects), lacks, corrections=corrections, key=key
    )


def buffers_only(request: Request, instance: CkInstance) -> PassKernel:
    """For a checkout's kernel that has no model. Its instance has the tile and the buffers of that kernel."""
    return _record(request, instance)


def _paged_options(instance: ForwardInstance) -> dict[str, object]:
    options: dict[str, object] = {"paged": instance.paged} if instance.paged else {}
    if instance.paged and instance.splits:
        options["splits"] = instance.splits
    if instance.cache:
        options |= {"kv_layout": instance.cache.layout, "kv_table": instance.cache.table}
    return options


def _forward_lacks(build: CkBuild, instance: ForwardInstance) -> dict[str, str]:
    form = form_of(instance)
    lacks = {}
    if form.softmax != "compiled":
        changed = {"unfused_keys": build.unfused_keys, "rescale_fma": not build.rescale_fma}
        lacks = {name: f"{instance.pipeline} writes its fmas out" for name in changed if changed[name]}
    if build.release.conditional_rescale and not form.can_skip_rescale:
        lacks["rescale"] = f"{instance.pipeline} always rescales"
    if not instance.cache:
        lacks |= dict.fromkeys(_PREFILL_OPTIONS, "only batch prefill has it")
    if not skips_rescales(instance):
        lacks["row_sum_fma"] = "only the conditional rescale leaves that to the compiler"
    return lacks


def _backward_lacks(request: Request, build: CkBuild, instance: BackwardInstance) -> dict[str, str]:
    lacks = {} if request.alone else {name: f"the backward's is {name}_backward" for name in ("tile", "pad")}
    if "unfused_keys_backward" in request.spec.options:
        lacks["unfused_keys"] = "the backward has unfused_keys_backward"
    if build.backward_cast != build.cast:
        lacks["bf16_cast"] = f"the backward has bf16_cast_backward={build.release.backward_bf16_cast}"
    stores_dq_acc = instance.deterministic and not instance.persistent
    if build.atomics == "raw" and (instance.short_q or stores_dq_acc):
        lacks["atomics"] = "this backward has no atomics"
    if instance.short_q and build.dq_acc_layout != build.release.dq_acc_layout:
        lacks["dq_acc_layout"] = f"{instance.pipeline} has no dq_acc"
    return lacks


def _refuse_unmodelled(problem: Problem, instance: ForwardInstance) -> None:
    if instance.paged and (problem.sink_tokens or (problem.sink_logits and not instance.splits)):
        raise NotModelled(f"CK's {instance.function} is not modelled with paged KV and this sink")
    if instance.splits and instance.pipeline != "qr":
        raise NotModelled(f"CK's split-KV forward is not modelled on {instance.pipeline}")
    if problem.sink_tokens and instance.splits:
        raise NotModelled("CK's split-KV forward is not modelled with sink tokens; leave out splits")
    if problem.sink_tokens and instance.pipeline == "qr_async" and problem.dtype == "mxfp8":
        raise NotModelled("CK's qr_async is not modelled with mxfp8 and sink tokens, whose scales it reads elsewhere")


def _forward_notes(problem: Problem, build: CkBuild, instance: ForwardInstance) -> Iterator[str]:
    pipeline = instance.pipeline
    if overruns_rows(instance, problem):
        yield f"{pipeline} moves 16 bytes at a time, and runs into the next row. Zero-pad the head dims to that."
    if ends_within_a_byte(problem):
        yield "With an odd seqlen_k or hdim, mxfp4's buffer bound cuts off each head's last element. Make them even."
    if pipeline == "qr_async" and build.release.async_lacks_barrier and instance.bk0max in (96, 192):
        yield _RACE_NOTE.format(pipeline)
    if pipeline == "qr" and problem.dropout_p and build.release.lacks_lds_barriers:
        yield _RACE_NOTE.format(pipeline)
    if not instance.lse:
        yield "This instance stores no lse."
    elif pipeline == "qr_async_trload_v3":
        yield f"{pipeline} is assumed to compute lse as qr does; the revision that was read stores none."


def _backward_notes(problem: Problem, instance: BackwardInstance) -> Iterator[str]:
    if problem.sink_logits:
        yield "dsink is a sum of atomics, here in ascending order; a GPU may round it otherwise."
    several_tiles = problem.max_seqlen_q > instance.bm0
    if instance.release.lacks_lds_barriers and instance.pipeline == "kr_ktr_vr_iglp" and several_tiles:
        yield _RACE_NOTE.format(instance.pipeline)
    if instance.release.dot_do_o_lanes > 1 and "dot_do_o_lanes" not in dict(instance.release.departures):
        yield "dot_do_o is assumed to give each lane 8 columns of a row. If D differs, try a smaller dot_do_o_lanes."


def builds(arch: str) -> Builds:
    """Every release with every cast, the pipelines and devices that a call can meet, and the fusing that was seen."""
    devices = each(compute_units=GPUS[arch].other_compute_units if arch in GPUS else ())
    pipelines = (None, "qr", "qr_async", "qr_async_trload", "qr_tdm", "qr_tdm_sched")
    # clang 22's vectoriser leaves unfused either the rescale, or one register of scores.
    # It never fuses the row sum of the conditional rescale, but AMD's compiler has not been tried.
    row_sums = (None, True)
    forward_fusing = (
        *each(unfused_keys=("none", "23+31"), rescale_fma=(True,), row_sum_fma=row_sums),
        *each(unfused_keys=("none",), rescale_fma=(False,), row_sum_fma=row_sums),
        *each(unfused_keys=("87+95", "59+63"), rescale_fma=(True,), row_sum_fma=row_sums),
    )
    return Builds(
        shared=_releases_and_casts(arch),
        variants={
            "forward": (
                *each(pipeline=pipelines, tile=(None,), splits=(None,)),
                *devices,
                *each(splits=(1, 2, 4, 8), pipeline=(None,), paged=(None,)),
                *each(paged=("pagedkv", "batch_prefill"), splits=(None,), pipeline=(None,)),
                *each(paged=("splitkv",), splits=(3, 5, 6, 7, 16), pipeline=(None,)),
            ),
            "backward": (*each(tile_backward=(None,), optdim_backward=(None, "all")), *devices),
        },
        fusing={
            "forward": Fusing(forward_fusing, "unfused_keys", rescale="rescale_fma"),
            "backward": Fusing(each(unfused_keys_backward=("none", "64-127", "128-191")), "unfused_keys_backward"),
        },
        custom={
            "forward": each(tile=("128x128", "128x64", "128x32", "64x128", "64x64", "64x32")),
            "backward": (
                *each(tile_backward=("16x128", "32x128", "16x64", "32x64", "16x192")),
                *each(compute_units=(304, 256, 228, 110, 104, 80, 64, 48, 32)),
            ),
        },
        # A resolved spec always has `rescale_fma`, and has `row_sum_fma` only if that is true.
        decided_by={
            "splits": ("pipeline", "tile", "pad"),
            "paged": ("pipeline", "tile", "pad"),
            "row_sum_fma": ("rescale_fma",),
            "optdim_backward": ("optdim",),
        },
    )


def _releases_and_casts(arch: str) -> Changes:
    """Each release as it is built, and then builds with other flags. Only `optdim` changes bits, by choosing a tile."""
    releases = dict.fromkeys(RELEASES.values())
    whole = tuple(release.name for release in releases if release.forward_flags == EVERYTHING)
    others = tuple(release.name for release in releases if release.name not in whole)
    # Two releases that take one tile on the usual device may take different ones on a larger device.
    gpu = GPUS.get(arch)
    larger_devices = tuple(units for units in gpu.other_compute_units if units > gpu.compute_units) if gpu else ()
    changes = (
        *each(bf16_cast=BF16_CASTS, version=whole),
        *each(bf16_cast=BF16_CASTS, version=others),
        *each(bf16_cast=BF16_CASTS, version=whole, optdim=("32+64+128+256",)),
        *each(bf16_cast=BF16_CASTS, version=(None,), receipt=(0,), optdim=("all",)),
        *each(compute_units=larger_devices, bf16_cast=BF16_CASTS, version=others),
    )
    as_released = dict.fromkeys((*CkRelease.spec_options(), "dq_acc_layout", "receipt", "optdim", "receipt_backward"))
    return tuple({**as_released, **change} for change in changes)


FAMILY = Family(
    options=OPTIONS,
    instance_options=INSTANCE_OPTIONS,
    choose=choose,
    model=model,
    buffers_only=buffers_only,
    builds=builds,
    programs=PROGRAMS,
    plans=PLANS,
    change=change,
)
