"""The HTML report: one self-contained page, with no script and no request. Names from the user's files are escaped."""

import base64
import importlib.util
from collections.abc import Iterable, Mapping
from pathlib import Path

from fmha_ref.atomics.report import Finding
from fmha_ref.files.atomic_write import check_output, write_text
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.errors import missing_extra
from fmha_ref.verify.blocks import SIDE_OF
from fmha_ref.verify.report.text import Verification


def check_report(path: FilePath, overwrite: bool, keep: Iterable[FilePath | None]) -> None:
    """Refuse, before any work is done, a report that cannot be drawn or written. `keep` is as in `check_output`."""
    if not all(importlib.util.find_spec(name) for name in ("jinja2", "matplotlib")):
        raise missing_extra("report", "An HTML report")
    check_output(path, overwrite, keep)


def write_report(path: FilePath, found: Mapping[str, Verification]) -> None:
    """Write a page with a section for each verification, under its label."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    write_text(path, template.render(sections=[_section(label, each) for label, each in found.items()]))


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
