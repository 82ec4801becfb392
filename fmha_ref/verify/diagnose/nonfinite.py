"""Tracing a NaN or an infinity in the model's output back to the input or the operation that made it."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.problem.blocks import spans
from fmha_ref.problem.tensors import KEY_SIDE
from fmha_ref.tiles.work import Rect
from fmha_ref.verify.blocks import SIDE_OF, Block, as_matrix, block_at, head_matrix, heads_of
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.products import HeadInput
from fmha_ref.verify.replay import Replayer

# The steps of a tile, by their names in a trace. Their values are [rows, keys], [rows, ...] and [keys, ...].
_BY_SCORE = {
    "s": "the score S",
    "p": "P = exp2(...)",
    "dp": "dP = dO V^T",
    "ds": "dS = P (dP - D)",
    "p_cast": "the cast of P",
    "ds_cast": "the cast of dS",
}
_BY_ROW = {"alpha": "the rescale factor", "l": "the row sum", "o_acc": "the sum P V", "dq_partial": "the sum dS K"}
_BY_KEY = {"dv_acc": "the sum P^T dO", "dk_acc": "the sum dS^T Q"}
# For each output, the steps that lead to it, and the inputs that it reads.
_FEEDS = {
    "o": ("s", "p", "p_cast", "alpha", "l", "o_acc"),
    "lse": ("s", "p", "alpha", "l"),
    "dv": ("s", "p", "p_cast", "dv_acc"),
    "dk": ("s", "p", "dp", "ds", "ds_cast", "dk_acc"),
    "dq": ("s", "p", "dp", "ds", "ds_cast", "dq_partial"),
}
_ROWS_AT_ONCE = 4096
_READS = {"o": "q k v", "lse": "q k", "d": "o do", "dv": "q k do lse", "dk": "q k v do o lse", "dq": "q k v do o lse"}


@dataclass(frozen=True)
class Origin:
    """Where the first NaN or infinity of an output began."""

    output: str
    operation: str  # a name of `trace`; or "input", or "output" for the steps after the last tile
    batch: int
    head: int
    row: int | None
    key: int | None
    text: str


def first_origin(comparison: Comparison) -> Origin | None:
    """Trace the first row that is not finite, in the first output that has one."""
    case = comparison.case
    for name in [name for name in comparison.not_finite if name in SIDE_OF]:
        output = comparison.expected[name]
        covered = np.broadcast_to(case.covered(name, output), output.shape)
        for sequence, head in heads_of(case, name):
            values = widen(head_matrix(case.problem, name, output, sequence, head))
            bad = _is_bad(name, values) & head_matrix(case.problem, name, covered, sequence, head)
            if bad.any():
                row, column = np.argwhere(bad)[0].tolist()
                block = block_at(comparison.resolved, SIDE_OF[name], sequence, head, row)
                what = f"{name} is {float(values[row, column])} at {'key' if block.side == 'keys' else 'row'} {row}"
                return _traced(comparison, name, block, row, what)
    return None


def _is_bad(name: str, values: np.ndarray) -> np.ndarray:
    """LSE is rightly infinite in a row that has no key."""
    return np.isnan(values) if name == "lse" else ~np.isfinite(values)


def _traced(comparison: Comparison, name: str, block: Block, at: int, what: str) -> Origin:
    """`at` is the output's bad row, which for dK and dV is a key, and `what` says so in words."""
    replayer = Replayer.of(comparison)
    pipeline = comparison.resolved.passes[block.direction].pipeline
    sequence = block.sequence
    kind = "dq" if name.startswith("dq") else name

    def origin(operation: str, head: int, row: int | None, key: int | None, text: str) -> Origin:
        place = f"batch {sequence.batch}, head {head}"
        return Origin(name, operation, sequence.batch, head, row, key, f"{what} of {place}. {text}")

    for head in block.heads(replayer.problem):
        if text := _bad_input(replayer, kind, block, head, at):
            return origin("input", head, None, None, text)
    for head in block.heads(replayer.problem) if kind in _FEEDS else ():
        replay = replayer.replay(pipeline, block, head, _FEEDS[kind])
        steps = [(step, tile, x) for tile, seen in replay.tiles.items() for step, x in seen.items()]
        for step, tile, x in sorted(steps, key=lambda each: each[0] in ("dq_partial", *_BY_KEY)):
            if hit := _first_bad(step, tile, x, block.side == "keys", at):
                row, key, value = hit
                places = [
                    f"{noun} {n}" + (f" (padding: there are {length})" if n >= length else "")
                    for noun, n, length in (("row", row, sequence.seqlen_q), ("key", key, sequence.seqlen_k))
                    if n is not None
                ]
                if key is None:
                    places.append(f"in the tile from key {tile.k_start}")
                operation = (_BY_SCORE | _BY_ROW | _BY_KEY)[step]
                return origin(step, head, row, key, f"It begins with {operation}: {value} at {', '.join(places)}")
    row, key = (None, at) if block.side == "keys" else (at, None)
    last = {"o": "the division by the row sum, or the cast", "lse": "the logarithm", "d": "the sum O dO"}
    steps_text = last.get(kind, "the sum, scale or cast")
    return origin("output", block.head, row, key, f"It begins in the last steps: {steps_text}")


def _bad_input(replayer: Replayer, kind: str, block: Block, head: int, at: int) -> str | None:
    """Look in row `at` of the inputs that have the output's rows, and in the whole head of the others."""
    tensors = replayer.case.tensors | replayer.earlier
    for name in _READS[kind].split():
        whole = head_matrix(replayer.problem, name, tensors[name], block.sequence, head)
        is_like_output = (name in KEY_SIDE) == (block.side == "keys")
        for rows in [slice(at, at + 1)] if is_like_output else spans(0, len(whole), _ROWS_AT_ONCE):
            if name in ("o", "lse"):
                values = widen(whole[rows])
            else:
                values = HeadInput(replayer.case, name, block.sequence, head).rows(rows.start, rows.stop)
            for row, column in np.argwhere(_is_bad(name, values))[:1].tolist():
                place = f"row {rows.start + row}, column {column}"
                return f"It comes from the input {name}, which is {values[row, column]} at {place}"
    return None


def _first_bad(
    step: str, tile: Rect, values: np.ndarray, by_keys: bool, at: int
) -> tuple[int | None, int | None, float] | None:
    """The row, the key and the value of a step's first bad element in row `at`, or with `by_keys` at that key."""
    values = as_matrix(values).T if by_keys and step in _BY_SCORE else as_matrix(values)
    index = at - (tile.k_start if by_keys else tile.q_start)
    if not 0 <= index < len(values):
        return None
    line = values[index]
    is_masked = (line == -np.inf) & (step == "s")
    bad = np.flatnonzero(~np.isfinite(line) & ~is_masked)
    if not len(bad):
        return None
    other = (tile.q_start if by_keys else tile.k_start) + int(bad[0]) if step in _BY_SCORE else None
    return (other, at, float(line[bad[0]])) if by_keys else (at, other, float(line[bad[0]]))
