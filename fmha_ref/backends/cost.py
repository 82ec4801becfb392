"""What a run will cost, known before it starts."""

import math
from dataclasses import replace

import numpy as np

from fmha_ref.families.kernel import Direction, Kernel
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import physical_memory
from fmha_ref.problem.problem import Pass, Problem, Sequence
from fmha_ref.problem.selection import Selection
from fmha_ref.problem.tensors import input_names, logical_shapes
from fmha_ref.tiles.launches import main_launch
from fmha_ref.tiles.runner import Select
from fmha_ref.tiles.tensors import AttentionMemory

# Multiply-adds a second on one recent x86 core, softmax included. An estimate needs only the order of magnitude.
_RATES = {"cdna3": 1e10, "sm90": 1e10}
_OTHER_RATE = 3e9
_FLOAT64_RATE = 5e9  # multiply-adds a second in its matrix products
_FLOAT64_SOFTMAX_SECONDS = 1.5e-8  # for each score
_FLOAT64_CACHED_KEYS = 2**17  # with more, a block has so few rows that reading K and V takes most of the time
_SAMPLED_ROWS = 1024
_SECONDS_AN_INPUT = 1e-8  # to draw one element
SECONDS_A_VIEW = 4e-4  # address-only mode, for one stage's accesses to one head of one tensor or split
MOST_TILES = 2**21  # of one head: its schedule is held whole


def check_grid(kernel: Kernel, problem: Problem) -> None:
    for direction, pass_kernel in kernel.passes.items():
        side, size = (
            ("q", pass_kernel.pipeline.tile.block_m)
            if direction == "forward"
            else ("k", pass_kernel.pipeline.tile.block_n)
        )
        if (length := getattr(problem, f"max_seqlen_{side}")) > MOST_TILES * size:
            raise BadInput(f"seqlen_{side} is {length}; the model takes up to {MOST_TILES} tiles of {size}")


def selected(kernel: Kernel, direction: Direction, problem: Problem, selection: Selection) -> Select:
    """What one pass must run for a selection. Any key's dK and dV need the O and LSE of every row."""
    rows = None if direction == "forward" and "backward" in kernel.passes else selection.rows
    return Select(selection.slices(problem), rows, rows, kernel.atomic_order)


def score_counts(kernel: Kernel, problem: Problem, selection: Selection) -> dict[Direction, int]:
    """How many scores each pass computes, padding included."""
    check_grid(kernel, problem)
    counts = {}
    for direction, pass_kernel in kernel.passes.items():
        launch = main_launch(pass_kernel.pipeline)
        select = selected(kernel, direction, problem, selection)._replace(order="ascending")
        by_lengths: dict[tuple[int, int], int] = {}
        counts[direction] = 0
        for sequence, _ in select.heads:
            lengths = sequence.seqlen_q, sequence.seqlen_k
            if lengths not in by_lengths:
                by_lengths[lengths] = sum(job.scores for job in launch.jobs(sequence, 0, select))
            counts[direction] += by_lengths[lengths]
    return counts


def estimate_seconds(kernel: Kernel, problem: Problem, selection: Selection, threads: int) -> float:
    seconds = 0.0
    for direction, scores in score_counts(kernel, problem, selection).items():
        tile = kernel.passes[direction].pipeline.tile
        forward = direction == "forward"
        depth = tile.hdim_q + tile.hdim_v if forward else 3 * tile.hdim_q + 2 * tile.hdim_v
        core = kernel.passes[direction].pipeline.gemm_qk.core
        seconds += scores * depth / _RATES.get(core.name, _OTHER_RATE)
    return seconds / threads


def input_seconds(problem: Problem, pass_: Pass, selection: Selection) -> float:
    """What seeded inputs take. A backward alone gets every row of `o` and `lse` from float64 attention."""
    shapes = logical_shapes(problem)
    elements = sum(math.prod(shapes[name]) for name in input_names(problem, pass_))
    seconds = _SECONDS_AN_INPUT * min(elements, physical_memory())  # more than fit are refused at once
    if pass_ == "backward":
        seconds += float64_seconds(problem, "forward", replace(selection, rows=None))
    return seconds


def float64_seconds(problem: Problem, pass_: Pass, selection: Selection) -> float:
    """What float64 attention takes. Its backward computes the forward too."""
    depth = problem.hdim_q + problem.hdim_v
    if pass_ != "forward":
        depth *= 3
    by_batch: dict[int, float] = {}
    seconds = 0.0
    for sequence, _ in selection.slices(problem):
        if sequence.batch not in by_batch:
            slowdown = max(sequence.seqlen_k / _FLOAT64_CACHED_KEYS, 1)
            each = _FLOAT64_SOFTMAX_SECONDS + slowdown * depth / _FLOAT64_RATE
            by_batch[sequence.batch] = each * _float64_scores(problem, pass_, sequence, selection.rows)
        seconds += by_batch[sequence.batch]
    return seconds


def _float64_scores(problem: Problem, pass_: Pass, sequence: Sequence, chosen_rows: tuple[int, ...] | None) -> float:
    """About how many scores one head needs, from a sample of its rows."""
    if not sequence.seqlen_q:
        return 0
    sample = np.linspace(0, sequence.seqlen_q - 1, _SAMPLED_ROWS).astype(np.int64)
    start, stop = _visible_keys(problem, sequence, sample)
    if chosen_rows is None:
        return float(np.mean(stop - start)) * sequence.seqlen_q
    rows = np.array(chosen_rows)
    scores = 0.0
    if pass_ != "forward":  # a chosen key's gradient needs every row that sees it
        sees_chosen = np.searchsorted(rows, start) < np.searchsorted(rows, stop)
        scores = float(np.mean((stop - start) * sees_chosen)) * sequence.seqlen_q
    start, stop = _visible_keys(problem, sequence, rows[rows < sequence.seqlen_q])
    return max(scores, float(np.sum(stop - start)))


def _visible_keys(problem: Problem, sequence: Sequence, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the first key that float64 attention visits, and the end."""
    keys = sequence.seqlen_k
    whole = sequence.seqlen_q + keys
    left, right = (whole if side < 0 else min(side, whole) for side in problem.window)
    if problem.sink_tokens:
        left = whole
    diagonal = rows if problem.mask == "top_left" else rows + keys - sequence.seqlen_q
    return np.clip(diagonal - left, 0, keys), np.clip(diagonal + right + 1, 0, keys)


def check_fits(memory: AttentionMemory, selection: Selection) -> None:
    """Refuse at once a run whose workspaces the machine cannot hold."""
    share = len(selection.slices(memory.problem)) / (memory.problem.batch * memory.problem.heads)
    sizes = {
        name: min(math.prod(t.layout.shape) * t.itemsize, t.allocation.size) * (share if t.layout.scratch else 1)
        for name, t in memory.tensors.items()
    }
    if sum(sizes.values()) > physical_memory():
        largest = max(sizes, key=sizes.__getitem__)
        raise BadInput(
            f"this run needs {sum(sizes.values()) / 2**30:.1f} GiB ({largest} alone {sizes[largest] / 2**30:.1f}), "
            "more than the machine has. Choose fewer heads or batches; sanitize needs no tensors at all"
        )
