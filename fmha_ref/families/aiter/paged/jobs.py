"""What each workgroup of a paged kernel works on. One has many heads, and a persistent one several sequences."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.layout import Layout, Matrix
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.owners import Share
from fmha_ref.families.aiter.paged.objects import PagedObject
from fmha_ref.families.aiter.paged.splits import WorkItem
from fmha_ref.families.plans.owners import AttentionLaunch, HeadOwners
from fmha_ref.gpu.plan import Dim3
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import ceil_div
from fmha_ref.tiles.pool import PageTable, Pool
from fmha_ref.tiles.tensors import AttentionTensor


class Job(NamedTuple):
    """Some query heads of one sequence, which share a KV head."""

    batch: int
    heads: range
    rows: range  # query tokens, counted from the sequence's first
    parts: range = range(0)  # the rows of a persistent kernel's workspaces that take the result


Jobs = Mapping[Dim3, tuple[Job, ...]]  # by workgroup, for the whole grid


def jobs_on_grid(problem: Problem, kernel: PagedObject) -> tuple[Dim3, Jobs]:
    """The grid of a kernel that is not persistent, and its jobs."""
    grid = problem.kv_heads, problem.batch, 1
    if kernel.launch and kernel.merge:
        tiles = ceil_div(problem.heads * problem.host_seqlen_q, kernel.launch.rows_per_workgroup)
        grid = tiles, problem.batch, kernel.merge.splits
    jobs = {}
    for split, batch, x in itertools.product(*map(range, reversed(grid))):
        first = x % problem.kv_heads * problem.group
        jobs[x, batch, split] = (Job(batch, range(first, first + problem.group), range(problem.seqlens_q[batch])),)
    return grid, jobs


def jobs_of_lists(problem: Problem, kernel: PagedObject, work: list[list[WorkItem]]) -> tuple[Dim3, Jobs]:
    """The same for a persistent kernel."""
    folds = problem.heads // kernel.heads
    starts = np.cumsum([0, *np.repeat(problem.seqlens_q, folds)]).tolist()

    def job_of(item: WorkItem) -> Job:
        batch, fold = divmod(item.batch_idx, folds)
        heads = range(fold * kernel.heads, (fold + 1) * kernel.heads)
        if item.q_head_range:
            heads = range(item.q_head_range & 0xFFFF, item.q_head_range >> 16)
        rows = range(item.qo_start - starts[item.batch_idx], item.qo_end - starts[item.batch_idx])
        parts = range(item.partial_qo_loc, item.partial_qo_loc + len(rows)) if item.partial_qo_loc >= 0 else range(0)
        return Job(batch, heads, rows, parts)

    return (len(work), 1, 1), {(x, 0, 0): tuple(map(job_of, items)) for x, items in enumerate(work)}


def is_selected(job: Job, selection: Selection) -> bool:
    """Whether it has one of these heads."""
    has_batch = selection.batches is None or job.batch in selection.batches
    return has_batch and (selection.heads is None or any(head in job.heads for head in selection.heads))


@dataclass(frozen=True, kw_only=True)
class PagedLaunch(AttentionLaunch):
    """A workgroup goes by its first head and sequence. Its `tile` counts the workgroups that have these."""

    jobs: Jobs = field(repr=False)
    remapped: bool = True

    def needed_by(self, selection: Selection, batch: int) -> Iterator[Dim3]:
        """Those with a selected head. Those without work all do the same, so only the last of them runs."""
        idle = [workgroup for workgroup, jobs in self.jobs.items() if not jobs]
        yield from (each for each, jobs in self.jobs.items() if any(is_selected(job, selection) for job in jobs))
        yield from idle[-1:]

    def place_of(self, workgroup: Dim3) -> Dim3:
        """A workgroup's (tile, head, batch)."""
        if not self.jobs[workgroup]:
            return workgroup
        job = self.jobs[workgroup][0]
        return self._by_head[job.heads[0], job.batch].index(workgroup), job.heads[0], job.batch

    def workgroup_at(self, tile: int, head: int, batch: int) -> Dim3:
        """The reverse of `place_of`, for any of a workgroup's heads."""
        workgroups = self._by_head.get((head, batch), [])
        if not 0 <= tile < len(workgroups):
            raise BadInput(f"head {head} of sequence {batch} has {len(workgroups)} workgroups, so no number {tile}")
        return workgroups[tile]

    @cached_property
    def _by_head(self) -> dict[tuple[int, int], list[Dim3]]:
        found: dict[tuple[int, int], list[Dim3]] = {}
        for workgroup, jobs in self.jobs.items():
            for place in {(head, job.batch) for job in jobs for head in job.heads}:
                found.setdefault(place, []).append(workgroup)
        return found


@dataclass(frozen=True, kw_only=True)
class PagedOwners(HeadOwners):
    """A workgroup owns the heads and the keys of its jobs."""

    launch: PagedLaunch
    merged_splits: tuple[int, ...] | None  # by sequence, the parts that the host reads. None if it reads none by split.

    def splits_read(self) -> list[int]:
        """`merged_splits`, or fewer if the kernel has said so."""
        counts = np.array(self.merged_splits)
        if "valid_splits" in self.memory:
            counts = self.memory["valid_splits"].array.clip(0, counts)
        return list(map(int, counts))

    def required(self, tensor: Tensor) -> list[Matrix]:
        """The kernel has to store what the host then merges, and the rest of the outputs itself."""
        if tensor.name == "valid_splits":
            return []
        own = self.memory[tensor.name]
        is_workspace = tensor.name.endswith("_acc")
        slices = self.heads.slices(self.memory.problem)
        if self.merged_splits is not None:
            splits = self.splits_read()
            return [own.slice(s, head, n) for s, head in slices if is_workspace for n in range(splits[s.batch])]
        jobs = [job for jobs in self.launch.jobs.values() for job in jobs if is_selected(job, self.heads)]
        if is_workspace:
            return [_parts_of(own.layout, job) for job in jobs if job.parts]
        sequences = self.memory.problem.sequences
        whole = [
            (own.slice(sequences[job.batch], head), job.rows) for job in jobs if not job.parts for head in job.heads
        ]
        return [Matrix(x.offset + rows.start * x.stride, len(rows), x.columns, x.stride) for x, rows in whole]

    def share(self, stage: str, workgroup: Dim3, tensor: Tensor, lowest_address: int) -> Share:
        """What its jobs own. The host's lists belong to all."""
        own = self.memory[tensor.name]
        jobs = self.launch.jobs[workgroup]
        owns, pads = (partial(test, own, jobs) for test in (_owns, _pads))
        return Share(self.name(stage, workgroup), owns, pads=pads, is_unmasked=isinstance(own, Pool))


def heads_in_workspace(layout: Layout, job: Job) -> range:
    """Where a persistent kernel's workspace has a job's heads. Those that the host has folded start at 0."""
    first = job.heads.start % layout.extent("head")
    return range(first, first + len(job.heads))


def _parts_of(layout: Layout, job: Job) -> Matrix:
    heads = heads_in_workspace(layout, job)
    offset = job.parts.start * layout.stride("part") + heads.start * layout.stride("head")
    return Matrix(offset, len(job.parts), len(heads) * layout.stride("head"), layout.stride("part"))


def _owns(tensor: AttentionTensor, jobs: tuple[Job, ...], index: Index) -> np.ndarray | bool:
    owned: np.ndarray | bool = not index.keys() & {"head", "batch"}
    for job in jobs:
        if isinstance(tensor, Pool | PageTable):
            owned = owned | tensor.owns(index, job.heads[0], job.batch)
        elif "part" in index:
            heads = heads_in_workspace(tensor.layout, job)
            owned = owned | (_within(index["part"], job.parts) & _within(index["head"], heads))
        elif "head" in index:
            owned = owned | (_within(index["head"], job.heads) & (index.get("batch", job.batch) == job.batch))
    return owned


def _pads(tensor: AttentionTensor, jobs: tuple[Job, ...], index: Index) -> np.ndarray | bool:
    """For the keys that follow a sequence's last page, the table's bound gives these kernels page 0."""
    padding: np.ndarray | bool = False
    for job in jobs:
        padding = padding | tensor.pads(index, job.heads[0], job.batch)
        if isinstance(tensor, Pool):
            padding = padding | ((index["page"] == 0) & (index["head"] == job.heads[0] // tensor.problem.group))
    return padding


def _within(numbers: np.ndarray, span: range) -> np.ndarray:
    return (span.start <= numbers) & (numbers < span.stop)
