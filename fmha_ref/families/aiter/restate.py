"""What `flash_attn_func` and the operators under it change in a call, without a word, before any kernel sees it."""

from dataclasses import replace

import numpy as np

from fmha_ref.families.aiter.releases import AiterRelease, release_of
from fmha_ref.families.aiter.v3.layouts import empty_like
from fmha_ref.families.flash_attn_2.host_window import host_window_change, with_host_window
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import Defect, Direction, PassKernel
from fmha_ref.problem.errors import NoKernel
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, logical_shapes, round_up
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.host import for_copies
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.softmax import Scalars
from fmha_ref.tiles.work import WorkRow

_HDIM_MULTIPLE = 8


def restate(request: Request) -> tuple[Request, list[str]]:
    """The call as it reaches a dispatcher, and each change in words."""
    problem = request.problem
    _check_expressible(problem, release_of(request.spec))
    hdim_q = round_up(problem.hdim_q, _HDIM_MULTIPLE)
    hdim_v = round_up(problem.hdim_v, _HDIM_MULTIPLE)
    changes = []
    for name, asked, padded in (("hdim_q", problem.hdim_q, hdim_q), ("hdim_v", problem.hdim_v, hdim_v)):
        if padded != asked:
            changes.append(f"{name} is padded with zeros from {asked} to {padded}")

    left, right = with_host_window(problem).window
    changes += host_window_change(problem)
    if request.direction == "forward" and right == 0 and problem.host_seqlen_q == 1 and not problem.alibi:
        right = -1
        changes.append("with one query row, causal is dropped")
    window = (left, right)
    seen = replace(
        problem, mask="none" if window == (-1, -1) else "bottom_right", window=window, hdim_q=hdim_q, hdim_v=hdim_v
    )
    if request.direction == "forward" and folded_heads(seen) and hdim_q != hdim_v:
        changes.append("with one query row, GQA and unequal head dims it raises an error, after the kernel has run")
    changed = request._replace(problem=seen, placement=for_copies(request.placement, problem, seen))
    return _with_dv_like_v(changed), changes


def _with_dv_like_v(request: Request) -> Request:
    """The host makes dv as `empty_like(v)`, whatever the order of k's axes. Under GQA the kernel writes elsewhere."""
    placement = request.placement
    has_strided_inputs = placement["k"].strides or placement["v"].strides
    if request.direction == "forward" or request.problem.group > 1 or placement["dv"].strides or not has_strided_inputs:
        return request
    dv = replace(placement["dv"], strides=empty_like(request, "v", logical_shapes(request.problem)["v"]))
    return request._replace(placement=replace(placement, tensors={**placement.tensors, "dv": dv}))


def without_dropped_arguments(problem: Problem) -> tuple[Problem, tuple[Defect, ...]]:
    """The call as the Python layer hands it to the assembly forward of gfx942 or gfx950, and the defects of that."""
    defects = []
    if problem.sink_logits:
        defects.append(
            Defect(
                "dropped-sink",
                "AITER takes its assembly forward for this call, and drops sink_ptr: o and lse have no sink.",
                "Call mha_fwd or mha_varlen_fwd, which run CK.",
                shows_in=lambda tensors: "sink" not in tensors or bool((tensors["sink"] != -np.inf).any()),
            )
        )
    if problem.softcap:
        defects.append(
            Defect(
                "dropped-softcap",
                "AITER takes its assembly forward for this call, which ignores logits_soft_cap.",
                "Call mha_varlen_fwd, which runs CK, or use version=0.1.7.post3 or later.",
            )
        )
    return replace(problem, sink_logits=False, softcap=0.0), tuple(defects)


def _check_expressible(problem: Problem, release: AiterRelease) -> None:
    if problem.sink_logits and not release.takes_sink_ptr:
        raise NoKernel(f"{release} has no sink_ptr; it came with version=0.1.10")
    if problem.sink_tokens and not release.takes_sink_size:
        raise NoKernel(f"{release} has no sink tokens; they came with version=0.1.8")
    if problem.mask == "top_left" and problem.seqlens_q != problem.seqlens_k:
        raise NoKernel("AITER's Python API aligns every mask bottom_right; for top_left use aiter_v3 or ck_tile")
    if problem.softcap and not problem.varlen:
        raise NoKernel("AITER's flash_attn_func has no soft cap; only flash_attn_varlen_func takes one")


def folded_heads(problem: Problem) -> Problem | None:
    """The problem that is dispatched for one query row, where a GQA group's heads become the rows of one head.

    None if the host does not fold them. No row's arithmetic changes, so only the dispatcher and a sink need this.
    """
    if problem.varlen or problem.max_seqlen_q != 1 or problem.group == 1:
        return None
    if problem.mask != "none" or problem.features & {"dropout", "alibi", "bias"}:
        return None
    return replace(problem, heads=problem.kv_heads, seqlens_q=(problem.group,) * problem.batch)


def folds_sink(problem: Problem, direction: Direction) -> bool:
    """Whether the host folds the heads of a call that has a sink for each."""
    return direction == "forward" and problem.sink_logits and folded_heads(problem) is not None


def with_folded_sink(kernel: PassKernel, group: int) -> PassKernel:
    """CK's forward with the defect folded-sink. The kernel sees the KV heads, and reads a sink for each of those."""
    pipeline = kernel.pipeline
    assert isinstance(pipeline, Forward) and pipeline.read_scalars
    read_own = pipeline.read_scalars

    def read_scalars(scalars: Scalars, memory: AttentionMemory, work: WorkRow) -> Scalars:
        return read_own(scalars, memory, work._replace(head=work.head // group))

    def sinks_differ(tensors: Tensors) -> bool:
        if "sink" not in tensors:
            return True
        sink = tensors["sink"]
        return bool((sink != sink[np.arange(len(sink)) // group]).any())

    defect = Defect(
        "folded-sink",
        "With one query row, AITER makes a GQA group's heads the rows of one head, and passes sink_ptr as it is. So "
        "each query head gets the sink that has its KV head's number.",
        "Call flash_attn_varlen_func, which does not fold the heads.",
        shows_in=sinks_differ,
    )
    pipeline = replace(pipeline, read_scalars=read_scalars)
    # Without its key, `verify` does not take it for the bare kernel.
    return kernel._replace(pipeline=pipeline, defects=(defect, *kernel.defects), key=None)
