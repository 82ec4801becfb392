"""The reference that CK's runners compute on the CPU, bit for bit. A backward's kernel reads its `o` and `lse`.

It is float32 attention in plain loops. P is normalised first, and then rounded to the type of the inputs.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import format_of
from fmha_ref.arith.host_math import expf, logf, product_in_order, sum_in_order, tanhf
from fmha_ref.arith.philox import dropout_bytes, keep_threshold
from fmha_ref.mx.blocks import dequantise
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import Tensors, head_of
from fmha_ref.tiles.mask import Window

_BLOCK_ROWS = 128
_ZERO = np.float32(0)
_ONE = np.float32(1)


@dataclass(frozen=True)
class HostReference:
    """One program's reference. Its matrices are [keys, rows] here, as a model's tiles are."""

    p_cast: Cast
    output_cast: Cast
    backward: bool  # It is a backward's, which applies dropout before the cast of P.
    scales_dropout_last: bool = False  # The gradients take 1 / (1 - p) after their sums, and not in P and dP.
    sinks_look_ahead: bool = False

    def head(
        self, problem: Problem, inputs: Tensors, sequence: Sequence, head: int, rows: Collection[int] | None = None
    ) -> Tensors:
        """One query head's `o` and `lse`, at least in these rows. If the inputs have `do`, its gradients too."""
        with ieee_mode(), np.errstate(all="ignore"):
            return _Head(self, problem, inputs, sequence, head).run(rows)


class _Head:
    def __init__(self, rules: HostReference, problem: Problem, inputs: Tensors, sequence: Sequence, head: int) -> None:
        self.rules = rules
        self.problem = problem
        self.sequence = sequence
        self.head = head
        self.parts = {name: head_of(problem, name, x, sequence, head) for name, x in inputs.items() if x.ndim > 1}
        self.q, self.k, self.v = map(self._values, "qkv")
        self.sink = inputs["sink"][head] if problem.sink_logits else None
        self.scale = np.float32(problem.softmax_scale)
        self.p_scale = self.o_scale = _ONE
        if problem.dtype == "fp8":
            self.scale = self.scale * inputs["q_descale"][0] * inputs["k_descale"][0]
            self.p_scale = np.float32(format_of(inputs["v"].dtype).largest)
            self.o_scale = inputs["v_descale"][0] / self.p_scale
        self.keep = np.float32(1 - float(np.float32(problem.dropout_p)))
        self.undrop = np.float32(1 / float(self.keep))

    def _values(self, name: str) -> np.ndarray:
        if f"{name}_scale" in self.parts:
            return dequantise(self.parts[name], self.parts[f"{name}_scale"], axis=0 if name == "v" else 1)
        return self.parts[name].astype(np.float32)

    def run(self, only_rows: Collection[int] | None) -> Tensors:
        seqlen_q = self.sequence.seqlen_q
        cast = self.rules.output_cast
        sums = {"o": np.zeros((seqlen_q, self.problem.hdim_v), np.float32)}
        lse = np.zeros(seqlen_q, np.float32)
        has_gradients = "do" in self.parts
        if has_gradients:
            sums |= {"dq": np.zeros_like(self.q), "dk": np.zeros_like(self.k), "dv": np.zeros_like(self.v)}
            if self.problem.bias:
                sums["dbias"] = np.zeros((seqlen_q, self.sequence.seqlen_k), np.float32)
        starts: Collection[int] = range(0, seqlen_q, _BLOCK_ROWS)
        if only_rows is not None and not has_gradients:
            starts = {row - row % _BLOCK_ROWS for row in only_rows}
        for q_start in starts:
            rows = slice(q_start, min(q_start + _BLOCK_ROWS, seqlen_q))
            p, lse[rows] = self._softmax(self._scores(rows))
            kept = self._kept(rows)
            sums["o"][rows] = cast.round(product_in_order(self.v.T, self._p_for_v(p, kept)).T * self.o_scale)
            if has_gradients:
                self._add_gradients(sums, rows, p, kept)
        if has_gradients:
            last = self.undrop if self.rules.scales_dropout_last else _ONE
            sums["dv"] *= last
            sums["dq"] *= self.scale * last
            sums["dk"] *= self.scale * last
        return {"lse": lse} | {name: cast.encode(x) for name, x in sums.items()}

    def _scores(self, rows: slice) -> np.ndarray:
        problem = self.problem
        s = product_in_order(self.k, self.q[rows].T) * self.scale
        if problem.softcap:
            cap = np.float32(problem.softcap)
            s = cap * tanhf(s / cap)
        if problem.bias:
            s += self.parts["bias"][rows].T.astype(np.float32)
        if problem.alibi:
            key = np.arange(self.sequence.seqlen_k)[:, None]
            diagonal = 0 if problem.mask == "top_left" else self.sequence.seqlen_k - self.sequence.seqlen_q
            own_key = np.arange(rows.start, rows.stop) + diagonal
            s += self.parts["alibi_slopes"] * (key if problem.causal else -abs(key - own_key)).astype(np.float32)
        window = Window.of(problem, self.sequence, row_tail=True)
        if window.y < self.sequence.seqlen_q:  # Sink tokens matter only if the left side hides a key.
            window = window._replace(sinks=problem.sink_tokens, sinks_look_ahead=self.rules.sinks_look_ahead)
            window = window._replace(sink_rows=window.keys)
        window.hide(s[None], 0, rows.start)
        return s

    def _softmax(self, s: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """P and LSE. The sink logit is one more key, after the last."""
        if self.sink is not None:
            s = np.concatenate([s, np.full((1, s.shape[1]), self.sink)])
        m = np.fmax.reduce(s, axis=0, initial=-np.inf)
        m[m == -np.inf] = 0
        p = expf(s - m)
        row_sum = sum_in_order(p)
        p *= np.where(row_sum == 0, _ONE, 1 / row_sum)
        return p[: self.sequence.seqlen_k], m + logf(row_sum)

    def _kept(self, rows: slice) -> np.ndarray | None:
        problem = self.problem
        if not problem.dropout_p:
            return None
        index = self.sequence.batch * problem.heads + self.head
        tile = (rows.start, rows.stop - rows.start, 0, self.sequence.seqlen_k)
        drawn = dropout_bytes(problem.dropout_seed, problem.dropout_offset, index, *tile)
        return drawn <= keep_threshold(problem.dropout_p)

    def _p_for_v(self, p: np.ndarray, kept: np.ndarray | None) -> np.ndarray:
        cast = self.rules.p_cast
        if self.rules.backward:
            return cast.round(_dropped(p, kept, self.undrop))
        p = cast.round(p * self.p_scale)
        return p if kept is None else cast.round(_dropped(p, kept, self.undrop))

    def _add_gradients(self, sums: Tensors, rows: slice, p: np.ndarray, kept: np.ndarray | None) -> None:
        cast = self.rules.p_cast
        late = self.rules.scales_dropout_last
        do = self.parts["do"][rows].astype(np.float32)
        d = sum_in_order((do * sums["o"][rows] * (self.keep if late else _ONE)).T)
        dp = _dropped(product_in_order(self.v, do.T), kept, _ONE if late else self.undrop)
        ds = cast.round(p * (dp - d))
        if self.problem.bias:
            sums["dbias"][rows] = ds.T
        product_in_order(cast.round(_dropped(p, kept, _ONE if late else self.undrop)), do, sums["dv"])
        product_in_order(ds, self.q[rows], sums["dk"])
        sums["dq"][rows] = product_in_order(self.k.T, ds).T


def _dropped(x: np.ndarray, kept: np.ndarray | None, factor: np.float32) -> np.ndarray:
    return x if kept is None else np.where(kept, x * factor, _ZERO)
