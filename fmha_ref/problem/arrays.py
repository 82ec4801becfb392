"""Between the caller's arrays, numpy or torch, and numpy with ml_dtypes. torch is used only if the caller has it."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fmha_ref.problem.errors import BadInput

Array = Any  # a numpy array or a torch tensor. torch may not be installed, so its type cannot be named

# torch converts no bf16 or fp8 to numpy, so elements travel as integers of the same size.
_INTEGER_OF_SIZE = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}


def is_torch(x: Array) -> bool:
    """Whether it is a torch tensor."""
    return "torch" in sys.modules and isinstance(x, sys.modules["torch"].Tensor)


def to_numpy(name: str, x: Array) -> np.ndarray:
    """The array with the same strides, and without a copy if it is on the CPU. `name` is for errors."""
    if not is_torch(x):
        try:
            array = np.asarray(x)
        except (TypeError, ValueError) as error:
            raise BadInput(f"{name} is not an array: {error}") from error
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    torch = sys.modules["torch"]
    x = x.detach()
    try:
        dtype = np.dtype(str(x.dtype).removeprefix("torch."))
    except TypeError as error:
        raise BadInput(f"{name} is {x.dtype}, which is not supported") from error
    words = x.view(getattr(torch, _INTEGER_OF_SIZE.get(dtype.itemsize, "uint8")))
    if words.device.type != "cpu":  # .cpu() would close the gaps of a view
        span = 1 + sum((extent - 1) * stride for extent, stride in zip(x.shape, x.stride(), strict=True))
        words = words.as_strided((span if x.numel() else 0,), (1,)).cpu().as_strided(x.shape, x.stride())
    return words.numpy().view(dtype)


def converter_like(x: Array) -> Callable[[np.ndarray], Array]:
    """A function that turns a numpy array into the same kind as `x`, on the same device."""
    if not is_torch(x):
        return lambda array: array
    torch = sys.modules["torch"]

    def convert(array: np.ndarray) -> Array:
        words = torch.from_numpy(array.view(_INTEGER_OF_SIZE[array.itemsize]))
        return words.view(getattr(torch, array.dtype.name)).to(x.device)

    return convert
