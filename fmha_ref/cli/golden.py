"""`fmha-ref golden`."""

import itertools
import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from fmha_ref.cli.flags import (
    CpuFlags,
    GpuFlags,
    GridFlags,
    JsonFlag,
    OverwriteFlag,
    ProfileFlag,
    SourceFlags,
    ThreadsFlag,
    grouped,
)
from fmha_ref.cli.judging import KnownFlag
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.problem.errors import BadInput, FaultyKernel
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.printing import first_of

if TYPE_CHECKING:
    from fmha_ref.workflows.goldens.check import GoldenResult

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
    accept: Annotated[str | None, Option(metavar="faulty", help="Pin a result even if the kernel is wrong.")] = None,
    known: KnownFlag = None,
    flags: GridFlags,
    cpu: CpuFlags,
) -> None:
    """Run every case of a grid, and store the results.

    A golden pins bits and memory findings. A faulty result is refused with exit status 1.
    """
    from fmha_ref.backends.interface import Settings
    from fmha_ref.cli.working import announce, compile_notice, sources_of
    from fmha_ref.families.profile import use_profile
    from fmha_ref.files.atomic_write import check_output
    from fmha_ref.verify.known import read_known
    from fmha_ref.workflows.goldens.make import make_goldens, replaced_cases
    from fmha_ref.workflows.goldens.manifest import ABOUT, MANIFEST, Form, is_manifest, read_manifest
    from fmha_ref.workflows.grids.grid import load_grid

    if compact and raw:
        raise BadInput("--compact stores no tensor, so it cannot be used with --raw")
    check_choice("--accept", accept or "faulty", ("faulty",))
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
    stored = output if output.suffix == ".json" else output / MANIFEST
    old = None
    with suppress(BadInput):  # a damaged set can be replaced
        old = read_manifest(stored) if overwrite and is_manifest(stored) else None
    try:
        with compile_notice(), progress_bar() as progress:
            settings = Settings(threads=cpu.threads, progress=progress, sources=sources_of(flags))
            made = make_goldens(
                grid,
                output,
                form,
                backend=flags.backend,
                settings=settings,
                overwrite=overwrite,
                accept_faulty=bool(accept),
                known=read_known(known),
            )
    except FaultyKernel as error:
        say(f"error: {error}")
        raise typer.Exit(1) from error
    for line in replaced_cases(old, made) if old else ():
        print(line)
    for golden in (each for each in made.cases if each.faults):
        print(f"faulty {golden.name}: {golden.faults[0]}")
    for case in made.skipped[:_SKIPS_SHOWN]:
        print(f"skipped {case['name']}: {case['reason']}")
    skipped = f", and skipped {len(made.skipped)}, which the manifest lists" if made.skipped else ""
    print(f"wrote {len(made.cases)} cases to {output}{skipped}\n{ABOUT[made.produced_by]}")


@app.command()
@grouped
def check(
    *,
    sets: Annotated[
        list[str] | None, typer.Argument(metavar="SET", help="Golden sets, case files, folders or shipped suites.")
    ] = None,
    kernel: Annotated[str | None, Option(metavar="SPEC", help="Use this kernel in place of each case's.")] = None,
    backend: Annotated[
        str | None, Option(help="What runs the kernel: model (the default), emulator, hip or torch.")
    ] = None,
    known: KnownFlag = None,
    profile: ProfileFlag = None,
    threads: ThreadsFlag = None,
    as_json: JsonFlag = False,
    sources: SourceFlags,
    gpu: GpuFlags,
) -> None:
    """Run goldens again, and say what changed: bits, memory findings and code objects.

    With --backend, your kernel runs. Without it only the model does. Without SET, replay the recorded cases that
    fmha-ref ships.
    """
    from fmha_ref.backends.interface import Settings, check_backend
    from fmha_ref.cli.working import compile_notice, sources_of
    from fmha_ref.families.profile import use_profile
    from fmha_ref.verify.known import read_known
    from fmha_ref.workflows.goldens.check import Replay, replay_goldens
    from fmha_ref.workflows.goldens.search import CASES, find_goldens
    from fmha_ref.workflows.grids.grid import suite_or_path
    from fmha_ref.workflows.grids.point import read_value

    kernel = kernel and read_value("kernel", kernel)
    settings = Settings(threads=threads, sources=sources_of(sources), repeat=gpu.repeat, library=gpu.library)
    check_backend(backend or "model", settings)
    sources.check_sources(backend or "model")
    if profile:
        use_profile(profile)
    replay = Replay(kernel, backend, settings, read_known(known))
    paths = [suite_or_path(name, ".json") for name in sets] if sets else [CASES]
    found = [find_goldens(path) for path in paths]
    not_read = [str(path) for each in found for path in each.not_read]
    if not_read:
        say(f"note: hidden or no golden, and not read: {first_of(not_read, _UNREAD_SHOWN)}")
    results = []
    with compile_notice():
        for result in itertools.chain(*(replay_goldens(each, replay) for each in found)):
            results.append(result)
            if not as_json:
                print(result, flush=True)
    passed = sum(result.passed for result in results)
    if as_json:
        print(json.dumps([asdict(result) for result in results], indent=2))
    else:
        print(*_what_ran(results), f"{passed} of {len(results)} cases match", sep="\n")
    raise typer.Exit(0 if passed == len(results) else 1)


def _what_ran(results: "list[GoldenResult]") -> list[str]:
    lines = [f"ran on: {', '.join(dict.fromkeys(result.backend for result in results))}"]
    if any(result.backend == "model" and result.produced_by in ("emulated", "hardware") for result in results):
        lines[0] += ". No real kernel ran; to check yours, give --backend emulator or hip, and its sources"
    objects = dict.fromkeys(line for result in results if result.passed for line in result.objects)
    return lines + [f"with the same results, {line}" for line in objects]
