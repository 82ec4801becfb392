"""A sweep: the part of a grid that has no result yet, in chunks, through a pool."""

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial

from fmha_ref.problem.errors import BadInput
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.grids.point import Point
from fmha_ref.workflows.pools import WORKERS_DIED, Pool, Stopped
from fmha_ref.workflows.sweeps.job import Record, SweepJob, record_of, run_chunk
from fmha_ref.workflows.sweeps.results import Results

_CHUNK_SECONDS = 0.5  # long beside the cost of scheduling it, and little to lose to a kill
_CHUNKS_A_WORKER = 4  # at least, so that workers finish together


def sweep_id(grid: Grid, job: SweepJob) -> str:
    """A digest of the grid and the job. It is the same for every shard, and ignores the grid's comments."""
    stored = repr(job).replace(type(job).__name__, "Job", 1)  # as results have always had it
    return hashlib.sha256(f"{grid.digest} {stored}".encode()).hexdigest()[:16]


def shard_of(count: int, shard: str) -> Sequence[int]:
    """The indices of shard `I/N`, which takes one of every N points in a row.

    Which one is hashed, or a shard could fall in step with an axis and get all of the longest sequences.
    """
    found = re.fullmatch(r"(\d{1,9})/(\d{1,9})", shard.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise BadInput(f"--shard is {shard!r}; give I/N, where I runs from 1 to N")
    part, parts = map(int, found.groups())
    if parts == 1:
        return range(count)
    indices = []
    for first in range(0, count, parts):
        turn = int(hashlib.sha256(b"%d" % first).hexdigest()[:8], 16)
        indices.append(first + (part + turn) % parts)
    return [index for index in indices if index < count]


def run_sweep(
    grid: Grid, indices: Sequence[int], job: SweepJob, pool: Pool, results: Results, core_seconds: float
) -> Iterator[Record]:
    """Run these points, and yield each record once it is on disk. `core_seconds` is the estimate for them all."""
    by_time = _CHUNK_SECONDS * len(indices) / max(core_seconds, _CHUNK_SECONDS)
    size = max(int(min(by_time, len(indices) / (_CHUNKS_A_WORKER * pool.workers()))), 1)
    points = ((index, grid[index]) for index in indices)
    chunks = iter(lambda: list(itertools.islice(points, size)), [])
    try:
        for records in pool.map(partial(run_chunk, job), chunks, _record_of_death):
            results.add(records)
            yield from records
    except Stopped as error:
        raise Stopped(f"{error}, then go on with --resume") from error


def _record_of_death(item: tuple[int, Point]) -> Record:
    return record_of(*item, {"status": "error", "message": WORKERS_DIED})
