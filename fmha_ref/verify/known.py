"""Lists of known findings: the user's own, and the harmless ones of the vendors' kernels.

docs/find-stray-accesses.md shows how to use them.
"""

import functools
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from fmha_ref.atomics.report import FAULTS, Finding
from fmha_ref.backends.interface import DEVICE_FAILURES
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.registry import KNOWN_LISTS
from fmha_ref.files.atomic_write import write_text
from fmha_ref.files.entries import describe
from fmha_ref.files.plain_files import FilePath, read_text, reading
from fmha_ref.problem.errors import BadInput

FORMAT = "fmha-ref-known/1"
_MAX_BYTES = 2**20
_KEY_FIELDS = ("kind", "tensor", "stage")
_LOSES_A_RESULT = ("unwritten", "lost_write", "overlap", *DEVICE_FAILURES)
_OVERWRITES = ("neighbour_write", "misplaced_write")
_ACCUMULATED = ("dq_acc", "dq")  # a tile's padding adds zeros to these, where a store would replace a value
Key = tuple[str, str, str]


@dataclass(frozen=True)
class KnownFinding:
    """One entry of a list: a finding that is accepted on any shape, and after a rebuild."""

    key: Key  # kind, tensor and stage
    instances: tuple[str, ...] = ()  # patterns of `ARCH/INSTANCE`. If there are any, it holds for those kernels only
    objects: tuple[str, ...] = ()  # the starts of SHA-256 digests. If there are any, it holds for those objects only
    pairs: tuple[tuple[str, int], ...] = ()  # of a hazard. If there are any, it holds for at most so many of each kind
    why: str = field(default="", compare=False)  # the user's own words

    def covers(self, finding: Finding, instances: Iterable[str], objects: Iterable[str]) -> bool:
        """Whether it accepts a finding of these instances, which ran from code objects with these digests."""
        if finding.key != self.key or (self.pairs and finding.pair_counts - Counter(dict(self.pairs))):
            return False
        if self.instances and not any(fnmatchcase(name, pattern) for name in instances for pattern in self.instances):
            return False
        return not self.objects or any(digest.startswith(self.objects) for digest in objects)


Known = tuple[KnownFinding, ...]


def is_listed(finding: Finding, known: Known, kernel: Kernel, objects: Iterable[str] = ()) -> bool:
    """Whether the user's list or a vendor's has this finding, and a list is allowed to accept it."""
    instances = [f"{kernel.spec.arch}/{name}" for name in kernel.instances.values()]
    return _can_be_known(finding) and any(each.covers(finding, instances, objects) for each in (*known, *_vendors()))


def is_usual_hazard(finding: Finding, kernel: Kernel) -> bool:
    """Whether some shipped object for this GPU has a hazard of this kind, tensor and stage."""
    any_object = (replace(each, objects=()) for each in _vendors() if each.objects)
    return bool(finding.pairs) and is_listed(finding, tuple(any_object), kernel)


@functools.cache
def _vendors() -> Known:
    return tuple(entry for path in KNOWN_LISTS for entry in read_known(path))


def _can_be_known(finding: Finding) -> bool:
    """False if its addresses alone show that it changes a result. No list accepts such a finding."""
    overwrites = finding.kind in _OVERWRITES and finding.tensor not in _ACCUMULATED
    return not (finding.real or overwrites or finding.kind in _LOSES_A_RESULT)


def split_keys(findings: Iterable[Finding]) -> tuple[set[Key], set[Key]]:
    """The keys of the findings that a list can accept, and the keys of the others."""
    findings = list(findings)
    harmful = {finding.key for finding in findings if not _can_be_known(finding)}
    return {finding.key for finding in findings} - harmful, harmful


def read_known(path: FilePath | None) -> Known:
    """Read a list that `write_known` or the user wrote. Without a path, the list is empty."""
    if path is None:
        return ()
    with reading(Path(path)):
        text = read_text(Path(path), _MAX_BYTES)
        try:
            stored = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"it is not JSON: {error}. Make a list of known findings with --write-known") from error
        has_format = isinstance(stored, dict) and stored.get("format") == FORMAT
        if not has_format or not isinstance(stored.get("findings"), list):
            raise BadInput(f"it is not a list of known findings in the format {FORMAT}. Make one with --write-known")
        return tuple(_entry(number, entry) for number, entry in enumerate(stored["findings"], 1))


def _entry(number: int, entry: object) -> KnownFinding:
    if not isinstance(entry, dict) or not all(isinstance(entry.get(name), str) for name in _KEY_FIELDS):
        raise BadInput(f"finding {number} needs a kind, a tensor and a stage, each a string")
    if unknown := entry.keys() - {*_KEY_FIELDS, "why", "instances", "objects", "pairs"}:
        raise BadInput(f"finding {number} has the unknown key {describe(min(unknown))}")
    if entry["kind"] not in FAULTS:
        raise BadInput(f"finding {number} has the kind {describe(entry['kind'])}; use one of {', '.join(FAULTS)}")
    limits = {name: entry.get(name, []) for name in ("instances", "objects")}
    for name, items in limits.items():
        if not isinstance(items, list) or not all(isinstance(item, str) and item for item in items):
            raise BadInput(f"finding {number}: {name} must be a list of strings")
    pairs = entry.get("pairs", {})
    if not isinstance(pairs, dict) or not all(type(count) is int for count in pairs.values()):
        raise BadInput(f"finding {number}: pairs must give a count for each pair of opcodes")
    key = entry["kind"], entry["tensor"], entry["stage"]
    instances, objects = map(tuple, limits.values())
    return KnownFinding(key, instances, objects, tuple(sorted(pairs.items())), str(entry.get("why", "")))


def write_known(path: FilePath, keys: Iterable[Key], kept: Known = (), hazards: Iterable[Finding] = ()) -> int:
    """Write a list of these findings and those `kept`, one on each line. Returns how many the file has.

    An entry for one of the `hazards` counts its pairs, so that a new pair is not accepted with them.
    """
    counts: dict[Key, Counter[str]] = {key: Counter() for key in keys}
    for hazard in hazards:
        if hazard.key in counts:
            counts[hazard.key] |= hazard.pair_counts
    new = (KnownFinding(key, pairs=tuple(sorted(pairs.items()))) for key, pairs in counts.items())
    lines = []
    for known in sorted(dict.fromkeys([*kept, *new]), key=lambda each: each.key):
        limits = {name: items for name in ("why", "instances", "objects") if (items := getattr(known, name))}
        limits |= {"pairs": dict(known.pairs)} if known.pairs else {}
        lines.append("  " + json.dumps(dict(zip(_KEY_FIELDS, known.key, strict=True)) | limits))
    write_text(path, f'{{"format": "{FORMAT}", "findings": [\n' + ",\n".join(lines) + "\n]}\n")
    return len(lines)
