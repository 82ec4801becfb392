"""Faults of AITER's paged and MLA objects, shown by the wheel's own machine code on the emulator."""

from dataclasses import replace

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.problem.options import MLA_SHAPE
from fmha_ref.workflows.repro.entry import Repro, filled, seeded

_AITER = "https://github.com/ROCm/aiter"


def decode_from_page(page: int, kernel: str = "aiter:gfx942,version=2025", tokens: int = 1) -> Case:
    """16 keys with V = 1 in one page of a pool of 4 GiB and one page. Page 0 holds zeros."""
    shape = {"heads": 16, "hdim": 128, "seqlen_q": tokens, "seqlen_k": 16, "mask": "bottom_right"}
    case = seeded(kernel, "forward", None, **shape, page_size=16, pages=2**16 + 1, block_table=[[page]])
    case.tensors["v"][page] = 1
    return case


def mla_beside_slot_0(value: float, kernel: str = "aiter:gfx950,version=2025", hdim: int = 576) -> Case:
    """65 keys of ones, none of them in slot 0, which holds `value`."""
    shape = {**MLA_SHAPE, "hdim": hdim, "heads": 64, "seqlen_q": 1, "seqlen_k": 65}
    case = filled(seeded(kernel, "forward", None, **shape, v_in_k=True), k=1)
    case.tensors["k"][0] = value
    return case


def _mla_in_pages_of(size: int) -> Case:
    shape = {**MLA_SHAPE, "heads": 64, "seqlen_q": 1, "seqlen_k": 200, "page_size": size}
    return seeded("aiter:gfx950,version=2025", "forward", None, **shape, v_in_k=True)


def _unwritten_split() -> tuple[Case, Case]:
    shape = {**MLA_SHAPE, "dtype": "fp8", "heads": 16, "seqlen_q": 2, "seqlen_k": [300, 37], "mask": "bottom_right"}
    case = seeded("aiter:gfx942,version=2025", "forward", {"fill": 255}, **shape, v_in_k=True)
    case.tensors["k"][0] = 0
    return case, replace(case, kernel=f"{case.kernel},num_splits=1")


REPROS = (
    Repro(
        "paged-decode-wrap",
        "AITER's paged decode reads page 0 in place of the page at 4 GiB",
        f"{_AITER}/pull/3211",
        "A page's offset is formed in 32 bits. V is 1 in page 65536, so O should be 1. The fixed case has the same "
        "keys in page 32767, the last below 2 GiB.",
        lambda: (decode_from_page(2**16), decode_from_page(2**15 - 1)),
        backend="emulator",
    ),
    Repro(
        "mla-slot-0",
        "a NaN in slot 0 of the cache, which no sequence uses, reaches O of AITER's MLA",
        f"{_AITER}/pull/4245 mends this in a later object; the wheel's has it too",
        "For the keys past the end of a sequence, the table's bound gives page 0. Their P is 0, but 0 x NaN is NaN. "
        "V is 1, so O should be 1. The fixed case has zeros in that slot.",
        lambda: (mla_beside_slot_0(np.nan), mla_beside_slot_0(0)),
        backend="emulator",
    ),
    Repro(
        "mla-pages-of-64",
        "AITER's MLA reads one key of each page of 64",
        f"{_AITER}/issues/3095",
        "The host passes the page size, and the object ignores it. The fixed case has the same keys in pages of 1.",
        lambda: (_mla_in_pages_of(64), _mla_in_pages_of(1)),
        backend="emulator",
    ),
    Repro(
        "mla-unwritten-split",
        "AITER's fp8 MLA merges a split that its kernel never wrote",
        "the objects of amd-aiter 0.1.7.post2.dev18 and of e4048607a5, run on an emulator; not confirmed on a GPU",
        "The number of splits follows the mean length. The kernel gives a split 128 keys at a time, but the merge "
        "expects one for every 16, so a short sequence has fewer than it reads. The fixed case has one split.",
        _unwritten_split,
        backend="emulator",
    ),
)
