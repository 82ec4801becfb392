"""AITER's compiled operators. Both sides are the model: this tests how a call is translated, and not the bits."""

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

import fmha_ref  # noqa: E402
from fmha_ref import mx  # noqa: E402
from fmha_ref.compat import aiter  # noqa: E402
from fmha_ref.compat.aiter.ops import OPERATORS  # noqa: E402
from fmha_ref.problem.arrays import converter_like, to_numpy  # noqa: E402

CAUSAL = {"dropout_p": 0.0, "softmax_scale": 0.1, "is_causal": True, "window_size_left": -1, "window_size_right": -1}
FORWARD = CAUSAL | {"return_softmax_lse": True, "return_dropout_randval": False}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("FMHA_REF_KERNEL", raising=False)
    torch.manual_seed(0)


def run(name, **arguments):
    return OPERATORS[name](name, arguments)


def qkv(*shape):
    return {name: torch.randn(shape, dtype=torch.bfloat16) for name in "qkv"}


def backward_of(inputs, **arguments):
    out, lse, _, _ = run("mha_fwd", **inputs, **FORWARD)
    return run("mha_bwd", **inputs, **CAUSAL, dout=out, out=out, softmax_lse=lse, deterministic=True, **arguments)


def test_each_forward_runs_its_own_family_whatever_flash_attn_func_would_take():
    inputs = qkv(1, 130, 1, 128)
    with aiter.modelling() as calls:
        on_ck = run("mha_fwd", **inputs, **FORWARD)[0]
        on_v3 = run("fmha_v3_fwd", **inputs, **FORWARD, how_v3_bf16_cvt=0)[0]
    assert [call.kernel.partition(":")[0] for call in calls] == ["ck_tile", "aiter_v3"]
    assert torch.equal(on_v3, aiter.flash_attn_func(**inputs, softmax_scale=0.1, causal=True, how_v3_bf16_cvt=0))
    assert not torch.equal(on_ck, on_v3)


@pytest.mark.parametrize("varlen", [False, True])
def test_cks_operators_give_the_bits_of_the_functions_that_call_them(varlen):
    inputs = qkv(50, 2, 32) if varlen else qkv(2, 25, 2, 32)
    starts = torch.tensor([0, 13, 50], dtype=torch.int32)
    if varlen:
        extra = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": 37, "max_seqlen_k": 37}
    else:
        extra = {"bias": torch.randn(25, 25, dtype=torch.bfloat16)}
    extra["dropout_p"] = 0.25
    prefix = "mha_varlen" if varlen else "mha"

    out, lse, drawn, state = run(f"{prefix}_fwd", **inputs, **FORWARD | extra | {"return_dropout_randval": True})
    do = torch.randn_like(out)
    dq = torch.empty_like(inputs["q"])
    saved = {"dout": do, "out": out, "softmax_lse": lse, "rng_state": state}
    grads = run(f"{prefix}_bwd", **inputs, **CAUSAL | extra, **saved, deterministic=True, dq=dq)

    leaves = [x.requires_grad_() for x in inputs.values()]
    function = aiter.flash_attn_varlen_func if varlen else aiter.flash_attn_func
    options = {"softmax_scale": 0.1, "causal": True, "deterministic": True, "return_lse": True}
    with aiter.modelling(rng_state=tuple(state.tolist())):
        expected = function(*leaves, **extra, **options, return_attn_probs=True)
    expected += torch.autograd.grad(expected[0], leaves, do)
    assert grads[0] is dq
    for got, wanted in zip((out, lse, drawn, *grads[:3]), expected, strict=True):
        assert torch.equal(got, wanted)


def test_the_backward_fills_the_gradients_of_the_sink_and_the_bias():
    inputs = qkv(2, 25, 2, 32) | {"bias": torch.randn(25, 25, dtype=torch.bfloat16)}
    sink = torch.tensor([[1.0, 2.0], [1.0, 2.0]])
    d_sink = torch.zeros(2)
    dbias = torch.zeros_like(inputs["bias"])
    softmax_d = backward_of(inputs, sink=sink, d_sink=d_sink, dbias=dbias)[3]
    lse = run("mha_fwd", **inputs, **FORWARD)[1]
    torch.testing.assert_close(d_sink, -((sink[..., None] - lse).exp() * softmax_d).sum((0, 2)), rtol=1e-4, atol=0)
    assert (bool(dbias.tril().any()), bool(dbias.triu(1).any())) == (True, False)


def mxfp8_arguments(guard):
    """The operator's arguments, and the same scales in logical order."""
    inputs = {name: torch.randn(1, 2, 128, 128).to(torch.float8_e4m3fn).transpose(1, 2) for name in "qkv"}
    shapes = {"q_scale": (1, 128, 2, 4), "k_scale": (1, 128, 2, 4), "v_scale": (1, 4, 2, 128)}
    logical = {name: torch.randint(125, 128, shape).byte().view(torch.float8_e8m0fnu) for name, shape in shapes.items()}
    to_torch = converter_like(inputs["q"])
    flat = {name: to_torch(mx.to_device("aiter_v3", name, to_numpy(name, x), guard)) for name, x in logical.items()}
    outputs = {"out": torch.zeros(1, 2, 128, 128, dtype=torch.bfloat16).transpose(1, 2), "lse": torch.zeros(1, 2, 128)}
    return inputs | flat | outputs | {"softmax_scale": 0.1, "is_causal": False, "return_lse": True}, logical


def test_the_mxfp8_forward_reads_scales_in_the_kernels_order():
    given, logical = mxfp8_arguments(guard=True)
    with aiter.modelling("gfx1250"):
        run("fmha_fwd_mxfp8_asm", **given)
    expected = fmha_ref.forward(*(given[x] for x in "qkv"), kernel="aiter_v3:gfx1250", softmax_scale=0.1, **logical)
    assert torch.equal(given["out"], expected.o)
    assert torch.equal(given["lse"], expected.lse)


@pytest.mark.parametrize("guard", [False, True])
def test_the_mxfp8_forward_strays_unless_the_scales_of_k_have_room_for_its_prefetch(guard):
    with aiter.modelling("gfx1250") as calls:
        run("fmha_fwd_mxfp8_asm", **mxfp8_arguments(guard)[0])
    assert ("out_of_bounds_read: k_scale" in str(calls[0].memory)) == (not guard)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: run("fmha_v3_varlen_fwd", **x, **FORWARD, block_table=torch.zeros(1)), "with block_table"),
        (lambda x: run("mha_fwd", **x, **FORWARD, cu_seqlens_kv=torch.zeros(3)), "with cu_seqlens_kv"),
        (lambda x: run("mha_fwd", **qkv(1, 9, 1, 20), **FORWARD), "multiple of 8"),
        (lambda x: run("mha_fwd", **x, **FORWARD, out=torch.zeros(3)), "out is torch.float32"),
        (lambda x: backward_of(x, sink=torch.tensor([[1.0], [2.0]])), "differs between batch entries"),
        (lambda x: backward_of(x, sink=torch.ones(2, 1), d_sink=torch.ones(1)), "starts as zeros"),
        (lambda x: backward_of(x, sink=torch.ones(1)), r"it must be torch.float32 \[2, 1\]"),
        (lambda x: backward_of(x, d_sink=torch.zeros(1)), "d_sink needs sink"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(call, message):
    with pytest.raises(fmha_ref.FmhaError, match=message):
        call(qkv(2, 9, 1, 32))
