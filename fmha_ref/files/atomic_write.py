"""Writing that never leaves half a file: the old one stays whole until the new one is."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from fmha_ref.problem.errors import BadInput


def check_output(path: str | Path, overwrite: bool, keep: Iterable[str | Path] = ()) -> None:
    """Refuse, before the work, an output that cannot be written or that would replace a file.

    The files in `keep`, such as the command's inputs, are not replaced even with `overwrite`.
    """
    path = Path(path)
    if path.is_dir():
        raise BadInput(f"cannot write {path}: it is a folder")
    if any(os.path.realpath(path) == os.path.realpath(other) for other in keep):
        raise BadInput(f"{path} is also an input or another output of this command. Name another file")
    if not overwrite and path.is_file() and path.stat().st_size:
        raise BadInput(f"{path} exists already, and was left as it is. Name another file, or give --overwrite")


@contextmanager
def atomic_write(path: str | Path, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` only when the block ends without an error. Makes missing folders."""
    path = Path(path)
    with _naming(path):
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():  # a rename would replace /dev/null or a pipe, not write to it
            with path.open("wb") as stream:
                yield stream
            return
        if not overwrite and path.exists():
            raise BadInput(f"{path} exists already, and was left as it is")
        with _draft_of(path) as (draft, target):
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)


def write_text(path: str | Path, text: str, overwrite: bool = True) -> None:
    with atomic_write(path, overwrite) as stream:
        stream.write(text.encode(errors="backslashreplace"))


@contextmanager
def atomic_folder(path: str | Path, overwrite: bool = False) -> Iterator[Path]:
    """A folder to fill, which then takes the name `path`. Without `overwrite` that must be new, or an empty folder."""
    path = Path(path)
    with _naming(path):
        if path.exists() and (not path.is_dir() or (not overwrite and any(path.iterdir()))):
            raise BadInput(f"{path} exists already, and was left as it is; name a new or empty folder")
        with _draft_of(path) as (draft, target):
            draft.mkdir()
            yield draft
            if overwrite and target.exists():
                _swap(draft, target)
            else:
                draft.replace(target)


def _swap(new: Path, target: Path) -> None:
    """A rename cannot replace a full folder. A kill between the two renames leaves the old one whole, in plain view."""
    old = target.with_name(f"{target.name[:200]}.old-{os.urandom(3).hex()}")
    try:
        target.rename(old)
        new.rename(target)
    finally:
        if not target.exists():
            old.rename(target)
    shutil.rmtree(old)


@contextmanager
def _draft_of(path: Path) -> Iterator[tuple[Path, Path]]:
    """A name on the target's file system, so that a rename is atomic. A symbolic link keeps pointing at its target."""
    target = Path(os.path.realpath(path))
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name[:40]}.{os.urandom(6).hex()}.part")
    try:
        yield draft, target
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from error
