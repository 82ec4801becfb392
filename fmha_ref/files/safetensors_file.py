"""`.safetensors` files, with the 8-bit and 4-bit types that the library's numpy loader fails on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from fmha_ref.files.tensor_bytes import TYPE_OF_TAG, byte_count, from_bytes, tag_of, to_bytes
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import Tensors

_LENGTH_BYTES = 8  # the header's length comes first; the header is padded to a multiple of it too


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Tensors and metadata. The library checks that the header's tensors cover the rest of the file exactly."""
    try:
        with safe_open(str(path), framework="numpy") as header:
            metadata = dict(sorted((header.metadata() or {}).items()))
            slices = [(name, header.get_slice(name)) for name in header.offset_keys()]
            listed = [(name, part.get_dtype(), part.get_shape()) for name, part in slices]
    except SafetensorError as error:
        raise BadInput(f"it is truncated, damaged, or no safetensors file ({str(error)[:200]})") from error
    tensors = {}
    with path.open("rb") as stream:
        stream.seek(_LENGTH_BYTES + int.from_bytes(stream.read(_LENGTH_BYTES), "little"))
        for name, tag, shape in listed:
            if tag not in TYPE_OF_TAG:
                raise BadInput(f"{name!r} has the type {tag}, which no modelled kernel takes")
            data = np.empty(byte_count(TYPE_OF_TAG[tag], shape), np.uint8)
            tensors[name] = from_bytes(data[: stream.readinto(data.data)], TYPE_OF_TAG[tag], shape)
    return tensors, metadata


def read_metadata(path: Path) -> dict[str, str]:
    """The metadata alone. It is empty for a file of another kind."""
    try:
        with safe_open(str(path), framework="numpy") as header:
            return header.metadata() or {}
    except SafetensorError:
        return {}


def write_safetensors(stream: BinaryIO, tensors: Tensors, metadata: Mapping[str, str]) -> None:
    """Write the same bytes for the same contents. The library's writer does not, since it hashes the metadata."""
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # widest first keeps each aligned
    header: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    for name in names:
        tensor = tensors[name]
        start = end
        end += byte_count(tensor.dtype, tensor.shape)
        header[name] = {"dtype": tag_of(name, tensor.dtype), "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        stream.write(to_bytes(tensors[name]).data)
