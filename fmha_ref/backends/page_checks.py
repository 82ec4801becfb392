"""Two findings of paged KV that no single access shows: a table that leaves the pool, and a stale slot that matters."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fmha_ref.atomics.report import Finding, MemoryReport, Ranges, byte_ranges, describe_value
from fmha_ref.backends.exact_heads import visible_keys
from fmha_ref.problem.case import Case
from fmha_ref.problem.pools import pool_names, sparse_pool, unused_slots
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, head_of
from fmha_ref.tiles.findings import WORDING
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.page_advice import fix_for_entry
from fmha_ref.tiles.pool import Pool

_STALE_FIX = (
    "A key that is masked has P = 0, but 0 x NaN is NaN. Select zeros for the keys past the end of the sequence, "
    "or clear each page before it is used."
)


def without_addresses(problem: Problem, selection: Selection) -> MemoryReport:
    """The report of a run that knows no addresses. Any kernel would fault on a visible key outside the pool."""
    findings = []
    paging = problem.paging
    for sequence in selection.chosen_sequences(problem):
        if not paging or sequence.seqlen_q <= problem.min_seqlen_q:
            continue
        keys = visible_keys(problem, sequence)
        keys = keys[~paging.holds(paging.slots(sequence.batch, keys)[0])]
        if len(keys):
            count = len(keys) * problem.kv_heads * problem.hdim_q
            fix = fix_for_entry(problem, sequence.batch, int(keys[0]) // paging.page_size)
            findings.append(Finding("out_of_bounds_read", "k", "forward", count, row=int(keys[0]), fix=fix, real=True))
    return replace(MemoryReport.of(findings, {}, {}), checked=False)


def with_lost_pages(report: MemoryReport, case: Case) -> MemoryReport:
    """A buffer's bound may stop the reads of a page outside the pool. Machine code then shows no access at all."""
    if report.find("out_of_bounds_read", "k"):
        return report
    lost = (replace(each, kind="lost_read") for each in without_addresses(case.problem, case.selection).faults)
    return replace(report, faults=(*report.faults, *lost))


def with_stale_slots(
    report: MemoryReport, memory: AttentionMemory, case: Case, outputs: Tensors, run: Callable[[Case], Tensors]
) -> MemoryReport:
    """The report with a `stale_slot` for each pool in which a NaN or an Inf in an unused slot changes the output.

    If the kernel has read one, it is `run` again: once with all unused slots cleared, and once more for each pool.
    """
    pools = [memory[name] for name in pool_names(case.problem)]
    suspects = [_StaleSlots(pool, report, case) for pool in pools if isinstance(pool, Pool)]
    suspects = [each for each in suspects if len(each.pages)]
    if not suspects:
        return report
    clean = run(_cleared(case, suspects))
    findings = []
    for slots in suspects:
        others = [each for each in suspects if each is not slots]
        alone = run(_cleared(case, others)) if others else outputs
        if reached := next(_heads_that_differ(case, alone, clean), None):
            findings.append(slots.finding(memory, *reached))
    return replace(report, faults=(*report.faults, *findings))


class _StaleSlots:
    """The rows of a pool that hold no key but a NaN or an Inf, and that were read."""

    def __init__(self, pool: Pool, report: MemoryReport, case: Case) -> None:
        self.pool = pool
        reads = [each for kind in ("padding", "gap_read") for each in report.find(kind, pool.name)]
        self.stage = reads[0].stage if reads else ""
        ranges = tuple(span for each in reads for span in each.ranges)
        _, first = pool.locate(pool.allocation.base + np.array([low for low, _ in ranges], np.int64))
        held = case.pages_to_copy if ranges else np.zeros(0, np.int64)
        self.all_pages = None if held is None else np.union1d(held, first["page"][first["page"] >= 0])

        heads = case.problem.kv_heads
        pages, slots = (each.repeat(heads) for each in unused_slots(case.problem, self.all_pages))
        rows = np.stack([pages, slots, np.arange(len(pages)) % heads])
        rows = rows[:, _is_within(pool.offsets(*rows), ranges)]
        values = case.tensors[pool.name][tuple(rows)]
        if held is not None:
            values.view(np.uint8)[~np.isin(rows[0], held)] = pool.allocation.fill
        is_stale = ~np.isfinite(values).all(axis=1)
        self.pages, self.slots, self.heads = rows[:, is_stale]
        self.values = values[is_stale]

    def finding(self, memory: AttentionMemory, sequence: Sequence, head: int) -> Finding:
        """The finding, which names a slot of this sequence's own last page if there is one."""
        pool = self.pool
        in_own_page = np.isin(self.pages, pool.paging.own_pages(sequence.batch, sequence.seqlen_k))
        n = int(np.argmax(2 * in_own_page + (self.heads == head // pool.problem.group)))
        is_stale = ~np.isfinite(self.values)
        column = int(is_stale[n].argmax())
        offsets = pool.offsets(self.pages, self.slots, self.heads)[:, None] + pool.column_offsets
        value = describe_value(self.values[n, column])
        return Finding(
            "stale_slot",
            pool.name,
            self.stage,
            int(is_stale.sum()),
            byte_ranges(offsets[is_stale], pool.itemsize),
            lands_in=pool.describe_place(pool.allocation.base + int(offsets[n, column]), memory.space),
            value=f"{value}, which reaches o of sequence {sequence.batch}, head {head}",
            fix=_STALE_FIX,
            wording=WORDING,
        )


def _is_within(offsets: np.ndarray, ranges: Ranges) -> np.ndarray:
    lows, highs = np.sort(np.array(ranges, np.int64).reshape(-1, 2), axis=0).T
    return lows.searchsorted(offsets, "right") > highs.searchsorted(offsets, "right")


def _cleared(case: Case, suspects: list[_StaleSlots]) -> Case:
    """The case with zeros in the unused slots of these pools."""
    tensors = dict(case.tensors)
    held = case.pages_to_copy
    for each in suspects:
        pool = tensors[each.pool.name]
        pool = pool.copy() if held is None else sparse_pool(pool, held)
        pool[unused_slots(case.problem, held)] = 0
        tensors[each.pool.name] = pool
    if held is not None:
        held = np.unique(np.concatenate([each.all_pages for each in suspects if each.all_pages is not None]))
    return replace(case, tensors=tensors, held_pages=held)


def _heads_that_differ(case: Case, a: Tensors, b: Tensors) -> Iterator[tuple[Sequence, int]]:
    for at in case.selection.slices(case.problem):
        for name in a.keys() & {"o", "lse"}:
            if (
                head_of(case.problem, name, a[name], *at).tobytes()
                != head_of(case.problem, name, b[name], *at).tobytes()
            ):
                yield at
