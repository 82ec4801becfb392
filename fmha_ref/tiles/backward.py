"""The backward pass, in up to three launches.

1. `dot_do_o`: D = the row sums of O * dO.
2. `dq_dk_dv`: a workgroup owns a tile of keys, and walks the query rows. It recomputes P from LSE, and forms
   dP = dO V^T and dS = P * (dP - D). It keeps dV += P^T dO and dK += dS^T Q in registers. Its dS K is only this key
   tile's share of dQ, and `dq.py` has the ways in which the shares come together.
3. `convert_dq`: dQ from the float32 sum of the shares.

Tiles of scores are held transposed, with the query rows last: `s` is K Q^T. `.mT` transposes one.
`work`, `tiles` and `ops` are as in `forward.py`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.atomics.adds import AtomicAdd
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch, query_steps
from fmha_ref.tiles.dq import AtomicDq, ChainedDq, SplitDq
from fmha_ref.tiles.ops import Loaded, Statistics, Tile
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.score import keep_gain, keep_rate
from fmha_ref.tiles.softmax import RecomputedSoftmax
from fmha_ref.tiles.sums import RowDot, flushed

IN_ORDER = ("masked", "rest")


class DotDoO(NamedTuple):
    """The launch that computes D."""

    rows: int  # the query rows of one workgroup
    row_dot: RowDot
    # From a head's sink logit, LSE and D to what each wave adds to the logit's gradient.
    sink_addends: Callable[[np.float32, np.ndarray, np.ndarray], np.ndarray] | None = None


class Dkv(NamedTuple):
    """The accumulators of a tile of keys."""

    dk: Tile
    dv: Tile


@dataclass(frozen=True)
class GemmDkv:
    """The products that sum over query rows: dV += P^T dO, and dK += dS^T Q."""

    gemm: Gemm
    block_m: int

    def __call__(self, tiles: Tiles, weights: Tile, operand: Loaded, acc: Tile, at: Batch) -> Tile:
        """acc += weights @ operand, with the query tiles of one step summed in the order of the walk."""
        descending = at.first.work.descending
        gemm = _last_tile_first(self.gemm, self.block_m, at.first.height) if descending else self.gemm
        return tiles.ops.gemm(gemm, weights, operand, acc)


@cache
def _last_tile_first(gemm: Gemm, block_m: int, rows: int) -> Gemm:
    """The same product over several query tiles, which sums the last tile first and each tile in its usual order."""
    period = gemm.order or (0,)
    order = []
    for tile in reversed(range(0, rows, block_m)):
        for first in range(tile, tile + block_m, len(period)):
            order += [first + row for row in period]
    return replace(gemm, order=tuple(order))


@dataclass(frozen=True, kw_only=True)
class Backward(Pipeline):
    """A backward kernel: the parts that its three launches call, in that order."""

    dot_do_o: DotDoO
    softmax: RecomputedSoftmax
    p_ds_cast: Cast
    gemm_dp: Gemm | None = None  # dO V^T, if that is not `gemm_qk`
    ds_scale: np.float32 | None = None  # applied to dS before its cast
    ds_takes_cast_p: bool = False  # P is rounded before dS is formed from it
    gemm_dq: Gemm
    gemm_dkv: GemmDkv
    dk_scale: np.float32
    dkv_cast: Cast
    dq: AtomicDq | SplitDq | ChainedDq
    ds_adds_zero: bool = False  # dS is an fma with +0, so an exact zero is never -0
    group_lanes: int = 1  # the host adds a GQA group's dK and dV in this many interleaved accumulators
    # Unless the host does that, one workgroup takes all the group's heads. It carries one pair of accumulators through
    # them, or adds each head's scaled result in float32.
    group_sum: Literal["host", "chain", "float32"] = "host"
    # With a `WalkedDq`: how its workgroups' record differs, and how either record differs in the steps that it masks.
    in_dq: Callable[["Backward"], "Backward"] = lambda kernel: kernel
    when_masked: Callable[["Backward"], "Backward"] = lambda kernel: kernel
    # The order of a walk over the query rows: its `masked_rows`, and the rest, or its plain tiles and its padded tail.
    row_runs: tuple[str, ...] = IN_ORDER

    @property
    def unordered_add(self) -> AtomicAdd | None:
        """The add by which key tiles reach dQ in no fixed order, if they do."""
        return self.dq.add if isinstance(self.dq, AtomicDq) else None

    def finish_dq(self, total: np.ndarray) -> np.ndarray:
        """From the float32 sum over key tiles to dQ."""
        return self.dq.finish(total, self.ftz)


def dot_do_o(kernel: Backward, work: Batch, tiles: Tiles) -> None:
    """The launch `dot_do_o`: D of whole heads, and the gradient of their sink logits."""
    memory = tiles.memory
    o = tiles.read("o", work)
    do = tiles.read("do", work)
    d = kernel.dot_do_o.row_dot(o, do, kernel.ftz)
    d = flushed(d * keep_rate(memory.problem), kernel.ftz)
    tiles.store(work, d=kernel.float_cast.encode(d))
    if kernel.dot_do_o.sink_addends:
        lse = tiles.read("lse", work)[..., 0]
        for n, rect in enumerate(work):
            # dsink is one float for each head, so an add to it cannot be out of bounds and needs no guard.
            # This launch runs on one thread, so the adds land in a fixed order.
            for addend in kernel.dot_do_o.sink_addends(memory["sink"].array[rect.work.head], lse[n], d[n]):
                memory["dsink"].array[rect.work.head] += addend


def dq_dk_dv(kernel: Backward, work: Batch, key_tiles: list[Batch], tiles: Tiles, *, wants_dkv: bool) -> None:
    """The main launch. `work` has each workgroup's query rows, and `key_tiles` the tiles of keys that they take.

    That is one tile, unless dQ is a `ChainedDq`. Without `wants_dkv` it computes only dQ.
    """
    dq = tiles.ops.zeros(len(work), len(work.rows), kernel.tile.hdim_q)
    for keys in key_tiles:
        dkv = _zero_dkv(kernel, keys, tiles) if wants_dkv else None
        _walk_rows(kernel, keys, tiles, dq[:, keys.rows.start - work.rows.start :], dkv)
        if dkv:
            _store_dkv(kernel, keys, tiles, _scaled(kernel, keys, tiles, dkv))
    kernel.dq.store(tiles, work, dq)


Run = tuple[Backward, Batch]
"""A part of a walk, and the record by which the kernel computes it."""


def only_dq(kernel: Backward, work: Batch, runs: list[Run], tiles: Tiles) -> None:
    """A workgroup of a `WalkedDq`. Each run is some keys of all its rows."""
    dq = tiles.ops.zeros(len(work), len(work.rows), kernel.tile.hdim_q)
    for own, keys in runs:
        _walk_rows(own, keys, tiles, dq, None)
    kernel.dq.store(tiles, work, dq)


def only_dkv(kernel: Backward, keys: Batch, heads: list[list[Run]], tiles: Tiles) -> None:
    """A workgroup that leaves dQ to others. For each query head that it takes, the runs are some rows of its keys."""

    def walked(runs: Iterable[Run]) -> Dkv:
        dkv = _zero_dkv(kernel, keys, tiles)
        for own, rows in runs:
            _walk_rows(own, rows, tiles, None, dkv)
        return _scaled(kernel, keys, tiles, dkv)

    if kernel.group_sum == "float32":
        total = reduce(lambda a, b: Dkv(a.dk + b.dk, a.dv + b.dv), map(walked, heads))
    else:
        total = walked(chain.from_iterable(heads))
    _store_dkv(kernel, keys, tiles, total)


def _walk_rows(kernel: Backward, keys: Batch, tiles: Tiles, dq: Tile | None, dkv: Dkv | None) -> None:
    """Add each tile of keys' share to `dq`, which starts at the first of their rows, and its gradients to `dkv`."""
    ops = tiles.ops
    k = tiles.load("k", keys)
    v = tiles.load("v", keys)
    top = keys.rows.start

    for rows in query_steps(keys, kernel.tile.block_m):
        going = rows.entries
        q = tiles.load("q", rows)
        do = tiles.load("do", rows)
        s = ops.gemm(kernel.gemm_qk, k[going], q.mT, kernel.score.start(tiles, rows))
        p = kernel.softmax(tiles, kernel.score, s, rows)
        dp = ops.gemm(kernel.gemm_dp or kernel.gemm_qk, v[going], do.mT)
        tiles.show(rows, p=p.mT, dp=dp.mT)
        if kernel.ds_takes_cast_p:
            p = ops.cast(kernel.p_ds_cast, p)
        ds = _score_gradient(kernel, tiles, p, dp, tiles.statistics("d", rows), rows)  # dropout also drops from `p`
        tiles.show(rows, ds=ds.mT)
        if dq is not None and "dbias" in tiles.memory:
            dbias = _times_keep_gain(kernel, tiles, ops.array(ops.numpy(ds).mT.copy()))
            tiles.store(rows, dbias=ops.encode(kernel.p_ds_cast, dbias))
        ds = ops.cast(kernel.p_ds_cast, ops.scale(ds, kernel.ds_scale))
        tiles.show(rows, ds_cast=ds.mT)
        if dq is not None:
            share = dq[going, rows.first.q_start - top : rows.first.q_end - top]
            ops.gemm(kernel.gemm_dq, ds.mT, k[going], share)  # dQ += dS K
        if dkv:
            p = ops.cast(kernel.p_ds_cast, p)
            tiles.show(rows, p_cast=p.mT)
            kernel.gemm_dkv(tiles, p, do, dkv.dv[going], rows)
            kernel.gemm_dkv(tiles, ds, q, dkv.dk[going], rows)


def _zero_dkv(kernel: Backward, keys: Batch, tiles: Tiles) -> Dkv:
    shape = len(keys), keys.first.width
    return Dkv(tiles.ops.zeros(*shape, kernel.tile.hdim_q), tiles.ops.zeros(*shape, kernel.tile.hdim_v))


def _scaled(kernel: Backward, keys: Batch, tiles: Tiles, dkv: Dkv) -> Dkv:
    tiles.show(keys, dk_acc=dkv.dk, dv_acc=dkv.dv)
    return Dkv(tiles.ops.scale(dkv.dk, kernel.dk_scale), _times_keep_gain(kernel, tiles, dkv.dv))


def _store_dkv(kernel: Backward, keys: Batch, tiles: Tiles, dkv: Dkv) -> None:
    tiles.store(keys, dk=tiles.ops.encode(kernel.dkv_cast, dkv.dk), dv=tiles.ops.encode(kernel.dkv_cast, dkv.dv))


def _score_gradient(kernel: Backward, tiles: Tiles, p: Tile, dp: Tile, d: Statistics, rows: Batch) -> Tile:
    """dS = P * (dP - D), in place of dP."""

    def product(p: Tile, dp: Tile) -> Tile:
        if kernel.dropout:
            return kernel.dropout.score_gradient(tiles, p, dp, d, rows)
        return tiles.ops.score_gradient(p, dp, d)

    if not kernel.ds_adds_zero:
        return product(p, dp)
    ones, copy = (tiles.ops.zeros(*p.shape) for _ in range(2))
    ones[:] = 1
    copy[:] = dp
    has_zero_factor = (p == 0) | (product(ones, copy) == 0)
    ds = product(p, dp)
    ds[has_zero_factor] += 0  # A product that only underflows keeps its sign.
    return ds


def _times_keep_gain(kernel: Backward, tiles: Tiles, gradient: Tile) -> Tile:
    """Apply dropout's 1 / (1 - p), which the backward leaves out of P. dK and dQ have it in their own scale."""
    return tiles.ops.scale(gradient, keep_gain(kernel.dropout.problem) if kernel.dropout else None)


def convert_dq(kernel: Backward, dq: AtomicDq | SplitDq, work: Batch, tiles: Tiles) -> None:
    """The launch `convert_dq`: dQ of whole heads, from dq_acc."""
    tiles.store(work, dq=kernel.finish_dq(dq.total(tiles, work, kernel.tile.hdim_q)))
