"""The one way in: a case file, or a dump in any number of files or folders (docs/reference/formats.md)."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from fmha_ref.files import names
from fmha_ref.files.contents import Dump
from fmha_ref.files.dump import case_of_dump
from fmha_ref.files.entries import CONTAINERS, MAX_ENTRIES, SUFFIXES, TEXT, read_entries
from fmha_ref.files.hints import Hints
from fmha_ref.files.ignoring import check_matched, is_named
from fmha_ref.files.log import Log
from fmha_ref.files.plain_files import read_settings
from fmha_ref.files.raw_export import MANIFEST, is_manifest
from fmha_ref.files.stored import Entries, Skipped
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, FmhaError

PathLike = str | os.PathLike[str]

_NO_HINTS = Hints()
_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt")
_NO_DATA = (".log", ".md", ".rst", ".html", ".png", ".svg", ".py", ".sh", ".cpp", ".hpp", ".h", ".hip", ".s", ".co")


@dataclass
class _Files:
    """What some paths hold, file by file."""

    cases: dict[Path, Dump] = field(default_factory=dict)  # case files and raw folders
    others: dict[Path, Entries] = field(default_factory=dict)
    named: list[Path] = field(default_factory=list)  # given by name, and not found in a folder
    in_raw_folder: list[Path] = field(default_factory=list)  # beside a manifest that does not list them
    log: Log = field(default_factory=Log)


def load_case(paths: PathLike | Iterable[PathLike], hints: Hints = _NO_HINTS) -> Case:
    """One case from all the paths. Nothing in a file is ever run."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    parts = _read_each(given, hints)
    if _are_separate(parts.values(), hints):
        raise BadInput(f"several of {', '.join(parts)} hold q, k or v, so they are not one dump: give one at a time")
    return _cases({"": _joined(parts.values())}, hints)[""]


def load_dumps(paths: Iterable[PathLike], hints: Hints = _NO_HINTS) -> dict[str, Case]:
    """The cases to verify, by their paths: one for each path, or one for all."""
    parts = _read_each(paths, hints)
    if _are_separate(parts.values(), hints):
        return _cases(parts, hints)
    return _cases({next(iter(parts), ""): _joined(parts.values())}, hints)


def _cases(dumps: dict[str, _Files], hints: Hints) -> dict[str, Case]:
    cases = {}
    entries: list[str] = []
    for label, files in dumps.items():
        try:
            dump = _dump(files, hints)
            cases[label] = case_of_dump(dump, hints, files.log)
        except FmhaError as error:
            if len(dumps) == 1:
                raise
            raise type(error)(f"{label}: {error}") from error
        entries += dump.entries
    check_matched(hints.ignore, [files.log for files in dumps.values()], dict.fromkeys(entries))
    return cases


def _are_separate(parts: Iterable[_Files], hints: Hints) -> bool:
    """Two paths that each hold a q, a k or a v are two dumps. Merged, a good one would cover for a bad one."""
    holders = Counter(name for files in parts for name in _inputs_in(files, hints))
    return max(holders.values(), default=0) > 1


def _inputs_in(files: _Files, hints: Hints) -> set[str]:
    if files.cases:
        return set("qkv")
    entries = _merge(files.others)
    found = names.candidates(entries).keys() | names.mapped_in(entries, hints.names).keys()
    return {part for name in found & names.QKV for part in name}


def _joined(parts: Iterable[_Files]) -> _Files:
    whole = _Files()
    for part in parts:
        whole.cases |= part.cases
        whole.others |= part.others
        whole.named += part.named
        whole.in_raw_folder += part.in_raw_folder
        whole.log.ignored += part.log.ignored
        whole.log.matched |= part.log.matched
    return whole


def _read_each(paths: Iterable[PathLike], hints: Hints) -> dict[str, _Files]:
    """A .meta is read with its .bin, also where a shell's * names both."""
    labels = (re.sub(r"\.meta$", ".bin", os.fspath(path)) for path in paths)
    return {label: _read(Path(label), hints) for label in dict.fromkeys(labels)}


def _read(path: Path, hints: Hints) -> _Files:
    files = _Files()
    if os.path.isdir(path):  # noqa: PTH112 - it never raises
        _read_folder(path, hints, files)
    elif not _is_ignored(path, hints, files.log):
        _add(files, path, read_entries(path))
        files.named.append(path)
    return files


def _add(files: _Files, path: Path, content: Dump | Entries) -> None:
    if isinstance(content, Dump):
        files.cases[path] = content
    else:
        files.others[path] = content


def _is_ignored(path: Path, hints: Hints, log: Log) -> bool:
    """A file that --ignore names with its suffix is not opened."""
    patterns = [x for x in hints.ignore if "." in x and (is_named(path.name, x) or Path(x) == path)]
    if patterns:
        log.matched.update(patterns)
        log.ignored.append(names.printable(path.name))
    return bool(patterns)


def _read_folder(folder: Path, hints: Hints, files: _Files) -> None:
    paths = _listed(folder)
    manifest = folder / MANIFEST
    if is_manifest(manifest):
        _add(files, manifest, read_entries(manifest))
        in_manifest = {manifest, *(folder / f"{name}.bin" for name in files.cases[manifest].entries)}
        paths = files.in_raw_folder = [path for path in paths if path not in in_manifest]
    for path in paths:
        if _is_ignored(path, hints, files.log):
            continue
        if path.is_dir():
            files.others[path] = {f"{path.name}/{inner.name}": _skipped(inner) for inner in _listed(path)}
        else:
            _add(files, path, _read_if_data(path))


def _listed(folder: Path) -> list[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.suffix != ".meta")
    except OSError as error:
        raise BadInput(f"{folder}: cannot read it: {error.strerror}") from error
    if len(paths) > MAX_ENTRIES:
        raise BadInput(f"{folder} has over {MAX_ENTRIES} files; name those of one attention call")
    return paths


def _read_if_data(path: Path) -> Dump | Entries:
    """A log or a README beside the tensors is skipped, and so is an empty file that no tensor is named like."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        return {path.name: _skipped(path)}
    try:
        return read_entries(path)
    except BadInput:
        may_be_prose = suffix in TEXT or _skipped(path).size == 0
        if suffix in CONTAINERS or names.is_known(path.stem) or not may_be_prose:
            raise
        return {path.name: _skipped(path)}


def _skipped(path: Path) -> Skipped:
    size = path.stat().st_size if path.is_file() else 0
    settings = read_settings(path) if size and path.suffix.lower() in _SETTINGS else ()
    return Skipped(f"{size} bytes that were not read", path.suffix.lower() not in _NO_DATA, size, settings)


def _dump(files: _Files, hints: Hints) -> Dump:
    if not files.cases and not files.others:
        raise BadInput(f"there is no dump to read. These files are read: {', '.join(SUFFIXES)}")
    if len(files.cases) > 1:
        first, second, *_ = files.cases
        raise BadInput(f"{first} and {second} are each a whole case: give one at a time, or use `golden check`")
    case = next(iter(files.cases.values()), Dump({}))
    if case.header:
        if not files.others and (hints.shapes or hints.layouts or hints.layout not in (None, "bshd")):
            raise BadInput("a case file states its own shapes and layout: leave out --shape and --layout")
        case = _without_own_outputs(case, files, hints)
    by_file = _distinct(files.others, taken=case.entries)
    entries = case.entries | {name: value for held in by_file.values() for name, value in held.items()}
    several = len(files.cases) + len(files.others) > 1
    named = {str(path): tuple(by_file[path]) for path in files.named if several and path in by_file}
    return replace(case, entries=entries, named_files=named)


def _without_own_outputs(case: Dump, files: _Files, hints: Hints) -> Dump:
    """Outputs in other files take the place of a case file's.

    If the case is a recording, such as a golden, it then only poses the problem, and none of its outputs is checked.
    """
    assert case.header
    beside = _merge({path: held for path, held in files.others.items() if path not in files.in_raw_folder})
    beside = {name: value for name, value in beside.items() if not any(is_named(name, x) for x in hints.ignore)}
    given = names.OUTPUTS & (names.candidates(beside).keys() | names.mapped_in(beside, hints.names).keys())
    if not given:
        return case
    replaced = {part for name in given for part in {"dqkv": ("dq", "dk", "dv"), "dkv": ("dk", "dv")}.get(name, [name])}
    if case.header.evidence:
        backward_only = (hints.pass_ or case.entries.get("pass")) == "backward"
        replaced |= names.OUTPUTS - ({"o", "lse"} if backward_only else set())
    dropped = [name for name in case.entries if name in replaced]
    note = f"the inputs are the case file's, and {', '.join(sorted(given))} from the other files"
    note += f". Not checked: the case file's own {', '.join(dropped)}" if dropped else ""
    header = replace(
        case.header,
        tensors=case.header.tensors - replaced,
        missing=tuple(name for name in case.header.missing if name not in replaced),
        only_poses=True,
    )
    entries = {name: value for name, value in case.entries.items() if name not in dropped}
    return replace(case, entries=entries, header=header, notes=(*case.notes, note))


def _distinct(contents: dict[Path, Entries], taken: Iterable[str] = ()) -> dict[Path, Entries]:
    """A name that several files use is told apart by the file: `ours.o` and `reference.o`."""
    owners: dict[str, list[Path]] = {}
    for path, entries in contents.items():
        for name in entries:
            owners.setdefault(name, []).append(path)
    taken = set(taken)
    renamed: dict[Path, Entries] = {path: {} for path in contents}
    for name, paths in owners.items():
        labels = ([path.stem for path in paths], [path.name for path in paths], [str(path) for path in paths])
        distinct = next(label for label in labels if len(set(label)) == len(paths))
        for label, path in zip(distinct, paths, strict=True):
            shared = len(paths) > 1 or name in taken
            renamed[path][f"{label.replace('.', '_')}.{name}" if shared else name] = contents[path][name]
    return renamed


def _merge(contents: dict[Path, Entries]) -> Entries:
    return {name: value for entries in _distinct(contents).values() for name, value in entries.items()}
