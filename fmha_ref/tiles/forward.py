"""The forward pipeline: one tile of query rows, an online softmax over its key tiles."""

from collections.abc import Iterable
from itertools import product
from typing import Any

import numpy as np

from fmha_ref.arith.matrix.gemm import tile as aligned
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import MX_BLOCK
from fmha_ref.tiles import softmax
from fmha_ref.tiles.head import Head, Watch, row_stage, unwatched
from fmha_ref.tiles.journal import Workgroup
from fmha_ref.tiles.ports import Use
from fmha_ref.tiles.records import Combine, Forward
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.sums import add_tree
from fmha_ref.tiles.tensors import AttentionMemory

BAND = 256  # rows. More would spare Python's time between steps, but leave the second-level cache.


def main_uses(kernel: Forward) -> list[Use]:
    _, _, hdim_q, hdim_v = kernel.tile
    o, lse = ("o_acc", "lse_acc") if kernel.combine else ("o", "lse")
    return [
        Use("q", "rows", hdim_q),
        Use("k", "keys", hdim_q),
        Use("v", "keys", hdim_v),
        Use("q_scale", "rows", hdim_q // MX_BLOCK),
        Use("k_scale", "keys", hdim_q // MX_BLOCK),
        Use("v_scale", "keys", hdim_v, block=MX_BLOCK),
        Use("bias", "scores"),
        Use(o, "rows", hdim_v, writing=True),
        Use(lse, "rows", writing=True),
    ]


def combine_uses(kernel: Forward) -> list[Use]:
    width = kernel.tile.hdim_v
    return [
        Use("o_acc", "rows", width),
        Use("lse_acc", "rows"),
        Use("o", "rows", width, True),
        Use("lse", "rows", 1, True),
    ]


class ForwardHead(Head):
    def __init__(
        self, kernel: Forward, memory: AttentionMemory, sequence: Sequence, head: int, watch: Watch = unwatched
    ) -> None:
        kernel = kernel.with_scalars(kernel, memory, head) if kernel.with_scalars else kernel
        super().__init__(kernel, main_uses(kernel), memory, sequence, head, watch)
        self.kernel = kernel
        self.losses: list[Any] = []  # what each cast of P lost
        self._second = ForwardHead(kernel.second, memory, sequence, head, watch) if kernel.second else None

    def bands(self, works: Iterable[Work]) -> list[list[Work]]:
        """Rows do not meet, so neighbouring workgroups that walk the same keys can go through each step together."""
        alone = self.kernel.wave_rows or self.problem.bias  # a bias is loaded inside the walk, by each workgroup
        most = 1 if alone else BAND // self.kernel.tile.rows
        bands: list[list[Work]] = []
        for work in sorted(works, key=lambda work: work.split):
            last = bands[-1][-1] if bands and len(bands[-1]) < most else None
            if last and work == last._replace(x=work.x, top=last.bottom, bottom=work.bottom):
                bands[-1].append(work)
            else:
                bands.append([work])
        return bands

    def run(self, work: Work) -> Workgroup:
        return self.run_band([work])[0]

    def run_band(self, band: list[Work]) -> list[Workgroup]:
        work = band[0]._replace(bottom=band[-1].bottom)
        if work.second and self._second:
            self._second.losses = self.losses
            return self._second.run_band(band)
        kernel, ports, width = self.kernel, self.ports, self.kernel.tile.keys
        groups = {Workgroup(kernel.main.name, own.x): own for own in band}
        q = [np.concatenate([ports[n].load(*each) for each in groups.items()]) for n in ("q", "q_scale") if n in ports]
        starts = [*range(0, work.prefix, width), *range(work.left, work.right, width)][:: -1 if work.descending else 1]
        tiles = [Work(work.x, work.top, work.bottom, key, key + width, stop=work.stop) for key in starts]
        for group, own in groups.items():
            keys = ports.staged(group, tiles, ("k", "k_scale"), kernel.qk.left)
            operands = list(zip(keys, ports.staged(group, tiles, ("v", "v_scale"), self._pack_v), strict=True))
            ports.prefetch(group, own)

        o = np.full((work.bottom - work.top, kernel.tile.hdim_v), kernel.empty_o, np.float32)
        lse = np.full(len(o), kernel.empty_lse, np.float32)
        height = kernel.wave_rows or len(o)
        for wave, first in enumerate(range(0, len(o) if tiles else 0, height)):
            rows, top = slice(first, first + height), work.top + first
            walk = [tile._replace(top=top, bottom=top + height) for tile in tiles] if kernel.wave_rows else tiles
            o[rows], lse[rows] = self._attend(group, kernel.qk.right(*(x[rows].T for x in q)), walk, operands, wave)

        if kernel.combine:
            results = [(ports.at("o_acc", work.split), o), (ports.at("lse_acc", work.split), lse)]
        else:
            results = [(ports["o"], kernel.o_cast.encode(o))]
            results += [(ports["lse"], kernel.float_cast.encode(lse))] if "lse" in ports else []
        for (group, own), (port, values) in product(groups.items(), results):
            port.write(group, own, values[own.top - work.top : own.bottom - work.top])
        return list(groups)

    def _pack_v(self, v: np.ndarray, scales: np.ndarray | None = None) -> list[Any]:
        """One operand for each order in which waves hold the keys."""
        orders = [np.array(order) for order in self.kernel.wave_keys]
        variants = [(v[order], scales if scales is None else scales[order[::MX_BLOCK] // MX_BLOCK]) for order in orders]
        return [self.kernel.pv.left(x.T, s if s is None else s.T) for x, s in variants or [(v, scales)]]

    def _attend(
        self, group: Workgroup, q: Any, tiles: list[Work], operands: list[Any], wave: int
    ) -> tuple[np.ndarray, np.ndarray]:
        kernel, watch, limit = self.kernel, self.watch, self.kernel.limit
        rows, real_rows = tiles[0].bottom - tiles[0].top, max(self.sequence.seqlen_q - tiles[0].top, 0)
        rule = kernel.unfused, int(kernel.rescale), np.float32(kernel.rescale_threshold), kernel.guarded_max, limit
        variant = wave % max(len(kernel.wave_keys), 1)
        order = np.array(kernel.wave_keys[variant]) if kernel.wave_keys else None

        maximum, held = np.full(rows, kernel.initial_max, np.float32), np.zeros(rows, bool)
        sums = np.full((len(kernel.row_sum.lanes), rows), kernel.initial_sum, np.float32)
        o, buffer = aligned(kernel.tile.hdim_v, rows), aligned(kernel.tile.keys + 1, rows)
        s, alpha = buffer[:-1], buffer[-1]
        o[:] = 0
        for tile, (k, v) in zip(tiles, operands, strict=True):
            kernel.qk.multiply(k, q, s)
            self.transform(group, tile, s, bias_fused_from=0, alibi_fused=False)
            softmax.online_exponents(buffer, maximum, held, self.c, *rule)
            kernel.functions.exp2(buffer, buffer)
            if tile is tiles[0] and not kernel.rescales_first_tile:
                alpha[:] = 1
            watch("p", tile, s.T)
            p = s if order is None else s[order]
            kernel.row_sum.update(sums, p, alpha, limit)
            softmax.scale_rows(o, alpha, held, limit)
            if self.dropout:
                self.dropout.forward(p, tile.left, tile.top)
            p, scales, lost = kernel.p_cast(p, min(real_rows, rows))
            kernel.pv.accumulate(o, v[variant], kernel.pv.right(p, scales))
            if lost is not None:
                self.losses.append(lost)
            if watch is not unwatched:
                self._show(tile, p if order is None else p[np.argsort(order)], scales, maximum, alpha, sums, o)

        return o.T, self._normalise(o, maximum, add_tree(kernel.row_sum.total, sums, limit))

    def _normalise(self, o: np.ndarray, maximum: np.ndarray, total: np.ndarray) -> np.ndarray:
        """Scales `o` in place, and returns LSE."""
        kernel, limit = self.kernel, self.kernel.limit
        if kernel.early_o_scale is not None:
            softmax.scale(o, kernel.early_o_scale, limit)
        if kernel.late_sink:
            factors, lse = kernel.late_sink(maximum, total)
            o[:, factors == 0] = 0
        else:
            factors, lse = kernel.reciprocal(total), kernel.lse(maximum, total)
        softmax.scale_rows(o, factors, np.zeros(len(factors), bool), limit)
        if kernel.o_scale is not None:
            softmax.scale(o, kernel.o_scale, limit)
        return lse

    def _show(self, tile: Work, *values: np.ndarray | None) -> None:
        for name, value in zip(("p_cast", "p_scale", "m", "alpha", "l", "o_acc"), values, strict=True):
            if value is not None:
                self.watch(name, tile, value.T)


def combine_splits(
    kernel: Forward, combine: Combine, memory: AttentionMemory, sequence: Sequence, head: int
) -> Workgroup:
    ports, work = row_stage(kernel, combine.stage, combine_uses(kernel), memory, sequence, head)
    group = Workgroup(combine.stage.name, work.x)
    o, lse = (
        np.stack([ports.at(name, n).load(group, work) for n in range(combine.splits)]) for name in ("o_acc", "lse_acc")
    )
    o, lse = combine.merge(o, lse[..., 0])
    ports["o"].write(group, work, kernel.o_cast.encode(o))
    ports["lse"].write(group, work, kernel.float_cast.encode(lse))
    return group
