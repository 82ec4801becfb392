"""Whether some order of the atomic adds gives a dQ element its bits. Each element may have taken another order.

A row with few addends is tested against every order. Beyond that, a rigorous bound stands in: whatever the order,
each partial sum lies between minus the sum of the negative addends and the sum of the positive ones, so no add errs
by more than half an ulp of the larger, and the first add, onto zero, is exact. Where the bound decides, the errors
must also look like rounding when they are taken together: see `order_errors`.

The model shows its addends one head at a time. Only sums, the first few addends and a sample of bounded size are
kept: memory does not grow with the number of key tiles.
"""

from collections.abc import Callable
from itertools import permutations

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.verify.bits import differs, ordinal

MOST_ENUMERATED = 6  # addends: 360 orders, since the first two commute
UNEXPLAINED, BY_SET, BY_BOUND = 0, 1, 2


@jit
def _add_by_sign(positive: np.ndarray, negative: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(values)):
        positive[i] += np.float64(values[i] if not values[i] < 0 else 0)  # a NaN goes here
        negative[i] += np.float64(values[i] if values[i] < 0 else 0)


class Addends:
    """What one head's dQ received."""

    def __init__(self, shape: tuple[int, int], add: AtomicAdd) -> None:
        self.add, self.counts = add, np.zeros(shape[0], np.int64)
        self.total = np.zeros(shape, add.format.dtype)  # in the model's order
        self.first = np.zeros((MOST_ENUMERATED, *shape), add.format.dtype)
        self.positive, self.negative = np.zeros(shape), np.zeros(shape)

    def record(self, top: int, values: np.ndarray) -> None:
        rows, width = self.total.shape
        values = np.ascontiguousarray(values[: max(rows - top, 0), :width])
        span = slice(top, top + len(values))
        self.add.add_rows(self.total.reshape(-1), np.array([top * width]), values.reshape(1, -1))
        wide = values if values.itemsize == 4 else widen(values)
        _add_by_sign(self.positive[span].reshape(-1), self.negative[span].reshape(-1), wide.reshape(-1))
        early = np.flatnonzero(self.counts[span] < MOST_ENUMERATED)
        self.first[self.counts[span][early], top + early] = values[early]
        self.counts[span] += 1
        if (self.counts > MOST_ENUMERATED).all():  # no element's orders will be tried, so this memory can go
            self.first = np.zeros((MOST_ENUMERATED, 0, width), self.first.dtype)

    def radius(self, at: tuple[np.ndarray, ...]) -> np.ndarray:
        """How far from the exact sum any order can end."""
        form, count = self.add.format, self.counts[at[0]]
        growth = (1 + 2.0 ** -(form.fraction_bits + 1)) ** count  # the errors so far also move a partial sum
        largest = np.maximum(self.positive[at], -self.negative[at]) * growth
        exponent = np.maximum(np.frexp(largest)[1] - 1, form.min_exponent)
        rounding = (count - 1) * np.ldexp(0.5, exponent - form.fraction_bits)
        flushing = 3 * count * float(SMALLEST_NORMAL) * self.add.flush_inputs
        return np.where(largest <= form.largest, rounding + flushing + count * largest * 2.0**-51, np.nan)

    def interval(self, at: tuple[np.ndarray, ...]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The least and the greatest sum that the bound allows, and where it holds (nothing overflows)."""
        exact, radius, dtype = self.positive[at] + self.negative[at], self.radius(at), self.total.dtype
        ends = []
        for end, inward in ((exact - radius, 1), (exact + radius, -1)):
            nearest = end.astype(dtype)
            outside = (nearest.astype(np.float64) - end) * inward < 0
            ends.append(np.where(outside, np.nextafter(nearest, np.array(inward * np.inf, dtype)), nearest))
        return ends[0], ends[1], np.isfinite(radius)

    def explain(
        self, at: tuple[np.ndarray, ...], got: np.ndarray, finish: Callable[[np.ndarray], np.ndarray]
    ) -> np.ndarray:
        """UNEXPLAINED, BY_SET or BY_BOUND for these elements. `finish` turns a sum into what the dump holds."""
        low, high, bounded = self.interval(at)
        ends = ordinal(finish(low)), ordinal(finish(high))
        within = (np.minimum(*ends) <= ordinal(got)) & (ordinal(got) <= np.maximum(*ends))
        within &= self.positive[at] != self.negative[at]  # only zeros were added, which give +0 in any order
        if got.itemsize > self.total.itemsize:  # a narrow accumulator holds only the values of its own type
            within &= ~differs(widen(got.astype(self.total.dtype)), got)
        counts = self.counts[at[0]]
        methods = np.where((counts > MOST_ENUMERATED) & bounded & within, BY_BOUND, UNEXPLAINED)
        for count in range(3, MOST_ENUMERATED + 1):
            open_ = np.flatnonzero((counts == count) & (within | ~bounded))
            terms = self.first[:count, at[0][open_], at[1][open_]]
            for order in _orders_of(count):
                if not len(open_):
                    break
                missed = differs(finish(self._sum(terms, order)), got[open_])
                methods[open_[~missed]] = BY_SET
                open_, terms = open_[missed], terms[:, missed]
        return methods

    def nearest(self, at: tuple[np.ndarray, ...], read: np.ndarray) -> np.ndarray:
        """The legal sums that are nearest to these float32 values, which were read from text."""
        low, high, bounded = self.interval(at)
        counts = self.counts[at[0]]
        clipped = np.clip(widen(read.astype(self.total.dtype)), widen(low), widen(high))
        nearest = np.where(bounded & (counts > MOST_ENUMERATED), clipped, widen(self.total[at]))
        for count in range(3, MOST_ENUMERATED + 1):
            few = np.flatnonzero(counts == count)
            terms = self.first[:count, at[0][few], at[1][few]]
            for order in _orders_of(count) if len(few) else ():
                total = widen(self._sum(terms, order))
                closer = abs(total - read[few]) < abs(nearest[few] - read[few])
                nearest[few[closer]] = total[closer]
        return nearest

    def _sum(self, terms: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
        total = np.zeros(terms.shape[1], terms.dtype)
        for n in order:
            total = self.add.add(total, terms[n])
        return total


def _orders_of(count: int) -> list[tuple[int, ...]]:
    return [order for order in permutations(range(count)) if order[0] < order[1]]
