"""AITER's paged and MLA objects: which one a call reaches, and what it computes on the emulator."""

import fnmatch
import os
import resource
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from fmha_ref.backends.interface import Settings, run
from fmha_ref.families.aiter.paged.change import calls_of
from fmha_ref.families.aiter.paged.host_code import MlaCall, Refused, Unreadable, follow
from fmha_ref.families.aiter.paged.objects import ARCHS, rows_in, usual_rows
from fmha_ref.families.aiter.paged.splits import page_counts, persistent_work
from fmha_ref.families.plans.sources import Sources
from fmha_ref.families.plans.wheel import wheel_aiter
from fmha_ref.families.registry import dispatch
from fmha_ref.problem.generate import make_problem
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.verify.steps import verify_run
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.aiter_paged import decode_from_page, mla_beside_slot_0
from fmha_ref.workflows.repro.gallery import GALLERY
from fmha_ref.workflows.review import edges
from tests.families import aiter_paged
from tests.families.aiter_edits import edit
from tests.families.aiter_objects import sources_of
from tests.gpu.emulator_support import needs_decoder
from tests.support import assert_same_bits

WHEEL = "aiter:gfx942,version=2025"
PA = {"heads": 8, "kv_heads": 1, "hdim": 128, "page_size": 16, "seqlen_q": 1, "seqlen_k": (70, 20)}
MLA = {**MLA_SHAPE, "v_in_k": True, "heads": 16, "seqlen_q": 1, "seqlen_k": (70, 20)}
CAUSAL = {"mask": "bottom_right"}
PA_FLAGS = "--heads 8 --kv-heads 1 --hdim 128 --page-size 16 --seqlen-q 1 --seqlen-k 70"
MLA_FLAGS = "--mla --heads 16 --seqlen-q 1 --seqlen-k 70"


def chosen(spec, shape, sources=None):
    return dispatch(spec, make_problem(**shape), "forward", sources=sources)["forward"]


def emulated(case, sources=None):
    needs_decoder("gfx942")
    return run(case, "emulator", Settings(sources=sources or Sources()))


def seeded(spec, shape):
    return Recipe(make_problem(**shape), "forward", spec).case()


def strays(result):
    return {(fault.kind, fault.tensor) for fault in result.memory.faults if not fault.pairs}


def values(result):
    return np.unique(result.outputs["o"].astype(np.float32)).tolist()


def commit(name):
    if not (folder := os.environ.get("FMHA_REF_AITER_COMMITS")):
        pytest.skip(f"set FMHA_REF_AITER_COMMITS to a folder that has a checkout of ROCm/aiter in {name}/")
    return Path(folder, name)


@pytest.mark.parametrize(
    ("spec", "shape", "name"),
    [
        ("gfx942", PA | {"heads": 5}, "pa_bf16_noquant_gqa8_1tg_4w"),
        ("gfx950", PA | {"heads": 16, "dtype": "fp16"}, "pa_fp16_noquant_gqa16_1tg_4w"),
        ("gfx942", PA | CAUSAL | {"seqlen_q": 3}, "pa_bf16_noquant_gqa8_1tg_4w_mtp_msk1"),
        ("gfx942", PA | {"dtype": "fp8"}, "pa_bf16_pertokenFp8_gqa8_2tg_4w_hp"),
        ("gfx950", PA | {"dtype": "fp8", "page_size": 256}, "pa_bf16_perblockFp8_blk256_1tg_4w_qlen16_msk1_ps"),
        ("gfx942", MLA, "mla_dec_stage1_bf16_a16w16_subQ16_mqa16"),
        ("gfx950", MLA | {"heads": 64}, "mla_a16w16_qh64_qseqlen1_gqaratio64_v3"),
        ("gfx950,version=2025", MLA | {"heads": 64}, "mla_a16w16_qh16_m16x4_n16x1_coex0_mask1_ps"),
        ("gfx942,persistent_decode=true", MLA | {"dtype": "fp8"}, "mla_a8w8_qh16_qseqlen1_gqaratio16_ps"),
        ("gfx942", MLA | CAUSAL | {"seqlen_q": 20}, "mla_pfl_bf16_a16w16_causal_subQ16_mqa16"),
        ("gfx950", MLA | {"hdim": 512, "dtype": "fp8"}, "mla_a8w8_qh64_qseqlen1_gqaratio64_nm"),
    ],
)
def test_a_call_reaches_its_object(spec, shape, name):
    assert chosen(f"aiter:{spec}", shape).name == f"{name}.co"


@pytest.mark.parametrize(
    ("options", "shape", "cause"),
    [
        ("", PA | {"hdim": 64}, "head dims of 128"),
        ("", PA | {"page_size": 32}, "pages of 32"),
        ("", PA | {"softmax_scale": 0.5}, "always 1/sqrt(128)"),
        ("", PA | {"softcap": 4.0}, "takes no softcap"),
        ("", PA | {"seqlen_q": 2}, "always get the causal mask"),
        ("", MLA | {"kv_heads": 2}, "one KV head"),
        ("", MLA | {"sink_logits": True}, "takes no sink_logits"),
        (",persistent_decode=false", MLA | {"heads": 48}, "48 heads"),
        (",object=pa_bf16_noquant_gqa8_1tg", PA, "Did you mean pa_bf16_noquant_gqa8_1tg_4w.co?"),
        (",object=pa_fp16_noquant_gqa8_1tg_4w", PA, "does not take bf16"),
    ],
)
def test_a_call_without_an_object_is_told_why(options, shape, cause):
    choice = chosen(f"aiter:gfx942{options}", shape)
    assert choice.instance is None and cause in choice.cause


def test_the_model_refuses_the_object_by_name_and_says_what_works(fmha):
    done = fmha(f"sanitize --kernel aiter:gfx942 {MLA_FLAGS}")
    assert done.status not in (0, 1)
    assert all(words in done.err for words in ("subQ16_mqa16.co", "--backend emulator", "float64", "generic:gfx942"))


HOST = """
void mla_decode_stage1_asm_fwd(Tensor* Q, int max_seqlen_q, Tensor* lse, Tensor* output) {
    bool persistent = is_persistent(Q);  // the call decides this
    args.s_MQA = gqa_ratio * max_seqlen_q;
    args.out_16_nosplit = (kv_split == 1) ? 1 : 0;
    int sub_Q = 128;
    if (Q->is_odd()) { int unrelated = 1; }
    if (gqa_ratio == 16 && !persistent) sub_Q = 16;
    else if (gqa_ratio == 32) { sub_Q = tile_for(Q); }
    else { AITER_CHECK(false, __func__, ": only (16; 32) heads"); }
    auto name = get_heuristic_kernel_mla(q_type, kv_type, gqa_ratio, persistent, 0, 1, 4, arch_id, map, lse != nullptr);
}
"""


def test_the_hosts_code_is_followed_and_never_guessed(tmp_path):
    path = tmp_path / "asm_mla.cu"
    path.write_text(HOST)
    call = MlaCall("gfx942", "bf16", "fp8", 16, 2, 1, 1, persistent=False, causal=True, lse=True, g_kv_indptr=False)
    cells, launch = follow(path, call)
    assert list(cells.values()) == ["bf16", "fp8", "16", "0", "0", "1", "4", "1"]
    assert launch == (16, 32, 1, False)
    with pytest.raises(Unreadable, match="sub_Q"):
        follow(path, call._replace(gqa_ratio=32))
    with pytest.raises(Refused, match=r"only \(16; 32\) heads"):
        follow(path, call._replace(persistent=True))


@pytest.mark.parametrize("compute_units", [1, 3, 304])
@pytest.mark.parametrize("shape", [{}, {"heads": 64}, {"page_size": 64}, {"heads": 128, "dtype": "fp8", "seqlen_q": 3}])
def test_the_lists_of_work_cover_each_rows_keys_once(shape, compute_units):
    problem = make_problem(**MLA | CAUSAL | {"seqlen_k": (1000, 17, 3, 290)} | shape)
    kernel = dispatch(f"{WHEEL},persistent_decode=true", problem, "forward")["forward"].instance
    work = persistent_work(problem, kernel, compute_units)
    assert len(work) == compute_units
    entries = {}
    for item in (item for items in work for item in items):
        entries.setdefault(item.qo_start, []).extend(range(item.kv_start, item.kv_end))
    starts = np.cumsum([0, *page_counts(problem)])
    rows = problem.max_seqlen_q * problem.heads // kernel.heads
    assert sorted(entries) == list(range(problem.batch * rows))
    for row, found in entries.items():
        hidden = (rows - 1 - row % rows) * (problem.max_seqlen_q > 1)
        assert found == list(range(starts[row // rows], starts[row // rows + 1] - hidden))


@pytest.mark.kernels
@pytest.mark.parametrize("arch", ARCHS)
def test_the_usual_rows_are_the_wheels(arch):
    def facts(rows):
        return {(row.file, frozenset(cell for cell in row.cells if cell[1] != "0")) for row in rows}

    assert facts(usual_rows(arch, "pa", "wheel")) == facts(rows_in(wheel_aiter(), arch, "pa"))
    assert all((wheel_aiter() / "hsa" / arch / "mla" / row.file).is_file() for row in usual_rows(arch, "mla", "wheel"))


@pytest.mark.parametrize("arch", ARCHS)
def test_the_usual_rows_launch_as_the_latest_host_does(arch):
    sources = sources_of(2026)
    real_rows = rows_in(sources.aiter_root, arch, "pa")
    assert {replace(row, symbol=None, cells=frozenset(row.cells)) for row in real_rows} == {
        replace(row, cells=frozenset(row.cells)) for row in usual_rows(arch, "pa", "latest")
    }
    for persistent in ("false", "true"):
        for options in calls_of("mla"):
            spec = f"aiter:{arch},persistent_decode={persistent}"
            usual, real = (chosen(spec, options | {"seqlen_k": 90}, each).instance for each in (None, sources))
            if usual and real and usual.heads == real.heads:
                assert (usual.name, usual.launch[1:], usual.merge) == (real.name, real.launch[1:], real.merge)
                assert persistent == "true" or usual.launch == real.launch


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("", PA | {"heads": 10, "kv_heads": 2, "dtype": "fp16"}),
        ("", PA | CAUSAL | {"seqlen_q": 3}),
        ("", PA | {"dtype": "fp8"}),
        (",object=pa_fp16_pertokenInt8_gqa8_2tg_4w", PA | {"dtype": "fp8"}),
        ("", MLA | {"seqlen_k": (150, 20)}),
        (",num_splits=1", MLA | CAUSAL | {"seqlen_q": (2, 4)}),
        ("", MLA | {"dtype": "fp8", "seqlen_k": 290}),
        (",compute_units=3", MLA | {"heads": 32}),
        ("", MLA | CAUSAL | {"seqlen_q": (11, 3)}),
    ],
    ids=["fp16", "tokens", "fp8", "int8", "splits", "ragged rows", "fp8 MLA", "folded and persistent", "prefill"],
)
def test_the_wheels_objects_agree_with_float64(options, shape):
    verification = verify_run(emulated(seeded(WHEEL + options, shape)))
    assert verification.verdict == "close", verification
    assert verification.accuracy.tensors["o"].relative_l2 < (0.04 if shape.get("dtype") == "fp8" else 0.003)


def test_a_persistent_decode_gives_each_kv_head_every_page_once():
    problem = make_problem(**PA | {"dtype": "fp8", "kv_heads": 2, "page_size": 256, "seqlen_k": (1300, 37, 600)})
    work = persistent_work(problem, dispatch("aiter:gfx942", problem, "forward")["forward"].instance, 8)
    assert [sum(item.kv_end - item.kv_start for item in items) for items in work] == [3, 3, 2, 2] * 2
    pages = [(x.q_head_range, page) for items in work for x in items for page in range(x.kv_start, x.kv_end)]
    assert pages == [(heads, page) for heads in (0x4_0000, 0x8_0004) for page in range(10)]


@pytest.mark.kernels
def test_the_order_of_the_pages_changes_no_bit():
    orders = ([[1, 2, 3, 4, 5], [6, 7, 0, 0, 0]], [[9, 0, 4, 2, 7], [3, 8, 1, 1, 1]])
    first, second = (emulated(seeded(WHEEL, PA | {"block_table": table})) for table in orders)
    assert_same_bits(first.outputs["o"], second.outputs["o"])


@pytest.mark.kernels
def test_a_given_object_runs_in_place_of_the_usual_one(fmha):
    needs_decoder("gfx942")
    folder = wheel_aiter() / "hsa/gfx942/pa"
    command = f"diff --backend emulator --kernel aiter:gfx942 {PA_FLAGS} --code-object"
    assert fmha(command, folder / "pa_bf16_noquant_gqa8_1tg_4w.co").status == 0
    assert fmha(command, folder / "pa_fp16_noquant_gqa8_1tg_4w.co").status == 1


@pytest.mark.kernels
def test_a_page_at_4_gib_wraps_and_costs_no_more_than_itself():
    """ROCm/aiter#3211."""
    needs_decoder("gfx942")
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shown = GALLERY["paged-decode-wrap"].run()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 2**19  # KiB
    assert (values(shown.faulty), strays(shown.faulty)) == ([0], {("offset_wrap", "k"), ("offset_wrap", "v")})
    assert (values(shown.fixed), strays(shown.fixed)) == ([1], set())


@pytest.mark.kernels
def test_a_page_at_2_gib_is_lost_to_the_buffer_bound():
    result = emulated(decode_from_page(2**15))
    assert (values(result), strays(result)) == ([0], {("lost_read", "k"), ("lost_read", "v")})


@pytest.mark.kernels
def test_the_nan_of_slot_0_is_named():
    needs_decoder("gfx950")
    shown = GALLERY["mla-slot-0"].run()
    assert np.isnan(values(shown.faulty)).all() and strays(shown.faulty) == {("stale_slot", "k")}
    assert "k[page 0, slot 0," in str(shown)
    assert (values(shown.fixed), strays(shown.fixed)) == ([1], set())


@pytest.mark.kernels
def test_pages_of_64_do_not_give_the_result_of_pages_of_1():
    """ROCm/aiter#3095. Upstream has not mended it."""
    needs_decoder("gfx950")
    shown = GALLERY["mla-pages-of-64"].run()
    assert_same_bits(*(run(case, "float64").outputs["o"] for case in shown.cases))
    assert [verify_run(each).verdict for each in (shown.faulty, shown.fixed)] == ["different", "close"]


@pytest.mark.kernels
def test_a_split_that_is_merged_and_never_written_is_a_finding():
    needs_decoder("gfx942")
    shown = GALLERY["mla-unwritten-split"].run()
    assert strays(shown.faulty) == {("unwritten", "o_acc"), ("unwritten", "lse_acc")}
    assert verify_run(shown.fixed).verdict == "close"


@pytest.mark.kernels
def test_review_finds_a_row_that_names_another_object(fmha, tmp_path, monkeypatch):
    needs_decoder("gfx942")
    monkeypatch.setattr(edges, "PAGED_EDGES", edges.PAGED_EDGES[:1])
    base, head = (tmp_path / name for name in ("base", "head"))
    for root in (base, head):
        shutil.copytree(wheel_aiter() / "hsa/gfx942/pa", root / "hsa/gfx942/pa")
    masked = "pa_bf16_noquant_gqa8_1tg_4w_mtp_msk1"
    edit(head / "hsa/gfx942/pa/pa_asm.csv", f"{masked}E,{masked}", f"{masked}E,{masked}".replace("msk1", "msk0"))
    monkeypatch.setattr("fmha_ref.workflows.review.work._SHRINK_SECONDS", 0.5)
    done = fmha("review --jobs 1 --json", base, head)
    assert (done.status, [each["kind"] for each in done.json["regressions"]]) == (1, ["wrong output"])
    assert fmha("review --jobs 1", head, base).status == 0


@pytest.mark.kernels
def test_3211_mends_2_gib_and_for_several_tokens_4_gib():
    """The unquantised objects for one token still multiply in 32 bits."""
    faulty, fixed = (Sources(commit(name)) for name in ("e84dc7e2ad", "b847e4d8c8"))
    for page, tokens, before in ((2**15, 1, "lost_read"), (2**16, 2, "offset_wrap")):
        case = decode_from_page(page, "aiter:gfx942", tokens)
        assert (values(emulated(case, faulty)), strays(emulated(case, faulty))) == ([0], {(before, "k"), (before, "v")})
        assert (values(emulated(case, fixed)), strays(emulated(case, fixed))) == ([1], set())
    for sources in (faulty, fixed):
        result = emulated(decode_from_page(2**16, "aiter:gfx942"), sources)
        assert (values(result), strays(result)) == ([0], {("offset_wrap", "k"), ("offset_wrap", "v")})


@pytest.mark.kernels
def test_4245_keeps_the_nan_of_slot_0_out():
    case = mla_beside_slot_0(np.nan, "aiter:gfx950", hdim=512)
    faulty, fixed = (emulated(case, Sources(commit(name))) for name in ("6a272f81f6", "a904cf5298"))
    assert np.isnan(values(faulty)).all() and "k[page 0, slot 0," in str(faulty.memory.find("stale_slot")[0])
    assert (values(fixed), strays(fixed)) == ([1], set())


@pytest.mark.kernels
@pytest.mark.wide
@pytest.mark.parametrize("commits", [("e84dc7e2ad", "b847e4d8c8"), ("6a272f81f6", "a904cf5298")], ids=["3211", "4245"])
def test_review_fails_a_fix_that_is_undone_and_passes_it_made(fmha, commits):
    before, after = map(commit, commits)
    assert fmha("review", after, before).status == 1
    assert fmha("review --budget 60", before, after).status == 0


# By version: how many objects some call reaches, and those that are at fault on two long sequences in two splits.
REACHED = {"2025": 108, "2026": 191}
AT_FAULT = {
    "2025": {
        "gfx9*/mla_a8w8_qh16_qseqlen4_gqaratio16_ps": 2,  # O lacks the cache's descale
        "gfx950/mla_a8w8_qh16_qseqlen4_gqaratio16": 1,  # it does not store its splits where the merge reads them
    },
    "2026": {
        "gfx942/mla_a8w8_qh64_qseqlen4_gqaratio16_ps": 1,  # O lacks the cache's descale
        "gfx942/mla_a8w8_qh8_qseqlen1_gqaratio8_v1": 1,  # the same, and it reads past its keys
        "gfx950/mla_a8w8_qh64_qseqlen4_gqaratio16*": 2,  # it does not store its splits where the merge reads them
        "gfx9*/MLA_A16W16_1TG_4W_64mx1_*": 2,  # O is wrong with several query tokens
        "gfx950/mla_a16w16_qh8_qseqlen2_*": 2,  # they read past Q, and one has no mask
        "gfx950/mla_a8w8_qh16_qseqlen4_*v3_ps": 8,  # see `aiter_paged.HARMFUL`
    },
}


@pytest.mark.kernels
@pytest.mark.wide
@pytest.mark.parametrize("version", REACHED)
def test_every_other_object_that_a_call_reaches_agrees_with_float64(version):
    sources = sources_of(version)
    agrees = {}
    for path, row in aiter_paged.objects_of(sources):
        for recipe in list(aiter_paged.recipes_of(path, row, sources, (300, 290), splits=2))[:1]:
            found = verify_run(emulated(recipe.case(), sources))
            is_near = found.accuracy.tensors["o"].relative_l2 < (0.05 if recipe.problem.dtype == "fp8" else 0.003)
            agrees[f"{path.parts[-3]}/{path.stem}"] = found.passed and is_near
    others = [name for name in agrees if not agrees[name]]
    assert {pattern: len(fnmatch.filter(others, pattern)) for pattern in AT_FAULT[version]} == AT_FAULT[version]
    assert (len(agrees), len(others)) == (REACHED[version], sum(AT_FAULT[version].values()))
