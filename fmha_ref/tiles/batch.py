"""Which workgroups go through each step together, and the steps in which they walk their rectangles. No values."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

import numpy as np

from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.work import Rect, Schedule, WorkRow

# The backward's query tiles continue the same sums, so this many rows of them go through each step at once.
STRIP_ROWS = 256


@dataclass(frozen=True, eq=False)
class Heads:
    """Query heads that have the same lengths and the same schedule, so that the first's work stands for that of all."""

    members: list[Head]
    cut_from: "Heads | None" = None
    start: int = 0  # of these, among those that they were cut from

    def cut(self, start: int, count: int) -> "Heads":
        """Some of them."""
        return Heads(self.members[start : start + count], self, start)

    @property
    def sequence(self) -> Sequence:
        """The first head's sequence."""
        return self.members[0][0]

    @cached_property
    def positions(self) -> np.ndarray:
        """[2, heads]: the batch and the query head of each."""
        return np.array([[sequence.batch for sequence, _ in self.members], [head for _, head in self.members]])

    def work(self, schedule: Schedule) -> list[WorkRow]:
        """The first head's work."""
        return schedule(*self.members[0]).rows()

    def __len__(self) -> int:
        return len(self.members)


@dataclass(slots=True)
class Batch:
    """The same rectangles in each of some heads. A tile has an entry for each: all heads of the first, and so on.

    In a step, all have one size.
    """

    heads: Heads
    rects: tuple[Rect, ...]  # of the first head
    start: int = 0  # a step may leave out so many of its walk's first rectangles, and some of the last
    strip_rows: int = STRIP_ROWS  # in a walk over the rows

    @property
    def first(self) -> Rect:
        """The first entry."""
        return self.rects[0]

    @property
    def rows(self) -> range:
        """From the first query row of any entry to the last."""
        return range(min(rect.q_start for rect in self.rects), max(rect.q_end for rect in self.rects))

    @property
    def entries(self) -> slice:
        """Which entries of its walk take part in this step."""
        heads = len(self.heads.members)
        return slice(self.start * heads, (self.start + len(self.rects)) * heads)

    def apart(self) -> Iterator["Batch"]:
        """A batch for each rectangle. Its `entries` are among those of this one."""
        return (Batch(self.heads, (rect,), n) for n, rect in enumerate(self.rects))

    def __iter__(self) -> Iterator[Rect]:
        for rect in self.rects:
            for sequence, head in self.heads.members:
                yield Rect(rect.work._replace(batch=sequence.batch, head=head), *rect[1:])

    def __len__(self) -> int:
        return len(self.rects) * len(self.heads.members)


def key_steps(batch: Batch, block_n: int) -> Iterator[Batch]:
    """The forward's walks, a tile of keys at a time, in the order in which the kernel takes them.

    A walk drops out when it ends: a masked tile in its place would change bits. Those that go on must be neighbours.
    """
    walks = [_key_starts(rect, block_n) for rect in batch.rects]
    for step in range(max(map(len, walks))):
        going = [n for n, starts in enumerate(walks) if step < len(starts)]
        rects = (batch.rects[n].with_keys(walks[n][step], walks[n][step] + block_n) for n in going)
        yield Batch(batch.heads, tuple(rects), going[0])


def _key_starts(rect: Rect, block_n: int) -> list[int]:
    own = range(rect.k_start, rect.k_end, block_n)
    first = max(rect.work.first_key - rect.k_start, 0) // block_n
    starts = [*range(0, rect.work.sink_end, block_n), *own[first:], *own[:first]]
    return starts[::-1] if rect.work.descending else starts


def query_steps(batch: Batch, block_m: int) -> Iterator[Batch]:
    """The backward's walks, a strip of query tiles at a time. The entries of a step have the same rows.

    Every key tile cuts its strips at the same rows, so that all share the packed Q and dO.
    """
    rows = batch.rows
    height = round_up(batch.strip_rows, block_m)
    grid = range(rows.start - rows.start // block_m * block_m % height + height, rows.stop, height)
    ends = (row for rect in batch.rects for row in (rect.q_start, rect.q_end))
    strips = list(pairwise(sorted({*grid, *ends})))
    for top, bottom in strips[::-1] if batch.first.work.descending else strips:
        has_strip = [rect.q_start <= top < rect.q_end for rect in batch.rects]
        for is_going, run in groupby(range(len(has_strip)), has_strip.__getitem__):
            if is_going:
                going = list(run)
                yield Batch(batch.heads, tuple(batch.rects[n].with_rows(top, bottom) for n in going), going[0])
