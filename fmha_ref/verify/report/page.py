"""One self-contained page: no script, no request, and every name from the user's files as text."""

import base64
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fmha_ref.atomics.report import Finding
from fmha_ref.files.atomic_write import write_text
from fmha_ref.problem.errors import missing_extra
from fmha_ref.verify.blocks import SIDES
from fmha_ref.verify.report.text import Verification


def require_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("jinja2", "matplotlib")):
        raise missing_extra("report", "An HTML report")


def write_report(path: str | Path, found: Mapping[str, Verification]) -> None:
    """A section for each verification, under its label."""
    require_extra()
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    write_text(path, template.render(sections=[_section(label, each) for label, each in found.items()]))


def _section(label: str, found: Verification) -> dict[str, Any]:
    from fmha_ref.verify.report.heat_map import heat_map

    differing = [name for name, check in found.tensors.items() if check.differing and name in SIDES]
    names = [name for name in differing if found.tensors[name].unexplained] or differing
    if found.diagnosis and found.diagnosis.location:
        first = found.diagnosis.location.stage
        names.sort(key=lambda name: name != first)
    maps = [(found.tensors[name], heat_map(found.comparison, name)) for name in names]
    faults = (*found.memory.faults, *found.faults.observed)
    return {
        "label": label,
        "found": found,
        "maps": [(check, base64.b64encode(heat.png).decode(), heat.caption) for check, heat in maps],
        "allocations": [_allocation(found, name, faults) for name in found.memory.sizes],
    }


def _allocation(found: Verification, name: str, faults: tuple[Finding, ...]) -> dict[str, Any]:
    """Its bytes and the accesses that left them, as percentages of a bar that holds both."""
    size, memory = found.memory.sizes[name], found.memory
    kinds = {"stopped": (*memory.dropped, *memory.zero_filled), "stray": faults}
    spans = [
        (kind, *span)
        for kind, findings in kinds.items()
        for each in findings
        if each.tensor == name
        for span in each.ranges
    ]
    # A wrapped offset lands far away, and would leave the allocation a dot.
    spans = [(kind, max(min(low, 3 * size), -size), min(max(high, -size), 3 * size)) for kind, low, high in spans]
    start, stop = min([0, *(low for _, low, _ in spans)]), max([size, 1, *(high for *_, high in spans)])
    bars = [
        (kind, 100 * (low - start) / (stop - start), 100 * (high - low) / (stop - start))
        for kind, low, high in [("own", 0, size), *spans]
    ]
    return {
        "name": found.comparison.case.labels.get(name, name),
        "size": size,
        "highest": memory.highest_byte.get(name),
        "bars": bars,
    }
