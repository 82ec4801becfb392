"""A grid file as a sequence of points. A table is the product of its keys, and a list is the union of its items.

Points are made from their index, so a grid of any size opens at once and a shard needs no other part of it.
"""

import bisect
import difflib
import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fmha_ref.backends.interface import kernel_of
from fmha_ref.files.plain_files import read_text
from fmha_ref.files.reading import reading
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.workflows.grids.point import DEFAULTS, KEYS, Point, read_value, recipe_of
from fmha_ref.workflows.grids.syntax import Entry, Table, parse_toml

FORMAT = "fmha-ref-grid/1"
SUITES = Path(__file__).parents[1] / "suites"
MAX_BYTES, MAX_POINTS, MAX_DEPTH = 2**20, 10**7, 8
_CHECKED_AT_ONCE = 2000  # points; a clash of keys among the rest is found when its point is reached
_ALIASES = {"causal": "mask", "softmax_scale": "scale", "head_dim": "hdim", "d": "hdim", "seqlen": "seqlen_q"}

Lined = dict[str, tuple[Any, int]]  # for each key, its value and its line


@dataclass(frozen=True)
class _Values:
    entry: Entry
    values: list[Any] | range

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def lines(self) -> dict[str, int]:
        return {self.entry.key: self.entry.line}

    def at(self, index: int) -> Lined:
        return {self.entry.key: (self.values[index], self.entry.line)}

    def __repr__(self) -> str:
        return f"{self.entry.key}={self.values}"


@dataclass(frozen=True)
class _Product:
    axes: "list[_Values | _Union]"  # the last varies fastest, and its keys win

    @cached_property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def at(self, index: int) -> Lined:
        point: Lined = {}
        for axis in reversed(self.axes):
            index, place = divmod(index, axis.size)
            point = axis.at(place) | point
        return point


@dataclass(frozen=True)
class _Union:
    tables: list[_Product]

    @cached_property
    def starts(self) -> list[int]:
        return [0, *itertools.accumulate(table.size for table in self.tables)]

    @property
    def size(self) -> int:
        return self.starts[-1]

    @property
    def lines(self) -> dict[str, int]:
        return {key: line for table in self.tables for axis in table.axes for key, line in axis.lines.items()}

    def at(self, index: int) -> Lined:
        which = bisect.bisect_right(self.starts, index) - 1
        return self.tables[which].at(index - self.starts[which])


class Grid:
    """`kernel` takes the place of the grid's own."""

    def __init__(self, text: str, kernel: str | None = None) -> None:
        table = parse_toml(text)
        for entry in table:
            if entry.key == "format" and entry.value != FORMAT:
                raise BadInput(f"line {entry.line}: format is {entry.value!r}, and this version reads {FORMAT}")
        if not (entries := Table(entry for entry in table if entry.key != "format")):
            raise BadInput(f"it has no keys. A grid takes {', '.join(KEYS)}")
        self._fixed = {"kernel": read_value("kernel", kernel)} if kernel else {}
        self._root = _product(entries, frozenset(self._fixed))
        if self._root.size > MAX_POINTS:
            raise BadInput(f"it has {self._root.size:,} cases, which would take days or more. The limit is 10 million")
        self.digest = hashlib.sha256(repr((self._root, self._fixed)).encode()).hexdigest()
        checked = {self._check(index)["kernel"]: index for index in sample(range(len(self)), _CHECKED_AT_ONCE)}
        for index in () if kernel else checked.values():
            self._check_kernel(index)

    def __len__(self) -> int:
        return self._root.size

    def __getitem__(self, index: int) -> Point:
        given = {key: value for key, (value, _) in self._root.at(range(len(self))[index]).items()}
        point = DEFAULTS | given | self._fixed
        return {key: point[key] for key in KEYS if key in point}

    def __iter__(self) -> Iterator[Point]:
        return (self[index] for index in range(len(self)))

    def _check(self, index: int) -> Point:
        point = self[index]
        if "kernel" not in point:
            raise BadInput('a case has no kernel: add a line such as kernel = "ck_tile:gfx942", or give --kernel')
        if cause := _clash(point):
            lined = self._root.at(index)
            others = {key: DEFAULTS | {k: v for k, v in point.items() if k != key} for key in lined}
            blamed = [key for key in lined if _clash(others[key]) != cause] or list(lined)
            places = ", ".join(f"{key} on line {lined[key][1]}" for key in blamed)
            raise BadInput(f"{places}: {cause}. Values that go together belong in a [[cases]] table of their own")
        return point

    def _check_kernel(self, index: int) -> None:
        """A family reads the values of its options only when it has a problem."""
        try:
            with suppress(NoKernel, NotModelled):
                kernel_of(recipe_of(self[index]))
        except BadInput as error:
            raise BadInput(f"line {self._root.at(index)['kernel'][1]}, kernel: {error}") from error


def load_grid(source: str | Path, kernel: str | None = None) -> Grid:
    """From a file, or by the name of a suite that ships with fmha-ref."""
    if kernel:
        read_value("kernel", kernel)  # a mistake here is not the file's
    path = suite_or_path(source, ".toml")
    with reading(path):
        return Grid(read_text(path, MAX_BYTES), kernel)


def suite_names() -> list[str]:
    return sorted(path.stem for path in SUITES.glob("*.toml"))


def suite_or_path(source: str | Path, suffix: str) -> Path:
    if Path(source).exists():
        return Path(source)
    if str(source) not in suite_names():
        raise BadInput(f"{source} is neither a file nor a shipped suite ({', '.join(suite_names())})")
    return SUITES / f"{source}{suffix}"


def sample(indices: Any, most: int) -> list[int]:
    """At random, since a stride could fall in step with an axis."""
    return sorted(random.Random(0).sample(indices, min(most, len(indices))))


def _clash(point: Point) -> str:
    try:
        recipe_of(point)
    except BadInput as error:
        return str(error)
    return ""


def _product(table: Table, ignored: frozenset[str], depth: int = 0) -> _Product:
    """A table's own keys hold for the tables inside it, unless one of those gives the key again."""
    axes = [_axis(entry._replace(key=entry.key.lower().replace("-", "_")), ignored, depth) for entry in table]
    own = [axis for axis in axes if isinstance(axis, _Values) and axis.entry.key not in ignored]
    inner = [axis for axis in axes if isinstance(axis, _Union)]
    for siblings in (own, inner):
        seen: dict[str, int] = {}
        for key, line in (item for axis in siblings for item in axis.lines.items()):
            if key in seen:
                raise BadInput(
                    f"line {line}: {key} is also set on line {seen[key]}. Tables of different names multiply; "
                    "for one set of cases after another, head each with [[cases]]"
                )
            seen[key] = line
    for outer, union in itertools.product(own, inner):
        if outer.size > 1 and (again := union.lines.get(outer.entry.key)):
            raise BadInput(
                f"line {again}: {outer.entry.key} would repeat its cases for each value on line {outer.entry.line}. "
                "Move that list into the tables that use it"
            )
    return _Product([*own, *inner])


def _axis(entry: Entry, ignored: frozenset[str], depth: int) -> _Values | _Union:
    key, line, value = entry
    items = value if isinstance(value, list) else [value]
    if key not in KEYS:
        if items and all(isinstance(item, Table) for item in items) and depth < MAX_DEPTH:
            return _Union([_product(item, ignored, depth + 1) for item in items])
        near = _ALIASES.get(key) or next(iter(difflib.get_close_matches(key, KEYS, 1)), None)
        hint = f"Did you mean {near}?" if near else f"A grid takes {', '.join(KEYS)}."
        raise BadInput(f"line {line}: there is no key {key[:60]!r}. {hint}")
    try:
        if isinstance(value, Table):
            return _Values(entry, _range(key, {part.key: part.value for part in value}))
        if not items:
            raise BadInput("the list is empty, so there would be no case")
        one_window = key == "window" and not isinstance(items[0], list)
        return _Values(entry, [read_value(key, item) for item in ([value] if one_window else items)])
    except BadInput as error:
        raise BadInput(f"line {line}, {key}: {error}") from error


def _range(key: str, parts: dict[str, Any]) -> range:
    parts = {"step": 1} | parts
    if parts.keys() != {"from", "to", "step"} or any(type(n) is not int for n in parts.values()):
        raise BadInput("a range is written {from = 1, to = 300, step = 7}, in whole numbers")
    first, last = read_value(key, parts["from"]), read_value(key, parts["to"])
    if type(first) is not int or parts["step"] < 1 or not 0 <= (last - first) // parts["step"] < MAX_POINTS:
        raise BadInput(f"a range runs upwards through at most {MAX_POINTS:,} whole numbers")
    return range(first, last + 1, parts["step"])
