"""`fmha-ref run`."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fmha_ref.cli.flags import Backend, Common, Effort, Gpu, Input, Objects, Shape, grouped
from fmha_ref.problem.errors import BadInput


@grouped
def run(
    *,
    words: Input = None,
    output: Annotated[Path, Option("--output", "-o", help="The case file to write.")],
    backend: Backend = "model",
    quantise: Annotated[str | None, Option(help="mxfp8 or mxfp4: quantise 16-bit inputs first.")] = None,
    common: Common,
    shape: Shape,
    effort: Effort,
    objects: Objects,
    gpu: Gpu,
) -> None:
    """Run a kernel, and write the inputs and every output as a case file."""
    from fmha_ref.backends import interface
    from fmha_ref.cli.inputs import case_of, placement_of, pose
    from fmha_ref.cli.working import check_objects, check_output, say, working
    from fmha_ref.files.case_file import write_case
    from fmha_ref.mx.cases import quantise_case
    from fmha_ref.verify.quantisation import split_error

    check_output(output)
    if quantise and common.pass_ not in (None, "forward"):
        raise BadInput(f"--quantise gives a forward only; leave out --pass {common.pass_}")
    check_objects(objects, backend)
    posed = pose(words, common, shape)
    if _is_among(output, words or []) and case_of(posed).evidence != "model":
        raise BadInput(f"{output} is the input, whose recorded outputs would be lost. Name another file")
    original = case_of(replace(posed, pass_="forward")) if quantise else None
    if original:
        quantised = quantise_case(original, quantise)  # type: ignore[arg-type]
        posed = replace(quantised, kernel=original.kernel, placement=placement_of(common, quantised.placement))
    with working(posed, effort, objects, modelled=backend == "model", emulated=backend == "emulator") as settings:
        result = interface.run(case_of(posed), backend, replace(settings, **vars(gpu)))
        write_case(output, result.to_case())
        facts: dict[str, list[Any]] = {
            "kernel": [result.kernel],
            "evidence": [result.evidence],
            "note": [*result.case.notes, *result.notes],
            "p cast": [result.p_cast],
            "error": [original and split_error(original, result)],
            "wrote": [f"{output}: {', '.join(result.outputs)}"],
        }
    print("\n".join(f"{label:<10}{text}" for label, texts in facts.items() for text in texts if text))
    for fault in result.memory.faults if result.memory else ():
        say(f"warning: {fault}")


def _is_among(path: Path, words: list[str]) -> bool:
    return path.exists() and os.path.realpath(path) in map(os.path.realpath, words)
