"""Block-scaled attention: the cast of P, and loads that leave their head."""

from dataclasses import replace

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.problem.placement import Placement
from fmha_ref.workflows.repro.entry import Repro, filled, seeded, under

_PULL_6526 = "https://github.com/ROCm/rocm-libraries/pull/6526"
_EMULATED = "seen on the emulator, in a tree patched with {}; not confirmed on a GPU"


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


def _partial_vector() -> tuple[Case, Case]:
    case = seeded("ck_tile:gfx950,pipeline=qr_async", "forward", dtype="mxfp8", seqlen_q=8, seqlen_k=64, hdim=72)
    return under(case, "ck_tile:gfx950,pipeline=qr")


def _odd_keys() -> tuple[Case, Case]:
    """K is 0 and V is 1, so the true O is 1. The second case has a fourth key, which the mask hides."""
    shape = {"dtype": "mxfp4", "seqlen_q": 3, "mask": "top_left"}
    cases = (seeded("ck_tile:gfx950", "forward", None, seqlen_k=keys, **shape) for keys in (3, 4))
    odd, even = (filled(case, k=0, v=1, v_scale=1) for case in cases)
    return odd, even


def _scale_over_read() -> tuple[Case, Case]:
    case = seeded("aiter_v3:gfx1250", "forward", dtype="mxfp8", seqlen_q=256, hdim=128)
    return case, replace(case, placement=Placement.parse({"k_scale": {"size": 256 * 4 + 1024}}))


REPROS = (
    Repro(
        "mx-nan-window",
        "a block of scores 81.5 below the maximum makes the whole row NaN",
        _EMULATED.format(_PULL_6526),
        "The block's scale flushes to 2^-127, and the scaled P overflows e4m3. The other run has a gap of 81.0.",
        lambda: (two_levels("ck_tile:gfx950", 64, 32, 81.5), two_levels("ck_tile:gfx950", 64, 32, 81.0)),
    ),
    Repro(
        "mx-stray-loads",
        "a NaN in head 1's K reaches head 0's O",
        _EMULATED.format(_PULL_6526),
        "qr_async loads K to the tile's head dim without a column test, and 0 x NaN is NaN.",
        _stray_loads,
    ),
    Repro(
        "async-partial-vector",
        "qr_async is wrong at a head dim that is no multiple of 16 bytes",
        _EMULATED.format(_PULL_6526),
        "Q's column is tested once for each 16 bytes, so S takes in the start of the next rows of Q and K. "
        "The dispatcher no longer rejects such a head dim, in any type.",
        _partial_vector,
    ),
    Repro(
        "mx-odd-keys",
        "MXFP4 loses the last key in O's last column if the keys are odd in number",
        _EMULATED.format("https://github.com/ROCm/rocm-libraries/pull/4368"),
        "V's buffer bound is rounded down to a byte, past which the last key lies. The other run has an even count.",
        _odd_keys,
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
