import numpy as np
import pytest
from hypothesis import find, given, settings

import fmha_ref
from fmha_ref.testing.strategies import Example, examples, problems
from tests.support import assert_same_bits

SEARCH = settings(max_examples=500)


@pytest.mark.parametrize(
    ("fails", "smallest"),
    [
        (lambda p: p.max_seqlen_k > 70 and p.max_seqlen_k % 32, {"seqlen_q": 1, "seqlen_k": 71}),
        (lambda p: p.group > 1 and p.max_seqlen_q > 16, {"heads": 2, "kv_heads": 1, "seqlen_q": 17, "seqlen_k": 1}),
    ],
)
def test_a_failure_shrinks_to_the_smallest_shape(fails, smallest):
    assert find(examples(), lambda e: fails(e.problem), settings=SEARCH) == Example.of(hdim=32, **smallest)


def test_empty_sequences_windows_and_tile_edges_are_drawn():
    assert find(problems(), lambda p: 0 in p.seqlens_k, settings=SEARCH).batch == 2
    assert find(problems(), lambda p: p.windowed, settings=SEARCH).window == (0, 0)
    assert find(problems(), lambda p: p.max_seqlen_q % 128 == 0, settings=SEARCH).max_seqlen_q == 128


@given(problems(max_seqlen=9, varlen=False, windows=False, dtypes=["fp16"]))
def test_limits_hold(problem):
    assert 1 <= min(problem.seqlens_q + problem.seqlens_k) <= max(problem.seqlens_q + problem.seqlens_k) <= 9
    assert (problem.features, problem.dtype) == (frozenset(), "fp16")


@given(examples(max_seqlen=70, hdims=[64], dtypes=["bf16"]))
def test_an_example_runs_whatever_its_strides_and_its_repr_makes_it_again(example):
    assert eval(repr(example)) == example
    strided = example.q, example.k, example.v
    results = [
        fmha_ref.forward(*arrays, kernel="ck_tile:gfx942", **example.options)
        for arrays in (strided, [np.ascontiguousarray(x) for x in strided])
    ]
    assert_same_bits(results[0].o, results[1].o)
    assert example.do.shape == results[0].o.shape


@given(examples(max_seqlen=40, hdims=[32], page_sizes=[1, 16]))
def test_a_paged_example_runs_whatever_its_strides(example):
    assert eval(repr(example)) == example
    result = fmha_ref.forward(example.q, example.k, example.v, kernel="generic:gfx942", **example.options)
    plain = Example(example.problem, example.values, "bshd", example.seed)
    assert_same_bits(result.o, fmha_ref.forward(plain.q, plain.k, plain.v, kernel="generic:gfx942", **plain.options).o)


@pytest.mark.parametrize(
    ("layout", "strides"),
    [("bhsd", (120, 8, 40, 1)), ("sbhd", (24, 48, 8, 1)), ("padded", (240, 48, 16, 1))],
)
def test_layouts(layout, strides):
    q = Example.of(batch=2, seqlen_q=5, heads=3, hdim=8, layout=layout).q
    assert tuple(stride // 2 for stride in q.strides) == strides


@pytest.mark.parametrize(("given", "message"), [({"softcap": 30.0}, "no softcap"), ({"layout": "bsdh"}, "no layout")])
def test_an_example_refuses_what_it_would_lose(given, message):
    with pytest.raises(fmha_ref.BadInput, match=message):
        Example.of(**given)
