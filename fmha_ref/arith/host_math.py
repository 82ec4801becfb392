"""The float32 arithmetic of a C++ test program on the CPU: its C library's functions, and sums in plain loops.

The functions are this machine's own. They are not correctly rounded, so they equal a program's only if both use glibc.
"""

import numpy as np

from fmha_ref.arith.jit import jit

_EXP, _LOG, _TANH, _COS = range(4)


def expf(x: np.ndarray) -> np.ndarray:
    """The C library's `expf` of each element. numpy's own gives other bits."""
    return _mapped(_EXP, x)


def logf(x: np.ndarray) -> np.ndarray:
    """The C library's `logf` of each element."""
    return _mapped(_LOG, x)


def tanhf(x: np.ndarray) -> np.ndarray:
    """The C library's `tanhf` of each element."""
    return _mapped(_TANH, x)


def cosf(x: np.ndarray) -> np.ndarray:
    """The C library's `cosf` of each element."""
    return _mapped(_COS, x)


def powf(base: float | np.float32, exponent: float | np.float32) -> np.float32:
    """The C library's `powf`."""
    return np.float32(_power(np.float32(base), np.float32(exponent)))


def product_in_order(a: np.ndarray, b: np.ndarray, sums: np.ndarray | None = None) -> np.ndarray:
    """`a @ b` as a loop over k gives it: each product is rounded, and then each sum. It adds to `sums`, if given."""
    if sums is None:
        sums = np.zeros((a.shape[0], b.shape[1]), np.float32)
    _add_products(np.ascontiguousarray(a), np.ascontiguousarray(b), sums)
    return sums


def sum_in_order(x: np.ndarray) -> np.ndarray:
    """The sum of a matrix's rows, from the first to the last."""
    return product_in_order(np.ones((1, len(x)), np.float32), x)[0]


def _mapped(function: int, x: np.ndarray) -> np.ndarray:
    values = np.array(x, np.float32, order="C")
    _map_in_place(function, values.reshape(-1))
    return values


@jit
def _map_in_place(function: int, values: np.ndarray) -> None:
    for i, x in enumerate(values):
        if function == _EXP:
            values[i] = np.exp(x)
        elif function == _LOG:
            values[i] = np.log(x)
        elif function == _TANH:
            values[i] = np.tanh(x)
        else:
            values[i] = np.cos(x)


@jit
def _power(base: np.float32, exponent: np.float32) -> np.float32:
    return base**exponent


@jit
def _add_products(a: np.ndarray, b: np.ndarray, sums: np.ndarray) -> None:
    depth = a.shape[1]
    step = 64  # rows of b that stay in the cache
    for first in range(0, depth, step):
        for i in range(a.shape[0]):
            row = sums[i]
            for k in range(first, min(first + step, depth)):
                factor = a[i, k]
                terms = b[k]
                for j in range(len(row)):
                    row[j] += factor * terms[j]
