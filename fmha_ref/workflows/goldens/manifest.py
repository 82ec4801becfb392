"""The manifest of a golden set, and the digests that it holds. Every version of the format must open for ever."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from fmha_ref.files.case_file import stored_form
from fmha_ref.files.entries import describe
from fmha_ref.files.plain_files import check_format, read_text, reading, refuse_lfs_pointer
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.bits import is_nan
from fmha_ref.workflows.grids.point import DEFAULTS, KEYS, Point, read_value

FORMAT = "fmha-ref-golden/1"
MANIFEST = "manifest.json"
ABOUT = {
    "model": "Regression pins: the model's own outputs. They show that it has not changed, not that it is right.",
    "emulated": "Outputs of real machine code, run on an emulator.",
    "hardware": "Outputs of a GPU.",
    "float64": "Attention in float64, rounded once. No kernel has these bits; a kernel is checked for being close.",
}

Form = Literal["full", "compact", "raw"]


class PinnedFinding(NamedTuple):
    """A memory finding of the run that made a golden."""

    kind: str
    tensor: str
    stage: str
    accesses: int
    known: bool  # whether a list accepted it

    @property
    def key(self) -> tuple[str, str, str]:
        """As in `Finding`."""
        return self.kind, self.tensor, self.stage


@dataclass(frozen=True, kw_only=True)
class Golden:
    """One case of a set."""

    name: str
    point: Point  # enough to make the inputs again
    kernel: str  # the resolved spec
    instances: dict[str, str]  # upstream's name for each direction's kernel
    evidence: dict[str, object]  # that of the kernel's model
    inputs: str  # one digest of them all
    outputs: dict[str, str]  # a digest for each
    files: dict[str, str] = field(default_factory=dict)  # SHA-256, by path from the manifest; none in the compact form
    findings: list[PinnedFinding] | None = None  # None if the backend saw no addresses, or an early version wrote it
    faults: list[str] = field(default_factory=list)  # why it needed --accept faulty
    objects: dict[str, str] = field(default_factory=dict)  # by stage, the SHA-256 of each code object that ran


@dataclass(frozen=True, kw_only=True)
class Manifest:
    """What a set's manifest.json holds."""

    form: Form
    made_with: str  # the version of fmha-ref
    produced_by: str  # a key of ABOUT
    cases: list[Golden]
    skipped: list[dict[str, object]]  # each has a name, a point and a reason

    @property
    def files(self) -> list[str]:
        """The files of all cases, by their paths from the manifest."""
        return [file for case in self.cases for file in case.files]

    def to_json(self) -> str:
        """One case a line, so that a diff shows which changed."""
        fields = []
        for key, value in {"format": FORMAT, "about": ABOUT[self.produced_by], **asdict(self)}.items():
            text = json.dumps(value)
            if value and isinstance(value, list):
                text = "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]"
            fields.append(f' "{key}": {text}')
        return "{\n" + ",\n".join(fields) + "\n}\n"


def is_manifest(path: Path) -> bool:
    """Whether a file is a manifest of any version. One that was cut short counts, so that it is reported."""
    if path.suffix != ".json" or not path.is_file():
        return False
    text = read_text(path)
    return FORMAT.partition("/")[0] + "/" in text or (path.name == MANIFEST and len(text) < 2 * len(FORMAT))


def read_manifest(path: Path) -> Manifest:
    """Read a manifest, and refuse one that is damaged."""
    with reading(path):
        text = read_text(path)
        refuse_lfs_pointer(text.encode())
        try:
            stored = json.loads(text)
            check_format(stored.get("format"), FORMAT)
            if stored["form"] not in get_args(Form):
                raise BadInput(f"its form is {describe(stored['form'])}, not one of {', '.join(get_args(Form))}")
            cases = [_golden(case, stored["form"]) for case in stored["cases"]]
            if not cases:
                raise BadInput("it lists no case")
            head = {key: stored[key] for key in ("form", "made_with", "produced_by", "skipped")}
            return Manifest(**head, cases=cases)
        except BadInput:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise BadInput(f"it is not a whole manifest: {cause}") from error


def _golden(stored: dict[str, Any], form: Form) -> Golden:
    name = stored["name"]
    if not re.fullmatch(r"\w[\w-]*", name):
        raise BadInput(f"the case {describe(name)} has no plain name")
    files = dict(stored["files"])
    if not all(re.fullmatch(rf"{name}(/\w+)?\.\w+", file) for file in files) or bool(files) == (form == "compact"):
        raise BadInput(f"the files of {name} are not those of the {form} form")
    if not stored["outputs"]:
        raise BadInput(f"{name} has no outputs")
    odd = (stored["point"].keys() - KEYS.keys()) | (DEFAULTS.keys() - stored["point"].keys())
    if odd:
        raise BadInput(f"{name}: its point has an unknown key or lacks one: {', '.join(sorted(odd))}")
    return Golden(
        name=name,
        point={key: read_value(key, value) for key, value in stored["point"].items()},
        kernel=str(stored["kernel"]),
        instances=dict(stored["instances"]),
        evidence=dict(stored["evidence"]),
        inputs=str(stored["inputs"]),
        outputs=dict(stored["outputs"]),
        files=files,
        findings=None if stored.get("findings") is None else [_finding(*each) for each in stored["findings"]],
        faults=list(map(str, stored.get("faults", ()))),
        objects={str(stage): str(digest) for stage, digest in stored.get("objects", {}).items()},
    )


def _finding(kind: str, tensor: str, stage: str, accesses: int, known: bool) -> PinnedFinding:
    return PinnedFinding(str(kind), str(tensor), str(stage), int(accesses), bool(known))


def tensor_digest(x: np.ndarray) -> str:
    """SHA-256 of the row-major bytes, with every bit of a NaN set: CPUs differ in the NaN that they make."""
    words = np.ascontiguousarray(x).view(f"u{x.itemsize}")
    nan = is_nan(x)
    if nan.any():
        words = np.where(nan, ~words.dtype.type(0), words)
    return hashlib.sha256(words.astype(f"<u{x.itemsize}", copy=False).tobytes()).hexdigest()


def joint_digest(tensors: Mapping[str, np.ndarray]) -> str:
    """One SHA-256 of all these tensors and their names."""
    lines = (f"{name} {tensor_digest(tensors[name])}\n" for name in sorted(tensors))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def inputs_digest(case: Case) -> str:
    """One SHA-256 of the inputs. It covers a table of pages, and of a large pool only the pages that exist."""
    table = {"block_table": case.problem.paging.table} if case.problem.paging else {}
    return joint_digest(stored_form(case, case.inputs) | table)


def file_digest(path: Path) -> str:
    """SHA-256 of a file's bytes."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
