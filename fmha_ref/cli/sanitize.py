"""`fmha-ref sanitize`."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, cast

import typer

from fmha_ref.cli.flags import (
    BackendFlag,
    CpuFlags,
    EmulatorFlags,
    InputArgument,
    InputFlags,
    JsonFlag,
    OverwriteFlag,
    ShapeFlags,
    SourceFlags,
    grouped,
)
from fmha_ref.cli.judging import KnownFindings
from fmha_ref.problem.errors import BadInput, FmhaError

if TYPE_CHECKING:
    from fmha_ref.atomics.report import MemoryReport
    from fmha_ref.families.kernel import Kernel
    from fmha_ref.problem.case import Case
    from fmha_ref.problem.problem import Pass
    from fmha_ref.workflows.recipe import Recipe

VALUES_WITHIN = 3  # seconds: a problem this small runs with values, so that each finding can show one


@grouped
def sanitize(
    *,
    words: InputArgument = None,
    backend: BackendFlag = "model",
    addresses_only: Annotated[
        bool, typer.Option("--addresses-only", help="Compute no values, even for a small problem.")
    ] = False,
    as_json: JsonFlag = False,
    overwrite: OverwriteFlag = False,
    findings: KnownFindings,
    flags: InputFlags,
    shape: ShapeFlags,
    cpu: CpuFlags,
    objects: SourceFlags,
    emulation: EmulatorFlags,
) -> None:
    """Report stray accesses, and outputs left unwritten.

    Addresses need no values, so a file's whole problem is walked, unless --pass or --only-... chooses a part.
    """
    from fmha_ref.backends import interface, model
    from fmha_ref.cli.inputs import case_of
    from fmha_ref.cli.working import check_objects, emulating, seconds_for, working
    from fmha_ref.verify.faults import with_known
    from fmha_ref.verify.known import split_keys

    interface.check_sees_addresses(backend)
    check_objects(objects, backend)
    if addresses_only and backend != "model":
        raise BadInput(f"--addresses-only walks the model's schedule, so it cannot be used with --backend {backend}")
    emulating(interface.Settings(), emulation, backend)  # refuses flags that the backend does not take
    known = findings.read(overwrite, [*(words or ()), flags.profile, *(objects.code_object or ())])
    posed, has_values = _whole_problem(words, flags, shape)
    if backend != "hip":  # where a device completes the spec
        interface.kernel_of(posed)  # a problem without a kernel is refused before its inputs are made
    if backend == "model" and (addresses_only or not has_values or seconds_for(posed, cpu) > VALUES_WITHIN):
        kernel, result = interface.kernel_of(posed), None
        report, notes = _walk(kernel, posed, cpu.yes)
    else:
        with working(posed, cpu, objects, modelled=False, emulated=backend == "emulator") as settings:
            result = interface.run(case_of(posed), backend, emulating(settings, emulation, backend))
        assert result.kernel and result.memory  # the backends that give none are refused above
        kernel, report, notes = result.kernel, result.memory, [*posed.notes, *result.notes]
    report = replace(
        with_known(report, kernel, known, posed.placement, getattr(posed, "tensors", {}), result),
        skipped=model.skipped_rows(kernel, posed.problem),
    )
    notes = [note for note in notes if note not in report.skipped]
    if not posed.selection.whole:
        notes.append(f"only a selection is covered: {posed.selection.to_json()}")
    passes = list(kernel.passes)
    if as_json:
        head = {"kernel": str(kernel), "evidence": kernel.evidence.to_dict(), "passes": passes, "notes": notes}
        print(json.dumps(head | report.to_dict(), indent=2))
    else:
        covered = "forward and backward" if len(passes) > 1 else f"{passes[0]} only"
        lines = [f"kernel    {kernel}", f"evidence  {kernel.evidence}", f"passes    {covered}"]
        print(*lines, *(f"note      {note}" for note in notes), "", report, sep="\n")
    findings.write(*split_keys(report.faults), known)
    raise typer.Exit(1 if report.faults else 0)


def _whole_problem(words: list[str] | None, flags: InputFlags, shape: ShapeFlags) -> "tuple[Case | Recipe, bool]":
    """What to walk, and whether the input has values for all of it. Zeros stand in for those that a file lacks."""
    import numpy as np

    from fmha_ref.cli.inputs import is_pasted, read_input
    from fmha_ref.problem.case import Case
    from fmha_ref.problem.selection import Selection
    from fmha_ref.problem.tensors import input_names, logical_shapes

    if not words or is_pasted(words):
        return read_input(words, flags, shape), True
    reading = replace(flags, only_batches=None, only_heads=None, only_rows=None)
    case = read_input(
        words, reading if flags.pass_ not in ("both", "backward") else replace(reading, pass_=None), shape
    )
    assert isinstance(case, Case)
    pass_ = cast("Pass", flags.pass_ or _pass_of(case))
    shapes = logical_shapes(case.problem)
    zeros = {
        name: np.zeros(shapes[name], np.float32 if name == "lse" else case.tensors["q"].dtype)
        for name in input_names(case.problem, pass_)
        if name not in case.tensors
    }
    selection = Selection.parse(flags.only_batches, flags.only_heads, flags.only_rows)
    has_values = not zeros and (case.selection.whole or pass_ != "backward")
    return replace(case, pass_=pass_, tensors=case.tensors | zeros, selection=selection), has_values


def _pass_of(case: "Case") -> "Pass":
    """A dump without `do` may well be from a program that has a backward, so that is walked too if it has a kernel."""
    from fmha_ref.families.registry import resolve
    from fmha_ref.workflows.recipe import usual_pass

    if "pass" not in case.unstated or usual_pass(case.problem) != "both" or not case.kernel:
        return case.pass_
    try:
        resolve(case.kernel, case.problem, "both", case.placement)
    except FmhaError:
        return case.pass_
    return "both"


def _walk(kernel: "Kernel", posed: "Case | Recipe", yes: bool) -> "tuple[MemoryReport, list[str]]":
    """The report and its notes, from addresses alone. A long walk ends at its trial head if that has faults."""
    from fmha_ref.backends import model
    from fmha_ref.cli.working import WORTH_SAYING, announce

    walk = kernel, posed.problem, posed.placement, posed.selection, getattr(posed, "tensors", {})
    trial, heads = model.try_walk(*walk), len(posed.selection.slices(posed.problem))
    notes = [*posed.notes, *kernel.notes, "addresses only: no values were computed"]
    if heads == 1:
        return trial.report, notes
    if trial.report.faults and trial.least_seconds > WORTH_SAYING and not yes:
        place = f"head {trial.head} of batch {trial.batch}"
        notes.append(f"only {place} was walked, since it has faults. --yes walks all {heads}, for their counts")
        return trial.report, notes
    announce(trial.seconds, yes, "Choose a part with --only-batches and --only-heads")
    return model.walk(*walk), notes
