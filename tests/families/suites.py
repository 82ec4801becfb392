"""The pass rule of flash-attention's and AITER's test suites."""

import math

import numpy as np

from fmha_ref.arith.philox import dropout_bytes, keep_threshold
from fmha_ref.backends import float64
from fmha_ref.problem.tensors import head_of


def in_16_bits(case, sequence, head):
    """The suites' yardstick: attention and its gradients with every step's result rounded to the inputs' type."""
    p, rows, keys = case.problem, sequence.seqlen_q, sequence.seqlen_k
    q, k, v, do = (head_of(p, name, case.tensors[name], sequence, head) for name in ("q", "k", "v", "do"))

    def narrow(x, dtype=q.dtype):
        return x.astype(dtype).astype(np.float32)

    q, k, v, do = map(narrow, (q, k, v, do))
    gain, kept = 1 / (1 - p.dropout_p), np.ones((rows, keys), bool)
    if p.dropout_p:
        drawn = dropout_bytes(p.dropout_seed, p.dropout_offset, sequence.batch * p.heads + head, 0, rows, 0, keys)
        kept = keep_threshold(p.dropout_p) >= drawn.T
    k, v = narrow(k * p.softmax_scale), narrow(v * gain)
    s, ahead = narrow(q @ k.T), np.arange(keys) - np.arange(rows)[:, None] - (keys - rows)
    if p.bias:
        s = narrow(s + head_of(p, "bias", case.tensors["bias"], sequence, head))
    if p.alibi:
        s -= case.tensors["alibi_slopes"][sequence.batch, head] * np.abs(ahead, dtype=np.float32)
    left, right = (math.inf if side < 0 or p.mask == "none" else side for side in p.window)
    s[(ahead < -left) | (ahead > right)] = -np.inf
    weights = np.exp(s - s.max(axis=1, keepdims=True, initial=-1e30))
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
    dropped, dp = narrow(weights) * kept, narrow(do @ v.T) * kept
    saved = weights if p.alibi else narrow(weights)  # a float32 bias makes the softmax a float32 step
    ds = narrow(saved * (dp - (saved * dp).sum(axis=1, keepdims=True)))
    dk, dv = narrow(ds.T @ q) * p.softmax_scale, narrow(dropped.T @ do) * gain
    return {"o": narrow(dropped @ v), "dq": narrow(ds @ k), "dk": narrow(dk), "dv": narrow(dv)}


def errors(case, outputs=None):
    """By tensor, the largest error on the case's selection: of `outputs`, or else of the yardstick."""
    truth, slices, found = float64.attention(case), case.selection.slices(case.problem), {}
    coarse = None if outputs else [in_16_bits(case, *each) for each in slices]
    for name in ("o", "dq", "dk", "dv"):
        dtype = case.tensors["q"].dtype
        true = np.stack([head_of(case.problem, name, truth[name], *each) for each in slices])
        if outputs:
            got = np.stack([head_of(case.problem, name, outputs[name], *each) for each in slices])
        else:
            got = np.stack([each[name] for each in coarse])
            got = got.sum(axis=0).astype(dtype) if name in ("dk", "dv") else got
        found[name] = np.abs(got.astype(np.float64) - true.astype(dtype).astype(np.float64)).max()  # rounded, as theirs
    return found
