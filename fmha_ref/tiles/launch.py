"""Running a pass: every stage's workgroups, computed on threads and committed to memory in a chosen order."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Literal, TypeVar

import numpy as np

from fmha_ref.atomics.report import merge_ranges
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles import backward, forward
from fmha_ref.tiles.journal import Journal, Workgroup
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.tensors import AttentionMemory
from fmha_ref.tiles.threads import in_order

T = TypeVar("T")
Job = Callable[[], list[Workgroup]]
Order = Literal["ascending", "descending"] | int
OnAddend = Callable[[Sequence, int, int, np.ndarray], None]
"""Sees each atomic add to dQ as it lands, head by head: sequence, head, first row, and the tile's values."""
OnStore = Callable[[str, Sequence, int, int, np.ndarray], None]
"""Sees each store as it lands: the tensor's name, and then the same."""


def arranged(items: list[T], order: Order, salt: object = None) -> list[T]:
    """A seed shuffles by hash, so that it means the same order everywhere."""
    if isinstance(order, int):
        ranks = sorted(range(len(items)), key=lambda n: hashlib.sha256(f"{order} {salt} {n}".encode()).digest())
        return [items[n] for n in ranks]
    return items[:: -1 if order == "descending" else 1]


@dataclass
class Launcher:
    memory: AttentionMemory
    selection: Selection = field(default_factory=Selection)
    threads: int = 1
    order: Order = "ascending"
    on_scores: Callable[[int], None] | None = None  # told how many scores each finished piece of work covered
    on_addend: OnAddend | None = None
    given_d: Callable[[np.ndarray], np.ndarray] | None = None  # from D to what the main stage reads in its place
    on_store: OnStore | None = None
    journal: Journal = field(default_factory=Journal)
    losses: list[Any] = field(default_factory=list)  # of the casts of P

    def forward(self, kernel: Forward) -> None:
        def jobs() -> Iterator[Job]:
            for sequence, head in self._slices():
                pipeline = forward.ForwardHead(kernel, self.memory, sequence, head)
                pipeline.losses = self.losses
                works = kernel.schedule(sequence, head).each()
                for band in pipeline.bands(work for work in works if chosen(self.selection, work.top, work.bottom)):
                    yield self._counted(partial(pipeline.run_band, band), sum(map(score_count, band)))

        self._commit(jobs(), self.threads)
        if kernel.combine:
            self._row_stage(partial(forward.combine_splits, kernel, kernel.combine))

    def backward(self, kernel: Backward) -> None:
        self._row_stage(partial(backward.dot_do_o, kernel))
        with self._reading_given_d():
            self._commit((job for piece in self._slices() for job in self._key_tiles(kernel, *piece)), self.threads)
        if kernel.accumulator and kernel.accumulator.convert:
            self._row_stage(partial(backward.convert_dq, kernel, kernel.accumulator, kernel.accumulator.convert))

    @contextmanager
    def _reading_given_d(self) -> Iterator[None]:
        d = self.memory["d"].array
        own = d.copy()
        if replaced := self.given_d is not None and (given := self.given_d(own)).tobytes() != own.tobytes():
            d[...] = given
        yield
        if replaced:
            d[...] = own

    def _key_tiles(self, kernel: Backward, sequence: Sequence, head: int) -> Iterator[Job]:
        pipeline = backward.BackwardHead(kernel, self.memory, sequence, head)
        works = list(kernel.schedule(sequence, head).each())
        if kernel.accumulator is None:
            rows = Work(0, 0, round_up(sequence.seqlen_q, kernel.tile.rows), 0, len(works) * kernel.tile.keys)
            yield self._counted(_single(pipeline.run_chained, works, rows), score_count(rows))
            return
        for work in arranged(works, self.order, (sequence.batch, head)) if kernel.unordered_add else works:
            spans = row_spans(self.selection, work, kernel.tile.rows)
            yield self._counted(_single(pipeline.run, work, spans), score_count(work, spans))

    def _slices(self) -> list[tuple[Sequence, int]]:
        return arranged(self.selection.slices(self.memory.problem), self.order)

    def _row_stage(self, run: Callable[[AttentionMemory, Sequence, int], Workgroup]) -> None:
        """On one thread: these stages are brief, and an overrun can read what an earlier workgroup wrote."""
        self._commit((_single(run, self.memory, *piece) for piece in self._slices() if piece[0].seqlen_q), 1)

    def _counted(self, job: Job, scores: int) -> Job:
        def run() -> list[Workgroup]:
            groups = job()
            if self.on_scores:
                self.on_scores(scores)
            return groups

        return run

    def _commit(self, jobs: Iterable[Job], threads: int) -> None:
        sequences = self.memory.problem.sequences
        for group in chain.from_iterable(in_order(jobs, threads)):
            self.journal.commit(group)
            for view, box, values, add in group.writes:
                if add and self.on_addend:
                    self.on_addend(sequences[view.slice.batch], view.head, box.top, values)
                elif not add and self.on_store:
                    self.on_store(view.tensor.name, sequences[view.slice.batch], view.head, box.top, values)


def _single(run: Callable[..., Workgroup], *arguments: Any) -> Job:
    return lambda: [run(*arguments)]


def chosen(selection: Selection, start: int, stop: int) -> bool:
    rows = selection.rows
    return rows is None or bisect_left(rows, start) < bisect_left(rows, stop)


def row_spans(selection: Selection, work: Work, height: int) -> list[tuple[int, int]] | None:
    """None if a key tile is chosen, and so runs whole. Otherwise its query tiles that hold a chosen row."""
    if chosen(selection, work.left, work.right):
        return None
    rows = np.array(selection.rows)
    tiles = np.unique((rows[(rows >= work.top) & (rows < work.bottom)] - work.top) // height)
    return list(merge_ranges(((top, top + height) for top in (work.top + tiles * height).tolist()), np.inf))


def score_count(work: Work, spans: list[tuple[int, int]] | None = None) -> int:
    rows = work.bottom - work.top if spans is None else sum(bottom - top for top, bottom in spans)
    return rows * (work.prefix + work.right - work.left)
