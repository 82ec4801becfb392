"""Arrays that take memory only where they are written, however large they are."""

import atexit
import ctypes
import math
import mmap
import os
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
_PRIVATE = getattr(mmap, "MAP_PRIVATE", 0) | _MAP_NORESERVE


def untouched(size: int, fill: int = 0) -> np.ndarray:
    """Bytes that all hold `fill`. If they are many, a page takes memory only once it is written."""
    if size < SPARSE or not hasattr(mmap, "MAP_PRIVATE"):
        return np.full(size, fill, np.uint8) if fill else np.zeros(size, np.uint8)
    data = np.frombuffer(mmap.mmap(-1, size, _PRIVATE | mmap.MAP_ANONYMOUS), np.uint8)
    if fill:
        _map_fill(data, fill)
    return data


def untouched_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """As `np.zeros`, but a large array takes memory only where it is written."""
    return untouched(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


class _FileMap(mmap.mmap):
    """The pages of a file that `mapped_file` has mapped."""


def mapped_file(file: BinaryIO) -> np.ndarray:
    """A file's bytes, each read when it is first used. They change with the file, so they are not for keeping."""
    if not hasattr(mmap, "MAP_PRIVATE"):
        return np.fromfile(file, np.uint8)
    return np.ndarray((os.fstat(file.fileno()).st_size,), np.uint8, _FileMap(file.fileno(), 0, _PRIVATE))


def _file_map_of(array: np.ndarray) -> _FileMap | None:
    owner = array.base
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _FileMap) else None


def is_mapped(array: np.ndarray) -> bool:
    """Whether it is a view of a `mapped_file`."""
    return _file_map_of(array) is not None


def drop_file_pages(array: np.ndarray) -> None:
    """If it is a view of a `mapped_file` or of a user's np.memmap, give back the memory of all that has been read."""
    pages = _file_map_of(array) or _shared_map_of(array)
    if pages is not None:
        pages.madvise(mmap.MADV_DONTNEED)


def _shared_map_of(array: np.ndarray) -> mmap.mmap | None:
    """Dropping the pages of a shared mapping loses no write. One in mode `c` is private, and would lose them."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_shared = isinstance(array, np.memmap) and array.mode != "c" and hasattr(mmap, "MADV_DONTNEED")
    return array.base if is_shared and isinstance(array.base, mmap.mmap) else None


def _map_fill(data: np.ndarray, fill: int) -> None:
    """Lay one file of the fill over these pages again and again, copy on write. Python's mmap takes no address."""
    map_at = ctypes.CDLL(None, use_errno=True).mmap
    map_at.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
    map_at.restype = ctypes.c_void_p
    file = _file_of(fill).fileno()
    for offset in range(0, data.size, SPARSE):
        address = data.ctypes.data + offset
        size = min(SPARSE, data.size - offset)
        if map_at(address, size, mmap.PROT_READ | mmap.PROT_WRITE, _PRIVATE | _MAP_FIXED, file, 0) != address:
            raise OSError(ctypes.get_errno(), "mmap failed")


@cache
def _file_of(fill: int) -> BinaryIO:
    file = tempfile.TemporaryFile()  # noqa: SIM115
    atexit.register(file.close)
    file.write(bytes([fill]) * SPARSE)
    file.flush()
    return file
