"""The four ways in which the key tiles' shares of dQ = dS K come together."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.problem.problem import Sequence
from fmha_ref.tiles import elementwise
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch
from fmha_ref.tiles.ops import Tile
from fmha_ref.tiles.sums import flushed
from fmha_ref.tiles.work import Schedule


@dataclass(frozen=True, kw_only=True)
class _Dq:
    """Where the softmax scale is applied, and the last cast."""

    cast: Cast
    partial_scale: np.float32 | None = None  # applied to each key tile's share
    final_scale: np.float32 | None = None  # applied to the sum

    @property
    def scale(self) -> float:
        """The whole factor of dS K in dQ."""
        return math.prod(float(each) for each in (self.partial_scale, self.final_scale) if each is not None)

    def finish(self, total: np.ndarray, ftz: np.float32) -> np.ndarray:
        """From the float32 sum over key tiles to dQ. It never decreases where the scale is positive."""
        if self.final_scale is not None:
            total = np.add(total, np.float32(0), order="C")
            elementwise.scale(total.reshape(-1), self.final_scale, ftz)
        return self.cast.encode(total)


@dataclass(frozen=True, kw_only=True)
class _SummedInMemory(_Dq):
    """Each workgroup writes its share to memory."""

    add: AtomicAdd | None  # with None a share is stored, not added
    # The query rows of one workgroup of `convert_dq`. With None there is no dq_acc, and the shares go straight into dq.
    convert_rows: int | None

    @property
    def target(self) -> str:
        """The tensor that the main launch writes."""
        return "dq_acc" if self.convert_rows else "dq"

    def store(self, tiles: Tiles, at: Batch, dq: Tile) -> None:
        """Write each workgroup's share, scaled, and in the type of the tensor that takes it."""
        dq = tiles.ops.scale(dq, self.partial_scale)
        tiles.show(at, dq_partial=dq)
        if tiles.memory[self.target].dtype != np.float32:
            dq = tiles.ops.narrow(self.cast, dq)
        tiles.add(at, self.target, dq, self.add)


@dataclass(frozen=True, kw_only=True)
class AtomicDq(_SummedInMemory):
    """Every key tile adds its share atomically, in whatever order the GPU runs them."""

    add: AtomicAdd

    def total(self, tiles: Tiles, at: Batch, hdim: int) -> np.ndarray:
        """The sum of all shares, after the main launch."""
        return tiles.read("dq_acc", at)


@dataclass(frozen=True, kw_only=True)
class SplitDq(_SummedInMemory):
    """Deterministic: no two workgroups write the same split of dq_acc, and a last launch adds the splits in order.

    A workgroup that does several key tiles needs an `add`.
    """

    splits: Callable[[Sequence, int], int]  # how many a head uses
    least_splits: int = 0  # the last launch adds this many even if the head has fewer

    def total(self, tiles: Tiles, at: Batch, hdim: int) -> np.ndarray:
        """The sum of all shares, after the main launch."""
        count = max(self.splits(*at.heads.members[0]), self.least_splits)
        splits = (tiles.read("dq_acc", at, split) for split in range(count))
        return self.sum_splits(splits, (len(at), at.first.height, hdim), tiles.ops.ftz)

    def sum_splits(self, splits: Iterable[np.ndarray], shape: tuple[int, ...], ftz: np.float32) -> np.ndarray:
        """From +0, in ascending order."""
        total = np.zeros(shape, np.float32)
        for split in splits:
            total += flushed(split, ftz)
            total = flushed(total, ftz)
        return total


@dataclass(frozen=True, kw_only=True)
class ChainedDq(_Dq):
    """One workgroup takes every key tile of a head, so dQ stays in its registers and needs no workspace."""

    target = "dq"

    def store(self, tiles: Tiles, at: Batch, dq: Tile) -> None:
        """Store the finished rows of dQ."""
        tiles.store(at, dq=self.finish(tiles.ops.numpy(dq), tiles.ops.ftz))


@dataclass(frozen=True, kw_only=True)
class WalkedDq(ChainedDq):
    """dQ has workgroups of its own. Each owns a tile of query rows, walks the keys, and computes P and dS again."""

    schedule: Schedule
    masked_first: bool = False  # a walk takes the keys from `first_key` on before the others
