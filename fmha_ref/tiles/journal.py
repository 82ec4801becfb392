"""What the workgroups of a run really accessed."""

from collections.abc import Iterator

import numpy as np

from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.view import Box
from fmha_ref.tiles.findings import Access
from fmha_ref.tiles.operand import OperandView

Channel = tuple[OperandView, bool, int]  # view, writing, the tile's rows


class Workgroup:
    """One workgroup's accesses. Its writes wait for `Journal.commit`, so threads cannot change their order."""

    def __init__(self, stage: str, x: int) -> None:
        self.stage, self.x = stage, x
        self.boxes: dict[Channel, list[Box]] = {}
        self.writes: list[tuple[OperandView, Box, np.ndarray, AtomicAdd | None]] = []

    def note(self, view: OperandView, box: Box, tile_rows: int, writing: bool = False) -> None:
        """Record an access. One that continues the last, in any direction, merges with it."""
        boxes = self.boxes.setdefault((view, writing, tile_rows), [])
        if boxes:
            last = boxes[-1]
            if last[2:] == box[2:] and (last.bottom == box.top or last.top == box.bottom):
                boxes[-1] = Box(min(last.top, box.top), max(last.bottom, box.bottom), box.left, box.right)
                return
            if last[:2] == box[:2] and (last.right == box.left or last.left == box.right):
                boxes[-1] = Box(box.top, box.bottom, min(last.left, box.left), max(last.right, box.right))
                return
        boxes.append(box)


class Journal:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, OperandView, bool, int], list[tuple[int, ...]]] = {}

    def commit(self, workgroup: Workgroup) -> None:
        for view, box, values, add in workgroup.writes:
            view.write(box, values, add)
        for channel, boxes in workgroup.boxes.items():
            self._entries.setdefault((workgroup.stage, *channel), []).extend((workgroup.x, *box) for box in boxes)

    def accesses(self) -> Iterator[Access]:
        for (stage, view, writing, tile_rows), entries in self._entries.items():
            table = np.array(entries, np.int64)
            yield Access(stage, writing, view, tile_rows, table[:, 0], table[:, 1:])
