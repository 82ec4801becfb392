"""Reads the tables in which AITER's host looks a call up, and finds the object to load, its symbol and its tile.

They are .csv files beside the objects. Before version 0.1.8 they were C++ templates in a codegen.py.
"""

import csv
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.host_arguments import V3_CASTS
from fmha_ref.problem.errors import BadInput, DoesNotBuild

MaskKind = Literal["none", "top_left", "bottom_right", "window"]

# By a table's name, its path under hsa/ARCH.
TABLES = {
    "forward": "fmha_v3_fwd/fmha_fwd.csv",
    "dot_do_o": "fmha_v3_bwd/fmha_bwd_odo.csv",
    "dq_dk_dv": "fmha_v3_bwd/fmha_bwd_dqdkdv.csv",
    "dq_convert": "fmha_v3_bwd/fmha_bwd_dq_convert.csv",
    "dq_shuffle": "fmha_v3_bwd/fmha_bwd_dq_shuffle.csv",
    "bf16": "fmha_fwd_bf16/fmha_fwd_bf16.csv",
    "bf16_varlen": "fmha_fwd_bf16_varlen/fmha_fwd_bf16_varlen.csv",
    "mxfp8": "fmha_fwd_mxfp8/fmha_fwd_mxfp8.csv",
}
_GFX1250_FORWARDS = ("bf16", "bf16_varlen", "mxfp8")  # Their rows have no tile, and a mask of 1 is bottom_right.
_MASKS: dict[int, MaskKind] = {0: "none", 1: "top_left", 2: "bottom_right", 3: "window"}
_CASTS: dict[int, Rounding | None] = {**{number: Rounding(name) for number, name in V3_CASTS.items()}, 3: None}
_FLAGS = {0: False, 1: True}
_DTYPES = {"fp8bf16": "fp8", "mxfp8bf16": "mxfp8"}
_COMMENT = re.compile(r"/\*.*?(\*/|\Z)|(#|//|(^|(?<=[ \t]));)[^\n]*", re.DOTALL | re.MULTILINE)
_TEMPLATE = re.compile(r"template<> struct Fmha[FB]wdV3(Name|Buf|Ts)<\w+<(.*?)>>(.*)")


class UnreadableTable(BadInput, DoesNotBuild):
    """AITER's own build would fail on it too."""


@dataclass(frozen=True, kw_only=True)
class Row:
    """One row of a table. A column that the table lacks has its default."""

    # The calls that it takes.
    dtype: str
    hdim_q: int
    hdim_v: int
    mask: MaskKind
    group: bool
    cast: Rounding | None  # None takes any how_v3_bf16_cvt
    atomic_bits: int
    pads_lengths: bool  # pssk
    pads_hdim: bool  # pddv
    # What it launches.
    file: str  # under hsa/ARCH
    symbol: str
    tile: int | None  # query rows; for dq_dk_dv, keys
    place: str = field(compare=False)  # the table and the line, for messages


def table_path(hsa: Path, arch: str, table: str) -> Path | None:
    """The file that holds one of `TABLES`, if the checkout has it."""
    path = hsa / arch / TABLES[table]
    if path.exists():
        return path
    generator = path.with_name("codegen.py")
    return generator if table in ("forward", "dq_dk_dv") and generator.exists() else None


def rows_of(hsa: Path, arch: str, table: str) -> tuple[Row, ...] | None:
    """The rows of one of `TABLES`, in their order. None if the checkout lacks it, as a partial one may."""
    path = table_path(hsa, arch, table)
    if path is None:
        return None
    try:
        return _parse(path, table, path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError, csv.Error) as error:
        raise UnreadableTable(f"cannot read the table {path}: {error}") from error


def rows_unlike_their_twins(hsa: Path, arch: str) -> list[str]:
    """A codegen.py has each forward twice, with LSE and without. One object serves both, so they should agree."""
    path = table_path(hsa, arch, "forward")
    if path is None or path.suffix == ".csv":
        return []
    twins: dict[Row, Row] = {}
    places = []
    for number, cells in _template_lines(path.read_text("utf-8-sig"), "forward"):
        row = _row("forward", cells, place_of(path, number))
        if twins.setdefault(replace(row, file="", symbol="", tile=None), row) != row:
            places.append(row.place)
    return places


def place_of(path: Path, number: int) -> str:
    """A line of a table, as messages name it."""
    return f"{'/'.join(path.parts[-4:])}:{number}"


@lru_cache(maxsize=64)
def _parse(path: Path, table: str, text: str) -> tuple[Row, ...]:
    lines = csv_lines(path, text) if path.suffix == ".csv" else _template_lines(text, table)
    rows = []
    for number, cells in lines:
        try:
            row = _row(table, cells, place_of(path, number))
        except ValueError as error:
            raise UnreadableTable(f"cannot read the table {path}: in line {number}, {error}") from None
        if cells.get("lse") != "0":  # fmha-ref always asks for LSE
            rows.append(row)
    return tuple(rows)


def csv_lines(path: Path, text: str) -> Iterator[tuple[int, Mapping[str, str]]]:
    """Each row's line number and cells. AITER's generator drops comments in the styles of C, Python and assembly."""
    bare = _COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)
    lines = [(number, line) for number, line in enumerate(bare.splitlines(), 1) if line.strip(" \t,")]
    rows = [(number, [cell.strip() for cell in next(csv.reader([line]))]) for number, line in lines]
    if not rows or {"co_name", "knl_file"}.isdisjoint(rows[0][1]):
        raise UnreadableTable(
            f"cannot read the table {path}: its first line must name the columns, with commas between them"
        )
    _, header = rows[0]
    for number, cells in rows[1:]:
        if len(cells) != len(header):
            counts = f"line {number} has {len(cells)} cells, and the header has {len(header)}"
            raise UnreadableTable(f"cannot read the table {path}: {counts}")
        yield number, dict(zip(header, cells, strict=True))


def _template_lines(text: str, table: str) -> Iterator[tuple[int, Mapping[str, str]]]:
    """The same from a codegen.py, which has one template each for the symbol, the file and the tile."""
    found: dict[tuple[str, ...], dict[str, str]] = {}
    numbers: dict[tuple[str, ...], int] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if template := _TEMPLATE.match(line.strip()):
            kind, traits, body = template.groups()
            key = tuple(traits.replace("true", "1").replace("false", "0").replace(" ", "").split(","))
            numbers[key] = number if kind == "Buf" else numbers.get(key, number)
            cells = found.setdefault(key, {})
            cells |= dict(re.findall(r"(ts_\w+) = (\w+)", body))
            name = re.search(r'= (?:"|mi300_or_mi308\()?([\w.]+)', body)
            if name and kind == "Name":
                cells["knl_name"] = f"_ZN5aiter{len(name[1])}{name[1]}E"  # as the host mangles it
            elif name and kind == "Buf":  # Version 0.1.8 embeds the object, under its file's stem.
                cells["co_name"] = name[1].removesuffix(".co") + ".co"
    for key, cells in found.items():
        traits = _forward_traits(key) if table == "forward" else _backward_traits(key)
        yield numbers[key], cells | traits | {"dtype": traits["dtype"][-4:].lower(), "ts": cells.get("ts_kv", "")}


def _forward_traits(key: tuple[str, ...]) -> dict[str, str]:
    names = ("dtype", "hdim_q", "mask", "pads_seq", "pads_dim", "lse", "arch", "bf16_cvt", "mode")
    traits = {"bf16_cvt": "1", "mode": "0", "hdim_v": "128"} | dict(zip(names, key, strict=False))
    return traits | {"mask": "2" if traits.get("mask") == "1" else traits.get("mask", "")}


def _backward_traits(key: tuple[str, ...]) -> dict[str, str]:
    values = [value for value in key if not value.startswith("GPUArch")]
    if len(values) < 2 or not values[1].isdigit():  # At first there was one head dim.
        values.insert(0, values[0])
    names = ("hdim_q", "hdim_v", "dtype", "mask", "atomic32", "bf16_cvt", "pssk", "pddv", "mode")
    traits = {"dtype": "", "mode": "0"} | dict(zip(names, values, strict=False))
    return traits | {"mask": {"2": "3", "3": "2"}.get(traits.get("mask", ""), traits.get("mask", ""))}


def _row(table: str, cells: Mapping[str, str], place: str) -> Row:
    """Raises ValueError for a cell that is missing, or that AITER's host would not know."""

    def text(column: str) -> str:
        if not cells.get(column):
            raise ValueError(f"there is no {column}")
        return cells[column]

    def number(column: str, allowed: Mapping[int, object] | None = None, default: int | None = None) -> int:
        if default is not None and column not in cells:
            return default
        cell = text(column)
        if not cell.isdecimal() or (int(cell) not in allowed if allowed else not 0 < int(cell) <= 2**16):
            choices = f"one of {', '.join(map(str, allowed))}" if allowed else "a number from 1 to 65536"
            raise ValueError(f"{column} is {cell!r}, and must be {choices}")
        return int(cell)

    is_gfx1250_forward = table in _GFX1250_FORWARDS
    mask = _MASKS[number("mask", _MASKS)]
    return Row(
        dtype=_DTYPES.get(text("dtype"), text("dtype")),
        hdim_q=number("hdim_q"),
        hdim_v=number("hdim_v"),
        mask="bottom_right" if is_gfx1250_forward and mask == "top_left" else mask,
        group=_FLAGS[number("mode", _FLAGS, default=int(table == "bf16_varlen"))],
        cast=_CASTS[number("bf16_cvt", _CASTS, default=3)],
        atomic_bits=32 if number("atomic32", _FLAGS, default=1) else 16,
        pads_lengths=_FLAGS[number("pssk", _FLAGS, default=1)],
        pads_hdim=_FLAGS[number("pddv", _FLAGS, default=0)],
        file=f"{TABLES[table].partition('/')[0]}/{text('co_name')}",
        symbol=text("knl_name"),
        tile=None if is_gfx1250_forward else number("ts_qo" if table == "forward" else "ts"),
        place=place,
    )
