"""The `fix` of findings in a pool or its table, for the model and the emulator alike."""

from dataclasses import replace

import numpy as np

from fmha_ref.atomics.report import Finding, MemoryReport
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pool import WRAP, PageTable, Pool


def with_page_advice(report: MemoryReport, memory: AttentionMemory) -> MemoryReport:
    """The report, in which each stray read of a pool or a table says what it means."""
    return replace(
        report, faults=tuple(replace(each, fix=each.fix or _fix(each, report, memory)) for each in report.faults)
    )


def fix_for_entry(problem: Problem, batch: int, entry: int) -> str:
    """The fix for an entry of the table whose page lies outside the pool."""
    assert problem.paging
    page = problem.paging.table[batch, entry]
    pages = problem.paging.pages
    return f"block_table[{batch}, {entry}] is page {page}, outside the pool of {pages} pages. Mend the table."


def _fix(finding: Finding, report: MemoryReport, memory: AttentionMemory) -> str:
    tensor = memory.tensors.get(finding.tensor)
    if not finding.workgroup or not finding.kind.endswith(("_read", "_wrap")):
        return ""
    batch = finding.workgroup[2] % memory.problem.batch
    length = memory.problem.seqlens_k[batch]
    if isinstance(tensor, PageTable):
        return (
            f"Sequence {batch} has {length} keys in {tensor.counts[batch]} pages, and the kernel reads past the end of "
            "its table. Test the key against the length before its page is looked up, or pad the table."
        )
    if not isinstance(tensor, Pool):
        return ""
    outside = np.flatnonzero(~tensor.paging.holds(tensor.paging.own_pages(batch, length)))
    if len(outside) and finding.kind in ("out_of_bounds_read", "lost_read", "offset_wrap"):
        return fix_for_entry(memory.problem, batch, int(outside[0]))
    if any(each.workgroup == finding.workgroup for each in report.find("offset_wrap", tensor.name)):
        page_bytes = tensor.layout.stride("page") * tensor.itemsize
        signed, unsigned = (ceil_div(limit, page_bytes) for limit in (WRAP, 2 * WRAP))
        return (
            f"A page of {tensor.name} has {page_bytes} bytes, so page {signed} lies past 2 GiB, and page {unsigned} "
            "past 4 GiB. The offset wraps: form it in 64 bits, or use a smaller pool."
        )
    if finding.kind == "lost_read":
        return f"The buffer bound of {tensor.name} ends before a page of sequence {batch}. Let it span the whole pool."
    return (
        f"The kernel reads a page or a head that is not among those of sequence {batch}. Check the entry that it looks "
        f"up, above all for a tile's keys from {length} on, and the strides of the pool."
    )
