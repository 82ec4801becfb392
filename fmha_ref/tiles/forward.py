"""The forward pass. A workgroup owns a tile of query rows, and walks the keys with an online softmax.

For each tile of keys it computes S = Q K^T, raises each row's running maximum m, forms P = exp(S - m), and adds P V to
O and the row sums of P to l. O and l were relative to the old maximum, so both are first multiplied by
alpha = exp(m_old - m). At the end O is divided by l, and LSE = m + log l.

Tiles are held transposed, with the query rows last: `s` is K Q^T and `o` is V^T P. `.mT` transposes one. Their
first axis has an entry for each workgroup in `work`; it is not the problem's batch. Walks differ in length, so a step
takes the `entries` that have not finished. `tiles` is the kernel's access to
memory, `ops` its instructions, and `tiles.show` only hands an intermediate to `trace`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.tiles.access import Tiles
from fmha_ref.tiles.batch import Batch, key_steps
from fmha_ref.tiles.memory import AttentionMemory
from fmha_ref.tiles.pipeline import Pipeline
from fmha_ref.tiles.softmax import CastNarrowP, CastP, Epilogue, OnlineSoftmax, Scalars, SoftmaxState
from fmha_ref.tiles.work import WorkRow


class Combine(NamedTuple):
    """The second launch of a split-KV forward. The first stored an O and an LSE for each run of keys."""

    rows: int  # the query rows of one workgroup
    splits: int
    merge: Callable[..., tuple[np.ndarray, np.ndarray]]  # to O and LSE, from O and `statistics` as [split, row, ...]
    columns: int | None = None  # those of O in one workgroup, if several share a row. Each of them merges the LSE.
    column_tiles: int = 1
    o_padding_splits: int = 0  # It loads whole tiles of splits, so also this many that do not exist.
    lse_padding_splits: int = 0
    statistics: tuple[str, ...] = ("lse_acc",)  # A kernel that also has `l_acc` stores its maximum in place of LSE.


class Waves(NamedTuple):
    """For a kernel whose waves differ in their order of operations. Each wave's rows are then walked apart."""

    rows: int  # the query rows of one wave
    variants: int  # wave n is like wave n + variants
    kernel_of: Callable[["Forward", int], "Forward"]  # from the kernel and a wave's index in its workgroup


@dataclass(frozen=True, kw_only=True)
class Forward(Pipeline):
    """A forward kernel: the parts that `attend` calls. `Pipeline` has the tile, `gemm_qk`, `score` and `dropout`."""

    scalars: Scalars
    # Updates `scalars` with the descales and the sink logit that a workgroup reads from memory.
    read_scalars: Callable[[Scalars, AttentionMemory, WorkRow], Scalars] | None = None
    softmax: OnlineSoftmax
    cast_p: CastP | CastNarrowP
    gemm_pv: Gemm
    epilogue: Epilogue
    o_cast: Cast
    combine: Combine | None = None
    waves: Waves | None = None

    def scalars_of(self, memory: AttentionMemory, work: WorkRow) -> Scalars:
        """What one workgroup starts from."""
        return self.read_scalars(self.scalars, memory, work) if self.read_scalars else self.scalars


def attend(kernel: Forward, work: Batch, tiles: Tiles) -> None:
    """The launch `forward`: O and LSE of the query rows in `work`."""
    ops = tiles.ops
    scalars = [kernel.scalars_of(tiles.memory, rect.work) for rect in work]
    scale_log2 = np.array([each.scale_log2 for each in scalars])
    softmax = SoftmaxState(kernel.softmax, tiles, work, scalars, kernel.score.remaining_scale(scale_log2))
    q = tiles.load("q", work)
    o = ops.zeros(len(work), kernel.tile.hdim_v, work.first.height)

    steps = list(key_steps(work, kernel.tile.block_n))
    for keys, k, v in zip(steps, tiles.along("k", steps), tiles.along("v", steps), strict=True):
        going = keys.entries
        s = ops.gemm(kernel.gemm_qk, k, q[going].mT, kernel.score.start(tiles, keys))
        s = kernel.score(tiles, s, keys, scale_log2[going])  # a bias, ALiBi or a soft cap, and then the mask
        tiles.show(keys, s=s.mT)
        p = softmax.update(s, keys)
        tiles.show(keys, p=p.mT)
        if kernel.dropout:
            p = kernel.dropout(tiles, p, keys)
        p, p_scales = kernel.cast_p(tiles, p, keys)
        softmax.rescale(o[going], keys)
        ops.gemm(kernel.gemm_pv, v.mT, p, o[going], p_scales)
        if tiles.tracing:
            state = softmax.max[going]
            tiles.show(keys, p_cast=p.mT, p_scale=None if p_scales is None else p_scales.mT)
            tiles.show(keys, m=state.m, alpha=state.alpha, l=softmax.sums[going].mT, o_acc=o[going].mT)

    o, lse = kernel.epilogue(ops, o, softmax, scalars)
    if kernel.combine:
        sums = {"l_acc": softmax.totals()[1]} if "l_acc" in kernel.combine.statistics else {}
        tiles.store(work, o_acc=ops.numpy(o), lse_acc=lse, **sums)
    else:
        tiles.store(work, o=ops.encode(kernel.o_cast, o), lse=kernel.float_cast.encode(lse))


def combine_splits(kernel: Forward, combine: Combine, work: Batch, tiles: Tiles) -> None:
    """The launch `combine`: O is the sum of the splits' O, each weighted by its LSE."""
    splits = range(combine.splits)
    o_splits = np.stack([tiles.read("o_acc", work, split) for split in splits])
    statistics = (np.stack([tiles.read(name, work, split).ravel() for split in splits]) for name in combine.statistics)
    o, lse = combine.merge(o_splits.reshape(len(splits), -1, o_splits.shape[-1]), *statistics)
    tiles.store(
        work,
        o=kernel.o_cast.encode(o).reshape(o_splits.shape[1:]),
        lse=kernel.float_cast.encode(lse).reshape(o_splits.shape[1:-1]),
    )
