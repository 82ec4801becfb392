"""The error of a block-scaled forward, split into what quantising the inputs costs and what the kernel adds."""

from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import Run
from fmha_ref.problem.case import Case


@dataclass(frozen=True)
class ErrorSplit:
    """Each is an L2 norm of a difference in O, over that of float64 attention on the original inputs."""

    inputs: float  # float64 on the quantised inputs, against float64 on the originals
    kernel: float  # the kernel, against float64 on the quantised inputs
    total: float  # the kernel, against float64 on the originals

    def __str__(self) -> str:
        return (
            f"relative L2 error of o against float64: {self.total:.2e} "
            f"(input quantisation {self.inputs:.2e}, kernel {self.kernel:.2e})"
        )


def split_error(original: Case, quantised: Run) -> ErrorSplit:
    exact, coarse = (attention(replace(case, pass_="forward"))["o"] for case in (original, quantised.case))
    covered = original.selection.covered(original.problem, "o", exact.shape)
    got = np.where(covered, quantised.outputs["o"].astype(np.float64), coarse)
    norm = np.linalg.norm(exact.ravel()) or 1.0
    return ErrorSplit(*(float(np.linalg.norm(x.ravel()) / norm) for x in (coarse - exact, got - coarse, got - exact)))
