"""What a change to a checkout of AITER reaches of its paged assembly: the objects, their tables and MLA's C++ host."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fmha_ref.families.aiter.checkout import file_digest, folder_of
from fmha_ref.families.aiter.host_tables import UnreadableTable
from fmha_ref.families.aiter.paged.dispatch import MOST_DECODE_TOKENS, lacks_plan
from fmha_ref.families.aiter.paged.host_code import MLA_HOST
from fmha_ref.families.aiter.paged.objects import (
    ARCHS,
    FOLDERS,
    Folder,
    PagedObject,
    Row,
    rows_in,
    table_path,
    usual_rows,
)
from fmha_ref.families.choice import KernelInstance
from fmha_ref.families.plans.change import Breakage, Change, Reach, differing_files
from fmha_ref.families.plans.source_text import bare_code
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.spec import Spec

Options = dict[str, object]  # of `make_problem`

_TOKENS = (1, 2, 4, 3, MOST_DECODE_TOKENS)
_MOST_MISSING = 3  # objects that are named


@dataclass(frozen=True, kw_only=True)
class PagedChange(Change[KernelInstance]):
    """A kernel is reached if its object or its row differs, or the way in which the host launches it."""

    calls: Mapping[Spec, tuple[Options, ...]]

    def reach(self, base: KernelInstance | None, head: KernelInstance) -> Reach | None:
        """Calls that run the same object test the same part of the change."""
        if not isinstance(head, PagedObject):
            return None
        through = head.path
        if head.path not in self.files:
            if not isinstance(base, PagedObject) or (base.name, base.row.symbol) != (head.name, head.row.symbol):
                through = f"{head.row.place} ({head.name})"
            elif base.launch != head.launch:
                through = f"{MLA_HOST} ({head.name})"
            else:
                return None
        # Where many objects change, those that a plain call reaches come first.
        rare = [
            head.row["qType"] != head.row["kvType"],
            head.row["kvType"] == "int8",
            *map(head.row.says, ("lse", "cprr")),
        ]
        return Reach(head.path, sum(rare), through, (head.path,))

    def paged_calls(self, spec: Spec) -> Sequence[Options]:
        """Those of the folders that differ."""
        return self.calls[spec]


def change(base: Path, head: Path, archs: Sequence[str]) -> PagedChange | None:
    """None unless both folders are checkouts of AITER."""
    old = folder_of(base)
    new = folder_of(head)
    if old is None or new is None:
        return None
    host = differing_files(old, new, [MLA_HOST], bare_code)
    files = []
    calls: dict[Spec, tuple[Options, ...]] = {}
    named: dict[Spec, tuple[Options, ...]] = {}
    broken: list[Breakage] = []
    for arch, folder in itertools.product([arch for arch in ARCHS if arch in archs], FOLDERS):
        changed = differing_files(old, new, [f"hsa/{arch}/{folder}/*.co"], file_digest)
        before = _old_rows(old, arch, folder)
        now = rows_in(new, arch, folder)
        if before != now:
            changed.append(table_path(new, arch, folder).relative_to(new).as_posix())
        if folder == "mla" and now:
            changed += host
        if not changed:
            continue
        files += changed
        plain = Spec("aiter", arch)
        for spec in (
            (plain.with_options(persistent_decode=x) for x in (False, True)) if folder != "mla_v4" else (plain,)
        ):
            calls[spec] = (*calls.get(spec, ()), *calls_of(folder))
        for row in usual_rows(arch, folder, "wheel") if now is None else now:
            path = f"hsa/{arch}/{folder}/{row.file}"
            is_new = now is not None and row.file not in (each.file for each in before or ())
            if lacks_plan(row) or not (is_new or path in changed):
                continue
            if (new / path).is_file():
                named[plain.with_options(object=row.file)] = tuple(calls_of(folder, row))
            else:
                broken.append(
                    Breakage(f"{row.place or MLA_HOST} names {path}, which is not there", kind="does not build")
                )
    calls |= named
    return PagedChange(
        base=Sources(base),
        head=Sources(head),
        files=tuple(dict.fromkeys(files)),
        broken=tuple(broken[:_MOST_MISSING]),
        specs=tuple((spec, "forward") for spec in calls),
        calls=calls,
    )


def _old_rows(source: Path, arch: str, folder: Folder) -> tuple[Row, ...] | None:
    """BASE's. A change may well be the repair of its table."""
    try:
        return rows_in(source, arch, folder)
    except UnreadableTable:
        return ()


def calls_of(folder: Folder, row: Row | None = None) -> Iterator[Options]:
    """The kinds of call that reach a folder's objects, or that may reach one row's. The usual ones come first."""
    shapes: list[Options]
    dtypes: tuple[str, ...]
    if folder == "pa":
        dtypes = ("bf16", "fp16", "fp8")
        sizes = ((8, 16), (16, 16), (5, 16), (10, 1024), (16, 1024), (10, 256), (16, 256))
        shapes = [{"heads": 2 * group, "kv_heads": 2, "hdim": 128, "page_size": size} for group, size in sizes]
    elif folder == "mla":
        dtypes = ("bf16", "fp8")
        shapes = [{"heads": heads, "hdim": 576} for heads in (16, 32, 64, 128, 8)]
    else:
        dtypes = ("fp8",)
        shapes = [{"heads": heads, "hdim": 512, "sink_logits": heads != 64} for heads in (64, 16, 32, 128)]
    if folder != "pa":
        shapes = [{**shape, "kv_heads": 1, "hdim_v": 512, "page_size": 1, "v_in_k": True} for shape in shapes]
    if row:
        dtypes = (row["kvType"].replace("int8", "fp8"),)
        shapes = [shape for shape in shapes if folder != "pa" or row.has({"blkSz": shape["page_size"]})]
    tokens = (*_TOKENS, MOST_DECODE_TOKENS + 1) if folder == "mla" else _TOKENS[:-1]
    for dtype, count, shape in itertools.product(dtypes, tokens, shapes):
        for mask in ("bottom_right", "none") if count > 1 else ("none",):
            yield {"dtype": dtype, **shape, "seqlen_q": count, "mask": mask}
