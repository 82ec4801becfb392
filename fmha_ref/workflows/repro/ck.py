"""Bugs that are shown on CK Tile, and one on FlashAttention-2: tail rows, workspaces, padded keys and dispatch."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.workflows.repro.entry import Repro, and_contiguous, filled, seeded, under

_TARGETS = "https://github.com/ROCm/aiter/pull/4797"
_GFX11 = "https://github.com/ROCm/rocm-libraries/pull/7586"


def _raw_tail(**memory: Mapping[str, str]) -> Case:
    return seeded("ck_tile:gfx1100,atomics=raw", "backward", memory, heads=2, seqlen_q=40, seqlen_k=64, hdim=64)


def _with_buffer_atomics(case: Case) -> tuple[Case, Case]:
    return under(case, "ck_tile:gfx1100,atomics=buffer")


def _nan_in_another_head() -> tuple[Case, Case]:
    case = _raw_tail()
    case.tensors["v"][0, 3, 0, 5] = np.inf
    return _with_buffer_atomics(case)


def _zeroed_integers() -> tuple[Case, Case]:
    case = _raw_tail(seqstart={"after": "dq_acc"})
    return _with_buffer_atomics(replace(case, tensors=case.tensors | {"seqstart": np.array([0, 40, 4096], np.int32)}))


def _short_grid() -> tuple[Case, Case]:
    shape = {"heads": 2, "seqlen_q": 32, "seqlen_k": 200, "hdim": 256, "dtype": "fp16"}
    return under(seeded("rocm_ck:gfx942,host_block_n0=128", "backward", {"fill": 0xFF}, **shape), "rocm_ck:gfx942")


def _no_queries() -> tuple[Case, Case]:
    case = seeded("ck_tile:gfx942,version=2025", "backward", {"fill": 0xFF}, seqlen_q=[0, 4], seqlen_k=[3, 5], hdim=128)
    return under(case, "ck_tile:gfx942,version=2026,bf16_cast=nearest_even")


def _empty_walk() -> tuple[Case, Case]:
    shape = {"batch": 2, "heads": 2, "seqlen_q": 0, "seqlen_k": 12, "hdim": 64}
    case = seeded("ck_tile:gfx942,version=2025", "backward", {"fill": 0xFF}, **shape)
    return under(case, "ck_tile:gfx942,version=2025,empty_walk=skipped")


def _no_splits() -> tuple[Case, Case]:
    shape = {"heads": 2, "seqlen_q": [5, 4], "seqlen_k": [0, 3], "hdim": 128, "deterministic": True}
    case = seeded("ck_tile:gfx942,version=2025", "backward", {"fill": 0xFF}, **shape)
    return under(case, "ck_tile:gfx942,version=2025,persistent=true")


def _int32_stride() -> tuple[Case, Case]:
    memory = {"dq_acc": {"strides": [64 * 128, 2**31, 128, 2 * 64 * 128, 1]}}  # split, batch, row, head, column
    shape = {"batch": 2, "seqlen_q": 64, "seqlen_k": 256, "hdim": 128, "deterministic": True}
    case = seeded("ck_tile:gfx942,version=2025,dq_acc_layout=B", "backward", memory, **shape)
    return under(case, "ck_tile:gfx942,version=2026,bf16_cast=nearest_even")


def _broadcast_do() -> tuple[Case, Case]:
    memory = {"do": {"strides": [64, 0, 64, 1]}}
    return and_contiguous(seeded("ck_tile:gfx942", "backward", memory, seqlen_q=40, seqlen_k=64))


def _padded_keys() -> tuple[Case, Case]:
    kernel = "ck_tile:gfx942,pipeline=qr,tile=128x64"
    case = seeded(f"{kernel},pad=tfff", "forward", seqlen_q=1, seqlen_k=65, hdim=128)
    return under(filled(case, q=0, v=1), f"{kernel},pad=ttff")


def _padded_keys_nan() -> tuple[Case, Case]:
    case = seeded("flash_attn_2:sm90,key_tail=unmasked_backward", "both", seqlen_q=1, hdim=64)
    return under(filled(case, q=4, k=-4, v=1, do=1), "flash_attn_2:sm90")


def _do_with_strides_of_o() -> tuple[Case, Case]:
    heads_first = {"do": {"strides": [2 * 64 * 128, 128, 64 * 128, 1]}}
    kernel = "ck_tile:gfx942,borrowed_strides=dot_do_o.do:o"
    return under(seeded(kernel, "backward", heads_first, batch=2, heads=2, seqlen_q=64, hdim=128), "ck_tile:gfx942")


REPROS = (
    Repro(
        "tail-atomics",
        "dQ atomics of padded rows leave dq_acc on gfx11",
        _GFX11,
        "The kernel adds whole query tiles, and a raw pointer has no bound. The padded rows add +0.0.",
        lambda: _with_buffer_atomics(_raw_tail()),
    ),
    Repro(
        "tail-atomics-nan",
        "an infinity in one head's V becomes NaN in the next head's dQ",
        _GFX11,
        "A padded row's dP is 0 x inf, so its dQ is NaN, and the raw atomic carries that into the next head.",
        _nan_in_another_head,
    ),
    Repro(
        "tail-atomics-integer",
        "adding +0.0 zeroes the integers that follow dq_acc",
        _GFX11,
        "atomicAdd is a compare-and-swap loop that flushes subnormals, and a small integer is a subnormal.",
        _zeroed_integers,
    ),
    Repro(
        "short-grid",
        "rocm_ck's host launches too few key tiles",
        "https://github.com/ROCm/rocm-libraries/pull/7804",
        "The host divides seqlen_k by 128; the d256 kernel takes 64 keys. dQ lacks the rest, and looks plausible.",
        _short_grid,
    ),
    Repro(
        "no-queries",
        "a sequence without queries leaves dK and dV unwritten",
        "https://github.com/ROCm/rocm-libraries/pull/5790",
        "In group mode the 2025 kernel returns at once when seqlen_q is 0, before it has stored zeros.",
        _no_queries,
    ),
    Repro(
        "empty-walk",
        "a backward without queries does one tile, with no bound",
        "https://github.com/ROCm/rocm-libraries/pull/5790",
        "Without a mask the loop tests for its end only after a tile. The bound of no rows is negative, which the GPU "
        "takes for nearly 4 GiB. gfx950's short-Q kernel does the same without keys, in every release.",
        _empty_walk,
    ),
    Repro(
        "no-splits",
        "the deterministic dQ of a sequence without keys comes from beyond dq_acc",
        "found in CK's machine code; no upstream report is known",
        "convert_dq always adds two splits, and leaves it to the bound to zero those that do not exist. With no split "
        "at all, that bound is negative. The persistent kernel always has one.",
        _no_splits,
    ),
    Repro(
        "dq-acc-int32-stride",
        "the deterministic dq_acc outgrows its int32 strides",
        "https://github.com/ROCm/composable_kernel/pull/3615",
        "At 8 heads, seqlen 16384 and hdim 128, one batch of dq_acc is 2^31 elements. This case has only that stride.",
        _int32_stride,
    ),
    Repro(
        "broadcast-do",
        "a dO that is broadcast along the sequence adds its padded rows to dV",
        "read from CK's source; no upstream report is known",
        "Autograd gives a row stride of 0 after a sum over the sequence. Only the buffer bound zeroes padded rows, and "
        "they then all lie inside it. The fixed side has a contiguous dO.",
        _broadcast_do,
    ),
    Repro(
        "padded-keys",
        "padded keys enter the softmax sum",
        "https://github.com/ROCm/rocm-libraries/pull/10309 (gfx1250; shown on gfx942)",
        "An instance built without key padding has no tail mask. Its 63 padded keys score 0, and take their share.",
        _padded_keys,
    ),
    Repro(
        "padded-keys-nan",
        "padded keys give NaN in dQ alone",
        "https://github.com/Dao-AILab/flash-attention/issues/443",
        "With an LSE of -128, a padded key's P is exp(128), which overflows; infinity times its zero K row is NaN.",
        _padded_keys_nan,
    ),
    Repro(
        "do-strides",
        "dO is read with the strides of O",
        "https://github.com/ROCm/aiter/pull/2379 (AITER v3; shown on CK)",
        "One set of strides serves both tensors in the kernel that computes D. So dQ and dK are wrong, and dV exact.",
        _do_with_strides_of_o,
    ),
    Repro(
        "default-targets",
        'every CK call on gfx1250 is an "invalid argument"',
        _TARGETS,
        "Without --targets, CK's generator writes kernels for gfx9 and gfx950 only.",
        lambda: under(seeded("ck_tile:gfx1250,targets=default", "backward"), "ck_tile:gfx1250,targets=gfx1250"),
    ),
    Repro(
        "build-arch",
        "the architecture of the build is not that of the running GPU",
        _TARGETS,
        "AITER passes GPU_ARCHS as --targets. A build for gfx1250 has no branch for the gfx942 that it runs on.",
        lambda: under(seeded("ck_tile:gfx942,targets=gfx1250", "forward"), "ck_tile:gfx942,targets=gfx942+gfx1250"),
    ),
    Repro(
        "dispatch-hole",
        "MXFP8 in qr_async leaves padded fp16 head dims without an instance",
        "https://github.com/ROCm/rocm-libraries/pull/6526, reverted by pull/9461",
        "One qr_async instance needs unpadded head dims, the other a key tail. Head dim 160 with 256 keys has neither.",
        lambda: under(
            seeded("ck_tile:gfx942,instances=pr6526", "forward", seqlen_k=256, hdim=160, dtype="fp16"), "ck_tile:gfx942"
        ),
    ),
)
