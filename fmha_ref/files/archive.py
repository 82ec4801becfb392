"""Zip archives (`torch.save`, `.npz`), without trusting the sizes that they claim."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fmha_ref.files.safetensors_file import MAPPED_FROM
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.untouched import mapped_file

# Real tensors shrink 3-fold at best (bf16 widened to float32); the allowance covers small constant ones.
MAX_RATIO = 20
ALLOWANCE = 2**27
_CHUNK = 2**24
_HEADER_BYTES = 30  # of a member. It ends with the lengths of the name and of the extra field, which follow it


@contextmanager
def open_archive(path: Path) -> Iterator[zipfile.ZipFile]:
    """Open a zip file that unpacks to a plausible size. Damage that the block meets becomes BadInput."""
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            size = path.stat().st_size
            claimed = sum(member.file_size for member in members)
            if claimed > MAX_RATIO * size + ALLOWANCE:
                raise BadInput(
                    f"its {size} bytes claim to unpack to {claimed}; the limit is {MAX_RATIO}-fold. "
                    "If it is a real dump, save it without compression"
                )
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise BadInput("it is compressed in a way that neither torch nor numpy writes")
            yield archive
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise BadInput(f"it is truncated or damaged ({str(error)[:200] or 'it ends early'})") from error


def read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """A member's bytes. A large one is mapped if it is not compressed, and then its checksum is not tested."""
    try:
        member = archive.getinfo(name)
    except KeyError:
        raise BadInput(f"it is damaged: its member {name[:80]!r} is missing") from None
    if member.compress_type == zipfile.ZIP_STORED and member.file_size >= MAPPED_FROM:
        return _mapped(archive, member)
    if member.CRC == 0:  # torch.serialization.set_crc32_options(False)
        member.CRC = None  # type: ignore[assignment]
    data = np.empty(member.file_size, np.uint8)
    filled = 0
    with archive.open(member) as stream:
        while chunk := stream.read(_CHUNK):
            data[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
            filled += len(chunk)
    return data[:filled]


def _mapped(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    archive.open(member).close()  # this checks the member's own header
    with Path(str(archive.filename)).open("rb") as stream:
        data = mapped_file(stream)[member.header_offset :]
    name_and_extra = data[_HEADER_BYTES - 4 : _HEADER_BYTES].view("<u2").tolist()
    return data[_HEADER_BYTES + sum(name_and_extra) :][: member.file_size]
