"""What the forward and the backward record have in common. A family fills a record in for one problem."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import FP32
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.layout import Layout
from fmha_ref.problem.head_batch import KindOfHead, one_kind
from fmha_ref.problem.problem import Problem
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import Displace, Guard
from fmha_ref.tiles.ops import Ops
from fmha_ref.tiles.score import Dropout, Score
from fmha_ref.tiles.work import Schedule, TileShape

FLUSH_SUBNORMALS = SMALLEST_NORMAL
KEEP_SUBNORMALS = np.float32(0)
_AS_IT_IS = Cast(FP32)

Guards = Mapping[str, Mapping[str, Guard]]
"""By the name of the launch and then of the tensor: how its addresses are formed, and what stops one that strays.

The launches are forward and combine; and dot_do_o, dq_dk_dv and convert_dq.
"""


class HostChange(NamedTuple):
    """The host alters the caller's problem before the launch. Wider head dims are padded with zeros, and cut again."""

    asked: Problem
    seen: Problem


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """Everything besides the tensors that decides a pass's bits and addresses."""

    tile: TileShape
    schedule: Schedule
    # Heads of one kind and the same lengths must have the same splits and schedule. Only its `block` may differ.
    kind_of_head: KindOfHead = one_kind

    layouts: tuple[Layout, ...]
    guards: Guards
    displacements: Mapping[str, Mapping[str, Displace]] = field(default_factory=dict)  # keyed as `guards` is
    host_change: HostChange | None = None
    knows_addresses: bool = True  # if not, the layouts and guards only carry values, and say nothing of the real kernel
    lse_in_base_2: bool = False

    functions: SpecialFunctions  # the GPU's exp2, log2 and rcp
    ftz: np.float32  # FLUSH_SUBNORMALS or KEEP_SUBNORMALS: the mode of float32 vector instructions
    float_cast: Cast = _AS_IT_IS  # what storing a float32 does to a NaN
    gemm_qk: Gemm  # sums over the head dim: Q K^T, and in the backward also dO V^T
    score: Score
    dropout: Dropout | None = None

    @property
    def ops(self) -> Ops:
        """This kernel's instructions, on the CPU."""
        return Ops(self.functions, self.ftz)

    @property
    def lse_unit(self) -> float:
        """What the stored LSE is multiplied by to give it in base e."""
        return math.log(2) if self.lse_in_base_2 else 1.0

    def with_window(self, alter: Callable[[Window], Window]) -> Self:
        """The same kernel with another mask. Its schedule stays as it is."""
        usual = self.score.window
        return replace(self, score=replace(self.score, window=lambda sequence: alter(usual(sequence))))

    def with_guard(self, launch: str, name: str, guard: Guard) -> Self:
        """The same kernel, with another guard for one tensor of one launch."""
        return replace(self, guards={**self.guards, launch: {**self.guards[launch], name: guard}})
