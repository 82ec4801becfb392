"""From a NaN or an infinity in a model's output to the first operation that made one."""

from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.problem.tensors import KEY_SIDE, head_of
from fmha_ref.tiles.schedule import Work
from fmha_ref.verify.blocks import SIDES, Block, as_matrix, block_at, heads_of
from fmha_ref.verify.compare import Comparison
from fmha_ref.verify.products import operand_of
from fmha_ref.verify.replay import Replayer, Tape, workgroups

# In the order of a tile's steps. Those in the first table have a column for each key.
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
_FEEDS = {
    "o": ("s", "p", "p_cast", "alpha", "l", "o_acc"),
    "lse": ("s", "p", "alpha", "l"),
    "dv": ("s", "p", "p_cast", "dv_acc"),
    "dk": ("s", "p", "dp", "ds", "ds_cast", "dk_acc"),
    "dq": ("s", "p", "dp", "ds", "ds_cast", "dq_partial"),
}
_READS = {"o": "q k v", "lse": "q k", "d": "o do", "dv": "q k do lse", "dk": "q k v do o lse", "dq": "q k v do o lse"}


@dataclass(frozen=True)
class Origin:
    output: str
    operation: str  # a name of `trace`; or "input", or "output" for the steps after the last tile
    batch: int
    head: int
    row: int | None
    key: int | None
    text: str


def first_origin(found: Comparison, name: str) -> Origin | None:
    """For the first row of this output that is not finite. An LSE is infinite by right where a row has no key."""
    case, side = found.case, SIDES[name]
    covered = np.broadcast_to(
        case.selection.covered(case.problem, name, found.expected[name].shape), found.expected[name].shape
    )
    for sequence, head in heads_of(case, name):
        values, chosen = (
            as_matrix(head_of(case.problem, name, x, sequence, head)) for x in (found.expected[name], covered)
        )
        bad = (np.isnan(widen(values)) if name == "lse" else ~np.isfinite(widen(values))) & chosen
        if bad.any():
            row, column = np.argwhere(bad)[0].tolist()
            block = block_at(found.resolved, side, sequence, head, row)
            what = f"{name} is {float(values[row, column])} at {'key' if side == 'keys' else 'row'} {row}"
            return _traced(found, name, block, row, what)
    return None


def _traced(found: Comparison, name: str, block: Block, at: int, what: str) -> Origin:
    replayer, sequence, kind = Replayer.of(found), block.sequence, "dq" if name.startswith("dq") else name

    def origin(operation: str, head: int, row: int | None, key: int | None, text: str) -> Origin:
        place = f"batch {sequence.batch}, head {head}"
        return Origin(name, operation, sequence.batch, head, row, key, f"{what} of {place}. {text}")

    for head in block.heads(replayer.problem):
        if text := _bad_input(replayer, kind, block, head, at):
            return origin("input", head, None, None, text)
    for head in block.heads(replayer.problem) if kind in _FEEDS else ():
        tape = Tape(*_FEEDS[kind])
        with ieee_mode(), np.errstate(all="ignore"):
            list(
                workgroups(replayer.head(found.resolved.passes[block.direction].pipeline, sequence, head, tape), block)
            )
        steps = [(step, tile, x) for tile, seen in tape.tiles.items() for step, x in seen.items()]
        for step, tile, x in sorted(steps, key=lambda each: each[0] in ("dq_partial", *_BY_KEY)):
            if hit := _first_bad(step, tile, x, block.side == "keys", at):
                row, key, value = hit
                places = [
                    f"{noun} {n}" + (f" (padding: there are {length})" if n >= length else "")
                    for noun, n, length in (("row", row, sequence.seqlen_q), ("key", key, sequence.seqlen_k))
                    if n is not None
                ]
                places += [f"in the tile from key {tile.left}"] * (key is None)
                operation = (_BY_SCORE | _BY_ROW | _BY_KEY)[step]
                return origin(step, head, row, key, f"It begins with {operation}: {value} at {', '.join(places)}")
    row, key = (None, at) if block.side == "keys" else (at, None)
    last = {"o": "the division by the row sum, or the cast", "lse": "the logarithm", "d": "the sum O dO"}
    return origin(
        "output", block.head, row, key, f"It begins in the last steps: {last.get(kind, 'the sum, scale or cast')}"
    )


def _bad_input(replayer: Replayer, kind: str, block: Block, head: int, at: int) -> str | None:
    """In the output's own row of a tensor on its side, or anywhere in the head of one on the other."""
    tensors = replayer.case.tensors | replayer.earlier
    for name in _READS[kind].split():
        if name in ("o", "lse"):
            values = as_matrix(widen(head_of(replayer.problem, name, tensors[name], block.sequence, head)))
        else:
            values = operand_of(replayer.case, name, block.sequence, head)
        bad = np.isnan(values) if name == "lse" else ~np.isfinite(values)
        if (name in KEY_SIDE) == (block.side == "keys"):
            bad[:at] = bad[at + 1 :] = False
        if bad.any():
            row, column = np.argwhere(bad)[0].tolist()
            return f"It comes from the input {name}, which is {values[row, column]} at row {row}, column {column}"
    return None


def _first_bad(
    step: str, tile: Work, values: np.ndarray, by_keys: bool, at: int
) -> tuple[int | None, int | None, float] | None:
    """The row, the key and the value of a step's first bad element in row `at`, or with `by_keys` at that key."""
    values = as_matrix(values).T if by_keys and step in _BY_SCORE else as_matrix(values)
    if not 0 <= (index := at - (tile.left if by_keys else tile.top)) < len(values):
        return None
    line = values[index]
    if not len(bad := np.flatnonzero(~np.isfinite(line) & ((line != -np.inf) | (step != "s")))):
        return None
    other = (tile.top if by_keys else tile.left) + int(bad[0]) if step in _BY_SCORE else None
    return (other, at, float(line[bad[0]])) if by_keys else (at, other, float(line[bad[0]]))
