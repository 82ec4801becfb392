"""The tensors of one head, as one stage uses them: whole tiles in logical order, whatever lies in memory."""

from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.formats import E2M1, E8M0
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.report import merge_ranges
from fmha_ref.atomics.view import Box
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles.journal import Workgroup
from fmha_ref.tiles.operand import Operand, OperandView
from fmha_ref.tiles.records import Stage
from fmha_ref.tiles.schedule import Tile, Work
from fmha_ref.tiles.tensors import AttentionMemory

T = TypeVar("T")


class Use(NamedTuple):
    name: str
    side: Literal["rows", "keys", "scores"]  # what its rows follow; "scores" has rows by keys
    width: int = 1  # the tile's columns
    writing: bool = False
    block: int = 1  # keys for each of its rows


class Port:
    def __init__(self, view: OperandView, use: Use, tile: Tile) -> None:
        layout = view.tensor.layout
        self.view, self.use, self.transposed, self.packed = view, use, layout.column_major, layout.packed
        self.tile_rows = use.width if self.transposed else tile.keys // use.block if use.side == "keys" else tile.rows

    def box(self, work: Work) -> Box:
        """What a piece of work covers of this tensor. The fields may be arrays."""
        _, side, width, _, block = self.use
        rows = (work.left // block, work.right // block) if side == "keys" else (work.top, work.bottom)
        columns = (0, width)
        if side == "scores":
            rows = work.top + work.bias_down, work.bottom + work.bias_down
            columns = work.left + work.bias_right, work.right + work.bias_right
        if self.transposed:
            rows, columns = columns, rows
        if self.packed:
            columns = columns[0] // 2, columns[1] // 2
        return Box(*rows, *columns)

    def issued(self, work: Work) -> Box:
        """The box, or nothing where the kernel returns before this access."""
        box = self.box(work)
        if not self.view.guard.needs_work:
            return box
        busy = (work.bottom > work.top) & ((work.right > work.left) | (work.prefix > 0))
        return box._replace(bottom=box.top + (box.bottom - box.top) * busy)

    def ahead(self, box: Box) -> Box:
        """The rows that are prefetched beyond a walk, and never used."""
        return Box(box.bottom, box.bottom + self.view.guard.lookahead * (box.bottom > box.top), box.left, box.right)

    def note(self, group: Workgroup, work: Work) -> Box:
        box = self.box(work)
        group.note(
            self.view, self.issued(work) if self.view.guard.needs_work else box, self.tile_rows, self.use.writing
        )
        return box

    def values(self, box: Box) -> np.ndarray:
        """float32, or bytes for block scales."""
        raw = self.view.load(box)
        if self.packed:
            raw = np.stack([raw & 0xF, raw >> 4], -1).reshape(len(raw), -1).view(E2M1.dtype)
        values = np.ascontiguousarray(raw).view(np.uint8) if raw.dtype == E8M0.dtype else widen(raw)
        return values.T if self.transposed else values

    def load(self, group: Workgroup, work: Work) -> np.ndarray:
        return self.values(self.note(group, work))

    def write(self, group: Workgroup, work: Work, values: np.ndarray, add: AtomicAdd | None = None) -> None:
        box = self.note(group, work)
        group.writes.append((self.view, box, values.reshape(box.shape), add))


class Ports:
    """All of a stage's ports on one head. A use whose tensor the problem lacks is left out."""

    def __init__(
        self, memory: AttentionMemory, stage: Stage, uses: Iterable[Use], tile: Tile, sequence: Sequence, head: int
    ) -> None:
        self.memory, self.stage, self.tile, self.sequence, self.head = memory, stage, tile, sequence, head
        self.uses = {use.name: use for use in uses if use.name in memory}
        self._ports: dict[tuple[Any, ...], Port] = {}
        self._staged: dict[tuple[Any, ...], Any] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.uses

    def __getitem__(self, name: str) -> Port:
        return self._ports.get((name, 0, 0, -1)) or self.at(name)

    def at(self, name: str, split: int = 0, origin: int = 0, bound: int = -1, splits: int = 1) -> Port:
        """The port on one split of a workspace, with the fields of `Work` that say how it is addressed."""
        key = name, split, origin, bound
        if key not in self._ports:
            operand = Operand(self.memory, name, self.stage.guards[name])
            view = operand.view(self.sequence, self.head, split, splits, origin, None if bound < 0 else bound)
            self._ports.setdefault(key, Port(view, self.uses[name], self.tile))
        return self._ports[key]

    def staged(self, group: Workgroup, tiles: list[Work], names: tuple[str, ...], prepare: Callable[..., T]) -> list[T]:
        """Load some tensors at each tile of a walk, and `prepare` them.

        Every workgroup's loads are recorded, but an operand is prepared once for the head.
        """
        ports = [self[name] for name in names if name in self.uses]
        low, high = ("left", "right") if ports[0].use.side == "keys" else ("top", "bottom")
        spans = list(map(attrgetter(low, high), tiles))
        for start, stop in merge_ranges(spans):
            for port in ports:
                port.note(group, tiles[0]._replace(**{low: start, high: stop}))
        operands = self._staged.setdefault((names, bool(tiles and tiles[0].descending)), {})
        for tile, span in zip(tiles, spans, strict=True):
            if span not in operands:
                operands[span] = prepare(*(port.values(port.box(tile)) for port in ports))
        return [operands[span] for span in spans]

    def prefetch(self, group: Workgroup, work: Work) -> None:
        for name in self.uses:
            if self.stage.guards[name].lookahead:
                port = self[name]
                group.note(port.view, port.ahead(port.box(work)), port.tile_rows)
