"""The table of commands, and the one place where an error becomes a message and an exit status."""

import os
import sys
from typing import Annotated

import typer

import fmha_ref
from fmha_ref.cli import calibrate, demo, dispatch, emulator, golden, kernels, repro, run, sanitize, sweep, verify
from fmha_ref.problem.errors import FmhaError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (verify.verify, run.run, verify.diff, sanitize.sanitize, dispatch.dispatch, repro.repro, demo.demo):
    app.command()(command)
for command in (sweep.sweep, emulator.switches, emulator.diff_objects, kernels.kernels, calibrate.calibrate):
    app.command()(command)
app.add_typer(golden.app, name="golden")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fmha-ref {fmha_ref.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """The exact bits and addresses that a fused attention kernel should produce, on any CPU.

    Exit status: 0 for a pass, 1 for a difference or a memory fault, 2 for bad input or no such kernel.
    """


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="fmha-ref")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (FmhaError, OSError, MemoryError) as error:
        print(f"error: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(2)
