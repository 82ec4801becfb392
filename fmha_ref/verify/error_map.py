"""The relative L2 error of one output: as a whole, by head and by row."""

import math
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from fmha_ref.problem.head_batch import HeadBatch
from fmha_ref.problem.lists import format_list

Head = tuple[int, int]  # a batch entry and a head; for dk and dv, a KV head
_MOST_SPANS = 8


@dataclass(frozen=True)
class ErrorMap:
    """For each row of each head, the sum of its squared errors and of the squares of its reference values.

    An error is infinite where one of the two values is NaN or infinite and the other is not the same.
    """

    squares: dict[Head, np.ndarray] = field(default_factory=dict, repr=False)  # [2, rows]; NaN if not measured

    def add(self, name: str, heads: HeadBatch, rows: slice, squares: np.ndarray) -> None:
        """Keep the `row_squares` of some rows of these heads in the output `name`."""
        length = heads.length(name)
        measured = ~np.isnan(squares[0]).all(axis=1)
        for head, of_head in compress(zip(heads.places(name), squares.swapaxes(0, 1), strict=True), measured):
            if head not in self.squares:
                self.squares[head] = np.full((2, length), np.nan)
            self.squares[head][:, rows] = of_head

    @property
    def relative_l2(self) -> float:
        """The L2 norm of the error over that of the reference. It is infinite if only the reference's is 0."""
        every_row = np.concatenate([np.zeros((2, 0)), *self.squares.values()], axis=1)
        return float(relative(np.nansum(every_row, axis=1)))

    @property
    def by_head(self) -> dict[Head, float]:
        """The relative L2 error of each head."""
        totals = [np.add.reduce(squares, axis=1, where=squares == squares) for squares in self.squares.values()]
        return dict(zip(self.squares, relative(np.reshape(totals, (-1, 2)).T).tolist(), strict=True))

    @property
    def by_row(self) -> np.ndarray:
        """The relative L2 error of each row of a sequence, over all heads. It is NaN for a row that was left out."""
        return relative(self._over_heads())

    def by_rows(self) -> dict[range, float]:
        """The relative L2 error of a few spans of rows, whose length is a power of two."""
        squares = self._over_heads()
        length = squares.shape[1]
        step = 2 ** math.ceil(math.log2(max(length / _MOST_SPANS, 1)))
        spans = {}
        for start in range(0, length, step):
            part = squares[:, start : start + step]
            if not np.isnan(part).all():
                spans[range(start, min(start + step, length))] = float(relative(np.nansum(part, axis=1)))
        return spans

    def wrong_rows(self) -> str:
        """The rows that have an error in some head, as a list such as `0-3,64`."""
        return format_list(np.flatnonzero(self._over_heads()[0] > 0).tolist())

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        heads = self.by_head.items()
        spans = self.by_rows().items()
        return {
            "by_head": [{"batch": batch, "head": head, "relative_l2": finite(x)} for (batch, head), x in heads],
            "by_row": [{"first": rows[0], "last": rows[-1], "relative_l2": finite(x)} for rows, x in spans],
        }

    def _over_heads(self) -> np.ndarray:
        length = max((squares.shape[1] for squares in self.squares.values()), default=0)
        totals = np.zeros((2, length))
        measured = np.zeros(length, bool)
        for squares in self.squares.values():
            rows = np.flatnonzero(~np.isnan(squares[0]))
            totals[:, rows] += squares[:, rows]
            measured[rows] = True
        return np.where(measured, totals, np.nan)


def row_squares(values: np.ndarray, reference: np.ndarray, measured: np.ndarray | bool = True) -> np.ndarray:
    """[2, heads, rows]: each row's sum of squared errors, and of the squares of its finite reference values.

    The arrays are float64 [heads, rows] or [heads, rows, columns]. A row that is not `measured` has NaN.
    """
    with np.errstate(all="ignore"):
        error = values - reference
        if not np.isfinite(error).all():
            same = (values == reference) | (np.isnan(values) & np.isnan(reference))
            error = np.where(same, 0, np.where(np.isnan(error), np.inf, error))
            reference = np.where(np.isfinite(reference), reference, 0)
        columns = tuple(range(2, values.ndim))
        return np.where(measured, [np.square(error).sum(columns), np.square(reference).sum(columns)], np.nan)


def relative(squares: np.ndarray) -> np.ndarray:
    """The relative L2 error, from a stack of squared errors and squared reference values."""
    error, reference = squares
    with np.errstate(all="ignore"):
        return np.where(error == 0, 0.0, np.sqrt(error / reference))


def finite(x: float) -> float | None:
    """A number for JSON, which has no NaN and no infinity."""
    return x if math.isfinite(x) else None


def percent(x: float) -> str:
    """A relative error to three digits, as in `3.27%`."""
    return f"{100 * x:.3g}%" if x < 10 else f"{x:.3g}"
