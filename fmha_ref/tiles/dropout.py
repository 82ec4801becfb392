"""CK's dropout, on [keys, rows] tiles. Both passes draw the same bytes."""

import numpy as np

from fmha_ref.arith.jit import jit
from fmha_ref.arith.philox import dropout_bytes
from fmha_ref.arith.scalar import flush
from fmha_ref.problem.problem import Problem, Sequence


def keep_rate(problem: Problem) -> np.float32:
    return np.float32(1 - problem.dropout_p)


def keep_gain(problem: Problem) -> np.float32:
    return np.float32(1 / float(keep_rate(problem)))


class Dropout:
    """For one head."""

    def __init__(self, problem: Problem, sequence: Sequence, head: int) -> None:
        self.stream = problem.dropout_seed, problem.dropout_offset, sequence.batch * problem.heads + head
        self.threshold, self.gain = np.uint8(keep_rate(problem) * np.float32(255)), keep_gain(problem)

    def _bytes(self, p: np.ndarray, key: int, row: int) -> np.ndarray:
        return dropout_bytes(*self.stream, row, p.shape[1], key, p.shape[0]).reshape(-1)

    def forward(self, p: np.ndarray, key: int, row: int) -> None:
        _drop(p.reshape(-1), self._bytes(p, key, row), self.threshold, self.gain)

    def score_gradient(self, dp: np.ndarray, p: np.ndarray, d: np.ndarray, key: int, row: int) -> None:
        """dP becomes dS, and P loses its dropped elements. Neither is scaled here: D carries the keep rate."""
        _gradient(dp, p, d, self._bytes(p, key, row).reshape(p.shape), self.threshold)


@jit
def _drop(p: np.ndarray, random: np.ndarray, threshold: np.uint8, gain: np.float32) -> None:
    for i in range(len(p)):
        p[i] = p[i] * gain if random[i] <= threshold else np.float32(0)


@jit
def _gradient(dp: np.ndarray, p: np.ndarray, d: np.ndarray, random: np.ndarray, threshold: np.uint8) -> None:
    for j in range(len(p)):
        line, weights, draws = dp[j], p[j], random[j]
        for i in range(len(line)):
            signed = weights[i] if draws[i] <= threshold else -weights[i]  # the kernel marks a drop by the sign
            difference = flush(flush(line[i]) - d[i])
            line[i] = flush(signed * (difference if signed >= 0 else d[i]))
            weights[i] = signed if signed > 0 else np.float32(0)
