"""The `float64` backend: attention as it is defined, in blocks of rows. A kernel's accuracy is measured against it.

Where the definition leaves a choice, it is the kernels':

- Dropout keeps the elements that the kernels' generator keeps (arith/philox.py).
- With dropout, `d` is rowsum(do * o) times 1 - dropout_p.
- Under a causal mask, ALiBi adds `slope * key`. That is `-slope * distance` plus a constant in each row, which stays
  in `lse`.
- A row with no visible key has o = 0, and lse = -inf or its sink logit.
"""

from collections.abc import Callable

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.philox import dropout_bytes, keep_threshold
from fmha_ref.backends.interface import Run, Settings
from fmha_ref.families.common import USUAL_FEATURES
from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.mx.blocks import dequantise
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import Tensors, head_of, logical_shapes, output_names
from fmha_ref.problem.untouched import untouched_zeros

_BLOCK_ROWS = 256
_BLOCK_SCORES = 2**21  # 16 MiB; about six such arrays live at once
Stored = Callable[[np.ndarray], np.ndarray]  # rounds an intermediate as a tensor of some type would


def _exactly(x: np.ndarray) -> np.ndarray:
    return x


def run(case: Case, settings: Settings) -> Run:
    """Run float64 attention on a case. It needs no kernel."""
    if case.kernel:  # The spec is not used, but a file that is written keeps it, so it must be valid.
        family_of(Spec.parse(case.kernel))
    tensors = attention(case, settings.progress)
    outputs = {name: tensors[name] for name in output_names(case.problem, case.pass_) if name in tensors}
    return Run(case=case, backend="float64", outputs=outputs, kernel=None)


def attention(case: Case, progress: Callable[[float], None] | None = None) -> Tensors:
    """Every output of the case's pass but `dq_acc`, and always `o` and `lse`, from the inputs alone.

    Only what `case.selection.covered` names is meaningful. `progress` is called with the share that is done.
    """
    problem = case.problem
    if missing := problem.features.difference(USUAL_FEATURES):
        raise NotModelled(f"float64 attention is not defined with {' or '.join(sorted(missing))}")
    shapes = logical_shapes(problem)
    names = output_names(problem, "forward" if case.pass_ == "forward" else "both")
    outputs = {name: untouched_zeros(shapes[name], np.float64) for name in names if name != "dq_acc"}
    slices = case.selection.slices(problem)
    with ieee_mode(), np.errstate(all="ignore"):
        for done, (sequence, head) in enumerate(slices, 1):
            _run_head(case, sequence, head, outputs)
            if progress:
                progress(done / len(slices))
    return outputs


def _run_head(case: Case, sequence: Sequence, head: int, outputs: Tensors) -> None:
    """Add one head's results to the outputs, a block of rows at a time."""
    problem = case.problem
    exact = ExactHead(case, sequence, head)
    parts = {name: head_of(problem, name, x, sequence, head) for name, x in outputs.items() if name != "dsink"}
    if problem.min_seqlen_q and sequence.seqlen_q <= problem.min_seqlen_q:  # the forward leaves it unwritten
        del parts["o"], parts["lse"]
    chosen = None if case.selection.rows is None else np.sort(case.selection.rows)
    step = min(max(_BLOCK_SCORES // max(sequence.seqlen_k, 1), 1), _BLOCK_ROWS)
    for q_start in range(0, sequence.seqlen_q, step):
        rows = slice(q_start, min(q_start + step, sequence.seqlen_q))
        k_start, k_end = key_range(problem, sequence, rows.start, rows.stop)
        keys = slice(int(k_start), int(k_end))
        # A chosen key's gradient needs every row that sees it.
        if chosen is not None and not (_holds(rows, chosen) or (exact.do is not None and _holds(keys, chosen))):
            continue
        for name, values in exact.block(rows, keys).items():
            if name in ("dk", "dv"):
                parts[name][keys] += values
            elif name == "dbias":
                parts[name][rows, keys] += values
            elif name == "dsink":
                outputs[name][head] += values
            elif name in parts:
                parts[name][rows] = values


def row_block(case: Case, sequence: Sequence, head: int, rows: slice, stored: Stored = _exactly) -> Tensors:
    """These rows of o, lse, d and dq in one head, and their terms of dk and dv.

    `stored` rounds every intermediate that plain PyTorch attention would keep in a tensor.
    """
    with ieee_mode(), np.errstate(all="ignore"):
        return ExactHead(case, sequence, head).block(rows, slice(0, sequence.seqlen_k), stored)


def _holds(span: slice, chosen: np.ndarray) -> bool:
    return bool(np.searchsorted(chosen, span.start) < np.searchsorted(chosen, span.stop))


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
    k_end = np.clip(q_end + diagonal + right, 0, sequence.seqlen_k)
    k_start = np.clip(0 if problem.sink_tokens else q_start + diagonal - left, 0, k_end)
    return k_start, k_end


def input_values(case: Case, name: str, sequence: Sequence, head: int) -> np.ndarray:
    """One head's part of an input in float64, times its scales if it has any."""
    problem = case.problem
    inputs = case.inputs
    elements = head_of(problem, name, inputs[name], sequence, head)
    if f"{name}_scale" in inputs:
        scales = head_of(problem, f"{name}_scale", inputs[f"{name}_scale"], sequence, head)
        return dequantise(elements, scales, axis=0 if name == "v" else 1, dtype=np.float64)
    return elements.astype(np.float64) * inputs.get(f"{name}_descale", 1.0)


class ExactHead:
    """Attention for one query head of one sequence."""

    def __init__(self, case: Case, sequence: Sequence, head: int) -> None:
        problem = case.problem
        inputs = case.inputs

        def part(name: str) -> np.ndarray:
            return head_of(problem, name, inputs[name], sequence, head)

        self.problem = problem
        self.sequence = sequence
        self.head = head
        self.q, self.k, self.v = (input_values(case, name, sequence, head) for name in "qkv")
        self.do = input_values(case, "do", sequence, head) if "do" in inputs else None
        self.bias = part("bias") if problem.bias else None  # in its own type: it is as large as all the scores
        self.slope = float(part("alibi_slopes")) if problem.alibi else 0.0
        self.sink = float(part("sink")) if problem.sink_logits else -np.inf

    def _scores(self, rows: slice, keys: slice) -> tuple[np.ndarray, np.ndarray | None]:
        """The logits, with -inf where hidden, and the soft cap's derivative."""
        problem = self.problem
        cap_slope = None
        key = np.arange(keys.start, keys.stop)
        own_key = np.arange(rows.start, rows.stop)[:, None] + _diagonal(problem, self.sequence)
        s = self.q[rows] @ self.k[keys].T
        s *= problem.softmax_scale
        if problem.softcap:
            tanh = np.tanh(s / problem.softcap)
            s = problem.softcap * tanh
            cap_slope = 1 - tanh * tanh
        if self.bias is not None:
            s += self.bias[rows, keys].astype(np.float64)
        if problem.alibi:
            s += self.slope * (key if problem.causal else -np.abs(key - own_key))
        if problem.mask != "none":
            left, right = _window(problem, self.sequence)
            s[(key > own_key + right) | ((key < own_key - left) & (key >= problem.sink_tokens))] = -np.inf
        return s, cap_slope

    def _dropout_factors(self, rows: slice, keys: slice) -> np.ndarray | None:
        problem = self.problem
        if not problem.dropout_p:
            return None
        index = self.sequence.batch * problem.heads + self.head
        tile = (rows.start, rows.stop - rows.start, keys.start, keys.stop - keys.start)
        drawn = dropout_bytes(problem.dropout_seed, problem.dropout_offset, index, *tile)
        return np.ascontiguousarray(keep_threshold(problem.dropout_p) >= drawn.T) / (1 - problem.dropout_p)

    def block(self, rows: slice, keys: slice, stored: Stored = _exactly) -> Tensors:
        """These rows' outputs, and their terms of the sums over rows."""
        s, cap_slope = self._scores(rows, keys)
        s = stored(s)
        m = s.max(axis=1, keepdims=True, initial=self.sink)
        m[m == -np.inf] = 0
        p = np.exp(np.subtract(s, m, out=s), out=s)
        p_sink = np.exp(self.sink - m)
        row_sum = p.sum(axis=1, keepdims=True) + p_sink
        lse = m + np.log(row_sum)
        row_sum[row_sum == 0] = 1
        p = stored(np.divide(p, row_sum, out=p))
        factors = self._dropout_factors(rows, keys)
        kept = p if factors is None else p * factors
        o = stored(kept @ self.v[keys])
        outputs = {"o": o, "lse": lse[:, 0]}
        if self.do is None:
            return outputs

        do = self.do[rows]
        d = (do * o).sum(axis=1, keepdims=True)
        dp = stored(do @ self.v[keys].T)
        ds = stored(p * ((dp if factors is None else dp * factors) - d))
        if self.bias is not None:
            outputs["dbias"] = ds
        if self.problem.sink_logits:
            outputs["dsink"] = -(p_sink / row_sum * d).sum()
        if cap_slope is not None:
            ds = ds * cap_slope
        dq = ds @ self.k[keys] * self.problem.softmax_scale
        dk = ds.T @ self.q[rows] * self.problem.softmax_scale
        return outputs | {"d": d[:, 0] * (1 - self.problem.dropout_p), "dv": kept.T @ do, "dk": dk, "dq": dq}
