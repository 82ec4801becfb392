"""The family `aiter_v3`. gfx1250 has objects of another design, and so its own dispatcher and records."""

from dataclasses import replace
from typing import Any

from fmha_ref.families.aiter.host_arguments import with_call
from fmha_ref.families.aiter.releases import RELEASES
from fmha_ref.families.aiter.v3 import backward, dispatch, forward, gfx1250_backward, gfx1250_dispatch, gfx1250_forward
from fmha_ref.families.aiter.v3.objects import ARCHS
from fmha_ref.families.aiter.v3.pasted import PROGRAMS
from fmha_ref.families.builds import BF16_CASTS, Builds, each
from fmha_ref.families.choice import Choice
from fmha_ref.families.interface import Family, Request
from fmha_ref.families.kernel import PassKernel
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.problem import Pass
from fmha_ref.tiles.records import Restated

OPTIONS: dict[str, Pass] = {
    "version": "both",
    "bf16_cast": "both",
    "atomic_bits": "backward",
    "dispatch": "both",
    "addressing": "both",
    "device": "forward",
}


def choose(request: Request) -> Choice[Any]:
    spec = request.spec
    if spec.arch in ARCHS:
        return dispatch.choose(request)
    if spec.arch != "gfx1250":
        raise NoKernel(f"AITER has v3 objects for {', '.join(ARCHS)} and gfx1250, not for {spec.arch}")
    spec.allow(spec.options.keys() - {"device"})
    return gfx1250_dispatch.choose(request)


def model(request: Request, instance: Any) -> PassKernel:
    modules = (forward, backward) if request.spec.arch in ARCHS else (gfx1250_forward, gfx1250_backward)
    seen = replace(request.problem, min_seqlen_q=0)
    pass_kernel: PassKernel = modules[request.direction == "backward"].model(request._replace(problem=seen), instance)
    if seen == request.problem:
        return pass_kernel
    pipeline = replace(pass_kernel.pipeline, restated=Restated(request.problem, seen))
    note = "AITER's assembly ignores min_seqlen_q, and computes every sequence."
    return pass_kernel._replace(pipeline=pipeline, notes=(*pass_kernel.notes, note))


def builds(arch: str) -> Builds:
    repairs = each(addressing=("shipped", "repaired"))
    if arch not in ARCHS:  # a harness of one's own launches gfx1250's objects on lengths that AITER declines
        return Builds(shared=each(dispatch=("checked", "forced")), custom={"forward": repairs, "backward": repairs})
    return Builds(
        shared=each(bf16_cast=BF16_CASTS, version=tuple(RELEASES)),
        variants={"forward": each(device=("mi300", "mi308")), "backward": each(atomic_bits=(32, 16))},
        custom={"forward": repairs, "backward": repairs},
        looser={"atomic_bits": 16},
        decided_by={"device": ("compute_units",)},
    )


FAMILY = Family(options=OPTIONS, choose=choose, model=model, builds=builds, with_call=with_call, programs=PROGRAMS)
