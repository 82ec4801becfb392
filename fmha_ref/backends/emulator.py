"""The `emulator` backend: the real code objects, instruction by instruction."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.emulator_order import WorkgroupOrder, emulation_for
from fmha_ref.backends.emulator_switches import switch_notes
from fmha_ref.backends.interface import Run, Settings, kernel_of
from fmha_ref.backends.page_checks import with_lost_pages, with_stale_slots
from fmha_ref.families.plans.owners import AttentionLaunch
from fmha_ref.families.plans.planner import make_plan
from fmha_ref.families.plans.sources import MAIN_STAGES
from fmha_ref.gpu.emulator.device import run_plan
from fmha_ref.gpu.emulator.instruction_sets import emulated_gpu
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.case import Case
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.page_advice import with_page_advice

Workgroups = Callable[[AttentionLaunch], Iterable[Dim3]]


def run(case: Case, settings: Settings) -> Run:
    """Emulate the case's real kernels. Only the workgroups that its selection needs are run."""
    first, memory = _emulate(case, settings)
    if not case.problem.paging:
        return first

    def again(other: Case) -> Tensors:
        return _emulate(other, replace(settings, progress=None))[0].outputs

    assert first.memory
    report = with_lost_pages(with_page_advice(first.memory, memory), case)
    report = with_stale_slots(report, memory, case, first.outputs, again)
    return replace(first, audit=lambda: report)


def _emulate(case: Case, settings: Settings) -> tuple[Run, AttentionMemory]:
    """The run, and the memory of its last pass."""
    kernel = kernel_of(case, settings.sources)
    if kernel.spec.arch.startswith("gfx"):
        emulated_gpu(kernel.spec.arch)  # refused before a kernel is built for it
    outputs: Tensors = {}
    objects: list[str] = []
    reports = []
    notes: list[str] = []
    for done, (direction, pass_kernel) in enumerate(kernel.passes.items()):
        pipeline = pass_kernel.pipeline
        is_last = done + 1 == len(kernel.passes)
        # dK and dV of any key need the O and LSE of every row, and dQ of any row needs every key tile.
        rows = case.selection.rows if is_last and direction == "forward" else None
        selection = replace(case.selection, rows=rows)
        if settings.workgroup:
            _, head, batch = settings.workgroup
            selection = Selection((batch,), (head,))
            selection.check(case.problem)
        only = settings.workgroup if is_last else None
        order: Workgroups = WorkgroupOrder(pipeline, case.problem, selection, kernel.atomic_order, only)
        if settings.progress:
            order = partial(_with_progress, order, settings.progress, done, len(kernel.passes))

        plan = make_plan(kernel, direction, case, settings.sources, outputs).for_heads(selection)
        stored_rows = () if only else rows
        reports.append(run_plan(plan, emulation_for(pipeline, settings), order, stored_rows=stored_rows).report)
        outputs |= plan.results()
        objects += [hashlib.sha256(launch.image).hexdigest() for launch in plan.launches]
        notes += plan.notes
    notes += switch_notes(case, kernel, settings)
    report = MemoryReport.joined(reports)
    notes += [f"{fault.kind} in {fault.stage}: {fault.instruction}" for fault in report.faults if fault.pairs]
    if settings.workgroup:
        notes.append("only one workgroup of the main kernel ran, so outputs are not checked for unwritten elements")
    result = Run(
        case=case,
        backend="emulator",
        outputs=outputs,
        kernel=kernel,
        produced_by="emulated",
        audit=lambda: report,
        objects=tuple(objects),
        notes=(*kernel.notes, *dict.fromkeys(notes)),
    )
    return result, plan.memory


def _with_progress(
    order: Workgroups, report: Callable[[float], None], done: int, passes: int, launch: AttentionLaunch
) -> Iterator[Dim3]:
    workgroups = list(order(launch))
    for started, workgroup in enumerate(workgroups, 1):
        if launch.stage in MAIN_STAGES:
            report((done + started / len(workgroups)) / passes)
        yield workgroup
