"""Solving for the key positions whose exponent a compiler left unfused.

One position changes few outputs, and those of different positions hardly overlap. So this is group testing: a range
of positions is turned over, and is looked into only if that mends an element that was wrong.
"""

from collections.abc import Callable, Iterator

import numpy as np

Positions = frozenset[int]
Misses = Callable[[Positions], np.ndarray]
MOST_TRIALS = 300
_LANE_STRIDES = (8, 4, 16, 1)  # between the keys that one register holds in two lane groups
_WAVE_KEYS = (64, 32, 16)  # in the backward a register covers a run of keys


def solve(misses: Misses, width: int, most_runs: float) -> Iterator[Positions]:
    """Patterns that miss nothing, the most regular first. A sample need not tell them apart.

    A pattern has at most `most_runs` runs of neighbouring positions.
    """
    fused, unfused = misses(frozenset()), misses(frozenset(range(width)))
    if np.count_nonzero(fused & unfused) > np.count_nonzero(fused) * 0.6 and unfused.any():
        return  # whatever is wrong does not depend on fusing
    needed, wrong, trials = frozenset[int](), fused, 0
    for _ in range(2):  # a second round, for rows that two positions spoil together
        pending, before = [range(width)], needed
        while pending and wrong.any() and trials < MOST_TRIALS:
            part, trials = pending.pop(), trials + 1
            after = misses(needed ^ frozenset(part) if len(part) == 1 else needed | frozenset(part))
            if len(part) == 1 and np.count_nonzero(after) < np.count_nonzero(wrong):
                needed, wrong = needed ^ frozenset(part), after
            elif len(part) > 1 and (wrong & ~after).any():
                pending += [part[len(part) // 2 :], part[: len(part) // 2]]
        if needed == before:
            break
    for pattern in dict.fromkeys(_completions(needed, width)):
        runs = sum(key - 1 not in pattern for key in pattern)
        if runs <= most_runs and not misses(pattern).any():
            yield pattern


def _completions(needed: Positions, width: int) -> Iterator[Positions]:
    """Evidence is sparse, so what is needed is often a part of what a compiler would do."""
    for stride in _LANE_STRIDES:
        pairs = needed | {key ^ stride for key in needed}
        if len(pairs) == 2:
            yield pairs
    for run in _WAVE_KEYS:
        yield frozenset(key for key in range(width) if key // run in {n // run for n in needed})
    if needed:
        yield frozenset(range(min(needed), max(needed) + 1))
    for stride in _LANE_STRIDES:
        yield needed | {key ^ stride for key in needed}
    yield needed
