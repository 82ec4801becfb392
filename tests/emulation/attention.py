"""Causal attention in Triton, forward and backward, written as for a GPU. Tensors are [heads, rows, hdim]."""

import torch
import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(tensor, rows, seqlen, HDIM: tl.constexpr):
    places = (tl.program_id(1) * seqlen + rows[:, None]) * HDIM + tl.arange(0, HDIM)[None, :]
    return tensor + places, rows[:, None] < seqlen


@triton.jit
def _load(tensor, rows, seqlen, HDIM: tl.constexpr):
    pointers, mask = _tile(tensor, rows, seqlen, HDIM)
    return tl.load(pointers, mask, 0.0)


@triton.jit
def _store(tensor, values, rows, seqlen, HDIM: tl.constexpr):
    pointers, mask = _tile(tensor, rows, seqlen, HDIM)
    tl.store(pointers, values, mask)


@triton.jit
def forward(q, k, v, o, lse, seqlen, scale, HDIM: tl.constexpr, BLOCK: tl.constexpr):
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    q_tile = _load(q, rows, seqlen, HDIM)
    m = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    o_acc = tl.zeros([BLOCK, HDIM], tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        keys = start + tl.arange(0, BLOCK)
        s = tl.dot(q_tile, tl.trans(_load(k, keys, seqlen, HDIM))) * (scale * LOG2_E)
        s = tl.where(keys[None, :] <= rows[:, None], s, -float("inf"))
        new_m = tl.maximum(m, tl.max(s, 1))
        p = tl.exp2(s - new_m[:, None])
        rescale = tl.exp2(m - new_m)
        total = total * rescale + tl.sum(p, 1)
        o_acc = tl.dot(p.to(q_tile.dtype), _load(v, keys, seqlen, HDIM), o_acc * rescale[:, None])
        m = new_m
    _store(o, o_acc / total[:, None], rows, seqlen, HDIM)
    tl.store(lse + tl.program_id(1) * seqlen + rows, m + tl.log2(total), rows < seqlen)


@triton.jit
def backward(q, k, v, do, lse, d, dq, dk, dv, seqlen, scale, HDIM: tl.constexpr, BLOCK: tl.constexpr):
    keys = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    k_tile = _load(k, keys, seqlen, HDIM)
    v_tile = _load(v, keys, seqlen, HDIM)
    dk_acc = tl.zeros([BLOCK, HDIM], tl.float32)
    dv_acc = tl.zeros([BLOCK, HDIM], tl.float32)
    for start in range(tl.program_id(0) * BLOCK, seqlen, BLOCK):
        rows = start + tl.arange(0, BLOCK)
        places = tl.program_id(1) * seqlen + rows
        q_tile = _load(q, rows, seqlen, HDIM)
        do_tile = _load(do, rows, seqlen, HDIM)
        s = tl.dot(q_tile, tl.trans(k_tile)) * (scale * LOG2_E)
        p = tl.exp2(s - tl.load(lse + places, rows < seqlen, 0.0)[:, None])
        p = tl.where(keys[None, :] <= rows[:, None], p, 0.0)
        dp = tl.dot(do_tile, tl.trans(v_tile))
        ds = (p * (dp - tl.load(d + places, rows < seqlen, 0.0)[:, None]) * scale).to(q_tile.dtype)
        dv_acc = tl.dot(tl.trans(p.to(q_tile.dtype)), do_tile, dv_acc)
        dk_acc = tl.dot(tl.trans(ds), q_tile, dk_acc)
        pointers, mask = _tile(dq, rows, seqlen, HDIM)
        tl.atomic_add(pointers, tl.dot(ds, k_tile), mask, sem="relaxed")
    _store(dk, dk_acc, keys, seqlen, HDIM)
    _store(dv, dv_acc, keys, seqlen, HDIM)


class Attention(torch.autograd.Function):
    """`new_dq` makes the buffer that dQ is added into."""

    @staticmethod
    def forward(ctx, q, k, v, block=64, new_dq=torch.zeros):
        assert q.is_cuda and q.device.type == "cuda"
        heads, seqlen, hdim = q.shape
        o = torch.empty_like(q)
        lse = torch.empty(heads, seqlen, device=q.device)
        ctx.grid = triton.cdiv(seqlen, block), heads
        ctx.sizes = seqlen, hdim**-0.5, hdim, block
        ctx.new_dq = new_dq
        forward[ctx.grid](q, k, v, o, lse, *ctx.sizes)
        ctx.save_for_backward(q, k, v, o, lse)
        return o

    @staticmethod
    def backward(ctx, do):
        assert do.is_cuda
        q, k, v, o, lse = ctx.saved_tensors
        d = (o.float() * do.float()).sum(-1)
        dq = ctx.new_dq(q.shape, device="cuda")
        dk, dv = torch.empty_like(k), torch.empty_like(v)
        backward[ctx.grid](q, k, v, do.contiguous(), lse, d, dq, dk, dv, *ctx.sizes)
        return dq.to(q.dtype), dk, dv, None, None


def inputs(heads, seqlen, hdim):
    """Seeded q, k, v and dO."""
    generator = torch.Generator(device="cuda").manual_seed(0)
    tensors = torch.randn(4, heads, seqlen, hdim, device="cuda", generator=generator).half()
    return [x.clone().requires_grad_(n < 3) for n, x in enumerate(tensors)]
