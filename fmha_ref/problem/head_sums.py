"""The gradient of a tensor that several heads share is the sum of each head's part. That is so for dK, dV and dBias."""

from collections.abc import Callable

import numpy as np

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes

KV_GRADIENTS = ("dk", "dv")


def per_head_shape(problem: Problem, name: str) -> tuple[int, ...]:
    """The shape of `dk` or `dv` with a part for each query head."""
    *rows, _, hdim = logical_shapes(problem)[name]
    return (*rows, problem.heads, hdim)


def sum_in_lanes(add: Callable[[np.ndarray, int], None], shape: tuple[int, ...], count: int, lanes: int) -> np.ndarray:
    """A float32 sum from +0. `add(total, n)` adds term n.

    The terms are dealt out to `lanes` accumulators in turn, and those are added at the end.
    """
    total = np.zeros(shape, np.float32)
    for lane in range(min(lanes, count)):
        of_lane = np.zeros(shape, np.float32) if lane else total
        for n in range(lane, count, lanes):
            add(of_lane, n)
        if lane:
            total += of_lane
    return total


def sum_to_shape(parts: np.ndarray, shape: tuple[int, ...], lanes: int = 1) -> np.ndarray:
    """Add up neighbours along each axis that is longer than in `shape`, in ascending order, by `sum_in_lanes`."""
    steps = [whole // max(kept, 1) for whole, kept in zip(parts.shape, shape, strict=True)]
    firsts = list(np.ndindex(*steps))

    def add(total: np.ndarray, n: int) -> None:
        term = parts[tuple(slice(start, None, step) for start, step in zip(firsts[n], steps, strict=True))]
        total += term.astype(np.float32)

    return sum_in_lanes(add, shape, len(firsts), lanes)


def sum_of_groups(problem: Problem, name: str, parts: np.ndarray) -> np.ndarray:
    """The logical `dk` or `dv` from each query head's part, rounded once to nearest even."""
    with np.errstate(all="ignore"):
        total = sum_to_shape(parts, logical_shapes(problem)[name])
        rounded = total.astype(parts.dtype)
    if parts.dtype.name == "bfloat16":  # ml_dtypes drops a NaN's payload, which can tell where the NaN came from
        nans = np.isnan(total)
        rounded.view(np.uint16)[nans] = total.view(np.uint32)[nans] >> 16
    return rounded
