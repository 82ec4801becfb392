"""Do the errors of a dQ, taken together, look like those of some order of its atomic adds?

A bound on one element must allow every add to err by half an ulp in one direction. Real errors mostly cancel, so a
gain or an offset far inside the bound still stands out in a sum over many elements.

So a sample of each head's elements is summed in 33 orders of its real addends: 24 shuffles, and 9 chosen ones.
An error is the distance from the exact sum, in units of what a shuffled order gives that element. Three sums of
errors are taken: along the sign of the value (gain), as they are (mean), and squared (RMS). Each must lie in the
range that the sampled orders give. That range holds what is systematic, such as small addends that are lost in a large
sum. It is widened for the orders that were not sampled, and then by `_DEVIATIONS` standard deviations. A deviation
allows for correlated errors, as similar rows or columns have: the shuffles show how much more a sum varies than it
would if its terms were independent.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import FP32, Format

_SHUFFLES = 24  # they come first among the orders
_MOST_ELEMENTS = 2**17  # that are sampled in a head
_MOST_ADDENDS = 2**22  # so more key tiles mean fewer elements, and no more memory
_FLOAT32_SHARE = 4  # the bound of float32 atomics hides little, so they keep only one addend for this many elements
_DEVIATIONS = 8
_LARGEST_ERROR = 4.0  # errors are cut off here, so that a few unlucky elements decide nothing
_UNIT_DEVIATIONS = np.array([[1.0], [1.0], [2.0]])  # of one element's term in each of the three sums
_TILE_ROWS = 16  # a GPU may take another order for each tile of this many rows
_BLOCK_ELEMENTS = 512  # a block has as many tiles as hold this many sampled elements
_FEWEST_ELEMENTS = 32  # distinct ones. A smaller group is not judged: its sums are far from normally distributed
_WIDER_RANGE = 0.5  # of gain and mean: the share of the range's width that is added on each side
_WIDER_SQUARES = 1.25  # the factor on the largest sum of squares. A small one is no fault: some orders are very exact


@dataclass(frozen=True)
class Outcomes:
    """Some elements of one head's dQ, and the sum that each order of the adds gives them."""

    rows: np.ndarray
    columns: np.ndarray
    exact: np.ndarray  # the sum without rounding
    sums: np.ndarray  # [orders, elements]

    def only(self, kept: np.ndarray) -> "Outcomes":
        """The elements that a mask or an index array picks."""
        return Outcomes(self.rows[kept], self.columns[kept], self.exact[kept], self.sums[:, kept])

    def distinct(self) -> "Outcomes":
        """Keep one of the elements that every order rounds alike, up to a sign and a power of two."""
        signature = np.zeros(len(self.exact))
        for weight, sums in zip(np.random.default_rng(0).random(len(self.sums)), self.sums, strict=True):
            signature += weight * abs(sums).astype(np.float64)
        _, first = np.unique(np.frexp(signature)[0], return_index=True)
        return self.only(np.sort(first))


class AddendSample:
    """Every addend of some elements, which are spread evenly over the chosen rows of one head."""

    def __init__(self, rows: np.ndarray, width: int, key_tiles: int, form: Format) -> None:
        elements = len(rows) * width
        budget = min(elements // _FLOAT32_SHARE, _MOST_ADDENDS) if form is FP32 else _MOST_ADDENDS
        count = min(elements, _MOST_ELEMENTS, budget // key_tiles)
        cuts = np.linspace(0, elements, count + 1).astype(np.int64)
        chosen = np.random.default_rng(0).integers(cuts[:-1], cuts[1:])
        self.rows = rows[chosen // width]
        self.columns = chosen % width
        self.addends = np.zeros((key_tiles, count), np.float32)  # in order of arrival; zeros where fewer arrive
        self._cast = Cast(form)

    def record(self, start: int, values: np.ndarray, earlier: np.ndarray) -> None:
        """Take a tile of addends that begins at row `start`. `earlier` says how many each row of the head has had."""
        inside, arrivals, rows, columns = self.places(start, start + len(values), earlier)
        self.addends[arrivals, inside] = widen(values[rows, columns])

    def places(self, start: int, stop: int, earlier: np.ndarray) -> tuple[np.ndarray, ...]:
        """For a tile of these rows: its sampled elements, how many addends each has had, and their rows and columns."""
        inside = np.arange(*np.searchsorted(self.rows, [start, stop]))
        rows = self.rows[inside]
        return inside, earlier[rows], rows - start, self.columns[inside]

    def outcomes(self) -> Outcomes:
        """Sum the sampled elements in every order."""
        sums = np.stack([self._sum(order) for order in self._orders()])
        return Outcomes(self.rows, self.columns, self.addends.sum(axis=0, dtype=np.float64), sums)

    def _orders(self) -> Iterator[list[np.ndarray]]:
        """All elements share a shuffle, so that errors which are correlated in a real run are so here.

        Then come the model's order, begun at each quarter and backwards, and two sorted ones both ways.
        By value, the partial sums are the largest possible. By size, the most and the fewest small addends are lost.
        """
        rng = np.random.default_rng(0)
        for _ in range(_SHUFFLES):
            yield [self.addends[tile] for tile in rng.permutation(len(self.addends))]
        for start in (quarter * len(self.addends) // 4 for quarter in (1, 2, 3)):
            yield [*self.addends[start:], *self.addends[:start]]
        words = self.addends.view(np.uint32)
        sign_last = np.sort(words << 1 | words >> 31, axis=0)  # with its sign bit last, a float sorts by size
        by_size = (sign_last >> 1 | sign_last << 31).view(np.float32)
        for addends in (self.addends, np.sort(self.addends, axis=0), by_size):
            yield list(addends)
            yield list(addends[::-1])

    def _sum(self, order: list[np.ndarray]) -> np.ndarray:
        total = np.zeros(len(self.rows), np.float32)
        for addend in order:
            total += addend
            if self._cast.format is not FP32:
                self._cast.round(total, total)
        return total


@dataclass(frozen=True)
class ErrorSums:
    """The three sums of errors, for the dump and for each order, in groups of elements. Groups are the last axis."""

    count: np.ndarray  # of elements
    variance: np.ndarray  # the sum of each element's variance over the shuffles
    dump: np.ndarray  # [3, groups]
    orders: np.ndarray  # [orders, 3, groups]
    least: np.ndarray  # [3, groups], as is `most`: the range that orders give
    most: np.ndarray
    moments: np.ndarray  # [5, groups], for the note: error x value, value^2, error, error^2, a shuffle's error^2

    @classmethod
    def of(
        cls, count: np.ndarray, variance: np.ndarray, dump: np.ndarray, orders: np.ndarray, moments: np.ndarray
    ) -> "ErrorSums":
        """Sums for groups in which all elements take the same order."""
        return cls(count, variance, dump, orders, orders.min(axis=0), orders.max(axis=0), moments)

    def __add__(self, other: "ErrorSums") -> "ErrorSums":
        return ErrorSums(*(sums + getattr(other, name) for name, sums in vars(self).items()))

    def total(self, chosen: np.ndarray) -> "ErrorSums":
        """The chosen groups as one. Each may have taken another order, so their ranges add up."""
        return ErrorSums(*(sums[..., chosen].sum(axis=-1, keepdims=True) for sums in vars(self).values()))

    def in_blocks(self, height: int, chosen: np.ndarray) -> "ErrorSums":
        """From a group for each row, to one for the chosen rows of each block."""
        starts = np.arange(0, len(chosen), height)
        parts = (self.count, self.variance, self.dump, self.orders, self.moments)
        return ErrorSums.of(*(np.add.reduceat(sums * chosen, starts, axis=-1) for sums in parts))

    def fails(self) -> np.ndarray:
        """For each group, whether one of the dump's sums is outside the widened range of the orders."""
        extra = _WIDER_RANGE * np.ptp(self.orders[:, :2], axis=0)
        least = np.concatenate([self.least[:2] - extra, np.zeros_like(self.least[2:])])
        most = np.concatenate([self.most[:2] + extra, self.most[2:] * _WIDER_SQUARES])
        margin = _DEVIATIONS * self._deviation()
        outside = (self.dump < least - margin) | (self.dump > most + margin)
        return outside.any(axis=0) & (self.count >= _FEWEST_ELEMENTS)

    def _deviation(self) -> np.ndarray:
        """The standard deviation of each of the three sums, or more."""
        observed = self.orders[:_SHUFFLES].var(axis=0)
        # How many elements err as one: 1 if they are independent, and all of them if they are copies.
        together = np.ones(len(self.count))
        np.divide(observed[:2].max(axis=0), self.variance, out=together, where=self.variance > 0)
        expected = _UNIT_DEVIATIONS * np.sqrt(self.count * np.clip(together, 1, np.maximum(self.count, 1)))
        return np.maximum(expected, np.sqrt(observed))

    def __str__(self) -> str:
        count = self.count.sum()
        along, energy, error, squares, shuffled_squares = self.moments.sum(axis=-1)
        return (
            f"the gain is {100 * along / energy:+.2g}%, the mean error {error / count:+.2g} and the RMS error "
            f"{np.sqrt(squares / count):.2g}, where a shuffled order has {np.sqrt(shuffled_squares / count):.2g}"
        )


def sums_by_row(outcomes: Outcomes, got: np.ndarray, half_ulp: np.ndarray, rows: int) -> ErrorSums:
    """The sums with a group for each row of a head. `half_ulp` is the most that one add can err in each element."""

    def by_row(*terms: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(outcomes.rows, term, rows) for term in terms])

    exact = outcomes.exact
    mean_square = sum(np.square(sums - exact) for sums in outcomes.sums[:_SHUFFLES]) / _SHUFFLES
    unit = np.maximum(np.sqrt(mean_square), half_ulp)
    sign = np.sign(exact)

    def errors_of(sums: np.ndarray) -> np.ndarray:
        return np.clip((sums - exact) / unit, -_LARGEST_ERROR, _LARGEST_ERROR).astype(np.float32)

    def three_sums(errors: np.ndarray) -> np.ndarray:
        return by_row(errors * sign, errors, errors * errors)

    error = got - exact
    moments = by_row(error * exact, exact * exact, error, error * error, np.asarray(mean_square))
    errors = np.stack([errors_of(sums) for sums in outcomes.sums])
    count, variance = by_row(np.ones(len(exact)), errors[:_SHUFFLES].var(axis=0))
    orders = np.stack([three_sums(each) for each in errors])
    return ErrorSums.of(count, variance, three_sums(errors_of(got)), orders, moments)


class ErrorCheck:
    """Tests one tensor's errors in each row, each block of rows, each head, and at last in the whole tensor."""

    def __init__(self) -> None:
        self._passed: ErrorSums | None = None
        self._failed: ErrorSums | None = None

    def failing_rows(self, rows: ErrorSums) -> np.ndarray:
        """A mask of one head's rows. A group that fails is left out of larger ones, so a local fault stays local."""
        if rows.count.sum() < _FEWEST_ELEMENTS:
            return np.zeros(len(rows.count), bool)
        failing = rows.fails()
        per_row = rows.count.sum() / np.count_nonzero(rows.count)
        height = _TILE_ROWS * math.ceil(_BLOCK_ELEMENTS / (_TILE_ROWS * per_row))
        blocks = rows.in_blocks(height, ~failing)
        failing_blocks = blocks.fails()
        failing |= failing_blocks.repeat(height)[: len(failing)]
        rest = blocks.total(~failing_blocks)
        if rest.fails().any():
            failing[:] = True
        else:
            self._passed = rest if self._passed is None else self._passed + rest
        if failing.any():
            failed = rows.total(failing)
            self._failed = failed if self._failed is None else self._failed + failed
        return failing

    def whole_fails(self) -> bool:
        """Whether the heads that passed one by one fail together."""
        return self._passed is not None and bool(self._passed.fails().any())

    def failure(self) -> ErrorSums | None:
        """The sums over the elements that failed, if any did."""
        return self._passed if self.whole_fails() else self._failed
