"""The tolerances of AITER's op_tests/test_mha.py, and of its varlen, fp8 and MXFP8 siblings."""

from fmha_ref.families.pass_rules import OutputErrors
from fmha_ref.problem.problem import Problem


def passes(problem: Problem, errors: OutputErrors) -> bool | None:
    """Whether those tests would pass this output, or None if they do not check it."""
    if problem.dtype == "fp8":
        return errors.largest < (0.01 if errors.name == "lse" else 0.055)
    if errors.name == "lse" or problem.dtype == "mxfp4":
        return None
    if problem.dtype == "mxfp8":
        return errors.within(0.0625, 0.02)
    forward_factor = 4 if problem.varlen else 2
    return errors.largest <= max((10 if errors.is_gradient else forward_factor) * errors.plain, 0.01)
