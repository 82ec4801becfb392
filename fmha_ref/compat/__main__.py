"""`python -m fmha_ref.compat`: runs a program on the drop-ins."""

import runpy
import sys
from pathlib import Path
from typing import Annotated

import typer

from fmha_ref.problem.errors import BadInput, FmhaError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings={"allow_interspersed_args": False})  # The flags that follow the script are its own.
def run(
    script: Annotated[Path, typer.Argument(help="A Python program that is written for a GPU.")],
    drop_in: Annotated[list[str], typer.Option(metavar="aiter|flash_attn|torch", help="A library to replace.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="The program's own arguments.")] = None,
    kernel: Annotated[str | None, typer.Option(metavar="SPEC", help="The GPU or the kernel to model.")] = None,
    accept: Annotated[str | None, typer.Option(metavar="faulty", help="Give a faulty kernel's wrong bits.")] = None,
) -> None:
    """Run a program with no GPU, with models in place of a library's attention kernels.

    It exits as the program does, or with 2 if a call is refused.
    """
    try:
        if not script.is_file():
            raise BadInput(f"there is no file {script}")
        if accept not in (None, "faulty"):
            raise BadInput(f"--accept is {accept!r}; the drop-ins take only faulty")
        from fmha_ref.compat.install import installed

        sys.argv = [str(script), *(arguments or [])]
        sys.path.insert(0, str(script.resolve().parent))
        with installed(drop_in, script, kernel, accept == "faulty"):
            runpy.run_path(str(script), run_name="__main__")
    except FmhaError as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(2) from error


if __name__ == "__main__":
    app()
