"""One tile's intermediates, to set beside a kernel's printf."""

from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.backends.interface import Settings, kernel_of
from fmha_ref.backends.model import execute
from fmha_ref.families.kernel import Direction
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import Tensors, head_of
from fmha_ref.tiles.schedule import Work
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.replay import Replayer, Tape, workgroups

_BY_KEY = ("dk_acc", "dv_acc")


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
    """Of the tile that holds this row and key. The backward reads the case's own `o`, `lse` and `d`, if it has them."""
    problem, kernel = case.problem, kernel_of(case)
    if direction not in kernel.passes:
        raise BadInput(f"direction is {direction!r}, but the pass is {case.pass_}")
    Selection((batch,), (head,)).check(problem)
    sequence, pipeline = problem.sequences[batch], kernel.passes[direction].pipeline
    earlier: Tensors = {name: case.tensors[name] for name in ("o", "lse", "d") if name in case.tensors}
    if direction == "backward" and not {"o", "lse"} <= earlier.keys():
        forward = replace(kernel, passes={"forward": kernel.passes["forward"]})
        earlier = execute(forward, replace(case, selection=Selection((batch,), (head,))), Settings()).outputs | earlier

    tape, start = Tape(), row if direction == "forward" else key
    runner = Replayer(case, earlier).head(pipeline, sequence, head, tape)
    with ieee_mode(), np.errstate(all="ignore"):
        list(
            workgroups(runner, Block("forward" if direction == "forward" else "keys", sequence, head, start, start + 1))
        )
    strips = [
        tile for tile, seen in tape.tiles.items() if "s" in seen and tile.left <= key < min(tile.right, tile.stop)
    ]
    if not (here := [tile for tile in strips if tile.top <= row < tile.bottom]):
        raise BadInput(
            f"no tile holds row {row} and key {key}: the kernel skips it, or it lies beyond "
            f"{sequence.seqlen_q} rows and {sequence.seqlen_k} keys"
        )
    first, height = here[0], pipeline.tile.rows
    top = row - (row - first.top) % height if direction == "backward" else row - row % height
    tile = first._replace(top=top, bottom=top + height)
    tensors = _gathered(tape, tile)
    for name in ("lse", "d") if direction == "backward" else ():
        column = head_of(problem, name, runner.ports.memory[name].array, sequence, head)[tile.top : tile.bottom]
        tensors[name] = np.pad(column, (0, height - len(column)))
    return Trace(str(kernel), direction, batch, head, range(top, tile.bottom), range(tile.left, tile.right), tensors)


def _gathered(tape: Tape, tile: Work) -> Tensors:
    """A pipeline shows a tile in waves, or several tiles in one strip."""
    pieces: dict[str, list[np.ndarray]] = {}
    for part in sorted((part for part in tape.tiles if part.left == tile.left), key=lambda part: part.top):
        if part.top < tile.bottom and tile.top < part.bottom and part.stop == tile.stop:
            for name, values in tape.tiles[part].items():
                rows = slice(None) if name in _BY_KEY else slice(max(tile.top - part.top, 0), tile.bottom - part.top)
                pieces.setdefault(name, []).append(values[rows])
    return {name: np.ascontiguousarray(np.concatenate(parts)) for name, parts in pieces.items()}
