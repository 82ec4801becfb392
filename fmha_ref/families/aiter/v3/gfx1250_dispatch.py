"""Which of AITER's gfx1250 objects takes a problem. `dispatch=forced` also runs lengths that AITER declines."""

from dataclasses import replace

from fmha_ref.families.aiter.host_tables import TABLES, Row
from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3 import listed
from fmha_ref.families.aiter.v3.dispatch import V3Options, mask_kind, padded_hdims
from fmha_ref.families.aiter.v3.objects import Gfx1250Object
from fmha_ref.families.choice import Choice, Refusal
from fmha_ref.families.interface import Request
from fmha_ref.problem.problem import Problem

HDIM = 128
_KEYS = 128  # of the backward's tile

_Needs = dict[str, bool]  # each in words, with whether it is met


def choose(request: Request, options: V3Options) -> Choice[Gfx1250Object]:
    """The object that AITER launches. The problem's type and mask leave only one candidate."""
    table = _table_for(request)
    rows = listed.table(request, table)
    row = None
    if rows is None:
        file, needs = _of_the_release(request, options.release)
    else:
        row = _row_for(request, rows)
        file = row.file if row else TABLES[table]
        needs = {"a row for this type, head dim, mask and mode": row is not None}
    needs |= _needs_of_the_host(request)

    unmet = [need for need, met in needs.items() if not met]
    length_needs = _needs_of_lengths(request, row)
    declined = [f"{need} (dispatch=forced runs it all the same)" for need, met in length_needs.items() if not met]
    if unmet or (declined and not options.forced):
        reason = f"needs {'; '.join(unmet or declined)}"
        return Choice(None, (Refusal(file, reason),), cause=f"AITER declines this {request.direction}: {file} {reason}")
    path = ("AITER would decline these lengths; the spec forces the launch",) if declined else ()
    stage = "forward" if request.direction == "forward" else "dq_dk_dv"
    choice = Choice(Gfx1250Object(file, options.release, options.shipped, listed={stage: row} if row else {}))
    choice = listed.with_stages(request, choice, options.rounding)
    return replace(choice, path=(*path, *listed.rows_taken(choice.instance))) if choice.instance else choice


def _table_for(request: Request) -> str:
    if request.direction == "backward":
        return "dq_dk_dv"
    if request.problem.dtype == "mxfp8":
        return "mxfp8"
    return "bf16_varlen" if request.problem.varlen else "bf16"


def _row_for(request: Request, rows: tuple[Row, ...]) -> Row | None:
    """Of the rows that take the call's lengths, the one with least padding. Failing that, any that fits otherwise."""
    problem = request.problem
    hdims = padded_hdims(problem) if request.direction == "backward" else (problem.hdim_q, problem.hdim_v)
    mask = "bottom_right" if _is_bottom_right(request) else mask_kind(problem)
    call = (problem.dtype, *hdims, mask, problem.varlen, 32)
    found = [row for row in rows if (row.dtype, row.hdim_q, row.hdim_v, row.mask, row.group, row.atomic_bits) == call]
    found = [row for row in found if row.pads_hdim or row.hdim_q == problem.hdim_q]
    return min(found, key=lambda row: (not _takes_lengths(problem, row), row.pads_lengths, row.pads_hdim), default=None)


def _takes_lengths(problem: Problem, row: Row | None) -> bool:
    """Whether a backward does. The releases' own row has no pssk."""
    keys = row and row.tile
    whole_tiles = problem.seqlens_q == problem.seqlens_k and problem.max_seqlen_k % (keys or _KEYS) == 0
    return whole_tiles or bool(row and row.pads_lengths)


def _is_bottom_right(request: Request) -> bool:
    problem = request.problem
    square_forward = request.direction == "forward" and problem.seqlens_q == problem.seqlens_k
    return problem.causal and (problem.mask == "bottom_right" or square_forward)


def _of_the_release(request: Request, release: AiterRelease) -> tuple[str, _Needs]:
    """The object that the release has for such a call, and what its row needs of it."""
    problem = request.problem
    masked = problem.mask != "none"
    if request.direction == "backward":
        file = f"fmha_v3_bwd/bwd_hd128_bf16{'_causal_br' if masked else ''}_a32_pssk.co"
        needs = {"bf16": problem.dtype == "bf16", f"head dim {HDIM}": problem.hdim_q == HDIM}
        needs["batch mode"] = not problem.varlen
    elif problem.dtype == "mxfp8":
        file = f"fmha_fwd_mxfp8/fmha_fwd_mxfp8_d128{'_causal' if masked else ''}.co"
        has_it = release.gfx1250_causal_mxfp8 if masked else release.gfx1250_unmasked_forward
        needs = {f"a later release than {release}": has_it, f"head dim {HDIM}": problem.hdim_q == HDIM}
        needs["batch mode"] = not problem.varlen
    else:
        mask = "_mask" if masked and release.gfx1250_unmasked_forward else ""
        mode = "_varlen" if problem.varlen else ""
        file = f"fmha_fwd_bf16{mode}/fmha_bf16_pertokenBf16_hd{problem.hdim_q}_128x256{mask}{mode}.co"
        needs = {"bf16 or mxfp8": problem.dtype == "bf16", "head dim 64 or 128": problem.hdim_q in (64, HDIM)}
        needs[f"a mask, in {release}"] = masked or release.gfx1250_unmasked_forward
    needs["no mask, or a causal one that is bottom_right"] = not masked or _is_bottom_right(request)
    needs["equal head dims"] = problem.hdim_q == problem.hdim_v
    return file, needs


def _needs_of_the_host(request: Request) -> _Needs:
    """What AITER's code asks of a call, whatever its tables hold."""
    problem = request.problem
    if request.direction == "backward":
        needs = {"deterministic=False": not problem.deterministic, "no sink": not problem.sink_logits}
    elif problem.dtype == "mxfp8":
        strides = [request.placement[name].strides for name in "qkv"]
        heads_first = all(not each or len(each) != 4 or each[1] == problem.hdim_q for each in strides)
        needs = {
            "no sink": not problem.sink_logits,
            "q, k and v with heads before rows in memory": heads_first,
            "seqlen_k a multiple of 128": problem.max_seqlen_k % 128 == 0,
        }
    else:
        needs = {"head dim 128 without a sink, or 64 with one": problem.sink_logits == (problem.hdim_q == 64)}
        if problem.varlen:  # These objects are given no strides.
            is_strided = any(request.placement[name].strides for name in ("q", "k", "v", "o", "lse"))
            needs["contiguous tensors, with no gaps"] = not is_strided and "padded_varlen" not in problem.features
    for feature in ("bias", "alibi", "dropout", "softcap", "sink_tokens"):
        needs[f"no {feature}"] = feature not in problem.features
    return needs


def _needs_of_lengths(request: Request, row: Row | None) -> _Needs:
    """The needs that dispatch=forced overrides."""
    problem = request.problem
    if request.direction == "backward":
        return {f"seqlen_q = seqlen_k, a multiple of {(row and row.tile) or _KEYS}": _takes_lengths(problem, row)}
    if problem.dtype == "mxfp8" and problem.mask != "none":
        return {"seqlen_q = seqlen_k under a mask": problem.seqlens_q == problem.seqlens_k}
    return {}
