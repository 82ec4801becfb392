import hashlib

import ml_dtypes
import numpy as np
import pytest

from fmha_ref.mx import dequantise
from fmha_ref.problem import generate as module
from fmha_ref.problem.case import Case, infer_problem
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.tensors import head_of
from tests.support import assert_same_bits

KINDS = ("normal", "uniform", "integers", "peaked", "extreme")
PROBLEMS = {
    "bf16": make_problem(2, 4, 2, 33, 70, 40, 24, bias=True, sink_logits=True),
    "fp16": make_problem(None, 2, 1, [3, 0, 40], [5, 7, 0], 32, dtype="fp16", alibi=True),
    "fp8": make_problem(1, 2, 2, 17, 50, 64, dtype="fp8", bias=(1, 1)),
    "mxfp8": make_problem(None, 4, 2, [9, 20], [40, 70], 80, dtype="mxfp8", starts_k=(0, 48, 128)),
    "mxfp4": make_problem(2, 2, 2, 9, 45, 64, dtype="mxfp4"),
}
# Golden sets hold seeds in place of inputs: a change here breaks every one of them.
DIGESTS = {
    "bf16": "112861fbaf3f953b",
    "fp16": "9d0ce32ee7c046af",
    "fp8": "e62e2789a582169b",
    "mxfp8": "cc461a12af44bcb0",
    "mxfp4": "455664b404b0099e",
}


def digest(problem):
    state = hashlib.sha256()
    for kind in KINDS:
        for fp8 in ("ocp", "fnuz"):
            for name, x in generate(problem, "both", 7, kind, fp8).items():
                state.update(name.encode() + x.tobytes())
    return state.hexdigest()[:16]


@pytest.mark.parametrize("dtype", PROBLEMS)
def test_values_are_pinned(dtype):
    assert digest(PROBLEMS[dtype]) == DIGESTS[dtype]


def test_values_do_not_depend_on_the_chunk(monkeypatch):
    monkeypatch.setattr(module, "_CHUNK", 500)
    assert digest(PROBLEMS["mxfp8"]) == DIGESTS["mxfp8"]


def test_the_hash_is_splitmix64():
    expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
    assert module._split_mix(np.uint64(1234567), np.arange(0, 3)).tolist() == expected


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fp8", ["ocp", "fnuz"])
@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_inputs_are_finite_and_pose_the_problem(problem, kind, fp8):
    tensors = generate(problem, "both", 1, kind, fp8)
    Case(problem, "both", tensors)
    assert infer_problem(tensors) == problem
    assert all(np.isfinite(x.astype(np.float32)).all() for x in tensors.values())
    if problem.dtype == "fp8":
        assert tensors["q"].dtype == (ml_dtypes.float8_e4m3fnuz if fp8 == "fnuz" else ml_dtypes.float8_e4m3fn)


def test_each_tensor_and_seed_has_its_own_stream_in_every_pass():
    problem = make_problem()
    forward, backward = generate(problem, "forward", 1), generate(problem, "backward", 1)
    assert list(backward) == ["q", "k", "v", "do"]
    assert_same_bits(forward["q"], backward["q"])
    assert (forward["q"] != forward["k"]).mean() > 0.98
    assert (forward["q"] != generate(problem, "forward", 2)["q"]).mean() > 0.98


def test_distributions():
    problem = make_problem(heads=4, seqlen_q=1024, dtype="fp16")
    q = {kind: generate(problem, "forward", 0, kind)["q"].astype(np.float64) for kind in KINDS}
    assert [q["normal"].mean(), q["normal"].var(), (q["normal"] ** 4).mean()] == pytest.approx([0, 1, 3], abs=0.1)
    assert [q["uniform"].min(), q["uniform"].max(), q["uniform"].var()] == pytest.approx([-1, 1, 1 / 3], abs=0.01)
    assert np.unique(q["integers"]).tolist() == [-3, -2, -1, 0, 1, 2, 3]
    assert q["peaked"].std() == pytest.approx(4, abs=0.05)
    extreme = q["extreme"]
    assert np.signbit(extreme[extreme == 0]).any() and (extreme == 2.0**-24).any() and extreme.max() > 30


@pytest.mark.parametrize("dtype", ["mxfp8", "mxfp4"])
def test_scales_vary_by_block_and_belong_to_their_elements(dtype):
    problem = PROBLEMS[dtype]
    tensors = generate(problem, "forward", 3, "integers")
    for name in "qkv":
        assert len(np.unique(tensors[f"{name}_scale"].view(np.uint8))) == {"mxfp8": 9, "mxfp4": 2}[dtype]
        for sequence in problem.sequences:
            parts = [head_of(problem, n, tensors[n], sequence, problem.heads - 1) for n in (name, f"{name}_scale")]
            assert np.unique(dequantise(*parts, axis=int(name != "v"))).tolist() == [-3, -2, -1, 0, 1, 2, 3]


def test_defaults_follow_their_counterparts():
    problem = make_problem(heads=3, seqlen_q=[4, 0, 2], hdim=16, mask="top_left")
    assert (problem.kv_heads, problem.hdim_v, problem.softmax_scale, problem.window) == (3, 16, 0.25, (-1, 0))
    assert problem.starts_q == problem.starts_k == (0, 4, 4, 6)
    assert make_problem(seqlen_q=1, seqlen_k=[5, 6]).starts_q == (0, 1, 2)
    assert generate(make_problem(seqlen_k=0, dtype="mxfp8", bias=True), "forward", 0)["v"].size == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_problem(3, seqlen_q=[1, 2]), "lists 2 sequences, but the batch has 3"),
        (lambda: make_problem(seqlen_q=1.5), "whole number"),
        (lambda: make_problem(10**12), "batch is"),
        (lambda: make_problem(casual=True), "casual: no such option"),
        (lambda: generate(make_problem(), "forward", 0, "spiky"), "values is 'spiky'"),
        (lambda: generate(make_problem(), "forward", 0.5), "seed is 0.5"),
        (lambda: generate(make_problem(1024, 1024, seqlen_q=2**30), "forward", 0), "would take"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(BadInput, match=message):
        call()
