"""Elementwise float32 steps on whole arrays, for Python-level code."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import flush, fma

FLOAT32 = np.dtype(np.float32)
Floats = np.ndarray | np.floating | float


class Elementwise(Protocol):
    """A function of a float32 array of any shape and strides."""

    def __call__(self, x: Any, out: np.ndarray | None = None) -> np.ndarray:
        """The function of each element, in a new array or in `out`, which may be `x`."""


def require_float32(x: Floats) -> np.ndarray:
    """x as an array. Another type raises TypeError, since converting it would add a rounding."""
    x = np.asarray(x)
    if x.dtype != FLOAT32:
        raise TypeError(f"expected float32 values, not {x.dtype}")
    return x


def apply_in_place(loop: Callable[..., None], x: Floats, out: np.ndarray | None, *arguments: np.ndarray) -> np.ndarray:
    """Run a jitted loop that rewrites a flat array.

    LLVM takes the scalar version of a loop from one array to another whenever the two are the same, so the loops
    work in place, and a copy comes first where the caller wants to keep x.
    """
    x = require_float32(x)
    if out is not None and out is not x and (out.dtype, out.shape) != (x.dtype, x.shape):
        raise TypeError(f"out is {out.dtype} {out.shape}; it must be float32 {x.shape}")
    if out is None or not out.flags.c_contiguous:
        work = x.copy()
    else:
        work = out
        if out is not x:
            out[...] = x
    loop(work.ravel(), *arguments)
    if out is None or out is work:
        return work
    out[...] = work
    return out


def elementwise(loop: Callable[[np.ndarray], None]) -> Elementwise:
    """Turn a jitted loop that rewrites a flat float32 array into `f(x, out=None)`."""

    @wraps(loop, updated=())
    def function(x: Floats, out: np.ndarray | None = None) -> np.ndarray:
        return apply_in_place(loop, x, out)

    return function


@elementwise
@jit
def flush_array(x: np.ndarray) -> None:
    """Subnormals become zeros of their sign."""
    for i in range(len(x)):
        x[i] = flush(x[i])


def fma_array(a: Floats, b: Floats, c: Floats) -> np.ndarray:
    """a * b + c with one rounding, broadcast, in the operands' common type: float32 or float64."""
    dtype = np.result_type(a, b, c)
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"expected float32 or float64 values, not {dtype}")
    operands = np.empty((3, *np.broadcast(a, b, c).shape), dtype)
    operands[0], operands[1], operands[2] = a, b, c
    out = np.empty(operands.shape[1:], dtype)
    _fma_rows(operands.reshape(3, out.size), out.ravel())
    return out


@jit
def _fma_rows(operands: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = fma(operands[0, i], operands[1, i], operands[2, i])


def polynomial(coefficients: np.ndarray, x: np.ndarray) -> np.ndarray:
    """Horner's rule with an fma at each step. The highest power comes first."""
    value = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = fma_array(value, x, coefficient)
    return value


def words(*bits: int) -> np.ndarray:
    """The float32 values with these bits."""
    return np.array(bits, np.uint32).view(np.float32)


def read_table(name: str) -> np.ndarray:
    """The integer columns of a file in tables/, one row for each column."""
    path = Path(__file__).parent / "tables" / f"{name}.csv"
    return np.ascontiguousarray(np.loadtxt(path, np.int64, delimiter=",", skiprows=1, unpack=True))
