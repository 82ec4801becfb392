"""Whether some order of its atomic adds gives an element its bits. Each element may have taken another order.

An element with few addends is tested against every order. Beyond that, a rigorous bound stands in: whatever the order,
each partial sum lies between the sum of the negative addends and the sum of the positive ones, so no add errs by more
than half an ulp of the larger, and the first add, onto zero, is exact.

Only those two sums and the first few addends are kept, so memory does not grow with the number of key tiles.
"""

from collections.abc import Callable
from itertools import permutations

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.jit import jit
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.problem.untouched import untouched_zeros
from fmha_ref.verify.bits import differs, ordinal

MOST_ENUMERATED = 6  # addends: 360 orders, since the first two commute
UNEXPLAINED, BY_SET, BY_BOUND = 0, 1, 2  # no order gives an element; one of the orders does; it is within the bound
Elements = tuple[np.ndarray, ...]  # row indices and column indices


@jit
def _add_by_sign(positive: np.ndarray, negative: np.ndarray, values: np.ndarray) -> None:
    for i in range(len(values)):
        positive[i] += np.float64(values[i] if not values[i] < 0 else 0)  # a NaN goes here
        negative[i] += np.float64(values[i] if values[i] < 0 else 0)


class Addends:
    """What the atomic adds have added to each element of a matrix, such as one head's dQ."""

    def __init__(self, shape: tuple[int, int], add: AtomicAdd) -> None:
        self.add = add
        self.counts = np.zeros(shape[0], np.int64)  # of each row's addends
        self.total = untouched_zeros(shape, add.format.dtype)  # their sum in the model's order
        self._first = untouched_zeros((MOST_ENUMERATED, *shape), add.format.dtype)
        self._positive = untouched_zeros(shape, np.float64)
        self._negative = untouched_zeros(shape, np.float64)

    def record(self, start: int, values: np.ndarray) -> None:
        """Take a tile of addends that begins at row `start`. Its padding is cut off."""
        height, width = self.total.shape
        values = np.ascontiguousarray(values[: max(height - start, 0), :width])
        rows = slice(start, start + len(values))
        self.add.add_rows(self.total.reshape(-1), np.array([start * width]), values.reshape(1, -1))
        wide = values if values.itemsize == 4 else widen(values)
        _add_by_sign(self._positive[rows].reshape(-1), self._negative[rows].reshape(-1), wide.reshape(-1))
        early = np.flatnonzero(self.counts[rows] < MOST_ENUMERATED)
        self._first[self.counts[rows][early], start + early] = values[early]
        self.counts[rows] += 1
        if (self.counts > MOST_ENUMERATED).all():  # no element's orders will be tried, so this memory can go
            self._first = np.zeros((MOST_ENUMERATED, 0, width), self._first.dtype)

    def restore(self, counts: np.ndarray, total: np.ndarray, by_sign: np.ndarray, first: np.ndarray) -> None:
        """Take what has been recorded elsewhere. `first` has only the rows with at most MOST_ENUMERATED addends."""
        self.counts = counts
        self.total = total
        self._positive, self._negative = by_sign
        self._first[:, counts <= MOST_ENUMERATED] = first

    @property
    def only_zeros(self) -> np.ndarray:
        """Where nothing else was added. Zeros give +0 in any order."""
        return self._positive == self._negative

    def radius(self, at: Elements) -> np.ndarray:
        """How far from the exact sum any order can end. It is NaN where a partial sum may overflow."""
        form = self.add.format
        count = self.counts[at[0]]
        growth = (1 + 2.0 ** -(form.fraction_bits + 1)) ** count  # the errors so far also move a partial sum
        largest = np.maximum(self._positive[at], -self._negative[at]) * growth
        exponent = np.maximum(np.frexp(largest)[1] - 1, form.min_exponent)
        rounding = (count - 1) * np.ldexp(0.5, exponent - form.fraction_bits)
        flushing = 3 * count * float(SMALLEST_NORMAL) * self.add.flush_inputs
        float64_error = count * largest * 2.0**-51  # of our own two sums
        return np.where(largest <= form.largest, rounding + flushing + float64_error, np.nan)

    def interval(self, at: Elements) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The least and the greatest sum that the bound allows, and a mask of where the bound holds."""
        exact = self._positive[at] + self._negative[at]
        radius = self.radius(at)
        dtype = self.total.dtype
        ends = []
        for end, inward in ((exact - radius, 1), (exact + radius, -1)):
            nearest = end.astype(dtype)
            outside = (nearest.astype(np.float64) - end) * inward < 0
            ends.append(np.where(outside, np.nextafter(nearest, np.array(inward * np.inf, dtype)), nearest))
        return ends[0], ends[1], np.isfinite(radius)

    def explain(self, at: Elements, got: np.ndarray, finish: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """UNEXPLAINED, BY_SET or BY_BOUND for these elements. `finish` turns a sum into what the dump holds."""
        low, high, bounded = self.interval(at)
        ends = ordinal(finish(low)), ordinal(finish(high))  # a negative scale swaps them
        within = (np.minimum(*ends) <= ordinal(got)) & (ordinal(got) <= np.maximum(*ends))
        within &= self._positive[at] != self._negative[at]  # as `only_zeros`
        if got.itemsize > self.total.itemsize:  # a narrow accumulator holds only the values of its own type
            within &= ~differs(widen(got.astype(self.total.dtype)), got)
        counts = self.counts[at[0]]
        methods = np.where((counts > MOST_ENUMERATED) & bounded & within, BY_BOUND, UNEXPLAINED)
        for count in range(3, MOST_ENUMERATED + 1):  # two addends commute, so they have only the model's sum
            undecided = np.flatnonzero((counts == count) & (within | ~bounded))
            terms = self._first[:count, at[0][undecided], at[1][undecided]]
            for order in _orders_of(count):
                if not len(undecided):
                    break
                missed = differs(finish(self._sum(terms, order)), got[undecided])
                methods[undecided[~missed]] = BY_SET
                undecided = undecided[missed]
                terms = terms[:, missed]
        return methods

    def nearest(self, at: Elements, read: np.ndarray) -> np.ndarray:
        """The legal sums that are nearest to these float32 values, which were read from text."""
        low, high, bounded = self.interval(at)
        counts = self.counts[at[0]]
        clipped = np.clip(widen(read.astype(self.total.dtype)), widen(low), widen(high))
        nearest = np.where(bounded & (counts > MOST_ENUMERATED), clipped, widen(self.total[at]))
        for count in range(3, MOST_ENUMERATED + 1):
            few = np.flatnonzero(counts == count)
            terms = self._first[:count, at[0][few], at[1][few]]
            for order in _orders_of(count) if len(few) else ():
                total = widen(self._sum(terms, order))
                closer = abs(total - read[few]) < abs(nearest[few] - read[few])
                nearest[few[closer]] = total[closer]
        return nearest

    def _sum(self, terms: np.ndarray, order: tuple[int, ...]) -> np.ndarray:
        total = np.zeros(terms.shape[1], terms.dtype)
        for index in order:
            total = self.add.add(total, terms[index])
        return total


def _orders_of(count: int) -> list[tuple[int, ...]]:
    return [order for order in permutations(range(count)) if order[0] < order[1]]
