"""Jobs on threads, results in order."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.turns import pass_turn
from fmha_ref.problem.blocks import array_blocks
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.tensors import ceil_div

Block = TypeVar("Block")
T = TypeVar("T")
_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def thread_count(threads: int | None = None) -> int:
    """`threads`, or `$FMHA_REF_THREADS`, or the cores that this process may use."""
    default = os.environ.get("FMHA_REF_THREADS") or _cores()
    text = str(default if threads is None else threads)
    if not text.isdecimal() or not 1 <= int(text) <= 1024:
        raise BadInput(f"the number of threads is {text}; give 1 to 1024")
    return int(text)


def _cores() -> int:
    """A container sees all the cores of its host, even where it may use the time of only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # there is no such file, or the quota is "max"
        quota, period = map(int, _CPU_QUOTA.read_text().split())
        cores = min(cores, ceil_div(quota, period))
    return cores


def _guarded(job: Callable[[], T]) -> T:
    with ieee_mode(), np.errstate(all="ignore"):  # both belong to a thread
        result = job()
    pass_turn()
    return result


def _awaited(future: Future[T]) -> T:
    pass_turn()
    return future.result()


def in_order(jobs: Iterable[Callable[[], T]], threads: int, stop: Callable[[], None] = lambda: None) -> Iterator[T]:
    """At most two results a thread wait to be taken, so memory does not grow with the number of jobs.

    `stop` is called once no more results are wanted, as after Ctrl-C, and before the jobs that still run are awaited.
    """
    if threads == 1:
        yield from map(_guarded, jobs)
        return
    pool = ThreadPoolExecutor(threads)  # one for each call, so that it works after a fork
    try:
        pending: deque[Future[T]] = deque()
        for job in jobs:
            pending.append(pool.submit(_guarded, job))
            if len(pending) >= 2 * threads:
                yield _awaited(pending.popleft())
        while pending:
            yield _awaited(pending.popleft())
    finally:
        stop()
        pool.shutdown(cancel_futures=True)


def in_blocks(work: Callable[[Block], T], blocks: Sequence[Block], threads: int) -> list[T]:
    """What `work` gives for each block of some arrays. A single block starts no thread."""
    return list(in_order((partial(work, block) for block in blocks), min(threads, max(len(blocks), 1))))


def copy_into(target: np.ndarray, source: np.ndarray, threads: int) -> np.ndarray:
    """Copy an array to another of its shape, which is returned."""
    in_blocks(lambda block: np.copyto(target[block], source[block]), array_blocks(source.shape), threads)
    return target
