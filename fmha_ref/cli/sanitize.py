"""`fmha-ref sanitize`."""

import json
import re
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import (
    BackendFlag,
    EmulatorFlags,
    JsonFlag,
    OverwriteFlag,
    RunFlags,
    flag_name,
    given_flags,
    grouped,
)
from fmha_ref.cli.judging import KnownFlags
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.atomics.report import MemoryReport
    from fmha_ref.backends.interface import Settings
    from fmha_ref.families.kernel import Kernel
    from fmha_ref.problem.case import Case
    from fmha_ref.problem.selection import Selection
    from fmha_ref.workflows.recipe import Recipe

VALUES_WITHIN = 3  # seconds: a problem this small runs with values, so that each finding shows what it read or wrote


@grouped
def sanitize(
    *,
    backend: BackendFlag = "model",
    addresses_only: Annotated[
        bool, typer.Option("--addresses-only", help="Compute no values, even for a small problem.")
    ] = False,
    as_json: JsonFlag = False,
    overwrite: OverwriteFlag = False,
    findings: KnownFlags,
    flags: RunFlags,
    emulation: EmulatorFlags,
) -> None:
    """Find out-of-bounds accesses and unwritten outputs.

    This needs shapes and no values. So it checks a file's whole problem, even if the file holds only a part of it.
    Use --pass or the --only flags to check less.
    """
    from fmha_ref.backends import interface, model
    from fmha_ref.cli.inputs import case_of, read_whole_problem
    from fmha_ref.cli.working import seconds_for, working
    from fmha_ref.verify.faults import with_known
    from fmha_ref.verify.known import split_keys
    from fmha_ref.verify.verdict import MemoryJudgement, exit_status

    interface.check_sees_addresses(backend)
    flags.check_sources(backend)
    if addresses_only and backend != "model":
        raise BadInput(f"--addresses-only walks the model's schedule, so it cannot be used with --backend {backend}")
    _with_emulator_flags(interface.Settings(), emulation, backend)  # refuses flags that the backend does not take
    known = findings.read(overwrite, flags.files_read)
    subject, has_values = read_whole_problem(flags)
    if backend != "hip":  # with hip, the device completes the spec
        interface.kernel_of(subject)  # a problem without a kernel is refused before its inputs are made
    if backend == "model" and (addresses_only or not has_values or seconds_for(subject, flags) > VALUES_WITHIN):
        result = None
        kernel = interface.kernel_of(subject)
        report, notes = _walk(kernel, subject, flags.yes)
    else:
        with working(subject, flags, modelled=False, emulated=backend == "emulator") as settings:
            result = interface.run(case_of(subject), backend, _with_emulator_flags(settings, emulation, backend))
        assert result.kernel and result.memory  # the backends that give none are refused above
        kernel = result.kernel
        report = result.memory
        notes = [*subject.notes, *result.notes]
    report = replace(
        with_known(report, kernel, known, subject.placement, getattr(subject, "tensors", {}), result),
        skipped=model.skipped_rows(kernel, subject.problem),
    )
    notes = [note for note in notes if note not in report.skipped]
    if not subject.selection.whole:
        notes.append(f"only a selection is covered: {subject.selection.to_json()}")
    passes = list(kernel.passes)
    if as_json:
        head = {"kernel": str(kernel), "evidence": kernel.evidence.to_dict(), "passes": passes, "notes": notes}
        print(json.dumps(head | report.to_dict(), indent=2))
    else:
        covered = "forward and backward" if len(passes) > 1 else f"{passes[0]} only"
        lines = [f"kernel    {kernel}", f"evidence  {kernel.evidence}", f"passes    {covered}"]
        print(*lines, *(f"note      {note}" for note in notes), "", report, sep="\n")
    findings.write(*split_keys(report.faults), known)
    raise typer.Exit(exit_status(MemoryJudgement(report.faults)))


def _with_emulator_flags(settings: "Settings", flags: EmulatorFlags, backend: str) -> "Settings":
    given = given_flags(flags, EmulatorFlags)
    if given and backend != "emulator":
        raise BadInput(f"{flag_name(min(given))} is for --backend emulator")
    if "workgroup" in given:
        found = re.fullmatch(r"(\d{1,10}),(\d{1,10}),(\d{1,10})", given.pop("workgroup"))
        if not found:
            raise BadInput(f"--workgroup is {flags.workgroup!r}; give its tile, head and batch, as in 3,0,1")
        settings = replace(settings, workgroup=(int(found[1]), int(found[2]), int(found[3])))
    return replace(settings, emulator=replace(settings.emulator, **given))


def _walk(kernel: "Kernel", subject: "Case | Recipe", yes: bool) -> "tuple[MemoryReport, list[str]]":
    """The report and its notes, from addresses alone. One head is timed first, and its faults end a long walk."""
    from fmha_ref.backends import model
    from fmha_ref.backends.cost import estimate_seconds
    from fmha_ref.cli.working import WORTH_SAYING, announce

    def walk(selection: "Selection") -> "MemoryReport":
        return model.walk(kernel, subject.problem, subject.placement, selection, getattr(subject, "tensors", {}))

    notes = [*subject.notes, *kernel.notes, "addresses only: no values were computed"]
    heads = subject.selection.slices(subject.problem)
    sequence, head = heads[-1]  # Its offsets are the largest, so it is the first to overflow.
    start = time.process_time()
    last = walk(replace(subject.selection, batches=(sequence.batch,), heads=(head,)))
    if len(heads) == 1:
        return last, notes
    seconds = estimate_seconds(subject, kernel, values=False)
    if last.faults and seconds > WORTH_SAYING and not yes:
        place = f"head {head} of batch {sequence.batch}"
        notes.append(f"only {place} was walked, since it has faults. --yes walks all {len(heads)}, for their counts")
        return last, notes
    if last.faults:  # These are traced element by element, which only the clock can tell the cost of.
        seconds = max(seconds, (time.process_time() - start) * len(heads))
    announce(seconds, yes, "Choose a part with --only-batches and --only-heads")
    return walk(subject.selection), notes
