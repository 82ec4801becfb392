"""Which keys a query row sees."""

from typing import NamedTuple

import numpy as np

from fmha_ref.arith.jit import jit
from fmha_ref.problem.problem import Problem, Sequence

FAR = 2**40


class Window(NamedTuple):
    """Row i sees key j if i - y < j < i + x, i < rows and j < keys. x and y are CK's names."""

    x: int
    y: int
    rows: int
    keys: int
    sinks: int = 0  # leading keys that the left side does not hide, in rows below `keys`

    @classmethod
    def of(cls, problem: Problem, sequence: Sequence, *, row_tail: bool, key_tail: bool = True) -> "Window":
        """`row_tail` and `key_tail` say whether the kernel hides the padding of its last tiles."""
        shift = sequence.seqlen_k - sequence.seqlen_q if problem.mask == "bottom_right" else 0
        left, right = (FAR if side < 0 else min(side, FAR) for side in problem.window)
        rows, keys = sequence.seqlen_q if row_tail else FAR, sequence.seqlen_k if key_tail else FAR
        return cls(1 + right + shift, 1 + left - shift, rows, keys)

    def hide(self, s: np.ndarray, key: int, row: int) -> None:
        """Set the hidden scores of the tile at (key, row) to -inf."""
        keys, rows = s.shape
        if key + keys > min(row + self.x, self.keys) or row + rows > min(key + self.y, self.rows):
            first, sinks = key - self.x + 1 - row, min(max(self.sinks - key, 0), keys)
            kept = s[:sinks].copy() if sinks else None
            _hide(s, first, key + self.y - row, self.rows - row, self.keys - key)
            if kept is not None:
                _hide(kept, first, FAR, self.keys - row, FAR)
                np.copyto(s[:sinks], kept, where=kept != -np.inf)


@jit
def _hide(s: np.ndarray, first: int, stop: int, rows: int, keys: int) -> None:
    for j in range(len(s)):
        line, low, high = s[j], first + j, min(stop + j, rows) if j < keys else 0
        for i in range(len(line)):
            line[i] = line[i] if low <= i < high else np.float32(-np.inf)
