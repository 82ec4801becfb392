"""Reads a checkout's files: once for each edit, and without their comments."""

import ast
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from fmha_ref.problem.errors import BadInput

T = TypeVar("T")

_CPP_STRING_OR_COMMENT = re.compile(r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|//[^\n]*|/\*.*?\*/""", re.DOTALL)


def until_edited(read: Callable[[Path], T]) -> Callable[[Path], T]:
    """Keep what a function makes of a file for as long as that file stays the same."""

    @functools.lru_cache(maxsize=8192)
    def of_version(path: Path, version: tuple[int, int, int]) -> T:
        return read(path)

    @functools.wraps(read)
    def cached(path: Path) -> T:
        try:
            status = path.stat()
            return of_version(path, (status.st_ino, status.st_size, status.st_ctime_ns))
        except OSError as error:
            raise BadInput(f"cannot read {path}: {error.strerror}") from error

    return cached


def bare_cpp(text: str) -> str:
    """C++ without comments, indentation or empty lines."""
    lines = _CPP_STRING_OR_COMMENT.sub(lambda found: found[1] or " ", text).splitlines()
    return "\n".join(filter(None, (" ".join(line.split()) for line in lines)))


def bare_python(text: str) -> str:
    """Python without comments or docstrings, in one standard form. What does not parse stays as it is."""
    try:
        module = ast.parse(text)
    except (SyntaxError, ValueError):
        return text
    for node in ast.walk(module):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            node.body[0] = ast.Pass()
    return ast.unparse(module)


@until_edited
def bare_code(path: Path) -> str:
    """A source file's text, in a form that no change of its comments alters."""
    text = path.read_text("utf-8-sig", "replace")
    if path.suffix == ".py":
        return bare_python(text)
    return bare_cpp(re.sub("#.*", "", text) if path.name == "CMakeLists.txt" else text)
