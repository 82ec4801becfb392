"""Reads the C++ dispatcher that CK's generator writes, and follows it for a call.

It is a nest of `if` chains. Each leaf names the traits of the kernels that it launches, and each generated kernel
names its own. Only as much of C++ is known as the generators use; anything else raises `Unreadable`.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, SimpleNamespace

_TOKEN = re.compile(r"([^{};]*)([{};])")
_IF = re.compile(r"(else )?if ?(?:constexpr ?)?\((.*)\)")
_FUNCTION = re.compile(r"([\w:]+)(?:<\d*>)?\((?:.*\bfmha_\w+_traits\b.*)\)")
_CONSTANT = re.compile(r"(?:\[\[\w+\]\] )?(?:static )?const(?:expr)? [\w:]+ (\w+) ?= ?(.*)")
_CALL = re.compile(r"(?:return |r ?= ?)(fmha_\w+)\(.*")
_TRAITS = re.compile(r"using \w+ ?= ?(fmha_\w+_traits_ ?<.*>)")
_WORDS = {"&&": " and ", "||": " or ", "!": " not ", "true": "True", "false": "False", "nullptr": "None", "/": "//"}


class Unreadable(Exception):
    """The dispatcher has C++ that is not known here."""


@dataclass
class Block:
    """A function, or a branch of an `if` chain."""

    tests: list[str] = field(default_factory=list)  # all must hold
    is_else: bool = False
    blocks: list["Block"] = field(default_factory=list)
    traits: list[str] = field(default_factory=list)  # of the kernels that it launches
    calls: str = ""  # the function that it returns the result of

    @property
    def leads_somewhere(self) -> bool:
        """Whether it can launch a kernel."""
        return bool(self.blocks or self.traits or self.calls)


@dataclass
class Dispatcher:
    """The functions of a generated fmha_fwd_api.cpp or fmha_bwd_api.cpp."""

    functions: dict[str, Block]
    constants: dict[str, str]  # the expression of each local constant


def spelled_alike(traits: str) -> str:
    """A traits type without spaces, and with comparisons of two numbers worked out."""
    bare = re.sub(r"\s+", "", traits)
    return re.sub(r"\((\d+)>(\d+)\)", lambda found: str(int(found[1]) > int(found[2])).lower(), bare)


def parse(code: str) -> Dispatcher:
    """From C++ without comments."""
    dispatcher = Dispatcher({}, {})
    stack = [Block()]
    for text, end in _TOKEN.findall(re.sub(r"^#.*", "", code, flags=re.MULTILINE).replace("\n", " ")):
        statement = text.strip()
        if end == "{":
            stack.append(_opened(statement, stack[-1], dispatcher))
        elif end == "}" and len(stack) > 1:
            stack.pop()
        elif traits := _TRAITS.fullmatch(statement):
            stack[-1].traits.append(spelled_alike(traits[1]))
        elif re.search(r"conditional_t< ?false ?, ?convert_dq", statement):
            stack[-1].traits = [each for each in stack[-1].traits if "convert_dq" not in each]
        elif constant := _CONSTANT.fullmatch(statement):
            dispatcher.constants[constant[1]] = constant[2]
        elif (call := _CALL.fullmatch(statement)) and call[1] in dispatcher.functions:
            stack[-1].calls = call[1]
    dispatcher.functions = {name: each for name, each in dispatcher.functions.items() if _pruned(each).leads_somewhere}
    return dispatcher


def _opened(heading: str, outer: Block, dispatcher: Dispatcher) -> Block:
    block = Block()
    if branch := _IF.fullmatch(heading):
        block = Block(list(_conjuncts(branch[2])), is_else=bool(branch[1]))
    elif heading == "else":
        block = Block(is_else=True)
    elif function := _FUNCTION.search(heading):
        dispatcher.functions[function[1]] = block
        return block
    outer.blocks.append(block)
    return block


def _conjuncts(condition: str) -> Iterator[str]:
    """Thousands of conditions are made of the same few hundred tests."""
    depth = 0
    tests = [""]
    for part in condition.split("&&"):
        tests[-1] += part
        depth += part.count("(") - part.count(")")
        if depth:
            tests[-1] += "&&"
        else:
            tests.append("")
    has_bare_or = any(_has_bare_or(test) for test in tests)
    yield from [condition] if has_bare_or else filter(None, map(str.strip, tests))


@cache
def _has_bare_or(test: str) -> bool:
    while "(" in test and (shorter := re.sub(r"\([^()]*\)", "", test)) != test:
        test = shorter
    return bool(re.search(r"\|\||\bor\b", test))


def _pruned(block: Block) -> Block:
    """Without the chains that launch nothing, such as those that handle errors."""
    chains: list[list[Block]] = []
    for inner in block.blocks:
        if not (inner.is_else and chains):
            chains.append([])
        chains[-1].append(_pruned(inner))
    block.blocks = [inner for chain in chains if any(each.leads_somewhere for each in chain) for inner in chain]
    return block


class CppString(str):
    """A std::string."""

    def compare(self, *arguments: int | str) -> int:
        """0 if equal. It takes a text, or a start, a length and a text."""
        *span, other = arguments
        start, length = map(int, span) if span else (0, len(self))
        return int(self[start : start + length] != other)


class Arguments(SimpleNamespace):
    """The traits and the arguments of a call. A pointer or a feature that it is not given is off."""

    def __getattr__(self, name: str) -> bool | None:
        if name.endswith("_ptr"):
            return None
        if name.startswith("has_"):
            return False
        raise Unreadable(f"it tests {name}")


@cache
def _compiled(test: str) -> CodeType:
    text = re.sub(r"static_cast<[^<>]*>", "", test)
    text = re.sub(r"(?:\w+::)+(\w+)", r'"\1"', text)  # an enumerator becomes its name
    text = re.sub(r"(?<=\d)[fu]\b", "", text)
    text = re.sub(r"&&|\|\||!(?!=)|/|\b(?:true|false|nullptr)\b", lambda word: _WORDS[word[0]], text)
    try:
        return compile(text.strip(), "the generated dispatcher", "eval")
    except SyntaxError:
        raise Unreadable(f"it has the condition {test}") from None


class Call(dict[str, object]):
    """One call of a dispatcher: the value of each name, and of each test that has been met."""

    def __init__(self, dispatcher: Dispatcher, names: Mapping[str, object]) -> None:
        super().__init__(names)
        self._dispatcher = dispatcher
        self._truth: dict[str, bool] = {}

    def __missing__(self, name: str) -> object:
        if name not in self._dispatcher.constants:
            raise Unreadable(f"it uses {name}")
        return self._value(self._dispatcher.constants[name])

    def _value(self, expression: str) -> object:
        try:
            return eval(_compiled(expression), {"__builtins__": {}}, self)
        except (ArithmeticError, AttributeError, TypeError) as error:
            raise Unreadable(f"it has the condition {expression}") from error

    def holds(self, tests: Sequence[str]) -> bool:
        """Whether all these tests hold."""
        for test in tests:
            if test not in self._truth:
                self._truth[test] = bool(self._value(test))
            if not self._truth[test]:
                return False
        return True

    def follow(self, block: Block, exists: Callable[[Block], bool], path: list[Block]) -> Block | None:
        """The leaf that is launched, if the blocks were only those that exist. `path` gets each that is entered."""
        entered = False
        for inner in block.blocks:
            entered &= inner.is_else
            if not entered and self.holds(inner.tests) and exists(inner):
                entered = True
                path.append(inner)
                if leaf := self.follow(inner, exists, path):
                    return leaf
        if block.calls in self._dispatcher.functions:
            return self.follow(self._dispatcher.functions[block.calls], exists, path)
        return block if block.traits else None
