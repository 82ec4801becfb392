"""dK and dV of grouped heads with few rows and many keys, added up as each query head ends.

The kernel writes a dK and a dV for every query head, and the host adds them up afterwards. Those buffers would be many
times as large as all the tensors of the problem.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from fmha_ref.problem.blocks import array_blocks
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import Head
from fmha_ref.problem.head_sums import KV_GRADIENTS, sum_in_lanes
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import Tensors, head_of, logical_shapes
from fmha_ref.tiles import host
from fmha_ref.tiles.audit import audit
from fmha_ref.tiles.backward import Backward
from fmha_ref.tiles.forward import Forward
from fmha_ref.tiles.launches import launches_of
from fmha_ref.tiles.memory import AttentionMemory

_LARGE_HEAD = 2**22  # elements of dK
_KEYS_A_ROW = 4  # with fewer, the tensors of the queries are about as large as the buffers


def sums_head_by_head(pipeline: Forward | Backward, case: Case, memory: AttentionMemory) -> bool:
    """Whether it is worth running one head at a time, and no stray access lets one head's run depend on another's."""
    problem = case.problem
    if not isinstance(pipeline, Backward) or pipeline.group_sum != "host" or pipeline.host_change:
        return False
    if problem.group <= 2 or problem.varlen or case.per_head or not case.selection.whole or memory.tensors_may_touch:
        return False
    keys = problem.max_seqlen_k
    if keys * problem.hdim_q < _LARGE_HEAD or keys < _KEYS_A_ROW * problem.max_seqlen_q:
        return False
    if any(memory[name].layout.overlaps or not memory[name].fits for name in KV_GRADIENTS):
        return False
    return not audit(launches_of(pipeline), memory, case.selection.slices(problem)).faults


def run_and_sum(pipeline: Backward, memory: AttentionMemory, run: Callable[[list[Head]], None]) -> Tensors:
    """dK and dV. `run` does the main launch for some heads."""
    problem = memory.problem
    shapes = logical_shapes(problem)
    sums = {name: np.empty(shapes[name], memory[name].dtype) for name in KV_GRADIENTS}
    columns = {"dk": slice(problem.hdim_q), "dv": slice(problem.hdim_q, None)}  # side by side, in one total
    shape = problem.max_seqlen_k, problem.hdim_q + problem.hdim_v
    cast = host.cast_of_sums(sums["dk"].dtype, pipeline.dkv_cast)

    def add_head(sequence: Sequence, first: int, total: np.ndarray, member: int) -> None:
        run([(sequence, first + member)])
        for name in KV_GRADIENTS:
            part = head_of(problem, name, memory[name].array, sequence, first + member)
            for rows in array_blocks(shape):
                total[:, columns[name]][rows] += part[rows].astype(np.float32)
        memory.release(KV_GRADIENTS)

    def sum_group(sequence: Sequence, first: int) -> None:
        total = sum_in_lanes(partial(add_head, sequence, first), shape, problem.group, pipeline.group_lanes)
        for name in KV_GRADIENTS:
            for rows in array_blocks(shape):
                head_of(problem, name, sums[name], sequence, first)[rows] = cast.encode(total[:, columns[name]][rows])

    for sequence in problem.sequences:
        for first in range(0, problem.heads, problem.group):
            sum_group(sequence, first)
    return sums
