"""Which elements of an output were stored. "Never written" is not "written as zero".

The emulator and a GPU know of single elements. The model stores whole rows, and keeps only their ranges, so that the
length of a tensor costs it nothing.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from fmha_ref.atomics.layout import Matrix, Role
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import MAX_RANGES, Finding, Ranges, byte_ranges, merge_ranges

WHOLE_LAUNCH = "the launch"  # in place of a stage, where it is not known which one is at fault


class Hole(NamedTuple):
    """Elements that nothing stored. `row` and `column` place the first within its matrix, if there is one."""

    elements: int
    ranges: Ranges
    row: int | None = None
    column: int | None = None

    def unwritten(self, tensor: Tensor, stage: str) -> Finding:
        """The finding that an output has this hole."""
        return Finding("unwritten", tensor.name, stage, self.elements, self.ranges, row=self.row, column=self.column)


def checked_outputs(memory: Memory) -> list[Tensor]:
    """The tensors that must be stored whole. A workspace need not be."""
    tensors = memory.tensors.values()
    return [tensor for tensor in tensors if tensor.layout.role is Role.OUTPUT and not tensor.layout.scratch]


def element_holes(tensor: Tensor, stored: np.ndarray, required: np.ndarray) -> Iterator[Hole]:
    """Those of the `required` elements whose flag in `stored` is not set, as one hole or none.

    `required` holds offsets from the tensor's base, as a matrix or as a flat list.
    """
    missing = stored[required] == 0
    if missing.any():
        ranges = byte_ranges(required[missing] * tensor.itemsize, tensor.itemsize)
        first = np.argwhere(missing)[0].tolist() if required.ndim == 2 else ()
        yield Hole(int(missing.sum()), ranges, *first)


def row_holes(tensor: Tensor, stored: Iterable[np.ndarray], matrix: Matrix) -> Iterator[tuple[range, Hole]]:
    """Each run of a matrix's rows that is not stored. `stored` holds arrays of [top, bottom) pairs."""
    spans = np.concatenate([[[0, 0], [matrix.rows, matrix.rows]], *stored])
    spans = spans[spans[:, 0].argsort(kind="stable")]
    reached = np.maximum.accumulate(spans[:-1, 1])
    resumed = spans[1:, 0]
    for n in np.flatnonzero(resumed > reached):
        rows = range(reached[n], resumed[n])
        yield rows, Hole(len(rows) * matrix.columns, _row_ranges(tensor, matrix, rows), rows[0], 0)


def _row_ranges(tensor: Tensor, matrix: Matrix, rows: range) -> Ranges:
    def start(row: int) -> int:
        return (matrix.offset + row * matrix.stride) * tensor.itemsize

    width = matrix.columns * tensor.itemsize
    if len(rows) > MAX_RANGES:
        return ((start(rows[0]), start(rows[-1]) + width),)
    return merge_ranges((start(row), start(row) + width) for row in rows)
