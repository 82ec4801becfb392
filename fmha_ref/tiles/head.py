"""What the pipelines share for one head: its mask, the transform of its scores, and its dropout."""

from collections.abc import Callable, Iterable
from typing import Protocol

import numpy as np

from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles import scores
from fmha_ref.tiles.dropout import Dropout
from fmha_ref.tiles.findings import BY_TILE
from fmha_ref.tiles.journal import Workgroup
from fmha_ref.tiles.ports import Ports, Use
from fmha_ref.tiles.records import ONE, Pipeline, Stage
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.tensors import AttentionMemory


class Watch(Protocol):
    """Sees a tile's intermediates as they arise, each with rows first. The arrays are reused: copy what you keep."""

    def __call__(self, name: str, tile: Work, values: np.ndarray) -> None: ...


def unwatched(name: str, tile: Work, values: np.ndarray) -> None:
    pass


class Head:
    def __init__(
        self,
        kernel: Pipeline,
        uses: Iterable[Use],
        memory: AttentionMemory,
        sequence: Sequence,
        head: int,
        watch: Watch,
    ) -> None:
        problem = memory.problem
        self.problem, self.sequence, self.head, self.watch = problem, sequence, head, watch
        self.ports = Ports(memory, kernel.main, uses, kernel.tile, sequence, head)
        self.window = kernel.window(sequence)
        self.dropout = Dropout(problem, sequence, head) if problem.dropout_p else None
        self.plain = not (problem.bias or problem.alibi or problem.softcap)
        self.c = kernel.c if self.plain else ONE  # a transform scales the scores itself
        self._kernel = kernel

    def alibi(self, fuse_score: bool) -> Callable[..., None]:
        slopes = self.ports.memory["alibi_slopes"].array
        slope = slopes[self.sequence.batch % len(slopes), self.head]
        return scores.alibi(self.problem, self.sequence, slope, self._kernel.c, fuse_score)

    def transform(self, group: Workgroup, tile: Work, s: np.ndarray, bias_fused_from: int, alibi_fused: bool) -> None:
        """Bias, ALiBi or soft cap, then the mask."""
        kernel, problem = self._kernel, self.problem
        if problem.bias:
            scores.add_bias(s, kernel.c, self.ports["bias"].load(group, tile), bias_fused_from)
        elif problem.alibi:
            self.alibi(alibi_fused)(s, tile.left, tile.top)
        elif problem.softcap:
            scores.soft_cap(s, kernel.c, np.float32(problem.softcap), kernel.functions)
        self.window.hide(s, tile.left, tile.top)
        if tile.stop < tile.right:
            s[tile.stop - tile.left :] = -np.inf
        self.watch("s", tile, s.T)


def row_stage(
    kernel: Pipeline, stage: Stage, uses: Iterable[Use], memory: AttentionMemory, sequence: Sequence, head: int
) -> tuple[Ports, Work]:
    """A stage whose workgroups each map a tile of rows to the same rows. One piece of work stands for a head's."""
    ports = Ports(memory, stage, uses, kernel.tile._replace(rows=stage.rows), sequence, head)
    return ports, Work(BY_TILE, 0, round_up(sequence.seqlen_q, stage.rows), 0, 0)
