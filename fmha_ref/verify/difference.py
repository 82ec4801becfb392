"""How two runs differ: in bits, in relative L2, in their distance from float64, and in their memory faults.

Neither side needs a model. `compare`, `diff-objects` and `review` are built on this.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from fmha_ref.arith.float_mode import ieee_mode
from fmha_ref.arith.formats import format_of
from fmha_ref.arith.from_float64 import round_once
from fmha_ref.atomics.report import Finding, MemoryReport, faults_beyond
from fmha_ref.backends.interface import Run
from fmha_ref.families.common import PAGED_FEATURES, USUAL_FEATURES
from fmha_ref.problem.case import Case
from fmha_ref.problem.errors import BadInput
from fmha_ref.problem.head_batch import HeadBatch, head_blocks
from fmha_ref.problem.printing import ShownAsText, aligned
from fmha_ref.problem.problem import Pass
from fmha_ref.problem.tensors import FORWARD_OUTPUTS, KEY_SIDE, ROW_STATISTICS, logical_shapes
from fmha_ref.tiles.threads import in_blocks
from fmha_ref.verify.accuracy import Closeness, Float64Reference, is_affordable
from fmha_ref.verify.bits import rows_of
from fmha_ref.verify.blocks import SIDE_OF, heads_of
from fmha_ref.verify.compare import TensorCheck, check_tensor
from fmha_ref.verify.error_map import ErrorMap, finite, percent, relative, row_squares
from fmha_ref.verify.same_problem import check_same_inputs, check_same_problem, same_input

_MOST_HEADS = 3  # that the text names


@dataclass(frozen=True)
class Side:
    """One of the two things that are compared: a dump, or a run."""

    label: str
    case: Case = field(repr=False)  # its inputs and its outputs
    memory: MemoryReport | None = field(default=None, repr=False)  # None if its addresses were not seen
    notes: tuple[str, ...] = field(default=(), repr=False)
    kernel: str | None = None  # the resolved spec
    unquantised: Case | None = field(default=None, repr=False)  # the inputs before they were quantised, if they were

    @property
    def posed(self) -> Case:
        """The case as the user gave it, which float64 attention is computed on."""
        return self.unquantised or self.case

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The faults of its memory report."""
        return self.memory.faults if self.memory else ()


def side_of(run: Run, label: str, unquantised: Case | None = None) -> Side:
    """A backend's run as one side. A workspace that does not have its logical shape is left out, with a note."""
    shapes = logical_shapes(run.case.problem)
    odd = [name for name, x in run.outputs.items() if x.shape != shapes.get(name, x.shape)]
    case = replace(run, outputs={name: x for name, x in run.outputs.items() if name not in odd}).to_case()
    notes = [*run.case.notes, *run.notes]
    notes += [f"{name} is not compared, since its shape is {list(run.outputs[name].shape)}" for name in odd]
    kernel = str(run.kernel) if run.kernel else None
    memory = run.memory if run.memory and run.memory.checked else None
    return Side(label, case, memory, tuple(dict.fromkeys(notes)), kernel, unquantised)


@dataclass(frozen=True, repr=False)
class TensorDifference:
    """How one output differs between A and B."""

    bits: TensorCheck  # it says "got" of A, and "expected" of B
    relative_l2: float  # of A - B, over that of B
    errors: ErrorMap  # the same by head and by row; empty if no bit differs, and for dbias and dsink
    a: Closeness | None = None  # to float64 attention; None for an output that is not measured, such as dq_acc
    b: Closeness | None = None

    @property
    def differing(self) -> int:
        """How many elements differ in their bits. Any NaN equals any other."""
        return self.bits.differing

    @property
    def count(self) -> int:
        """How many elements were compared."""
        return self.bits.elements

    @property
    def worst_ulps(self) -> float:
        """The largest distance in ulps. It is infinite if an element is NaN on one side only."""
        return self.bits.worst_ulps

    def __repr__(self) -> str:
        return f"TensorDifference({self.differing} of {self.count} differ, relative_l2={self.relative_l2:.3g})"

    def to_dict(self) -> dict[str, object]:
        """The fields of `--json`."""
        sides = {"a": self.a, "b": self.b}
        return {
            "verdict": self.bits.verdict,
            "differing": self.differing,
            "count": self.count,
            "worst_ulps": self.bits.to_dict()["worst_ulps"],
            "first": self.bits.first and self.bits.first.index,
            "relative_l2": finite(self.relative_l2),
            **self.errors.to_dict(),
            **{side: each and each.to_dict() | each.errors.to_dict() for side, each in sides.items()},
        }

    def places(self, name: str) -> list[tuple[str, str]]:
        """Where the two differ, as headings and texts."""
        if not self.bits.first:
            return []
        first = self.bits.first
        index = ", ".join(f"{axis} {at}" for axis, at in first.index.items())
        lines = [("first", f"[{index}]: A has {first.got}, B has {first.expected}")]
        heads = self.errors.by_head
        if not heads:
            return lines
        wrong = sorted((head for head in heads if heads[head]), key=lambda head: -heads[head])
        worst = [f"batch {batch} head {head} {percent(heads[batch, head])}" for batch, head in wrong[:_MOST_HEADS]]
        least = f"; the least is {percent(heads[wrong[-1]])}" if len(wrong) > _MOST_HEADS else ""
        if wrong:  # -0 against +0 is no error
            lines.append(("by head", f"{len(wrong)} of {len(heads)} differ, most in {', '.join(worst)}{least}"))
            spans = [f"{rows[0]}-{rows[-1]}: {percent(x)}" for rows, x in self.errors.by_rows().items()]
            noun = "key" if name in KEY_SIDE else "row"
            lines.append((f"by {noun}", "  ".join(spans)))
            if (self.errors.by_row == 0).any() and len(rows := self.errors.wrong_rows()) <= 60:
                lines.append((f"only {noun}s", rows))
        return lines


@dataclass(frozen=True, repr=False)
class Difference(ShownAsText):
    """How A and B differ. It is true if they do not; `print` it to read it."""

    a: Side
    b: Side
    tensors: dict[str, TensorDifference]  # the outputs that both have, in the order in which they are computed
    float64_share: float  # of the scores; below 1, each figure against float64 is from a sample
    notes: tuple[str, ...] = ()  # on the comparison itself
    not_compared: tuple[str, ...] = ()  # the outputs that only one side has

    @property
    def compares_faults(self) -> bool:
        """Whether the addresses of both sides were seen."""
        return self.a.memory is not None and self.b.memory is not None

    @property
    def only_in_a(self) -> tuple[Finding, ...]:
        """A's faults of a kind, tensor and stage that B has none of, and the pairs of a hazard that B's lacks."""
        return self._only_in(self.a, self.b)

    @property
    def only_in_b(self) -> tuple[Finding, ...]:
        """The same of B."""
        return self._only_in(self.b, self.a)

    @property
    def changed(self) -> tuple[tuple[Finding, Finding], ...]:
        """The faults that both have, but with another count or at other bytes. A hazard's are a matter of timing."""
        of_b = {fault.key: fault for fault in self.b.faults}
        pairs = [(fault, of_b[fault.key]) for fault in self.a.faults if fault.key in of_b and not fault.pairs]
        return tuple((a, b) for a, b in pairs if (a.count, a.ranges) != (b.count, b.ranges))

    @property
    def same_faults(self) -> bool:
        """Whether no fault was seen to differ."""
        return not (self.only_in_a or self.only_in_b or self.changed)

    @property
    def identical(self) -> bool:
        """Whether every bit and every fault that was compared is the same."""
        return self.same_faults and not any(each.differing for each in self.tensors.values())

    @property
    def verdict(self) -> str:
        """`identical` or `different`."""
        return "identical" if self.identical else "different"

    @property
    def exit_status(self) -> int:
        """1 if bits or faults differ, or else 0."""
        return 0 if self.identical else 1

    @property
    def headline(self) -> str:
        """The verdict, and what it does not cover."""
        if self.not_compared:
            return f"{self.verdict}; not compared, since only one side has them: {', '.join(self.not_compared)}"
        return self.verdict

    def _only_in(self, side: Side, other: Side) -> tuple[Finding, ...]:
        return tuple(faults_beyond(side.faults, other.faults)) if self.compares_faults else ()

    def facts(self) -> list[tuple[str, str]]:
        """What the two sides are, and the notes on them, as headings and texts."""
        sides = {"A": self.a, "B": self.b}
        lines = [(letter, ": ".join(filter(None, (side.label, side.kernel)))) for letter, side in sides.items()]
        shared = [note for note in self.a.notes if note in self.b.notes]
        lines += [("note", note) for note in (*self.notes, *shared)]
        for letter, side in sides.items():
            lines += [("note", f"{letter}: {note}") for note in side.notes if note not in shared]
        return lines

    def table(self) -> list[list[str]]:
        """A row of headings, and a row for each output."""
        mark = " (sample)" if self.float64_share < 1 else ""
        rows = [["", "differing", "most ulps", "A to B", f"A to float64{mark}", f"B to float64{mark}"]]
        for name, each in self.tensors.items():
            ulps = "NaN" if each.worst_ulps == np.inf else f"{each.worst_ulps:.0f}"
            distances = [_distance_to_float64(side) for side in (each.a, each.b)]
            rows.append([name, f"{each.differing} of {each.count}", ulps, percent(each.relative_l2), *distances])
        return rows

    @property
    def legend(self) -> str:
        """What the table's figures are."""
        text = '"A to B" is the relative L2 distance, |A - B| / |B|.'
        if any(side and side.far for each in self.tensors.values() for side in (each.a, each.b)):
            text += ' "far" marks an error larger than the input type explains.'
        if self.float64_share < 1:
            text += f" The sample is {percent(self.float64_share)} of the scores; --yes (whole=True) takes all."
        return text

    def fault_lines(self) -> list[str]:
        """How the memory faults compare."""
        if not self.compares_faults:
            lines = [f"fault in A: {fault}" for fault in self.a.faults]
            lines += [f"fault in B: {fault}" for fault in self.b.faults]
            return ["memory: not compared, since that needs the addresses of both sides", *lines]
        counts = f"faults: {len(self.a.faults)} in A, {len(self.b.faults)} in B"
        lines = [f"memory: {'identical' if self.same_faults else 'different'}; {counts}"]
        lines += [f"only in A: {fault}" for fault in self.only_in_a]
        lines += [f"only in B: {fault}" for fault in self.only_in_b]
        for a, b in self.changed:
            lines += [f"in A: {a}", f"in B: {b}"]
        same = [fault for fault in self.a.faults if fault not in (*self.only_in_a, *(a for a, _ in self.changed))]
        return lines + [f"in both: {fault}" for fault in same]

    def to_dict(self) -> dict[str, object]:
        """What `compare --json` prints."""
        sides = {"a": self.a, "b": self.b}
        described = {
            letter: {
                "label": side.label,
                "kernel": side.kernel,
                "notes": list(side.notes),
                "faults": side.memory and [fault.to_dict() for fault in side.faults],
            }
            for letter, side in sides.items()
        }
        return {
            "verdict": self.verdict,
            **described,
            "notes": list(self.notes),
            "tensors": {name: each.to_dict() for name, each in self.tensors.items()},
            "not_compared": list(self.not_compared),
            "float64_share": self.float64_share,
            "only_in_a": [fault.to_dict() for fault in self.only_in_a],
            "only_in_b": [fault.to_dict() for fault in self.only_in_b],
            "changed": [{"a": a.to_dict(), "b": b.to_dict()} for a, b in self.changed],
        }

    def __bool__(self) -> bool:
        return self.identical

    def __repr__(self) -> str:
        distances = [f"{name} {percent(each.relative_l2)}" for name, each in self.tensors.items() if each.differing]
        faults = [] if self.same_faults else ["other faults"]
        return f"Difference({', '.join([self.verdict, *distances, *faults])})"

    def __str__(self) -> str:
        places = [
            ["" if line else name, heading, text]
            for name, each in self.tensors.items()
            for line, (heading, text) in enumerate(each.places(name))
        ]
        parts = [aligned(self.facts()), [*aligned(self.table()), self.legend], aligned(places), self.fault_lines()]
        return "\n\n".join([*("\n".join(lines) for lines in parts if lines), f"verdict: {self.headline}"])


def compare_sides(a: Side, b: Side, whole: bool = False, threads: int = 1) -> Difference:
    """Compare the outputs that both sides have, in the batches, heads and rows that both hold.

    The two must be one problem with the same inputs, which may be in different types. On a large problem float64
    attention is computed on a sample, unless `whole` is set.
    """
    check_same_problem(a.case.problem, b.case.problem, a.label, b.label)
    outputs_a = a.case.outputs
    outputs_b = b.case.outputs
    names = [name for name in outputs_a if name in outputs_b]
    if not names and not (a.faults or b.faults):
        held = [f"{side.label} has {', '.join(side.case.outputs) or 'none'}" for side in (a, b)]
        raise BadInput(f"the two have no output in common: {', and '.join(held)}")
    selection = a.case.selection.within(b.case.selection)
    pass_: Pass = "forward" if set(names) <= set(FORWARD_OUTPUTS) else "both"
    posed_a = replace(a.posed, selection=selection, pass_=pass_)
    posed_b = replace(b.posed, selection=selection, pass_=pass_)
    widest = max(posed_b, posed_a, key=lambda case: format_of(case.tensors["q"].dtype).fraction_bits)
    with ieee_mode(), np.errstate(all="ignore"):
        check_same_inputs(posed_a, posed_b, a.label, b.label)
        tensors = {name: _difference(widest, name, outputs_a[name], outputs_b[name], threads) for name in names}
        if not selection.whole and not any(each.count for each in tensors.values()) and not (a.faults or b.faults):
            raise BadInput("there is nothing to compare: no output has an element in the chosen heads and rows")
        reference = _reference(widest, tensors, whole, threads)
        if reference:
            tensors = _with_closeness(tensors, reference, a.case, b.case)
    share = reference.share if reference else 1.0
    not_compared = tuple(name for name in outputs_a | outputs_b if name not in names)
    return Difference(a, b, tensors, share, tuple(_notes(a.case, b.case, widest)), not_compared)


def _notes(a: Case, b: Case, widest: Case) -> Iterator[str]:
    if not widest.selection.whole:
        yield f"only a selection is compared: {widest.selection.to_json()}"
    if {a.problem.dtype, b.problem.dtype} != {widest.problem.dtype}:
        types = f"A's inputs are {a.problem.dtype} and B's {b.problem.dtype}"
        yield f"{types}. float64 attention has the {widest.problem.dtype} ones, so its distance includes their cast"
    elif a.pass_ == b.pass_ == "backward":
        unlike = [name for name in FORWARD_OUTPUTS if not same_input(name, a, b, widest.selection)]
        if unlike:
            yield f"the two backwards were given a different {' and '.join(unlike)}"


def _difference(case: Case, name: str, a: np.ndarray, b: np.ndarray, threads: int) -> TensorDifference:
    """Outputs of two types are compared as bits in the narrower type, and in relative L2 as they are."""
    if a.dtype == b.dtype:
        bits = check_tensor(case, name, a, b, None, threads)
    else:
        narrow = min(a.dtype, b.dtype, key=lambda dtype: (dtype.itemsize, dtype == np.float16))
        rounded_a, rounded_b = (round_once(x.astype(np.float64), narrow) for x in (a, b))
        bits = check_tensor(case, name, rounded_a, rounded_b, None, threads)
    bits = replace(bits, wrong=None)
    errors = ErrorMap()
    if not bits.differing and a.dtype == b.dtype:
        return TensorDifference(bits, 0.0, errors)
    covered = case.covered(name, a)
    if name not in SIDE_OF:  # a sum over heads or rows
        chosen_a, chosen_b = (x[rows_of(covered, x.shape)].astype(np.float64).reshape(1, 1, -1) for x in (a, b))
        return TensorDifference(bits, float(relative(row_squares(chosen_a, chosen_b))[0, 0]), errors)
    covered = np.broadcast_to(covered, a.shape)

    def squares_of(block: tuple[HeadBatch, slice]) -> np.ndarray:
        index = block[0].index(name, a.shape, block[1])
        chosen = covered[index] if name in ROW_STATISTICS else covered[..., 0][index]
        return row_squares(a[index].astype(np.float64), b[index].astype(np.float64), chosen)

    blocks = list(head_blocks(case.problem, heads_of(case, name), name, 1 if name in ROW_STATISTICS else a.shape[-1]))
    for block, squares in zip(blocks, in_blocks(squares_of, blocks, threads), strict=True):
        errors.add(name, *block, squares)
    return TensorDifference(bits, errors.relative_l2, errors)


def _worst_place(case: Case, tensors: dict[str, TensorDifference]) -> tuple[int, int, int] | None:
    """The batch, query head and row at which a sample of float64 attention shows most."""
    name = max(tensors, key=lambda name: tensors[name].relative_l2, default=None)
    if name is None or not (heads := tensors[name].errors.by_head):
        return None
    batch, head = max(heads, key=heads.__getitem__)
    row = int(np.nanargmax(tensors[name].errors.squares[batch, head][0]))
    return batch, head * case.problem.group if name in KEY_SIDE else head, row


def _reference(case: Case, tensors: dict[str, TensorDifference], whole: bool, threads: int) -> Float64Reference | None:
    if case.problem.features.difference(USUAL_FEATURES, PAGED_FEATURES):  # float64 attention is not defined with these
        return None
    return Float64Reference(case, _worst_place(case, tensors), whole or is_affordable(case), threads)


def _with_closeness(
    tensors: dict[str, TensorDifference], reference: Float64Reference, a: Case, b: Case
) -> dict[str, TensorDifference]:
    """Add each side's distance from float64. An output that is the same in both is measured once."""
    other = [name for name, each in tensors.items() if each.relative_l2 or a.problem.dtype != b.problem.dtype]
    dumps = [(case, {name: case.tensors[name] for name in names}) for case, names in ((a, tensors), (b, other))]
    found = []
    for (case, _), accuracy in zip(dumps, reference.measure_each(dumps), strict=True):
        closeness = accuracy.tensors if accuracy else {}
        if case.problem.dtype != reference.case.problem.dtype:
            # The limit is one on rounding, and says nothing of what a cast of the inputs may cost.
            closeness = {name: replace(each, limit=sys.float_info.max) for name, each in closeness.items()}
        found.append(closeness)
    of_a, of_b = found
    return {
        name: replace(each, a=of_a.get(name), b=(of_b if name in other else of_a).get(name))
        for name, each in tensors.items()
    }


def _distance_to_float64(closeness: Closeness | None) -> str:
    if closeness is None:
        return "-"
    return percent(closeness.relative_l2) + (" far" if closeness.far else "")
