"""The problems on which CK's paged kernels are held to their machine code: each situation, on each of some instances.

Only the emulator writes a digest, which covers the bits and the findings. A line of the file is a subject's label, and
then SITUATION:DIGEST for each of its problems.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from fmha_ref.problem.generate import dense_places, make_problem
from fmha_ref.problem.placement import Place, Placement
from fmha_ref.problem.problem import Problem
from fmha_ref.workflows.recipe import POISON, Recipe
from tests.recordings.digests import FOLDER
from tests.recordings.trees import JANUARY_2026

DIGESTS = FOLDER / "ck_tile.paged.txt"
GIB = 2**30
SMALL = 0x3C  # As a fill, a small number in every float type, and a page far outside the pool.


@dataclass(frozen=True)
class PagedSubject:
    """One instance, and the problems that the dispatcher sends to it."""

    label: str
    kernel: str  # a spec
    options: Mapping[str, object]  # of `make_problem`
    page_sizes: tuple[int, ...]  # the situations take turns with these
    rows: int | None = None  # in batch mode, seqlen_q
    splits: tuple[int, ...] = ()  # and with these
    tree: str | None = None  # as in `Digest`
    only: tuple[str, ...] = ()  # if not all situations


def _unchanged(problem: Problem, table: np.ndarray) -> None:
    pass


@dataclass(frozen=True)
class Situation:
    """Lengths and a state of the cache."""

    rows: tuple[int, ...] = (70, 33)
    keys: tuple[int, ...] = (300, 130)
    heads: tuple[int, int] = (2, 1)  # of Q, and of K and V
    mask: Mapping[str, object] = field(default_factory=dict)  # only for an instance that has one
    edit: Callable[[Problem, np.ndarray], None] = _unchanged  # changes the table in place
    pool_bytes: int = 0  # if not 0, the pool ends just past this, and the table begins with its last page
    fill: int = 0
    order: str = "bshd"  # of the pools' axes
    table_bytes: int | None = None  # of a packed table's allocation


def _share_a_prefix(problem: Problem, table: np.ndarray) -> None:
    """The second sequence's last page is then a whole page of the first."""
    entries = problem.paging.entries(problem.seqlens_k[1])
    table[1, :entries] = table[0, :entries]


def _in_order(problem: Problem, table: np.ndarray) -> None:
    table[...] = np.arange(table.size).reshape(table.shape) % problem.paging.pages


def _past_the_pool(problem: Problem, table: np.ndarray) -> None:
    table[0, problem.paging.entries(problem.seqlens_k[0]) - 1] = problem.paging.pages + 2


def _minus_one(problem: Problem, table: np.ndarray) -> None:
    table[0, 200 // problem.paging.page_size] = -1


def _spare_entries_of_minus_one(problem: Problem, table: np.ndarray) -> None:
    table[1, problem.paging.entries(problem.seqlens_k[1]) :] = -1


def _last_page_only(problem: Problem, table: np.ndarray) -> None:
    """The others are the first of the pool."""
    _in_order(problem, table)
    table[0, 0] = problem.paging.pages - 1


_SHORT = {"rows": (20, 9), "keys": (270, 40)}
SITUATIONS = {
    "ragged": Situation(),
    "decode": Situation((1, 1, 1), (257, 128, 5), heads=(4, 2)),
    "empty": Situation((5, 0, 3, 1), (0, 9, 1, 1)),
    "whole": Situation((20, 30), (256, 128)),
    "tall": Situation((200,), (90,), heads=(1, 1)),
    "top_left": Situation((150,), (300,), heads=(1, 1), mask={"mask": "top_left"}),
    "window": Situation((150, 9), (600, 300), heads=(1, 1), mask={"mask": "bottom_right", "window": (60, 3)}),
    "shared": Situation(**_SHORT, edit=_share_a_prefix),
    "in_order": Situation(**_SHORT, edit=_in_order, fill=SMALL),
    "nan": Situation(**_SHORT, heads=(2, 2), fill=POISON),
    "spare": Situation(**_SHORT, edit=_spare_entries_of_minus_one, table_bytes=2**12),
    "heads_first": Situation(**_SHORT, heads=(2, 2), order="bhsd"),
    "outside": Situation(**_SHORT, edit=_past_the_pool, fill=SMALL),
    "minus_one": Situation(**_SHORT, edit=_minus_one, fill=SMALL),
    "past_2g": Situation(**_SHORT, heads=(2, 2), pool_bytes=2 * GIB),
    "past_4g": Situation(**_SHORT, heads=(2, 2), pool_bytes=4 * GIB),
    "one_past_4g": Situation(**_SHORT, heads=(2, 2), pool_bytes=4 * GIB, edit=_last_page_only),
}

_WHEEL = "ck_tile:gfx942,version=2025"
_GFX950 = "ck_tile:gfx950,version=2025"
_GFX1201 = "ck_tile:gfx1201,version=2025"
_JANUARY = "ck_tile:gfx942,version=2026.01,paged=batch_prefill"
_JANUARY_SPLITKV = "ck_tile:gfx942,version=2026.01"
_SMALL_GPU = "compute_units=1"  # on which a small problem gets the tile of a large one
_D128 = {"hdim": 128}
_CAUSAL = {"mask": "bottom_right"}
_CAPPED = _D128 | _CAUSAL | {"dtype": "fp16", "softcap": 5.0}
_PAGES = (128, 256, 384)
_SPLITS = (1, 3, 2, 7, 4)
_FEW = ("ragged", "empty", "nan")

SUBJECTS = [
    PagedSubject("splitkv_d64_masks", f"{_WHEEL},paged=splitkv", {"hdim": 64} | _CAUSAL, (128, 64, 256), 70, _SPLITS),
    PagedSubject("splitkv_decode", _WHEEL, _D128 | {"heads": 4, "kv_heads": 2}, _PAGES, 1, _SPLITS),
    PagedSubject("splitkv_group_softcap", _WHEEL, _CAPPED, _PAGES, None, _SPLITS),
    PagedSubject(
        "splitkv_d40_alibi", f"{_WHEEL},lse=false", {"hdim": 40, "alibi": True}, _PAGES, None, _SPLITS, only=_FEW
    ),
    PagedSubject("splitkv_gfx950", _GFX950, {"hdim": 64} | _CAUSAL, _PAGES, 70, _SPLITS, only=_FEW),
    PagedSubject("splitkv_gfx1201", _GFX1201, {"hdim": 64} | _CAUSAL, _PAGES, 70, _SPLITS, only=_FEW),
    PagedSubject("pagedkv_group_masks", f"{_WHEEL},lse=false", _D128 | _CAUSAL, _PAGES),
    PagedSubject("pagedkv_batch", f"{_WHEEL},paged=pagedkv", _D128, _PAGES, 20),
    PagedSubject("pagedkv_softcap", f"{_WHEEL},paged=pagedkv", _CAPPED, _PAGES, only=(*_FEW, "window")),
    PagedSubject("pagedkv_bias", f"{_WHEEL},paged=pagedkv", _D128 | {"bias": True}, _PAGES, 20, only=_FEW),
    PagedSubject("pagedkv_gfx950", f"{_GFX950},lse=false", _D128 | _CAUSAL, _PAGES, only=_FEW),
    PagedSubject("pagedkv_gfx1201", f"{_GFX1201},lse=false", _D128 | _CAUSAL, _PAGES, only=_FEW),
    PagedSubject("prefill_64_masks", _WHEEL, _D128 | _CAUSAL, (1,)),
    PagedSubject("prefill_128", f"{_WHEEL},{_SMALL_GPU}", _D128, (1,)),
    PagedSubject("prefill_batch", _WHEEL, _D128, (1,), 20, only=_FEW),
    PagedSubject("prefill_d72", _WHEEL, {"hdim": 72}, (1,), only=(*_FEW, "outside", "past_4g")),
    PagedSubject("prefill_softcap", f"{_WHEEL},{_SMALL_GPU}", _CAPPED, (1,), only=(*_FEW, "window")),
    PagedSubject("prefill_alibi_dropout", _WHEEL, _D128 | _CAUSAL | {"alibi": True, "dropout_p": 0.2}, (1,), only=_FEW),
    PagedSubject("prefill_bias", _WHEEL, _D128 | {"bias": True}, (1,), only=_FEW),
    PagedSubject("prefill_gfx950", _GFX950, _D128 | _CAUSAL, (1,), only=_FEW),
    PagedSubject("january_sglang", _JANUARY, _D128 | _CAUSAL, (128,), tree=JANUARY_2026),
    PagedSubject("january_vllm", f"{_JANUARY},kv_table=vllm,{_SMALL_GPU}", _D128, (256,), tree=JANUARY_2026),
    PagedSubject("january_splitkv", _JANUARY_SPLITKV, {"hdim": 64} | _CAUSAL, _PAGES, 70, _SPLITS, tree=JANUARY_2026),
    PagedSubject("january_vectorized", f"{_JANUARY},kv_layout=vectorized", _D128 | _CAUSAL, (128,), tree=JANUARY_2026),
    PagedSubject("january_fp8", _JANUARY, _D128 | _CAUSAL | {"dtype": "fp8"}, (128,), tree=JANUARY_2026, only=_FEW),
]


def recipes(subject: PagedSubject) -> Iterator[tuple[str, Recipe]]:
    """The subject's problems, by the name of the situation."""
    for turn, (name, situation) in enumerate(SITUATIONS.items()):
        if name in (subject.only or SITUATIONS) and ("mask" in subject.options or not situation.mask):
            problem = _problem(subject, situation, subject.page_sizes[turn % len(subject.page_sizes)])
            splits = f",splits={subject.splits[turn % len(subject.splits)]}" if subject.splits else ""
            order = "bshd" if "vectorized" in subject.kernel else situation.order  # That layout has its own order.
            places = dense_places(problem, dict.fromkeys("kv", order))
            if situation.table_bytes and "prefill" in subject.label:
                places["kv_page_indices"] = Place(size=situation.table_bytes)
            placement = Placement(places, situation.fill)
            yield name, Recipe(problem, "forward", subject.kernel + splits, turn, placement=placement)


def _problem(subject: PagedSubject, situation: Situation, page_size: int) -> Problem:
    heads, kv_heads = situation.heads
    rows = {"seqlen_q": subject.rows, "batch": len(situation.keys)} if subject.rows else {"seqlen_q": situation.rows}
    options = {"heads": heads, "kv_heads": kv_heads, "seqlen_k": situation.keys, **rows, **subject.options}
    options |= situation.mask
    if situation.pool_bytes:
        page_bytes = page_size * options["kv_heads"] * options["hdim"] * 2
        options["pages"] = (situation.pool_bytes + 2**19) // page_bytes + 1
    problem = make_problem(**options, page_size=page_size)
    table = problem.paging.table.copy()
    situation.edit(problem, table)
    return replace(problem, paging=replace(problem.paging, table=table))


def read_digests(path=DIGESTS) -> dict[str, dict[str, str]]:
    """By label and situation."""
    lines = [line.split() for line in path.read_text().splitlines()] if path.exists() else []
    return {label: dict(word.split(":") for word in words) for label, *words in lines}


def recorded_recipes(path=DIGESTS) -> Iterator[Recipe]:
    """The problems that have a digest."""
    digests = read_digests(path)
    for subject in SUBJECTS:
        yield from (recipe for name, recipe in recipes(subject) if name in digests.get(subject.label, ()))
