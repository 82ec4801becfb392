"""Copies between the host's allocations and a GPU. This needs torch and Triton.

The GPU is idle while the thread that launches its kernels copies, so other threads do that, and stores do not wait.
"""

from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import torch

from fmha_ref.arith.device.launch import LARGEST_PINNED, download, upload_filled
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import Allocation

_BYTES_A_THREAD = 1 << 19  # at least. Less is copied sooner than a thread wakes.


class Copier:
    """Until `wait`, an allocation may lack what has been stored to it. No two such stores may overlap."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads)
        self._pending: defaultdict[Allocation, list[Future[object]]] = defaultdict(list)

    def _start(self, allocation: Allocation, values: np.ndarray, copy: Callable[[slice], object]) -> None:
        """Call `copy` for parts of the first axis of `values`."""
        parts = min(values.nbytes // _BYTES_A_THREAD, self._threads, len(values))
        if not parts:
            copy(slice(None))
            return
        _ = allocation.data  # It is made on first use, which only one thread may do.
        for start, end in pairwise(len(values) * n // parts for n in range(parts + 1)):
            self._pending[allocation].append(self._pool.submit(copy, slice(start, end)))

    def load(self, rectangles: Rectangles) -> torch.Tensor:
        """`Rectangles.load`, on the GPU. The types are those of `upload`."""

        def fill(values: np.ndarray) -> None:
            self._start(rectangles.allocation, values, lambda part: _some(rectangles, part).load(values[part]))
            self.wait(rectangles.allocation)

        return upload_filled((len(rectangles.places), *rectangles.shape), rectangles.dtype, fill)

    def store(self, rectangles: Rectangles, values: np.ndarray) -> None:
        """`Rectangles.write`, without an add."""
        self._start(rectangles.allocation, values, lambda part: _some(rectangles, part).write(values[part]))

    def overwrite(self, allocation: Allocation, data: torch.Tensor) -> None:
        """Replace all the bytes of an allocation with these, which are on the GPU."""
        for start in range(0, len(data), LARGEST_PINNED):
            piece = slice(start, start + LARGEST_PINNED)
            source = download(data[piece])
            self._start(allocation, source, partial(_copy, allocation.data[piece], source))
            self.wait(allocation)

    def wait(self, allocation: Allocation | None = None) -> None:
        """For the copies of one allocation, or of all."""
        for each in [allocation] if allocation else list(self._pending):
            for future in self._pending.pop(each, ()):
                future.result()


def _copy(target: np.ndarray, source: np.ndarray, part: slice) -> None:
    target[part] = source[part]


def _some(rectangles: Rectangles, part: slice) -> Rectangles:
    return rectangles._replace(places=rectangles.places[part])
