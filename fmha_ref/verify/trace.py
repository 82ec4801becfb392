"""One tile's intermediates, to set beside a kernel's printf."""

from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.backends.model import execute
from fmha_ref.families.kernel import Direction
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, head_of
from fmha_ref.tiles.work import Rect
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.compare import read_by_backward
from fmha_ref.verify.replay import Replayer

_BY_KEY = ("dk_acc", "dv_acc")
_FORWARD = ("s", "p", "p_cast", "p_scale", "m", "alpha", "l", "o_acc")
_BACKWARD = ("s", "p", "p_cast", "dp", "ds", "ds_cast", "dq_partial", *_BY_KEY)


@dataclass(frozen=True)
class Trace:
    """Each intermediate is an attribute: a numpy array with the tile's rows first, padding included.

    Forward: `s` (masked; unscaled unless there is a bias, ALiBi or a soft cap), `p`, `p_cast`, `p_scale` (in MX),
    and after this tile `m`, `alpha`, `l` (one column for each lane that keeps a sum) and `o_acc`.
    Backward: `lse`, `d`, `s`, `p`, `p_cast`, `dp`, `ds`, `ds_cast`, `dq_partial` (this tile's addend), and the key
    tile's `dk_acc` and `dv_acc` after its last rows, before any scale.
    """

    kernel: str
    direction: Direction
    batch: int
    head: int
    rows: range
    keys: range
    tensors: Tensors

    def __getattr__(self, name: str) -> np.ndarray:
        tensors = vars(self).get("tensors", {})
        if name not in tensors:
            raise AttributeError(f"this trace has no {name}; it has {', '.join(tensors)}")
        return tensors[name]

    def __repr__(self) -> str:
        place = f"rows {self.rows[0]}-{self.rows[-1]}, keys {self.keys[0]}-{self.keys[-1]}"
        return f"Trace({self.direction}, batch {self.batch}, head {self.head}, {place}: {', '.join(self.tensors)})"


def trace_tile(case: Case, direction: Direction, batch: int, head: int, row: int, key: int) -> Trace:
    """Trace the tile that holds this row and key. The backward reads the case's own `o`, `lse` and `d`, if any."""
    problem = case.problem
    kernel = kernel_of(case)
    if direction not in kernel.passes:
        raise BadInput(f"direction is {direction!r}, but the pass is {case.pass_}")
    one_head = Selection((batch,), (head,))
    one_head.check(problem)
    if case.lacks_inputs and (problem.sequences[batch], head) not in case.selection.slices(problem):
        raise BadInput(f"batch {batch}, head {head} was not chosen, so its inputs were not kept. Run it with that head")
    sequence = problem.sequences[batch]
    pipeline = kernel.passes[direction].pipeline
    earlier = read_by_backward(case.tensors)
    if direction == "backward" and not {"o", "lse"} <= earlier.keys():
        forward = replace(kernel, passes={"forward": kernel.passes["forward"]})
        earlier = execute(forward, replace(case, selection=one_head), Settings()).outputs | earlier

    replayer = Replayer(case, earlier)
    if direction == "forward":
        first = row - row % pipeline.tile.block_m
        block = Block("forward", sequence, head, first, first + pipeline.tile.block_m)
    else:
        first = key - key % pipeline.tile.block_n
        block = Block("keys", sequence, head, first, first + pipeline.tile.block_n)
    steps = replayer.replay(pipeline, block, head, _FORWARD + _BACKWARD).tiles
    step = next((rect for rect, seen in steps.items() if "s" in seen and _holds(rect, row, key)), None)
    if step is None:
        raise BadInput(
            f"no tile holds row {row} and key {key}: the kernel skips it, or it lies beyond "
            f"{sequence.seqlen_q} rows and {sequence.seqlen_k} keys"
        )
    block_m = pipeline.tile.block_m
    q_start = row - (row - step.work.q_start) % block_m
    tile = step.with_rows(q_start, q_start + block_m)
    tensors = _gathered(steps, tile)
    if direction == "backward":
        for name in ("lse", "d"):
            column = head_of(problem, name, replayer.memory(pipeline)[name].array, sequence, head)
            column = column[tile.q_start : tile.q_end]
            tensors[name] = np.pad(column, (0, block_m - len(column)))
    rows = range(tile.q_start, tile.q_end)
    return Trace(str(kernel), direction, batch, head, rows, range(tile.k_start, tile.k_end), tensors)


def _holds(rect: Rect, row: int, key: int) -> bool:
    is_in_split = rect.work.split_start <= key < rect.work.split_end
    is_walked_later = rect.k_start < rect.work.k_start <= key  # a first walk's last tile may reach into the second
    return is_in_split and not is_walked_later and rect.q_start <= row < rect.q_end and rect.k_start <= key < rect.k_end


def _gathered(steps: dict[Rect, Tensors], tile: Rect) -> Tensors:
    """One tile's intermediates. A pipeline may show it wave by wave, or with other tiles in one strip."""
    parts = [rect for rect in steps if rect.k_start == tile.k_start and rect.work.split_end == tile.work.split_end]
    pieces: dict[str, list[np.ndarray]] = {}
    for part in sorted(parts, key=lambda part: part.q_start):
        if part.q_start < tile.q_end and tile.q_start < part.q_end:
            rows = slice(max(tile.q_start - part.q_start, 0), tile.q_end - part.q_start)
            for name, values in steps[part].items():
                pieces.setdefault(name, []).append(values if name in _BY_KEY else values[rows])
    return {name: np.ascontiguousarray(np.concatenate(arrays)) for name, arrays in pieces.items()}
