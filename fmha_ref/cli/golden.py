"""`fmha-ref golden`."""

import itertools
import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from fmha_ref.cli.flags import CpuFlags, GridFlags, JsonFlag, OverwriteFlag, ThreadsFlag, grouped
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.printing import first_of

app = typer.Typer(no_args_is_help=True, help="Make and replay sets of golden outputs.")
_SKIPS_SHOWN = 5
_UNREAD_SHOWN = 10


@app.command()
@grouped
def make(
    *,
    output: Annotated[Path, Option("--output", "-o", help="A new folder, or with --compact a .json file.")],
    compact: Annotated[bool, Option("--compact", help="Store only seeds and digests.")] = False,
    raw: Annotated[bool, Option("--raw", help="Store .bin files for a C++ harness.")] = False,
    overwrite: OverwriteFlag = False,
    flags: GridFlags,
    cpu: CpuFlags,
) -> None:
    """Run every case of a grid, and store the results."""
    from fmha_ref.backends.interface import Settings
    from fmha_ref.cli.working import announce, compile_notice, sources_of
    from fmha_ref.families.profile import use_profile
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.workflows.goldens.make import make_goldens
    from fmha_ref.workflows.goldens.manifest import ABOUT, Form
    from fmha_ref.workflows.grids.grid import load_grid

    if compact and raw:
        raise BadInput("--compact stores no tensor, so it cannot be used with --raw")
    flags.check_sources(flags.backend)
    if output.suffix == ".json":
        check_output(output, overwrite, keep=flags.files_read)
    if flags.profile:
        use_profile(flags.profile)
    form: Form = "raw" if raw else "full"
    if compact:
        form = "compact"
    grid = load_grid(flags.grid, flags.kernel)
    seconds = grid.core_seconds(range(len(grid)), flags.backend)
    announce(seconds, cpu.yes, "Make the grid smaller", f"these {len(grid):,} cases")
    with compile_notice(), progress_bar() as progress:
        settings = Settings(threads=cpu.threads, progress=progress, sources=sources_of(flags))
        made = make_goldens(grid, output, form, backend=flags.backend, settings=settings, overwrite=overwrite)
    for case in made.skipped[:_SKIPS_SHOWN]:
        print(f"skipped {case['name']}: {case['reason']}")
    skipped = f", and skipped {len(made.skipped)}, which the manifest lists" if made.skipped else ""
    print(f"wrote {len(made.cases)} cases to {output}{skipped}\n{ABOUT[made.produced_by]}")


@app.command()
def check(
    sets: Annotated[
        list[str] | None, typer.Argument(metavar="SET", help="Golden sets, case files, folders or shipped suites.")
    ] = None,
    kernel: Annotated[str | None, Option(metavar="SPEC", help="Use this kernel in place of each case's.")] = None,
    threads: ThreadsFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Replay goldens on the model, and say what changed.

    Without SET, replay the recorded cases that fmha-ref ships.
    """
    from fmha_ref.backends.interface import Settings
    from fmha_ref.cli.working import compile_notice
    from fmha_ref.workflows.goldens.check import replay_goldens
    from fmha_ref.workflows.goldens.search import CASES, find_goldens
    from fmha_ref.workflows.grids.grid import suite_or_path
    from fmha_ref.workflows.grids.point import read_value

    kernel = kernel and read_value("kernel", kernel)
    settings = Settings(threads=threads)
    paths = [suite_or_path(name, ".json") for name in sets] if sets else [CASES]
    found = [find_goldens(path) for path in paths]
    not_read = [str(path) for each in found for path in each.not_read]
    if not_read:
        say(f"note: hidden or no golden, and not read: {first_of(not_read, _UNREAD_SHOWN)}")
    results = []
    with compile_notice():
        for result in itertools.chain(*(replay_goldens(each, kernel, settings) for each in found)):
            results.append(result)
            if not as_json:
                print(result, flush=True)
    passed = sum(result.passed for result in results)
    records = [asdict(result) for result in results]
    print(json.dumps(records, indent=2) if as_json else f"{passed} of {len(results)} cases match")
    raise typer.Exit(0 if passed == len(results) else 1)
