"""`fmha-ref calibrate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fmha_ref.cli.flags import JsonFlag, OverwriteFlag
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.problem.printing import shell_line


def calibrate(
    *,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Where to write. By default profile-ARCH.json.")
    ] = None,
    overwrite: OverwriteFlag = False,
    executions: Annotated[
        int, Option(help="Runs of each matrix instruction. The others get 1024 times as many.")
    ] = 2048,
    seed: Annotated[int, Option(help="The seed of the operands.")] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Check this GPU's arithmetic against our models of it.

    The result is a profile, for --profile. Exit status 1 means that some instruction fits no model. The profile then
    holds operands that show it.
    """
    from fmha_ref.files.atomic_write import check_output, write_text
    from fmha_ref.gpu.device.device import open_any_device
    from fmha_ref.workflows import calibration

    if output:
        check_output(output, overwrite)
    with open_any_device() as device, progress_bar() as progress:
        if not output:
            output = Path(f"profile-{device.arch}.json")
            check_output(output, overwrite)
        profile = calibration.calibrate(device, executions, seed, progress)
    write_text(output, profile.to_json(), overwrite)
    print(profile.to_json() if as_json else calibration.describe(profile) + "\n")
    confirmed = all(map(profile.confirms, profile.groups))
    examples = "" if confirmed else ", with counter-examples"
    say(f"Wrote {output}{examples}. To use it, give {shell_line('--profile', output)} or set FMHA_REF_PROFILE.")
    raise typer.Exit(0 if confirmed else 1)
