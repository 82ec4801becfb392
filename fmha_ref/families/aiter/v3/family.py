"""The family `aiter_v3`: AITER's hand-written assembly kernels, behind its C++ dispatcher.

objects.py lists them, dispatch.py picks one, and forward.py and backward.py model them. gfx1250 has objects of another
design, and so three files of its own. The objects ship without source, so all of this is read off their machine code.
"""

from dataclasses import replace

from fmha_ref.families.aiter.change import change
from fmha_ref.families.aiter.checkout import first_with_these_objects
from fmha_ref.families.aiter.host_arguments import with_call
from fmha_ref.families.aiter.pasted import BENCHMARKS
from fmha_ref.families.aiter.plans.stages import PLANS
from fmha_ref.families.aiter.releases import VERSIONS, AiterRelease
from fmha_ref.families.aiter.v3 import backward, defects, forward, gfx1250_backward, gfx1250_dispatch, gfx1250_forward
from fmha_ref.families.aiter.v3.corrections import corrections
from fmha_ref.families.aiter.v3.dispatch import V3Options, choose_object, open_points
from fmha_ref.families.aiter.v3.layouts import stride
from fmha_ref.families.aiter.v3.objects import ARCHS, DEVICES, BackwardObject, ForwardObject, Gfx1250Object, V3Object
from fmha_ref.families.builds import BF16_CASTS, Builds, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.common import Arithmetic, refuse_others
from fmha_ref.families.interface import Family, Request, fingerprint_of
from fmha_ref.families.kernel import KernelKey, PassKernel
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.problem import Pass
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.pipeline import HostChange

OPTIONS: dict[str, Pass] = {
    **AiterRelease.spec_options(),
    "bf16_cast": "both",
    "atomic_bits": "backward",
    "dispatch": "both",
    "addressing": "both",
    "device": "forward",
    "pci_id": "forward",
}


def choose(request: Request) -> Choice[V3Object]:
    """The object that AITER's C++ dispatcher launches."""
    spec = request.spec
    if spec.arch not in (*ARCHS, "gfx1250"):
        raise NoKernel(f"AITER has v3 objects for {', '.join(ARCHS)} and gfx1250, not for {spec.arch}")
    options = V3Options(spec)
    return gfx1250_dispatch.choose(request, options) if options.is_gfx1250 else choose_object(request, options)


def model(request: Request, kernel: V3Object) -> PassKernel:
    """The model of an object. The assembly is never told of min_seqlen_q."""
    asked = request.problem
    request = request._replace(problem=replace(asked, min_seqlen_q=0))
    _refuse_unmodelled(request, kernel)
    options = V3Options(request.spec)
    arithmetic = Arithmetic(request.spec, asked.dtype)
    pipeline: Forward | Backward
    if isinstance(kernel, ForwardObject):
        pipeline = forward.record(request, kernel, arithmetic, options.shipped)
        found = defects.forward_defects(request, kernel, pipeline, options.shipped)
    elif isinstance(kernel, BackwardObject):
        pipeline = backward.record(request, kernel, arithmetic, options.shipped)
        found = defects.backward_defects(request, kernel, pipeline, options.shipped)
    elif request.direction == "forward":
        pipeline = gfx1250_forward.record(request, kernel, arithmetic, options.shipped)
        found = defects.gfx1250_forward_defects(request, pipeline)
    else:
        pipeline = gfx1250_backward.record(request, arithmetic, options.shipped)
        found = defects.gfx1250_backward_defects(request, pipeline, options.shipped)

    notes = list(open_points(request, kernel))
    if asked.min_seqlen_q:
        pipeline = replace(pipeline, host_change=HostChange(asked, request.problem))
        notes.append("AITER's assembly ignores min_seqlen_q, and computes every sequence.")
    lacks = {}
    if kernel.rounding is None and options.rounding != options.default_rounding:  # A resolved spec states the default.
        lacks["bf16_cast"] = f"{kernel.name} has one rounding only"
    resolved = options.resolved(request.direction) | arithmetic.options
    pass_kernel = PassKernel(pipeline, kernel, arithmetic.assumed, resolved, tuple(notes), tuple(found), lacks)
    pass_kernel = pass_kernel._replace(corrections=tuple(corrections(request, kernel)))
    first = first_with_these_objects(kernel)
    as_recorded = pass_kernel._replace(options=resolved | {"version": first.name})
    key = KernelKey((kernel.arch, kernel.name, first), covers=frozenset({"version"}))
    return pass_kernel._replace(fingerprint=fingerprint_of(request, as_recorded), key=key)


def _refuse_unmodelled(request: Request, kernel: V3Object) -> None:
    if kernel.listed and (reason := _new_in_checkout(request, kernel)):
        raise NotModelled(reason)
    if reason := _unmodelled_in_release(request, kernel):
        raise NotModelled(f"{kernel.release} runs {kernel.arch}/{kernel.name}, which is not modelled here: {reason}")
    if isinstance(kernel, Gfx1250Object):
        refuse_others(request.spec, request.problem, ())
        if (request.problem.dtype, request.problem.mask, request.problem.max_seqlen_k) == ("mxfp8", "none", 0):
            raise NotModelled(f"without keys, {kernel.name} stores an lse of ln 128 and an o of NaN: not modelled")
        return
    if kernel.hdims == (256, 256):
        reason = "a wave votes on whether a key tile gets exp2 or an approximation"
        raise NotModelled(f"AITER runs {kernel.arch}/{kernel.name}, which is not modelled: {reason}")
    refuse_others(request.spec, request.problem, ("varlen", "padded_varlen", "window", "unequal_hdims"))
    if request.problem.softmax_scale <= 0:
        raise NotModelled("aiter_v3 masks scores before it scales them; a softmax_scale of 0 or less is not modelled")


def _new_in_checkout(request: Request, kernel: V3Object) -> str | None:
    """Why a checkout's row is none that a model follows. Another file for the same call and tile keeps the model."""
    usual = choose(request._replace(sources=None)).instance
    row = next(iter(kernel.listed.values()))
    if usual != kernel:
        return f"{row.place} takes a call that {kernel.release} declines, or gives to another kernel"
    tiles = usual.tiles
    for stage, row in kernel.listed.items():
        if row.tile not in (None, tiles[stage]):
            return f"{row.place} has a tile of {row.tile}, and the model of {kernel.release} has {tiles[stage]}"
    return None


def _unmodelled_in_release(request: Request, kernel: V3Object) -> str | None:
    """A fault of some releases that this problem reaches, and that the model does not reproduce."""
    problem = request.problem
    release = kernel.release
    if isinstance(kernel, ForwardObject):
        is_launched_twice = release.doubles_causal_grid and kernel.arch == "gfx950" and kernel.paired
        if is_launched_twice and problem.max_seqlen_q > kernel.rows:
            return (
                f"above {kernel.rows} query rows, two workgroups store each row with other last bits, and timing "
                "decides which stay. version=0.1.15 launches the same object rightly"
            )
    elif isinstance(kernel, BackwardObject):
        if release.packs_a16_groups and kernel.group and kernel.atomic_bits == 16:
            return "it and dq_shuffle misplace the sequences in dq_acc, so dq is wrong. version=0.1.14 fixed it"
    elif request.direction == "forward" and problem.dtype == "bf16":
        extent = 2 * problem.max_seqlen_k * max(stride(request, name, "row") for name in "kv")
        if extent >= 2**31 and not release.gfx1250_wide_key_offsets:
            return "its offsets within a head of k or v overflow at 2 GiB. version=0.1.19 fixed it"
    return None


def buffers_only(request: Request, kernel: V3Object) -> PassKernel:
    """For an object without a model: the pipeline of a like one, with this problem's tensors."""
    problem = request.problem
    options = V3Options(request.spec)
    arithmetic = Arithmetic(request.spec, problem.dtype)
    pipeline: Forward | Backward
    if isinstance(kernel, ForwardObject):
        pipeline = forward.buffers_only(request, kernel, arithmetic)
    elif isinstance(kernel, BackwardObject):
        pipeline = backward.record(request, kernel, arithmetic, shipped=False)
    elif request.direction == "forward":
        pipeline = gfx1250_forward.buffers_only(request, kernel, arithmetic)
    else:
        pipeline = gfx1250_backward.buffers_only(request, arithmetic)
    return PassKernel(pipeline, kernel, arithmetic.assumed, options.resolved(request.direction) | arithmetic.options)


def builds(arch: str) -> Builds:
    """The releases, roundings and widths of atomics that a dump may come from."""
    repairs = each(addressing=("shipped", "repaired"))
    if arch not in ARCHS:  # a harness of one's own launches gfx1250's objects on lengths that AITER declines
        return Builds(
            shared=each(dispatch=("checked", "forced"), version=VERSIONS),
            custom={"forward": repairs, "backward": repairs},
        )
    return Builds(
        shared=each(version=VERSIONS),
        casts=each(bf16_cast=BF16_CASTS),
        variants={"forward": each(device=DEVICES), "backward": each(atomic_bits=(32, 16))},
        custom={"forward": repairs, "backward": repairs},
        looser={"atomic_bits": 16},
        decided_by={"device": ("compute_units", "pci_id")},
    )


FAMILY = Family(
    options=OPTIONS,
    choose=choose,
    model=model,
    buffers_only=buffers_only,
    builds=builds,
    with_call=with_call,
    programs=BENCHMARKS,
    plans=PLANS,
    change=change,
    torch_library="aiter",
)
