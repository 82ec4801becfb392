"""The second verdict: is a dump close to attention as it is defined? A kernel can be faithful and wrong."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.formats import BF16, FP16, format_of
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.backends.float64 import row_block
from fmha_ref.problem.case import Case
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import KEY_SIDE, Tensors, head_of
from fmha_ref.verify.pass_rules import GRADIENTS, RULES, Errors
from fmha_ref.verify.products import operand_of

LEAST_BUDGET = 2**18  # scores, or a 16th of the problem's if that is more
MOST_BUDGET = 2**23
FAR_BEYOND = 10  # times the error of plain attention in the input type, or the output's rounding if that is more
_BLOCK_SCORES = 2**18
_NAMES = ("o", "lse", "dv", "dk", "dq")
Piece = tuple[Sequence, range, range]  # query heads, rows
Reference = dict[tuple[str, int], np.ndarray]
"""By output and query head: float64 attention, and under it plain attention in the input type."""


@dataclass(frozen=True)
class Closeness:
    largest_error: float
    mean_error: float  # signed
    gain: float  # the mean error in the direction of the true value, over the mean true magnitude: truncation shrinks
    limit: float  # beyond which it is far
    rules: dict[str, bool | None]


@dataclass(frozen=True)
class Accuracy:
    tensors: dict[str, Closeness]
    share: float  # of the problem's scores that were computed in float64

    @property
    def verdict(self) -> Literal["close", "far"]:
        return "close" if all(each.largest_error <= each.limit for each in self.tensors.values()) else "far"

    @property
    def rules(self) -> dict[str, bool | None]:
        """What each suite would have said of all the outputs."""
        said = {rule: {each.rules[rule] for each in self.tensors.values()} - {None} for rule in RULES}
        return {rule: all(answers) if answers else None for rule, answers in said.items()}

    def to_dict(self) -> dict[str, Any]:
        tensors = {
            name: {k: None if isinstance(x, float) and not math.isfinite(x) else x for k, x in vars(each).items()}
            for name, each in self.tensors.items()
        }
        return {"verdict": self.verdict, "share": self.share, "rules": self.rules, "tensors": tensors}

    @property
    def headline(self) -> str:
        sample = f", on a sample of {self.share:.1%} of the scores" if self.share < 1 else ""
        return f"{self.verdict} {'to' if self.verdict == 'close' else 'from'} float64 attention{sample}"

    def table(self) -> list[list[str]]:
        words = {True: "pass", False: "fail", None: "-"}
        return [["", "largest error", "mean error", "gain", *RULES]] + [
            [
                name,
                f"{x.largest_error:.2e}",
                f"{x.mean_error:+.1e}",
                f"{x.gain:+.3%}",
                *map(words.__getitem__, x.rules.values()),
            ]
            for name, x in self.tensors.items()
        ]

    def __str__(self) -> str:
        table = self.table()
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  " + "  ".join(cell.ljust(n) for cell, n in zip(row, widths, strict=True)) for row in table]
        return "\n".join([f"accuracy: {self.headline}", *map(str.rstrip, lines)])


def measure(
    case: Case, outputs: Tensors, first: tuple[int, int, int] | None = None, whole: bool = False
) -> Accuracy | None:
    """A sample starts at `first`, a batch, a query head and a row. None if the dump has nothing to measure."""
    return measurer(case, first, whole)(outputs)


def measurer(
    case: Case, first: tuple[int, int, int] | None = None, whole: bool = False
) -> Callable[[Tensors], Accuracy | None]:
    """For several sets of outputs from the same inputs."""
    pieces, share = _sample(case, first, whole)
    with np.errstate(all="ignore"):
        return partial(_measure, case, {piece: _attention(case, *piece) for piece in pieces}, share)


def _measure(case: Case, references: dict[Piece, Reference], share: float, outputs: Tensors) -> Accuracy | None:
    columns, pieces = dict[str, list[tuple[np.ndarray, ...]]](), list(references)
    names = [name for name in _NAMES if name in outputs]
    covered = {name: case.selection.covered(case.problem, name, outputs[name].shape) for name in names}
    with np.errstate(all="ignore"):
        for (sequence, _, rows), reference in references.items():
            for (name, head), (exact, plain) in reference.items():
                if name in names:
                    at = slice(None) if name in KEY_SIDE else slice(rows.start, rows.stop)
                    got, chosen = (
                        head_of(case.problem, name, np.broadcast_to(x, outputs[name].shape), sequence, head)[at]
                        for x in (outputs[name], covered[name])
                    )
                    chosen = chosen & np.isfinite(exact)  # such as the LSE of a row without keys
                    columns.setdefault(name, []).append((got[chosen], exact[chosen], plain[chosen]))
        joined = {
            name: [np.concatenate(x) for x in zip(*columns[name], strict=True)] for name in names if name in columns
        }
        tensors = {name: _closeness(case, pieces[0], name, *x) for name, x in joined.items() if len(x[0])}
    return Accuracy(tensors, share) if tensors else None


def _sample(case: Case, first: tuple[int, int, int] | None, whole: bool) -> tuple[list[Piece], float]:
    """Whole groups of heads while the budget lasts. Where one is too much, some of its rows, without dK and dV."""
    problem, groups = case.problem, dict[tuple[Sequence, int], list[int]]()
    for sequence, head in case.selection.slices(problem):
        if sequence.seqlen_q:
            groups.setdefault((sequence, head // problem.group), []).append(head)
    costs = {key: max(key[0].seqlen_k, 1) * key[0].seqlen_q * len(heads) for key, heads in groups.items()}
    total = sum(costs.values())
    batch, head, row = first or (0, 0, case.selection.rows[-1] if case.selection.rows else problem.max_seqlen_q)
    budget = math.inf if whole else min(max(LEAST_BUDGET, total // 16 * (case.selection.rows is None)), MOST_BUDGET)
    pieces, spent = list[Piece](), 0
    for key in sorted(groups, key=lambda key: (key[0].batch, key[1]) != (batch, head // problem.group)):
        sequence, heads = key[0], range(groups[key][0], groups[key][-1] + 1)
        if spent + costs[key] <= (budget if pieces else max(budget, 2 * LEAST_BUDGET)):
            pieces.append((sequence, heads, range(sequence.seqlen_q)))
            spent += costs[key]
        elif not pieces:
            each = costs[key] // sequence.seqlen_q
            count = max(LEAST_BUDGET // each, 1)
            top = max(min(row, sequence.seqlen_q - count), 0)
            return [(sequence, heads, range(top, top + count))], count * each / total
    return pieces, spent / max(total, 1)


def _attention(case: Case, sequence: Sequence, heads: range, rows: range) -> Reference:
    cast, step = (
        Cast(FP16 if case.problem.dtype == "fp16" else BF16),
        max(_BLOCK_SCORES // max(sequence.seqlen_k, 1), 1),
    )

    def stored(x: np.ndarray) -> np.ndarray:
        return cast.round(x.astype(np.float32)).astype(np.float64)

    parts, sums = dict[tuple[str, int], list[np.ndarray]](), Tensors()
    for head in heads:
        for top in range(rows.start, rows.stop, step):
            at = slice(top, min(top + step, rows.stop))
            exact, plain = row_block(case, sequence, head, at), row_block(case, sequence, head, at, stored)
            for name in exact.keys() & set(_NAMES):
                both = np.stack([exact[name], plain[name]])
                if name in KEY_SIDE:
                    sums[name] = sums.get(name, 0) + both
                else:
                    parts.setdefault((name, head), []).append(both)
    complete = len(rows) == sequence.seqlen_q and len(heads) == case.problem.group
    by_rows = {key: np.concatenate(each, axis=1) for key, each in parts.items()}
    return by_rows | {(name, heads[0]): total for name, total in sums.items() if complete}


def _closeness(case: Case, piece: Piece, name: str, got: np.ndarray, exact: np.ndarray, plain: np.ndarray) -> Closeness:
    reference, plain = (round_once(x, got.dtype).astype(np.float64) for x in (exact, plain))
    got = got.astype(np.float64)
    distance = np.nan_to_num(abs(got - reference), nan=np.inf, posinf=np.inf)
    errors = Errors(name, distance, reference, float(np.nan_to_num(abs(plain - reference), posinf=0).max()))
    error = got - exact
    return Closeness(
        largest_error=float(np.nan_to_num(abs(error), nan=np.inf, posinf=np.inf).max()),
        mean_error=float(error.mean()),
        gain=float((error * np.sign(exact)).mean() / (abs(exact).mean() or 1)),
        limit=max(FAR_BEYOND * errors.plain, _rounding(case, piece, name, exact)),
        rules={title: rule(case.problem, errors) for title, rule in RULES.items()},
    )


def _rounding(case: Case, piece: Piece, name: str, exact: np.ndarray) -> float:
    """An error that the types alone can cause, for where plain attention happens to have none."""
    element = format_of(case.tensors["q"].dtype)
    half_ulp = 2.0 ** -(element.fraction_bits + 1)

    def largest(tensor: str) -> float:
        values = abs(operand_of(case, tensor, piece[0], piece[1][0])) * case.tensors.get(f"{tensor}_descale", 1)
        return float(np.nan_to_num(values, posinf=0).max(initial=0))

    if element.bits <= 8:  # the cast of P
        return 2 * half_ulp * largest("v") if name == "o" else 2**-8 * max(float(abs(exact).max()), 1)
    own = FAR_BEYOND * half_ulp * float(abs(exact).max()) + 2.0**-20
    if name not in GRADIENTS or name == "dv":
        return own
    # D comes from a rounded O, and dS is a difference from it.
    operand = largest("k" if name == "dq" else "q") * abs(case.problem.softmax_scale)
    return max(own, FAR_BEYOND * half_ulp * largest("do") * largest("v") * operand)
