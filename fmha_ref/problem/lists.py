"""The list syntax of kernel specs and selections: `23+31`, `64-127`, `none`."""

import itertools
import re
from collections.abc import Iterable

from fmha_ref.problem.errors import BadInput

MAX_ITEMS = 2**22


def parse_list(text: str, what: str) -> tuple[int, ...]:
    """The numbers that the text lists, sorted. `what` names the text in an error."""
    if text == "none":
        return ()
    items: set[int] = set()
    for part in re.split("[+,]", text):
        match = re.fullmatch(r"\s*([0-9]{1,10})(?:-([0-9]{1,10}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not 0 < len(span) <= MAX_ITEMS - len(items):
            raise BadInput(f"{what} is {text!r}; write a list as 23+31, a range as 64-127, an empty list as none")
        items.update(span)
    return tuple(sorted(items))


def format_list(items: Iterable[int]) -> str:
    """The text that `parse_list` reads as these numbers."""
    groups = itertools.groupby(enumerate(sorted(items)), lambda pair: pair[1] - pair[0])
    runs = [[item for _, item in run] for _, run in groups]
    return "+".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs) or "none"
