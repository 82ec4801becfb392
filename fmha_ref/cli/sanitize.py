"""`fmha-ref sanitize`."""

import json
from typing import Annotated

import typer

from fmha_ref.cli.flags import Backend, Common, Effort, Emulating, Input, Json, Objects, Shape, grouped
from fmha_ref.problem.errors import BadInput

VALUES_WITHIN = 3  # seconds: a problem this small runs with values, so that each finding can show one


@grouped
def sanitize(
    *,
    words: Input = None,
    backend: Backend = "model",
    addresses_only: Annotated[bool, typer.Option("--addresses-only", help="Compute no values, however small.")] = False,
    as_json: Json = False,
    common: Common,
    shape: Shape,
    effort: Effort,
    objects: Objects,
    emulation: Emulating,
) -> None:
    """Report every access that leaves its tensor, and every output left unwritten."""
    from fmha_ref.backends import interface, model
    from fmha_ref.cli.inputs import case_of, pose
    from fmha_ref.cli.working import WORTH_SAYING, announce, check_objects, emulating, seconds_for, working

    check_objects(objects, backend)
    posed = pose(words, common, shape)
    kernel = None if backend == "hip" else interface.kernel_of(posed)  # a device completes the spec
    if addresses_only and backend != "model":
        raise BadInput(f"--addresses-only walks the model's schedule, so it cannot be used with --backend {backend}")
    walked = backend == "model" and (addresses_only or seconds_for(posed, effort) > VALUES_WITHIN)
    emulating(interface.Settings(), emulation, backend)  # refuses flags that the backend does not take
    if kernel and walked:
        walk = kernel, posed.problem, posed.placement, posed.selection, getattr(posed, "tensors", {})
        trial, heads = model.try_walk(*walk), len(posed.selection.slices(posed.problem))
        report, notes = trial.report, [*posed.notes, *kernel.notes, "addresses only: no values were computed"]
        if heads > 1 and report.faults and trial.least_seconds > WORTH_SAYING and not effort.yes:
            place = f"head {trial.head} of batch {trial.batch}"
            notes.append(f"only {place} was walked, since it has faults. --yes walks all {heads}, for their counts")
        elif heads > 1:
            announce(trial.seconds, effort.yes, "Choose a part with --only-batches and --only-heads")
            report = model.walk(*walk)
    else:
        with working(posed, effort, objects, modelled=False, emulated=backend == "emulator") as settings:
            result = interface.run(case_of(posed), backend, emulating(settings, emulation, backend))
        if result.memory is None or result.kernel is None:
            raise BadInput(f"the {backend} backend cannot see addresses; use model, emulator or hip")
        kernel, report, notes = result.kernel, result.memory, [*posed.notes, *result.notes]
    if as_json:
        head = {"kernel": str(kernel), "evidence": kernel.evidence.to_dict(), "notes": notes}
        print(json.dumps(head | report.to_dict(), indent=2))
    else:
        print(
            f"kernel    {kernel}",
            f"evidence  {kernel.evidence}",
            *(f"note      {note}" for note in notes),
            "",
            report,
            sep="\n",
        )
    raise typer.Exit(1 if report.faults else 0)
