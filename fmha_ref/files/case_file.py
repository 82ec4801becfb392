"""Case files: a problem, its tensors and its kernel spec in one `.safetensors` file (docs/files.md)."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from fmha_ref.files.atomic_write import atomic_write
from fmha_ref.files.expanded import sum_expanded
from fmha_ref.files.reading import reading
from fmha_ref.files.safetensors_file import read_metadata, read_safetensors, write_safetensors
from fmha_ref.files.stored import describe
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass, default_window
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import LENGTHS, Tensors, length_tensors

FORMAT = "fmha-ref-case/1"


def _window(text: str) -> tuple[int, int]:
    left, right = text.split(",")
    return int(left), int(right)


def _flag(text: str) -> bool:
    return bool(("false", "true").index(text.lower()))


def _digits(text: str) -> dict[str, int]:
    return {name: int(count) for name, count in (part.split("=") for part in text.split(",") if part)}


_Form = tuple[Callable[[str], Any], str]  # a parser, and what it takes in words
_NUMBER, _WHOLE = (float, "a decimal number"), (int, "a whole number")
_OPTIONAL: dict[str, _Form] = {  # Problem's options that are left out when zero or false
    "deterministic": (_flag, "true or false"),
    "softcap": _NUMBER,
    "dropout_p": _NUMBER,
    "dropout_seed": _WHOLE,
    "dropout_offset": _WHOLE,
    "sink_tokens": _WHOLE,
    "min_seqlen_q": _WHOLE,
}
_OPTIONS: dict[str, _Form] = {"softmax_scale": _NUMBER, "mask": (str, "a mask"), "window": (_window, "left,right")}
_OPTIONS |= _OPTIONAL
KEYS = {"format", "kernel", "pass", "memory", "selection", "evidence", "digits", *_OPTIONS}


def write_case(path: str | Path, case: Case, overwrite: bool = True) -> None:
    """Write atomically. Equal cases give equal bytes."""
    with atomic_write(path, overwrite) as stream:
        write_safetensors(stream, case_tensors(case), case_metadata(case))


def read_case(path: str | Path) -> Case:
    """A case file and nothing else; `load.load_case` takes dumps too."""
    with reading(Path(path)):
        tensors, metadata = read_safetensors(Path(path))
        if not is_case(metadata):
            raise BadInput(f"it is no case file: its metadata lacks format={FORMAT}")
        return case_from(tensors, metadata)


def case_tensors(case: Case) -> Tensors:
    return {name: x for name, x in case.tensors.items() if name not in LENGTHS} | length_tensors(case.problem)


def case_metadata(case: Case) -> dict[str, str]:
    problem = case.problem
    stated = {
        "format": FORMAT,
        "kernel": case.kernel,
        "pass": case.pass_,
        "softmax_scale": repr(problem.softmax_scale),
        "mask": problem.mask,
        "window": problem.window != default_window(problem.mask, None) and "{},{}".format(*problem.window),
        **{name: str(value).lower() for name in _OPTIONAL if (value := getattr(problem, name))},
        "memory": case.placement != Placement() and _sorted(case.placement).to_json(),
        "selection": not case.selection.whole and case.selection.to_json(),
        "evidence": case.evidence,
        "digits": ",".join(f"{name}={count}" for name, count in sorted(case.digits.items())),
    }
    provenance = {key: str(value) for key, value in case.provenance.items() if key not in KEYS}
    return provenance | {key: str(value) for key, value in stated.items() if value}


def _sorted(placement: Placement) -> Placement:
    return Placement(dict(sorted(placement.tensors.items())), placement.fill, placement.tight)


def is_case(metadata: Mapping[str, str]) -> bool:
    return metadata.get("format", "").startswith(FORMAT.partition("/")[0])


def is_case_file(path: Path) -> bool:
    """By its contents, whatever its name."""
    return path.is_file() and is_case(read_metadata(path))


def case_from(tensors: Tensors, metadata: Mapping[str, str]) -> Case:
    """The inverse of `case_tensors` and `case_metadata`."""
    if metadata.get("format") != FORMAT:
        raise BadInput(
            f"its format is {describe(metadata.get('format'))}, and this version reads {FORMAT}: upgrade fmha-ref"
        )
    options = {key: _parsed(metadata, key, *form) for key, form in _OPTIONS.items() if key in metadata}
    defaults = {"pass": "both" if "do" in tensors else "forward", "mask": "none", "softmax_scale": "1/sqrt(hdim)"}
    notes = [f"the file gives no {key}: taken as {value}" for key, value in defaults.items() if key not in metadata]
    problem = infer_problem(tensors, **options)
    summed = sum_expanded(tensors, problem, notes)
    placement = Placement.parse(metadata.get("memory", "{}"))
    return Case(
        problem,
        cast(Pass, metadata.get("pass", defaults["pass"])),
        {name: x for name, x in (tensors | summed).items() if name not in LENGTHS},
        kernel=metadata.get("kernel"),
        placement=replace(placement, tensors={k: v for k, v in placement.tensors.items() if k not in summed}),
        selection=Selection.from_json(metadata.get("selection", "{}")),
        evidence=metadata.get("evidence"),
        provenance={key: value for key, value in metadata.items() if key not in KEYS},
        notes=tuple(notes),
        digits=_parsed(metadata, "digits", _digits, "like lse=6,d=6") if "digits" in metadata else {},
    )


def _parsed(metadata: Mapping[str, str], key: str, parse: Callable[[str], Any], form: str) -> Any:
    try:
        return parse(metadata[key].strip())
    except ValueError as error:
        raise BadInput(f"{key} is {describe(metadata[key])}; it must be {form}") from error
