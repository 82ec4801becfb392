"""Arrays that take memory only where they are written, however large they are."""

import atexit
import ctypes
import math
import mmap
import sys
import tempfile
from functools import cache
from typing import BinaryIO

import numpy as np
from numpy.typing import DTypeLike

SPARSE = 2**24  # bytes from which an allocation costs only the pages that are written
MAX_FILLED = 2**38  # a nonzero fill takes a mapping for each SPARSE bytes, and Linux allows a process 65,530
_MAP_FIXED = 0x10  # on Linux and macOS
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def untouched(size: int, fill: int = 0) -> np.ndarray:
    """Bytes that all hold `fill`. If they are many, a page takes memory only once it is written."""
    if size < SPARSE or not hasattr(mmap, "MAP_PRIVATE"):
        return np.full(size, fill, np.uint8) if fill else np.zeros(size, np.uint8)
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE
    data = np.frombuffer(mmap.mmap(-1, size, flags | mmap.MAP_ANONYMOUS), np.uint8)
    if fill:
        _map_fill(data, fill, flags)
    return data


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.zeros`, but a large array takes memory only where it is written."""
    return untouched(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def _map_fill(data: np.ndarray, fill: int, flags: int) -> None:
    """Lay one file of the fill over these pages again and again, copy on write. Python's mmap takes no address."""
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    map_at.restype = ctypes.c_void_p
    file = _file_of(fill).fileno()
    for offset in range(0, data.size, SPARSE):
        address = data.ctypes.data + offset
        size = min(SPARSE, data.size - offset)
        if map_at(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags | _MAP_FIXED, file, 0) != address:
            raise OSError(ctypes.get_errno(), "mmap failed")


@cache
def _file_of(fill: int) -> BinaryIO:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    atexit.register(file.close)
    file.write(bytes([fill]) * SPARSE)
    file.flush()
    return file
