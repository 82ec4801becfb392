"""The tolerances of the runners in CK's example/ck_tile/01_fmha."""

from fmha_ref.families.pass_rules import OutputErrors
from fmha_ref.problem.problem import Problem


def passes(problem: Problem, errors: OutputErrors) -> bool | None:
    """Whether those tests would pass this output, or None if they do not check it."""
    if problem.dtype not in ("bf16", "fp16"):
        return errors.within(0.18, 0.01) if problem.dtype == "fp8" else None
    if errors.is_gradient:
        limit = 0.032 if problem.dtype == "bf16" and min(problem.hdim_q, problem.hdim_v) > 128 else 0.01
    else:
        limit = 0.01 if problem.dtype == "bf16" else 0.001
    return errors.within(limit, limit)
