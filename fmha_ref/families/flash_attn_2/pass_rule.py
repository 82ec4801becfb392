"""The tolerances of flash-attention's tests/test_flash_attn_ck.py."""

from fmha_ref.families.pass_rules import OutputErrors
from fmha_ref.problem.problem import Problem


def passes(problem: Problem, errors: OutputErrors) -> bool | None:
    """Whether those tests would pass this output, or None if they do not check it."""
    if errors.name == "lse" or problem.dtype not in ("bf16", "fp16"):
        return None
    return errors.largest <= (10 if errors.is_gradient else 2) * errors.plain
