"""The family `aiter_v3`. Each architecture has its own objects, and so its own dispatcher and records."""

from typing import Any

from fmha_ref.kernels.aiter_v3 import gfx1250_backward, gfx1250_dispatch, gfx1250_forward
from fmha_ref.kernels.choice import Choice
from fmha_ref.kernels.families import Request
from fmha_ref.kernels.kernel import Half
from fmha_ref.problem.errors import NotModelled

OPTIONS = ("version", "bf16_cast", "atomic_bits", "dispatch", "addressing")


def choose(request: Request) -> Choice[Any]:
    if request.spec.arch != "gfx1250":
        raise NotModelled(f"aiter_v3 is modelled on gfx1250, not on {request.spec.arch}")
    return gfx1250_dispatch.choose(request)


def model(request: Request, instance: Any) -> Half:
    return (gfx1250_forward if request.direction == "forward" else gfx1250_backward).model(request, instance)
