"""Defects of AITER's code objects, and of their callers."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.problem.placement import Placement
from fmha_ref.problem.problem import Pass
from fmha_ref.workflows.repro.entry import Repro, and_contiguous, filled, seeded, under

_PULL = "https://github.com/ROCm/aiter/pull"
_UNREPORTED = "the objects of ROCm/aiter e4048607a5, run on an emulator; not confirmed on a GPU"
_GFX1250 = f"the objects of {_PULL}/3281, run on an emulator; not confirmed on a GPU"
_FORCED = "gfx1250,dispatch=forced"  # for shapes that AITER's dispatcher declines. It reaches all other entries
_HALF_WRAP = {"strides": [2**30, 128, 128, 1]}  # batch 2 starts at 4 GiB
_TRANSPOSED = {"strides": [2 * 192 * 128, 128, 192 * 128, 1]}
_PACKED = {"strides": [192 * 768, 768, 128, 1]}
_WHEEL = "the objects of amd-aiter 0.1.7.post2.dev18 and of e4048607a5, run on an emulator; not confirmed on a GPU"
_WIDE_ROWS = {"strides": [0, 2**21, 128, 1]}
_GAPPED = {"strides": [288 * 256, 256, 128, 1]}


def _shipped(
    target: str, pass_: Pass, memory: Mapping[str, object] | None = None, **shape: object
) -> Callable[[], tuple[Case, Case]]:
    """A case on the shipped object, and on one with its addressing repaired."""
    kernel = f"aiter_v3:{target}"
    return lambda: under(seeded(kernel, pass_, memory, hdim=128, **shape), f"{kernel},addressing=repaired")


def _huge_score() -> tuple[Case, Case]:
    case = seeded("aiter_v3:gfx942", "forward", hdim=128, seqlen_q=64, softmax_scale=1.0)
    return filled(case, q=2.0**60, k=-1.125 * 2.0**60, v=1), filled(case, q=1, k=-1.125, v=1)


def _shared_workspace() -> tuple[Case, Case]:
    lengths = [40, 60]
    case = seeded("aiter_v3:gfx950,atomic_bits=16", "backward", hdim=128, heads=2, seqlen_q=lengths, seqlen_k=lengths)
    return replace(case, placement=Placement.parse({"dq_acc": {"strides": [0, 128, 64 * 128, 1]}})), case


def _dropped_window() -> tuple[Case, Case]:
    case = seeded("aiter:gfx942", "forward", hdim=128, seqlen_q=64, seqlen_k=16, mask="bottom_right", window=(-1, 16))
    return under(filled(case, q=0, v=np.arange(16)[:, None, None]), "ck_tile:gfx942")


def _strided(kernel: str, memory: Mapping[str, object]) -> Case:
    return seeded(kernel, "backward", memory, batch=2, heads=2, seqlen_q=192, hdim=128)


def _kv_head_gradients() -> tuple[Case, Case]:
    one_head = {name: {"size": 64 * 128 * 2} for name in ("dk", "dv")}
    case = seeded("aiter_v3:gfx942", "backward", one_head, heads=4, kv_heads=1, seqlen_q=64, hdim=128)
    return and_contiguous(case)


REPROS = (
    Repro(
        "aiter-empty-rows",
        "rows that see no key get a finite LSE",
        f"{_PULL}/1442",
        "A block that walks its keys downward and has none visits a tile before key 0, which the mask lets through.",
        _shipped("gfx942,version=2025", "forward", seqlen_q=1024, seqlen_k=129, mask="bottom_right"),
    ),
    Repro(
        "aiter-no-keys",
        "a sequence without keys gives NaN",
        f"{_PULL}/1442",
        "With no key tile, the epilogue takes scores from registers that nothing has written.",
        _shipped("gfx950,version=2025", "forward", seqlen_q=[127, 129], seqlen_k=[129, 0]),
    ),
    Repro(
        "aiter-batch-wrap",
        "batch 2 reads the Q of batch 0",
        f"{_PULL}/2189",
        "Batch and head offsets are summed in one 32-bit register. Q's batch stride is 2 GiB.",
        _shipped("gfx950,version=2025", "both", {"q": _HALF_WRAP}, batch=3, seqlen_q=64),
    ),
    Repro(
        "aiter-odo-wrap",
        "D of batch 2 comes from the O of batch 0",
        _UNREPORTED,
        "gfx942's odo sums its offsets in 32 bits again since 17d4a33b6f. D, dQ and dK are wrong, and dV is right.",
        _shipped("gfx942", "backward", {"o": _HALF_WRAP}, batch=3, seqlen_q=2, seqlen_k=3),
    ),
    Repro(
        "aiter-unpadded-wrap",
        "dK and dV of batch 2 land on those of batch 0",
        _UNREPORTED,
        "The unpadded objects have 64-bit offsets into their inputs, and still 32-bit ones into their outputs.",
        _shipped("gfx942", "backward", dict.fromkeys(("k", "v", "dk", "dv"), _HALF_WRAP), batch=3, seqlen_q=192),
    ),
    Repro(
        "aiter-lost-carry",
        "one head reads Q 4 GiB too low",
        _UNREPORTED,
        "The batch's offset has 64 bits, but the head's is added to its low half, and the carry is dropped.",
        _shipped("gfx942", "forward", {"q": {"strides": [2**31 - 128, 256, 128, 1]}}, batch=2, heads=2, seqlen_q=2),
    ),
    Repro(
        "aiter-shared-strides",
        "dO is read with the strides of Q",
        _UNREPORTED,
        "An unpadded object has no strides for dO or V, and the dispatcher no longer tests them. dO has heads first.",
        _shipped("gfx942", "backward", {"do": {"strides": [49152, 128, 24576, 1]}}, heads=2, seqlen_q=192),
    ),
    Repro(
        "aiter-batch-gap",
        "batch 1 reads another head's LSE and D",
        _UNREPORTED,
        "An unpadded object finds a batch's LSE, D and dq_acc by dividing Q's batch stride by the head dim. "
        "Q, dO and dQ are the first 192 rows of tensors with 288.",
        _shipped("gfx942", "backward", dict.fromkeys(("q", "do", "dq"), _GAPPED), batch=2, heads=2, seqlen_q=192),
    ),
    Repro(
        "aiter-transposed-inputs",
        "q, k and v are transposed views, and dO is contiguous",
        _UNREPORTED,
        "This is what flash_attn_func gets from [batch, heads, seqlen, dim] tensors. The unpadded object reads dO with "
        "the strides of Q. The fixed side has contiguous copies.",
        lambda: and_contiguous(_strided("aiter:gfx942", dict.fromkeys("qkv", _TRANSPOSED))),
    ),
    Repro(
        "aiter-packed-inputs",
        "q, k and v are parts of one tensor",
        _UNREPORTED,
        "The unpadded object gives dO, dK and dV the strides of the packed tensor, and looks for batch 1's LSE three "
        "times too far. The fixed side has contiguous copies.",
        lambda: and_contiguous(_strided("aiter:gfx942", dict.fromkeys("qkv", _PACKED))),
    ),
    Repro(
        "aiter-sliced-inputs",
        "q and dO are the first rows of longer tensors",
        _WHEEL,
        "The 2025 dispatcher compares the strides of Q and dO, and does not look for gaps. The fixed side has "
        "contiguous copies.",
        lambda: and_contiguous(_strided("aiter:gfx942,version=2025", dict.fromkeys(("q", "do"), _GAPPED))),
    ),
    Repro(
        "aiter-broadcast-do",
        "a dO that is broadcast along the sequence gives gradients of zero",
        _WHEEL,
        "Autograd gives a row stride of 0 after a sum over the sequence, and the buffer bound is rows x stride. The "
        "fixed side has a contiguous dO.",
        lambda: and_contiguous(_strided("aiter:gfx950", {"do": {"strides": [256, 0, 128, 1]}})),
    ),
    Repro(
        "aiter-q-bound",
        "with one query, dK and dV of batch 1, head 0 are zero",
        f"{_PULL}/3243",
        "The row stride of Q and dO equals their batch stride, so gfx950's backward takes the batch's offset off their "
        "bound. That leaves head 0 a bound of 0, and head 1 one of nearly 4 GiB.",
        _shipped("gfx950", "backward", batch=2, heads=2, seqlen_q=1, seqlen_k=256),
    ),
    Repro(
        "aiter-long-head",
        "most keys of a head that spans 4 GiB read as zeros",
        f"{_PULL}/4239, which mends only gfx950's causal forward for head dims 192/128",
        "The buffer's bound is keys x stride in 32 bits. K has 1100 rows of 4 MiB.",
        _shipped("gfx950", "forward", {"k": _WIDE_ROWS}, seqlen_q=8, seqlen_k=1100),
    ),
    Repro(
        "aiter-wide-rows",
        "rows 64 to 127 of Q read as zeros",
        _WHEEL,
        "gfx950's forward cuts up to three times Q's row stride to a signed 24 bits. Q has rows of 4 MiB.",
        _shipped("gfx950", "forward", {"q": _WIDE_ROWS}, seqlen_q=128),
    ),
    Repro(
        "aiter-o-from-q",
        "O is stored two rows too low",
        _WHEEL,
        "The forward finds a tile's first row by dividing its offset in Q by Q's row stride, which here is 0.",
        _shipped("gfx942", "forward", {"q": {"strides": [0, 0, 0, 1]}, "fill": 255}, seqlen_q=8),
    ),
    Repro(
        "aiter-kv-head-gradients",
        "dK and dV are allocated for the KV heads, and written for each query head",
        "ROCm/rocm-libraries#11543",
        "Under GQA the kernel leaves the sum over a group to its caller. Here 4 query heads share one KV head.",
        _kv_head_gradients,
    ),
    Repro(
        "aiter-key-overrun",
        "dK and dV are stored past the last key",
        _UNREPORTED,
        "gfx950's bottom_right backward moves the base to its key tile and keeps the bound. In descending order, "
        "batch 0 then zeroes the first 84 keys of batch 1.",
        _shipped("gfx950,atomic_order=descending", "backward", batch=2, seqlen_q=300, mask="bottom_right"),
    ),
    Repro(
        "aiter-no-queries",
        "dK and dV of a sequence without queries are never stored",
        _UNREPORTED,
        "In group mode a workgroup whose sequence has no query row returns at once.",
        _shipped("gfx942", "backward", {"fill": 255}, seqlen_q=[0, 4], seqlen_k=[3, 5]),
    ),
    Repro(
        "aiter-fp8-descale",
        "the causal FP8 forward applies the descales of Q and K twice",
        _UNREPORTED,
        "gfx942's objects multiply the scale by the descales in place, and again for a workgroup's second block. "
        "That is the later half of the rows whenever seqlen_q is above 256.",
        _shipped("gfx942", "forward", dtype="fp8", seqlen_q=512, mask="bottom_right"),
    ),
    Repro(
        "aiter-huge-score",
        "O is 0 where every score is hugely negative",
        "https://github.com/ROCm/aiter/issues/5086",
        "The largest score's exponent is the rounding error of c * max, here far below -126. The fixed case has "
        "small scores; O should be 1 in both.",
        _huge_score,
    ),
    Repro(
        "aiter-shared-workspace",
        "with 16-bit atomics, dQ is right for the first sequence only",
        "https://github.com/ROCm/TransformerEngine/pull/657",
        "The caller gives dq_acc the batch stride of the packed 32-bit workspace, 0. The main kernel takes no strides "
        "and gives each sequence a slot; dq_shuffle reads the first for all.",
        _shared_workspace,
    ),
    Repro(
        "aiter-dropped-window",
        "a window's right side is dropped though it hides keys",
        "aiter/ops/mha.py at ROCm/aiter e4048607a5, read from source",
        "A side that reaches seqlen_k counts as unbounded. With more queries than keys, it bounds the first rows.",
        _dropped_window,
    ),
    Repro(
        "gfx1250-overrun",
        "odo and dq_convert write their whole tile",
        _GFX1250,
        "Their byte count is in the wrong field of the descriptor. In descending order, head 0 overwrites head 1's D.",
        _shipped(f"{_FORCED},atomic_order=descending", "backward", heads=2, seqlen_q=48, seqlen_k=128),
    ),
    Repro(
        "gfx1250-partial-block",
        "the last rows of dQ lose half their columns",
        _GFX1250,
        "dq_acc is permuted in blocks of 16 rows, so a byte range that ends inside a block drops real elements.",
        _shipped(_FORCED, "backward", seqlen_q=33, seqlen_k=130),
    ),
    Repro(
        "gfx1250-causal-start",
        "causal dQ lands on the wrong elements",
        _GFX1250,
        "The permutation of dq_acc is counted from a key tile's first row, which here is 26.",
        _shipped(_FORCED, "backward", seqlen_q=48, seqlen_k=150, mask="bottom_right"),
    ),
    Repro(
        "gfx1250-lost-tile",
        "dK and dV lose the last query tile",
        _GFX1250,
        "With 3, 7, 11... query tiles, three of the four waves read a zeroed LDS slot in the epilogue.",
        _shipped(_FORCED, "backward", seqlen_q=96, seqlen_k=128),
    ),
    Repro(
        "gfx1250-offset-wrap",
        "batch 1 reads the Q of batch 0",
        _GFX1250,
        "Batch and head offsets are formed in 32 bits, and the host does not check them. Q's batch stride is 4 GiB.",
        _shipped(
            "gfx1250,dispatch=checked", "backward", {"q": {"strides": [2**31, 128, 128, 1]}}, batch=2, seqlen_q=128
        ),
    ),
)
