"""The objects that a checkout's tables list. Where there is no checkout or no table, those of the release stand."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import TypeVar, cast

from fmha_ref.arith.casts import Rounding
from fmha_ref.families.aiter.checkout import source_folder
from fmha_ref.families.aiter.host_tables import TABLES, Row, rows_of
from fmha_ref.families.aiter.releases import AiterRelease
from fmha_ref.families.aiter.v3.objects import DEVICES, BackwardObject, ForwardObject, Gfx1250Object, objects_of
from fmha_ref.families.choice import Choice
from fmha_ref.families.interface import Request

MainT = TypeVar("MainT", BackwardObject, Gfx1250Object)


def table(request: Request, name: str) -> tuple[Row, ...] | None:
    """The rows of a table of the request's checkout, if there is one that has it."""
    sources = request.sources
    if not sources or not sources.aiter_root:
        return None
    key = request.spec.arch, name
    if key not in sources.tables_read:
        sources.tables_read[key] = rows_of(source_folder(sources.aiter_root) / "hsa", *key)
    return cast(tuple[Row, ...] | None, sources.tables_read[key])


def forwards(request: Request, release: AiterRelease) -> Sequence[ForwardObject]:
    """The forwards of gfx942 or gfx950."""
    rows = table(request, "forward")
    arch = request.spec.arch
    return objects_of(ForwardObject, arch, release) if rows is None else _forwards(_Rows(rows), arch, release)


def backwards(request: Request, release: AiterRelease) -> Sequence[BackwardObject]:
    """The main backwards of gfx942 or gfx950, those with less padding first."""
    rows = table(request, "dq_dk_dv")
    arch = request.spec.arch
    return objects_of(BackwardObject, arch, release) if rows is None else _backwards(_Rows(rows), arch, release)


class _Rows(tuple[Row, ...]):
    """As the key of a cache: quick to hash, and equal only to rows that are in the same places."""

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Rows) and list(map(id, self)) == list(map(id, other))


@lru_cache(maxsize=32)
def _forwards(rows: _Rows, arch: str, release: AiterRelease) -> list[ForwardObject]:
    found = []
    for row in rows:
        for device in DEVICES if arch == "gfx942" else ("",):
            folder, _, name = row.file.rpartition("/")
            file = f"{folder}/{device.upper()}/{name}" if device else row.file
            listed = replace(row, file=file, cast=row.cast if arch == "gfx942" else None)  # gfx950 does not look at it
            kernel = ForwardObject(
                arch=arch,
                release=release,
                dtype=row.dtype,
                hdim_q=row.hdim_q,
                hdim_v=row.hdim_v,
                mask=row.mask,
                group=row.group,
                device=device,
                listed={"forward": listed},
            )
            found.append(replace(kernel, rounding=row.cast) if kernel.rounds_in_software else kernel)
    return found


@lru_cache(maxsize=32)
def _backwards(rows: _Rows, arch: str, release: AiterRelease) -> list[BackwardObject]:
    # Before the tables had a value for "any", the host knew which objects have one rounding only.
    states_any_cast = any(row.cast is None for row in rows)
    found = []
    for row in sorted(rows, key=lambda row: (row.pads_lengths, row.pads_hdim)):
        pads_hdim = row.pads_hdim and row.hdim_q == row.hdim_v  # The host never pads unequal head dims.
        kernel = BackwardObject(
            arch=arch,
            release=release,
            dtype=row.dtype,
            hdim_q=row.hdim_q,
            hdim_v=row.hdim_v,
            mask=row.mask,
            group=row.group,
            atomic_bits=row.atomic_bits,
            padding={(1, 1): "psskddv", (1, 0): "pssk", (0, 1): "pddv", (0, 0): ""}[row.pads_lengths, pads_hdim],
        )
        rounding = row.cast if kernel.rounds_in_software else None
        listed = row if states_any_cast else replace(row, cast=rounding)
        found.append(replace(kernel, rounding=rounding, listed={"dq_dk_dv": listed}))
    if release.dispatches_by_table:
        return found
    return [kernel for kernel in found if kernel in objects_of(BackwardObject, arch, release)]


def with_stages(request: Request, choice: Choice[MainT], cast: Rounding) -> Choice[MainT]:
    """A main backward with the rows of the stages around it. AITER declines the call if one has none."""
    main = choice.require()
    row = main.listed.get("dq_dk_dv")
    if row is None:
        return choice
    listed = dict(main.listed)
    for stage, name in _tables_around(main, row):
        rows = table(request, name)
        if rows is None:
            continue
        fitting = [each for each in rows if _serves(name, each, row, cast)]
        if not fitting:
            return Choice(None, choice.refused, cause=f"{TABLES[name]} has no row that goes with {main.name}")
        listed[stage] = fitting[0]
    return replace(choice, instance=replace(main, listed=listed))


def _tables_around(main: BackwardObject | Gfx1250Object, row: Row) -> Iterator[tuple[str, str]]:
    if "dot_do_o" in main.files:
        yield "dot_do_o", "dot_do_o"
    if "convert_dq" in main.files:
        yield "convert_dq", "dq_convert" if row.atomic_bits == 32 else "dq_shuffle"


def _serves(name: str, stage: Row, main: Row, cast: Rounding) -> bool:
    if stage.group != main.group or (stage.dtype != main.dtype and name != "dq_shuffle"):
        return False
    if name == "dot_do_o":
        return stage.hdim_v == main.hdim_v
    return stage.hdim_q == main.hdim_q and stage.cast in (None, cast)


def rows_taken(kernel: ForwardObject | BackwardObject | Gfx1250Object) -> tuple[str, ...]:
    """A sentence for each row that a kernel was found in."""
    return tuple(
        f"{row.place} gives {row.file}" + (f", with a tile of {row.tile}" if row.tile else "")
        for row in kernel.listed.values()
    )
