"""Which release a checkout of AITER is, and whether its objects are those that the model was held to.

files.json has the start of the SHA-256 of each object, and of a few files of the host. An entry holds from the release
that it names until the next entry; null means that the file is gone. `python -m tests.regenerate aiter` writes it.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from fmha_ref.families.aiter.releases import AITER_2026, RELEASES, ROWS, TAGS, AiterRelease, release_of
from fmha_ref.families.aiter.v3.objects import BackwardObject, V3Object
from fmha_ref.families.plans.source_text import until_edited
from fmha_ref.families.plans.sources import Sources, find_in_checkout
from fmha_ref.families.plans.stages import FromCheckout
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem

FILES = Path(__file__).with_name("files.json")
HISTORY = (*TAGS, AITER_2026.name)  # the releases that files.json speaks of, oldest first

Digests = dict[str, str]  # by the path in a checkout


@until_edited
def file_digest(path: Path) -> str:
    """A file's digest, as files.json has it."""
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def source_folder(root: Path) -> Path:
    """The folder that holds hsa/ and csrc/: the root of a checkout, or aiter_meta/ of an installed package."""
    return find_in_checkout(root, (".", "aiter_meta"), "hsa", "--aiter-root", "AITER")


def folder_of(root: Path) -> Path | None:
    """The same, or None if this is no checkout of AITER."""
    try:
        return source_folder(root)
    except BadInput:
        return None


def from_checkout(spec: Spec, problem: Problem, sources: Sources) -> FromCheckout:
    """The release whose files differ least from those under `--aiter-root`. A stated `version` stays."""
    if sources.aiter_root is None:
        return FromCheckout({})
    rows, unknown = _nearest_releases(source_folder(sources.aiter_root))
    if (source_folder(sources.aiter_root) / "hsa/gfx1250").is_dir():
        rows = list(dict.fromkeys(launching(spec.arch, row) for row in rows))
    if "version" in spec.options:
        stated = release_of(spec).name
        if stated in (row.name for row in rows):
            return FromCheckout({})
        return FromCheckout({}, (f"--aiter-root is nearest to {rows[0]}, but the spec says version={stated}.",))

    note = f"--aiter-root is taken as {rows[0]}"
    if unknown:
        note += f", the nearest release that is modelled. It differs from that in {len(unknown)} of its attention files"
    if host := [path for path in unknown if not path.endswith(".co")]:
        note += f". Its {' and '.join(host)} cannot be run here, so that release's host code stands in"
    if rows[1:]:
        note += f". Its files fit {' and '.join(row.name for row in rows[1:])} as well; state version= to choose"
    return FromCheckout({"version": rows[0].name}, (f"{note}.",))


def launching(arch: str, release: AiterRelease) -> AiterRelease:
    """The release, or for gfx1250 objects that came before their host, the first that has one."""
    if arch != "gfx1250" or release.gfx1250:
        return release
    return next(row for row in TAGS.values() if row.gfx1250)


def release_for(folders: Sequence[Path], changed: Sequence[str]) -> AiterRelease:
    """The release whose host launches both of two `source_folder`s, which differ in these files.

    A new object comes with the host code that it needs. So it is the release that first had one, if that is later than
    the nearest.
    """
    order = [RELEASES[name] for name in HISTORY]
    found = [_nearest_releases(folder)[0][0] for folder in folders]
    for path, digest in ((path, file_digest(f / path)) for f in folders for path in changed if (f / path).is_file()):
        found += [RELEASES[name] for name, known in _entries().get(path, {}).items() if known == digest][:1]
    return max(found, key=order.index)


def other_objects(kernel: V3Object, sources: Sources) -> Iterator[str]:
    """A sentence for each object of this pass that is not, under `--aiter-root`, the one that its release has."""
    if sources.aiter_root is None:
        return
    folder = source_folder(sources.aiter_root)
    usual = _paths(replace(kernel, listed={}))
    for stage, path in _paths(kernel).items():
        if sources.given_object(stage) or not (folder / path).is_file():
            continue
        found = file_digest(folder / path)
        if path != usual[stage]:
            yield f"The checkout's table gives {path}, where {kernel.release} runs {usual[stage]}."
        elif found != _files_of(kernel.release).get(path):
            owners = [row for row in ROWS if _files_of(row).get(path) == found]
            whose = f"that of {owners[0]}" if owners else "that of no release that is modelled"
            yield f"{path} is not the object that the model of {kernel.release} was held to. It is {whose}."


def first_with_these_objects(kernel: V3Object) -> AiterRelease:
    """The first of `ROWS` that runs the very files of this pass. What is recorded of either is evidence for both."""
    release = kernel.release
    if release.departures:
        return release
    own = _files_of(release)
    paths = _paths(kernel).values()
    uses_ck = isinstance(kernel, BackwardObject) and not kernel.dot_do_o
    for row in ROWS:
        same_stages = not uses_ck or (row.ck, row.own_stages) == (release.ck, release.own_stages)
        if same_stages and all(_files_of(row).get(path) == own.get(path) for path in paths):
            return row
    return release


def _paths(kernel: V3Object) -> dict[str, str]:
    return {stage: f"hsa/{kernel.arch}/{file}" for stage, file in kernel.files.items()}


def _nearest_releases(folder: Path) -> tuple[list[AiterRelease], list[str]]:
    """The releases that fit best, newest first, and those of the folder's files that are not theirs.

    A checkout may be partial, so a file that it lacks only breaks a tie.
    """
    found = {}
    for path in _entries():
        for candidate in (folder / path, folder.parent / path):  # an installed aiter/ lies beside aiter_meta/
            if candidate.is_file():
                found[path] = file_digest(candidate)
                break
    if not found:
        raise BadInput(f"--aiter-root holds none of AITER's attention objects under {folder / 'hsa'}")

    def distance(files: Digests) -> tuple[int, int]:
        return sum(files.get(path) != digest for path, digest in found.items()), len(files.keys() - found.keys())

    distances = {name: distance(files) for name, files in reversed(_history().items())}
    least = min(distances.values())
    nearest = dict.fromkeys(RELEASES[name] for name in distances if distances[name] == least)
    best = next(_history()[name] for name in distances if distances[name] == least)
    return list(nearest), [path for path, digest in found.items() if best.get(path) != digest]


@cache
def _entries() -> dict[str, dict[str, str | None]]:
    entries: dict[str, dict[str, str | None]] = json.loads(FILES.read_text(encoding="utf-8"))
    return entries


@cache
def _history() -> dict[str, Digests]:
    """The files of each release of `HISTORY`."""
    history = {}
    latest: dict[str, str | None] = {}
    for name in HISTORY:
        latest |= {path: entry[name] for path, entry in _entries().items() if name in entry}
        history[name] = {path: digest for path, digest in latest.items() if digest}
    return history


@cache
def _files_of(release: AiterRelease) -> Digests:
    """A row's tags all have the same objects. A row that is not recorded has none."""
    return next((files for name, files in _history().items() if RELEASES[name].name == release.name), {})
