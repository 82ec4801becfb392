"""How AITER's host divides the keys among workgroups, and how the parts are merged.

Sources: aiter/mla.py, and v1_2_device.cuh and v1_2_pa_device.cuh in csrc/kernels/mla/metadata (e4048607a5).
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fmha_ref.families.aiter.paged.objects import Merge, PagedObject
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div

_SPLITS = range(1, 17)
_KEYS_OF_A_LAUNCH = 84.1  # what a split costs besides its own keys
_FP8_KEY_TILES = {8: 64, 16: 128, 24: 128, 32: 128, 48: 64, 64: 64}  # by heads x tokens. The others have 32.


def page_counts(problem: Problem) -> list[int]:
    """How many pages each sequence has."""
    assert problem.paging
    return [problem.paging.entries(length) for length in problem.seqlens_k]


def _occupancy(workgroups: int, compute_units: int) -> float:
    return workgroups / (ceil_div(workgroups, compute_units) * compute_units)


def by_occupancy(problem: Problem, compute_units: int) -> int:
    """The number of splits that fills the GPU best."""
    workgroups = problem.batch * ceil_div(problem.heads, 64)
    return max(_SPLITS, key=lambda count: _occupancy(workgroups * count, compute_units))


def by_length(problem: Problem, compute_units: int, is_early: bool) -> int:
    """The same, weighed against the work of a split. The host takes the number of pages for that of keys."""
    mean = sum(page_counts(problem)) / problem.batch

    def merit(count: int) -> float:
        return _occupancy(problem.batch * count, compute_units) * mean / (mean + _KEYS_OF_A_LAUNCH * count)

    count = max(_SPLITS, key=merit)
    if problem.dtype == "fp8":
        tile = _FP8_KEY_TILES.get(problem.heads * problem.host_seqlen_q, 32)
        if is_early:
            count = min(count, int(mean + tile - 1) // tile)
        else:
            count = min(count, int(np.ceil(mean / tile)), int(abs(mean - problem.host_seqlen_q) // tile) + 1)
    return max(count, 1)


def merge_of(problem: Problem, count: int, is_early: bool, counts_pages: bool) -> Merge:
    """What `mla_decode_fwd` does after a kernel with this many splits."""
    shape = problem.heads, problem.host_seqlen_q
    keys = 64 if shape in ((8, 1), (8, 2), (16, 1)) else 16
    if not is_early and (problem.heads == 128 if problem.dtype == "fp8" else shape == (64, 1)):
        keys = 32
    always_float32 = problem.dtype == "bf16" and shape == (16, 1)
    return Merge(count, keys, counts_pages, is_skipped=count == 1 and not always_float32)


def merged_splits(problem: Problem, merge: Merge, sequence: Sequence) -> int:
    """How many parts of a sequence the merge reads."""
    assert problem.paging
    length = problem.paging.entries(sequence.seqlen_k) if merge.counts_pages else sequence.seqlen_k
    return min(merge.splits, ceil_div(length, merge.keys_of_a_split))


def merged(o: np.ndarray, lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """O and LSE from parts of [split, ..., column] and [split, ...], in float32. Without parts O is 0 / 0."""
    m = lse.max(0, initial=-np.inf)
    weights = np.exp(lse - m)
    total = weights.sum(0)
    return (weights[..., None] * o).sum(0) / total[..., None], m + np.log(total)


class WorkItem(NamedTuple):
    """One entry of a persistent kernel's list, with the fields of PaWorkInfo. Rows are query tokens."""

    batch_idx: int
    partial_qo_loc: int  # the first row of its part in the workspaces, or -1 if it stores O itself
    qo_start: int
    qo_end: int
    kv_start: int  # these two count entries of kv_page_indices
    kv_end: int
    kv_offset: int  # how many of the sequence's keys follow
    q_head_range: int = 0  # the first head, and the end in the high half. MLA's is 0.


class _QueryTile(NamedTuple):
    batch_idx: int
    qo_start: int
    qo_end: int
    kv_start: int
    kv_end: int
    unseen: int  # the last keys, which the mask hides from all its rows
    last_page: int  # the keys in the sequence's last page


def persistent_work(problem: Problem, kernel: PagedObject, compute_units: int) -> list[list[WorkItem]]:
    """For each workgroup, its work."""
    work = _pa_work(problem, compute_units) if kernel.row.folder == "pa" else _mla_work(problem, kernel, compute_units)
    return work + [[] for _ in range(compute_units - len(work))]


def _pa_work(problem: Problem, compute_units: int) -> list[list[WorkItem]]:
    """Each KV head has as many workgroups, which divide the pages of all sequences evenly."""
    sharing = compute_units // problem.kv_heads
    qo_starts = np.cumsum([0, *problem.seqlens_q]).tolist()
    kv_starts = np.cumsum([0, *page_counts(problem)]).tolist()
    mean, more = divmod(kv_starts[-1], sharing)
    ends = np.cumsum([mean + (number < more) for number in range(sharing)]).tolist()
    of_a_head: list[list[WorkItem]] = [[] for _ in ends]
    partial_rows = 0
    for batch, (start, end) in enumerate(itertools.pairwise(kv_starts)):
        cuts = [start, *(cut for cut in ends if start < cut < end), end]
        for first, last in itertools.pairwise(cuts):
            part = partial_rows if len(cuts) > 2 else -1
            item = WorkItem(batch, part, qo_starts[batch], qo_starts[batch + 1], first, last, kv_offset=0)
            of_a_head[bisect.bisect_left(ends, last)].append(item)
            partial_rows += problem.seqlens_q[batch] if part >= 0 else 0
    heads = [(first + problem.group) << 16 | first for first in range(0, problem.heads, problem.group)]
    return [[item._replace(q_head_range=each) for item in items] for each in heads for items in of_a_head]


def _mla_work(problem: Problem, kernel: PagedObject, compute_units: int) -> list[list[WorkItem]]:
    """All get about as many blocks of keys, and an item counts as some more."""
    assert problem.paging
    page_size = problem.paging.page_size
    block = max(page_size, 32 if (kernel.heads, problem.dtype) == (64, "fp8") else 16)
    overhead = ceil_div(16, page_size)
    tiles = list(_query_tiles(problem, kernel))
    blocks = sum(ceil_div(tile.kv_end - tile.kv_start, block) + overhead for tile in tiles)
    sequences = problem.batch * problem.heads // kernel.heads
    sharing = min(compute_units, kernel.most_splits * sequences or compute_units)
    payload = ceil_div(blocks, sharing) + overhead

    work: list[list[WorkItem]] = [[]]
    left = payload
    partial_rows = 0
    for tile in tiles:
        start = tile.kv_start
        last = tile.kv_end - tile.unseen
        while True:
            needed = ceil_div(tile.kv_end - start, block) + overhead
            end = min(start + (left - overhead) * block, last)
            # A tail with fewer keys than there are query tokens gets no item of its own.
            has_short_tail = page_size == 1 and left > overhead and tile.kv_end - end < problem.host_seqlen_q
            is_last = needed <= left or has_short_tail
            if is_last or left > overhead:
                end = last if is_last else end
                is_whole = is_last and start == tile.kv_start
                later_keys = (tile.kv_end - end - 1) * page_size + tile.last_page if end < tile.kv_end else 0
                rows = tile.qo_start, tile.qo_end
                work[-1].append(
                    WorkItem(tile.batch_idx, -1 if is_whole else partial_rows, *rows, start, end, later_keys)
                )
                partial_rows += 0 if is_whole else tile.qo_end - tile.qo_start
                start = end
            if is_last:
                left -= needed
                break
            work.append([])
            left = payload
    return work


def _query_tiles(problem: Problem, kernel: PagedObject) -> Iterator[_QueryTile]:
    assert problem.paging
    page_size = problem.paging.page_size
    folds = problem.heads // kernel.heads
    packed = _packed_rows(problem, kernel)
    qo_start = 0
    kv_start = 0
    for sequence, pages in zip(problem.sequences, page_counts(problem), strict=True):
        tokens = sequence.seqlen_q
        count = 1
        if problem.heads * problem.host_seqlen_q > packed:
            count = tokens if 2 * kernel.heads > packed else ceil_div(tokens * kernel.heads, packed)
        last_page = sequence.seqlen_k - (pages - 1) * page_size
        for fold in range(folds if tokens else 0):
            size = ceil_div(tokens, count)
            for number in range(count):
                unseen = count - 1 - number if page_size == 1 and problem.causal and not kernel.row.says("cprr") else 0
                rows = qo_start + number * size, qo_start + min((number + 1) * size, tokens)
                yield _QueryTile(sequence.batch * folds + fold, *rows, kv_start, kv_start + pages, unseen, last_page)
            qo_start += tokens
        kv_start += pages


def _packed_rows(problem: Problem, kernel: PagedObject) -> int:
    """How many rows, which are heads x tokens, an item may have."""
    rows = kernel.heads * problem.host_seqlen_q
    if kernel.arch != "gfx950" or kernel.row["qType"] != kernel.row["kvType"]:
        return 128
    if problem.dtype == "fp8":
        return 64 if (kernel.heads, problem.host_seqlen_q) == (32, 3) else 128
    return 64 if kernel.heads <= 64 <= rows and (rows < 128 or kernel.heads == 48) else 128
