"""Reads the tables in which a family lists upstream's kernels.

A table is a text file with a header and aligned columns. A cell is a number, sizes such as `32x32x16`, `true`, `false`,
`-` for nothing, or a word. A line with `a+b` in a cell stands for one line with a and one with b.
"""

import re
from dataclasses import fields
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

RecordT = TypeVar("RecordT", bound="DataclassInstance")
Line = dict[str, Any]  # the cells, by the names in the header

_KEYWORDS = {"true": True, "false": False, "-": ""}


def read_table(path: Path) -> list[Line]:
    """The table's lines, with every `+` written out."""
    text = path.read_text(encoding="utf-8")
    header, *lines = (line.split() for line in text.splitlines() if line.strip() and not line.startswith("#"))
    found = []
    for line in lines:
        choices = [map(_value, cell.split("+")) for cell in line]
        found += [dict(zip(header, cells, strict=True)) for cells in product(*choices)]
    return found


def record_from(kind: type[RecordT], line: Line, **others: object) -> RecordT:
    """A dataclass, filled in from the columns that have the names of its fields."""
    return kind(**{field.name: line[field.name] for field in fields(kind) if field.name in line}, **others)


def _value(cell: str) -> object:
    if re.fullmatch(r"-?\d+", cell):
        return int(cell)
    if re.fullmatch(r"\d+(x\d+)+", cell):
        return tuple(map(int, cell.split("x")))
    return _KEYWORDS.get(cell, cell)
