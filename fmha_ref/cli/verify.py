"""`fmha-ref verify` and `fmha-ref diff`."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import (
    CpuFlags,
    GpuFlags,
    InputArgument,
    InputFlags,
    JsonFlag,
    OverwriteFlag,
    ShapeFlags,
    SourceFlags,
    grouped,
)
from fmha_ref.cli.judging import Accept, KnownFindings
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.verify.report.text import Verification
    from fmha_ref.verify.verdict import Policy

Strict = Annotated[
    bool,
    typer.Option("--strict", help="Take the default of whatever the spec leaves out, but for the compiler's fusing."),
]


@dataclass(frozen=True)
class _Verdict:
    """The verdict."""

    identify: Annotated[
        bool, typer.Option("--identify", help="Pass any build that gives the whole dump, even against what is stated.")
    ] = False
    accept: Accept = None
    report: Annotated[Path | None, typer.Option(metavar="OUT.html", help="Write a page with heat maps.")] = None
    overwrite: OverwriteFlag = False


@dataclass(frozen=True)
class Judging(KnownFindings, _Verdict):
    """What passes, and what is written."""

    def policy(self, strict: bool, inputs: list[str | Path | None]) -> "Policy":
        """Refuses now what would fail after the work."""
        from fmha_ref.files.atomic_write import check_output
        from fmha_ref.verify.verdict import Policy

        if self.report:
            from fmha_ref.verify.report.page import require_extra

            require_extra()
            check_output(self.report, self.overwrite, [*inputs, self.known, self.write_known])
        return Policy.of(self.accept, self.identify, strict, self.read(self.overwrite, inputs))


@grouped
def verify(
    *,
    dumps: Annotated[list[str], typer.Argument(metavar="DUMP", help="Case files or dumps, or one dump's files.")],
    strict: Strict = False,
    as_json: JsonFlag = False,
    judging: Judging,
    flags: InputFlags,
    cpu: CpuFlags,
) -> None:
    """Check every bit of a dump against its kernel's model.

    What the spec leaves out is found from the dump, among the builds that exist. Here --kernel may be an architecture
    alone, such as gfx942. If bits differ, say where, and which other build or which mistake gives them.
    """
    from fmha_ref.cli.inputs import read_dumps
    from fmha_ref.cli.working import working
    from fmha_ref.verify.resolve.candidates import default_kernel
    from fmha_ref.verify.steps import refuse_unread, verify_case

    policy = judging.policy(strict, [*dumps, flags.profile])
    cases = read_dumps(dumps, flags)
    for label, case in cases.items():
        refuse_unread(case, label if len(cases) > 1 else None)
    found = {}
    for label, case in cases.items():
        usual = default_kernel(case)
        with working(replace(case, kernel=str(usual) if usual else None), cpu) as settings:
            found[label] = verify_case(case, settings, policy)
    _conclude(found, as_json, judging, policy)


@grouped
def diff(
    *,
    words: InputArgument = None,
    backend: Annotated[str, typer.Option(help="emulator, hip, torch or float64.")],
    as_json: JsonFlag = False,
    judging: Judging,
    flags: InputFlags,
    shape: ShapeFlags,
    cpu: CpuFlags,
    objects: SourceFlags,
    gpu: GpuFlags,
) -> None:
    """Run a real kernel, and verify its bits and its addresses.

    The kernel runs on --backend, and its model on the same input. To check dumps that you have, use verify.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import check_objects, working
    from fmha_ref.verify.steps import verify_run

    if backend == "model":
        raise BadInput("the model always equals itself: name another --backend, or check a dump with verify")
    check_objects(objects, backend)
    policy = judging.policy(not judging.identify, [*(words or ()), flags.profile, *(objects.code_object or ())])
    posed = read_input(words, flags, shape)
    with working(
        posed, cpu, objects, emulated=backend == "emulator", float64_runs=int(backend == "float64")
    ) as settings:
        result = interface.run(case_of(posed), backend, replace(settings, **vars(gpu)))
        verification = verify_run(result, settings, policy)
    _conclude({backend: verification}, as_json, judging, policy)


def _conclude(found: "dict[str, Verification]", as_json: bool, judging: Judging, policy: "Policy") -> None:
    from fmha_ref.cli.working import say
    from fmha_ref.verify.known import split_keys
    from fmha_ref.verify.verdict import UNSETTLED

    several = len(found) > 1
    if as_json:
        records = [{"file": label, **each.to_dict()} if several else each.to_dict() for label, each in found.items()]
        print(json.dumps(records if several else records[0], indent=2))
    else:
        print("\n\n".join(f"== {label}\n" * several + str(each) for label, each in found.items()))
    if judging.report:
        from fmha_ref.verify.report.page import write_report

        write_report(judging.report, found)
    judging.write(*split_keys(finding for each in found.values() for finding in each.faults.findings), policy.known)
    for label, each in found.items():
        if each.exit_status == UNSETTLED:
            message = each.judgement.unsettled_message
            say(f"error: {f'{label}: ' * several}{message}")
    raise typer.Exit(max(each.exit_status for each in found.values()))
