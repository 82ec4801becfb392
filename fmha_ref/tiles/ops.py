"""The arithmetic on whole tiles. The pipelines compute on a tile only through `Ops`, which numba provides.

`device_ops.py` has the same on a GPU.

Every tile has the batch as its first axis. A call overwrites the tile that it is given, or in `gemm` the
accumulator, and returns it.
"""

from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, field
from typing import ClassVar, TypeAlias, TypeVar, cast

import numpy as np

from fmha_ref.arith.casts import Cast, widen
from fmha_ref.arith.formats import E8M0
from fmha_ref.arith.matrix.gemm import Gemm, Left, empty_tile
from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.atomics.rectangles import Rectangles
from fmha_ref.atomics.space import Allocation
from fmha_ref.mx.p_cast import NarrowCast
from fmha_ref.tiles import elementwise
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE
from fmha_ref.tiles.mask import Window
from fmha_ref.tiles.sums import RowSum

OWN_STEP = "a step of this kernel's own"
T = TypeVar("T")
Tile: TypeAlias = np.ndarray
"""float32 values in registers. They may be on a GPU, so outside `Ops` use only what numpy and torch have alike."""
Statistics: TypeAlias = np.ndarray
"""float32 [batch, rows]: one number for each query row."""


@dataclass(slots=True)
class Loaded:
    """A tile that comes from memory. Entries that read the same rectangle share it, and what is made of it."""

    values: Tile  # the distinct rectangles
    scales: Tile | None  # in MX, their block scales
    index: np.ndarray  # for each entry, which of them it has
    forms: dict[Hashable, object] = field(default_factory=dict)  # what the steps have made of them
    transposed: bool = False

    @property
    def mT(self) -> "Loaded":
        """Each entry transposed, as numpy's `mT`."""
        return Loaded(self.values, self.scales, self.index, self.forms, not self.transposed)

    def __getitem__(self, entries: slice) -> "Loaded":
        return Loaded(self.values, self.scales, self.index[entries], self.forms, self.transposed)

    def form(self, make: Callable[[Tile, Tile | None], T]) -> T:
        """A function of the distinct rectangles and their scales, which is computed once."""
        key = make, self.transposed
        if key not in self.forms:
            values, scales = self.values, self.scales
            if self.transposed:
                values = values.mT
                scales = None if scales is None else scales.mT
            self.forms[key] = make(values, scales)
        return cast(T, self.forms[key])

    def __len__(self) -> int:
        return len(self.index)


@dataclass
class RunningMax:
    """What the online softmax keeps of each row's maximum, and the rule by which it updates that."""

    m: Statistics
    alpha: Statistics  # the last update's rescale factor
    skip_rescale: np.ndarray  # bool [batch, rows]: the rows that the last update left as they were
    rule: tuple[int, np.float32, bool]  # the form of alpha, the threshold for a skip, and whether -inf counts as 0

    def __getitem__(self, entries: slice) -> "RunningMax":
        return RunningMax(self.m[entries], self.alpha[entries], self.skip_rescale[entries], self.rule)


@dataclass(frozen=True)
class Ops:
    """A kernel's vector and matrix instructions, under its special functions and its denormal mode."""

    functions: SpecialFunctions
    ftz: np.float32

    takes_threads: ClassVar[bool] = True

    def running(self) -> AbstractContextManager[None]:
        """A block around each launch. After it, the host's memory has all its writes."""
        return nullcontext()

    def on_cpu(self, part: str | None = None) -> "Ops":
        """The same instructions on the CPU. If these are elsewhere, the result will say that `part` ran there."""
        return self

    def notes(self, direction: str) -> tuple[str, ...]:
        """For the user, after a pass: where it was computed, unless that is the CPU."""
        return ()

    def release(self, allocation: Allocation) -> None:
        """Called before the host itself writes to an allocation."""

    def step_size(self, threads: int) -> int:
        """How many scores should go through a step at once. More leave the cache, and fewer wait for the GIL."""
        return 2**17 if threads <= 4 else 2**18

    def array(self, values: np.ndarray) -> Tile:
        """An array of the host's, where tiles are."""
        return values

    def numpy(self, tile: Tile) -> np.ndarray:
        """The reverse."""
        return tile

    def zeros(self, batch: int, lines: int, columns: int) -> Tile:
        """An accumulator of +0."""
        tile = empty_tile(batch, lines, columns)
        tile[:] = 0
        return tile

    def gather(self, rectangles: Rectangles) -> Tile:
        """The rectangles' values."""
        return widened(rectangles.load())

    def write(self, rectangles: Rectangles, values: Tile, add: AtomicAdd | None) -> None:
        """Store values, or add them atomically."""
        rectangles.write(values, add)

    def gemm(
        self, gemm: Gemm, a: Tile | Loaded, b: Tile | Loaded, acc: Tile | None = None, b_scales: Tile | None = None
    ) -> Tile:
        """acc + a @ b on the matrix core. A loaded tile brings its own block scales."""
        left = a.form(gemm.left).take(a.index) if isinstance(a, Loaded) else gemm.left(a)
        if isinstance(a, Loaded) and _columns(b) % LANES and (group := _sharing(a.index)) > 1:
            return _folded_gemm(gemm, left, b, acc, b_scales, group)
        right = b.form(gemm.right).take(b.index) if isinstance(b, Loaded) else gemm.right(b, b_scales)
        if acc is None:
            return gemm.multiply(left, right)
        gemm.accumulate(acc, left, right)
        return acc

    def mask(self, s: Tile, window: Window, at: Batch) -> Tile:
        """-inf wherever the window hides the score, and at the keys of other splits."""
        for rect, heads in zip(at.rects, s.reshape(len(at.rects), len(at.heads), *s.shape[1:]), strict=True):
            window.hide(heads, rect.k_start, rect.q_start)
            if rect.work.split_start > rect.k_start:
                heads[:, : rect.work.split_start - rect.k_start] = -np.inf
            if rect.work.split_end < rect.k_end:
                heads[:, rect.work.split_end - rect.k_start :] = -np.inf
        return s

    def soft_cap(self, s: Tile, scale_log2: np.ndarray, cap: np.float32) -> Tile:
        """cap * tanh(scale * s / cap) in base 2, with tanh x = 1 - 2 / (e^2x + 1)."""
        for n in range(len(s)):
            elementwise.tanh_exponents(s[n].reshape(-1), scale_log2[n] * LN2 * (ONE / cap))
        flat = s.reshape(-1)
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
        order.update(sums, p, alpha, self.ftz)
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

    def encode(self, rule: Cast, x: Tile) -> np.ndarray:
        """The same in the narrow type, as an array of the host's."""
        return rule.encode(x)

    def narrow(self, rule: Cast, x: Tile) -> Tile:
        """The same where tiles are, for `write`."""
        return rule.encode(x)

    def cast_narrow(self, rule: NarrowCast, p: Tile, real_rows: np.ndarray) -> tuple[Tile, Tile | None, Tile]:
        """The elements of P, any scale bytes as [batch, blocks, rows], and the three numbers of `CastCounts`."""
        elements, scales, lost = zip(*map(rule, p, real_rows.tolist()), strict=True)
        counts = np.sum([astuple(each) for each in lost], axis=0)
        return np.stack(elements), None if scales[0] is None else np.stack(scales), counts

    def score_gradient(self, p: Tile, dp: Tile, d: Statistics) -> Tile:
        """dS = P * (dP - D)."""
        elementwise.score_gradient(dp, p, d, self.ftz)
        return dp

    def apply(self, function: Callable[[np.ndarray], np.ndarray], x: Tile, part: str) -> Tile:
        """A function that only the CPU has, of a whole tile. `part` names it for the user."""
        return function(x)

    def each(
        self,
        step: Callable[..., None],
        tile: Tile,
        arguments: Iterable[tuple[object, ...]],
        part: str = OWN_STEP,
    ) -> Tile:
        """A step of `elementwise` that only some problems have, with its further arguments for each entry."""
        for n, rest in enumerate(arguments):
            step(tile[n], *rest)
        return tile


def widened(raw: np.ndarray) -> np.ndarray:
    """Elements from memory as float32, or as bytes if they are block scales."""
    if raw.dtype == E8M0.dtype:
        return np.ascontiguousarray(raw).view(np.uint8)
    return raw if raw.dtype == np.float32 and raw.flags.owndata else widen(raw)


def _columns(b: Tile | Loaded) -> int:
    return b.values.shape[1 if b.transposed else 2] if isinstance(b, Loaded) else b.shape[2]


def _sharing(index: np.ndarray) -> int:
    """The length of runs of entries, all equally long, that each have one rectangle. Grouped heads give such runs."""
    if len(index) < 2 or index[0] != index[1]:
        return 1
    return int(np.gcd.reduce(np.flatnonzero(np.diff(index, append=-1)) + 1))


def _folded_gemm(gemm: Gemm, left: Left, b: Tile | Loaded, acc: Tile | None, b_scales: Tile | None, group: int) -> Tile:
    """A product in which runs of entries share the left side. Their few columns then lie side by side in the lanes."""

    def folded(x: Tile) -> Tile:
        return x.reshape(-1, group, *x.shape[1:]).swapaxes(1, 2).reshape(len(x) // group, x.shape[1], -1)

    if isinstance(b, Loaded):
        index = b.index
        values, scales = b.form(_as_they_are)
        b, b_scales = values[index], None if scales is None else scales[index]
    left = left.take(np.arange(0, len(b), group))
    right = gemm.right(folded(b), None if b_scales is None else folded(b_scales))
    if acc is None:
        product = gemm.multiply(left, right)
        acc = empty_tile(len(b), product.shape[1], b.shape[2])
    else:
        product = folded(acc)
        gemm.accumulate(product, left, right)
    acc[...] = product.reshape(*product.shape[:2], group, -1).swapaxes(1, 2).reshape(acc.shape)
    return acc


def _as_they_are(values: Tile, scales: Tile | None) -> tuple[Tile, Tile | None]:
    return values, scales
