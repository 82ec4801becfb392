"""What a run will cost, known before it starts: its time, and whether it fits at all.

Times are those of one core at the usual rates. `workflows/timing.py` scales them to this machine.
"""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from fmha_ref.backends.exact_heads import key_range
from fmha_ref.backends.float64 import block_height
from fmha_ref.backends.interface import CaseLike
from fmha_ref.families.kernel import Kernel
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import input_elements, physical_memory
from fmha_ref.problem.head_batch import by_lengths
from fmha_ref.problem.pools import existing_pages
from fmha_ref.problem.problem import Pass, Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import ceil_div, input_names, is_pool, round_up
from fmha_ref.tiles.memory import AttentionMemory

# The model's multiply-adds a second on one recent x86 core, softmax included, by matrix core.
_RATES = {"cdna3": 1e10, "sm90": 1e10}
_OTHER_RATE = 3e9
_FLOAT64_RATE = 1e10  # multiply-adds a second in its matrix products
_FLOAT64_SECONDS_A_SCORE = 1e-8  # for its softmax
_FLOAT64_ROWS_TO_PAY = 16  # In a block of so many rows, reading K and V takes as long as their products.
_SECONDS_AN_INPUT = 1e-8  # to draw one element
_SAMPLED_BLOCKS = 1024
MOST_TILES = 2**21  # of one head, whose schedule is held whole


def input_seconds(case: CaseLike) -> float:
    """The time to make any seeded inputs."""
    if isinstance(case, Case):
        return 0
    names = input_names(case.problem, case.pass_)
    elements = input_elements(case.problem, names, case.drawn_rows, existing_pages(case.problem))
    seconds = _SECONDS_AN_INPUT * min(elements, physical_memory())  # more than fit are refused at once
    if case.pass_ == "backward":  # its o and lse come from float64 attention
        seconds += _float64_seconds(case.problem, "forward", replace(case.selection, rows=None))
    return seconds


def float64_seconds(case: CaseLike) -> float:
    """The time of float64 attention."""
    return _float64_seconds(case.problem, case.pass_, case.selection)


def model_seconds(case: CaseLike, kernel: Kernel) -> float:
    """The time of the kernel's model."""
    problem = case.problem
    selection = case.selection
    seconds = 0.0
    for direction, pass_kernel in kernel.passes.items():
        tile = pass_kernel.pipeline.tile
        rate = _RATES.get(pass_kernel.pipeline.gemm_qk.core.name, _OTHER_RATE)
        depth = tile.hdim_q + tile.hdim_v
        rows = None if "backward" in kernel.passes else selection.rows  # a backward needs the O and LSE of every row
        block_m = tile.block_m
        if direction == "backward":
            depth = 3 * tile.hdim_q + 2 * tile.hdim_v
            rows = selection.rows
            if rows:  # each chosen position costs a tile of keys as well as a tile of rows
                block_m += tile.block_n
        for sequence, heads in heads_by_lengths(problem, selection).items():
            seconds += heads * _scores(problem, sequence, rows, block_m, tile.block_n) * depth / rate
    return seconds


def _float64_seconds(problem: Problem, pass_: Pass, selection: Selection) -> float:
    """Its backward computes the forward too, for every row that sees a chosen key."""
    depth = (problem.hdim_q + problem.hdim_v) * (1 if pass_ == "forward" else 4)
    seconds = 0.0
    for sequence, heads in heads_by_lengths(problem, selection).items():
        scores = _scores(problem, sequence, selection.rows)
        if selection.rows and pass_ != "forward":
            scores = max(scores, _scores(problem, sequence, None, seeing=selection.rows))
        rows_at_once = min(block_height(sequence), max(sequence.seqlen_q, 1))
        slowdown = 1 + _FLOAT64_ROWS_TO_PAY / rows_at_once
        seconds += heads * scores * (_FLOAT64_SECONDS_A_SCORE + slowdown * depth / _FLOAT64_RATE)
    return seconds


def heads_by_lengths(problem: Problem, selection: Selection) -> Counter[Sequence]:
    """The number of chosen heads. One sequence stands for all that have its lengths."""
    return Counter({alike[0][0]: len(alike) for alike in by_lengths(selection.slices(problem))})


def _scores(
    problem: Problem,
    sequence: Sequence,
    rows: tuple[int, ...] | None,
    block_m: int = 1,
    block_n: int = 1,
    seeing: tuple[int, ...] | None = None,
) -> float:
    """About how many scores one head computes, in whole tiles of this size.

    It counts the tiles that hold `rows`, or else a sample of all. With `seeing`, only rows that see one of those keys.
    """
    count = ceil_div(sequence.seqlen_q, block_m)
    blocks = np.linspace(0, count - 1, min(count, _SAMPLED_BLOCKS)).astype(np.int64)
    if rows is not None:
        blocks = np.unique([row // block_m for row in rows if row < sequence.seqlen_q])
        count = len(blocks)
    k_start, k_end = key_range(problem, sequence, blocks * block_m, (blocks + 1) * block_m)
    keys = round_up(k_end, block_n) - k_start // block_n * block_n
    if seeing:
        keys *= np.searchsorted(sorted(seeing), k_start) < np.searchsorted(sorted(seeing), k_end)
    return float(np.mean(keys)) * count * block_m if count else 0.0


def check_grid(kernel: Kernel, problem: Problem) -> None:
    """Refuse a sequence that has more tiles than a schedule can hold."""
    for direction, pass_kernel in kernel.passes.items():
        tile = pass_kernel.pipeline.tile
        if direction == "forward":
            side, length, size = "q", problem.max_seqlen_q, tile.block_m
        else:
            side, length, size = "k", problem.max_seqlen_k, tile.block_n
        if length > MOST_TILES * size:
            raise BadInput(f"seqlen_{side} is {length}; the model takes up to {MOST_TILES} tiles of {size}")


def check_fits(memory: AttentionMemory, case: Case) -> None:
    """Refuse at once a run whose workspaces the machine cannot hold."""
    problem = memory.problem
    share = len(case.selection.slices(problem)) / (problem.batch * problem.heads)
    sizes = {}
    for name, tensor in memory.tensors.items():
        size = min(math.prod(tensor.layout.shape) * tensor.itemsize, tensor.allocation.size)
        if is_pool(problem, name) and (pages := case.pages_to_copy) is not None:
            size = size // tensor.layout.extent("page") * len(pages)
        sizes[name] = size * share if tensor.layout.scratch or case.drawn_rows else size
    if sum(sizes.values()) > physical_memory():
        largest = max(sizes, key=sizes.__getitem__)
        raise BadInput(
            f"this run needs {sum(sizes.values()) / 2**30:.1f} GiB ({largest} alone {sizes[largest] / 2**30:.1f}), "
            "more than the machine has. Choose fewer heads or batches; sanitize needs no tensors at all"
        )
