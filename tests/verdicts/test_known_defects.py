"""A kernel's known defect is listed exactly where it changes the result."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import kernel_of, run
from fmha_ref.problem.generate import make_problem
from fmha_ref.workflows.recipe import Recipe
from fmha_ref.workflows.repro.entry import filled, seeded
from fmha_ref.workflows.repro.gallery import GALLERY
from tests.families import hunt

CAUSAL = {"mask": "bottom_right"}
SINK = {"sink_logits": True}


def names(case):
    return [defect.name for defect in run(case).defects]


def error(case, name):
    """The largest, as a share of the largest true value."""
    got, exact = (run(case, backend).outputs[name].astype(np.float64) for backend in ("model", "float64"))
    return np.nan_to_num(abs(got - exact), nan=np.inf).max() / abs(exact).max()


@pytest.mark.parametrize("count", [120, pytest.param(1500, marks=pytest.mark.wide)])
def test_far_from_float64_means_a_defect_or_a_finding_and_each_defect_shows(count):
    outcomes = [hunt.outcome_of(recipe) for recipe in hunt.recipes(seed=0, count=count)]
    assert [each for each in outcomes if each.unexplained or each.false_alarms] == []
    assert len({defect.name for each in outcomes for defect in each.defects}) >= 4


# A defect, the output that it spoils, a problem that reaches it, and a small change that avoids it.
EDGES = [
    ("fp8-descale", "o", "aiter_v3:gfx942", {"dtype": "fp8", "seqlen_q": 600, **CAUSAL}, {"seqlen_q": 256}),
    ("fp8-descale", "o", "aiter:gfx942", {"dtype": "fp8", "seqlen_q": [400, 3], **CAUSAL}, {"mask": "none"}),
    ("sink-unscaled", "o", "ck_tile:gfx1250", {"alibi": True, **SINK}, {"softmax_scale": 1.0}),
    ("sink-unscaled", "o", "aiter:gfx1250", {"bias": True, **SINK}, {"bias": False}),
    ("sink-unscaled", "o", "rocm_ck:gfx942", {"softcap": 5.0, **SINK}, {"sink_logits": False}),
    ("sink-split", "o", "ck_tile:gfx942,splits=4", {"seqlen_q": 200, "window": (9, 0), **CAUSAL, **SINK},
        {"window": (-1, 0)}),
    ("sink-tokens-jump", "o", "ck_tile:gfx942,version=2026.01", {"seqlen_q": 400, "window": (9, 0), "sink_tokens": 2,
        **CAUSAL}, {"seqlen_q": 256}),
    ("sink-tokens-ahead", "o", "ck_tile:gfx942,version=2026.01", {"window": (9, 0), "sink_tokens": 8, **CAUSAL},
        {"sink_tokens": 2}),
    ("window-ignored", "o", "ck_tile:gfx950", {"dtype": "fp8", "window": (9, 0), **CAUSAL}, {"window": (127, 0)}),
    ("sink-tokens-ignored", "o", "ck_tile:gfx950", {"seqlen_q": 16, "window": (3, 0), "sink_tokens": 4, **CAUSAL},
        {"window": (15, 0)}),
    ("sink-tokens-bounds", "o", "ck_tile:gfx942", {"seqlen_k": 99, "window": (3, 0), "sink_tokens": 4, **CAUSAL},
        {"window": (98, 0)}),
    ("dropped-window", "o", "aiter:gfx942", {"seqlen_k": 16, "window": (-1, 16), **CAUSAL}, {"window": (16, 127)}),
    ("dropped-window", "o", "flash_attn_2:sm90", {"seqlen_k": 16, "window": (-1, 16), **CAUSAL}, {"window": (16, 0)}),
    ("top-left-as-bottom-right", "o", "aiter_v3:gfx942", {"seqlen_q": [9, 30], "seqlen_k": [30, 9], "mask": "top_left"},
        {"seqlen_k": [9, 30]}),
    ("scale-not-positive", "o", "aiter:gfx1250", {"softmax_scale": -0.1}, {"softmax_scale": 0.1}),
    ("padded-keys", "o", "flash_attn_2:sm90,key_tail=unmasked", {"seqlen_q": 70}, CAUSAL),
    ("alibi-wrap", "o", "ck_tile:gfx942", {"seqlen_q": 1, "seqlen_k": 65600, "hdim": 32, "alibi": True, **CAUSAL},
        {"seqlen_k": 65536}),
    ("short-q-bias", "dbias", "ck_tile:gfx950", {"seqlen_q": 16, "seqlen_k": 40, "bias": True}, {"seqlen_k": 16}),
    ("dsink-dropout", "dsink", "ck_tile:gfx942", {"dropout_p": 0.5, **SINK}, {"dropout_p": 0.0}),
    ("lost-tile", "dv", "aiter_v3:gfx1250,dispatch=forced", {"seqlen_q": 96, "seqlen_k": 128}, {"seqlen_q": 128}),
]  # fmt: skip


@pytest.mark.parametrize(("defect", "output", "kernel", "shape", "change"), EDGES)
def test_a_defect_is_listed_on_one_side_of_its_edge(defect, output, kernel, shape, change):
    def case_of(options):
        case = seeded(kernel, "forward" if output == "o" else "both", **{"hdim": 128, **options})
        return filled(case, sink=3) if "sink" in case.tensors else case

    faulty, sound = case_of(shape), case_of(shape | change)
    assert defect in names(faulty) and error(faulty, output) > 0.08
    assert names(sound) == [] and error(sound, output) < 0.08
    listed = next(each for each in kernel_of(faulty).defects if each.name == defect)
    assert run(faulty).notes.count(str(listed)) == 1


def test_the_way_round_the_fp8_defect_works():
    case = seeded("aiter_v3:gfx942", "forward", dtype="fp8", hdim=128, seqlen_q=600, **CAUSAL)
    scale = case.problem.softmax_scale * case.tensors["q_descale"][0] * case.tensors["k_descale"][0]
    folded = filled(replace(case, problem=replace(case.problem, softmax_scale=scale)), q_descale=1, k_descale=1)
    assert names(folded) == [] and error(folded, "o") < 0.08
    assert names(filled(case, q_descale=0.5, k_descale=2)) == []


@pytest.mark.parametrize("sink", [0, -np.inf])
def test_a_sink_logit_that_no_factor_changes_is_no_defect(sink):
    case = filled(seeded("ck_tile:gfx1250", "forward", hdim=128, alibi=True, **SINK), sink=sink)
    assert names(case) == [] and error(case, "o") < 0.01


def test_a_row_that_the_bias_hides():
    case = seeded("ck_tile:gfx942,version=2025", "forward", bias=True)
    case.tensors["bias"][0, 0, 5, 1:] = -np.inf
    assert names(case) == [] and run(case).notes == ()
    case.tensors["bias"][0, 0, 5] = -np.inf
    assert names(case) == ["bias-hides-row"] and error(case, "o") == np.inf


def test_a_huge_score_counts_only_where_it_spoils_o():
    case = seeded("ck_tile:gfx942", "forward", seqlen_q=1, softmax_scale=0.25)
    case = filled(case, q=133120 * np.eye(64)[0], k=133120 * np.eye(64)[0], v=1)
    assert names(case) == ["huge-score"] and error(case, "o") == np.inf
    power_of_two = filled(case, q=2**17 * np.eye(64)[0], k=2**17 * np.eye(64)[0])
    assert names(power_of_two) == [] and error(power_of_two, "o") == 0


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("broadcast-do", ["broadcast-do"]),
        ("aiter-broadcast-do", ["broadcast-do"]),
        ("aiter-transposed-inputs", ["shared-strides"]),
        ("aiter-packed-inputs", ["shared-strides", "batch-gap"]),
        ("aiter-sliced-inputs", ["batch-gap"]),
        ("aiter-empty-rows", ["empty-rows"]),
        ("aiter-no-keys", ["no-keys"]),
        ("aiter-key-overrun", ["key-overrun"]),
        ("aiter-q-bound", ["q-bound"]),
        ("aiter-long-head", ["long-head"]),
        ("aiter-wide-rows", ["wide-rows"]),
        ("aiter-o-from-q", ["o-from-q"]),
        ("aiter-huge-score", ["huge-score"]),
        ("no-queries", ["no-queries"]),
        ("padded-keys", ["padded-keys"]),
        ("padded-keys-nan", ["padded-keys-nan"]),
        ("do-strides", ["borrowed-strides"]),
        ("mx-nan-window", ["mx-nan-window"]),
        ("gfx1250-causal-start", ["overrun", "causal-start"]),
    ],
)
def test_the_gallery_names_the_defect_on_its_faulty_side_only(entry, expected):
    shown = GALLERY[entry].run()
    assert [defect.name for defect in shown.faulty.defects] == expected
    assert shown.fixed.defects == ()
    assert all(defect.avoid in str(shown) for defect in shown.faulty.defects)
    assert "Allocate more" not in str(shown)


@pytest.mark.parametrize("entry", ["broadcast-do", "aiter-broadcast-do", "aiter-sliced-inputs"])
def test_the_memory_report_advises_a_contiguous_copy(entry):
    faults = run(GALLERY[entry].cases()[0]).memory.faults
    assert faults and all("contiguous" in fault.fix for fault in faults)


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        ("ck_tile:gfx942", {"seqlen_q": 96}),
        ("ck_tile:gfx942", CAUSAL),
        ("ck_tile:gfx1250", {}),
        ("flash_attn_2:sm90", {}),
    ],
)
def test_a_broadcast_do_is_no_defect_where_no_padded_row_counts(kernel, shape):
    case = seeded(kernel, "backward", {"do": {"strides": [64, 0, 64, 1]}}, **{"seqlen_q": 100, **shape})
    case.tensors["do"][:] = case.tensors["do"][:, :1].copy()
    assert names(case) == [] and error(case, "dv") < 0.02


def test_a_host_applies_its_own_window_rule_and_ck_has_none():
    problem = make_problem(seqlen_q=400, seqlen_k=128, window=(200, 200), **CAUSAL)
    kernels = {spec: kernel_of(Recipe(problem, "forward", spec)) for spec in ("aiter:gfx950", "ck_tile:gfx950")}
    assert {spec: "_nmask_" in kernel.instances["forward"] for spec, kernel in kernels.items()} == {
        "aiter:gfx950": True,
        "ck_tile:gfx950": False,
    }


@pytest.mark.parametrize("entry", ["aiter-fp8-descale", "aiter-sliced-inputs", "aiter-kv-head-gradients"])
def test_verify_fails_the_faulty_side_and_passes_the_fixed_one(fmha, tmp_path, entry):
    faulty, fixed = tmp_path / "faulty.safetensors", tmp_path / "fixed.safetensors"
    assert fmha("repro", entry, "--save", faulty, "--save-fixed", fixed).status == 0
    done = fmha("verify", faulty, "--json")
    assert (done.status, done.json["verdict"], fmha("verify", fixed).status) == (1, "faulty", 0)
