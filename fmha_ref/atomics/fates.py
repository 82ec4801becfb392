"""What becomes of an access. The model's walk and the emulator gather the facts, and classify them here."""

from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

import numpy as np


class Fate(Enum):
    """Every way in which an access can miss its element. Each value is the finding's kind for a read and a write."""

    STOPPED = "zero_filled", "dropped"  # a check stopped an access to a tile's padding
    LOST = "lost_read", "lost_write"  # a check stopped an access to a real element
    OUT_OF_BOUNDS = "out_of_bounds_read", "out_of_bounds_write"
    MISPLACED = "misplaced_read", "misplaced_write"
    NEIGHBOUR = "neighbour_read", "neighbour_write"
    GAP = "gap_read", "gap_write"
    PADDING = "padding", "padding"  # a gap in a workspace, which is the kernel's to use, or the end of a page

    def kind(self, writing: bool) -> str:
        """The `kind` of the finding."""
        read, write = self.value
        return write if writing else read

    @property
    def lands(self) -> bool:
        """Whether the access reaches memory."""
        return self not in (Fate.STOPPED, Fate.LOST)


class Landing(NamedTuple):
    """Where some accesses go. Each field is one flag for them all, or an array with a flag for each."""

    lands: np.ndarray | bool = True  # no check stops it
    inside: np.ndarray | bool = False  # the address is in the tensor's allocation
    held: np.ndarray | bool = False  # it is that of an element
    owned: np.ndarray | bool = False  # that element belongs to the workgroup
    correct: np.ndarray | bool = False  # and it is the very element that was meant
    padding: np.ndarray | bool = False  # or it is padding that the workgroup may load, as the end of its last page is

    def fates(self, made: np.ndarray, *, real: bool, scratch: bool) -> Iterator[tuple[Fate, np.ndarray]]:
        """Each fate that one of the `made` accesses meets, with a mask of those that meet it.

        `real` says that they were meant for elements and not for a tile's padding, and `scratch` that the tensor
        is a workspace.
        """
        undecided = made
        for fate, condition in (  # the first condition that holds decides
            (Fate.LOST if real else Fate.STOPPED, np.logical_not(self.lands)),
            (None, self.correct),
            (Fate.OUT_OF_BOUNDS, np.logical_not(self.inside)),
            (Fate.PADDING, self.padding),
            (Fate.MISPLACED, self.owned),
            (Fate.NEIGHBOUR, self.held),
            (Fate.PADDING if scratch else Fate.GAP, True),
        ):
            chosen = undecided & condition
            if chosen.any():
                if fate:
                    yield fate, chosen
                undecided = undecided & ~chosen
                if not undecided.any():
                    return
