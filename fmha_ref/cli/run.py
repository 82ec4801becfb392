"""`fmha-ref run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fmha_ref.cli.flags import (
    BackendFlag,
    CpuFlags,
    GpuFlags,
    InputArgument,
    InputFlags,
    OverwriteFlag,
    ShapeFlags,
    SourceFlags,
    grouped,
)
from fmha_ref.problem.errors import BadInput


@grouped
def run(
    *,
    words: InputArgument = None,
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors case file to write.")],
    overwrite: OverwriteFlag = False,
    backend: BackendFlag = "model",
    quantise: Annotated[
        str | None, Option("--quantise", "--quantize", help="mxfp8 or mxfp4: quantise 16-bit inputs first.")
    ] = None,
    flags: InputFlags,
    shape: ShapeFlags,
    cpu: CpuFlags,
    objects: SourceFlags,
    gpu: GpuFlags,
) -> None:
    """Compute a kernel's outputs, and write a case file.

    The file holds the inputs, every output and the resolved kernel spec.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, placement_of, read_input
    from fmha_ref.cli.working import check_objects, say, working
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.files.case_file import is_case_file, write_case
    from fmha_ref.mx.cases import quantise_case
    from fmha_ref.verify.quantisation import split_error

    inputs = words or []
    if [Path(word) for word in inputs] == [output] and is_case_file(output):
        inputs = []  # a case file may be computed again in place, since the new one holds the same inputs
    check_output(output, overwrite, keep=[*inputs, flags.profile, *(objects.code_object or ())])
    if quantise and flags.pass_ not in (None, "forward"):
        raise BadInput(f"--quantise gives a forward only; leave out --pass {flags.pass_}")
    check_objects(objects, backend)
    posed = read_input(words, flags, shape)
    float64_runs = int(backend == "float64")
    original = None
    if quantise:
        original = case_of(replace(posed, pass_="forward"))
        quantised = quantise_case(original, quantise)  # type: ignore[arg-type]
        posed = replace(quantised, kernel=original.kernel, placement=placement_of(flags, quantised.placement))
        float64_runs += 2  # to tell the error of the quantisation from the kernel's
    modelled = backend == "model"
    with working(posed, cpu, objects, modelled, backend == "emulator", float64_runs) as settings:
        result = interface.run(case_of(posed), backend, replace(settings, **vars(gpu)))
        write_case(output, result.recording(), overwrite)
        facts: dict[str, list[Any]] = {
            "kernel": [result.kernel],
            "evidence": [result.evidence],
            "note": [*result.case.notes, *result.notes],
            "p cast": [result.p_cast],
            "accuracy": [original and split_error(original, result)],
            "wrote": [f"{output}: {', '.join(result.outputs)}"],
        }
    print("\n".join(f"{label:<10}{text}" for label, texts in facts.items() for text in texts if text))
    for fault in result.memory.faults if result.memory else ():
        say(f"warning: {fault}")
