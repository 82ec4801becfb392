"""What the user sees while a command works: the estimate, the notice of a compilation, and progress."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace

from fmha_ref.arith import jit
from fmha_ref.backends.cost import estimate_seconds, float64_seconds, input_seconds
from fmha_ref.backends.interface import Settings
from fmha_ref.cli.flags import CpuFlags, EmulatorFlags, SourceFlags
from fmha_ref.cli.terminal import escaping_output, plain_stderr
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import Recipe

WORTH_SAYING, WORTH_ASKING = 10, 3600  # seconds


def say(text: str) -> None:
    print(text, file=sys.stderr)


def seconds_for(posed: Case | Recipe, cpu: CpuFlags, modelled: bool = True, float64_runs: int = 0) -> float:
    """What it takes to make the inputs, to run the model if `modelled`, and to run float64 attention so many times."""
    seconds = float64_runs * float64_seconds(posed.problem, posed.pass_, posed.selection) if float64_runs else 0.0
    if isinstance(posed, Recipe):
        seconds += input_seconds(posed.problem, posed.pass_, posed.selection)
    if modelled and posed.kernel:
        kernel = resolve(posed.kernel, posed.problem, posed.pass_, posed.placement)
        seconds += estimate_seconds(kernel, posed.problem, posed.selection, thread_count(cpu.threads))
    return seconds


def duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def announce(seconds: float, yes: bool, advice: str, work: str = "this") -> None:
    """Say what long work will take, and refuse hours of it without `--yes`."""
    if seconds > WORTH_ASKING and not yes:
        raise BadInput(f"{work} would take about {duration(seconds)}. {advice}, or give --yes")
    if seconds > WORTH_SAYING:
        say(f"{work.capitalize()} will take about {duration(seconds)}.")


@contextlib.contextmanager
def compile_notice() -> Iterator[None]:
    said: list[str] = []

    def notice(name: str) -> None:
        said.append(name)
        if len(said) == 1:
            say("Compiling the model for this CPU. This takes under a minute, and the code is kept for later runs.")

    jit.on_compile.append(notice)
    try:
        yield
    finally:
        jit.on_compile.remove(notice)


def check_objects(objects: SourceFlags, backend: str) -> None:
    given = [name for name, value in vars(objects).items() if value]
    if given and backend in ("model", "float64", "torch"):
        raise BadInput(f"--{given[0].replace('_', '-')} is for --backend emulator or hip, not for {backend}")


def sources_of(objects: SourceFlags) -> Sources:
    return Sources(objects.aiter_root, objects.ck_root, tuple(objects.code_object or ()))


@contextlib.contextmanager
def working(
    posed: Case | Recipe,
    cpu: CpuFlags,
    objects: SourceFlags | None = None,
    modelled: bool = True,
    emulated: bool = False,
    float64_runs: int = 0,
) -> Iterator[Settings]:
    """Refuses hours of work without `--yes`. Enter it before a recipe's inputs are made, which may be most of it."""
    seconds = seconds_for(posed, cpu, modelled, float64_runs)
    announce(seconds, cpu.yes, "Choose a part with --only-batches, --only-heads and --only-rows")
    with compile_notice(), progress_bar(emulated or seconds > 2) as progress:
        yield Settings(threads=cpu.threads, progress=progress, sources=sources_of(objects or SourceFlags()))


def emulating(settings: Settings, flags: EmulatorFlags, backend: str) -> Settings:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    if given and backend != "emulator":
        raise BadInput(f"--{min(given).replace('_', '-')} is for --backend emulator")
    if (text := given.pop("workgroup", None)) is not None:
        if not (found := re.fullmatch(r"(\d{1,10}),(\d{1,10}),(\d{1,10})", text)):
            raise BadInput(f"--workgroup is {text!r}; give its tile, head and batch, as in 3,0,1")
        settings = replace(settings, workgroup=(int(found[1]), int(found[2]), int(found[3])))
    return replace(settings, emulator=replace(settings.emulator, **given))


@contextlib.contextmanager
def progress_bar(wanted: bool = True) -> Iterator[Callable[[float], None] | None]:
    """Shown on a terminal only."""
    if not (wanted and sys.stderr.isatty()):
        yield None
        return
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(file=plain_stderr()), transient=True, redirect_stdout=False)
    with bar, escaping_output():  # the bar puts a stream of its own in place of stderr
        task = bar.add_task("", total=1)
        yield lambda share: bar.update(task, completed=share)
