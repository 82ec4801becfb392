"""The `model` backend: the tile pipelines. And address-only mode, which walks their schedules without values."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends import model_device
from fmha_ref.backends.cost import check_fits, check_grid, heads_by_lengths
from fmha_ref.backends.group_sums import run_and_sum, sums_head_by_head
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.backends.model_memory import memory_with_inputs
from fmha_ref.backends.page_checks import with_stale_slots, without_addresses
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.mx.p_cast import CastCounts
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, input_names, output_names
from fmha_ref.tiles import host, runner
from fmha_ref.tiles.access import Write
from fmha_ref.tiles.audit import audit
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.launch import Grain, Launch, Select
from fmha_ref.tiles.launches import WORKSPACES, launches_of, main_launch
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE
from fmha_ref.tiles.runner import Sink
from fmha_ref.tiles.threads import thread_count

Substitute = Callable[[Tensors], Tensors]
"""From what a launch has computed to what the next reads in its place. It is given the forward's outputs, and D."""


def run(case: Case, settings: Settings) -> Run:
    """The model of the kernel that the case names."""
    kernel = kernel_of(case)
    kept = KeptForward()
    return model_device.or_on_cpu(lambda own: execute(kernel, case, own, kept=kept), settings)


class PassRun(NamedTuple):
    """One pass that has run. Its memory has the addresses, but no longer the bytes."""

    outputs: Tensors
    per_head: Tensors
    memory: AttentionMemory
    sink: Sink
    notes: tuple[str, ...]  # where it ran, unless that is the CPU alone


@dataclass
class KeptForward:
    """Holds a forward once it has run, for a later run that has the same one."""

    run: PassRun | None = None


class _WatchedSink(Sink):
    def __init__(self, watchers: Iterable[Callable[[Write], None]], progress: Callable[[int], None] | None) -> None:
        super().__init__()
        self.watchers = list(watchers)
        self.progress = progress

    def write(self, write: Write) -> None:
        for watcher in self.watchers:
            watcher(write)

    def finished(self, scores: int) -> None:
        if self.progress:
            self.progress(scores)


def execute(
    kernel: Kernel,
    case: Case,
    settings: Settings,
    substitute: Substitute = dict,
    watchers: Collection[Callable[[Write], None]] = (),
    kept: KeptForward | None = None,
) -> Run:
    """Run the passes that the kernel has. Each watcher sees every store and atomic add, once it has landed.

    On a GPU this may raise `NeedsCpu`: see `model_device.or_on_cpu`.
    """
    problem = case.problem
    progress = _progress(kernel, case, settings.progress) if settings.progress else None
    outputs: Tensors = {}
    passes: dict[Direction, PassRun] = {}
    for direction, memory in _memories(kernel, problem, case.placement, case.tensors):
        if direction == "forward" and kept and kept.run:
            passes[direction] = kept.run
        else:
            sink = _WatchedSink(watchers, progress)
            passes[direction] = _run_pass(kernel, direction, case, memory, outputs, substitute, sink, settings)
            sink.watchers.clear()  # the result keeps the sink, and must not keep the watchers' data alive
        outputs |= passes[direction].outputs
        if kept and direction == "forward":  # at once, since a watcher may end the backward
            kept.run = passes[direction]
    skipped = skipped_rows(kernel, problem)

    def report() -> MemoryReport:
        if not (problem.paging and kernel.knows_addresses):
            return accesses()

        def again(other: Case) -> Tensors:
            return execute(kernel, other, Settings(threads=settings.threads)).outputs

        return with_stale_slots(accesses(), passes["forward"].memory, case, outputs, again)

    def accesses() -> MemoryReport:
        # With chosen rows, the run has seen only some of the values that stray.
        if case.selection.rows is not None or not kernel.knows_addresses:
            return walk(kernel, problem, case.placement, case.selection, case.tensors)
        heads = case.selection.slices(problem)
        reports = [
            audit(launches_of(kernel.passes[direction].pipeline), each.memory, heads, each.sink.views)
            for direction, each in passes.items()
        ]
        return replace(MemoryReport.joined(reports), skipped=skipped)

    losses = passes["forward"].sink.p_cast_losses if "forward" in passes else []
    return Run(
        case=case,
        backend="model",
        outputs=outputs,
        per_head=passes["backward"].per_head if "backward" in passes else {},
        kernel=kernel,
        audit=report,
        p_cast=sum(losses, CastCounts()) if losses else None,
        notes=(*kernel.notes, *skipped, *(note for each in passes.values() for note in each.notes)),
    )


def _run_pass(
    kernel: Kernel,
    direction: Direction,
    case: Case,
    memory: AttentionMemory,
    earlier: Tensors,
    substitute: Substitute,
    sink: Sink,
    settings: Settings,
) -> PassRun:
    pipeline = kernel.passes[direction].pipeline
    threads = thread_count(settings.threads)
    ops = model_device.ops_on(settings.device, pipeline, threads)
    select = _selected(kernel, direction, case.problem, case.selection)
    check_fits(memory, case)
    placed = memory  # as the user has it, for the report
    by_head = sums_head_by_head(pipeline, case, memory)
    summed = None

    def run_heads(launch: Launch, heads: list[Head]) -> None:
        runner.run([launch], memory, ops, select._replace(heads=heads), sink, threads)

    with ieee_mode(), np.errstate(all="ignore"):
        memory = memory_with_inputs(pipeline, case, substitute(earlier) if earlier else {}, threads, by_head)
        for launch in launches_of(pipeline):
            with _substituted(memory, "d", substitute) if launch.name == "dq_dk_dv" else nullcontext():
                if by_head and launch.name == "dq_dk_dv":
                    summed = run_and_sum(kernel.backward, memory, partial(run_heads, launch))
                else:
                    run_heads(launch, select.heads)
        outputs = host.download(pipeline, memory, case.heads_to_copy, threads, summed)
    names = case.per_head if direction == "backward" else {}
    per_head = {name: memory[name].array[..., : x.shape[-1]] for name, x in names.items()}
    memory.release()
    if any(tensor.layout.strides != memory[name].layout.strides for name, tensor in placed.tensors.items()):
        memory = placed
        sink.views.clear()
    return PassRun(outputs, per_head, memory, sink, ops.notes(direction))


@contextmanager
def _substituted(memory: AttentionMemory, name: str, substitute: Substitute) -> Iterator[None]:
    """While one launch runs, a tensor holds its substitute. Afterwards it has the model's own values again."""
    array = memory[name].array
    given = substitute({name: array})[name]
    differs = given.view(np.uint32) != array.view(np.uint32)
    own = array[differs]
    array[differs] = given[differs]
    yield
    array[differs] = own


def skipped_rows(kernel: Kernel, problem: Problem) -> tuple[str, ...]:
    """The rows of outputs that the kernel leaves unwritten because the call asks for that, in words."""
    sentences = []
    short = [each for each in problem.sequences if 0 < each.seqlen_q <= problem.min_seqlen_q]
    if short and "forward" in kernel.passes and kernel.skips_short_sequences:
        sentences.append(
            f"{sum(each.seqlen_q for each in short)} rows of o and lse are not written: "
            f"min_seqlen_q={problem.min_seqlen_q} skips sequence {format_list(each.batch for each in short)}."
        )
    if problem.starts_q and (rows := problem.starts_q[-1] - sum(problem.seqlens_q)):
        sentences.append(f"{rows} query rows lie in gaps between the sequences, and their outputs are not written.")
    if problem.starts_k and "backward" in kernel.passes and (keys := problem.starts_k[-1] - sum(problem.seqlens_k)):
        sentences.append(f"{keys} keys lie in gaps between the sequences, and their dk and dv are not written.")
    return tuple(sentences)


def walk(
    kernel: Kernel,
    problem: Problem,
    placement: Placement | None = None,
    selection: Selection | None = None,
    tensors: Mapping[str, np.ndarray] | None = None,
) -> MemoryReport:
    """The memory report of the chosen heads, from addresses alone. `tensors` only gives the sizes of bystanders."""
    selection = selection or Selection()
    if not kernel.knows_addresses:
        return replace(without_addresses(problem, selection), skipped=skipped_rows(kernel, problem))
    heads = selection.slices(problem)
    memories = _memories(kernel, problem, placement or Placement(), tensors or {})
    reports = [audit(launches_of(kernel.passes[direction].pipeline), memory, heads) for direction, memory in memories]
    return replace(MemoryReport.joined(reports), skipped=skipped_rows(kernel, problem))


def _selected(kernel: Kernel, direction: Direction, problem: Problem, selection: Selection) -> Select:
    """What one pass must run for a selection. Any key's dK and dV need the O and LSE of every row."""
    rows = None if direction == "forward" and "backward" in kernel.passes else selection.rows
    return Select(selection.slices(problem), rows, rows, kernel.atomic_order)


def _memories(
    kernel: Kernel, problem: Problem, placement: Placement, tensors: Mapping[str, np.ndarray]
) -> Iterator[tuple[Direction, AttentionMemory]]:
    check_grid(kernel, problem)
    known = {*input_names(problem, "both"), *output_names(problem, "both"), *SECOND_RUN, *WORKSPACES}
    known |= {*tensors, *([TABLE, PACKED_TABLE] if problem.paging else [])}
    if unknown := sorted(placement.tensors.keys() - known):
        raise BadInput(f"memory places {unknown[0]!r}, but there is no such tensor")
    for direction, pass_kernel in kernel.passes.items():
        yield direction, host.lay_out(pass_kernel.pipeline, problem, placement, tensors)


def _progress(kernel: Kernel, case: Case, report: Callable[[float], None]) -> Callable[[int], None]:
    """A function that takes the scores of each finished job, and reports the share of all that are done."""
    check_grid(kernel, case.problem)
    total = max(sum(_score_count(kernel, direction, case) for direction in kernel.passes), 1)
    done = 0

    def add(scores: int) -> None:
        nonlocal done
        done += scores
        report(min(done / total, 1.0))

    return add


def _score_count(kernel: Kernel, direction: Direction, case: Case) -> int:
    """How many scores a pass computes, padding included."""
    launch = main_launch(kernel.passes[direction].pipeline)
    select = _selected(kernel, direction, case.problem, case.selection)._replace(order="ascending")
    heads = heads_by_lengths(case.problem, case.selection)
    jobs = {sequence: launch.jobs(Heads([(sequence, 0)]), select, Grain()) for sequence in heads}
    return sum(count * job.scores for sequence, count in heads.items() for job in jobs[sequence])
