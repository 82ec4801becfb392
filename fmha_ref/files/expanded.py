"""With grouped heads, kernels write dK and dV for each query head, and C++ harnesses dump them that way."""

import numpy as np

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import Tensors, logical_shapes


def expanded_shape(problem: Problem, name: str) -> tuple[int, ...]:
    *rows, _, hdim = logical_shapes(problem)[name]
    return (*rows, problem.heads, hdim)


def per_head(tensors: Tensors, problem: Problem) -> Tensors:
    """Those of dk and dv that have a slice for each query head."""
    if problem.group == 1 or problem.dtype not in ("bf16", "fp16"):
        return {}
    given = {name: tensors[name] for name in ("dk", "dv") if name in tensors}
    return {name: x for name, x in given.items() if x.shape == expanded_shape(problem, name)}


def sum_of_groups(name: str, heads: np.ndarray, problem: Problem) -> np.ndarray:
    """The host's sum, in ascending order. `verify` sums again in the order of the kernel's own host."""
    # These import numba, which other dumps are read without.
    from fmha_ref.arith.casts import Cast
    from fmha_ref.arith.formats import format_of
    from fmha_ref.tiles.host import host_sum

    with np.errstate(all="ignore"):
        return host_sum(heads, logical_shapes(problem)[name], 1, Cast(format_of(heads.dtype)))
