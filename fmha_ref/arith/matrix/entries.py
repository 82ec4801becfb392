"""The jitted functions: packing, a GEMM for each core, and one instruction for each core. Each compiles alone."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.typing import Signature
from numba.extending import intrinsic

from fmha_ref.arith.jit import Intrinsic, jit
from fmha_ref.arith.matrix import driver, packing
from fmha_ref.arith.matrix.block import Scales
from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.matrix.packing import LEFT_STRIDE, RIGHT_STRIDE, SUMMARY, Panels, Subnormals
from fmha_ref.arith.vector import Array, Vec, traced, when, where

MAX_LINES, MAX_DEPTH = 32, 128  # of one instruction, whose packed operands are on the stack
Parts = tuple[np.ndarray, np.ndarray, np.ndarray, int]
"""Some packed operands of one shape: their words, summaries and scales, and their format's smallest exponent."""
_TracedParts = tuple[Array, Array, Array, Vec]
_Unpacked = tuple[Vec, Vec, Vec]  # the address of the values, that of the scales, and the number of lines
_INSTRUCTION = types.void(*[types.int64] * 9)


def _jit_as(name: str, function: Callable[..., None]) -> Any:
    function.__name__ = function.__qualname__ = name  # so that each core has its own files in the disk cache
    return jit(function)


@traced
def _pack(
    words: Array, summaries: Array, x: Array, k_major: Vec, places: Array, padded: Vec, stride: Vec, subnormals: Array
) -> None:
    depth, lines = where(k_major, *x.shape), where(k_major, *x.shape[::-1])

    def with_stride(known: int) -> None:
        out = Panels(words, summaries, lines, padded, known)
        when(stride == known, lambda: packing.pack(out, x, depth, k_major, places.__getitem__, subnormals))

    with_stride(LEFT_STRIDE)
    with_stride(RIGHT_STRIDE)


@jit
def pack(
    x: np.ndarray, k_major: bool, places: np.ndarray, padded: int, stride: int, subnormals: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The words and the summaries of each matrix in x. `packing.py` describes them."""
    panels = -(-x.shape[2 if k_major else 1] // LANES)
    size = panels * len(places) * stride
    spare = np.empty(len(x) * size + 16, np.float32)
    start = (-np.int64(spare.ctypes.data) & 63) >> 2
    words = spare[start : start + len(x) * size].reshape(len(x), size)
    summaries = np.empty((len(x), panels, SUMMARY), np.int64)
    for n in range(len(x)):
        _pack(words[n], summaries[n], x[n], k_major, places, padded, stride, subnormals)
    return words, summaries


@traced
def _gemm(
    variant: str, c: Vec, shape: tuple[Vec, Vec], left: _TracedParts, right: _TracedParts, depth: Vec, mode: Vec
) -> None:
    def operand(parts: _TracedParts, lines: Vec, stride: int) -> driver.PackedOperand:
        words, summaries, scales, min_exponent = parts
        panels = Panels(words, summaries, lines, depth, stride)
        return driver.PackedOperand(panels, Scales(scales, scales.shape[1]), min_exponent)

    core, step = variant.split("-")
    rows, columns = shape
    operands = operand(left, rows, LEFT_STRIDE), operand(right, columns, RIGHT_STRIDE)
    driver.multiply(core, int(step), Array.at(c, np.float32), *operands, mode)


@cache
def gemm(core: str, step: int) -> Callable[..., None]:
    """One core's jitted c[n] += left[lefts[n]] @ right[rights[n]]. c[n] is C-contiguous, at address + n * stride."""
    variant = f"{core}-{step}"

    def run(
        address: int,
        stride: int,
        shape: tuple[int, int],
        left: Parts,
        lefts: np.ndarray,
        right: Parts,
        rights: np.ndarray,
        depth: int,
        mode: int,
    ) -> None:
        for n in range(len(lefts)):
            i = lefts[n]
            j = rights[n]
            a = left[0][i], left[1][i], left[2][i], left[3]
            b = right[0][j], right[1][j], right[2][j], right[3]
            _gemm(variant, address + n * stride, shape, a, b, depth, mode)

    return _jit_as(f"gemm_{core}_{step}", run)


@traced
def _instruction(variant: str, handle: Vec, left: _Unpacked, right: _Unpacked, c: Vec, depth: Vec) -> None:
    core, step = variant.split("-")
    fields = Array.at(handle, np.int64)
    padded = (depth + (int(step) - 1)) & -int(step)

    def operand(parts: _Unpacked, stride: int, subnormals: Array) -> driver.PackedOperand:
        values, scales, lines = parts
        words = Array.on_stack(c.builder, MAX_LINES // LANES * MAX_DEPTH * stride, np.float32)
        summaries = Array.on_stack(c.builder, MAX_LINES // LANES * SUMMARY, np.int64)
        panels = Panels(words, summaries, lines, padded, stride)
        packing.pack(panels, Array.at(values, np.float32), depth, depth.constant(1, bool), lambda k: k, subnormals)
        return driver.PackedOperand(panels, Scales(Array.at(scales, np.uint8), lines), subnormals[0])

    operands = (
        operand(left, LEFT_STRIDE, fields + 2),
        operand(right, RIGHT_STRIDE, fields + 2 + len(Subnormals._fields)),
    )
    driver.multiply(core, int(step), Array.at(c, np.float32), *operands, fields[1])


@cache
def _compiled_instruction(core: str, step: int) -> CompileResult:
    variant = f"{core}-{step}"

    def run(handle: int, a: int, b: int, c: int, m: int, n: int, k: int, a_scales: int, b_scales: int) -> None:
        _instruction(variant, handle, (a, a_scales, m), (b, b_scales, n), c, k)

    dispatcher = _jit_as(f"instruction_{core}_{step}", run)
    dispatcher.compile(_INSTRUCTION)
    return dispatcher.overloads[_INSTRUCTION.args]


@cache
def _fields(core: str, step: int, *settings: int) -> np.ndarray:
    compiled = _compiled_instruction(core, step)
    return np.array([compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name), *settings], np.int64)


def handle(core: str, step: int, mode: int, *subnormals: int) -> int:
    """The address of an instruction's code address and settings. It lives as long as the process."""
    return int(_fields(core, step, mode, *subnormals).ctypes.data)


@intrinsic
def multiply_add(
    _: object, handle: int, a: int, b: int, c: int, m: int, n: int, k: int, a_scales: int, b_scales: int
) -> Intrinsic:
    """For jitted code: c[m, n] += a[k, m].T @ b[k, n] on the core of `Gemm.instruction`. Nothing is checked.

    a, b and c are addresses of C-contiguous float32, with k in summed order. m and n are 16 or 32, and k is at most
    MAX_DEPTH. Only a scaled core reads the addresses of e8m0 bytes a_scales[ceil(k / 32), m] and b_scales[.., n]. The
    call goes by address, so it adds nothing to the caller's compile time, and it allocates nothing.
    """

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        result, kinds = _INSTRUCTION.return_type, _INSTRUCTION.args
        address = Array.at(Vec(builder, arguments[0], np.int64), np.int64)[0].value
        function = builder.inttoptr(address, context.call_conv.get_function_type(result, kinds).as_pointer())
        context.call_conv.call_function(builder, function, result, kinds, arguments)
        return context.get_dummy_value()

    return _INSTRUCTION, emit
