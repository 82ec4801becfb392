"""What happens to the scores between Q K^T and the softmax: a bias, ALiBi or a soft cap, and then the mask.

Also dropout, which acts on P.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np

from fmha_ref.arith.philox import dropout_bytes, keep_threshold
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.tiles import elementwise
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LOG2E, LOG2E_64, ONE
from fmha_ref.tiles.mask import FAR, Window
from fmha_ref.tiles.ops import Statistics, Tile
from fmha_ref.tiles.work import Rect

Transform = Callable[[Tiles, Tile, Batch, np.ndarray], Tile]
"""From the scores at a batch, and each entry's `scale_log2`, to scores that have been multiplied by that."""


@dataclass(frozen=True)
class Score:
    """A kernel's mask for each sequence, and the transform that comes before it."""

    window: Callable[[Sequence], Window]
    transform: Transform | None = None
    scale_after: np.float32 = ONE  # what the softmax must still multiply the transform's result by
    bias_start: np.float32 | None = None  # Q K^T is added to the bias times this, in place of a transform

    def __call__(self, tiles: Tiles, s: Tile, at: Batch, scale_log2: np.ndarray) -> Tile:
        """The scores as the softmax takes them."""
        if self.transform:
            s = self.transform(tiles, s, at, scale_log2)
        return self.mask(tiles, s, at)

    def start(self, tiles: Tiles, at: Batch) -> Tile | None:
        """The accumulator that Q K^T is added to, unless that is zero."""
        if self.bias_start is None:
            return None
        return tiles.ops.scale(tiles.ops.array(tiles.read("bias", at).mT.copy()), self.bias_start)

    def mask(self, tiles: Tiles, s: Tile, at: Batch) -> Tile:
        """The mask alone."""
        return tiles.ops.mask(s, self._window_of(at.heads.sequence), at)

    @cached_property
    def _window_of(self) -> Callable[[Sequence], Window]:
        """`window`, remembered: every step asks for it."""
        return lru_cache(maxsize=64)(self.window)

    def remaining_scale(self, scale_log2: np.ndarray) -> np.ndarray:
        """What the softmax must still multiply the scores by."""
        return np.full_like(scale_log2, self.scale_after) if self.transform else scale_log2


def scale_scores(tiles: Tiles, s: Tile, at: Batch, scale_log2: np.ndarray) -> Tile:
    """The transform of a kernel that rounds scale_log2 * s before it multiplies by anything else."""
    return tiles.ops.scale_rows(s, tiles.ops.array(scale_log2[:, None].repeat(s.shape[2], 1)))


@dataclass(frozen=True)
class Bias:
    """scale_log2 * s + weight * bias. The compiler fuses one of the two products with the add."""

    block_m: int
    fuses_score: Literal["all", "last", "none"] = "all"  # the query tiles of a walk that fuse the score's product
    weight: np.float32 = LOG2E
    rounds_bias: bool = False  # weight * bias is rounded even where the score's product is not fused

    def __call__(self, tiles: Tiles, s: Tile, at: Batch, scale_log2: np.ndarray) -> Tile:
        """See `Transform`."""
        bias = tiles.read("bias", at)
        weight = self.weight
        if self.rounds_bias:
            bias = bias * weight
            weight = ONE
        arguments = [(scale_log2[n], weight, bias[n], self._first_fused_row(rect)) for n, rect in enumerate(at)]
        return tiles.ops.each(elementwise.add_bias, s, arguments, "the bias")

    def _first_fused_row(self, rect: Rect) -> int:
        if self.fuses_score == "last":
            return rect.work.q_end - self.block_m - rect.q_start
        return 0 if self.fuses_score == "all" else FAR


@dataclass(frozen=True)
class Alibi:
    """scale_log2 * s - log2(e) * slope * |row - key|, where a row stands at the key of its diagonal.

    Under a causal mask the term is + slope * key, which gives the same P but shifts each row's LSE.
    """

    problem: Problem
    fuses_score: bool  # otherwise the slope's product is the fused one

    def __call__(self, tiles: Tiles, s: Tile, at: Batch, scale_log2: np.ndarray) -> Tile:
        """See `Transform`."""
        terms = [self._term(tiles, at.heads.sequence, rect) for rect in at]
        arguments = [(scale, *term, self.fuses_score) for scale, term in zip(scale_log2, terms, strict=True)]
        return tiles.ops.each(elementwise.add_alibi, s, arguments, "ALiBi")

    def _term(self, tiles: Tiles, sequence: Sequence, rect: Rect) -> tuple[np.float32, int, int, int]:
        """The slope in base 2, the first row's position, the step from row to row, and the first key's position."""
        slopes = tiles.memory["alibi_slopes"].array
        slope = np.float32(float(slopes[rect.work.batch % len(slopes), rect.work.head]) * LOG2E_64)
        if self.problem.causal:
            return slope, 0, 0, rect.k_start
        shift = 0 if self.problem.mask == "top_left" else sequence.seqlen_k - sequence.seqlen_q
        return -slope, rect.q_start + max(shift, 0), 1, rect.k_start + max(-shift, 0)


@dataclass(frozen=True)
class SoftCap:
    """cap * tanh(scale * s / cap)."""

    cap: np.float32

    def __call__(self, tiles: Tiles, s: Tile, at: Batch, scale_log2: np.ndarray) -> Tile:
        """See `Transform`."""
        return tiles.ops.soft_cap(s, scale_log2, self.cap)


def keep_rate(problem: Problem) -> np.float32:
    """The share of P that dropout keeps."""
    return np.float32(1 - problem.dropout_p)


def keep_gain(problem: Problem) -> np.float32:
    """What the kept elements are scaled by."""
    return np.float32(1 / float(keep_rate(problem)))


@dataclass(frozen=True)
class Dropout:
    """Dropout by one Philox byte for each score. Both passes draw the same bytes."""

    problem: Problem

    def __call__(self, tiles: Tiles, p: Tile, at: Batch) -> Tile:
        """The forward's P, dropped and scaled."""
        arguments = [(self._bytes(rect).reshape(-1), self._threshold, keep_gain(self.problem)) for rect in at]
        return tiles.ops.each(elementwise.drop, p.reshape(len(p), -1), arguments, "dropout").reshape(p.shape)

    def score_gradient(self, tiles: Tiles, p: Tile, dp: Tile, d: Statistics, at: Batch) -> Tile:
        """The backward's dS. `p` loses its dropped elements, and neither is scaled."""
        ops = tiles.ops
        weights = ops.numpy(p)
        rows = zip(weights, ops.numpy(d), at, strict=True)
        arguments = [(own, own_d, self._bytes(rect), self._threshold) for own, own_d, rect in rows]
        ds = ops.each(elementwise.dropped_score_gradient, dp, arguments, "dropout")
        p[...] = ops.array(weights)
        return ds

    @property
    def _threshold(self) -> np.uint8:
        return np.uint8(keep_threshold(self.problem.dropout_p))

    def _bytes(self, rect: Rect) -> np.ndarray:
        """[keys, rows]"""
        problem = self.problem
        stream = problem.dropout_seed, problem.dropout_offset, rect.work.batch * problem.heads + rect.work.head
        return dropout_bytes(*stream, rect.q_start, rect.height, rect.k_start, rect.width).reshape(rect.width, -1)
