"""The drop-ins on a KV cache. Values are held to plain attention, and the kernel to the one that upstream calls."""

import itertools
import math

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

import fmha_ref  # noqa: E402
from fmha_ref.compat import aiter, flash_attn  # noqa: E402
from fmha_ref.compat.aiter.ops import OPERATORS  # noqa: E402
from fmha_ref.compat.flash_attn import flash_attn_with_kvcache, modelling  # noqa: E402

LENGTHS = [200, 37, 128]
ROWS = [5, 1, 20]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.delenv("FMHA_REF_KERNEL", raising=False)
    torch.manual_seed(0)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def starts(lengths):
    return int32([0, *itertools.accumulate(lengths)])


def cache(page_size=128, hdim=64, dtype=torch.bfloat16):
    """Pools in which each sequence has room for 256 keys, and their table."""
    pages = 3 * 256 // page_size
    k, v = torch.randn(2, pages, page_size, 2, hdim).to(dtype)
    return k, v, torch.randperm(pages).int().reshape(3, -1)


def assert_is_attention(out, lse, queries, k, v, table, causal, lengths=LENGTHS):
    """`out` and `lse` have an item for each sequence."""
    for batch, (q, length) in enumerate(zip(queries, lengths, strict=True)):
        keys, values = (x[table[batch].long()].flatten(0, 1)[:length].float().repeat_interleave(2, 1) for x in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q.float(), keys) / math.sqrt(q.shape[-1])
        if causal:
            scores.masked_fill_(torch.ones(len(q), length).triu(length - len(q) + 1).bool(), -math.inf)
        expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), values)
        torch.testing.assert_close(out[batch].float(), expected, atol=0.02, rtol=0.02)
        torch.testing.assert_close(lse[batch], scores.logsumexp(-1), atol=1e-4, rtol=1e-4)


def instance(result):
    return next(iter(result._run.kernel.instances.values()))


@pytest.mark.parametrize(("rows", "num_splits", "hdim"), [(1, 0, 64), (3, 2, 64), (1, 0, 60)])
def test_a_paged_cache(rows, num_splits, hdim):
    q = torch.randn(3, rows, 4, hdim).bfloat16()
    k, v, table = cache(hdim=hdim)
    keywords = {"cache_seqlens": int32(LENGTHS), "block_table": table, "causal": True, "num_splits": num_splits}
    with modelling() as calls:
        out, lse = flash_attn_with_kvcache(q, k, v, **keywords, return_softmax_lse=True)
    assert_is_attention(out, lse, q, k, v, table, causal=True)
    (call,) = calls
    assert {"paged=splitkv", f"splits={num_splits or 1}", "bf16_cast=nearest_even"} <= set(call.kernel.split(","))
    folds_heads = rows == 1 and hdim % 8 == 0
    assert call.o.shape[1:3] == ((2, 2) if folds_heads else (rows, 4))


def test_a_dense_cache_runs_the_instance_without_pages():
    q = torch.randn(3, 2, 4, 64).half()
    k, v = torch.randn(2, 5, 200, 2, 64).half()
    rows = int32([4, 0, 4])
    with modelling() as calls:
        out, lse = flash_attn_with_kvcache(
            q, k, v, cache_seqlens=int32(LENGTHS), cache_batch_idx=rows, num_splits=3, return_softmax_lse=True
        )
    assert_is_attention(out, lse, q, k, v, rows[:, None], causal=False)
    assert all("splits=3" in call.kernel and "npagedkv" in instance(call) for call in calls)

    out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=0, return_softmax_lse=True)
    assert (out.abs().max(), lse.max()) == (0, -math.inf)
    with modelling("generic:gfx942"):
        out, lse = flash_attn_with_kvcache(q, k, v, cache_seqlens=90, return_softmax_lse=True)
    assert_is_attention(out, lse, q, k, v, torch.arange(3)[:, None], False, [90] * 3)


def varlen(function, q, k, v, table, **keywords):
    return function(q, k, v, starts(ROWS), starts(LENGTHS), 20, 200, causal=True, block_table=table, **keywords)


def mha_varlen_fwd(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, block_table):
    given = dict(locals(), dropout_p=0.0, softmax_scale=None, window_size_left=-1, window_size_right=-1)
    given |= {"is_causal": given.pop("causal"), "return_softmax_lse": True, "return_dropout_randval": False}
    return OPERATORS["mha_varlen_fwd"]("mha_varlen_fwd", given)


@pytest.mark.parametrize(
    ("function", "keywords"),
    [
        (flash_attn.flash_attn_varlen_func, {"return_attn_probs": True}),
        (aiter.flash_attn_varlen_func, {"return_lse": True}),
        (mha_varlen_fwd, {}),
    ],
)
def test_block_table_in_the_varlen_functions(function, keywords):
    q = torch.randn(sum(ROWS), 4, 64).bfloat16()
    k, v, table = cache()
    with modelling() as calls:
        out, lse, *_ = varlen(function, q, k, v, table, **keywords)
    assert_is_attention(out.split(ROWS), lse.split(ROWS, 1), q.split(ROWS), k, v, table, causal=True)
    assert "splitkv" in instance(calls[0])


def vectorised(k, v):
    k = k.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4)
    v = v.unflatten(1, (-1, 8)).permute(0, 3, 1, 4, 2)
    return k.contiguous(), v.contiguous()


@pytest.mark.parametrize("form", ["tokens", "pages", "block_table", "vectorised"])
def test_batch_prefill(form):
    page_size = 1 if form == "tokens" else 16
    q = torch.randn(sum(ROWS), 4, 128).bfloat16()
    k, v, table = cache(page_size, 128)
    counts = [-(-length // page_size) for length in LENGTHS]
    spare = torch.zeros(256, dtype=torch.int32)  # as AITER's own tests pad it
    packed = torch.cat([*(row[:count] for row, count in zip(table, counts, strict=True)), spare])
    keywords = {"kv_last_page_lens": int32([(length - 1) % page_size + 1 for length in LENGTHS])}
    if form == "block_table":
        keywords = {"block_table": table, "seqlen_k": int32(LENGTHS)}
    pools = {"tokens": (k[:, 0], v[:, 0]), "vectorised": form == "vectorised" and vectorised(k, v)}.get(form, (k, v))
    with modelling() as calls:
        out, lse = aiter.mha_batch_prefill_func(
            q, *pools, starts(ROWS), starts(counts), packed, 20, 200, causal=True, return_lse=True, **keywords
        )
    assert_is_attention(out.split(ROWS), lse.split(ROWS, 1), q.split(ROWS), k, v, table, causal=True)
    assert "batch_prefill" in instance(calls[0])
    assert ("kv_table=vllm" in calls[0].kernel) == (form == "block_table")
    assert ("kv_layout=vectorized" in calls[0].kernel) == (form == "vectorised")


def test_batch_prefill_in_fp8():
    q = torch.randn(sum(ROWS), 4, 128).to(torch.float8_e4m3fnuz)
    k, v, table = cache(16, 128, torch.float8_e4m3fnuz)
    keywords = {f"{name}_descale": torch.ones(1) for name in "qkv"} | {"block_table": table, "seqlen_k": int32(LENGTHS)}
    out = aiter.mha_batch_prefill_func(q, k, v, starts(ROWS), None, None, 20, 200, **keywords)
    exact = aiter.mha_batch_prefill_func(
        *(x.bfloat16() for x in (q, k, v)),
        starts(ROWS),
        None,
        None,
        20,
        200,
        block_table=table,
        seqlen_k=int32(LENGTHS),
    )
    torch.testing.assert_close(out, exact, atol=0.05, rtol=0.05)


def decode(target=None, page_size=128, **keywords):
    k, v, table = cache(page_size)
    with modelling(target):
        keywords = {"cache_seqlens": int32(LENGTHS), "block_table": table} | keywords
        flash_attn_with_kvcache(torch.randn(3, 1, 4, 64).bfloat16(), k, v, **keywords)


def prefill(function, hdim=64, **keywords):
    return varlen(function, torch.randn(sum(ROWS), 4, hdim).bfloat16().requires_grad_(), *cache(128, hdim), **keywords)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: decode(k=torch.ones(1), v=torch.ones(1)), "append-KV"),
        (lambda: decode(rotary_cos=torch.ones(1)), "rotary embedding"),
        (lambda: decode(cache_leftpad=int32([0, 0, 0])), "cache_leftpad"),
        (lambda: decode(cache_seqlens=None), "cache_seqlens=None"),
        (lambda: decode(cache_seqlens=257), "take 3 pages of 128"),
        (lambda: decode(cache_seqlens=129, block_table=None), "the cache's 128 keys"),
        (lambda: decode(cache_batch_idx=int32([0, 1, 2])), "cache_batch_idx is for a cache without pages"),
        (lambda: decode(block_table=torch.zeros(3, 2, dtype=torch.int64)), "block_table is torch.int64"),
        (lambda: decode(block_table=int32([[0, 1], [9, 0], [2, 0]])), "page 9, outside the pool"),
        (lambda: decode(page_size=16), "multiple of 128"),
        (lambda: decode(num_splits=129), "up to 128"),
        (lambda: decode("sm90"), "CK Tile only"),
        (lambda: prefill(flash_attn.flash_attn_varlen_func, dropout_p=0.1), "no dropout"),
        (lambda: prefill(flash_attn.flash_attn_varlen_func).sum().backward(), "paged KV has no backward"),
        (lambda: prefill(aiter.flash_attn_varlen_func, hdim=128), "fmha_v3_varlen_fwd, which silently ignores"),
    ],
)
def test_what_is_not_modelled_or_wrong_is_refused_by_name(call, message):
    with pytest.raises(fmha_ref.FmhaError, match=message):
        call()
