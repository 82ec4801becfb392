"""The gradient of a sink logit, which CK's dot_do_o adds up beside D (rocm-libraries 03b3e57bb6c4)."""

import numpy as np

from fmha_ref.arith.arrays import flush_array
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.families.ck.device_math import expf
from fmha_ref.tiles.sums import add_tree, butterfly


def sink_addends(
    functions: SpecialFunctions, wave: int, sink: np.float32, lse: np.ndarray, d: np.ndarray
) -> np.ndarray:
    """One for each wave of rows: the shuffle reduction of -exp(sink - lse) * D."""
    terms = flush_array(-expf(functions, flush_array(sink - lse)) * d)
    return add_tree(butterfly(range(wave)), terms.reshape(-1, wave).T, SMALLEST_NORMAL)
