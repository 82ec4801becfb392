"""The backward pipeline: D for each row, then one tile of keys at a time over its query rows, then dQ."""

from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fmha_ref.arith.matrix.gemm import Gemm
from fmha_ref.arith.matrix.gemm import tile as aligned
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import round_up
from fmha_ref.tiles import softmax
from fmha_ref.tiles.dropout import keep_gain, keep_rate
from fmha_ref.tiles.head import Head, Watch, row_stage, unwatched
from fmha_ref.tiles.journal import Workgroup
from fmha_ref.tiles.ports import Use
from fmha_ref.tiles.records import Accumulator, Backward, Stage
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.sums import flushed
from fmha_ref.tiles.tensors import AttentionMemory

# A key tile's query tiles continue the same chains, so this many rows of them go through each step at once.
STRIP = 256


def dot_uses(kernel: Backward) -> list[Use]:
    uses = [Use("o", "rows", kernel.tile.hdim_v), Use("do", "rows", kernel.tile.hdim_v), Use("d", "rows", writing=True)]
    return [*uses, Use("lse", "rows")] if kernel.sink_addends else uses


def dq_target(kernel: Backward) -> str:
    return "dq_acc" if kernel.accumulator and kernel.accumulator.convert else "dq"


def main_uses(kernel: Backward) -> list[Use]:
    _, _, hdim_q, hdim_v = kernel.tile
    reads = [Use("q", "rows", hdim_q), Use("k", "keys", hdim_q), Use("v", "keys", hdim_v), Use("do", "rows", hdim_v)]
    reads += [Use("lse", "rows"), Use("d", "rows"), Use("bias", "scores")]
    writes = [
        Use("dk", "keys", hdim_q),
        Use("dv", "keys", hdim_v),
        Use("dbias", "scores"),
        Use(dq_target(kernel), "rows", hdim_q),
    ]
    return reads + [use._replace(writing=True) for use in writes]


def convert_uses(kernel: Backward) -> list[Use]:
    return [Use("dq_acc", "rows", kernel.tile.hdim_q), Use("dq", "rows", kernel.tile.hdim_q, writing=True)]


def dot_do_o(kernel: Backward, memory: AttentionMemory, sequence: Sequence, head: int) -> Workgroup:
    ports, work = row_stage(kernel, kernel.dot_do_o, dot_uses(kernel), memory, sequence, head)
    group = Workgroup(kernel.dot_do_o.name, work.x)
    d = kernel.row_dot(ports["o"].load(group, work), ports["do"].load(group, work), kernel.limit)
    d = flushed(d * keep_rate(memory.problem), kernel.limit)
    ports["d"].write(group, work, kernel.float_cast.encode(d))
    if kernel.sink_addends:  # this stage runs on one thread, so these atomics land in the order of its workgroups
        for addend in kernel.sink_addends(memory["sink"].array[head], ports["lse"].load(group, work)[:, 0], d):
            memory["dsink"].array[head] += addend
    return group


def convert_dq(
    kernel: Backward, accumulator: Accumulator, stage: Stage, memory: AttentionMemory, sequence: Sequence, head: int
) -> Workgroup:
    ports, work = row_stage(kernel, stage, convert_uses(kernel), memory, sequence, head)
    group = Workgroup(stage.name, work.x)
    if accumulator.splits is None:
        total = ports["dq_acc"].load(group, work)
    else:
        total, splits = np.zeros((work.bottom, kernel.tile.hdim_q), np.float32), accumulator.splits(sequence, head)
        for split in range(splits):
            total += flushed(ports.at("dq_acc", split, splits=splits).load(group, work), kernel.limit)
            total = flushed(total, kernel.limit)
    ports["dq"].write(group, work, kernel.finish_dq(total))
    return group


class Rows(NamedTuple):
    """A strip of query rows, packed for the products that take it."""

    q_t: Any
    do_t: Any
    q: Any
    do: Any
    lse_log2: np.ndarray
    d: np.ndarray
    to_keys: Gemm  # sums over these rows in the order of the walk


@cache
def _last_tile_first(gemm: Gemm, height: int, rows: int) -> Gemm:
    within = gemm.order or (0,)
    starts = [start for top in range(rows - height, -1, -height) for start in range(top, top + height, len(within))]
    return replace(gemm, order=tuple(start + k for start in starts for k in within))


def _accumulate(gemm: Gemm, total: np.ndarray, weights: np.ndarray, operand: Any, stale: int) -> None:
    if stale:
        zeros = np.zeros((weights.shape[1], total.shape[1]), np.float32)
        gemm.accumulate(total[:stale], gemm.left(weights[:stale]), gemm.right(zeros))
    gemm.accumulate(total[stale:], gemm.left(weights[stale:]), operand)


class BackwardHead(Head):
    def __init__(
        self, kernel: Backward, memory: AttentionMemory, sequence: Sequence, head: int, watch: Watch = unwatched
    ) -> None:
        super().__init__(kernel, main_uses(kernel), memory, sequence, head, watch)
        self.kernel = kernel

    def run(self, work: Work, spans: list[tuple[int, int]] | None = None) -> Workgroup:
        """One key tile. With `spans`, only the dQ of those rows is computed."""
        kernel = self.kernel
        group = Workgroup(kernel.main.name, work.x)
        port = self.ports.at(dq_target(kernel), work.split, work.origin, work.bound)
        add = kernel.accumulator.add if kernel.accumulator else None
        for top, bottom in [(work.top, work.bottom)] if spans is None else spans:
            part, dq = work._replace(top=top, bottom=bottom), aligned(bottom - top, kernel.tile.hdim_q)
            self._key_tile(group, work, part, dq, chained=False, whole=spans is None)
            if kernel.partial_scale is not None:
                softmax.scale(dq, kernel.partial_scale, kernel.limit)
            self.watch("dq_partial", part, dq)
            # The whole tile is added, padding included: only the view's guard stops the tail.
            port.write(group, part, dq if dq.dtype == port.view.tensor.dtype else kernel.query_cast.encode(dq), add)
        return group

    def run_chained(self, works: list[Work], rows: Work) -> Workgroup:
        """Without an accumulator: one workgroup takes every key tile, and dQ is one chain through them."""
        group = Workgroup(self.kernel.main.name, rows.x)
        dq = np.zeros((rows.bottom, self.kernel.tile.hdim_q), np.float32)
        for work in works:
            self._key_tile(group, work, work, dq[work.top : work.bottom], chained=True, whole=True)
        self.ports["dq"].write(group, rows, self.kernel.finish_dq(dq))
        return group

    def _key_tile(
        self, group: Workgroup, work: Work, part: Work, dq: np.ndarray, *, chained: bool, whole: bool
    ) -> None:
        kernel, ports, watch, limit = self.kernel, self.ports, self.watch, self.kernel.limit
        scores, to_rows = kernel.scores, kernel.query_gradient
        keys, values = ports["k"].load(group, work), ports["v"].load(group, work)
        k, v, k_for_dq = scores.left(keys), scores.left(values), to_rows.right(keys)
        dk, dv = aligned(*keys.shape), aligned(*values.shape)
        dk[:], dv[:] = 0, 0
        last_tile = work.bottom - kernel.tile.rows
        fused_from = {"all": work.top, "last": last_tile, "none": work.bottom}[kernel.fuses_score]
        strips, scratch = self._strips(part), aligned(2, len(keys) * round_up(STRIP, kernel.tile.rows))
        operands = ports.staged(group, strips, ("q", "do", "lse", "d"), partial(self._pack_rows, work.descending))

        for strip, rows in zip(strips, operands, strict=True):
            p, ds = scratch[:, : len(keys) * len(rows.d)].reshape(2, len(keys), -1)
            scores.multiply(k, rows.q_t, p)
            self.transform(group, strip, p, bias_fused_from=fused_from - strip.top, alibi_fused=True)
            softmax.exponents(p, self.c, rows.lse_log2, kernel.unfused, limit)
            if kernel.masks_exponents:
                self.window.hide(p, strip.left, strip.top)
            kernel.functions.exp2(p, p)
            watch("p", strip, p.T)
            scores.multiply(v, rows.do_t, ds)
            watch("dp", strip, ds.T)
            if self.dropout:
                self.dropout.score_gradient(ds, p, rows.d, strip.left, strip.top)
            else:
                softmax.score_gradient(ds, p, rows.d, limit)
            watch("ds", strip, ds.T)
            if "dbias" in ports:
                ports["dbias"].write(group, strip, kernel.inner_cast.encode(self._undropped(ds.T.copy())))
            kernel.inner_cast.round(ds, ds)
            watch("ds_cast", strip, ds.T)
            if whole:
                kernel.inner_cast.round(p, p)
                watch("p_cast", strip, p.T)
                stale = work.stale if strip.top == last_tile else 0
                _accumulate(rows.to_keys, dv, p, rows.do, stale)
                _accumulate(rows.to_keys, dk, ds, rows.q, stale)
            rows_of_dq = dq[strip.top - part.top : strip.bottom - part.top]
            if chained:
                to_rows.accumulate(rows_of_dq, to_rows.left(ds.T), k_for_dq)
            else:
                to_rows.multiply(to_rows.left(ds.T), k_for_dq, rows_of_dq)

        if whole:
            watch("dk_acc", work, dk)
            watch("dv_acc", work, dv)
            softmax.scale(dk, kernel.dk_scale, limit)
            ports["dk"].write(group, work, kernel.key_cast.encode(dk))
            ports["dv"].write(group, work, kernel.key_cast.encode(self._undropped(dv)))

    def _strips(self, work: Work) -> list[Work]:
        """Cut at the same rows for every key tile, so that they share the packed operands."""
        height = self.kernel.tile.rows
        step = round_up(STRIP, height)
        cuts = {
            work.top,
            work.bottom,
            *range(work.top % height, work.bottom, step),
            work.bottom - height * bool(work.stale),
        }
        spans = list(pairwise(sorted(cut for cut in cuts if cut >= work.top)))
        return [work._replace(top=top, bottom=bottom) for top, bottom in spans[:: -1 if work.descending else 1]]

    def _pack_rows(self, descending: bool, q: np.ndarray, do: np.ndarray, lse: np.ndarray, d: np.ndarray) -> Rows:
        kernel, scores, to_keys = self.kernel, self.kernel.scores, self.kernel.key_gradients
        to_keys = _last_tile_first(to_keys, kernel.tile.rows, len(q)) if descending else to_keys
        statistics = kernel.lse_log2(flushed(lse[:, 0], kernel.limit)), flushed(d[:, 0], kernel.limit)
        return Rows(scores.right(q.T), scores.right(do.T), to_keys.right(q), to_keys.right(do), *statistics, to_keys)

    def _undropped(self, x: np.ndarray) -> np.ndarray:
        if self.dropout:
            softmax.scale(x, keep_gain(self.problem), self.kernel.limit)
        return x
