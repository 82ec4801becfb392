"""`fmha-ref review`."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from fmha_ref.cli.flags import JsonFlag, OverwriteFlag, PoolFlags, grouped
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.options import check_choice

_LOG_SECONDS = 15  # between two lines of progress, where there is no terminal to draw a bar on


@dataclass(frozen=True)
class ReportFlags:
    """Reports."""

    junit: Annotated[Path | None, Option(help="Write JUnit XML.")] = None
    markdown: Annotated[Path | None, Option(help="Write Markdown, for a pull request.")] = None
    overwrite: OverwriteFlag = False


@grouped
def review(
    *,
    base: Annotated[Path, Argument(metavar="BASE", help="A checkout of AITER or CK, before the change.")],
    head: Annotated[Path, Argument(metavar="HEAD", help="The same, after it.")],
    arch: Annotated[list[str] | None, Option(help="Only this GPU. By default all that the change reaches.")] = None,
    backend: Annotated[str, Option(help="What runs the kernels: emulator or hip.")] = "emulator",
    budget: Annotated[int, Option(min=1, metavar="SECONDS", help="Start no problem after this time.")] = 480,
    keep_going: Annotated[bool, Option("--keep-going", help="Use the whole budget after a regression too.")] = False,
    accept: Annotated[
        str | None, Option(metavar="near", help="Let last bits change, if they stay within rounding of float64.")
    ] = None,
    as_json: JsonFlag = False,
    reports: ReportFlags,
    workers: PoolFlags,
) -> None:
    """Find what a change to AITER or CK makes worse.

    It compares what the two checkouts dispatch, and runs the kernels that the change touches on small problems at
    their edges. It exits with 1 if HEAD has lost a kernel, does not build, has a new memory finding, no longer gives
    its model's bits, or is further from float64 than rounding explains. It says what it covered, and what not.
    """
    from fmha_ref.backends.interface import RUN_OBJECTS
    from fmha_ref.cli.working import compile_notice, pool_of
    from fmha_ref.files.atomic_write import atomic_write, check_output
    from fmha_ref.workflows.review import review as reviewing

    check_choice("--backend", backend, RUN_OBJECTS)
    check_choice("--accept", accept or "near", ("near",))
    outputs = [path for path in (reports.junit, reports.markdown) if path]
    for number, path in enumerate(outputs):
        check_output(path, reports.overwrite, outputs[:number])
    archs = [word.strip().lower() for text in arch or () for word in text.split(",")]
    if backend == "hip" and not archs:
        raise BadInput("with --backend hip, give the GPU's architecture with --arch")
    changes = reviewing.changes_between(base, head, archs)
    alone = backend == "hip" or not any(change.specs for change in changes)  # processes would share one GPU
    with ExitStack() as stack:
        pool = stack.enter_context(pool_of(workers, alone))
        stack.enter_context(compile_notice())
        options = reviewing.Options(backend, budget, bool(accept), keep_going, stack.enter_context(_progress()))
        found = reviewing.review(changes, pool, options)
    print(json.dumps(found.to_dict(), indent=2) if as_json else found)
    for output, text in ((reports.junit, found.junit), (reports.markdown, lambda: found.markdown().encode())):
        if output:
            with atomic_write(output, reports.overwrite) as stream:
                stream.write(text())
    raise typer.Exit(found.exit_status)


@contextmanager
def _progress() -> Iterator[Callable[[float, str], None]]:
    with progress_bar() as bar:
        last_line = time.monotonic()

        def show(share: float, text: str) -> None:
            nonlocal last_line
            if bar:
                bar(share)
            elif time.monotonic() - last_line > _LOG_SECONDS:
                last_line = time.monotonic()
                say(f"{share:4.0%} {text}")

        yield show
