"""float64 to a narrower type. Some releases of ml_dtypes round twice, by way of float32, so `astype` will not do."""

import numpy as np
from numpy.typing import DTypeLike


def round_once(x: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """To nearest even. A float32 that is rounded to odd keeps all that a type of at most 22 bits needs."""
    with np.errstate(all="ignore"):
        if x.dtype != np.float64 or np.dtype(dtype).itemsize >= 4:
            return x.astype(dtype)
        nearest = x.astype(np.float32)
        beyond, short = abs(nearest) > abs(x), abs(nearest) < abs(x)
        return ((nearest.view(np.uint32) - beyond) | (beyond | short)).view(np.float32).astype(dtype)
