"""A command at work: its settings, the estimate of its time, the notice of a compilation, and progress."""

import contextlib
import functools
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from fmha_ref.arith import jit
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends import model, model_device
from fmha_ref.backends.cost import check_grid, input_seconds, model_seconds
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.cli.flags import CpuFlags, EmulatorFlags, PoolFlags, SourceFlags, flag_name, given_flags
from fmha_ref.cli.terminal import progress_bar, say
from fmha_ref.families.kernel import Kernel
from fmha_ref.families.plans.sources import Sources
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.threads import thread_count
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.timing import seconds_here, walk_seconds

if TYPE_CHECKING:
    from fmha_ref.workflows.pools import Pool

WORTH_SAYING = 10  # seconds of work, above which the estimate is printed
WORTH_ASKING = 3600  # and above which the work needs --yes


def seconds_for(
    subject: Case | Recipe, cpu: CpuFlags, model_runs: int = 1, float64_runs: int = 0, device: str = "cpu"
) -> float:
    """The time to make the inputs, and to run the model and float64 attention so many times."""
    kernel = None
    if model_runs and subject.kernel:
        kernel = kernel_of(subject, sources_of(cpu))
        check_grid(kernel, subject.problem)
    return seconds_here(subject, kernel, Settings(threads=cpu.threads, device=device), model_runs, float64_runs)


def is_slow(subject: Case | Recipe, cpu: CpuFlags, seconds: float) -> bool:
    """Whether the inputs and the model take longer than this at the usual rates. No clock decides it."""
    kernel = kernel_of(subject)
    check_grid(kernel, subject.problem)
    return (input_seconds(subject) + model_seconds(subject, kernel)) / thread_count(cpu.threads) > seconds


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
    say_once = functools.cache(say)
    text = "Compiling the model for this CPU. This takes under a minute, and the code is kept for later runs."
    jit.on_compile.append(lambda name: say_once(text))
    try:
        yield
    finally:
        jit.on_compile.pop()


def pool_of(flags: PoolFlags, alone: bool) -> "contextlib.AbstractContextManager[Pool]":
    """The workers that the flags ask for. With `alone`, the default is this process."""
    from fmha_ref.workflows.pools import cluster_pool, local_pool

    if flags.scheduler:
        return cluster_pool(flags.scheduler, flags.threads)
    return local_pool(flags.jobs or (1 if alone else thread_count()), flags.threads)


def sources_of(flags: SourceFlags | CpuFlags) -> Sources:
    """The flags as the backends take them. A command without such flags has the default sources."""
    if not isinstance(flags, SourceFlags):
        return Sources()
    return Sources(flags.aiter_root, flags.ck_root, tuple(flags.code_object or ()))


def only_what_is_read(subject: Case | Recipe, backend: str, flags: SourceFlags) -> Case | Recipe:
    """Seeded inputs, only where the model reads them. A GPU runs every head, so there all inputs are made."""
    if isinstance(subject, Case) or backend not in ("model", "emulator"):
        return subject
    return subject.sparse(kernel_of(subject, sources_of(flags)))


def refuse_backward(pass_: str | None) -> None:
    """For --quantise."""
    if pass_ not in (None, "forward"):
        raise BadInput(f"--quantise gives a forward only; leave out --pass {pass_}")


def with_emulator_flags(settings: Settings, flags: EmulatorFlags, backend: str) -> Settings:
    """The settings under the emulator's flags, which any other backend refuses."""
    given = given_flags(flags, EmulatorFlags)
    if given and backend != "emulator":
        raise BadInput(f"{flag_name(min(given))} is for --backend emulator")
    if "workgroup" in given:
        found = re.fullmatch(r"(\d{1,10}),(\d{1,10}),(\d{1,10})", given.pop("workgroup"))
        if not found:
            raise BadInput(f"--workgroup is {flags.workgroup!r}; give its tile, head and batch, as in 3,0,1")
        settings = replace(settings, workgroup=(int(found[1]), int(found[2]), int(found[3])))
    return replace(settings, emulator=replace(settings.emulator, **given))


@contextlib.contextmanager
def working(
    subject: Case | Recipe,
    flags: CpuFlags,
    model_runs: int = 1,
    emulated: bool = False,
    float64_runs: int = 0,
    device: str = "cpu",
) -> Iterator[Settings]:
    """Announce the work, and give the settings that show its progress.

    Enter it before a recipe's inputs are made, since making them may be most of the work.
    """
    settings = Settings(threads=flags.threads, device=device, sources=sources_of(flags))
    if model_runs:
        model_device.require(device)
    with compile_notice():
        seconds = seconds_for(subject, flags, model_runs, float64_runs, device)
        announce(seconds, flags.yes, "Choose a part with --only-batches, --only-heads and --only-rows")
        with progress_bar(emulated or seconds > 2) as progress:
            yield replace(settings, progress=progress)


def walk_addresses(kernel: Kernel, subject: Case | Recipe, yes: bool) -> tuple[MemoryReport, list[str]]:
    """The report and its notes, from addresses alone. One head goes first, and its faults end a long walk."""

    def walk(selection: Selection) -> MemoryReport:
        return model.walk(kernel, subject.problem, subject.placement, selection, getattr(subject, "tensors", {}))

    notes = [*subject.notes, *kernel.notes, "addresses only: no values were computed"]
    sequences = subject.selection.chosen_sequences(subject.problem)
    heads = subject.selection.chosen_heads(subject.problem)
    count = len(sequences) * len(heads)
    sequence = sequences[-1]
    head = heads[-1]  # Its offsets are the largest, so it is the first to overflow.
    start = time.process_time()
    last = walk(replace(subject.selection, batches=(sequence.batch,), heads=(head,)))
    if count == 1:
        return last, notes
    seconds = (time.process_time() - start) * count  # at most
    if seconds > WORTH_SAYING:
        seconds = walk_seconds(subject, kernel)
    if last.faults and seconds > WORTH_SAYING and not yes:
        place = f"head {head} of batch {sequence.batch}"
        notes.append(f"only {place} was walked, since it has faults. --yes walks all {count}, for their counts")
        return last, notes
    announce(seconds, yes, "Choose a part with --only-batches and --only-heads")
    return walk(subject.selection), notes
