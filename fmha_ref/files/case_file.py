"""Case files: a problem, its tensors and its kernel spec in one `.safetensors` file (docs/reference/formats.md)."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmha_ref.files.atomic_write import atomic_write
from fmha_ref.files.dump import case_of_dump
from fmha_ref.files.dump_log import Log
from fmha_ref.files.entries import Dump, Header, describe
from fmha_ref.files.hints import NO_HINTS
from fmha_ref.files.plain_files import FilePath, check_format, reading
from fmha_ref.files.safetensors_file import read_metadata, read_safetensors, write_safetensors
from fmha_ref.problem.case import Case, Digits
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.masks import resolve_mask
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.problem import OPTIONS
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import INDEX_TENSORS, Tensors, is_pool, length_tensors

FORMAT = "fmha-ref-case/1"

_HEADER_KEYS = ("format", "memory", "selection", "evidence", "digits")
KEYS = {"kernel", "pass", "mask", "window", "hdim_v", "pool_pages", *(option.name for option in OPTIONS), *_HEADER_KEYS}


def write_case(path: FilePath, case: Case, overwrite: bool = True) -> None:
    """Write a case file, atomically. Equal cases give equal bytes."""
    rows = {name: held for name, x in case.tensors.items() if (held := case.rows_held(name, x)) is not None}
    tensors = _with_whole_pools(case, case.tensors) | length_tensors(case.problem)
    with atomic_write(path, overwrite) as stream:
        write_safetensors(stream, tensors, case_metadata(case), rows, _stored_pages(case))


def read_case(path: FilePath) -> Case:
    """Read a case file, and refuse any other. `load.load_case` takes dumps too."""
    with reading(Path(path)):
        tensors, metadata = read_safetensors(Path(path))
        if not is_case(metadata):
            raise BadInput(f"it is no case file: its metadata lacks format={FORMAT}")
        return case_of_dump(dump_from(tensors, metadata), Log(NO_HINTS))


def case_tensors(case: Case) -> Tensors:
    """The tensors that a file of this case holds."""
    return stored_form(case, case.tensors) | length_tensors(case.problem)


def stored_form(case: Case, tensors: Tensors) -> Tensors:
    """These tensors of a case, without MLA's V. Of a large pool there are the pages that exist, and their numbers."""
    pages = _stored_pages(case)
    return {name: x[pages[name]] if name in pages else x for name, x in _with_whole_pools(case, tensors).items()}


def _stored_pages(case: Case) -> Tensors:
    pages = case.pages_to_copy
    return {} if pages is None else dict.fromkeys(pool_names(case.problem), pages)


def _with_whole_pools(case: Case, tensors: Tensors) -> Tensors:
    pools = pool_names(case.problem)
    stored = {x: tensors[x] for x in tensors if x not in INDEX_TENSORS and (x in pools or not is_pool(case.problem, x))}
    pages = case.pages_to_copy
    return stored if pages is None else stored | {"held_pages": pages.astype(np.int32)}


def case_metadata(case: Case) -> dict[str, str]:
    """The metadata that a file of this case holds. Whatever has its default is left out."""
    problem = case.problem
    placement = replace(case.placement, tensors=dict(sorted(case.placement.tensors.items())))
    stated = {
        "format": FORMAT,
        "kernel": case.kernel,
        "pass": case.pass_,
        "softmax_scale": repr(problem.softmax_scale),
        "mask": problem.mask,
        "window": problem.masking != resolve_mask(problem.mask) and "{},{}".format(*problem.window),
        **{option.name: str(getattr(problem, option.field)).lower() for option in problem.options_in_use},
        "hdim_v": problem.paging and problem.paging.v_in_k and problem.hdim_v,
        "pool_pages": problem.paging and case.pages_to_copy is not None and problem.paging.pages,
        "memory": case.placement != Placement() and placement.to_json(),
        "selection": not case.selection.whole and case.selection.to_json(),
        "evidence": case.evidence,
        "digits": ",".join(f"{name}={_digits_text(kept)}" for name, kept in sorted(case.digits.items())),
    }
    provenance = {key: str(value) for key, value in case.provenance.items() if key not in KEYS}
    return provenance | {key: str(value) for key, value in stated.items() if value}


def is_case(metadata: Mapping[str, str]) -> bool:
    """Whether this metadata is a case file's, of any version."""
    return metadata.get("format", "").startswith(FORMAT.partition("/")[0])


def is_case_file(path: Path) -> bool:
    """Whether a file is a case file, whatever its name."""
    return path.is_file() and is_case(read_metadata(path))


def dump_from(tensors: Tensors, metadata: Mapping[str, str]) -> Dump:
    """A case file's contents, for the reader of all dumps. The inverse of `case_tensors` and `case_metadata`."""
    check_format(metadata.get("format"), FORMAT)
    header = Header(
        tensors=frozenset(tensors),
        placement=Placement.parse(metadata.get("memory", "{}")),
        selection=Selection.from_json(metadata.get("selection", "{}")),
        evidence=metadata.get("evidence"),
        provenance={key: text for key, text in metadata.items() if key not in KEYS},
        digits=_parse_digits(metadata.get("digits", "")),
    )
    options = {key: text for key, text in metadata.items() if key not in _HEADER_KEYS}
    return Dump({**options, **tensors}, header)


def _parse_digits(text: str) -> dict[str, Digits]:
    digits = {}
    for part in filter(None, text.strip().split(",")):
        match = re.fullmatch(r"\s*(\w+)=([0-9]{1,2})(?::([0-9]{1,2}))?\s*", part)
        if not match:
            raise BadInput(f"digits is {describe(text)}; it must be like lse=6,d=7:6")
        digits[match[1]] = Digits(int(match[2]), int(match[3]) if match[3] else None)
    return digits


def _digits_text(digits: Digits) -> str:
    return ":".join(str(count) for count in digits if count is not None)
