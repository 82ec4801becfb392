"""The rows of AITER's tables of paged kernels, and the record of the object that a call is sent to."""

import csv
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from fmha_ref.families.aiter.host_tables import UnreadableTable, csv_lines, place_of
from fmha_ref.families.aiter.paged.host_code import MlaLaunch
from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.plans.source_text import until_edited
from fmha_ref.families.tables import Line, read_table

Folder = Literal["pa", "mla", "mla_v4"]  # under hsa/ARCH
FOLDERS: tuple[Folder, ...] = ("pa", "mla", "mla_v4")
ARCHS = ("gfx942", "gfx950")

_OWN_TABLES = Path(__file__).with_name("tables")


@dataclass(frozen=True)
class Row:
    """One row of a table, with the names of its columns as AITER has them."""

    folder: Folder
    file: str
    symbol: str | None = None  # None if the object's only kernel is meant
    cells: tuple[tuple[str, str], ...] = ()
    place: str = field(default="", compare=False)  # the table and the line, for messages

    @classmethod
    def of(cls, folder: Folder, line: Line, place: str = "") -> "Row":
        """From all cells of a line."""
        cells = {name: str(cell) for name, cell in line.items()}
        file = cells.pop("co_name", "") or cells.pop("knl_file")
        symbol = cells.pop("knl_name", None)
        return cls(folder, file, symbol, tuple(cells.items()), place)

    def __getitem__(self, column: str) -> str:
        """Tables have gained columns over time. One that is missing is 0."""
        return dict(self.cells).get(column, "0")

    def has(self, cells: Mapping[str, object]) -> bool:
        """Whether it has these cells."""
        own = dict(self.cells)
        return all(own.get(column, "0") == str(cell) for column, cell in cells.items())

    def says(self, column: str) -> bool:
        """A column of flags."""
        return self[column] != "0"

    @property
    def has_page_scales(self) -> bool:
        """Whether an 8-bit cache has a scale for each page of a head, and not for each key."""
        return self["quant_type"] not in ("0", "2")  # 2 is QuantType.per_Token


class Merge(NamedTuple):
    """How the keys of a sequence are split, and the parts merged, unless the kernel is persistent."""

    splits: int
    keys_of_a_split: int  # mgc: the merge reads one part for so many keys, up to `splits`
    counts_pages: bool  # Before ROCm/aiter#3500 it took a sequence's pages for its keys.
    is_skipped: bool  # The kernel stores O itself, in bf16.


@dataclass(frozen=True, kw_only=True)
class PagedObject:
    """A code object, with what its host has decided for one call."""

    arch: str
    row: Row
    release: AiterRelease = field(compare=False)
    notes: tuple[str, ...] = field(default=(), compare=False)
    launch: MlaLaunch | None = None
    merge: Merge | None = None  # of MLA, unless it is persistent
    heads: int = 0  # of its workspaces. MLA's host may fold the others into the batch.
    most_splits: int = 0  # of a sequence on average, for persistent MLA. 0 is no limit.

    @property
    def name(self) -> str:
        """The object's file."""
        return self.row.file

    @property
    def path(self) -> str:
        """Where a checkout has it."""
        return f"hsa/{self.arch}/{self.row.folder}/{self.row.file}"

    @property
    def is_persistent(self) -> bool:
        """Whether it has a workgroup for each compute unit, and a list of work for each."""
        return self.row.says("ps")


def table_path(source: Path, arch: str, folder: Folder) -> Path:
    """Where a checkout has one of the tables."""
    return source / "hsa" / arch / folder / f"{folder}_asm.csv"


def rows_in(source: Path, arch: str, folder: Folder) -> tuple[Row, ...] | None:
    """The rows of a checkout's table. None if it lacks that table."""
    path = table_path(source, arch, folder)
    return _read(path) if path.is_file() else None


@until_edited
def _read(path: Path) -> tuple[Row, ...]:
    folder = next(each for each in FOLDERS if each == path.parent.name)
    try:
        lines = list(csv_lines(path, path.read_text(encoding="utf-8-sig")))
    except (UnicodeError, csv.Error) as error:
        raise UnreadableTable(f"cannot read the table {path}: {error}") from error
    return tuple(Row.of(folder, dict(cells), place_of(path, number)) for number, cells in lines)


@cache
def usual_rows(arch: str, folder: Folder, host: Literal["wheel", "latest"]) -> tuple[Row, ...]:
    """What stands in for a table if there is no checkout."""
    if folder == "mla_v4":
        only = {"qType": "fp8", "kvType": "fp8", "co_name": "mla_a8w8_qh64_qseqlen1_gqaratio64_nm.co"}
        return (Row.of(folder, only),) if (arch, host) == ("gfx950", "latest") else ()
    lines = read_table(_OWN_TABLES / f"{folder}.txt")
    lines = [line for line in lines if (line.pop("arch", arch), line.pop("host", host)) == (arch, host)]
    if folder == "mla":
        prefill = {"qType": "bf16", "kvType": "bf16", "prefill": 1}
        name = "mla_pfl_bf16_a16w16_causal_subQ{Gqa}_mqa{Gqa}.co"
        lines += [{**prefill, "Gqa": heads, "co_name": name} for heads in (16, 128)]
    return tuple(Row.of(folder, line | {"co_name": line["co_name"].format(**line)}) for line in lines)
