"""The cache of downloads and builds. An entry appears whole or not at all, and one process makes it.

Beside each entry lie the digests of its files. An entry that no longer has them is made again.
"""

import hashlib
import json
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from fmha_ref.problem.cache import cache_root
from fmha_ref.problem.errors import Unavailable

_checked: set[Path] = set()  # the entries that this process has found whole


def digest(*parts: str | bytes) -> str:
    """A short key for everything that decides an entry's contents."""
    hashes = (hashlib.sha256(part.encode() if isinstance(part, str) else part).digest() for part in parts)
    return hashlib.sha256(b"".join(hashes)).hexdigest()[:24]


def entries(kind: str) -> list[Path]:
    """The folders of the complete entries of one kind."""
    return [entry for entry in _folder_of(kind).glob("*") if not entry.suffix]


def _folder_of(kind: str) -> Path:
    return cache_root().absolute() / "kernels" / kind


def stored(kind: str, key: str, make: Callable[[Path], object], notice: str | None = None) -> Path:
    """The folder of an entry. If it is new, `make` fills it first, and `notice` tells the user what takes so long."""
    entry = _folder_of(kind) / key
    if _is_whole(entry):
        return entry
    if sys.platform == "win32":
        raise Unavailable("real kernels are built and run on Linux only")
    import filelock  # it takes a while to import, and most runs build nothing

    if notice:
        print(f"fmha-ref: {notice}", file=sys.stderr, flush=True)
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(entry.with_name(f"{key}.lock")).acquire()
    except OSError as error:
        raise Unavailable(f"cannot write the cache: {error}. Set FMHA_REF_CACHE to a writable folder") from error
    with lock:
        if not _is_whole(entry):
            partial = entry.with_name(f"{key}.partial")
            shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
            partial.mkdir()
            try:
                make(partial)
                shutil.rmtree(entry, ignore_errors=True)
                _digests_of(entry).write_text(json.dumps(_file_digests(partial)), encoding="utf-8")
                partial.rename(entry)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return entry


def _is_whole(entry: Path) -> bool:
    """Files that have been added since, such as Python's bytecode, do no harm."""
    if not entry.is_dir():
        return False
    if entry in _checked or not _digests_of(entry).exists():  # 0.1.0 wrote no digests
        return True
    try:
        whole = json.loads(_digests_of(entry).read_bytes()).items() <= _file_digests(entry).items()
    except (OSError, ValueError):
        return False
    if whole:
        _checked.add(entry)
    return whole


def _digests_of(entry: Path) -> Path:
    return entry.with_name(f"{entry.name}.digests")


def _file_digests(folder: Path) -> dict[str, str]:
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): digest(path.read_bytes()) for path in files}
