"""What a pass rule of an upstream test suite is given. `verify` prints their answers; none decides a verdict."""

from typing import NamedTuple

import numpy as np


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
