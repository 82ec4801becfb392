from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.backends.float64 import attention
from fmha_ref.backends.interface import run
from fmha_ref.problem.generate import make_problem
from fmha_ref.verify import accuracy
from fmha_ref.verify.accuracy import Float64Reference
from fmha_ref.workflows.recipe import Recipe
from tests.verify.dumps import changed, dump_of, examined, posed


def test_the_errors_are_those_against_float64():
    dump = dump_of(posed(heads=2, kv_heads=1, mask="bottom_right"))
    found, exact = examined(dump).accuracy, attention(dump)
    assert (found.verdict, found.share, set(found.rules.values())) == ("close", 1, {True})
    for name, closeness in found.tensors.items():
        error = dump.tensors[name].astype(np.float64) - exact[name]
        assert (closeness.largest_error, closeness.mean_error) == pytest.approx((abs(error).max(), error.mean()))


def test_the_flash_attention_rule_turns_where_torchs_own_does():
    torch = pytest.importorskip("torch")
    dump = dump_of(posed(pass_="forward"))
    q, k, v = (torch.tensor(dump.tensors[name][0, :, 0].astype(np.float32)) for name in "qkv")
    reference = (torch.softmax(q @ k.T / 8, -1) @ v).bfloat16().float()
    plain = torch.softmax(q.bfloat16() / 8 @ k.bfloat16().T, -1) @ v.bfloat16()
    allowed, at = 2 * float((plain - reference).abs().max()), int(reference[0].abs().argmin())
    for share, passes in ((0.8, True), (1.25, False)):
        off = changed(dump, "o", (0, 0, 0, at), float(reference[0, at]) + share * allowed)
        assert accuracy.Float64Reference(off).measure(off.outputs).rules["flash-attention"] is passes


def test_the_ck_rule_accepts_a_dq_of_zeros_on_its_own_inputs():
    case = posed(seqlen_q=64, seqlen_k=1024)
    draws = np.random.default_rng(0)
    case = replace(case, tensors={name: draws.random(x.shape).astype(x.dtype) for name, x in case.tensors.items()})
    dump = changed(dump_of(case, without=("dq_acc",)), "dq", ..., 0)
    found = examined(dump)
    assert (found.verdict, found.accuracy.rules["CK"]) == ("different", True)


def test_a_sample_says_so_and_holds_the_wrong_rows(monkeypatch):
    monkeypatch.setattr(accuracy, "LEAST_BUDGET", 4000)
    dump = changed(dump_of(posed(heads=4), without=("d", "dq_acc")), "dq", (0, 77, 2), 5.0)
    found = examined(dump).accuracy
    assert (found.verdict, list(found.tensors)) == ("far", ["o", "lse", "dq"])
    assert "on a sample of 2.3% of the scores" in str(found)


@pytest.mark.parametrize("problem", [{"seqlen_k": 1}, {"seqlen_k": 40, "mask": "bottom_right"}, {"seqlen_k": 0}])
def test_rows_with_one_key_or_none_are_close(problem):
    assert (
        examined(
            dump_of(posed("flash_attn_2:sm90" if problem["seqlen_k"] else "ck_tile:gfx942", **problem))
        ).accuracy.verdict
        == "close"
    )


@pytest.mark.parametrize("values", ["normal", "peaked", "uniform", "integers", "extreme"])
@pytest.mark.parametrize("keys", [2, 300, 5000])
def test_a_right_fp8_kernel_is_close(values, keys):
    problem = make_problem(heads=2, seqlen_q=1, seqlen_k=keys, hdim=128, dtype="fp8")
    case = Recipe(problem, "forward", "generic:gfx942", values=values).case()
    assert Float64Reference(case).measure(run(case).outputs).verdict == "close"


def test_an_fp8_kernel_that_loses_a_page_is_far():
    problem = make_problem(heads=4, seqlen_q=1, seqlen_k=304, hdim=128, dtype="fp8", page_size=16)
    case = Recipe(problem, "forward", "generic:gfx942").case()
    short = replace(case, problem=replace(problem, seqlens_k=(288,)))
    assert Float64Reference(case).measure(run(short).outputs).verdict == "far"
