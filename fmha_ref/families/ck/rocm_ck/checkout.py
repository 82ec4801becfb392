"""Reads rocm_ck's variants, its tile table and the key tile of its grid from a checkout that has rocm_ck."""

import re
from pathlib import Path
from typing import NamedTuple

from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.problem.errors import BadInput

FOLDERS = ("rocm_ck", "experimental/rocm_ck")
_VARIANT = re.compile(r'\{ ?"(fmha_bwd_dqdkdv_\w+)",(.*?)\}\)', re.DOTALL)
_TILE_ROW = re.compile(r"\{ ?(\d+) ?, ?\{ ?(\d+) ?, ?(\d+) ?,")


class Registry(NamedTuple):
    """What rocm_ck's headers say."""

    variants: dict[str, dict[str, str]]  # by name, each field that its configuration sets, as in dtype: FP16
    tiles: dict[int, tuple[int, int]]  # by head dim, bm0 and bn0; empty in a revision without the table
    block_n0: int | None  # by which the host sizes the grid, if that is one number and not the table's bn0
    files: tuple[Path, ...]  # that this was read from


def registry_in(ck: Path) -> Registry | None:
    """None if this tree of CK has no rocm_ck."""
    paths = [path for folder in FOLDERS for path in sorted((ck / folder).rglob("*.hpp"))]
    lists = [path for path in paths if path.name.endswith("fmha_bwd_registry.hpp")]
    if not lists:
        return None
    specs = [path for path in paths if re.search(r"dqdkdv_(spec|api)\.hpp", path.name)]
    entries = _VARIANT.findall(bare_code(lists[0]))
    if not entries:
        raise BadInput(f"cannot read the table {lists[0]}: no variant of fmha_bwd_dqdkdv was found in it")
    variants = {name: dict(re.findall(r"\.(\w+) ?= ?(?:\w+::)*(\w+)", text)) for name, text in entries}
    code = " ".join(bare_code(path).replace("\n", " ") for path in specs)
    table = "".join(re.findall(r"DQDKDV_BASE_TILES\[\] ?= ?\{(.*?)\};", code)[:1])
    tiles = {int(hdim): (int(bm0), int(bn0)) for hdim, bm0, bn0 in _TILE_ROW.findall(table)}
    return Registry(variants, tiles, _fixed_block_n0(code, specs), (lists[0], *specs))


def _fixed_block_n0(code: str, files: list[Path]) -> int | None:
    given = re.search(r"\.block_n0 ?= ?([^=,}][^,}]*?) ?[,}]", code)
    if given is None or given[1].endswith(".bn0"):
        return None
    constant = re.search(rf"\b{re.escape(given[1])} ?= ?(\d+) ?;", code)
    if not given[1].isdecimal() and not constant:
        raise BadInput(f"cannot read {files[0]}: block_n0 is {given[1]}, which is neither a number nor a tile's bn0")
    return int(constant[1] if constant else given[1])
