"""Attention as it is defined, in float64, for a batch of heads: some rows at a time, and then some keys at a time.

Where the definition leaves a choice, it is the kernels':

- Dropout keeps the elements that the kernels' generator keeps (arith/philox.py).
- With dropout, `d` is rowsum(do * o) times 1 - dropout_p.
- Under a causal mask, ALiBi adds `slope * key`. That is `-slope * distance` plus a constant in each row, which stays
  in `lse`.
- A row with no visible key has o = 0, and lse = -inf or its sink logit.
"""

from collections.abc import Callable

import numpy as np

from fmha_ref.arith.philox import dropout_bytes, keep_threshold
from fmha_ref.mx.blocks import scale_values
from fmha_ref.problem.blocks import spans
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import HeadBatch
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import MX_BLOCK, Tensors

KEYS_AT_ONCE = 1024  # of K or V in float64
ROWS_AT_ONCE = 256
Stored = Callable[[np.ndarray], np.ndarray]  # rounds an intermediate as a tensor of some type would, maybe in place


def exactly(x: np.ndarray) -> np.ndarray:
    """The `Stored` that does not round."""
    return x


def _diagonal(problem: Problem, sequence: Sequence) -> int:
    """The key that lines up with row 0."""
    return 0 if problem.mask == "top_left" else sequence.seqlen_k - sequence.seqlen_q


def _window(problem: Problem, sequence: Sequence) -> tuple[int, int]:
    """The window's left and right side. An unbounded side becomes a number that is too large to hide any key."""
    whole = sequence.seqlen_q + sequence.seqlen_k
    left, right = (whole if side < 0 else min(side, whole) for side in problem.window)
    return left, right


def key_range(
    problem: Problem, sequence: Sequence, q_start: np.ndarray | int, q_end: np.ndarray | int
) -> tuple[np.ndarray, np.ndarray]:
    """The first key that any of the rows from `q_start` to `q_end` may see, and the end of those keys."""
    left, right = _window(problem, sequence)
    diagonal = _diagonal(problem, sequence)
    k_end = np.minimum(np.maximum(q_end + diagonal + right, 0), sequence.seqlen_k)
    k_start = np.minimum(np.maximum(0 if problem.sink_tokens else q_start + diagonal - left, 0), k_end)
    return k_start, k_end


def keys_seen(problem: Problem, sequence: Sequence, rows: slice) -> slice:
    """`key_range`, for one block of rows."""
    k_start, k_end = key_range(problem, sequence, rows.start, rows.stop)
    return slice(int(k_start), int(k_end))


def visible_keys(problem: Problem, sequence: Sequence) -> np.ndarray:
    """The keys that some row of the sequence sees. A window leaves a gap after any sink tokens."""
    seen = keys_seen(problem, sequence, slice(0, sequence.seqlen_q))
    keys = np.arange(seen.start, seen.stop)
    left, _ = _window(problem, sequence)
    return keys[(keys < problem.sink_tokens) | (keys >= _diagonal(problem, sequence) - left)]


def scaled_rows(case: Case, name: str, heads: HeadBatch, rows: slice) -> np.ndarray:
    """Some rows of an input in float64, as [heads, rows, columns], times their block scales if they have any."""
    values = heads.take(name, case.tensors[name], rows).astype(np.float64)
    scale_name = f"{name}_scale"
    if scale_name not in case.tensors:
        return values
    if name == "v":
        scales = heads.take(scale_name, case.tensors[scale_name], np.arange(rows.start, rows.stop) // MX_BLOCK)
    else:
        scales = heads.take(scale_name, case.tensors[scale_name], rows)[..., np.arange(values.shape[-1]) // MX_BLOCK]
    return values * scale_values(scales)


def input_rows(case: Case, name: str, heads: HeadBatch, rows: slice) -> np.ndarray:
    """As `scaled_rows`, and times the descale of an fp8 tensor."""
    values = scaled_rows(case, name, heads, rows)
    if f"{name}_descale" in case.tensors:
        values *= case.tensors[f"{name}_descale"]
    return values


class ExactHeads:
    """Attention for a batch of query heads. Every array has the heads first.

    `stored` rounds every intermediate that plain PyTorch attention would keep in a tensor.
    """

    def __init__(self, case: Case, heads: HeadBatch, stored: Stored = exactly) -> None:
        self.case = case
        self.problem = case.problem
        self.heads = heads
        self.stored = stored
        # What `of_rows` leaves for `add_keys`. With an infinite maximum, a row that has not been computed has P = 0.
        shape = len(heads), heads.sequence.seqlen_q if case.pass_ != "forward" else 0, 1
        self._m = np.full(shape, np.inf)
        self._row_sum = np.ones(shape)
        self._d = np.zeros(shape)

    def of_rows(self, rows: slice, keys: slice) -> Tensors:
        """These rows of o, lse, d, dq and dbias, and their terms of dsink. `keys` are those that they may see."""
        problem = self.problem
        s, cap_slope = self.scores(rows, keys)
        sink = self._per_head("sink") if problem.sink_logits else -np.inf
        m = np.maximum(s.max(axis=2, keepdims=True, initial=-np.inf), sink)
        m[m == -np.inf] = 0
        p = np.exp(np.subtract(s, m, out=s), out=s)
        p_sink = np.exp(sink - m)
        row_sum = p.sum(axis=2, keepdims=True) + p_sink
        lse = m + np.log(row_sum)
        row_sum[row_sum == 0] = 1
        p = self.stored(np.divide(p, row_sum, out=p))
        factors = self._dropout_factors(rows, keys)
        o = self.stored(self._weighted_sum(p if factors is None else p * factors, "v", keys))
        outputs = {"o": o, "lse": lse[..., 0]}
        if self.case.pass_ == "forward":
            return outputs

        do = self.input("do", rows)
        d = (do * o).sum(axis=2, keepdims=True)
        self._m[:, rows] = m
        self._row_sum[:, rows] = row_sum
        self._d[:, rows] = d
        ds = self._ds(p, factors, do, d, keys)
        if problem.bias:
            outputs["dbias"] = ds
        if problem.sink_logits:
            outputs["dsink"] = -(p_sink / row_sum * d).sum(axis=(1, 2))
        dq = self._weighted_sum(ds if cap_slope is None else ds * cap_slope, "k", keys) * problem.softmax_scale
        return outputs | {"d": d[..., 0] * (1 - problem.dropout_p), "dq": dq}

    def add_keys(self, keys: slice, dk: np.ndarray, dv: np.ndarray) -> None:
        """Add to these keys' dK and dV the terms of each row that `of_rows` has computed."""
        for rows in spans(0, self.heads.sequence.seqlen_q, ROWS_AT_ONCE):
            seen = keys_seen(self.problem, self.heads.sequence, rows)
            seen = slice(max(seen.start, keys.start), min(seen.stop, keys.stop))
            if seen.start >= seen.stop:
                continue
            s, cap_slope = self.scores(rows, seen)
            p = np.exp(np.subtract(s, self._m[:, rows], out=s), out=s)
            p = self.stored(np.divide(p, self._row_sum[:, rows], out=p))
            factors = self._dropout_factors(rows, seen)
            do = self.input("do", rows)
            ds = self._ds(p, factors, do, self._d[:, rows], seen)
            if cap_slope is not None:
                ds *= cap_slope
            within = slice(seen.start - keys.start, seen.stop - keys.start)
            dv[:, within] += (p if factors is None else p * factors).mT @ do
            dk[:, within] += ds.mT @ self.input("q", rows) * self.problem.softmax_scale

    def input(self, name: str, rows: slice) -> np.ndarray:
        """`input_rows` of these heads."""
        return input_rows(self.case, name, self.heads, rows)

    def _per_head(self, name: str) -> np.ndarray:
        """Each head's ALiBi slope or sink logit, as [heads, 1, 1]."""
        return self.heads.take(name, self.case.tensors[name], slice(0, 1))[..., None].astype(np.float64)

    def _dots(self, by_row: np.ndarray, name: str, keys: slice) -> np.ndarray:
        """Q K^T or dO V^T."""
        dots = np.empty((*by_row.shape[:2], keys.stop - keys.start))
        for part in spans(0, dots.shape[2], KEYS_AT_ONCE):
            by_key = self.input(name, slice(keys.start + part.start, keys.start + part.stop))
            np.matmul(by_row, by_key.mT, out=dots[..., part])
        return dots

    def _weighted_sum(self, weights: np.ndarray, name: str, keys: slice) -> np.ndarray:
        """P V or dS K."""
        total = np.zeros((*weights.shape[:2], self.case.tensors[name].shape[-1]))
        for part in spans(0, weights.shape[2], KEYS_AT_ONCE):
            total += weights[..., part] @ self.input(name, slice(keys.start + part.start, keys.start + part.stop))
        return total

    def scores(self, rows: slice, keys: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """The logits, with -inf where hidden, and the soft cap's derivative."""
        problem = self.problem
        sequence = self.heads.sequence
        cap_slope = None
        key = np.arange(keys.start, keys.stop)
        own_key = np.arange(rows.start, rows.stop)[:, None] + _diagonal(problem, sequence)
        s = self._dots(self.input("q", rows), "k", keys)
        s *= problem.softmax_scale
        if problem.softcap:
            tanh = np.tanh(s / problem.softcap)
            s = problem.softcap * tanh
            cap_slope = 1 - tanh * tanh
        if problem.bias:
            s += self.heads.take("bias", self.case.tensors["bias"][..., keys], rows).astype(np.float64)
        if problem.alibi:
            s += self._per_head("alibi_slopes") * (key if problem.causal else -np.abs(key - own_key))
        if problem.mask != "none":
            left, right = _window(problem, sequence)
            hidden = (key > own_key + right) | ((key < own_key - left) & (key >= problem.sink_tokens))
            np.copyto(s, -np.inf, where=hidden)
        return self.stored(s), cap_slope

    def _ds(self, p: np.ndarray, factors: np.ndarray | None, do: np.ndarray, d: np.ndarray, keys: slice) -> np.ndarray:
        """The gradient of the logits."""
        dp = self.stored(self._dots(do, "v", keys))
        if factors is not None:
            dp *= factors
        dp -= d
        dp *= p
        return self.stored(dp)

    def _dropout_factors(self, rows: slice, keys: slice) -> np.ndarray | None:
        problem = self.problem
        if not problem.dropout_p:
            return None
        tile = (rows.start, rows.stop - rows.start, keys.start, keys.stop - keys.start)
        drawn = [
            dropout_bytes(problem.dropout_seed, problem.dropout_offset, sequence.batch * problem.heads + head, *tile).T
            for sequence, head in self.heads.slices
        ]
        return (keep_threshold(problem.dropout_p) >= np.stack(drawn)) / (1 - problem.dropout_p)
