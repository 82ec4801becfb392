"""Tensors of which only some rows exist, so that a few heads of a large problem take the memory of those heads.

Rows are numbered over all axes but the last. Every other row reads as zero.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import DTypeLike

from fmha_ref.problem.blocks import spans
from fmha_ref.problem.head_batch import Head, head_blocks
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import axis_names, input_names, logical_shapes, row_index
from fmha_ref.problem.untouched import drop_file_pages, untouched_zeros

MATRICES = ("q", "k", "v", "o", "do", "bias", "dq", "dk", "dv", "dq_acc", "dbias", "dq_alt", "dq_acc_alt")
LARGE_INPUTS = 2**26  # elements, from which a user's tensors are kept only where a selection reads them
_ROWS_AT_ONCE = 1024


def is_small_part(problem: Problem, selection: Selection) -> bool:
    """Whether the selection leaves out at least half the heads of large inputs. A pool has its own way to be small."""
    if problem.paging:
        return False
    shapes = logical_shapes(problem)
    is_large = sum(math.prod(shapes[name]) for name in input_names(problem, "forward")) >= LARGE_INPUTS
    return is_large and len(selection.slices(problem)) <= problem.batch * problem.heads // 2


def sparse_zeros(name: str, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros that take memory only where they are written. The rows of a head lie together, and so share pages."""
    if name not in MATRICES or axis_names(name, varlen=False)[-2] != "head":
        return untouched_zeros(shape, dtype)
    *batch, rows, heads, columns = shape
    return untouched_zeros((*batch, heads, rows, columns), dtype).swapaxes(-2, -3)


def own_rows(problem: Problem, name: str, shape: tuple[int, ...], heads: Iterable[Head]) -> np.ndarray:
    """The rows that these heads have in one of the `MATRICES`, sorted."""
    found = [np.zeros(0, np.int64)]
    for batch, rows in head_blocks(problem, heads, name, 1):
        found.append(np.ravel_multi_index(batch.index(name, shape, rows), shape[:-1]).ravel())
    return np.unique(np.concatenate(found))


def sparse_copy(
    name: str, tensor: np.ndarray, rows: np.ndarray, convert: Callable[[np.ndarray], np.ndarray] = np.asarray
) -> np.ndarray:
    """A copy of these rows alone. `convert` is applied to their elements."""
    copy = sparse_zeros(name, tensor.shape, convert(tensor[:0]).dtype)
    for some in spans(0, len(rows), _ROWS_AT_ONCE):
        index = row_index(tensor, rows[some])
        copy[index] = convert(tensor[index])
        drop_file_pages(tensor)
    return copy


def contiguous_copy(tensor: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """As `sparse_copy`, but in C order, for a user. Each row may then take a page, so rows of zeros are passed over."""
    copy = untouched_zeros(tensor.shape, tensor.dtype)
    for some in spans(0, len(rows), _ROWS_AT_ONCE):
        values = tensor[row_index(tensor, rows[some])]
        is_used = values.view(np.uint8).any(axis=1)
        copy[row_index(tensor, rows[some][is_used])] = values[is_used]
    return copy
