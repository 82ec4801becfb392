"""Block-scaled attention: the cast of P, and loads that leave their head."""

from dataclasses import replace

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.problem.placement import Placement
from fmha_ref.workflows.repro.entry import Repro, filled, seeded, under

_PREDICTED = "predicted from the source of https://github.com/ROCm/rocm-libraries/pull/6526; not confirmed on a GPU"


def uniform(kernel: str, **shape: object) -> Case:
    """Q and K are 0, V is 1, and every scale is 1: the true O is 1 whatever the scores."""
    case = seeded(kernel, "forward", None, dtype="mxfp8", seqlen_q=1, **shape)
    return filled(case, q=0, k=0, v=1, q_scale=1, k_scale=1, v_scale=1)


def two_levels(kernel: str, keys: int, high: int, gap: float) -> Case:
    """The first `high` keys have a scaled score of 0, and the others one of -gap."""
    case = uniform(kernel, seqlen_k=keys, hdim=128, softmax_scale=gap)
    case.tensors["q"][..., 0] = 1
    case.tensors["k"][0, high:, 0, 0] = -1
    return case


def _stray_loads() -> tuple[Case, Case]:
    case = uniform("ck_tile:gfx950,pipeline=qr_async", heads=2, seqlen_k=64, hdim=64, softmax_scale=1)
    case.tensors["k"][0, 3, 1, 0] = np.nan
    return under(case, "ck_tile:gfx950,pipeline=qr")


def _scale_over_read() -> tuple[Case, Case]:
    case = seeded("aiter_v3:gfx1250", "forward", dtype="mxfp8", seqlen_q=256, hdim=128)
    return case, replace(case, placement=Placement.parse({"k_scale": {"size": 256 * 4 + 1024}}))


REPROS = (
    Repro(
        "mx-nan-window",
        "a block of scores 81.5 below the maximum makes the whole row NaN",
        _PREDICTED,
        "The block's scale flushes to 2^-127, and the scaled P overflows e4m3. The other run has a gap of 81.0.",
        lambda: (two_levels("ck_tile:gfx950", 64, 32, 81.5), two_levels("ck_tile:gfx950", 64, 32, 81.0)),
    ),
    Repro(
        "mx-stray-loads",
        "a NaN in head 1's K reaches head 0's O",
        _PREDICTED,
        "qr_async loads K to the tile's head dim without a column test, and 0 x NaN is NaN.",
        _stray_loads,
    ),
    Repro(
        "mx-small-probabilities",
        "small probabilities vanish in e4m3",
        "https://github.com/ROCm/aiter/pull/5535 (gfx950; shown on gfx1250)",
        "P is cast with a scale of 1, so 2047 keys of e^-7 count in the row sum and not in O. CK scales each block.",
        lambda: under(two_levels("aiter_v3:gfx1250", 2048, 1, 7), "ck_tile:gfx950"),
    ),
    Repro(
        "mx-scale-over-read",
        "AITER's MXFP8 forward reads 1024 bytes past the K scales",
        "https://github.com/ROCm/aiter/pull/4154, whose test pads the buffer",
        "The kernel prefetches the scales of two key tiles beyond the last. The other run has the padding.",
        _scale_over_read,
    ),
)
