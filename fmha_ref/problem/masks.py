"""Causal masks and sliding windows: the one place where `causal`, `mask` and `window` become what a problem holds.

A window (left, right) lets a query row see that many keys on either side of its diagonal, and -1 is unbounded. The
mask says where the diagonal lies: it starts in the top left corner of the scores, or ends in the bottom right one.
"""

import operator
from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.options import check_choice

Mask = Literal["none", "top_left", "bottom_right"]

UNBOUNDED = (-1, -1)
CAUSAL = (-1, 0)
# CK's mask_enum, and the letters of its -mask flag.
MASK_CODES: dict[str, Mask] = {"0": "none", "1": "top_left", "t": "top_left", "2": "bottom_right", "b": "bottom_right"}
MASK_HELP = {
    "causal": "Hide later keys, as flash-attention's causal=True does. It means the mask bottom_right.",
    "mask": "Where the diagonal lies: none, top_left or bottom_right. Without a window, the last two are causal.",
    "window": "A sliding window: the keys seen to the left and to the right of the diagonal. -1 is unbounded.",
}


class Masking(NamedTuple):
    """A problem's `mask` and `window`."""

    mask: Mask = "none"
    window: tuple[int, int] = UNBOUNDED

    def without_later_keys(self) -> "Masking":
        """The same, with the window's right side cut to 0."""
        return Masking(self.mask, (self.window[0], 0))


NO_MASK = Masking()


def resolve_mask(
    mask: Mask | None = None, window: Iterable[int] | None = None, causal: bool | None = None, over: Masking = NO_MASK
) -> Masking:
    """What a caller means by these three, of which None is not given. What they leave open is as in `over`.

    A mask alone is causal, a window alone is bottom_right, and `causal` cuts any window's right side to 0.
    A new mask realigns the window of `over`, and the mask `none` removes it.
    """
    if causal and mask not in (None, "bottom_right"):
        raise BadInput(f"--causal means --mask bottom_right (in Python, causal and mask); leave it out to use {mask}")
    sides = None if window is None else _sides(window)

    if causal:
        mask = "bottom_right"
    elif mask is None and over.mask != "none":
        mask = over.mask
    elif mask is None:
        mask = "none" if sides in (None, UNBOUNDED) else "bottom_right"

    if sides is None and mask == "none":
        sides = UNBOUNDED
    elif sides is None:
        sides = CAUSAL if over.mask == "none" else over.window

    masking = Masking(mask, sides)
    return masking.without_later_keys() if causal else masking


def checked_window(mask: Mask, window: Iterable[int]) -> tuple[int, int]:
    """The window with -1 for every negative side. Raises BadInput unless it goes with the mask."""
    check_choice("mask", mask, get_args(Mask))
    sides = _sides(window)
    if mask == "none" and sides != UNBOUNDED:
        raise BadInput(f"window {sides} needs a mask, top_left or bottom_right, to give its alignment")
    return sides


def _sides(window: Iterable[int]) -> tuple[int, int]:
    try:
        left, right = map(operator.index, window)
    except (TypeError, ValueError) as error:
        raise BadInput(f"window is {window!r}; give two whole numbers (left, right), where -1 is unbounded") from error
    return max(left, -1), max(right, -1)
