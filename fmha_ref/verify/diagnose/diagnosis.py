"""The diagnosis: where a dump first goes wrong, what would give it, and where a NaN began."""

import textwrap
from dataclasses import dataclass, replace

from fmha_ref.backends.interface import Settings
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import KEY_SIDE
from fmha_ref.verify.bits import all_finite
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.diagnose.identification import Identification, identify, with_rivals
from fmha_ref.verify.diagnose.location import Location, locate
from fmha_ref.verify.diagnose.nonfinite import Origin, first_origin
from fmha_ref.verify.resolve.candidates import Open, default_kernel, is_architecture
from fmha_ref.verify.resolve.confirm import Resolution
from fmha_ref.verify.verdict import Judgement, grade

_MISREAD = "Hardly anything agrees. Check the notes on how the dump was read, and --layout, --dtype and --shape"
_WIDESPREAD = 0.01  # Another library's roundings move more than this share of an output. A local fault seldom does.


@dataclass(frozen=True)
class Diagnosis:
    """The explanation of a dump that differs, or that holds a NaN or an infinity. Each part may be missing."""

    location: Location | None = None
    identification: Identification | None = None
    origin: Origin | None = None  # of the first NaN or infinity in the model
    dump_is_finite: bool = False  # in the output where the model is not
    other_library: str | None = None  # PyTorch's default kernels on this GPU, if the dump may well be theirs
    corrections: tuple[str, ...] = ()  # of the model, if an earlier version of it may have written the file
    error: str | None = None  # what ended the diagnosis early

    def first_wrong(self, problem: Problem) -> tuple[int, int, int] | None:
        """The batch, query head and row of the first wrong element."""
        if self.location and (region := self.location.region):
            step = problem.group if self.location.stage in KEY_SIDE else 1
            return region.batches[0], region.heads[0] * step, region.rows[0]
        return (self.origin.batch, self.origin.head, self.origin.row or 0) if self.origin else None

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        return {
            "location": self.location and self.location.to_dict(),
            "identification": self.identification and self.identification.to_dict(),
            "non_finite": self.origin and vars(self.origin),
            "other_library": self.other_library,
            "corrections": self.corrections,
            "error": self.error,
        }

    def entries(self) -> list[tuple[str, str]]:
        """The lines of the report, each with its heading."""
        entries = []
        cause = self.identification
        if location := self.location:
            is_other_build = cause and cause.closest and not (cause.explains or cause.mistakes)
            against = ", against the closest build" if is_other_build else ""
            entries.append(("stage", f"{location.stage} is the first to differ{against}"))
            entries.append(("where", location.where))
            entries += [("pattern", text) for text in location.findings]
        if cause:
            entries += [("cause", line) for line in cause.lines()]
        entries += [("cause", f"if an earlier version wrote this file: {text}") for text in self.corrections]
        if location and cause and cause.spec:
            entries.append(("next", f"The run still fails. If that build is the one meant, give {cause.pin}"))
        elif location and location.unrelated and not (cause and cause.mistakes):
            entries.append(("next", _MISREAD))
        elif self.other_library:
            text = f"If PyTorch's scaled_dot_product_attention made this dump, it may have run {self.other_library}"
            entries.append(("next", f"{text}. Give only the architecture as --kernel, and its choices are found"))
        if self.origin:
            entries.append(("not finite", self.origin.text))
        if self.origin and self.dump_is_finite:
            text = f"the dump's {self.origin.output} is finite, so its kernel differs in that step"
            entries.append(("not finite", text))
        if self.error:
            entries.append(("error", f"the diagnosis stopped at {self.error}. The verdict does not depend on it"))
        return entries

    def __str__(self) -> str:
        lines = ["diagnosis:"]
        last = ""
        for heading, text in self.entries():
            lines.append(textwrap.indent(f"{heading if heading != last else '':<10}  {text}", "  "))
            last = heading
        return "\n".join(lines)


def explain(case: Case, resolution: Resolution, judgement: Judgement, settings: Settings) -> Diagnosis | None:
    """Diagnose a dump that has been judged. Returns None if there is nothing to say."""
    comparison = judgement.comparison
    if comparison.matches:
        identification = None
        if judgement.policy.open_ is Open.EVERYTHING:
            given = str(default_kernel(case) or comparison.kernel)
            identification = Identification(given, resolution.builds_tried, closest=comparison)
            identification = with_rivals(identification, case, resolution, settings)
        diagnosis = Diagnosis(None, identification, first_origin(comparison))
        return diagnosis if diagnosis.entries() else None

    identification = identify(case, resolution, judgement, settings)
    closest = identification.closest
    subject = comparison
    wrong = judgement.wrong
    if closest and not closest.matches:
        closest, still_wrong = grade(closest, thorough=False)
        identification = replace(identification, closest=closest)
        if not identification.mistakes:  # a fault is seen more clearly without the noise of a wrong build
            subject = closest
            wrong = still_wrong
    location = locate(subject, wrong, explain=subject.verdict == "different" and not identification.spec)
    origin = first_origin(closest if closest and identification.explains else subject)
    finite = origin is not None and all_finite(comparison.got[origin.output])
    other_library = None if is_architecture(str(case.kernel)) else _other_library(subject, location, identification)
    corrections = comparison.resolved.corrections if case.evidence == "model" and not identification.spec else ()
    return Diagnosis(location, identification, origin, finite, other_library, tuple(map(str, corrections)))


def _other_library(comparison: Comparison, location: Location, identification: Identification) -> str | None:
    """What PyTorch runs by default, if no model gives the dump and much of its first output differs."""
    case = comparison.case
    if case.evidence or case.problem.dtype not in ("bf16", "fp16"):  # a run of our own says what made it
        return None
    if case.problem.paging or not comparison.resolved.knows_addresses:  # SDPA has no pages, and generic is tried
        return None
    if identification.explains or identification.mistakes or identification.looser or location.unrelated:
        return None
    first = next(iter(comparison.tensors.values()))
    if first.unexplained <= _WIDESPREAD * first.elements:
        return None
    return "AOTriton" if comparison.resolved.spec.arch.startswith("gfx") else "cuDNN"
