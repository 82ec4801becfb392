"""TOML whose keys remember their lines. `tomllib` keeps none, so each key is renamed to carry its own."""

import re
import tomllib
from typing import Any, NamedTuple

from fmha_ref.problem.errors import BadInput

_TOKEN = re.compile(
    r"""
    \#.* | \"\"\"[\s\S]*?\"\"\" | '''[\s\S]*?'''
    | (?P<word> [\w-]+ | "(?:\\.|[^"\\\n])*" | '[^'\n]*' ) (?P<equals> [ \t]*= )?
    | \n
    """,
    re.VERBOSE,
)
_MARK = "@line "


class Entry(NamedTuple):
    key: str
    line: int
    value: Any  # a table is a Table, also inside a list


class Table(tuple[Entry, ...]):
    """Entries in the order of the file."""


def parse_toml(text: str) -> Table:
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # from a web page or a chat
    try:
        tomllib.loads(text + "\n")  # first as it is, for the user's own columns and for keys given twice
        return _with_lines(tomllib.loads(_marked(text)), text)
    except tomllib.TOMLDecodeError as error:
        raise BadInput(_explained(str(error), text)) from error
    except (RecursionError, ValueError) as error:
        raise BadInput("it nests too deeply, or holds too long a number") from error


def _marked(text: str) -> str:
    line = 1

    def mark(token: re.Match[str]) -> str:
        nonlocal line
        line += token[0].count("\n")
        if not token["equals"]:
            return token[0]
        word = token["word"] if token["word"][0] in "'\"" else f'"{token["word"]}"'
        return f"{word[:-1]}{_MARK}{line}{word[-1]} ="

    return _TOKEN.sub(mark, text)


def _with_lines(value: Any, text: str) -> Any:
    if isinstance(value, list):
        return [_with_lines(item, text) for item in value]
    if not isinstance(value, dict):
        return value
    entries = []
    for marked, inner in value.items():
        key, _, line = marked.rpartition(_MARK)
        key, number = (key, int(line)) if key and line.isdecimal() else (marked, _header_line(marked, text))
        entries.append(Entry(key, number, _with_lines(inner, text)))
    return Table(entries)


def _header_line(name: str, text: str) -> int:
    found = re.search(rf"(?m)(^[ \t]*|^[ \t]*\[[^\n\]]{{0,200}})\b{re.escape(name)}\b", text)
    return text.count("\n", 0, found.start()) + 1 if found else 1


def _explained(message: str, text: str) -> str:
    lines = text.rstrip().split("\n")
    place = re.search(r" \(at line (\d+), column \d+\)", message)
    number = min(int(place[1]), len(lines)) if place else len(lines)
    line, cause = lines[number - 1].strip(), message.partition(" (at ")[0].lower()
    if "overwrite" in cause:
        cause = "this key is given twice; several values go in one list"
    elif re.search("[\u2018\u2019\u201c\u201d]", line):
        cause += "; use plain quotes"
    elif re.search(r"[=\[,]\s*[A-Za-z]", line):
        cause += "; words go in quotes, and true and false are in lower case"
    return f"line {number}, {line[:80]!r}, is not TOML: {cause}"
