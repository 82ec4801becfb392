"""`fmha-ref golden`."""

from pathlib import Path
from typing import Annotated

import typer

from fmha_ref.problem.errors import BadInput

app = typer.Typer(no_args_is_help=True, help="Make and replay sets of golden outputs.")


@app.command()
def check(paths: Annotated[list[Path] | None, typer.Argument(help="Case files or folders.")] = None) -> None:
    """Replay case files on the model. Without a path, those that ship with fmha-ref."""
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.files.load import load_case
    from fmha_ref.verify.compare import compare
    from fmha_ref.workflows.demo import CASES

    files = [
        file for path in paths or [CASES] for file in (sorted(path.rglob("*.safetensors")) if path.is_dir() else [path])
    ]
    if not files:
        raise BadInput("there is no .safetensors file to check")
    failed = 0
    with compile_notice():
        for file in files:
            verification = compare(load_case(file))
            failed += not verification.passed
            print(f"{verification.verdict:<10} {file}" + ("" if verification.passed else f"\n{verification}"))
    print(f"{len(files) - failed} of {len(files)} cases match")
    raise typer.Exit(1 if failed else 0)
