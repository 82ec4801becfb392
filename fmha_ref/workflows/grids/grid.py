"""A grid file as a sequence of points. A table is the product of its keys, and a list of tables is their union.

Points are made from their index, so a grid of any size opens at once and a shard needs no other part of it. A message
names a key by its path in the file, as in `cases[0].hdim`.
"""

import bisect
import difflib
import hashlib
import itertools
import math
import random
import tomllib
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from fmha_ref.backends.cost import float64_seconds, input_seconds, model_seconds
from fmha_ref.backends.interface import kernel_of
from fmha_ref.files.plain_files import check_format, errors_about, read_text, reading
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.workflows.grids.point import KEYS, Point, read_value, recipe_of, with_defaults
from fmha_ref.workflows.timing import WORTH_TIMING, model_pace, walk_seconds

FORMAT = "fmha-ref-grid/1"
SUITES = Path(__file__).parents[1] / "suites"
MAX_BYTES = 2**20
MAX_POINTS = 10**7
MAX_DEPTH = 8
_CHECKED_AT_ONCE = 2000  # points; a clash of keys among the rest is found when its point is reached
_TIMED_POINTS = 100
_WALKED_POINTS = 16
_SECONDS_A_CASE = 0.02  # inputs, layout and the memory report of the smallest problem
_EMULATOR_SLOWDOWN = 100  # against the model, to an order of magnitude
_LISTS_IN_A_VALUE = {"window": 1, "block_table": 2}
_ALIASES = {"causal": "mask", "softmax_scale": "scale", "head_dim": "hdim", "d": "hdim", "seqlen": "seqlen_q"}


class _Setting(NamedTuple):
    value: object
    path: str


# Stored sweep results hold a digest of the reprs of these three classes. If one changes, old sweeps cannot resume.
@dataclass(frozen=True)
class _Values:
    key: str
    path: str
    values: Sequence[object]

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def paths(self) -> dict[str, str]:
        return {self.key: self.path}

    def at(self, index: int) -> dict[str, _Setting]:
        return {self.key: _Setting(self.values[index], self.path)}

    def __repr__(self) -> str:
        return f"{self.key}={self.values}"


@dataclass(frozen=True)
class _Product:
    axes: "list[_Values | _Union]"  # the last varies fastest, and its keys win

    @cached_property
    def size(self) -> int:
        return math.prod(axis.size for axis in self.axes)

    def at(self, index: int) -> dict[str, _Setting]:
        point: dict[str, _Setting] = {}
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
    def paths(self) -> dict[str, str]:
        return {key: path for table in self.tables for axis in table.axes for key, path in axis.paths.items()}

    def at(self, index: int) -> dict[str, _Setting]:
        which = bisect.bisect_right(self.starts, index) - 1
        return self.tables[which].at(index - self.starts[which])


class Grid:
    """The points that a grid's text describes. `kernel`, if given, replaces the kernel of every point."""

    def __init__(self, text: str, kernel: str | None = None) -> None:
        self._overrides = {"kernel": read_value("kernel", kernel)} if kernel else {}
        try:
            self._root = _product(_top_table(text), "", self._overrides, depth=0)
        except RecursionError as error:
            raise BadInput("it nests too deeply") from error
        if self._root.size > MAX_POINTS:
            raise BadInput(f"it has {self._root.size:,} cases, which would take days or more. The limit is 10 million")
        self.digest = hashlib.sha256(repr((self._root, self._overrides)).encode()).hexdigest()

        index_by_kernel = {}
        for index in _sample(range(len(self)), _CHECKED_AT_ONCE):
            index_by_kernel[self._checked_point(index)["kernel"]] = index
        if not kernel:
            # A family reads the values of its options only when it is given a problem.
            for index in index_by_kernel.values():
                with errors_about(self._root.at(index)["kernel"].path), suppress(NoKernel, NotModelled):
                    kernel_of(recipe_of(self[index]))

    def __len__(self) -> int:
        return self._root.size

    def __getitem__(self, index: int) -> Point:
        chosen = self._root.at(range(len(self))[index])
        point = with_defaults({key: setting.value for key, setting in chosen.items()} | self._overrides)
        return {key: point[key] for key in KEYS if key in point}

    def __iter__(self) -> Iterator[Point]:
        return (self[index] for index in range(len(self)))

    def core_seconds(self, indices: Sequence[int], backend: str = "model", values: bool = True) -> float:
        """The seconds that these points take on one core, from a sample. Without `values`, they are only walked."""
        chosen = _sample(indices, _TIMED_POINTS if values else _WALKED_POINTS)
        seconds = _SECONDS_A_CASE * len(chosen)
        of_model = []
        for index in chosen:
            recipe = recipe_of(self[index])
            with suppress(NoKernel, NotModelled):  # such a case is skipped before its inputs are made
                kernel = kernel_of(recipe)
                if not values:
                    seconds += walk_seconds(recipe, kernel, _SECONDS_A_CASE)
                    continue
                seconds += input_seconds(recipe) + (float64_seconds(recipe) if backend == "float64" else 0)
                of_model.append((model_seconds(recipe, kernel), recipe))
        scale = len(indices) / max(len(chosen), 1)
        pace: float = _EMULATOR_SLOWDOWN if backend == "emulator" else 1
        model = sum(each for each, _ in of_model)
        if backend == "model" and model * scale > WORTH_TIMING:
            largest, costliest = max(of_model, key=lambda each: each[0])
            if largest > _SECONDS_A_CASE:  # or the time is not the model's
                pace = model_pace(costliest, model * scale)
        return (seconds + pace * model) * scale

    def _checked_point(self, index: int) -> Point:
        """If the point is no valid problem, blame the keys without which the error would be another."""
        point = self[index]
        if "kernel" not in point:
            raise BadInput('a case has no kernel: add a line such as kernel = "ck_tile:gfx942", or give --kernel')
        error = _error_of(point)
        if not error:
            return point
        paths = {key: setting.path for key, setting in self._root.at(index).items()}
        blamed = []
        for key, path in paths.items():
            others = {other: value for other, value in point.items() if other != key}
            if _error_of(with_defaults(others)) != error:
                blamed.append(path)
        raise BadInput(
            f"{', '.join(blamed or paths.values())}: {error}. "
            "Values that go together belong in a [[cases]] table of their own"
        )


def load_grid(source: str | Path, kernel: str | None = None) -> Grid:
    """Read a grid from a file, or by the name of a suite that ships with fmha-ref."""
    if kernel:
        read_value("kernel", kernel)  # so that a mistake in it is not blamed on the file
    path = suite_or_path(source, ".toml")
    with reading(path):
        return Grid(read_text(path, MAX_BYTES), kernel)


def suite_names() -> list[str]:
    """The suites that ship with fmha-ref."""
    return sorted(path.stem for path in SUITES.glob("*.toml"))


def suite_or_path(source: str | Path, suffix: str) -> Path:
    """`source` if such a path exists, and otherwise the file of that suite which has this suffix."""
    if Path(source).exists():
        return Path(source)
    if str(source) not in suite_names():
        raise BadInput(f"{source} does not exist, and is not a shipped suite ({', '.join(suite_names())})")
    return SUITES / f"{source}{suffix}"


def _sample(indices: Sequence[int], most: int) -> list[int]:
    """Up to `most` of the indices. They are drawn with a fixed seed, since a stride could fall in step with an axis."""
    return sorted(random.Random(0).sample(indices, min(most, len(indices))))


def _error_of(point: Point) -> str:
    try:
        recipe_of(point)
    except BadInput as error:
        return str(error)
    return ""


def _top_table(text: str) -> dict[str, object]:
    try:
        # No-break spaces come with text that was copied from a web page or a chat.
        table = tomllib.loads(text.replace("\N{NO-BREAK SPACE}", " ") + "\n")
    except ValueError as error:
        raise BadInput(
            f"it is not TOML: {error}. Put words in straight quotes, write true and false in lower case, "
            "and give a key only once, with a list if it has several values"
        ) from error
    check_format(table.pop("format", FORMAT), FORMAT)
    if not table:
        raise BadInput(f"it has no keys. A grid takes {', '.join(KEYS)}")
    return table


def _product(table: dict[str, object], prefix: str, overridden: Collection[str], depth: int) -> _Product:
    """A table's own keys hold for the tables inside it, unless one of those gives the key again."""
    own: list[_Values] = []
    inner: list[_Union] = []
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        path = prefix + written[:60]
        if key in KEYS:
            with errors_about(path):
                values = _values(key, value)
            if key not in overridden:
                own.append(_Values(key, path, values))
            continue
        items = value if isinstance(value, list) else [value]
        tables = [item for item in items if isinstance(item, dict)]
        if not tables or len(tables) < len(items) or depth >= MAX_DEPTH:
            near = _ALIASES.get(key) or next(iter(difflib.get_close_matches(key, KEYS, 1)), None)
            advice = f"Did you mean {near}?" if near else f"A grid takes {', '.join(KEYS)}."
            raise BadInput(f"{path}: there is no such key. {advice}")
        products = []
        for number, item in enumerate(tables):
            inner_prefix = f"{path}[{number}]." if isinstance(value, list) else f"{path}."
            products.append(_product(item, inner_prefix, overridden, depth + 1))
        inner.append(_Union(products))

    _check_distinct(own)
    _check_distinct(inner)
    for outer, union in itertools.product(own, inner):
        if outer.size > 1 and outer.key in union.paths:
            raise BadInput(
                f"{union.paths[outer.key]} would repeat its cases for each value of {outer.path}. "
                "Move that list into the tables that use it"
            )
    return _Product([*own, *inner])


def _check_distinct(axes: Sequence[_Values | _Union]) -> None:
    seen: dict[str, str] = {}
    for axis in axes:
        for key, path in axis.paths.items():
            if key in seen:
                raise BadInput(
                    f"{seen[key]} and {path} both set {key}. Tables of different names multiply; "
                    "for one set of cases after another, head each with [[cases]]"
                )
            seen[key] = path


def _values(key: str, value: object) -> Sequence[object]:
    if isinstance(value, dict):
        return _range(key, {"step": 1} | value)
    if value == []:
        raise BadInput("the list is empty, so there would be no case")
    if not isinstance(value, list) or _depth(value) <= _LISTS_IN_A_VALUE.get(key, 0):
        return [read_value(key, value)]
    return [read_value(key, item) for item in value]


def _depth(value: object) -> int:
    """How many lists lie around its first item."""
    return 1 + _depth(value[0] if value else None) if isinstance(value, list) else 0


def _range(key: str, parts: dict[str, int]) -> range:
    if parts.keys() != {"from", "to", "step"} or any(type(n) is not int for n in parts.values()):
        raise BadInput("a range is written {from = 1, to = 300, step = 7}, in whole numbers")
    first, last, step = parts["from"], parts["to"], parts["step"]
    are_whole = [type(read_value(key, end)) is int for end in (first, last)]
    if not all(are_whole) or step < 1 or not 0 <= (last - first) // step < MAX_POINTS:
        raise BadInput(f"a range runs upwards through at most {MAX_POINTS:,} whole numbers")
    return range(first, last + 1, step)
