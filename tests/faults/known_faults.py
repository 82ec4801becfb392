"""Ten faults of a tiled attention, of kinds that upstream's pass rules are known to let through."""

import threading
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from fmha_ref.families.registry import resolve
from fmha_ref.tiles.launch import arranged
from fmha_ref.tiles.mask import FAR, Window
from tests.faults.injection import Fault, Masking, Rig, Site, last_tile, one


def _through_bf16(x: np.ndarray) -> np.ndarray:
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def truncating_casts(rig: Rig) -> tuple[Rig, Site]:
    casts = ("p_cast", "out_cast") if rig.kernel.spec.family == "generic" else ("bf16_cast",)
    spec = rig.kernel.spec.with_options(**dict.fromkeys(casts, "truncate"))
    return replace(rig, kernel=resolve(spec, rig.problem, rig.case.pass_)), Site("o")


def dq_in_bf16(rig: Rig) -> tuple[Rig, Site]:
    def land(elements: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        at = starts[:, None] + np.arange(values.shape[1])
        elements[at] = _through_bf16(elements[at] + _through_bf16(values))

    return rig.with_add(land), Site("dq_acc")


def lse_in_bf16(rig: Rig) -> tuple[Rig, Site]:
    lse = rig.kernel.forward.epilogue.lse
    return rig.with_part("forward", "epilogue", lse=lambda *state: _through_bf16(lse(*state))), Site("lse")


def unmasked_padding(rig: Rig) -> tuple[Rig, Site]:
    return rig.with_window("forward", lambda window: window._replace(keys=FAR)), Site("o")


def last_key_dropped(rig: Rig) -> tuple[Rig, Site]:
    rows, keys = rig.problem.max_seqlen_q, rig.problem.max_seqlen_k
    for direction in rig.kernel.passes:
        rig = rig.with_window(direction, lambda window: window._replace(keys=keys - 1))
    return rig, Site("o", rows=one(rows - 1) if rig.problem.causal else None, terms=one(keys - 1))


def last_gradient_row_unwritten(rig: Rig) -> tuple[Rig, Site]:
    guards = rig.kernel.backward.guards
    short = {name: replace(guards["dq_dk_dv"][name], bound=lambda s: (s.rows - 1) * s.stride) for name in ("dk", "dv")}
    site = Site("dv", rows=one(rig.problem.max_seqlen_k - 1))
    return rig.altered("backward", guards={**guards, "dq_dk_dv": {**guards["dq_dk_dv"], **short}}), site


def one_future_key(rig: Rig) -> tuple[Rig, Site]:
    rows = last_tile(rig.problem.max_seqlen_q, rig.kernel.forward.tile.block_m)

    def leaky(window: Window) -> Masking:
        wider = window._replace(x=window.x + 1)

        def hide(s: np.ndarray, key: int, row: int) -> None:
            leaked, at = s.copy(), slice(max(rows.start - row, 0), None)
            wider.hide(leaked, key, row)
            window.hide(s, key, row)
            s[..., at] = leaked[..., at]

        return Masking(hide)

    return rig.with_window("forward", leaky), Site("o", rows=rows)


def dq_tile_lost(rig: Rig) -> tuple[Rig, Site]:
    """The second add to reach 16 rows of the last head of the first batch."""
    pipeline, head = rig.kernel.backward, rig.problem.heads - 1
    top = rig.problem.max_seqlen_q * 7 // 8 // 16 * 16
    layout = next(layout for layout in pipeline.layouts if layout.name == "dq_acc")
    lost = head * layout.stride("head") + np.arange(top, top + 16) * layout.stride("row")
    usual, adds = pipeline.unordered_add, Counter[str]()
    assert usual is not None

    def land(elements: np.ndarray, starts: np.ndarray, values: np.ndarray) -> None:
        hit = np.isin(starts, lost)
        adds["to these rows"] += bool(hit.any())
        kept = ~hit | (adds["to these rows"] != 2)
        usual.add_rows(elements, starts[kept], values[kept])

    works = arranged(pipeline.schedule(rig.problem.sequences[0], head).rows(), rig.kernel.atomic_order, (0, head))
    second = [work for work in works if work.q_start <= top][1]
    keys = range(second.k_start, min(second.k_end, rig.problem.max_seqlen_k))
    return rig.with_add(land), Site("dq_acc", one(0), one(head), range(top, top + 16), terms=keys)


def no_last_rescale(rig: Rig) -> tuple[Rig, Site]:
    """The row sum takes its factor first, and then hands O a factor of 1."""
    usual, tile, state = rig.kernel.forward.softmax.row_sum, rig.kernel.forward.tile, threading.local()

    def noting(window: Window) -> Masking:
        def hide(s: np.ndarray, key: int, row: int) -> None:
            bottoms = (np.arange(row, row + s.shape[2]) // tile.block_m + 1) * tile.block_m
            is_last = key + tile.block_n >= np.minimum(bottoms - 1 + window.x, rig.problem.max_seqlen_k)
            vars(state).setdefault("last", []).extend([is_last] * len(s))
            window.hide(s, key, row)

        return Masking(hide)

    def update(sums: np.ndarray, p: np.ndarray, alpha: np.ndarray, limit: np.float32) -> None:
        usual.update(sums, p, alpha, limit)
        alpha[np.array(vars(state).pop("last"))] = 1

    row_sum = SimpleNamespace(lanes=usual.lanes, total=usual.total, update=update)
    return rig.with_window("forward", noting).with_part("forward", "softmax", row_sum=row_sum), Site("o")


def scale_applied_twice(rig: Rig) -> tuple[Rig, Site]:
    rows, keys = range(128, 256), range(128)

    def scaling(window: Window) -> Masking:
        def hide(s: np.ndarray, key: int, row: int) -> None:
            if key in keys:
                s[..., max(rows.start - row, 0) : max(rows.stop - row, 0)] *= np.float32(rig.problem.softmax_scale)
            window.hide(s, key, row)

        return Masking(hide)

    return rig.with_window("forward", scaling), Site("o", rows=rows, terms=keys)


FAULTS = (
    Fault("Every bf16 cast truncates", truncating_casts, logic=False),
    Fault("dQ accumulated in bf16", dq_in_bf16, logic=False),
    Fault("LSE rounded to bf16", lse_in_bf16, logic=False),
    Fault("Padded keys unmasked, forward", unmasked_padding, masks=("none",)),
    Fault("Last key dropped", last_key_dropped),
    Fault("Last dK and dV row left at zero", last_gradient_row_unwritten),
    Fault("Last query tile sees one future key", one_future_key, masks=("bottom_right",)),
    Fault("One dQ atomic tile lost", dq_tile_lost),
    Fault("O not rescaled at the last tile", no_last_rescale),
    Fault("Scale applied twice on one tile, forward", scale_applied_twice),
)
