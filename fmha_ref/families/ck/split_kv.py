"""CK's split-KV forward: `qr` on each run of keys, then a kernel that weighs the splits by their LSE."""

from dataclasses import replace
from functools import partial

import numpy as np

from fmha_ref.arith.arrays import flush_array, fma_array
from fmha_ref.arith.scalar import SMALLEST_NORMAL
from fmha_ref.arith.special import SpecialFunctions
from fmha_ref.atomics.layout import Role
from fmha_ref.families.ck.build import Build
from fmha_ref.families.ck.device_math import expf, logf
from fmha_ref.families.ck.instances import ForwardInstance
from fmha_ref.families.ck.targets import wave_size
from fmha_ref.problem.problem import Problem, Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.host import HEADS_FIRST, layout_of
from fmha_ref.tiles.records import Combine, Forward, Stage
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.sums import add_tree, butterfly

LANES = 8  # of a row, in the sum of the splits' weights
WAVES = 4  # each takes every fourth split of O


def with_splits(kernel: Forward, build: Build, problem: Problem, instance: ForwardInstance) -> Forward:
    splits, guard = instance.splits, build.guard
    workspaces = tuple(
        layout_of(problem, name, np.float32, Role.OUTPUT, HEADS_FIRST, splits=splits, scratch=True)
        for name in ("o_acc", "lse_acc")
    )
    results = {"o": guard(instance.spad, instance.dvpad), "lse": guard(instance.spad)}
    results |= {f"{name}_acc": each for name, each in results.items()}
    loads = {name: replace(kernel.main.guards[name], rows=False) for name in ("q", "k", "bias")}
    combine = Stage("combine", results, wave_size(instance.table) // LANES)
    return replace(
        kernel,
        layouts=kernel.layouts + workspaces,
        main=Stage("forward", {**kernel.main.guards, **loads, **results}),
        schedule=lambda sequence, head: _cut(kernel.schedule(sequence, head), sequence, splits, kernel.tile.keys),
        combine=Combine(combine, splits, partial(_merge, kernel.functions)),
    )


def _cut(work: Work, sequence: Sequence, splits: int, tile_keys: int) -> Work:
    """Each block of rows once for every split. A split's tiles start at its own first key, aligned or not."""
    whole = Work(*(field.repeat(splits) for field in work.table()))
    split, width = np.arange(len(whole.x)) % splits, max(ceil_div(sequence.seqlen_k, splits), 1)
    left = np.maximum(whole.left, split * width)
    stop = np.minimum(whole.right, np.minimum((split + 1) * width, sequence.seqlen_k))
    right = left + round_up(np.maximum(stop - left, 0), tile_keys)
    busy = right > left
    second = busy & np.roll(busy, 1) & (split > 0)  # every other split counts the sink logit, an empty one too
    return whole._replace(x=whole.x * splits + split, left=left, right=right, split=split, stop=stop, second=second)


def _merge(functions: SpecialFunctions, o: np.ndarray, lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    def weights(against: np.ndarray) -> np.ndarray:
        return np.where(against == -np.inf, np.float32(0), expf(functions, flush_array(lse - against)))

    each = max(1 << (len(lse) - 1).bit_length(), LANES) // LANES  # the count is padded to a power of two
    maximum, terms = np.fmax.reduce(lse, initial=-np.inf), np.zeros((LANES * each, lse.shape[1]), np.float32)
    terms[: len(lse)] = weights(maximum)
    lanes = [tuple(range(lane * each, (lane + 1) * each)) for lane in range(LANES)]
    total = add_tree(butterfly(lanes), terms, SMALLEST_NORMAL)
    merged = np.where(total == 0, np.float32(-np.inf), flush_array(logf(functions, total) + maximum))

    sums = np.zeros((1 + WAVES, *o.shape[1:]), np.float32)  # the first is the +0 that the last sum starts from
    for split, weight in enumerate(weights(merged)):
        wave = 1 + split % WAVES
        sums[wave] = flush_array(fma_array(weight[:, None], o[split], sums[wave]))
    return add_tree(tuple(range(len(sums))), sums, SMALLEST_NORMAL), merged
