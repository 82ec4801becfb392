"""Reads a release's tile tables. tables/README.md explains their columns."""

import functools
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.ck.conditions import Conditions, parse_conditions
from fmha_ref.families.ck.instances import BackwardTile, ForwardTile, Triple
from fmha_ref.families.ck.releases import RELEASES, CkRelease
from fmha_ref.problem.problem import DType

_Cells = dict[str, str]  # one line of a table, by the names in its header


class ForwardRow(NamedTuple):
    """One forward tile in one pipeline, and when the dispatcher takes it."""

    tile: ForwardTile
    needs: Conditions  # the features for which it is generated
    tuned_for: Conditions  # the calls for which the dispatcher prefers this tile
    requires: Conditions  # what the pipeline itself cannot do without
    pads: tuple[str, ...]  # its pad variants, in the order in which they are tried


class BackwardRow(NamedTuple):
    """One backward tile, and when the dispatcher takes it. The fields are those of `ForwardRow`."""

    tile: BackwardTile
    needs: Conditions
    tuned_for: Conditions


@functools.cache
def table_names(release: CkRelease, direction: str) -> tuple[str, ...]:
    """The branches of a pass's dispatcher, in the order in which it tests them: the longest prefix first."""
    names = {name for line in _read(release.tables, f"{direction}_tiles") for name in line["tables"].split("+")}
    return tuple(sorted(names, key=len, reverse=True))


def forward_pipelines() -> tuple[str, ...]:
    """The forward pipelines that any release has."""
    lines = [line for release in RELEASES.values() for line in _read(release.tables, "forward_variants")]
    return tuple(dict.fromkeys(line["pipeline"] for line in lines))


@functools.cache
def forward_rows(release: CkRelease, table: str, dtype: DType, splits: int = 0) -> tuple[ForwardRow, ...]:
    """The rows of one branch and type, in the dispatcher's order. With `splits`, those of the split-KV forward."""
    variants = _read(release.tables, "forward_variants")
    rows = []
    for line in _read(release.tables, "split_tiles" if splits else "forward_tiles"):
        if table not in line["tables"].split("+") or dtype not in line["dtypes"].split("+"):
            continue
        hdim_q, hdim_v = _sizes(line["hdims"])
        bm0, bn0, bk0, bn1, bk1, bk0max = _sizes(line["tile"])
        for variant in (each for name in line["variants"].split("+") for each in variants if each["set"] == name):
            tile = ForwardTile(
                release=release,
                table=table,
                pipeline=variant["pipeline"],
                dtype=dtype,
                hdim_q=hdim_q,
                hdim_v=hdim_v,
                bm0=bm0,
                bn0=bn0,
                bk0=bk0,
                bn1=bn1,
                bk1=bk1,
                bk0max=bk0max,
                warps=int(line["warps"]),
                warp_qk=_triple(line["warp_qk"]),
                warp_pv=_triple(line["warp_pv"]),
                occupancy=int(line["occupancy"]),
                v_layout="column" if variant["v_layout"] == "column" else "row",
                splits=splits,
            )
            needs = parse_conditions(line["needs"]) + parse_conditions(variant["needs"])
            pads = tuple(variant["pads"].split("/"))
            rows.append(
                ForwardRow(tile, needs, parse_conditions(line["when"]), parse_conditions(variant["when"]), pads)
            )
    return tuple(rows)


@functools.cache
def backward_rows(release: CkRelease, table: str) -> tuple[BackwardRow, ...]:
    """The rows of one branch, in the dispatcher's order. fp16 and bf16 have the same."""
    rows = []
    for line in _read(release.tables, "backward_tiles"):
        if table not in line["tables"].split("+"):
            continue
        bm0, bn0, bk4 = _sizes(line["tile"])
        warps_02, warps_13, warps_4 = map(_triple, line["warps"].split("/"))
        warp_k_02, warp_k_13 = _sizes(line["warp_k"])
        kmap_02, kmap_13, kmap_4 = line["kmaps"].split("/")
        tile = BackwardTile(
            release=release,
            table=table,
            pipeline=line["pipeline"],
            hdim=int(line["hdim"]),
            bm0=bm0,
            bn0=bn0,
            bk4=bk4,
            warps_02=warps_02,
            warps_13=warps_13,
            warps_4=warps_4,
            warp_k_02=warp_k_02,
            warp_k_13=warp_k_13,
            kmap_02=kmap_02,
            kmap_13=kmap_13,
            kmap_4=kmap_4,
            occupancy=int(line["occupancy"]),
            tuning=line["tuning"],
        )
        rows.append(BackwardRow(tile, parse_conditions(line["needs"]), parse_conditions(line["when"])))
    return tuple(rows)


@functools.cache
def _read(folder: str, name: str) -> list[_Cells]:
    text = (Path(__file__).parent / "tables" / folder / f"{name}.txt").read_text(encoding="utf-8")
    header, *lines = (line.split() for line in text.splitlines() if line.strip() and not line.startswith("#"))
    return [dict(zip(header, line, strict=True)) for line in lines]


def _sizes(cell: str) -> tuple[int, ...]:
    return tuple(map(int, cell.split("x")))


def _triple(cell: str) -> Triple:
    m, n, k = _sizes(cell)
    return m, n, k
