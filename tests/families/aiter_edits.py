"""Checkouts of AITER for tests: the wheel's objects, with the .csv tables that later versions have."""

import shutil

from fmha_ref.families.aiter.host_tables import TABLES, rows_of
from fmha_ref.families.plans.wheel import wheel_aiter

FORWARD_TABLE = "hsa/gfx942/fmha_v3_fwd/fmha_fwd.csv"
_CASTS = {"nearest_even": 0, "nearest_away": 1, "truncate": 2}


def copy_of_wheel(root, arch="gfx942"):
    """With its own tables, which are C++ templates."""
    shutil.copytree(wheel_aiter() / "hsa" / arch, root / "hsa" / arch)
    return root


def with_csv(root):
    """A copy whose forwards are in a .csv table."""
    copy_of_wheel(root)
    lines = ["dtype,hdim_q,hdim_v,mask,mode,bf16_cvt,ts_qo,ts_kv,knl_name,co_name"]
    for row in rows_of(root / "hsa", "gfx942", "forward"):
        cells = row.dtype, 128, 128, 2 * (row.mask != "none"), int(row.group), _CASTS[row.cast], row.tile, 32
        lines.append(",".join(map(str, (*cells, row.symbol, row.file.partition("/")[2]))))
    (root / "hsa/gfx942" / TABLES["forward"]).write_text("\n".join(lines) + "\n")
    return root


def edit(path, old, new):
    text = path.read_text()
    assert old in text, f"{path} lacks {old}"
    path.write_text(text.replace(old, new))


def edit_row(root, start, old, new):
    """Change the row of the forwards' table that starts so."""
    path = root / FORWARD_TABLE
    (row,) = (line for line in path.read_text().splitlines() if line.startswith(start))
    assert old in row
    edit(path, row, row.replace(old, new))


def point_row_at(root, start, stem):
    """Give a row the symbol and the file of another object."""
    path = root / FORWARD_TABLE
    (other,) = (line for line in path.read_text().splitlines() if line.endswith(f",{stem}.co"))
    (row,) = (line for line in path.read_text().splitlines() if line.startswith(start))
    edit(path, row, ",".join(row.split(",")[:-2] + other.split(",")[-2:]))
