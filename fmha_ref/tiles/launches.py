"""A pipeline as a list of launches: the tensors that each uses, and how its work is cut into jobs."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from fmha_ref.atomics.report import merge_ranges
from fmha_ref.problem.tensors import MX_BLOCK, round_up
from fmha_ref.tiles import backward, forward
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.batch import STRIP_ROWS, Batch, Heads
from fmha_ref.tiles.dq import ChainedDq, SplitDq, WalkedDq
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import Grain, Indices, Job, Launch, Select, all_rows, arranged, chained_rows, overlaps
from fmha_ref.tiles.mask import FAR
from fmha_ref.tiles.operand import Extent, Operand
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.work import Rect, WorkRow

WORKSPACES = ("dq_acc", "o_acc", "lse_acc")
BAND_ROWS = 256  # of one entry of a forward's batch, at most
_LEAST_ROWS = 8  # an entry counts as this high, for its tiles of K and V
_DQ_TILES = 32  # a job's shares of dQ may be this many times as large as the tile of a step
_ROW_TILES = 8  # likewise the tensors of a launch that has no steps
_STRIP_KEYS = 256  # as many keys of a `WalkedDq` go through each step at once
_LANES = 16  # a part of a tile has a multiple of so many rows or keys
_Jobs = Callable[[Heads, Select, Grain], Iterator[Job]]


def launches_of(kernel: Forward | Backward) -> list[Launch]:
    """In the order in which the host enqueues them."""
    if isinstance(kernel, Forward):
        return [main_launch(kernel), *_combine(kernel)]
    return [dot_do_o_launch(kernel), main_launch(kernel), *_convert_dq(kernel)]


def main_launch(kernel: Forward | Backward) -> Launch:
    """The launch that walks the scores."""
    return _forward(kernel) if isinstance(kernel, Forward) else _dq_dk_dv(kernel)


def _operands(kernel: Pipeline, launch: str, **extents: Extent) -> dict[str, Operand]:
    """Those of these tensors that the kernel has."""
    present = {layout.name for layout in kernel.layouts}
    displacements = kernel.displacements.get(launch, {})
    return {
        name: Operand(name, kernel.guards[launch][name], extent, displacements.get(name))
        for name, extent in extents.items()
        if name in present
    }


def _forward(kernel: Forward) -> Launch:
    tile = kernel.tile
    o, lse = ("o_acc", "lse_acc") if kernel.combine else ("o", "lse")
    operands = _operands(
        kernel,
        "forward",
        q=Extent("rows", tile.hdim_q),
        k=Extent("keys", tile.hdim_q, walked=True),
        v=Extent("keys", tile.hdim_v, walked=True),
        q_scale=Extent("rows", tile.hdim_q // MX_BLOCK),
        k_scale=Extent("keys", tile.hdim_q // MX_BLOCK),
        v_scale=Extent("keys", tile.hdim_v, keys_a_row=MX_BLOCK),
        bias=Extent("scores"),
        **{o: Extent("rows", tile.hdim_v, writing=True), lse: Extent("rows", writing=True)},
    )
    runs_alone = "bias" in operands or any(operand.displacement for operand in operands.values())
    jobs = partial(_band_jobs, kernel, tile.block_m if runs_alone else BAND_ROWS)
    if kernel.waves:
        variants = [kernel.waves.kernel_of(kernel, wave) for wave in range(kernel.waves.variants)]
        jobs = partial(_wave_jobs, kernel, kernel.waves.rows, variants)
    return _launch(kernel, "forward", operands, jobs, can_trim=not kernel.waves)


def _launch(kernel: Pipeline, name: str, operands: dict[str, Operand], jobs: _Jobs, can_trim: bool = False) -> Launch:
    facts = kernel.heads_are_alike, kernel.knows_addresses
    return Launch(name, kernel.tile, kernel.schedule, operands, jobs, *facts, can_trim=can_trim)


def _chosen_blocks(kernel: Forward, heads: Heads, select: Select) -> list[WorkRow]:
    return [work for work in heads.work(kernel.schedule) if overlaps(select.rows, work.q_start, work.q_end)]


def _batches(rects: Iterable[Rect], grain: Grain, joins: Callable[[list[Rect], Rect], bool]) -> list[tuple[Rect, ...]]:
    """The rectangles in their order, in runs. `joins` says whether one may follow a run."""
    runs: list[list[Rect]] = []
    scores = 0
    for rect in rects:
        scores += rect.scores
        if runs and scores <= grain.scores and joins(runs[-1], rect):
            runs[-1].append(rect)
        else:
            runs.append([rect])
            scores = rect.scores
    return list(map(tuple, runs))


def _band_jobs(kernel: Forward, most_rows: int, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """Query rows do not meet, so neighbouring workgroups that walk the same keys run as one taller rectangle."""
    bands: list[Rect] = []
    for work in sorted(_chosen_blocks(kernel, heads, select), key=lambda work: work.split):
        if bands and _continues(bands[-1], work) and work.q_end - bands[-1].q_start <= most_rows:
            bands[-1] = bands[-1].with_rows(bands[-1].q_start, work.q_end)
        else:
            bands.append(work.rect)
    if not kernel.knows_addresses:
        bands = [band.with_rows(*_chosen_part(select.rows, band.q_start, band.q_end)) for band in bands]
    scores = [band.scores for band in bands]
    if grain.trims:
        bands = [_without_padding(band, heads.sequence.seqlen_q) for band in bands]

    def size(rect: Rect) -> int:
        return max(rect.height, _LEAST_ROWS) * kernel.tile.block_n

    def joins(run: list[Rect], band: Rect) -> bool:
        return (len(run) + 1) * size(band) <= grain.size and _walk_alike(run, band)

    for rects in _batches(bands, grain, joins):
        own, scores = scores[: len(rects)], scores[len(rects) :]
        yield Job(partial(forward.attend, kernel, Batch(heads, rects)), sum(own), sum(map(size, rects)))


def _without_padding(band: Rect, seqlen_q: int) -> Rect:
    """A band's real rows: in whole vectors, or if they are few, just those."""
    rows = seqlen_q - band.q_start
    if not 0 < rows < band.height:
        return band
    return band.with_rows(
        band.q_start, band.q_start + min(rows if rows < _LANES else round_up(rows, _LANES), band.height)
    )


def _walk_alike(run: list[Rect], band: Rect) -> bool:
    """Whether a band can share each step with a run of bands. Walks may grow and then shrink along a batch."""
    first, last = run[0], run[-1]
    if band.height != first.height or not band.scores or not first.scores:
        return False
    if band.work.unfused_from != FAR or first.work.unfused_from != FAR:
        return False
    return band.scores <= last.scores or last.scores == max(each.scores for each in run)


def _chosen_part(chosen: Indices | None, start: int, end: int) -> tuple[int, int]:
    """The part of [start, end) that holds the chosen rows or keys. Where no address matters, that is enough."""
    if chosen is None:
        return start, end
    inside = chosen[bisect_left(chosen, start) : bisect_left(chosen, end)]
    first = inside[0] - (inside[0] - start) % _LANES
    return first, first + round_up(inside[-1] + 1 - first, _LANES)


def _continues(band: Rect, work: WorkRow) -> bool:
    return work == band.work._replace(block=work.block, q_start=band.q_end, q_end=work.q_end)


def _wave_jobs(
    kernel: Forward, rows: int, variants: list[Forward], heads: Heads, select: Select, grain: Grain
) -> Iterator[Job]:
    """A workgroup's waves of `rows` rows take the variants in turn. Those of one variant run as one batch."""

    def workgroup(work: WorkRow, tiles: Tiles) -> None:
        waves = tuple(work.rect.with_rows(row, row + rows) for row in range(work.q_start, work.q_end, rows))
        for n, variant in enumerate(variants):
            forward.attend(variant, Batch(heads, waves[n :: len(variants)]), tiles)
        tiles.writes.sort(key=lambda write: write.box.top)  # where rows overlap in memory, the last lands last

    for work in _chosen_blocks(kernel, heads, select):
        yield Job(partial(workgroup, work), work.rect.scores, work.rect.height * kernel.tile.block_n)


def _dq_dk_dv(kernel: Backward) -> Launch:
    tile = kernel.tile
    chained = isinstance(kernel.dq, ChainedDq)
    operands = _operands(
        kernel,
        "dq_dk_dv",
        q=Extent("rows", tile.hdim_q, walked=True),
        k=Extent("keys", tile.hdim_q),
        v=Extent("keys", tile.hdim_v),
        do=Extent("rows", tile.hdim_v, walked=True),
        lse=Extent("rows", walked=True),
        d=Extent("rows", walked=True),
        bias=Extent("scores"),
        dk=Extent("keys", tile.hdim_q, writing=True),
        dv=Extent("keys", tile.hdim_v, writing=True),
        dbias=Extent("scores", writing=True),
        **{kernel.dq.target: Extent("rows", tile.hdim_q, writing=True, once_a_head=chained)},
    )
    jobs = _chain if chained else _key_tile_jobs
    if isinstance(kernel.dq, WalkedDq) or kernel.group_sum != "host" or kernel.row_runs != backward.IN_ORDER:
        jobs = _jobs_apart
    return _launch(kernel, "dq_dk_dv", operands, partial(jobs, kernel))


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
            rect = work.rect.with_keys(*_chosen_part(select.keys, work.k_start, work.k_end))
            program = partial(backward.only_dkv, kernel, Batch(members[0], (rect,)), [runs(x, rect) for x in members])
            yield Job(program, group * len(leaders) * rect.scores // len(heads), _strip_size(rect))


def _dq_jobs(kernel: Backward, dq: WalkedDq, heads: Heads, select: Select) -> Iterator[Job]:
    """Each tile of rows walks the keys that it masks, from `first_key` on, and the others."""
    masked = kernel.when_masked(kernel)
    for work in heads.work(dq.schedule):
        if not overlaps(select.rows, work.q_start, work.q_end):
            continue
        rect = work.rect.with_rows(*_chosen_part(select.rows, work.q_start, work.q_end))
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

    for rects in _batches(chain.from_iterable(map(parts, works)), grain, joins):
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


def _combine(kernel: Forward) -> Iterator[Launch]:
    if (combine := kernel.combine) is None:
        return
    every_split = Extent("rows", splits=lambda sequence, head: combine.splits)
    hdim_v = combine.columns * combine.column_tiles if combine.columns else kernel.tile.hdim_v
    operands = _operands(
        kernel,
        "combine",
        o_acc=every_split._replace(width=hdim_v, padding_splits=combine.o_padding_splits),
        lse_acc=every_split._replace(repeats=combine.column_tiles, padding_splits=combine.lse_padding_splits),
        o=Extent("rows", hdim_v, writing=True),
        lse=Extent("rows", writing=True, repeats=combine.column_tiles),
    )
    yield _row_launch(kernel, "combine", combine.rows, operands, partial(forward.combine_splits, kernel, combine))


def dot_do_o_launch(kernel: Backward) -> Launch:
    """The launch that computes D."""
    extents = {
        "o": Extent("rows", kernel.tile.hdim_v),
        "do": Extent("rows", kernel.tile.hdim_v),
        "d": Extent("rows", writing=True),
    }
    if kernel.dot_do_o.sink_addends:
        extents["lse"] = Extent("rows")
    operands = _operands(kernel, "dot_do_o", **extents)
    launch = _row_launch(kernel, "dot_do_o", kernel.dot_do_o.rows, operands, partial(backward.dot_do_o, kernel))
    return replace(launch, can_trim=False, one_thread=True) if kernel.dot_do_o.sink_addends else launch


def _convert_dq(kernel: Backward) -> Iterator[Launch]:
    dq = kernel.dq
    if isinstance(dq, ChainedDq) or dq.convert_rows is None:
        return
    dq_acc = Extent("rows", kernel.tile.hdim_q)
    if isinstance(dq, SplitDq):
        dq_acc = dq_acc._replace(splits=dq.splits, least_splits=dq.least_splits)
    operands = _operands(kernel, "convert_dq", dq_acc=dq_acc, dq=Extent("rows", kernel.tile.hdim_q, writing=True))
    yield _row_launch(kernel, "convert_dq", dq.convert_rows, operands, partial(backward.convert_dq, kernel, dq))


def _row_launch(
    kernel: Pipeline, name: str, rows: int, operands: dict[str, Operand], program: Callable[[Batch, Tiles], None]
) -> Launch:
    """A launch whose workgroups each map `rows` query rows to the same rows. A job takes whole heads."""
    schedule = partial(all_rows, block_m=rows)

    def jobs(heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
        if heads.sequence.seqlen_q:
            (work,) = heads.work(schedule)
            rect = _without_padding(work.rect, heads.sequence.seqlen_q) if grain.trims else work.rect
            size = max(rect.height, _LEAST_ROWS) * kernel.tile.hdim_q // _ROW_TILES
            yield Job(partial(program, Batch(heads, (rect,))), scores=0, size=size)

    launch = _launch(kernel, name, operands, jobs, can_trim=True)
    return replace(launch, tile=kernel.tile._replace(block_m=rows), schedule=schedule)
