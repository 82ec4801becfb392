"""`fmha-ref run`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, cast

from typer import Option

from fmha_ref.cli.flags import BackendFlag, DeviceFlag, GpuFlags, OverwriteFlag, QuantiseFlag, RunFlags, grouped
from fmha_ref.cli.terminal import say


@grouped
def run(
    *,
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors case file to write.")],
    overwrite: OverwriteFlag = False,
    backend: BackendFlag = "model",
    device: DeviceFlag = "cpu",
    quantise: QuantiseFlag = None,
    flags: RunFlags,
    gpu: GpuFlags,
) -> None:
    """Compute a kernel's outputs, and write a case file.

    The file holds the inputs, every output and the resolved kernel spec.
    """
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, placement_of, read_input
    from fmha_ref.cli.working import only_what_is_read, refuse_backward, working
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.files.case_file import is_case_file, write_case
    from fmha_ref.problem.placement import Placement
    from fmha_ref.problem.sparse import is_small_part
    from fmha_ref.verify.quantisation import Quantised, quantised, split_error

    keep = flags.files_read
    if [Path(word) for word in flags.words or ()] == [output] and is_case_file(output):
        keep = replace(flags, words=None).files_read  # a case file may be run again in place: its inputs stay the same
    check_output(output, overwrite, keep=keep)
    if quantise:
        refuse_backward(flags.pass_)
    flags.check_sources(backend)
    subject = read_input(flags)
    float64_runs = int(backend == "float64")
    original = None
    if quantise:
        original = case_of(replace(subject, pass_="forward"))
        subject = quantised(original, cast(Quantised, quantise), placement_of(flags, Placement()))
        float64_runs += 2  # to tell the error of the quantisation from the kernel's
    elif is_small_part(subject.problem, subject.selection):
        subject = only_what_is_read(subject, backend, flags)
    model_runs = int(backend == "model")
    with working(subject, flags, model_runs, backend == "emulator", float64_runs, device) as settings:
        result = interface.run(case_of(subject, flags.threads), backend, replace(settings, **vars(gpu)))
        write_case(output, result.recording(), overwrite)
        facts: dict[str, list[object]] = {
            "kernel": [result.kernel],
            "evidence": [result.evidence],
            "note": [*result.case.notes, *result.notes],
            "p cast": [result.p_cast],
            "accuracy": [original and split_error(original, result)],
            "wrote": [f"{output}: {', '.join(result.outputs)}"],
        }
    for label, texts in facts.items():
        for text in filter(None, texts):
            print(f"{label:<10}{text}")
    for fault in result.memory.faults if result.memory else ():
        say(f"warning: {fault}")
