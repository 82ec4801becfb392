"""Compare-and-swap loops, which compilers emit for a float atomic on gfx90a and gfx11.

Such a loop loads a word, and then tries to swap it until no other lane has come between. That is one update of the
word. Its reads are left out of the log, so that a stray update is reported once, as a native atomic would be.
"""

import re
from functools import lru_cache

import numpy as np

from fmha_ref.atomics.report import merge_runs
from fmha_ref.gpu.emulator.program import DecodedKernel
from fmha_ref.gpu.emulator.state import ATOMIC, LOAD

_SWAP = re.compile(r"(global|flat|buffer)_atomic_cmpswap")
_WORD_LOAD = re.compile(r"(global|flat|buffer)_load_(dword|b32) ")


@lru_cache(maxsize=32)
def _instructions(program: DecodedKernel) -> tuple[np.ndarray, np.ndarray]:
    """Which instructions swap, and which may be the read of a loop."""
    texts = [text for _, text in program.instructions]
    swaps = np.array([bool(_SWAP.match(text)) for text in texts])
    return swaps, swaps | [bool(_WORD_LOAD.match(text)) for text in texts]


class SwapLoops:
    """Filters the log of one workgroup."""

    def __init__(self, program: DecodedKernel) -> None:
        self.swaps, self.may_read = _instructions(program)
        self.reads: list[np.ndarray] = []
        self.updates: list[np.ndarray] = []

    def without_reads(self, log: np.ndarray, finished: bool) -> np.ndarray:
        """A part of a workgroup's log. The swap of a word may be in a later part, so its loads wait for the last."""
        if not self.swaps.any():
            return log
        held = self.may_read[log["instruction"]] & (log["kind"] == LOAD)
        self.reads.append(log.compress(held))
        self.updates.append(log.compress(self.swaps[log["instruction"]] & (log["kind"] == ATOMIC)))
        if not finished:
            return log.compress(~held)
        reads = np.concatenate(self.reads)
        updates = np.concatenate(self.updates)
        return np.concatenate([reads.compress(~_within(reads, updates)), log.compress(~held)])


def _within(runs: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each run, whether the others cover all of its bytes."""
    if not len(others):
        return np.zeros(len(runs), bool)
    lows, highs = merge_runs(others["address"], others["size"])
    before = np.searchsorted(lows, runs["address"], "right") - 1
    return (before >= 0) & (runs["address"] + runs["size"] <= highs[before])
