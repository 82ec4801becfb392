"""One point of a grid: the keys that it can have, the values that each takes, its name and its recipe.

A point is plain JSON, so that a manifest can hold it and a worker can be sent it.
"""

import hashlib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, get_args

from fmha_ref.families.pasted.command import dense_places
from fmha_ref.families.registry import family_of
from fmha_ref.families.spec import Spec
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import Values, make_problem
from fmha_ref.problem.masks import Mask
from fmha_ref.problem.options import SWITCH, UINT64, Limits
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import MAX_HDIM, MAX_SEQLEN, MAX_SLICES, OPTIONS, DType, Pass
from fmha_ref.workflows.recipe import POISON, Recipe, usual_pass

Point = Mapping[str, Any]

# Written into every point, so that a later change of a default cannot change a golden.
DEFAULTS = {"heads": 1, "seqlen_q": 128, "hdim": 64, "dtype": "bf16", "mask": "none", "seed": 0, "values": "normal"}


class Kind(NamedTuple):
    words: str  # what it takes, for a message
    read: Callable[[Any], Any]  # the value in its one stored form, or None if it is not of this kind


def _whole(least: int, most: int) -> Kind:
    words = f"a whole number from {least} " + ("up" if most >= MAX_SLICES else f"to {most}")
    return Kind(words, lambda value: value if type(value) is int and least <= value <= most else None)


def _within(limits: Limits) -> Kind:
    types = (int, float) if limits.type is float else (limits.type,)
    return Kind(
        limits.description, lambda value: limits.type(value) if type(value) in types and value in limits else None
    )


def _word(choices: tuple[str, ...]) -> Kind:
    def read(value: Any) -> str | None:
        word = value.strip().lower().replace("-", "_") if isinstance(value, str) else None
        return word if word in choices else None

    return Kind(f"one of {', '.join(choices)}", read)


def _whole_numbers(value: Any, least: int) -> list[int] | None:
    valid = isinstance(value, list) and value and all(type(n) is int and least <= n <= MAX_SEQLEN for n in value)
    return value if valid else None


def _lengths(value: Any) -> int | list[int] | None:
    return _whole_numbers(value, 0) or _whole(0, MAX_SEQLEN).read(value)


def _window(value: Any) -> list[int] | None:
    return value if _whole_numbers(value, -1) and len(value) == 2 else None


def _kernel(value: Any) -> str | None:
    if not isinstance(value, str):
        return None
    family_of(spec := Spec.parse(value))
    return str(spec)


# A manifest lists the keys of a point in this order.
KEYS: dict[str, Kind] = {
    "kernel": Kind('a spec such as "ck_tile:gfx942"', _kernel),
    "pass": _word(get_args(Pass)),
    "dtype": _word(get_args(DType)),
    **dict.fromkeys(("batch", "heads", "kv_heads"), _whole(1, MAX_SLICES)),
    **dict.fromkeys(("seqlen_q", "seqlen_k"), Kind("a length, or for group mode a list in a list", _lengths)),
    **dict.fromkeys(("hdim", "hdim_v"), _whole(1, MAX_HDIM)),
    "mask": _word(get_args(Mask)),
    "window": Kind("[left, right], where -1 is unbounded", _window),
    **{option.short_name: _within(option.limits) for option in OPTIONS if option.limits is not SWITCH},
    "seed": _within(UINT64),
    **{option.short_name: _within(SWITCH) for option in OPTIONS if option.limits is SWITCH},
    **dict.fromkeys(("bias", "alibi", "sink_logits", "poison", "tight"), _within(SWITCH)),
    "values": _word(get_args(Values)),
    "layout": _word(("bshd", "bhsd", "sbhd")),
}
_NOT_OF_THE_PROBLEM = ("kernel", "pass", "seed", "values", "layout", "poison", "tight")
_FIELDS = {option.short_name: option.field for option in OPTIONS}


def read_value(key: str, value: Any) -> Any:
    if (read := KEYS[key].read(value)) is None:
        quoted = isinstance(value, str) and re.fullmatch(r"[-+.,\d ]+|true|false", value)
        hint = "; write it without quotes" if quoted else ""
        raise BadInput(f"{json.dumps(value, default=str)[:60]} is not {KEYS[key].words}{hint}")
    return read


def recipe_of(point: Point) -> Recipe:
    options = {_FIELDS.get(key, key): value for key, value in point.items() if key not in _NOT_OF_THE_PROBLEM}
    problem = make_problem(**options)
    pass_, layout = point.get("pass") or usual_pass(problem), point.get("layout", "bshd")
    names = ("q", "k", "v", "o") + ("do", "dq", "dk", "dv") * (pass_ != "forward")
    places = dense_places(problem, dict.fromkeys(names, str(layout)))
    placement = Placement(places, POISON if point.get("poison") else 0, point.get("tight", False))
    return Recipe(problem, pass_, point.get("kernel"), point["seed"], point["values"], placement)


def name_of(point: Point) -> str:
    """A file name that shows the shape. It depends on this point alone, so it survives changes to the grid."""
    lengths = [point["seqlen_q"], point.get("seqlen_k", point["seqlen_q"])]
    q, k = (max(each) if isinstance(each, list) else each for each in lengths)
    words = [*re.split("[:,]", point["kernel"])[:2], point["dtype"], f"q{q}", f"k{k}", f"d{point['hdim']}"]
    words += ["group"] * any(isinstance(each, list) for each in lengths) + [point["mask"]] * (point["mask"] != "none")
    return "-".join([*words, hashlib.sha256(json.dumps(point, sort_keys=True).encode()).hexdigest()[:12]])
