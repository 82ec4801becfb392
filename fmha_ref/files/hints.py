"""What the user says about a dump, beyond what it holds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.masks import NO_MASK, Masking, resolve_mask
from fmha_ref.problem.options import check_choice
from fmha_ref.problem.problem import Pass

LAYOUTS = ("bshd", "bhsd", "sbhd")
_OF_CACHES = {"nhd", "hnd"}  # as vLLM and AITER name the layouts of a pool
DTYPES = ("bf16", "fp16", "fp8", "e4m3fn", "e4m3fnuz", "mxfp8", "mxfp4")
GAPS = "gaps"  # for --ignore. It names no entry, but the rows between the sequences of group mode


@dataclass(frozen=True, kw_only=True)
class Hints:
    """The flags that say how to read a dump. One that is None or empty leaves the choice to the reader."""

    pass_: Pass | None = None  # --pass
    layout: str | None = None  # --layout
    layouts: Mapping[str, str] = field(default_factory=dict)  # --layout NAME=AXES, for a tensor that differs
    dtype: str | None = None  # --dtype
    causal: bool = False  # --causal
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # --shape: as stored, in the layout's order
    names: Mapping[str, str] = field(default_factory=dict)  # --map: from our name to the file's
    ignore: tuple[str, ...] = ()  # --ignore: names or shell-style patterns, of entries to leave out
    options: Mapping[str, Any] = field(default_factory=dict)  # Problem's, by its names; they override the file's

    def __post_init__(self) -> None:
        object.__setattr__(self, "options", {name: value for name, value in self.options.items() if value is not None})
        self._split_layouts()
        for name, choices in (("pass_", get_args(Pass)), ("layout", LAYOUTS), ("dtype", DTYPES)):
            if getattr(self, name) is not None:
                check_choice(f"--{name.rstrip('_')}", getattr(self, name), choices)
        self.masking()  # refuses flags that contradict each other

    def _split_layouts(self) -> None:
        """`layout` may be given as the flag is: `bshd,dq_acc=bhsd`."""
        words = split_items([self.layout or ""])
        of_all = {word.lower() for word in words if "=" not in word}
        of_one = split_pairs([word for word in words if "=" in word], "--layout NAME=bhsd")
        of_one = [*of_one, *(("kv", word) for word in sorted(of_all & _OF_CACHES))]
        of_all -= _OF_CACHES
        if len(of_all) > 1:
            raise BadInput(f"--layout is both {' and '.join(sorted(of_all))}. For one tensor, write --layout NAME=bhsd")
        object.__setattr__(self, "layout", min(of_all, default=None))
        object.__setattr__(self, "layouts", {**self.layouts, **{name: order.lower() for name, order in of_one}})

    @property
    def states_mask(self) -> bool:
        """Whether any of --causal, --mask and --window is given."""
        return self.causal or "mask" in self.options or "window" in self.options

    def masking(self, stored: Masking = NO_MASK) -> Masking:
        """The user's mask and window, over those of a file or a pasted command."""
        return resolve_mask(self.options.get("mask"), self.options.get("window"), self.causal, over=stored)


def split_items(texts: Iterable[str] | None) -> list[str]:
    """The items of a flag that may be repeated, and that takes a list with commas."""
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def split_pairs(texts: Iterable[str] | None, form: str) -> Iterable[tuple[str, str]]:
    """The same for items like `q=query`, whose values may hold commas. `form` is shown in an error."""
    for text in texts or ():
        for part in re.split(r",(?=\s*\w+=)", text):
            name, _, value = (word.strip() for word in part.partition("="))
            if not name or not value:
                raise BadInput(f"{part!r} is not of the form {form}")
            yield name, value


NO_HINTS = Hints()
