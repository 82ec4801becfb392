"""A copy of a large pool that costs no more than one of dense keys.

Pages at their own places in a virtual array each take page faults, which cost as much as a decode. So the model reads
the caller's pool, and the result keeps its pages side by side. They go to their places only if they are needed again.
"""

import threading

import numpy as np

from fmha_ref.problem.blocks import spans
from fmha_ref.problem.case import Case
from fmha_ref.problem.pools import pool_names
from fmha_ref.problem.untouched import drop_file_pages, untouched_zeros
from fmha_ref.tiles.threads import in_blocks

_PART_BYTES = 2**25  # Each part is freed as it is unpacked.
_UNPACKING = threading.Lock()


class PackedPools:
    """The held pages of the pools that a caller has lent to a case."""

    def __init__(self, case: Case, threads: int) -> None:
        assert case.held_pages is not None
        self._parts: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []  # a pool, some pages, and their bits
        names = pool_names(case.problem)
        self._pools = {name: self._pack(case.tensors[name], case.held_pages, threads) for name in names}

    def replace_in(self, case: Case) -> None:
        """Take the caller's pools out of the case, once it has run. It holds empty ones until `unpack` is called."""
        case.tensors.update(self._pools)
        if "v" not in self._pools:
            case.tensors["v"] = self._pools["k"][..., : case.problem.hdim_v]

    def _pack(self, given: np.ndarray, pages: np.ndarray, threads: int) -> np.ndarray:
        own = untouched_zeros(given.shape, given.dtype)
        words = f"u{given.itemsize}"

        def part(some: slice) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            bits = given.view(words)[pages[some]]
            drop_file_pages(given)
            return own.view(words), pages[some], bits

        self._parts += in_blocks(part, spans(0, len(pages), max(_PART_BYTES // given[0].nbytes, 1)), threads)
        return own

    def unpack(self) -> None:
        """Put the pages into the case's pools."""
        with _UNPACKING:
            while self._parts:
                pool, pages, bits = self._parts[-1]
                pool[pages] = bits
                self._parts.pop()
