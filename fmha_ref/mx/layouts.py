"""Where a kernel reads each block scale.

Logical scales are [batch, row, head, column]. In q_scale and k_scale a column is a block of the head dim; in v_scale
a row is a block of keys. Group mode has no batch axis.

ck_tile   gfx950. It takes any strides, so long as blocks are contiguous: q_scale and k_scale stay as they are, and
          v_scale becomes [batch, head, column, row].
aiter_v3  gfx1250, head dim 128, batch mode. Heads come before rows, and rows are padded to whole tiles. Each 32 rows
          of q_scale and k_scale lie in the order 0, 16, 1, 17, ...; a key tile of v_scale is [2 halves, 4 rows, 64].
"""

import math
from typing import Any, Literal, get_args

import numpy as np

from fmha_ref.mx.blocks import SCALE_BIAS, scale_bytes
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import SCALE_TYPE, SCALES, round_up

ScaleLayout = Literal["ck_tile", "aiter_v3"]

AITER_TILE_ROWS = {"q_scale": 256, "k_scale": 128, "v_scale": 4}
AITER_K_OVER_READ = 1024  # bytes: the kernel prefetches two key tiles of scales past the last


def scale_offset(family: ScaleLayout, name: str, shape: tuple[int, ...], *index: int | np.ndarray) -> Any:
    """The byte in the kernel's buffer of the logical scale at `index`: an integer or an array for each axis."""
    _, rows, heads, columns = _check(family, name, shape)
    batch, row, head, column = (0, *index)[-4:]
    if family == "ck_tile":
        if name == "v_scale":
            return ((batch * heads + head) * columns + column) * rows + row
        return ((batch * rows + row) * heads + head) * columns + column
    start = (batch * heads + head) * round_up(rows, AITER_TILE_ROWS[name]) * columns
    if name == "v_scale":
        return start + row // 4 * 4 * columns + column // 64 * 4 * 64 + row % 4 * 64 + column % 64
    return start + (row // 32 * 32 + row % 16 * 2 + row // 16 % 2) * columns + column


def device_size(family: ScaleLayout, name: str, shape: tuple[int, ...]) -> int:
    """The bytes that hold scales or padding rows."""
    batch, rows, heads, columns = _check(family, name, shape)
    return math.prod((batch, heads, round_up(rows, AITER_TILE_ROWS[name]) if family == "aiter_v3" else rows, columns))


def to_device(family: ScaleLayout, name: str, scales: np.ndarray, guard: bool = True) -> np.ndarray:
    """The flat e8m0 buffer that the kernel reads, with 1.0 in its padding.

    `guard` appends the 1024 bytes that AITER's kernel reads past the end of k_scale, as AITER's own test does.
    """
    codes = scale_bytes(scales)
    spare = AITER_K_OVER_READ if guard and (family, name) == ("aiter_v3", "k_scale") else 0
    buffer = np.full(device_size(family, name, codes.shape) + spare, SCALE_BIAS, np.uint8)
    buffer[_offsets(family, name, codes.shape)] = codes
    return buffer.view(SCALE_TYPE)


def from_device(family: ScaleLayout, name: str, buffer: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """The logical scales, of `shape`, in a kernel's buffer."""
    codes = scale_bytes(buffer).ravel()
    size = device_size(family, name, shape)
    sizes = (size, size + AITER_K_OVER_READ) if (family, name) == ("aiter_v3", "k_scale") else (size,)
    if len(codes) not in sizes:
        wanted = " or ".join(map(str, sizes))
        raise BadInput(f"{name} has {len(codes)} bytes, but {family} keeps scales of shape {list(shape)} in {wanted}")
    return codes[_offsets(family, name, shape)].view(SCALE_TYPE)


def _offsets(family: ScaleLayout, name: str, shape: tuple[int, ...]) -> np.ndarray:
    return scale_offset(family, name, shape, *np.indices(shape, sparse=True))


def _check(family: str, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape, with a batch axis."""
    if family not in get_args(ScaleLayout):
        raise BadInput(f"there is no scale layout {family!r}; use one of {', '.join(get_args(ScaleLayout))}")
    if name not in SCALES:
        raise BadInput(f"{name!r} is no block scale; use one of {', '.join(SCALES)}")
    if family == "aiter_v3" and (len(shape) != 4 or shape[-1] != (128 if name == "v_scale" else 4)):
        wanted = "[batch, seqlen / 32, heads, 128]" if name == "v_scale" else "[batch, seqlen, heads, 4]"
        raise BadInput(f"{name} has shape {list(shape)}; AITER's kernel has head dim 128 and takes {wanted}")
    if len(shape) not in (3, 4):
        raise BadInput(f"{name} has shape {list(shape)}; it must be [batch, row, head, column], or that without batch")
    return (1, *shape)[-4:]
