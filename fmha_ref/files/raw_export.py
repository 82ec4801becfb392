"""A case as raw `.bin` files, with a manifest that C++ reads with `>>` (docs/reference/formats.md)."""

import hashlib
import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from fmha_ref.files import case_file
from fmha_ref.files.atomic_write import atomic_folder
from fmha_ref.files.entries import Dump, describe
from fmha_ref.files.plain_files import check_format, errors_about, read_text
from fmha_ref.files.tensor_bytes import TYPE_OF_TAG, from_bytes, tag_of, to_bytes
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput

MANIFEST = "manifest.txt"
FORMAT = "fmha-ref-raw/1"
_MAX_BYTES = 2**22
_NAME = "[A-Za-z0-9_]{1,100}"  # a tensor's name is its file's, so it can lead nowhere else
_TENSOR = re.compile(rf"({_NAME}) (\w+) ([0-9a-f]{{64}}) ([0-9])((?: [0-9]{{1,18}})*)")


def export_raw(folder: str | Path, case: Case) -> None:
    """Write NAME.bin for each tensor, row-major in its logical shape, into a new or empty folder. Atomic."""
    metadata = case_file.case_metadata(replace(case, provenance={})) | {"format": FORMAT}
    lines = [f"{key} {' '.join(value.split())}" for key, value in metadata.items()]
    if case.provenance:
        lines.append(f"provenance {json.dumps(dict(case.provenance), sort_keys=True, default=str)}")
    with atomic_folder(folder) as draft:
        for name, tensor in sorted(case_file.case_tensors(case).items()):
            if not re.fullmatch(_NAME, name):
                raise BadInput(f"the tensor {describe(name)} cannot be exported: its name is no plain file name")
            data = to_bytes(tensor)
            data.tofile(draft / f"{name}.bin")
            words = ("tensor", name, tag_of(name, tensor.dtype), _digest(data), tensor.ndim, *tensor.shape)
            lines.append(" ".join(map(str, words)))
        (draft / MANIFEST).write_text("\n".join(lines) + "\n", encoding="utf-8", newline="\n")


def is_manifest(path: Path) -> bool:
    """Whether a file is a raw folder's manifest, of any version."""
    if path.suffix != ".txt" or not path.is_file():
        return False
    mark = FORMAT.partition("/")[0]
    if path.name == MANIFEST:  # one that is empty or cannot be decoded is an error, and not some other file
        text = read_text(path, _MAX_BYTES)
        return mark in text or not text
    with path.open("rb") as stream:
        return mark.encode() in stream.read(1024)


def read_raw(manifest: Path) -> Dump:
    """Read a raw folder. If a harness has replaced one of its files, the manifest's evidence no longer holds."""
    metadata, listed = _parse(read_text(manifest, _MAX_BYTES))
    tensors = {}
    changed = []
    for name, (dtype, digest, shape) in listed.items():
        path = manifest.with_name(f"{name}.bin")
        if not path.is_file():
            continue
        data = np.fromfile(path, np.uint8)
        with errors_about(path.name):
            tensors[name] = from_bytes(data, dtype, shape)
        if _digest(data) != digest:
            changed.append(f"{path.name} has changed")
    dump = case_file.dump_from(tensors, metadata)
    assert dump.header
    header = replace(dump.header, missing=tuple(name for name in listed if name not in tensors))
    if not changed:
        return replace(dump, header=header)
    return replace(dump, header=replace(header, evidence=None), notes=(f"since the export, {', '.join(changed)}",))


def _parse(text: str) -> tuple[dict[str, str], dict[str, tuple[np.dtype, str, tuple[int, ...]]]]:
    """A case file's metadata, and the type, digest and shape of each tensor."""
    metadata = {}
    listed = {}
    for number, line in enumerate(text.split("\n"), 1):
        key = next(iter(line.split()), "")
        value = line.strip().removeprefix(key).lstrip()
        if key == "tensor":
            match = _TENSOR.fullmatch(" ".join(value.split()))
            if not match or match[2] not in TYPE_OF_TAG or len(match[5].split()) != int(match[4]):
                raise BadInput(f"line {number} is not: tensor NAME TYPE SHA256 RANK EXTENT...")
            listed[match[1]] = TYPE_OF_TAG[match[2]], match[3], tuple(map(int, match[5].split()))
        elif key in case_file.KEYS or key == "provenance":
            metadata[key] = value
        elif key and not key.startswith("#"):
            raise BadInput(f"line {number} starts with {describe(key)}, which is no key of a manifest")
    check_format(metadata.get("format"), FORMAT)
    try:
        provenance = {key: str(value) for key, value in json.loads(metadata.pop("provenance", "{}")).items()}
    except (ValueError, AttributeError, RecursionError) as error:
        raise BadInput("its provenance is no JSON object") from error
    return provenance | metadata | {"format": case_file.FORMAT}, listed


def _digest(data: np.ndarray) -> str:
    return hashlib.sha256(data.data).hexdigest()
