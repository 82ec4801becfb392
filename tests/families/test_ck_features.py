"""CK's features and targets against float64. No machine code stands behind these: they show the model is attention."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from fmha_ref.arith.gpus import GPUS
from fmha_ref.backends import float64, model
from fmha_ref.backends.interface import run
from fmha_ref.families.ck.rocm_ck.registry import DQDKDV_VARIANTS
from fmha_ref.families.registry import resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput, NoKernel, NotModelled
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.tensors import input_names
from tests.support import assert_same_bits

# Of the largest true value. 8-bit elements have three bits of fraction; statistics are float32 throughout.
TOLERANCE = {"bf16": 2e-2, "fp16": 2e-3, "fp8": 5e-2, "mxfp8": 5e-2}
LSE_TOLERANCE = 1e-5
SINK_TOKENS = {"mask": "top_left", "sink_tokens": 4}


def case_of(spec, pass_="forward", seqlen_q=70, seqlen_k=150, **options):
    problem = make_problem(heads=2, kv_heads=1, seqlen_q=seqlen_q, seqlen_k=seqlen_k, **options)
    fnuz = "fnuz" in GPUS[spec.split(",")[0]].fp8.name
    tensors = generate(problem, pass_, seed=7, fp8="fnuz" if fnuz else "ocp")
    return Case(problem, pass_, {name: tensors[name] for name in input_names(problem, pass_)}, f"ck_tile:{spec}")


def errors(result):
    case, found = result.case, {}
    truth = float64.attention(case)
    for name in (result.outputs.keys() & truth.keys()) - {"d"}:
        covered = np.broadcast_to(case.selection.covered(case.problem, name, truth[name].shape), truth[name].shape)
        got, true = result.outputs[name].astype(np.float64)[covered], truth[name][covered]
        finite = np.isfinite(true)
        assert np.array_equal(got[~finite], true[~finite]), name
        found[name] = np.abs(got[finite] - true[finite]).max() / np.abs(true[finite]).max()
    return found


def check(case, *pipelines):
    result = run(case)
    assert [pass_kernel.instance.pipeline for pass_kernel in result.kernel.passes.values()] == list(pipelines)
    narrow = 100 if case.problem.dtype.endswith("fp8") else 1  # their matrix cores keep as few as 13 bits
    for name, error in errors(result).items():
        assert error < (LSE_TOLERANCE * narrow if name == "lse" else TOLERANCE[case.problem.dtype]), name
    assert not result.memory.faults
    walked = model.walk(result.kernel, case.problem)
    assert counts(walked) == counts(result.memory)
    return result


def counts(report):
    return [sorted((f.kind, f.tensor, f.count) for f in part) for part in (report.dropped, report.zero_filled)]


@pytest.mark.parametrize(
    ("options", "forward", "backward"),
    [
        ({"seqlen_q": 150, "hdim": 64}, "qr_tdm_sched", "tdm_kr_ktr"),
        ({"seqlen_q": 150, "hdim": 128, "mask": "bottom_right"}, "qr_tdm_sched", "tdm_kr_ktr"),
        ({"seqlen_q": [130, 0, 9], "seqlen_k": [70, 5, 200], "dtype": "fp16"}, "qr_tdm_sched", "tdm_kr_ktr"),
        ({"seqlen_q": 130, "hdim": 192, "hdim_v": 128}, "qr_tdm_sched", "tdm_kr_ktr"),
        ({"hdim": 72, "mask": "top_left", "window": (20, 5), "deterministic": True}, "qr_tdm", "tdm_kr_ktr"),
        ({"hdim": 32, "bias": True}, "qr_tdm", "tdm_kr_ktr"),
        ({"hdim": 160, "alibi": True, "mask": "bottom_right"}, "qr_tdm", "tdm_kr_ktr"),
        ({"hdim": 59, "dropout_p": 0.25}, "qr", "tdm_kr_ktr"),
    ],
    ids=str,
)
def test_gfx1250(options, forward, backward):
    result = check(case_of("gfx1250", "both", **options), forward, backward)
    assert result.evidence.order == "source"


def test_the_short_q_backward_of_gfx1250():
    """The dispatcher takes it from 768 heads on."""
    case = case_of("gfx1250,tile_backward=32x32", "both", seqlen_q=5, mask="bottom_right", window=(50, 0))
    check(case, "qr_tdm", "trload_qr_qtr_dor_tdm")


def test_gfx1250_has_a_forward_for_head_dim_512():
    check(case_of("gfx1250", hdim=512), "qr_tdm")


def test_the_scheduled_row_sum_is_a_tree_over_neighbouring_pairs():
    kernel = resolve("ck_tile:gfx1250", make_problem(seqlen_q=128, hdim=128), "forward").forward
    p = np.random.default_rng(0).random((128, 128), np.float32)
    sums = np.zeros((1, 128), np.float32)
    kernel.softmax.row_sum.update(sums[None], p[None], np.ones((1, 128), np.float32), kernel.ftz)
    # key = 32 stage + 16 fragment + 8 lane + 2 pair + element; each lane's registers run over (stage, pair).
    x = p.reshape(4, 2, 2, 4, 2, 128).transpose(0, 3, 4, 1, 2, 5).reshape(16, 2, 2, 2, 128)
    while len(x) > 1:
        x = x[0::2] + x[1::2]
    for _ in ("element", "fragment", "lane"):
        x = x[:, 0] + x[:, 1]
    assert_same_bits(sums, x)


@pytest.mark.parametrize(
    ("spec", "options", "pipelines"),
    [
        ("gfx942", {}, ("qr_async", "kr_ktr_vr_iglp")),
        ("gfx942", {"alibi": True}, ("qr_async", "kr_ktr_vr_iglp")),
        ("gfx942", {"bias": True, "dtype": "fp16"}, ("qr", "kr_ktr_vr_iglp")),
        ("gfx950", {"seqlen_q": 9}, ("qr_async_trload", "trload_qr_qtr_dor")),
        ("gfx1201", {"seqlen_q": 300, "seqlen_k": 40, "mask": "bottom_right"}, ("qr", "kr_ktr_vr_iglp")),
        ("gfx1250", {"seqlen_q": [130, 3], "seqlen_k": [70, 0]}, ("qr_tdm", "tdm_kr_ktr")),
    ],
    ids=str,
)
def test_sink_logits(spec, options, pipelines):
    assert "dsink" in check(case_of(spec, "both", sink_logits=True, **options), *pipelines).outputs


@pytest.mark.parametrize(
    ("spec", "pipeline", "options"),
    [
        ("gfx942", "qr_async", {"dropout_p": 0.1}),
        ("gfx942", "qr", {"bias": True}),
        ("gfx1100", "qr", {"softcap": 20, "sink_logits": True}),
        ("gfx1250", "qr_tdm", {}),
        ("gfx950", "qr", {"dtype": "mxfp8", "hdim": 128, "sink_logits": True}),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [4, 70])
def test_sink_tokens(spec, pipeline, options, tokens):
    window = {"mask": "bottom_right", "window": (30, 0), "sink_tokens": tokens}
    check(case_of(spec, seqlen_q=330, seqlen_k=400, **window, **options), pipeline)


def test_sink_tokens_change_nothing_where_the_window_has_no_left_edge():
    for shape in ({"seqlen_q": 3, "seqlen_k": 3}, {"seqlen_q": 330, "seqlen_k": 400}):
        with_sink = check(case_of("gfx942", window=(-1, 5), **shape, **SINK_TOKENS), "qr_async")
        without = run(case_of("gfx942", window=(-1, 5), **shape, mask=SINK_TOKENS["mask"]))
        for name, expected in without.outputs.items():
            assert_same_bits(with_sink.outputs[name], expected, name)


def test_a_scale_that_is_not_positive_turns_hidden_scores_into_nan_and_is_named():
    plain, transformed = (run(case_of("gfx942", softmax_scale=-0.1, alibi=alibi)) for alibi in (False, True))
    assert np.isnan(plain.outputs["o"].astype(np.float32)).all()
    assert errors(transformed)["o"] < TOLERANCE["bf16"]
    assert [any("positive" in note for note in each.notes) for each in (plain, transformed)] == [True, False]


def test_a_sink_logit_of_minus_infinity_is_no_sink():
    case = case_of("gfx942", sink_logits=True)
    case.tensors["sink"][:] = -np.inf
    for name, x in run(case_of("gfx942")).outputs.items():
        assert_same_bits(run(case).outputs[name], x)


@pytest.mark.parametrize(
    ("spec", "pass_", "options", "note", "wrong"),
    [
        ("gfx942", "forward", {"softcap": 20, "sink_logits": True}, "divided by the softmax scale", "lse"),
        ("gfx1250", "forward", {"alibi": True, "sink_logits": True}, "divided by the softmax scale", "lse"),
        ("gfx950", "forward", {"seqlen_q": 9, "mask": "bottom_right", "window": (8, 0), "sink_tokens": 4}, "ign", "o"),
        ("gfx942", "forward", {"seqlen_k": 9, "window": (2, 0), **SINK_TOKENS}, "at or past seqlen_k", "o"),
        ("gfx942", "forward", {"seqlen_q": 3, "seqlen_k": 3, "window": (0, -1), **SINK_TOKENS}, "padding", "lse"),
        ("gfx950", "both", {"seqlen_q": 20, "bias": True}, "first 16 keys only", "dbias"),
        ("gfx942", "both", {"sink_logits": True, "dropout_p": 0.5}, "too small", "dsink"),
    ],
    ids=str,
)
def test_upstream_defects_are_kept_and_named(spec, pass_, options, note, wrong):
    case = case_of(spec, pass_, **options)
    case.tensors.get("sink", np.empty(0))[:] = 3
    result = run(case)
    assert any(note in each for each in result.notes)
    assert errors(result)[wrong] > 0.05


@pytest.mark.parametrize(
    ("spec", "options", "pipeline"),
    [
        ("gfx90a", {"hdim": 128, "mask": "bottom_right"}, "qr_async"),
        ("gfx90a,version=2025", {"hdim": 64}, "qr"),
        ("gfx942", {"hdim": 64, "softcap": 20}, "qr"),
        ("gfx942", {"hdim": 128, "mask": "top_left"}, "qr_async"),
        ("gfx942,version=2025", {"hdim": 128, "bias": True}, "qr"),
        ("gfx950,pipeline=qr_async", {"hdim": 128, "seqlen_q": [70, 20], "seqlen_k": [150, 33]}, "qr_async"),
        ("gfx1201", {"hdim": 256}, "qr"),
    ],
    ids=str,
)
def test_fp8_with_per_tensor_scales(spec, options, pipeline):
    result = check(case_of(spec, dtype="fp8", **options), pipeline)
    assert (list(result.outputs), result.outputs["o"].dtype) == (["o"], ml_dtypes.bfloat16)
    assert result.p_cast.nan == 0


@pytest.mark.parametrize(("spec", "options"), [("gfx1250", {"bias": True}), ("gfx1250,pipeline=qr_tdm", {"hdim": 128})])
def test_fp8_on_gfx1250_scales_p_by_blocks_and_stores_lse(spec, options):
    assert "lse" in check(case_of(spec, dtype="fp8", mask="bottom_right", **options), "qr_tdm").outputs


@pytest.mark.parametrize(
    ("arch", "options", "pipeline"),
    [
        ("gfx950", {"seqlen_q": 300, "seqlen_k": 200, "mask": "bottom_right"}, "qr_async_trload_v3"),
        ("gfx950", {"seqlen_q": [70, 0, 9], "seqlen_k": [150, 5, 0], "softcap": 20}, "qr_async_trload_v3"),
        ("gfx950", {"seqlen_q": 1}, "qr_async"),
        ("gfx950", {"mask": "bottom_right", "window": (40, 0), "sink_tokens": 4}, "qr_async"),
        ("gfx1250", {"seqlen_k": 300, "mask": "bottom_right", "window": (40, 0), "sink_tokens": 4}, "qr_tdm_fp8_sched"),
        ("gfx1250", {"seqlen_q": [70, 9], "seqlen_k": [150, 0], "bias": True, "sink_logits": True}, "qr_tdm_fp8_sched"),
        ("gfx1250", {"dtype": "mxfp8", "seqlen_q": 200, "mask": "bottom_right"}, "qr_tdm_fp8_sched"),
        ("gfx1250", {"dtype": "mxfp8", "seqlen_q": [70, 9], "seqlen_k": [33, 150]}, "qr_tdm_fp8_sched"),
        ("gfx1250", {"hdim": 64, "sink_logits": True}, "qr_tdm"),
    ],
    ids=str,
)
def test_the_hand_scheduled_fp8_pipelines_and_what_they_leave_to_others(arch, options, pipeline):
    check(case_of(arch, **{"dtype": "fp8", "hdim": 128} | options), pipeline)


def test_the_fp8_forward_of_gfx950_takes_any_window_for_causal():
    windowed, causal = (
        run(case_of("gfx950", dtype="fp8", hdim=128, mask="bottom_right", window=(left, 0))) for left in (8, -1)
    )
    assert_same_bits(windowed.outputs["o"], causal.outputs["o"])
    assert [any("left edge" in note for note in each.notes) for each in (windowed, causal)] == [True, False]


def two_keys(spec, gap, **options):
    """A row whose second key scores `gap` octaves below its first, and alone has a value, of 1."""
    case = case_of(spec, seqlen_q=2, seqlen_k=2, hdim=128, dtype="fp8", softmax_scale=gap * np.log(2), **options)
    for name, x in case.tensors.items():
        x[...] = name.endswith("descale")
    case.tensors["q"][..., 0] = case.tensors["k"][:, 0, :, 0] = case.tensors["v"][:, 1] = 1
    return case


@pytest.mark.parametrize(("spec", "p"), [("gfx950", 2**-9 / 448), ("gfx1250", 0)])
def test_a_small_p_shows_the_factor_before_its_cast(spec, p):
    """2^-18.25 times 448 rounds up to fp8's smallest value, 2^-9. Times 256 it rounds to 0."""
    o = run(two_keys(spec, 18.25)).outputs["o"].astype(np.float64)
    np.testing.assert_allclose(o, p, rtol=2**-8)


def test_a_late_sink_leaves_p_in_the_range_of_fp8():
    """As a first key, a logit of 30 would round every P to 0, as it does on gfx942."""
    late, early = (two_keys(spec, 1, sink_logits=True) for spec in ("gfx1250", "gfx942"))
    late.tensors["sink"][:] = early.tensors["sink"][:] = 30
    np.testing.assert_allclose(run(late).outputs["o"].astype(np.float64), np.exp(-30), rtol=2**-7)
    assert not run(early).outputs["o"].astype(np.float64).any()


def test_gfx90a_sums_fp8_as_a_chain_of_float32_fmas():
    kernel = resolve("ck_tile:gfx90a", make_problem(dtype="fp8"), "forward").forward
    bits = np.random.default_rng(0).integers(0, 128, (2, 64, 64), np.uint8)
    a, b = bits.view(ml_dtypes.float8_e4m3fnuz).astype(np.float32)
    got, chain = np.empty((64, 64), np.float32), np.zeros((64, 64), np.float32)
    kernel.gemm_qk.multiply(kernel.gemm_qk.left(a), kernel.gemm_qk.right(b), got)
    for k in np.arange(64).reshape(2, 2, 16).transpose(0, 2, 1).ravel():  # each instruction has n and 16 + n
        chain += a[:, k, None] * b[k]
    assert_same_bits(got, chain)


def test_fp8_of_the_other_kind_is_refused():
    case = case_of("gfx950", dtype="fp8")
    with pytest.raises(BadInput, match="this GPU's fp8 is float8_e4m3fnuz"):
        run(Case(case.problem, "forward", case.tensors, "ck_tile:gfx942"))


@pytest.mark.parametrize(
    ("spec", "options"),
    [
        ("gfx942,splits=1", {}),
        ("gfx942,splits=3,version=2025", {"mask": "top_left", "seqlen_q": 150}),
        ("gfx950,splits=9", {"hdim": 72, "alibi": True, "dtype": "fp16"}),
        ("gfx1100,splits=128", {"seqlen_q": 3, "seqlen_k": 100, "bias": True}),
        ("gfx1201,splits=4", {"seqlen_q": [70, 5, 0], "seqlen_k": [150, 0, 9], "softcap": 20}),
        ("gfx942,splits=5", {"mask": "bottom_right", "window": (20, 3), "seqlen_q": 200}),
        ("gfx1250,splits=3", {"hdim": 128, "mask": "bottom_right"}),
        ("gfx942,splits=3", {"sink_logits": True}),
        ("gfx1250,splits=2", {"sink_logits": True, "alibi": True}),
    ],
    ids=str,
)
def test_split_kv(spec, options):
    result = check(case_of(spec, **options), "qr")
    assert result.kernel.instances["forward"].startswith("fmha_fwd_splitkv_")


def test_split_kv_refusals():
    with pytest.raises(NoKernel, match="not built for dropout"):
        run(case_of("gfx942,splits=2", dropout_p=0.1))
    with pytest.raises(NoKernel, match="fp8 with an O of fp8"):
        run(case_of("gfx942,splits=2", dtype="fp8"))
    with pytest.raises(NotModelled, match="split-KV forward is not modelled with sink tokens"):
        run(case_of("gfx942,splits=2", sink_tokens=4))


def test_each_empty_split_counts_the_sink_logit_again():
    """Under a causal mask the first 64 rows see the first of three splits only, so the sink weighs threefold."""
    split = case_of(
        "gfx942,splits=3,version=aiter-0.1.13", seqlen_q=64, seqlen_k=192, mask="top_left", sink_logits=True
    )
    tripled = replace(split, tensors={**split.tensors, "sink": split.tensors["sink"] + np.float32(np.log(3))})
    result = run(split)
    np.testing.assert_allclose(result.outputs["lse"], float64.attention(tripled)["lse"], atol=1e-5)
    assert any("more than once" in note for note in result.notes)


def test_mxfp8_with_sink_tokens_is_refused_in_qr_async():
    with pytest.raises(NotModelled, match="mxfp8 and sink tokens"):
        run(case_of("gfx950,pipeline=qr_async", dtype="mxfp8", hdim=128, seqlen_k=128, sink_tokens=4))


@pytest.mark.parametrize("spec", ["gfx942", "gfx1250"])
def test_min_seqlen_q_leaves_short_sequences_unwritten(spec):
    case = case_of(spec, seqlen_q=[8, 70, 9], seqlen_k=[50, 50, 50], min_seqlen_q=8)
    o = check(case, "qr_async" if spec == "gfx942" else "qr").outputs["o"].astype(np.float32)
    assert (o.any(axis=(1, 2)) == (np.arange(87) >= 8)).all()


@pytest.mark.parametrize("units", [1, 3, 7, 304])
@pytest.mark.parametrize(
    "options",
    [
        {"batch": 2, "seqlen_k": 700},
        {"seqlen_q": 600, "seqlen_k": 600, "mask": "top_left"},
        {"seqlen_q": [70, 0, 200, 5], "seqlen_k": [500, 130, 300, 0], "mask": "bottom_right"},
        {"seqlen_q": [70, 9], "seqlen_k": [300, 200], "starts_q": (0, 99, 140), "starts_k": (0, 600, 900)},
    ],
    ids=str,
)
def test_the_persistent_deterministic_backward(units, options):
    case = case_of(f"gfx942,compute_units={units}", "both", deterministic=True, **options)
    check(case, "qr_async", "kr_ktr_vr_iglp")


def test_a_deterministic_dq_depends_on_the_compute_units_and_dk_does_not():
    few, many = (
        run(case_of(f"gfx942,compute_units={units}", "both", seqlen_k=900, dtype="fp16", deterministic=True)).outputs
        for units in (5, 304)
    )
    assert_same_bits(few["dk"], many["dk"])
    assert (few["dq"] != many["dq"]).any()


@pytest.mark.parametrize("name", DQDKDV_VARIANTS)
def test_every_rocm_ck_variant(name):
    spec = DQDKDV_VARIANTS[name]
    case = case_of(
        "gfx942", "both", [20, 40] if spec.group else 40, hdim=spec.hdim_q, dtype=spec.dtype,
        mask="bottom_right" if spec.mask else "none", window=(30, 0) if "swa" in name else None,
        dropout_p=0.2 * spec.dropout, deterministic=spec.deterministic, bias=spec.bias == "bias",
        alibi=spec.bias == "alibi",
    )  # fmt: skip
    result = run(Case(case.problem, "both", case.tensors, f"rocm_ck:gfx942,variant={name}"))
    assert ("dbias" in result.outputs, result.kernel.instances["backward"]) == (spec.dbias, spec.name)
    assert all(error < TOLERANCE[spec.dtype] for error in errors(result).values())
