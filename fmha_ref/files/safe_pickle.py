"""Reads the data in a pickle without running it: nothing that the file names is imported or called."""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fmha_ref.files.stored import describe
from fmha_ref.problem.errors import BadInput

MAX_BYTES = 2**21  # tensors lie outside the pickle, and each takes about 100 bytes in it

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Builder:
    """Our own stand-in for a function or class that a pickle may call."""

    build: Callable[..., Any]


@dataclass
class Unfinished:
    """An object that a pickle first makes and then gives a state. `finish` turns that state into its value."""

    finish: Callable[[Any], Any]
    value: Any = None


def finished(value: Any) -> Any:
    return value.value if isinstance(value, Unfinished) else value


def read_pickle(data: bytes, allowed: Mapping[str, Any], persistent: Callable[[Any], Any] | None = None) -> Any:
    """`allowed` gives the value of each `module.name` that may appear; `persistent` resolves torch's storages."""
    if len(data) > MAX_BYTES:
        raise BadInput(f"its pickle has {len(data)} bytes, and the limit is {MAX_BYTES}: save tensors, not lists")
    machine = _Machine(allowed, persistent)
    try:
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
        return machine.pop()
    except BadInput:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise BadInput(f"its pickle is truncated or damaged ({str(error)[:200]})") from error


class _Machine:
    """The part of the pickle machine that builds lists, tuples and dicts."""

    def __init__(self, allowed: Mapping[str, Any], persistent: Callable[[Any], Any] | None) -> None:
        self.allowed, self.persistent = allowed, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.copied = 0

    def spend(self, arguments: Any) -> None:
        """Builders copy strings, and a pickle can hand them one large string again and again."""
        self.copied += sum(
            len(item) if isinstance(item, str | bytes | tuple) else 1 for item in tuple.__iter__(arguments)
        )
        if self.copied > 4 * MAX_BYTES:
            raise BadInput(f"its pickle builds over {4 * MAX_BYTES} bytes of values: save tensors, not arrays or lists")

    def pop(self) -> Any:
        return finished(self.stack.pop())

    def pop_many(self, count: int | None = None) -> list[Any]:
        """By default, all since the last mark."""
        count = len(self.stack) - self.marks.pop() if count is None else count
        return [self.pop() for _ in range(count)][::-1]

    def step(self, name: str, argument: Any) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS":
                items = self.pop_many(1 if name == "APPEND" else None)
                list.extend(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self.pop_many(2 if name == "SETITEM" else None)
                # Keys become text, since hashing a deeply nested tuple overflows the C stack.
                keys = [key if isinstance(key, str) else describe(key) for key in items[::2]]
                dict.update(self.stack[-1], zip(keys, items[1::2], strict=True))
            case "BUILD":
                state, target = self.pop(), self.stack[-1]
                if not isinstance(target, dict):  # a state dict's attributes are bookkeeping
                    self.spend(state)
                    target.value = target.finish(state)
            case _:
                self.stack.append(self.value(name, argument))

    def value(self, name: str, argument: Any) -> Any:
        if name in _LITERALS or name in _CONSTANTS:
            return _CONSTANTS.get(name, argument)
        match name:
            case "EMPTY_LIST":
                return []
            case "EMPTY_DICT":
                return {}
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.pop_many(None if name == "TUPLE" else int(name[-1])))
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "GLOBAL" | "STACK_GLOBAL":
                return self.lookup(".".join(argument.split(" ") if name == "GLOBAL" else self.pop_many(2)))
            case "REDUCE" | "NEWOBJ":
                builder, arguments = self.pop_many(2)
                self.spend(arguments)
                return builder.build(*arguments)
            case "BINPERSID" if self.persistent:
                return self.persistent(self.pop())
        raise BadInput(f"its pickle uses the opcode {name}, which a dump of tensors and plain values does not need")

    def lookup(self, name: str) -> Any:
        if name not in self.allowed:
            raise BadInput(
                f"its pickle refers to {name[:100]!r}, which is neither a tensor nor a plain value. Nothing was run. "
                "Save a dict of tensors, numbers and strings"
            )
        return self.allowed[name]
