"""Neither the size of a batch nor the number of threads changes a bit or a finding. The model is held to itself."""

import os
import threading
from concurrent.futures import CancelledError
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from fmha_ref.atomics.view import View
from fmha_ref.backends.interface import Settings, run
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.ops import Ops
from fmha_ref.tiles.threads import thread_count
from fmha_ref.tiles.views import HeadViews
from fmha_ref.workflows.repro.entry import seeded
from tests.support import assert_same_bits
from tests.tiles.touched import each_alone

SHAPE = {"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 96, "seqlen_k": 300, "hdim": 128}
DECODE = {"batch": 3, "heads": 8, "seqlen_q": 1}
LONG = {"batch": 1, "heads": 2, "kv_heads": 1, "seqlen_q": 700, "seqlen_k": 700, "hdim": 64}
RAGGED = {"batch": None, "seqlen_q": [5, 140, 5, 0, 140], "seqlen_k": [270, 7, 270, 9, 7]}
CAUSAL = {"mask": "bottom_right"}


def assert_as_alone(case):
    with each_alone():
        alone = run(case, settings=Settings(threads=1))
        report = alone.memory
    for size, threads in ((2**13, 3), (2**24, 1)):
        with mock.patch.object(Ops, "step_size", lambda ops, threads, size=size: size):
            together = run(case, settings=Settings(threads=threads))
        assert together.outputs.keys() == alone.outputs.keys()
        for name, values in alone.outputs.items():
            covered = case.covered(name, values)
            assert_same_bits(np.where(covered, together.outputs[name], values), values, name)
        assert together.memory == report and together.p_cast == alone.p_cast


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("kernel", "pass_", "options"),
    [
        ("ck_tile:gfx942", "both", {"bias": True, "dropout_p": 0.2}),
        ("ck_tile:gfx942", "both", {"alibi": True, "sink_logits": True} | CAUSAL),
        ("ck_tile:gfx942", "both", DECODE),
        ("ck_tile:gfx942", "both", LONG | CAUSAL),
        ("ck_tile:gfx942", "both", LONG | CAUSAL | {"window": (200, 30), "deterministic": True}),
        ("ck_tile:gfx942,compute_units=5", "both", {"deterministic": True}),  # heads differ in their splits
        ("ck_tile:gfx942,version=2025", "both", {"deterministic": True, "seqlen_k": 100}),  # it loads a second split
        ("ck_tile:gfx942", "both", RAGGED | {"hdim": 40}),
        ("ck_tile:gfx942,atomics=raw", "both", {"seqlen_q": 100}),  # its adds stray into other heads
        ("ck_tile:gfx942,atomic_order=descending", "both", LONG),
        ("ck_tile:gfx942,splits=2", "forward", DECODE | {"softcap": 5}),
        ("ck_tile:gfx950", "forward", DECODE | {"dtype": "mxfp8"}),
        ("aiter_v3:gfx942", "forward", {"dtype": "fp8"}),
        ("aiter_v3:gfx950", "both", LONG | CAUSAL | {"hdim": 128}),
        ("aiter_v3:gfx1250,dispatch=forced", "both", {"kv_heads": 4}),  # three query tiles, so the last is stale
        ("flash_attn_2:sm90", "both", LONG | CAUSAL),
        ("flash_attn_2:sm90", "both", RAGGED | CAUSAL),
        ("generic:gfx942,group_sum=chain", "both", CAUSAL | {"sink_logits": True}),
        ("generic:sm90,dq=atomic", "both", DECODE),
    ],
)
def test_a_batch_gives_the_bits_and_findings_of_each_workgroup_alone(kernel, pass_, options):
    assert_as_alone(seeded(kernel, pass_, **SHAPE | options))


def test_chosen_heads_need_not_be_whole_groups():
    case = seeded("ck_tile:gfx942", "both", **SHAPE | DECODE)
    assert_as_alone(replace(case, selection=Selection(batches=(0, 2), heads=(1, 2, 3, 4, 5, 7))))


def test_heads_beyond_a_wrap_of_32_bits_do_not_take_the_addresses_of_the_first():
    far = {"k": {"strides": [2**31 - 2**20, 256, 128, 1]}}
    case = seeded("aiter_v3:gfx942,version=2025", "forward", far, **SHAPE | {"batch": 3, "seqlen_q": 256})
    assert run(case).memory.find("offset_wrap", "k")
    assert_as_alone(case)


def test_many_small_heads_need_no_views_or_loads_of_their_own():
    case = seeded("ck_tile:gfx942", "both", batch=16, heads=16, seqlen_q=4)
    with (
        mock.patch.object(HeadViews, "__init__", autospec=True, side_effect=HeadViews.__init__) as views,
        mock.patch.object(View, "write", autospec=True, side_effect=View.write) as writes,
    ):
        assert run(case).memory.count("dropped", "lse") == 16 * 16 * 124
    assert views.call_count < 16 and not writes.called


def test_jobs_end_early_once_their_results_are_not_wanted():
    case = seeded("ck_tile:gfx942", "backward", heads=2, seqlen_q=16, seqlen_k=16)
    loaded = Tiles._shared_by_rects
    both_run = threading.Barrier(2)
    cancelled = []

    def load(tiles, name, at, *rest):
        if name == "q":
            both_run.wait(20)
        if name == "q" and at.first.work.head:  # the second head's job is long
            tiles._shared.abandoned.wait(20)
        try:
            return loaded(tiles, name, at, *rest)
        except CancelledError:
            cancelled.append(name)
            raise

    def interrupt(share):
        if share:
            raise KeyboardInterrupt

    with mock.patch.object(Tiles, "_shared_by_rects", load), pytest.raises(KeyboardInterrupt):
        run(case, settings=Settings(threads=2, progress=interrupt))
    assert cancelled


@pytest.mark.parametrize(("quota", "expected"), [("150000 100000", 2), ("max 100000", 64), (None, 64)])
def test_the_default_threads_keep_to_the_quota_of_a_container(monkeypatch, tmp_path, quota, expected):
    monkeypatch.delenv("FMHA_REF_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr("fmha_ref.tiles.threads._CPU_QUOTA", tmp_path / "cpu.max")
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert thread_count() == expected
