"""`fmha-ref sanitize`."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from fmha_ref.cli.flags import Backend, Common, Effort, Emulating, Input, Json, Objects, Shape, grouped
from fmha_ref.problem.errors import BadInput

if TYPE_CHECKING:
    from fmha_ref.atomics.report import MemoryReport
    from fmha_ref.kernels.kernel import Kernel
    from fmha_ref.problem.case import Case
    from fmha_ref.workflows.recipe import Recipe

VALUES_WITHIN = 3  # seconds: a problem this small runs with values, so that each finding can show one


@grouped
def sanitize(
    *,
    words: Input = None,
    backend: Backend = "model",
    addresses_only: Annotated[
        bool, typer.Option("--addresses-only", help="Compute no values, even for a small problem.")
    ] = False,
    as_json: Json = False,
    common: Common,
    shape: Shape,
    effort: Effort,
    objects: Objects,
    emulation: Emulating,
) -> None:
    """Report stray accesses, and outputs left unwritten."""
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, pose
    from fmha_ref.cli.working import check_objects, emulating, seconds_for, working

    interface.check_sees_addresses(backend)
    check_objects(objects, backend)
    if addresses_only and backend != "model":
        raise BadInput(f"--addresses-only walks the model's schedule, so it cannot be used with --backend {backend}")
    emulating(interface.Settings(), emulation, backend)  # refuses flags that the backend does not take
    posed = pose(words, common, shape)
    if backend != "hip":  # where a device completes the spec
        interface.kernel_of(posed)  # a problem without a kernel is refused before its inputs are made
    if backend == "model" and (addresses_only or seconds_for(posed, effort) > VALUES_WITHIN):
        kernel = interface.kernel_of(posed)
        report, notes = _walk(kernel, posed, effort.yes)
    else:
        with working(posed, effort, objects, modelled=False, emulated=backend == "emulator") as settings:
            result = interface.run(case_of(posed), backend, emulating(settings, emulation, backend))
        assert result.kernel and result.memory  # the backends that give none are refused above
        kernel, report, notes = result.kernel, result.memory, [*posed.notes, *result.notes]
    if as_json:
        head = {"kernel": str(kernel), "evidence": kernel.evidence.to_dict(), "notes": notes}
        print(json.dumps(head | report.to_dict(), indent=2))
    else:
        lines = [f"kernel    {kernel}", f"evidence  {kernel.evidence}", *(f"note      {note}" for note in notes)]
        print(*lines, "", report, sep="\n")
    raise typer.Exit(1 if report.faults else 0)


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
