"""One launch's views of its tensors: those of one head, and those that stand for many heads at once."""

from collections.abc import Mapping

import numpy as np

from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.view import Box
from fmha_ref.mx.blocks import unpack_e2m1
from fmha_ref.problem.head_batch import Head
from fmha_ref.tiles.batch import Heads
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.operand import NOT_DISPLACED, Displacement, Operand, OperandView
from fmha_ref.tiles.ops import widened
from fmha_ref.tiles.work import Rect

ViewKey = tuple[str, int, int, int | None]  # the tensor, the split, and a displacement's origin and bound
KeptViews = dict[tuple[str, int, int], dict[ViewKey, OperandView]]
"""By launch, batch and head, the views of a run. They hold samples of the values that strayed, for the report."""


class HeadViews:
    """One launch's views of one query head. All its workgroups share them."""

    def __init__(
        self, launch: str, operands: Mapping[str, Operand], memory: AttentionMemory, at: Head, kept: KeptViews
    ) -> None:
        self.launch = launch
        self.operands = operands
        self.memory = memory
        self.sequence, self.head = at
        self._views = kept.setdefault((launch, self.sequence.batch, self.head), {})

    def has_splits(self, name: str) -> bool:
        """Whether a tensor has a part for each split of the work, as only a workspace can."""
        return "split" in self.memory[name].layout.axes

    def view(self, name: str, split: int = 0, displacement: Displacement = NOT_DISPLACED) -> OperandView:
        """The view of one split of a tensor."""
        key = name, split, displacement.origin, displacement.bound
        if key not in self._views:
            view = self.operands[name].view(self.memory, self.sequence, self.head, split, displacement)
            self._views.setdefault(key, view)
        return self._views[key]

    def locate(self, name: str, rect: Rect, split: int | None = None) -> tuple[OperandView, Box]:
        """Where a rectangle of scores has its part of a tensor: in the work's own split, unless another is given."""
        operand = self.operands[name]
        moved = NOT_DISPLACED
        if operand.displacement:
            moved = operand.displacement(self.sequence, rect.work)
            rows = rect.q_start + moved.rows, rect.q_end + moved.rows
            rect = Rect(rect.work, *rows, rect.k_start + moved.keys, rect.k_end + moved.keys)
        if split is None:
            split = rect.work.split if self.has_splits(name) else 0
        view = self.view(name, split, moved)
        return view, Box._make(operand.extent.corners(view.tensor.layout, rect))

    def read(self, name: str, rect: Rect, split: int | None = None) -> np.ndarray:
        """A tile as it lies in memory, from whatever addresses the kernel forms."""
        view, box = self.locate(name, rect, split)
        raw = view.load(box)
        return widened(unpack_e2m1(raw, axis=1) if view.tensor.layout.packed else raw)


class AlikeViews:
    """One launch's views of heads that are alike. Where the first head's view stands for all, no other is made."""

    def __init__(
        self, launch: str, operands: Mapping[str, Operand], memory: AttentionMemory, heads: list[Head], kept: KeptViews
    ) -> None:
        self.heads = Heads(heads)
        self.first = HeadViews(launch, operands, memory, heads[0], kept)
        self._kept = kept
        self._shifts: dict[OperandView, np.ndarray | None] = {}

    def of(self, head: Head) -> HeadViews:
        """The views of any one of them."""
        first = self.first
        return HeadViews(first.launch, first.operands, first.memory, head, self._kept)

    def shifts(self, view: OperandView) -> np.ndarray | None:
        """`Operand.shifts`, for one of the first head's views."""
        if view not in self._shifts:
            self._shifts[view] = self.first.operands[view.tensor.name].shifts(self.first.memory, self.heads, view)
        return self._shifts[view]

    def rectangles(self, heads: Heads, boxes: list[tuple[OperandView, Box]], writing: bool) -> Rectangles | None:
        """Some of the first head's boxes, of one tensor and shape, in each of `heads`. None if an access strays."""
        places = []
        shifts = []
        for view, box in boxes:
            if (own := self.shifts(view)) is None or (place := view.place(box, writing)) is None:
                return None
            places.append(place)
            shifts.append(own[heads.start : heads.start + len(heads)])
        table = np.array(places, np.int64)
        if len(self.heads) > 1:
            table = table.repeat(len(heads), axis=0)
            table[:, 0] += np.concatenate(shifts)
        return Rectangles(view.tensor.allocation, view.tensor.dtype, box.shape, view.stride, table)
