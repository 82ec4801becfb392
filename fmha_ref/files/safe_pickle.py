"""Reads the data in a pickle without running it: nothing that the file names is imported or called."""

import pickletools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fmha_ref.files.entries import Skipped, describe
from fmha_ref.problem.errors import BadInput

# Whatever a pickle builds. Its type is not checked: a wrong one raises, which `read_pickle` reports as damage.
Unpickled = Any

MAX_OPCODES = 2**20  # a tensor or an array takes about 30
_COPY_ALLOWANCE = 2**23  # bytes

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
    *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True)
class Builder:
    """Our own stand-in for a function or class that a pickle may call."""

    build: Callable[..., Unpickled]


@dataclass
class Unfinished:
    """An object that a pickle first makes and then gives a state. `finish` turns that state into its value."""

    finish: Callable[[Unpickled], Unpickled]
    value: Unpickled = None


@dataclass(eq=False)
class Foreign:
    """A class or a function that we have no stand-in for, or what a call of one would give. It only collects data."""

    name: str
    items: list[object] = field(default_factory=list, repr=False)  # the call's arguments, and what was appended
    attributes: dict[str, object] = field(default_factory=dict, repr=False)  # also the items of a dict's subclass

    def build(self, *arguments: object) -> "Foreign":
        """Stand in for a call of it."""
        return Foreign(self.name, list(arguments))

    def set_state(self, state: object) -> None:
        """Keep what `__setstate__` would get."""
        for part in state if isinstance(state, tuple) else (state,):  # a class with slots has two dicts
            if isinstance(part, dict):
                self.attributes |= part
            else:
                self.items.append(part)

    @cached_property
    def contents(self) -> dict[str, object] | Skipped:
        """Its attributes, and the items that may hold a tensor. An object with neither is skipped."""
        held = {str(index): item for index, item in enumerate(self.items) if _may_hold_tensor(item)}
        tensor_class = any(word in self.name.lower() for word in ("tensor", "array", "torch._utils"))
        return held | self.attributes or Skipped(f"an object of {describe(self.name)}", tensor_class)


def _may_hold_tensor(item: object) -> bool:
    if isinstance(item, list | tuple):
        return any(isinstance(part, np.ndarray | dict | list | tuple | Foreign) for part in item)
    if isinstance(item, Foreign):
        return bool(item.items or item.attributes)
    return isinstance(item, np.ndarray | dict)


def read_pickle(
    data: bytes, known: Mapping[str, object], storage: Callable[[Unpickled], object] | None = None
) -> object:
    """The pickled value. `known` gives our stand-in for each `module.name`, and `storage` loads torch's storages."""
    machine = _PickleMachine(known, storage, most_copied=4 * len(data) + _COPY_ALLOWANCE)
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > MAX_OPCODES:
                raise BadInput(f"its pickle is too long, and the limit is {MAX_OPCODES} steps: save tensors, not lists")
            machine.step(opcode.name, argument)
        return machine.pop()
    except BadInput:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, DeprecationWarning) as error:
        raise BadInput(f"its pickle is truncated or damaged ({str(error)[:200]})") from error


class _PickleMachine:
    """The part of pickle's stack machine that builds lists, tuples and dicts."""

    def __init__(
        self, known: Mapping[str, object], storage: Callable[[Unpickled], object] | None, most_copied: int
    ) -> None:
        self.known = known
        self.storage = storage
        self.most_copied = most_copied
        self.stack: list[Unpickled] = []
        self.marks: list[int] = []
        self.memo: dict[int, Unpickled] = {}
        self.copied = 0

    def count_copies(self, arguments: Unpickled) -> None:
        """Builders copy strings, and a pickle can hand them one large string again and again."""
        self.copied += sum(
            len(item) if isinstance(item, str | bytes | bytearray | tuple | dict) else 1
            for item in tuple.__iter__(arguments)
        )
        if self.copied > self.most_copied:
            raise BadInput(
                f"its pickle builds over {self.most_copied} bytes of values: save tensors, not arrays or lists"
            )

    def pop(self) -> Unpickled:
        value = self.stack.pop()
        return value.value if isinstance(value, Unfinished) else value

    def pop_many(self, count: int | None = None) -> list[Unpickled]:
        """By default, all since the last mark."""
        count = len(self.stack) - self.marks.pop() if count is None else count
        return [self.pop() for _ in range(count)][::-1]

    def step(self, name: str, argument: Unpickled) -> None:
        match name:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "PUT" | "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self.pop_many(1 if name == "APPEND" else None)
                target = self.stack[-1]
                list.extend(target.items if isinstance(target, Foreign) else target, items)
            case "SETITEM" | "SETITEMS":
                items = self.pop_many(2 if name == "SETITEM" else None)
                # Keys become text, since hashing a deeply nested tuple overflows the C stack.
                keys = [key if isinstance(key, str) else describe(key) for key in items[::2]]
                target = self.stack[-1]
                pairs = zip(keys, items[1::2], strict=True)
                dict.update(target.attributes if isinstance(target, Foreign) else target, pairs)
            case "BUILD":
                state = self.pop()
                target = self.stack[-1]
                if isinstance(target, Foreign):
                    self.count_copies(state if isinstance(state, tuple) else (state,))
                    target.set_state(state)
                elif not isinstance(target, dict):  # a state dict's attributes are bookkeeping
                    self.count_copies(state)
                    target.value = target.finish(state)
            case _:
                self.stack.append(self.value(name, argument))

    def value(self, name: str, argument: Unpickled) -> Unpickled:
        if name in _LITERALS or name in _CONSTANTS:
            return _CONSTANTS.get(name, argument)
        match name:
            case "EMPTY_LIST":
                return []
            case "EMPTY_SET":
                return Foreign("set")
            case "FROZENSET":
                return Foreign("frozenset", self.pop_many())
            case "EMPTY_DICT":
                return {}
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self.pop_many(None if name == "TUPLE" else int(name[-1])))
            case "GET" | "BINGET" | "LONG_BINGET":
                return self.memo[argument]
            case "GLOBAL" | "STACK_GLOBAL":
                path = ".".join(argument.split(" ") if name == "GLOBAL" else self.pop_many(2))
                return self.known[path] if path in self.known else Foreign(path)
            case "NEWOBJ_EX":
                builder, arguments, keywords = self.pop_many(3)
                self.count_copies((arguments, keywords))
                return Foreign(builder.name, list(arguments), dict(keywords))
            case "REDUCE" | "NEWOBJ":
                builder, arguments = self.pop_many(2)
                self.count_copies(arguments)
                return builder.build(*arguments)
            case "BINPERSID" if self.storage:
                return self.storage(self.pop())
        raise BadInput(f"its pickle uses the opcode {name}, which a dump of tensors and plain values does not need")
