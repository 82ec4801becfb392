"""One point of a grid: the keys that it can have, the values that each takes, its name and its recipe.

A point is plain JSON, so that a manifest can hold it and a worker can be sent it.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.files.hints import LAYOUTS
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import Values, dense_places, described_problem
from fmha_ref.problem.masks import Mask
from fmha_ref.problem.options import COUNT, MLA_SHAPE, SWITCH, UINT64, Limits
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.problem import MAX_HDIM, MAX_SEQLEN, MAX_SLICES, OPTIONS, DType, Pass
from fmha_ref.workflows.recipe import POISON, Recipe, usual_pass

Point = Mapping[str, Any]  # `read_value` checks each value, and `recipe_of` how they go together

# Written into every point, so that a later change of a default cannot change a golden.
DEFAULTS = {"heads": 1, "seqlen_q": 128, "hdim": 64, "dtype": "bf16", "mask": "none", "seed": 0, "values": "normal"}


class KeyType(NamedTuple):
    """The values that a key takes."""

    description: str  # completes "it is not ..."
    read: Callable[[object], object]  # gives the value in the one form that is stored, or None for a wrong one


def _within(limits: Limits) -> KeyType:
    def read(value: Any) -> object:
        types = (int, float) if limits.type is float else (limits.type,)
        return limits.type(value) if type(value) in types and value in limits else None

    return KeyType(limits.description, read)


def _word(choices: tuple[str, ...]) -> KeyType:
    def read(value: object) -> str | None:
        word = value.strip().lower().replace("-", "_") if isinstance(value, str) else None
        return word if word in choices else None

    return KeyType(f"one of {', '.join(choices)}", read)


def _lengths(value: object) -> object:
    items = value if isinstance(value, list) else [value]
    return value if items and all(type(n) is int and 0 <= n <= MAX_SEQLEN for n in items) else None


def _window(value: object) -> object:
    if not isinstance(value, list) or len(value) != 2:
        return None
    return value if all(type(n) is int and -1 <= n <= MAX_SEQLEN for n in value) else None


def _block_table(value: object) -> object:
    if not isinstance(value, list) or not all(isinstance(row, list) for row in value):
        return None
    return value if value and all(type(page) is int for row in value for page in row) else None


def _kernel(value: object) -> str | None:
    if not isinstance(value, str):
        return None
    spec = Spec.parse(value)
    family_of(spec)  # refuses an unknown family or option
    return str(spec)


_COUNT = Limits(int, "a whole number from 1 up", 1, MAX_SLICES + 1)
_HDIM = Limits(int, f"a whole number from 1 to {MAX_HDIM}", 1, MAX_HDIM + 1)
# A manifest lists the keys of a point in this order.
KEYS: dict[str, KeyType] = {
    "kernel": KeyType('a spec such as "ck_tile:gfx942"', _kernel),
    "pass": _word(get_args(Pass)),
    "dtype": _word(get_args(DType)),
    **dict.fromkeys(("batch", "heads", "kv_heads"), _within(_COUNT)),
    **dict.fromkeys(("seqlen_q", "seqlen_k"), KeyType("a length, or for group mode a list in a list", _lengths)),
    **dict.fromkeys(("hdim", "hdim_v"), _within(_HDIM)),
    **dict.fromkeys(("page_size", "pages"), _within(COUNT)),
    "block_table": KeyType("a list of pages for each sequence, such as [[3, 1], [2]]", _block_table),
    "mask": _word(get_args(Mask)),
    "window": KeyType("[left, right], where -1 is unbounded", _window),
    **{option.short_name: _within(option.limits) for option in OPTIONS if option.limits is not SWITCH},
    "seed": _within(UINT64),
    **{option.short_name: _within(SWITCH) for option in OPTIONS if option.limits is SWITCH},
    **dict.fromkeys(("bias", "alibi", "sink_logits", "mla", "poison", "tight"), _within(SWITCH)),
    "values": _word(get_args(Values)),
    "layout": _word(LAYOUTS),
}
_NOT_OF_THE_PROBLEM = ("kernel", "pass", "seed", "values", "layout", "poison", "tight")
_FIELDS = {option.short_name: option.field for option in OPTIONS}


def with_defaults(point: Point) -> Point:
    """The point with the defaults that are written into it."""
    return {**DEFAULTS, **(MLA_SHAPE if point.get("mla") else {}), **point}


def read_value(key: str, value: object) -> Any:
    """Check one value of a key, and return it in the one form that is stored."""
    stored = KEYS[key].read(value)
    if stored is None:
        is_quoted = isinstance(value, str) and re.fullmatch(r"[-+.,\d ]+|true|false", value)
        advice = "; write it without quotes" if is_quoted else ""
        raise BadInput(f"{json.dumps(value, default=str)[:60]} is not {KEYS[key].description}{advice}")
    return stored


def recipe_of(point: Point) -> Recipe:
    """The seeded case that a point describes."""
    options = {_FIELDS.get(key, key): value for key, value in point.items() if key not in _NOT_OF_THE_PROBLEM}
    problem = described_problem(**options)
    pass_ = point.get("pass") or usual_pass(problem)
    names = ["q", "k", "v", "o"] if pass_ == "forward" else ["q", "k", "v", "o", "do", "dq", "dk", "dv"]
    layout: str = point.get("layout", "bshd")
    orders = dict.fromkeys(names, layout)
    if problem.paging:  # Only bhsd changes a pool: it puts the heads first in each page.
        orders = dict.fromkeys(("q", "o", *(pool_names(problem) if layout == "bhsd" else ())), layout)
    places = dense_places(problem, orders)
    placement = Placement(places, POISON if point.get("poison") else 0, point.get("tight", False))
    return Recipe(problem, pass_, point.get("kernel"), point["seed"], point["values"], placement)


def name_of(point: Point) -> str:
    """A file name that shows the shape. It depends on this point alone, so it survives changes to the grid."""
    lengths = [point["seqlen_q"], point.get("seqlen_k", point["seqlen_q"])]
    q, k = (max(each) if isinstance(each, list) else each for each in lengths)
    words = [*re.split("[:,]", point["kernel"])[:2], point["dtype"], f"q{q}", f"k{k}", f"d{point['hdim']}"]
    if any(isinstance(each, list) for each in (lengths[:1] if "page_size" in point else lengths)):
        words.append("group")
    if "page_size" in point:
        words.append(f"{'mla' if point.get('mla') else 'page'}{point['page_size']}")
    if point["mask"] != "none":
        words.append(point["mask"])
    return "-".join([*words, hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:12]])
