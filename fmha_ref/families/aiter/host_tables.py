"""Holds the .csv tables of a checkout to those of AITER's releases.

AITER's host looks a call up in them, and finds the object to load and its tile sizes. The model has those built in, so
with other rows it would test a launch that the checkout does not make. rows.json has, for each object, the digests of
its rows in every release. `python -m tests.regenerate aiter` writes it.
"""

import csv
import hashlib
import json
from functools import cache
from pathlib import Path, PurePosixPath

from fmha_ref.problem.errors import BadInput

ROWS_FILE = Path(__file__).with_name("rows.json")
_CALL = ("dtype", "hdim_q", "hdim_v", "mask", "atomic32", "pssk", "pddv", "mode", "bf16_cvt")  # what is looked up
_LAUNCH = ("ts_qo", "ts_kv", "ts", "co_name")  # what is found


def table_key(path: str) -> PurePosixPath:
    """An object's path in a checkout, without a device's folder: MI300 and MI308 share the tables above them."""
    parts = PurePosixPath(path).parts
    return PurePosixPath(*parts[:3], parts[-1])


def rows_for(folder: Path, path: str) -> list[str] | None:
    """The rows for each call that the tables send to this object. None if the checkout has no tables for it."""
    key = table_key(path)
    tables = sorted((folder / key.parent).glob("*.csv"))
    if not tables:
        return None
    found = []
    for table in tables:
        rows = _read(table)
        calls = {_columns(row, _CALL) for row in rows if row.get("co_name") == key.name}
        found += [_columns(row, _CALL + _LAUNCH) for row in rows if _columns(row, _CALL) in calls]
    return sorted(found)


def rows_digest(rows: list[str]) -> str:
    """The digest of an object's rows, as rows.json has it."""
    return hashlib.sha256("\n".join(rows).encode()).hexdigest()[:12]


def check_rows(folder: Path, path: str) -> None:
    """Refuse a checkout whose tables launch this object as no release does."""
    rows = rows_for(folder, path)
    key = table_key(path)
    if rows is None or rows_digest(rows) in _recorded().get(str(key), ()):
        return
    change = f"have rows for {key.name} that no release has: {'; '.join(rows)}" if rows else f"do not name {key.name}"
    raise BadInput(
        f"the .csv tables in {folder / key.parent} {change}. The model has the releases' objects and tile sizes "
        "built in. Restore the rows, and give another object with --code-object"
    )


def _read(table: Path) -> list[dict[str, str]]:
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines()
        return list(csv.DictReader(lines, restval="", skipinitialspace=True))
    except (OSError, UnicodeError, csv.Error) as error:
        raise BadInput(f"cannot read {table}: {error}") from error


def _columns(row: dict[str, str], names: tuple[str, ...]) -> str:
    return " ".join(f"{name}={row[name]}" for name in names if name in row)


@cache
def _recorded() -> dict[str, list[str]]:
    recorded: dict[str, list[str]] = json.loads(ROWS_FILE.read_text(encoding="utf-8"))
    return recorded
