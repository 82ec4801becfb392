"""Keeping numpy's matrix products on the thread that asks for them.

The work here is many small products on threads of our own. OpenBLAS would share each among threads that spin while they
wait, which on a busy machine makes it ten times as slow.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController

_LOCK = threading.Lock()
_restorers: list[Callable[[], None]] = []  # one for each block that has been entered, on any thread
_controller = cache(ThreadpoolController)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The count belongs to the process. It comes back when the last such block ends."""
    with _LOCK:
        _restorers.append(_controller().limit(limits=1, user_api="blas").restore_original_limits)
    try:
        yield
    finally:
        with _LOCK:
            _restorers.pop()()
