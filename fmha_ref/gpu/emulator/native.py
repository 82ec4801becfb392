"""Raw pointers, and functions that are compiled apart and called by address.

Nothing here checks a bound. A row or register number is checked when its instruction is decoded, and a computed
address by the step that uses it.
"""

from collections.abc import Callable
from functools import cached_property
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fmha_ref.arith.jit import inline, jit
from fmha_ref.gpu.emulator.state import GROUP, LANES, ROW_BYTES, STEP, WAVE

Record = Any  # one element of a dtype of state.py
Pointer = Any
wide: Any = np.int64  # numba would take the sum of a signed and an unsigned 64-bit integer as a float

_SIGNATURE = types.int64(*map(numba.from_dtype, (GROUP, WAVE, STEP)))


def pointer_to(dtype: Any) -> Any:
    """A function from an address to a pointer."""
    kind = types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def convert(_: Any, address: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(kind))

        return kind(types.int64), build

    return intrinsic(convert)


def records_of(dtype: np.dtype) -> Any:
    """A function from the address of an array, and an index, to that element."""
    kind = numba.from_dtype(dtype)

    def convert(_: Any, address: Any, index: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            offset = builder.mul(args[1], args[1].type(dtype.itemsize))
            return builder.inttoptr(builder.add(args[0], offset), context.get_value_type(kind))

        return kind(types.int64, types.int64), build

    return intrinsic(convert)


bytes_at, halves_at, words_at, longs_at = map(pointer_to, (np.uint8, np.uint16, np.uint32, np.int64))


@intrinsic(prefer_literal=True)
def stack(_: Any, words: Any) -> Any:
    """Words on the stack. They alias nothing, so a loop that fills them vectorises without a check."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(types.uint32), size=words.literal_value)

    return (types.CPointer(types.uint32)(words), build) if isinstance(words, types.IntegerLiteral) else None


@intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def copy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(at, cgutils.voidptr_t) for at in args[:2]), args[2], 1)

    return types.none(types.int64, types.int64, types.int64), build


@intrinsic
def call(_: Any, address: Any, group: Any, wave: Any, step: Any) -> Any:
    """Run a `Handler`."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        result, arguments = _SIGNATURE.return_type, _SIGNATURE.args
        function = builder.inttoptr(args[0], context.call_conv.get_function_type(result, arguments).as_pointer())
        return context.call_conv.call_function(builder, function, result, arguments, args[1:])[1]

    return types.int64(types.int64, group, wave, step), build


@inline
def row(wave: Record, number: int) -> Pointer:
    """The lanes of a vector register. Those of the next register follow."""
    return words_at(wave.vectors + ROW_BYTES * number)


@inline
def pair(wave: Record, number: int) -> int:
    return wide(wave.s[np.uint32(number)]) | wide(wave.s[np.uint32(number + 1)]) << 32


@inline
def set_scalar(wave: Record, number: int, value: int, words: int) -> None:
    wave.s[np.uint32(number)] = value
    if words == 2:
        wave.s[np.uint32(number + 1)] = value >> 32


@inline
def write_lanes(target: Pointer, values: Pointer, first: int, mask: int) -> None:
    for lane in range(LANES):
        if mask >> lane & 1:
            target[lane] = values[first + lane]


class Handler:
    """A step's code: `function(group, wave, step)`, which returns a status."""

    def __init__(self, function: Callable[..., int]) -> None:
        self.function = function

    @cached_property
    def _compiled(self) -> Any:
        dispatcher: Any = jit(self.function)
        dispatcher.targetoptions.update(no_cpython_wrapper=True, no_cfunc_wrapper=True)  # they are most of its code
        dispatcher.compile(_SIGNATURE)
        return dispatcher.overloads[_SIGNATURE.args]

    @cached_property
    def address(self) -> int:
        return int(self._compiled.library.get_pointer_to_function(self._compiled.fndesc.llvm_func_name))


def specialise(template: Any, name: str, operation: Any, **names: Any) -> Handler:
    """A copy of `template` in which the global `operation`, and the other names, are these.

    A closure would have no stable cache key. The copy counts as part of the file that defines the operation, which
    must import the template's.
    """
    renamed = FunctionType(operation.__code__, operation.__globals__, name, None, operation.__closure__)
    renamed.__qualname__ = f"{name}_operation"
    compiled: Any = inline(renamed)
    compiled.targetoptions.update(no_cpython_wrapper=True, no_cfunc_wrapper=True)
    code = template.__code__.replace(co_filename=operation.__code__.co_filename)
    function = FunctionType(code, {**template.__globals__, **names, "operation": compiled}, name)
    function.__qualname__ = name
    return Handler(function)
