"""A second target for `Vec`: the source text of a Triton kernel.

Traced code describes one lane, as a thread's program does in CUDA. Every value is a scalar or has one element for each
lane of the program, so Triton has no layouts to choose between, and moves nothing between threads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.arith.vector import Vec


def triton_type(dtype: DTypeLike) -> str:
    """Triton's name of a numpy type."""
    name = np.dtype(dtype).name
    return "tl.int1" if name == "bool" else f"tl.{name}"


def _unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"u{dtype.itemsize}")


class Source:
    """The body of a kernel, as it is being traced. A program has `lanes` lanes."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.tables: list[np.ndarray] = []  # the launch passes table n as the parameter `table{n}`
        self.active: Vec | None = None  # if set, the other lanes load zeros and store nothing
        self._constants: dict[str, str] = {}  # names by expression
        self._statements: list[str] = []
        self._depth = 0
        self.lane = self.value(f"tl.arange(0, {lanes})", np.int32)

    @property
    def lines(self) -> list[str]:
        """All the statements. The constants come first, so that every block sees them."""
        return [f"{name} = {expression}" for expression, name in self._constants.items()] + self._statements

    def emit(self, statement: str) -> None:
        """Add a statement to the current block."""
        self._statements.append("    " * self._depth + statement)

    def assign(self, expression: str) -> str:
        """The name of a new variable with this value."""
        name = f"v{len(self._statements)}"
        self.emit(f"{name} = {expression}")
        return name

    def value(self, expression: str, dtype: DTypeLike) -> DeviceVec:
        """A new variable with this value."""
        return DeviceVec(self, self.assign(expression), dtype)

    def constant(self, number: float, dtype: DTypeLike) -> DeviceVec:
        """A scalar. A float is written as its bits, since Triton's own literals lose the sign of a zero."""
        lane = np.dtype(dtype)
        if lane.kind == "f":
            word = np.array(number, lane).view(_unsigned(lane))
            expression = f"tl.full((), {word}, {triton_type(word.dtype)}).to({triton_type(lane)}, bitcast=True)"
        else:
            wrapped = np.array(int(number) % 2**64, np.uint64).astype(lane)
            expression = f"tl.full((), {int(wrapped)}, {triton_type(lane)})"
        return DeviceVec(self, self._constants.setdefault(expression, f"c{len(self._constants)}"), lane)

    def select(self, mask: str, x: str, y: str) -> str:
        """As LLVM's builder has it, for `vector.where`."""
        return self.assign(f"tl.where({mask}, {x}, {y})")

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """What is traced meanwhile is the body of this statement."""
        self.emit(header)
        self._depth += 1
        yield
        self._depth -= 1

    def among_active(self, mask: Vec | None) -> Vec | None:
        """The lanes of a mask that are active. None is all lanes."""
        if mask is None or self.active is None:
            return self.active if mask is None else mask
        return mask & self.active

    def in_every_lane(self, name: str) -> str:
        """An expression for this variable that is no scalar."""
        return f"tl.broadcast_to({name}, [{self.lanes}])"


def _operator(symbol: str, result: DTypeLike | None = None, swap: bool = False) -> Callable[[Vec, Vec | float], Vec]:
    def apply(self: Vec, other: Vec | float) -> Vec:
        x, y = (self, _like(self, other))[:: -1 if swap else 1]
        return self.builder.value(f"{x.value} {symbol} {y.value}", result or self.dtype)

    return apply


def _like(x: Vec, other: Vec | float) -> Vec:
    if not isinstance(other, Vec):
        return x.constant(other)
    assert other.dtype == x.dtype, "mixed lane types"
    return other


class DeviceVec(Vec):
    """A value in each lane of a Triton program. `value` is the name of its variable."""

    on_host = False

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__ = _operator("-")
    __rsub__ = _operator("-", swap=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __eq__ = _operator("<", bool), _operator("<=", bool), _operator("==", bool)
    __gt__, __ge__, __ne__ = _operator(">", bool), _operator(">=", bool), _operator("!=", bool)

    def __init__(self, builder: Source, value: str, dtype: DTypeLike) -> None:
        self.builder = builder
        self.value = value
        self.dtype = np.dtype(dtype)
        self.lanes = 1  # Triton broadcasts by itself

    def __neg__(self) -> Vec:
        if self.dtype.kind != "f":
            return 0 - self
        return (self._bits() ^ self.constant(-0.0)._bits()).view(self.dtype)  # Triton's own is 0 - x

    def __abs__(self) -> Vec:
        return self.builder.value(f"tl.abs({self.value})", self.dtype)

    def _bits(self) -> Vec:
        return self.view(_unsigned(self.dtype))

    def holding(self, value: str, dtype: DTypeLike | None = None) -> DeviceVec:
        """See `Vec`."""
        return DeviceVec(self.builder, value, self.dtype if dtype is None else dtype)

    def constant(self, number: float, dtype: DTypeLike | None = None, lanes: int = 0) -> DeviceVec:
        """See `Vec`."""
        return self.builder.constant(number, self.dtype if dtype is None else dtype)

    def view(self, dtype: DTypeLike) -> Vec:
        """See `Vec`. The two types must have one width."""
        return self.builder.value(f"{self.value}.to({triton_type(dtype)}, bitcast=True)", dtype)

    def to(self, dtype: DTypeLike) -> Vec:
        """See `Vec`."""
        return self.builder.value(f"{self.value}.to({triton_type(dtype)})", dtype)

    def generic(self, name: str, *others: Vec | float, lanes: int = 0) -> Vec:
        """What LLVM's intrinsic of this name gives."""
        rest = [_like(self, other) for other in others]
        if name == "trunc":
            return abs(self).generic("floor").generic("copysign", self)
        if name == "copysign":
            sign = rest[0].view(_unsigned(self.dtype)) & self.constant(-0.0)._bits()
            return (abs(self).view(sign.dtype) | sign).view(self.dtype)
        if name == "fshr":
            low, count = (x.view(np.uint32).to(np.uint64) for x in rest)
            return ((self._bits().to(np.uint64) << 32 | low) >> (count & 31)).to(self.dtype)
        operands = ", ".join(x.value for x in (self, *rest))
        return self.builder.value(f"tl.{_FUNCTIONS[name]}({operands})", self.dtype)

    def look_up(self, table: np.ndarray) -> Vec:
        """See `Vec`."""
        tables = self.builder.tables
        tables.append(table)
        return (Pointer(self.builder, f"table{len(tables) - 1}", table.dtype) + self).load()

    def any(self) -> Vec:
        """Whether any lane of the program is true, as a scalar."""
        return self.to(np.int32).largest() != 0

    def largest(self) -> Vec:
        """The largest integer among the program's lanes, as a scalar."""
        return self.builder.value(f"tl.max({self.builder.in_every_lane(self.value)})", self.dtype)


_FUNCTIONS = {
    "floor": "floor",
    "fma": "fma",
    "smax": "maximum",
    "umax": "maximum",
    "smin": "minimum",
    "umin": "minimum",
}


@dataclass(frozen=True)
class Pointer:
    """An address for each lane. Nothing checks bounds."""

    source: Source
    name: str
    dtype: np.dtype

    def __add__(self, elements: Vec | int) -> Pointer:
        offset = elements.value if isinstance(elements, Vec) else elements
        return Pointer(self.source, self.source.assign(f"{self.name} + {offset}"), self.dtype)

    def __getitem__(self, elements: Vec | int) -> Vec:
        return (self + elements).load()

    def load(self, mask: Vec | None = None) -> Vec:
        """The elements. A lane outside the mask reads nothing, and gets zero."""
        mask = self.source.among_active(mask)
        if mask is None:
            return self.source.value(f"tl.load({self.name})", self.dtype)
        return self.source.value(f"tl.load({self.source.in_every_lane(self.name)}, {mask.value}, 0)", self.dtype)

    def store(self, x: Vec, mask: Vec | None = None) -> None:
        """Store from the lanes in the mask. An integer is cut to the width of an element."""
        mask = self.source.among_active(mask)
        addresses = self.source.in_every_lane(self.name)
        self.source.emit(f"tl.store({addresses}, {x.to(self.dtype).value}, {None if mask is None else mask.value})")

    def where(self, mask: Vec, other: Pointer) -> Pointer:
        """Lane by lane, `self if mask else other`."""
        return Pointer(self.source, self.source.select(mask.value, self.name, other.name), self.dtype)

    def view(self, dtype: DTypeLike) -> Pointer:
        """The same scalar address, of elements of another type."""
        name = self.source.assign(f"{self.name}.to(tl.pointer_type({triton_type(dtype)}))")
        return Pointer(self.source, name, np.dtype(dtype))


@dataclass(frozen=True)
class Strided:
    """A tensor as traced code sees it. Its shape and strides are int64 scalars that the launch passes."""

    base: Pointer
    shape: Sequence[Vec]
    strides: Sequence[Vec]

    def at(self, *index: Vec | int) -> Pointer:
        """The address of an element. Axes that are left out count as 0."""
        terms = [stride * i for stride, i in zip(self.strides, index, strict=False)]
        return self.base + sum(terms[1:], terms[0])

    def __getitem__(self, index: Vec | tuple[Vec | int, ...]) -> Vec:
        return self.at(*index if isinstance(index, tuple) else (index,)).load()


def divide(n: Vec, divisor: Vec | int) -> tuple[Vec, Vec]:
    """The quotient and remainder as int64, of numbers below 2^32. A GPU divides 64 bits far more slowly."""
    n = n.to(np.uint32)
    by = divisor.to(np.uint32) if isinstance(divisor, Vec) else n.constant(divisor)
    quotient = n.builder.value(f"{n.value} // {by.value}", np.uint32)
    return quotient.to(np.int64), (n - quotient * by).to(np.int64)


def loop(stop: Vec, step: int, body: Callable[..., Sequence[Vec] | None], state: Sequence[Vec] = ()) -> list[Vec]:
    """At run time: `for i in range(0, stop, step): state = body(i, *state)`. `stop` is an int64 scalar."""
    source = stop.builder
    carried = [source.value(source.in_every_lane(x.value), x.dtype) for x in state]
    counter = f"i{len(source.lines)}"
    with source.block(f"for {counter} in range(0, {stop.value}, {step}):"):
        following = body(source.value(f"{counter}.to(tl.int64)", np.int64), *carried)
        copies = [source.assign(source.in_every_lane(x.value)) for x in following or ()]
        for x, copy in zip(carried, copies, strict=True):
            source.emit(f"{x.value} = {copy}")
    return carried


def when(condition: Vec, body: Callable[[], object]) -> None:
    """At run time: `if condition: body()`. The condition is a scalar."""
    with condition.builder.block(f"if {condition.value}:"):
        body()
