"""Comparing two dumps, two results, or one input under two specs or sources."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import cast

from fmha_ref.api.attention import sources_for
from fmha_ref.api.checks import Subject, case_of, paths_of
from fmha_ref.api.result import Result
from fmha_ref.backends import interface
from fmha_ref.backends.interface import RUN_OBJECTS, Settings
from fmha_ref.families.plans.sources import Sources
from fmha_ref.files.plain_files import FilePath
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.placement import Placement
from fmha_ref.tiles.threads import thread_count
from fmha_ref.verify.difference import Difference, Side, compare_sides, side_of
from fmha_ref.verify.quantisation import Quantised, quantised
from fmha_ref.verify.report.page import check_report, write_report
from fmha_ref.verify.steps import refuse_unread


@dataclass(frozen=True)
class Contender:
    """What runs on one side of a comparison. What is left out is the input's own, or for B that of A."""

    kernel: str | None = None
    backend: str | None = None
    sources: Sources = field(default_factory=Sources)
    quantise: Quantised | None = None  # of this side alone

    def __bool__(self) -> bool:
        return self != Contender()

    @property
    def label(self) -> str:
        """The side in a few words."""
        given = (self.sources.aiter_root, self.sources.ck_root, *self.sources.code_objects)
        return ", ".join(map(str, filter(None, (self.backend, *given, self.quantise))))


def settled(a: Contender, b: Contender) -> tuple[Contender, Contender]:
    """Both sides with their backends, and B with what it takes from A. Sources ask for the emulator."""
    has_sources = Sources() != a.sources or (Sources() != b.sources and not b.backend)
    a = replace(a, backend=a.backend or ("emulator" if has_sources else "model"))
    backend = b.backend or (a.backend if a.backend in RUN_OBJECTS or b.sources == Sources() else "emulator")
    sources = b.sources
    if backend in RUN_OBJECTS:
        sources = replace(a.sources, **{name: given for name, given in vars(b.sources).items() if given})
    b = Contender(b.kernel or a.kernel, backend, sources, b.quantise)
    for side in (a, b):
        interface.check_backend(str(side.backend), Settings())
        if side.sources != Sources() and side.backend not in RUN_OBJECTS:
            raise BadInput(f"a checkout or a code object is for the emulator or hip, not for {side.backend}")
    return a, b


def case_for(case: Case, side: Contender) -> Case:
    """What one side runs."""
    case = replace(case, kernel=side.kernel or case.kernel)
    return quantised(case, side.quantise, Placement()) if side.quantise else case


def compare_runs(case: Case, a: Contender, b: Contender, settings: Settings, whole: bool = False) -> Difference:
    """Run both sides on the case's inputs, each from start to end. If nothing describes A, it is the case's outputs."""
    has_own_outputs = bool(case.outputs) and not a
    a, b = settled(a, b)
    if a.quantise or b.quantise:
        case = replace(case, pass_="forward")

    if "model" not in (a.backend, b.backend):
        interface.check_backend(str(a.backend), settings)

    def side(contender: Contender) -> Side:
        device = settings.device if contender.backend == "model" else "cpu"
        own = replace(settings, device=device, sources=contender.sources)
        run = interface.run(case_for(case, contender), str(contender.backend), own)
        return side_of(run, contender.label, case if contender.quantise else None)

    first = dump_side(case, "the input's own outputs") if has_own_outputs else side(a)
    return compare_sides(first, side(b), whole, thread_count(settings.threads))


def dump_side(case: Case, label: str) -> Side:
    """A dump's own outputs as one side."""
    refuse_unread(case, label)
    return Side(label, case, notes=case.notes, kernel=case.kernel)


def compare(
    a: Subject,
    b: Subject | None = None,
    *,
    kernel: str | None = None,
    backend: str | None = None,
    quantise: Quantised | None = None,
    aiter_root: FilePath | None = None,
    ck_root: FilePath | None = None,
    against: str | Mapping[str, str | Path] | None = None,
    whole: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    report: FilePath | None = None,
    overwrite: bool = False,
) -> Difference:
    """How two results, case files or dumps of one problem differ, and how far each is from float64 attention.

    With one subject, its inputs run twice. `kernel`, `backend`, `quantise`, `aiter_root` and `ck_root` describe A.
    `against` describes B: a spec, or a dict with those of the five keywords in which B differs. On a large problem
    float64 attention is sampled, unless `whole` is set. `report` is an HTML file to write.
    """
    if report is not None:
        check_report(report, overwrite, [*paths_of(a), *paths_of(b)])
    if not isinstance(against, str | Mapping | None):
        raise BadInput(f"against is a {type(against).__name__}, and takes a spec. For two subjects, call compare(a, b)")
    of_a = _contender(kernel=kernel, backend=backend, quantise=quantise, aiter_root=aiter_root, ck_root=ck_root)
    of_b = _contender(**({"kernel": against} if isinstance(against, str) else against or {}))
    if b is not None and (of_a or of_b):
        raise BadInput("two subjects are compared as they are. To run an input under two kernels, give only one")
    if b is not None and device != "cpu":
        raise BadInput("two subjects are compared as they are, so no model runs: leave out device=")
    if b is not None:
        difference = compare_sides(_side_of(a, "a"), _side_of(b, "b"), whole, thread_count(threads))
    elif of_b or quantise:
        difference = compare_runs(case_of(a, {}), of_a, of_b, Settings(threads=threads, device=device), whole)
    else:
        raise BadInput("there is nothing to compare with: give a second subject, or against=")
    if report is not None:
        write_report(report, {"A against B": difference})
    return difference


def _contender(**given: object) -> Contender:
    if unknown := given.keys() - {"kernel", "backend", "quantise", "aiter_root", "ck_root"}:
        raise BadInput(f"against has the key {min(unknown)!r}; use kernel, backend, quantise, aiter_root or ck_root")
    texts = {name: str(value) for name, value in given.items() if value is not None}
    sources = sources_for("emulator", texts.get("ck_root"), texts.get("aiter_root"))
    return Contender(texts.get("kernel"), texts.get("backend"), sources, cast(Quantised | None, texts.get("quantise")))


def _side_of(subject: Subject, name: str) -> Side:
    if isinstance(subject, Result):
        return side_of(subject._run, f"{name}, from {subject.backend}", subject._unquantised)
    return dump_side(case_of(subject, {}), ", ".join(map(str, paths_of(subject))) or name)
