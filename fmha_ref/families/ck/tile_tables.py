"""The rows of the files under tables/: a header, then columns between spaces; `a+b` in a cell lists values."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

from fmha_ref.families.ck.conditions import Conditions, parse_conditions
from fmha_ref.families.ck.releases import RELEASES, CkRelease


class Row(NamedTuple):
    """One tile in one pipeline."""

    fields: dict[str, Any]  # of the instance record
    needs: Conditions  # for which features it is generated
    tuned_for: Conditions  # when the dispatcher prefers this tile
    when: Conditions = ()  # what the pipeline itself cannot do without
    pads: tuple[str, ...] = ()


@functools.cache
def _read(folder: str, name: str) -> list[dict[str, str]]:
    lines = (Path(__file__).parent / "tables" / folder / f"{name}.txt").read_text(encoding="utf-8").splitlines()
    header, *rows = (line.split() for line in lines if line.strip() and not line.startswith("#"))
    return [dict(zip(header, row, strict=True)) for row in rows]


def _select(release: CkRelease, name: str, **wanted: object) -> list[dict[str, str]]:
    return [
        row
        for row in _read(release.tables, name)
        if all(str(value) in row[key].split("+") for key, value in wanted.items())
    ]


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, text.split("x")))


def _named(names: str, values: Any) -> dict[str, Any]:
    return dict(zip(names.split(), values, strict=True))


def forward_pipelines() -> tuple[str, ...]:
    rows = [row for release in RELEASES.values() for row in _read(release.tables, "forward_variants")]
    return tuple(dict.fromkeys(row["pipeline"] for row in rows))


@functools.cache
def table_names(release: CkRelease, direction: str) -> tuple[str, ...]:
    """The branches of the dispatcher, longest prefix first, as it tests them."""
    names = {name for row in _read(release.tables, f"{direction}_tiles") for name in row["tables"].split("+")}
    return tuple(sorted(names, key=len, reverse=True))


@functools.cache
def forward_rows(release: CkRelease, table: str, dtype: str, split: bool = False) -> tuple[Row, ...]:
    rows = []
    for tile in _select(release, "split_tiles" if split else "forward_tiles", tables=table, dtypes=dtype):
        fields = {
            **_named("release table dtype", (release, table, dtype)),
            **_named("hdim_q hdim_v", _sizes(tile["hdims"])),
            **_named("bm0 bn0 bk0 bn1 bk1 bk0max", _sizes(tile["tile"])),
            **{name: int(tile[name]) for name in ("warps", "occupancy")},
            **{name: _sizes(tile[name]) for name in ("warp_qk", "warp_pv")},
        }
        rows += [
            Row(
                {**fields, "pipeline": variant["pipeline"], "v_layout": variant["v_layout"]},
                needs=parse_conditions(tile["needs"]) + parse_conditions(variant["needs"]),
                tuned_for=parse_conditions(tile["when"]),
                when=parse_conditions(variant["when"]),
                pads=tuple(variant["pads"].split("/")),
            )
            for name in tile["variants"].split("+")
            for variant in _select(release, "forward_variants", set=name)
        ]
    return tuple(rows)


@functools.cache
def backward_rows(release: CkRelease, table: str) -> tuple[Row, ...]:
    return tuple(
        Row(
            {
                **_named("release table pipeline tuning", (release, table, tile["pipeline"], tile["tuning"])),
                **{name: int(tile[name]) for name in ("hdim", "occupancy")},
                **_named("bm0 bn0 bk4", _sizes(tile["tile"])),
                **_named("warps_02 warps_13 warps_4", map(_sizes, tile["warps"].split("/"))),
                **_named("warp_k_02 warp_k_13", _sizes(tile["warp_k"])),
                **_named("kmap_02 kmap_13 kmap_4", tile["kmaps"].split("/")),
            },
            needs=parse_conditions(tile["needs"]),
            tuned_for=parse_conditions(tile["when"]),
        )
        for tile in _select(release, "backward_tiles", tables=table)
    )
