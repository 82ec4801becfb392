"""The drop-ins for flash_attn and aiter.

Where bits are compared, both sides are the model: this tests how a call is translated, and not the bits.
"""

import inspect
import math

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

import fmha_ref  # noqa: E402
from fmha_ref.compat import aiter, flash_attn  # noqa: E402
from fmha_ref.compat.flash_attn import modelling  # noqa: E402

FA_REST = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    flash_attn.flash_attn_func: f"q, k, v, {FA_REST}",
    flash_attn.flash_attn_kvpacked_func: f"q, kv, {FA_REST}",
    flash_attn.flash_attn_qkvpacked_func: f"qkv, {FA_REST}",
    flash_attn.flash_attn_varlen_func: f"q, k, v, {LENGTHS}, {FA_REST}, block_table=None",
    flash_attn.flash_attn_varlen_kvpacked_func: f"q, kv, {LENGTHS}, {FA_REST}",
    flash_attn.flash_attn_varlen_qkvpacked_func: f"qkv, cu_seqlens, max_seqlen, {FA_REST}",
    flash_attn.flash_attn_with_kvcache: (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    aiter.mha_batch_prefill_func: (
        "q, k, v, cu_seqlens_q, kv_indptr, kv_page_indices, max_seqlen_q, max_seqlen_k, dropout_p=0.0, "
        "softmax_scale=None, logits_soft_cap=0.0, causal=False, window_size=(-1, -1), alibi_slopes=None, "
        "deterministic=False, return_lse=False, return_attn_probs=False, out=None, kv_last_page_lens=None, "
        "block_table=None, seqlen_k=None, q_descale=None, k_descale=None, v_descale=None, kv_block_descale=None, "
        "sink_ptr=None, sink_size=0"
    ),
    aiter.flash_attn_func: (
        "q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1, 0), bias=None, "
        "alibi_slopes=None, deterministic=True, return_lse=False, return_attn_probs=False, how_v3_bf16_cvt=1, "
        "cu_seqlens_q=None, cu_seqlens_kv=None, sink_ptr=None, num_splits=0"
    ),
    aiter.flash_attn_varlen_func: (
        f"q, k, v, {LENGTHS}, min_seqlen_q=0, dropout_p=0.0, softmax_scale=None, logits_soft_cap=0.0, causal=False, "
        "window_size=(-1, -1, 0), bias=None, alibi_slopes=None, deterministic=False, return_lse=False, "
        "return_attn_probs=False, how_v3_bf16_cvt=1, block_table=None, out=None, cu_seqlens_q_padded=None, "
        "cu_seqlens_k_padded=None, sink_ptr=None"
    ),
    aiter.flash_attn_fp8_pertensor_func: (
        "q, k, v, q_descale, k_descale, v_descale, causal=False, window_size=(-1, -1, 0), softmax_scale=None, "
        "sink_ptr=None"
    ),
    aiter.flash_attn_varlen_fp8_pertensor_func: (
        f"q, k, v, q_descale, k_descale, v_descale, {LENGTHS}, min_seqlen_q=0, logits_soft_cap=0.0, causal=False, "
        "window_size=(-1, -1, 0), softmax_scale=None, sink_ptr=None"
    ),
}


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("FMHA_REF_KERNEL", raising=False)
    torch.manual_seed(0)


def leaves(*shapes):
    return [torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]


def qkv(rows=40, keys=70, hdim=64, heads=2, kv_heads=2):
    return leaves((2, rows, heads, hdim), *[(2, keys, kv_heads, hdim)] * 2)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32)


def same(a, b):
    return a.shape == b.shape and torch.equal(*(x.detach().contiguous().view(torch.uint8) for x in (a, b)))


def plain(q, k, v, added=0.0, keep=1.0):
    """Attention as defined, in float32."""
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k) / math.sqrt(q.shape[-1]) + added
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1) * keep, v)


def assert_close_with_gradients(out, expected, inputs):
    do = torch.randn_like(out)
    pairs = zip(*((y, *torch.autograd.grad(y, inputs, do.to(y.dtype))) for y in (out, expected)), strict=True)
    for got, wanted in pairs:
        assert (got - wanted).abs().max() < 0.03 * wanted.abs().max()


@pytest.mark.parametrize("function", SIGNATURES, ids=lambda f: f"{f.__module__[16:]}.{f.__name__}")
def test_signatures_are_upstreams(function):
    parameters = inspect.signature(function).parameters.values()
    assert ", ".join(str(p.replace(annotation=p.empty)) for p in parameters) == SIGNATURES[function]


def test_flash_attn_pads_and_rounds_as_its_build():
    inputs = qkv(hdim=59, kv_heads=1)
    out = flash_attn.flash_attn_func(*inputs, causal=True)
    grads = torch.autograd.grad(out, inputs, do := torch.randn_like(out))
    q, k, v, do = (torch.nn.functional.pad(x, (0, 5)) for x in (*inputs, do))
    options = {"kernel": "ck_tile:gfx942,version=flash-attn-2.8.3", "causal": True, "softmax_scale": 59**-0.5}
    forward = fmha_ref.forward(q, k, v, **options)
    backward = fmha_ref.backward(do, q, k, v, forward.o, forward.lse, **options)
    for got, expected in zip((out, *grads), (forward.o, backward.dq, backward.dk, backward.dv), strict=True):
        assert same(got, expected[..., :59])
    assert not same(out, fmha_ref.forward(q, k, v, **options | {"kernel": "ck_tile:gfx942"}).o[..., :59])


@pytest.mark.parametrize("varlen", [False, True])
def test_packed_forms_equal_the_plain_one(varlen):
    (packed,) = leaves((50, 3, 2, 32) if varlen else (2, 25, 3, 2, 32))
    side, name = ((starts(0, 13, 50), 37), "flash_attn_varlen_") if varlen else ((), "flash_attn_")
    (q, k, v), both = packed.unbind(-3), [x for x in side for _ in "qk"]
    outs = [
        getattr(flash_attn, f"{name}func")(q, k, v, *both, causal=True),
        getattr(flash_attn, f"{name}kvpacked_func")(q, packed[..., 1:, :, :], *both, causal=True),
        getattr(flash_attn, f"{name}qkvpacked_func")(packed, *side, causal=True),
    ]
    do = torch.randn_like(q)
    grads = [torch.autograd.grad(out, packed, do)[0] for out in outs]
    assert all(same(out, outs[0]) for out in outs)
    assert all(torch.equal(grad, grads[0]) and grad.any() for grad in grads)


def test_the_dropout_bytes_are_those_that_both_passes_use():
    inputs = qkv()
    out, _, drawn = flash_attn.flash_attn_func(*inputs, 0.25, return_attn_probs=True)
    assert (drawn.dtype, drawn.shape) == (torch.uint8, (2, 2, 40, 70))
    assert_close_with_gradients(out, plain(*inputs, keep=(drawn <= 191) / 0.75), inputs)


def test_group_mode_returns_each_sequences_bytes():
    q, k, v = leaves((30, 2, 64), (50, 2, 64), (50, 2, 64))
    lengths = starts(0, 10, 10, 30), starts(0, 20, 25, 50), 20, 25
    with flash_attn.modelling("gfx942,version=flash-attn-main"):  # 2.8.3 strays on a sequence without queries
        out, lse, drawn = flash_attn.flash_attn_varlen_func(q, k, v, *lengths, 0.25, return_attn_probs=True)
    assert (lse.shape, drawn.shape) == ((2, 30), (2, 30, 25))
    last = plain(q[None, 10:], k[None, 25:], v[None, 25:], keep=(drawn[:, 10:] <= 191) / 0.75)
    assert_close_with_gradients(out[None, 10:], last, (q, k, v))


def test_dropout_follows_torchs_seed_or_a_given_state():
    inputs, outs = qkv(), []
    for _ in range(2):
        torch.manual_seed(3)
        outs += [flash_attn.flash_attn_func(*inputs, 0.5) for _ in range(2)]
    assert (same(outs[0], outs[2]), same(outs[0], outs[1])) == (True, False)
    with modelling("ck_tile:gfx942,version=2026,bf16_cast=truncate", rng_state=(7, 12)):
        out = flash_attn.flash_attn_func(*inputs, 0.5)
    assert same(
        out, fmha_ref.forward(*inputs, kernel="ck_tile:gfx942", dropout_p=0.5, dropout_seed=7, dropout_offset=12).o
    )


@pytest.mark.parametrize(
    ("stated", "version", "hdim"),
    [
        ("gfx90a", "flash-attn-2.8.3", 256),
        ("gfx950", "flash-attn-2.8.3", 256),
        ("gfx1100", "flash-attn-main", 256),
        ("gfx1201", "flash-attn-main", 256),
        ("gfx1250", "2026", 256),
        ("gfx950,version=2026", "2026", 256),
        ("gfx950,version=2026,optdim=all", "2026", 192),
    ],
)
def test_flash_attn_takes_the_newest_release_that_has_the_gpu_and_only_its_head_dims(stated, version, hdim):
    with modelling(stated) as calls:
        flash_attn.flash_attn_func(*qkv(hdim=192))
    assert f"version={version}" in calls[0].kernel.split(",")
    assert calls[0]._run.kernel.instances["forward"].startswith(f"fmha_fwd_d{hdim}_")


def test_the_block_wins_over_the_variable_and_a_backward_keeps_its_target(monkeypatch):
    inputs = qkv()
    with modelling() as default:
        flash_attn.flash_attn_func(*inputs)
    monkeypatch.setenv("FMHA_REF_KERNEL", "gfx942,version=2025")
    with modelling() as outer:
        with modelling("sm90") as inner:
            out = flash_attn.flash_attn_func(*inputs)
        out.sum().backward()
        flash_attn.flash_attn_func(*inputs)
    assert default[0].kernel.startswith("ck_tile:gfx942,version=flash-attn-2.8.3,")
    assert [call.kernel.partition(",")[0] for call in inner] == ["flash_attn_2:sm90"] * 2
    assert [call.kernel.split(",")[:2] for call in outer] == [["ck_tile:gfx942", "version=2025"]]


def test_one_row_of_a_group_and_no_keys():
    inputs = qkv(rows=1, heads=6)
    with modelling() as calls:
        out, lse, _ = flash_attn.flash_attn_func(*inputs, causal=True, return_attn_probs=True)
    assert (calls[0].o.shape, lse.shape) == ((2, 3, 2, 64), (2, 6, 1))
    assert_close_with_gradients(out, plain(*inputs), inputs)
    out, lse, _ = flash_attn.flash_attn_func(*qkv(keys=0), return_attn_probs=True)
    assert (out.any(), lse.shape, bool((lse == math.inf).all())) == (False, (2, 2, 40), True)


def test_a_window_may_be_a_tensor_and_is_unbounded_from_seqlen_k():
    inputs = qkv(rows=70, keys=20)
    assert same(*(flash_attn.flash_attn_func(*inputs, window_size=w) for w in (torch.tensor([3, 20]), (3, -1))))


@pytest.mark.parametrize(("how", "cast"), [(0, "nearest_even"), (1, "nearest_away"), (2, "truncate")])
def test_aiter_takes_assembly_with_the_rounding_asked_for(how, cast):
    q, k, v = inputs = qkv(rows=130, keys=130, hdim=128, heads=1, kv_heads=1)
    out, lse = aiter.flash_attn_func(*inputs, deterministic=False, return_lse=True, how_v3_bf16_cvt=how)
    dq, dk, dv = torch.autograd.grad(out, inputs, do := torch.randn_like(out))
    kernel = f"aiter_v3:gfx942,bf16_cast={cast}"
    assert same(out, fmha_ref.forward(q, k, v, kernel=kernel).o)
    expected = fmha_ref.backward(do, q, k, v, out, lse, kernel=kernel)
    assert all(map(same, (dq, dk, dv), (expected.dq, expected.dk, expected.dv)))


def test_aiter_gives_a_gradient_for_the_bias():
    inputs = [*qkv(hdim=36), *leaves((40, 70))]
    out = aiter.flash_attn_func(*inputs[:3], bias=inputs[3])
    assert_close_with_gradients(out, plain(*inputs[:3], added=inputs[3].float()), inputs)


def test_aiter_builds_ck_for_each_call_so_192_128_has_a_kernel_with_a_bias():
    inputs = [*qkv(hdim=192)[:2], qkv(hdim=128)[2], *leaves((40, 70))]
    out = aiter.flash_attn_func(*inputs[:3], bias=inputs[3])
    assert_close_with_gradients(out, plain(*inputs[:3], added=inputs[3].float()), inputs)
    with modelling("ck_tile:gfx942"), pytest.raises(fmha_ref.NoKernel, match="not built for a bias"):
        aiter.flash_attn_func(*inputs[:3], bias=inputs[3])


def test_aiter_sink_logits_reach_the_gradients_through_lse():
    inputs, sink = qkv(), torch.tensor([4.0, 5.0])
    out = aiter.flash_attn_func(*inputs, sink_ptr=sink)
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 1)) for x in inputs[1:])
    added = torch.nn.functional.pad(sink[:, None, None], (70, 0))
    assert_close_with_gradients(out, plain(inputs[0], k, v, added), inputs)


def test_aiter_group_mode_with_gaps_and_an_output_tensor():
    q, k, v = (x.detach() for x in leaves(*[(40, 2, 64)] * 3))
    logical, padded, out = starts(0, 10, 30), starts(0, 16, 40), torch.empty_like(q)
    gaps = {"cu_seqlens_q_padded": padded, "cu_seqlens_k_padded": padded}
    assert aiter.flash_attn_varlen_func(q, k, v, logical, logical, 20, 20, out=out, **gaps) is out
    assert same(out[None, 16:36], aiter.flash_attn_func(*(x[None, 16:36] for x in (q, k, v))))


def test_aiter_num_splits_decides_whether_its_unmodelled_kernel_runs():
    inputs = qkv(rows=1, keys=1400, heads=1, kv_heads=1)
    with pytest.raises(fmha_ref.NotModelled, match="native_splitkv"):
        aiter.flash_attn_func(*inputs)
    assert same(aiter.flash_attn_func(*inputs, num_splits=1), fmha_ref.forward(*inputs, kernel="ck_tile:gfx942").o)


def test_aiter_fp8():
    inputs = [x.detach().to(torch.float8_e4m3fnuz) for x in qkv(hdim=128)]
    descales = torch.tensor([[1.0], [1.0], [2.0]])
    out = aiter.flash_attn_fp8_pertensor_func(*inputs, *descales)
    assert out.dtype == torch.bfloat16
    assert (out - 2 * plain(*inputs)).abs().max() < 0.1
    lengths = starts(0, 40, 80), starts(0, 70, 140), 40, 70
    packed = aiter.flash_attn_varlen_fp8_pertensor_func(*(x.flatten(0, 1) for x in inputs), *descales, *lengths)
    assert (packed - 2 * plain(*inputs).flatten(0, 1)).abs().max() < 0.1


def test_aiter_drops_sink_tokens_that_reach_seqlen_k_in_group_mode_only():
    q, k, v = (x.detach()[:1] for x in qkv(rows=64, keys=64))
    out = aiter.flash_attn_func(q, k, v, window_size=(3, 0, 64))
    assert (out - aiter.flash_attn_func(q, k, v, causal=True)).abs().max() < 0.02
    packed = q[0], k[0], v[0], starts(0, 64), starts(0, 64), 64, 64
    assert same(*(aiter.flash_attn_varlen_func(*packed, window_size=(3, 0, tokens)) for tokens in (64, 0)))


def test_aiter_never_gives_a_sink_to_its_opus_kernel():
    inputs = [*qkv(hdim=192)[:2], qkv(hdim=128)[2]]
    with modelling("gfx950"):
        out = aiter.flash_attn_func(*inputs, sink_ptr=torch.full((2,), -30.0))
    assert (out - plain(*inputs)).abs().max() < 0.02


@pytest.mark.parametrize(
    ("hdim", "variable", "opus_with"), [(128, "AITER_ENABLE_FMHA_OPUS", "1"), (192, "AITER_DISABLE_FMHA_OPUS", "0")]
)
def test_aiters_variables_decide_whether_its_opus_kernel_runs(hdim, variable, opus_with, monkeypatch):
    inputs = [*qkv(hdim=hdim)[:2], qkv(hdim=128)[2]]
    with modelling("gfx950"):
        monkeypatch.setenv(variable, opus_with)
        with pytest.raises(fmha_ref.NotModelled, match="opus"):
            aiter.flash_attn_func(*inputs)
        monkeypatch.setenv(variable, str(1 - int(opus_with)))
        assert (aiter.flash_attn_func(*inputs) - plain(*inputs)).abs().max() < 0.02


def _grouped(function, **keywords):
    return function(*leaves(*[(9, 1, 64)] * 3), starts(0, 9), starts(0, 9), keywords.pop("longest", 9), 9, **keywords)


def _on_gfx950(function, *arguments):
    with modelling("gfx950"):
        function(*arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flash_attn.flash_attn_func(*qkv(), softcap=30.0), "softcap"),
        (lambda: flash_attn.flash_attn_func(*qkv(hdim=264)), "up to 256"),
        (lambda: flash_attn.flash_attn_func(*(x.float() for x in qkv())), "float32"),
        (lambda: _grouped(flash_attn.flash_attn_varlen_func, block_table=starts(0)), "block_table"),
        (lambda: _grouped(flash_attn.flash_attn_varlen_func, longest=8), "max_seqlen_q is 8"),
        (lambda: _grouped(aiter.flash_attn_varlen_func, logits_soft_cap=9.0).sum().backward(), "logits_soft_cap"),
        (lambda: _grouped(aiter.flash_attn_varlen_func, bias=leaves((9, 9))[0]).sum().backward(), "not given bias"),
        (lambda: aiter.flash_attn_func(*qkv(), window_size=(9, 0, 4)).sum().backward(), r"window_size\[2\]"),
        (lambda: aiter.flash_attn_func(*qkv(), cu_seqlens_q=starts(0, 3, 9)), "padded batch"),
        (lambda: aiter.flash_attn_func(*qkv(), how_v3_bf16_cvt=3), "how_v3_bf16_cvt"),
        (lambda: _on_gfx950(aiter.flash_attn_func, *qkv(hdim=192)[:2], qkv(hdim=128)[2]), "opus"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(call, message):
    with pytest.raises(fmha_ref.FmhaError, match=message):
        call()


def test_aiter_is_its_newest_tag_unless_the_spec_names_a_release():
    inputs = qkv(rows=130, hdim=128)
    for kernel, version in (("gfx950", "0.1.20"), ("aiter_v3:gfx942", "0.1.20"), ("gfx950,version=2026", "2026")):
        with modelling(kernel) as calls:
            aiter.flash_attn_func(*inputs)
        assert f"version={version}," in calls[0].kernel


@pytest.mark.parametrize(("shape", "runs_assembly"), [((1,), True), ((), False)])
def test_aiter_takes_assembly_only_for_descales_with_an_axis(shape, runs_assembly):
    inputs = [x.detach().to(torch.float8_e4m3fnuz) for x in qkv(rows=130, hdim=128)]
    with modelling("gfx942") as calls:
        aiter.flash_attn_fp8_pertensor_func(*inputs, *[torch.ones(shape)] * 3)
    assert ("device=mi300" in calls[0].kernel) == runs_assembly


def test_aiter_is_faulty_where_its_assembly_drops_the_sink():
    inputs, sink = qkv(rows=130, hdim=128), torch.tensor([4.0, 5.0])
    with pytest.raises(fmha_ref.FaultyKernel, match="drops sink_ptr"):
        aiter.flash_attn_func(*inputs, sink_ptr=sink)
    with modelling(accept="faulty"):
        assert same(aiter.flash_attn_func(*inputs, sink_ptr=sink), aiter.flash_attn_func(*inputs))


@pytest.mark.parametrize(
    ("version", "keywords", "words"),
    [
        ("0.1.9", {"sink_ptr": torch.zeros(2)}, "has no sink_ptr"),
        ("0.1.7.post5", {"window_size": (9, 0, 4)}, "has no sink tokens"),
        ("0.1.15", {"num_splits": 1}, "has no argument num_splits"),
        ("0.1.20", {"num_splits": -1}, "num_splits=-1 is not valid"),
        ("0.1.20", {"bias": torch.zeros(70, 40, dtype=torch.bfloat16).T}, "contiguous last axis"),
        ("0.1.20", {"bias": torch.zeros(1, 70, dtype=torch.bfloat16)}, "bias has shape"),
    ],
)
def test_aiter_refuses_what_its_host_refuses(version, keywords, words):
    with modelling(f"gfx950,version={version}"), pytest.raises(fmha_ref.FmhaError, match=words):
        aiter.flash_attn_func(*qkv(), **keywords)


def test_aiter_raises_on_one_query_row_with_gqa_and_unequal_head_dims():
    inputs = leaves((1, 1, 2, 192), (1, 9, 1, 192), (1, 9, 1, 128))
    with pytest.raises(fmha_ref.NoKernel, match="reshapes out"):
        aiter.flash_attn_func(*inputs)
