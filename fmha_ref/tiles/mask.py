"""Which keys a query row sees."""

from typing import NamedTuple

import numpy as np

from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles import elementwise

FAR = 2**40  # a row or a key beyond any sequence


class Window(NamedTuple):
    """Row i sees key j if i - y < j < i + x, i < rows and j < keys. x and y are the names that CK gives them."""

    x: int
    y: int
    rows: int
    keys: int
    sinks: int = 0  # leading keys that the left side does not hide, in rows below `sink_rows`
    sink_rows: int = FAR
    sinks_look_ahead: bool = False  # nor does the right side, in rows that it leaves two keys or more

    @classmethod
    def of(cls, problem: Problem, sequence: Sequence, *, row_tail: bool, key_tail: bool = True) -> "Window":
        """The problem's mask. `row_tail` and `key_tail` say whether the kernel masks the padding of its last tiles."""
        shift = sequence.seqlen_k - sequence.seqlen_q if problem.mask == "bottom_right" else 0
        left, right = (FAR if side < 0 else min(side, FAR) for side in problem.window)
        rows = sequence.seqlen_q if row_tail else FAR
        keys = sequence.seqlen_k if key_tail else FAR
        return cls(1 + right + shift, 1 + left - shift, rows, keys)

    def shows_all(self, k_start: int, k_end: int, q_start: int, q_end: int) -> bool:
        """Whether each of these rows sees each of these keys."""
        sees_last_key = k_end <= min(q_start + self.x, self.keys)
        has_last_row = q_end <= min(k_start + self.y, self.rows)
        return sees_last_key and has_last_row

    def hide(self, s: np.ndarray, k_start: int, q_start: int) -> None:
        """Set the masked scores to -inf, in [heads, keys, rows] tiles that start at this key and row."""
        _, keys, rows = s.shape
        if self.shows_all(k_start, k_start + keys, q_start, q_start + rows):
            return
        first_row = k_start - self.x + 1 - q_start
        sinks = min(max(self.sinks - k_start, 0), keys)
        sink_scores = s[:, :sinks].copy()
        elementwise.hide(s, first_row, k_start + self.y - q_start, self.rows - q_start, self.keys - k_start)
        if sinks:
            if self.sinks_look_ahead:
                sink_scores[..., : max(2 - self.x - q_start, 0)] = -np.inf
                first_row = -FAR
            elementwise.hide(sink_scores, first_row, FAR, self.sink_rows - q_start, FAR)
            np.copyto(s[:, :sinks], sink_scores, where=sink_scores != -np.inf)
