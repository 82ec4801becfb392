"""Defects of AITER's gfx1250 backward. Only the last is on a shape that AITER dispatches."""

from collections.abc import Callable
from typing import Any

from fmha_ref.problem.case import Case
from fmha_ref.workflows.repro.entry import Repro, seeded, under

_SOURCE = "the objects of https://github.com/ROCm/aiter/pull/3281, run on an emulator; not confirmed on a GPU"


def _shipped(options: str = "dispatch=forced", memory: Any = None, **shape: Any) -> Callable[[], tuple[Case, Case]]:
    kernel = f"aiter_v3:gfx1250,{options}"
    return lambda: under(seeded(kernel, "backward", memory, hdim=128, **shape), f"{kernel},addressing=repaired")


REPROS = (
    Repro(
        "gfx1250-overrun",
        "odo and dq_convert write their whole tile",
        _SOURCE,
        "Their byte count is in the wrong field of the descriptor. In descending order, head 0 overwrites head 1's D.",
        _shipped("dispatch=forced,atomic_order=descending", heads=2, seqlen_q=48, seqlen_k=128),
    ),
    Repro(
        "gfx1250-partial-block",
        "the last rows of dQ lose half their columns",
        _SOURCE,
        "dq_acc is permuted in blocks of 16 rows, so a byte range that ends inside a block drops real elements.",
        _shipped(seqlen_q=33, seqlen_k=130),
    ),
    Repro(
        "gfx1250-causal-start",
        "causal dQ lands on the wrong elements",
        _SOURCE,
        "The permutation of dq_acc is counted from a key tile's first row, which here is 26.",
        _shipped(seqlen_q=48, seqlen_k=150, mask="bottom_right"),
    ),
    Repro(
        "gfx1250-lost-tile",
        "dK and dV lose the last query tile",
        _SOURCE,
        "With 3, 7, 11... query tiles, three of the four waves read a zeroed LDS slot in the epilogue.",
        _shipped(seqlen_q=96, seqlen_k=128),
    ),
    Repro(
        "gfx1250-offset-wrap",
        "batch 1 reads the Q of batch 0",
        _SOURCE,
        "Batch and head offsets are formed in 32 bits, and the host does not check them. Q's batch stride is 4 GiB.",
        _shipped("dispatch=checked", {"q": {"strides": [2**31, 128, 128, 1]}}, batch=2, seqlen_q=128),
    ),
)
