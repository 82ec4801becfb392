"""Solving for the key positions of a tile at which a compiler did not fuse `s * scale_log2 - m` into one FMA.

One position changes few outputs, and those of different positions hardly overlap. So this is group testing: a range
of positions is unfused, and is split in two only if that corrects an element which was wrong.
"""

from collections.abc import Callable, Iterator

import numpy as np

Positions = frozenset[int]
_MOST_TRIALS = 300
_LANE_STRIDES = (8, 4, 16, 1)  # between the keys that one register holds in two lane groups
_WAVE_KEYS = (64, 32, 16)  # in the backward a register covers a run of keys


def solve(missed: Callable[[Positions], np.ndarray], block_n: int, most_runs: float) -> Positions | None:
    """The most regular pattern that misses nothing, and has at most `most_runs` runs of neighbouring positions.

    `missed` replays the sample with some positions unfused, and returns a mask of the elements that differ.
    """
    wrong = missed(frozenset())
    wrong_unfused = missed(frozenset(range(block_n)))
    if np.count_nonzero(wrong & wrong_unfused) > np.count_nonzero(wrong) * 0.6:
        return None  # whatever is wrong does not depend on fusing
    needed: Positions = frozenset()
    trials = 0
    for _ in range(2):  # the second round is for rows that two positions change together
        before = needed
        pending = [range(block_n)]
        while pending and wrong.any() and trials < _MOST_TRIALS:
            trials += 1
            part = pending.pop()
            if len(part) == 1:
                after = missed(needed ^ frozenset(part))
                if np.count_nonzero(after) < np.count_nonzero(wrong):
                    needed ^= frozenset(part)
                    wrong = after
            elif (wrong & ~missed(needed | frozenset(part))).any():
                pending += [part[len(part) // 2 :], part[: len(part) // 2]]
        if needed == before:
            break
    for pattern in dict.fromkeys(_completions(needed, block_n)):
        runs = sum(key - 1 not in pattern for key in pattern)
        if runs <= most_runs and not missed(pattern).any():
            return pattern
    return None


def _completions(needed: Positions, block_n: int) -> Iterator[Positions]:
    """A sample shows only some of the unfused positions. These are the patterns of a compiler that contain them."""
    for stride in _LANE_STRIDES:
        pairs = needed | {key ^ stride for key in needed}
        if len(pairs) == 2:
            yield pairs
    for run in _WAVE_KEYS:
        yield frozenset(key for key in range(block_n) if key // run in {n // run for n in needed})
    if needed:
        yield frozenset(range(min(needed), max(needed) + 1))
    for stride in _LANE_STRIDES:
        yield needed | {key ^ stride for key in needed}
    yield needed
