"""Explicit LLVM vectors for jitted code.

A `traced` function is ordinary Python that runs once, while its caller is compiled. Its arguments are `Vec` and
`Array` objects whose operators emit instructions, so a Python loop unrolls and a Python `if` chooses code. Loops and
branches at run time are `fold` and `when`. Unlike numba's scalars, lanes never widen: int32 + int32 wraps.

A function of `Vec` alone also serves jitted code as a function of scalars (`one_lane`), and a GPU (`device/source.py`).
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Signature
from numba.extending import intrinsic
from numba.np.numpy_support import from_dtype
from numpy.typing import DTypeLike

from fmha_ref.arith.jit import Intrinsic


def llvm_type(dtype: DTypeLike, lanes: int) -> ir.Type:
    """The LLVM type of so many lanes; of one lane, a scalar."""
    lane = np.dtype(dtype)
    if lane.kind == "f":
        element = ir.FloatType() if lane.itemsize == 4 else ir.DoubleType()
    else:
        element = ir.IntType(1 if lane.kind == "b" else 8 * lane.itemsize)
    return ir.VectorType(element, lanes) if lanes > 1 else element


def _operator(
    signed: str, unsigned: str = "", floating: str = "", swap: bool = False
) -> Callable[[Vec, Vec | float], Vec]:
    def apply(self: Vec, other: Vec | float) -> Vec:
        x, y = _alike(self, other)[:: -1 if swap else 1]
        name = {"f": floating, "i": signed}.get(x.dtype.kind, unsigned or signed)
        return x.holding(getattr(x.builder, name)(x.value, y.value))

    return apply


def _comparison(symbol: str) -> Callable[[Vec, Vec | float], Vec]:
    def apply(self: Vec, other: Vec | float) -> Vec:
        x, y = _alike(self, other)
        on_floats = "fcmp_unordered" if symbol == "!=" else "fcmp_ordered"
        name = {"f": on_floats, "i": "icmp_signed"}.get(x.dtype.kind, "icmp_unsigned")
        return x.holding(getattr(x.builder, name)(symbol, x.value, y.value), bool)

    return apply


class Vec:
    """Lanes of one type. A scalar has one lane, and is broadcast where it meets a vector."""

    on_host = True  # otherwise the lanes are a GPU's threads, which have none of the host's own instructions

    def __init__(self, builder: ir.IRBuilder, value: ir.Value, dtype: DTypeLike) -> None:
        self.builder, self.value, self.dtype = builder, value, np.dtype(dtype)
        self.lanes: int = getattr(value.type, "count", 1)

    __add__ = __radd__ = _operator("add", floating="fadd")
    __mul__ = __rmul__ = _operator("mul", floating="fmul")
    __sub__ = _operator("sub", floating="fsub")
    __rsub__ = _operator("sub", floating="fsub", swap=True)
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr", "lshr")  # the count must be below the lane's width
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")
    __eq__: Any = _comparison("==")
    __ne__: Any = _comparison("!=")

    def __bool__(self) -> bool:
        raise TypeError("a traced value is not known until run time: use `where` or `when`")

    def __invert__(self) -> Vec:
        return self ^ -1

    def __neg__(self) -> Vec:
        return self.holding(self.builder.fneg(self.value)) if self.dtype.kind == "f" else 0 - self

    def __abs__(self) -> Vec:
        return self.generic("fabs") if self.dtype.kind == "f" else where(self < 0, -self, self)

    def holding(self, value: ir.Value, dtype: DTypeLike | None = None) -> Vec:
        """Wrap another LLVM value, by default of the same lane type."""
        return Vec(self.builder, value, self.dtype if dtype is None else dtype)

    def constant(self, number: float, dtype: DTypeLike | None = None, lanes: int = 0) -> Vec:
        """`number` in every lane. The type and the lane count default to this vector's."""
        lane = self.dtype if dtype is None else np.dtype(dtype)
        scalar = llvm_type(lane, 1)(float(number) if lane.kind == "f" else int(number))
        return self.holding(scalar, lane).broadcast(lanes or self.lanes)

    def broadcast(self, lanes: int) -> Vec:
        """A scalar in each of so many lanes."""
        if self.lanes == lanes:
            return self
        assert self.lanes == 1
        vector = llvm_type(self.dtype, lanes)
        if isinstance(self.value, ir.Constant):
            return self.holding(vector([self.value] * lanes))
        first = self.holding(self.builder.insert_element(vector(None), self.value, cgutils.int32_t(0)))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Vec, picks: Sequence[int]) -> Vec:
        """Lanes picked from this vector followed by `other`."""
        mask = llvm_type(np.int32, len(picks))(list(picks))
        return self.holding(self.builder.shuffle_vector(self.value, other.value, mask))

    def view(self, dtype: DTypeLike) -> Vec:
        """The same bits as lanes of another type."""
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self.holding(self.builder.bitcast(self.value, llvm_type(dtype, lanes)), dtype)

    def to(self, dtype: DTypeLike) -> Vec:
        """Float to integer truncates, and must fit. Every other inexact conversion rounds to nearest even."""
        old, new = self.dtype, np.dtype(dtype)
        wider = new.itemsize > old.itemsize or old.kind == "b"
        if old.kind == new.kind == "f":
            name = "fpext" if wider else "fptrunc"
        elif old.kind == "f":
            name = "fptosi"
        elif new.kind == "f":
            name = "sitofp" if old.kind == "i" else "uitofp"
        elif wider:
            name = "sext" if old.kind == "i" else "zext"
        else:
            name = "trunc"
        return self.holding(getattr(self.builder, name)(self.value, llvm_type(new, self.lanes)), new)

    def call(self, symbol: str, *others: Vec, dtype: DTypeLike | None = None, lanes: int = 0) -> Vec:
        """An LLVM intrinsic by its full name, with this vector as its first argument."""
        arguments = [x.value for x in (self, *others)]
        result = llvm_type(self.dtype if dtype is None else dtype, lanes or self.lanes)
        signature = ir.FunctionType(result, [x.type for x in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, signature, symbol)
        return self.holding(self.builder.call(function, arguments), dtype)

    def generic(self, name: str, *others: Vec | float, lanes: int = 0) -> Vec:
        """A target-independent LLVM intrinsic whose arguments are all of one type."""
        x, *rest = _alike(self, *others)
        suffix = (f"v{x.lanes}" if x.lanes > 1 else "") + llvm_type(x.dtype, 1).intrinsic_name
        return x.call(f"llvm.{name}.{suffix}", *rest, lanes=lanes)

    def look_up(self, table: np.ndarray) -> Vec:
        """table[lane], from memory. Only a GPU has this: the host keeps its tables in registers."""
        raise NotImplementedError

    def any(self) -> Vec:
        """Whether any lane is true."""
        return self.generic("vector.reduce.or", lanes=1)

    def largest(self) -> Vec:
        """The largest lane, of integers."""
        return self.generic("vector.reduce.smax" if self.dtype.kind == "i" else "vector.reduce.umax", lanes=1)


def _alike(*values: Vec | float) -> list[Vec]:
    traced = [x for x in values if isinstance(x, Vec)]
    assert len({x.dtype for x in traced}) == 1, "mixed lane types"
    lanes = max(x.lanes for x in traced)
    return [x.broadcast(lanes) if isinstance(x, Vec) else traced[0].constant(x, lanes=lanes) for x in values]


def where(mask: Vec, x: Vec | float, y: Vec | float) -> Vec:
    """Lane by lane, `x if mask else y`."""
    x, y = _alike(x, y)
    lanes = max(mask.lanes, x.lanes)
    return x.holding(x.builder.select(mask.value, x.broadcast(lanes).value, y.broadcast(lanes).value))


def maximum(first: Vec, *others: Vec | float) -> Vec:
    """The largest of some integers, lane by lane."""
    for other in others:
        first = first.generic("smax" if first.dtype.kind == "i" else "umax", other)
    return first


def minimum(first: Vec, *others: Vec | float) -> Vec:
    """The smallest of some integers, lane by lane."""
    for other in others:
        first = first.generic("smin" if first.dtype.kind == "i" else "umin", other)
    return first


def total(terms: Sequence[Vec]) -> Vec:
    """The sum, as a balanced tree."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]


class Array:
    """A C-contiguous array, addressed by flat element offsets. Nothing checks bounds."""

    def __init__(self, builder: ir.IRBuilder, pointer: ir.Value, dtype: DTypeLike, shape: Sequence[Vec] = ()) -> None:
        self.builder, self.pointer, self.dtype, self.shape = builder, pointer, np.dtype(dtype), shape

    @classmethod
    def at(cls, address: Vec, dtype: DTypeLike) -> Array:
        """The array at an address."""
        return cls(address.builder, address.builder.inttoptr(address.value, llvm_type(dtype, 1).as_pointer()), dtype)

    @classmethod
    def on_stack(cls, builder: ir.IRBuilder, count: int, dtype: DTypeLike) -> Array:
        """An uninitialised array in the frame, on a cache line."""
        pointer = cgutils.alloca_once(builder, llvm_type(dtype, 1), size=count)
        pointer.align = 64
        return cls(builder, pointer, dtype)

    def __add__(self, offset: Vec | int) -> Array:
        index = offset.to(np.int64).value if isinstance(offset, Vec) else cgutils.intp_t(offset)
        return Array(self.builder, self.builder.gep(self.pointer, [index]), self.dtype)

    def __getitem__(self, offset: Vec | int) -> Vec:
        return self.load(offset, 1)

    def load(self, offset: Vec | int, lanes: int) -> Vec:
        """So many elements from `offset` on, as one vector."""
        pointer = self.builder.bitcast((self + offset).pointer, llvm_type(self.dtype, lanes).as_pointer())
        return Vec(self.builder, self.builder.load(pointer, align=1), self.dtype)

    def load_some(self, offset: Vec, count: Vec, lanes: int) -> Vec:
        """The first `count` lanes, then zeros. Nothing is read beyond them."""
        index = count.holding(llvm_type(np.int32, lanes)(list(range(lanes))), np.int32)
        inside = index < count.to(np.int32)
        zero = count.constant(0, self.dtype, lanes)
        pointer = zero.holding(self.builder.bitcast((self + offset).pointer, zero.value.type.as_pointer()))
        symbol = f"llvm.masked.load.v{lanes}{llvm_type(self.dtype, 1).intrinsic_name}.p0"
        return pointer.call(symbol, count.constant(1, np.int32), inside, zero, lanes=lanes)

    def store(self, offset: Vec | int, x: Vec) -> None:
        """Store a vector's lanes from `offset` on."""
        self.builder.store(x.value, self.builder.bitcast((self + offset).pointer, x.value.type.as_pointer()), align=1)


def when(condition: Vec, body: Callable[[], Vec | None], otherwise: Vec | None = None) -> Any:
    """At run time: `body() if condition else otherwise`."""
    builder = condition.builder
    before = builder.block
    with builder.if_then(condition.value):
        result = body()
        inside = builder.block
    if otherwise is None or result is None:
        return None
    phi = builder.phi(otherwise.value.type)
    phi.add_incoming(otherwise.value, before)
    phi.add_incoming(result.value, inside)
    return otherwise.holding(phi)


def repeat(condition: Callable[..., Vec], body: Callable[..., Sequence[Vec]], state: Sequence[Vec]) -> list[Vec]:
    """At run time: `while condition(*state): state = body(*state)`."""
    builder = state[0].builder
    before = builder.block
    head, inside, after = (builder.append_basic_block(name) for name in ("head", "inside", "after"))
    builder.branch(head)
    builder.position_at_end(head)
    carried = [x.holding(builder.phi(x.value.type)) for x in state]
    builder.cbranch(condition(*carried).value, inside, after)
    builder.position_at_end(inside)
    for phi, first, then in zip(carried, state, body(*carried), strict=True):
        phi.value.add_incoming(first.value, before)
        phi.value.add_incoming(then.value, builder.block)
    builder.branch(head)
    builder.position_at_end(after)
    return carried


def fold(
    start: Vec | int, stop: Vec, step: int, body: Callable[..., Sequence[Vec] | None], state: Sequence[Vec] = ()
) -> list[Vec]:
    """At run time: `for i in range(start, stop, step): state = body(i, *state)`."""

    def advance(i: Vec, *carried: Vec) -> list[Vec]:
        following = body(i, *carried)
        return [i + step, *(following if carried and following else ())]

    return repeat(lambda i, *_: i < stop, advance, [_alike(start, stop)[0], *state])[1:]


def interleave(builder: ir.IRBuilder, strands: Sequence[Callable[[], object]]) -> list[Any]:
    """Call each strand, and shuffle their code together evenly. They must neither branch nor store.

    LLVM mostly keeps the order that it is given, and a core's scheduler fills up before it sees past one long chain.
    """
    code = builder.block.instructions
    start = len(code)
    results = []
    positions = []
    for strand in strands:
        before = len(code)
        results.append(strand())
        positions += [i / (len(code) - before) for i in range(len(code) - before)]
    code[start:] = [code[start + i] for i in sorted(range(len(positions)), key=positions.__getitem__)]
    return results


def fma(a: Vec, b: Vec, c: Vec) -> Vec:
    """a * b + c with one rounding."""
    return a.generic("fma", b, c)


def flush_below(x: Vec, ftz: Vec | float) -> Vec:
    """A float32 whose magnitude is below `ftz` becomes a zero of its sign."""
    return where(abs(x) < ftz, (x.view(np.int32) & -(2**31)).view(np.float32), x)


def traced(function: Callable[..., None]) -> Callable[..., None]:
    """Make `function` callable from jitted code. A constant string reaches it as itself, and a tuple as a list."""
    return _as_intrinsic(function, types.void)


def one_lane(function: Callable[..., object], *results: DTypeLike) -> Callable:
    """`function` of scalars, for jitted code. It gives a result of each of these types, and converts no argument."""
    kinds = [from_dtype(np.dtype(result)) for result in results]
    return _as_intrinsic(function, types.Tuple(kinds) if len(kinds) > 1 else kinds[0])


def _argument(context: BaseContext, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> object:
    if isinstance(kind, types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, types.BaseTuple):
        pairs = zip(kind, cgutils.unpack_tuple(builder, value), strict=True)
        members = [_argument(context, builder, *pair) for pair in pairs]
        return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else members
    if not isinstance(kind, types.Array):
        return Vec(builder, value, str(types.unliteral(kind)))
    assert kind.layout == "C"
    array = context.make_array(kind)(context, builder, value)
    shape = [Vec(builder, size, np.int64) for size in cgutils.unpack_tuple(builder, array.shape)]
    return Array(builder, array.data, str(kind.dtype), shape)


def _as_intrinsic(function: Callable, returns: types.Type) -> Callable:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]) -> ir.Value:
        result = function(*(_argument(context, builder, *pair) for pair in zip(signature.args, values, strict=True)))
        if isinstance(returns, types.BaseTuple):
            return context.make_tuple(builder, returns, [x.value for x in result])
        return context.get_dummy_value() if returns is types.void else result.value

    def typer(_: object, *kinds: types.Type) -> Intrinsic:
        return Signature(returns, kinds, None), emit

    # numba reads the number of arguments from the signature, whose first is its typing context.
    names = ["_", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(typer)["__signature__"] = inspect.Signature(parameters)
    return intrinsic(prefer_literal=True)(typer)
