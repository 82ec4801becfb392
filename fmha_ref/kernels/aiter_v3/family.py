"""The family `aiter_v3`. gfx1250 has objects of another design, and so its own dispatcher and records."""

from typing import Any

from fmha_ref.kernels.aiter_v3 import backward, dispatch, forward, gfx1250_backward, gfx1250_dispatch, gfx1250_forward
from fmha_ref.kernels.aiter_v3.objects import ARCHS
from fmha_ref.kernels.choice import Choice
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.problem.errors import NoKernel

OPTIONS = ("version", "bf16_cast", "atomic_bits", "dispatch", "addressing", "device")


def choose(request: Request) -> Choice[Any]:
    spec = request.spec
    if spec.arch in ARCHS:
        return dispatch.choose(request)
    if spec.arch != "gfx1250":
        raise NoKernel(f"AITER has v3 objects for {', '.join(ARCHS)} and gfx1250, not for {spec.arch}")
    spec.allow(spec.options.keys() - {"device"})
    return gfx1250_dispatch.choose(request)


def model(request: Request, instance: Any) -> Half:
    modules = (forward, backward) if request.spec.arch in ARCHS else (gfx1250_forward, gfx1250_backward)
    half: Half = modules[request.direction == "backward"].model(request, instance)
    return half
