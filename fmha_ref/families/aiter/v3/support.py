"""Which of AITER's gfx942 and gfx950 attention objects are modelled, and why the others are not."""

from fnmatch import fnmatch
from typing import NamedTuple

from fmha_ref.families.aiter.v3.dispatch import default_rounding
from fmha_ref.families.aiter.v3.objects import BackwardObject, ForwardObject
from fmha_ref.families.common import refuse_others
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import NotModelled

_FEATURES = ("varlen", "padded_varlen", "window", "unequal_hdims")


class Gap(NamedTuple):
    version: str  # the name of a release
    objects: str  # a pattern of paths under hsa/
    reason: str


UNMODELLED = (
    Gap("2025", "gfx942/fmha_v3_fwd/*/fwd_hd128_bf16{,_causal}{,_group}.co", "no dispatcher loads it"),
    Gap(
        "2026", "gfx950/fmha_v3_bwd/bwd_hd192_dq_shuffle_group.co", "no main kernel writes the workspace that it reads"
    ),
    Gap(
        "2026",
        "gfx950/fmha_v3_fwd/fwd_hd256_fp8*.co",
        "a wave votes on whether a key tile gets exp2 or an approximation",
    ),
    Gap("2026", "gfx9*/fmha_v4_fwd/*.co", "it belongs to another API, mha_v4, which takes inputs quantised by AITER"),
)


def why_not(version: str, path: str) -> str:
    """Empty if the object at this path under hsa/ is modelled."""
    gaps = (gap for gap in UNMODELLED if gap.version == version)
    return next((gap.reason for gap in gaps if any(fnmatch(path, each) for each in _expand(gap.objects))), "")


def _expand(pattern: str) -> list[str]:
    """A shell's braces."""
    if "{" not in pattern:
        return [pattern]
    start, rest = pattern.split("{", 1)
    choices, end = rest.split("}", 1)
    return [start + choice + tail for choice in choices.split(",") for tail in _expand(end)]


def refuse_unmodelled(request: Request, kernel: ForwardObject | BackwardObject) -> None:
    path = f"{kernel.arch}/{kernel.name}"
    if reason := why_not(kernel.release.name, path):
        raise NotModelled(f"AITER runs {path}, which is not modelled: {reason}")
    refuse_others(request.spec, request.problem, _FEATURES)
    if request.problem.softmax_scale <= 0:
        raise NotModelled("aiter_v3 masks scores before it scales them; a softmax_scale of 0 or less is not modelled")


def lacking_options(request: Request, kernel: ForwardObject | BackwardObject) -> dict[str, str]:
    """A resolved spec holds the default cast, so that passes."""
    usual = default_rounding(kernel.arch)
    if kernel.rounding is None and request.spec.options.get("bf16_cast", usual) != usual:
        return {"bf16_cast": f"{kernel.name} has one rounding only"}
    return {}
