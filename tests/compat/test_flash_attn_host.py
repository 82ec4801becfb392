"""What flash-attention's two hosts, for CK and for CUDA, test and change in a call. Read from their source."""

import math

import pytest

torch = pytest.importorskip("torch", reason="needs the torch extra")

import fmha_ref  # noqa: E402
from fmha_ref.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, modelling  # noqa: E402


def ones(*shape):
    return torch.ones((*shape, 64), dtype=torch.bfloat16)


def starts(*values):
    return torch.tensor(values, dtype=torch.int32)


def decode(gpu, max_seqlen_q=1, kv_heads=2):
    """Four sequences, of which two have no rows."""
    k = ones(8, kv_heads)
    with modelling(gpu):
        lengths = starts(0, 0, 1, 1, 2), starts(0, 0, 3, 3, 8), max_seqlen_q, 5
        return flash_attn_varlen_func(ones(2, 4), k, k, *lengths, causal=True)


def test_only_the_cuda_host_raises_on_a_grouped_decode_with_an_empty_sequence():
    with pytest.raises(fmha_ref.NoKernel, match="max_seqlen_q = 1 and grouped heads"):
        decode("sm90")
    for out in (decode("sm90", max_seqlen_q=2), decode("sm90", kv_heads=4), decode("gfx942")):
        assert torch.equal(out, ones(2, 4))


@pytest.mark.parametrize(("max_seqlen_k", "lse"), [(0, math.inf), (4, -math.inf)])
def test_max_seqlen_k_and_not_the_keys_decides_whether_a_kernel_runs(max_seqlen_k, lse):
    lengths = starts(0, 3), starts(0, 0), 3, max_seqlen_k
    with modelling("gfx942"):
        out, got, _ = flash_attn_varlen_func(ones(3, 2), ones(0, 2), ones(0, 2), *lengths, return_attn_probs=True)
    assert (out.any(), got.unique().tolist()) == (False, [lse])


@pytest.mark.parametrize(("side", "mask"), [(-1, "none"), (-2, "bottom_right")])
def test_only_minus_one_takes_the_kernel_without_a_mask(side, mask):
    with modelling("gfx942") as calls:
        flash_attn_func(*[ones(1, 5, 1)] * 3, window_size=(side, side))
    assert calls[0]._run.case.problem.mask == mask


@pytest.mark.parametrize(
    "cu_seqlens", [starts(0, 3).long(), starts(0, 9, 3, 9)[::2], starts(0, 3)[:, None]], ids=["int64", "strided", "2d"]
)
def test_cu_seqlens_must_be_contiguous_int32(cu_seqlens):
    with pytest.raises(fmha_ref.BadInput, match="cu_seqlens_k only as a contiguous int32"):
        flash_attn_varlen_func(*[ones(3, 1)] * 3, starts(0, 3), cu_seqlens, 3, 3)


@pytest.mark.parametrize("keys", [0, 7])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k: {"q": q.float(), "k": k.float(), "v": k.float()}, "not torch.float32"),
        (lambda q, k: {"k": k.half()}, "k is torch.float16"),
        (lambda q, k: {"q": q[0]}, "q has shape"),
        (lambda q, k: {"q": q[:, :, :3]}, "3 query heads"),
        (lambda q, k: {"q": q[:1]}, "1 query and 2 key sequences"),
        (lambda q, k: {"q": q[:0], "k": k[:0], "v": k[:0]}, "at least 1"),
        (lambda q, k: {"v": k[:, :, :1]}, "one shape"),
        (lambda q, k: {"alibi_slopes": torch.ones(1, 4)}, r"alibi_slopes must be \[4\] or \[2, 4\]"),
        (lambda q, k: {"alibi_slopes": torch.ones(8)[::2]}, "contiguous last axis"),
    ],
)
def test_what_the_host_refuses_is_refused_even_without_keys(keys, change, message):
    q = ones(2, 5, 4)
    k = ones(2, keys, 2)
    with modelling("gfx942"), pytest.raises(fmha_ref.FmhaError, match=message):
        flash_attn_func(**{"q": q, "k": k, "v": k} | change(q, k))
