"""What the user says about a dump, beyond what it holds."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.masks import NO_MASK, Masking, resolve_mask
from fmha_ref.problem.problem import Pass

LAYOUTS = ("bshd", "bhsd", "sbhd")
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
        choices = {
            "pass": (self.pass_, get_args(Pass)),
            "layout": (self.layout, LAYOUTS),
            "dtype": (self.dtype, DTYPES),
        }
        for flag, (value, allowed) in choices.items():
            if value is not None and value not in allowed:
                raise BadInput(f"--{flag} is {value!r}; use one of {', '.join(allowed)}")
        self.masking()  # refuses flags that contradict each other

    def _split_layouts(self) -> None:
        """`layout` may be given as the flag is: `bshd,dq_acc=bhsd`."""
        words = _items([self.layout or ""])
        of_all = {word.lower() for word in words if "=" not in word}
        of_one = _pairs([word for word in words if "=" in word], "--layout NAME=bhsd")
        if len(of_all) > 1:
            raise BadInput(f"--layout is both {' and '.join(sorted(of_all))}. For one tensor, write --layout NAME=bhsd")
        object.__setattr__(self, "layout", min(of_all, default=None))
        object.__setattr__(self, "layouts", {**self.layouts, **{name: order.lower() for name, order in of_one}})

    @classmethod
    def parse(
        cls,
        *,
        pass_: Any = None,
        layout: str | Iterable[str] | None = None,
        dtype: str | None = None,
        causal: bool = False,
        shapes: Iterable[str] | None = None,
        names: Iterable[str] | None = None,
        ignore: Iterable[str] | None = None,
        **options: Any,
    ) -> "Hints":
        """From the command line's words: `shapes=["q=1x2x3x4"]`, `names=["q=query", "k=a,v=b"]`, `window="64,0"`."""
        window = options.get("window")
        if isinstance(window, str):
            sides = re.fullmatch(r"\s*(-?[0-9]{1,10})\s*,\s*(-?[0-9]{1,10})\s*", window)
            if not sides:
                raise BadInput(f"--window is {window!r}; give left,right, where -1 is unbounded")
            options["window"] = int(sides[1]), int(sides[2])
        return cls(
            pass_=pass_,
            layout=layout if isinstance(layout, str | None) else ",".join(layout),
            causal=causal,
            dtype=dtype and dtype.lower(),
            shapes={name: _shape(name, text) for name, text in _pairs(shapes, "--shape NAME=1x2x3x4")},
            names=dict(_pairs(names, "--map q=NAME")),
            ignore=tuple(_items(ignore)),
            options=options,
        )

    @property
    def states_mask(self) -> bool:
        """Whether any of --causal, --mask and --window is given."""
        return self.causal or "mask" in self.options or "window" in self.options

    def masking(self, stored: Masking = NO_MASK) -> Masking:
        """The user's mask and window, over those of a file or a pasted command."""
        return resolve_mask(self.options.get("mask"), self.options.get("window"), self.causal, over=stored)


def _items(texts: Iterable[str] | None) -> list[str]:
    return [item.strip() for text in texts or () for item in text.split(",") if item.strip()]


def _pairs(texts: Iterable[str] | None, form: str) -> Iterable[tuple[str, str]]:
    for text in texts or ():
        for part in re.split(r",(?=\s*\w+=)", text):
            name, _, value = (word.strip() for word in part.partition("="))
            if not name or not value:
                raise BadInput(f"{part!r} is not of the form {form}")
            yield name, value


def _shape(name: str, text: str) -> tuple[int, ...]:
    extents = re.split(r"\s*[x,]\s*", text.lower().strip("[]() "))
    if not all(re.fullmatch("[0-9]{1,10}", extent) for extent in extents):
        raise BadInput(f"the shape of {name} is {text!r}; write --shape {name}=1x2x3x4")
    return tuple(map(int, extents))


NO_HINTS = Hints()
