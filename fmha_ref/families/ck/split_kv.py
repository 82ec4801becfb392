"""CK's split-KV forward: `qr` on each run of keys, then a kernel that weighs the splits by their LSE."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.ocml import expf, logf
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.layout import Role
from fmha_ref.families.ck.build import CkBuild
from fmha_ref.families.ck.forward_scalars import WITHOUT_SINK
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.ck.releases import CkRelease
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.forward import Combine, Forward
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.operand import as_int32, int32_strides
from fmha_ref.tiles.sums import add_tree, butterfly
from fmha_ref.tiles.tensors import Slice
from fmha_ref.tiles.work import Work

LANES = 8  # In the combine kernel, this many lanes share a row's sum of the splits' weights.
WAVES = 4  # Each of its waves takes every fourth split of O.
COLUMNS = 32  # the columns of O that one of its workgroups takes


def with_splits(kernel: Forward, build: CkBuild, problem: Problem, instance: ForwardInstance) -> Forward:
    """Turn the model of `qr` into one that writes each split to o_acc and lse_acc, and then combines them."""
    splits = instance.splits
    workspaces = tuple(
        layout_of(problem, name, np.float32, Role.OUTPUT, HEADS_FIRST, splits=splits, scratch=True)
        for name in ("o_acc", "lse_acc")
    )
    results = {"o": build.guard(instance.spad, instance.dvpad), "lse": build.guard(instance.spad)}
    stores = {f"{name}_acc": guard for name, guard in results.items()}
    # A split of padding has no rows, and always fails the test of its index.
    combine_loads = {
        name: build.loading(replace(guard, rows=True, spans_splits=True)) for name, guard in stores.items()
    }
    stores = {name: replace(guard, offset=_split_offset_in_int32) for name, guard in stores.items()}
    loads = {name: replace(kernel.guards["forward"][name], rows=False, needs_work=False) for name in ("q", "k", "bias")}
    combine = Combine(
        rows=build.gpu.wave_size // LANES,
        splits=splits,
        merge=partial(_merge, kernel.functions),
        columns=COLUMNS,
        column_tiles=ceil_div(problem.hdim_v, COLUMNS),
        o_padding_splits=round_up(splits, WAVES) - splits,
        lse_padding_splits=_padded_splits(splits) - splits,
    )

    def schedule(sequence: Sequence, head: int) -> Work:
        return _cut(kernel.schedule(sequence, head), sequence, instance)

    return replace(
        kernel,
        schedule=schedule,
        layouts=kernel.layouts + workspaces,
        guards={"forward": {**kernel.guards["forward"], **loads, **stores}, "combine": results | combine_loads},
        combine=combine,
    )


def _split_offset_in_int32(slice_: Slice, itemsize: int) -> int:
    """The forward multiplies a split by its stride in int32, and the other axes in 64 bits."""
    split, stride = slice_.terms["split"]
    return int32_strides(slice_, itemsize) + (as_int32(split * stride) - split * as_int32(stride)) * itemsize


def _padded_splits(splits: int) -> int:
    """The combine kernel is compiled for a power of two of splits, and for at least one in each lane."""
    return max(1 << (splits - 1).bit_length(), LANES)


def _cut(work: Work, sequence: Sequence, instance: ForwardInstance) -> Work:
    """Each block of rows once for every split.

    A split's tiles start at its own first key, aligned or not. With paged KV they are aligned, to lie in one page.
    """
    splits = instance.splits
    block, split = np.divmod(np.arange(len(work) * splits), splits)
    work = work.take(block)
    keys_a_split = max(ceil_div(sequence.seqlen_k, splits), 1)
    split_start = np.maximum(work.k_start, split * keys_a_split)
    split_end = np.minimum(work.k_end, np.minimum((split + 1) * keys_a_split, sequence.seqlen_k))
    k_start = split_start // instance.bn0 * instance.bn0 if instance.paged else split_start
    k_end = k_start + round_up(split_end - k_start, instance.bn0) * (split_end > split_start)
    has_sink = _splits_with_sink((k_end > k_start).reshape(-1, splits), instance.release).ravel()
    return work.with_columns(
        block=work.block * splits + split,
        k_start=k_start,
        k_end=k_end,
        split=split,
        split_start=split_start,
        split_end=split_end,
        variant=np.where(has_sink, 0, WITHOUT_SINK),
    )


def _splits_with_sink(has_keys: np.ndarray, release: CkRelease) -> np.ndarray:
    """Which splits count the sink logit, as [block of rows, split]. Exactly one in each block should."""
    first = np.arange(has_keys.shape[1]) == 0
    follows_keys = np.roll(has_keys, 1, axis=1) & ~first
    counted_if_empty = {"all": True, "first": first, "lone": first & ~has_keys.any(axis=1, keepdims=True)}
    return np.where(has_keys, ~follows_keys, counted_if_empty[release.empty_splits_with_sink])


def _merge(functions: SpecialFunctions, o: np.ndarray, lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The combine kernel: O and LSE, from those of the splits. Both arguments have the split as their first axis."""

    def weights(against: np.ndarray) -> np.ndarray:
        return np.where(against == -np.inf, np.float32(0), expf(functions, flush_array(lse - against)))

    per_lane = _padded_splits(len(lse)) // LANES
    maximum = np.fmax.reduce(lse, initial=-np.inf)
    terms = np.zeros((LANES * per_lane, lse.shape[1]), np.float32)
    terms[: len(lse)] = weights(maximum)
    lanes = [tuple(range(lane * per_lane, (lane + 1) * per_lane)) for lane in range(LANES)]
    total = add_tree(butterfly(lanes), terms, SMALLEST_NORMAL)
    merged = np.where(total == 0, np.float32(-np.inf), flush_array(logf(functions, total) + maximum))

    sums = np.zeros((1 + WAVES, *o.shape[1:]), np.float32)  # the first is the +0 that the last sum starts from
    for split, weight in enumerate(weights(merged)):
        wave = 1 + split % WAVES
        sums[wave] = flush_array(fma_array(weight[:, None], o[split], sums[wave]))
    return add_tree(tuple(range(len(sums))), sums, SMALLEST_NORMAL), merged
