"""The manifest of a golden set, and the digests that it holds. Every version of the format must open for ever."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from fmha_ref.files.entries import describe
from fmha_ref.files.plain_files import read_text, reading
from fmha_ref.problem.errors import BadInput
from fmha_ref.verify.bits import is_nan
from fmha_ref.workflows.grids.point import DEFAULTS, KEYS, Point, read_value

FORMAT = "fmha-ref-golden/1"
MANIFEST = "manifest.json"
ABOUT = {
    "model": "Regression pins: the model's own outputs. They show that it has not changed, not that it is right.",
    "emulated": "Outputs of real machine code, run on an emulator.",
    "hardware": "Outputs of a GPU.",
}

Form = Literal["full", "compact", "raw"]


@dataclass(frozen=True, kw_only=True)
class Golden:
    name: str
    point: Point  # enough to make the inputs again
    kernel: str  # the resolved spec
    instances: dict[str, str]  # upstream's name for each direction's kernel
    evidence: dict[str, Any]  # that of the kernel's model
    inputs: str  # one digest of them all
    outputs: dict[str, str]  # a digest for each
    files: dict[str, str] = field(default_factory=dict)  # SHA-256, by path from the manifest; none in the compact form


@dataclass(frozen=True, kw_only=True)
class Manifest:
    form: Form
    made_with: str  # the version of fmha-ref
    produced_by: str  # model, emulated or hardware
    cases: list[Golden]
    skipped: list[dict[str, Any]]  # each has a name, a point and a reason

    @property
    def files(self) -> list[str]:
        """Every case's, by path from the manifest."""
        return [file for case in self.cases for file in case.files]

    def to_json(self) -> str:
        """One case a line, so that a diff shows which changed."""
        fields = {"format": FORMAT, "about": ABOUT[self.produced_by], **asdict(self)}

        def text(value: Any) -> str:
            listed = value and isinstance(value, list)
            return (
                "[\n" + ",\n".join(f"  {json.dumps(item)}" for item in value) + "\n ]" if listed else json.dumps(value)
            )

        return "{\n" + ",\n".join(f' "{key}": {text(value)}' for key, value in fields.items()) + "\n}\n"


def is_manifest(path: Path) -> bool:
    """Of any version. So is one that was cut short, which must be reported and not passed over."""
    if path.suffix != ".json" or not path.is_file():
        return False
    text = read_text(path)
    return FORMAT.partition("/")[0] + "/" in text or (path.name == MANIFEST and len(text) < 2 * len(FORMAT))


def read_manifest(path: Path) -> Manifest:
    with reading(path):
        try:
            text = read_text(path)
            if text.startswith("version https://git-lfs"):
                raise BadInput("it is a Git LFS pointer, not the data: run git lfs pull")
            stored = json.loads(text)
            if stored.get("format") != FORMAT:
                found = describe(stored.get("format"))
                raise BadInput(f"its format is {found}, and this version reads {FORMAT}. A newer one needs an upgrade")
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
    if not re.fullmatch(r"\w[\w-]*", name := stored["name"]):
        raise BadInput(f"the case {describe(name)} has no plain name")
    files = dict(stored["files"])
    if not all(re.fullmatch(rf"{name}(/\w+)?\.\w+", file) for file in files) or bool(files) == (form == "compact"):
        raise BadInput(f"the files of {name} are not those of the {form} form")
    if not stored["outputs"]:
        raise BadInput(f"{name} has no outputs")
    if odd := (stored["point"].keys() - KEYS.keys()) | (DEFAULTS.keys() - stored["point"].keys()):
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
    )


def tensor_digest(x: np.ndarray) -> str:
    """SHA-256 of the row-major bytes, with every bit of a NaN set: CPUs differ in the NaN that they make."""
    words = np.ascontiguousarray(x).view(f"u{x.itemsize}")
    if (nan := is_nan(x)).any():
        words = np.where(nan, ~words.dtype.type(0), words)
    return hashlib.sha256(words.astype(f"<u{x.itemsize}", copy=False).tobytes()).hexdigest()


def joint_digest(tensors: Mapping[str, np.ndarray]) -> str:
    lines = (f"{name} {tensor_digest(tensors[name])}\n" for name in sorted(tensors))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def file_digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
