"""What CK does to a [keys, rows] tile of scores before the softmax: a bias, ALiBi or a soft cap.

Each leaves the scores scaled, in base 2. Which product of a sum is fused is the compiler's choice, and differs
between the passes.
"""

import math
from collections.abc import Callable

import numpy as np

from fmha_ref.arith.jit import inline, jit
from fmha_ref.arith.scalar import flush, fma
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.problem.problem import Problem, Sequence

LOG2E_64 = math.log2(math.e)
LOG2E = np.float32(LOG2E_64)
LN2 = np.float32(math.log(2))


@inline
def _sum_of_products(
    c: np.float32, s: np.float32, weight: np.float32, term: np.float32, fuse_score: bool
) -> np.float32:
    s = flush(s)
    return flush(fma(c, s, flush(weight * term)) if fuse_score else fma(weight, term, flush(c * s)))


@jit
def add_bias(s: np.ndarray, c: np.float32, bias: np.ndarray, fused_from: int) -> None:
    """s = c * s + log2(e) * bias[row, key]. Rows from `fused_from` on fuse the first product, the others the second."""
    for j in range(len(s)):
        line = s[j]
        for i in range(len(line)):
            line[i] = _sum_of_products(c, line[i], LOG2E, flush(bias[i, j]), i >= fused_from)


@jit
def _add_alibi(s: np.ndarray, c: np.float32, slope: np.float32, z: int, step: int, y: int, fuse_score: bool) -> None:
    for j in range(len(s)):
        line, key = s[j], np.int32((y + j) & 0xFFFF)
        for i in range(len(line)):
            distance = abs(np.int32(np.int32((z + step * i) & 0xFFFF) - key))  # v_sad_u16: positions have 16 bits
            line[i] = _sum_of_products(c, line[i], slope, np.float32(np.int32(distance)), fuse_score)


def alibi(problem: Problem, sequence: Sequence, slope: float, c: np.float32, fuse_score: bool) -> Callable[..., None]:
    """`f(s, key, row)` for one head. Under a causal mask the term is slope * key, which shifts each row's LSE."""
    weight = np.float32(float(slope) * LOG2E_64)
    shift = 0 if problem.mask == "top_left" else sequence.seqlen_k - sequence.seqlen_q
    if problem.causal:
        return lambda s, key, row: _add_alibi(s, c, weight, 0, 0, key, fuse_score)
    return lambda s, key, row: _add_alibi(s, c, -weight, row + max(shift, 0), 1, key + max(-shift, 0), fuse_score)


@jit
def _cap_exponent(s: np.ndarray, factor: np.float32) -> None:
    for i in range(len(s)):
        s[i] = flush(flush(s[i]) * factor) * np.float32(2 * LOG2E)


@jit
def _cap_tanh(s: np.ndarray, factor: np.float32) -> None:
    for i in range(len(s)):
        s[i] = flush(factor * fma(np.float32(-2), s[i], np.float32(1)))


def soft_cap(s: np.ndarray, c: np.float32, cap: np.float32, functions: SpecialFunctions) -> None:
    """cap * tanh(s / cap), with tanh x = 1 - 2 / (e^2x + 1)."""
    flat = s.reshape(-1)
    _cap_exponent(flat, c * LN2 * (np.float32(1) / cap))
    functions.exp2(flat, flat)
    flat += np.float32(1)
    _cap_tanh(functions.rcp(flat, flat), LOG2E * cap)
