"""Explaining: where a dump first goes wrong, what would give it, and where a NaN began. No verdict depends on this."""

import textwrap
from dataclasses import dataclass, replace
from typing import Any

from fmha_ref.backends.interface import Settings
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import KEY_SIDE
from fmha_ref.verify.bits import all_finite
from fmha_ref.verify.blocks import SIDES
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.diagnose.identification import Identification, identify, with_rivals
from fmha_ref.verify.diagnose.location import Location, locate
from fmha_ref.verify.diagnose.nonfinite import Origin, first_origin
from fmha_ref.verify.resolve.candidates import Open, default_kernel
from fmha_ref.verify.resolve.confirm import Resolution
from fmha_ref.verify.verdict import Judgement, grade

_MISREAD = "Hardly anything agrees. Check the notes on how the dump was read, and --layout, --dtype and --shape"


@dataclass(frozen=True)
class Diagnosis:
    location: Location | None = None
    identification: Identification | None = None
    origin: Origin | None = None  # of the first NaN or infinity in the model
    dump_is_finite: bool = False  # in the output where the model is not
    error: str | None = None  # what ended the diagnosis early

    @property
    def identified(self) -> str | None:
        return self.identification.spec if self.identification else None

    def first_wrong(self, problem: Problem) -> tuple[int, int, int] | None:
        """A batch, a query head and a row that a sample should hold."""
        if self.location and (region := self.location.region):
            step = problem.group if self.location.stage in KEY_SIDE else 1
            return region.batches[0], region.heads[0] * step, region.rows[0]
        return (self.origin.batch, self.origin.head, self.origin.row or 0) if self.origin else None

    def to_dict(self) -> dict[str, Any]:
        return {
            "location": self.location and self.location.to_dict(),
            "identification": self.identification and self.identification.to_dict(),
            "non_finite": self.origin and vars(self.origin),
            "error": self.error,
        }

    def entries(self) -> list[tuple[str, str]]:
        """Each statement, under its heading."""
        entries, found = [], self.identification
        if location := self.location:
            rebased = found and found.closest and not (found.explains or found.mistakes)
            against = ", against the closest build" if rebased else ""
            entries.append(("stage", f"{location.stage} is the first to differ{against}"))
            entries += [("where", location.where), *(("pattern", text) for text in location.findings)]
        if found:
            entries += [("cause", line) for line in found.lines()]
        if location and found and found.spec:
            entries.append(("next", f"The run still fails. If that build is the one meant, give {found.pin}"))
        elif location and location.unrelated and not (found and found.mistakes):
            entries.append(("next", _MISREAD))
        if self.origin:
            entries.append(("not finite", self.origin.text))
        if self.origin and self.dump_is_finite:
            entries.append(
                ("not finite", f"the dump's {self.origin.output} is finite, so its kernel differs in that step")
            )
        if self.error:
            entries.append(("error", f"the diagnosis stopped at {self.error}. The verdict does not depend on it"))
        return entries

    def __str__(self) -> str:
        lines, last = ["diagnosis:"], ""
        for heading, text in self.entries():
            lines.append(textwrap.indent(f"{heading if heading != last else '':<10}  {text}", "  "))
            last = heading
        return "\n".join(lines)


def explain(case: Case, resolution: Resolution, judgement: Judgement, settings: Settings) -> Diagnosis | None:
    """None if there is nothing to say."""
    found, wrong = judgement.comparison, judgement.wrong
    if found.matches:
        identification = None
        if judgement.policy.open_ is Open.EVERYTHING:
            identification = Identification(
                str(default_kernel(case) or found.kernel), resolution.builds_tried, closest=found
            )
            identification = with_rivals(identification, case, resolution, settings)
        diagnosis = Diagnosis(None, identification, _origin(found))
        return diagnosis if diagnosis.entries() else None

    identification = identify(case, resolution, judgement, settings)
    closest = identification.closest
    subject = found
    if closest and not closest.matches:
        closest, still_wrong = grade(closest, thorough=False)
        identification = replace(identification, closest=closest)
        if not identification.mistakes:  # the rest is seen more clearly without the noise of a wrong build
            subject, wrong = closest, still_wrong
    location = locate(subject, wrong, explain=subject.verdict == "different" and not identification.spec)
    origin = _origin(closest if closest and identification.explains else subject)
    finite = origin is not None and all_finite(found.got[origin.output])
    return Diagnosis(location, identification, origin, dump_is_finite=finite)


def _origin(found: Comparison) -> Origin | None:
    return next(filter(None, (first_origin(found, name) for name in found.not_finite if name in SIDES)), None)
