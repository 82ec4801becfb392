"""The shapes in which libraries return the outputs of a paged call."""

import numpy as np

from fmha_ref.problem.problem import Problem
from fmha_ref.problem.tensors import logical_shapes


def with_row_axis(problem: Problem, name: str, x: np.ndarray) -> np.ndarray:
    """An output of a paged call in its logical shape. A decode's may lack the rows, and vLLM merges O's heads."""
    shape = logical_shapes(problem).get(name)
    if not problem.paging or shape is None:
        return x
    is_decode = not problem.varlen and problem.max_seqlen_q == 1
    forms = [(problem.batch, problem.heads, *shape[3:])] if is_decode else []
    if name == "o":
        forms.append((int(np.prod(shape[:-2])), problem.heads * problem.hdim_v))
    return x.reshape(shape) if x.shape in forms else x
