"""Keeping numpy's matrix products on the thread that asks for them.

The work here is many small products on threads of our own. OpenBLAS would share each among threads that spin while they
wait, which on a busy machine makes it ten times as slow.
"""

import ctypes
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache

from numpy.linalg import _umath_linalg

_NAMES = ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads")  # in numpy's wheels, and in other builds
_LOCK = threading.Lock()
_earlier_counts: list[int] = []  # one for each block that has been entered, on any thread


@cache
def _controls() -> tuple[Callable[[], int], Callable[[int], object]]:
    """The functions that get and set the count. With another BLAS they do nothing."""
    for name in _NAMES:
        with suppress(OSError, AttributeError):
            library = ctypes.CDLL(_umath_linalg.__file__)
            return getattr(library, name.format("get")), getattr(library, name.format("set"))
    return lambda: 1, lambda _: None


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The count belongs to the process. It comes back when the last such block ends."""
    get_count, set_count = _controls()
    with _LOCK:
        _earlier_counts.append(get_count())
        set_count(1)
    try:
        yield
    finally:
        with _LOCK:
            set_count(_earlier_counts.pop())
