"""The pass rules of upstream's own test suites. `verify` prints their answers; none decides a verdict."""

from dataclasses import dataclass, field

import numpy as np

from fmha_ref.problem.problem import Problem

_RELATIVE_TOLERANCES = (0.001, 0.01, 0.02, 0.032)  # all that the rules below use


@dataclass
class OutputErrors:
    """What the rules need of one output's errors. They are gathered block by block."""

    name: str
    largest: float = 0  # of the absolute errors
    plain: float = 0  # the largest error of plain attention in the input type
    # For each relative tolerance, the absolute one that the worst element needs beside it.
    _excess: dict[float, float] = field(default_factory=lambda: dict.fromkeys(_RELATIVE_TOLERANCES, 0.0))

    def add(self, values: np.ndarray, plain: np.ndarray, reference: np.ndarray) -> None:
        """Take some elements, in float64. `plain` and `reference` have been rounded to the output's type."""
        error = abs(values - reference)
        error[np.isnan(error)] = np.inf
        plain_error = abs(plain - reference)
        self.largest = float(error.max(initial=self.largest))
        self.plain = float(plain_error.max(initial=self.plain, where=np.isfinite(plain_error)))
        size = abs(reference)
        for relative, excess in self._excess.items():
            self._excess[relative] = float(np.fmax.reduce(error - relative * size, initial=excess))

    @property
    def is_gradient(self) -> bool:
        """Whether the output is dQ, dK or dV."""
        return self.name in ("dq", "dk", "dv")

    def within(self, absolute: float, relative: float) -> bool:
        """Whether every element is within these tolerances, as `allclose` takes them."""
        return self._excess[relative] <= absolute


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
