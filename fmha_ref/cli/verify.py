"""`fmha-ref verify` and `fmha-ref diff`."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import CpuFlags, DeviceFlag, GpuFlags, InputFlags, JsonFlag, RunFlags, grouped
from fmha_ref.cli.judging import VerdictFlags
from fmha_ref.cli.terminal import say
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.verify.report.text import Verification
    from fmha_ref.verify.verdict import Policy
    from fmha_ref.verify.without_model import Float64Verification

_StrictFlag = Annotated[
    bool,
    typer.Option("--strict", help="Require the default of each option that --kernel leaves out, except FMA fusing."),
]


@grouped
def verify(
    *,
    dumps: Annotated[
        list[str], typer.Argument(metavar="DUMP", help="Case files or dumps, one dump's files, or a runner's log.")
    ],
    strict: _StrictFlag = False,
    device: DeviceFlag = "cpu",
    as_json: JsonFlag = False,
    judging: VerdictFlags,
    flags: InputFlags,
    cpu: CpuFlags,
) -> None:
    """Check every bit of a dump against its kernel's model.

    Options that --kernel leaves out are found from the dump, by trying the builds that exist. Here --kernel may be an
    architecture alone, such as gfx942. If bits differ, the report says where, and which other build or which common
    mistake would give them.

    Given the log of one of CK's or AITER's C++ test programs, it checks the elements that the log prints. If the log
    lacks the command line, give that too, in quotes.
    """
    from fmha_ref.cli.inputs import read_dumps
    from fmha_ref.cli.log import logs_among, verify_log
    from fmha_ref.cli.working import working
    from fmha_ref.verify.resolve.candidates import default_kernel
    from fmha_ref.verify.steps import refuse_unread, verify_case

    policy = judging.policy(strict, [*dumps, flags.profile])
    if logs_among(dumps):
        if device != "cpu":
            raise BadInput("a log is checked on the CPU, for the few elements that it prints; leave out --device")
        raise typer.Exit(verify_log(dumps, policy, as_json, judging, flags, cpu))
    cases = read_dumps(dumps, flags, cpu.threads)
    for label, case in cases.items():
        refuse_unread(case, label if len(cases) > 1 else None)
    found = {}
    for label, case in cases.items():
        usual = default_kernel(case)
        with working(replace(case, kernel=str(usual) if usual else None), cpu, device=device) as settings:
            found[label] = replace(verify_case(case, settings, policy), whole_float64=cpu.yes)
    _conclude(found, as_json, judging, policy)


@grouped
def diff(
    *,
    backend: Annotated[str, typer.Option(help="What runs the kernel: emulator, hip, torch or float64.")],
    as_json: JsonFlag = False,
    judging: VerdictFlags,
    flags: RunFlags,
    gpu: GpuFlags,
) -> None:
    """Run a real kernel, and verify its bits and its addresses.

    The kernel runs on --backend, and its model on the same input. A kernel that has no model is held to
    float64 attention. To check dumps that you have, use verify.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, read_input
    from fmha_ref.cli.working import only_what_is_read, working
    from fmha_ref.problem.case import Case
    from fmha_ref.verify.steps import verify_run

    if backend == "model":
        raise BadInput("the model always equals itself: name another --backend, or check a dump with verify")
    flags.check_sources(backend)
    policy = judging.policy(not judging.identify, flags.files_read)
    subject = only_what_is_read(read_input(flags), backend, flags)
    if isinstance(subject, Case) and subject.outputs:
        unchecked = ", ".join(map(subject.label, subject.outputs))
        note = f"diff takes only the file's inputs. To check its {unchecked}, use verify or compare"
        subject = replace(subject, notes=(*subject.notes, note))
    float64_runs = 1 if backend == "float64" else 0
    with working(subject, flags, emulated=backend == "emulator", float64_runs=float64_runs) as settings:
        result = interface.run(case_of(subject, flags.threads), backend, replace(settings, **vars(gpu)))
        verification = verify_run(result, settings, policy)
    _conclude({backend: verification}, as_json, judging, policy)


def _conclude(
    found: "Mapping[str, Verification | Float64Verification]", as_json: bool, judging: VerdictFlags, policy: "Policy"
) -> None:
    from fmha_ref.verify.known import split_keys
    from fmha_ref.verify.report.text import Verification
    from fmha_ref.verify.verdict import UNSETTLED

    several = len(found) > 1
    if as_json:
        records = [{"file": label, **each.to_dict()} if several else each.to_dict() for label, each in found.items()]
        print(json.dumps(records if several else records[0], indent=2))
    else:
        print("\n\n".join(f"== {label}\n{each}" if several else str(each) for label, each in found.items()))
    if judging.report:
        from fmha_ref.verify.report.page import write_report

        write_report(judging.report, found)
    findings = [finding for each in found.values() for finding in each.faults.findings]
    judging.write(*split_keys(findings), policy.known, findings)
    for label, each in found.items():
        if isinstance(each, Verification) and each.exit_status == UNSETTLED:
            prefix = f"{label}: " if several else ""
            say(f"error: {prefix}{each.unsettled_message}")
    raise typer.Exit(max(each.exit_status for each in found.values()))
