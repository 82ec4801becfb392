"""How the workgroups of a backward's main launch are cut into jobs."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain

import numpy as np

from fmha_ref.atomics.report import merge_ranges
from fmha_ref.tiles import backward
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.batch import STRIP_ROWS, Batch, Heads
from fmha_ref.tiles.dq import ChainedDq, WalkedDq
from fmha_ref.tiles.launch import Grain, Job, Jobs, Select, arranged, batches, chained_rows, chosen_part, overlaps
from fmha_ref.tiles.work import Rect, WorkRow

_DQ_TILES = 16  # a job's shares of dQ may be this many times as large as the tile of a step
_STRIP_KEYS = 256  # so many keys of a `WalkedDq` go through each step at once


def backward_jobs(kernel: Backward) -> Jobs:
    """`Launch.jobs` of the main launch."""
    if isinstance(kernel.dq, WalkedDq) or kernel.group_sum != "host" or kernel.row_runs != backward.IN_ORDER:
        return partial(_jobs_apart, kernel)
    return partial(_chain if isinstance(kernel.dq, ChainedDq) else _key_tile_jobs, kernel)


def _strip_size(rect: Rect) -> int:
    """`Job.size` of a rectangle whose rows are walked. Its dK and dV count too."""
    return rect.width * min(max(rect.height, rect.width // 4), STRIP_ROWS)


def _jobs_apart(kernel: Backward, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """dK and dV have workgroups of their own, and then come those of dQ."""
    yield from _dkv_jobs(kernel, heads, select, grain)
    if isinstance(kernel.dq, WalkedDq):
        yield from _dq_jobs(kernel.in_dq(kernel), kernel.dq, heads, select)
    else:
        rows = range(heads.sequence.seqlen_q) if select.rows is None else select.rows
        yield from _key_tile_jobs(kernel, heads, select._replace(rows=rows, keys=()), grain)


def _dkv_jobs(kernel: Backward, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """A workgroup that takes a group of query heads belongs to the first of them."""
    counts = {layout.name: layout.extent("head") for layout in kernel.layouts}
    group = 1 if kernel.group_sum == "host" else counts["q"] // counts["k"]
    leaders = [(sequence, head) for sequence, head in heads.members if head % group == 0]
    if not leaders:
        return
    members = [Heads([(sequence, head + n) for sequence, head in leaders]) for n in range(group)]
    members = [heads] if group == 1 else members
    masked = kernel.when_masked(kernel)

    def runs(member: Heads, rect: Rect) -> list[backward.Run]:
        edge = min(rect.q_start + rect.work.masked_rows, rect.q_end)
        tail = max(rect.q_end - kernel.tile.block_m * (rect.q_end > heads.sequence.seqlen_q), edge)
        parts = {
            "masked": (masked, rect.q_start, edge),
            "plain": (kernel, edge, tail),
            "tail": (masked, tail, rect.q_end),
            "rest": (kernel, edge, rect.q_end),
        }
        in_order = (parts[name] for name in kernel.row_runs)
        batch = partial(Batch, member, strip_rows=grain.strip_rows)
        return [(own, batch((rect.with_rows(start, end),))) for own, start, end in in_order if start < end]

    for work in members[0].work(kernel.schedule):
        if overlaps(select.keys, work.k_start, work.k_end):
            rect = work.rect.with_keys(*chosen_part(select.keys, work.k_start, work.k_end))
            program = partial(backward.only_dkv, kernel, Batch(members[0], (rect,)), [runs(x, rect) for x in members])
            yield Job(program, group * len(leaders) * rect.scores // len(heads), _strip_size(rect))


def _dq_jobs(kernel: Backward, dq: WalkedDq, heads: Heads, select: Select) -> Iterator[Job]:
    """Each tile of rows walks the keys that it masks, from `first_key` on, and the others."""
    masked = kernel.when_masked(kernel)
    for work in heads.work(dq.schedule):
        if not overlaps(select.rows, work.q_start, work.q_end):
            continue
        rect = work.rect.with_rows(*chosen_part(select.rows, work.q_start, work.q_end))
        edge = min(max(work.first_key, work.k_start), work.k_end)
        width = kernel.tile.block_n if work.descending else _STRIP_KEYS
        parts = [(kernel, work.k_start, edge), (masked, edge, work.k_end)]
        runs: list[backward.Run] = [
            (own, Batch(heads, (rect.with_keys(key, min(key + width, end)),)))
            for own, start, end in (parts[::-1] if dq.masked_first else parts)
            for key in range(start, end, width)
        ]
        program = partial(backward.only_dq, kernel, Batch(heads, (rect,)), runs[::-1] if work.descending else runs)
        yield Job(program, rect.scores, rect.height * width)


def _key_tile_jobs(kernel: Backward, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """A key tile that has a chosen key runs whole. Any other computes only its share of the chosen rows of dQ."""
    works = heads.work(kernel.schedule)
    if kernel.unordered_add:
        sequence, head = heads.members[0]
        works = arranged(works, select.order, (sequence.batch, head))
    chosen_rows = np.array(() if select.rows is None else select.rows, np.int64)
    tile = kernel.tile

    def wants_dkv(work: WorkRow) -> bool:
        return overlaps(select.keys, work.k_start, work.k_end)

    def parts(work: WorkRow) -> list[Rect]:
        return [work.rect] if wants_dkv(work) else _chosen_query_tiles(work, chosen_rows, tile.block_m)

    def walk(rect: Rect) -> tuple[object, ...]:
        return rect.height > 0, rect.q_start % tile.block_m, rect.work.descending, wants_dkv(rect.work)

    def size(rects: Collection[Rect]) -> int:
        rows = max(rect.q_end for rect in rects) - min(rect.q_start for rect in rects)
        return len(rects) * max(*map(_strip_size, rects), rows * tile.hdim_q // _DQ_TILES)

    def joins(run: list[Rect], rect: Rect) -> bool:
        return rect.height > 0 and walk(rect) == walk(run[0]) and size([*run, rect]) <= grain.size

    for rects in batches(chain.from_iterable(map(parts, works)), grain, joins):
        batch = Batch(heads, rects, strip_rows=grain.strip_rows)
        program = partial(backward.dq_dk_dv, kernel, batch, [batch], wants_dkv=wants_dkv(rects[0].work))
        yield Job(program, sum(rect.scores for rect in rects), size(rects))


def _chosen_query_tiles(work: WorkRow, rows: np.ndarray, block_m: int) -> list[Rect]:
    """The runs of a walk's tiles that hold some of `rows`."""
    inside = rows[(rows >= work.q_start) & (rows < work.q_end)]
    starts = work.q_start + np.unique((inside - work.q_start) // block_m) * block_m
    runs = merge_ranges(((start, start + block_m) for start in starts.tolist()), np.inf)
    return [work.rect.with_rows(*run) for run in runs]


def _chain(kernel: Backward, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """One workgroup takes every key tile. All of them add to any row of dQ."""
    (rows,) = heads.work(partial(chained_rows, block_m=kernel.tile.block_m))
    wants_dq = select.rows is None or len(select.rows) > 0
    works = [
        work for work in heads.work(kernel.schedule) if wants_dq or overlaps(select.keys, work.k_start, work.k_end)
    ]
    key_tiles = [Batch(heads, (work.rect,)) for work in works]
    program = partial(backward.dq_dk_dv, kernel, Batch(heads, (rows.rect,)), key_tiles, wants_dkv=True)
    yield Job(program, sum(work.rect.scores for work in works), max((_strip_size(x.rect) for x in works), default=1))
