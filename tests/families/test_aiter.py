"""The family `aiter`: the Python layer's choice, and what it changes on the way."""

from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.interface import run
from fmha_ref.families.aiter import releases
from fmha_ref.families.registry import dispatch, resolve
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NoKernel, NotModelled
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.placement import Place, Placement
from tests.support import assert_same_bits

CAUSAL = {"mask": "bottom_right"}


def case_of(spec, pass_="both", **options):
    problem = make_problem(**{"hdim": 128, "seqlen_q": 130, "seqlen_k": 70} | options)
    return Case(problem, pass_, generate(problem, pass_, 0), spec)


def names(spec, **options):
    """Each direction's object, or "ck"."""
    choices = dispatch(spec, case_of(spec, **options).problem, "both").values()
    found = (choice.require().name for choice in choices)
    return [name.rsplit("/", 1)[1].removesuffix(".co") if "/" in name else "ck" for name in found]


@pytest.mark.parametrize(
    ("spec", "options", "expected"),
    [
        ("gfx942", {}, ["fwd_hd128_bf16_rtna", "bwd_hd128_bf16_a32_rtna_psskddv"]),
        ("gfx942", {"seqlen_q": 128}, ["ck", "bwd_hd128_bf16_a32_rtna_psskddv"]),
        ("gfx942", {"seqlen_q": 16}, ["ck", "ck"]),
        ("gfx942", {"deterministic": True}, ["fwd_hd128_bf16_rtna", "ck"]),
        ("gfx942", {"dropout_p": 0.1}, ["ck", "ck"]),
        ("gfx942", {"dtype": "fp16", **CAUSAL}, ["ck", "bwd_hd128_fp16_causal_br_a32_psskddv"]),
        ("gfx942", {"hdim": 59}, ["ck", "bwd_hd64_bf16_a32_rtna_pssk"]),
        ("gfx942", {"hdim": 192, "hdim_v": 128}, ["fwd_hd192x128_bf16_rtna", "ck"]),
        ("gfx942,version=2025", {"hdim": 192, "hdim_v": 128}, ["ck", "ck"]),
        ("gfx942", {"window": (9, 0), **CAUSAL}, ["ck", "bwd_hd128_bf16_swa_a32_rtna_psskddv"]),
        ("gfx942", {"window": (70, 70), **CAUSAL}, ["fwd_hd128_bf16_rtna", "bwd_hd128_bf16_a32_rtna_psskddv"]),
        ("gfx942,atomic_bits=16", {}, ["fwd_hd128_bf16_rtna", "ck"]),
        ("gfx942,atomic_bits=16", {"seqlen_q": 64, "seqlen_k": 64}, ["ck", "bwd_hd128_bf16_a16_rtna"]),
        (
            "gfx942",
            {"seqlen_q": [3, 5], "seqlen_k": [4, 4]},
            ["fwd_hd128_bf16_rtna_group", "bwd_hd128_bf16_a32_rtna_pssk_group"],
        ),
        ("gfx950", {"deterministic": True}, ["fwd_hd128_bf16", "bwd_hd128_bf16_a16_psskddv"]),
        ("gfx950", {"seqlen_k": 257}, ["fwd_hd128_bf16", "bwd_hd128_bf16_a32_psskddv"]),
        ("gfx950", {"seqlen_k": 257, "deterministic": True}, ["fwd_hd128_bf16", "ck"]),
        ("gfx950", {"hdim": 64}, ["ck", "ck"]),
        ("gfx950", {"window": (9, 0), **CAUSAL}, ["ck", "ck"]),
        (
            "gfx950,version=2025,bf16_cast=truncate",
            {"window": (9, 0), **CAUSAL},
            ["ck", "bwd_hd128_bf16_swa_a32_rtne_psskddv"],
        ),
        ("gfx1201", {}, ["ck", "ck"]),
        ("gfx1250", {}, ["fmha_bf16_pertokenBf16_hd128_128x256", "ck"]),
    ],
)
def test_the_choice(spec, options, expected):
    assert names(f"aiter:{spec}", **options) == expected


def test_the_path_names_the_override_and_why_not_v3():
    problem = make_problem(hdim=111, seqlen_q=100, deterministic=True)
    forward, backward = dispatch("aiter:gfx950", problem, "both").values()
    assert "seqlen_q above 128" in forward.refused[0].reason
    assert "hdim_q is padded with zeros from 111 to 112" in forward.path
    assert any("16-bit atomics" in step for step in backward.path)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mask": "top_left"}, NoKernel, "bottom_right"),
        ({"softcap": 30.0}, NoKernel, "soft cap"),
        ({"window": (0, 0), **CAUSAL}, NoKernel, "raises an error"),
        ({"hdim": 64, "seqlen_k": 2000}, NotModelled, "mha_fwd_native_splitkv with 2 splits"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        resolve("aiter:gfx942", case_of("", **options).problem, "forward")


def test_each_half_keeps_its_own_rounding_in_the_resolved_spec():
    case = case_of("aiter:gfx942", seqlen_q=40)
    first = run(case)
    assert {"ck_bf16_cast": "truncate", "v3_bf16_cast": "nearest_away"}.items() <= first.kernel.spec.options.items()
    assert str(resolve(first.kernel.spec, case.problem, "both")) == str(first.kernel)
    forward = run(replace(case, pass_="forward", kernel="ck_tile:gfx942")).outputs
    backward = run(replace(case, pass_="backward", tensors=case.tensors | forward, kernel="aiter_v3:gfx942")).outputs
    for name, x in (forward | backward).items():
        assert_same_bits(first.outputs[name], x, name)


@pytest.mark.parametrize(("arch", "hdim"), [("gfx942", 59), ("gfx942", 125), ("gfx950", 111)])
def test_a_head_dim_is_padded_and_cut_again(arch, hdim):
    case = case_of(f"aiter:{arch}", hdim=hdim, heads=2, kv_heads=1)
    wider = {name: np.pad(x, [(0, 0)] * 3 + [(0, -hdim % 8)]) for name, x in case.tensors.items()}
    problem = replace(case.problem, hdim_q=hdim + -hdim % 8, hdim_v=hdim + -hdim % 8)
    got, expected = run(case).outputs, run(replace(case, problem=problem, tensors=wider)).outputs
    for name, x in expected.items():
        assert_same_bits(got[name], x[..., :hdim] if x.ndim == 4 else x, name)


def test_one_key_tile_on_gfx950_is_deterministic_with_16_bit_atomics():
    case = case_of("aiter:gfx950", deterministic=True)
    plain = replace(case, problem=replace(case.problem, deterministic=False), kernel="aiter_v3:gfx950,atomic_bits=16")
    got = run(case)
    assert_same_bits(got.outputs["dq"], run(plain).outputs["dq"])
    assert "dq_acc" not in got.outputs
    assert got.kernel.spec.options["atomic_bits"] == "16"


def test_a_right_side_that_reaches_seqlen_k_is_dropped_though_it_hides_keys():
    case = case_of("aiter:gfx942", "forward", seqlen_k=20, window=(-1, 20), **CAUSAL)
    assert np.isfinite(run(case).outputs["lse"]).all()
    assert np.isneginf(run(case, "float64").outputs["lse"][0, 0, 0])


@pytest.mark.parametrize("rows", [5, 130])
def test_no_keys(rows):
    outputs = run(case_of("aiter:gfx942,version=2025", "forward", seqlen_q=rows, seqlen_k=0)).outputs
    assert np.isposinf(outputs["lse"]).all()
    assert not outputs["o"].any()


@pytest.mark.parametrize("spec", ["aiter:gfx942", "aiter_v3:gfx942", "aiter_v3:gfx942,atomic_bits=16"])
def test_gradients_follow_inputs_with_heads_first(spec):
    """So an unpadded object, which takes the strides of q and k for all, is right."""
    case = case_of(spec, heads=2, seqlen_q=192, seqlen_k=192)
    got = run(replace(case, placement=Placement(dict.fromkeys(("q", "k", "v", "do"), Place((49152, 128, 24576, 1))))))
    assert "pssk" not in got.kernel.instances["backward"]
    assert not got.memory.faults
    for name, x in run(case).outputs.items():
        assert_same_bits(got.outputs[name], x, name)


def test_packed_k_and_v_send_an_unpadded_object_out_of_bounds():
    case = case_of("aiter:gfx942", batch=2, seqlen_q=192, seqlen_k=192)
    case = replace(case, placement=Placement(dict.fromkeys("kv", Place((49152, 256, 128, 1)))))
    assert {fault.kind for fault in run(case).memory.faults} == {"out_of_bounds_write", "unwritten"}
    assert not run(replace(case, kernel="aiter:gfx942,version=2025")).memory.faults


def test_a_new_release_is_one_row_whatever_its_name(monkeypatch):
    row = replace(releases.AITER_2026, name="v0.1.9", gfx942_hdim192_forward=False, ck=releases.AITER_2025.ck)
    monkeypatch.setitem(releases.RELEASES, row.name, row)
    problem = make_problem(seqlen_q=256, hdim=192, hdim_v=128)
    assert resolve("aiter:gfx942", problem, "forward").instances["forward"].endswith(".co")
    kernel = resolve("aiter:gfx942,version=v0.1.9", problem, "forward")
    assert kernel.passes["forward"].instance.release is row.ck
    assert kernel.spec.options["version"] == "v0.1.9"
