"""How close a dump is to float64 attention. A kernel can match its model bit for bit, and still be inaccurate.

This is printed beside the verdict, and never changes the exit status. A large problem is sampled.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.casts import Cast
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import BF16, FP16, format_of
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.backends.float64 import ExactHead, key_range
from fmha_ref.backends.interface import lse_unit
from fmha_ref.families.pass_rules import PASS_RULES, OutputErrors
from fmha_ref.problem.case import Case
from fmha_ref.problem.printing import aligned
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import KEY_SIDE, Tensors, head_of
from fmha_ref.verify.blocks import score_total
from fmha_ref.verify.error_map import ErrorMap, finite, percent
from fmha_ref.verify.products import operand_of

LEAST_BUDGET = 2**18  # scores that are computed in float64, or a 16th of the problem's if that is more
_MOST_BUDGET = 2**23
_AFFORDABLE = 2**24  # scores
_FAR = 10  # times the error of plain attention in the input type, or the output's rounding if that is more
_SCORES_AT_ONCE = 2**18
_LEAST_ROWS = 16  # at once. With fewer, reading K and V takes most of the time
_OUTPUTS = ("o", "lse", "dv", "dk", "dq")


@dataclass(frozen=True)
class Closeness:
    """The errors of one output against float64 attention."""

    relative_l2: float  # the L2 norm of the error, over that of the true values
    largest_error: float
    mean_error: float  # signed
    gain: float  # the mean error in the direction of the true value, over the mean true magnitude: truncation shrinks
    limit: float  # a larger error than this makes the dump `far`
    rules: dict[str, bool | None]  # whether each upstream test suite would pass it
    errors: ErrorMap = field(repr=False, compare=False)  # `relative_l2` by head and by row

    @property
    def far(self) -> bool:
        """Whether the output is further from float64 than rounding explains. One with a NaN or an infinity is."""
        return not self.largest_error <= self.limit

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        figures = {name: finite(x) for name, x in vars(self).items() if isinstance(x, float)}
        return {**figures, "far": self.far, "rules": self.rules}


@dataclass(frozen=True)
class Accuracy:
    """The errors of each output of a dump against float64 attention."""

    tensors: dict[str, Closeness]
    share: float  # of the problem's scores that were computed in float64

    @property
    def verdict(self) -> Literal["close", "far"]:
        """`far` if some error is larger than the input type explains."""
        return "far" if any(each.far for each in self.tensors.values()) else "close"

    @property
    def rules(self) -> dict[str, bool | None]:
        """Whether each upstream test suite would pass all the outputs, or None if it checks none of them."""
        answers = {suite: {each.rules[suite] for each in self.tensors.values()} - {None} for suite in PASS_RULES}
        return {suite: all(each) if each else None for suite, each in answers.items()}

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        tensors = {name: each.to_dict() for name, each in self.tensors.items()}
        return {"verdict": self.verdict, "share": self.share, "rules": self.rules, "tensors": tensors}

    @property
    def headline(self) -> str:
        """The verdict in words."""
        sample = f", on a sample of {self.share:.1%} of the scores" if self.share < 1 else ""
        return f"{'close to' if self.verdict == 'close' else 'far from'} float64 attention{sample}"

    def table(self) -> list[list[str]]:
        """A row of headings, and a row for each output."""
        words = {True: "pass", False: "fail", None: "-"}
        rows = [
            ["(sample)" if self.share < 1 else "", "relative L2", "largest error", "mean error", "gain", *PASS_RULES]
        ]
        for name, each in self.tensors.items():
            errors = [percent(each.relative_l2), f"{each.largest_error:.2e}", f"{each.mean_error:+.1e}"]
            answers = [words[answer] for answer in each.rules.values()]
            rows.append([name, *errors, f"{each.gain:+.3%}", *answers])
        return rows

    def __str__(self) -> str:
        return "\n  ".join([f"accuracy: {self.headline}", *aligned(self.table())])


def is_affordable(case: Case) -> bool:
    """Whether float64 attention on the whole case takes no more than seconds."""
    return score_total(case) <= _AFFORDABLE


class _Piece(NamedTuple):
    """Some rows of some query heads that share a KV head."""

    sequence: Sequence
    heads: range
    rows: range | tuple[int, ...]


class Float64Reference:
    """float64 attention on a sample of a case, or on the `whole` case, to measure outputs against.

    The sample starts at `first`: a batch, a query head and a row.
    """

    def __init__(self, case: Case, first: tuple[int, int, int] | None = None, whole: bool = False) -> None:
        self.case = case
        pieces, self.share = _sample(case, first, whole)
        with ieee_mode(), np.errstate(all="ignore"):
            self._pieces = {piece: _attention(case, piece) for piece in pieces}

    def measure(self, outputs: Tensors, of: Case | None = None) -> Accuracy | None:
        """None if the sample has no element of these outputs. `of` is the case that they belong to, if another."""
        tensors = {}
        if "lse" in outputs and (unit := lse_unit(of or self.case)) != 1:
            outputs = outputs | {"lse": (outputs["lse"].astype(np.float64) * unit).astype(np.float32)}
        with np.errstate(all="ignore"):
            for name in _OUTPUTS:
                if name in outputs and (closeness := self._closeness(name, outputs[name])):
                    tensors[name] = closeness
        return Accuracy(tensors, self.share) if tensors else None

    def _closeness(self, name: str, output: np.ndarray) -> Closeness | None:
        problem = self.case.problem
        covered = np.broadcast_to(self.case.covered(name, output), output.shape)
        parts = [np.zeros((3, 0))]
        error_map = ErrorMap()
        for piece, references in self._pieces.items():
            sequence = piece.sequence
            length = sequence.seqlen_k if name in KEY_SIDE else sequence.seqlen_q
            rows = np.arange(length) if name in KEY_SIDE else np.array(piece.rows, int)
            for head, (exact, plain) in references[name].items():
                got = head_of(problem, name, output, sequence, head)[rows].astype(np.float64)
                # The LSE of a row without keys is infinite, and has no error.
                chosen = head_of(problem, name, covered, sequence, head)[rows] & np.isfinite(exact)
                parts.append(np.stack([got[chosen], exact[chosen], plain[chosen]]))
                measured = chosen if chosen.ndim == 1 else chosen.any(axis=1)
                place = sequence.batch, head // problem.group if name in KEY_SIDE else head
                values = np.where(chosen, got, exact)
                error_map.add(place, length, rows[measured], values[measured], exact[measured])
        got, exact, plain = np.concatenate(parts, axis=1)
        if not len(got):
            return None
        reference = round_once(exact, output.dtype).astype(np.float64)
        plain_errors = abs(round_once(plain, output.dtype).astype(np.float64) - reference)
        distance = np.nan_to_num(abs(got - reference), nan=np.inf, posinf=np.inf)
        errors = OutputErrors(name, distance, reference, float(np.nan_to_num(plain_errors, posinf=0).max()))
        error = got - exact
        return Closeness(
            relative_l2=error_map.relative_l2,
            largest_error=float(np.nan_to_num(abs(error), nan=np.inf, posinf=np.inf).max()),
            mean_error=float(error.mean()),
            gain=float((error * np.sign(exact)).mean() / (abs(exact).mean() or 1)),
            limit=max(_FAR * errors.plain, self._error_of_types(name, float(abs(exact).max()))),
            rules={suite: passes(problem, errors) for suite, passes in PASS_RULES.items()},
            errors=error_map,
        )

    def _error_of_types(self, name: str, largest_exact: float) -> float:
        """An error that the types alone can cause. It is the limit where plain attention happens to be exact."""
        case = self.case
        piece = max(self._pieces, key=lambda each: each.sequence.seqlen_k * len(each.rows))
        element = format_of(case.tensors["q"].dtype)
        half_ulp = 2.0 ** -(element.fraction_bits + 1)

        def largest(tensor: str) -> float:
            values = operand_of(case, tensor, piece.sequence, piece.heads[0])
            magnitudes = abs(values) * case.tensors.get(f"{tensor}_descale", 1)
            return float(np.nan_to_num(magnitudes, posinf=0).max(initial=0))

        if element.bits <= 8:  # the cast of P is the largest error
            return 2 * half_ulp * largest("v") if name == "o" else 2**-8 * max(largest_exact, 1)
        own_rounding = _FAR * half_ulp * largest_exact + 2.0**-20
        if name not in ("dq", "dk"):
            return own_rounding
        # D comes from a rounded O, and dS is a difference from D.
        operand = largest("k" if name == "dq" else "q") * abs(case.problem.softmax_scale)
        return max(own_rounding, _FAR * half_ulp * largest("do") * largest("v") * operand)


def _sample(case: Case, first: tuple[int, int, int] | None, whole: bool) -> tuple[list[_Piece], float]:
    """The pieces to compute, and their share of all scores.

    Whole groups of heads are taken while the budget lasts. If the first is too large, only some of its rows are.
    """
    problem = case.problem
    chosen_rows = case.selection.rows
    groups = defaultdict(list)
    for sequence, head in case.selection.slices(problem):
        groups[sequence, head // problem.group].append(head)
    batch, first_head, row = first or (0, 0, chosen_rows[-1] if chosen_rows else problem.max_seqlen_q)
    first_group = batch, first_head // problem.group
    costs = {}
    for sequence, kv_head in sorted(groups, key=lambda key: (key[0].batch, key[1]) != first_group):
        heads = groups[sequence, kv_head]
        rows: range | tuple[int, ...] = range(sequence.seqlen_q)
        if chosen_rows is not None and case.pass_ == "forward":  # but a chosen key's gradient needs every row
            rows = tuple(sorted(each for each in chosen_rows if each < sequence.seqlen_q))
        piece = _Piece(sequence, range(heads[0], heads[-1] + 1), rows)
        costs[piece] = max(sequence.seqlen_k, 1) * len(rows) * len(heads)
    total = sum(costs.values())
    wanted = total // 16 if chosen_rows is None else 0
    budget = math.inf if whole else min(max(LEAST_BUDGET, wanted), _MOST_BUDGET)
    pieces: list[_Piece] = []
    spent = 0
    for piece, cost in costs.items():
        if not spent and cost > max(budget, 2 * LEAST_BUDGET):
            row_cost = cost // len(piece.rows)
            count = max(LEAST_BUDGET // row_cost, 1)
            start = max(min(bisect.bisect_left(piece.rows, row), len(piece.rows) - count), 0)
            return [piece._replace(rows=piece.rows[start : start + count])], count * row_cost / total
        if not spent or spent + cost <= budget:
            pieces.append(piece)
            spent += cost
    return pieces, spent / total if total else 1.0


def _attention(case: Case, piece: _Piece) -> dict[str, dict[int, np.ndarray]]:
    """By output and query head, a stack of two: float64 attention, and plain attention in the input type."""
    sequence, heads, rows = piece
    cast = Cast(FP16 if case.problem.dtype == "fp16" else BF16)
    step = max(_SCORES_AT_ONCE // max(sequence.seqlen_k, 1), _LEAST_ROWS)
    has_all_terms = len(rows) == sequence.seqlen_q and len(heads) == case.problem.group  # of dK and dV

    def stored(x: np.ndarray) -> np.ndarray:
        return cast.round(x.astype(np.float32)).astype(np.float64)

    references: dict[str, dict[int, np.ndarray]] = {name: {} for name in _OUTPUTS}
    if has_all_terms and case.pass_ != "forward":  # they are zero if no row sees the key
        references["dk"][heads[0]] = np.zeros((2, sequence.seqlen_k, case.problem.hdim_q))
        references["dv"][heads[0]] = np.zeros((2, sequence.seqlen_k, case.problem.hdim_v))
    for head in heads:
        attention = ExactHead(case, sequence, head)
        parts = defaultdict(list)
        for chunk in _chunks(rows, step):
            k_start, k_end = key_range(case.problem, sequence, chunk.start, chunk.stop)
            keys = slice(int(k_start), int(k_end))
            exact = attention.block(chunk, keys)
            plain = attention.block(chunk, keys, stored)
            for name in exact.keys() & references.keys():
                both = np.stack([exact[name], plain[name]])
                if name not in KEY_SIDE:
                    parts[name].append(both)
                elif has_all_terms:
                    references[name][heads[0]][:, keys] += both
        for name, chunks in parts.items():
            references[name][head] = np.concatenate(chunks, axis=1)
    return references


def _chunks(rows: range | tuple[int, ...], most: int) -> Iterator[slice]:
    """The rows as runs of at most so many consecutive ones."""
    numbers = np.array(rows, int)
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1):
        for start in range(0, len(run), most):
            yield slice(int(run[start]), int(run[start : start + most][-1]) + 1)
