"""The gradient of a tensor that several heads share is the sum of each head's part. That is so for dK, dV and dBias."""

import math

import numpy as np

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes

KV_GRADIENTS = ("dk", "dv")


def per_head_shape(problem: Problem, name: str) -> tuple[int, ...]:
    """The shape of `dk` or `dv` with a part for each query head."""
    *rows, _, hdim = logical_shapes(problem)[name]
    return (*rows, problem.heads, hdim)


def sum_to_shape(parts: np.ndarray, shape: tuple[int, ...], lanes: int = 1) -> np.ndarray:
    """Add up neighbours along each axis that is longer than in `shape`, in float32 from +0, in ascending order.

    The terms are dealt out to `lanes` accumulators in turn, and those are added at the end.
    """
    terms = [whole // max(kept, 1) for whole, kept in zip(parts.shape, shape, strict=True)]
    totals = np.zeros((min(lanes, math.prod(terms)) or 1, *shape), np.float32)
    for n, first in enumerate(np.ndindex(*terms)):
        term = parts[tuple(slice(start, None, step) for start, step in zip(first, terms, strict=True))]
        totals[n % lanes] += term.astype(np.float32)
    for total in totals[1:]:
        totals[0] += total
    return totals[0]


def sum_of_groups(problem: Problem, name: str, parts: np.ndarray) -> np.ndarray:
    """The logical `dk` or `dv` from each query head's part, rounded once to nearest even."""
    with np.errstate(all="ignore"):
        total = sum_to_shape(parts, logical_shapes(problem)[name])
        rounded = total.astype(parts.dtype)
    if parts.dtype.name == "bfloat16":  # ml_dtypes drops a NaN's payload, which can tell where the NaN came from
        nans = np.isnan(total)
        rounded.view(np.uint16)[nans] = total.view(np.uint32)[nans] >> 16
    return rounded
