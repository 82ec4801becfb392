"""Writing that loses nothing: a file is replaced only on request, and the old one stays whole until the new one is.

An output is first written into a *draft*, a hidden `.part` folder that its writer locks. The lock ends with the
process, so a draft that nobody has locked was left by a kill, and the next writer removes it.
"""

import os
import re
import shutil
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import BadInput

_REPORT_SUFFIXES = (".html", ".htm")  # such a file in a dump's folder is no part of the dump
_DRAFT = re.compile(r"\..{0,40}\.[0-9a-f]{12}\.part", re.DOTALL)


def check_output(path: FilePath, overwrite: bool, keep: Iterable[FilePath | None] = ()) -> None:
    """Refuse, before the work, an output that cannot be written or that would replace a file.

    `keep` names the command's inputs and its other outputs. Those, and the files of a folder among them, are not
    replaced even with `overwrite`. An empty file, such as `mktemp` makes, may always be replaced.
    """
    path = Path(path)
    with _writing(path):
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")
        if path.exists() and not path.is_file():  # /dev/null or a pipe
            return
        if any(other and _is_part_of(path, Path(other)) for other in keep):
            raise BadInput(
                f"{path} is also an input or another output of this command, and was left as it is. Name another file"
            )
        if not overwrite and path.is_file() and path.stat().st_size:
            raise BadInput(
                f"{path} exists already, and was left as it is. "
                "Name another file, or give --overwrite (in Python, overwrite=True)"
            )
        folder = next(parent for parent in _resolved(path).parents if parent.exists())
        if not folder.is_dir():
            raise BadInput(f"cannot write {path}: {folder} is not a folder")
        if not os.access(folder, os.W_OK):
            raise BadInput(f"cannot write {path}: {folder} is read-only")


def _is_part_of(path: Path, other: Path) -> bool:
    if not os.path.isdir(other):  # noqa: PTH112 - it never raises, and `other` may be a long pasted command line
        return _is_same(path, other)
    return path.suffix.lower() not in _REPORT_SUFFIXES and any(_is_same(path, file) for file in other.iterdir())


def _is_same(path: Path, other: Path) -> bool:
    """Whether two names lead to one file, by any spelling or link. The file need not exist yet."""
    try:
        return path.samefile(other)
    except OSError:
        return _resolved(path) == _resolved(other)


@contextmanager
def atomic_write(path: FilePath, overwrite: bool = True) -> Iterator[BinaryIO]:
    """A binary file that takes the name `path` only when the block ends without an error. Makes missing folders."""
    path = Path(path)
    check_output(path, overwrite)
    with _writing(path):
        if path.exists() and not path.is_file():  # a rename would replace /dev/null or a pipe, not write to it
            with path.open("wb") as stream:
                yield stream
            return
        target = _resolved(path)  # a symbolic link keeps pointing at its target
        with _draft_in(target.parent, target.name) as draft:
            with draft.open("xb") as stream:
                yield stream
                stream.flush()
                os.fsync(stream.fileno())
            check_output(path, overwrite)  # another process may have written it meanwhile
            draft.replace(target)


def write_text(path: FilePath, text: str, overwrite: bool = True) -> None:
    """Write UTF-8, atomically."""
    with atomic_write(path, overwrite) as stream:
        stream.write(text.encode(errors="backslashreplace"))


@contextmanager
def atomic_folder(path: FilePath, replacing: Collection[str] = ()) -> Iterator[Path]:
    """A folder to fill, whose contents then appear at `path`.

    `path` must be new, or a folder that holds nothing but the names in `replacing`. A folder that exists stays the
    same folder, since it may be a shell's working directory or a mount point.
    """
    path = Path(path)
    target = _resolved(path)
    with _writing(path):
        if path.exists() and (not path.is_dir() or any(entry.name not in replacing for entry in entries_of(path))):
            raise BadInput(f"{path} exists already, and was left as it is; name a new or empty folder")
        _remove_abandoned_drafts(target.parent)
        with _draft_in(target if target.exists() else target.parent, target.name) as draft:
            draft.mkdir()
            yield draft
            if target.exists():
                _move_in(draft, target, replacing)
            else:
                draft.rename(target)


def entries_of(folder: Path) -> list[Path]:
    """What a folder holds, without the drafts of writers."""
    return sorted(entry for entry in folder.iterdir() if not _DRAFT.fullmatch(entry.name))


def lock_file(stream: BinaryIO, wait: bool = False) -> Literal["locked", "busy", "unsupported"]:
    """Lock an open file until it is closed. Windows and some cluster file systems have no such locks."""
    if sys.platform == "win32":
        return "unsupported"
    import fcntl

    try:
        fcntl.flock(stream, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return "busy" if isinstance(error, BlockingIOError) else "unsupported"
    return "locked"


@contextmanager
def _draft_in(folder: Path, name: str) -> Iterator[Path]:
    """A free path inside `folder`, for the file or folder that will be called `name`. What stays there is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(folder)
    while True:  # another writer may remove a draft in the moment before it is locked
        draft = folder / f".{name[:40]}.{os.urandom(6).hex()}.part"
        draft.mkdir()
        with suppress(FileNotFoundError):
            lock = (draft / "lock").open("ab")
            lock_file(lock, wait=True)
            if (draft / "lock").exists():
                break
            lock.close()
    try:
        yield draft / "new"
    finally:
        lock.close()
        shutil.rmtree(draft, ignore_errors=True)


def _remove_abandoned_drafts(folder: Path) -> None:
    if any(_DRAFT.fullmatch(parent.name) for parent in folder.parents):
        return  # the folder is part of a live draft, and listing it for each of its files would be slow
    drafts = []
    with suppress(OSError):
        drafts = [entry for entry in folder.iterdir() if _DRAFT.fullmatch(entry.name) and not entry.is_symlink()]
    for draft in drafts:
        with suppress(OSError):  # it is another user's, or its writer has just finished
            if draft.is_file():  # only a folder can hold a lock
                draft.unlink()
                continue
            with (draft / "lock").open("ab") as lock:
                if lock_file(lock) == "locked":
                    shutil.rmtree(draft)


def _move_in(draft: Path, target: Path, replacing: Collection[str]) -> None:
    """Exchange the entries in `replacing` for the draft's. An error undoes every move, and a kill deletes nothing."""
    # A manifest comes first and goes last, so that a half-moved set is seen to be damaged.
    coming = sorted(draft.iterdir(), key=lambda entry: entry.stem != "manifest")
    going = sorted((target / name for name in replacing), key=lambda entry: entry.stem == "manifest")
    for entry in coming:
        if entry.name not in replacing and os.path.lexists(target / entry.name):
            raise BadInput(f"{target / entry.name} was written meanwhile, and was left as it is")
    old = target / f"old-{os.urandom(3).hex()}"
    moves = [(entry, old / entry.name) for entry in going if os.path.lexists(entry)]
    moves += [(entry, target / entry.name) for entry in coming]
    old.mkdir()
    try:
        for source, destination in moves:
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves):
            if not os.path.lexists(source):
                destination.rename(source)
        old.rmdir()
        raise
    shutil.rmtree(old)


def _resolved(path: Path) -> Path:
    return Path(os.path.realpath(path))


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror or error}") from error
