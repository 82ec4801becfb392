"""The table of commands, and the one place where an error becomes a message and an exit status."""

import importlib
import os
import re
import sys
import traceback
from types import TracebackType
from typing import Annotated

import typer

import fmha_ref
from fmha_ref.cli.terminal import escaping_output, say
from fmha_ref.problem.errors import BadInput, FmhaError
from fmha_ref.problem.printing import printable

# The module of each command, in the order of the help. Its function has the command's name.
COMMANDS = {
    "verify": "verify",
    "review": "review",
    "run": "run",
    "diff": "verify",
    "compare": "compare",
    "sanitize": "sanitize",
    "emulate": "emulate",
    "dispatch": "dispatch",
    "repro": "repro",
    "demo": "demo",
    "sweep": "sweep",
    "switches": "switches",
    "diff-objects": "compare",
    "kernels": "kernels",
    "calibrate": "calibrate",
}


def _show_version(asked: bool) -> None:
    if asked:
        print(f"fmha-ref {fmha_ref.__version__}")
        raise typer.Exit


def _about(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """The exact bits and addresses that a fused attention kernel should produce, on any CPU.

    Start with `fmha-ref demo`. `fmha-ref COMMAND --help` lists a command's flags.

    Exit status: 0 for a pass, 1 for a difference or a memory fault, 2 for bad input or no such kernel.
    """


def _app(arguments: list[str]) -> typer.Typer:
    """Typer reads the flags of every command that it has, at each start. So it gets only the one that is named."""
    # Rich is slow to import, and would break an error's line to fit a box. It only draws a command's own help.
    shows_help = not {"-h", "--help"}.isdisjoint(arguments[1:])
    if shows_help:
        from typer import rich_utils

        rich_utils.COLOR_SYSTEM = None  # `escaping_output` would show the codes as text
    app = typer.Typer(
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown" if shows_help else None,
    )
    app.callback(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})(_about)
    named = [name for name in arguments[:1] if name in COMMANDS]
    for name in named or COMMANDS:
        module = importlib.import_module(f"fmha_ref.cli.{COMMANDS[name]}")
        command = getattr(module, name.replace("-", "_"))
        app.command(context_settings=module.CONTEXT_SETTINGS if name == "emulate" else None)(command)
    if not named:
        from fmha_ref.cli import golden

        app.add_typer(golden.app, name="golden")
    return app


def _refuse_unquoted(arguments: list[str]) -> None:
    """Catch a pasted command line without quotes, whose flags typer would take for ours."""
    flags = [at for at, word in enumerate(arguments) if re.match(r"-(?!o|h$)[a-z]", word)]
    if flags and arguments[0] != "emulate" and "--" not in arguments[: flags[0]]:
        from fmha_ref.families.pasted.reader import looks_like_command

        if any(" " not in word and looks_like_command(word) for word in arguments[: flags[0]]):
            raise BadInput('put the pasted command line in quotes, as in "tile_example_fmha_fwd -b=1 -s=200"')


def main(arguments: list[str] | None = None) -> None:
    """Run one command line, by default the process's own, and exit with its status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    with escaping_output():
        try:
            _refuse_unquoted(arguments)
            _app(arguments)(arguments, prog_name="fmha-ref")
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(141)
        except (FmhaError, OSError, MemoryError) as error:
            say(f"error: {str(error) or 'out of memory'}")
            sys.exit(2)
        except Exception:
            sys.excepthook = _show_crash
            raise


def _show_crash(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
    """Exit with 2. Python's usual 1 would say that the user's kernel failed."""
    text = "".join(traceback.format_exception(kind, error, trace))
    print(f"{printable(text)}error: this is a bug in fmha-ref, and no verdict was reached", file=sys.stderr)
    sys.exit(2)
