import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from fmha_ref.arith.from_float64 import round_once
from fmha_ref.arith.philox import dropout_bytes
from fmha_ref.backends import exact_heads, float64
from fmha_ref.files.case_file import read_case
from fmha_ref.problem.case import Case
from fmha_ref.problem.generate import generate, make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.selection import Selection
from fmha_ref.workflows.recipe import Recipe
from tests.support import GOLDEN, external

GROUP = {"batch": None, "seqlen_q": [20, 0, 7, 33], "seqlen_k": [40, 5, 0, 21]}
GAPS = GROUP | {"starts_q": (0, 24, 26, 40, 80), "starts_k": (0, 41, 50, 50, 75)}
DROPOUT = {"dropout_p": 0.2, "dropout_seed": 2**63 + 1, "dropout_offset": 12}
OPTIONS = {
    "plain": {},
    "unequal_hdims": {"hdim_v": 24, "dtype": "fp16", "softmax_scale": -0.3},
    "top_left": {"mask": "top_left"},
    "rows_without_keys": {"mask": "bottom_right", "seqlen_q": 70},
    "window": {"mask": "bottom_right", "window": (9, 3)},
    "left_window": {"mask": "top_left", "window": (4, -1), "seqlen_q": 70},
    "sink_tokens": {"mask": "bottom_right", "window": (5, 0), "sink_tokens": 3},
    "sink_logits": {"sink_logits": True, "mask": "bottom_right", "seqlen_q": 70},
    "softcap": {"softcap": 1.5},
    "bias": {"bias": True, "mask": "top_left"},
    "broadcast_bias": {"bias": (1, 1)},
    "alibi": {"alibi": True},
    "alibi_window": {"alibi": (1,), "mask": "top_left", "window": (8, 8)},
    "alibi_causal": {"alibi": True, "mask": "bottom_right"},
    "dropout": DROPOUT | {"mask": "bottom_right", "window": (20, 0)},
    "group": GROUP | {"mask": "bottom_right", "bias": True},
    "gaps": GAPS | DROPOUT | {"alibi": True, "sink_logits": True},
    "fp8": {"dtype": "fp8"},
    "mxfp8": GAPS | {"dtype": "mxfp8"},
    "mxfp4": {"dtype": "mxfp4"},
}


def make_case(pass_="both", **options):
    problem = make_problem(
        **{"batch": 2, "heads": 4, "kv_heads": 2, "seqlen_q": 37, "seqlen_k": 50, "hdim": 40} | options
    )
    return Case(problem, pass_, generate(problem, pass_, 5))


def by_autograd(case, torch):
    """Whole score matrices, indexed without the package's helpers."""
    problem = case.problem
    t = {name: torch.tensor(x.astype(np.float64)) for name, x in case.inputs.items()}
    for name in "qkv":
        t[name] = t[name] * t.get(f"{name}_descale", 1)
        if name != "v" and f"{name}_scale" in t:
            t[name] = t[name] * t[f"{name}_scale"].repeat_interleave(32, -1)[..., : problem.hdim_q]
    block = 0
    for b, _, sk, _, k0 in problem.sequences if "v_scale" in t else ():
        v, scales = (t["v"], t["v_scale"][block:]) if problem.varlen else (t["v"][b], t["v_scale"][b])
        v[k0 : k0 + sk] *= scales.repeat_interleave(32, 0)[:sk]
        block += -(-sk // 32)
    leaves = {name: t[name].requires_grad_() for name in ("q", "k", "v", "bias", "sink") if name in t}
    o = torch.zeros_like(t["do"])
    lse = torch.zeros(o.shape[:-1], dtype=torch.float64)
    for b, sq, sk, q0, k0 in problem.sequences:
        batch = () if problem.varlen else (b,)
        rows, keys = (*batch, slice(q0, q0 + sq)), (*batch, slice(k0, k0 + sk))
        k, v = (t[name][keys].repeat_interleave(problem.group, 1) for name in "kv")
        s = torch.einsum("ihd,jhd->hij", t["q"][rows], k) * problem.softmax_scale
        j = torch.arange(sk)
        ahead = j - torch.arange(sq)[:, None] - (0 if problem.mask == "top_left" else sk - sq)
        if problem.softcap:
            s = problem.softcap * torch.tanh(s / problem.softcap)
        if problem.bias:
            s = s + (t["bias"] if problem.varlen else t["bias"][b % len(t["bias"])])[:, q0 : q0 + sq, :sk]
        if problem.alibi:
            slopes = t["alibi_slopes"][b % len(t["alibi_slopes"]), :, None, None]
            s = s + slopes * (j if problem.causal else -ahead.abs())
        left, right = (side if side >= 0 else 999 for side in problem.window)
        s = s.masked_fill((ahead > right) | ((-ahead > left) & (j >= problem.sink_tokens)), -torch.inf)
        sink = t.get("sink", torch.full((problem.heads,), -1e300, dtype=torch.float64))
        s = torch.cat([s, sink[:, None, None].expand(-1, sq, 1)], -1)
        p = s.softmax(-1)[..., :-1]
        if problem.dropout_p:
            drawn = [dropout_bytes(2**63 + 1, 12, b * problem.heads + h, 0, sq, 0, sk).T for h in range(problem.heads)]
            p = p * torch.tensor(np.array(drawn) <= 204) / (1 - problem.dropout_p)
        o[rows], lse[rows] = torch.einsum("hij,jhd->ihd", p, v), s.logsumexp(-1).T
    gradients = torch.autograd.grad(o, list(leaves.values()), t["do"])
    outputs = {"o": o, "lse": lse.masked_fill(lse < -1e299, -torch.inf).mT, "d": (o * t["do"]).sum(-1).mT}
    outputs["d"] = outputs["d"] * (1 - problem.dropout_p)
    outputs |= {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: x.detach().numpy() for name, x in outputs.items()}


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (float64, exact_heads):
        monkeypatch.setattr(module, "ROWS_AT_ONCE", 11)
        monkeypatch.setattr(module, "KEYS_AT_ONCE", 13)


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_equals_autograd(options, small_blocks):
    case = make_case(**options)
    got, expected = float64.attention(case), by_autograd(case, pytest.importorskip("torch"))
    assert got.keys() == expected.keys()
    for name, x in got.items():
        np.testing.assert_allclose(x, expected[name], rtol=1e-11, atol=1e-11, err_msg=name, strict=True)


@pytest.mark.parametrize(("folder", "limit"), [("ck-gfx942-features", 0.005), ("mx", 0.03)])
def test_shares_every_convention_with_recorded_kernels(folder, limit):
    paths = sorted((GOLDEN / folder).glob("*.safetensors")) or sorted(external(folder).glob("*.safetensors"))
    assert paths
    for path in paths:
        case = read_case(path)
        for name, exact in float64.attention(case).items():
            if name in case.outputs:
                finite = np.isfinite(exact)
                error = np.linalg.norm(case.outputs[name].astype(np.float64)[finite] - exact[finite])
                assert error < (1e-5 if name == "lse" else limit) * np.linalg.norm(exact[finite]), (path.name, name)


def test_equal_scores_average_the_visible_values():
    case = make_case("forward", batch=1, heads=1, kv_heads=1, seqlen_q=4, seqlen_k=3, mask="bottom_right")
    case.tensors["q"][:] = 0
    got, v = float64.attention(case), case.tensors["v"][0, :, 0].astype(np.float64)
    assert list(got) == ["o", "lse"]
    np.testing.assert_allclose(got["lse"][0, 0], [-np.inf, 0, np.log(2), np.log(3)])
    np.testing.assert_allclose(got["o"][0, :, 0], [0 * v[0], v[0], v[:2].mean(0), v.mean(0)], atol=1e-15)


def test_a_backward_does_not_read_the_given_o_and_lse():
    case = make_case()
    expected = float64.attention(case)
    wrong = {"o": case.tensors["do"], "lse": np.zeros(expected["lse"].shape, np.float32)}
    got = float64.attention(replace(case, pass_="backward", tensors=case.tensors | wrong))
    np.testing.assert_equal(got, expected)


@pytest.mark.parametrize("pass_", ["forward", "both"])
@pytest.mark.parametrize("options", [OPTIONS[name] for name in ("plain", "dropout", "gaps")])
def test_a_selection_gives_the_same_values_where_it_covers(options, pass_, small_blocks):
    case, selection, steps = make_case(pass_, **options), Selection((0,), (2, 3), (1, 18, 19)), []
    whole = float64.attention(case)
    part = float64.attention(replace(case, selection=selection), steps.append)
    assert steps == pytest.approx(np.arange(1, len(steps) + 1) / len(steps)) and len(steps) >= 2
    for name in part.keys() - {"dsink"}:
        covered = np.broadcast_to(selection.covered(case.problem, name, part[name].shape), part[name].shape)
        assert covered.any() and not part[name].all()
        np.testing.assert_array_equal(part[name][covered], whole[name][covered], err_msg=name)


def test_short_sequences_are_skipped():
    got = float64.attention(make_case("forward", **GROUP, min_seqlen_q=20))
    assert not got["o"][:27].any() and not got["lse"][:, :27].any() and got["o"][27:].all()


def test_memory_does_not_hold_all_scores():
    case = make_case(batch=1, heads=1, kv_heads=1, seqlen_q=4096, seqlen_k=2048, hdim=8)
    tracemalloc.start()
    float64.attention(case)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4096 * 2048 * 8 / 2


def test_a_seeded_backward_does_not_depend_on_the_last_bits_of_blas():
    """With equal keys O is the mean of V, which is exact here, and often a tie."""
    problem = make_problem(heads=2, seqlen_q=9, seqlen_k=12)
    tensors = Recipe(problem, "backward", placement=Placement({"k": Place((128, 0, 64, 1))})).case().tensors
    mean = tensors["v"].astype(np.float64).sum(axis=1, keepdims=True) / 12
    assert (tensors["o"] == round_once(mean, tensors["o"].dtype)).all()
