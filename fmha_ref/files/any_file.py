"""Reads a file of any known format into named entries. A file's first bytes count for more than its suffix."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fmha_ref.files import numpy_file
from fmha_ref.files.archive import MappedMember, open_archive
from fmha_ref.files.case_file import dump_from, is_case
from fmha_ref.files.entries import Dump, Entries, describe, plain_value
from fmha_ref.files.paged_names import paged_name
from fmha_ref.files.plain_files import read_bin, read_bytes, read_numbers, read_text, reading, refuse_lfs_pointer
from fmha_ref.files.raw_export import is_manifest, read_raw
from fmha_ref.files.safe_pickle import Foreign
from fmha_ref.files.safetensors_file import read_safetensors
from fmha_ref.files.torch_file import pickle_member, read_torch
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.paging import are_rows, table_of_rows

MAX_ENTRIES = 10_000
MAX_DEPTH = 12
_MAX_JSON_BYTES = 2**20

CONTAINERS = (".safetensors", ".pt", ".pth", ".npz", ".json")  # may hold many entries
BINARY = (".bin", ".raw", ".dat")
TEXT = (".txt", ".csv")
SUFFIXES = (*CONTAINERS, ".npy", *BINARY, *TEXT)


def read_entries(path: Path, unchecked: list[MappedMember] | None = None) -> Dump | Entries:
    """Read one file. A lone value takes the file's name, and a nested one is named by its path: `inputs.q`.

    `unchecked` is as in `open_archive`.
    """
    with reading(path):
        content = _read(path, unchecked)
        if isinstance(content, Dump):
            return content
        entries: Entries = {}
        root = () if isinstance(content, dict | Foreign) else (path.stem,)
        for count, (name, value) in enumerate(_walk(content, root, {})):
            if count > MAX_ENTRIES:
                raise BadInput(f"it has over {MAX_ENTRIES} entries; save the tensors of one attention call")
            if name is None:
                continue
            while name in entries:  # a key with a dot in it, and a nested one
                name += "'"
            entries[name] = value
        return entries


def _read(path: Path, unchecked: list[MappedMember] | None = None) -> object:
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        lead = stream.read(64)
    refuse_lfs_pointer(lead)
    if lead.startswith(b"PK\3\4"):
        with open_archive(path, unchecked) as archive:
            member = pickle_member(archive)
            return read_torch(archive, member) if member else numpy_file.read_npz(archive)
    if lead.startswith(numpy_file.MAGIC):
        return numpy_file.parse_npy(read_bytes(path))
    if suffix == ".safetensors" or lead[4:10] == b'\0\0\0\0{"':
        tensors, metadata = read_safetensors(path)
        if is_case(metadata):
            return dump_from(tensors, metadata)
        return {key: text for key, text in metadata.items() if key != "format" and text != "None"} | tensors
    if is_manifest(path):
        return read_raw(path)
    if suffix in BINARY:
        return read_bin(path)
    if suffix in TEXT:
        return read_numbers(path)
    if suffix == ".json":
        return _read_json(path)
    if lead.startswith(b"\x80"):
        raise BadInput(
            "it is a bare pickle, or torch's format from before 1.6. Nothing was run. Use torch.save's defaults"
        )
    if suffix in SUFFIXES:
        raise BadInput(f"it is damaged, or no {suffix} file")
    raise BadInput(f"its format is unknown. These are read: {', '.join(SUFFIXES)}")


def _read_json(path: Path) -> object:
    try:
        return json.loads(read_text(path, _MAX_JSON_BYTES), object_pairs_hook=_without_repeats)
    except BadInput:
        raise
    except (ValueError, RecursionError) as error:
        raise BadInput(f"it is not JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found and found[key] != value:
            raise BadInput(f"it gives {describe(key)} twice, with different values")
        found[key] = value
    return found


def _walk(
    value: object, path: tuple[str, ...], flat_lists: dict[int, list[object] | None]
) -> Iterator[tuple[str | None, object]]:
    """Yield each name and value. A container yields None as a name, so that it counts towards the caller's limit.

    `flat_lists` remembers `_scalars` by the id of a list, since a pickle can repeat one long list many times.
    """
    if len(path) > MAX_DEPTH:
        raise BadInput(f"its entries are nested over {MAX_DEPTH} deep")
    if isinstance(value, Foreign):
        value = value.contents
    if isinstance(value, list | tuple) and id(value) not in flat_lists:
        flat_lists[id(value)] = _scalars(value)
    if path and paged_name(path[-1]) == "block_table" and are_rows(value):
        yield ".".join(path), table_of_rows(value, plain_value)
    elif flat_lists.get(id(value)) is not None:
        yield ".".join(path), flat_lists[id(value)]
    elif isinstance(value, dict | list | tuple):
        yield None, None
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, str(key)[:200]), flat_lists)
    else:
        yield ".".join(path), value


def _scalars(items: Iterable[object]) -> list[object] | None:
    """The items if all are scalars, since a window or a list of lengths is one entry. Otherwise None."""
    scalars = [item.item() if isinstance(item, np.ndarray) and item.ndim == 0 else item for item in items]
    return scalars if all(isinstance(item, int | float | str | None) for item in scalars) else None
