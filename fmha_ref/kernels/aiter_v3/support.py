"""Which of AITER's gfx942 and gfx950 objects are modelled, and how far each model can be trusted."""

from fmha_ref.kernels.aiter_v3.objects import BackwardObject, ForwardObject
from fmha_ref.kernels.common import Arithmetic, refuse_others
from fmha_ref.kernels.evidence import Evidence
from fmha_ref.kernels.families import Request
from fmha_ref.problem.errors import NotModelled

__all__ = ["evidence_of", "why_not"]

FEATURES = ("varlen", "padded_varlen", "window", "unequal_hdims")


def why_not(kernel: ForwardObject | BackwardObject) -> str:
    """Empty if the object is modelled."""
    known = (kernel.arch, kernel.dtype, kernel.group) == ("gfx942", "bf16", False) and kernel.hdim_q <= 128
    if isinstance(kernel, ForwardObject):
        known &= kernel.device == "mi300"
    else:
        known &= kernel.atomic_bits == 32 and kernel.mask != "window"
    return "" if known else "its order of operations is not derived"


def evidence_of(request: Request, kernel: ForwardObject | BackwardObject, arithmetic: Arithmetic) -> Evidence:
    """Raises NotModelled for an object, or a use of one, that has no model."""
    if reason := why_not(kernel):
        raise NotModelled(f"AITER runs {kernel.arch}/{kernel.name}, which is not modelled: {reason}")
    refuse_others(request.spec, request.problem, FEATURES)
    if request.problem.softmax_scale <= 0:
        raise NotModelled("aiter_v3 masks scores before it scales them; a softmax_scale of 0 or less is not modelled")
    return Evidence("machine_code" if kernel.version == 2025 else "source", arithmetic.assumed)
