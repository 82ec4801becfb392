"""Who owns an element. Addresses alone cannot tell a workgroup's own data from its neighbour's, so the caller may."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.layout import Matrix
from fmha_ref.atomics.memory import Index, Tensor
from fmha_ref.atomics.report import Wording


class Share(NamedTuple):
    """One workgroup's part of one tensor."""

    workgroup: tuple[int, int, int]  # as a finding names it
    owns: Callable[[Index], np.ndarray | bool] = lambda index: True  # which of some elements, by their indices
    matrices: tuple[Matrix, ...] = ()  # the same elements by address. Where axes overlap, an index cannot tell them
    padded: tuple[Matrix, ...] = ()  # The kernel loads these, and then selects zeros for what is a tile's padding.
    pads: Callable[[Index], np.ndarray | bool] = lambda index: False  # which elements are padding that it may load
    is_unmasked: bool = False  # The kernel never uses a bound as a mask here, so a stopped load of its own is lost.


class Owners:
    """What the emulator and a GPU run ask about a plan. By default every workgroup owns every element."""

    wording = Wording()

    def required(self, tensor: Tensor) -> list[Matrix]:
        """The parts of an output that the launches have to store. By default that is all of it."""
        shape = (1, 1, *tensor.layout.shape)
        strides = (0, 0, *tensor.layout.strides)
        offsets = (int(np.dot(index, strides[:-2])) for index in np.ndindex(shape[:-2]))
        return [Matrix(offset, shape[-2], shape[-1], strides[-2]) for offset in offsets]

    def name(self, stage: str, workgroup: tuple[int, int, int]) -> tuple[int, int, int]:
        """How a finding names the workgroup that has this place in a stage's grid."""
        return workgroup

    def share(self, stage: str, workgroup: tuple[int, int, int], tensor: Tensor, lowest_address: int) -> Share:
        """What a workgroup owns of a tensor, given the lowest address that it touched there."""
        return Share(workgroup)
