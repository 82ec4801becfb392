"""The arithmetic on whole tiles. The pipelines compute on a tile only through `Ops`, which numba provides.

Every tile has the batch as its first axis. A call may overwrite the tile that it is given, so use what it returns.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.matrix.gemm import tile as aligned
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.tiles import elementwise
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE, Rescale
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.sums import RowSum, flushed
from fmha_ref.tiles.work import Batch

T = TypeVar("T")
Tile: TypeAlias = np.ndarray
"""float32 values in registers. Outside `Ops`, take only `.mT`, `len` and slices of one."""
Statistics: TypeAlias = np.ndarray
"""float32 [batch, rows]: one number for each query row."""


class Input:
    """One rectangle of a tensor in memory. Each form that the steps need it in is made once, and kept."""

    def __init__(self, read: Callable[[], tuple[np.ndarray, np.ndarray | None]]) -> None:
        self.read = read  # gives the values, and in MX their block scales
        self._forms: dict[Hashable, object] = {}

    def form(self, key: Hashable, make: Callable[[np.ndarray, np.ndarray | None], T]) -> T:
        """What `make` gives for the values and scales. `key` stands for `make`."""
        if key not in self._forms:
            self._forms[key] = make(*self.read())
        return cast(T, self._forms[key])


class Loaded(NamedTuple):
    """A tile that comes from memory, with an input for each entry of the batch."""

    inputs: list[Input]
    transposed: bool = False

    @property
    def mT(self) -> "Loaded":
        """Each entry transposed, as numpy's `mT`."""
        return Loaded(self.inputs, not self.transposed)


@dataclass
class RunningMax:
    """What the online softmax keeps of each row's maximum, and the rule by which it updates that."""

    m: Statistics
    alpha: Statistics  # the last update's rescale factor
    skip_rescale: np.ndarray  # bool [batch, rows]: the rows that the last update left as they were
    form: Rescale
    threshold: np.float32
    guarded: bool


@dataclass(frozen=True)
class Ops:
    """A kernel's vector and matrix instructions, under its special functions and its denormal mode."""

    functions: SpecialFunctions
    ftz: np.float32

    def zeros(self, batch: int, lines: int, columns: int) -> Tile:
        """An accumulator of +0."""
        tile = _empty(batch, lines, columns)
        tile[:] = 0
        return tile

    def gemm(
        self, gemm: Gemm, a: Tile | Loaded, b: Tile | Loaded, acc: Tile | None = None, b_scales: Tile | None = None
    ) -> Tile:
        """acc + a @ b on the matrix core. A loaded tile brings its own block scales."""
        lefts = _packed(gemm.left, a, None)
        rights = _packed(gemm.right, b, b_scales)
        out = _empty(len(lefts), lefts[0].shape[0], rights[0].shape[1]) if acc is None else acc
        for n, left in enumerate(lefts):
            if acc is None:
                gemm.multiply(left, rights[n], out[n])
            else:
                gemm.accumulate(out[n], left, rights[n])
        return out

    def statistics(self, column: Loaded, convert: Callable[[np.ndarray], np.ndarray] = np.asarray) -> Statistics:
        """A loaded LSE or D, flushed, and then converted."""

        def make(values: np.ndarray, scales: np.ndarray | None) -> np.ndarray:
            return convert(flushed(values[:, 0], self.ftz))

        return np.array([each.form(convert, make) for each in column.inputs])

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

    def update_max(self, s: Tile, scale_log2: np.ndarray, state: RunningMax) -> Statistics:
        """Take the scores into the running maximum, and return scale_log2 * m. `state.alpha` becomes an exponent."""
        offsets = np.empty_like(state.m)
        for n in range(len(s)):
            elementwise.update_max(
                s[n],
                state.m[n],
                offsets[n],
                state.alpha[n],
                state.skip_rescale[n],
                scale_log2[n],
                int(state.form),
                state.threshold,
                state.guarded,
                self.ftz,
            )
        return offsets

    def exponents(self, s: Tile, scale_log2: np.ndarray, offsets: Statistics, unfused: np.ndarray) -> Tile:
        """scale_log2 * s - offsets[row], as one fma except at the `unfused` keys."""
        for n in range(len(s)):
            elementwise.exponents(s[n], scale_log2[n], offsets[n], unfused, self.ftz)
        return s

    def exp2(self, x: Tile) -> Tile:
        """The GPU's exp2 of each element."""
        return self.functions.exp2(x, x)

    def row_sum(self, order: RowSum, sums: Tile, p: Tile, alpha: Statistics) -> Tile:
        """l = alpha * l + the sum of P over the keys, for each lane's l in `sums`."""
        for n in range(len(p)):
            order.update(sums[n], p[n], alpha[n], self.ftz)
        return sums

    def scale_rows(self, o: Tile, factors: Statistics, skipped: np.ndarray) -> Tile:
        """Each query row of [batch, columns, rows] times its factor, but for the `skipped` ones."""
        for n in range(len(o)):
            elementwise.scale_rows(o[n], factors[n], skipped[n], self.ftz)
        return o

    def scale(self, x: Tile, factor: np.float32 | None) -> Tile:
        """Each element of a contiguous tile times a constant. With None there is no multiply, and so no flush."""
        if factor is not None:
            elementwise.scale(x.reshape(-1), factor, self.ftz)
        return x

    def cast(self, cast: Cast, x: Tile) -> Tile:
        """Each element rounded to a narrower format, and still held as a float32."""
        return cast.round(x, x)

    def score_gradient(self, p: Tile, dp: Tile, d: Statistics) -> Tile:
        """dS = P * (dP - D)."""
        for n in range(len(p)):
            elementwise.score_gradient(dp[n], p[n], d[n], self.ftz)
        return dp

    def each(self, step: Callable[..., None], tile: Tile, arguments: Iterable[tuple[object, ...]]) -> Tile:
        """A step of `elementwise` that only some problems have, with its further arguments for each entry."""
        for n, rest in enumerate(arguments):
            step(tile[n], *rest)
        return tile


def _empty(batch: int, lines: int, columns: int) -> Tile:
    return aligned(batch * lines, columns).reshape(batch, lines, columns)


def _packed(pack: Callable[[np.ndarray, np.ndarray | None], T], x: Tile | Loaded, scales: Tile | None) -> list[T]:
    """Each entry as one side of a matrix product. What was loaded is packed once, however often it is used."""
    if not isinstance(x, Loaded):
        return [pack(x[n], None if scales is None else scales[n]) for n in range(len(x))]

    def pack_transposed(values: np.ndarray, own_scales: np.ndarray | None) -> T:
        return pack(values.T, None if own_scales is None else own_scales.T)

    make = pack_transposed if x.transposed else pack
    return [each.form((pack, x.transposed), make) for each in x.inputs]
