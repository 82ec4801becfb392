"""CK's persistent deterministic backward: a fixed number of workers take the key tiles of all heads in turn.

Each worker adds into a split of dq_acc that it alone writes. So dQ depends on the number of compute units, the batch
size and the head count.
"""

from functools import cached_property

import numpy as np

from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.work import TileShape, Work


class Workers:
    """Deals the jobs to `count` workers. A job is one key tile of one head.

    The jobs stand in a line, by sequence, head and tile, and each takes as much room as it weighs. The line is cut into
    equal shares, and a job goes to the worker in whose share it starts.
    """

    def __init__(self, problem: Problem, tile: TileShape, count: int) -> None:
        # In group mode the host deals by the starts, so the gap after a sequence counts.
        spans_q = np.diff(problem.starts_q).tolist() if problem.starts_q else problem.seqlens_q
        spans_k = np.diff(problem.starts_k).tolist() if problem.starts_k else problem.seqlens_k
        self.problem = problem
        self.jobs = [ceil_div(keys, tile.block_n) for keys in spans_k]  # of one head, for each sequence
        # In group mode a job weighs its sequence's padded rows; in batch mode all weigh the same.
        self.weights = [round_up(max(rows, 1), tile.block_m) if problem.varlen else 1 for rows in spans_q]
        self.starts = np.cumsum([0, *(np.multiply(self.jobs, self.weights) * problem.heads)]).tolist()
        self.share = max(ceil_div(self.starts[-1], count), 1)

    def _assign(self, sequence: Sequence, head: int) -> tuple[np.ndarray, np.ndarray]:
        """The worker and the split of each of a head's jobs."""
        jobs = self.jobs[sequence.batch]
        weight = self.weights[sequence.batch]
        first = self.starts[sequence.batch] + head * jobs * weight
        workers = (first + np.arange(jobs) * weight) // self.share
        splits = ceil_div(workers * self.share - first, max(weight, self.share))  # the head's first worker has split 0
        return workers, np.clip(splits, 0, max(jobs - 1, 0))

    def splits(self, sequence: Sequence) -> int:
        """How many splits of dq_acc the host gives each head of this sequence."""
        jobs = self.jobs[sequence.batch]
        share = self.share
        if self.problem.varlen:
            return 1 + max(int(self._assign(sequence, head)[1].max(initial=0)) for head in range(self.problem.heads))
        if not jobs or share % jobs == 0:
            return 1
        return jobs // share if jobs % share == 0 else 1 + ceil_div(jobs - 1, share)

    def kind_of_head(self, sequence: Sequence, head: int) -> tuple[int, bytes]:
        """See `Pipeline`."""
        return self._splits[sequence.batch], self._assign(sequence, head)[1].tobytes()

    @cached_property
    def _splits(self) -> list[int]:
        return list(map(self.splits, self.problem.sequences))

    def schedule(self, work: Work, sequence: Sequence, head: int) -> Work:
        """A head's key tiles in job order. Under a mask, jobs alternate between the two ends to even the load."""
        workers, splits = self._assign(sequence, head)
        job = np.arange(len(workers))
        tiles = job if self.problem.mask == "none" else np.where(job % 2, len(job) - 1 - job // 2, job // 2)
        real = tiles < len(work)  # the other jobs lie in the gap after the sequence
        return work.take(tiles[real]).with_columns(block=workers[real], split=splits[real])
