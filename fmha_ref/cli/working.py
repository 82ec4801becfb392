"""What the user sees while a command works: the estimate, the notice of a compilation, and progress."""

import contextlib
from collections.abc import Iterator

from fmha_ref.arith import jit
from fmha_ref.backends.cost import check_grid, estimate_seconds
from fmha_ref.backends.interface import Settings
from fmha_ref.cli.flags import CpuFlags, SourceFlags
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import Recipe

WORTH_SAYING = 10  # seconds of work, above which the estimate is printed
WORTH_ASKING = 3600  # and above which the work needs --yes


def seconds_for(subject: Case | Recipe, cpu: CpuFlags, modelled: bool = True, float64_runs: int = 0) -> float:
    """The time to make the inputs, to run the model if `modelled`, and to run float64 attention so many times."""
    kernel = None
    if modelled and subject.kernel:
        kernel = resolve(subject.kernel, subject.problem, subject.pass_, subject.placement)
        check_grid(kernel, subject.problem)
    return estimate_seconds(subject, kernel, model_runs=1 / thread_count(cpu.threads), float64_runs=float64_runs)


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} seconds"


def announce(seconds: float, yes: bool, advice: str, work: str = "this") -> None:
    """Say how long the work will take, if that is long. Refuse more than an hour of it without --yes."""
    if seconds > WORTH_ASKING and not yes:
        raise BadInput(f"{work} would take about {_duration(seconds)}. {advice}, or give --yes")
    if seconds > WORTH_SAYING:
        say(f"{work.capitalize()} will take about {_duration(seconds)}.")


@contextlib.contextmanager
def compile_notice() -> Iterator[None]:
    """Within the block, say once that numba is compiling, if it does."""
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


def sources_of(flags: SourceFlags) -> Sources:
    """The flags as the backends take them."""
    return Sources(flags.aiter_root, flags.ck_root, tuple(flags.code_object or ()))


@contextlib.contextmanager
def working(
    subject: Case | Recipe, flags: CpuFlags, modelled: bool = True, emulated: bool = False, float64_runs: int = 0
) -> Iterator[Settings]:
    """Announce the work, and give the settings that show its progress.

    Enter it before a recipe's inputs are made, since making them may be most of the work.
    """
    seconds = seconds_for(subject, flags, modelled, float64_runs)
    announce(seconds, flags.yes, "Choose a part with --only-batches, --only-heads and --only-rows")
    sources = sources_of(flags) if isinstance(flags, SourceFlags) else Sources()
    with compile_notice(), progress_bar(emulated or seconds > 2) as progress:
        yield Settings(threads=flags.threads, progress=progress, sources=sources)
