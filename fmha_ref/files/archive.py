"""Zip archives (`torch.save`, `.npz`), without trusting the sizes that they claim."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fmha_ref.files.safetensors_file import MAPPED_FROM
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.untouched import drop_file_pages, mapped_file

# Real tensors shrink 3-fold at best (bf16 widened to float32); the allowance covers small constant ones.
MAX_RATIO = 20
ALLOWANCE = 2**27
_CHUNK = 2**24
_HEADER_BYTES = 30  # of a member. It ends with the lengths of the name and of the extra field, which follow it


@dataclass(frozen=True)
class MappedMember:
    """A large member, whose checksum has not been tested yet."""

    path: Path
    info: zipfile.ZipInfo
    data: np.ndarray

    def check(self) -> None:
        """Read it all, and raise BadInput unless it has its checksum."""
        checksum = 0
        for start in range(0, len(self.data), _CHUNK):
            checksum = zlib.crc32(self.data[start : start + _CHUNK].data, checksum)
            drop_file_pages(self.data)
        if checksum != self.info.CRC:
            raise BadInput(f"it is truncated or damaged (Bad CRC-32 for file {self.info.filename[:80]!r})")


class Archive(zipfile.ZipFile):
    """A zip file, with the members that have been mapped."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.mapped: list[MappedMember] = []


@contextmanager
def open_archive(path: Path, unchecked: list[MappedMember] | None = None) -> Iterator[Archive]:
    """Open a zip file that unpacks to a plausible size. Damage that the block meets becomes BadInput.

    Mapped members are checked when the block ends, or else added to `unchecked` for the caller to check.
    """
    try:
        with Archive(path) as archive:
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
            for mapped in archive.mapped:
                if unchecked is None:
                    mapped.check()
                else:
                    unchecked.append(mapped)
    except BadInput:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError) as error:
        raise BadInput(f"it is truncated or damaged ({str(error)[:200] or 'it ends early'})") from error


def read_member(archive: Archive, name: str) -> np.ndarray:
    """A member's bytes. A large one is mapped if it is not compressed."""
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


def _mapped(archive: Archive, member: zipfile.ZipInfo) -> np.ndarray:
    archive.open(member).close()  # this checks the member's own header
    path = Path(str(archive.filename))
    with path.open("rb") as stream:
        data = mapped_file(stream)[member.header_offset :]
    name_and_extra = data[_HEADER_BYTES - 4 : _HEADER_BYTES].view("<u2").tolist()
    data = data[_HEADER_BYTES + sum(name_and_extra) :][: member.file_size]
    if member.CRC:
        archive.mapped.append(MappedMember(path, member, data))
    return data
