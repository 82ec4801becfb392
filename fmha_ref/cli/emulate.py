"""`fmha-ref emulate`."""

import json
import math
import runpy
import sys
import traceback
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from fmha_ref.cli.terminal import say
from fmha_ref.problem.errors import BadInput, FmhaError

# The flags that follow the script are its own.
CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def emulate(
    script: Annotated[Path, typer.Argument(help="A Python program that launches Triton or Gluon kernels.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own arguments.")] = None,
    arch: Annotated[str, typer.Option(help="The GPU to compile for and to emulate.")] = "gfx942",
    configs: Annotated[
        str,
        typer.Option(
            metavar="first|all|N",
            help="Of an autotuned kernel, check the first configuration that fits, all, or number N (from 0).",
        ),
    ] = "first",
    waves: Annotated[str, typer.Option(help="How waves take turns: lockstep or to_barrier.")] = "lockstep",
    max_instructions: Annotated[int | None, typer.Option(help="Stop a workgroup after this many instructions.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON. The program's output goes to stderr.")] = False,
) -> None:
    """Check a Triton program for memory faults, with no GPU.

    It finds stray accesses, reads of unwritten memory, races and missing waits, and exits with 1 if there are any.
    Otherwise it exits with 2 if the program failed or launched no kernel, or if the emulator refused a launch.
    """
    from fmha_ref.emulation.block import emulate as emulating
    from fmha_ref.emulation.block import read_configs

    if not script.is_file():
        raise BadInput(f"there is no file {script}")
    limit = {} if max_instructions is None else {"max_instructions": max_instructions}
    with (
        emulating(arch, configs=read_configs(configs), waves=waves, **limit) as run,  # type: ignore[arg-type]
        redirect_stdout(sys.stderr if as_json else sys.stdout),
    ):
        failure = _run_as_main(script, arguments or [])
    print(json.dumps(run.to_dict() | {"failure": failure}, indent=2) if as_json else run)
    if run.refused:
        failure = failure or "a launch was refused, and so was not checked"
    if not any(math.prod(launched.grid) for launched in run.launches):
        failure = failure or f"{script} launched no Triton kernel, so nothing was checked"
    if failure:
        say(f"error: {failure}")
    raise typer.Exit(1 if run.memory.faults else 2 if failure else 0)


def _run_as_main(script: Path, arguments: list[str]) -> str | None:
    """As `python script.py` would. Returns why it failed, if it did."""
    from unittest.mock import patch  # Its import would slow the start of every command.

    with patch.multiple(sys, argv=[str(script), *arguments], path=[str(script.resolve().parent), *sys.path]):
        try:
            runpy.run_path(str(script.absolute()), run_name="__main__")
        except SystemExit as stop:
            return f"{script} exited with {stop.code}" if stop.code else None
        except FmhaError as error:
            return str(error)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # pytest's outcomes are no Exception
            frames = error.__traceback__
            while frames and frames.tb_frame.f_code.co_filename != str(script.absolute()):
                frames = frames.tb_next
            say("".join(traceback.format_exception(type(error), error, frames)).rstrip())
            return f"{script} raised {type(error).__name__}"
    return None
