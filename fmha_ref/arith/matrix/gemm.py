"""Bit-exact GEMMs: pack each operand once, then multiply as often as needed, from any thread."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from math import lcm
from typing import Self

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import Format
from fmha_ref.arith.jit import jit
from fmha_ref.arith.matrix import driver, entries
from fmha_ref.arith.matrix.adders import ADDERS
from fmha_ref.arith.matrix.block import SCALE_BLOCK
from fmha_ref.arith.matrix.cores import MatrixCore
from fmha_ref.arith.matrix.isa import LANES
from fmha_ref.arith.matrix.packing import LEFT_STRIDE, RIGHT_STRIDE, ROWS
from fmha_ref.problem.errors import BadInput, NotModelled

_FLOAT32 = np.dtype(np.float32)
_UNIT_SCALE = 127


@jit
def empty_tile(batch: int, lines: int, columns: int) -> np.ndarray:
    """An uninitialised float32 array that starts on a cache line. Compiled, since every step asks for one."""
    size = batch * lines * columns
    spare = np.empty(size + 16, np.float32)
    start = np.int64(-spare.ctypes.data & 63) // 4
    return spare[start : start + size].reshape(batch, lines, columns)


@dataclass(slots=True, eq=False)
class _Packed:
    shape: tuple[int, ...]  # of a matrix, or of a batch of them
    packer: tuple[str, int, tuple[int, ...]]
    depth: int  # K, padded
    parts: entries.Parts
    index: np.ndarray  # for each entry of the batch, which of the packed matrices it is

    def take(self, index: np.ndarray) -> Self:
        """A batch of some of these matrices, which may repeat. Nothing is copied."""
        return type(self)((len(index), *self.shape[-2:]), self.packer, self.depth, self.parts, self.index[index])


class Left(_Packed):
    """a[M, K], packed. It serves every Gemm with the same core, step and order."""


class Right(_Packed):
    """b[K, N], packed. It serves every Gemm with the same core, step and order."""


@lru_cache(maxsize=256)
def _places(order: tuple[int, ...], step: int, depth: int) -> tuple[np.ndarray, int]:
    """Where each k is summed, for whole vectors of k; and K padded to whole periods and steps."""
    period = len(order) or 1
    padded = depth + -depth % lcm(period, step)
    places = np.arange(padded + -padded % LANES, dtype=np.int64)
    if order:
        places[:padded] = places[:padded].reshape(-1, period)[:, np.argsort(order)].reshape(-1)
    return places, padded


def _stored(x: np.ndarray) -> tuple[np.ndarray, bool]:
    """A C-contiguous batch that holds the matrices of x, and whether it holds them transposed."""
    if x.dtype != _FLOAT32 or x.ndim not in (2, 3):
        raise BadInput(f"a GEMM operand must be a float32 matrix or a batch of them, not {x.dtype} of shape {x.shape}")
    x = x if x.ndim == 3 else x[None]
    transposed = x.strides[2] > x.strides[1] and not x.flags.c_contiguous
    stored = x.mT if transposed else x
    return stored if stored.flags.carray else np.array(stored, order="C"), transposed


def _scale_codes(shape: tuple[int, ...], padded: int, scales: np.ndarray | None, side: int) -> np.ndarray:
    """The scales of operands [..., K, lines], as [batch, blocks, whole vectors of lines]. Those not given are 1."""
    *batch, depth, lines = shape
    codes = np.full((*batch, -(-padded // SCALE_BLOCK), lines + -lines % LANES), _UNIT_SCALE, np.uint8)
    if scales is not None:
        given = codes[..., : -(-depth // SCALE_BLOCK), :lines]
        given = given if side else given.mT
        if scales.dtype != np.uint8 or scales.shape != given.shape:
            raise BadInput(f"scales must be uint8 of shape {given.shape}, not {scales.dtype} of shape {scales.shape}")
        given[...] = scales
    return codes if batch else codes[None]


@dataclass(frozen=True)
class Gemm:
    """c += a @ b as a chain of one core's steps. Operands are float32 arrays that hold values of their format.

    a, b and c are matrices, or batches of them along a first axis.

    `order` lists the logical k in the order in which they are summed, within one period; () is ascending. K is padded
    with +0 to whole periods and steps. `saturate` is CDNA3's and CDNA4's MODE.FP16_OVFL.
    """

    core: MatrixCore
    format: Format
    order: tuple[int, ...] = ()
    right_format: Format | None = None
    saturate: bool = False

    def __post_init__(self) -> None:
        for operand in self._formats:
            if operand.name not in self.core.formats:
                raise NotModelled(
                    f"the {self.core.name} matrix core takes {', '.join(self.core.formats)}, not {operand.name}"
                )
        if self.saturate and not self.core.can_saturate:
            raise NotModelled(f"MODE.FP16_OVFL is not modelled on the {self.core.name} matrix core")
        if sorted(self.order) != list(range(len(self.order))):
            raise BadInput(f"the order of k must be a permutation of 0 to {len(self.order) - 1}, not {self.order}")

    @cached_property
    def _formats(self) -> tuple[Format, Format]:
        return self.format, self.right_format or self.format

    @cached_property
    def step(self) -> int:
        """Products summed between two roundings to float32."""
        sub_byte = all(operand.bits < 8 for operand in self._formats)
        return self.core.sub_byte_step if sub_byte and self.core.sub_byte_step else self.core.step

    @cached_property
    def _packer(self) -> tuple[str, int, tuple[int, ...]]:
        """What decides the size and layout of a packed operand. Jitted code checks no bounds."""
        return self.core.name, self.step, self.order

    @cached_property
    def _places(self) -> Callable[[int], tuple[np.ndarray, int]]:
        """By K. A long order takes long to hash, and every step asks."""
        return lru_cache(maxsize=16)(partial(_places, self.order, self.step))

    @cached_property
    def _subnormals(self) -> list[np.ndarray]:
        return [np.array(ADDERS[self.core.name].subnormals(x.min_exponent), np.int64) for x in self._formats]

    @property
    def instruction(self) -> int:
        """The handle by which jitted code runs this core: see `entries.multiply_add`. It ignores `order`."""
        rules = (int(word) for rule in self._subnormals for word in rule)
        return entries.handle(self.core.name, self.step, driver.SATURATE if self.saturate else 0, *rules)

    def left(self, a: np.ndarray, scales: np.ndarray | None = None) -> Left:
        """Pack a[M, K], with e8m0 bytes [M, K / 32] in summed order."""
        return Left(a.shape, self._packer, *self._pack(a, scales, 0))

    def right(self, b: np.ndarray, scales: np.ndarray | None = None) -> Right:
        """Pack b[K, N], with e8m0 bytes [K / 32, N] in summed order."""
        return Right(b.shape, self._packer, *self._pack(b, scales, 1))

    def _pack(self, x: np.ndarray, scales: np.ndarray | None, side: int) -> tuple[int, entries.Parts, np.ndarray]:
        stored, transposed = _stored(x)
        lines, depth = x.shape[:-3:-1] if side else x.shape[-2:]
        places, padded = self._places(depth)
        stride = RIGHT_STRIDE if side else LEFT_STRIDE
        k_major = transposed != bool(side)
        words, summaries = entries.pack(stored, k_major, places, padded, stride, self._subnormals[side])
        if self.core.scaled:
            codes = _scale_codes((*x.shape[:-2], depth, lines), padded, scales, side)
        elif scales is None:
            codes = np.empty((len(stored), 0, 0), np.uint8)
        else:
            raise NotModelled(f"the {self.core.name} matrix core takes no block scales")
        return padded, (words, summaries, codes, self._formats[side].min_exponent), np.arange(len(stored))

    def multiply(self, left: Left, right: Right, out: np.ndarray | None = None, *, fast: bool = True) -> np.ndarray:
        """a @ b, from an accumulator of +0."""
        if out is None:
            out = empty_tile(len(left.index), left.shape[-2], right.shape[-1])
            out = out if len(left.shape) == 3 else out[0]
        self._run(out, left, right, driver.FROM_ZERO, fast)
        return out

    def accumulate(self, c: np.ndarray, left: Left, right: Right, *, fast: bool = True) -> None:
        """Continue the chain in c, in place. `fast=False` runs the core's definition alone."""
        self._run(c, left, right, 0, fast)

    def _run(self, c: np.ndarray, left: Left, right: Right, mode: int, fast: bool) -> None:
        *batch, rows, depth = left.shape
        columns = right.shape[-1]
        if right.shape != (*batch, depth, columns) or c.shape != (*batch, rows, columns) or c.dtype != _FLOAT32:
            raise BadInput(f"cannot add {left.shape} @ {right.shape} to {c.dtype} of shape {c.shape}")
        if not (type(left) is Left and type(right) is Right and left.packer == right.packer == self._packer):
            raise BadInput("the operands must come from `left` and `right` of a Gemm with this core and order")
        if not c.size:
            return
        whole = c = c if batch else c[None]
        if rows % ROWS or columns % LANES or not c[0].flags.carray:
            whole = np.zeros((len(c), rows + -rows % ROWS, columns + -columns % LANES), _FLOAT32)
            whole[:, :rows, :columns] = c
        mode |= (0 if fast else driver.DEFINITION_ONLY) | (driver.SATURATE if self.saturate else 0)
        place = whole.__array_interface__["data"][0], whole.strides[0], whole.shape[1:]
        run = entries.gemm(self.core.name, self.step)
        run(*place, left.parts, left.index, right.parts, right.index, left.depth, mode)
        if whole is not c:
            c[...] = whole[:, :rows, :columns]


@dataclass(frozen=True, kw_only=True)
class ScaledGemm(Gemm):
    """A product whose operand on one `side`, left or right, is first multiplied by a factor and rounded."""

    side: str
    factor: np.float32

    def scaled(self, x: np.ndarray) -> np.ndarray:
        """That operand as the product takes it."""
        return Cast(self.format).round(x * self.factor)

    def left(self, a: np.ndarray, scales: np.ndarray | None = None) -> Left:
        """See `Gemm`."""
        return super().left(self.scaled(a) if self.side == "left" else a, scales)

    def right(self, b: np.ndarray, scales: np.ndarray | None = None) -> Right:
        """See `Gemm`."""
        return super().right(self.scaled(b) if self.side == "right" else b, scales)
