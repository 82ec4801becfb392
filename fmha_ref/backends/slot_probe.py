"""Whether a fill in a pool's unused slots would reach the output. One row shows that, so no real values are needed."""

from dataclasses import replace

import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.atomics.report import MemoryReport
from fmha_ref.backends.interface import Settings
from fmha_ref.backends.model import execute
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import fill_unused_slots, pool_names
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import DESCALES, input_names, logical_shapes
from fmha_ref.problem.untouched import untouched_zeros


def with_filled_slots(report: MemoryReport, kernel: Kernel, problem: Problem, placement: Placement) -> MemoryReport:
    """The model's report, with any `stale_slot` that the placement's fill gives in a head which reads unused slots."""
    if not placement.fill or report.find("stale_slot"):
        return report
    reads = [
        each for kind in ("padding", "gap_read") for name in pool_names(problem) for each in report.find(kind, name)
    ]
    for batch, head in dict.fromkeys((each.workgroup[2], each.workgroup[1]) for each in reads if each.workgroup):
        probe = execute(kernel, _zeros(kernel, problem, placement, batch, head), Settings(threads=1))
        if probe.memory and (stale := probe.memory.find("stale_slot")):
            return replace(report, faults=(*report.faults, *stale))
    return report


def _zeros(kernel: Kernel, problem: Problem, placement: Placement, batch: int, head: int) -> Case:
    """The last row of one head, which sees the last page. Every input is zero."""
    paging = problem.paging
    assert paging
    shapes = logical_shapes(problem)
    types = {layout.name: layout.dtype for layout in kernel.forward.layouts if layout.role is Role.INPUT}
    names = [name for name in input_names(problem, "forward") if name in types]
    tensors = {name: untouched_zeros(shapes[name], types[name]) for name in names}
    tensors |= {name: np.ones(1, np.float32) for name in DESCALES if name in names}
    pages = np.unique(paging.own_pages(batch, problem.seqlens_k[batch])).astype(np.int64)
    pages = pages[paging.holds(pages)]
    fill_unused_slots(problem, tensors, placement.fill, pages)
    selection = Selection((batch,), (head,), (problem.seqlens_q[batch] - 1,))
    return Case(problem, "forward", tensors, placement=placement, selection=selection, held_pages=pages)
