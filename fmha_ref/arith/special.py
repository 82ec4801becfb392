"""exp2, log2 and reciprocal as each vendor's hardware gives them."""

from dataclasses import dataclass, field

import numpy as np

from fmha_ref.arith import special_amd, special_sm90
from fmha_ref.arith.arrays import Elementwise, elementwise, flush_array


@dataclass(frozen=True)
class SpecialFunctions:
    """Each function is `f(x, out=None)` on float32 arrays."""

    name: str
    exp2: Elementwise = field(repr=False)
    log2: Elementwise = field(repr=False)
    rcp: Elementwise = field(repr=False)
    measured_on: tuple[str, ...]  # the architectures whose silicon gives these bits; on any other they are assumed


@dataclass(frozen=True)
class Flushed:
    """A function whose subnormal results become zeros."""

    function: Elementwise

    def __call__(self, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """See `Elementwise`."""
        results = self.function(x, out)
        return flush_array(results, results)


def _through_float64(function: np.ufunc) -> Elementwise:
    def rewrite(x: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            x[:] = function(x.astype(np.float64))

    return elementwise(rewrite)


AMD = SpecialFunctions("amd", special_amd.exp2, special_amd.log2, special_amd.rcp, ("gfx950", "gfx1100", "gfx1201"))
SM90 = SpecialFunctions("sm90", special_sm90.exp2, special_sm90.log2, special_sm90.rcp, ("sm90",))
# A control, which no GPU has. It rounds twice, and so can miss where float64 lands on a float32 tie.
CORRECTLY_ROUNDED = SpecialFunctions(
    "exact", _through_float64(np.exp2), _through_float64(np.log2), _through_float64(np.reciprocal), ()
)

FUNCTIONS = {functions.name: functions for functions in (AMD, SM90, CORRECTLY_ROUNDED)}
