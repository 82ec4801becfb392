"""Attention in Triton, with a switch for each way in which people write it. It runs on a GPU and on the emulator.

Tensors are contiguous [batch, heads, rows, hdim], and hdim is a power of two.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _load(tensor, head, rows, seqlen, HDIM: tl.constexpr):
    places = (head * seqlen + rows[:, None]) * HDIM + tl.arange(0, HDIM)[None, :]
    return tl.load(tensor + places, rows[:, None] < seqlen, 0.0)


@triton.jit
def _store(tensor, values, head, rows, seqlen, HDIM: tl.constexpr):
    places = (head * seqlen + rows[:, None]) * HDIM + tl.arange(0, HDIM)[None, :]
    tl.store(tensor + places, values, rows[:, None] < seqlen)


@triton.jit
def _visible(rows, keys, seqlen_k, left, right):
    return (keys < seqlen_k) & (keys >= rows - left) & (keys <= rows + right)


@triton.jit
def _exp(x, LOG2E_AT: tl.constexpr):
    return tl.exp(x) if LOG2E_AT == "exponent" else tl.exp2(x)


@triton.jit
def _tanh(x, TANH: tl.constexpr):
    if TANH == "library":
        y = libdevice.tanh(x)
    elif TANH == "ratio":
        y = (tl.exp(x) - tl.exp(-x)) / (tl.exp(x) + tl.exp(-x))
    else:
        y = 2 * tl.sigmoid(2 * x) - 1
    return y


@triton.jit
def _scaled(
    s, scale, bias, head, rows, keys, seqlen_q, seqlen_k, CAP: tl.constexpr, TANH: tl.constexpr, LOG2E_AT: tl.constexpr
):
    """The scores in the base of the exponent. `scale` has log2(e) in it if that is where it goes."""
    s = s * scale
    if CAP > 0:
        tl.static_assert(LOG2E_AT != "scale")
        s = CAP * _tanh(s / CAP, TANH)
    if bias is not None:
        inside = (rows < seqlen_q) & (keys < seqlen_k)
        term = tl.load(bias + (head * seqlen_q + rows) * seqlen_k + keys, inside, 0.0).to(tl.float32)
        s += term * LOG2E if LOG2E_AT == "scale" else term
    return s * LOG2E if LOG2E_AT == "scores" else s


@triton.jit
def forward(
    q, k, v, o, lse, bias, sink, descales, scale, seqlen_q, seqlen_k, left, right, heads, group,
    HDIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, DESCENDING: tl.constexpr, SCALE_Q: tl.constexpr,
    LOG2E_AT: tl.constexpr, CAP: tl.constexpr, MASK_FIRST: tl.constexpr, LSE_IN_BASE_2: tl.constexpr,
    RECIPROCAL: tl.constexpr, TANH: tl.constexpr,
):  # fmt: skip
    """The grid's last axis splits the keys. Each split has its own part of `o` and `lse`."""
    head = tl.program_id(1)
    split = tl.program_id(2)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q_tile = _load(q, head, rows, seqlen_q, HDIM)
    if LOG2E_AT == "scale":
        scale *= LOG2E
    if descales is not None:
        scale = scale * tl.load(descales) * tl.load(descales + 1)
    if SCALE_Q:
        q_tile = (q_tile * scale).to(q_tile.dtype)
        scale = 1.0
    m = tl.full([BLOCK_M], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    if sink is not None:
        m = total + tl.load(sink + head % heads) * (1.0 if LOG2E_AT == "exponent" else LOG2E)
        total += 1
    acc = tl.zeros([BLOCK_M, HDIM], tl.float32)
    first = tl.maximum(tl.program_id(0) * BLOCK_M - left, 0) // BLOCK_N
    end = tl.cdiv(tl.minimum((tl.program_id(0) + 1) * BLOCK_M + right, seqlen_k), BLOCK_N)
    tiles_a_split = tl.cdiv(seqlen_k, BLOCK_N * tl.num_programs(2))
    first = tl.maximum(first, split * tiles_a_split)
    end = tl.minimum(end, (split + 1) * tiles_a_split)
    for step in range(first, end):
        keys = (first + end - 1 - step if DESCENDING else step) * BLOCK_N + tl.arange(0, BLOCK_N)
        visible = _visible(rows[:, None], keys[None, :], seqlen_k, left, right)
        s = tl.dot(q_tile, tl.trans(_load(k, head // group, keys, seqlen_k, HDIM)))
        if MASK_FIRST:  # Then the compiler can fuse the scale with the subtraction of the maximum.
            s = tl.where(visible, s, -float("inf"))
        s = _scaled(s, scale, bias, head, rows[:, None], keys[None, :], seqlen_q, seqlen_k, CAP, TANH, LOG2E_AT)
        if not MASK_FIRST:
            s = tl.where(visible, s, -float("inf"))
        new_m = tl.maximum(m, tl.max(s, 1))
        offset = tl.where(new_m == -float("inf"), 0.0, new_m)
        p = _exp(s - offset[:, None], LOG2E_AT)
        alpha = _exp(m - offset, LOG2E_AT)
        total = total * alpha + tl.sum(p, 1)
        acc = tl.dot(p.to(q_tile.dtype), _load(v, head // group, keys, seqlen_k, HDIM), acc * alpha[:, None])
        m = new_m
    total = tl.where(total == 0, 1.0, total)
    acc = acc * (1 / total)[:, None] if RECIPROCAL else acc / total[:, None]
    if descales is not None:
        acc *= tl.load(descales + 2)
    head += split * tl.num_programs(1)
    _store(o, acc, head, rows, seqlen_q, HDIM)
    m += tl.log(total) if LOG2E_AT == "exponent" else tl.log2(total)
    if LOG2E_AT != "exponent" and not LSE_IN_BASE_2:
        m *= LN2
    tl.store(lse + head * seqlen_q + rows, m, rows < seqlen_q)


@triton.jit
def merge(o_parts, lse_parts, o, lse, splits, seqlen_q, HDIM: tl.constexpr, BLOCK: tl.constexpr):
    """O and LSE from those of the splits, in base e."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    m = tl.full([BLOCK], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK], tl.float32)
    acc = tl.zeros([BLOCK, HDIM], tl.float32)
    for split in range(splits):
        head = split * tl.num_programs(1) + tl.program_id(1)
        part_lse = tl.load(lse_parts + head * seqlen_q + rows, rows < seqlen_q, 0.0)
        new_m = tl.maximum(m, part_lse)
        alpha = tl.exp(m - new_m)
        weight = tl.exp(part_lse - new_m)
        acc *= alpha[:, None]
        acc += weight[:, None] * _load(o_parts, head, rows, seqlen_q, HDIM)
        total = total * alpha + weight
        m = new_m
    _store(o, acc / total[:, None], tl.program_id(1), rows, seqlen_q, HDIM)
    tl.store(lse + tl.program_id(1) * seqlen_q + rows, m + tl.log(total), rows < seqlen_q)


@triton.jit
def row_dots(o, do, d, seqlen_q, HDIM: tl.constexpr, BLOCK: tl.constexpr):
    head = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    products = _load(o, head, rows, seqlen_q, HDIM).to(tl.float32) * _load(do, head, rows, seqlen_q, HDIM)
    tl.store(d + head * seqlen_q + rows, tl.sum(products, 1), rows < seqlen_q)


@triton.jit
def _gradients(
    s, dp, lse, d, bias, head, rows, keys, scale, seqlen_q, seqlen_k, left, right,
    LOG2E_AT: tl.constexpr, LSE_IN_BASE_2: tl.constexpr, SCALE_DS: tl.constexpr,
):  # fmt: skip
    """P and dS. `rows` and `keys` are each a column or a row."""
    offset = tl.load(lse + head * seqlen_q + rows, rows < seqlen_q, 0.0)
    if LOG2E_AT != "exponent" and not LSE_IN_BASE_2:
        offset *= LOG2E
    factor = scale * LOG2E if LOG2E_AT == "scale" else scale
    s = _scaled(s, factor, bias, head, rows, keys, seqlen_q, seqlen_k, 0, "", LOG2E_AT)
    p = tl.where(_visible(rows, keys, seqlen_k, left, right), _exp(s - offset, LOG2E_AT), 0.0)
    ds = p * (dp - tl.load(d + head * seqlen_q + rows, rows < seqlen_q, 0.0))
    return p, ds * scale if SCALE_DS else ds


@triton.jit
def key_gradients(
    q, k, v, do, lse, d, bias, dq_acc, dk, dv, scale, seqlen_q, seqlen_k, left, right, group,
    HDIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    LOG2E_AT: tl.constexpr, LSE_IN_BASE_2: tl.constexpr, SCALE_DS: tl.constexpr,
):  # fmt: skip
    """dK and dV, in one sum over a group's query heads. With `dq_acc`, it also adds its share of dQ to that."""
    kv_head = tl.program_id(1)
    keys = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    k_tile = _load(k, kv_head, keys, seqlen_k, HDIM)
    v_tile = _load(v, kv_head, keys, seqlen_k, HDIM)
    dk_acc = tl.zeros([BLOCK_N, HDIM], tl.float32)
    dv_acc = tl.zeros([BLOCK_N, HDIM], tl.float32)
    last_scale = 1.0 if SCALE_DS else scale
    for head in range(kv_head * group, (kv_head + 1) * group):
        for start in range(0, seqlen_q, BLOCK_M):
            rows = start + tl.arange(0, BLOCK_M)
            q_tile = _load(q, head, rows, seqlen_q, HDIM)
            do_tile = _load(do, head, rows, seqlen_q, HDIM)
            p, ds = _gradients(
                tl.dot(k_tile, tl.trans(q_tile)), tl.dot(v_tile, tl.trans(do_tile)), lse, d, bias, head, rows[None, :],
                keys[:, None], scale, seqlen_q, seqlen_k, left, right, LOG2E_AT, LSE_IN_BASE_2, SCALE_DS,
            )  # fmt: skip
            ds = ds.to(q_tile.dtype)
            dv_acc = tl.dot(p.to(q_tile.dtype), do_tile, dv_acc)
            dk_acc = tl.dot(ds, q_tile, dk_acc)
            if dq_acc is not None:
                places = (head * seqlen_q + rows[:, None]) * HDIM + tl.arange(0, HDIM)[None, :]
                share = tl.dot(tl.trans(ds), k_tile) * last_scale
                tl.atomic_add(dq_acc + places, share, rows[:, None] < seqlen_q, sem="relaxed")
    _store(dk, dk_acc * last_scale, kv_head, keys, seqlen_k, HDIM)
    _store(dv, dv_acc, kv_head, keys, seqlen_k, HDIM)


@triton.jit
def query_gradients(
    q, k, v, do, lse, d, bias, dq, scale, seqlen_q, seqlen_k, left, right, group,
    HDIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    LOG2E_AT: tl.constexpr, LSE_IN_BASE_2: tl.constexpr, SCALE_DS: tl.constexpr,
):  # fmt: skip
    head = tl.program_id(1)
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    q_tile = _load(q, head, rows, seqlen_q, HDIM)
    do_tile = _load(do, head, rows, seqlen_q, HDIM)
    acc = tl.zeros([BLOCK_M, HDIM], tl.float32)
    for start in range(0, seqlen_k, BLOCK_N):
        keys = start + tl.arange(0, BLOCK_N)
        k_tile = _load(k, head // group, keys, seqlen_k, HDIM)
        v_tile = _load(v, head // group, keys, seqlen_k, HDIM)
        _, ds = _gradients(
            tl.dot(q_tile, tl.trans(k_tile)), tl.dot(do_tile, tl.trans(v_tile)), lse, d, bias, head, rows[:, None],
            keys[None, :], scale, seqlen_q, seqlen_k, left, right, LOG2E_AT, LSE_IN_BASE_2, SCALE_DS,
        )  # fmt: skip
        acc = tl.dot(ds.to(k_tile.dtype), k_tile, acc)
    _store(dq, acc if SCALE_DS else acc * scale, head, rows, seqlen_q, HDIM)


@dataclass(frozen=True)
class Style:
    """One way to write the kernels, and to compile them."""

    block_m: int = 64
    block_n: int = 64
    warps: int = 4
    descending: bool = False
    scale_q: bool = False
    log2e_at: str = "scale"
    mask_first: bool = True
    lse_in_base_2: bool = True  # with log2e_at="exponent" it is always in base e
    reciprocal: bool = False
    tanh: str = "sigmoid"
    splits: int = 1
    scale_ds: bool = False
    atomic_dq: bool = False
    fusing: bool = True
    compiler: tuple[tuple[str, int], ...] = ()  # further options, such as AMD's matrix_instr_nonkdim


def attention(style, problem, tensors):
    """The outputs for a case's problem and inputs, by their names. With `do`, the backward runs too."""
    q, k, v = (tensors[name].transpose(1, 2).contiguous() for name in "qkv")
    batch, heads, seqlen_q, hdim = q.shape
    seqlen_k = k.shape[2]
    shift = seqlen_k - seqlen_q if problem.mask == "bottom_right" else 0
    left, right = (side if side >= 0 else 2**20 for side in problem.window)
    sizes = problem.softmax_scale, seqlen_q, seqlen_k, left - shift, right + shift
    bias = tensors["bias"].expand(batch, heads, -1, -1).contiguous() if problem.bias else None
    descales = torch.cat([tensors[f"{name}_descale"] for name in "qkv"]) if problem.dtype == "fp8" else None
    launch = {"num_warps": style.warps, "num_stages": 1, "enable_fp_fusion": style.fusing, **dict(style.compiler)}
    tile = hdim, style.block_m, style.block_n
    by_rows = triton.cdiv(seqlen_q, style.block_m), batch * heads

    o = torch.empty_like(q, dtype=q.dtype if descales is None else torch.bfloat16)
    lse = torch.empty(q.shape[:3], device=q.device)
    parts = o, lse
    if style.splits > 1:
        parts = [torch.empty(style.splits, *x.shape, device=q.device) for x in parts]
    forward[(*by_rows, style.splits)](
        q, k, v, *parts, bias, tensors.get("sink"), descales, *sizes, heads, problem.group, *tile, style.descending,
        style.scale_q, style.log2e_at, problem.softcap, style.mask_first, style.lse_in_base_2, style.reciprocal,
        style.tanh, **launch,
    )  # fmt: skip
    if style.splits > 1:
        merge[by_rows](*parts, o, lse, style.splits, seqlen_q, hdim, style.block_m, **launch)
    outputs = {"o": o.transpose(1, 2), "lse": lse}
    if "do" not in tensors:
        return outputs

    do = tensors["do"].transpose(1, 2).contiguous()
    d, dq, dk, dv = (torch.empty_like(x) for x in (lse, q, k, v))
    row_dots[by_rows](o, do, d, seqlen_q, hdim, style.block_m, **launch)
    inputs = q, k, v, do, lse, d, bias
    rest = *sizes, problem.group, *tile, style.log2e_at, style.lse_in_base_2, style.scale_ds
    dq_acc = torch.zeros(q.shape, device=q.device) if style.atomic_dq else None
    by_keys = triton.cdiv(seqlen_k, style.block_n), batch * problem.kv_heads
    key_gradients[by_keys](*inputs, dq_acc, dk, dv, *rest, **launch)
    if style.atomic_dq:
        dq = dq_acc.to(q.dtype)
    else:
        query_gradients[by_rows](*inputs, dq, *rest, **launch)
    return outputs | {"d": d, "dq": dq.transpose(1, 2), "dk": dk.transpose(1, 2), "dv": dv.transpose(1, 2)}
