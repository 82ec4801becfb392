"""The family `ck_tile`: its options, and which of its instances are modelled."""

from typing import Any

from fmha_ref.arith.gpus import GPUS
from fmha_ref.families.builds import BF16_CASTS, Builds, Fusing, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.ck import model_backward, model_forward
from fmha_ref.families.ck.backward_dispatch import BACKWARD_OPTIONS, check_backward_options, choose_backward
from fmha_ref.families.ck.build import Build
from fmha_ref.families.ck.caveats import lacking_options, notes_on, refuse_unmodelled
from fmha_ref.families.ck.defects import backward_defects, forward_defects
from fmha_ref.families.ck.forward_dispatch import FORWARD_OPTIONS, check_forward_options, choose_forward
from fmha_ref.families.ck.held import order_level
from fmha_ref.families.ck.instances import BackwardInstance, ForwardInstance, VLayout
from fmha_ref.families.ck.releases import RELEASES
from fmha_ref.families.evidence import Evidence
from fmha_ref.families.kernel import PassKernel
from fmha_ref.families.registry import Request
from fmha_ref.problem.errors import BadInput

_BUILD_OPTIONS = ("bf16_cast", "unfused_keys", "unfused_keys_backward", "rescale_fma", "atomics", "dq_acc_layout")
OPTIONS = tuple(dict.fromkeys((*FORWARD_OPTIONS, "lse", *BACKWARD_OPTIONS, *_BUILD_OPTIONS)))


def choose(request: Request) -> Choice[Any]:
    spec, problem = request.spec, request.problem
    if request.direction == "backward":
        return choose_backward(spec, problem, alone=request.alone)
    v_layout: VLayout | None = None
    if problem.dtype.startswith("mx") and (strides := request.placement["v"].strides) and len(strides) >= 3:
        v_layout = "column" if strides[-3] == 1 else "row"
    q_strides = request.placement["q"].strides
    heads_first = bool(q_strides and len(q_strides) >= 3 and q_strides[-3] == problem.hdim_q < q_strides[-2])
    if not (lse := spec.flag("lse", True)) and not request.alone:
        raise BadInput("the backward reads LSE, so lse=false is for the forward alone; give --pass forward")
    choice = choose_forward(spec, problem, v_layout=v_layout, lse=lse, heads_first=heads_first)
    if choice.instance is None and problem.dtype == "fp8":  # most fp8 instances store no LSE
        return choose_forward(spec, problem, lse=False, heads_first=heads_first)
    return choice


def model(
    request: Request, instance: ForwardInstance | BackwardInstance, host_block_n0: int | None = None
) -> PassKernel:
    spec, problem = request.spec, request.problem
    refuse_unmodelled(problem, instance)
    # One spec serves both directions, so each checks the other's options too.
    check_forward_options(spec)
    spec.flag("lse", True)
    check_backward_options(spec, problem)
    build, unfused, fused_rescale = (
        Build.of(spec, problem),
        spec.positions("unfused_keys"),
        spec.flag("rescale_fma", True),
    )
    unfused_backward, atomics = (
        spec.positions("unfused_keys_backward", unfused),
        spec.choice("atomics", ("buffer", "raw")),
    )
    layout = spec.choice("dq_acc_layout", ("A", "B", "C"), build.release.dq_acc_layout)
    pipeline: Any
    if isinstance(instance, ForwardInstance):
        pipeline = model_forward.forward_record(build, problem, instance, unfused, fused_rescale)
        options = {"pipeline": instance.pipeline, "unfused_keys": unfused, "rescale_fma": fused_rescale}
        defects = tuple(forward_defects(problem, instance, pipeline))
    else:
        block_n0 = host_block_n0 or instance.bn0
        pipeline = model_backward.backward_record(
            build,
            problem,
            instance,
            unfused=unfused_backward,
            atomics=atomics,
            dq_acc_layout=layout,
            host_block_n0=block_n0,
        )
        options = {"unfused_keys_backward": unfused_backward, "atomics": atomics, "dq_acc_layout": layout}
        defects = tuple(backward_defects(problem, request.placement, instance, pipeline))
    evidence = Evidence(order_level(spec.arch, problem, instance, atomics), build.arithmetic.assumed)
    notes = notes_on(problem, build, instance)
    lacks = lacking_options(build, instance)
    if isinstance(instance, BackwardInstance) and not request.alone:
        lacks |= {name: f"the backward's is {name}_backward" for name in ("tile", "pad")}
    return PassKernel(pipeline, instance, evidence, {**build.options, **options}, notes, defects, lacks)


def builds(arch: str) -> Builds:
    devices = each(compute_units=GPUS[arch].other_compute_units if arch in GPUS else ())
    pipelines = (None, "qr", "qr_async", "qr_async_trload", "qr_tdm", "qr_tdm_sched")
    # clang 22's vectoriser leaves unfused the rescale, or one register of scores.
    forward_fusing = (
        *each(unfused_keys=("none", "23+31"), rescale_fma=(True,)),
        *each(unfused_keys=("none",), rescale_fma=(False,)),
        *each(unfused_keys=("87+95", "59+63"), rescale_fma=(True,)),
    )
    return Builds(
        shared=each(bf16_cast=BF16_CASTS, version=tuple(RELEASES), dq_acc_layout=(None,)),
        variants={
            "forward": (
                *each(pipeline=pipelines, tile=(None,), splits=(None,)),
                *devices,
                *each(splits=(1, 2, 4, 8), pipeline=(None,)),
            ),
            "backward": (*each(tile_backward=(None,)), *devices),
        },
        fusing={
            "forward": Fusing(forward_fusing, "unfused_keys"),
            "backward": Fusing(each(unfused_keys_backward=("none", "64-127", "128-191")), "unfused_keys_backward"),
        },
        custom={
            "forward": each(tile=("128x128", "128x64", "128x32", "64x128", "64x64", "64x32")),
            "backward": (
                *each(tile_backward=("16x128", "32x128", "16x64", "32x64", "16x192")),
                *each(compute_units=(304, 256, 228, 110, 104, 80, 64, 48, 32)),
            ),
        },
        decided_by={"splits": ("pipeline", "tile", "pad")},
    )
