"""`fmha-ref sanitize`."""

import json
from dataclasses import replace
from typing import Annotated

import typer

from fmha_ref.cli.flags import BackendFlag, EmulatorFlags, JsonFlag, OverwriteFlag, RunFlags, grouped
from fmha_ref.cli.judging import KnownFlags
from fmha_ref.problem.errors import BadInput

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
    from fmha_ref.backends.slot_probe import with_filled_slots
    from fmha_ref.cli.inputs import case_of, read_whole_problem
    from fmha_ref.cli.working import (
        is_slow,
        only_what_is_read,
        sources_of,
        walk_addresses,
        with_emulator_flags,
        working,
    )
    from fmha_ref.problem.case import Case
    from fmha_ref.verify.faults import with_known
    from fmha_ref.verify.known import split_keys
    from fmha_ref.verify.verdict import Policy, memory_verdict

    interface.check_sees_addresses(backend)
    flags.check_sources(backend)
    if addresses_only and backend != "model":
        raise BadInput(f"--addresses-only walks the model's schedule, so it cannot be used with --backend {backend}")
    with_emulator_flags(interface.Settings(), emulation, backend)  # refuses flags that the backend does not take
    known = findings.read(overwrite, flags.files_read)
    subject, has_values = read_whole_problem(flags)
    if backend != "hip":  # with hip, the device completes the spec
        # This also refuses a problem without a kernel, before inputs are made.
        interface.kernel_of(subject, sources_of(flags)).require_addresses()
    if backend == "model" and (addresses_only or not has_values or is_slow(subject, flags, VALUES_WITHIN)):
        result = None
        kernel = interface.kernel_of(subject)
        report, notes = walk_addresses(kernel, subject, flags.yes)
    else:
        subject = only_what_is_read(subject, backend, flags)
        with working(subject, flags, model_runs=0, emulated=backend == "emulator") as settings:
            result = interface.run(
                case_of(subject, flags.threads), backend, with_emulator_flags(settings, emulation, backend)
            )
        assert result.kernel and result.memory  # the backends that give none are refused above
        kernel = result.kernel
        report = result.memory
        notes = [*subject.notes, *result.notes]
    if backend == "model":
        report = with_filled_slots(report, kernel, subject.problem, subject.placement)
    elif subject.problem.paging and flags.poison and isinstance(subject, Case):
        notes.append("the unused slots of the file's pool keep their values, and are not poisoned")
    report = replace(
        with_known(report, kernel, known, subject.placement, getattr(subject, "tensors", {}), result),
        skipped=model.skipped_rows(kernel, subject.problem),
    )
    notes = [note for note in notes if note not in report.skipped]
    if not subject.selection.whole:
        notes.append(f"only a selection is covered: {subject.selection.to_json()}")
    passes = list(kernel.passes)
    evidence = None if kernel.unmodelled else kernel.evidence
    if as_json:
        head = {"kernel": str(kernel), "evidence": evidence and evidence.to_dict(), "passes": passes, "notes": notes}
        print(json.dumps(head | report.to_dict(), indent=2))
    else:
        covered = "forward and backward" if len(passes) > 1 else f"{passes[0]} only"
        lines = [f"kernel    {kernel}", f"evidence  {evidence or 'no model'}", f"passes    {covered}"]
        print(*lines, *(f"note      {note}" for note in notes), "", report, sep="\n")
    findings.write(*split_keys(report.faults), known, report.faults)
    raise typer.Exit(Policy().exit_status(memory_verdict(report.faults)))
