"""Small problems that reach the edges of a paged kernel: the ends of its pages, its table, its pool and its splits."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from fmha_ref.atomics.space import SPACING
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import Values
from fmha_ref.problem.paging import Paging
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import ELEMENT_TYPES, ceil_div
from fmha_ref.workflows.recipe import POISON, Recipe
from fmha_ref.workflows.review.survey import Call


def _in_order(problem: Problem, paging: Paging) -> np.ndarray:
    """From page 0 on, so that a kernel which falls back on that page reads another sequence's keys."""
    counts = np.array([paging.entries(length) for length in problem.seqlens_k])
    table = np.zeros_like(paging.table)
    table[np.arange(table.shape[1]) < counts[:, None]] = np.arange(counts.sum())
    return table


def _shared_start(problem: Problem, paging: Paging) -> np.ndarray:
    shared = min(problem.seqlens_k) // paging.page_size
    table = paging.table.copy()
    table[:, :shared] = table[0, :shared]
    return table


def _wild_spare_entries(problem: Problem, paging: Paging) -> np.ndarray:
    """The rows are also longer than any sequence needs."""
    table = np.full((problem.batch, paging.table.shape[1] + 3), 3 * paging.pages)
    for batch, length in enumerate(problem.seqlens_k):
        table[batch, : paging.entries(length)] = paging.own_pages(batch, length)
    return table


@dataclass(frozen=True)
class PagedEdge:
    """One problem, for any paged kernel. Unless `table` says otherwise, the pages are scattered over the pool."""

    name: str
    seqlens_k: tuple[int, ...]
    splits: int | None = None  # of the keys. Only MLA's caller chooses them.
    values: Values = "normal"
    poison: bool = False
    pool_bytes: int = 0  # at least
    pages: int = 0  # at least
    page_size: int | None = None  # if not that of the call
    least_page_size: int = 1  # of the calls that it is for
    table: Callable[[Problem, Paging], np.ndarray] | None = None
    ragged_rows: bool = False
    rows_without_keys: bool = False  # Otherwise no sequence has fewer keys than query rows.
    crosses_4_gib: bool = False  # The sum of a pool's address and an offset carries into the high word.
    # Many released kernels fail it, as they do every far one. So a kernel that BASE lacks is not held to it.
    needs_base: bool = False

    @property
    def is_far(self) -> bool:
        """Whether it needs a pool that spans 2 GiB or more."""
        return bool(self.pool_bytes or self.pages)

    def recipe(self, call: Call, reaches: Callable[[Recipe], bool]) -> Recipe | None:
        """The edge as this kind of call. None if that does not reach the kernel."""
        if call.options["page_size"] < self.least_page_size:
            return None
        spec = call.spec
        if self.splits and call.options.get("v_in_k"):
            spec = spec.with_options(num_splits=self.splits)
        try:
            problem = self._problem(call)
            pools = enumerate(pool_names(problem) if self.crosses_4_gib else ())
            places = {name: Place(base=2**46 + number * SPACING + 2**32 - 2**14) for number, name in pools}
            placement = Placement(places, fill=POISON if self.poison else 0)
            recipe = Recipe(problem, "forward", str(spec), values=self.values, placement=placement)
            return recipe if reaches(recipe) else None
        except FmhaError:
            return None

    def _problem(self, call: Call) -> Problem:
        usual = call.problem()
        assert usual.paging
        rows = usual.max_seqlen_q
        keys = tuple(length if self.rows_without_keys else max(length, rows) for length in self.seqlens_k)
        page_size = self.page_size or usual.paging.page_size
        page_bytes = page_size * usual.kv_heads * usual.hdim_q * ELEMENT_TYPES[usual.dtype][0].itemsize
        problem = call.problem(
            seqlen_q=tuple(rows - number % rows for number in range(len(keys))) if self.ragged_rows else rows,
            seqlen_k=keys,
            page_size=page_size,
            pages=max(self.pages, ceil_div(self.pool_bytes, page_bytes)) or None,
        )
        if self.table and problem.paging:
            return replace(problem, paging=replace(problem.paging, table=self.table(problem, problem.paging)))
        return problem


# Those that show most for their time come first.
PAGED_EDGES = (
    PagedEdge("tails of a page and a tile", (90, 90)),
    PagedEdge("NaN in unused slots", (65, 65), poison=True, needs_base=True),
    PagedEdge("pages past 2 GiB", (70,), splits=1, pool_bytes=3 * 2**30),
    PagedEdge("pages past 4 GiB", (70,), splits=1, pool_bytes=3 * 2**31),
    PagedEdge("ragged lengths", (300, 37, 130), splits=1),
    PagedEdge("a few keys, and short tails", (1, 2, 3, 34, 131), splits=1),
    PagedEdge("page numbers past 2^24", (70,), splits=1, pages=3 * 2**23),
    PagedEdge("splits of several tiles", (600,), splits=3),
    PagedEdge("the ends of pages and tiles", (15, 16, 17, 64, 128, 129), splits=1),
    PagedEdge("shared pages", (150, 131), table=_shared_start),
    # Many kernels let a NaN of page 0 through, which would hide that of a tail or a workspace.
    PagedEdge("NaN in unused slots, with page 0 in use", (45, 50, 3), splits=1, poison=True, table=_in_order),
    PagedEdge("short last splits", (65, 66, 67, 129, 130, 131), splits=5, needs_base=True),
    PagedEdge("whole tiles", (256, 256), splits=2),
    PagedEdge("spare entries outside the pool", (70, 20), splits=1, table=_wild_spare_entries),
    PagedEdge("one long walk over peaked scores", (1100,), splits=1, values="peaked"),
    PagedEdge("splits past 4 GiB", (520,), splits=2, pool_bytes=3 * 2**31),
    PagedEdge("a pool whose addresses cross 4 GiB", (90,), crosses_4_gib=True),
    PagedEdge("fewer keys than query rows", (1, 2, 3, 40), splits=1, rows_without_keys=True, needs_base=True),
    PagedEdge("splits that a sequence cannot fill", (520, 20), splits=4, poison=True, table=_in_order, needs_base=True),
    PagedEdge("several large pages", (2100, 1025), least_page_size=256),
    PagedEdge("pages of 64", (200, 200), splits=1, page_size=64, needs_base=True),
    PagedEdge("ragged query rows", (70, 90, 40), splits=1, ragged_rows=True, needs_base=True),
    PagedEdge("an empty sequence", (40, 0, 70), splits=1, rows_without_keys=True, needs_base=True),
)
