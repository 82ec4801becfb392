"""What a run will cost, known before it starts."""

import math

from fmha_ref.atomics.memory import Memory
from fmha_ref.kernels.kernel import Direction, Kernel
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.generate import physical_memory
from fmha_ref.problem.problem import Problem
from fmha_ref.problem.selection import Selection
from fmha_ref.tiles.launch import chosen, row_spans, score_count

# Multiply-adds a second on one recent x86 core, softmax included. An estimate needs only the order of magnitude.
_RATES = {"cdna3": 1e10, "sm90": 1e10}
_OTHER_RATE = 3e9
SECONDS_A_VIEW = 4e-4  # address-only mode, for one stage's accesses to one head of one tensor or split
MOST_TILES = 2**21  # of one head: its schedule is held whole


def check_grid(kernel: Kernel, problem: Problem) -> None:
    for direction, half in kernel.halves.items():
        side, size = ("q", half.pipeline.tile.rows) if direction == "forward" else ("k", half.pipeline.tile.keys)
        if (length := getattr(problem, f"max_seqlen_{side}")) > MOST_TILES * size:
            raise BadInput(f"seqlen_{side} is {length}; the model takes up to {MOST_TILES} tiles of {size}")


def score_counts(kernel: Kernel, problem: Problem, selection: Selection) -> dict[Direction, int]:
    """How many scores each direction computes, padding included."""
    check_grid(kernel, problem)
    slices, counts = selection.slices(problem), {}
    lengths = {sequence[1:3]: sequence for sequence, _ in slices}
    for direction, half in kernel.halves.items():
        by_length = {}
        for key, sequence in lengths.items():
            works = half.pipeline.schedule(sequence, 0).each()
            if direction == "backward":
                by_length[key] = sum(score_count(w, row_spans(selection, w, half.pipeline.tile.rows)) for w in works)
            else:
                every = "backward" in kernel.halves
                by_length[key] = sum(score_count(w) for w in works if every or chosen(selection, w.top, w.bottom))
        counts[direction] = sum(by_length[sequence[1:3]] for sequence, _ in slices)
    return counts


def estimate_seconds(kernel: Kernel, problem: Problem, selection: Selection, threads: int) -> float:
    seconds = 0.0
    for direction, scores in score_counts(kernel, problem, selection).items():
        tile = kernel.halves[direction].pipeline.tile
        forward = direction == "forward"
        depth = tile.hdim_q + tile.hdim_v if forward else 3 * tile.hdim_q + 2 * tile.hdim_v
        core = kernel.forward.qk.core if forward else kernel.backward.scores.core
        seconds += scores * depth / _RATES.get(core.name, _OTHER_RATE)
    return seconds / threads


def check_fits(memory: Memory, selection: Selection) -> None:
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
