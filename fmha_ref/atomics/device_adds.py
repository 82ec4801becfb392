"""Atomic adds on a GPU, to its copies of the host's allocations. This needs torch and Triton."""

from collections import Counter

import numpy as np
import torch

from fmha_ref.arith.cast_lanes import TracedRule
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.device.casts import as_codes, code_of, value_of
from fmha_ref.arith.device.lanewise import element_of, grid_over
from fmha_ref.arith.device.launch import Place, constant, launch, upload
from fmha_ref.arith.device.source import Strided
from fmha_ref.arith.formats import BF16, Format
from fmha_ref.arith.vector import Vec, flush_below
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.device_copies import Copier
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import Allocation

_WORTH_COPYING = 16  # an allocation goes to the GPU once the adds to it come to this fraction of its size


def add_arguments(add: AtomicAdd) -> tuple[Format, tuple[np.float32, np.float32], object]:
    """What `added` takes of an add."""
    input_ftz, result_ftz = add.limits
    return add.format, (np.float32(input_ftz), np.float32(result_ftz)), Cast(add.format).rule


def added(old: Vec, value: Vec, form: Format, limits: tuple[Vec, Vec], rule: TracedRule) -> Vec:
    """`AtomicAdd.add` of each lane. Those of 16 bits are codes."""
    input_ftz, result_ftz = limits
    total = flush_below(value_of(old, form), input_ftz) + flush_below(value_of(value, form), input_ftz)
    return flush_below(total, result_ftz) if form.bits == 32 else code_of(total, rule, form == BF16)


class Mirrors:
    """The allocations that are being added to on the GPU. Until `release`, the host's bytes of each are out of date."""

    def __init__(self, copier: Copier, met_nan: torch.Tensor) -> None:
        """`met_nan[0]` is set if an add gives a NaN."""
        self._copier = copier
        self._met_nan = met_nan
        self._copies: dict[Allocation, torch.Tensor] = {}
        self._bytes_added: Counter[Allocation] = Counter()
        self._released: set[Allocation] = set()

    def add(self, rectangles: Rectangles, values: torch.Tensor, add: AtomicAdd) -> bool:
        """`Rectangles.write` for disjoint rectangles. Returns false, having done nothing, if the host should do it."""
        allocation = rectangles.allocation
        size = rectangles.dtype.itemsize
        self._bytes_added[allocation] += values.numel() * size
        if allocation in self._released or self._bytes_added[allocation] * _WORTH_COPYING < allocation.size:
            return False
        if allocation not in self._copies:
            self._copier.wait(allocation)
            self._copies[allocation] = as_codes(upload(allocation.data).view(values.dtype))
        _, rows, columns = rectangles.places[0].tolist()
        values = as_codes(values[:, :rows, :columns])
        target = self._copies[allocation], constant(rectangles.places[:, 0] // size), int(rectangles.stride // size)
        launch(_add, grid_over(*values.shape, lanes_per_thread=4), target, values, add_arguments(add), self._met_nan)
        return True

    def release(self, allocation: Allocation) -> None:
        """If an allocation is here, bring the host's up to date, and leave all later adds to the host."""
        if allocation in self._copies:
            self._released.add(allocation)
            self._copier.overwrite(allocation, self._copies.pop(allocation).view(torch.uint8))

    def release_all(self) -> None:
        """Bring every allocation up to date, and start afresh."""
        for allocation in list(self._copies):
            self.release(allocation)
        self._bytes_added.clear()
        self._released.clear()


def _add(
    place: Place,
    target: tuple[Strided, Strided, Vec],
    values: Strided,
    add: tuple[Format, tuple[Vec, Vec], TracedRule],
    met_nan: Strided,
) -> None:
    elements, starts, stride = target
    entry, row, column = element_of(place, *values.shape)
    address = elements.base + (starts[entry] + row * stride + column)
    total = added(address.load(), values[entry, row, column], *add)
    address.store(total)
    number = value_of(total, add[0])
    met_nan.base.store(row.constant(1), number != number)
