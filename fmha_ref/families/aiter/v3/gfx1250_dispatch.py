"""Which of AITER's gfx1250 objects takes a problem. `dispatch=forced` also runs lengths that AITER declines."""

from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.dispatch import V3Options
from fmha_ref.families.aiter.v3.objects import Gfx1250Object
from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.interface import Request

HDIM = 128

# An object's path, what it needs of a problem, and what it needs of the lengths, which dispatch=forced overrides.
# Each need is in words, with whether it is met.
_Conditions = tuple[str, dict[str, bool], dict[str, bool]]


def choose(request: Request, options: V3Options) -> Choice[Gfx1250Object]:
    """The object that AITER launches. The problem's type and mask leave only one candidate."""
    problem = request.problem
    forward = _mxfp8_forward if problem.dtype == "mxfp8" else _bf16_forward
    file, needs, length_needs = (
        forward(request, options.release) if request.direction == "forward" else _backward(request)
    )
    square_forward = request.direction == "forward" and problem.seqlens_q == problem.seqlens_k
    bottom_right = problem.causal and (problem.mask == "bottom_right" or square_forward)
    needs["no mask, or a causal one that is bottom_right"] = problem.mask == "none" or bottom_right
    needs["equal head dims"] = problem.hdim_q == problem.hdim_v
    for feature in ("bias", "alibi", "dropout", "softcap", "sink_tokens"):
        needs[f"no {feature}"] = feature not in problem.features

    unmet = [need for need, met in needs.items() if not met]
    declined = [f"{need} (dispatch=forced runs it all the same)" for need, met in length_needs.items() if not met]
    if unmet or (declined and not options.forced):
        reason = f"needs {'; '.join(unmet or declined)}"
        return Choice(None, (Refusal(file, reason),), cause=f"AITER declines this {request.direction}: {file} {reason}")
    path = ("AITER would decline these lengths; the spec forces the launch",) if declined else ()
    return Choice(Gfx1250Object(file, options.release, options.shipped), path=path)


def _backward(request: Request) -> _Conditions:
    problem = request.problem
    mask = "" if problem.mask == "none" else "_causal_br"
    needs = {
        "bf16": problem.dtype == "bf16",
        f"head dim {HDIM}": problem.hdim_q == HDIM,
        "batch mode": not problem.varlen,
        "deterministic=False": not problem.deterministic,
        "no sink": not problem.sink_logits,
    }
    whole_tiles = problem.seqlens_q == problem.seqlens_k and problem.max_seqlen_k % 128 == 0
    length_needs = {"seqlen_q = seqlen_k, a multiple of 128": whole_tiles}
    return f"fmha_v3_bwd/bwd_hd128_bf16{mask}_a32_pssk.co", needs, length_needs


def _bf16_forward(request: Request, release: AiterRelease) -> _Conditions:
    problem = request.problem
    mask = "_mask" if problem.mask != "none" and release.gfx1250_unmasked_forward else ""
    mode = "_varlen" if problem.varlen else ""
    needs = {
        "bf16 or mxfp8": problem.dtype == "bf16",
        "head dim 128 without a sink, or 64 with one": problem.hdim_q == (64 if problem.sink_logits else HDIM),
        f"a mask, in {release}": problem.mask != "none" or release.gfx1250_unmasked_forward,
    }
    return f"fmha_fwd_bf16{mode}/fmha_bf16_pertokenBf16_hd{problem.hdim_q}_128x256{mask}{mode}.co", needs, {}


def _mxfp8_forward(request: Request, release: AiterRelease) -> _Conditions:
    problem = request.problem
    mask = "" if problem.mask == "none" else "_causal"
    strides = [request.placement[name].strides for name in "qkv"]
    needs = {
        f"a later release than {release}": release.gfx1250_causal_mxfp8 if mask else release.gfx1250_unmasked_forward,
        f"head dim {HDIM}": problem.hdim_q == HDIM,
        "batch mode": not problem.varlen,
        "no sink": not problem.sink_logits,
        "q, k and v with heads before rows in memory": all(not s or len(s) != 4 or s[1] == HDIM for s in strides),
        "seqlen_k a multiple of 128": problem.max_seqlen_k % 128 == 0,
    }
    length_needs = {"seqlen_q = seqlen_k under a mask": not mask or problem.seqlens_q == problem.seqlens_k}
    return f"fmha_fwd_mxfp8/fmha_fwd_mxfp8_d128{mask}.co", needs, length_needs
