"""Any function of `Vec`, applied to each element of a tensor on the GPU."""

import math
from collections.abc import Callable

import torch

from fmha_ref.arith.device.errors import NeedsCpu
from fmha_ref.arith.device.launch import Grid, Place, launch
from fmha_ref.arith.device.source import Strided, divide
from fmha_ref.arith.vector import Vec

_LANES_PER_THREAD = 4


def lanewise(function: Callable[..., Vec], out: torch.Tensor, *operands: object) -> torch.Tensor:
    """out = function(*operands), where `out` has three axes and may be among the operands.

    A tensor with three axes is broadcast, and the function sees its element. It sees the rest as `launch` says.
    """
    spread = tuple(x.expand(out.shape) if isinstance(x, torch.Tensor) and x.ndim == 3 else x for x in operands)
    launch(_lanewise, grid_over(*out.shape, lanes_per_thread=_LANES_PER_THREAD), function, out, spread)
    return out


def grid_over(*shape: int, lanes_per_thread: int = 1) -> Grid:
    """A lane for each element of this shape. `element_of` tells a lane its own."""
    count = math.prod(shape)
    if count >= 2**32:
        raise NeedsCpu(f"a tile has {count} elements, and a launch counts at most 2^32")
    return Grid.of(count, lanes_per_thread)


def element_of(place: Place, entries: Vec, lines: Vec, columns: Vec) -> tuple[Vec, Vec, Vec]:
    """A lane's index in this shape. A lane that has none does nothing."""
    rest, column = divide(place.among(entries * lines * columns), columns)
    entry, line = divide(rest, lines)
    return entry, line, column


def _lanewise(place: Place, function: Callable[..., Vec], out: Strided, operands: tuple[object, ...]) -> None:
    index = element_of(place, *out.shape)
    elements = [x[index] if isinstance(x, Strided) and len(x.shape) == 3 else x for x in operands]
    out.at(*index).store(function(*elements))
