"""Bugs of CK Tile's batch prefill: its reads of the page table, its offsets in the pool, and its window."""

from typing import Any

import numpy as np

from fmha_ref.problem.case import Case
from fmha_ref.workflows.repro.entry import Repro, filled, seeded, under

_PULLS = "https://github.com/ROCm/rocm-libraries/pull"
_PREFILL = "ck_tile:gfx942,paged=batch_prefill"
_POISON = {"fill": 0xFF}


def _with_ones(case: Case) -> Case:
    """V is 1 in the pages of the sequences. Q is 0, so that no weight is rounded, and O is exactly 1."""
    case.tensors["v"][case.problem.used_slots.pages] = 1
    return filled(case, q=0)


def _table_overrun() -> tuple[Case, Case]:
    shape: dict[str, Any] = {"seqlen_q": [20], "seqlen_k": [2048], "hdim": 128, "page_size": 16}
    case = seeded(f"{_PREFILL},version=aiter-0.1.13", "forward", **shape)
    return under(_with_ones(case), f"{_PREFILL},version=aiter-0.1.14")


def _page_wrap() -> tuple[Case, Case]:
    shape: dict[str, Any] = {"seqlen_q": [4], "seqlen_k": [16], "heads": 16, "hdim": 128, "page_size": 16}
    kernel = f"{_PREFILL},version=aiter-0.1.12,table_reads=bounded"
    case = seeded(kernel, "forward", block_table=[[2**16]], **shape)  # A page has 64 KiB.
    return under(_with_ones(case), f"{kernel},page_offsets=int64")


def _stale_slot() -> tuple[Case, Case]:
    shape: dict[str, Any] = {"seqlen_q": [4], "seqlen_k": [200], "hdim": 128}
    gathered = seeded(_PREFILL, "forward", _POISON, page_size=1024, **shape)
    return under(gathered, "ck_tile:gfx942,paged=splitkv")


def _window_pages() -> tuple[Case, Case]:
    shape: dict[str, Any] = {
        "seqlen_q": [4],
        "seqlen_k": [256],
        "hdim": 128,
        "page_size": 1,
        "mask": "bottom_right",
        "window": (50, 0),
    }
    kernel = f"{_PREFILL},version=2025,table_reads=bounded"
    case = seeded(kernel, "forward", **shape)
    assert case.problem.paging
    case.tensors["v"][case.problem.paging.table[0]] = (np.arange(256) >= 128)[:, None, None, None]
    return under(filled(case, q=0), f"{kernel},window_pages=right")


REPROS = (
    Repro(
        "table-overrun",
        "batch prefill reads past a page table that has no spare entries",
        f"{_PULLS}/6932",
        "It looks up V's pages one step ahead, also after the last key. That faults if the table ends with its "
        "allocation. O is 1 on both sides.",
        _table_overrun,
    ),
    Repro(
        "page-wrap",
        "batch prefill reads page 0 in place of a page at 4 GiB",
        f"{_PULLS}/6653",
        "With pages smaller than the key tile, one buffer spans the pool, and a lane's offset in it has 32 bits. V is "
        "1 in the sequence's page and 0 in page 0, so O must be 1.",
        _page_wrap,
    ),
    Repro(
        "prefill-stale-slot",
        "NaN in the unused slots of a last page reaches batch prefill's O",
        "seen in the machine code of January 2026; vllm-project/vllm#53856 is the same fault in another kernel",
        "It loads whole tiles of V, and relies on P = 0. Split-KV tests V's keys against the length.",
        _stale_slot,
    ),
    Repro(
        "window-pages",
        "under a sliding window, batch prefill of 2025 reads the wrong keys",
        "seen in its machine code",
        "It skips the tiles before the window, but not their entries of the table. V is 1 from key 128 on, so O must "
        "be 1.",
        _window_pages,
    ),
)
