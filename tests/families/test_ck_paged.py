"""Which paged kernel of CK a call gets, and what later releases changed. tests/recordings has their machine code."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import pytest

import fmha_ref
from fmha_ref.backends.interface import run
from fmha_ref.families.ck import change as ck_change
from fmha_ref.families.ck.plans.stages import ck_tree
from fmha_ref.families.ck.plans.tree import instance_name
from fmha_ref.families.ck.releases import CK_2025
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.repro.entry import seeded
from fmha_ref.workflows.repro.gallery import GALLERY
from fmha_ref.workflows.review.survey import survey
from tests.families.ck_edits import copy_of_ck
from tests.recordings.trees import JANUARY_2026, given_tree
from tests.support import assert_same_bits

CK = "ck_tile:gfx942"
SHAPE = {"seqlen_q": [20, 9], "seqlen_k": [300, 70], "heads": 2, "kv_heads": 1, "hdim": 128}


def kernel(options, page_size, family=CK, **changes):
    return resolve(family + options, make_problem(page_size=page_size, **SHAPE | changes), "forward")


def result(options, page_size, memory=None, **changes):
    return run(seeded(CK + options, "forward", memory, page_size=page_size, **SHAPE | changes))


@pytest.mark.parametrize(
    ("options", "page_size", "changes", "start"),
    [
        ("", 128, {}, "fmha_fwd_splitkv_d128_bf16_group"),
        ("", 1024, {}, "fmha_fwd_splitkv_d128_bf16_group"),
        (",lse=false", 256, {}, "fmha_fwd_pagedkv_d128_bf16_group"),
        (",lse=false", 256, {"hdim": 64}, "fmha_fwd_splitkv_d64"),
        (",lse=false,splits=2", 256, {}, "fmha_fwd_splitkv_d128"),
        (",lse=false,version=aiter-0.1.19", 256, {}, "fmha_fwd_splitkv_d128"),
        (",paged=splitkv", 64, {"hdim": 64}, "fmha_fwd_splitkv_d64"),
        (",version=2025", 1, {}, "fmha_batch_prefill_d128_bf16_group_b64x128"),
        ("", 16, {"seqlen_q": 1, "batch": 2}, "fmha_batch_prefill_d128_bf16_group_ps16_bload_b64x128"),
        ("", 16, {"heads": 122}, "fmha_batch_prefill_d128_bf16_group_ps16_bload_b128x128"),
        ("", 16, {"pages": 2**19}, "fmha_batch_prefill_d128_bf16_group_ps16_gload"),
        ("", 16, {"pages": 2**19 - 1}, "fmha_batch_prefill_d128_bf16_group_ps16_bload"),
        (",compute_units=80", 1, {"hdim": 256}, "fmha_batch_prefill_d256_bf16_group_ps1_bload_b128x32"),
        ("", 1024, {"dtype": "fp8"}, "fmha_batch_prefill_d128_fp8bf16"),
        ("", 1024, {"dropout_p": 0.5}, "fmha_batch_prefill_d128_bf16_group_ps1024"),
    ],
)
def test_a_call_gets_the_kernel_that_its_hosts_take(options, page_size, changes, start):
    found = kernel(options, page_size, **changes)
    assert found.instances["forward"].startswith(start)
    assert (
        resolve(found.spec, make_problem(page_size=page_size, **SHAPE | changes), "forward").instances
        == found.instances
    )


@pytest.mark.parametrize(
    ("options", "page_size", "changes", "error", "words"),
    [
        ("", 32, {}, NoKernel, "n x 128 keys.*1, 16, 1024 only"),
        (",version=2025", 16, {}, NoKernel, "pages of 1 only"),
        (",version=2025,kv_table=vllm", 1, {}, NoKernel, "sglang only"),
        (",kv_layout=vectorized", 1, {}, NoKernel, "linear only"),
        (",version=flash-attn-main", 16, {}, NoKernel, "n x 128 keys$"),
        (",paged=splitkv", 64, {}, NoKernel, "whole key tiles of 128"),
        (",paged=pagedkv,lse=true", 128, {}, NoKernel, "not built for LSE"),
        (",paged=pagedkv", None, {}, NoKernel, "needs a block_table"),
        (",paged=pagedkv,splits=2", 128, {}, BadInput, "does not split"),
        ("", 128, {"starts_q": (0, 30, 60)}, NoKernel, "no gaps"),
        ("", 16, {"sink_logits": True}, NotModelled, "sink"),
        ("", 128, {"v_in_k": True}, NotModelled, "mla"),
        (",paged=pagedkv,version=flash-attn-2.8.3", 128, {}, NotModelled, "fmha_fwd_pagedkv"),
    ],
)
def test_what_has_no_kernel_or_no_model_is_refused_by_name(options, page_size, changes, error, words):
    with pytest.raises(error, match=words):
        kernel(options, page_size, **changes)


@pytest.mark.wide
@pytest.mark.kernels
@pytest.mark.parametrize("version", ["2025", "2026.01"])
@pytest.mark.parametrize(
    ("paged", "api"), [("splitkv", "fwd_splitkv"), ("pagedkv", "pagedkv_prefill"), ("batch_prefill", "batch_prefill")]
)
def test_the_generator_has_every_instance_that_is_dispatched(version, paged, api):
    tree = ck_tree(Sources() if version == "2025" else given_tree(JANUARY_2026).sources, CK_2025)
    with tempfile.TemporaryDirectory() as folder:
        listing = Path(folder, "instances.txt")
        tree.run_generator(("gfx942",), [f"--api={api}", "--optdim=-1", f"--list_blobs={listing}"])
        generated = {instance_name(Path(line)) for line in listing.read_text().splitlines()}
    features = ({}, {"bias": True}, {"alibi": True}, {"softcap": 5}, {"dropout_p": 0.5}, {"mask": "top_left"})
    grid = (("bf16", "fp16", "fp8"), (32, 72, 128, 256), (1, 128, 256), (64, 20, [20, 9]), features, ("true", "false"))
    names = set()
    for dtype, hdim, page_size, seqlen_q, feature, lse in itertools.product(*grid):
        problem = make_problem(dtype=dtype, hdim=hdim, page_size=page_size, seqlen_q=seqlen_q, seqlen_k=99, **feature)
        spec = f"{CK},version={version},optdim=all,paged={paged},lse={lse}"
        if instance := dispatch(spec, problem, "forward")["forward"].instance:
            names |= set(instance.stage_names.values())
    assert len(names) >= 20
    assert names <= generated


@pytest.mark.parametrize(
    ("page_size", "pages"), [(1, None), (16, None), (1024, None), (1, 3 * 2**23), (16, 3 * 2**19), (1024, 3 * 2**13)]
)
def test_the_latest_batch_prefill_has_the_bits_of_the_recorded_one_and_no_fault(page_size, pages):
    recorded = result(",version=2025,bf16_cast=truncate", 1, mask="bottom_right")
    latest = result(",paged=batch_prefill", page_size, pages=pages, mask="bottom_right")
    assert latest.memory.faults == ()
    assert latest.evidence.order == "source"
    for name, values in recorded.outputs.items():
        assert_same_bits(latest.outputs[name], values, name)


@pytest.mark.parametrize(
    ("version", "page_size", "wraps"), [("0.1.11", 1024, True), ("0.1.12", 1024, False), ("0.1.12", 16, True)]
)
def test_large_pages_were_mended_before_small_ones(version, page_size, wraps):
    options = f",paged=batch_prefill,version=aiter-{version}"
    report = result(options, page_size, pages=3 * 2**23 // page_size).memory
    assert bool(report.find("offset_wrap")) == wraps


@pytest.mark.parametrize(("options", "page_size"), [(",splits=3", 128), (",paged=pagedkv", 256), ("", 1)])
def test_nan_in_unused_slots_changes_no_bit(options, page_size):
    clean = result(options, page_size)
    poisoned = result(options, page_size, {"fill": 0xFF})
    assert poisoned.memory.faults == ()
    assert_same_bits(poisoned.outputs["o"], clean.outputs["o"], "o")


@pytest.mark.parametrize(
    ("options", "page_size", "changes", "words"),
    [
        ("", 128, {}, "fmha_fwd_splitkv_d128_bf16_group"),
        (",lse=false", 128, {}, "fmha_fwd_splitkv_d128_bf16_group"),
        ("", 16, {}, "fmha_batch_prefill_d128_bf16_group_ps16"),
        ("", 16, {"dtype": "fp8"}, "fmha_batch_prefill_d128_fp8bf16"),
        (",version=2025", 1, {"seqlen_q": [1, 1], "mask": "bottom_right"}, "_nmask_"),
        (",paged=batch_prefill", 1024, {"seqlen_q": 4, "batch": 2}, "fmha_batch_prefill_d128_bf16_group_ps1024"),
    ],
)
def test_aiter_sends_a_paged_prefill_to_ck(options, page_size, changes, words):
    assert words in kernel(options, page_size, "aiter:gfx942", **changes).instances["forward"]


def test_aiter_has_the_bits_of_the_ck_that_it_pins():
    of_aiter = run(seeded("aiter:gfx942,version=0.1.14", "forward", page_size=16, **SHAPE))
    assert_same_bits(of_aiter.outputs["o"], result(",version=aiter-0.1.14", 16).outputs["o"], "o")
    for options, changes in ((",paged=pagedkv", {}), ("", {"bias": True})):
        with pytest.raises(NoKernel, match="AITER"):
            kernel(options, 128, "aiter:gfx942", **changes)


def test_the_gallery_has_the_right_values():
    kinds = {
        "table-overrun": {"out_of_bounds_read"},
        "page-wrap": {"offset_wrap", "gap_read"},
        "window-pages": {"misplaced_read"},
    }
    for name, expected in kinds.items():
        shown = GALLERY[name].run()
        assert {fault.kind for fault in shown.faulty.memory.faults} == expected
        assert (shown.faulty.outputs["o"] == (name == "table-overrun")).all()
        assert (shown.fixed.outputs["o"] == 1).all()
        assert shown.fixed.memory.faults == ()


@pytest.mark.parametrize(
    ("options", "page_size", "given"),
    [(",splits=3", 128, CK), (",paged=pagedkv", 128, "gfx942"), (",paged=batch_prefill,version=2026.01", 256, CK)],
)
def test_verify_finds_the_build_of_a_paged_dump(options, page_size, given, tmp_path):
    made = result(options, page_size, dtype="fp16")
    problem = made.case.problem
    lengths = {"cu_seqlens_q": problem.starts_q, "seqlens_k": problem.seqlens_k, "block_table": problem.paging.table}
    np.savez(tmp_path / "dump.npz", **made.case.tensors, **made.outputs, **lengths)
    verdict = fmha_ref.check(tmp_path / "dump.npz", kernel=given)
    assert verdict
    assert all(option in verdict.pin for option in options.split(","))


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("header", "kernels"),
    [
        ("block/page_block_navigator.hpp", {"fmha_fwd_splitkv", "fmha_fwd_pagedkv"}),
        ("kernel/fmha_batch_prefill_kernel.hpp", {"fmha_batch_prefill"}),
    ],
)
def test_review_reaches_the_kernels_of_a_changed_header(header, kernels, tmp_path, monkeypatch):
    monkeypatch.setattr(ck_change, "check_syntax", lambda tree, source: None)  # It takes seconds.
    base, head = copy_of_ck(tmp_path / "base"), copy_of_ck(tmp_path / "head")
    with (head / "include/ck_tile/ops/fmha" / header).open("a") as file:
        file.write("static_assert(true);")
    change = ck_change.change(base, head, ["gfx942"])
    found = survey(change, [each for each in change.specs if "paged" in each[0].options])
    assert change.not_run == ()
    assert {touched.name.partition("_d128")[0] for each in found for touched in each.touched.values()} == kernels


def test_holes_are_found_for_paged_calls(fmha):
    done = fmha(f"dispatch --kernel {CK} --page-size 16 --seqlen-q 20,3 --holes hdim=120-128 --holes seqlen_k=300")
    assert "7 of 9 shapes have no kernel" in done.out


@pytest.mark.parametrize(
    ("flags", "function"), [("", "pagedkv"), ("-lse=1", "splitkv"), ("-num_splits=2", "splitkv"), ("-d=64", "splitkv")]
)
def test_a_pasted_line_gets_the_runners_kernel(fmha, flags, function):
    done = fmha("dispatch", f"tile_example_fmha_fwd -b=2 -h=2 -s=99 -page_block_size=128 {flags}")
    assert (done.status, f"forward: fmha_fwd_{function}_" in done.out) == (0, True)
