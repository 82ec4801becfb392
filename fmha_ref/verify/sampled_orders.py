"""What rounding does to a head's dQ: a sample of its elements, summed in many orders of their real addends."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import FP32, Format

SHUFFLES = 24  # the first orders. Some chosen ones follow
_MOST_ELEMENTS = 2**17
_MOST_ADDENDS = 2**22  # so more key tiles mean fewer elements, and no more memory
_FLOAT32_SHARE = 4  # float32 atomics hide little in their bound: they keep one addend for this many elements


@dataclass(frozen=True)
class Outcomes:
    """Some elements of one head, and what each order gives them."""

    rows: np.ndarray
    columns: np.ndarray
    exact: np.ndarray  # the sum without rounding
    sums: np.ndarray  # [orders, elements]

    def only(self, kept: np.ndarray) -> "Outcomes":
        return Outcomes(self.rows[kept], self.columns[kept], self.exact[kept], self.sums[:, kept])

    def distinct(self) -> "Outcomes":
        """Elements that every order rounds alike, but for a sign and a power of two, are one piece of evidence."""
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

    def record(self, top: int, values: np.ndarray, earlier: np.ndarray) -> None:
        """A tile of addends that starts at row `top`. `earlier` says how many each row of the head has had."""
        inside = np.arange(*np.searchsorted(self.rows, [top, top + len(values)]))
        rows = self.rows[inside]
        self.addends[earlier[rows], inside] = widen(values[rows - top, self.columns[inside]])

    def outcomes(self) -> Outcomes:
        sums = np.stack([self._sum(order) for order in self._orders()])
        return Outcomes(self.rows, self.columns, self.addends.sum(axis=0, dtype=np.float64), sums)

    def _orders(self) -> Iterator[list[np.ndarray]]:
        """All elements share a shuffle, so that errors which go together in a real run go together here.

        Then come the model's order, begun at each quarter and backwards, and two sorted ones both ways.
        By value, the partial sums are the largest possible. By size, the most and the fewest small addends are lost.
        """
        rng = np.random.default_rng(0)
        for _ in range(SHUFFLES):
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
