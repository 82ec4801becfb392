"""The `model` backend: the tile pipelines. And address-only mode, which walks their schedules without values."""

import operator
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.cost import SECONDS_A_VIEW, check_fits, check_grid, score_counts
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.lists import format_list
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import SECOND_RUN, Tensors, input_names, output_names
from fmha_ref.tiles import addresses, host
from fmha_ref.tiles.findings import Access, memory_report
from fmha_ref.tiles.launch import Launcher, OnStore
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.tiles.threads import thread_count


def run(case: Case, settings: Settings) -> Run:
    return execute(kernel_of(case), case, settings)


@dataclass
class KeptForward:
    """Holds a forward once it has run, for a later run that has the same one."""

    outputs: Tensors = field(default_factory=dict)
    launcher: Launcher | None = None


def execute(
    kernel: Kernel,
    case: Case,
    settings: Settings,
    between: Callable[[Tensors], Tensors] = dict,
    given_d: Callable[[np.ndarray], np.ndarray] | None = None,
    on_store: OnStore | None = None,
    kept: KeptForward | None = None,
) -> Run:
    """Run the directions that the kernel has.

    `between` turns the forward's outputs into what the backward reads, and `given_d` does the same for D.
    """
    problem, placement = case.problem, case.placement
    # A stray write that can reach an input would race with the threads that read it.
    neighbours = placement.tight or any(place.after or place.base is not None for place in placement.tensors.values())
    threads = 1 if neighbours else thread_count(settings.threads)
    on_scores = _progress(kernel, case, settings.progress) if settings.progress else None
    outputs: Tensors = {}
    per_head: Tensors = {}
    launchers = []
    for direction, memory in _memories(kernel, problem, placement, case.tensors):
        if direction == "forward" and kept and kept.launcher:
            outputs |= kept.outputs
            launchers.append(kept.launcher)
            continue
        pipeline = kernel.passes[direction].pipeline
        check_fits(memory, case.selection)
        launcher = Launcher(
            memory, case.selection, threads, kernel.atomic_order, on_scores, settings.on_addend, given_d, on_store
        )
        if direction == "forward" and "backward" in kernel.passes:  # any key's dK and dV need every row's O and LSE
            launcher.selection = Selection(case.selection.batches, case.selection.heads)
        with ieee_mode(), np.errstate(all="ignore"):
            host.upload(memory, {**case.tensors, **(between(outputs) if outputs else {})})
            getattr(launcher, direction)(pipeline)
            outputs |= host.download(pipeline, memory)
        if direction == "backward":
            per_head = {name: memory[name].array[..., : x.shape[-1]].copy() for name, x in case.per_head.items()}
        memory.release()
        launchers.append(launcher)
        if direction == "forward" and kept:
            kept.outputs, kept.launcher = dict(outputs), launcher

    skipped = skipped_rows(kernel, problem)

    def report() -> MemoryReport:
        if case.selection.rows is not None:
            return walk(kernel, problem, placement, case.selection, case.tensors)
        slices = case.selection.slices(problem)
        found = MemoryReport.joined([memory_report(each.memory, each.journal.accesses(), slices) for each in launchers])
        return replace(found, skipped=skipped)

    losses = launchers[0].losses
    p_cast = reduce(operator.add, losses) if losses else None
    return Run(
        case=case,
        backend="model",
        outputs=outputs,
        per_head=per_head,
        kernel=kernel,
        audit=report,
        p_cast=p_cast,
        notes=(*kernel.notes, *skipped),
    )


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
    slices, reports = (selection or Selection()).slices(problem), []
    for direction, memory in _memories(kernel, problem, placement or Placement(), tensors or {}):
        reports.append(memory_report(memory, _accesses(kernel, direction, memory, slices), slices))
    return replace(MemoryReport.joined(reports), skipped=skipped_rows(kernel, problem))


class Trial(NamedTuple):
    """The walk of the last chosen head alone. Its offsets are the largest, so it is the first to overflow."""

    batch: int
    head: int
    report: MemoryReport
    least_seconds: float  # for all chosen heads, by this one's count of views
    seconds: float  # the same, but by the clock where faults have to be traced element by element


def try_walk(
    kernel: Kernel, problem: Problem, placement: Placement, selection: Selection, tensors: Mapping[str, np.ndarray]
) -> Trial:
    slices, memories = selection.slices(problem), _memories(kernel, problem, placement, tensors)
    accesses = [(memory, list(_accesses(kernel, direction, memory, slices[-1:]))) for direction, memory in memories]
    start = time.process_time()
    report = MemoryReport.joined([memory_report(memory, each, slices[-1:]) for memory, each in accesses])
    least = sum(len(each) for _, each in accesses) * SECONDS_A_VIEW
    spent = max(time.process_time() - start, least) if report.faults else least
    return Trial(slices[-1][0].batch, slices[-1][1], report, least * len(slices), spent * len(slices))


def _accesses(
    kernel: Kernel, direction: Direction, memory: AttentionMemory, slices: list[tuple[Sequence, int]]
) -> Iterator[Access]:
    of_head: Any = addresses.forward_accesses if direction == "forward" else addresses.backward_accesses
    return (access for piece in slices for access in of_head(kernel.passes[direction].pipeline, memory, *piece))


def _memories(
    kernel: Kernel, problem: Problem, placement: Placement, tensors: Mapping[str, np.ndarray]
) -> Iterator[tuple[Direction, AttentionMemory]]:
    check_grid(kernel, problem)
    known = {*input_names(problem, "both"), *output_names(problem, "both"), *SECOND_RUN, *addresses.WORKSPACES}
    known |= tensors.keys()
    if unknown := sorted(placement.tensors.keys() - known):
        raise BadInput(f"memory places {unknown[0]!r}, but there is no such tensor")
    for direction, pass_kernel in kernel.passes.items():
        yield direction, host.lay_out(pass_kernel.pipeline, problem, placement, tensors)


def _progress(kernel: Kernel, case: Case, report: Callable[[float], None]) -> Callable[[int], None]:
    total, done = max(sum(score_counts(kernel, case.problem, case.selection).values()), 1), [0]

    def on_scores(count: int) -> None:
        done[0] += count
        report(min(done[0] / total, 1.0))

    return on_scores
