"""How much of a block a candidate misses, as the search for a described kernel measures it."""

from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.verify.blocks import as_matrix
from fmha_ref.verify.resolve.sample import Replayed

_COARSE = 0.03  # Another tile changes a larger share of a 16-bit output than this, and other fusing a smaller one.
_FAR_OFF = 2.0**-4  # of a row's largest element. No choice of a right kernel changes an output by as much.


class Miss(NamedTuple):
    """What a candidate misses of one block."""

    cost: float  # One flipped P changes many elements of a row, so each row counts by the logarithm of its misses.
    coarse: bool = False
    far_off: bool = False
    is_fault: bool = False  # O is far off. Unlike LSE and the gradients, it depends on no convention
    pattern: int = 0  # equal for candidates that miss the same elements

    @classmethod
    def of(cls, outputs: list[Replayed]) -> "Miss":
        """From the outputs of a replay."""
        missing = [output for output in outputs if output.missed.any()]
        cost = sum(float(np.log2(1 + as_matrix(output.missed).sum(axis=1)).sum()) for output in missing)
        coarse = any(output.count_coarse() > _COARSE * output.missed.size for output in missing)
        pattern = hash(tuple((output.name, output.missed.tobytes()) for output in missing))
        far_off = [output.name for output in missing if _is_far_off(output)]
        return cls(cost, coarse, bool(far_off), "o" in far_off, pattern)


def _is_far_off(output: Replayed) -> bool:
    got = as_matrix(widen(np.ascontiguousarray(output.got)))
    expected = as_matrix(widen(np.ascontiguousarray(output.expected)))
    limit = _FAR_OFF * np.fmax(abs(expected).max(axis=1, keepdims=True), np.median(np.nan_to_num(abs(expected))))
    return bool((as_matrix(output.missed) & ~(abs(got - expected) <= limit)).any())
