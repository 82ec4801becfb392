"""Files that hold values and little else: raw `.bin`, AITER's `.bin` with `.meta`, and text such as CK's `savetxt`.

The readers of all other formats also take from here the way to open a file and to name it in an error.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from fmha_ref.files.digits import digits_of
from fmha_ref.files.entries import RawBytes, TextValues, describe
from fmha_ref.files.safetensors_file import MAPPED_FROM
from fmha_ref.files.tensor_bytes import FLOAT4, TYPE_OF_TORCH, from_bytes, unpack_float4
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.untouched import mapped_file

FilePath = str | os.PathLike[str]

_MAX_META_BYTES = 2**16

_SETTING = re.compile(r"""["']?([\w.]+)["']?\s*[:=]([^#]*)""")
_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf(?:inity)?|nan)")


@contextmanager
def errors_about(subject: str | Path) -> Iterator[None]:
    """Put `subject` before the message of any of our errors that the block raises."""
    try:
        yield
    except FmhaError as error:
        raise type(error)(f"{subject}: {error}") from error


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong while the block reads `path` into one message that names the file."""
    with errors_about(path):
        try:
            if not path.is_file():  # a pipe or a device would block, or never end
                raise BadInput("it is not a file" if path.exists() else "there is no such file")
            if not path.stat().st_size:
                raise BadInput("the file is empty")
            yield
        except OSError as error:
            raise BadInput(f"cannot read it: {error.strerror or error}") from error
        except MemoryError as error:
            raise BadInput("it does not fit in this machine's memory") from error


def check_format(found: object, expected: str) -> None:
    """Refuse a file whose `format` field is not the one that this version reads."""
    if found != expected:
        raise BadInput(
            f"its format is {describe(found)}, and this version reads {expected}. For a newer one, upgrade fmha-ref"
        )


def refuse_lfs_pointer(start: bytes) -> None:
    """Refuse a file that starts with these bytes, if it only stands in for the real one."""
    if start.startswith(b"version https://git-lfs"):
        raise BadInput("it is a Git LFS pointer, not the data: run git lfs pull")


def read_text(path: Path, limit: int | None = None) -> str:
    """Read UTF-8, with or without a byte order mark, and with any line ends. `limit` is in bytes."""
    if limit is not None and path.stat().st_size > limit:
        raise BadInput(f"{path.name} has {path.stat().st_size} bytes; the limit for such a file is {limit}")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise BadInput(
            f"byte {error.start} of {path.name} is not UTF-8: save the text as UTF-8. "
            "In Windows PowerShell, `>` writes UTF-16, so use `| Out-File -Encoding utf8`"
        ) from error


def read_settings(path: Path) -> tuple[tuple[str, str], ...]:
    """The lines like `causal: true` or `causal = true` of a configuration. They are reported, and never applied."""
    with reading(path), path.open("rb") as stream:
        # Settings are ASCII words, so this reads them in UTF-8 and in UTF-16, with or without a byte order mark.
        text = stream.read(_MAX_META_BYTES).replace(b"\0", b"").decode("ascii", "ignore")
    lines = (_SETTING.match(line.strip(" \t-")) for line in text.splitlines())
    return tuple((line[1], line[2].strip(" \t,'\"")) for line in lines if line)


def read_bytes(path: Path) -> np.ndarray:
    """A file's bytes. A large file is mapped, so that a selection or a table of pages need not read it whole."""
    with path.open("rb") as stream:
        return mapped_file(stream) if path.stat().st_size >= MAPPED_FROM else np.fromfile(stream, np.uint8)


def read_bin(path: Path) -> np.ndarray | RawBytes:
    """Read bytes, or a tensor if a `.meta` lies beside them. AITER evaluates that as Python; here it is parsed."""
    data = read_bytes(path)
    meta = path.with_suffix(".meta")
    if not meta.is_file():
        return RawBytes(data)
    text = re.sub(r"#.*|\s", "", read_text(meta, _MAX_META_BYTES))
    match = re.fullmatch(r"(?:torch\.Size\(\[|[\[(])((?:[0-9]{1,18},)*[0-9]{0,18})[\])]+(?:torch\.)?(\w+)", text)
    if not match or match[2] not in TYPE_OF_TORCH:
        raise BadInput(
            f"{meta.name} holds {describe(text)}; write two lines like torch.Size([1, 8, 2, 16]) and torch.bfloat16"
        )
    shape = tuple(int(n) for n in match[1].split(",") if n)
    dtype = TYPE_OF_TORCH[match[2]]
    if dtype == FLOAT4:  # torch counts pairs
        return unpack_float4(from_bytes(data, np.dtype(np.uint8), shape))
    return from_bytes(data, dtype, shape)


def read_numbers(path: Path) -> TextValues:
    """Numbers in storage order, parted by line ends, spaces, commas or semicolons. `#` starts a comment."""
    text = re.sub(r"(?m)^#.*|# .*|\"", "", read_text(path)).lower()
    fields = re.split(r"[\s;]+", text[:4096].strip())
    if "." not in text and len(fields) > 1 and all(re.fullmatch("[^,]+(,[0-9][^,]*)?", field) for field in fields[:-1]):
        text = text.replace(",", ".")  # a stream with a locale that writes decimal commas
    text = re.sub(r"nan\(\w*\)", "nan", text).replace(",", " ").replace(";", " ")  # MSVC prints -nan(ind)
    words = text.split()
    distinct = set(words)  # 16-bit tensors have few
    not_numbers = {word for word in distinct if not _NUMBER.fullmatch(word)}
    if not_numbers:
        lines = enumerate(text.split("\n"), 1)
        line, word = next((number, word) for number, line in lines for word in line.split() if word in not_numbers)
        raise BadInput(f"line {line} has {describe(word)}, which is not a number. Give one decimal value a line")
    return TextValues(np.fromiter(map(float, words), np.float64, len(words)), digits_of(distinct))
