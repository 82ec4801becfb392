"""Blocks, threads and shared bytes change no result."""

from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import fmha_ref
from fmha_ref.arith.blas_threads import one_blas_thread
from fmha_ref.backends import exact_heads, float64, group_sums
from fmha_ref.backends.interface import Settings, run
from fmha_ref.problem import blocks, generate, head_batch
from fmha_ref.problem.head_sums import sum_in_lanes
from fmha_ref.problem.tensors import ELEMENT_TYPES
from fmha_ref.verify import products
from fmha_ref.verify.accuracy import Float64Reference
from fmha_ref.verify.steps import verify_case
from fmha_ref.workflows.recipe import Recipe
from tests.support import words
from tests.verify.dumps import CK, changed, dump_of, posed

SHAPES = [
    (CK, {"batch": 3, "heads": 4, "kv_heads": 2, "seqlen_q": 20, "seqlen_k": 300, "bias": (1, 1)}),
    (CK, {"heads": 2, "seqlen_q": [20, 0, 7, 20], "seqlen_k": [30, 4, 0, 30], "mask": "bottom_right"}),
    ("aiter_v3:gfx942", {"batch": 2, "heads": 6, "kv_heads": 1, "seqlen_q": 70, "seqlen_k": 90, "hdim": 128}),
]


def use_small_blocks(monkeypatch):
    for module in (blocks, head_batch):
        monkeypatch.setattr(module, "BLOCK_ELEMENTS", 700)
    for module in (float64, exact_heads):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 11)
        monkeypatch.setattr(module, "KEYS_AT_ONCE", 13)
    monkeypatch.setattr(float64, "_BATCH_ELEMENTS", 1)
    monkeypatch.setattr(generate, "_CHUNK", 500)
    monkeypatch.setattr(products, "_TILES_AT_ONCE", 1)


def same_bits(a, b):
    return a.keys() == b.keys() and all(np.array_equal(words(a[name]), words(b[name])) for name in a)


@pytest.mark.parametrize("shape", [(), (5000,), (3, 0, 900), (3, 5, 7, 64), (2, 3, 900), (40, 40)])
def test_blocks_cover_an_array_once_and_in_order(monkeypatch, shape):
    use_small_blocks(monkeypatch)
    x = np.arange(np.prod(shape)).reshape(shape)
    found = blocks.array_blocks(shape)
    assert np.array_equal(np.concatenate([x[block].ravel() for block in found]), x.ravel())
    if x.size:
        last = tuple(n - 1 for n in x[found[-1]].shape)
        assert x[blocks.index_in_array(found[-1], last)] == x.size - 1


@pytest.mark.parametrize("dtype", [np.float32, *ELEMENT_TYPES["bf16"], *ELEMENT_TYPES["fp16"], *ELEMENT_TYPES["fp8"]])
def test_the_largest_magnitude_has_no_sign_and_keeps_a_nan(monkeypatch, dtype):
    use_small_blocks(monkeypatch)
    x = np.ones((9, 300), dtype)
    x[7, 5] = -3
    assert blocks.largest_magnitude(x) == 3
    x[4, 0] = np.nan
    assert np.isnan(blocks.largest_magnitude(x))


@pytest.mark.parametrize(("spec", "shape"), SHAPES)
def test_the_inputs_and_the_model(monkeypatch, spec, shape):
    recipe = Recipe(generate.make_problem(**shape), "both", spec)
    whole = run(recipe.case(), settings=Settings(threads=1))
    use_small_blocks(monkeypatch)
    in_blocks = run(recipe.case(threads=3), settings=Settings(threads=3))
    assert same_bits(in_blocks.case.tensors, whole.case.tensors)
    assert same_bits(in_blocks.outputs, whole.outputs)


@pytest.mark.parametrize(("spec", "shape"), SHAPES)
def test_float64_attention_and_its_verdict(monkeypatch, spec, shape):
    dump = dump_of(posed(spec, **shape))
    exact = float64.attention(dump)
    accuracy = Float64Reference(dump).measure(dump.outputs)
    use_small_blocks(monkeypatch)
    on_threads = float64.attention(dump, threads=3)
    assert same_bits(on_threads, float64.attention(dump))
    for name, x in exact.items():
        np.testing.assert_allclose(on_threads[name], x, rtol=0, atol=1e-12)
    found = Float64Reference(dump, threads=3).measure(dump.outputs)
    assert found.table() == accuracy.table()
    for name, closeness in accuracy.tensors.items():
        assert found.tensors[name].errors.by_head == pytest.approx(closeness.errors.by_head)


@pytest.mark.parametrize("name", ["o", "dk", "dq_acc"])
def test_the_report_of_a_failure(monkeypatch, name):
    good = dump_of(posed(batch=2, heads=2, seqlen_q=40, seqlen_k=400), f"{CK},atomic_order=descending")
    dump = changed(good, name, np.s_[1, 30:33, 1], good.tensors[name][1, 30:33, 1] + good.tensors["v"][1, 0, 1])
    whole = verify_case(dump, Settings(threads=1))
    report = str(whole)
    assert "[batch 1, row 30, head 1, column 0]" in report
    use_small_blocks(monkeypatch)
    found = verify_case(dump, Settings(threads=3))
    assert str(found) == report
    assert np.array_equal(found.tensors[name].wrong, whole.tensors[name].wrong)


def test_a_stray_write_never_reaches_the_callers_arrays():
    case = posed("ck_tile:gfx1100,atomics=raw", seqlen_q=20, seqlen_k=20)
    placement = case.placement.parse({"k": {"after": "dq_acc"}, "fill": 255})
    case = replace(case, placement=placement)
    case.tensors["k"][...] = -0.0  # which the +0 of a stray add would change
    before = {name: x.copy() for name, x in case.tensors.items()}
    assert any("k, at its byte" in str(fault) for fault in run(case).memory.faults)
    assert same_bits(case.tensors, before)


def test_a_result_keeps_its_own_copy_in_blocks(monkeypatch, tmp_path):
    use_small_blocks(monkeypatch)
    inputs = posed(pass_="forward", heads=2).inputs
    result = fmha_ref.forward(**inputs, kernel=CK, threads=3)
    before = {name: x.copy() for name, x in (inputs | result.tensors).items()}
    for x in (inputs | result.tensors).values():
        x[...] = 0
    result.save(tmp_path / "case.safetensors")
    assert same_bits(fmha_ref.load(tmp_path / "case.safetensors").tensors, before)


def test_blas_gets_its_threads_back():
    def counts():
        return {each["num_threads"] for each in threadpool_info() if "numpy" in each["filepath"]}

    with threadpool_limits(3, user_api="blas"):
        before = counts()
        with one_blas_thread():
            with one_blas_thread():
                assert counts() <= {1}
            assert counts() <= {1}
        assert counts() == before


@pytest.mark.parametrize("spec", [f"{CK},atomic_order=descending", "flash_attn_2:sm90"])
def test_a_group_that_is_summed_head_by_head(monkeypatch, spec):
    case = posed(spec, batch=2, heads=12, kv_heads=2, seqlen_q=20, seqlen_k=300)
    at_once = run(case)
    use_small_blocks(monkeypatch)
    monkeypatch.setattr(group_sums, "_LARGE_HEAD", 1)
    groups = []
    monkeypatch.setattr(group_sums, "sum_in_lanes", lambda *given: groups.append(given) or sum_in_lanes(*given))
    by_head = run(case)
    assert len(groups) == 4
    assert same_bits(by_head.outputs, at_once.outputs)
    assert by_head.memory == at_once.memory
    assert verify_case(at_once.to_case()).verdict == "identical"
