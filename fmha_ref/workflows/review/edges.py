"""Small problems that reach the edges of a kernel: its tails, its empty cases, and the limits of its addressing."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fmha_ref.atomics.layout import dense_strides
from fmha_ref.atomics.space import SPACING
from fmha_ref.problem.errors import FmhaError
from fmha_ref.problem.generate import Values
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import KEY_SIDE, axis_names, logical_shapes, round_up
from fmha_ref.workflows.recipe import POISON, Recipe
from fmha_ref.workflows.review.paged_edges import PAGED_EDGES, PagedEdge
from fmha_ref.workflows.review.survey import Call, Lengths

_MATRICES = {"forward": ("q", "k", "v", "o"), "backward": ("q", "k", "v", "o", "do", "dq", "dk", "dv")}
_PAST_2_GIB = 2**31 + 2**17  # bytes
_WIDE_ROW = 2**23 - 1024  # 257 such rows pass 2 GiB, and 513 pass 4 GiB


class _Matrix(NamedTuple):
    """A tensor whose place is to be chosen."""

    name: str
    number: int
    extents: Mapping[str, int]  # by axis
    itemsize: int

    def in_order(self, *order: str, gap: int = 0) -> Place:
        """With the axes from slowest to fastest, and `gap` elements after each row."""
        extents = {**self.extents, "column": self.extents["column"] + gap}
        return Place(dense_strides(tuple(extents), [max(n, 1) for n in extents.values()], (*order, "column")))

    def apart(self, **far: int) -> Place:
        """With these strides, which are in bytes, and no gaps along the other axes."""
        near = {axis: max(n, 1) for axis, n in self.extents.items() if axis not in far}
        strides = dict(zip(near, dense_strides(tuple(near), list(near.values())), strict=True))
        return Place(tuple(far[axis] // self.itemsize if axis in far else strides[axis] for axis in self.extents))


def _heads_first(matrix: _Matrix) -> Place:
    return matrix.in_order("batch", "head", "row")


def _rows_first(matrix: _Matrix) -> Place:
    return matrix.in_order("row", "batch", "head")


def _own_order(matrix: _Matrix) -> Place:
    """No two tensors that a kernel might confuse have the same strides."""
    orders = list(itertools.permutations(("batch", "row", "head")))
    return matrix.in_order(*orders[(2 * matrix.number + matrix.number // 3) % 6], gap=16 * (matrix.number % 4))


def _wide_rows(of_keys: bool) -> Callable[[_Matrix], Place]:
    return lambda matrix: matrix.apart(row=_WIDE_ROW) if (matrix.name in KEY_SIDE) == of_keys else Place()


def _across_4_gib(matrix: _Matrix) -> Place:
    """The sum of its address and an offset then carries into the high word."""
    return Place(base=2**46 + matrix.number * SPACING + 2**32 - 2**12)


@dataclass(frozen=True)
class Edge:
    """One problem, for any kernel. In group mode a length stands for several sequences, of which it is the longest."""

    name: str
    seqlen_q: Lengths
    seqlen_k: Lengths
    batch: int = 1
    heads: int = 1
    options: Mapping[str, Any] = field(default_factory=dict)  # more for `make_problem`
    values: Values = "normal"
    place: Callable[[_Matrix], Place] | None = None
    poison: bool = False
    gaps: bool = False  # between the sequences of group mode
    last_head_only: bool = False
    exact_lengths: bool = False  # It is not worth running with the nearest lengths that a kernel takes.
    is_far: bool = False  # It needs a tensor that spans 2 GiB or more.

    def recipe(self, call: Call, reaches: Callable[[Recipe], bool]) -> Recipe | None:
        """The edge as this kind of call, with the nearest lengths that reach the kernel. None if there are none."""
        is_group = isinstance(call.lengths[0], tuple)
        if isinstance(self.seqlen_q, tuple) and not is_group:
            return None
        for seqlen_q, seqlen_k in dict.fromkeys(_nearest_lengths(self, call)):
            try:
                recipe = _recipe(self, call, seqlen_q, seqlen_k, is_group)
                if reaches(recipe):
                    return recipe
            except FmhaError:  # such as strides for a packed type
                continue
        return None


# Those that show most for their time come first.
EDGES = (
    Edge("tails of both axes", 70, 90, batch=2, heads=2),
    Edge("several tiles", 290, 330),
    Edge("grouped heads", 35, 70, batch=2, heads=6, options={"kv_heads": 2}),
    Edge("more rows than keys", 300, 45, heads=2),
    Edge("strides of each tensor's own", 40, 50, batch=2, heads=3, place=_own_order),
    Edge("poisoned memory", 67, 131, batch=2, poison=True),
    Edge("batches 2 GiB apart", 20, 30, batch=3, place=lambda matrix: matrix.apart(batch=_PAST_2_GIB), is_far=True),
    Edge("heads 2 GiB apart", 20, 30, heads=3, place=lambda matrix: matrix.apart(head=_PAST_2_GIB), is_far=True),
    Edge("no keys", 33, 0, heads=2, exact_lengths=True),
    Edge("no rows", 0, 33, heads=2, exact_lengths=True),
    Edge("empty sequences", (40, 0, 70, 0), (50, 30, 0, 0), heads=2, exact_lengths=True),
    Edge("gaps between sequences", (40, 70, 9), (50, 30, 100), heads=2, gaps=True, exact_lengths=True),
    # An axis of length 1 has the stride of its neighbour, which misleads a kernel that compares strides.
    Edge("one row", 1, 270, batch=2, heads=2, place=_heads_first, exact_lengths=True),
    Edge("one key", 35, 1, batch=2, heads=2, place=_heads_first, exact_lengths=True),
    Edge("whole tiles", 256, 256),
    Edge("rows past 4 GiB", 600, 20, place=_wide_rows(of_keys=False), is_far=True),
    Edge("keys past 4 GiB", 20, 800, place=_wide_rows(of_keys=True), is_far=True),
    Edge("many key tiles", 20, 1030, heads=2),
    Edge("many row tiles", 1030, 20, heads=2),
    Edge("eight heads", 270, 24, heads=8),
    Edge("peaked scores and another scale", 100, 290, values="peaked", options={"softmax_scale": 0.2}),
    Edge("heads before rows", 40, 50, batch=2, heads=2, place=_heads_first),
    Edge("rows before batches", 40, 50, batch=2, heads=2, place=_rows_first),
    Edge("rows before a batch of one", 150, 140, heads=2, place=_rows_first),
    Edge("one row and one key", 1, 1, batch=2, exact_lengths=True),
    Edge("addresses that cross 4 GiB", 70, 90, batch=2, heads=2, place=_across_4_gib),
    Edge(
        "offsets whose sum passes 4 GiB",
        20,
        30,
        2,
        2,
        place=lambda x: x.apart(batch=_PAST_2_GIB, head=2**31 - 2**16),
        is_far=True,
    ),
    Edge("rows past 2 GiB", 300, 20, place=_wide_rows(of_keys=False), is_far=True),
    Edge("keys past 2 GiB", 20, 400, place=_wide_rows(of_keys=True), is_far=True),
    Edge("an odd number of tiles", 530, 530),
    Edge("the last head of tensors above 4 GiB", 260, 40, batch=96, heads=768, last_head_only=True, is_far=True),
)


def edges_of(call: Call) -> Sequence[Edge | PagedEdge]:
    """Those that suit a kind of call."""
    return PAGED_EDGES if "page_size" in call.options else EDGES


def _nearest_lengths(edge: Edge, call: Call) -> Iterator[tuple[Lengths, Lengths]]:
    rows = edge.seqlen_q
    keys = edge.seqlen_k
    yield rows, keys
    if edge.exact_lengths or isinstance(rows, tuple) or isinstance(keys, tuple):
        return
    own_rows = call.lengths[0] if isinstance(call.lengths[0], int) else max(call.lengths[0])
    for some_rows in (rows, rows + 1, round_up(rows, 64), round_up(rows, 128), own_rows):
        yield from (
            (some_rows, some_keys) for some_keys in (keys, keys + 1, *(round_up(keys, n) for n in (64, 128, 256)))
        )
    longer = min(max(rows, keys), 640)
    yield from ((round_up(longer, n),) * 2 for n in (1, 64, 128, 192, 256))


def _recipe(edge: Edge, call: Call, seqlen_q: Lengths, seqlen_k: Lengths, is_group: bool) -> Recipe:
    shape: dict[str, Any] = {"heads": edge.heads, **edge.options}
    if is_group:
        seqlen_q, seqlen_k = (_sequences(each, edge.batch) for each in (seqlen_q, seqlen_k))
    else:
        shape["batch"] = edge.batch
    if edge.gaps and isinstance(seqlen_q, tuple) and isinstance(seqlen_k, tuple):
        for side, lengths in {"q": seqlen_q, "k": seqlen_k}.items():
            shape[f"starts_{side}"] = (0, *itertools.accumulate(length + 11 for length in lengths))
    problem = call.problem(seqlen_q=seqlen_q, seqlen_k=seqlen_k, **shape)
    placement = Placement(_places(edge, problem, call), fill=POISON if edge.poison else 0, tight=edge.poison)
    recipe = Recipe(problem, call.direction, str(call.spec), values=edge.values, placement=placement)
    if edge.last_head_only:
        return replace(recipe, selection=Selection((problem.batch - 1,), (problem.heads - 1,)))
    return recipe


def _sequences(length: Lengths, batch: int) -> tuple[int, ...]:
    """The first is shorter, so that no other starts where a tile does."""
    return length if isinstance(length, tuple) else (min(length, 13), *(length,) * max(batch - 1, 1))


def _places(edge: Edge, problem: Problem, call: Call) -> dict[str, Place]:
    if edge.place is None:
        return {}
    shapes = logical_shapes(problem)
    places = {}
    for number, name in enumerate(_MATRICES[call.direction]):
        extents = dict(zip(axis_names(name, problem.varlen), shapes[name], strict=True))
        itemsize = 1 if name in "qkv" and problem.dtype not in ("bf16", "fp16") else 2
        places[name] = edge.place(_Matrix(name, number, extents, itemsize))
    return {name: place for name, place in places.items() if place != Place()}
