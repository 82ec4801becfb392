"""Which of AITER's gfx1250 objects takes a problem."""

from dataclasses import dataclass

from fmha_ref.families.aiter.releases import AiterRelease, release_of
from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.interface import Request
from fmha_ref.problem.errors import NoKernel

HDIM = 128


@dataclass(frozen=True)
class Instance:
    name: str  # the object's path under hsa/gfx1250
    release: AiterRelease
    causal: bool
    forced: bool  # the spec runs lengths that AITER would decline
    shipped: bool  # with the defects of the binaries

    @property
    def options(self) -> dict[str, object]:
        dispatch, addressing = "forced" if self.forced else "checked", "shipped" if self.shipped else "repaired"
        return {
            "version": self.release.name,
            "bf16_cast": "nearest_even",
            "dispatch": dispatch,
            "addressing": addressing,
        }


def choose(request: Request) -> Choice[Instance]:
    spec, problem = request.spec, request.problem
    release = release_of(spec)
    if not release.gfx1250:
        raise NoKernel(f"AITER {release.name} has no gfx1250 objects; use version=2026")
    spec.choice("bf16_cast", ("nearest_even",))  # every conversion is v_cvt_pk_bf16_f32
    spec.choice("atomic_bits", ("32",))
    forced = spec.choice("dispatch", ("checked", "forced")) == "forced"
    shipped = spec.choice("addressing", ("shipped", "repaired")) == "shipped"
    name, needs, lengths = (_forward if request.direction == "forward" else _backward)(request)
    square = problem.seqlens_q == problem.seqlens_k
    needs |= {
        "no mask, or a causal one that is bottom_right": problem.mask == "none"
        or (problem.causal and (problem.mask == "bottom_right" or (square and request.direction == "forward"))),
        "equal head dims": problem.hdim_q == problem.hdim_v,
        **{
            f"no {feature}": feature not in problem.features
            for feature in ("bias", "alibi", "dropout", "softcap", "sink_tokens")
        },
    }
    unmet = [need for need, met in needs.items() if not met]
    declined = [f"{need} (dispatch=forced runs it all the same)" for need, met in lengths.items() if not met]
    if reasons := unmet or ([] if forced else declined):
        reason = f"needs {'; '.join(reasons)}"
        return Choice(None, (Refusal(name, reason),), cause=f"AITER declines this {request.direction}: {name} {reason}")
    path = ("AITER would decline these lengths; the spec forces the launch",) if declined else ()
    return Choice(Instance(name, release, problem.mask != "none", forced, shipped), path=path)


def _backward(request: Request) -> tuple[str, dict[str, bool], dict[str, bool]]:
    problem = request.problem
    needs = {
        "bf16": problem.dtype == "bf16",
        f"head dim {HDIM}": problem.hdim_q == HDIM,
        "batch mode": not problem.varlen,
        "deterministic=False": not problem.deterministic,
        "no sink": not problem.sink_logits,
    }
    whole = problem.seqlens_q == problem.seqlens_k and problem.max_seqlen_k % 128 == 0
    mask = "" if problem.mask == "none" else "_causal_br"
    return f"fmha_v3_bwd/bwd_hd128_bf16{mask}_a32_pssk.co", needs, {"seqlen_q = seqlen_k, a multiple of 128": whole}


def _forward(request: Request) -> tuple[str, dict[str, bool], dict[str, bool]]:
    problem, mask = request.problem, "" if request.problem.mask == "none" else "_mask"
    if problem.dtype != "mxfp8":
        needs = {
            "bf16 or mxfp8": problem.dtype == "bf16",
            "head dim 128 without a sink, or 64 with one": problem.hdim_q == (64 if problem.sink_logits else HDIM),
        }
        folder, mode = ("fmha_fwd_bf16_varlen", "_varlen") if problem.varlen else ("fmha_fwd_bf16", "")
        return f"{folder}/fmha_bf16_pertokenBf16_hd{problem.hdim_q}_128x256{mask}{mode}.co", needs, {}
    strides = [request.placement[name].strides for name in "qkv"]
    needs = {
        f"head dim {HDIM}": problem.hdim_q == HDIM,
        "batch mode": not problem.varlen,
        "no sink": not problem.sink_logits,
        "q, k and v with heads before rows in memory": all(not s or len(s) != 4 or s[1] == HDIM for s in strides),
        "seqlen_k a multiple of 128": problem.max_seqlen_k % 128 == 0,
    }
    lengths = {"seqlen_q = seqlen_k under a mask": not mask or problem.seqlens_q == problem.seqlens_k}
    return f"fmha_fwd_mxfp8/fmha_fwd_mxfp8_d128{'_causal' if mask else ''}.co", needs, lengths
