"""From the caller's arrays, numpy or torch, to numpy with ml_dtypes. torch is used only if the caller has it."""

import sys
from typing import Any

import numpy as np

from fmha_ref.problem.errors import BadInput

SAME_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def is_torch(x: Any) -> bool:
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def to_numpy(name: str, x: Any) -> np.ndarray:
    """With the same strides, and without a copy if it is on the CPU."""
    if not is_torch(x):
        try:
            array = np.asarray(x)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{name} is not an array: {error}") from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    torch, x = sys.modules["torch"], x.detach()
    try:
        dtype = np.dtype(str(x.dtype).removeprefix("torch."))
    except TypeError as error:
        raise BadInput(f"{name} is {x.dtype}, which is not supported") from error
    words = x.view(getattr(torch, SAME_SIZE.get(dtype.itemsize, "uint8")))
    if words.device.type != "cpu":  # .cpu() would close the gaps of a view
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
        words = words.as_strided((span if x.numel() else 0,), (1,)).cpu().as_strided(x.shape, x.stride())
    return words.numpy().view(dtype)
