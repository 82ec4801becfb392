"""Ten more faults. They were committed before any code of the diagnosis, and are not tuned to it: leave them so."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from fmha_ref.atomics.layout import Role
from fmha_ref.problem.tensors import Tensors
from fmha_ref.tiles.sums import RowDot
from fmha_ref.tiles.work import WorkRow
from tests.faults.injection import Fault, Rig, Site, last_tile, one


def short_dot(rig: Rig) -> tuple[Rig, Site]:
    row_dot = RowDot((tuple(range(rig.problem.hdim_v - 8)),))
    return rig.altered("backward", dot_do_o=rig.kernel.backward.dot_do_o._replace(row_dot=row_dot)), Site("d")


def key_tile_twice(rig: Rig) -> tuple[Rig, Site]:
    width, problem = rig.kernel.backward.tile.block_n, rig.problem
    rows = range(width, problem.max_seqlen_q) if problem.causal else None
    site = Site("dq_acc", one(problem.batch - 1), one(0), rows, terms=range(width, 2 * width))
    return rig.with_schedule("backward", site, lambda works: [*works, works[1]]), site


def last_query_tile_skipped(rig: Rig) -> tuple[Rig, Site]:
    """The first key tile's loop ends one query tile early, in query head 0."""
    tile = rig.kernel.backward.tile
    site = Site("dv", one(0), one(0), range(tile.block_n), terms=last_tile(rig.problem.max_seqlen_q, tile.block_m))

    def early(works: list[WorkRow]) -> list[WorkRow]:
        return [works[0]._replace(q_end=works[0].q_end - tile.block_m), *works[1:]]

    return rig.with_schedule("backward", site, early), site


def unscaled_dk(rig: Rig) -> tuple[Rig, Site]:
    return rig.altered("backward", dk_scale=np.float32(1)), Site("dk")


def grid_rounded_down(rig: Rig) -> tuple[Rig, Site]:
    site = Site("o", rows=last_tile(rig.problem.max_seqlen_q, rig.kernel.forward.tile.block_m))
    return rig.with_schedule("forward", site, lambda works: works[:-1]), site


def dirty_accumulator(rig: Rig) -> tuple[Rig, Site]:
    """Every word of dq_acc starts as 0x39393939, which is 0.00018."""
    layouts = tuple(replace(x, role=Role.OUTPUT) if x.name == "dq_acc" else x for x in rig.kernel.backward.layouts)
    case = replace(rig.case, placement=replace(rig.case.placement, fill=0x39))
    return replace(rig.altered("backward", layouts=layouts), case=case), Site("dq_acc")


def diagonal_hidden_backward(rig: Rig) -> tuple[Rig, Site]:
    return rig.with_window("backward", lambda window: window._replace(x=window.x - 1)), Site("dv")


def columns_of_v_swapped(rig: Rig) -> tuple[Rig, Site]:
    """Two vectors of eight columns change places on their way through LDS."""
    v = rig.case.tensors["v"].copy()
    v[..., 32:48] = np.roll(v[..., 32:48], 8, axis=-1)
    return replace(rig, seen={"v": v}), Site("o", columns=range(32, 48))


def neighbours_lse(rig: Rig) -> tuple[Rig, Site]:
    """In the first batch, the backward of the last head reads the LSE of the head before."""

    def between(outputs: Tensors) -> Tensors:
        if "lse" not in outputs:
            return outputs
        lse = outputs["lse"].copy()
        lse[0, -1] = lse[0, -2]
        return outputs | {"lse": lse}

    return replace(rig, between=between), Site("dv", one(0), one(rig.problem.kv_heads - 1))


def scale_in_bf16(rig: Rig) -> tuple[Rig, Site]:
    """The backward's scale times log2(e) is passed in a 16-bit argument."""
    c = np.float32(ml_dtypes.bfloat16(rig.kernel.backward.softmax.scale_log2))
    return rig.with_part("backward", "softmax", scale_log2=c), Site("dv")


FAULTS = (
    Fault("D misses the last 8 columns", short_dot),
    Fault("One key tile of one head runs twice", key_tile_twice),
    Fault("One key tile stops a query tile early", last_query_tile_skipped),
    Fault("dK is not scaled", unscaled_dk),
    Fault("Forward grid rounded down", grid_rounded_down),
    Fault("dq_acc is not cleared", dirty_accumulator),
    Fault("Backward hides the diagonal", diagonal_hidden_backward, masks=("bottom_right",)),
    Fault("Two column groups of V swapped", columns_of_v_swapped),
    Fault("Backward reads a neighbouring head's LSE", neighbours_lse),
    Fault("Backward's scale passed as bf16", scale_in_bf16),
)
