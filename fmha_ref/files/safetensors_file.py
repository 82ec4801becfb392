"""`.safetensors` files, with the 8-bit and 4-bit types that the library's numpy loader fails on."""

import json
import os
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

import numpy as np
from safetensors import SafetensorError, safe_open

from fmha_ref.files.tensor_bytes import FLOAT4, TYPE_OF_TAG, byte_count, from_bytes, tag_of, to_bytes
from fmha_ref.problem.blocks import BLOCK_ELEMENTS, spans
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.pools import page_blocks
from fmha_ref.problem.tensors import Tensors, row_index
from fmha_ref.problem.untouched import mapped_file

MAPPED_FROM = 2**27  # bytes
_LENGTH_BYTES = 8  # the header's length comes first; the header is padded to a multiple of it too


def read_safetensors(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Tensors and metadata. The library checks that the header's tensors cover the rest of the file exactly.

    The tensors of a large file are views of a `mapped_file`, so that a selection need not read them whole.
    """
    try:
        with safe_open(str(path), framework="numpy") as header:
            metadata = dict(sorted((header.metadata() or {}).items()))
            slices = [(name, header.get_slice(name)) for name in header.offset_keys()]
            listed = [(name, part.get_dtype(), part.get_shape()) for name, part in slices]
    except SafetensorError as error:
        raise BadInput(f"it is truncated, damaged, or no safetensors file ({str(error)[:200]})") from error
    tensors = {}
    with path.open("rb") as stream:
        pages = mapped_file(stream) if path.stat().st_size >= MAPPED_FROM else None
        stream.seek(_LENGTH_BYTES + int.from_bytes(stream.read(_LENGTH_BYTES), "little"))
        for name, tag, shape in listed:
            if tag not in TYPE_OF_TAG:
                raise BadInput(f"{name!r} has the type {tag}, which no modelled kernel takes")
            size = byte_count(TYPE_OF_TAG[tag], shape)
            if pages is None:
                data = np.empty(size, np.uint8)
                data = data[: stream.readinto(data.data)]
            else:
                data = pages[stream.tell() : stream.seek(size, os.SEEK_CUR)]
            tensors[name] = from_bytes(data, TYPE_OF_TAG[tag], shape)
    return tensors, metadata


def read_metadata(path: Path) -> dict[str, str]:
    """The metadata alone. It is empty for a file of another kind."""
    try:
        with safe_open(str(path), framework="numpy") as header:
            return header.metadata() or {}
    except SafetensorError:
        return {}


def write_safetensors(
    stream: BinaryIO,
    tensors: Tensors,
    metadata: Mapping[str, str],
    rows: Tensors | None = None,
    pages: Tensors | None = None,
) -> None:
    """Write the same bytes for the same contents. The library's writer does not, since it hashes the metadata.

    Of a sparse tensor only its `rows` are written, if the stream can leave holes. A tensor in `pages` is
    stored as those items of its first axis alone.
    """
    pages = pages or {}
    names = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name))  # widest first keeps each aligned
    header: dict[str, object] = {"__metadata__": dict(sorted(metadata.items()))}
    end = 0
    for name in names:
        tensor = tensors[name]
        start = end
        shape = (len(pages[name]), *tensor.shape[1:]) if name in pages else tensor.shape
        end += byte_count(tensor.dtype, shape)
        header[name] = {"dtype": tag_of(name, tensor.dtype), "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    stream.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
    for name in names:
        if name in pages:
            for some in page_blocks(tensors[name], pages[name]):
                stream.write(to_bytes(tensors[name][pages[name][some]]).data)
        elif rows and name in rows and stream.seekable() and tensors[name].dtype != FLOAT4:
            _write_rows(stream, tensors[name], rows[name])
        else:
            stream.write(to_bytes(tensors[name]).data)


def _write_rows(stream: BinaryIO, tensor: np.ndarray, rows: np.ndarray) -> None:
    start = stream.tell()
    width = tensor.shape[-1] * tensor.itemsize
    if tensor.size:  # so that the file reaches the tensor's end
        stream.seek(start + tensor.nbytes - 1)
        stream.write(bytes(1))
    for some in spans(0, len(rows), max(BLOCK_ELEMENTS // max(width, 1), 1)):
        numbers = rows[some]
        data = tensor[row_index(tensor, numbers)].view(np.uint8)
        breaks = np.flatnonzero(np.diff(numbers) > 1) + 1
        for first, stop in pairwise([0, *breaks.tolist(), len(numbers)]):
            stream.seek(start + int(numbers[first]) * width)
            stream.write(data[first:stop].data)
    stream.seek(start + tensor.nbytes)
