"""The arithmetic on whole tiles. The pipelines compute on a tile only through `Ops`, which numba provides.

Every tile has the batch as its first axis. A call overwrites the tile that it is given, or in `gemm` the
accumulator, and returns it.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import TypeAlias, TypeVar, cast

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.tiles import elementwise
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.sums import RowSum, flushed
from fmha_ref.tiles.work import Batch

T = TypeVar("T")
Tile: TypeAlias = np.ndarray
"""float32 values in registers. Outside `Ops`, take only `.mT`, the shape and slices of one."""
Statistics: TypeAlias = np.ndarray
"""float32 [batch, rows]: one number for each query row."""


@dataclass(slots=True)
class Input:
    """One rectangle of a tensor in memory."""

    read: Callable[[], tuple[np.ndarray, np.ndarray | None]]  # gives the values, and in MX their block scales
    forms: dict[Hashable, object]  # what the steps have made of it, so that each is made once


@dataclass(slots=True)
class Loaded:
    """A tile that comes from memory, with an input for each entry of the batch."""

    inputs: list[Input]
    transposed: bool = False

    @property
    def mT(self) -> "Loaded":
        """Each entry transposed, as numpy's `mT`."""
        return Loaded(self.inputs, not self.transposed)

    def packed(self, n: int, pack: Callable[[np.ndarray, np.ndarray | None], T]) -> T:
        """Entry n with its block scales, as one side of a matrix product."""
        forms = self.inputs[n].forms
        key = pack, self.transposed
        if key not in forms:
            values, scales = self.inputs[n].read()
            if self.transposed:
                values = values.T
                scales = None if scales is None else scales.T
            forms[key] = pack(values, scales)
        return cast(T, forms[key])

    def __len__(self) -> int:
        return len(self.inputs)


@dataclass
class RunningMax:
    """What the online softmax keeps of each row's maximum, and the rule by which it updates that."""

    m: Statistics
    alpha: Statistics  # the last update's rescale factor
    skip_rescale: np.ndarray  # bool [batch, rows]: the rows that the last update left as they were
    rule: tuple[int, np.float32, bool]  # the form of alpha, the threshold for a skip, and whether -inf counts as 0


@dataclass(frozen=True)
class Ops:
    """A kernel's vector and matrix instructions, under its special functions and its denormal mode."""

    functions: SpecialFunctions
    ftz: np.float32

    def zeros(self, batch: int, lines: int, columns: int) -> Tile:
        """An accumulator of +0."""
        tile = elementwise.empty_tile(batch, lines, columns)
        tile[:] = 0
        return tile

    def gemm(
        self, gemm: Gemm, a: Tile | Loaded, b: Tile | Loaded, acc: Tile | None = None, b_scales: Tile | None = None
    ) -> Tile:
        """acc + a @ b on the matrix core. A loaded tile brings its own block scales."""
        out = acc
        for n in range(len(a)):
            left = a.packed(n, gemm.left) if isinstance(a, Loaded) else gemm.left(a[n])
            if isinstance(b, Loaded):
                right = b.packed(n, gemm.right)
            else:
                right = gemm.right(b[n], None if b_scales is None else b_scales[n])
            if out is None:
                out = elementwise.empty_tile(len(a), left.shape[0], right.shape[1])
            if acc is None:
                gemm.multiply(left, right, out[n])
            else:
                gemm.accumulate(acc[n], left, right)
        return cast(Tile, out)

    def statistics(self, column: Loaded, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Statistics:
        """A loaded LSE or D, flushed, and then converted."""
        for each in column.inputs:
            if convert not in each.forms:
                values, _ = each.read()
                each.forms[convert] = convert(flushed(values[:, 0], self.ftz))
        return np.array([each.forms[convert] for each in column.inputs])

    def mask(self, s: Tile, windows: Iterable[Window], at: Batch) -> Tile:
        """-inf wherever an entry's window hides the score, and at the keys of later splits."""
        for n, window in enumerate(windows):
            rect = at[n]
            window.hide(s[n], rect.k_start, rect.q_start)
            if rect.work.split_end < rect.k_end:
                s[n, rect.work.split_end - rect.k_start :] = -np.inf
        return s

    def soft_cap(self, s: Tile, scale_log2: np.ndarray, cap: np.float32) -> Tile:
        """cap * tanh(scale * s / cap) in base 2, with tanh x = 1 - 2 / (e^2x + 1)."""
        for n in range(len(s)):
            flat = s[n].reshape(-1)
            elementwise.tanh_exponents(flat, scale_log2[n] * LN2 * (ONE / cap))
            self.functions.exp2(flat, flat)
            flat += ONE
            elementwise.scaled_tanh(self.functions.rcp(flat, flat), LOG2E * cap)
        return s

    def online_exponents(self, s: Tile, scale_log2: np.ndarray, unfused: np.ndarray, state: RunningMax) -> Tile:
        """As `exponents`, against the maximum that includes these scores. `state.alpha` becomes an exponent too."""
        elementwise.online_exponents(
            s, state.m, state.alpha, state.skip_rescale, scale_log2, unfused, *state.rule, self.ftz
        )
        return s

    def exponents(self, s: Tile, scale_log2: np.ndarray, offsets: Statistics, unfused: np.ndarray) -> Tile:
        """scale_log2 * s - offsets[row], as one fma except at the `unfused` keys."""
        elementwise.exponents(s, scale_log2, offsets, unfused, self.ftz)
        return s

    def exp2(self, x: Tile) -> Tile:
        """The GPU's exp2 of each element."""
        return self.functions.exp2(x, x)

    def row_sum(self, order: RowSum, sums: Tile, p: Tile, alpha: Statistics) -> Tile:
        """l = alpha * l + the sum of P over the keys, for each lane's l in `sums`."""
        for n in range(len(p)):
            order.update(sums[n], p[n], alpha[n], self.ftz)
        return sums

    def scale_rows(self, o: Tile, factors: Statistics, skipped: np.ndarray | None = None) -> Tile:
        """Each query row of [batch, columns, rows] times its factor, but for the `skipped` ones."""
        elementwise.scale_rows(o, factors, np.zeros(factors.shape, bool) if skipped is None else skipped, self.ftz)
        return o

    def scale(self, x: Tile, factor: np.float32 | None) -> Tile:
        """Each element of a contiguous tile times a constant. With None there is no multiply, and so no flush."""
        if factor is not None:
            elementwise.scale(x.reshape(-1), factor, self.ftz)
        return x

    def cast(self, rule: Cast, x: Tile) -> Tile:
        """Each element rounded to a narrower format, and still held as a float32."""
        return rule.round(x, x)

    def score_gradient(self, p: Tile, dp: Tile, d: Statistics) -> Tile:
        """dS = P * (dP - D)."""
        elementwise.score_gradient(dp, p, d, self.ftz)
        return dp

    def each(self, step: Callable[..., None], tile: Tile, arguments: Iterable[tuple[object, ...]]) -> Tile:
        """A step of `elementwise` that only some problems have, with its further arguments for each entry."""
        for n, rest in enumerate(arguments):
            step(tile[n], *rest)
        return tile
