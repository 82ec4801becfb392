"""Finding the goldens in a folder. What may be a damaged golden is refused, and whatever else is not read is named."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fmha_ref.files import raw_export
from fmha_ref.files.atomic_write import entries_of
from fmha_ref.files.case_file import is_case_file
from fmha_ref.files.plain_files import read_text
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import BACKWARD_OUTPUTS, FORWARD_OUTPUTS
from fmha_ref.workflows.goldens.manifest import MANIFEST, Manifest, is_manifest, read_manifest

CASES = Path(__file__).parents[1] / "cases"  # recorded cases that ship inside the package
_RAW_FILES = {f"{name}.bin" for name in ("q", "k", "v", *FORWARD_OUTPUTS, *BACKWARD_OUTPUTS)}


@dataclass(frozen=True)
class GoldenFiles:
    """What `golden check` finds under one path."""

    sets: dict[Path, Manifest] = field(default_factory=dict)
    cases: list[Path] = field(default_factory=list)  # case files and raw folders' manifests that no set lists
    not_read: list[Path] = field(default_factory=list)


def find_goldens(path: Path) -> GoldenFiles:
    """Find the goldens in a manifest, a case file, or a folder with any of them at any depth."""
    if path.is_dir():
        return _search(path)
    if path.suffix.lower() == ".json":
        return GoldenFiles(sets={path: read_manifest(path)})
    return GoldenFiles(cases=[path])


def _search(folder: Path) -> GoldenFiles:
    found = GoldenFiles()
    paths = list(_walk(folder, seen=set()))
    visible = {path for path in paths if not path.name.startswith(".") and not path.is_dir()}
    for path in sorted(visible):
        if path.suffix.lower() == ".json" and _may_be_manifest(path):
            found.sets[path] = read_manifest(path)
    listed = {path.parent / name for path, manifest in found.sets.items() for name in manifest.files}
    for path in paths:
        if path in found.sets or path in listed:
            continue
        if path not in visible:
            found.not_read.append(path)
        elif _may_be_case(path):
            found.cases.append(path)
        elif path.suffix == ".bin" and path.with_name(raw_export.MANIFEST) in visible:
            continue  # it is read with that manifest
        elif path.name in _RAW_FILES:
            raise BadInput(f"{path.parent} holds {path.name}, but no {raw_export.MANIFEST}. Restore it, or use verify")
        else:
            found.not_read.append(path)
    if not found.sets and not found.cases:
        raise BadInput(f"{folder} holds no golden: no {MANIFEST} with cases, and no .safetensors file")
    return found


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Each file, and each folder that is hidden or empty. Links are followed, and no folder is entered twice."""
    seen.add(folder.resolve())
    for entry in entries_of(folder):
        if entry.name.startswith("."):
            yield entry
        elif not entry.exists():
            raise BadInput(f"{entry} is a link to {entry.readlink()}, which does not exist. Restore it, or remove it")
        elif not entry.is_dir() or not entries_of(entry):
            yield entry
        elif entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _may_be_manifest(path: Path) -> bool:
    """Only whole JSON with other contents is known to be another program's file."""
    if not path.is_file() or is_manifest(path):
        return True
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return True
    return not stored or (isinstance(stored, dict) and {"form", "cases"} <= stored.keys())


def _may_be_case(path: Path) -> bool:
    if path.suffix.lower() == ".safetensors" or path.name == raw_export.MANIFEST:
        return True
    return raw_export.is_manifest(path) or is_case_file(path)
