"""`fmha-ref calibrate`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fmha_ref.cli.flags import Json


def calibrate(
    *,
    output: Annotated[Path | None, Option("--output", "-o", help="The profile. [default: profile-ARCH.json]")] = None,
    executions: Annotated[int, Option(help="Of each matrix instruction; 1024 times as many of the others.")] = 2048,
    seed: Annotated[int, Option(help="The seed of the operands.")] = 0,
    as_json: Json = False,
) -> None:
    """Measure this GPU's instructions against the models.

    The result is a profile, for --profile. Exit status 1 means that some part fits no model; the profile then holds
    counter-examples.
    """
    from fmha_ref.cli.working import check_output, progress_bar, say
    from fmha_ref.files.atomic_write import write_text
    from fmha_ref.gpu.device.device import open_any_device
    from fmha_ref.kernels.profile import Profile
    from fmha_ref.workflows import calibration

    if output:
        check_output(output)
        if output.is_file() and output.stat().st_size:
            Profile.load(output)  # refuses to replace anything else
    with open_any_device() as device, progress_bar() as progress:
        profile = calibration.calibrate(device, executions, seed, progress)
    output = output or Path(f"profile-{profile.arch}.json")
    write_text(output, profile.to_json(), overwrite=True)
    print(profile.to_json() if as_json else calibration.describe(profile) + "\n")
    confirmed = all(map(profile.confirms, profile.groups))
    examples = "" if confirmed else ", with counter-examples"
    say(f"Wrote {output}{examples}. To use it, give --profile {output} or set FMHA_REF_PROFILE.")
    raise typer.Exit(0 if confirmed else 1)
