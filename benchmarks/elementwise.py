"""The elementwise steps of a pipeline on one 128 x 128 tile, each beside its nearest counterpart in numpy.

Run as `python -m benchmarks.elementwise`. `NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=` gives the AVX2 code.
"""

import time
import timeit
from collections.abc import Callable

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import BF16, E4M3, FP16
from fmha_ref.arith.matrix import isa
from fmha_ref.arith.philox import dropout_bytes
from fmha_ref.arith.special import AMD, SM90
from fmha_ref.mx import cast_blocks

SIDE = 128
Step = Callable[[], object]


def nanoseconds(step: Step) -> float:
    """For one element, call included: the thread's CPU time, best of many."""
    step()
    return min(timeit.repeat(step, timer=time.thread_time, number=10, repeat=100)) / 10 / SIDE**2 * 1e9


def steps() -> dict[str, tuple[Step, Step]]:
    rng = np.random.default_rng(0)
    scores = rng.uniform(-30, 8, (SIDE, SIDE)).astype(np.float32)
    p, out = np.exp2(scores), np.empty_like(scores)
    scores[np.tril_indices(SIDE, -1)] = -np.inf

    def casts(cast: Cast) -> dict[str, tuple[Step, Step]]:
        tile, head = p.copy(), cast.encode(np.stack([p] * 8, axis=1))[:, 1]
        name, dtype = cast.format.name, cast.format.dtype
        return {
            f"round to {name}, in place": (lambda: cast.round(tile, tile), lambda: p.astype(dtype).astype(np.float32)),
            f"widen {name}, strided": (lambda: widen(head), lambda: head.astype(np.float32)),
        }

    return {
        "exp2, AMD": (lambda: AMD.exp2(scores, out), lambda: np.exp2(scores, out)),
        "exp2, sm90": (lambda: SM90.exp2(scores, out), lambda: np.exp2(scores, out)),
        **casts(Cast(BF16)),
        **casts(Cast(FP16)),
        "P to MXFP8": (lambda: cast_blocks(p, E4M3), lambda: p.astype(E4M3.dtype).astype(np.float32)),
        "dropout bytes": (lambda: dropout_bytes(1, 2, 3, 0, SIDE, 0, SIDE), lambda: rng.bytes(SIDE**2)),
    }


def main() -> None:
    print(f"{isa.NAME:<26}{'ns/element':>12}{'numpy':>8}{'ratio':>8}")
    for name, pair in steps().items():
        ours, theirs = map(nanoseconds, pair)
        print(f"{name:<26}{ours:>12.2f}{theirs:>8.2f}{ours / theirs:>8.2f}")


if __name__ == "__main__":
    main()
