"""What is said beyond the verdict: where a dump first goes wrong, what would explain it, and where a NaN began."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fmha_ref.backends.interface import Settings
from fmha_ref.verify.blocks import SIDES
from fmha_ref.verify.identify.identification import Identification, identify
from fmha_ref.verify.locate.location import Location, locate
from fmha_ref.verify.locate.nonfinite import Origin, first_origin
from fmha_ref.verify.near import judge
from fmha_ref.verify.verdicts import Verification

_MISREAD = "Hardly anything agrees. Check the notes on how the dump was read, and --layout, --dtype and --shape"


@dataclass(frozen=True)
class Diagnosis:
    location: Location | None = None
    identification: Identification | None = None
    origin: Origin | None = None  # of the first NaN or infinity in the model
    adopted: bool = False  # the verdict is that under the closest build, in place of the one given

    @property
    def identified(self) -> str | None:
        return self.identification.spec if self.identification else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "location": self.location and self.location.to_dict(),
            "identification": self.identification and self.identification.to_dict(),
            "non_finite": self.origin and vars(self.origin),
        }

    def entries(self) -> list[tuple[str, str]]:
        """Each statement, under its heading."""
        entries, found = [], self.identification
        if location := self.location:
            rebased = found and found.closest and not (found.explains or found.mistakes or self.adopted)
            against = ", against the closest build" if rebased else ""
            entries.append(("stage", f"{location.stage} is the first to differ{against}"))
            entries += [("where", location.where), *(("pattern", text) for text in location.findings)]
        if found:
            entries += [("cause", line) for line in found.lines()]
        if self.identified:
            pin = (
                "Pin it with --kernel"
                if self.adopted
                else "If that build is the one meant, pin its spec, or give --identify"
            )
            entries.append(("next", pin))
        elif location and location.unrelated and not (found and found.mistakes):
            entries.append(("next", _MISREAD))
        return entries + ([("not finite", self.origin.text)] if self.origin else [])

    def __str__(self) -> str:
        lines, last = ["diagnosis:"], ""
        for heading, text in self.entries():
            lines.append(textwrap.indent(f"{heading if heading != last else '':<10}  {text}", "  "))
            last = heading
        return "\n".join(lines)


def diagnose(found: Verification, settings: Settings, *, adopt: bool, thorough: bool) -> Verification:
    """Tell `near` from `different`, and explain. With `adopt`, the closest other build takes the given one's place."""
    if found.passed:
        return replace(found, diagnosis=Diagnosis(origin=origin) if (origin := _origin(found)) else None)
    found, wrong = _graded(found, thorough)
    identification, subject = identify(found, settings, insist=adopt), found
    if (closest := identification.closest) and not closest.passed:
        closest, still_wrong = _graded(closest, thorough)
        identification = replace(identification, closest=closest)
        if not identification.mistakes:  # the rest is seen more clearly without the noise of a wrong build
            subject, wrong = closest, still_wrong
    if adopt and closest and not identification.mistakes:
        found = closest
    location = None
    if not found.passed:
        location = locate(subject, wrong, explain=subject.verdict == "different" and not identification.spec)
    origin = _origin(closest if closest and identification.explains else subject)
    return replace(found, diagnosis=Diagnosis(location, identification, origin, adopted=found is closest))


def _graded(found: Verification, thorough: bool) -> tuple[Verification, dict[str, np.ndarray]]:
    """With `near` where it applies; and the elements to account for: those beyond near, or else all that differ."""
    nearness = judge(found, thorough)
    near = [name for name, beyond in nearness.beyond.items() if beyond is None]
    notes = [
        f"{name} is called near from the {done} worst of its {count} blocks that differ; --accept near tests them all"
        for name, (done, count) in nearness.skipped.items()
        if name in near
    ]
    tensors = {name: replace(check, verdict="near") if name in near else check for name, check in found.tensors.items()}
    wrong = {name: beyond for name, beyond in nearness.beyond.items() if beyond is not None}
    wrong = wrong or {name: check.wrong for name, check in tensors.items() if check.wrong is not None}
    return replace(found, tensors=tensors, notes=(*found.notes, *notes)), wrong


def _origin(found: Verification) -> Origin | None:
    return next(filter(None, (first_origin(found, name) for name in found.not_finite if name in SIDES)), None)
