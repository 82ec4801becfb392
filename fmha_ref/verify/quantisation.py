"""The error of a block-scaled forward, split into what quantising the inputs costs and what the kernel adds."""

from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import Run
from fmha_ref.problem.case import Case


@dataclass(frozen=True)
class ErrorSplit:
    """Three L2 norms of a difference in O, each over that of float64 attention on the original inputs."""

    inputs: float  # float64 on the quantised inputs, against float64 on the originals
    kernel: float  # the kernel, against float64 on the quantised inputs
    total: float  # the kernel, against float64 on the originals

    def __str__(self) -> str:
        return (
            f"relative L2 error of o against float64: {self.total:.2e} "
            f"(input quantisation {self.inputs:.2e}, kernel {self.kernel:.2e})"
        )


def split_error(original: Case, quantised: Run) -> ErrorSplit:
    """`original` has the inputs before they were quantised, and `quantised` is the run on what they became."""
    exact = attention(replace(original, pass_="forward"))["o"]
    coarse = attention(replace(quantised.case, pass_="forward"))["o"]
    covered = original.covered("o", exact)
    got = np.where(covered, quantised.outputs["o"].astype(np.float64), coarse)
    norm = np.linalg.norm(exact) or 1.0
    return ErrorSplit(*(float(np.linalg.norm(x) / norm) for x in (coarse - exact, got - coarse, got - exact)))
