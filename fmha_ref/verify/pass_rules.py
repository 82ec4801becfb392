"""The pass rules of upstream's own tests, for comparison. Nothing here decides a verdict."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmha_ref.problem.problem import Problem

GRADIENTS = ("dq", "dk", "dv")


class Errors(NamedTuple):
    """Of one output, as float64."""

    name: str
    error: np.ndarray  # absolute, against the reference
    reference: np.ndarray  # float64 attention, rounded to the output's type
    plain: float  # the largest error of plain attention in the input type

    @property
    def largest(self) -> float:
        return float(self.error.max(initial=0))

    def within(self, absolute: float, relative: float) -> bool:
        return bool((self.error <= absolute + relative * abs(self.reference)).all())


Rule = Callable[[Problem, Errors], bool | None]
"""None where the suite does not check this output, or this type."""


def flash_attention(problem: Problem, errors: Errors) -> bool | None:
    """tests/test_flash_attn_ck.py."""
    if errors.name == "lse" or problem.dtype not in ("bf16", "fp16"):
        return None
    return errors.largest <= (10 if errors.name in GRADIENTS else 2) * errors.plain


def aiter(problem: Problem, errors: Errors) -> bool | None:
    """op_tests/test_mha.py, and its varlen, fp8 and MXFP8 siblings."""
    if problem.dtype == "fp8":
        return errors.largest < (0.01 if errors.name == "lse" else 0.055)
    if errors.name == "lse" or problem.dtype == "mxfp4":
        return None
    if problem.dtype == "mxfp8":
        return errors.within(0.0625, 0.02)
    return errors.largest <= max((10 if errors.name in GRADIENTS else 4 if problem.varlen else 2) * errors.plain, 0.01)


def ck(problem: Problem, errors: Errors) -> bool | None:
    """example/ck_tile/01_fmha's runners."""
    if problem.dtype not in ("bf16", "fp16"):
        return errors.within(0.18, 0.01) if problem.dtype == "fp8" else None
    wide = problem.dtype == "bf16" and min(problem.hdim_q, problem.hdim_v) > 128
    limit = (0.032 if wide else 0.01) if errors.name in GRADIENTS else 0.01 if problem.dtype == "bf16" else 0.001
    return errors.within(limit, limit)


RULES: dict[str, Rule] = {"flash-attention": flash_attention, "AITER": aiter, "CK": ck}
