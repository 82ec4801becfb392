"""A launch: its work, the tensors that it uses, and the jobs into which its program is cut."""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

import numpy as np

from fmha_ref.problem.head_batch import Head, KindOfHead, by_lengths
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import STRIP_ROWS, Heads
from fmha_ref.tiles.findings import BY_TILE
from fmha_ref.tiles.operand import Operand
from fmha_ref.tiles.work import Rect, Schedule, TileShape, Work

LEAST_ROWS = 8  # an entry of a batch counts as this high in `Job.size`, for its tiles of K and V
_LANES = 16  # a part of a tile has a multiple of so many rows or keys
T = TypeVar("T")
Order = Literal["ascending", "descending"] | int
"""The order in which workgroups commit their writes, and so that of the atomic adds. A number is a shuffle's seed."""
Indices = tuple[int, ...] | range


class Select(NamedTuple):
    """Which part of a launch runs. `rows` and `keys` are sorted, and None is all of them."""

    heads: list[Head]
    rows: Indices | None = None  # the query rows whose O, LSE or dQ are wanted
    keys: Indices | None = None  # the keys whose dK and dV are wanted
    order: Order = "ascending"


class Grain(NamedTuple):
    """How a launch is cut into jobs. It changes no bit."""

    trims: bool = False  # rows of padding are left out, since no store of theirs lands
    size: int = 0  # a job takes workgroups while its `size` stays within this
    parts: int = 1  # but a head has at least this many jobs, which have about the same number of scores
    strip_rows: int = STRIP_ROWS


class Job(NamedTuple):
    """A program, bound to a batch of work."""

    program: Callable[[Tiles], None]
    scores: int  # how many the kernel computes for it in each head, which measures its cost
    size: int  # about how many elements the largest tile of a step has, in each head


Jobs = Callable[[Heads, Select, Grain], Iterable[Job]]
"""The chosen work of some heads, in the order in which its writes land."""


@dataclass(frozen=True)
class Launch:
    """One kernel launch."""

    name: str
    tile: TileShape
    schedule: Schedule
    operands: Mapping[str, Operand]
    jobs: Jobs
    kind_of_head: KindOfHead  # as in `Pipeline`
    knows_addresses: bool
    walks_scores: bool = True  # any other launch is little work, and stays on the CPU
    can_trim: bool = False  # its query rows do not meet
    one_thread: bool = False  # its programs change memory themselves

    def alike(self, heads: list[Head]) -> list[Heads]:
        """The heads, in sets that may go through each step together."""
        return list(map(Heads, by_lengths(heads, self.kind_of_head)))


def arranged(items: list[T], order: Order, salt: object = None) -> list[T]:
    """The items in an order. A seed shuffles by hash, so that it means the same order on every machine."""
    if isinstance(order, int):
        ranks = sorted(range(len(items)), key=lambda n: hashlib.sha256(f"{order} {salt} {n}".encode()).digest())
        return [items[n] for n in ranks]
    return items[::-1] if order == "descending" else items


def overlaps(chosen: Indices | None, start: int, end: int) -> bool:
    """Whether some of the chosen rows or keys lie in [start, end)."""
    return chosen is None or bisect_left(chosen, start) < bisect_left(chosen, end)


def all_rows(sequence: Sequence, head: int, block_m: int) -> Work:
    """One row of work that stands for a workgroup on each tile of a head's query rows."""
    return Work.of(sequence, head, np.array([BY_TILE]), q_end=round_up(sequence.seqlen_q, block_m))


def chained_rows(sequence: Sequence, head: int, block_m: int) -> Work:
    """The rows of a workgroup that keeps all of a head's dQ. It has a tile of them even where there are none."""
    return all_rows(sequence._replace(seqlen_q=max(sequence.seqlen_q, 1)), head, block_m)


def batches(rects: Iterable[Rect], grain: Grain, joins: Callable[[list[Rect], Rect], bool]) -> list[tuple[Rect, ...]]:
    """The rectangles in their order, in runs. `joins` says whether one may follow a run."""
    rects = list(rects)
    total = max(sum(rect.scores for rect in rects), 1)
    runs: list[list[Rect]] = []
    done = last_part = 0
    for rect in rects:
        part = (done + rect.scores // 2) * grain.parts // total
        if runs and part == last_part and joins(runs[-1], rect):
            runs[-1].append(rect)
        else:
            runs.append([rect])
        done += rect.scores
        last_part = part
    return list(map(tuple, runs))


def chosen_part(chosen: Indices | None, start: int, end: int) -> tuple[int, int]:
    """The part of [start, end) that holds the chosen rows or keys. Where no address matters, that is enough."""
    if chosen is None:
        return start, end
    inside = chosen[bisect_left(chosen, start) : bisect_left(chosen, end)]
    first = inside[0] - (inside[0] - start) % _LANES
    return first, first + round_up(inside[-1] + 1 - first, _LANES)


def without_padding(band: Rect, seqlen_q: int) -> Rect:
    """A band's real rows: in whole vectors, or if they are few, just those."""
    rows = seqlen_q - band.q_start
    if not 0 < rows < band.height:
        return band
    height = rows if rows < _LANES else min(round_up(rows, _LANES), band.height)
    return band.with_rows(band.q_start, band.q_start + height)
