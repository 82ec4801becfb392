"""The loops of `elementwise.py`, `sums.py` and `mx/p_cast.py`, as a GPU's lanes run them. `DeviceOps` launches these.

A function whose first argument is a `Place` is a whole kernel. The others are for `lanewise`.
"""

from collections.abc import Callable
from functools import reduce
from operator import add

import numpy as np
from numpy import float32, int32

from fmha_ref.arith import cast_lanes, exp2_lanes
from fmha_ref.arith.cast_lanes import TracedRule
from fmha_ref.arith.device.lanewise import element_of
from fmha_ref.arith.device.launch import Place
from fmha_ref.arith.device.source import Strided, divide, loop
from fmha_ref.arith.vector import Vec, flush_below, minimum, where
from fmha_ref.mx import p_lanes
from fmha_ref.tiles import lane_steps
from fmha_ref.tiles.sums import Carry, RowSum, Tree

_LOADS_AT_ONCE = 8  # of a lane that walks the keys


def masked(s: Vec, is_hidden: Vec) -> Vec:
    """-inf where the score is hidden."""
    return where(is_hidden != 0, -np.inf, s)


def exponent(s: Vec, scale_log2: Vec, offset: Vec, is_unfused: Vec, ftz: Vec) -> Vec:
    """See `elementwise.exponents`."""
    unfused = lane_steps.unfused_exponent(s, scale_log2, offset, ftz)
    return where(is_unfused != 0, unfused, lane_steps.fused_exponent(s, scale_log2, offset, ftz))


def flushed_sm90_exp2(x: Vec) -> Vec:
    """`ex2.approx.ftz.f32`."""
    return flush_below(exp2_lanes.sm90(x), 2.0**-126)


def scaled_unless(o: Vec, factor: Vec, is_skipped: Vec, ftz: Vec) -> Vec:
    """See `elementwise.scale_rows`."""
    return where(is_skipped != 0, o, lane_steps.scaled(o, factor, ftz))


def soft_capped(s: Vec, factor: Vec, cap_log2: Vec, exp2: Callable[[Vec], Vec], reciprocals: Strided) -> Vec:
    """See `Ops.soft_cap`. `reciprocals` has the CPU's rcp of every float32 from 1 up to 2."""
    x = exp2(lane_steps.tanh_exponent(s, factor)) + 1.0
    word = x.view(int32) & 0x7FFFFFFF
    octaves = minimum((word >> 23) - 127, 100)  # any smaller reciprocal is lost beside 1 too
    reciprocal = (reciprocals.base[word & 0x7FFFFF].view(int32) - (octaves << 23)).view(float32)
    return lane_steps.scaled_tanh(where(x != x, x, reciprocal), cap_log2)


def _row_of(place: Place, statistics: Strided) -> tuple[Vec, Vec]:
    """With a lane for each query row: its entry and its row."""
    entries, rows = statistics.shape
    return divide(place.among(entries * rows), rows)


def take_maximum(
    place: Place,
    s: Strided,
    scale_log2: Strided,
    results: tuple[Strided, Strided, Strided, Strided],
    rule: tuple[Vec, Vec, Vec],
    ftz: Vec,
) -> None:
    """The first part of `elementwise.online_exponents`. `results` are as `next_maximum` gives them, with m in place."""
    m = results[0]
    entry, row = _row_of(place, m)
    keys = s.shape[1]
    form, threshold, guarded_max = rule

    def some(first: Vec, largest: Vec) -> list[Vec]:
        for score in [s[entry, minimum(first + i, keys - 1), row] for i in range(_LOADS_AT_ONCE)]:
            largest = lane_steps.larger(score, largest)
        return [largest]

    (largest,) = loop(keys, _LOADS_AT_ONCE, some, [ftz.constant(-np.inf)])
    values = lane_steps.next_maximum(largest, m[entry, row], scale_log2[entry], form, threshold, guarded_max != 0, ftz)
    for result, value in zip(results, values, strict=True):
        result.at(entry, row).store(value)


def row_sum(place: Place, order: RowSum, sums: Strided, p: Strided, alpha: Strided, ftz: Vec) -> None:
    """See `RowSum.update`."""
    entry, row = _row_of(place, alpha)
    column = p.at(entry, 0, row)

    def total(tree: Tree, lane: int) -> Vec:
        if isinstance(tree, Carry):
            carry = lane_steps.fused_carry if tree.fused else lane_steps.unfused_carry
            return carry(total(tree.tree, lane), alpha[entry, row], sums[entry, lane, row], ftz)
        if isinstance(tree, tuple):
            return reduce(add, (total(branch, lane) for branch in tree))
        return column[p.strides[1] * tree]

    for lane, value in enumerate([total(tree, lane) for lane, tree in enumerate(order.lanes)]):
        sums.at(entry, lane, row).store(value)


def cast_narrow(
    place: Place,
    p: Strided,
    real_rows: Strided,
    rule: TracedRule,
    factor: Vec | None,
    block_scales: tuple[Strided, Vec, Vec] | None,
    counts: Strided,
) -> None:
    """`UnscaledCast`, or `BlockCast` with its scales, reciprocal and least byte. A lane takes a block of a row's keys.

    P is cast in place. `counts` is [3, batch, blocks, rows].
    """
    entry, block, row = element_of(place, *counts.shape[1:])
    keys = divide(p.shape[1], counts.shape[2])[0]
    first = block * keys
    byte = None
    if block_scales:
        scales, reciprocal, least = block_scales
        (amax,) = loop(
            keys, 1, lambda j, amax: [lane_steps.larger(abs(p[entry, first + j, row]), amax)], [reciprocal.constant(0)]
        )
        byte = p_lanes.scale_byte(amax, reciprocal, least)
        scales.at(entry, block, row).store(byte)

    def one_key(j: Vec, *lost: Vec) -> list[Vec]:
        address = p.at(entry, first + j, row)
        before = address.load() if factor is None else address.load() * factor
        scaled = before if byte is None else p_lanes.over_scale(before, byte)
        after = cast_lanes.round_narrow(scaled, rule)
        address.store(after)
        return [count + x.to(int32) for count, x in zip(lost, p_lanes.losses(before, scaled, after, rule), strict=True)]

    for kind, count in enumerate(loop(keys, 1, one_key, [row.constant(0, int32)] * 3)):
        counts.at(kind, entry, block, row).store(where(row < real_rows[entry], count, 0))
