"""The host thread's floating-point mode, which every model takes to be IEEE 754's default.

`torch.set_flush_denormal(True)`, or loading a library built with -ffast-math, makes a thread flush subnormals. New
threads inherit the mode, and results then come out wrong in silence.
"""

import ctypes
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from fmha_ref.problem.errors import Unavailable

_FENV_BYTES = 256  # more than any platform's fenv_t


def is_ieee(tiny: float = 5e-324, one: float = 1.0) -> bool:
    """Whether this thread keeps subnormals and rounds to nearest. The arguments stop Python folding the sums."""
    return tiny + tiny > 0 and one + 2.0**-54 == one == one - 2.0**-55


@contextmanager
def ieee_mode() -> Iterator[None]:
    """Keep subnormals and round to nearest on this thread, and give the caller's mode back afterwards."""
    with ExitStack() as stack:
        if not is_ieee():
            with suppress(OSError, AttributeError, TypeError, ValueError):  # a C library without these names
                _set_default_mode(stack)
            if not is_ieee():
                raise Unavailable(
                    "this thread flushes subnormals or does not round to nearest, and that cannot be changed here. "
                    "Call torch.set_flush_denormal(False) first, or use a fresh process"
                )
        yield


def _set_default_mode(stack: ExitStack) -> None:
    # FE_DFL_ENV is a macro: the address of a global on macOS, and the pointer -1 in glibc and musl.
    if sys.platform == "darwin":
        libm = ctypes.CDLL(None)
        default = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.in_dll(libm, "_FE_DFL_ENV")))
    else:
        libm, default = ctypes.CDLL("libm.so.6"), ctypes.c_void_p(-1)
    saved = ctypes.create_string_buffer(_FENV_BYTES)
    if libm.fegetenv(saved) == 0:
        stack.callback(libm.fesetenv, saved)
        libm.fesetenv(default)
