"""Everything that a pipeline needs to know of a kernel. A family fills these in for one problem."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import FP32
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.layout import Layout
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.operand import Guard
from fmha_ref.tiles.schedule import Schedule, Tile
from fmha_ref.tiles.softmax import Rescale, scale
from fmha_ref.tiles.sums import RowDot, RowSum
from fmha_ref.tiles.tensors import AttentionMemory

ONE = np.float32(1)
AS_IT_IS = Cast(FP32)


class Stage(NamedTuple):
    """One launch."""

    name: str
    guards: Mapping[str, Guard]  # by tensor
    rows: int = 0  # of a workgroup, in a stage that only maps rows to rows


class Restated(NamedTuple):
    """The host alters the caller's problem before the launch. Wider head dims are padded with zeros, and cut again."""

    asked: Problem
    seen: Problem


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    """What both passes have."""

    tile: Tile
    layouts: tuple[Layout, ...]
    main: Stage
    schedule: Schedule
    window: Callable[[Sequence], Window]
    functions: SpecialFunctions
    flush: bool  # float32 vector operations flush subnormals
    c: np.float32  # softmax_scale * log2(e), rounded as the kernel rounds it
    unfused_keys: tuple[int, ...] = ()  # positions in a key tile whose exponent is not one fma
    float_cast: Cast = AS_IT_IS  # what storing a float32 does to a NaN
    restated: Restated | None = None

    @cached_property
    def limit(self) -> np.float32:
        return SMALLEST_NORMAL * self.flush

    @cached_property
    def unfused(self) -> np.ndarray:
        return np.isin(np.arange(self.tile.keys), self.unfused_keys)


class Combine(NamedTuple):
    """The second launch of a split-KV forward."""

    stage: Stage
    splits: int
    merge: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]  # [split, row, column] and LSE -> O, LSE


PCast = Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray | None, Any]]
"""From P and its count of real rows to the PV operand, its block scales, and what the cast lost. May overwrite P."""


def rounding_only(cast: Cast) -> PCast:
    return lambda p, rows: (cast.round(p, p), None, None)


@dataclass(frozen=True, kw_only=True)
class Forward(Pipeline):
    qk: Gemm
    pv: Gemm
    initial_max: float = -np.inf
    initial_sum: float = 0
    guarded_max: bool  # a maximum of -inf counts as 0
    rescale: Rescale
    rescale_threshold: float = np.nan  # a row is rescaled only by factors below 2^-threshold; NaN is always
    rescales_first_tile: bool = True
    row_sum: RowSum
    wave_rows: int = 0  # if not 0, each wave of this many rows takes the next of `wave_keys`
    wave_keys: tuple[tuple[int, ...], ...] = ()  # the key that each position of the tile holds from the row sum on
    p_cast: PCast
    reciprocal: Callable[[np.ndarray], np.ndarray]  # of the row sum
    early_o_scale: np.float32 | None = None  # applied before the reciprocal
    o_scale: np.float32 | None = None  # applied after it
    lse: Callable[[np.ndarray, np.ndarray], np.ndarray]  # of the maximum and the row sum
    # In place of `reciprocal` and `lse`: from the maximum and the row sum to both. A factor of 0 gives an O of +0.
    late_sink: Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]] | None = None
    empty_lse: float  # of a workgroup that visits no tile
    empty_o: float = 0.0
    o_cast: Cast
    combine: Combine | None = None
    with_scalars: Callable[["Forward", AttentionMemory, int], "Forward"] | None = None  # fills in what a head reads
    second: "Forward | None" = None  # for work that is marked `second`, and starts from other scalars


@dataclass(frozen=True, kw_only=True)
class Accumulator:
    """How the key tiles' partial dQ become dQ, by way of dq_acc."""

    add: AtomicAdd | None  # None: each key tile stores to a split of its own
    convert: Stage | None  # None: the atomics go straight into dq
    splits: Callable[[Sequence, int], int] | None = None  # deterministic mode: how many a head uses


@dataclass(frozen=True, kw_only=True)
class Backward(Pipeline):
    dot_do_o: Stage
    row_dot: RowDot
    sink_addends: Callable[[np.float32, np.ndarray, np.ndarray], np.ndarray] | None = None  # of the logit, LSE and D
    lse_log2: Callable[[np.ndarray], np.ndarray]
    masks_exponents: bool = False  # the mask comes after LSE is subtracted, so a hidden P is 0 even if LSE is -inf
    # With a bias, the tiles of a walk that fuse the score's product. The others fuse the bias's.
    fuses_score: Literal["all", "last", "none"] = "all"
    scores: Gemm  # S and dP, over the head dim
    key_gradients: Gemm  # dV and dK, over the rows
    query_gradient: Gemm  # dQ, over the keys
    inner_cast: Cast  # P and dS
    key_cast: Cast  # dK and dV
    query_cast: Cast
    dk_scale: np.float32
    partial_scale: np.float32 | None  # applied to each key tile's dQ
    final_scale: np.float32 | None = None  # applied to the sum
    accumulator: Accumulator | None  # None: one workgroup runs one chain over all key tiles, and stores dQ
    group_lanes: int = 1  # the host adds a GQA group's dK and dV in this many interleaved accumulators

    @property
    def unordered_add(self) -> AtomicAdd | None:
        """The add by which key tiles reach dQ in no fixed order, if they do."""
        return self.accumulator.add if self.accumulator and self.accumulator.splits is None else None

    def finish_dq(self, total: np.ndarray) -> np.ndarray:
        """From the float32 sum over key tiles to dQ. It never decreases where the scale is positive."""
        if self.final_scale is not None:
            total = total + np.float32(0)
            scale(total.reshape(1, -1), self.final_scale, self.limit)
        return self.query_cast.encode(total)
