"""Which elements of an output were stored. "Never written" is not "written as zero".

The emulator and a GPU know of single elements. The model stores whole rows, and keeps only their ranges, so that the
length of a tensor costs it nothing.
"""

from collections.abc import Iterable

import numpy as np

from fmha_ref.atomics.layout import Matrix, Role
from fmha_ref.atomics.memory import Memory, Tensor
from fmha_ref.atomics.report import MAX_RANGES, Finding, Ranges, byte_ranges, merge_runs

WHOLE_LAUNCH = "the launch"  # in place of a stage, where it is not known which one is at fault


def checked_outputs(memory: Memory) -> list[Tensor]:
    """The tensors that may have to be stored whole. A workspace need not be."""
    outputs = (tensor for tensor in memory.tensors.values() if tensor.layout.role in (Role.OUTPUT, Role.IN_PLACE))
    return [tensor for tensor in outputs if not tensor.layout.scratch]


def finding_at(kind: str, tensor: Tensor, stage: str, offsets: np.ndarray) -> Finding:
    """A finding about single elements, at least one, which lie `offsets` elements from the tensor's base."""
    ranges = byte_ranges(offsets * tensor.itemsize, tensor.itemsize)
    element = tensor.element_at(tensor.address(int(offsets[0])))
    return Finding(kind, tensor.name, stage, len(offsets), ranges, element=element)


def missing_rows(stored: Iterable[np.ndarray], matrix: Matrix) -> list[range]:
    """Each run of a matrix's rows that is not stored. `stored` holds arrays of [top, bottom) pairs."""
    tops, bottoms = np.concatenate([[[0, 0], [matrix.rows, matrix.rows]], *stored]).T
    tops, bottoms = merge_runs(tops, bottoms - tops)
    return list(map(range, bottoms[:-1], tops[1:]))


def row_ranges(tensor: Tensor, matrix: Matrix, rows: range) -> Ranges:
    """A finding's `ranges`, for a run of a matrix's rows."""
    stride = matrix.stride * tensor.itemsize
    width = matrix.columns * tensor.itemsize
    first = matrix.offset * tensor.itemsize + rows[0] * stride
    if len(rows) > MAX_RANGES:
        return ((first, first + (len(rows) - 1) * stride + width),)
    return byte_ranges(first + stride * np.arange(len(rows)), width)
