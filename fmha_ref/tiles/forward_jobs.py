"""How a forward's workgroups are cut into jobs."""

from collections.abc import Iterator, Mapping
from functools import partial

from fmha_ref.tiles import forward
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch, Heads
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launch import LEAST_ROWS, Grain, Job, Jobs, Select, batches, chosen_part, overlaps, without_padding
from fmha_ref.tiles.mask import FAR
from fmha_ref.tiles.operand import Operand
from fmha_ref.tiles.work import Rect, WorkRow

_BAND_ROWS = 256  # of one entry of a batch, at most


def forward_jobs(kernel: Forward, operands: Mapping[str, Operand]) -> Jobs:
    """`Launch.jobs` of the forward, which has these operands."""
    if kernel.waves:
        variants = [kernel.waves.kernel_of(kernel, wave) for wave in range(kernel.waves.variants)]
        return partial(_wave_jobs, kernel, kernel.waves.rows, variants)
    has_own_addresses = "bias" in operands or any(operand.displacement for operand in operands.values())
    return partial(_band_jobs, kernel, kernel.tile.block_m if has_own_addresses else _BAND_ROWS)


def _chosen_blocks(kernel: Forward, heads: Heads, select: Select) -> list[WorkRow]:
    return [work for work in heads.work(kernel.schedule) if overlaps(select.rows, work.q_start, work.q_end)]


def _band_jobs(kernel: Forward, most_rows: int, heads: Heads, select: Select, grain: Grain) -> Iterator[Job]:
    """Query rows do not meet, so neighbouring workgroups that walk the same keys run as one taller rectangle."""
    bands: list[Rect] = []
    for work in sorted(_chosen_blocks(kernel, heads, select), key=lambda work: work.split):
        if bands and _continues(bands[-1], work) and work.q_end - bands[-1].q_start <= most_rows:
            bands[-1] = bands[-1].with_rows(bands[-1].q_start, work.q_end)
        else:
            bands.append(work.rect)
    if not kernel.knows_addresses:
        bands = [band.with_rows(*chosen_part(select.rows, band.q_start, band.q_end)) for band in bands]
    scores = [band.scores for band in bands]
    if grain.trims:
        bands = [without_padding(band, heads.sequence.seqlen_q) for band in bands]

    def size(rect: Rect) -> int:
        return max(rect.height, LEAST_ROWS) * kernel.tile.block_n

    def joins(run: list[Rect], band: Rect) -> bool:
        return (len(run) + 1) * size(band) <= grain.size and _walk_alike(run, band)

    for rects in batches(bands, grain, joins):
        own, scores = scores[: len(rects)], scores[len(rects) :]
        yield Job(partial(forward.attend, kernel, Batch(heads, rects)), sum(own), sum(map(size, rects)))


def _continues(band: Rect, work: WorkRow) -> bool:
    return work == band.work._replace(block=work.block, q_start=band.q_end, q_end=work.q_end)


def _walk_alike(run: list[Rect], band: Rect) -> bool:
    """Whether a band can share each step with a run of bands. Walks may grow and then shrink along a batch."""
    first, last = run[0], run[-1]
    if band.height != first.height or not band.scores or not first.scores:
        return False
    if band.work.unfused_from != FAR or first.work.unfused_from != FAR:
        return False
    return band.scores <= last.scores or last.scores == max(each.scores for each in run)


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
