"""Tells when two releases of CK run the same kernel on a problem, so that `verify` need try only one of them.

Two kernels are the same if their instances are, and so is every behaviour of their releases that the problem reaches.
A behaviour that is not listed here counts as reached by every problem. That costs `verify` time, and is never wrong.
`verify` goes on to try other pipelines and splits of the one release that it keeps, so no test below depends on those.
"""

from collections.abc import Callable, Mapping
from dataclasses import fields

from fmha_ref.families.ck.instances import BackwardInstance, CkInstance, ForwardInstance
from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.families.interface import Request
from fmha_ref.families.kernel import KernelKey
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div

# These decide only which instance runs, what it is called, the default of an option, or a note.
_NOT_IN_THE_KERNEL = {
    *("name", "departures", "in_wheel", "inferred", "runner"),
    *("tables", "table_changes", "forward_flags", "backward_flags", "instance_lists"),
    *("async_needs_whole_vectors", "unpadded_qr_needs_keys", "early_names", "short_backward_names"),
    *(
        "has_sink_logits",
        "has_sink_gradient",
        "has_sinks",
        "lacks_lds_barriers",
        "skips_failed_loads",
        "rounds_bf16_on",
        "dq_acc_layout",
    ),
}

# For each behaviour of a pass, whether an instance reaches it on a problem.
_FORWARD: Mapping[str, Callable[[ForwardInstance, Problem], bool]] = {
    "reads_descales": lambda instance, problem: problem.dtype not in ("fp16", "bf16"),
    "mxfp4_p_is_fp6": lambda instance, problem: problem.dtype == "mxfp4",
    "clamps_fp8_p": lambda instance, problem: problem.dtype not in ("fp16", "bf16"),
    "conditional_rescale": lambda instance, problem: True,
    "truncates_fp16_p_on_gfx950": lambda instance, problem: problem.dtype == "fp16" and instance.table == "gfx950",
    "guards_bias_rows": lambda instance, problem: instance.bias == "bias" and not instance.mask,
    "misses_sink_jump": lambda instance, problem: problem.sink_tokens > 0,
    "sink_tokens_look_ahead": lambda instance, problem: problem.sink_tokens > 0,
    "empty_splits_with_sink": lambda instance, problem: problem.sink_logits,
    "scales_capped_sink_in": lambda instance, problem: problem.sink_logits and instance.softcap,
    "async_lacks_barrier": lambda instance, problem: instance.bk0max in (96, 192),
    "prefill_page_sizes": lambda instance, problem: problem.paging is not None,
    "misses_window_pages": lambda instance, problem: problem.paging is not None and problem.windowed,
    "bounds_table_reads": lambda instance, problem: problem.paging is not None,
    "page_offsets": lambda instance, problem: problem.paging is not None,
}
_BACKWARD: Mapping[str, Callable[[BackwardInstance, Problem], bool]] = {
    "backward_pads_lengths": lambda instance, problem: True,
    "persistent_deterministic": lambda instance, problem: problem.deterministic,
    "persistent_in_group_mode": lambda instance, problem: problem.deterministic and problem.varlen,
    "backward_bf16_cast": lambda instance, problem: problem.dtype == "bf16",
    "dot_do_o_lanes": lambda instance, problem: True,
    "misplaces_short_q_bias": lambda instance, problem: instance.short_q and instance.bias == "bias",
    "skips_sequences_without_queries": lambda instance, problem: problem.varlen,
    "enters_empty_walk": lambda instance, problem: 0 in problem.seqlens_q,
    "tests_lse_rows": lambda instance, problem: instance.bm0 > 32,  # A lane then loads several rows at once.
    "wide_dq_acc_offsets": lambda instance, problem: True,
}


def kernel_key(instance: CkInstance, request: Request, options: Mapping[str, object]) -> KernelKey:
    """`options` are the resolved options of the pass."""
    release = instance.release
    behaviours = {each.name for each in fields(release)} - _NOT_IN_THE_KERNEL
    covered = set(CkRelease.spec_options())
    # The layout of dq_acc and the width of its offsets matter only where its addresses go wrong.
    if options.get("atomics") == "buffer" and not _dq_acc_may_stray(instance, request):
        behaviours.remove("wide_dq_acc_offsets")
        covered.add("dq_acc_layout")
    reached = {(name, getattr(release, name)) for name in behaviours if _reaches(name, instance, request.problem)}
    template_arguments = {
        (name, value) for name, value in vars(instance).items() if name not in ("release", "launched")
    }
    return KernelKey(frozenset(template_arguments | reached), frozenset(covered))


def _reaches(behaviour: str, instance: CkInstance, problem: Problem) -> bool:
    if behaviour in _FORWARD:
        return isinstance(instance, ForwardInstance) and _FORWARD[behaviour](instance, problem)
    if behaviour in _BACKWARD:
        return isinstance(instance, BackwardInstance) and _BACKWARD[behaviour](instance, problem)
    return True


def _dq_acc_may_stray(instance: CkInstance, request: Request) -> bool:
    """Whether the user has placed dq_acc, an empty sequence may have no bound in it, or it can have 2^31 bytes."""
    problem = request.problem
    if "dq_acc" in request.placement.tensors or 0 in (*problem.seqlens_q, *problem.seqlens_k):
        return True
    rows = problem.starts_q[-1] if problem.starts_q else sum(problem.seqlens_q)
    splits = ceil_div(problem.host_seqlen_k, instance.bn0) if problem.deterministic else 1
    return splits * rows * problem.heads * instance.hdim_q * 4 >= 2**31
