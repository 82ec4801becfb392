"""`fmha-ref repro`."""

from pathlib import Path
from typing import Annotated

import typer

from fmha_ref.cli.flags import OverwriteFlag
from fmha_ref.problem.errors import BadInput


def repro(
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The bug. Without it, list them all.")] = None,
    save: Annotated[Path | None, typer.Option(help="Write the faulty kernel's run as a case file.")] = None,
    save_fixed: Annotated[Path | None, typer.Option(help="Write the fixed kernel's run as a case file.")] = None,
    overwrite: OverwriteFlag = False,
) -> None:
    """Reproduce a real kernel bug, before and after its fix."""
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.files.case_file import write_case
    from fmha_ref.workflows.repro.gallery import GALLERY, find

    if name is None:
        if save or save_fixed:
            raise BadInput("name the reproduction to save; `fmha-ref repro` lists them")
        width = max(map(len, GALLERY))
        print("\n".join(f"{name:<{width}}  {entry.title}" for name, entry in GALLERY.items()))
        return
    if save:
        check_output(save, overwrite, keep=[save_fixed])
    if save_fixed:
        check_output(save_fixed, overwrite)
    with compile_notice():
        outcome = find(name).run()
    print(outcome)
    for path, fixed in ((save, False), (save_fixed, True)):
        if path:
            write_case(path, outcome.to_case(fixed), overwrite)
            print(f"wrote {path}")
