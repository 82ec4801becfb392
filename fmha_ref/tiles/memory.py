"""The tensors of one pass of a problem, at their addresses."""

from collections.abc import Mapping

from fmha_ref.atomics.layout import Layout
from fmha_ref.atomics.memory import Memory
from fmha_ref.atomics.space import Allocation
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.pages import PagedHead
from fmha_ref.tiles.pool import PACKED_TABLE, TABLE, PageTable, Pool
from fmha_ref.tiles.tensors import AttentionTensor, RaggedLayout, RaggedTensor


class AttentionMemory(Memory):
    """Each tensor knows which head of which sequence owns its elements."""

    tensors: Mapping[str, AttentionTensor]

    def __init__(self, problem: Problem, layouts: list[Layout], placement: Placement) -> None:
        self.problem = problem
        places = placement.tensors.values()
        # If so, a stray write could reach an input, and a stray read an output.
        self.tensors_may_touch = placement.tight or any(place.after or place.base is not None for place in places)
        super().__init__(layouts, placement, self._tensor)

    def __getitem__(self, name: str) -> AttentionTensor:
        return self.tensors[name]

    def paged_head(self, name: str, sequence: Sequence, kv_head: int, origin: int = 0) -> PagedHead:
        """One head of a pool, with the table through which the kernel reads it."""
        pool = self[name]
        table = self[TABLE if TABLE in self else PACKED_TABLE]
        assert isinstance(pool, Pool)
        assert isinstance(table, PageTable)
        return PagedHead(self.space, table, pool, sequence, kv_head, origin)

    def _tensor(self, layout: Layout, allocation: Allocation) -> AttentionTensor:
        if isinstance(layout, RaggedLayout) and layout.splits:
            return RaggedTensor(layout, allocation, self.problem)
        if "page" in layout.axes:
            return Pool(layout, allocation, self.problem)
        if self.problem.paging and layout.name in (TABLE, PACKED_TABLE):
            return PageTable(layout, allocation, self.problem)
        return AttentionTensor(layout, allocation, self.problem)
