"""Raw pointers, and functions that are compiled apart and called by address.

Nothing here checks a bound. A row or register number is checked when its instruction is decoded, and a computed
address by the step that uses it.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from types import FunctionType
from typing import Any, NoReturn, Protocol, SupportsFloat, SupportsIndex, cast

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.compiler import CompileResult
from numba.core.typing import Signature
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from fmha_ref.arith.jit import Intrinsic, inline, jit
from fmha_ref.gpu.emulator.state import GROUP, LANES, ROW_BYTES, STEP, WAVE, GroupState, StepArgs, WaveState

Entry = Any  # an element of a log or a table, with the fields of its dtype as attributes
wide = cast(Callable[[object], int], np.int64)  # numba would add a signed and an unsigned 64-bit integer as floats

_SIGNATURE = types.int64(*map(numba.from_dtype, (GROUP, WAVE, STEP)))
_Values = Sequence[ir.Value]


class Pointer(Protocol):
    """A C pointer inside compiled code. A store keeps the low bits of an integer."""

    def __getitem__(self, index: SupportsIndex) -> int: ...
    def __setitem__(self, index: SupportsIndex, value: SupportsFloat) -> None: ...


def pointer_to(dtype: DTypeLike) -> Callable[[int], Pointer]:
    """A function from an address to a pointer."""
    kind = types.CPointer(numba.from_dtype(np.dtype(dtype)))

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return intrinsic(lambda _, address: (kind(types.int64), build))


def records_of(dtype: np.dtype) -> Callable[[int, int], Entry]:
    """A function from the address of an array, and an index, to that element."""
    kind = numba.from_dtype(dtype)

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        offset = builder.mul(args[1], args[1].type(dtype.itemsize))
        return builder.inttoptr(builder.add(args[0], offset), context.get_value_type(kind))

    return intrinsic(lambda _, address, index: (kind(types.int64, types.int64), build))


bytes_at, halves_at, words_at, longs_at = map(pointer_to, (np.uint8, np.uint16, np.uint32, np.int64))
floats_at = pointer_to(np.float32)


@intrinsic(prefer_literal=True)
def stack(_: object, words: types.Type) -> Intrinsic | None:
    """A pointer to so many words on the stack. They alias nothing, so a loop that fills them vectorises."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        pointer = cgutils.alloca_once(builder, context.get_value_type(types.uint32), size=words.literal_value)
        pointer.align = 64
        return pointer

    return (types.CPointer(types.uint32)(words), build) if isinstance(words, types.IntegerLiteral) else None


@intrinsic
def address_of(_: object, pointer: types.Type) -> Intrinsic:
    """The address that a pointer holds, or at which a record lies."""
    return types.int64(pointer), lambda context, builder, signature, args: builder.ptrtoint(args[0], cgutils.intp_t)


@intrinsic
def copy(_: object, target: types.Type, source: types.Type, size: types.Type) -> Intrinsic:
    """memcpy, between two addresses."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> None:
        cgutils.raw_memcpy(builder, *(builder.inttoptr(at, cgutils.voidptr_t) for at in args[:2]), args[2], 1)

    return types.none(types.int64, types.int64, types.int64), build


@intrinsic
def call(_: object, address: types.Type, group: types.Type, wave: types.Type, step: types.Type) -> Intrinsic:
    """Run the `Handler` at an address."""

    def build(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: _Values) -> ir.Value:
        result, arguments = _SIGNATURE.return_type, _SIGNATURE.args
        function = builder.inttoptr(args[0], context.call_conv.get_function_type(result, arguments).as_pointer())
        return context.call_conv.call_function(builder, function, result, arguments, args[1:])[1]

    return types.int64(types.int64, group, wave, step), build


@inline
def row(wave: WaveState, number: int) -> Pointer:
    """The lanes of a vector register. Those of the next register follow."""
    return words_at(wave.vectors + ROW_BYTES * number)


@inline
def pair(wave: WaveState, number: int) -> int:
    """A scalar register and the next, as 64 bits."""
    return wide(wave.s[np.uint32(number)]) | wide(wave.s[np.uint32(number + 1)]) << 32


@inline
def set_scalar(wave: WaveState, number: int, value: int, words: int) -> None:
    """Write a scalar register, or with `words=2` a pair."""
    wave.s[np.uint32(number)] = value
    if words == 2:
        wave.s[np.uint32(number + 1)] = value >> 32


@inline
def write_lanes(target: Pointer, values: Pointer, first: int, mask: int) -> None:
    """Copy `values`, from index `first` on, into the lanes of `target` whose bit of `mask` is set."""
    for lane in range(LANES):
        if mask >> lane & 1:
            target[lane] = values[first + lane]


class Handler:
    """A step's code: `function(group, wave, step)`, which returns a status."""

    def __init__(self, function: Callable[[GroupState, WaveState, StepArgs], int]) -> None:
        self.function = function

    @cached_property
    def _compiled(self) -> CompileResult:
        dispatcher: Any = jit(self.function)
        dispatcher.targetoptions.update(no_cpython_wrapper=True, no_cfunc_wrapper=True)  # they are most of its code
        dispatcher.compile(_SIGNATURE)
        return dispatcher.overloads[_SIGNATURE.args]

    @cached_property
    def address(self) -> int:
        """Where its machine code lies. The first use compiles it, or loads it from the cache."""
        return int(self._compiled.library.get_pointer_to_function(self._compiled.fndesc.llvm_func_name))


def placeholder(*_: object) -> NoReturn:
    """Stands for a global function of a template until `specialise` replaces it."""
    raise NotImplementedError


def specialise(template: Callable[..., int], name: str, operation: Callable[..., object], **names: object) -> Handler:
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
