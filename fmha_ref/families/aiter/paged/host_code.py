"""Follows a checkout's asm_mla.cu for one call, to learn which row it looks up and what it passes.

The host's rules change with almost every new object, so they are read and not restated. They are a nest of `if`
chains that assign numbers. A statement of any other kind is passed over, and what it assigns becomes unknown.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import CodeType
from typing import NamedTuple

from fmha_ref.families.plans.source_text import bare_code, until_edited

MLA_HOST = "csrc/py_itfs_cu/asm_mla.cu"

_FUNCTION = re.compile(r"\bmla_decode_stage1_asm_fwd ?\(([^{;]*)\{(.*)")
_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|[(){};]|[^"(){};]+')
_ASSIGNMENT = re.compile(r"(?:[\w:*]+ )*([\w.]+) ?= ?([^=].*)")
_LOOKUP = re.compile(r"get_heuristic_kernel_mla ?\((.*)\)")
_FAILURE = re.compile(r"\w+_CHECK ?\( ?false ?,(.*)")
_SPELLINGS = (  # from C++ to Python
    (r"\((?:unsigned )?int\)|(?:->|\.)data_ptr\(\)|\.value\(\)", ""),
    (r"\.has_value\(\)", " != nullptr"),
    (r"^([^?]*)\?([^:]*):(.*)", r"(\2) if (\1) else (\3)"),
    (r"&&", " and "),
    (r"\|\|", " or "),
    (r"!(?!=)", " not "),
    (r"/", "//"),
)
# Names, numbers, words in quotes and operators. A call, an attribute or a power does not match.
_PLAIN = re.compile(r"""(?:(?:and|or|not|if|else)\b|\w++(?! *\()|"\w*"|\*(?!\*)|[ ()=!<>+\-/%](?<!<<))*""")
_CONSTANTS = {"true": True, "false": False, "nullptr": None}
# The columns of the table, by the places of the lookup's arguments.
_COLUMNS = {"qType": 0, "kvType": 1, "Gqa": 2, "ps": 3, "prefill": 4, "causal": 5, "qSeqLen": 6, "lse": 9, "cprr": 10}


class Unreadable(Exception):
    """What the host does for this call depends on C++ that is not known here."""


class Refused(Exception):
    """The host raises an error for this call."""


class MlaCall(NamedTuple):
    """The variables of `mla_decode_stage1_asm_fwd` that describe a call, under their own names."""

    arch_id: str
    q_type: str
    kv_type: str
    gqa_ratio: int
    max_seqlen_q: int
    page_size: int
    kv_split: int
    persistent: bool
    causal: bool
    lse: bool  # the caller asks for LSE
    g_kv_indptr: bool  # the keys are dealt round-robin to several GPUs


class MlaLaunch(NamedTuple):
    """What the host makes of a call."""

    rows_per_workgroup: int  # sub_Q. A row is one head of one query token.
    mqa: int  # s_MQA
    out_16_nosplit: int
    passes_o: bool  # ptr_RP is not null


@dataclass
class _Branch:
    condition: str
    then: list["_Statement"]
    otherwise: list["_Statement"] = field(default_factory=list)


_Statement = str | _Branch


def follow(path: Path, call: MlaCall) -> tuple[dict[str, str], MlaLaunch]:
    """The cells of the row that the host looks up, by column, and how it launches that row's object."""
    parameters, statements = _read(path)
    given: dict[str, object] = {**call._asdict(), **_CONSTANTS, "output": True}
    given |= {name: given[name] or None for name in ("lse", "g_kv_indptr")}
    if "causal" not in parameters:
        if not call.causal:
            raise Refused("this checkout's MLA is always causal")
        del given["causal"]  # Here it is the name of a local.
    run = _Run(given)
    run.follow(statements)
    try:
        numbers = [run.values[name] for name in ("sub_Q", "args.s_MQA", "args.out_16_nosplit")]
    except KeyError as error:
        raise Unreadable(f"its {error.args[0]} could not be worked out") from None
    if not run.cells or not all(isinstance(number, int) for number in numbers):
        raise Unreadable("the row that it looks up could not be worked out")
    rows, mqa, out_16_nosplit = (int(str(number)) for number in numbers)
    return run.cells, MlaLaunch(rows, mqa, out_16_nosplit, bool(run.values.get("args.ptr_RP")))


class _Run:
    """One call on its way through the statements."""

    def __init__(self, given: Mapping[str, object]) -> None:
        self._given = given
        self.values = dict(given)
        self.cells: dict[str, str] = {}

    def follow(self, statements: list[_Statement]) -> None:
        for statement in statements:
            if isinstance(statement, str):
                self._do(statement)
                continue
            try:
                holds = self._value(statement.condition)
            except Unreadable:
                for name in set(_assigned([statement])) - self._given.keys():
                    self.values.pop(name, None)
            else:
                self.follow(statement.then if holds else statement.otherwise)

    def _do(self, statement: str) -> None:
        if failure := _FAILURE.match(statement):
            raise Refused("".join(re.findall(r'"([^"]*)"', failure[1])).strip(": "))
        if lookup := _LOOKUP.search(statement):
            arguments = lookup[1].split(",")
            values = {column: self._value(arguments[at]) for column, at in _COLUMNS.items() if at < len(arguments)}
            self.cells = {column: str(int(x) if isinstance(x, bool) else x) for column, x in values.items()}
        elif (assignment := _ASSIGNMENT.fullmatch(statement)) and assignment[1] not in self._given:
            try:
                self.values[assignment[1]] = self._value(assignment[2])
            except Unreadable:
                self.values.pop(assignment[1], None)

    def _value(self, expression: str) -> object:
        code = _compiled(expression)
        if code is None:
            raise Unreadable(f"it has the expression {expression}")
        try:
            return eval(code, {"__builtins__": {}}, self.values)
        except (ArithmeticError, NameError, TypeError) as error:
            raise Unreadable(f"it has the expression {expression}") from error


@cache
def _compiled(expression: str) -> CodeType | None:
    for pattern, replacement in _SPELLINGS:
        expression = re.sub(pattern, replacement, expression)
    try:
        return compile(expression.strip(), MLA_HOST, "eval") if _PLAIN.fullmatch(expression) else None
    except SyntaxError:
        return None


def _assigned(statements: list[_Statement]) -> Iterator[str]:
    for statement in statements:
        if isinstance(statement, _Branch):
            yield from _assigned(statement.then + statement.otherwise)
        elif assignment := _ASSIGNMENT.fullmatch(statement):
            yield assignment[1]


@until_edited
def _read(path: Path) -> tuple[list[str], list[_Statement]]:
    """The words of the function's parameters, and its body."""
    code = re.sub(r"^#.*", "", bare_code(path), flags=re.MULTILINE).replace("\n", " ")
    function = _FUNCTION.search(code)
    if not function:
        raise Unreadable("it has no mla_decode_stage1_asm_fwd")
    tokens = [token.strip() for token in _TOKEN.findall("{" + function[2]) if token.strip()]
    try:
        return re.findall(r"\w+", function[1]), _statement(tokens[::-1])
    except IndexError:
        raise Unreadable("its brackets do not pair") from None


def _statement(tokens: list[str]) -> list[_Statement]:
    """Take one statement or block from the end of `tokens`, which are in reverse order."""
    if tokens[-1] == "{":
        tokens.pop()
        block = []
        while tokens[-1] != "}":
            block += _statement(tokens)
        tokens.pop()
        return block
    if tokens[-1] not in ("if", "for", "while", "switch"):
        return [_text_until(";", tokens)]
    keyword = tokens.pop()
    tokens.pop()
    heading = _text_until(")", tokens)
    branch = _Branch(heading if keyword == "if" else "a loop", _statement(tokens))
    if re.match(r"else\b", tokens[-1]):
        if rest := tokens.pop().removeprefix("else").strip():
            tokens.append(rest)
        branch.otherwise = _statement(tokens)
    return [branch]


def _text_until(end: str, tokens: list[str]) -> str:
    """Take tokens up to an `end` that is outside all brackets."""
    taken = []
    depth = 0
    while depth or tokens[-1] != end:
        taken.append(tokens.pop())
        depth += (taken[-1] in "({") - (taken[-1] in ")}")
    tokens.pop()
    return "".join(taken)
