"""What Dask's scheduling adds to a sweep of 5,000 small cases on two local workers. The target is under 10%.

Scheduling is all the time that workers spend outside cases, and the CPU time of the scheduler and of the sweep's own
process. The projection is for a grid with the shapes and about the size of flash-attention's CK suite.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.pools import Pool, cluster_pool
from fmha_ref.workflows.sweeps.job import SweepJob
from fmha_ref.workflows.sweeps.results import open_results
from fmha_ref.workflows.sweeps.sweep import run_sweep

WORKERS, TARGET, SUITE_CASES = 2, 0.10, 260_000
SMALL = """
kernel = "ck_tile:gfx942"
seqlen_q = {from = 1, to = 99, step = 2}
seqlen_k = {from = 3, to = 150, step = 6}
hdim = [32, 64]
mask = ["none", "bottom_right"]
"""
UPSTREAM_SHAPES = """
kernel = "ck_tile:gfx942"
batch = 4
heads = 9
hdim = [32, 40, 64, 96, 112, 128, 160, 192, 224, 256]
mask = ["none", "bottom_right"]
lengths = [
    {seqlen_q = 113, seqlen_k = 203}, {seqlen_q = 128, seqlen_k = 217}, {seqlen_q = 113, seqlen_k = 211},
    {seqlen_q = 108, seqlen_k = 256}, {seqlen_q = 256, seqlen_k = 512}, {seqlen_q = 512, seqlen_k = 256},
    {seqlen_q = 1024}, {seqlen_q = 1023, seqlen_k = 1024}, {seqlen_q = 1024, seqlen_k = 1023}, {seqlen_q = 2048},
]
"""


def local_cluster() -> Any:
    """On the loopback interface only. Dask serves its health routes even without a dashboard."""
    from distributed import LocalCluster

    return LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        silence_logs=50,
    )


def timed(grid: Grid, count: int, pool: Pool) -> tuple[float, float, float]:
    """The wall time, the time inside cases, and this process's CPU time."""
    with tempfile.TemporaryDirectory() as folder, open_results(Path(folder) / "results.jsonl", "timed") as results:
        estimate = grid.core_seconds(range(count))
        wall, cpu = time.perf_counter(), time.process_time()
        records = list(run_sweep(grid, range(count), SweepJob(), pool, results, estimate))
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    if any(record["status"] != "pass" for record in records):
        sys.exit("a case did not pass, so the timing means nothing")
    return wall, sum(record["seconds"] for record in records), cpu


def main() -> None:
    grid, upstream = Grid(SMALL), Grid(UPSTREAM_SHAPES)
    with local_cluster() as cluster, cluster_pool(cluster.scheduler_address) as pool:
        timed(grid, 200, pool)  # each worker loads the compiled model
        wall, inside, cpu = timed(grid, len(grid), pool)
    share = (WORKERS * wall - inside + cpu) / (WORKERS * wall)
    print(f"{len(grid)} cases on {WORKERS} workers: {wall:.0f} s, {1000 * inside / len(grid):.1f} ms a case")
    print(f"workers outside cases {WORKERS * wall - inside:.1f} s; scheduler and client {cpu:.1f} s of CPU")
    print(f"scheduling: {share:.1%} of the workers' time (target: under {TARGET:.0%})")
    each = {"these small cases": WORKERS * wall / len(grid)}
    each["upstream's shapes, by the cost model"] = upstream.core_seconds(range(len(upstream))) / len(upstream)
    for label, seconds in each.items():
        print(f"{SUITE_CASES:,} of {label}: {SUITE_CASES * seconds / 3600:.1f} core-hours")
    sys.exit(share >= TARGET)


if __name__ == "__main__":
    main()
