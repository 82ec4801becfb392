"""Keeps `Addends` and `AddendSample` of some heads on a GPU, so that only their sums come to the host.

This needs torch and Triton.
"""

import numpy as np
import torch

from fmha_ref.arith.cast_lanes import TracedRule
from fmha_ref.arith.device.casts import as_codes, value_of
from fmha_ref.arith.device.lanewise import element_of, grid_over
from fmha_ref.arith.device.launch import Place, constant, download, empty, launch
from fmha_ref.arith.device.source import Strided
from fmha_ref.arith.formats import Format
from fmha_ref.arith.vector import Vec
from fmha_ref.atomics.device_adds import add_arguments, added
from fmha_ref.verify.legal.addends import MOST_ENUMERATED, Addends
from fmha_ref.verify.legal.statistics import AddendSample


class DeviceAddends:
    """The same writes reach each of its heads. `addends` and `sample` are new, and show what to keep of each."""

    def __init__(self, heads: int, dtype: torch.dtype, addends: Addends, sample: AddendSample | None) -> None:
        shape = heads, *addends.total.shape
        self._add = addends.add
        self._counts = np.zeros(shape[1], np.int64)
        self._total = empty(*shape, dtype=dtype).zero_()
        self._by_sign = empty(2, *shape, dtype=torch.float64).zero_()
        self._first = empty(MOST_ENUMERATED, *shape, dtype=dtype).zero_()
        self._sample = sample
        self._sampled = empty(heads, *(sample.addends.shape if sample else (0, 0))).zero_()

    def record(self, start: int, values: torch.Tensor) -> None:
        """`Addends.record` and `AddendSample.record`, of [heads, rows, columns]."""
        _, height, width = self._total.shape
        values = values[:, : max(height - start, 0), :width]
        rows = slice(start, start + values.shape[1])
        if self._sample:
            inside, earlier, at_rows, at_columns = map(constant, self._sample.places(start, rows.stop, self._counts))
            self._sampled[:, earlier, inside] = values[:, at_rows, at_columns].float()
        sums = as_codes(self._total[:, rows]), self._by_sign[:, :, rows], as_codes(self._first[:, :, rows])
        arguments = as_codes(values), constant(self._counts[rows]), sums, add_arguments(self._add)
        launch(_record, grid_over(*values.shape, lanes_per_thread=2), *arguments)
        self._counts[rows] += 1

    def copy_head(self, head: int, addends: Addends, sample: AddendSample | None) -> None:
        """Give the host one head's sums."""
        few = np.flatnonzero(self._counts <= MOST_ENUMERATED)
        first = download(self._first[:, head, constant(few)])
        addends.restore(self._counts, download(self._total[head]), download(self._by_sign[:, head]), first)
        if sample:
            sample.addends = download(self._sampled[head])


def _record(
    place: Place,
    values: Strided,
    counts: Strided,
    sums: tuple[Strided, Strided, Strided],
    add: tuple[Format, tuple[Vec, Vec], TracedRule],
) -> None:
    total, by_sign, first = sums
    at = element_of(place, *values.shape)
    value = values[at]
    count = counts[at[1]]
    wide = value_of(value, add[0]).to(np.float64)
    signed_sum = by_sign.at((wide < 0).to(np.int64), *at)
    new_total = added(total[at], value, *add)
    signed_sum.store(signed_sum.load() + wide)
    total.at(*at).store(new_total)
    first.at(count, *at).store(value, count < MOST_ENUMERATED)
