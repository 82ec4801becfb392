"""Many rectangles of one allocation at once, where each is known to lie in bounds. `View` takes all other accesses."""

from typing import NamedTuple

import numpy as np

from fmha_ref.arith.jit import jit
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.space import Allocation


class Rectangles(NamedTuple):
    """Rectangles of one shape. Only the top left part of each is in memory: a check stops the rest."""

    allocation: Allocation
    dtype: np.dtype
    shape: tuple[int, int]
    stride: int  # bytes from row to row
    places: np.ndarray  # int64 [n, 3]: the first byte in the allocation, and the rows and columns of that part

    def load(self, out: np.ndarray | None = None) -> np.ndarray:
        """The elements as [n, rows, columns], and zeros for the rest."""
        values = np.empty((len(self.places), *self.shape), self.dtype) if out is None else out
        _load(self.allocation.data, self.places, self.stride, self.dtype.itemsize, values.view(np.uint8))
        return values

    def write(self, values: np.ndarray, add: AtomicAdd | None = None) -> None:
        """Store [n, rows, columns] or add them atomically, one after another. All must have the same part in memory."""
        _, rows, columns = self.places[0].tolist()
        size = self.dtype.itemsize
        if add is None:
            values = np.ascontiguousarray(values, self.dtype).view(np.uint8)
            _store(self.allocation.data, self.places, self.stride, size, values)
        elif rows and columns:
            starts = (self.places[:, :1] + np.arange(rows) * self.stride) // size
            elements = self.allocation.data.view(self.dtype)
            add.add_rows(elements, starts.reshape(-1), values[:, :rows, :columns].reshape(-1, columns))


@jit
def _load(data: np.ndarray, places: np.ndarray, stride: int, itemsize: int, values: np.ndarray) -> None:
    for n in range(len(places)):
        start, rows, width = places[n, 0], places[n, 1], places[n, 2] * itemsize
        for row in range(rows):
            source = data[start + row * stride :]
            target = values[n, row]
            for i in range(width):
                target[i] = source[i]
            target[width:] = 0
        values[n, rows:].reshape(-1)[:] = 0


@jit
def _store(data: np.ndarray, places: np.ndarray, stride: int, itemsize: int, values: np.ndarray) -> None:
    for n in range(len(places)):
        start, rows, width = places[n, 0], places[n, 1], places[n, 2] * itemsize
        for row in range(rows):
            source = values[n, row]
            target = data[start + row * stride :]
            for i in range(width):
                target[i] = source[i]
