"""The pass rules of upstream's own test suites. `verify` prints their answers; none decides a verdict."""

from typing import NamedTuple

import numpy as np

from fmha_ref.problem.problem import Problem


class OutputErrors(NamedTuple):
    """The errors of one output, in float64."""

    name: str
    error: np.ndarray  # absolute, against the reference
    reference: np.ndarray  # float64 attention, rounded to the output's type
    plain: float  # the largest error of plain attention in the input type

    @property
    def is_gradient(self) -> bool:
        """Whether the output is dQ, dK or dV."""
        return self.name in ("dq", "dk", "dv")

    @property
    def largest(self) -> float:
        """The largest absolute error."""
        return float(self.error.max(initial=0))

    def within(self, absolute: float, relative: float) -> bool:
        """Whether every element is within these tolerances, as `allclose` takes them."""
        return bool((self.error <= absolute + relative * abs(self.reference)).all())


def _flash_attention(problem: Problem, errors: OutputErrors) -> bool | None:
    """The tolerances of flash-attention's tests/test_flash_attn_ck.py."""
    if errors.name == "lse" or problem.dtype not in ("bf16", "fp16"):
        return None
    return errors.largest <= (10 if errors.is_gradient else 2) * errors.plain


def _aiter(problem: Problem, errors: OutputErrors) -> bool | None:
    """The tolerances of AITER's op_tests/test_mha.py, and of its varlen, fp8 and MXFP8 siblings."""
    if problem.dtype == "fp8":
        return errors.largest < (0.01 if errors.name == "lse" else 0.055)
    if errors.name == "lse" or problem.dtype == "mxfp4":
        return None
    if problem.dtype == "mxfp8":
        return errors.within(0.0625, 0.02)
    forward_factor = 4 if problem.varlen else 2
    return errors.largest <= max((10 if errors.is_gradient else forward_factor) * errors.plain, 0.01)


def _ck(problem: Problem, errors: OutputErrors) -> bool | None:
    """The tolerances of the runners in CK's example/ck_tile/01_fmha."""
    if problem.dtype not in ("bf16", "fp16"):
        return errors.within(0.18, 0.01) if problem.dtype == "fp8" else None
    if errors.is_gradient:
        limit = 0.032 if problem.dtype == "bf16" and min(problem.hdim_q, problem.hdim_v) > 128 else 0.01
    else:
        limit = 0.01 if problem.dtype == "bf16" else 0.001
    return errors.within(limit, limit)


# Each says whether those tests would pass one output, or gives None if they do not check it.
PASS_RULES = {"flash-attention": _flash_attention, "AITER": _aiter, "CK": _ck}
