"""The family `aiter_v3`: AITER's hand-written assembly kernels, behind its C++ dispatcher.

objects.py lists them, dispatch.py picks one, and forward.py and backward.py model them. gfx1250 has objects of another
design, and so three files of its own. The objects ship without source, so all of this is read off their machine code.
"""

from dataclasses import replace

from fmha_ref.families.aiter.host_arguments import with_call
from fmha_ref.families.aiter.plans.stages import PLANS
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.families.aiter.v3 import backward, dispatch, forward, gfx1250_backward, gfx1250_dispatch, gfx1250_forward
from fmha_ref.families.aiter.v3.objects import ARCHS, DEVICES, BackwardObject, ForwardObject, V3Object
from fmha_ref.families.aiter.v3.pasted import PROGRAMS
from fmha_ref.families.builds import BF16_CASTS, Builds, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.problem import Pass
from fmha_ref.tiles.pipeline import HostChange

OPTIONS: dict[str, Pass] = {
    "version": "both",
    "bf16_cast": "both",
    "atomic_bits": "backward",
    "dispatch": "both",
    "addressing": "both",
    "device": "forward",
}


def choose(request: Request) -> Choice[V3Object]:
    """The object that AITER's C++ dispatcher launches."""
    spec = request.spec
    if spec.arch not in (*ARCHS, "gfx1250"):
        raise NoKernel(f"AITER has v3 objects for {', '.join(ARCHS)} and gfx1250, not for {spec.arch}")
    if spec.arch != "gfx942":
        spec.allow(spec.options.keys() - {"device"})
    return dispatch.choose(request) if spec.arch in ARCHS else gfx1250_dispatch.choose(request)


def model(request: Request, kernel: V3Object) -> PassKernel:
    """The model of an object. The assembly is never told of min_seqlen_q."""
    seen = replace(request.problem, min_seqlen_q=0)
    pass_kernel = _model_of_design(request._replace(problem=seen), kernel)
    if seen == request.problem:
        return pass_kernel
    pipeline = replace(pass_kernel.pipeline, host_change=HostChange(request.problem, seen))
    note = "AITER's assembly ignores min_seqlen_q, and computes every sequence."
    return pass_kernel._replace(pipeline=pipeline, notes=(*pass_kernel.notes, note))


def _model_of_design(request: Request, kernel: V3Object) -> PassKernel:
    if isinstance(kernel, ForwardObject):
        return forward.model(request, kernel)
    if isinstance(kernel, BackwardObject):
        return backward.model(request, kernel)
    if request.direction == "forward":
        return gfx1250_forward.model(request, kernel)
    return gfx1250_backward.model(request, kernel)


def builds(arch: str) -> Builds:
    """The releases, roundings and widths of atomics that a dump may come from."""
    repairs = each(addressing=("shipped", "repaired"))
    if arch not in ARCHS:  # a harness of one's own launches gfx1250's objects on lengths that AITER declines
        return Builds(shared=each(dispatch=("checked", "forced")), custom={"forward": repairs, "backward": repairs})
    return Builds(
        shared=each(bf16_cast=BF16_CASTS, version=tuple(RELEASES)),
        variants={"forward": each(device=DEVICES), "backward": each(atomic_bits=(32, 16))},
        custom={"forward": repairs, "backward": repairs},
        looser={"atomic_bits": 16},
        decided_by={"device": ("compute_units",)},
    )


FAMILY = Family(
    options=OPTIONS,
    choose=choose,
    model=model,
    builds=builds,
    with_call=with_call,
    programs=PROGRAMS,
    plans=PLANS,
    torch_library="aiter",
)
