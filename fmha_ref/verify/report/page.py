"""The HTML report: one self-contained page, with no script and no request. Names from the user's files are escaped."""

import base64
import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path

from fmha_ref.atomics.report import Finding
from fmha_ref.files.atomic_write import check_output, write_text
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import missing_extra
from fmha_ref.verify.accuracy import Accuracy
from fmha_ref.verify.blocks import SIDE_OF
from fmha_ref.verify.difference import Difference
from fmha_ref.verify.error_map import ErrorMap
from fmha_ref.verify.report.text import Verification
from fmha_ref.verify.without_model import Float64Verification


def check_report(path: FilePath, overwrite: bool, keep: Iterable[FilePath | None]) -> None:
    """Refuse, before any work is done, a report that cannot be drawn or written. `keep` is as in `check_output`."""
    if not all(importlib.util.find_spec(name) for name in ("jinja2", "matplotlib")):
        raise missing_extra("report", "An HTML report")
    check_output(path, overwrite, keep)


def write_report(path: FilePath, found: Mapping[str, Verification | Float64Verification | Difference]) -> None:
    """Write a page with a section for each result, under its label."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    sections = [
        _section(label, each) if isinstance(each, Verification) else _section_without_model(label, each)
        for label, each in found.items()
    ]
    write_text(path, template.render(sections=sections))


def _section_without_model(label: str, found: Float64Verification | Difference) -> dict[str, object]:
    if isinstance(found, Float64Verification):
        return {"label": label, "found": found, "pictures": _accuracy_pictures(found.accuracy)}
    pictures: dict[str, str] = {}
    for name, each in found.tensors.items():
        sides = {"A from float64": each.a, "B from float64": each.b}
        maps = {"A from B": each.errors} | {title: side.errors for title, side in sides.items() if side}
        pictures |= _picture(name, maps)
    return {"label": label, "found": found, "pictures": pictures}


def _accuracy_pictures(accuracy: Accuracy | None) -> dict[str, str]:
    pictures: dict[str, str] = {}
    for name, each in accuracy.tensors.items() if accuracy else ():
        pictures |= _picture(name, {"from float64": each.errors})
    return pictures


def _picture(name: str, maps: Mapping[str, ErrorMap]) -> dict[str, str]:
    """The PNG in base64 under the output's name, or nothing if nothing was measured."""
    from fmha_ref.verify.report.error_picture import error_picture  # it needs matplotlib

    drawn = {title: each for title, each in maps.items() if each.squares}
    return {name: base64.b64encode(error_picture(name, drawn)).decode()} if drawn else {}


def _section(label: str, found: Verification) -> dict[str, object]:
    from fmha_ref.verify.report.heat_map import heat_map  # it needs matplotlib

    differing = [name for name, check in found.tensors.items() if check.differing and name in SIDE_OF]
    names = [name for name in differing if found.tensors[name].unexplained] or differing
    if found.diagnosis and found.diagnosis.location:
        first = found.diagnosis.location.stage
        names.sort(key=lambda name: name != first)
    maps = []
    for name in names:
        png, caption = heat_map(found.comparison, name)
        maps.append((found.tensors[name], base64.b64encode(png).decode(), caption))
    faults = (*found.memory.faults, *found.faults.observed)
    return {
        "label": label,
        "found": found,
        "maps": maps,
        "pictures": {} if maps else _accuracy_pictures(found.accuracy),
        "allocations": [_allocation(found, name, faults) for name in found.memory.sizes],
    }


def _allocation(found: Verification, name: str, faults: tuple[Finding, ...]) -> dict[str, object]:
    """An allocation's bytes and the accesses that left them, as percentages of a bar that holds both."""
    memory = found.memory
    size = memory.sizes[name]
    spans = [("own", 0, size)]
    for kind, findings in (("stopped", (*memory.dropped, *memory.zero_filled)), ("stray", faults)):
        for low, high in [span for each in findings if each.tensor == name for span in each.ranges]:
            # A wrapped offset lands far away, and would shrink the allocation to a dot.
            spans.append((kind, min(max(low, -size), 3 * size), min(max(high, -size), 3 * size)))
    start = min(low for _, low, _ in spans)
    length = max(1, *(high for _, _, high in spans)) - start
    bars = [(kind, 100 * (low - start) / length, 100 * (high - low) / length) for kind, low, high in spans]
    return {
        "name": found.comparison.case.label(name),
        "size": size,
        "highest": memory.highest_byte.get(name),
        "bars": bars,
    }
