"""Reads a file of any known format into named entries. A file's first bytes count for more than its suffix."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fmha_ref.files import numpy_file
from fmha_ref.files.archive import open_archive
from fmha_ref.files.case_file import dump_from, is_case
from fmha_ref.files.contents import Dump
from fmha_ref.files.plain_files import MAX_META_BYTES, read_bin, read_numbers, read_text, reading
from fmha_ref.files.raw_export import is_manifest, read_raw
from fmha_ref.files.safe_pickle import Foreign
from fmha_ref.files.safetensors_file import read_safetensors
from fmha_ref.files.stored import Entries, describe
from fmha_ref.files.torch_file import pickle_member, read_torch
from fmha_ref.problem.errors import BadInput

MAX_ENTRIES = 10_000
MAX_DEPTH = 12

CONTAINERS = (".safetensors", ".pt", ".pth", ".npz", ".json")  # may hold many entries
BINARY, TEXT = (".bin", ".raw", ".dat"), (".txt", ".csv")
SUFFIXES = (*CONTAINERS, ".npy", *BINARY, *TEXT)


def read_entries(path: Path) -> Dump | Entries:
    """A lone value takes its file's name. What lies inside dicts and tuples is named by its path: `inputs.q`."""
    with reading(path):
        content = _read(path)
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


def _read(path: Path) -> Any:
    suffix = path.suffix.lower()
    with path.open("rb") as stream:
        lead = stream.read(64)
    if lead.startswith(b"version https://git-lfs"):
        raise BadInput("it is a Git LFS pointer, not the data: run git lfs pull")
    if lead.startswith(b"PK\3\4"):
        with open_archive(path) as archive:
            if member := pickle_member(archive):
                return read_torch(archive, member)
        return numpy_file.read_npz(path)
    if lead.startswith(numpy_file.MAGIC):
        return numpy_file.parse_npy(np.fromfile(path, np.uint8))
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


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_META_BYTES * 16), object_pairs_hook=_without_repeats)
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


def _walk(value: Any, path: tuple[str, ...], seen: dict[int, Any]) -> Iterator[tuple[str | None, Any]]:
    """Containers yield a nameless item too, so that the caller's limit ends a walk through shared or empty ones."""
    if len(path) > MAX_DEPTH:
        raise BadInput(f"its entries are nested over {MAX_DEPTH} deep")
    if isinstance(value, Foreign):
        value = value.contents
    if isinstance(value, list | tuple) and id(value) not in seen:
        seen[id(value)] = _scalars(value)
    if seen.get(id(value)) is not None:
        yield ".".join(path), seen[id(value)]
    elif isinstance(value, dict | list | tuple):
        yield None, None
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _walk(item, (*path, key[:200] if isinstance(key, str) else str(key)), seen)
    else:
        yield ".".join(path), value


def _scalars(items: list[Any] | tuple[Any, ...]) -> list[Any] | None:
    """A window or a list of lengths is one entry. Its items may be tensors without axes."""
    scalars = [item.item() if isinstance(item, np.ndarray) and item.ndim == 0 else item for item in items]
    return scalars if all(isinstance(item, int | float | str | None) for item in scalars) else None
