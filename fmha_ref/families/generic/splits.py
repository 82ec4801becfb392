"""Key splits of a described forward: which keys each takes, and the launch that merges them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from fmha_ref.arith.arrays import fma_array
from fmha_ref.atomics.layout import Role
from fmha_ref.families.generic.epilogue import empty_lse_of, reciprocal_of
from fmha_ref.families.generic.orders import SumOrder
from fmha_ref.families.generic.steps import GUARDS, Function, Steps
from fmha_ref.problem.errors import NotModelled
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import ceil_div, round_up
from fmha_ref.tiles.elementwise import LN2, LOG2E, ONE
from fmha_ref.tiles.forward import Combine, Forward
from fmha_ref.tiles.host import layout_of
from fmha_ref.tiles.sums import Tree
from fmha_ref.tiles.work import Work

Merge = Callable[..., tuple[np.ndarray, np.ndarray]]
_COMBINE_ROWS = 16


def with_splits(steps: Steps, kernel: Forward) -> Forward:
    """Each split takes as many of the sequence's keys. Its tiles begin at its first key."""
    splits = steps.splits
    split_keys = steps.choices["split_keys"]
    block_n = kernel.tile.block_n

    def schedule(sequence: Sequence, head: int) -> Work:
        work = kernel.schedule(sequence, head)
        block, split = np.divmod(np.arange(len(work) * splits), splits)
        work = work.take(block)
        keys = int(split_keys) if split_keys.isdigit() else ceil_div(sequence.seqlen_k, splits)
        if split_keys == "tiles":
            keys = round_up(keys, block_n)
        k_start = np.maximum(work.k_start, split * keys)
        split_end = np.minimum(work.k_end, np.minimum((split + 1) * keys, sequence.seqlen_k))
        k_end = k_start + round_up(np.maximum(split_end - k_start, 0), block_n)
        return work.with_columns(k_start=k_start, k_end=k_end, split=split, split_end=(split + 1) * keys)

    statistics = ("lse_acc", "l_acc") if steps.stores_sums else ("lse_acc",)
    workspaces = tuple(
        layout_of(steps.problem, name, np.float32, Role.OUTPUT, splits=splits, scratch=True)
        for name in ("o_acc", *statistics)
    )
    merge = _merge_by_sums(steps) if steps.stores_sums else _merge_by_lse(steps)
    return replace(
        kernel,
        schedule=schedule,
        layouts=kernel.layouts + workspaces,
        guards={"forward": GUARDS, "combine": GUARDS},
        combine=Combine(_COMBINE_ROWS, splits, merge, statistics=statistics),
    )


def _stored_o(steps: Steps) -> Function:
    """A split's O as the merge reads it."""
    return steps.cast("out_cast", steps.o_format).round if steps.choices["split_o"] == "cast" else np.asarray


def _merge_by_lse(steps: Steps) -> Merge:
    """Each split has a normalised O and an LSE, so the merge is a softmax over the splits."""
    choices = steps.choices
    power = steps.power(base_e=not steps.lse_in_base_2)
    logarithm, factor = steps.logarithm(base_e=not steps.lse_in_base_2)
    relative_to = choices["merge"]
    fused = choices["merge_fma"]
    stored = _stored_o(steps)
    divides = choices["divide"] == "exact"
    reciprocal = reciprocal_of(steps)
    empty_lse = np.float32(empty_lse_of(steps))

    def added(o: np.ndarray, alpha: np.ndarray, part: np.ndarray, weight: np.ndarray) -> np.ndarray:
        if fused == "part":
            return fma_array(weight, part, o * alpha)
        total = fma_array(o, alpha, weight * part) if fused != "none" else o * alpha + weight * part
        if fused == "even_columns":  # The compiler has packed one column's fma with that of l.
            total[:, 1::2] = o[:, 1::2] * alpha + weight * part[:, 1::2]
        return total

    def merge(parts: np.ndarray, part_lse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        parts = stored(parts)
        part_lse = part_lse[..., None]
        m = np.fmax.reduce(part_lse) if relative_to == "max" else np.full_like(part_lse[0], -np.inf)
        total = np.zeros_like(m)
        o = np.zeros_like(parts[0])
        for part, lse in zip(parts, part_lse, strict=True):
            new_m = np.fmax(m, lse)
            offset = np.where(new_m == -np.inf, np.float32(0), new_m)
            alpha = power(m - offset)
            weight = power(lse - offset)
            o = added(o, alpha, part, weight)
            total = total * alpha + weight if fused == "none" else fma_array(total, alpha, weight)
            m = new_m
        is_empty = total == 0
        total = np.where(is_empty, ONE, total)
        merged = np.where(is_empty, np.float32(0), m + logarithm(total) * factor)
        if relative_to == "lse":  # a second walk, whose weights need no division
            o = np.zeros_like(o)
            for part, lse in zip(parts, part_lse, strict=True):
                o = added(o, np.ones_like(m), part, power(lse - merged))
        else:
            o = o / total if divides else o * reciprocal(total)
        return o, np.where(is_empty, empty_lse, merged)[:, 0]

    return merge


def _merge_by_sums(steps: Steps) -> Merge:
    """Each split has its own m and l. Its weight is exp(m - the largest m), and all splits are summed at once."""
    choices = steps.choices
    is_divided = choices["merge"] == "shares"
    if choices["split_o"] == "cast" and not is_divided:  # It could overflow.
        raise NotModelled("merge=undivided is modelled with split_o=float32 only")
    power = steps.power(steps.in_base_e)
    logarithm, factor = steps.logarithm(steps.in_base_e)
    to_base = ONE if steps.lse_in_base_2 != steps.in_base_e else LOG2E if steps.in_base_e else LN2
    stored = _stored_o(steps)
    divides = choices["divide"] == "exact"
    reciprocal = reciprocal_of(steps)
    empty_lse = np.float32(empty_lse_of(steps))
    padded = 1 << (steps.splits - 1).bit_length()  # as Triton pads a block
    o_tree = _tree(choices["merge_o_sum"], padded)
    l_tree = _tree(choices["merge_l_sum"], padded)
    o_fused = choices["merge_fma"]
    l_fused = choices["merge_l_fma"]
    if o_fused == "even_columns":
        raise NotModelled(f"merge_fma=even_columns is not modelled with merge={choices['merge']}")
    if l_fused.isdigit() and is_divided:
        raise NotModelled(f"merge_l_fma={l_fused} needs merge=undivided")

    def pad(x: np.ndarray) -> np.ndarray:
        return np.concatenate([x, np.zeros((padded - len(x), *x.shape[1:]), x.dtype)])

    def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return a / b if divides else a * reciprocal(b)

    def sum_of_l(weights: np.ndarray, sums: np.ndarray) -> np.ndarray:
        if not l_fused.isdigit():
            return _weighted_sum(l_tree, weights, sums, l_fused)
        # In a butterfly each lane fuses its own product, so the lanes of different columns end with different sums.
        is_odd_run = np.arange(steps.problem.hdim_v) // int(l_fused) % 2 == 1
        return np.where(is_odd_run, *(_weighted_sum(l_tree, weights, sums, fused) for fused in ("part", "sum")))

    def merge(parts: np.ndarray, maxima: np.ndarray, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        m = np.fmax.reduce(maxima)
        weights = pad(power(maxima - np.where(m == -np.inf, np.float32(0), m)))[..., None]
        sums = pad(sums)[..., None]
        total = sum_of_l(weights, sums)
        is_empty = total[:, 0] == 0
        total = np.where(total == 0, ONE, total)
        if is_divided:
            o = _weighted_sum(o_tree, divide(weights * sums, total), pad(stored(parts)), o_fused)
        else:
            o = divide(_weighted_sum(o_tree, weights, pad(parts), o_fused), total)
        lse = (m + logarithm(np.ascontiguousarray(total[:, 0])) * factor) * to_base
        return o, np.where(is_empty, empty_lse, lse)

    return merge


@cache
def _tree(text: str, splits: int) -> Tree:
    return SumOrder.parse("a merge's sum", text).tree(splits)


def _weighted_sum(tree: Tree, weights: np.ndarray, terms: np.ndarray, fused: str) -> np.ndarray:
    """An add fuses a product that it takes. Of two, that is the later (`part`) or the earlier (`sum`)."""

    def rounded(x: int | np.ndarray) -> np.ndarray:
        return weights[x] * terms[x] if isinstance(x, int) else x

    def add(a: int | np.ndarray, b: int | np.ndarray) -> int | np.ndarray:
        for product, other in {"part": [(b, a), (a, b)], "sum": [(a, b), (b, a)], "none": []}[fused]:
            if isinstance(product, int):
                return fma_array(weights[product], terms[product], rounded(other))
        return rounded(a) + rounded(b)

    def total(branch: Tree) -> int | np.ndarray:
        """A sum, or the number of a product that is not yet rounded."""
        return reduce(add, map(total, branch)) if isinstance(branch, tuple) else branch  # type: ignore[return-value]

    return rounded(total(tree))
