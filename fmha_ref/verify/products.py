"""Each output as the product that it is: O = P V, dV = P^T dO, dK = dS^T Q and dQ = dS K, for one block.

The weights are the model's own, after their cast. Each comes with its doubt: how far it can move if what it is
made from is off by `unit` of its size. Nearly all have none, since the cast hides such an error unless the value lies
beside a rounding boundary.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fmha_ref.arith.casts import widen
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.mx.blocks import dequantise
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import MX_BLOCK, head_of
from fmha_ref.tiles.dropout import keep_gain
from fmha_ref.tiles.records import Backward, Forward
from fmha_ref.tiles.schedule import Work
from fmha_ref.tiles.scores import LOG2E_64
from fmha_ref.verify.blocks import Block
from fmha_ref.verify.replay import Replayer, Tape, workgroups

_UNIT_SCALE = 127


@dataclass
class Product:
    """One query head's share of a block of an output: `weights @ operand`, scales included."""

    head: int
    weights: np.ndarray  # [the block's rows, terms]
    doubt: np.ndarray
    operand: np.ndarray  # [terms, columns]
    tile: int  # terms that the kernel takes at a time
    drift: np.ndarray | float = 0.0  # for each row, the relative error of factors that no cast hides

    @classmethod
    def empty(cls, head: int, block: Block, operand: np.ndarray, tile: int) -> "Product":
        shape = block.stop - block.start, len(operand)
        return cls(head, np.zeros(shape), np.zeros(shape), operand.astype(np.float64), tile)

    def add(self, block: Block, row: int, term: int, ends: list[np.ndarray], factor: Any) -> None:
        """A tile of weights that starts at this row of the sequence and this term, as its least and greatest values."""
        top, bottom = max(row, block.start), min(row + len(ends[0]), block.stop)
        left, right = max(term, 0), min(term + ends[0].shape[1], len(self.operand))
        if top < bottom and left < right:
            inside = slice(top - row, bottom - row), slice(left - term, right - term)
            low, high, half = *(end[inside] for end in ends), np.broadcast_to(factor, ends[0].shape)[inside] * 0.5
            here = slice(top - block.start, bottom - block.start), slice(left, right)
            self.weights[here] += np.add(low, high, dtype=np.float64) * half
            self.doubt[here] += abs((high - low) * half)


def operand_of(case: Case, name: str, sequence: Sequence, head: int) -> np.ndarray:
    """One head of an input in float32, with its block scales."""
    part = head_of(case.problem, name, case.tensors[name], sequence, head)
    if (scales := case.tensors.get(f"{name}_scale")) is None:
        return widen(part)
    return dequantise(part, head_of(case.problem, f"{name}_scale", scales, sequence, head), axis=int(name != "v"))


def norms(x: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64))


def exponent_sizes(case: Case, sequence: Sequence, head: int, lse: np.ndarray, rows: slice) -> np.ndarray:
    """For each row, a bound on the numbers that go into its exponents, in base 2. Rounding errors grow with it."""
    q, k = (operand_of(case, name, sequence, head) for name in "qk")
    descales = [float(case.tensors[name][0]) for name in ("q_descale", "k_descale") if name in case.tensors]
    reach = abs(case.problem.softmax_scale * np.prod(descales)) * norms(q[rows]) * norms(k).max(initial=0)
    return LOG2E_64 * (reach + np.where(np.isfinite(lse), abs(lse), 0)) + 1


def products(
    replayer: Replayer, pipeline: Forward | Backward, block: Block, unit: float = 0
) -> dict[str, list[Product]]:
    """By output; dQ's serves dq_acc too. A list has one product for each query head."""
    found: dict[str, list[Product]] = {}
    with ieee_mode(), np.errstate(all="ignore"):
        for index in block.heads(replayer.problem):
            tape = Tape(*(("s", "p") if block.side == "forward" else ("p", "ds", "p_cast")))
            head = replayer.head(pipeline, block.sequence, index, tape)
            list(workgroups(head, block))
            make = _forward if block.side == "forward" else _backward
            for name, product in make(replayer, head, block, tape, unit).items():
                found.setdefault(name, []).append(product)
    return found


def _rows_of(values: np.ndarray, start: int, tile: Work) -> np.ndarray:
    """From values for the rows from `start` on, a column for a tile's rows. Rows beyond repeat the nearest."""
    return values.take(np.arange(tile.top, tile.bottom) - start, mode="clip")[:, None]


def _forward(replayer: Replayer, head: Any, block: Block, tape: Tape, unit: float) -> dict[str, Product]:
    kernel, case, c = head.kernel, replayer.case, float(head.c)
    product = Product.empty(head.head, block, operand_of(case, "v", block.sequence, head.head), kernel.tile.keys)
    lse2 = np.full(block.stop - block.start, c * kernel.initial_max if kernel.initial_sum else -np.inf)
    shares = {}  # each tile's log2 of what a P of 1 stands for
    for tile, seen in tape.tiles.items():
        p, at = seen["p"], seen["p"].argmax(axis=1)[:, None]
        largest = np.take_along_axis(p, at, 1).astype(np.float64)
        share = c * np.take_along_axis(seen["s"], at, 1).astype(np.float64) - np.log2(largest)
        shares[tile] = np.where(largest > 0, share, -np.inf)
        total = (shares[tile] + np.log2(p.sum(axis=1, keepdims=True, dtype=np.float64)))[:, 0]
        top, bottom = max(tile.top, block.start), min(tile.bottom, block.stop)
        rows = slice(top - block.start, max(bottom, top) - block.start)
        lse2[rows] = np.logaddexp2(lse2[rows], total[top - tile.top :][: len(lse2[rows])])
    sizes = exponent_sizes(case, block.sequence, head.head, lse2 / LOG2E_64, slice(block.start, block.stop))
    product.drift = unit * sizes[:, None]
    for tile, seen in tape.tiles.items():
        margin = seen["p"] * _rows_of(unit * sizes, block.start, tile).astype(np.float32)
        ends = [_cast_p(head, tile, seen["p"] + sign * margin) for sign in (-1, 1)]
        factor = np.nan_to_num(np.exp2(shares[tile] - _rows_of(lse2, block.start, tile)))
        product.add(block, tile.top, tile.left, ends, factor * (1 if kernel.o_scale is None else kernel.o_scale))
    return {"o": product}


def _cast_p(head: Any, tile: Work, p: np.ndarray) -> np.ndarray:
    kernel, p = head.kernel, np.ascontiguousarray(p.T)
    order: Any = slice(None)
    if kernel.wave_keys:
        order = np.array(kernel.wave_keys[tile.top % kernel.tile.rows // kernel.wave_rows % len(kernel.wave_keys)])
    if head.dropout:
        head.dropout.forward(p, tile.left, tile.top)
    values, scales, _ = kernel.p_cast(p[order], p.shape[1])
    p[order] = values if scales is None else np.ldexp(values, scales.astype(int).repeat(MX_BLOCK, 0) - _UNIT_SCALE)
    return p.T


def _backward(replayer: Replayer, head: Any, block: Block, tape: Tape, unit: float) -> dict[str, Product]:
    kernel, case, sequence, problem = head.kernel, replayer.case, block.sequence, replayer.problem
    by_keys = block.side == "keys"
    rows = slice(0, sequence.seqlen_q) if by_keys else slice(block.start, block.stop)
    lse = head_of(problem, "lse", (case.tensors | replayer.earlier)["lse"], sequence, head.head)[rows]
    do = operand_of(case, "do", sequence, head.head)
    drift = (unit * exponent_sizes(case, sequence, head.head, lse, rows)).astype(np.float32)
    dp_error = (unit * norms(do[rows]) * norms(operand_of(case, "v", sequence, head.head)).max(initial=0)).astype("f4")

    def empty(name: str) -> Product:
        tile = kernel.tile.rows if by_keys else kernel.tile.keys
        return Product.empty(head.head, block, operand_of(case, name, sequence, head.head), tile)

    found = {"dv": empty("do"), "dk": empty("q")} if by_keys else {"dq": empty("k")}
    dq_scale = float(kernel.final_scale if kernel.partial_scale is None else kernel.partial_scale)
    cast: Callable[[np.ndarray], np.ndarray] = kernel.inner_cast.round
    for tile, seen in tape.tiles.items() if sequence.seqlen_q else ():
        p, ds = seen["p"].T, seen["ds"].T  # [keys, rows], which is how they lie
        relative, absolute = (_rows_of(x, rows.start, tile).T for x in (drift, dp_error))
        margin = abs(ds) * relative + p * absolute
        ends = [cast(ds - margin), cast(ds + margin)]
        if by_keys:
            found["dk"].add(block, tile.left, tile.top, ends, float(kernel.dk_scale))
            p = p * (seen["p_cast"].T != 0) if head.dropout else p
            ends = [cast(p - p * relative), cast(p + p * relative)]
            found["dv"].add(block, tile.left, tile.top, ends, float(keep_gain(problem)))
        else:
            found["dq"].add(block, tile.top, tile.left, [end.T for end in ends], dq_scale)
    return found
