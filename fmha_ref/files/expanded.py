"""With grouped heads, kernels write dK and dV for each query head, and C++ harnesses dump them that way."""

import numpy as np

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, logical_shapes


def expanded_shape(problem: Problem, name: str) -> tuple[int, ...]:
    *rows, _, hdim = logical_shapes(problem)[name]
    return (*rows, problem.heads, hdim)


def sum_expanded(tensors: Tensors, problem: Problem, notes: list[str]) -> Tensors:
    """Those of dk and dv that are expanded, summed as the Python callers do: in float32, rounded once to nearest."""
    summed = {}
    for name in ("dk", "dv"):
        x = tensors.get(name)
        if problem.group > 1 and x is not None and x.shape == expanded_shape(problem, name) and x.itemsize == 2:
            total = np.zeros(logical_shapes(problem)[name], np.float32)
            with np.errstate(all="ignore"):
                for member in range(problem.group):
                    total += x[..., member :: problem.group, :].astype(np.float32)
                summed[name] = total.astype(x.dtype)
    if summed:
        notes.append(f"{' and '.join(summed)} have a slice for each query head: each group is summed in float32")
    return summed
