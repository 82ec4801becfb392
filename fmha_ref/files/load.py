"""The one way in: a case file, or a dump in any number of files or folders (docs/files.md)."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from fmha_ref.files import names
from fmha_ref.files.dump import case_of_dump, with_outputs
from fmha_ref.files.entries import CONTAINERS, MAX_ENTRIES, SUFFIXES, TEXT, read_entries
from fmha_ref.files.hints import Hints
from fmha_ref.files.raw_export import MANIFEST, is_manifest
from fmha_ref.files.stored import Entries
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput

_NO_HINTS = Hints()


class SeveralCases(BadInput):
    """The files are not the parts of one dump."""


def load_case(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]], hints: Hints = _NO_HINTS) -> Case:
    """Nothing in a file is ever run. `Case.notes` says what was inferred, assumed or not used."""
    notes: list[str] = []
    files = _files([paths] if isinstance(paths, str | os.PathLike) else paths, notes)
    contents = {path: read_entries(path) for path in files}
    cases = {path: content for path, content in contents.items() if isinstance(content, Case)}
    entries = _merge({path: content for path, content in contents.items() if not isinstance(content, Case)})
    if len(cases) > 1:
        first, second, *_ = cases
        raise SeveralCases(f"{first} and {second} are each a whole case: give one at a time, or use `golden check`")
    if not cases:
        return _exact_inputs(case_of_dump(entries, hints, notes))
    (case,) = cases.values()
    if entries:
        return _exact_inputs(with_outputs(_overridden(case, hints), entries, hints, notes))
    if hints.shapes or hints.layout not in (None, "bshd"):
        raise BadInput("a case file states its own shapes and layout: leave out --shape and --layout")
    return _overridden(_mapped(case, hints), hints)


def load_dumps(paths: Iterable[str | os.PathLike[str]], hints: Hints = _NO_HINTS) -> dict[str, Case]:
    """Paths that are each a whole dump are read apart; otherwise they are the files of one."""
    labels = [os.fspath(path) for path in paths]
    try:
        return {label: load_case(label, hints) for label in labels}
    except BadInput as alone:
        if len(labels) == 1:
            raise
        try:
            return {labels[0]: load_case(labels, hints)}
        except SeveralCases:
            raise alone from None


def _exact_inputs(case: Case) -> Case:
    """An input that lost digits changes the outputs, and the kernel would be blamed for it."""
    if lossy := [name for name in case.inputs if name in case.digits]:
        raise BadInput(
            f"{lossy[0]} is an input of the {case.pass_} pass, and as text it kept {case.digits[lossy[0]]} digits, "
            "which do not give its float32 bits back. Save it as raw bytes, or with 9 digits"
        )
    if case.pass_ == "both" and "lse" in case.digits:
        note = (
            "the gradients are checked from the model's lse: that holds only if this kernel's forward made the dump's"
        )
        return replace(case, notes=(*case.notes, note))
    return case


def _files(paths: Iterable[str | os.PathLike[str]], notes: list[str]) -> list[Path]:
    files: list[Path] = []
    for path in map(Path, paths):
        files += _in_folder(path, notes) if os.path.isdir(path) else [path]  # noqa: PTH112 - it never raises
    if not files:
        raise BadInput(f"there is no dump to read. These files are read: {', '.join(SUFFIXES)}")
    # A .meta is read with its .bin, also where a shell's * names both.
    return list(dict.fromkeys(path.with_suffix(".bin") if path.suffix == ".meta" else path for path in files))


def _in_folder(folder: Path, notes: list[str]) -> list[Path]:
    try:
        listed = sorted(path for path in folder.iterdir() if not path.name.startswith(".") and path.suffix != ".meta")
    except OSError as error:
        raise BadInput(f"{folder}: cannot read it: {error.strerror}") from error
    if len(listed) > MAX_ENTRIES:
        raise BadInput(f"{folder} has over {MAX_ENTRIES} files; name those of one attention call")
    if is_manifest(folder / MANIFEST):
        return [folder / MANIFEST]
    files = [path for path in listed if _is_data(path)]
    if others := [path.name for path in listed if path not in files]:
        notes.append(f"not read: {', '.join(others[:24])}{' and more' * (len(others) > 24)}")
    return files


def _is_data(path: Path) -> bool:
    """A log or a README beside the tensors is none, and nor is an empty file that no tensor is named like."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES or not path.is_file():
        return False
    if suffix in CONTAINERS or names.is_known(path.stem):
        return True
    try:
        return path.stat().st_size > 0 and (suffix not in TEXT or bool(read_entries(path)))
    except BadInput:
        return False


def _merge(contents: dict[Path, Entries]) -> Entries:
    """A name that several files use is told apart by the file: `ours.o` and `reference.o`."""
    owners: dict[str, list[Path]] = {}
    for path, entries in contents.items():
        for name in entries:
            owners.setdefault(name, []).append(path)
    merged: Entries = {}
    for name, paths in owners.items():
        labels = ([path.stem for path in paths], [path.name for path in paths], [str(path) for path in paths])
        distinct = next(label for label in labels if len(set(label)) == len(paths))
        for label, path in zip(distinct, paths, strict=True):
            merged[name if len(paths) == 1 else f"{label.replace('.', '_')}.{name}"] = contents[path][name]
    return merged


def _mapped(case: Case, hints: Hints) -> Case:
    if missing := [theirs for theirs in hints.names.values() if theirs not in case.tensors]:
        raise BadInput(f"--map names {missing[0]!r}, but the case file has only {', '.join(case.tensors)}")
    return replace(case, tensors=case.tensors | {ours: case.tensors[theirs] for ours, theirs in hints.names.items()})


def _overridden(case: Case, hints: Hints) -> Case:
    if hints.dtype not in (None, case.problem.dtype, case.tensors["q"].dtype.name.removeprefix("float8_")):
        raise BadInput(f"--dtype is {hints.dtype}, but the case file holds {case.problem.dtype}")
    options = hints.override({"mask": case.problem.mask, "window": case.problem.window})
    return replace(case, problem=replace(case.problem, **options), pass_=hints.pass_ or case.pass_)
