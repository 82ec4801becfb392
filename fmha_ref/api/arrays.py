"""Between the caller's arrays, numpy or torch, and numpy with ml_dtypes. torch is used only if the caller has it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fmha_ref.problem.arrays import SAME_SIZE, is_torch


def converter_like(x: Any) -> Callable[[np.ndarray], Any]:
    """Gives results in the kind of `x`, and on its device."""
    if not is_torch(x):
        return lambda array: array
    torch, device = sys.modules["torch"], x.device

    def convert(array: np.ndarray) -> Any:
        words = torch.from_numpy(array.view(SAME_SIZE[array.itemsize]))
        return words.view(getattr(torch, array.dtype.name)).to(device)

    return convert
