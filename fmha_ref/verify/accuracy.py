"""How close a dump is to float64 attention. A kernel can match its model bit for bit, and still be inaccurate.

This is printed beside the verdict, and never changes the exit status. A large problem is sampled.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from fmha_ref.arith.blas_threads import one_blas_thread
from fmha_ref.arith.casts import Cast
from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import BF16, FP16, format_of
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.backends.exact_heads import exactly, input_rows
from fmha_ref.backends.float64 import ExactBlock, Part, batched_groups, exact_blocks, key_spans, row_spans
from fmha_ref.backends.interface import lse_unit
from fmha_ref.families.pass_rules import PASS_RULES, OutputErrors
from fmha_ref.problem.case import Case
from fmha_ref.problem.head_batch import Head, head_blocks
from fmha_ref.problem.printing import aligned
from fmha_ref.problem.problem import Sequence
from fmha_ref.problem.tensors import Tensors
from fmha_ref.verify.blocks import score_total
from fmha_ref.verify.error_map import ErrorMap, finite, percent, row_squares

LEAST_BUDGET = 2**18  # scores that are computed in float64, or a 16th of the problem's if that is more
_MOST_BUDGET = 2**23
_MOST_ELEMENTS = 2**20  # of Q in a sample of whole heads. With very few keys they, and not the scores, take the time
_AFFORDABLE = 2**24  # scores
_CANCELLED = 64  # An O that is more times smaller than V is taken to have cancelled.
_FAR = 10  # times the error of plain attention in the input type, or the output's rounding if that is more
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
    undefined: int = 0  # elements that are left out, since float64 attention is NaN there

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
        undefined = f", apart from {self.undefined} elements where that is NaN" if self.undefined else ""
        return f"{'close to' if self.verdict == 'close' else 'far from'} float64 attention{sample}{undefined}"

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


Rows = range | tuple[int, ...]


class _Piece(NamedTuple):
    """Some rows of some query heads that share a KV head."""

    sequence: Sequence
    heads: list[int]
    rows: Rows


class _Errors:
    """The errors of one output, gathered block by block."""

    def __init__(self, case: Case, name: str, output: np.ndarray) -> None:
        self.name = name
        self.output = output
        self.covered = np.broadcast_to(case.covered(name, output), output.shape)
        self.for_rules = OutputErrors(name)
        self.by_row = ErrorMap()
        self.count = 0
        self.undefined = 0
        self.largest_error = 0.0
        self.largest_exact = 0.0
        self.sum_of_errors = 0.0
        self.sum_along_sign = 0.0
        self.sum_of_sizes = 0.0

    def add(self, block: ExactBlock, plain: np.ndarray) -> None:
        """Measure the output in one block. `plain` is what plain attention in the input type gives there."""
        exact = block.outputs[self.name]
        index = block.heads.index(self.name, self.output.shape, block.rows)
        got = self.output[index].astype(np.float64)
        # The LSE of a row without keys is infinite, and has no error.
        chosen = self.covered[index] & np.isfinite(exact)
        self.undefined += int((self.covered[index] & np.isnan(exact)).sum())
        measured = chosen if chosen.ndim == 2 else chosen.any(axis=2)
        self.by_row.add(self.name, block.heads, block.rows, row_squares(np.where(chosen, got, exact), exact, measured))

        got = got[chosen]
        exact = exact[chosen]
        self.for_rules.add(got, self._rounded(plain[chosen]), self._rounded(exact))
        error = got - exact
        largest = float(abs(error).max(initial=self.largest_error))
        self.count += len(error)
        self.largest_error = math.inf if math.isnan(largest) else largest
        self.largest_exact = float(abs(exact).max(initial=self.largest_exact))
        self.sum_of_errors += float(error.sum())
        self.sum_along_sign += float((error * np.sign(exact)).sum())
        self.sum_of_sizes += float(abs(exact).sum())

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        return round_once(x, self.output.dtype).astype(np.float64)


class Float64Reference:
    """float64 attention on a sample of a case, or on the `whole` case, to measure outputs against.

    The sample starts at `first`: a batch, a query head and a row. It is computed block by block, and never kept.
    """

    def __init__(
        self, case: Case, first: tuple[int, int, int] | None = None, whole: bool = False, threads: int = 1
    ) -> None:
        self.case = case
        self._threads = threads
        pieces, self.share = _sample(case, first, whole)
        self._parts = _parts(case, pieces)
        self._longest = max(pieces, key=lambda each: each.sequence.seqlen_k * len(each.rows))
        self._largest_inputs: dict[str, float] = {}

    def measure(self, outputs: Tensors) -> Accuracy | None:
        """None if the sample has no element of these outputs."""
        return self.measure_each([(self.case, outputs)])[0]

    def measure_each(self, dumps: Iterable[tuple[Case, Tensors]]) -> list[Accuracy | None]:
        """As `measure`, in one pass, for several sets of outputs. Each comes with the case that it belongs to."""
        with ieee_mode(), one_blas_thread(), np.errstate(all="ignore"):
            of_dumps = [self._errors_of(case, outputs) for case, outputs in dumps]
            exact = exact_blocks(self.case, self._parts, exactly, self._threads)
            plain = exact_blocks(self.case, self._parts, self._in_input_type, self._threads)
            every = [errors for of_dump in of_dumps for errors in of_dump]
            for block, plain_block in zip(exact, plain, strict=True):
                for errors in every:
                    if errors.name in block.outputs:
                        errors.add(block, plain_block.outputs[errors.name])
            found = [{each.name: self._closeness(each) for each in of_dump if each.count} for of_dump in of_dumps]
        undefined = [sum(each.undefined for each in of_dump) for of_dump in of_dumps]
        pairs = zip(found, undefined, strict=True)
        return [Accuracy(tensors, self.share, count) if tensors else None for tensors, count in pairs]

    def _errors_of(self, case: Case, outputs: Tensors) -> list[_Errors]:
        if "lse" in outputs and (unit := lse_unit(case)) != 1:
            outputs = outputs | {"lse": (outputs["lse"].astype(np.float64) * unit).astype(np.float32)}
        return [_Errors(self.case, name, outputs[name]) for name in _OUTPUTS if name in outputs]

    def _in_input_type(self, x: np.ndarray) -> np.ndarray:
        narrow = x.astype(np.float32)
        x[...] = Cast(FP16 if self.case.problem.dtype == "fp16" else BF16).round(narrow, narrow)
        return x

    def _closeness(self, errors: _Errors) -> Closeness:
        return Closeness(
            relative_l2=errors.by_row.relative_l2,
            largest_error=errors.largest_error,
            mean_error=errors.sum_of_errors / errors.count,
            gain=errors.sum_along_sign / (errors.sum_of_sizes or errors.count),
            limit=max(_FAR * errors.for_rules.plain, self._error_of_types(errors.name, errors.largest_exact)),
            rules={suite: passes(self.case.problem, errors.for_rules) for suite, passes in PASS_RULES.items()},
            errors=errors.by_row,
        )

    def _error_of_types(self, name: str, largest_exact: float) -> float:
        """An error that the types alone can cause. It is the limit where plain attention happens to be exact."""
        element = format_of(self.case.tensors["q"].dtype)
        half_ulp = 2.0 ** -(element.fraction_bits + 1)
        largest = self._largest_input
        if self.case.problem.dtype == "fp8" and name == "o":
            # The cast of P is the largest error. Over many keys it averages out as V does, unless those cancel.
            return 2 * half_ulp * max(largest_exact, largest("v") / _CANCELLED)
        if element.bits <= 8:  # A block's scale lets small probabilities vanish.
            return 2 * half_ulp * largest("v") if name == "o" else 2**-8 * max(largest_exact, 1)
        own_rounding = _FAR * half_ulp * largest_exact + 2.0**-20
        if name not in ("dq", "dk"):
            return own_rounding
        # D comes from a rounded O, and dS is a difference from D.
        operand = largest("k" if name == "dq" else "q") * abs(self.case.problem.softmax_scale)
        return max(own_rounding, _FAR * half_ulp * largest("do") * largest("v") * operand)

    def _largest_input(self, name: str) -> float:
        """The largest finite magnitude of an input, in the sample's longest head."""
        if name not in self._largest_inputs:
            largest = 0.0
            head = self._longest.sequence, self._longest.heads[0]
            for heads, rows in head_blocks(self.case.problem, [head], name, self.case.tensors[name].shape[-1]):
                sizes = abs(input_rows(self.case, name, heads, rows))
                largest = float(sizes.max(initial=largest, where=np.isfinite(sizes)))
            self._largest_inputs[name] = largest
        return self._largest_inputs[name]


def _sample(case: Case, first: tuple[int, int, int] | None, whole: bool) -> tuple[list[_Piece], float]:
    """The pieces to compute, and their share of all scores.

    Whole groups of heads are taken while the budget lasts. If the first is too large, only some of its rows are.
    """
    problem = case.problem
    chosen_rows = case.selection.rows
    batch, first_head, row = first or (0, 0, chosen_rows[-1] if chosen_rows else problem.max_seqlen_q)
    first_group = batch, first_head // problem.group
    candidates = _groups(case)
    candidates.sort(key=lambda piece: (piece.sequence.batch, piece.heads[0] // problem.group) != first_group)
    costs = [max(piece.sequence.seqlen_k, 1) * len(piece.rows) * len(piece.heads) for piece in candidates]
    total = sum(costs)
    if whole:
        return candidates, 1.0
    wanted = total // 16 if chosen_rows is None else 0
    budget = min(max(LEAST_BUDGET, wanted), _MOST_BUDGET)
    pieces: list[_Piece] = []
    spent = 0
    elements = 0
    for piece, cost in zip(candidates, costs, strict=True):
        if not spent and cost > max(budget, 2 * LEAST_BUDGET):
            row_cost = cost // len(piece.rows)
            count = max(LEAST_BUDGET // row_cost, 1)
            start = max(min(bisect.bisect_left(piece.rows, row), len(piece.rows) - count), 0)
            return [piece._replace(rows=piece.rows[start : start + count])], count * row_cost / total
        if not spent or (spent + cost <= budget and elements < _MOST_ELEMENTS):
            pieces.append(piece)
            spent += cost
            elements += len(piece.rows) * len(piece.heads) * problem.hdim_q
    return pieces, spent / total if total else 1.0


def _groups(case: Case) -> list[_Piece]:
    """A piece for each KV head, with all that is chosen of it."""
    problem = case.problem
    chosen_rows = case.selection.rows
    groups = defaultdict(list)
    for head in case.selection.chosen_heads(problem):
        groups[head // problem.group].append(head)
    pieces = []
    for sequence in case.selection.chosen_sequences(problem):
        rows: Rows = range(sequence.seqlen_q)
        if chosen_rows is not None and case.pass_ == "forward":  # but a chosen key's gradient needs every row
            rows = tuple(sorted(each for each in chosen_rows if each < sequence.seqlen_q))
        pieces += [_Piece(sequence, heads, rows) for heads in groups.values()]
    return pieces


def _parts(case: Case, pieces: list[_Piece]) -> list[Part]:
    """The pieces in batches. dK and dV are computed where a piece has all their terms."""
    by_rows: dict[Rows, list[Head]] = defaultdict(list)
    for piece in pieces:
        by_rows[piece.rows] += [(piece.sequence, head) for head in piece.heads]
    parts = []
    for rows, heads in by_rows.items():
        numbers = np.array(rows, int)
        runs = [run for run in np.split(numbers, np.flatnonzero(np.diff(numbers) > 1) + 1) if len(run)]
        for members in batched_groups(case.problem, heads):
            sequence = members[0].sequence
            blocks = [block for run in runs for block in row_spans(sequence, int(run[0]), int(run[-1]) + 1)]
            has_all_terms = len(rows) == sequence.seqlen_q and len(members) == case.problem.group
            parts.append(
                Part(members, blocks, key_spans(sequence) if has_all_terms and case.pass_ != "forward" else [])
            )
    return parts
