"""Hidden `.part` files and folders, which hold an output until it is whole.

A writer locks its draft. The lock ends with the process, so a draft that nobody has locked was left by a kill.
"""

import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_NAME = re.compile(r"\..{0,40}\.[0-9a-f]{12}\.part", re.DOTALL)


def is_draft(path: Path) -> bool:
    return bool(_NAME.fullmatch(path.name))


@contextmanager
def draft_in(folder: Path, name: str) -> Iterator[Path]:
    """A free path inside `folder`, for the file or folder that will be called `name`. What stays there is removed."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_abandoned(folder)
    draft, lock = _new_draft(folder, name)
    try:
        yield draft / "new"
    finally:
        lock.close()
        shutil.rmtree(draft, ignore_errors=True)


def remove_abandoned(folder: Path) -> None:
    """Remove the drafts that killed writers left in a folder."""
    if any(is_draft(parent) for parent in folder.parents):
        return  # the folder is part of a live draft, and listing it for each of its files would be slow
    with suppress(OSError):
        for draft in folder.iterdir():
            if is_draft(draft) and not draft.is_symlink():
                _remove_if_abandoned(draft)


def _remove_if_abandoned(draft: Path) -> None:
    with suppress(OSError):  # it is another user's, or its writer has just finished
        if draft.is_file():  # only a folder can hold a lock
            draft.unlink()
            return
        with (draft / "lock").open("ab") as lock:
            if _take(lock, wait=False):
                shutil.rmtree(draft)


def _new_draft(folder: Path, name: str) -> tuple[Path, BinaryIO]:
    """Another writer may remove a draft in the moment before it is locked. Then a new one is made."""
    while True:
        draft = folder / f".{name[:40]}.{os.urandom(6).hex()}.part"
        draft.mkdir()
        with suppress(FileNotFoundError):
            lock = (draft / "lock").open("ab")
            _take(lock, wait=True)
            if (draft / "lock").exists():
                return draft, lock
            lock.close()


def _take(lock: BinaryIO, wait: bool) -> bool:
    """False if another process holds the lock, or if the file system has no locks."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.flock(lock, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
