"""Text for a terminal. A file's name, or a name inside a file, may hold any character."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol


class _Printer(Protocol):
    def text(self, text: str) -> None: ...


class ShownAsText:
    """For a report: at the end of a notebook's cell it shows as `print` would show it."""

    def _repr_pretty_(self, printer: _Printer, cycle: bool) -> None:
        printer.text(printable(str(self)))


def printable(text: str) -> str:
    """The text, with each character that a terminal would obey or hide written out, as in `\\x1b`."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def first_of(names: Sequence[str], most: int) -> str:
    """The first few names, and how many others there are: `q, k and 3 more`."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def shortened(value: object, most: int = 60) -> str:
    """A value as text, cut off if it is long."""
    text = str(value)
    return text if len(text) <= most else text[: most - 3] + "..."


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """A table's lines, with its columns lined up."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shell_line(*words: str | Path) -> str:
    """A command line that gives these words when it is pasted into a shell."""
    return " ".join(_quoted(word) for word in words)


def _quoted(word: str | Path) -> str:
    text = str(word)
    if isinstance(word, Path) and text.startswith("-"):
        text = f"./{text}"  # or it would be taken for a flag
    if text.isprintable():
        return shlex.quote(text)
    spelled = (chr(byte) if chr(byte).isalnum() and byte < 128 else f"\\x{byte:02x}" for byte in os.fsencode(text))
    return f"$'{''.join(spelled)}'"
