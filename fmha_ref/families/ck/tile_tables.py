"""Reads a release's tile tables. tables/README.md explains their columns."""

import functools
from itertools import product
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from fmha_ref.families.ck.conditions import Conditions, parse_conditions
from fmha_ref.families.ck.instances import BackwardTile, ForwardTile
from fmha_ref.families.ck.releases import RELEASES, CkRelease
from fmha_ref.families.ck.table_changes import TableChange
from fmha_ref.families.tables import Line, read_table, record_from
from fmha_ref.problem.problem import DType

_TABLES = Path(__file__).parent / "tables"

TileT = TypeVar("TileT", ForwardTile, BackwardTile)


class Row(NamedTuple, Generic[TileT]):
    """One tile in one pipeline, and when the dispatcher takes it."""

    tile: TileT
    needs: Conditions  # the features for which it is generated
    tuned_for: Conditions  # the calls for which the dispatcher prefers this tile
    requires: Conditions = ()  # what a forward pipeline itself cannot do without
    pads: tuple[str, ...] = ()  # a forward's pad variants, in the order in which they are tried


ForwardRow = Row[ForwardTile]
BackwardRow = Row[BackwardTile]


@functools.cache
def table_names(release: CkRelease, direction: str) -> tuple[str, ...]:
    """The branches of a pass's dispatcher, in the order in which it tests them: the longest prefix first."""
    names = {line["table"] for line in _read(release, f"{direction}_tiles")}
    return tuple(sorted(names, key=len, reverse=True))


@functools.cache
def forward_pipelines() -> tuple[str, ...]:
    """The forward pipelines that any release has."""
    lines = [line for release in RELEASES.values() for line in _read(release, "forward_variants")]
    return tuple(dict.fromkeys(line["pipeline"] for line in lines))


@functools.cache
def forward_rows(
    release: CkRelease, table: str, dtype: DType, splits: int = 0, paged: str = ""
) -> tuple[ForwardRow, ...]:
    """The rows of one branch and type, in the dispatcher's order. `splits` and `paged` are as in `ForwardTile`."""
    if paged and not splits:
        tiles = [line for line in _read(release, "paged_tiles") if line["paged"] == paged]
    else:
        tiles = _read(release, "split_tiles" if splits else "forward_tiles")
    tiles = [line for line in tiles if line["table"] == table and line["dtype"] == dtype]
    rows = []
    for line, variant in product(tiles, _read(release, "forward_variants")):
        if line["variants"] == variant["set"]:
            tile = record_from(ForwardTile, line | variant | {"paged": paged}, release=release, splits=splits)
            needs = parse_conditions(line["needs"]) + parse_conditions(variant["needs"])
            pads = tuple(variant["pads"].split("/"))
            rows.append(Row(tile, needs, parse_conditions(line["when"]), parse_conditions(variant["when"]), pads))
    return tuple(rows)


@functools.cache
def backward_rows(release: CkRelease, table: str) -> tuple[BackwardRow, ...]:
    """The rows of one branch, in the dispatcher's order. fp16 and bf16 have the same."""
    rows = []
    for line in _read(release, "backward_tiles"):
        if line["table"] == table:
            tile = record_from(BackwardTile, line, release=release)
            rows.append(Row(tile, parse_conditions(line["needs"]), parse_conditions(line["when"])))
    return tuple(rows)


def has_paged_tiles(release: CkRelease) -> bool:
    """Whether the release's fmha_fwd_pagedkv and fmha_batch_prefill were read."""
    return (_TABLES / release.tables / "paged_tiles.txt").exists()


def receipt_lines(release: CkRelease) -> list[Line]:
    """The release's lines of receipts.txt."""
    return _lines(_TABLES / "receipts.txt", release.table_changes)


def _read(release: CkRelease, name: str) -> list[Line]:
    return _lines(_TABLES / release.tables / f"{name}.txt", release.table_changes)


@functools.cache
def _lines(path: Path, changes: TableChange) -> list[Line]:
    """The lines of a table that a generator with these changes has."""
    return [line for line in _whole_table(path) if _has(changes, line.get("changes", ""))]


_whole_table = functools.cache(read_table)


@functools.cache
def _has(changes: TableChange, cell: str) -> bool:
    return all((TableChange[each.fact.upper()] in changes) != (each.operator == "!") for each in parse_conditions(cell))
