"""`fmha-ref verify` and `fmha-ref diff`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import Common, Effort, Gpu, Input, Json, Objects, Shape, grouped
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.problem.case import Case
    from fmha_ref.verify.examine import Leniency
    from fmha_ref.verify.verdicts import Verification


@dataclass(frozen=True)
class Judging:
    """The verdict."""

    identify: Annotated[
        bool, typer.Option("--identify", help="Pass if another build gives the whole dump, and print its spec.")
    ] = False
    accept: Annotated[str | None, typer.Option(metavar="near", help="Let the verdict `near` pass too.")] = None
    report: Annotated[Path | None, typer.Option(metavar="OUT.html", help="Write a page with heat maps.")] = None

    def leniency(self) -> "Leniency":
        """Refuses now what would fail after the work."""
        from fmha_ref.verify.examine import Leniency

        if self.report:
            from fmha_ref.verify.report.page import require_extra

            require_extra()
            if self.report.suffix.lower() not in (".html", ".htm") and self.report.is_file():
                raise BadInput(f"{self.report} exists and is not an .html file, so it was left as it is")
        return Leniency.of(self.accept, self.identify)


@grouped
def verify(
    *,
    dumps: Annotated[list[str], typer.Argument(metavar="DUMP...", help="Case files or dumps, or one dump's files.")],
    as_json: Json = False,
    judging: Judging,
    common: Common,
    effort: Effort,
) -> None:
    """Check every bit of a dump against its kernel's model.

    If bits differ, say where, and which other build or which mistake gives them. Here --kernel may be an architecture
    alone, such as gfx942.
    """
    from fmha_ref.cli.working import working
    from fmha_ref.verify.examine import examine, specs_for

    found, leniency = {}, judging.leniency()
    for label, case in _cases(dumps, common).items():
        with working(replace(case, kernel=specs_for(case)[0]), effort) as settings:
            found[label] = examine(case, settings, leniency)
    _conclude(found, as_json, judging.report)


@grouped
def diff(
    *,
    words: Input = None,
    backend: Annotated[str, typer.Option(help="emulator, hip, torch or float64.")],
    as_json: Json = False,
    judging: Judging,
    common: Common,
    shape: Shape,
    effort: Effort,
    objects: Objects,
    gpu: Gpu,
) -> None:
    """Run a real kernel, and verify what it gives.

    The kernel runs on --backend, and its model on the same input. To check dumps that you have, use verify.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, pose
    from fmha_ref.cli.working import check_objects, working
    from fmha_ref.verify.examine import examine

    if backend == "model":
        raise BadInput("the model always equals itself: name another --backend, or check a dump with verify")
    check_objects(objects, backend)
    posed, leniency = pose(words, common, shape), judging.leniency()
    with working(posed, effort, objects, emulated=backend == "emulator") as settings:
        result = interface.run(case_of(posed), backend, replace(settings, **vars(gpu)))
        case = result.to_case()
        verification = examine(replace(case, notes=(*case.notes, *result.notes)), settings, leniency)
    _conclude({backend: verification.seen_by(result)}, as_json, judging.report)


def _cases(paths: list[str], common: Common) -> "dict[str, Case]":
    """Paths that are each a whole dump are checked apart; otherwise they are the files of one."""
    from fmha_ref.cli.inputs import is_pasted, load
    from fmha_ref.files.load import SeveralCases

    if is_pasted(paths):
        raise BadInput(
            "a command line has no outputs to verify. Give it to dispatch, sanitize or run, or dump its tensors"
        )
    try:
        return {path: load([path], common) for path in paths}
    except BadInput as alone:
        if len(paths) == 1:
            raise
        try:
            return {paths[0]: load(paths, common)}
        except SeveralCases:
            raise alone from None


def _conclude(found: "dict[str, Verification]", as_json: bool, report: Path | None) -> None:
    several = len(found) > 1
    if as_json:
        records = [verification.to_dict() for verification in found.values()]
        print(
            json.dumps(
                [{"file": label, **record} for label, record in zip(found, records, strict=True)]
                if several
                else records[0],
                indent=2,
            )
        )
    else:
        print("\n\n".join(f"== {label}\n" * several + str(verification) for label, verification in found.items()))
    if report:
        from fmha_ref.verify.report.page import write_report

        write_report(report, found)
    raise typer.Exit(0 if all(verification.passed for verification in found.values()) else 1)
