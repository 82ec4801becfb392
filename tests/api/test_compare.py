"""`compare`, on the command line and in Python, and the rest of what a notebook needs."""

import numpy as np
import pytest

import fmha_ref
from fmha_ref.problem.generate import generate, make_problem
from tests.support import assert_same_bits, external

TRUNCATE = "ck_tile:gfx942,bf16_cast=truncate"
NEAREST = "ck_tile:gfx942,bf16_cast=nearest_even"
SHAPE = "--heads 2 --seqlen-q 70 --seqlen-k 90"


def inputs(**options):
    tensors = generate(make_problem(**{"heads": 2, "seqlen_q": 70, "seqlen_k": 90} | options), "forward", 0)
    return [tensors[name] for name in "qkv"]


def relative_l2(a, b):
    a, b = a.astype(np.float64), b.astype(np.float64)
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_the_figures_are_those_of_a_script():
    a, b = (fmha_ref.forward(*inputs(), kernel=kernel) for kernel in (TRUNCATE, NEAREST))
    exact = fmha_ref.forward(*inputs(), backend="float64").o
    o = fmha_ref.compare(a, b).tensors["o"]
    assert o.differing == np.count_nonzero(a.o != b.o) > 0
    figures = relative_l2(a.o, b.o), relative_l2(a.o, exact), relative_l2(b.o, exact)
    assert (o.relative_l2, o.a.relative_l2, o.b.relative_l2) == pytest.approx(figures)
    assert o.errors.by_head[0, 1] == pytest.approx(relative_l2(a.o[0, :, 1], b.o[0, :, 1]))
    assert fmha_ref.compare(a, kernel=TRUNCATE, against=NEAREST).tensors["o"].relative_l2 == o.relative_l2
    assert fmha_ref.compare(a, a)
    assert not fmha_ref.compare(a, b)


def test_what_a_truncating_cast_costs_on_real_activations(fmha):
    done = fmha(f"compare --kernel {TRUNCATE} --against {NEAREST} --json", external("real/smollm2_layer11_h100.pt"))
    dq = done.json["tensors"]["dq"]
    percents = [round(100 * each["relative_l2"], 1) for each in (dq, dq["a"], dq["b"])]
    assert (done.status, percents) == (1, [3.3, 3.0, 1.1])


def test_two_files_and_a_file_against_a_spec(fmha, tmp_path):
    a, b, other = (tmp_path / f"{name}.safetensors" for name in ("a", "b", "other"))
    for path, flags in {a: TRUNCATE, b: NEAREST, other: f"{NEAREST} --seed 1"}.items():
        assert fmha(f"run {SHAPE} --kernel {flags} -o", path).status == 0
    assert fmha("compare", a, a).status == 0
    assert fmha(f"compare --against {TRUNCATE}", a).status == 0
    files = fmha("compare --json", a, b)
    runs = fmha(f"compare {SHAPE} --kernel {TRUNCATE} --against {NEAREST} --json")
    assert (files.status, files.json["tensors"]) == (1, runs.json["tensors"])
    assert "different inputs (q, k, v, do)" in fmha("compare", a, other).err


def test_the_error_is_placed_by_head_and_row(tmp_path):
    fmha_ref.forward(*inputs(), kernel=NEAREST).save(tmp_path / "case.safetensors")
    broken = fmha_ref.load(tmp_path / "case.safetensors")
    broken.o = broken.o.copy()
    broken.o[0, 64:, 1] = np.nan
    text = str(fmha_ref.compare(broken, tmp_path / "case.safetensors", report=tmp_path / "page.html"))
    assert "1 of 2 differ, most in batch 0 head 1" in text
    assert "only rows  64-69" in text
    assert "The error of o by head and row" in (tmp_path / "page.html").read_text()


def test_equal_bits_differ_by_a_fault(fmha):
    done = fmha(f"compare {SHAPE} --kernel ck_tile:gfx942 --against ck_tile:gfx942,atomics=raw --heads 1 --json")
    assert done.status == 1
    assert not any(each["differing"] for each in done.json["tensors"].values())
    assert "out_of_bounds_write" in [each["kind"] for each in done.json["only_in_b"]]


@pytest.mark.parametrize(("arch", "dtype"), [("gfx950", "mxfp8"), ("gfx950", "fp8"), ("gfx942", "fp8")])
def test_what_quantising_costs(fmha, arch, dtype):
    done = fmha(f"compare {SHAPE} --hdim 128 --kernel ck_tile:{arch} --quantise {dtype} --json")
    o = done.json["tensors"]["o"]
    result = fmha_ref.forward(*inputs(hdim=128), kernel=f"ck_tile:{arch}", quantise=dtype)
    assert o["a"]["relative_l2"] == pytest.approx(result.error.total)
    assert o["b"]["relative_l2"] < 0.01 < o["a"]["relative_l2"] < 0.1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--kernel {NEAREST}", "give two dumps"),
        (f"--against {NEAREST}", "no kernel is named"),
        (f"--kernel {NEAREST} --against-backend float64 --against-ck-root .", "not for float64"),
        (f"--kernel {NEAREST} --quantise int8", "quantise is 'int8'"),
        (f"--kernel {NEAREST} --against-quantise fp8 --pass both", "forward only"),
    ],
)
def test_bad_flags(fmha, flags, words):
    done = fmha(f"compare {flags}")
    assert (done.status, words in done.err) == (2, True), done.err


@pytest.mark.parametrize(
    "flags", ["--mask bottom_right --window 20,3 --scale 0.3", "--seqlen-q 5,9 --starts-q 0,8,20 --alibi", "--bias"]
)
def test_a_loaded_file_runs_again(fmha, tmp_path, flags):
    path = tmp_path / "case.safetensors"
    assert fmha(f"run --kernel {NEAREST} --pass forward {flags} -o", path).status == 0
    x = fmha_ref.load(path)
    assert_same_bits(fmha_ref.forward(x.q, x.k, x.v, kernel=x.kernel, **x.options).o, x.o)
    assert fmha_ref.check(x)


def test_a_notebook_completes_names_and_shows_short_reprs():
    result = fmha_ref.forward(*inputs(hdim=96), kernel=NEAREST)
    assert {"o", "lse"} <= set(dir(result))
    assert len(repr(result.memory)) < 200
    choice = fmha_ref.dispatch("aiter_v3:gfx942", hdim=128, dtype="fp16")
    assert (choice["forward"].name, repr(choice["forward"])) == (None, "Choice(no kernel)")
    assert choice["backward"].name.startswith("fmha_v3_bwd/bwd_hd128_fp16")


def test_verify_says_that_its_stages_start_from_the_dump(fmha, tmp_path):
    path = tmp_path / "case.safetensors"
    fmha(f"run {SHAPE} --kernel {TRUNCATE} -o", path)
    assert "Each stage starts from the dump's own o, lse, d" in fmha(f"verify --kernel {NEAREST}", path).out


def test_verify_marks_a_sample_and_takes_none_with_yes(fmha, tmp_path):
    path = tmp_path / "case.safetensors"
    fmha(f"run --heads 4 --seqlen-q 512 --pass forward --kernel {NEAREST} -o", path)
    assert "(sample)  relative L2" in fmha("verify", path).out
    assert fmha("verify --yes --json", path).json["accuracy"]["share"] == 1
