"""Sweeps: shards, resuming, and clusters.

Where two sweeps are compared, both ran the model: this tests the bookkeeping, and not the bits.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest

from benchmarks.sweep import SMALL, local_cluster
from fmha_ref.backends import interface, model
from fmha_ref.families.profile import PROFILE_VARIABLE
from fmha_ref.problem.errors import Unavailable
from fmha_ref.workflows import pools
from fmha_ref.workflows.grids.grid import Grid
from fmha_ref.workflows.sweeps.job import SweepJob, run_chunk
from fmha_ref.workflows.sweeps.results import open_results
from fmha_ref.workflows.sweeps.sweep import shard_of
from tests.support import ROOT

# Raw-pointer atomics leave dq_acc when the last tile has a tail, and no kernel has head dim 512.
MIXED = """
kernel = "ck_tile:gfx942,version=2025,atomics=raw"
seqlen_k = 40
cases = [{seqlen_q = 64}, {seqlen_q = 50}, {hdim = 512}]
"""
LONGER = 'kernel = "ck_tile:gfx942"\nseqlen_q = {from = 1, to = 40}\nseqlen_k = [9, 130]\nseed = [0, 1]'


@pytest.fixture
def grid(tmp_path):
    (path := tmp_path / "grid.toml").write_text(MIXED)
    return path


def lines(path):
    """In order, and without the one field that varies."""
    records = [json.loads(line) | {"seconds": 0} for line in path.read_text().splitlines()]
    return sorted(records, key=lambda record: record["index"])


@pytest.fixture
def swept(fmha, grid):
    def call(name, *flags):
        ran = fmha("sweep", grid, "-o", grid.with_name(name), *flags)
        assert ran.status in (0, 1), ran
        return lines(grid.with_name(name))

    return call


def wait_for_lines(path, count, running):
    while not path.exists() or path.read_bytes().count(b"\n") < count:
        assert running(), "the sweep ended too soon"
        time.sleep(0.01)


@pytest.mark.parametrize("flags", [(), ("--addresses-only",)])
def test_the_sanitizer_passes_fails_and_skips(fmha, grid, flags):
    output, junit = grid.with_name("out.jsonl"), grid.with_name("out.xml")
    ran = fmha("sweep", grid, "-o", output, "--junit", junit, *flags)
    assert (ran.status, "1 passed, 1 failed, 0 errors, 1 skipped" in ran.out) == (1, True)
    records = lines(output)
    assert [record["status"] for record in records] == ["pass", "fail", "skip"]
    assert {"kind": "out_of_bounds_write", "tensor": "dq_acc", "count": 14 * 64} in records[1]["faults"]
    suite = ElementTree.parse(junit).find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert [[child.tag for child in case] for case in suite] == [[], ["failure"], ["skipped"]]


def run(case, settings):
    """This module is also a backend: the model, but wrong for 50 rows and broken for 51."""
    result = model.run(case, settings)
    if case.problem.max_seqlen_q == 51:
        raise RuntimeError("<\x01 broken & stopped")
    return replace(
        result,
        outputs=result.outputs | {"dk": -result.outputs["dk"]} if case.problem.max_seqlen_q == 50 else result.outputs,
    )


def test_a_backend_is_checked_against_the_model(swept, grid, monkeypatch):
    monkeypatch.setitem(interface.BACKENDS, "faulty", __name__)
    grid.write_text('kernel = "ck_tile:gfx942"\nseqlen_q = [49, 50, 51]')
    good, wrong, broken = swept("out.jsonl", "--backend", "faulty", "--junit", grid.with_name("out.xml"))
    assert (good["verdict"], wrong["verdict"], broken["status"]) == ("identical", "different", "error")
    assert "broken & stopped" in ElementTree.parse(grid.with_name("out.xml")).find(".//error").text


@pytest.mark.parametrize(("count", "parts"), [(0, 2), (3, 5), (100, 1), (101, 4)])
def test_shards_part_the_grid_evenly(count, parts):
    shards = [shard_of(count, f"{part + 1}/{parts}") for part in range(parts)]
    assert sorted(index for shard in shards for index in shard) == list(range(count))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_a_shard_does_not_fall_in_step_with_an_axis():
    assert {index % 4 for index in shard_of(100, "1/4")} == {0, 1, 2, 3}


def test_joined_shards_are_the_whole_sweep(fmha, swept, grid):
    for part in (1, 2):
        swept(f"{part}.jsonl", "--shard", f"{part}/2")
    joined = grid.with_name("joined.jsonl")
    joined.write_text("".join(grid.with_name(f"{part}.jsonl").read_text() for part in (1, 2)))
    assert "3 cases (3 from before)" in fmha("sweep", grid, "-o", joined, "--resume").out
    assert lines(joined) == swept("whole.jsonl")


def test_results_that_are_not_utf_8_are_refused_by_name(refusal, swept, grid):
    swept("out.jsonl")
    path = grid.with_name("out.jsonl")
    path.write_text(path.read_text(), "utf-16")
    assert "line 1 is not UTF-8" in refusal("sweep", grid, "-o", path, "--resume")


@pytest.mark.parametrize("kept", [5, -20, -1])
def test_a_torn_last_line_is_run_again(swept, grid, kept):
    whole, path = swept("out.jsonl"), grid.with_name("out.jsonl")
    path.write_bytes(path.read_bytes()[:kept])
    assert swept("out.jsonl", "--resume") == whole


def test_old_results_are_neither_lost_nor_trusted_without_a_flag(refusal, swept, grid):
    before, path = swept("out.jsonl"), grid.with_name("out.jsonl")
    assert "--resume" in refusal("sweep", grid, "-o", path)
    assert "another grid" in refusal("sweep", grid, "-o", path, "--resume", "--kernel", "ck_tile:gfx942")
    for flag in ("--resume", "--overwrite"):
        assert "left as it is" in refusal("sweep", grid, "-o", grid, flag)
    assert "left as it is" in refusal("sweep", grid, "--junit", grid)
    assert (lines(path), grid.read_text()) == (before, MIXED)
    assert swept("out.jsonl", "--overwrite", "--kernel", "ck_tile:gfx942")[1]["status"] == "pass"


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
def test_two_sweeps_cannot_share_a_file(refusal, grid):
    with open_results(path := grid.with_name("out.jsonl"), "other"):
        assert "another sweep is writing" in refusal("sweep", grid, "-o", path, "--resume")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (MIXED, ("--shard", "0/4"), "from 1 to N"),
        (MIXED, ("--against", "model"), "always equals itself"),
        (MIXED, ("--backend", "float64", "--against", "sanitizer"), "cannot see addresses"),
        (MIXED, ("--resume",), "needs --output"),
        (MIXED, ("--overwrite",), "needs --output"),
        (MIXED, ("--repeat", 2), "--repeat is for hip and torch"),
        (MIXED, ("--backend", "torch", "--ck-root", "."), "--ck-root is for"),
        ('kernel = "ck_tile:gfx942"\nhdim = 512', (), "nothing was checked"),
        ('kernel = "ck_tile:gfx942"\nseqlen_q = 2_000_000_000', (), "days"),
    ],
    ids=range(9),
)
def test_refusals(refusal, grid, text, flags, message):
    grid.write_text(text)
    assert message in refusal("sweep", grid, *flags)


def test_a_killed_sweep_resumes_to_the_same_results(swept, grid):
    grid.write_text(LONGER)
    whole, path = swept("whole.jsonl", "--jobs", 1), grid.with_name("out.jsonl")
    command = [sys.executable, "-m", "fmha_ref", "sweep", grid, "-o", path, "--jobs", "2"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        wait_for_lines(path, 1, lambda: process.poll() is None)
        process.kill()
        process.communicate(timeout=60)  # its workers share the pipe, so this waits for them to end too
    assert 0 < path.read_bytes().count(b"\n") < len(whole)
    assert swept("out.jsonl", "--resume") == whole


@pytest.mark.parametrize("text", [LONGER, pytest.param(SMALL, marks=pytest.mark.wide)], ids=["160", "5000"])
def test_a_cluster_that_loses_a_worker_equals_the_local_run(swept, grid, text):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    grid.write_text(text)
    whole, path = swept("whole.jsonl", "--jobs", 1), grid.with_name("out.jsonl")
    with local_cluster() as cluster, ThreadPoolExecutor(1) as thread:
        sweep = thread.submit(swept, path.name, "--scheduler", cluster.scheduler_address)
        wait_for_lines(path, len(whole) // 3, lambda: not sweep.done())
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert path.read_bytes().count(b"\n") < len(whole)
        assert sweep.result() == whole
    assert [record["index"] for record in whole] == list(range(len(Grid(text))))
    apart = [record for record in whole if record["point"]["seqlen_q"] > 1]  # a lone row sees every key, mask or not
    assert len({record["outputs"] for record in apart}) == len(apart)


@pytest.mark.wide
def test_a_cluster_that_goes_away_leaves_results_to_resume(refusal, swept, grid):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    grid.write_text(LONGER)
    path = grid.with_name("out.jsonl")
    with ThreadPoolExecutor(1) as thread:
        with local_cluster() as cluster:
            sweep = thread.submit(refusal, "sweep", grid, "-o", path, "--scheduler", cluster.scheduler_address)
            wait_for_lines(path, 1, lambda: not sweep.done())
            cluster.sync(cluster.scheduler.close)
        assert "--resume" in sweep.result()
    assert [record["index"] for record in swept(path.name, "--resume")] == list(range(len(Grid(LONGER))))


def test_a_case_that_kills_its_workers_is_singled_out():
    def submit(work, chunk):
        future = Future()
        if any(index == 1 for index, _ in chunk):
            future.set_exception(ChildProcessError())
        else:
            future.set_result(work(chunk))
        return future

    pool = pools.Pool(submit, lambda: 1, killed=(ChildProcessError,))
    work = partial(run_chunk, SweepJob(addresses_only=True))
    answers = pool.map(work, iter([list(enumerate(Grid(MIXED)))]), lambda item: {"index": item[0], "status": "error"})
    statuses = sorted((record["index"], record["status"]) for records in answers for record in records)
    assert statuses == [(0, "pass"), (1, "error"), (2, "skip")]


def test_a_worker_of_another_version_is_refused():
    with pytest.raises(Unavailable, match=r"install 0\.0\.1 on every worker"):
        run_chunk(SweepJob(version="0.0.1"), [])


def test_a_profile_is_part_of_the_sweep_and_a_worker_without_it_is_refused(refusal, swept, grid, monkeypatch):
    monkeypatch.setenv(PROFILE_VARIABLE, "")  # so that what --profile sets is undone
    first, *_ = swept("out.jsonl", "--profile", ROOT / "tests/gpu/h100_profile.json")
    assert "the profile is of sm90" in str(first["evidence"])
    job = SweepJob()
    monkeypatch.setenv(PROFILE_VARIABLE, "")
    assert "profile" in refusal("sweep", grid, "-o", grid.with_name("out.jsonl"), "--resume")
    with pytest.raises(Unavailable, match=PROFILE_VARIABLE):
        run_chunk(job, [])


def test_a_scheduler_that_does_not_answer(refusal, grid, monkeypatch):
    pytest.importorskip("distributed", reason="needs the cluster extra")
    monkeypatch.setattr(pools, "CONNECT_SECONDS", 0.3)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        assert f"no Dask scheduler answers at {address}" in refusal("sweep", grid, "--scheduler", address)
