"""The one way in: a case file, or a dump in any number of files or folders (docs/reference/formats.md)."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from fmha_ref.files import dump_names as names
from fmha_ref.files.any_file import CONTAINERS, MAX_ENTRIES, SUFFIXES, TEXT, read_entries
from fmha_ref.files.archive import MappedMember
from fmha_ref.files.dump import case_of_dump
from fmha_ref.files.dump_log import Log, is_named
from fmha_ref.files.entries import Dump, Entries, Header, Skipped, escaped, shortlist
from fmha_ref.files.hints import GAPS, NO_HINTS, Hints
from fmha_ref.files.plain_files import FilePath, errors_about, read_settings
from fmha_ref.files.raw_export import MANIFEST, is_manifest
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput

_SETTINGS = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".txt")
_NO_DATA = (".log", ".md", ".rst", ".html", ".png", ".svg", ".py", ".sh", ".cpp", ".hpp", ".h", ".hip", ".s", ".co")


def load_case(paths: FilePath | Iterable[FilePath], hints: Hints = NO_HINTS) -> Case:
    """One case from all the paths. Nothing in a file is ever run."""
    dumps = _read_paths([paths] if isinstance(paths, str | os.PathLike) else paths, hints)
    if len(dumps) > 1:
        raise BadInput(f"several of {', '.join(dumps)} hold q, k or v, so they are not one dump: give one at a time")
    (case,) = _cases(dumps, hints).values()
    return case


def load_dumps(paths: Iterable[FilePath], hints: Hints = NO_HINTS) -> dict[str, Case]:
    """The cases to verify, by their paths: one for each path if several hold inputs, and otherwise one for all."""
    return _cases(_read_paths(paths, hints), hints)


@dataclass
class _Files:
    """What the files of one dump hold, file by file."""

    log: Log
    cases: dict[Path, Dump] = field(default_factory=dict)  # case files and raw folders
    others: dict[Path, Entries] = field(default_factory=dict)
    named: list[Path] = field(default_factory=list)  # given by name, and not found in a folder
    in_raw_folder: list[Path] = field(default_factory=list)  # beside a manifest that does not list them
    unchecked: list[MappedMember] = field(default_factory=list)

    def read(self, path: Path) -> None:
        if os.path.isdir(path):  # noqa: PTH112 - it never raises
            self._read_folder(path)
        elif not self._is_ignored(path):
            self._add(path, read_entries(path, self.unchecked))
            self.named.append(path)

    def join(self, other: "_Files") -> None:
        self.cases |= other.cases
        self.others |= other.others
        self.named += other.named
        self.unchecked += other.unchecked
        self.in_raw_folder += other.in_raw_folder
        self.log.ignored += other.log.ignored
        self.log.matched |= other.log.matched

    def case(self, dump: Dump) -> Case:
        """The dump's case. Every checksum is tested, except that of a pool of which only a part is read."""
        may_be_paged = names.signs_of_paging(dump.entries) or self.log.hints.names
        if not may_be_paged:  # damage comes before any error that it causes
            self._check_members()
        case = case_of_dump(dump, self.log)
        self._check_members()
        return case

    def _check_members(self) -> None:
        while self.unchecked:
            member = self.unchecked.pop()
            if not any(np.may_share_memory(member.data, pool) for pool in self.log.read_in_part):
                with errors_about(str(member.path)):
                    member.check()

    def inputs(self) -> set[str]:
        """Those of q, k and v that the files hold."""
        if self.cases:
            return set("qkv")
        return names.unpacked(names.meanings_in(_merged(self.others), self.log.hints) & names.QKV)

    def dump(self) -> Dump:
        hints = self.log.hints
        if not self.cases and not self.others:
            raise BadInput(f"there is no dump to read. These files are read: {', '.join(SUFFIXES)}")
        if len(self.cases) > 1:
            first, second, *_ = self.cases
            raise BadInput(f"{first} and {second} are each a whole case: give one at a time, or use `golden check`")
        case = next(iter(self.cases.values()), Dump({}))
        if case.header:
            if not self.others and (hints.shapes or hints.layouts or hints.layout not in (None, "bshd")):
                raise BadInput("a case file states its own shapes and layout: leave out --shape and --layout")
            case = self._without_replaced_outputs(case, case.header)
        by_file = _distinct(self.others, taken=case.entries)
        entries = case.entries | {name: value for held in by_file.values() for name, value in held.items()}
        several = len(self.cases) + len(self.others) > 1
        named = {str(path): tuple(by_file[path]) for path in self.named if several and path in by_file}
        return replace(case, entries=entries, named_files=named)

    def _without_replaced_outputs(self, case: Dump, header: Header) -> Dump:
        """Outputs in other files take the place of a case file's.

        If the case is a recording, such as a golden, it then gives only the inputs, and none of its outputs is checked.
        """
        hints = self.log.hints
        beside = _merged({path: held for path, held in self.others.items() if path not in self.in_raw_folder})
        beside = {name: value for name, value in beside.items() if not any(is_named(name, x) for x in hints.ignore)}
        given = names.OUTPUTS & names.meanings_in(beside, hints)
        if not given:
            return case
        replaced = names.unpacked(given)
        if header.evidence:
            backward_only = (hints.pass_ or case.entries.get("pass")) == "backward"
            replaced |= names.OUTPUTS - {"o", "lse"} if backward_only else names.OUTPUTS
        note = f"the inputs are the case file's, and {', '.join(sorted(given))} from the other files"
        dropped = [name for name in case.entries if name in replaced]
        if dropped:
            note += f". Not checked: the case file's own {', '.join(dropped)}"
        missing = tuple(name for name in header.missing if name not in replaced)
        header = replace(header, tensors=header.tensors - replaced, missing=missing, outputs_replaced=True)
        entries = {name: value for name, value in case.entries.items() if name not in dropped}
        return replace(case, entries=entries, header=header, notes=(*case.notes, note))

    def _read_folder(self, folder: Path) -> None:
        paths = _listed(folder)
        manifest = folder / MANIFEST
        if is_manifest(manifest):
            self._add(manifest, read_entries(manifest))
            in_manifest = {manifest, *(folder / f"{name}.bin" for name in self.cases[manifest].entries)}
            paths = [path for path in paths if path not in in_manifest]
            self.in_raw_folder = paths
        for path in paths:
            if self._is_ignored(path):
                continue
            if path.is_dir():
                self.others[path] = {f"{path.name}/{inner.name}": _skipped(inner) for inner in _listed(path)}
            else:
                self._add(path, _read_if_data(path, self.unchecked))

    def _add(self, path: Path, content: Dump | Entries) -> None:
        if isinstance(content, Dump):
            self.cases[path] = content
        else:
            self.others[path] = content

    def _is_ignored(self, path: Path) -> bool:
        """A file that --ignore names with its suffix is not opened."""
        patterns = [x for x in self.log.hints.ignore if "." in x and (is_named(path.name, x) or Path(x) == path)]
        if patterns:
            self.log.matched.update(patterns)
            self.log.ignored.append(escaped(path.name))
        return bool(patterns)


def _read_paths(paths: Iterable[FilePath], hints: Hints) -> dict[str, _Files]:
    """Two paths that each hold a q, a k or a v are two dumps. Merged, a good one would cover for a bad one."""
    parts: dict[str, _Files] = {}
    for path in paths:
        label = re.sub(r"\.meta$", ".bin", os.fspath(path))  # it is read with its .bin, also where * names both
        if label not in parts:
            parts[label] = _Files(Log(hints))
            parts[label].read(Path(label))
    holders = Counter(name for files in parts.values() for name in files.inputs())
    if max(holders.values(), default=0) > 1:
        return parts
    whole = _Files(Log(hints))
    for files in parts.values():
        whole.join(files)
    return {next(iter(parts), ""): whole}


def _cases(dumps: dict[str, _Files], hints: Hints) -> dict[str, Case]:
    cases = {}
    entries: Entries = {}
    matched = {GAPS}
    for label, files in dumps.items():
        with errors_about(label) if len(dumps) > 1 else nullcontext():
            dump = files.dump()
            cases[label] = files.case(dump)
        entries |= dump.entries
        matched |= files.log.matched
    for pattern in hints.ignore:
        if pattern not in matched:  # a misspelt name must not look as if it had worked
            raise BadInput(f"--ignore {pattern} names nothing in the dump, which has {shortlist(entries)}")
    return cases


def _listed(folder: Path) -> list[Path]:
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.suffix != ".meta")
    except OSError as error:
        raise BadInput(f"{folder}: cannot read it: {error.strerror}") from error
    if len(paths) > MAX_ENTRIES:
        raise BadInput(f"{folder} has over {MAX_ENTRIES} files; name those of one attention call")
    return paths


def _read_if_data(path: Path, unchecked: list[MappedMember]) -> Dump | Entries:
    """A log or a README beside the tensors is skipped, and so is an empty file that no tensor is named like."""
    suffix = path.suffix.lower()
    if suffix in SUFFIXES:
        try:
            return read_entries(path, unchecked)
        except BadInput:
            may_be_prose = suffix in TEXT or _skipped(path).file_size == 0
            if suffix in CONTAINERS or names.is_known(path.stem) or not may_be_prose:
                raise
    return {path.name: _skipped(path)}


def _skipped(path: Path) -> Skipped:
    size = path.stat().st_size if path.is_file() else 0
    settings = read_settings(path) if size and path.suffix.lower() in _SETTINGS else ()
    return Skipped(f"{size} bytes that were not read", path.suffix.lower() not in _NO_DATA, size, settings)


def _distinct(contents: dict[Path, Entries], taken: Collection[str] = ()) -> dict[Path, Entries]:
    """Rename the entries whose name several files use, or that is `taken`, by their file: `ours.o`, `reference.o`."""
    owners: dict[str, list[Path]] = {}
    for path, entries in contents.items():
        for name in entries:
            owners.setdefault(name, []).append(path)
    renamed: dict[Path, Entries] = {path: {} for path in contents}
    for name, paths in owners.items():
        choices = ([path.stem for path in paths], [path.name for path in paths], [str(path) for path in paths])
        labels = next(choice for choice in choices if len(set(choice)) == len(paths))
        is_shared = len(paths) > 1 or name in taken
        for label, path in zip(labels, paths, strict=True):
            renamed[path][f"{label.replace('.', '_')}.{name}" if is_shared else name] = contents[path][name]
    return renamed


def _merged(contents: dict[Path, Entries]) -> Entries:
    return {name: value for entries in _distinct(contents).values() for name, value in entries.items()}
