"""A float64 forward that rounds alike on every CPU, so that a seed can stand for a backward's `o` and `lse`.

BLAS orders its sums by the CPU, which moves their last bits. That matters where keys are equal: O is then a mean of V,
which is often a tie of the 16-bit type, or zero.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fmha_ref.backends.float64 import attention
from fmha_ref.problem.blocks import ArrayBlock, array_blocks
from fmha_ref.problem.case import Case
from fmha_ref.problem.tensors import Tensors, row_index

_SURE_BITS = 42  # of a sum, counted from the sum of its terms' sizes


def portable_forward(case: Case, threads: int) -> Tensors:
    """O and LSE, without the last bits of O."""
    outputs = attention(case, threads=threads)
    o = outputs["o"]
    sizes = None
    for block in _blocks(case, "o", o):
        fraction, exponent = np.frexp(o[block])
        values = np.ldexp(np.rint(np.ldexp(fraction, _SURE_BITS)), exponent - _SURE_BITS)
        if ((values != 0) & _is_noise(values, abs(values).max(axis=-1, keepdims=True))).any():
            sizes = _sizes_of_terms(case, threads) if sizes is None else sizes
            values[_is_noise(values, sizes[block])] = 0
        o[block] = values
    return outputs


def _is_noise(values: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return abs(values) < np.ldexp(sizes, -_SURE_BITS)


def _sizes_of_terms(case: Case, threads: int) -> np.ndarray:
    """P |V|, which tells a sum that has cancelled from one whose terms are all tiny."""
    v = case.copy_of("v", case.tensors["v"])
    for block in _blocks(case, "v", v):
        v[block] = abs(v[block])
    return attention(replace(case, tensors=case.tensors | {"v": v}), threads=threads)["o"]


def _blocks(case: Case, name: str, tensor: np.ndarray) -> Sequence[ArrayBlock | tuple[np.ndarray, ...]]:
    """Indices that cover all that exists of a tensor."""
    rows = case.rows_held(name, tensor)
    return array_blocks(tensor.shape) if rows is None else [row_index(tensor, rows)]
